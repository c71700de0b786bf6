"""Products, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ge_builder.importers.pytorch.converters.elementwise import scaled
from ge_builder.importers.pytorch.table import Conversion, converts, refuse_unless
from ge_builder.ir import Value
from ge_builder.ir.dtypes import NARROW_FLOATS
from ge_builder.ops.editing.builder import BOOL, FLOAT, INT64, literal, operand, shape_of

_BY_ROWS = {False: {"transpose_x2": True}, True: {"adj_x2": True}}


def _untransposed(x: Value) -> tuple[Value, bool]:
    """The operand of a product, and whether the product is to exchange its last two axes."""
    if x.node.op_type == "Transpose" and (order := literal(operand(x, 1))) is not None:
        rank = x.type.rank
        if order.tolist() == [*range(rank - 2), rank - 1, rank - 2]:
            return operand(x), True
    return x, False


def _by_matrix(b: Conversion, x: Value, matrix: Value, bias: Value | None, transposed: bool) -> Any:
    """x @ matrix + bias. The leading axes of x become one, unless parting them again would take their sizes."""
    *leading, inner = shape_of(x)
    if sum(not isinstance(size, int) for size in leading) > 1:
        return b.call("BatchMatMulV2", x, matrix, bias, adj_x2=transposed)
    y = b.call("MatMul", b.reshape(x, [math.prod(leading), inner]), matrix, bias, transpose_x2=transposed)
    return b.reshape(y, [*leading, shape_of(y)[1]])


@converts("linear")
def _linear(b: Conversion, x: Value, weight: Value, bias: Value | None) -> Any:
    if weight.type.rank != 2 or (bias is not None and shape_of(bias) != shape_of(weight)[:1]):
        return NotImplemented
    matrix, transposed = _untransposed(weight)
    return _by_matrix(b, x, matrix, bias, not transposed)


@converts("matmul mm bmm mv dot")
def _matmul(b: Conversion, x: Value, y: Value) -> Any:
    if y.type.rank == 1:
        return b.reshape(_by_matrix(b, x, b.reshape(y, [*shape_of(y), 1]), None, False), b.shape)
    y, transposed = _untransposed(y)
    if y.type.rank == 2:
        return _by_matrix(b, x, y, None, transposed)
    if x.type.rank == 1:
        return b.reshape(b.call("BatchMatMul", b.reshape(x, [1, *shape_of(x)]), y, adj_x2=transposed), b.shape)
    return b.call("BatchMatMul", x, y, adj_x2=transposed)


@converts("addmm baddbmm addmv")
def _addmm(b: Conversion, added: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Any:
    if alpha == beta == 1 and y.type.rank == 2 and shape_of(added) == shape_of(y)[1:]:
        matrix, transposed = _untransposed(y)
        return _by_matrix(b, x, matrix, added, transposed)
    product = scaled(b, _matmul(b, x, y), alpha)
    return product if beta == 0 else b.call("Add", product, scaled(b, b.cast(added, b.dtype), beta))


@converts("einsum")
def _einsum(b: Conversion, equation: str, operands: Sequence[Value], path: Any = None) -> Any:
    """Products from left to right. torch's decomposition takes the rare forms, but it often needs fixed sizes."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    labels = left.split(",")
    if not arrow or "." in left or any(len(set(axes)) < len(axes) for axes in labels):
        return NotImplemented
    size: dict[str, Any] = {}
    for axes, x in zip(labels, operands, strict=True):
        if any(size.setdefault(axis, n) != n for axis, n in zip(axes, shape_of(x), strict=True)):
            return NotImplemented

    def arranged(x: Value, axes: str, *groups: Sequence[str]) -> Any:
        """x with one axis for each group of labels, summed over its other axes."""
        order = [axis for group in groups for axis in group]
        if summed := [k for k, axis in enumerate(axes) if axis not in order]:
            x, axes = b.call("ReduceSum", x, summed), "".join(axis for axis in axes if axis in order)
        x = b.transpose(x, [axes.index(axis) for axis in order])
        return b.reshape(x, [math.prod(size[axis] for axis in group) for group in groups])

    x, axes = operands[0], labels[0]
    for k in range(1, len(operands)):
        others, later = labels[k], result + "".join(labels[k + 1 :])
        batch = [axis for axis in axes if axis in others and axis in later]
        inner = [axis for axis in axes if axis in others and axis not in later]
        rows = [axis for axis in axes if axis not in others and axis in later]
        columns = [axis for axis in others if axis not in axes and axis in later]
        y = arranged(operands[k], others, *batch, columns, inner)
        x = b.call(
            "BatchMatMul" if batch else "MatMul", arranged(x, axes, *batch, rows, inner), y, **_BY_ROWS[bool(batch)]
        )
        axes = "".join(batch + rows + columns)
        x = b.reshape(x, [size[axis] for axis in axes])
    return arranged(x, axes, *result)


