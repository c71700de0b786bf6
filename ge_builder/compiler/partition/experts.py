"""Mixtures of experts as single steps.

Between the routing and its undoing, rows are sorted by expert, so no index rule can tell that each token is computed
alone. As one step, the block takes a share of the tokens, and can place whole experts on ranks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ge_builder.compiler.partition.rules import Rules
from ge_builder.ir import Graph, Node, Proto, Value
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.editing.nodes import make_node
from ge_builder.ops.indexing.factors import Role
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.attrs import attr_value
from ge_builder.ops.registry import op_for

BLOCK = "_block"
"""The attribute of a `Mixture` node that holds its `Block`."""
ENDS, COUNTS = 0, 1
"""What a list of groups holds, numbered as by `group_list_type`."""
BY_TOKEN = 2
"""The `drop_pad_mode` of MoeFinalizeRoutingV2 that undoes MoeInitRoutingV2."""
_UNDOING = {"MoeFinalizeRouting", "MoeFinalizeRoutingV2", "MoeTokenUnpermute"}


@dataclass(slots=True)
class Block:
    rows: Value
    """The routing's sorted rows."""
    result: Value
    """The experts' results for them."""
    nodes: list[Node] = field(default_factory=list)
    """What computes the one from the other."""
    others: list[Value] = field(default_factory=list)
    """What these nodes read besides, such as weights."""
    stacked: set[Value] = field(default_factory=set)
    """Those of `others` whose first axis counts the experts."""
    lists: dict[Value, int] = field(default_factory=dict)
    """The lists of groups that they read, each with what it holds."""
    row_factors: dict[Node, str] = field(default_factory=dict)
    experts: int = 0


class Mixture(Op):
    """Routing, experts and the weighted sum of their results. It never reaches a rank's graph."""

    proto = Proto(
        [
            *(d.OptionalInput(name, d.ALL) for name in ("x", "expert_idx", "scales", "x1", "x2", "bias")),
            d.DynamicInput("others", d.ALL),
        ],
        [d.Output("y", d.ALL)],
    )

    def index_rule(self, *operands: object) -> IndexRule:
        return IndexRule(dict.fromkeys(("x", "expert_idx", "scales", "x1", "x2"), "t _"), {"y": "t _"})


FIRST_OTHER = len(Mixture.proto.inputs) - 1


class _Unlike(Exception):
    """The nodes are no mixture that can be moved; the text says why."""


def fold_mixtures(graph: Graph) -> list[str]:
    """Replace each mixture by a `Mixture` node, and say why for each that stays."""
    editor, reasons, rules = Editor(graph), [], Rules()
    for last in [node for node in graph.nodes if node.op_type in _UNDOING]:
        try:
            _fold(editor, last, rules)
        except _Unlike as unlike:
            reasons.append(f"{last.label}: {unlike}")
    return reasons


def _ports(node: Node) -> dict[str, Value]:
    """The operands that are given, by port."""
    return {port.name: x for (port, _), x in zip(node.input_ports(), node.inputs, strict=False) if x and x.type.size}


def _fold(editor: Editor, last: Node, rules: Rules) -> None:
    given = _ports(last)
    order = given.get("expanded_row_idx") or given["sorted_indices"]
    routing = order.node
    x, ids = _routed(routing, last, order)
    chosen = given.get("expert_idx") or given.get("expanded_expert_idx")
    if "bias" in given and chosen is not ids:
        raise _Unlike("its bias is picked by other indices than the rows are routed by")
    block = Block(routing.outputs[0], last.inputs[0] or order)
    inside = _between(editor, block, last)
    for node in block.nodes:
        _add(block, node, inside, routing, rules)
    if not block.experts:
        raise _Unlike("no GroupedMatmul computes its experts")
    counting = {node for listed in block.lists for node in _counted(listed, routing)[1]}
    old = [*block.nodes, *counting, routing, last]
    if any(node.control_inputs or editor.uses(node) for node in old) or any(
        reader not in old for node in old[:-1] for y in node.outputs for reader, _ in editor.uses(y)
    ):
        raise _Unlike("other nodes use what is computed between its routing and its end")
    scales = given.get("scales") or given.get("probs")
    operands = [x, ids, scales, given.get("x1"), given.get("x2"), given.get("bias"), block.others]
    node = make_node(last.name, Mixture.proto, operands, {BLOCK: block}, (), last.source, last.scope)
    node.outputs[0].type = last.outputs[0].type
    with editor.before(last):
        editor.insert(node)
    editor.replace_uses(last.outputs[0], node.outputs[0])
    for gone in sorted(old, key=editor.position, reverse=True):
        editor.remove(gone)
    editor.rename(node, last.name)


