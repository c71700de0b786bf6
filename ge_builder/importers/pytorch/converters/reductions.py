"""Reductions, running sums and orderings."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ge_builder.importers.pytorch.table import Conversion, converts, refuse_unless
from ge_builder.ir import Value
from ge_builder.ir.dtypes import FLOATING, NARROW_FLOATS
from ge_builder.ops.editing.builder import BOOL, FLOAT, INT32, operand, shape_of

_REDUCTIONS = {
    "sum prims::sum": "ReduceSum",
    "mean": "ReduceMean",
    "prod prims::prod": "ReduceProd",
    "amax max.default prims::amax": "ReduceMax",
    "amin min.default prims::amin": "ReduceMin",
    "any": "ReduceAny",
    "all": "ReduceAll",
    "logsumexp": "ReduceLogSumExp",
}


def _axes(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.type.rank)
    return sorted(axis % x.type.rank for axis in dims)


def _reduce(op_type: str, b: Conversion, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    x = b.cast(x, BOOL if op_type in ("ReduceAny", "ReduceAll") else b.dtype)
    if x.type.dtype is BOOL:
        op_type = {"ReduceMax": "ReduceAny", "ReduceMin": "ReduceAll"}.get(op_type, op_type)
    return b.call(op_type, x, _axes(x, dim), keep_dims=keepdim) if x.type.rank else x


def _position(op_type: str, b: Conversion, x: Value, dim: int | None, keepdim: bool) -> Any:
    if dim is None or not x.type.rank:
        x, dim = b.reshape(x, [math.prod(shape_of(x))]), 0
    return b.reshape(b.call(op_type, b.cast(x, INT32) if x.type.dtype is BOOL else x, dim % x.type.rank), b.shape)


def _extreme(op_types: tuple[str, str], b: Conversion, x: Value, dim: int, keepdim: bool) -> Any:
    return _reduce(op_types[0], b, x, dim, keepdim), _position(op_types[1], b, x, dim, keepdim)


for _names, _op_type in _REDUCTIONS.items():
    converts(_names)(functools.partial(_reduce, _op_type))
converts("argmax")(functools.partial(_position, "ArgMaxV2"))
converts("argmin")(functools.partial(_position, "ArgMin"))
converts("max.dim")(functools.partial(_extreme, ("ReduceMax", "ArgMaxV2")))
converts("min.dim")(functools.partial(_extreme, ("ReduceMin", "ArgMin")))


@converts("var.correction prims::var")
def _var(b: Conversion, x: Value, dim: Any, correction: Any = None, keepdim: bool = False, **_: Any) -> Any:
    x, axes = b.cast(x, FLOAT) if x.type.dtype in NARROW_FLOATS else x, _axes(x, dim)
    squares = b.call("Square", b.call("Sub", x, b.call("ReduceMean", x, axes, keep_dims=True)))
    if correction == 0:
        return b.call("ReduceMean", squares, axes, keep_dims=keepdim)
    count = b.tensor(math.prod(shape_of(x)[axis] for axis in axes), x.type.dtype)
    freedom = b.call("Maximum", b.call("Sub", count, 1 if correction is None else correction), 0)
    return b.call("RealDiv", b.call("ReduceSum", squares, axes, keep_dims=keepdim), freedom)


@converts("cumsum")
def _cumsum(b: Conversion, x: Value, dim: int) -> Any:
    return b.call("Cumsum", b.cast(x, b.dtype), dim) if x.type.rank else x


@converts("softmax _softmax")
def _softmax(b: Conversion, x: Value, dim: int, _: Any) -> Any:
    return b.call("SoftmaxV2", b.cast(x, b.dtype), axes=[dim % x.type.rank - x.type.rank])


@converts("log_softmax _log_softmax")
def _log_softmax(b: Conversion, x: Value, dim: int, _: Any) -> Any:
    return b.call("LogSoftmaxV2", b.cast(x, b.dtype), axes=[dim % x.type.rank - x.type.rank])


@converts("topk")
def _topk(b: Conversion, x: Value, k: Any, dim: int, largest: bool, _: bool) -> Any:
    return b.call("TopKV2", x, b.tensor(k, INT32), dim=dim, largest=largest)


@converts("sort")
def _sort(b: Conversion, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Any:
    return b.call("Sort", x, axis=dim, descending=descending, stable=bool(stable))


@converts("histc")
def _histc(b: Conversion, x: Value, bins: int, low: float, high: float) -> Any:
    refuse_unless(low < high or bins == 1, "its bins depend on the data; give min and max")
    whole = operand(x) if x.node.op_type == "Cast" else x
    if whole.type.dtype not in FLOATING and (low, high) == (0, bins - 1):
        place = whole  # each integer has a bin of its own
    else:
        x = x if x.type.dtype in FLOATING else b.cast(x, FLOAT)
        place = b.call("Floor", b.call("RealDiv", b.call("Mul", b.call("Sub", x, low), bins), high - low))
        place = b.call("SelectV2", b.call("LessEqual", x, high), b.call("Minimum", place, bins - 1), -1)
    column = b.reshape(place, [math.prod(shape_of(x)), 1])
    hits = b.call("Equal", column, b.cast(b.arange(bins), place.type.dtype))
    return b.call("ReduceSum", b.cast(hits, INT32), [0])
