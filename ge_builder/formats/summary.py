"""What a graph holds and what it sends: its operators, weights, caches and collectives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ge_builder.error import GeError
from ge_builder.formats.tensors import byte_size
from ge_builder.ir import UNKNOWN, Node, TensorData, TensorType
from ge_builder.ir.dtypes import COMPUTABLE
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.inference.infer import infer_call, input_types
from ge_builder.ops.registry import op_for


class Bytes(NamedTuple):
    known: int
    is_complete: bool
    """False if a tensor's type or size is unknown."""

    @classmethod
    def of(cls, types: Iterable[TensorType]) -> Bytes:
        sizes = [byte_size(x.dtype, x.shape) if x.static and x.dtype in COMPUTABLE else None for x in types]
        return cls(sum(filter(None, sizes)), None not in sizes)

    @property
    def rounded(self) -> str:
        """Such as "16.0 KiB", or nothing below that unit."""
        units = [(power, unit) for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")) if self.known >> power > 0]
        return f"{self.known / 2 ** units[0][0]:.1f} {units[0][1]}" if units and self.known < 2**94 else ""

    def to_dict(self) -> dict[str, Any]:
        return {"bytes": self.known, "complete": self.is_complete}

    def __str__(self) -> str:
        if not self.is_complete:
            return f"at least {self.known} bytes" if self.known else "? bytes"
        return f"{self.known} bytes" + (f" ({self.rounded})" if self.rounded else "")


class Collective(NamedTuple):
    node: Node
    reduction: str
    group: str | None
    """None if the file left it out."""
    types: list[TensorType]
    """The tensors that this rank gives, or else those that it receives."""


class Summary:
    """The figures of some nodes, with the constants and variables that they read."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        given = [node for node in nodes if not node.is_net_output]
        read = (x.node for node in given for x in node.inputs if x and (x.node.is_constant or x.node.is_variable))
        self.nodes = list(dict.fromkeys([*given, *read]))
        self.operators = Counter(node.op_type for node in self.nodes)
        self.collectives = [_collective(node, part) for node in given for part in _communicating_parts(node)]
        written = {target.name: node.is_assignment for node in given for target in _written(node)}
        state = {node.name: node for node in self.nodes if node.outputs and (node.is_variable or node.is_written_input)}
        self.weights = [node for node in self.nodes if node.is_constant and node.outputs]
        """The constants, and the variables that have a value and are only read."""
        self.caches: list[Node] = []
        """The variables and inputs that operators update in place."""
        self.variables: list[Node] = []
        """The other variables: those that are assigned, and those whose value another graph gives."""
        for name, node in state.items():
            value = node.attrs.get("value")
            if name in written and not written[name]:
                self.caches.append(node)
            elif node.is_variable:
                is_weight = name not in written and isinstance(value, TensorData) and not value.blank
                (self.weights if is_weight else self.variables).append(node)

    def to_dict(self) -> dict[str, Any]:
        """The summary in JSON's types."""
        held = {"weights": self.weights, "caches": self.caches, "variables": self.variables}
        collectives = [
            {"name": x.node.name, "op_type": x.node.op_type, "scope": x.node.scope, "reduction": x.reduction or None}
            | {"group": x.group, "types": list(map(str, x.types)), **Bytes.of(x.types).to_dict()}
            for x in self.collectives
        ]
        return {
            "operators": dict(self.operators.most_common()),
            **{kind: {"count": len(nodes), **bytes_of(nodes).to_dict()} for kind, nodes in held.items()},
            "collectives": collectives,
        }


def bytes_of(holders: Sequence[Node]) -> Bytes:
    return Bytes.of(node.outputs[0].type for node in holders)


def _written(node: Node) -> list[Node]:
    """The nodes whose outputs this one writes to in place."""
    ports = [node.by_input_port(node.inputs)[port] for port in op_for(node).aliases.values()]
    return [x.node for port in ports for x in (port if isinstance(port, tuple) else [port]) if x]


def _communicating_parts(node: Node) -> list[Node]:
    """The node itself if it is a collective, or the collectives that a fused operator is made of."""
    op = op_for(node)
    if op.expand is None:
        return [node] if op.communicate is not None or node.op_type.startswith("Hcom") else []
    parts = Expansion(node)
    try:
        infer_call(op, input_types(node))  # `expand` relies on its checks
        op.expand(parts, *op.operands(node.inputs))
    except GeError:
        return [node] if "group" in node.proto.attr else []
    return [part for part in parts.nodes if op_for(part).communicate is not None]


def _collective(node: Node, part: Node) -> Collective:
    first = part.by_input_port(part.inputs)[:1] or [tuple(part.outputs)]
    values = first[0] if isinstance(first[0], tuple) else first
    types = [UNKNOWN if value is None or op_for(part).expand else value.type for value in values]
    group = str(part.attrs["group"]) if "group" in part.attrs else None
    return Collective(node, str(part.attrs.get("reduction") or ""), group, types)
