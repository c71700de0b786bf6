"""The estimate of a job: what each rank holds, computes and sends, and the floor for a step."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ge_builder._text import first_few
from ge_builder.analysis.estimate.boards import Board
from ge_builder.analysis.estimate.costs import UNKNOWN_SIZE, Costs
from ge_builder.analysis.estimate.job import Job, Model, Setting, all_walks, walks_of
from ge_builder.analysis.estimate.memory import Memory, memory_of
from ge_builder.analysis.estimate.network import Network
from ge_builder.analysis.estimate.timeline import KINDS, Program, Track, play
from ge_builder.error import GeError, InvalidValueError
from ge_builder.formats.folding import pattern, span
from ge_builder.ops.registry import operators

_LARGEST_SIZE = 1 << 31


@dataclass(frozen=True, slots=True)
class RankEstimate:
    """One rank's memory, and its work in one run of each graph."""

    rank: int
    weight_bytes: int
    """Constants, and variables that are only read. Tied weights count once."""
    cache_bytes: int
    variable_bytes: int
    """The other variables that a step writes."""
    activation_bytes: int
    """The most that is live at one time, with the inputs and the outputs."""
    hccl_bytes: int
    total_bytes: int
    margin_bytes: int
    """What is left of the memory that a process can use; negative if it does not fit."""
    matmul_flops: int
    """Two for each multiply-add of products, convolutions and attention, whose masked scores count too."""
    other_ops: int
    sent_bytes: Mapping[str, int]
    """By the kind of link."""
    seconds: float

    @property
    def fits(self) -> bool:
        return self.margin_bytes >= 0


@dataclass(frozen=True)
class StepEstimate:
    """The floor for one run of one graph on all ranks. Its parts are those of the longest path, and add up to it."""

    seconds: float
    busy_seconds: float
    """The busiest rank's time without its waits: the floor for each step when a pipeline is kept full."""
    context: int | None
    """The tokens of each sequence that attention reads from the cache."""
    by_kind: Mapping[str, float]
    """Seconds bound by "compute", "memory" and "communication"."""
    by_scope: Mapping[str, Mapping[str, float]]
    """The same for each scope, the longest first. Layers are summed, and a node without a scope goes by its type."""
    _tracks: Sequence[Track] = field(repr=False, compare=False)


class NotCounted(NamedTuple):
    """The nodes of one operator that the estimate leaves out, for one reason."""

    operator: str
    reason: str
    nodes: Sequence[str]

    def __str__(self) -> str:
        return f"{self.operator}, since {self.reason}: {first_few(self.nodes, 2, counted=True)}"


