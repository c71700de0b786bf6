"""Collectives whose counts are tensors, and may differ from rank to rank."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError
from ge_builder.exchange.request import Request
from ge_builder.ir import Array, Attr, Proto, Size, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.collective.base import (
    FUSION,
    FUSION_ID,
    GROUP,
    MOVABLE,
    REDUCIBLE,
    REDUCTION,
    Collective,
    Place,
    Reducing,
)
from ge_builder.ops.inference.rules import differ, integer_scalar, require_integer

Counts: TypeAlias = list[int] | None
"""None where they are known only at run time."""
_COUNT = {d.INT64}


def _counts(name: str, x: TensorType) -> Counts:
    require_integer(name, x)
    if x.value is None:
        return None
    numbers: list[int] = x.value.ravel().tolist()
    if min(numbers, default=0) < 0:
        raise OutOfRangeError(f"{name} holds {min(numbers)}; it must not be negative")
    return numbers


def _sizes(x: TensorType) -> list[int]:
    """The counts in `x` as sizes: a number, a `Size`, or -1 for one of which nothing is known."""
    return [-1 if n is None or (n < 0 and type(n) is not Size) else n for n in x.elements or [None] * bool(x.size)]


def _given(displacements: TensorType | None) -> TensorType | None:
    """torchair passes an empty vector for no displacements."""
    return None if displacements is None or displacements.size == 0 else displacements


def _packed(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths, sizes.plus)][:-1]


def _count(name: str, x: TensorType) -> int:
    """The one count that `x` holds, as a size."""
    integer_scalar(name, x)
    return (_counts(name, x) or _sizes(x))[0]


def _blocks(side: str, counts: TensorType, displacements: TensorType | None) -> tuple[Counts, Counts]:
    """The length and the start of each rank's block."""
    lengths = _counts(f"{side}_counts", counts)
    if displacements is None:
        return lengths, None if lengths is None else _packed(lengths)
    if differ(counts.size, displacements.size):
        raise ShapeError(f"{side}_counts {counts} and {side}_displacements {displacements} must be equally long")
    return lengths, _counts(f"{side}_displacements", displacements)


def _extent(side: str, counts: TensorType, displacements: TensorType | None) -> int:
    """Where the last block ends, as a size. Blocks that are received must not overlap."""
    lengths, starts = _blocks(side, counts, displacements)
    if lengths is None or starts is None:
        lengths = _sizes(counts)
        if displacements is None or sizes.same_shape(_sizes(displacements), _packed(lengths)):
            return sizes.total(lengths)
        return functools.reduce(sizes.greatest, map(sizes.plus, _sizes(displacements), lengths), 0)
    spans = sorted((start, start + length) for start, length in zip(starts, lengths, strict=True))
    filled = [span for span in spans if span[1] > span[0]]
    if side == "recv" and any(after[0] < before[1] for before, after in itertools.pairwise(filled)):
        raise OperatorError(f"the blocks of recv_counts {lengths} at recv_displacements {starts} overlap")
    return max((end for _, end in spans), default=0)


def _require_enough(what: str, needed: int, name: str, x: TensorType, available: int, unit: str) -> None:
    if 0 <= available < needed:
        raise OutOfRangeError(f"{what} {needed} {unit}, but {name} {x} has {available}")


def _rows(x: TensorType) -> int:
    if not x.shape:
        raise ShapeError(f"x {x} is a scalar; the counts are rows of axis 0")
    return x.shape[0]


def _gaps(counts: TensorType, displacements: TensorType | None) -> Mapping[int, str]:
    lengths, starts = _blocks("recv", counts, displacements)
    has_gaps = lengths is not None and starts is not None and sum(lengths) < _extent("recv", counts, displacements)
    return {0: "the gaps between the received blocks"} if has_gaps else {}


class _Uneven(Collective):
    reads_part_of = ("x", "send_data")

    def require_one_per_rank(self, place: Place, **vectors: TensorType) -> None:
        for name, x in vectors.items():
            if differ(x.size, place.size):
                raise ShapeError(f"{name} {x} must have one entry per rank, and {self.group_of(place)}")

    def require_own_entry(self, place: Place, name: str, own: TensorType, listed: str, counts: TensorType) -> None:
        self.require_one_per_rank(place, **{listed: counts})
        entries, count = _counts(listed, counts), _count(name, own)
        if entries is not None and differ(entries[place.rank], count):
            raise OperatorError(
                f"{name} is {count}, but {listed} {entries} gives rank {place.rank} of the group {entries[place.rank]}"
            )


