"""The launches of the matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder.compiler.launches.tensors import SHARED_WORK, Tensor, require, vector
from ge_builder.ir import DataType
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.kernels import products
from ge_builder.kernels.code import LANES
from ge_builder.kernels.launch import Buffer, Fixed, Launch
from ge_builder.kernels.numbers import NIBBLES
from ge_builder.ops import declare as d
from ge_builder.ops.base import DEPENDED_ON, Op
from ge_builder.ops.families.quant import packing
from ge_builder.ops.families.quant.arithmetic import INT4, given

_QUANTISED = frozenset({d.INT8, INT4})
_MOST_UNROLLED = 128
_MOST_EXACT_TERMS = 2**17
"""A sum of so many int8 products may leave int32."""


def _launch(
    kernel: Callable[..., None], x: Tensor, weight: Buffer, y: Tensor, is_transposed: bool, **arguments: Any
) -> Launch:
    inner, columns, is_exact = x.shape[-1], y.shape[-1], x.dtype in _QUANTISED
    require(inner and (not is_exact or (weight.dtype in ("int8", "int4") and inner < _MOST_EXACT_TERMS)))
    rows = x.size // inner
    defaults = {"group": products.EXACT_TERMS if is_exact else inner, "group_stride": 0, "column_stride": 1}
    if (group := arguments.get("group", inner)) < inner and group <= _MOST_UNROLLED and not inner % group:
        arguments["group"] = Fixed(group)
    return Launch(
        kernel,
        scratch=products.scratch_for(rows, inner, columns),
        is_shared=x.size * columns >= SHARED_WORK,
        x=x.buffer(d.FLOATS | _QUANTISED),
        weight=weight,
        y=y.buffer(d.FLOATS | {d.INT32} if is_exact else d.FLOATS),
        rows=rows,
        inner=inner,
        columns=columns,
        is_transposed=bool(is_transposed),
        is_exact=is_exact,
        **defaults | {name: value for name, value in arguments.items() if value is not None},
    )


def _batched(x: Tensor, weight: Tensor, y: Tensor, is_transposed: bool, **arguments: Any) -> Launch:
    """A product with one weight, or with one for each of the leading batches of x."""
    buffer, batch = weight.buffer(d.FLOATS | _QUANTISED), weight.shape[:-2]
    require(math.prod(x.shape[:-1]) == math.prod(y.shape[:-1]))
    if (groups := math.prod(batch)) == 1:
        return _launch(products.product, x, buffer, y, is_transposed, **arguments)
    require(batch == y.shape[:-2] and not any(arguments.values()))
    cuts = np.full(groups, x.shape[-2], np.int64)
    stack = {"groups": groups, "cuts": cuts, "are_counts": True, "must_cover": False, "factors_each": 0}
    return _launch(products.grouped_product, x, buffer, y, is_transposed, **stack)


def _biases(bias: Tensor | None, x: Tensor, y: Tensor, groups: int = 1) -> dict[str, Buffer | None]:
    """An integer bias is added to the exact sums, and any other after the scales."""
    if bias is None or bias.shape == (0,):
        return {}
    require(bias.size == 1 or bias.shape[-1] == y.shape[-1])
    if bias.dtype in INTEGRAL:
        require(x.dtype in _QUANTISED)
        return {"early_bias": vector(bias, groups * y.shape[-1], {d.INT32})}
    require(y.dtype is not d.INT32)
    return {"bias": vector(bias, groups * y.shape[-1])}


def matmul(op: Op, x1: Tensor, x2: Tensor, *others: Any) -> Launch:
    *optional, y = others
    flips_x, flips_weight = op.transposes
    # Promoting must be exact, as widening is.
    require(not flips_x and (x1.dtype is x2.dtype or y.dtype is d.FLOAT or (x2.dtype in _QUANTISED)))
    return _batched(x1, x2, y, flips_weight, **_biases(optional[0] if optional else None, x1, y))


def quant_matmul(op: Op, x1: Tensor, x2: Tensor, *others: Any) -> Launch:
    scale, offset, bias, pertoken_scale, y = others
    require(x1.dtype in _QUANTISED and not (op.transpose_x1 or op.group_size or given(offset)))
    factors = _biases(bias, x1, y)
    if y.dtype is not d.INT32:
        rows = math.prod(x1.shape[:-1])
        factors |= {"column_scale": vector(scale, y.shape[-1]), "row_scale": vector(pertoken_scale, rows)}
    return _batched(x1, x2, y, op.transpose_x2, **factors)


def weight_quant_matmul(op: Op, x: Tensor, weight: Tensor, *others: Any) -> Launch:
    scale, offset, quant_scale, _, bias, y = others
    require(x.dtype in d.FLOATS and not (op.transpose_x or given(quant_scale)))
    buffer = weight.buffer(_QUANTISED | {d.INT32})
    if weight.dtype is d.INT32:
        assert packing.NIBBLES == LANES
        buffer = buffer._replace(dtype=NIBBLES)
    columns, size = y.shape[-1], op.antiquant_group_size or x.shape[-1]
    require(size)
    count = -(-x.shape[-1] // size)
    require(count == 1 or size % LANES == 0)
    factors = {"scale": vector(scale, count * columns), "offset": vector(offset, count * columns, d.FLOATS | {d.INT32})}
    layout = {"group_stride": 1, "column_stride": count} if op.transpose_weight else {"group_stride": columns}
    added = vector(bias, columns)
    return _launch(products.product, x, buffer, y, op.transpose_weight, group=size, bias=added, **factors, **layout)


def grouped_matmul(op: Op, xs: Sequence[Tensor], weights: Sequence[Tensor], *others: Any) -> Launch:
    """The form that expert layers use: `group_list` cuts the rows of one x for a stack of weights."""
    require(len(xs) == len(weights) == 1 and len(others) == 8 and all(len(listed) < 2 for listed in others[:5]))
    require(op.group_type == 0 and op.split_item >= 2 and op.group_list_type < 2)
    bias, scale, offset, weight_scale, weight_offset = (given(listed[0]) if listed else None for listed in others[:5])
    (x,), (weight,), (cuts, per_token, y) = xs, weights, others[5:]
    require(cuts and len(weight.shape) == 3 and not (op.transpose_x or op.act_type or offset))
    groups, inner, columns = weight.shape[0], x.shape[-1], y.shape[-1]
    require(cuts.size == groups and groups * columns)
    factors: dict[str, Any] = _biases(bias, x, y, groups)
    require(not factors.get("bias") or (x.dtype in d.FLOATS and not (scale or given(per_token))))
    if y.dtype is not d.INT32:
        require(scale is None or len(scale.shape) == 2)
        factors |= {
            "column_scale": vector(scale, groups * columns),
            "row_scale": given(per_token) and per_token.buffer(),
        }
    blocks = 1
    if weight_scale is not None:
        blocks = weight_scale.size // (groups * columns)
        require(x.dtype in d.FLOATS and blocks and (blocks == 1 or inner // blocks % LANES == 0))
        offsets = vector(weight_offset, weight_scale.size)
        factors |= {
            "scale": weight_scale.buffer(),
            "offset": offsets,
            "group": inner // blocks,
            "group_stride": columns,
        }
    return _launch(
        products.grouped_product,
        x,
        weight.buffer(d.FLOATS | _QUANTISED),
        y,
        op.transpose_weight,
        groups=groups,
        cuts=cuts.buffer({d.INT32, DataType.DT_INT64}),
        are_counts=op.group_list_type == 1,
        must_cover=bool(op.node.attrs.get(DEPENDED_ON)),  # the operator's own kernel then warns of the other rows
        factors_each=blocks * columns,
        **factors,
    )
