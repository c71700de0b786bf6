"""Arithmetic on two or three tensors that broadcast together."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, DataType, Node, Proto, TensorType, Value, polynomial
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule, axes, elementwise
from ge_builder.ops.inference.formats import tagged_format
from ge_builder.ops.inference.rules import broadcast, require_rank, require_real, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_number, is_float, only_for_export


def binary_proto(allowed: frozenset[DataType]) -> Proto:
    return Proto([Input("x1", allowed), Input("x2", allowed)], [Output("y", allowed)])


class Binary(Op):
    promotes = ("x1", "x2")
    any_rank = any_dtype = True
    linear: ClassVar[Sequence[str]] = ()

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        return TensorType(x1.dtype, broadcast(x1=x1, x2=x2))

    def index_rule(self, x1: TensorType, x2: TensorType) -> IndexRule:
        return elementwise(self, linear=() if x1.dtype is d.BOOL else self.linear)


class _Simple(Binary):
    numpy: ClassVar[Callable[[Array, Array], Array]]
    onnx_type: ClassVar[str]

    def kernel(self, x1: Array, x2: Array) -> Array:
        if x1.dtype == np.bool_:
            x1, x2 = x1.astype(np.int8), x2.astype(np.int8)
        return type(self).numpy(x1, x2)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        return onnx.multi(self.onnx_type, 1, as_number(onnx, x1), as_number(onnx, x2))[0]


_ARITHMETIC = d.UNARY | d.SIGNED | d.dtypes("BOOL UINT8")
for _name, _formula, _dtypes, _numpy in (
    ("Add", "x1 + x2", _ARITHMETIC | d.dtypes("STRING"), np.add),
    ("Sub", "x1 - x2", _ARITHMETIC | d.dtypes("UINT16"), np.subtract),
    ("Mul", "x1 * x2", _ARITHMETIC | d.dtypes("UINT16"), np.multiply),
):
    define(
        _name,
        _Simple,
        f"y = {_formula}, with broadcasting, in the operands' common dtype. Integers wrap around.",
        binary_proto(_dtypes),
        numpy=_numpy,
        onnx_type=_name,
        one_dtype=_name == "Sub",
        linear=("x1", "x2") if _name == "Mul" else ("x1 x2",),
        on_sizes=getattr(operator, _name.lower()),
    )


class _Extreme(_Simple):
    one_dtype = True

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        require_real("x1", x1)
        return super().infer(x1, x2)


for _name, _onnx_type, _extreme in (("Maximum", "Max", np.maximum), ("Minimum", "Min", np.minimum)):
    define(
        _name,
        _Extreme,
        f"y = {_onnx_type.lower()}(x1, x2), with broadcasting; NaN if either is.",
        binary_proto(d.FLOATS | d.INDEX | d.dtypes("DOUBLE INT8 UINT8")),
        numpy=_extreme,
        onnx_type=_onnx_type,
        on_sizes=polynomial.greatest if _name == "Maximum" else polynomial.least,
    )


class Pow(Binary):
    """y = x1 ** x2, with broadcasting, in the operands' common dtype.

    An integer to a negative power is truncated toward zero, as in PyTorch.
    """

    proto = binary_proto(d.FLOATS | d.SIGNED | d.dtypes("UINT8 DOUBLE COMPLEX64 COMPLEX128"))

    def kernel(self, x1: Array, x2: Array) -> Array:
        if x1.dtype.kind != "i":
            return np.asarray(np.power(x1, x2))
        power = np.power(x1, np.where(x2 < 0, x2 & 1, x2))
        return np.where((x2 < 0) & (np.abs(x1) != 1), 0, power)

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand) -> Operand:
        if is_float(x1):
            return onnx.Pow(x1, x2)
        # ONNX Runtime's Pow takes integers through floating point, so they are squared and multiplied.
        x1, x2 = as_number(onnx, x1), as_number(onnx, x2)
        if x2.value is not None and not x2.rank and 0 < x2.value <= 8:
            return functools.reduce(onnx.Mul, [x1] * int(x2.value))
        only_for_export(onnx, "NumPy raises integers to a power faster than the exact form in ONNX")
        negative = onnx.Less(x2, 0)
        bits = 8 * to_numpy(x2.ge_dtype).itemsize if x2.value is None else int(x2.value.max(initial=1)).bit_length()
        exponent, square, y = onnx.Where(negative, onnx.BitwiseAnd(x2, 1), x2), x1, onnx.constant(1, x1.dtype)
        for _ in range(bits):
            y = y * onnx.Where(onnx.Equal(onnx.BitwiseAnd(exponent, 1), 1), square, 1)
            exponent, square = exponent / 2, square * square
        return onnx.Where(onnx.And(negative, onnx.Not(onnx.Equal(onnx.Abs(x1), 1))), 0, y)


class ClipByValue(Op):
    """y = max(min(x, clip_value_max), clip_value_min), with broadcasting: where the bounds cross, the lower wins.

    Complex numbers are ordered by their real parts first, as in NumPy.
    """

    _TYPES = d.NUMBER - d.dtypes("UINT32 UINT64")
    proto = Proto(
        [Input("x", _TYPES), Input("clip_value_min", _TYPES), Input("clip_value_max", _TYPES)], [Output("y", _TYPES)]
    )
    promotes = ("x", "clip_value_min", "clip_value_max")
    one_dtype = any_rank = any_dtype = True

    def infer(self, x: TensorType, low: TensorType, high: TensorType) -> TensorType:
        return TensorType(x.dtype, broadcast(x=x, clip_value_min=low, clip_value_max=high))

    def index_rule(self, *_: TensorType) -> IndexRule:
        return elementwise(self)

    def kernel(self, x: Array, low: Array, high: Array) -> Array:
        return np.asarray(np.maximum(np.minimum(x, high), low))

    def lower(self, onnx: Emitter, x: Operand, low: Operand, high: Operand) -> Operand:
        return onnx.Max(onnx.Min(as_number(onnx, x), as_number(onnx, high)), as_number(onnx, low))


class BiasAdd(Op):
    """y = x + bias, with the vector `bias` along x's channels: the last axis, or axis 1 for NCHW and NCDHW.

    A format tag on x comes before `data_format`.
    """

    proto = Proto(
        [Input("x", d.NUMBER), Input("bias", d.NUMBER)],
        [Output("y", d.NUMBER)],
        [Attr("data_format", d.String, "NHWC")],
    )
    choices = {"data_format": ("NHWC", "NCHW", "NDHWC", "NCDHW", "ND")}
    promotes = ("x", "bias")
    one_dtype = any_rank = any_dtype = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        if tag := tagged_format(node, 0, ("NHWC", "NCHW", "NDHWC", "NCDHW")):
            self.data_format = tag

    def _axis(self, rank: int) -> int:
        return 1 if self.data_format.startswith("NC") else rank - 1

    def infer(self, x: TensorType, bias: TensorType) -> TensorType:
        require_rank("bias", bias, 1)
        if x.ranked:
            axis = self._axis(x.rank)
            if not 0 <= axis < x.rank:
                raise ShapeError(f"x {x} has no channel axis in the format {self.data_format}")
            require_shape("bias", bias, (x.shape[axis],), f"the channels of x {x} in the format {self.data_format}")
        return x

    def index_rule(self, x: TensorType, bias: TensorType) -> IndexRule:
        spelt = axes(x.rank)
        return IndexRule({"x": spelt, "bias": f"a{self._axis(x.rank)}"}, {"y": spelt}, linear=["x bias"])

    def decompose(self, expansion: Expansion, x: Value, bias: Value) -> Value:
        trailing = range(1, x.type.rank - self._axis(x.type.rank))
        return expansion.node("Add", x, expansion.call("Unsqueeze", bias, axes=trailing) if trailing else bias).outputs[
            0
        ]

    def kernel(self, x: Array, bias: Array) -> Array:
        return np.asarray(x + np.expand_dims(bias, tuple(range(1, x.ndim - self._axis(x.ndim)))))

    def lower(self, onnx: Emitter, x: Operand, bias: Operand) -> Operand:
        axis = self._axis(x.rank)
        if min(x.shape[axis], bias.shape[0]) < 0:
            onnx.require(onnx.Equal(onnx.dim(x, axis), onnx.dim(bias, 0)))
        trailing = range(1, x.rank - axis)
        return as_number(onnx, x) + as_number(onnx, onnx.Unsqueeze(bias, trailing) if trailing else bias)
