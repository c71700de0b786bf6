"""The compiler's stages, in order."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ge_builder._source import Source
from ge_builder.analysis.hazards import warn_of_hazards
from ge_builder.analysis.state import State
from ge_builder.analysis.unspecified import watch_unspecified
from ge_builder.compiler.launches.choice import uses_kernels
from ge_builder.compiler.passes.expand import expand
from ge_builder.compiler.passes.fold_constants import fold_constants
from ge_builder.compiler.passes.fuse_collectives import fuse_collectives
from ge_builder.compiler.passes.prune import prune
from ge_builder.compiler.passes.read_weights_in_place import read_weights_in_place
from ge_builder.compiler.plan import Plan, describe_steps
from ge_builder.compiler.schedule import schedule
from ge_builder.formats.stages import Stage, StageDumps
from ge_builder.ir import Graph, TensorType
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.inference.infer import infer_graph, input_types
from ge_builder.ops.inference.vet import warn_if_unportable
from ge_builder.ops.registry import op_for


def compile_graph(
    source: Graph,
    feeds: Sequence[TensorType],
    variables: Mapping[str, TensorType],
    *,
    unwritten: Collection[str] = (),
    fetch: Sequence[tuple[int, int]] = (),
    node_by_node: bool = False,
    warns: bool = True,
    rank: int | None = None,
) -> Plan:
    """Compile a copy of `source`. `fetch` adds outputs, each given by its node's position and its index."""
    dumps = StageDumps(rank)
    if source.user_passes is None:  # otherwise it was dumped before they ran
        dumps.write(Stage.BEGIN, source)
    graph = source.copy()
    graph.loose_subgraphs = []
    graph.declare_results()
    infer_graph(graph, feeds, variables)
    dumps.write(Stage.INFERRED, graph)
    if warns:
        _warn(graph)
    if fetch:
        _add_outputs(graph, fetch)
    graphs = [graph, *graph.subgraphs()]
    for member in graphs:
        expand(member)
    dumps.write(Stage.EXPANDED, graph)
    if not node_by_node:
        for member in graphs:
            fold_constants(member)
    dumps.write(Stage.FOLDED, graph)
    state = State(graph)
    for member in graphs:
        read_weights_in_place(member, state)
        prune(member, state)
    dumps.write(Stage.PRUNED, graph)
    if not node_by_node:
        for member in graphs:
            fuse_collectives(member, state)
    dumps.write(Stage.FUSED, graph)
    plan = schedule(graph, unwritten, node_by_node, uses_kernels(graph))
    if Stage.BUILD in dumps.stages:
        dumps.write(Stage.BUILD, graph, describe_steps(plan.steps))
    return plan


def _warn(graph: Graph) -> None:
    for node in graph.all_nodes():
        if not node.vetted and node.inputs and (op := op_for(node)).has_function:
            warn_if_unportable(op, input_types(node), node.source or Source(graph.name, 0))
    warn_of_hazards(graph, State(graph))
    for member in (graph, *graph.subgraphs()):
        watch_unspecified(member)


def _add_outputs(graph: Graph, fetch: Sequence[tuple[int, int]]) -> None:
    """An Identity right after each producer keeps the value as it was then, whatever is written later."""
    editor, outputs = Editor(graph), graph.outputs
    for value in [graph.nodes[position].outputs[index] for position, index in fetch]:
        with editor.after(value.node):
            outputs.append(editor.call("Identity", value))
        editor.rename(outputs[-1].node, f"fetch_{len(outputs) - 1}_{value.node.name}")
    editor.set_outputs(outputs)
