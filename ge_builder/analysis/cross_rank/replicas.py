"""Tell, from the graphs alone, that two ranks hold the same value. Inputs may differ between ranks."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ge_builder.analysis.cross_rank.sites import Sites
from ge_builder.analysis.lockstep import written_nodes
from ge_builder.exchange.signature import TRANSFERS
from ge_builder.ir import Graph, Node, TensorData, Value
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.registry import operators

Ordinal: TypeAlias = tuple[str, int]
"""A group's name, and how many of its collectives come before this one."""
_Pair: TypeAlias = tuple[Node, Node]
_ALIKE_AFTER = {"all_reduce", "all_gather", "all_gather_v", "broadcast"}


class Sameness(enum.IntEnum):
    UNKNOWN = 0
    """They may differ."""
    PRESUMED = 1
    """Made of single numbers, as a count of the ranks is, and of variables, which another graph may write."""
    CERTAIN = 2


class Replicas:
    def __init__(self, graphs: Sequence[Graph], sites: Sequence[Sites]) -> None:
        self._graphs = graphs
        self.calls: list[dict[Ordinal, Collective]] = [_numbered(own) for own in sites]
        """Each rank's collectives, up to the first of their group that depends on the data."""
        self._numbers: dict[int, dict[Node, tuple[Ordinal, Collective]]] = {}
        self._written: dict[int, set[Node]] = {}
        self._known: dict[tuple[int, int], dict[_Pair, Sameness]] = {}

    def sameness(self, ranks: tuple[int, int], a: Value, b: Value) -> Sameness:
        """Of a value of each of two ranks. It stops at the first difference, and looks at no pair of nodes twice."""
        if a.index != b.index:
            return Sameness.UNKNOWN
        known, path = self._known.setdefault(ranks, {}), [(a.node, b.node)]
        while path:
            pair = path[-1]
            found = known[pair] if pair in known else self._alone(ranks, *pair)
            if isinstance(found, list):
                if (unseen := next((x for x in found if not known.get(x)), None)) is not None:
                    path.append(unseen)
                    continue
                found = max((known[x] for x in found), default=Sameness.UNKNOWN)
            if not found:
                known.update(dict.fromkeys(path, found))
                return found
            known[path.pop()] = found
        return known[a.node, b.node]

    def _alone(self, ranks: tuple[int, int], a: Node, b: Node) -> Sameness | list[_Pair]:
        """The answer, or the pairs of operands that decide it, with those that are quick to tell first."""
        kind = operators().get(a.op_type)
        if kind is None or a.op_type != b.op_type or a.is_input or a.subgraphs or kind.aliases:
            return Sameness.UNKNOWN
        if a.is_start:
            return self._of_starts(ranks, a, b)
        if issubclass(kind, Collective):
            (call, op), (other, _) = (self._call_of(rank, node) for rank, node in zip(ranks, (a, b), strict=True))
            is_alike = op is not None and op.method in _ALIKE_AFTER and (op.expand is None or len(a.outputs) == 1)
            return Sameness.CERTAIN if is_alike and call == other and a.outputs[0].type.size != 0 else Sameness.UNKNOWN
        if len(a.inputs) != len(b.inputs) or a.attrs.keys() != b.attrs.keys():
            return Sameness.UNKNOWN
        pairs = []
        for x, y in zip(a.inputs, b.inputs, strict=True):
            if (x and x.index) != (y and y.index):
                return Sameness.UNKNOWN
            if x is not None and y is not None:
                pairs.append((x.node, y.node))
        if not all(_equal(value, b.attrs[name]) for name, value in a.attrs.items()):
            return Sameness.UNKNOWN
        return sorted(pairs, key=lambda pair: not pair[0].is_start)

    def _call_of(self, rank: int, node: Node) -> tuple[Ordinal | None, Collective | None]:
        if rank not in self._numbers:
            self._numbers[rank] = {op.node: (call, op) for call, op in self.calls[rank].items()}
        return self._numbers[rank].get(node, (None, None))

    def _of_starts(self, ranks: tuple[int, int], a: Node, b: Node) -> Sameness:
        x, y = a.attrs.get("value"), b.attrs.get("value")
        if not (isinstance(x, TensorData) and isinstance(y, TensorData) and same_data(x, y)):
            return Sameness.UNKNOWN
        if x.array is not None:
            is_uniform = not x.array.size or bool((x.array == x.array.flat[0]).all())
        else:
            is_uniform = x.origin is not None and all(source.zeros for source in x.origin.sources)
        if not a.is_variable:
            return Sameness.PRESUMED if is_uniform else Sameness.CERTAIN
        if ranks[0] not in self._written:
            self._written[ranks[0]] = set(written_nodes(self._graphs[ranks[0]]))
        is_state = a in self._written[ranks[0]] or (is_uniform and (x.array is None or not x.array.any()))
        return Sameness.UNKNOWN if is_state else Sameness.PRESUMED


def same_data(x: TensorData, y: TensorData) -> bool:
    """Whether two weights are known to be equal, without loading either."""
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        return False
    if x.origin is not None and x.origin == y.origin:
        return True
    a, b = x.array, y.array
    if a is None or b is None:
        return False
    return a is b or (np.array_equal(a.flat[:8], b.flat[:8]) and np.array_equal(a, b))


def _equal(a: Any, b: Any) -> bool:
    return same_data(a, b) if isinstance(a, TensorData) and isinstance(b, TensorData) else bool(a == b)


def _numbered(sites: Sites) -> dict[Ordinal, Collective]:
    counts: Counter[str] = Counter()
    ended, found = set(), {}
    for op, _, path in sites.calls:
        if path:
            ended.add(op.group)
        elif op.method not in TRANSFERS and (group := op.group) not in ended:
            found[group, counts[group]] = op
            counts[group] += 1
    return found
