"""Sums, means, extremes, products and logic over axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import DTypeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, DataType, Proto, Shape, TensorType, Value, polynomial, sizes
from ge_builder.ir.dtypes import FLOATING, INTEGRAL
from ge_builder.ir.polynomial import Number
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.rules import axis_of, distinct_axes, integer_scalar, integer_vector
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import as_bool, as_number, is_float, known_int, known_ints, only_for_export

_KEEP_DIMS = Attr("keep_dims", d.Bool, False)
_PROTO = Proto(
    [Input("x", d.NUMBER), Input("axes", d.INDEX)],
    [Output("y", d.NUMBER)],
    [_KEEP_DIMS, Attr("noop_with_empty_axes", d.Bool, True)],
)
_ON_SIZES: dict[str, Callable[[Number, Number], Number]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": polynomial.greatest,
    "min": polynomial.least,
}
_AXES = "Reduced axes are dropped, or kept as 1 with `keep_dims`. Empty `axes` reduce nothing"
_ALL_AXES = f"{_AXES}, or everything without\n`noop_with_empty_axes`, which warns because an A2 ignores it."


def _require_number(x: TensorType) -> None:
    if x.dtype is d.BOOL:
        raise DTypeError(f"x {x} must hold numbers, since the result keeps its dtype; convert it with Cast")


class _Reduction(Op):
    any_rank = any_dtype = True
    noop_with_empty_axes = True
    combines: ClassVar[str | None] = None
    """How the results for parts of a reduced axis give the whole's, as `IndexRule.reduced` names it."""
    is_linear: ClassVar[bool] = False
    over: ClassVar[Callable[[Array, tuple[int, ...]], Array]]
    emit: ClassVar[Callable[[Emitter, Operand, tuple[int, ...], int], Operand]]

    def _axes(self, given: Iterable[int], rank: int) -> tuple[int, ...]:
        # As in NumPy and PyTorch, a scalar may be reduced over axis 0 or -1.
        axes = distinct_axes(given, max(rank, 1), "axes")
        return axes[:rank] if axes or self.noop_with_empty_axes else tuple(range(rank))

    def _dtype(self, x: TensorType) -> DataType:
        return x.dtype

    def infer(self, x: TensorType, axes: TensorType) -> TensorType:
        return TensorType(self._dtype(x), self._shape(x, integer_vector("axes", axes)))

    def limits(self, x: TensorType, axes: TensorType) -> Iterator[str]:
        if not self.noop_with_empty_axes and axes.size == 0 and x.rank:
            yield "an A2 ignores noop_with_empty_axes=False; name the axes"

    def _known_axes(self, x: TensorType, axes: TensorType) -> tuple[int, ...] | None:
        return None if axes.value is None else self._axes(axes.value.ravel().tolist(), x.rank)

    def index_rule(self, x: TensorType, *others: TensorType) -> IndexRule | None:
        if [port.name for port in self.proto.inputs] != ["x", "axes"]:
            return None
        reduced = self._known_axes(x, others[0])
        return None if reduced is None else self._rule_over(x, reduced)

    def _rule_over(self, x: TensorType, reduced: tuple[int, ...]) -> IndexRule:
        dtype = self.results[0].dtype
        combines = None if dtype is d.BOOL else self.combines  # no collective reduces bools
        return IndexRule(
            {"x": spelt_axes(x.rank)},
            {"y": spelt_axes(x.rank, dict.fromkeys(reduced, "1" if self.keep_dims else ""))},
            reduced={f"a{axis}": combines for axis in reduced if combines},
            linear=["x"] * (self.is_linear and (combines == "sum" or dtype not in INTEGRAL)),
            product=combines == "sum",
        )

    def size_elements(self, x: TensorType, *others: TensorType) -> list[int | None] | None:
        items = [item for item in x.elements or () if item is not None]
        if not self.combines or x.rank != 1 or len(items) != x.size or self._known_axes(x, others[0]) != (0,):
            return None
        return [sizes.size_of(functools.reduce(_ON_SIZES[self.combines], map(sizes.number_of, items)))]

    def _shape(self, x: TensorType, given: tuple[int | None, ...] | None) -> Shape:
        if not x.ranked:
            return UNKNOWN_RANK
        if given is None or None in given:
            if self.keep_dims:
                return tuple(1 if size == 1 else -1 for size in x.shape)
            return UNKNOWN_RANK if given is None else (-1,) * (x.rank - len(given))
        axes = self._axes((axis for axis in given if axis is not None), x.rank)
        return tuple(1 if k in axes else size for k, size in enumerate(x.shape) if self.keep_dims or k not in axes)

    def kernel(self, x: Array, axes: Array) -> Array:
        return np.reshape(type(self).over(x, self._axes(axes.ravel().tolist(), x.ndim)), self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, axes: Operand) -> Operand:
        reduced = self._axes(known_ints(axes), x.rank)
        return type(self).emit(onnx, x, reduced, int(self.keep_dims)) if reduced else x


