"""Reductions, softmax and ranking."""

from __future__ import annotations

from ge_builder.formats.standard_onnx.converters.shapes import positions
from ge_builder.formats.standard_onnx.editor import INT64, OnnxEditor, count, rank
from ge_builder.formats.standard_onnx.node import OnnxNode, Results, converts
from ge_builder.ir import DataType, Value
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops.inference.rules import axis_of

_REDUCTIONS = {
    **{name: ("", name, "") for name in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")},
    "ReduceL1": ("Abs", "ReduceSum", ""),
    "ReduceL2": ("Square", "ReduceSum", "Sqrt"),
    "ReduceLogSum": ("", "ReduceSum", "Log"),
    "ReduceLogSumExp": ("", "ReduceLogSumExp", ""),
    "ReduceSumSquare": ("Square", "ReduceSum", ""),
}
"""What is applied to each element, the reduction, and what is applied to its result."""
_OF_BOOLS = {"ReduceMax": "ReduceAny", "ReduceMin": "ReduceAll"}


@converts(*_REDUCTIONS)
def _reduce(g: OnnxEditor, n: OnnxNode) -> Results:
    (before, reduction, after), y, dtype = _REDUCTIONS[n.op_type], n[0], n[0].type.dtype
    axes, keep_dims, may_skip = n.listed(g, 1, "axes"), bool(n.attr("keepdims")), n.attr("noop_with_empty_axes")
    if axes is None or not count(axes):
        axes = None if may_skip else g.const(range(rank(y)), INT64)
    y = g.widened(y) if before or after else y
    if dtype not in FLOATING and (after or reduction == "ReduceLogSumExp"):
        y = g.cast(y, DataType.DT_DOUBLE)
    y = g.value(before, y) if before else y
    if axes is not None and count(axes):
        axes = g.axes_from_start(y, axes)
        y = g.value(_OF_BOOLS[reduction] if dtype is DataType.DT_BOOL else reduction, y, axes, keep_dims=keep_dims)
    return g.cast(g.value(after, y) if after else y, dtype)


@converts("ArgMax", "ArgMin")
def _arg_extreme(g: OnnxEditor, n: OnnxNode) -> Results:
    op_type, x, axis = "ArgMaxV2" if n.op_type == "ArgMax" else "ArgMin", n[0], n.attr("axis")
    if n.attr("select_last_index"):
        last = g.value("Sub", g.size(x, axis), 1)
        y = g.value("Sub", last, g.value(op_type, g.value("ReverseV2", x, [axis]), axis))
    else:
        y = g.value(op_type, x, axis)
    return g.value("Unsqueeze", y, axes=[axis]) if n.attr("keepdims") else y


def _softmax_axes(n: OnnxNode) -> list[int]:
    """Before opset 13, all the axes from `axis` on count as one."""
    axis = n.attr("axis")
    return [axis] if n.version >= 13 or axis == -1 else list(range(axis_of(axis, rank(n[0])), rank(n[0])))


@converts("Softmax", "LogSoftmax")
def _softmax(g: OnnxEditor, n: OnnxNode) -> Results:
    axes = _softmax_axes(n)
    is_last = n[0].type.ranked and axes == [rank(n[0]) - 1]
    return g.value(f"{n.op_type}V2", n[0], axes=[-1] if is_last else axes)


@converts("Hardmax")
def _hardmax(g: OnnxEditor, n: OnnxNode) -> Results:
    x, (axis, *merged), found = n[0], _softmax_axes(n), g.sizes(n[0])
    x = g.reshape(x, [*found[:axis], g.product(found[axis:])]) if merged else x
    best = g.value("Unsqueeze", g.value("ArgMaxV2", x, axis), axes=[axis])
    y = g.cast(g.value("Equal", best, positions(g, x, axis)), x.type.dtype)
    return g.reshape(y, found) if merged else y


@converts("CumSum")
def _cumsum(g: OnnxEditor, n: OnnxNode) -> Results:
    return g.value("Cumsum", n[0], g.scalar(n[1]), exclusive=bool(n.attr("exclusive")), reverse=bool(n.attr("reverse")))


@converts("TopK")
def _top_k(g: OnnxEditor, n: OnnxNode) -> Results:
    n.ignore("sorted")  # unsorted means in any order
    k = g.cast(g.scalar(n.listed(g, 1, "k") or n[1]), DataType.DT_INT32)
    values, indices = g.call("TopKV2", n[0], k, dim=n.attr("axis"), largest=bool(n.attr("largest", 1)))
    return values, g.cast(indices, INT64)


def lp_norm(g: OnnxEditor, x: Value, p: float, axes: list[int]) -> Value:
    wide = g.widened(x)
    total = g.value("ReduceSum", g.value("Pow", g.value("Abs", wide), g.like(wide, p)), axes, keep_dims=True)
    return g.cast(g.value("Pow", total, g.like(wide, 1 / p)), x.type.dtype)


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(g: OnnxEditor, n: OnnxNode) -> Results:
    axes = list(range(2, rank(n[0])))
    if n.op_type == "GlobalLpPool":
        return lp_norm(g, n[0], n.attr("p"), axes)
    return g.value("ReduceMax" if n.op_type == "GlobalMaxPool" else "ReduceMean", n[0], axes, keep_dims=True)