@converts("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_mm(b: Conversion, x: Value, weight: Value, ends: Value | None, bias: Any = None, _: Any = None) -> Any:
    refuse_unless(ends and (x.type.rank, weight.type.rank) == (2, 3), "only rows in groups by stacked weights convert")
    assert ends is not None
    weight, transposed = _untransposed(weight)
    options = {"split_item": 3, "group_type": 0, "transpose_weight": transposed, "y_num": 1}
    return b.call("GroupedMatmul", [x], [weight], [bias] if bias else [], group_list=b.cast(ends, INT64), **options)


@converts("layer_norm native_layer_norm")
def _layer_norm(b: Conversion, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    if any(y is not None and y.type.dtype is not x.type.dtype for y in (weight, bias)):
        x, weight, bias = (y and b.cast(y, FLOAT) for y in (x, weight, bias))
    return b.call("LayerNormV4", x, b.vector(shape), weight, bias, epsilon=eps)[: len(b.examples)]


@converts("rms_norm")
def _rms_norm(b: Conversion, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> Any:
    if weight is not None and weight.type.dtype is not x.type.dtype:
        return NotImplemented
    if eps is None:
        eps = float(np.finfo(np.float32 if x.type.dtype in NARROW_FLOATS | {FLOAT} else np.float64).eps)
    return b.call("RmsNorm", x, weight or b.full(shape, 1, b.dtype), epsilon=eps)[0]


@converts("scaled_dot_product_attention")
def _attention(
    b: Conversion,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """Attention is spelt out, so that one pass raises it along with the attention that models spell out themselves."""
    refuse_unless(not dropout, "dropout is random in training; call .eval() on the module")
    *_, rows, depth = shape_of(query)
    if enable_gqa:
        key, value = (_repeated_heads(b, x, shape_of(query)[-3]) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(depth) if isinstance(depth, int) else b.call("Rsqrt", b.tensor(depth, FLOAT))
    wide = FLOAT if b.dtype in NARROW_FLOATS else b.dtype
    query, key, value = (b.cast(x, wide) for x in (query, key, value))
    scores = scaled(b, b.call("BatchMatMul", query, key, adj_x2=True), scale)
    if is_causal:
        mask = b.call("LessEqual", b.arange(shape_of(key)[-2]), b.reshape(b.arange(rows), [rows, 1]))
    if mask is not None and mask.type.dtype is BOOL:
        scores = b.call("SelectV2", mask, scores, -math.inf)
    elif mask is not None:
        scores = b.call("Add", scores, b.cast(mask, wide))
        mask = b.call("NotEqual", mask, -math.inf)
    weights = b.call("SoftmaxV2", scores)
    if mask is not None:  # a row that sees no key gives zeros
        weights = b.call("SelectV2", mask, weights, 0.0)
    return b.call("BatchMatMul", weights, value)


def _repeated_heads(b: Conversion, x: Value, heads: Any) -> Any:
    *batch, own, length, depth = shape_of(x)
    spread = b.broadcast(b.reshape(x, [*batch, own, 1, length, depth]), [*batch, own, heads // own, length, depth])
    return b.reshape(spread, [*batch, heads, length, depth])
