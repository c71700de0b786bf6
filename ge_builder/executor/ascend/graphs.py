"""The graphs that a board is given: the user's, with what only we understand spelled out, and those for variables."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ge_builder.analysis.hazards import warn_of_hazards
from ge_builder.analysis.state import Buffer, State
from ge_builder.error import GeError, UnsupportedError
from ge_builder.executor.ascend.guards import guard, kept_copy
from ge_builder.formats.constants import constant_array
from ge_builder.formats.external import path_inside
from ge_builder.ir import Format, Graph, Node, TensorType, Value
from ge_builder.ir.graph import with_ancestors
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.inference.infer import infer_graph


@dataclass
class BoardGraph:
    """A graph as CANN gets it. Its outputs are the results, the fetched values, then the `written_inputs`."""

    graph: Graph
    written_inputs: list[int] = field(default_factory=list)
    read_first: dict[str, Node] = field(default_factory=dict)
    """The variables that must hold a value before the run, each with its first reader."""
    written: dict[str, TensorType] = field(default_factory=dict)


def for_board(
    source: Graph,
    feeds: Sequence[TensorType],
    variables: Mapping[str, TensorType],
    formats: Mapping[str, Format],
    fetch: Sequence[tuple[int, int]],
    warns: bool,
    returns_inputs: bool = True,
) -> BoardGraph:
    """A copy of `source` for these types. GE reads an undeclared type as a float32 scalar, so none is left.

    With `returns_inputs`, each input that the graph writes to becomes one more output.
    """
    graph = source.copy()
    graph.declare_results()
    for node, fed in zip(graph.inputs, feeds, strict=True):
        _declare(node, fed)
    state = State(graph)
    variables = _declare_variables(graph, state, variables)
    for node in graph.all_nodes():
        if node.is_variable and (desc := node.outputs[0].declare()).format is not formats.get(node.name):
            desc.format = desc.origin_format = formats.get(node.name, desc.format)
    _locate_weights(graph)
    if warns:
        warn_of_hazards(graph, state)

    written = {buffer for buffers in state.writes.values() for buffer in buffers}
    inputs = graph.inputs if returns_inputs else []
    written_inputs = [index for index, node in enumerate(inputs) if Buffer(node.name, False) in written]
    if graph.net_output is None:
        Editor.of(graph).set_outputs([])
    fetched = [graph.nodes[position].outputs[index] for position, index in fetch]
    taps = [_as_it_is_made(graph, state, value) for value in fetched]
    taps += [_as_it_is_left(graph, state, graph.inputs[index].outputs[0]) for index in written_inputs]
    if taps:
        Editor.of(graph).set_outputs([*graph.outputs, *taps])
    for member in (graph, *graph.subgraphs()):
        guard(member, state, member is not graph)
        member.edited()
    written_variables = {buffer.name: variables[buffer.name] for buffer in written if buffer.is_variable}
    return BoardGraph(graph, written_inputs, _first_reads(graph, state), written_variables)


def _declare(node: Node, x: TensorType) -> None:
    if node.outputs[0].declared != x:
        desc = node.outputs[0].declare()
        desc.dtype, desc.shape, desc.origin_shape = x.dtype, x.shape, x.shape
        node.input_descs = None


def _declare_variables(graph: Graph, state: State, known: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """Declare every variable's type, and return them. One of no known type takes that of what is assigned to it."""
    types = dict(known)
    for _ in range(len(types) + 1):  # one assignment may depend on another variable's type
        infer_graph(graph, (), types)
        learnt = {
            buffer.name: value.type.bare()
            for node in graph.all_nodes()
            if node.is_assignment and (value := node.inputs[1]) and is_fixed(value.type)
            for buffer in state.writes.get(node, ())
            if buffer.is_variable and not is_fixed(types[buffer.name])
        }
        if not learnt:
            break
        types |= learnt
    for node in graph.all_nodes():
        if node.is_variable:
            if not is_fixed(types[node.name]):
                raise UnsupportedError(
                    f"variable {node.label} is {types[node.name]}, but a board needs its dtype and every size; "
                    "pass shape= and data_type= to create_variable, or call set_variable first"
                )
            node.attrs.pop("value", None)
            _declare(node, types[node.name])
    return types


def is_fixed(x: TensorType) -> bool:
    return x.typed and x.static


def _locate_weights(graph: Graph) -> None:
    """Make each weight file's path absolute, since the `.air` lies in a temporary folder."""
    for node in graph.all_nodes():
        if node.holds_constant and not ("value" in node.attrs and node.attrs["value"].present):
            constant_array(node, graph.folder)  # raises, and says how to get the weights
        for key in ("file_path", "location") if node.is_file_constant else ():
            if name := node.attrs.get(key):
                node.attrs[key] = path_inside(graph.folder, name) if graph.folder else os.path.abspath(name)
                if not os.path.isfile(node.attrs[key]):
                    raise GeError(f"{node.label}: can't read {node.attrs[key]}: there is no such file")


def _writers(graph: Graph, state: State, value: Value) -> list[Node]:
    return [node for node in graph.ordered() if state.buffer.get(value) in state.writes.get(node, ())]


def _as_it_is_made(graph: Graph, state: State, value: Value) -> Value:
    """The value as its node gives it, whatever is written to its buffer later."""
    if not (writers := _writers(graph, state, value)):
        return value
    order = {node: position for position, node in enumerate(graph.ordered())}
    copy = kept_copy(graph, value, graph.nodes[graph.nodes.index(value.node) + 1])
    for writer in writers:
        if order[writer] > order[value.node]:
            Editor.of(graph).run_after(writer, copy.node)
    return copy


def _as_it_is_left(graph: Graph, state: State, value: Value) -> Value:
    """The value's buffer after the graph's last write to it."""
    return kept_copy(graph, value, after=_writers(graph, state, value))


def _first_reads(graph: Graph, state: State) -> dict[str, Node]:
    """The variables that are read before any write, with their readers. Subgraphs may never run, and don't count."""
    live = with_ancestors(node for node in graph.nodes if node.is_net_output or node in state.effects)
    reads: dict[str, Node] = {}
    written: set[Buffer] = set()
    for node in filter(live.__contains__, graph.ordered()):
        for value in () if node.subgraphs else node.inputs[1:] if node.is_assignment else node.inputs:
            if value and (buffer := state.buffer.get(value)) and buffer.is_variable and buffer not in written:
                reads.setdefault(buffer.name, node)
        written |= state.writes.get(node, set())
    return reads


def assigning(variables: Sequence[tuple[str, TensorType, Format]]) -> BoardGraph:
    """A graph that assigns its inputs to these variables."""
    editor, outputs = Editor(Graph("ge_builder_set_variables")), []
    for index, (name, x, format) in enumerate(variables):
        variable = editor.variable(name, x, index, format)
        value = editor.input(index, x, f"ge_builder_value_{index}", format=format)
        outputs.append(editor.call("Assign", variable, value))
        editor.rename(outputs[-1].node, f"ge_builder_assign_{index}")
    editor.set_outputs(outputs)
    return BoardGraph(editor.graph)


def reading(name: str, x: TensorType, format: Format) -> BoardGraph:
    """A graph whose output is this variable."""
    editor = Editor(Graph("ge_builder_get_variable"))
    editor.set_outputs([kept_copy(editor.graph, editor.variable(name, x, format=format))])
    return BoardGraph(editor.graph)
