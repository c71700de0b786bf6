"""Activations and softmax."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value, sizes
from ge_builder.ir.dtypes import COMPLEX, FLOATING, INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule, axes, elementwise
from ge_builder.ops.inference.rules import axis_of, require_dtype, require_float
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

_WITH_DOUBLE = d.FLOATS | {d.DOUBLE}
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _unary(dtypes: frozenset[DataType], *attrs: Attr) -> Proto:
    return Proto([Input("x", dtypes)], [Output("y", dtypes)], attrs)


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def gelu(x: Array, approximate: str) -> Array:
    """`approximate` is "tanh" or "none"."""
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    result: Array = 0.5 * x * _erfc(-x / math.sqrt(2))
    return result


def _lower_sigmoid(onnx: Emitter, x: Operand) -> Operand:
    # ONNX Runtime's Sigmoid is only good to 1e-7 absolute, which leaves no digit of a small result.
    return onnx.Reciprocal(onnx.Exp(-x) + 1)


def _lower_swish(onnx: Emitter, x: Operand, scale: float) -> Operand:
    if x.dtype is d.FLOAT and not onnx.exporting:
        return onnx.contrib("QuickGelu", x, alpha=float(scale))
    return x * onnx.Sigmoid(x if scale == 1 else x * scale)


class _OnEachElement(Op):
    most_axes = 8

    def index_rule(self, *_: TensorType) -> IndexRule:
        return elementwise(self)


class _Activation(_OnEachElement):
    def infer(self, x: TensorType) -> TensorType:
        require_float("x", x)
        return x


class _AlsoComplex(_OnEachElement):
    def infer(self, x: TensorType) -> TensorType:
        require_dtype("x", x, FLOATING | COMPLEX, "a floating-point or complex")
        return x


class Relu(_OnEachElement):
    """y = max(x, 0)."""

    proto = _unary(_WITH_DOUBLE | d.SIGNED | d.dtypes("UINT8 UINT16 QINT8"))

    def infer(self, x: TensorType) -> TensorType:
        require_dtype("x", x, FLOATING | INTEGRAL, "a floating-point or integer")
        return x

    def kernel(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Where(onnx.Less(x, 0), 0, x) if x.dtype is d.INT64 else onnx.Relu(x)


class Sigmoid(_AlsoComplex):
    """y = 1 / (1 + exp(-x))."""

    proto = _unary(d.UNARY)

    def kernel(self, x: Array) -> Array:
        return sigmoid(x)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return _lower_sigmoid(onnx, x)


class Tanh(_AlsoComplex):
    """y = tanh(x)."""

    proto = _unary(d.UNARY)

    def kernel(self, x: Array) -> Array:
        return np.tanh(x)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Tanh(x)


class _Gelu(_Activation):
    def kernel(self, x: Array) -> Array:
        return gelu(x, self.approximate)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        if x.dtype is d.DOUBLE:
            raise NoOnnxForm("ONNX Runtime has no float64 Gelu")
        return onnx.Gelu(x, approximate=self.approximate)


class Gelu(_Gelu):
    """y = 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))): the tanh form, unlike PyTorch's default."""

    proto = _unary(d.FLOATS)
    approximate = "tanh"


class GeluV2(_Gelu):
    """y = 0.5 * x * (1 + erf(x / sqrt(2))); with `approximate="tanh"`, the same as Gelu."""

    proto = _unary(d.FLOATS, Attr("approximate", d.String, "none"))
    choices = {"approximate": ("none", "tanh")}

    def decompose(self, expansion: Expansion, x: Value) -> Value | None:
        return expansion.call("Gelu", x) if self.approximate == "tanh" else None


class _Swish(_Activation):
    def decompose(self, expansion: Expansion, x: Value) -> Value:
        wide = expansion.widened(x)
        gate = expansion.call("Sigmoid", wide if self.scale == 1 else expansion.call("Mul", wide, self.scale))
        return expansion.cast(expansion.call("Mul", wide, gate), x.type.dtype)

    def kernel(self, x: Array) -> Array:
        return x * sigmoid(self.scale * x)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return _lower_swish(onnx, x, self.scale)


class FastGelu(_Swish):
    """y = x * sigmoid(1.702 * x)."""

    proto = _unary(d.FLOATS)
    scale = 1.702


class Swish(_Swish):
    """y = x * sigmoid(scale * x); SiLU by default."""

    proto = _unary(d.FLOATS, Attr("scale", d.Float, 1.0))