def _routed(routing: Node, last: Node, order: Value) -> tuple[Value, Value]:
    """The tokens and their experts, if the routing drops none and `last` undoes it."""
    attrs = {attr.name: attr_value(routing, attr.name) for attr in routing.proto.attrs}
    given, by_column = _ports(routing), routing.op_type == "MoeInitRouting"
    x, ids = given.get("x") or given.get("tokens"), given.get("expert_idx") or given.get("indices")
    is_routing = routing.op_type in ("MoeInitRouting", "MoeInitRoutingV2", "MoeInitRoutingV3", "MoeTokenPermute")
    if not (is_routing and order.index == 1 and x and ids and x.type.rank == ids.type.rank == 2):
        raise _Unlike("its rows' order does not come straight from a routing operator on [tokens, hidden]")
    limit = attrs.get("active_num", attrs.get("num_out_tokens", 0))
    copies = ids.type.shape[0] if by_column else ids.type.size
    keeps_all = 0 <= copies <= limit or (limit == 0 and not by_column) or (limit == -1 and "quant_mode" in attrs)
    narrowed = attrs.get("active_expert_range", []) not in ([], (), [0, attrs.get("expert_num")])
    if not keeps_all or narrowed or attrs.get("drop_pad_mode") or attrs.get("padded_mode"):
        raise _Unlike(f"{routing.name} may drop rows, and which ones depends on all the tokens")
    if attrs.get("quant_mode", -1) != -1 or attrs.get("row_idx_type") or "scale" in given:
        raise _Unlike(f"{routing.name} quantises its rows or numbers them in its own way")
    mode = attr_value(last, "drop_pad_mode") if "drop_pad_mode" in last.proto.attr else None
    undoes = (0 if last.op_type == "MoeFinalizeRouting" else BY_TOKEN if mode is None else mode) == (
        0 if by_column else BY_TOKEN
    )
    if not undoes or (by_column and not _numbers_by_column(given["row_idx"], ids)):
        raise _Unlike(f"it numbers the rows otherwise than {routing.name} does")
    return x, ids


def _numbers_by_column(numbers: Value, ids: Value) -> bool:
    if (array := numbers.type.value) is not None:
        return bool(np.array_equal(array.T.ravel(), np.arange(array.size)))
    return numbers.node.op_type == "MoeGatingTopKSoftmax" and numbers.node is ids.node and numbers.index == 2


def _between(editor: Editor, block: Block, last: Node) -> set[Value]:
    """Give the block its nodes, which are all that read the sorted rows before `last`, and return their results."""
    inside, pending, nodes = {block.rows}, [block.rows], set()
    for value in pending:
        for reader, _ in editor.uses(value):
            if editor.position(reader) < editor.position(last) and reader not in nodes:
                nodes.add(reader)
                inside.update(reader.outputs)
                pending += reader.outputs
    block.nodes = sorted(nodes, key=editor.position)
    if (
        block.result not in inside
        or block.result.type.rank != 2
        or min(block.result.type.shape[1], block.rows.type.shape[1]) < 0
    ):
        raise _Unlike("its rows are no matrix of a fixed width that is made from the routed ones")
    return inside


def _add(block: Block, node: Node, inside: set[Value], routing: Node, rules: Rules) -> None:
    outside = [(port.name, x) for (port, _), x in zip(node.input_ports(), node.inputs, strict=False)
               if x is not None and x not in inside]  # fmt: skip
    if node.op_type == "GroupedMatmul":
        outside = list(_grouped(block, node, outside, routing))
    else:
        block.row_factors[node] = _row_factor(node, inside, rules)
    block.others += [x for _, x in outside if x not in block.others]


def _grouped(
    block: Block, node: Node, outside: Sequence[tuple[str, Value]], routing: Node
) -> Iterator[tuple[str, Value]]:
    weight = dict(outside).get("weight")
    is_plain = attr_value(node, "group_type") == 0 and len(node.outputs) == 1 and max(node.input_counts) == 1
    if weight is None or not is_plain or weight.type.rank != 3 or block.experts not in (0, weight.type.shape[0]):
        raise _Unlike(f"{node.name} does not take one tensor of all the rows and one of all the experts' weights")
    block.experts = weight.type.shape[0]
    for port, x in outside:
        if port == "group_list":
            block.lists[x] = attr_value(node, "group_list_type")
            if _counted(x, routing)[0] != block.lists[x]:
                raise _Unlike(f"the group_list of {node.name} is not what {routing.name} counted")
            continue
        if x.type.size:
            if port in ("x", "per_token_scale") or x.type.rank < 2 or x.type.shape[0] != block.experts:
                raise _Unlike(f"the {port} of {node.name} has no entry for each expert")
            block.stacked.add(x)
        yield port, x


def _counted(x: Value, routing: Node) -> tuple[int | None, list[Node]]:
    """What a list of groups holds, if that follows from the routing, and the nodes between the two."""
    node, source = x.node, x.node.inputs[0] if x.node.inputs else None
    if node is routing and x.index == 2 and routing.op_type == "MoeInitRoutingV2":
        return attr_value(node, "expert_tokens_count_or_cumsum_flag") - 1, []
    if node is routing and x.index == 2 and routing.op_type == "MoeInitRoutingV3":
        return attr_value(node, "expert_tokens_num_type"), []
    if node.op_type == "MoeComputeExpertTokens" and routing.op_type == "MoeInitRouting":
        return ENDS if source is routing.outputs[2] else None, [node]
    if source is None or node.op_type not in ("Cast", "Cumsum"):
        return None, []
    holds, nodes = _counted(source, routing)
    if node.op_type == "Cumsum":
        holds = ENDS if holds == COUNTS and not (attr_value(node, "exclusive") or attr_value(node, "reverse")) else None
    return holds, [*nodes, node]


def _row_factor(node: Node, inside: set[Value], rules: Rules) -> str:
    """The factor of the rows, in a node that works on each alone."""
    if (rule := rules.of(op_for(node))) is not None and not op_for(node).aliases:
        ports = [(x in inside, axes) for x, axes in zip((*node.inputs, *node.outputs), rule.ports, strict=True) if x]
        firsts = {axes[0] if axes else () for is_inside, axes in ports if is_inside}
        if len(firsts) == 1 and len(axis := firsts.pop()) == 1 and len(axis[0]) == 1:
            is_own = not any(axis in axes for is_inside, axes in ports if not is_inside)
            if is_own and rule.found.roles[axis[0][0]] is Role.PASSES:
                return axis[0][0]
    raise _Unlike(f"{node.name} does not work on each of the sorted rows alone")
