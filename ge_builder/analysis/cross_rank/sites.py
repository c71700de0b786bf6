"""List the calls that one graph makes, in the order that they run."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ge_builder.error import GeError
from ge_builder.exchange.signature import TRANSFERS
from ge_builder.ir import Graph, Node, TensorType
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.families.collective.merged import Merged
from ge_builder.ops.inference.attrs import check_attrs
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for, operators

Path = tuple[str, ...]
"""The branches and loop bodies around a call that run only if the data says so, outermost first."""
LOOP_BODY = "the body of a While"
_GROUP_ATTR = re.compile(r"((hccl|hcom|comm|ep|tp)_)?group(_(ep|tp|dp|sp|name))?|hcom|hcomm?_name")


class Site(NamedTuple):
    op: Collective
    operands: Sequence[Any]
    """Their types, as the hooks take them."""
    path: Path


class UnknownCall(NamedTuple):
    """A node of an operator that is not built in, and that names a group."""

    node: Node
    group: str
    position: int
    """How many known collectives of that group come before it."""


class Sites:
    """A graph's calls, and what stands in the way of comparing them."""

    def __init__(self, graph: Graph) -> None:
        self.invalid: list[str] = []
        self.skipped: list[str] = []
        self.unreadable: list[Node] = []
        """Collectives whose attributes or ports their file left out."""
        self.operators: list[str] = []
        self.unknown: list[UnknownCall] = []
        self._collectives: Counter[str] = Counter()
        self._kinds = {name for name, kind in operators().items() if issubclass(kind, Collective)}
        self.calls = list(self._walk(graph, ()))

    def _walk(self, graph: Graph, path: Path) -> Iterator[Site]:
        kinds = self._kinds
        for node in graph.ordered():
            name = node.proto.name
            if name in kinds:
                yield from self._read(node, path)
            elif node.subgraphs:
                yield from self._enter(node, path)
            elif (groups := _groups_of(node)) or name.startswith("Hcom"):
                self.unknown += [UnknownCall(node, group, self._collectives[group]) for group in groups]
                self.skipped.append(f"{node.label}: the check does not know how {name} communicates")

    def _read(self, node: Node, path: Path) -> Iterator[Site]:
        op = op_for(node)
        self.operators.append(node.op_type)
        required = operators()[node.op_type].proto.required_attrs
        if not isinstance(op, Collective) or not all(name in node.attrs for name in required):
            self.unreadable.append(node)
            return
        for member in op.members if isinstance(op, Merged) else [op]:
            types = input_types(member.node)
            try:
                check_attrs(member)
                _require_connected(member.node, types)
            except GeError as error:
                self.invalid.append(f"{node.label}: {error}")
                return
            self._collectives[member.group] += member.method not in TRANSFERS
            yield Site(member, member.operands(types), path)

    def _enter(self, node: Node, path: Path) -> Iterator[Site]:
        graphs = node.subgraphs
        if node.is_loop and len(graphs) == 2:
            yield from self._walk(graphs[0], path)
            yield from self._walk(graphs[1], (*path, LOOP_BODY))
        elif (taken := known_branch(node)) is not None:
            yield from self._walk(graphs[taken], path)
        else:
            branches = [list(self._walk(graph, path)) for graph in graphs]
            if len({tuple(map(_essence, branch)) for branch in branches}) == 1:
                yield from branches[0]
                return
            for index, branch in enumerate(branches):
                label = (
                    f"the {('then', 'else')[index % 2]}_branch of an If"
                    if node.is_if
                    else f"branch {index} of a {node.op_type}"
                )
                yield from (site._replace(path=(*path, label, *site.path[len(path) :])) for site in branch)


def _groups_of(node: Node) -> list[str]:
    """The texts of its attributes with names such as `group` and `group_ep`, defaults included."""
    values = {name: attr.default for name, attr in node.proto.attr.items()} | node.attrs
    named = (value for name, value in values.items() if isinstance(value, str) and _GROUP_ATTR.fullmatch(name))
    return list(dict.fromkeys(filter(None, named)))


def _require_connected(node: Node, types: Sequence[TensorType | None]) -> None:
    for slot, (port, _) in enumerate(node.input_ports()):
        if port.kind is not port.kind.OPTIONAL and (slot >= len(types) or types[slot] is None):
            raise GeError(f"its input {port.name} is not connected")


def known_branch(node: Node) -> int | None:
    last = len(node.subgraphs) - 1
    selector = node.inputs[0] if node.inputs else None
    if selector is None or node.op_type not in ("If", "Case"):
        return None
    x = selector.type
    if node.is_if and x.shape and x.static:
        return 0 if x.size else last
    if x.value is None or x.value.size != 1:
        return None
    if node.is_if:
        return 0 if x.value.item() else last
    return int(x.value.item()) if 0 <= x.value.item() < last else last


def _essence(site: Site) -> Hashable:
    """A key that is equal for calls which other ranks can't tell apart."""
    op = site.op
    counts = [x.ints for x in site.operands[1:] if isinstance(x, TensorType) and x.value is not None and x.size <= 4096]
    attrs = [getattr(op, name) for name in op.proto.attr]
    return op.node.op_type, repr(attrs), tuple(input_types(op.node)), tuple(counts), site.path