class SwiGlu(Op):
    """y = a * sigmoid(a) * b, where a and b are the first and the second half of x along `dim`."""

    proto = _unary(d.FLOATS, Attr("dim", d.Int, -1))

    def infer(self, x: TensorType) -> TensorType:
        require_float("x", x)
        axis = axis_of(self.dim, x.rank, "dim")
        size = x.shape[axis]
        if size > 0 and size % 2:
            raise ShapeError(f"x {x} can't be halved along dim {self.dim}, whose size {size} is odd")
        return TensorType(x.dtype, (*x.shape[:axis], sizes.quotient(size, 2), *x.shape[axis + 1 :]))

    def index_rule(self, x: TensorType) -> IndexRule:
        return IndexRule({"x": axes(x.rank, {self.dim: "(2 f)"})}, {"y": axes(x.rank, {self.dim: "f"})})

    def decompose(self, expansion: Expansion, x: Value) -> Value:
        a, b = expansion.call("Split", self.dim, expansion.widened(x), num_split=2)
        return expansion.cast(expansion.call("Mul", expansion.call("Swish", a), b), x.type.dtype)

    def kernel(self, x: Array) -> Array:
        a, b = np.split(x, 2, self.dim)
        result: Array = a * sigmoid(a) * b
        return result

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        a, b = onnx.multi("Split", 2, x, axis=self.dim, num_outputs=2)
        return _lower_swish(onnx, a, 1.0) * b


class _Softmax(Op):
    logarithmic = False
    most_axes = 8

    def check_attrs(self) -> None:
        if not self.axes:
            raise OperatorError("axes is empty; name at least one axis, such as [-1]")

    def infer(self, x: TensorType) -> TensorType:
        name = self.proto.inputs[0].name
        require_float(name, x)
        if len({axis_of(axis, max(x.rank, 1)) for axis in self.axes}) < len(self.axes):
            raise ShapeError(f"axes {self.axes} name an axis of {name} {x} twice")
        return TensorType(self.result_dtypes(x)[0], x.shape)

    def index_rule(self, x: TensorType) -> IndexRule:
        spelt, whole = axes(x.rank), " ".join(f"a{axis % max(x.rank, 1)}" for axis in self.axes)
        return IndexRule({self.proto.inputs[0].name: spelt}, {self.proto.outputs[0].name: spelt}, whole=whole)

    def decompose(self, expansion: Expansion, x: Value) -> Value:
        call, wide = expansion.call, expansion.widened(x)
        over = expansion.const([axis % max(x.type.rank, 1) for axis in self.axes], d.INT64)
        shifted = call("Sub", wide, call("ReduceMax", wide, over, keep_dims=True))
        powers = call("Exp", shifted)
        total = call("ReduceSum", powers, over, keep_dims=True)
        y = call("Sub", shifted, call("Log", total)) if self.logarithmic else call("RealDiv", powers, total)
        return expansion.cast(y, self.result_dtypes(x.type)[0])

    def kernel(self, x: Array) -> Array:
        over = tuple(self.axes) if x.ndim else ()
        shifted = x - x.max(over, keepdims=True, initial=-np.inf)
        powers = np.exp(shifted)
        if not self.logarithmic:
            return np.asarray(powers / powers.sum(over, keepdims=True))
        ones = np.floor(powers)  # summed apart, so that the log of a probability near 1 keeps its digits
        rest = (powers - ones).sum(over, keepdims=True) + (ones.sum(over, keepdims=True) - 1)
        return np.asarray(shifted - np.log1p(rest))

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        if not x.rank:
            return x - x if self.logarithmic else onnx.Exp(x - x)
        y = self._lowered(onnx, x)
        if not self.logarithmic or onnx.exporting:
            return y
        # The log of a probability near 1 has lost its digits, which the sum of the other probabilities still has.
        is_near = onnx.Greater(y, -1e-3 if x.dtype is d.FLOAT else -1e-7)
        rest = onnx.ReduceSum(onnx.Where(is_near, 0.0, onnx.Exp(y)), self.axes)
        return onnx.Where(is_near, rest * (rest * -0.5 - 1), y)

    def _lowered(self, onnx: Emitter, x: Operand) -> Operand:
        if len(self.axes) == 1 and x.dtype is d.FLOAT:
            return (onnx.LogSoftmax if self.logarithmic else onnx.Softmax)(x, axis=self.axes[0])
        shifted = x - onnx.ReduceMax(x, self.axes)
        powers = onnx.Exp(shifted)
        total = onnx.ReduceSum(powers, self.axes)
        return shifted - onnx.Log(total) if self.logarithmic else powers / total


class SoftmaxV2(_Softmax):
    """y = exp(x) / sum(exp(x)), summed over all of `axes` together. With `half_to_float`, float16 gives float32."""

    proto = _unary(_WITH_DOUBLE, Attr("axes", d.ListInt, [-1]), Attr("half_to_float", d.Bool, False))

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        dtype = operands[0].dtype
        return [d.FLOAT if self.half_to_float and dtype is d.FLOAT16 else dtype]


class LogSoftmaxV2(_Softmax):
    """logsoftmax = logits - log(sum(exp(logits))), summed over all of `axes` together."""

    proto = Proto(
        [Input("logits", _WITH_DOUBLE)], [Output("logsoftmax", _WITH_DOUBLE)], [Attr("axes", d.ListInt, [-1])]
    )
    logarithmic = True
