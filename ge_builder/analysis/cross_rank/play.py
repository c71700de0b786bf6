"""Let every rank go through its calls, as far as its partners come. Each call is looked at a bounded number of times.

A channel is closed after its first error, and where it depends on the data whether ranks meet there. Calls on a closed
channel pass without waiting, so the other channels are still checked.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence

from ge_builder.analysis.cross_rank.report import Findings
from ge_builder.analysis.cross_rank.sites import LOOP_BODY, Path
from ge_builder.analysis.cross_rank.steps import Step
from ge_builder.exchange.layout import Members
from ge_builder.exchange.meetings import Channel, Meetings
from ge_builder.exchange.signature import Signature
from ge_builder.exchange.wording import name_ranks, tabulate


class Play:
    def __init__(self, steps: Sequence[Sequence[Step]], groups: Members, findings: Findings) -> None:
        self.matched = 0
        self._steps, self._findings = steps, findings
        self._meetings = Meetings(groups)
        self._channels = [[self._meetings.channel_of(rank, x.call) for x in own] for rank, own in enumerate(steps)]
        self._left = [Counter(channels) for channels in self._channels]
        self._next = [0] * len(steps)
        self._ready = deque(range(len(steps)))
        self._closed: set[Channel] = set()

    def run(self) -> None:
        while self._ready:
            self._advance(self._ready.popleft())
            if not self._ready and self._meetings.waiting:
                self._resolve_standstill()

    def _advance(self, rank: int) -> None:
        channels = self._channels[rank]
        while self._next[rank] < len(channels):
            channel = channels[self._next[rank]]
            self._next[rank] += 1
            self._left[rank][channel] -= 1
            if channel not in self._closed:
                if self._meetings.arrive(rank, channel, self._current(rank).call):
                    self._compare(channel)
                return

    def _current(self, rank: int) -> Step:
        return self._steps[rank][self._next[rank] - 1]

    def _compare(self, channel: Channel) -> None:
        ranks = self._meetings.party(channel)
        steps = [self._current(rank) for rank in ranks]
        path = steps[0].path
        if any(step.path != path for step in steps) or (channel.ends and _in_branch(path)):
            self._leave_to_the_data(channel)
            return
        if all(step.comparable for step in steps):
            if mismatch := self._meetings.mismatch(channel, shapes=True):
                where = f"\n  in {path[-1]}" if path else ""
                self._findings.add("mismatch", f"{mismatch}{where}", ranks, channel.group)
                self._close(channel)
                return
            self.matched += 1
            if not channel.ends:
                self._compare_sources(ranks, steps)
        if path and len(ranks) > 1:
            choice = "take the same branch" if _in_branch(path) else "make as many passes"
            call = steps[0].call
            text = f"whether all ranks {choice} depends on the data: {call.operator} at {call.source} is in {path[-1]}"
            self._findings.add("not_compared", text, ranks, channel.group)
        self._ready.extend(self._meetings.release(channel))

    def _compare_sources(self, ranks: Sequence[int], steps: Sequence[Step]) -> None:
        lines: dict[str, list[int]] = {}
        for rank, step in zip(ranks, steps, strict=True):
            if step.has_source:
                lines.setdefault(step.call.source, []).append(rank)
        if len(lines) > 1:
            call = steps[0].call
            sides = sorted(lines.items(), key=lambda side: -len(side[1]))
            table = tabulate([(name_ranks(who), call.cells()[:3], source) for source, who in sides])
            text = f'a collective of group "{call.group}" matches, but comes from different lines; is it the same one?'
            self._findings.add("source", f"{text}\n{table}", ranks, call.group)

    def _resolve_standstill(self) -> None:
        """Report the causes, and not the ranks that only wait for them."""
        meetings = self._meetings
        waiting = {channel: list(present) for channel, present in meetings.waiting.items()}
        paths = {channel: {self._current(rank).path for rank in ranks} for channel, ranks in waiting.items()}
        gone = {
            channel: absent
            for channel in waiting
            if (absent := [rank for rank in meetings.awaited(channel) if not self._left[rank][channel]])
        }
        every_path = set().union(*paths.values())
        if gone:
            for channel, absent in gone.items():
                self._report_absence(channel, waiting[channel], absent, certain=() in paths[channel])
        elif len(every_path) == 1 and not _in_branch(path := every_path.pop()):
            where = f"\n  in {path[-1]}" if path else ""
            blocked = [rank for ranks in waiting.values() for rank in ranks]
            self._findings.add("deadlock", f"{meetings.deadlock()}{where}", blocked)
            for channel in waiting:
                self._close(channel)
        else:
            for channel in waiting:
                if any(paths[channel]):
                    self._leave_to_the_data(channel)

    def _report_absence(self, channel: Channel, present: Sequence[int], absent: Sequence[int], certain: bool) -> None:
        if not certain:
            self._leave_to_the_data(channel)
            return
        instead = {rank: self._call_instead(rank, self._next[present[0]] - 1, channel) for rank in absent}
        error = self._meetings.never_joined(channel, instead)
        self._findings.add("unmatched" if channel.ends else "mismatch", str(error), [*present, *absent], channel.group)
        self._close(channel)

    def _call_instead(self, rank: int, position: int, channel: Channel) -> Signature | None:
        """The rank's call at the same position in its graph, which is often the one with a wrong group or tag."""
        channels = self._channels[rank]
        if (
            position < len(channels)
            and channels[position] != channel
            and bool(channels[position].ends) == bool(channel.ends)
        ):
            return self._steps[rank][position].call
        return None

    def _leave_to_the_data(self, channel: Channel) -> None:
        step = next(step for step in map(self._current, self._meetings.waiting[channel]) if step.path)
        calls = (
            f"the transfers from rank {channel.ends[0]} to rank {channel.ends[1]}"
            if channel.ends
            else "the collectives"
        )
        text = (
            f'{calls} in group "{channel.group}" from {step.call.operator} at {step.call.source} on: it is in '
            f"{step.path[-1]}, so which calls meet depends on the data"
        )
        self._findings.add("not_compared", text, self._meetings.party(channel), channel.group)
        self._close(channel)

    def _close(self, channel: Channel) -> None:
        self._closed.add(channel)
        self._ready.extend(self._meetings.release(channel))


def _in_branch(path: Path) -> bool:
    return any(label != LOOP_BODY for label in path)