class _Arithmetic(_Reduction):
    def _dtype(self, x: TensorType) -> DataType:
        _require_number(x)
        return x.dtype


class _Logic(_Reduction):
    extreme: ClassVar[str]
    """The reduction that gives this one on zeros and ones."""

    def _dtype(self, x: TensorType) -> DataType:
        return d.BOOL

    def decompose(self, expansion: Expansion, x: Value, axes: Value) -> Value:
        flags = expansion.cast(expansion.cast(x, d.BOOL), d.INT32)
        extreme = expansion.call(self.extreme, flags, axes, keep_dims=self.keep_dims)
        return expansion.node("Greater", extreme, 0).outputs[0]


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    """In 64 bits: NumPy adds along an outer axis one element at a time, and float32 would drift."""
    return np.asarray(np.sum(x, axes, np.result_type(x, np.float64) if x.dtype.kind in "fc" else None))


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype.kind in "fc":
        return _sum(x, axes) / count
    # The sum of 64-bit integers may not fit, so each is divided first and the remainders are carried.
    divisor = max(count, 1)
    quotients, remainders = np.divmod(x.astype(np.uint64 if x.dtype.kind == "u" else np.int64), divisor)
    carried, left = np.divmod(_sum(remainders, axes), divisor)
    floor = _sum(quotients, axes) + carried
    return np.asarray(floor + ((floor < 0) & (left != 0)))


def _bounds(x: Array) -> tuple[complex, complex]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    if x.dtype.kind == "c":
        return complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    return (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)


def _count(onnx: Emitter, x: Operand, axes: tuple[int, ...]) -> Operand:
    return onnx.Squeeze(functools.reduce(onnx.Mul, [onnx.dim(x, axis) for axis in axes]))


def _integer_sum(onnx: Emitter, y: Operand, axis: int, size: int) -> Operand:
    sums = onnx.CumSum(onnx.Pad(y, [1, 0], None, [axis]), np.int64(axis))  # the added zero serves an empty axis
    return onnx.Gather(sums, [-1], axis=axis)


def _integer_product(onnx: Emitter, y: Operand, axis: int, size: int) -> Operand:
    if size < 0:
        raise NoOnnxForm("an exact product of integers needs the size of each reduced axis")
    padded = 1 << max(size - 1, 0).bit_length()
    y = onnx.Pad(y, [0, padded - size], 1, [axis])
    for _ in range(padded.bit_length() - 1):
        y = onnx.Mul(*onnx.multi("Split", 2, y, axis=axis, num_outputs=2))
    return y


