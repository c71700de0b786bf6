"""Pattern graphs, how they are matched, and what a match gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self, TypeVar, overload

from ge_builder import ir
from ge_builder.error import ArgumentTypeError, GeError, InvalidValueError, OutOfRangeError
from ge_builder.es import GraphBuilder, TensorHolder
from ge_builder.graph import Graph, Node
from ge_builder.graph._arguments import expect, expect_int, wrong_type
from ge_builder.ir.graph import CONST_TYPES, with_ancestors
from ge_builder.ops.editing import patterns
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.inference.attrs import attr_value
from ge_builder.passes._regions import Region

__all__ = [
    "MatchResult",
    "NodeIo",
    "Pattern",
    "PatternInputs",
    "PatternMatcherConfig",
    "PatternMatcherConfigBuilder",
    "create_pattern",
    "ensure_pattern",
    "pattern",
]

F = TypeVar("F", bound=Callable[..., Any])
MARK = "_is_ge_pattern"


def pattern(method: F) -> F:
    """Mark `method(self, inputs)` of a `PatternFusionPass` as a pattern: it returns the tensor or tensors to match.

    Its inputs, and then its outputs, are captured in order.
    """
    setattr(method, MARK, True)
    return method


@dataclass(frozen=True)
class NodeIo:
    """One output of a node."""

    node: Node
    index: int = 0


class PatternInputs:
    """The inputs of a pattern or a replacement, which are made as they are asked for: `inputs[0]`, `inputs[:3]`."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._made: list[TensorHolder] = []

    @overload
    def __getitem__(self, index: int) -> TensorHolder: ...
    @overload
    def __getitem__(self, index: slice) -> list[TensorHolder]: ...
    def __getitem__(self, index: int | slice) -> TensorHolder | list[TensorHolder]:
        if isinstance(index, slice):
            if index.stop is None or index.step not in (None, 1) or not 0 <= (index.start or 0) <= index.stop:
                raise InvalidValueError(f"inputs takes a slice with an end and no step, as in inputs[:3], not {index}")
            return [self[k] for k in range(index.start or 0, index.stop)]
        if not 0 <= expect_int("an index of inputs", index) < 1 << 16:
            raise InvalidValueError(f"inputs are numbered from 0 to 65535, so there is no input {index}")
        while len(self._made) <= index:
            self._made.append(self._builder.create_input(len(self._made)))
        return self._made[index]

    def __iter__(self) -> NoReturn:
        raise ArgumentTypeError("the number of inputs is not known, so they can't be unpacked; write inputs[:N]")

    def created(self) -> list[TensorHolder]:
        return list(self._made)


@dataclass(frozen=True)
class PatternMatcherConfig:
    """What must be equal besides the operators' types and the edges. Made by `PatternMatcherConfigBuilder`."""

    _const_values: bool = False
    _ir_attrs: bool = False

    def is_enable_const_value_match(self) -> bool:
        return self._const_values

    def is_enable_ir_attr_match(self) -> bool:
        return self._ir_attrs


class PatternMatcherConfigBuilder:
    def __init__(self) -> None:
        self._config = PatternMatcherConfig()

    def enable_const_value_match(self) -> Self:
        """A Const matches only one of the same dtype, shape and bits."""
        self._config = replace(self._config, _const_values=True)
        return self

    def enable_ir_attr_match(self) -> Self:
        """An operator matches only one with the same values of its prototype's attributes, defaults included."""
        self._config = replace(self._config, _ir_attrs=True)
        return self

    def build(self) -> PatternMatcherConfig:
        return self._config


