"""Play one step on all ranks. Ranks that can't be told apart are played once.

A rank computes its nodes in order, and communicates in order beside that, as on two streams. It waits only where it
needs a result. A communication starts when the last of its ranks arrives, and a send needs its receive.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ge_builder.analysis.estimate.boards import Board
from ge_builder.analysis.estimate.network import Network, Participation, Spread, Transfer
from ge_builder.analysis.estimate.walk import Step, Walk
from ge_builder.error import Deadlock, InvalidValueError
from ge_builder.exchange.layout import Members

COMPUTE, MEMORY, COMMUNICATION = KINDS = ("compute", "memory", "communication")


class Program:
    """The time of each step of a walk by its roofline, and the steps between which the rank only computes."""

    def __init__(self, walk: Walk, board: Board) -> None:
        self.walk, self.groups = walk, list(walk.plan.groups)
        stays_in_l2 = sum(block.size for block in walk.stored) <= board.l2_bytes
        self.times = [_roofline(step, board, stays_in_l2) for step in walk.steps]
        """For each step, its seconds and what bounds them."""
        self.runs: list[tuple[range, float]] = []
        """Steps of which only the first waits or communicates, with their seconds."""
        starts = [k for k, step in enumerate(walk.steps) if not k or step.needs or step.cost.calls]
        for first, end in zip(starts, [*starts[1:], len(walk.steps)], strict=False):
            self.runs.append((range(first, end), sum(seconds for seconds, _ in self.times[first:end])))
        calls = {call for first in starts for call in walk.steps[first].cost.calls}
        self.peers = sorted({(self.groups.index(call.group), call.peer) for call in calls if call.peer >= 0})
        self.placed = sorted({self.groups.index(call.group) for call in calls if call.peer >= 0 or call.blocks})
        """The groups in which the rank's own place matters."""


def _roofline(step: Step, board: Board, stays_in_l2: bool) -> tuple[float, str]:
    cost = step.cost
    if step.is_folded or (cost.calls and not (cost.matmul_flops or cost.other_ops)):
        return 0, COMPUTE
    far = (0 if stays_in_l2 else step.stored) + max(step.transient - board.l2_bytes, 0)
    moving = max(far / board.memory_bandwidth, (step.stored + step.transient) / board.l2_bandwidth)
    computing = max(cost.product_seconds, cost.vector_seconds)
    return (computing, COMPUTE) if computing > moving else (moving, MEMORY)


class Moment(NamedTuple):
    """A time, and the last link of the chain of work that leads up to it."""

    seconds: float = 0
    before: Moment | None = None
    program: Program | None = None
    steps: range = range(0)
    communicates: bool = False

    def chain(self) -> Iterator[tuple[Step, float, str]]:
        """The steps on the longest path to this moment, last first, each with its seconds and their kind."""
        moment = self
        while moment.before is not None and moment.program is not None:
            steps = moment.program.walk.steps
            if moment.communicates:
                yield steps[moment.steps[0]], moment.seconds - moment.before.seconds, COMMUNICATION
            else:
                yield from ((steps[index], *moment.program.times[index]) for index in reversed(moment.steps))
            moment = moment.before


class Exchange(NamedTuple):
    step: int
    arrived: float
    started: float
    ended: float


@dataclass(eq=False)
class Track:
    """The step of one rank, which stands for all of `ranks`."""

    program: Program
    groups: Sequence[str]
    """The first rank's own names for the program's groups."""
    ranks: list[int] = field(default_factory=list)
    end: Moment = field(default_factory=Moment)
    sent: dict[str, float] = field(default_factory=dict)
    runs: list[tuple[range, float]] = field(default_factory=list)
    """Steps, and when they start."""
    exchanges: list[Exchange] = field(default_factory=list)

    @property
    def busy_seconds(self) -> float:
        """The time of its busier stream, without waits: a floor for the interval between steps that overlap."""
        computing = sum(seconds for _, seconds in self.program.runs)
        return max(computing, sum(x.ended - x.started for x in self.exchanges))


class _Arrival(NamedTuple):
    key: Hashable
    count: int  # type: ignore[assignment]  # hides tuple.count
    moment: Moment
    step: int
    seconds: float


_Playing: TypeAlias = Generator[_Arrival, Moment, None]