def _integer_mean(onnx: Emitter, y: Operand, count: Operand, total: Callable[[Operand], Operand]) -> Operand:
    """As `_mean`, with ONNX's division, which truncates."""
    quotients = y / count
    remainder = total(y - quotients * count)
    carried = remainder / count
    whole, left = total(quotients) + carried, remainder - carried * count
    return whole - onnx.Sign(whole) * onnx.cast(onnx.Less(onnx.Sign(whole) * left, 0), d.INT64)


def _emit_arithmetic(op_type: str) -> Callable[..., Operand]:
    def emit(onnx: Emitter, x: Operand, axes: tuple[int, ...], keepdims: int) -> Operand:
        def reduced(y: Operand) -> Operand:
            for axis in axes:
                y = (_integer_product if op_type == "ReduceProd" else _integer_sum)(onnx, y, axis, x.shape[axis])
            return y if keepdims else onnx.Squeeze(y, axes)

        if not is_float(x):  # ONNX Runtime's own reductions take integers through floating point
            only_for_export(onnx, "NumPy reduces integers faster than the exact form in ONNX")
            y = onnx.cast(x, d.INT64)
            if op_type != "ReduceMean":
                return reduced(y)
            count = onnx.Max(_count(onnx, x, axes), 1)
            if x.dtype is not d.UINT64:
                return _integer_mean(onnx, y, count, reduced)
            quotients = onnx.cast(x / onnx.cast(count, d.UINT64), d.INT64)
            return reduced(quotients) + reduced(y - quotients * count) / count
        if op_type == "ReduceMean" and min(x.shape[axis] for axis in axes) < 1:
            # ONNX leaves the mean of nothing undefined.
            return onnx.ReduceSum(x, axes, keepdims=keepdims) / onnx.cast(_count(onnx, x, axes), x.dtype)
        return onnx.multi(op_type, 1, x, axes, keepdims=keepdims)[0]

    return emit


def any_over(onnx: Emitter, x: Operand, axes: tuple[int, ...], keepdims: int) -> Operand:
    flags = onnx.cast(as_bool(onnx, x), d.UINT8)
    return as_bool(onnx, onnx.ReduceMax(flags, axes, keepdims=keepdims))


def _all_over(onnx: Emitter, x: Operand, axes: tuple[int, ...], keepdims: int) -> Operand:
    return onnx.Not(any_over(onnx, onnx.Not(as_bool(onnx, x)), axes, keepdims))


def _emit_extreme(op_type: str) -> Callable[..., Operand]:
    def emit(onnx: Emitter, x: Operand, axes: tuple[int, ...], keepdims: int) -> Operand:
        y = onnx.multi(op_type, 1, as_number(onnx, x), axes, keepdims=keepdims)[0]
        # ONNX Runtime skips NaN.
        return onnx.Where(any_over(onnx, onnx.IsNaN(x), axes, keepdims), math.nan, y) if is_float(x) else y

    return emit


for _name, _formula, _over, _combines in (
    ("ReduceSum", "sum of x over `axes`", _sum, "sum"),
    ("ReduceProd", "product of x over `axes`", np.prod, "prod"),
):
    define(
        _name,
        _Arithmetic,
        f"y = the {_formula}. Half precision accumulates in float32, and integers wrap around.\n\n{_ALL_AXES}",
        _PROTO,
        over=_over,
        emit=_emit_arithmetic(_name),
        combines=_combines,
        is_linear=_combines == "sum",
    )


class ReduceMean(_Arithmetic):
    __doc__ = (
        "y = the mean of x over `axes`. Half precision accumulates in float32.\n\n"
        "The mean of integers is exact, then truncated. A board sums them in their own dtype, which may wrap around."
        f"\n{_ALL_AXES}"
    )

    proto = _PROTO
    most_axes = 8
    is_linear = True
    over: ClassVar[Any] = staticmethod(_mean)
    emit = staticmethod(_emit_arithmetic("ReduceMean"))

    def decompose(self, expansion: Expansion, x: Value, axes: Value) -> Value | None:
        reduced = self._known_axes(x.type, axes.type)
        if not reduced or x.type.dtype not in FLOATING:
            return None
        y = expansion.call("ReduceSum", expansion.widened(x), list(reduced), keep_dims=self.keep_dims)
        if (count := math.prod(size for axis in reduced if (size := x.type.shape[axis]) >= 0)) != 1:
            y = expansion.call("RealDiv", y, count)
        for axis in reduced:
            if x.type.shape[axis] < 0:
                size = expansion.call("Gather", expansion.call("Shape", x), axis)
                y = expansion.call("RealDiv", y, expansion.cast(size, y.type.dtype))
        return expansion.cast(y, x.type.dtype)


