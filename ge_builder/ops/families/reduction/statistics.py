"""Norms, deviations and other reductions of a function of the elements. Half precision accumulates in float32."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ge_builder.error import DTypeError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.reduction.reduce import (
    _KEEP_DIMS,
    _Arithmetic,
    _count,
    _emit_arithmetic,
    _emit_extreme,
    _mean,
    _Reduction,
    _sum,
)
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.rules import broadcasts_to, dtype_attr, may_equal, product, require_float
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import known_ints

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion

_REDUCES_ALL = Attr("noop_with_empty_axes", d.Bool, False)
_NOOP_NOTES = ("Warns when `noop_with_empty_axes` takes effect, since an A2 ignores it.",)
_KEEPDIM = Attr("keepdim", d.Bool, False)
Axes = tuple[int, ...]


def _proto(*attrs: Attr) -> Proto:
    return Proto([Input("x", d.FLOATS)], [Output("y", d.FLOATS)], attrs)


class ReduceMeanWithCast(_Arithmetic):
    """y = ReduceMean of x converted to `dtype`, or of x itself if that is DT_UNDEFINED: `torch.mean(dtype=...)`."""

    proto = Proto(
        [Input("x", d.NUMBER), Input("axes", d.INDEX)],
        [Output("y", d.NUMBER)],
        [_KEEP_DIMS, Attr("noop_with_empty_axes", d.Bool, True), Attr("dtype", d.Type, d.UNDEFINED)],
    )
    over: ClassVar[Any] = staticmethod(_mean)
    emit = staticmethod(_emit_arithmetic("ReduceMean"))

    def _dtype(self, x: TensorType) -> DataType:
        if self.dtype == d.BOOL:
            raise DTypeError("dtype must be a dtype of numbers, not DT_BOOL")
        return super()._dtype(x) if self.dtype == d.UNDEFINED else dtype_attr("dtype", self.dtype)

    def decompose(self, expansion: Expansion, x: Value, axes: Value) -> Value:
        attrs = {"keep_dims": self.keep_dims, "noop_with_empty_axes": self.noop_with_empty_axes}
        return expansion.node("ReduceMean", expansion.cast(x, self._dtype(x.type)), axes, **attrs).outputs[0]

    def kernel(self, x: Array, axes: Array) -> Array:
        return super().kernel(widened(converted(x, self.results[0].dtype)), axes)

    def lower(self, onnx: Emitter, x: Operand, axes: Operand) -> Operand:
        dtype = self.results[0].dtype
        cast = x if dtype is x.ge_dtype else onnx.rounded(emit_converted(onnx, x, dtype), dtype)
        return super().lower(onnx, Operand(onnx, cast.name, cast.dtype, x.shape), axes)


class ReduceLogSumExp(_Reduction):
    """y = log(sum(exp(x))) over `axes`, which are dropped, or kept as 1 with `keep_dims`.

    Empty `axes` reduce everything, or nothing with `noop_with_empty_axes`. Large elements don't overflow here; for a
    board, torchair subtracts the maximum first.
    """

    proto = Proto([Input("x", d.FLOATS), Input("axes", d.INDEX)], [Output("y", d.FLOATS)], [_KEEP_DIMS, _REDUCES_ALL])
    notes = _NOOP_NOTES

    def _dtype(self, x: TensorType) -> DataType:
        require_float("x", x)
        return x.dtype

    def limits(self, x: TensorType, axes: TensorType) -> Iterator[str]:
        if self.noop_with_empty_axes and axes.size == 0 and x.rank:
            yield "an A2 ignores noop_with_empty_axes=True"

    def decompose(self, expansion: Expansion, x: Value, axes: Value) -> Value | None:
        if not (reduced := self._known_axes(x.type, axes.type)):
            return None
        call, wide, over = expansion.call, expansion.widened(x), list(reduced)
        peak = call("ReduceMax", wide, over, keep_dims=True)
        shift = call("SelectV2", call("IsInf", peak), 0.0, peak)
        total = call("ReduceSum", call("Exp", call("Sub", wide, shift)), over, keep_dims=True)
        y = call("Add", call("Log", total), shift)
        return expansion.cast(y if self.keep_dims else call("Squeeze", y, axis=over), x.type.dtype)

    def kernel(self, x: Array, axes: Array) -> Array:
        over = self._axes(axes.ravel().tolist(), x.ndim)
        peak = np.max(x, over, keepdims=True, initial=-np.inf)
        shift = np.where(np.isfinite(peak), peak, 0)
        return np.reshape(np.log(_sum(np.exp(x - shift), over)) + shift.squeeze(over), self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, axes: Operand) -> Operand:
        if not (over := self._axes(known_ints(axes), x.rank)):
            return x
        peak = onnx.ReduceMax(x, over)
        shift = onnx.Where(onnx.Less(onnx.Abs(peak), math.inf), peak, 0)
        y = onnx.Log(onnx.ReduceSum(onnx.Exp(x - shift), over)) + shift
        return y if self.keep_dims else onnx.Squeeze(y, over)


class _OverListedAxes(_Reduction):
    """A reduction whose axes are the attribute that `axes_attr` names.

    A subclass states it three times: `of_arrays` in NumPy, `of_operands` in ONNX and `of_values` in other operators.
    """

    axes_attr = "axes"
    noop_with_empty_axes = False

    def limits(self, x: TensorType, *_: Any) -> Iterator[str]:
        if self.noop_with_empty_axes and "noop_with_empty_axes" in self.proto.attr and not self.reduced(x.rank):
            yield "an A2 ignores noop_with_empty_axes=True"

    def reduced(self, rank: int) -> Axes:
        return self._axes(getattr(self, self.axes_attr), rank)

    def _dtype(self, x: TensorType) -> DataType:
        require_float("x", x)
        return x.dtype

    def infer(self, x: TensorType, *_: Any) -> Any:
        return TensorType(self._dtype(x), self._shape(x, tuple(getattr(self, self.axes_attr))))

    def _known_axes(self, x: TensorType, *_: object) -> Axes:
        return self.reduced(x.rank)

    def size_elements(self, x: TensorType, *_: TensorType) -> list[int | None] | None:
        return super().size_elements(x, x)

    def index_rule(self, x: TensorType, *others: TensorType) -> IndexRule:
        rule, names = self._rule_over(x, self.reduced(x.rank)), spelt_axes(x.rank).split()
        inputs = {
            port.name: " ".join(names[x.rank - operand.rank :])
            for port, operand in zip(self.proto.inputs, (x, *others), strict=True)
        }
        return IndexRule(inputs, {port.name: rule.outputs["y"] for port in self.proto.outputs}, reduced=rule.reduced)

    def decompose(self, expansion: Expansion, x: Value, *others: Value) -> list[Value] | None:
        if not (axes := list(self.reduced(x.type.rank))):
            return None
        made = self.of_values(expansion, expansion.widened(x), axes, *map(expansion.widened, others))
        return made and [expansion.cast(y, x.type.dtype) for y in made]

    def summed(self, expansion: Expansion, x: Value, axes: list[int]) -> Value:
        return expansion.node("ReduceSum", x, axes, keep_dims=self.keep_dims).outputs[0]

    def kernel(self, x: Array, *others: Array) -> Any:
        return np.reshape(self.of_arrays(x, self.reduced(x.ndim), *others), self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, *others: Operand) -> Any:
        return self.of_operands(onnx, x, self.reduced(x.rank), *others)

    def lower_sum(self, onnx: Emitter, x: Operand, axes: Axes) -> Operand:
        return onnx.ReduceSum(x, axes, keepdims=int(self.keep_dims)) if axes else x


class ReduceProdD(_OverListedAxes, _Arithmetic):
    """y = the product of x over the attribute `axes`, as ReduceProd. Empty `axes` reduce nothing (a guess)."""

    _TYPES = d.dtypes("FLOAT FLOAT16 INT8 UINT8 INT32")
    proto = Proto([Input("x", _TYPES)], [Output("y", _TYPES)], [Attr("axes", d.ListInt), _KEEP_DIMS])
    also_on_boards = frozenset({d.BF16})
    noop_with_empty_axes = True
    combines = "prod"

    def guesses(self, x: TensorType) -> Iterator[str]:
        if x.rank and not self.axes:
            yield "empty axes are taken to reduce nothing"

    def _dtype(self, x: TensorType) -> DataType:
        return _Arithmetic._dtype(self, x)

    def of_arrays(self, x: Array, axes: Axes) -> Array:
        return np.asarray(np.prod(x, axes))

    def of_operands(self, onnx: Emitter, x: Operand, axes: Axes) -> Operand:
        return _emit_arithmetic("ReduceProd")(onnx, x, axes, int(self.keep_dims)) if axes else x

    def of_values(self, expansion: Expansion, x: Value, axes: list[int]) -> list[Value]:
        return [expansion.call("ReduceProd", x, axes, keep_dims=self.keep_dims)]


class SquareSumV1(_OverListedAxes):
    """y = the sum of x * x over the axes `axis`, which are dropped, or kept as 1 with `keep_dims`.

    An empty `axis` reduces everything, or nothing with `noop_with_empty_axes`.
    """

    proto = _proto(Attr("axis", d.ListInt), _KEEP_DIMS, _REDUCES_ALL)
    notes = _NOOP_NOTES
    axes_attr = "axis"
    combines = "sum"

    def of_arrays(self, x: Array, axes: Axes) -> Array:
        return _sum(x * x, axes)

    def of_operands(self, onnx: Emitter, x: Operand, axes: Axes) -> Operand:
        return self.lower_sum(onnx, x * x, axes)

    def of_values(self, expansion: Expansion, x: Value, axes: list[int]) -> list[Value]:
        return [self.summed(expansion, expansion.call("Mul", x, x), axes)]


class _WithKeepdim(_OverListedAxes):
    @property
    def keep_dims(self) -> bool:
        return bool(self.keepdim)


class LpNormV2(_WithKeepdim):
    """y = max(sum(|x| ** p) ** (1 / p), epsilon) over `axes`, or over everything if there are none.

    As in `torch.linalg.vector_norm`, a `p` of 0 counts the elements that are not 0, infinity gives the greatest |x| and
    minus infinity the least. The axes are dropped, or kept as 1 with `keepdim`. For float16, an epsilon above 0 is at
    least 1e-7.
    """

    proto = _proto(Attr("p", d.Float, 2.0), Attr("axes", d.ListInt, []), _KEEPDIM, Attr("epsilon", d.Float, 1e-12))

    @property
    def _floor(self) -> float:
        (y,) = self.results or [value.type for value in self.node.outputs]
        return float(max(self.epsilon, 1e-7) if self.epsilon and y.dtype is d.FLOAT16 else self.epsilon)

    def of_arrays(self, x: Array, axes: Axes) -> Array:
        size = np.abs(x)
        if math.isinf(self.p):
            norm = (np.max if self.p > 0 else np.min)(size, axes, initial=-self.p)
        else:
            norm = _sum(size**self.p, axes) ** (1 / self.p) if self.p else _sum(size != 0, axes)
        return np.asarray(np.maximum(norm, self._floor))

    def of_operands(self, onnx: Emitter, x: Operand, axes: Axes) -> Operand:
        size = onnx.Abs(x)
        if math.isinf(self.p):
            extreme = _emit_extreme("ReduceMax" if self.p > 0 else "ReduceMin")
            norm = extreme(onnx, size, axes, int(self.keepdim)) if axes else size
        elif self.p:
            norm = onnx.Pow(self.lower_sum(onnx, onnx.Pow(size, float(self.p)), axes), 1 / self.p)
        else:
            norm = self.lower_sum(onnx, onnx.cast(onnx.Not(onnx.Equal(x, 0)), x.dtype), axes)
        return onnx.Max(norm, self._floor)

    def of_values(self, expansion: Expansion, x: Value, axes: list[int]) -> list[Value]:
        call, size = expansion.call, expansion.call("Abs", x)
        if math.isinf(self.p):
            norm = call("ReduceMax" if self.p > 0 else "ReduceMin", size, axes, keep_dims=self.keepdim)
        elif self.p:
            norm = call("Pow", self.summed(expansion, call("Pow", size, float(self.p)), axes), 1 / self.p)
        else:
            norm = self.summed(expansion, expansion.cast(call("NotEqual", x, 0.0), x.type.dtype), axes)
        return [call("Maximum", norm, self._floor)]


class _Deviation(_WithKeepdim):
    axes_attr = "dim"

    @property
    def _lost(self) -> int:
        """The degrees of freedom that the mean took."""
        return int(self.correction)

    def variance(self, x: Array, axes: Axes, mean: Array) -> Array:
        count = math.prod(x.shape[axis] for axis in axes)
        return np.asarray(_sum(np.square(x - mean), axes) / max(count - self._lost, 0))

    def lower_variance(self, onnx: Emitter, x: Operand, axes: Axes, mean: Operand) -> Operand:
        centred, count = x - mean, _count(onnx, x, axes) if axes else onnx.constant(np.int64(1))
        return self.lower_sum(onnx, centred * centred, axes) / onnx.cast(onnx.Max(count - self._lost, 0), x.dtype)

    def decomposed_variance(self, expansion: Expansion, x: Value, axes: list[int], mean: Value) -> Value | None:
        if (count := product(x.type.shape[axis] for axis in axes)) <= max(self._lost, 0):
            return None
        centred = expansion.call("Sub", x, mean)
        total = self.summed(expansion, expansion.call("Mul", centred, centred), axes)
        return expansion.node("RealDiv", total, float(count - self._lost)).outputs[0]


class ReduceStdV2(_Deviation):
    """std = sqrt(sum((x - mean) ** 2) / (n - correction)) and the mean, over `dim` or everything: `torch.std_mean`.

    The axes are dropped, or kept as 1 with `keepdim`. Without `is_mean_out` a board does not write `mean`.
    """

    proto = Proto(
        [Input("x", d.FLOATS)],
        [Output("std", d.FLOATS), Output("mean", d.FLOATS)],
        [Attr("dim", d.ListInt, []), Attr("correction", d.Int, 1), _KEEPDIM, Attr("is_mean_out", d.Bool, True)],
    )

    def infer(self, x: TensorType, *_: Any) -> Any:
        return [super().infer(x)] * 2

    def of_values(self, expansion: Expansion, x: Value, axes: list[int]) -> list[Value] | None:
        call, mean = expansion.call, expansion.call("ReduceMean", x, axes, keep_dims=True)
        if (variance := self.decomposed_variance(expansion, x, axes, mean)) is None:
            return None
        return [call("Sqrt", variance), mean if self.keepdim else call("Squeeze", mean, axis=axes)]

    def kernel(self, x: Array, *_: Array) -> Any:
        axes = self.reduced(x.ndim)
        mean = _mean(x, axes)
        std = np.sqrt(self.variance(x, axes, np.expand_dims(mean, axes)))
        return [np.reshape(y, self.results[0].shape) for y in (std, mean)]

    def of_operands(self, onnx: Emitter, x: Operand, axes: Axes) -> list[Operand]:
        mean = _emit_arithmetic("ReduceMean")(onnx, x, axes, 1) if axes else x
        std = onnx.Sqrt(self.lower_variance(onnx, x, axes, mean))
        return [std, onnx.Squeeze(mean, axes) if axes and not self.keepdim else mean]


class ReduceStdWithMean(_Deviation):
    """y = sqrt(variance), where variance = sum((x - mean) ** 2) / (n - correction) over `dim` or everything.

    `mean` is given, and broadcasts to x. `correction` counts only with `unbiased`. With `invert`, y is
    1 / sqrt(variance + epsilon) (suggested). The axes are dropped, or kept as 1 with `keepdim`.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("mean", d.FLOATS)],
        [Output("y", d.FLOATS)],
        [
            Attr("dim", d.ListInt, []),
            Attr("unbiased", d.Bool, True),
            _KEEPDIM,
            Attr("invert", d.Bool, False),
            Attr("epsilon", d.Float, 0.001),
            Attr("correction", d.Int, 1),
        ],
    )
    notes = ("Warns unless mean has the shape of x.",)

    @property
    def _lost(self) -> int:
        return int(self.correction if self.unbiased else 0)

    def infer(self, x: TensorType, *others: Any) -> Any:
        (mean,) = others
        if x.ranked and mean.ranked and not broadcasts_to(mean.shape, x.shape):
            raise ShapeError(f"mean {mean} does not broadcast to x {x}")
        return super().infer(x)

    def limits(self, x: TensorType, *others: Any) -> Iterator[str]:
        (mean,) = others
        if not may_equal(x.shape, mean.shape):
            yield f"mean {mean} does not have the shape of x {x}; Expand it first"

    def of_arrays(self, x: Array, axes: Axes, mean: Array) -> Array:
        variance = self.variance(x, axes, mean)
        return np.asarray(1 / np.sqrt(variance + self.epsilon) if self.invert else np.sqrt(variance))

    def of_operands(self, onnx: Emitter, x: Operand, axes: Axes, mean: Operand) -> Operand:
        variance = self.lower_variance(onnx, x, axes, onnx.cast(mean, x.dtype))
        return 1 / onnx.Sqrt(variance + self.epsilon) if self.invert else onnx.Sqrt(variance)

    def of_values(self, expansion: Expansion, x: Value, axes: list[int], mean: Value) -> list[Value] | None:
        if (variance := self.decomposed_variance(expansion, x, axes, mean)) is None:
            return None
        call = expansion.call
        return [call("Rsqrt", call("Add", variance, self.epsilon)) if self.invert else call("Sqrt", variance)]