def play(
    programs: Sequence[Program], names: Sequence[Sequence[str]], members: Members, network: Network
) -> list[Track]:
    """`names[rank]` has the rank's own name for each group of `programs[rank]`."""
    spreads = {name: network.spread(members[name]) for name in {name for own in names for name in own}}
    colours, group_colours = _colours(programs, names, members, network, spreads)
    tracks: dict[int, Track] = {}
    for rank, colour in enumerate(colours):
        if colour not in tracks:
            tracks[colour] = Track(programs[rank], names[rank])
        tracks[colour].ranks.append(rank)

    def meeting(track: Track, call: Participation) -> tuple[Hashable, int, Transfer]:
        rank, name = track.ranks[0], track.groups[track.program.groups.index(call.group)]
        group = members[name]
        transfer = network.transfer(call, rank, group, spreads[name])
        if call.peer < 0:
            return group_colours[name], len({colours[member] for member in group}), transfer
        ends = group.index(rank), call.peer
        return (group_colours[name], ends if call.method == "send" else ends[::-1], call.tag), 2, transfer

    def playing(track: Track) -> _Playing:
        program, meetings = track.program, {}
        now = free = Moment()
        ends: dict[int, Moment] = {}
        for steps, seconds in program.runs:
            step = program.walk.steps[steps[0]]
            for needed in step.needs:
                if needed in ends and ends[needed].seconds > now.seconds:
                    now = ends[needed]
            for call in step.cost.calls:
                if call not in meetings:
                    meetings[call] = meeting(track, call)
                key, count, transfer = meetings[call]
                arrived = free if free.seconds > now.seconds else now
                free = ends[steps[0]] = yield _Arrival(key, count, arrived, steps[0], transfer.seconds)
                assert free.before is not None
                track.exchanges.append(Exchange(steps[0], arrived.seconds, free.before.seconds, free.seconds))
                for link, size in transfer.sent.items():
                    track.sent[link] = track.sent.get(link, 0) + size
            track.runs.append((steps, now.seconds))
            now = Moment(now.seconds + seconds, now, program, steps)
        track.end = free if free.seconds > now.seconds else now

    _meet({track: playing(track) for track in tracks.values()})
    return list(tracks.values())


def _meet(players: dict[Track, _Playing]) -> None:
    ready: deque[tuple[Track, Moment | None]] = deque((track, None) for track in players)
    waiting: dict[Hashable, list[tuple[Track, _Arrival]]] = {}
    while ready:
        track, end = ready.popleft()
        try:
            arrival = next(players[track]) if end is None else players[track].send(end)
        except StopIteration:
            continue
        present = waiting.setdefault(arrival.key, [])
        present.append((track, arrival))
        if len(present) == arrival.count:
            del waiting[arrival.key]
            last, latest = max(present, key=lambda pair: pair[1].moment.seconds)
            seconds = latest.moment.seconds + max(own.seconds for _, own in present)
            end = Moment(seconds, latest.moment, last.program, range(latest.step, latest.step + 1), True)
            ready.extend((member, end) for member, _ in present)
    for (track, arrival), *_ in waiting.values():
        raise Deadlock(
            f"rank {track.ranks[0]} would wait for ever in {track.program.walk.steps[arrival.step].node.label}, so the "
            "step has no time; `check` says which call the other ranks lack"
        )


def _colours(
    programs: Sequence[Program],
    names: Sequence[Sequence[str]],
    members: Members,
    network: Network,
    spreads: dict[str, Spread],
) -> tuple[list[int], dict[str, int]]:
    """Numbers for the ranks and the groups, equal for those of the same programs, links and partners throughout."""

    def own(rank: int, program: Program) -> Hashable:
        groups = [members[name] for name in names[rank]]
        for slot, peer in program.peers:
            if peer >= len(groups[slot]):
                raise InvalidValueError(
                    f'rank {rank} names rank {peer} of group "{names[rank][slot]}", which has {len(groups[slot])}; '
                    "give the groups' members"
                )
        links = tuple(network.link(rank, groups[slot][peer]) for slot, peer in program.peers)
        return program, links, tuple(groups[slot].index(rank) for slot in program.placed)

    def numbered(keys: Iterator[Hashable]) -> list[int]:
        numbers: dict[Hashable, int] = {}
        return [numbers.setdefault(key, len(numbers)) for key in keys]

    slots = [{name: slot for slot, name in enumerate(listed)} for listed in names]
    colours = numbered(own(rank, program) for rank, program in enumerate(programs))
    while True:
        keys = ((spreads[x], *((colours[rank], slots[rank].get(x)) for rank in members[x])) for x in spreads)
        groups = dict(zip(spreads, numbered(keys), strict=True))
        finer = numbered((colour, *map(groups.get, listed)) for colour, listed in zip(colours, names, strict=True))
        if max(finer) == max(colours):
            return colours, groups
        colours = finer
