"""Let every rank go through its calls, as far as its partners come. Each call is looked at a bounded number of times.

A match key is closed after its first error, and where it depends on the data whether ranks meet there. Calls on a
closed key pass without waiting, so the other keys are still checked.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence

from ge_builder.analysis.cross_rank.report import Findings
from ge_builder.analysis.cross_rank.sites import LOOP_BODY, Path
from ge_builder.analysis.cross_rank.sizes import compare_sizes
from ge_builder.analysis.cross_rank.steps import Step
from ge_builder.exchange.layout import Members
from ge_builder.exchange.matcher import Matcher, MatchKey
from ge_builder.exchange.signature import Signature
from ge_builder.exchange.wording import name_ranks, tabulate


class Play:
    def __init__(self, steps: Sequence[Sequence[Step]], groups: Members, findings: Findings) -> None:
        self.matched = 0
        self._steps, self._findings = steps, findings
        self._matcher = Matcher(groups)
        self._keys = [[self._matcher.key_of(rank, x.call) for x in own] for rank, own in enumerate(steps)]
        self._left = [Counter(keys) for keys in self._keys]
        self._next = [0] * len(steps)
        self._ready = deque(range(len(steps)))
        self._closed: set[MatchKey] = set()

    def run(self) -> None:
        while self._ready:
            self._advance(self._ready.popleft())
            if not self._ready and self._matcher.waiting:
                self._resolve_standstill()

    def _advance(self, rank: int) -> None:
        keys = self._keys[rank]
        while self._next[rank] < len(keys):
            key = keys[self._next[rank]]
            self._next[rank] += 1
            self._left[rank][key] -= 1
            if key not in self._closed:
                if self._matcher.arrive(rank, key, self._current(rank).call):
                    self._compare(key)
                return

    def _current(self, rank: int) -> Step:
        return self._steps[rank][self._next[rank] - 1]

    def _compare(self, key: MatchKey) -> None:
        ranks = self._matcher.participants(key)
        steps = [self._current(rank) for rank in ranks]
        path = steps[0].path
        if any(step.path != path for step in steps) or (key.ends and _in_branch(path)):
            self._leave_to_the_data(key)
            return
        if all(step.comparable for step in steps):
            if mismatch := self._matcher.mismatch(key, shapes=True):
                where = f"\n  in {path[-1]}" if path else ""
                self._findings.add("mismatch", f"{mismatch}{where}", ranks, key.group)
                self._close(key)
                return
            self.matched += 1
            compare_sizes(ranks, [step.call for step in steps], self._findings)
            if not key.ends:
                self._compare_sources(ranks, steps)
        if path and len(ranks) > 1:
            choice = "take the same branch" if _in_branch(path) else "make as many passes"
            call = steps[0].call
            text = f"whether all ranks {choice} depends on the data: {call.operator} at {call.source} is in {path[-1]}"
            self._findings.add("not_compared", text, ranks, key.group)
        self._ready.extend(self._matcher.release(key))

    def _compare_sources(self, ranks: Sequence[int], steps: Sequence[Step]) -> None:
        """Warn of calls that match in everything but the line or the scope that made them."""
        places: dict[tuple[str, str], list[int]] = {}
        for rank, step in zip(ranks, steps, strict=True):
            if step.has_source or step.scope:
                places.setdefault((step.call.source if step.has_source else "", step.scope), []).append(rank)
        if len(places) > 1:
            call = steps[0].call
            rows = [
                (name_ranks(who), call.cells()[:3], f"{source} ({scope})".strip() if scope else source)
                for (source, scope), who in sorted(places.items(), key=lambda side: -len(side[1]))
            ]
            what = "lines" if len({source for source, _ in places}) > 1 else "scopes"
            text = f'a collective of group "{call.group}" matches, but comes from different {what}; is it the same one?'
            self._findings.add("source", f"{text}\n{tabulate(rows)}", ranks, call.group)

    def _resolve_standstill(self) -> None:
        """Report why every rank waits, naming the causes and not the ranks that only wait for them."""
        matcher = self._matcher
        waiting = {key: list(present) for key, present in matcher.waiting.items()}
        paths = {key: {self._current(rank).path for rank in ranks} for key, ranks in waiting.items()}
        gone = {
            key: absent
            for key in waiting
            if (absent := [rank for rank in matcher.awaited(key) if not self._left[rank][key]])
        }
        every_path = set().union(*paths.values())
        if gone:
            for key, absent in gone.items():
                self._report_absence(key, waiting[key], absent, certain=() in paths[key])
        elif len(every_path) == 1 and not _in_branch(path := every_path.pop()):
            where = f"\n  in {path[-1]}" if path else ""
            blocked = [rank for ranks in waiting.values() for rank in ranks]
            self._findings.add("deadlock", f"{matcher.deadlock()}{where}", blocked)
            for key in waiting:
                self._close(key)
        else:
            for key in waiting:
                if any(paths[key]):
                    self._leave_to_the_data(key)

    def _report_absence(self, key: MatchKey, present: Sequence[int], absent: Sequence[int], certain: bool) -> None:
        if not certain:
            self._leave_to_the_data(key)
            return
        instead = {rank: self._call_instead(rank, self._next[present[0]] - 1, key) for rank in absent}
        error = self._matcher.never_joined(key, instead)
        self._findings.add("unmatched" if key.ends else "mismatch", str(error), [*present, *absent], key.group)
        self._close(key)

    def _call_instead(self, rank: int, position: int, key: MatchKey) -> Signature | None:
        """The rank's call at the same position in its graph, which is often the one with a wrong group or tag."""
        keys = self._keys[rank]
        if position < len(keys) and keys[position] != key and bool(keys[position].ends) == bool(key.ends):
            return self._steps[rank][position].call
        return None

    def _leave_to_the_data(self, key: MatchKey) -> None:
        step = next(step for step in map(self._current, self._matcher.waiting[key]) if step.path)
        calls = f"the transfers from rank {key.ends[0]} to rank {key.ends[1]}" if key.ends else "the collectives"
        text = (
            f'{calls} in group "{key.group}" from {step.call.operator} at {step.call.source} on: it is in '
            f"{step.path[-1]}, so which calls meet depends on the data"
        )
        self._findings.add("not_compared", text, self._matcher.participants(key), key.group)
        self._close(key)

    def _close(self, key: MatchKey) -> None:
        self._closed.add(key)
        self._ready.extend(self._matcher.release(key))


def _in_branch(path: Path) -> bool:
    return any(label != LOOP_BODY for label in path)