class _ByRows(_Uneven):
    """GE's path for dynamic shapes counts rows, packs the blocks whatever the displacements are, and sends all of x."""

    side: ClassVar[str]
    _warned = False

    def guesses(self, x: TensorType, own: TensorType, counts: TensorType, starts: TensorType | None) -> Iterator[str]:
        lengths, offsets = _blocks(self.side, counts, _given(starts))
        if (
            lengths
            and offsets
            and any(n and a != b for n, a, b in zip(lengths, offsets, _packed(lengths), strict=True))
        ):
            yield f"{self.side}_displacements {offsets} count rows here, and GE ignores them where shapes are dynamic"
        if self.side == "recv" and differ(_count("send_count", own), _rows(x)):
            yield f"only send_count rows of x {x} are sent here, and GE sends all where shapes are dynamic; slice x"

    def warn_in_place(self, types: Sequence[Any]) -> None:
        super().warn_in_place(types)
        if not self._warned and (phrases := list(self.guesses(*self.operands(types)))):
            self._warned = True
            earlier = [None if value is None else value.type for value in self.node.inputs]
            if not (all(x is None or x.ranked for x in earlier) and any(self.guesses(*self.operands(earlier)))):
                self.warn_of_guess("; ".join(phrases))


class HcomAllGatherV(_ByRows):
    """Rank j of `group` gives the first recv_counts[j] rows of its x, which land at row recv_displacements[j] of y.

    `send_count` is this rank's entry of `recv_counts`, and may be 0. With no displacements, or an empty vector, the
    rows are packed in rank order. Any other layout warns, as does an x of more rows: GE honours neither where shapes
    are dynamic. Gaps are zeros here, and unspecified on a board.
    """

    proto = Proto(
        [
            Input("x", MOVABLE | {d.BF16}),
            Input("send_count", _COUNT),
            Input("recv_counts", _COUNT),
            OptionalInput("recv_displacements", _COUNT),
        ],
        [Output("y", MOVABLE | {d.BF16})],
        [GROUP],
    )
    method = "all_gather_v"
    side = "recv"
    also_on_boards = frozenset({d.BF16})

    def infer(self, x: TensorType, own: TensorType, counts: TensorType, starts: TensorType | None) -> TensorType:
        _require_enough("send_count asks for", _count("send_count", own), "x", x, _rows(x), "rows")
        return TensorType(x.dtype, (_extent("recv", counts, _given(starts)), *x.shape[1:]))

    def require_fit(self, place: Place, x: TensorType, own: TensorType, counts: TensorType, starts: Any) -> None:
        self.require_own_entry(place, "send_count", own, "recv_counts", counts)

    def options(self, x: TensorType, own: TensorType, counts: TensorType, starts: TensorType | None) -> dict[str, Any]:
        return dict(zip(("counts", "displacements"), _blocks("recv", counts, _given(starts)), strict=True))

    def requests(self, x: Array, own: Array, counts: Array, starts: Array | None) -> list[Request]:
        return super().requests(x[: own.item()], own, counts, starts)


class HcomReduceScatterV(_ByRows, Reducing):
    """Reduce x over the ranks of `group`; rank j keeps the send_counts[j] rows from row send_displacements[j].

    `recv_count` is this rank's entry of `send_counts`. With no displacements, or an empty vector, the rows are
    packed in rank order. Any other layout warns: GE ignores it where shapes are dynamic.
    """

    proto = Proto(
        [
            Input("x", REDUCIBLE - {d.INT64}),
            Input("recv_count", _COUNT),
            Input("send_counts", _COUNT),
            OptionalInput("send_displacements", _COUNT),
        ],
        [Output("y", REDUCIBLE - {d.INT64})],
        [REDUCTION, GROUP],
    )
    method = "reduce_scatter_v"
    side = "send"
    notes = ("`prod` warns: the boards lack it.",)

    def infer(self, x: TensorType, own: TensorType, counts: TensorType, starts: TensorType | None) -> TensorType:
        self.require_reducible(x)
        _require_enough(
            "the blocks of send_counts span", _extent("send", counts, _given(starts)), "x", x, _rows(x), "rows"
        )
        return TensorType(x.dtype, (_count("recv_count", own), *x.shape[1:]))

    def limits(self, *operands: Any) -> Iterator[str]:
        yield from Collective.limits(self)
        if self.reduction == "prod":
            yield 'the boards have no "prod" for this operator'

    def require_fit(self, place: Place, x: TensorType, own: TensorType, counts: TensorType, starts: Any) -> None:
        self.require_own_entry(place, "recv_count", own, "send_counts", counts)

    def options(self, x: TensorType, own: TensorType, counts: TensorType, starts: TensorType | None) -> dict[str, Any]:
        lengths, offsets = _blocks("send", counts, _given(starts))
        return {"counts": lengths, "displacements": offsets, "reduction": self.reduction}


