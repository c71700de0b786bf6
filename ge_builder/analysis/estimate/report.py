"""An estimate in words and tables, as plain text or for a notebook."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from ge_builder import _html
from ge_builder._text import first_few, printable
from ge_builder.analysis.estimate.timeline import KINDS
from ge_builder.exchange.wording import name_ranks

if TYPE_CHECKING:
    from ge_builder.analysis.estimate.result import Estimate, RankEstimate, StepEstimate

Part: TypeAlias = str | list[list[str]]
"""A line, or a table whose first row is its header. An empty line parts paragraphs."""
MEMORY_COLUMNS = {
    "weights": "weight_bytes",
    "cache": "cache_bytes",
    "variables": "variable_bytes",
    "activations": "activation_bytes",
    "HCCL": "hccl_bytes",
}
_MOST_ROWS, _MOST_SCOPES, _MOST_NOTES, _WIDEST_LABEL = 8, 8, 6, 48


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while abs(value) >= base and power < len(units) - 1:
        value, power = value / base, power + 1
    return f"{value:.{2 if power else 0}f} {units[power]}".strip() if value else "0"


def in_bytes(size: float) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def in_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "us", "ms", "s"))


def _in_operations(count: float) -> str:
    return _scaled(count, 1000, ("", "k", "M", "G", "T", "P"))


def shortened(label: str) -> str:
    return label if len(label) <= _WIDEST_LABEL else f"{label[:14]}...{label[17 - _WIDEST_LABEL :]}"


def alike_ranks(estimate: Estimate) -> list[tuple[str, RankEstimate]]:
    """One rank for each set whose figures read the same, with their numbers. Of many sets, the fullest stay."""
    seen: dict[int, tuple[str, ...]] = {}
    sets: dict[tuple[str, ...], list[RankEstimate]] = {}
    for rank in estimate.ranks:
        if id(rank.sent_bytes) not in seen:  # ranks that were played as one share their figures
            seen[id(rank.sent_bytes)] = (*_memory_cells(rank), *_work_cells(rank))
        sets.setdefault(seen[id(rank.sent_bytes)], []).append(rank)
    fullest = sorted(sets.values(), key=lambda ranks: ranks[0].margin_bytes)[:_MOST_ROWS]
    return [(_named(ranks), ranks[0]) for ranks in sorted(fullest, key=lambda ranks: ranks[0].rank)]


def _named(ranks: Sequence[RankEstimate]) -> str:
    label = name_ranks(rank.rank for rank in ranks)
    return label if len(label) <= 24 else f"rank {ranks[0].rank} and {len(ranks) - 1} more"


def _memory_cells(rank: RankEstimate) -> list[str]:
    return [in_bytes(getattr(rank, name)) for name in (*MEMORY_COLUMNS.values(), "total_bytes")]


def _work_cells(rank: RankEstimate) -> list[str]:
    return [*map(_in_operations, (rank.matmul_flops, rank.other_ops)), *map(in_bytes, rank.sent_bytes.values())]


def longest_scopes(step: StepEstimate) -> list[tuple[str, Mapping[str, float]]]:
    """The scopes that take longest, and the others as one."""
    scopes = list(step.by_scope.items())
    if len(scopes) <= _MOST_SCOPES + 1:
        return scopes
    rest = scopes[_MOST_SCOPES:]
    return [*scopes[:_MOST_SCOPES], (f"{len(rest)} others", {kind: sum(x[kind] for _, x in rest) for kind in KINDS})]


def verdict(estimate: Estimate) -> str:
    margin, usable = estimate.margin_bytes, in_bytes(estimate.board.usable_bytes)
    if not estimate.fits:
        return f"does not fit: the fullest rank needs {in_bytes(-margin)} more than its {usable}"
    counted = ", as far as it was counted" * bool(estimate.not_counted)
    return f"fits{counted}: the fullest rank has {in_bytes(margin)} of {usable} to spare"


def describe(estimate: Estimate) -> Iterator[Part]:
    count, servers = len(estimate.ranks), estimate.servers
    place = f"{count:,} x {estimate.board.name}" + f" in {servers:,} servers" * (servers > 1)
    yield f"{place}: {verdict(estimate)}"
    limits = {"longest context": estimate.longest_context, "largest batch": estimate.largest_batch}
    if stated := [f"{name} {value:,}" for name, value in limits.items() if value is not None]:
        yield f"with the rest as it is: {', or '.join(stated)}"
    rows = alike_ranks(estimate)
    yield ""
    yield [["memory", *MEMORY_COLUMNS, "total"], *([label, *_memory_cells(rank)] for label, rank in rows)]
    yield ""
    links = [f"sent on {link}" for link in estimate.ranks[0].sent_bytes]
    yield [["work", "matmul flops", "other operations", *links], *([label, *_work_cells(x)] for label, x in rows)]
    if len(rows) == _MOST_ROWS < count:
        yield "These are the fullest ranks; `ranks` and --json have all."
    for name, step in estimate.steps.items():
        context = f", at a context of {step.context:,}" if step.context else ""
        yield ""
        yield f"{name}: at least {in_seconds(step.seconds)} a step{context}"
        table = [["bound by", *KINDS, "share"]]
        for scope, kinds in (*longest_scopes(step), ("all", step.by_kind)):
            share = sum(kinds.values()) / (step.seconds or 1)
            table.append([shortened(scope), *(in_seconds(kinds[kind]) for kind in KINDS), f"{share:.0%}"])
        yield table
    yield ""
    for title, notes in (("not counted", estimate.not_counted), ("assumed", estimate.assumptions)):
        yield from (f"{title}: {note}" for note in notes[:_MOST_NOTES])
        if len(notes) > _MOST_NOTES:
            yield f"{title}: {len(notes) - _MOST_NOTES} more"
    if estimate.open_sizes:
        yield f"sizes that depend on the data, and could be given: {first_few(estimate.open_sizes, 4, counted=True)}"
    yield "Times are floors from peak rates; measured steps are often several times as long."


def as_text(parts: Iterator[Part]) -> str:
    lines = []
    for part in parts:
        if isinstance(part, str):
            lines.append(printable(part))
            continue
        rows = [list(map(printable, row)) for row in part]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines += ["  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows]
    return "\n".join(lines)


def as_html(parts: Iterator[Part], is_good: bool) -> str:
    first, *others = filter(None, parts)
    return _html.page(
        _html.heading(str(first), colour=_html.GOOD if is_good else _html.BAD),
        *(_html.element("p", part) if isinstance(part, str) else _html.table(part[0], part[1:]) for part in others),
    )
