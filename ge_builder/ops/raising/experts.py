"""Experts that are computed on rows sorted by expert become the Moe operators around GroupedMatmul.

The rows' copies, `x[order // k]`, and the running count of each expert's rows become MoeInitRoutingV2. Putting the
rows back in order and summing them by their weights becomes MoeFinalizeRoutingV2.
"""

from __future__ import annotations

from typing import Any

from ge_builder.ir import DataType, Node, Value
from ge_builder.ops.editing.builder import FLOAT, INT32, VIEWS, Builder, literal, operand, shape_of, unwidened
from ge_builder.ops.editing.patterns import Call, Match, Pattern, Wildcard, find, maybe, rewrite
from ge_builder.ops.inference.attrs import attr_value
from ge_builder.ops.raising.parts import FUSED_DTYPES, number

_ENDS = 1
_NUMBERED_BY_TOKEN = 2


def _through(op_types: str, inner: Pattern) -> Pattern:
    """`inner` under any of these operators, the outermost first."""
    for op_type in reversed(op_types.split()):
        inner = maybe(VIEWS if op_type == "view" else op_type, inner)
    return inner


def raise_experts(b: Builder) -> None:
    chosen, x, k, bins = Wildcard(), Wildcard(), Wildcard(), Wildcard()
    sort = Call("Sort", chosen, descending=False, where=lambda y: y.type.rank == 1)
    copies = Call("GatherV2", x, Call("FloorDiv", maybe("Cast", sort[1]), k), 0)
    counts = Call("ReduceSum", Call("Cast", Call("Equal", _through("view", sort), bins)), 0)
    ends = Call("Cumsum", _through("Cast Cast", counts), 0, exclusive=False, reverse=False)
    routings: dict[Node, Node] = {}
    for match in find(b, copies, ends):
        rows, each, experts = match[x], number(match[k]), _length_of_range(match[bins])
        if not (each and experts and rows.type.rank == 2 and rows.type.dtype in FUSED_DTYPES):
            continue
        tokens = shape_of(rows)[0]
        if shape_of(match[chosen]) != [tokens * each] or b.position(match[ends].node) < b.position(match[copies].node):
            continue
        with b.before(match[copies].node):
            ids = b.reshape(_as_int32(b, match[chosen]), [tokens, each])
            routing = b.node(
                "MoeInitRoutingV2", rows, ids, expert_num=experts, expert_tokens_count_or_cumsum_flag=_ENDS
            )
            b.replace_uses(match[copies], routing.outputs[0])
            b.replace_uses(match[ends], b.cast(routing.outputs[2], match[ends].type.dtype))
        routings[match[sort].node] = routing
    if routings:
        _raise_biases(b, routings)
        _raise_sums(b, routings)
        _raise_gating(b)


def _length_of_range(x: Value) -> int | None:
    """n, if x is 0, 1, ... n - 1."""
    x = operand(x) if x.node.op_type == "Cast" else x
    if (array := literal(x)) is not None:
        return array.size if array.tolist() == list(range(array.size)) else None
    is_range = x.node.op_type == "Range" and (number(operand(x)), number(operand(x, 2))) == (0, 1)
    return x.type.size if is_range else None


def _as_int32(b: Builder, ids: Value) -> Value:
    """The ids in any shape, from before they were widened if they were."""
    inner = ids
    while inner.node.op_type in VIEWS:
        inner = operand(inner)
    return (
        operand(inner) if inner.node.op_type == "Cast" and operand(inner).type.dtype is INT32 else b.cast(inner, INT32)
    )


def _raise_biases(b: Builder, routings: dict[Node, Node]) -> None:
    """Adding each row's own expert's bias is part of the product."""
    bias, sort, product = Wildcard(), Call("Sort", ...), Call("GroupedMatmul", ...)

    def build(match: Match) -> Any:
        node, routing = match[product].node, routings.get(match[sort].node)
        if routing is None or list(node.input_counts) != [1, 1, 0, 0, 0, 0, 0] or match[bias].type.rank != 2:
            return None
        x, weight, ends = filter(None, node.inputs)
        if ends.node.op_type != "Cast" or operand(ends) is not routing.outputs[2]:
            return None
        added = b.cast(match[bias], FLOAT) if x.type.dtype is DataType.DT_BF16 else match[bias]
        return b.call("GroupedMatmul", [x], [weight], [added], group_list=ends, y_num=1, **node.attrs)[0]

    rewrite(b, product + Call("GatherV2", bias, sort, 0), build)


def _raise_sums(b: Builder, routings: dict[Node, Node]) -> None:
    rows, weights, sort = Wildcard(), Wildcard(), Call("Sort", ...)
    order = _through("BroadcastTo view Cast", sort[1])
    in_order = Call("ScatterElements", Wildcard(), order, rows, axis=0, reduction="none")
    weighted = _through("Cast view", in_order) * weights
    summed = Call("ReduceSum", weighted, 1, keep_dims=False)

    def build(match: Match) -> Any:
        if (routing := routings.get(match[sort].node)) is None or match[rows].type.rank != 2:
            return None
        by_token, width = shape_of(operand(routing.outputs[0], 1)), shape_of(match[rows])[1]
        if shape_of(match[weights]) != [*by_token, 1] or shape_of(match[weighted]) != [*by_token, width]:
            return None
        scales = b.reshape(unwidened(match[weights]), by_token)
        y = b.call(
            "MoeFinalizeRoutingV2", match[rows], routing.outputs[1], scales=scales, drop_pad_mode=_NUMBERED_BY_TOKEN
        )
        return b.cast(y, match.outputs[0].type.dtype)

    rewrite(b, Call("Cast", summed), build)
    rewrite(b, summed, build)


def _raise_gating(b: Builder) -> None:
    """The top k of a softmax become MoeGatingTopKSoftmax."""
    logits, k = Wildcard(), Wildcard()
    top = Call("TopKV2", Call("SoftmaxV2", logits, axes=[-1]), k, largest=True)
    for match in find(b, top):
        node = match[top].node
        is_plain = match[logits].type.rank == 2 and attr_value(node, "dim") in (-1, 1) and number(match[k])
        if is_plain and any(reader.op_type == "MoeInitRoutingV2" for reader, _ in b.uses(node.outputs[1])):
            with b.before(node) as added:
                gating = b.call("MoeGatingTopKSoftmax", match[logits], k=number(match[k]))
            b.replace([node], zip(node.outputs, gating[:2], strict=True), added)
