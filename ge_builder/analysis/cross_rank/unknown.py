"""Compare the ranks' calls of operators that name a group, and that the check knows nothing else about."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence

from ge_builder.analysis.cross_rank.report import Findings
from ge_builder.analysis.cross_rank.sites import Sites, UnknownCall
from ge_builder.exchange.layout import Members
from ge_builder.exchange.wording import name_ranks, tabulate


def compare_unknown_calls(
    sites: Sequence[Sites], members: Members, assumed: Collection[str], findings: Findings
) -> None:
    """Each must stand at the same place on every member of its group. `assumed` groups' members were not given."""
    calls: dict[str, dict[int, list[UnknownCall]]] = defaultdict(dict)
    for rank, own in enumerate(sites):
        for call in own.unknown:
            calls[call.group].setdefault(rank, []).append(call)
    operators = [{call.node.op_type for call in own.unknown} for own in sites]
    for group, by_rank in calls.items():
        ranks = {*members.get(group, ()), *by_rank}
        advice = ""
        if group in assumed or group not in members:
            # A rank that calls such an operator in another group is taken to be a member of that one instead.
            used = {call.node.op_type for own in by_rank.values() for call in own}
            if idle := {rank for rank, own in enumerate(operators) if own.isdisjoint(used)} - ranks:
                ranks, advice = ranks | idle, "; if the others are no members of that group, give the groups"
        _report_first_difference(group, {rank: by_rank.get(rank, []) for rank in sorted(ranks)}, advice, findings)


def _report_first_difference(group: str, calls: dict[int, list[UnknownCall]], advice: str, findings: Findings) -> None:
    for row in itertools.zip_longest(*calls.values()):
        sides: dict[tuple[str, int] | None, list[tuple[int, UnknownCall | None]]] = {}
        for rank, call in zip(calls, row, strict=True):
            sides.setdefault(call and (call.node.op_type, call.position), []).append((rank, call))
        if len(sides) > 1:
            rows = [(name_ranks([rank for rank, _ in side]), *_describe(side[0][1])) for side in sides.values()]
            text = f'an operator that may communicate in group "{group}" is not called alike by all ranks{advice}'
            findings.add("mismatch", f"{text}\n{tabulate(rows)}", calls, group)
            return


def _describe(call: UnknownCall | None) -> tuple[list[str], str]:
    if call is None:
        return ["(no call)", ""], ""
    place = f"after {call.position} known collective{'s' * (call.position != 1)}"
    return [call.node.op_type, place], str(call.node.source or call.node.name)