class Estimate:
    """What a job would need on boards. Its memory can be close to the truth, and its time is a floor."""

    def __init__(self, job: Job, board: Board, network: Network, setting: Setting) -> None:
        self.board, self.servers = board, network.servers
        self._job, self._setting = job, setting
        self._walks = all_walks(job, Costs(board), setting)
        self._memories = {model: memory_of(walks) for model, walks in self._walks.items()}
        capacity = max(memory.capacity for memory in self._memories.values())
        if 0 < capacity < (setting.context or 0):
            raise InvalidValueError(
                f"context={setting.context} is more than the {capacity} tokens that the cache holds; build the graphs "
                "with a larger capacity, or ask for `longest_context`"
            )
        self.steps: dict[str, StepEstimate] = {}
        """For each graph, by its name."""
        for index, name in enumerate(job.steps):
            programs = {model: Program(walks[index], board) for model, walks in self._walks.items()}
            tracks = play([programs[model] for model in job.model_of], job.names[index], job.members, network)
            self.steps[name] = _step_of(tracks)
        self.ranks = self._ranks()

    def _hccl_bytes(self, model: Model) -> int:
        return 2 * self.board.hccl_buffer_bytes * model.communicators

    def _margin(self, model: Model, memory: Memory | None = None) -> int:
        return self.board.usable_bytes - self._hccl_bytes(model) - (memory or self._memories[model]).total

    def _ranks(self) -> list[RankEstimate]:
        tracks: list[list[Track]] = [[] for _ in range(self._job.world_size)]
        for track in (track for step in self.steps.values() for track in step._tracks):
            for rank in track.ranks:
                tracks[rank].append(track)
        figures: dict[tuple[Track, ...], tuple[Any, ...]] = {}
        for model, own in zip(self._job.model_of, map(tuple, tracks), strict=True):
            if own not in figures:
                memory, hccl = self._memories[model], self._hccl_bytes(model)
                costs = [step.cost for walk in self._walks[model] for step in walk.steps]
                links = dict.fromkeys(link.name for link in self.board.links)
                figures[own] = (
                    *(memory.weights, memory.cache, memory.variables, memory.activations),
                    *(hccl, memory.total + hccl, self._margin(model)),
                    round(sum(cost.matmul_flops for cost in costs)),
                    round(sum(cost.other_ops for cost in costs)),
                    {link: round(sum(track.sent.get(link, 0) for track in own)) for link in links},
                    sum(track.end.seconds for track in own),
                )
        return [RankEstimate(rank, *figures[tuple(own)]) for rank, own in enumerate(tracks)]

    @property
    def margin_bytes(self) -> int:
        """What is left on the fullest rank; negative if it does not fit."""
        return min(map(self._margin, self._job.models))

    @property
    def fits(self) -> bool:
        """Whether what was counted fits on every rank. See `not_counted`."""
        return self.margin_bytes >= 0

    @property
    def seconds(self) -> float:
        """The floor for one step; with several graphs, for one run of each."""
        return sum(step.seconds for step in self.steps.values())

    @property
    def by_kind(self) -> dict[str, float]:
        """`seconds` as "compute", "memory" and "communication"."""
        return {kind: sum(step.by_kind[kind] for step in self.steps.values()) for kind in KINDS}

    @property
    def by_scope(self) -> dict[str, float]:
        """`seconds` by scope, the longest first."""
        total: dict[str, float] = {}
        for scope, kinds in (item for step in self.steps.values() for item in step.by_scope.items()):
            total[scope] = total.get(scope, 0) + sum(kinds.values())
        return dict(sorted(total.items(), key=lambda item: -item[1]))

    @cached_property
    def longest_context(self) -> int | None:
        """The largest capacity of the caches that would fit beside the rest.

        Without a cache it is the largest value of the size "tokens", and None if there is no such size.
        """
        limits = [
            memory.capacity + self._margin(model) * memory.capacity // memory.longest
            for model, memory in self._memories.items()
            if memory.longest
        ]
        return self._within(limits) if limits else self._largest_if_given("tokens")

    @cached_property
    def largest_batch(self) -> int | None:
        """The most sequences that would fit, at this capacity: by the size "batch", or else by the caches' batch."""
        if (largest := self._largest_if_given("batch")) is not None:
            return largest
        limits = []
        for model, memory in self._memories.items():
            if memory.batch and (growing := memory.cache + memory.activations):
                first = next(iter(self._walks[model][0].sizing.inputs.values()), None)
                whole = first.shape[0] if first is not None and first.rank > 1 else memory.batch
                replicas = max(-(-whole // memory.batch), 1)  # with data parallelism a cache holds part of the batch
                limits.append((memory.batch + self._margin(model) * memory.batch // growing) * replicas)
        return self._within(limits) if limits else None

    def _within(self, limits: Sequence[int]) -> int:
        others_fit = all(memory.cache or self._margin(model) >= 0 for model, memory in self._memories.items())
        return max(min(limits), 0) if others_fit else 0

    @cached_property
    def unused_sizes(self) -> list[str]:
        """The names in `sizes` that vary in no graph."""
        used = {name for walks in self._walks.values() for walk in walks for name in walk.sizing.used}
        return [name for name in self._setting.sizes if name not in used]

    def _largest_if_given(self, name: str) -> int | None:
        is_given = isinstance(self._setting.sizes.get(name), int) and name not in self.unused_sizes
        return self.largest(name) if is_given else None

    def largest(self, name: str) -> int:
        """The largest value of one of `sizes` that fits and that the graphs take; 0 if there is none."""
        given = self._setting.sizes.get(name)
        if not isinstance(given, int) or name in self.unused_sizes:
            raise InvalidValueError(f"{name!r} is none of the graphs' sizes that were given a number")
        costs, largest = Costs(self.board), _LARGEST_SIZE
        for model in sorted(self._job.models, key=self._margin):

            def margin(value: int, model: Model = model) -> float:
                setting = self._setting._replace(sizes={**self._setting.sizes, name: value})
                try:
                    return self._margin(model, memory_of(walks_of(model, costs, setting)))
                except GeError:
                    return -math.inf

            if largest and (largest == _LARGEST_SIZE or margin(largest) < 0):
                largest = _last_fitting(margin, min(given, largest), largest)
        return largest

    @cached_property
    def not_counted(self) -> list[NotCounted]:
        """The nodes whose work, and whose results unless their types are declared, are missing from all figures."""
        found: dict[tuple[str, str], dict[str, None]] = {}
        for walk in (walk for walks in self._walks.values() for walk in walks):
            for node, reason in walk.left_out:
                found.setdefault((node.op_type, reason), {})[node.label] = None
        listed = [NotCounted(operator, reason, list(nodes)) for (operator, reason), nodes in found.items()]
        return sorted(listed, key=lambda item: item.reason == UNKNOWN_SIZE)

    @property
    def routes_tokens(self) -> bool:
        """Whether the graphs have a mixture of experts."""
        return any(step.cost.routes for walks in self._walks.values() for walk in walks for step in walk.steps)

    @property
    def open_sizes(self) -> list[str]:
        """The names that `sizes` could give values to, so that more nodes are counted."""
        return list({name: None for walks in self._walks.values() for walk in walks for name in walk.sizing.open})

    @cached_property
    def assumptions(self) -> list[str]:
        """What the graphs left open, and what was taken for it."""
        from ge_builder.analysis.estimate.report import in_bytes

        walks = [walk for own in self._walks.values() for walk in own]
        found = dict.fromkeys([*self._job.assumed, *(text for walk in walks for text in walk.sizing.assumed)])
        if self.routes_tokens:
            share = self._setting.imbalance
            uneven = f"A rank's experts get {share:g} times their even share of the tokens."
            found["Tokens are routed evenly to the experts." if share == 1 else uneven] = None
        if tied := max(memory.tied for memory in self._memories.values()):
            found[f"Tied weights are held once; a copy in each of their variables adds {in_bytes(tied)}."] = None
        return list(found)

    def to_dict(self) -> dict[str, Any]:
        """Everything as JSON's types."""
        names = "servers fits margin_bytes longest_context largest_batch seconds assumptions open_sizes"
        return {
            "board": self.board.name,
            **{name: getattr(self, name) for name in names.split()},
            "steps": {
                name: {key: value for key, value in vars(step).items() if not key.startswith("_")}
                for name, step in self.steps.items()
            },
            "not_counted": [item._asdict() for item in self.not_counted],
            "ranks": [dataclasses.asdict(rank) for rank in self.ranks],
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the step as a Chrome trace, in the format of `ge-builder run --trace`."""
        from ge_builder.analysis.estimate.trace import write_trace

        write_trace(self, path)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draw memory and time as a PNG, SVG or PDF file. It needs matplotlib."""
        from ge_builder.analysis.estimate.plot import write_plot

        write_plot(self, path)

    def __str__(self) -> str:
        from ge_builder.analysis.estimate.report import as_text, describe

        return as_text(describe(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ge_builder.analysis.estimate.report import as_html, describe

        return as_html(describe(self), self.fits)


def _step_of(tracks: Sequence[Track]) -> StepEstimate:
    end = max((track.end for track in tracks), key=lambda moment: moment.seconds)
    spent: dict[str, dict[str, float]] = {}
    for step, seconds, kind in reversed(list(end.chain())):
        spent.setdefault(step.node.scope or step.node.op_type, dict.fromkeys(KINDS, 0.0))[kind] += seconds
    layers: dict[str, list[str]] = {}
    for scope in spent:
        layers.setdefault(scope if scope in operators() else pattern(scope), []).append(scope)
    scopes = {span(names): {kind: sum(spent[x][kind] for x in names) for kind in KINDS} for names in layers.values()}
    cached = [track.program.walk for track in tracks if any(block.cache for block in track.program.walk.stored)]
    return StepEstimate(
        end.seconds,
        max(track.busy_seconds for track in tracks),
        max((walk.sizing.context or 0 for walk in cached), default=None),
        {kind: sum(kinds[kind] for kinds in scopes.values()) for kind in KINDS},
        dict(sorted(scopes.items(), key=lambda item: -sum(item[1].values()))),
        tracks,
    )


def _last_fitting(margin: Callable[[int], float], first: int, most: int) -> int:
    """The largest value up to `most` whose margin is not negative. Margins mostly fall along a line."""
    low, at_low, high, at_high, value = 0, math.inf, most + 1, -math.inf, first
    for attempt in itertools.count():
        if (found := margin(value)) >= 0:
            low, at_low = value, found
        else:
            high, at_high = value, found
        if high - low == 1:
            break
        if high > most:
            value = low * 32
        elif attempt % 3 and math.isfinite(at_low - at_high):
            value = low + int((high - low) * at_low / (at_low - at_high))
        else:
            value = (low + high) // 2
        value = min(max(value, low + 1), high - 1)
    return low
