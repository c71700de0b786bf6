"""A graph while it is built. Nodes are staged and then added together, so a failed call leaves no trace."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ge_builder._source import Source
from ge_builder.error import GeError, InvalidValueError
from ge_builder.es._scopes import active
from ge_builder.ir import UNKNOWN_RANK, Desc, Graph, Node, Proto, TensorData, Value
from ge_builder.ops.editing.nodes import describe_constant, make_node
from ge_builder.ops.inference.infer import ensure_inferred, infer_leniently, input_types
from ge_builder.ops.registry import op_for, prototype


class Draft:
    def __init__(self, name: str) -> None:
        self.graph = Graph(name)
        self.graph.inferred = True
        self.inputs: dict[int, Node] = {}
        self.outputs: dict[int, Value] = {}
        self.named: dict[str, Node] = {}
        """The nodes whose names the user chose."""
        self.built = False
        self._count = 0
        self._read: set[Value | None] = set()
        self._outer_control = active.control
        """The control dependencies that were active when this graph was begun. Its caller gets those edges."""

    def require_open(self) -> None:
        if self.built:
            raise GeError(f'graph "{self.graph.name}" is already built; a builder is used once, so make a new one')

    def stage(
        self,
        staged: list[Node],
        proto: Proto,
        operands: Sequence[Any],
        attrs: dict[str, Any],
        counts: Sequence[int],
        source: Source,
        name: str | None = None,
    ) -> Node:
        """A new node under the active scopes, appended to `staged`."""
        if name is None:
            name = f"{proto.name}_{self._count + len(staged)}"
        node = make_node(name, proto, operands, attrs, counts, source, active.name)
        if active.attrs:
            attrs.update(active.attrs)
        for tensor in active.control:
            if tensor in self._outer_control:
                continue
            self.require_own(tensor._value, tensor._builder._draft, "a tensor of the control_dependency_scope")
            node.run_after(tensor._value.node)
        staged.append(node)
        return node

    def stage_const(self, staged: list[Node], data: TensorData, source: Source) -> Value:
        return describe_constant(self.stage(staged, prototype("Const"), [], {"value": data}, (), source), data)

    def add(self, staged: Sequence[Node]) -> None:
        self.graph.append(staged)
        self._count += len(staged)
        self._read.update(staged[-1].inputs)

    def add_named(self, proto: Proto, name: str, attrs: dict[str, Any], desc: Desc, source: Source) -> Value:
        """Add an input or a variable. As in GE, it uses up no number of the operators' names."""
        if not name:
            raise InvalidValueError("a node's name must not be empty")
        if name in self.named:
            raise InvalidValueError(f'the name "{name}" is taken by {self.named[name].label}; reuse that tensor')
        node = self.named[name] = self.stage([], proto, [None], attrs, (), source, name)
        self.graph.append([node])
        value = node.outputs[0]
        value.desc = desc
        value.type = value.declared
        return value

    def redeclared(self, value: Value) -> None:
        """Bring types up to date after a change to `value.desc`: at once if nothing depends on it yet."""
        node = value.node
        if value in self._read or node.subgraphs:
            self.graph.inferred = False
        elif self.graph.inferred:
            value.type = infer_leniently(op_for(node), input_types(node))[value.index]

    @contextlib.contextmanager
    def forgetting_shapes(self, inputs: Sequence[Value]) -> Iterator[None]:
        """Make the shapes of these inputs unknown; they come back if the block raises."""
        declared = [value.declare().copy() for value in inputs]
        for desc in (value.declare() for value in inputs):
            desc.shape, desc.origin_shape = UNKNOWN_RANK, None
        self.graph.inferred = False
        try:
            self.refresh()
            yield
        except BaseException:
            for value, desc in zip(inputs, declared, strict=True):
                value.desc = desc
            self.graph.inferred = False
            raise

    def finish(self, outputs: Mapping[int, Value]) -> None:
        graph = self.graph
        for side, indexes in (("input", sorted(self.inputs)), ("output", sorted(outputs))):
            if indexes != list(range(len(indexes))):
                raise GeError(f'the {side}s of graph "{graph.name}" have the indexes {indexes}; number them from 0')
        for node in graph.nodes:
            if self.named.get(node.name, node) is not node:
                raise GeError(f"{self.named[node.name].label} has the name that {node.label} was given; rename it")
        names = Counter(member.name for member in (graph, *graph.subgraphs()))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise GeError(f'several graphs are named "{repeated[0]}"; give each subgraph\'s GraphBuilder its own name')
        graph.ordered()
        graph.set_outputs([outputs[index] for index in range(len(outputs))])
        self.built = True

    def refresh(self) -> None:
        if not self.graph.inferred:
            ensure_inferred(self.graph)

    def require_own(self, value: Value, owner: Draft, what: str) -> None:
        if owner is not self:
            raise InvalidValueError(
                f'{what}, {value.node.label}, belongs to the builder of "{owner.graph.name}", not to that of '
                f'"{self.graph.name}"; a subgraph gets outer tensors only through its inputs'
            )