class Pattern:
    """A graph to look for. Its inputs match any value."""

    def __init__(self, graph: Graph) -> None:
        self._graph = expect("graph", graph, Graph)._graph
        self._captured: list[ir.Value] = []
        self._released = False

    def capture_tensor(self, source: TensorHolder | Node | NodeIo, index: int | None = None) -> Self:
        """Note a value of the pattern. `MatchResult.get_captured_tensor` numbers them in the order of these calls."""
        self._require_valid()
        if isinstance(source, TensorHolder):
            source = NodeIo(source._get_node_snapshot(), source._value.index)
        node, own = (source, 0) if isinstance(source, Node) else (getattr(source, x, None) for x in ("node", "index"))
        if not isinstance(node, Node):
            raise wrong_type("source", "a TensorHolder, a Node or a NodeIo", source)
        if node._graph is not self._graph:
            raise InvalidValueError(f'{node._node.label} is not a node of the pattern "{self._graph.name}"')
        self._captured.append(node._output(expect_int("index", own if index is None else index)))
        return self

    def get_captured_tensors(self) -> list[NodeIo]:
        self._require_valid()
        return [NodeIo(Node._view(x.node, self._graph, self._graph), x.index) for x in self._captured]

    def is_valid(self) -> bool:
        return not self._released

    def release(self) -> int:
        """End the pattern's use. GE gives a native handle here; this gives a number that stands for none."""
        self._require_valid()
        self._released = True
        return id(self)

    def _require_valid(self) -> None:
        if self._released:
            raise GeError(f'the pattern "{self._graph.name}" was released')

    def _matches(self, graph: ir.Graph, root: ir.Graph, config: PatternMatcherConfig) -> Iterator[MatchResult]:
        """The places in `graph` that have this form, and whose inner values nothing else reads."""
        self._require_valid()
        parts = self._parts(config)
        calls = [part for value, part in parts.items() if not (value.index or value.node.is_start)]
        for match in patterns.find(Editor.of(graph), *(parts[value] for value in self._graph.outputs)):
            if len({match[call].node for call in calls}) == len(calls) and match.is_closed:
                inputs = [match[parts[node.outputs[0]]] for node in self._graph.inputs]
                found = {x: match[parts[x.node.outputs[0]]] for x in parts}
                found = {x: y if x.node.is_input else y.node.outputs[x.index] for x, y in found.items()}
                yield MatchResult(self, Region(graph, root, match.nodes, inputs, match.outputs), found)

    def _parts(self, config: PatternMatcherConfig) -> dict[ir.Value, patterns.Pattern]:
        """The matcher's pattern for each value of the pattern graph that leads to an output."""
        graph = self._graph
        needed = with_ancestors(value.node for value in graph.outputs)
        faults = ["has no output"] * (not graph.outputs)
        faults += [f"gives its input {x.node.name} as an output" for x in graph.outputs if x.node.is_input]
        faults += [f"does not use its input {node.name}" for node in graph.inputs if node not in needed]
        faults += [f"captures {x.name}, which leads to no output" for x in self._captured if x.node not in needed]
        faults += [f"has a control edge or a subgraph, at {x.label}" for x in needed if x.control_inputs or x.subgraphs]
        if faults:
            raise InvalidValueError(f'the pattern "{graph.name}" {faults[0]}')
        parts: dict[ir.Value, patterns.Pattern] = {}
        for node in filter(needed.__contains__, graph.ordered()):
            if node.is_input:
                parts[node.outputs[0]] = patterns.Wildcard()
                continue
            op_types = CONST_TYPES if node.holds_constant else node.op_type
            call = patterns.Call(
                op_types, *(parts[x] if x else None for x in node.inputs), where=_likeness(node, config)
            )
            parts.update((value, call[value.index]) for value in node.outputs)
        return parts


def _likeness(wanted: ir.Node, config: PatternMatcherConfig) -> Callable[[ir.Value], bool]:
    compared = config._const_values if wanted.holds_constant else config._ir_attrs

    def is_alike(value: ir.Value) -> bool:
        node = value.node
        if [*node.input_counts, *node.output_counts] != [*wanted.input_counts, *wanted.output_counts]:
            return False
        names = wanted.proto.attr if compared else ()
        return len(node.outputs) >= len(wanted.outputs) and all(
            _equal(attr_value(wanted, name), attr_value(node, name)) for name in names
        )

    return is_alike


def _equal(wanted: Any, found: Any) -> bool:
    if not isinstance(wanted, ir.TensorData):
        return bool(wanted == found)
    if (ours := wanted.read()) is None:
        return True
    theirs = found.read() if isinstance(found, ir.TensorData) and found.type == wanted.type else None
    return theirs is not None and ours.tobytes() == theirs.tobytes()


class MatchResult:
    """One place where a pattern matched."""

    def __init__(self, pattern: Pattern, region: Region, found: dict[ir.Value, ir.Value]) -> None:
        self._pattern, self._region, self._found = pattern, region, found

    def _view(self, node: ir.Node) -> Node:
        return Node._view(node, self._region.graph, self._region.root)

    def get_matched_nodes(self) -> list[Node]:
        """The nodes that the pattern's operators and constants matched, in the pattern's order."""
        nodes = (found.node for value, found in self._found.items() if not value.node.is_input)
        return [self._view(node) for node in dict.fromkeys(nodes)]

    def get_captured_tensor(self, capture_index: int) -> NodeIo:
        captured = self._pattern._captured
        if not 0 <= expect_int("capture_index", capture_index) < len(captured):
            raise OutOfRangeError(f"the pattern captures {len(captured)} tensors, so none of index {capture_index}")
        value = self._found[captured[capture_index]]
        return NodeIo(self._view(value.node), value.index)

    def get_pattern_graph_name(self) -> str:
        return self._pattern._graph.name

    def __str__(self) -> str:
        pairs = dict.fromkeys(f"{{{value.node.op_type}:{found.node.name}}}" for value, found in self._found.items())
        return f"[PatternName:{self.get_pattern_graph_name()}][MatchNodesPair]{{{''.join(pairs)}}}"


def create_pattern(graph: Graph) -> Pattern:
    return Pattern(graph)


def ensure_pattern(pattern_or_graph: Pattern | Graph) -> Pattern:
    if not isinstance(pattern_or_graph, Pattern | Graph):
        raise wrong_type("a pattern", "a Pattern or a Graph", pattern_or_graph)
    return pattern_or_graph if isinstance(pattern_or_graph, Pattern) else Pattern(pattern_or_graph)
