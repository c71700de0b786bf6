"""The working copies of the user's graphs: inferred, in order, without dead nodes, and with fused operators opened up
where a split must pass through them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ge_builder.compiler.partition.model import Model
from ge_builder.compiler.partition.regions import Ways
from ge_builder.compiler.partition.rules import REDUCED, Rules, factors_of
from ge_builder.error import ShardingError
from ge_builder.ir import Graph, Node, Value
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.compute.operands import as_list
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.indexing.factors import Role
from ge_builder.ops.inference.infer import infer_graph
from ge_builder.ops.registry import op_for

STAGE = "_stage"
"""An attribute of a node in a working copy: its stage of the pipeline."""


def working_copy(source: Graph, *, splits_rows: bool) -> Graph:
    """An operator with no index rule is decomposed if it reads a weight. With `splits_rows` it also is if one of its
    results is unused, since that one may be what keeps it whole, as a gating operator's row numbers do."""
    for node in source.all_nodes():
        if not node.is_start and (isinstance(op := op_for(node), Collective) or op.communicate is not None):
            raise ShardingError(
                f'graph "{source.name}" already communicates, in {node.label}; partition takes the graph of one rank'
            )
    graph = source.copy()
    graph.loose_subgraphs = []
    graph.declare_results()
    if not graph.nodes:
        raise ShardingError(f'graph "{source.name}" has no nodes; make graphs with a GraphBuilder')
    if not graph.inferred:
        infer_graph(graph)
    editor = Editor(graph)
    editor.sort()
    editor.remove_dead()
    for node in list(graph.nodes):
        has_weight = any(x and x.node.is_start and not x.node.is_input and x.type.rank > 1 for x in node.inputs)
        has_unused = splits_rows and node in editor and not all(map(editor.uses, node.outputs))
        if (has_weight or has_unused) and op_for(node).index_rule is None:
            _decompose(editor, node)
        elif node.op_type in ("Gather", "GatherV2") and node in editor:
            _tile_instead(editor, node)
    return graph


def _tile_instead(editor: Editor, node: Node) -> None:
    """A gather that repeats each index of an axis, as of KV heads, becomes a Tile, which a split passes through."""
    x, indices, *others = node.inputs
    axis = others[0].type.value if others and others[0] else np.array(0)
    if not (x and indices and x.type.ranked) or axis is None or op_for(node).batch_dims or indices.type.value is None:
        return
    shape, at = x.type.shape, int(axis.item()) % x.type.rank
    times = indices.type.size // max(shape[at], 1)
    if times < 2 or not np.array_equal(indices.type.value, np.arange(shape[at]).repeat(times)):
        return
    with editor.before(node) as added:
        multiples = [times if k == at + 1 else 1 for k in range(len(shape) + 1)]
        y = editor.call("Tile", editor.call("Unsqueeze", x, axes=[at + 1]), multiples)
        y = editor.call("FlattenV2", y, axis=at, end_axis=at + 1)
    editor.replace([node], [(node.outputs[0], y)], added)
    editor.remove_dead(x.node for x in node.inputs if x)


def _parts(node: Node) -> tuple[Expansion, list[Value]] | None:
    op, parts = op_for(node), Expansion(node)
    if (hook := op.decompose or op.expand) is None or not all(x is None or x.type.ranked for x in node.inputs):
        return None
    op.results = [y.type for y in node.outputs]
    results = hook(parts, *op.operands(node.inputs))
    return None if results is None else (parts, as_list(results))


def _decompose(editor: Editor, node: Node) -> None:
    if (found := _parts(node)) is None:
        return
    parts, results = found
    with editor.before(node):
        for part in parts.nodes:
            part.attrs = {name: value for name, value in part.attrs.items() if name in part.proto.attr}
            if STAGE in node.attrs and not part.is_start:
                part.attrs[STAGE] = node.attrs[STAGE]
            editor.insert(part)
    editor.replace([node], zip(node.outputs, results, strict=True), parts.nodes)
    editor.remove_dead(parts.nodes)


def allow_norms(model: Model) -> None:
    """Let cuts through each whole factor that a decomposition only reduces over once, as a norm's mean square does."""
    for step in {step.rule: step for step in model.steps if step.rule and step.op.decompose}.values():
        assert step.rule is not None
        found = step.rule.found
        step.rule.normalised = {
            factor
            for factor in factors_of(found.operands[0])
            if found.roles[factor] is Role.WHOLE and found.sizes[factor] > 1 and not step.matrices
            if _reductions(model.rules, step.node, found.sizes[factor]) == 1
        }


def _reductions(rules: Rules, node: Node, size: int) -> int:
    """How many collectives the parts of a node need if a factor of this size is split; 2 stands for too many."""
    if (found := _parts(node)) is None:
        return 2
    count = 0
    for part in (part for part in found[0].nodes if not part.is_start):
        if (rule := rules.of(op_for(part))) is None:
            continue
        roles = {role for factor, role in rule.found.roles.items() if rule.found.sizes[factor] == size}
        if roles & REDUCED:
            count += 1 if sum(x is not None and size in x.type.shape for x in part.inputs) == 1 else 2
        elif Role.WHOLE in roles:
            count += _reductions(rules, part, size)
    return count


def open_norms(model: Model, ways: Ways) -> bool:
    """Decompose the steps whose ways split a whole factor, and say whether there were any."""
    steps = [step for step, way in ways.items() if step.rule and any(f in step.rule.normalised for f, _ in way.cuts)]
    for number in sorted({step.graph for step in steps}):
        _decompose_all(model.graphs[number], (step.node for step in steps if step.graph == number))
    return bool(steps)


def _decompose_all(graph: Graph, nodes: Iterable[Node]) -> None:
    editor = Editor(graph)
    for node in sorted(nodes, key=editor.position):
        _decompose(editor, node)
