"""Gated linear units: one half of a tensor times an activation of the other."""

from __future__ import annotations

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.activation import _lower_sigmoid, gelu, sigmoid
from ge_builder.ops.inference.rules import axis_of, require_float, with_size
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand


class _Gated(Op):
    def half(self, x: TensorType) -> TensorType:
        require_float("x", x)
        size = x.shape[axis_of(self.dim, x.rank, "dim")]
        if size > 0 and size % 2:
            raise ShapeError(f"x {x} can't be halved along dim {self.dim}, whose size {size} is odd")
        return TensorType(x.dtype, with_size(x.shape, self.dim, size // 2))

    def lower_halves(self, onnx: Emitter, x: Operand) -> list[Operand]:
        half = onnx.dim(x, self.dim) / 2  # Split fails if the two don't add up
        return onnx.multi("Split", 2, x, onnx.Concat(half, half, axis=0), axis=self.dim)


class GLU(_Gated):
    """y = a * sigmoid(b), where a and b are the first and the second half of x along `dim`."""

    family = "activation"
    proto = Proto([Input("x", d.FLOATS)], [Output("y", d.FLOATS)], [Attr("dim", d.Int, -1)])

    def infer(self, x: TensorType) -> TensorType:
        return self.half(x)

    def kernel(self, x: Array) -> Array:
        a, b = np.split(x, 2, self.dim)
        return np.asarray(a * sigmoid(b))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        a, b = self.lower_halves(onnx, x)
        return a * _lower_sigmoid(onnx, b)


class GeGluV2(_Gated):
    """gelu = Gelu(b) and y = a * gelu, where a and b are the first and the second half of x along `dim`.

    `activate_left` swaps the halves. `approximate` is 1 for Gelu's tanh form, and 0 for the exact one.
    """

    family = "activation"
    proto = Proto(
        [Input("x", d.FLOATS)],
        [Output("y", d.FLOATS), Output("gelu", d.FLOATS)],
        [Attr("dim", d.Int, -1), Attr("approximate", d.Int, 1), Attr("activate_left", d.Bool, False)],
    )
    choices = {"approximate": (0, 1)}

    @property
    def _form(self) -> str:
        return "tanh" if self.approximate else "none"

    def infer(self, x: TensorType) -> list[TensorType]:
        return [self.half(x)] * 2

    def kernel(self, x: Array) -> list[Array]:
        a, b = np.split(x, 2, self.dim)[:: -1 if self.activate_left else 1]
        gate = gelu(b, self._form)
        return [a * gate, gate]

    def lower(self, onnx: Emitter, x: Operand) -> list[Operand]:
        if x.dtype is d.DOUBLE:
            raise NoOnnxForm("ONNX Runtime has no float64 Gelu")
        a, b = self.lower_halves(onnx, x)[:: -1 if self.activate_left else 1]
        gate = onnx.Gelu(b, approximate=self._form)
        return [a * gate, gate]
