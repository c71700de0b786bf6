"""Gated linear units: one half of a tensor times an activation of the other."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, Proto, TensorType, Value
from ge_builder.ir.sizes import quotient
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.activation import _lower_sigmoid, gelu, sigmoid
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.rules import axis_of, require_float, with_size
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion


class _Gated(Op):
    def half(self, x: TensorType) -> TensorType:
        require_float("x", x)
        size = x.shape[axis_of(self.dim, x.rank, "dim")]
        if size > 0 and size % 2:
            raise ShapeError(f"x {x} can't be halved along dim {self.dim}, whose size {size} is odd")
        return TensorType(x.dtype, with_size(x.shape, self.dim, quotient(size, 2)))

    def index_rule(self, x: TensorType) -> IndexRule:
        half = spelt_axes(x.rank, {self.dim: "f"})
        return IndexRule(
            {"x": spelt_axes(x.rank, {self.dim: "(2 f)"})}, {port.name: half for port in self.proto.outputs}
        )

    def lower_halves(self, onnx: Emitter, x: Operand) -> list[Operand]:
        half = onnx.dim(x, self.dim) / 2  # Split fails if the two don't add up
        return onnx.multi("Split", 2, x, onnx.Concat(half, half, axis=0), axis=self.dim)


class GLU(_Gated):
    """y = a * sigmoid(b), where a and b are the first and the second half of x along `dim`."""

    family = "activation"
    proto = Proto([Input("x", d.FLOATS)], [Output("y", d.FLOATS)], [Attr("dim", d.Int, -1)])

    def infer(self, x: TensorType) -> TensorType:
        return self.half(x)

    def decompose(self, expansion: Expansion, x: Value) -> Value:
        a, b = expansion.call("Split", self.dim, expansion.widened(x), num_split=2)
        return expansion.cast(expansion.call("Mul", a, expansion.call("Sigmoid", b)), x.type.dtype)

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

    def decompose(self, expansion: Expansion, x: Value) -> list[Value]:
        a, b = expansion.call("Split", self.dim, expansion.widened(x), num_split=2)[:: -1 if self.activate_left else 1]
        gate = expansion.call("GeluV2", b, approximate=self._form)
        return [expansion.cast(y, x.type.dtype) for y in (expansion.call("Mul", a, gate), gate)]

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