for _name, _word, _of_nothing, _extreme in (
    ("ReduceMax", "greatest", "lowest", lambda x, axes: np.max(x, axes, initial=_bounds(x)[0])),
    ("ReduceMin", "least", "highest", lambda x, axes: np.min(x, axes, initial=_bounds(x)[1])),
):
    _formula = f"the {_word} of x over `axes`: NaN if any element is, and the dtype's {_of_nothing} if there is none."
    define(
        _name,
        _Reduction,
        f"y = {_formula}\n\n{_ALL_AXES}",
        _PROTO,
        over=_extreme,
        emit=_emit_extreme(_name),
        combines=_name[-3:].lower(),
    )

for _name, _word, _dtypes, _logic, _emit in (
    ("ReduceAll", "every", d.FLOATS | {d.BOOL}, np.all, _all_over),
    ("ReduceAny", "any", frozenset({d.FLOAT, d.BOOL}), np.any, any_over),
):
    define(
        _name,
        _Logic,
        f"y = whether {_word} element of x over `axes` is true, or not zero.\n\n{_AXES}.",
        Proto([Input("x", _dtypes), Input("axes", d.INDEX)], [Output("y", {d.BOOL})], [_KEEP_DIMS]),
        over=_logic,
        extreme="ReduceMin" if _logic is np.all else "ReduceMax",
        emit=_emit,
    )


class Cumsum(Op):
    """y[i] = x[0] + ... + x[i] along `axis`. `exclusive` leaves out x[i], and `reverse` adds from the other end.

    Half precision accumulates in float32, and integers wrap around.
    """

    _TYPES = d.REAL_NUMBER | d.dtypes("COMPLEX64 COMPLEX128")
    proto = Proto(
        [Input("x", _TYPES), Input("axis", d.INDEX)],
        [Output("y", _TYPES)],
        [Attr("exclusive", d.Bool, False), Attr("reverse", d.Bool, False)],
    )
    any_rank = any_dtype = True

    def infer(self, x: TensorType, axis: TensorType) -> TensorType:
        _require_number(x)
        if (given := integer_scalar("axis", axis)) is not None and x.ranked:
            axis_of(given, max(x.rank, 1))
        return x

    def index_rule(self, x: TensorType, axis: TensorType) -> IndexRule | None:
        if axis.value is None:
            return None
        spelt = spelt_axes(x.rank)
        return IndexRule({"x": spelt}, {"y": spelt}, whole=f"a{axis.value.item() % max(x.rank, 1)}", linear=["x"])

    def kernel(self, x: Array, axis: Array) -> Array:
        step = -1 if self.reverse else 1
        rows = np.moveaxis(np.atleast_1d(x), axis.item(), 0)[::step]
        sums = np.cumsum(rows, 0, x.dtype)
        if self.exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        return np.moveaxis(sums[::step], 0, axis.item()).reshape(x.shape)

    def lower(self, onnx: Emitter, x: Operand, axis: Operand) -> Operand:
        attrs = {"exclusive": int(self.exclusive), "reverse": int(self.reverse)}
        y = onnx.CumSum(x if x.rank else onnx.Unsqueeze(x, [0]), np.int64(known_int(axis)), **attrs)
        return y if x.rank else onnx.Squeeze(y)
