"""How messages list ranks and their calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

_MOST_ROWS = 32


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 5" or "ranks 0-4, 6, 7"."""
    ordered = sorted(set(ranks))
    pieces: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        pieces += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(pieces)}"


def tabulate(rows: Sequence[tuple[str, Sequence[str], str]]) -> str:
    """Indented, aligned lines of who, what and where. A column that is empty throughout is left out."""
    shown = rows[:_MOST_ROWS]
    who_width = max(len(who) for who, _, _ in shown)
    widths = [max(map(len, column)) for column in zip(*(what for _, what, _ in shown), strict=True)]
    lines = []
    for who, what, where in shown:
        cells = "  ".join(cell.ljust(width) for cell, width in zip(what, widths, strict=True) if width)
        lines.append(f"  {who.ljust(who_width)}   {cells}   {where}".rstrip())
    if len(rows) > len(shown):
        lines.append(f"  ... and {len(rows) - len(shown)} more")
    return "\n".join(lines)