class HcomAllToAllV(_Uneven):
    """From send_displacements[j], send_counts[j] elements go to rank j; rank j's land at recv_displacements[j].

    Counts and displacements are in elements of the flattened tensor. The result is a vector that ends with its last
    block. Gaps are zeros here, and unspecified on a board.
    """

    proto = Proto(
        [
            Input("send_data", MOVABLE),
            Input("send_counts", _COUNT),
            Input("send_displacements", _COUNT),
            Input("recv_counts", _COUNT),
            Input("recv_displacements", _COUNT),
        ],
        [Output("recv_data", MOVABLE)],
        [GROUP],
    )
    method = "all_to_all_v"
    any_rank = True

    def infer(self, x: TensorType, *vectors: TensorType) -> TensorType:
        sent = _extent("send", *vectors[:2])
        _require_enough("the blocks of send_counts span", sent, "send_data", x, x.size, "elements")
        return TensorType(x.dtype, (_extent("recv", *vectors[2:]),))

    def unspecified(self, x: TensorType, *vectors: TensorType) -> Mapping[int, str]:
        return _gaps(*vectors[2:])

    def require_fit(self, place: Place, x: TensorType, *vectors: TensorType) -> None:
        super().require_fit(place)
        self.require_one_per_rank(place, **self._named(vectors))

    def options(self, x: TensorType, *vectors: TensorType) -> dict[str, Any]:
        return {name: _counts(name, vector) for name, vector in self._named(vectors).items()}

    def _named(self, vectors: Sequence[TensorType]) -> dict[str, TensorType]:
        return {port.name: vector for port, vector in zip(self.proto.inputs[1:], vectors, strict=True)}


class HcomAllToAllVC(_Uneven):
    """send_count_matrix[i][j] elements go from rank i to rank j, packed in rank order on both sides.

    `rank` is this rank within `group`. The result is a vector as long as the sum of that column.
    """

    proto = Proto(
        [Input("send_data", MOVABLE), Input("send_count_matrix", _COUNT)],
        [Output("recv_data", MOVABLE)],
        [Attr("rank", d.Int), GROUP, FUSION, FUSION_ID],
    )
    method = "all_to_all_vc"
    any_rank = True

    def infer(self, x: TensorType, matrix: TensorType) -> TensorType:
        if matrix.ranked and (matrix.rank != 2 or differ(*matrix.shape)):
            raise ShapeError(f"send_count_matrix {matrix} must be square, with a row and a column per rank")
        if matrix.ranked and 0 <= matrix.shape[0] <= self.rank:
            raise OutOfRangeError(f"rank={self.rank} has no row in send_count_matrix {matrix}")
        rows = self.options(x, matrix)["count_matrix"]
        if rows is None:
            column = _sizes(matrix)[self.rank :: matrix.shape[0]] if matrix.static and matrix.elements else [-1]
            return TensorType(x.dtype, (sizes.total(column),))
        _require_enough(
            f"row {self.rank} of the matrix sends", sum(rows[self.rank]), "send_data", x, x.size, "elements"
        )
        return TensorType(x.dtype, (sum(row[self.rank] for row in rows),))

    def require_fit(self, place: Place, x: TensorType, matrix: TensorType) -> None:
        super().require_fit(place)
        if differ(matrix.size, place.size**2):
            raise ShapeError(f"send_count_matrix {matrix} must have a row per rank, and {self.group_of(place)}")

    def options(self, x: TensorType, matrix: TensorType) -> dict[str, Any]:
        _counts("send_count_matrix", matrix)
        return {"count_matrix": None if matrix.value is None else matrix.value.tolist()}
