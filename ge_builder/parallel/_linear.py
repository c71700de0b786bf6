"""One rank's products: its weights become variables, and meet the activations in the operator that suits them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ge_builder.compiler.quantization.products import QuantizedWeight, scale_dtype
from ge_builder.error import DTypeError, ShapeError, ShardingError
from ge_builder.es import TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._weight import Weight
from ge_builder.ir.dtypes import INTEGRAL, dtype_name
from ge_builder.parallel._group import Group
from ge_builder.parallel._weights import Parts, joined

_BY_ROWS: dict[str, Any] = {"split_item": 3, "group_type": 0}


def require_fit(layer: str, x: TensorHolder, parts: Parts) -> None:
    """Integer activations take an integer weight as it is."""
    if x.shape and x.shape[-1] not in (-1, parts.inputs):
        raise ShapeError(
            f"{layer}: x has {x.shape[-1]} features, but the weight takes {parts.inputs}; weights are [outputs, inputs]"
        )
    if x.dtype not in INTEGRAL:
        require_scale(layer, parts)


def require_scale(layer: str, parts: Parts) -> None:
    if parts.scales is None and parts.weight.dtype in INTEGRAL:
        raise DTypeError(
            f"{layer}: the weight is {dtype_name(parts.weight.dtype)} and has no scale; "
            "pass Linear(weight, bias, scale=...), or convert the weight to a float"
        )


def linear(
    group: Group,
    path: str,
    x: TensorHolder,
    parts: Parts,
    group_list: TensorHolder | None = None,
    *,
    is_split: bool = False,
) -> TensorHolder:
    """x @ weight.T + bias. `group_list` has the end of each expert's rows, and `is_split` says that the inputs are."""
    require_fit(path, x, parts)
    if parts.scales is not None:
        weight = hold_quantized(group, path, parts if is_split else parts.columns(slice(0, parts.inputs)), x.dtype)
        bias = hold_bias(group, path, parts, weight.dtype)
        largest = (lambda y: group.all_reduce(y, "max")) if is_split and group.size > 1 else None
        if group_list is None:
            return group.products.linear(x, weight, bias, largest)
        return group.products.grouped(x, weight, bias, group_list, largest, **_BY_ROWS)
    # A tall weight is stored transposed: a CPU streams long rows from memory faster.
    as_given = group_list is not None or parts.outputs < parts.inputs
    stored = group.variable(f"{path}.weight", parts.weight if as_given else parts.weight.T)
    bias = hold_bias(group, path, parts)
    if group_list is None:
        return matmul(x, stored, bias, transposed=as_given)
    biases = [wide for wide in [group.products.wide_bias(bias)] if wide is not None]
    return ge.GroupedMatmul(
        [x], [stored], biases, [], [], [], [], group_list, None, 1, transpose_weight=True, **_BY_ROWS
    )[0]


def project(
    group: Group, path: str, x: TensorHolder, layers: Sequence[Parts], group_list: TensorHolder | None = None
) -> TensorHolder:
    """Several linear layers of one input, side by side: as one product, unless they are quantised differently."""
    if len({layer.inputs for layer in layers}) > 1:
        raise ShardingError(f"{path}: its weights take {[layer.inputs for layer in layers]} inputs; they must agree")
    for layer in layers:
        require_fit(path, x, layer)
    if len({layer.form for layer in layers}) > 1:
        return ge.ConcatV2([linear(group, f"{path}.{k}", x, layer, group_list) for k, layer in enumerate(layers)], -1)
    alike = [replace(x, weight=group.converted(x.weight), bias=x.bias and group.converted(x.bias)) for x in layers]
    return linear(group, path, x, joined(path, alike, len(layers[0].weight.shape) - 2), group_list)


def lookup(
    group: Group, ids: TensorHolder, held: QuantizedWeight[TensorHolder], part: slice, rows: int
) -> TensorHolder:
    """The whole table[ids], from a `part` of its `rows` on each rank. The ranks exchange codes and scales."""

    def take(table: TensorHolder) -> TensorHolder:
        def gather(found: TensorHolder) -> TensorHolder:
            return group.products.widened(ge.GatherV2(table, found, 0))

        if group.size == 1:
            return gather(ids)
        return group.all_reduce(group.masked_lookup(ids, part, rows, gather, [-1] * (table.ndim == 2)))

    return group.products.lookup(ids, held, take)


def hold_quantized(group: Group, path: str, parts: Parts, dtype: DataType | None) -> QuantizedWeight[TensorHolder]:
    """The variables of a quantised weight, for activations of `dtype`; with None, of the group's or the scales'."""
    assert parts.scales is not None
    dtype = next(known for known in (dtype, group.dtype, parts.scales.dtype) if known is not None)
    is_stack, has_groups = len(parts.weight.shape) == 3, parts.scales.shape[-1] > 1
    held = scale_dtype(dtype, w8a8=parts.w8a8, stacked=is_stack)

    def factors(name: str, weight: Weight) -> TensorHolder:
        if not has_groups:
            weight = weight.reshape(weight.shape[:-1])
        return group.variable(f"{path}.{name}", weight.transpose(0, 2, 1) if is_stack and has_groups else weight, held)

    return QuantizedWeight(
        group.variable(f"{path}.weight", parts.weight),
        factors("scale", parts.scales),
        None if parts.offsets is None else factors("offset", parts.offsets),
        dtype,
        parts.inputs,
        parts.group_size * has_groups,
        parts.padding,
        parts.w8a8,
    )


def hold_bias(group: Group, path: str, parts: Parts, dtype: DataType | None = None) -> TensorHolder | None:
    return None if parts.bias is None else group.variable(f"{path}.bias", parts.bias, dtype)


def matmul(x: TensorHolder, weight: TensorHolder, bias: TensorHolder | None, *, transposed: bool) -> TensorHolder:
    if x.shape is not None and len(x.shape) == 2:
        return ge.MatMul(x, weight, bias, transpose_x2=transposed)
    return ge.BatchMatMulV2(x, weight, bias, adj_x2=transposed)
