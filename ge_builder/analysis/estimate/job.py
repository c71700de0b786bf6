"""The ranks of a job with their graphs and groups, of which those that are alike are looked at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ge_builder.analysis.estimate.costs import Costs
from ge_builder.analysis.estimate.sizing import Given, Sizing
from ge_builder.analysis.estimate.walk import Plan, Walk
from ge_builder.error import InvalidValueError
from ge_builder.exchange.layout import absence_from, members_of
from ge_builder.exchange.signature import WORLD_GROUP
from ge_builder.exchange.wording import name_ranks
from ge_builder.ir import Graph
from ge_builder.ops.inference.infer import infer_graph


class Ranks(NamedTuple):
    """One graph on every rank."""

    graph: Callable[[int], Graph]
    alike: Sequence[int]
    """For each rank, the first whose graph differs only in its weights' elements and its groups' names."""


@dataclass(eq=False)
class Model:
    """The graphs that some ranks have in common."""

    plans: Sequence[Plan]
    group_sizes: Sequence[Mapping[str, int]]
    communicators: int
    ranks: list[int] = field(default_factory=list)


class Job:
    """`steps` holds the graphs that share a rank's variables, by name."""

    def __init__(self, steps: Mapping[str, Ranks], world_size: int, groups: Mapping[str, Sequence[int]] | None) -> None:
        self.steps, self.world_size = list(steps), world_size
        self.members = dict(members_of(groups, world_size))
        self.assumed: list[str] = []
        self._planned: dict[Graph, Plan] = {}
        self._own: list[list[str]] = [[] for _ in range(world_size)]
        for name, ranks in self.members.items():
            for rank in ranks:
                self._own[rank].append(name)
        plans, self.names = [], []
        """For each step and rank, the rank's own name for each group of its plan."""
        for step in steps.values():
            firsts = step.alike
            of_first = {first: self._plan(step.graph(first)) for first in dict.fromkeys(firsts)}
            plans.append([of_first[first] for first in firsts])
            self.names.append([self._names(of_first[first], first, rank) for rank, first in enumerate(firsts)])
        self._complete_groups(groups is None)
        models: dict[Hashable, Model] = {}
        self.model_of: list[Model] = []
        for rank in range(world_size):
            own, names = [step[rank] for step in plans], [step[rank] for step in self.names]
            sizes = [tuple(len(self.members[name]) for name in listed) for listed in names]
            used = {name for listed in names for name in listed if len(self.members[name]) > 1}
            communicators = len(used | {WORLD_GROUP}) if used else 0  # the others are made from the world's
            if (key := (*map(id, own), *sizes, communicators)) not in models:
                by_name = [dict(zip(plan.groups, n, strict=True)) for plan, n in zip(own, sizes, strict=True)]
                models[key] = Model(own, by_name, communicators)
            models[key].ranks.append(rank)
            self.model_of.append(models[key])
        self.models = list(models.values())

    def _plan(self, graph: Graph) -> Plan:
        if graph not in self._planned:
            if not graph.inferred:
                infer_graph(graph, strict=not graph.cannot_run)
            self._planned[graph] = Plan(graph)
        return self._planned[graph]

    def _names(self, plan: Plan, first: int, rank: int) -> list[str]:
        """The k-th group that holds `first` stands for the k-th that holds `rank`."""
        if rank == first:
            return list(plan.groups)
        theirs, own = self._own[first], self._own[rank]
        return [own[theirs.index(name)] if name in theirs else name for name in plan.groups]

    def _complete_groups(self, may_assume: bool) -> None:
        users: dict[str, dict[int, None]] = {}
        for step in self.names:
            for rank, names in enumerate(step):
                for name in names:
                    if name not in self._own[rank]:
                        if not may_assume:
                            raise InvalidValueError(absence_from(name, rank, self.members, "add it to the groups"))
                        users.setdefault(name, {})[rank] = None
        for name, ranks in users.items():
            self.members[name] = tuple(sorted(ranks))
            self.assumed.append(f'Group "{name}" holds the ranks that use it, {name_ranks(ranks)}.')


class Setting(NamedTuple):
    """What the caller says of the step."""

    sizes: Given
    context: int | None
    imbalance: float


def walks_of(model: Model, costs: Costs, setting: Setting) -> list[Walk]:
    return [_walk(model, index, costs, setting) for index in range(len(model.plans))]


def _walk(model: Model, index: int, costs: Costs, setting: Setting, arriving: Sequence[float] = ()) -> Walk:
    plan = model.plans[index]
    sizing = Sizing(plan.graph, setting.sizes, setting.context)
    return Walk(plan, costs, sizing, model.group_sizes[index], setting.imbalance, arriving)


def all_walks(job: Job, costs: Costs, setting: Setting) -> dict[Model, list[Walk]]:
    """Ranks may route different numbers of tokens, and each then gets the mean of its group's rows."""
    walks = {model: walks_of(model, costs, setting) for model in job.models}
    for model, own in walks.items():
        for index, walk in enumerate(own):
            names = dict(zip(walk.plan.groups, job.names[index][model.ranks[0]], strict=True))
            offered = [rows for _, rows in walk.offered]
            means = {group: iter(_mean_offers(job, walks, index, names[group])) for group in dict(walk.offered)}
            if (arriving := [next(means[group], rows) for group, rows in walk.offered]) != offered:
                own[index] = _walk(model, index, costs, setting, arriving)
    return walks


def _mean_offers(job: Job, walks: Mapping[Model, Sequence[Walk]], index: int, group: str) -> list[float]:
    members, totals = job.members[group], []
    kinds = Counter(
        (job.model_of[rank], job.names[index][rank].index(group)) for rank in members if group in job.names[index][rank]
    )
    for (model, slot), count in kinds.items():
        name = list(model.plans[index].groups)[slot]
        totals.append([count * rows for used, rows in walks[model][index].offered if used == name])
    return [sum(column) / len(members) for column in zip(*totals, strict=False)]
