"""Several collectives of one kind as one node, and one transfer. As in GE, the node keeps their operator type."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.exchange.request import Request
from ge_builder.ir import Array, Node, TensorType
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import as_list
from ge_builder.ops.families.collective.base import Collective, Exchange, Place

MEMBERS = "_fused_nodes"
"""On a merged node: where each of the calls that it stands for was written, one per output."""


def is_merged(node: Node, kind: type[Op]) -> bool:
    """Whether `node` has several times the ports of a call of `kind`: the work of our fusion, or of GE's."""
    if len(node.outputs) < 2 or "fusion" not in kind.proto.attr or node.proto is kind.proto:
        return False
    if kind.proto.has_dynamic_input and MEMBERS not in node.attrs:
        return False
    return len(node.inputs) == len(node.outputs) * len(kind.proto.inputs) and None not in node.inputs


class Merged(Collective):
    any_rank = any_dtype = True
    has_function = False

    def __init__(self, node: Node, kind: type[Op]) -> None:
        assert issubclass(kind, Collective)
        self.node = node
        self._width = len(kind.proto.inputs)
        self.members = [kind(self._member_node(kind, index)) for index in range(len(node.outputs))]
        """One call per output."""
        self.__dict__.update(
            proto=dataclasses.replace(node.proto, attrs=kind.proto.attrs), group=node.attrs.get("group")
        )
        sources = node.attrs.get(MEMBERS)
        for member, source in zip(self.members, sources if isinstance(sources, list) else (), strict=False):
            member.origin = member.origin._replace(source=str(source))

    def _member_node(self, kind: type[Op], index: int) -> Node:
        node = self.node
        inputs = node.inputs[index * self._width : (index + 1) * self._width]
        member = Node(node.name, kind.proto, inputs, node.attrs, 1, node.source, node.scope)
        if kind.proto.has_dynamic_input:
            member.input_counts = member.output_counts = (1,)
        return member

    def operands(self, slots: Sequence[Any]) -> Sequence[Any]:
        return slots

    def _calls(self, slots: Sequence[Any]) -> Iterator[tuple[Collective, Sequence[Any]]]:
        for member, start in zip(self.members, itertools.count(0, self._width)):
            yield member, member.operands(slots[start : start + self._width])

    def check_attrs(self) -> None:
        self.members[0].check_attrs()

    def infer(self, *slots: TensorType) -> list[TensorType]:
        if not self.members[0].any_rank and not all(x.ranked for x in slots):
            return [value.declared for value in self.node.outputs]
        return [as_list(member.infer(*operands))[0] for member, operands in self._calls(slots)]

    def require_fit(self, place: Place, *slots: TensorType) -> None:
        for member, operands in self._calls(slots):
            member.require_fit(place, *operands)

    def warn_in_place(self, types: Sequence[TensorType | None]) -> None:
        for index, member in enumerate(self.members):
            member.place = self.place
            member.warn_in_place(types[index * self._width : (index + 1) * self._width])

    def communicate(self, *slots: Array) -> Exchange:
        """Try one transfer for all members; if the ranks merged differently or disagree, run them one by one."""
        if self.members[0].method == "all_to_all_vc":
            pieces = yield from self._exchange_by_matrix(slots[::2], slots[1::2])
        else:
            pieces = yield from self._exchange_evenly(slots)
        if pieces is not None:
            return [piece.reshape(x.shape) for piece, x in zip(pieces, self.results, strict=True)]
        return (yield from self._one_by_one(slots))

    def bind(self, slots: Sequence[Array]) -> Callable[[], Exchange]:
        """A repeatable `communicate` for these arrays, with a reused buffer: a call may overwrite the last results."""
        first, parts = self.members[0], [x.size for x in slots]
        if first.method not in ("all_reduce", "broadcast", "reduce"):
            return lambda: self.communicate(*slots)
        data = np.empty(sum(parts), slots[0].dtype)
        pieces = [piece.reshape(x.shape) for piece, x in zip(_cut(data, parts), slots, strict=True)]
        offer = self._offer(data, first.options(), parts)

        def communicate() -> Exchange:
            np.concatenate(slots, axis=None, out=data)
            if (result := (yield offer)) is None:
                return (yield from self._one_by_one(slots))
            data[...] = result
            return pieces

        return communicate

    def _one_by_one(self, slots: Sequence[Array]) -> Exchange:
        results = []
        for member, operands in self._calls(slots):
            results += yield from member.communicate(*operands)
        return results

    def _offer(self, data: Array, options: dict[str, Any], parts: Sequence[int]) -> Request:
        first = self.members[0]
        return Request(first.method, first.group, first.origin, data, options, tuple(parts))

    def _exchange_evenly(self, arrays: Sequence[Array]) -> Exchange:
        first, ranks = self.members[0], self.place.size
        sizes = parts = [x.size for x in arrays]
        if first.method == "reduce_scatter":
            sizes = [size // ranks for size in parts]
            data = np.concatenate([x.reshape(ranks, size) for x, size in zip(arrays, sizes, strict=True)], axis=1)
        else:
            data = np.concatenate(arrays, axis=None)
        result = yield self._offer(data, first.options(), parts)
        if result is None:
            return None
        if first.method == "all_gather":
            return [np.ascontiguousarray(piece.T) for piece in _cut(result.reshape(ranks, data.size).T, sizes)]
        return _cut(result.reshape(-1), sizes)

    def _exchange_by_matrix(self, arrays: Sequence[Array], matrices: Sequence[Array]) -> Exchange:
        rank, ranks = self.place
        counts = np.array([matrix.astype(np.int64) for matrix in matrices])
        blocks = [_cut(x.reshape(-1), row.tolist()) for x, row in zip(arrays, counts[:, rank], strict=True)]
        data = np.concatenate([own[peer] for peer in range(ranks) for own in blocks])
        # The sum of the matrices would not show that ranks disagree on its terms.
        parts = [hash(tuple(matrix.ravel().tolist())) % 2**62 for matrix in counts]
        result = yield self._offer(data, {"count_matrix": counts.sum(axis=0).tolist()}, parts)
        if result is None:
            return None
        received = _cut(result, counts[:, :, rank].T.ravel().tolist())
        return [np.concatenate(received[index :: len(arrays)]) for index in range(len(arrays))]


def _cut(array: Array, sizes: Sequence[int]) -> list[Array]:
    return [array[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]
