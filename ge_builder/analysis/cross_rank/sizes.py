"""Compare the sizes that vary in calls that otherwise match, taking equal inputs to be fed equal sizes."""

from __future__ import annotations

from collections.abc import Sequence

from ge_builder.analysis.cross_rank.report import Findings
from ge_builder.exchange.signature import Signature
from ge_builder.exchange.wording import name_ranks, tabulate
from ge_builder.ir.polynomial import Number
from ge_builder.ir.sizes import is_expressed, number_of


def compare_sizes(ranks: Sequence[int], calls: Sequence[Signature], findings: Findings) -> None:
    """Warn where ranks' sizes are different polynomials of their inputs' sizes."""
    first = calls[0]
    if first.method in ("all_to_all_v", "all_to_all_vc") or all(call.count is not None for call in calls):
        return
    sides: dict[tuple[Number, ...], list[tuple[int, Signature]]] = {}
    for rank, call in zip(ranks, calls, strict=True):
        if call.shape is None or not all(map(is_expressed, call.shape)):
            continue  # already reported as not compared
        compared = call.shape[1:] if call.method.endswith("_v") else call.shape
        sides.setdefault(tuple(map(number_of, compared)), []).append((rank, call))
    if len(sides) < 2:
        return
    rows = []
    for side in sorted(sides.values(), key=len, reverse=True):
        call = side[0][1]
        data = f"{call.dtype or '?'}[{','.join(str(number_of(size)) for size in call.shape or ())}]"
        rows.append((name_ranks(rank for rank, _ in side), (call.operator, data), call.source))
    unknowns = [{size for size in axis if not isinstance(size, int)} for axis in zip(*sides, strict=True)]
    if any(len(found) > 1 for found in unknowns):
        text = f'a call of group "{first.group}" has different sizes when the ranks are fed equal ones'
        findings.add("size", f"{text}\n{tabulate(rows)}", ranks, first.group)
    else:
        text = f'a call of group "{first.group}" has sizes that vary (-1) on some ranks and are fixed on others'
        findings.add("not_compared", f"{text}\n{tabulate(rows)}", ranks, first.group)
