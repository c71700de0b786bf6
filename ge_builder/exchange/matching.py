"""The one rule for whether ranks' calls match, and the message when they don't."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from ge_builder._text import first_few
from ge_builder.error import CollectiveMismatch
from ge_builder.exchange.signature import TRANSFERS, Signature
from ge_builder.exchange.wording import name_ranks, tabulate


def terms(call: Signature) -> tuple[Hashable, ...]:
    """The fields that must be equal on all ranks of a collective, or on both ends of a transfer."""
    if call.method in TRANSFERS:
        return "transfer", call.group, call.dtype, call.count, "", call.tag, (), ""
    counts = () if call.method == "all_to_all_v" else call.counts
    # A collective pairs with the same call on arrays, but on a board the fused ones are kernels of their own.
    kind = call.operator if call.fused else call.method
    return kind, call.group, call.dtype, call.count, call.reduction, call.root, counts, call.fusion


def find_mismatch(
    calls: Sequence[Signature], ranks: Sequence[int], sequence: int, *, shapes: bool = False
) -> CollectiveMismatch | None:
    """Compare the group's collective number `sequence` (from 1). `calls` and world `ranks` are in the group's order.

    An unknown field matches anything. With `shapes`, the shapes must be equal too, and not only the counts.
    """
    heading = f'collective {sequence} of group "{calls[0].group}" differs between ranks'
    agreed = _compared(calls, shapes)
    if len(set(agreed)) > 1:
        return CollectiveMismatch(f"{heading}{_differing_count(calls, ranks)}\n{_sides(calls, ranks, agreed)}")
    if calls[0].method == "all_to_all_v":
        for sender, call in enumerate(calls):
            for receiver, sent in enumerate(call.counts or ()):
                expected = calls[receiver].recv_counts
                if expected is not None and expected[sender] != sent:
                    ends = sorted({sender, receiver})
                    sides = _sides([calls[end] for end in ends], [ranks[end] for end in ends], ends)
                    return CollectiveMismatch(
                        f"{heading}: rank {ranks[sender]} sends {sent} elements to rank {ranks[receiver]}, which "
                        f"expects {expected[sender]}\n{sides}"
                    )
    return None


def are_paired(first: Signature, first_rank: int, second: Signature, second_rank: int) -> bool:
    """Whether these are the two ends of one transfer. The ranks count within the group."""
    return (
        {first.method, second.method} == TRANSFERS
        and (first.group, first.tag) == (second.group, second.tag)
        and (first.root, second.root) == (second_rank, first_rank)
    )


def find_transfer_mismatch(
    send: Signature, sender: int, receive: Signature, receiver: int, *, shapes: bool = False
) -> CollectiveMismatch | None:
    """Compare a send with the receive that it is paired with. `sender` and `receiver` are world ranks."""
    agreed = _compared([send, receive], shapes)
    if agreed[0] == agreed[1]:
        return None
    return CollectiveMismatch(
        f'a send and its receive in group "{send.group}" differ\n{_sides([send, receive], [sender, receiver], agreed)}'
    )


def _compared(calls: Sequence[Signature], shapes: bool) -> list[tuple[Hashable, ...]]:
    rows = [terms(call) for call in calls]
    if shapes:
        most = max(len(call.shape or ()) for call in calls)
        rows = [(*_axes(call, most), *row) for call, row in zip(calls, rows, strict=True)]
    return _filled(rows)


def _axes(call: Signature, most: int) -> list[int | None]:
    """The number of axes and each size, padded to `most` of them. What may differ between ranks counts as unknown."""
    if call.shape is None or call.method in ("all_to_all_v", "all_to_all_vc"):
        return [None] * (most + 1)
    sizes = [None if size < 0 else size for size in call.shape]
    if call.method.endswith("_v"):
        sizes[0] = None
    return [len(sizes), *sizes, *[None] * (most - len(sizes))]


def _filled(rows: list[tuple[Hashable, ...]]) -> list[tuple[Hashable, ...]]:
    """The rows, with each unknown replaced by the commonest value of its column."""
    if not any(None in row for row in rows):
        return rows
    columns = (Counter(value for value in column if value is not None) for column in zip(*rows, strict=True))
    usual = [column.most_common(1)[0][0] if column else None for column in columns]
    return [tuple(usual[index] if value is None else value for index, value in enumerate(row)) for row in rows]


def _differing_count(calls: Sequence[Signature], ranks: Sequence[int]) -> str:
    """Name the first entry on which the lists of counts differ, since the table shows only their start."""
    method = calls[0].method
    lists = {call.counts: rank for rank, call in zip(ranks, calls, strict=True) if call.counts}
    if method == "all_to_all_v" or len(lists) < 2 or any(call.method != method for call in calls):
        return ""
    (first, one), (second, other) = list(lists.items())[:2]
    at = next(index for index, pair in enumerate(zip(first, second, strict=True)) if pair[0] != pair[1])
    entry = "count_matrix[{}][{}]".format(*divmod(at, len(calls))) if method == "all_to_all_vc" else f"counts[{at}]"
    return f": {entry} is {first[at]} on rank {one} and {second[at]} on rank {other}"


def _sides(calls: Sequence[Signature], ranks: Sequence[int], agreed: Iterable[Hashable]) -> str:
    """One line for each set of agreeing ranks, the largest first."""
    sides: dict[Hashable, list[tuple[int, Signature]]] = {}
    for rank, call, key in zip(ranks, calls, agreed, strict=True):
        sides.setdefault(key, []).append((rank, call))
    rows = []
    for side in sorted(sides.values(), key=len, reverse=True):
        where = first_few(dict.fromkeys(call.source for _, call in side), 3)
        operator, settings, data, _ = side[0][1].cells()
        rows.append((name_ranks(rank for rank, _ in side), (operator, settings, data), where))
    return tabulate(rows)
