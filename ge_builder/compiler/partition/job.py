"""A partitioned job: the plans, made once, and each rank's graphs, built when they are asked for."""

from __future__ import annotations

import difflib
import fnmatch
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ge_builder._collector import collector_paused
from ge_builder._text import first_few
from ge_builder.compiler.partition.batches import split_batch, split_tokens
from ge_builder.compiler.partition.dispatch import MixtureEmitter, place_experts
from ge_builder.compiler.partition.emit import Plan
from ge_builder.compiler.partition.experts import fold_mixtures
from ge_builder.compiler.partition.fusing import fuse_matmuls
from ge_builder.compiler.partition.layouts import Place, places
from ge_builder.compiler.partition.merging import merge_all_reduces
from ge_builder.compiler.partition.model import Model
from ge_builder.compiler.partition.moves import RankEditor
from ge_builder.compiler.partition.prepare import allow_norms, open_norms, working_copy
from ge_builder.compiler.partition.stages import StageBuilder, assign_stages
from ge_builder.compiler.partition.sums import place_sums
from ge_builder.compiler.partition.templates import Templates
from ge_builder.compiler.partition.tensor import choose_ways
from ge_builder.error import ShardingError
from ge_builder.exchange.layout import Axis, Groups
from ge_builder.exchange.signature import WORLD_GROUP
from ge_builder.ir import Graph, TensorData, Value, sizes

MOST_RANKS = 1 << 16
_MOST_UNSTAGED = 32
_SHARING: tuple[Axis, ...] = ("tensor", "data")


@dataclass(frozen=True, slots=True)
class Options:
    ranks: int
    pipeline: int = 1
    data: int = 1
    sequence: bool = False
    experts: bool = False
    pins: Mapping[str, int | None] = field(default_factory=dict)
    fused: bool = False

    @property
    def tensor(self) -> int:
        return self.ranks // (self.pipeline * self.data)

    def __post_init__(self) -> None:
        for name in ("ranks", "pipeline", "data"):
            if not 1 <= getattr(self, name) <= MOST_RANKS:
                raise ShardingError(f"{name} is {getattr(self, name)}; it must be from 1 to {MOST_RANKS}")
        if self.ranks % (each := self.pipeline * self.data):
            near = sorted({max(self.ranks // each, 1) * each, (self.ranks // each + 1) * each})
            divisors = [n for n in range(1, self.ranks + 1) if self.ranks % n == 0]
            raise ShardingError(
                f"{self.ranks} ranks can't be laid out as pipeline={self.pipeline} × data={self.data} × a tensor "
                f"degree; use {' or '.join(map(str, near))} ranks, or make pipeline × data one of "
                f"{first_few(divisors, 12)}"
            )
        if self.sequence and self.tensor == 1 < self.ranks:
            raise ShardingError(
                f"sequence splits the tokens over the tensor-parallel ranks, and pipeline={self.pipeline} × "
                f"data={self.data} leaves none of the {self.ranks}; use {2 * self.ranks} ranks, or sequence=False"
            )
        if self.experts and self.pipeline == self.ranks > 1:
            raise ShardingError(
                f"experts are placed on the ranks of one stage, and pipeline={self.pipeline} leaves each stage one; "
                f"use {2 * self.ranks} ranks, or experts=False"
            )


class Job:
    """A rank's graph is made in three steps: its share of the batch, its share of the weights, and its stage."""

    @collector_paused()
    def __init__(self, sources: Sequence[Graph], options: Options) -> None:
        self.options = options
        self.graphs = [working_copy(source, splits_rows=options.data > 1 or options.sequence) for source in sources]
        self.layout = Groups(tensor=options.tensor, pipeline=options.pipeline, data=options.data)
        if options.pipeline > 1:
            assign_stages(Model(self.graphs), options.pipeline)
        if options.tensor == 1:
            pinned(Model(self.graphs), options.pins)
        self.data_plan = self._plan_data() if options.data > 1 else None
        self._shares: dict[int, tuple[list[Graph], Plan | None]] = {}
        self._templates: dict[int, Templates] = {}
        self._unstaged: dict[tuple[int, int], Graph] = {}
        self._axes: dict[object, Axis] = {
            self.layout.of(rank, axis).name: axis for axis in _SHARING for rank in range(options.ranks)
        }
        self.share(0)
        self.groups = self._groups()

    def _groups(self) -> Groups:
        options, links = self.options, {}
        if max(options.tensor, options.pipeline, options.data) == options.ranks:
            layout = {}
        else:
            layout = {"tensor": options.tensor, "pipeline": options.pipeline, "data": options.data}
        varies = (not y.type.static or 0 in y.type.shape for g in self.graphs for x in g.nodes for y in x.outputs)
        if options.pipeline > 2 and (options.experts or any(varies)):
            for rank in range(options.ranks):
                peers = self.layout.of(rank, "pipeline")
                links.update({name: peers.ranks[k : k + 2] for k, name in enumerate(self._links(rank))})
        return Groups(links, **layout)

    def _links(self, rank: int) -> list[str]:
        """For each stage but the last, the group of its rank in this pipeline and the next one."""
        if self.options.pipeline == 2:
            return [self._group(rank, "pipeline")[0]]
        return [f"link_{peer}" for peer in self.layout.of(rank, "pipeline").ranks[:-1]]

    def _group(self, rank: int, axis: Axis) -> tuple[str, Place]:
        own = self.layout.of(rank, axis)
        return WORLD_GROUP if own.size == self.options.ranks else own.name, Place(own.rank, own.size)

    def _with_mixtures(self, graphs: Sequence[Graph], places_experts: bool) -> Model:
        reasons = [reason for graph in graphs for reason in fold_mixtures(graph)]
        model = Model(graphs)
        if places_experts and (reasons or not model.mixtures):
            raise ShardingError(
                f"experts can't be placed on ranks at {reasons[0]}; use experts=False, which splits every expert"
                if reasons
                else "experts=True, but the graph has no mixture of experts: a routing operator, GroupedMatmul and "
                "MoeFinalizeRoutingV2; use experts=False"
            )
        return model

    def _plan_data(self) -> Plan:
        places_experts = self.options.experts and self.options.tensor == 1
        model = self._with_mixtures(self.graphs, places_experts)
        ways = split_batch(model, self.options.data)
        if places_experts:
            place_experts(model, ways, self.options.data)
        return Plan(model, ways, place_sums(model, ways, past_reshapes=False))

    def share(self, rank: int) -> tuple[list[Graph], Plan | None]:
        """The graphs for this rank's share of the batch, and the plan of their tensor parallelism."""
        group, place = self._group(0, "data")[0], self._group(rank, "data")[1]
        if place.rank not in self._shares:
            graphs = self.graphs
            if self.data_plan is not None:
                graphs = [MixtureEmitter(self.data_plan, k, group, place, "data").graph() for k in range(len(graphs))]
            self._shares[place.rank] = graphs, self._plan_tensor(graphs) if self.options.tensor > 1 else None
        return self._shares[place.rank]

    def _plan_tensor(self, graphs: Sequence[Graph]) -> Plan:
        options, ranks = self.options, self.options.tensor
        model = self._with_mixtures(graphs, True) if options.experts else Model(graphs)
        allow_norms(model)
        while open_norms(model, ways := choose_ways(model, ranks, _unplaced(model, pinned(model, options.pins)))):
            model = Model(graphs)
            allow_norms(model)
        sums = place_sums(model, ways, past_reshapes=options.sequence)
        scattered = split_tokens(model, ways, sums, ranks, past_matrices=options.experts) if options.sequence else {}
        if options.sequence and sums.totals and not scattered and not self._shares:
            most = max(max(y.type.shape[:-1], default=1) for y in sums.totals)
            raise ShardingError(
                f"sequence can't share {most} token{'s' * (most != 1)} out among {ranks} ranks; build the graph for "
                f"{ranks} or more tokens, or for any number, or use sequence=False"
            )
        place_experts(model, ways, ranks)
        return Plan(model, ways, sums, scattered)

    @collector_paused()
    def graph(self, number: int, rank: int) -> Graph:
        if self.options.pipeline == 1:
            graph = self.all_stages(number, rank)
        else:
            graph = self.stage(self._uncut(number, self.layout.of(rank, "pipeline").ranks[0]), rank)
        # The graph may stem from one that was made for another rank, with the names of that rank's groups.
        for node in graph.all_nodes():
            if "group" in node.proto.attr and (axis := self._axes.get(node.attrs.get("group"))):
                node.attrs["group"] = self._group(rank, axis)[0]
        return graph

    def _uncut(self, number: int, first: int) -> Graph:
        """The graph that all stages of the pipeline of rank `first` are cut from."""
        if (number, first) not in self._unstaged:
            if len(self._unstaged) >= _MOST_UNSTAGED:
                self._unstaged.clear()
            self._unstaged[number, first] = self.all_stages(number, first)
        return self._unstaged[number, first]

    def alike(self, values: Mapping[str, int]) -> list[int]:
        """For each rank, the first whose graphs have the same operators and shapes, given these values of sizes."""
        tensor, stride = self.options.tensor, self.options.tensor * self.options.pipeline
        replicas = _alike_places(self.data_plan, self.options.data, values, False)
        peers = {
            replica: _alike_places(self.share(replica * stride)[1], tensor, values, True) for replica in set(replicas)
        }
        return [
            replica * stride + stage * tensor + peer
            for replica in replicas
            for stage in range(self.options.pipeline)
            for peer in peers[replica]
        ]

    def all_stages(self, number: int, rank: int) -> Graph:
        graphs, plan = self.share(rank)
        if plan is None:
            graph = graphs[number].copy()
            graph.edited()
            return graph
        if (replica := self.layout.of(rank, "data").rank) not in self._templates:
            self._templates[replica] = Templates(plan, self.options.tensor, functools.partial(self._emitted, plan))
        return self._templates[replica].graph(number, self._group(rank, "tensor")[1])

    def _emitted(self, plan: Plan, number: int, place: Place) -> RankEditor:
        group = self._group(0, "tensor")[0]
        emitter = MixtureEmitter(plan, number, group, place, "tensor")
        emitter.graph()
        if self.options.fused:
            fuse_matmuls(emitter.editor, group)
        merge_all_reduces(emitter.editor, group)
        return emitter.editor

    def stage(self, all_stages: Graph, rank: int) -> Graph:
        group, place = self._group(rank, "pipeline")
        graph = StageBuilder(all_stages, *place, group, self._links(rank)).graph()
        graph.edited()
        return graph


def _alike_places(plan: Plan | None, size: int, values: Mapping[str, int], ends_differ: bool) -> list[int]:
    """For each rank of a group, the first with as many units of every cut. The ends of a lookup mask fewer indices."""
    if plan is None:
        return [0] * size
    firsts: dict[Hashable, int] = {}

    def shares(place: Place) -> Iterator[Hashable]:
        for levels in plan.levels:
            yield sizes.number_of(sizes.evaluated(sizes.size_of(place.share(levels)), values)), place.is_copy(levels)

    return [
        firsts.setdefault((x.rank if ends_differ and x.rank in (0, size - 1) else -1, *shares(x)), x.rank)
        for x in places(size)
    ]


def pinned(model: Model, pins: Mapping[str, int | None]) -> dict[Value, int | None]:
    """The weights that the patterns name. The first pattern that matches one counts, if the weight has its axis."""
    if not pins:
        return {}
    starts = (node for graph in model.graphs for node in graph.nodes if node.is_start and not node.is_input)
    names = {model.value(node.outputs[0]): _names(node.name, node.attrs.get("value")) for node in starts}
    found: dict[Value, int | None] = {}
    for pattern, axis in pins.items():
        matching = [
            x for x, own in names.items() if pattern in own or any(fnmatch.fnmatchcase(n, pattern) for n in own)
        ]
        if not matching:
            known = [x.node.name for x in model.matrices]
            close = difflib.get_close_matches(pattern, known, 3, 0.3) or known[:3]
            raise ShardingError(
                f'the pin "{pattern}" matches no weight; a pattern covers the whole name, with * for any text'
                + (f", and the graph has {', '.join(close)}" if close else "")
            )
        fitting = [x for x in matching if axis is None or (x.type.static and -x.type.rank <= axis < x.type.rank)]
        if not fitting:
            x = matching[0]
            raise ShardingError(f'the pin "{pattern}" names axis {axis}, but "{x.node.name}" is {x.type}')
        for x in fitting:
            found.setdefault(x, None if axis is None else axis % x.type.rank)
    return found


def _unplaced(model: Model, pins: Mapping[Value, int | None]) -> dict[Value, int | None]:
    """The pins other than those on the weights of experts that are placed on ranks, which must agree with that."""
    placed = model.expert_weights
    if other := next((x for x in pins if x in placed and pins[x] != 0), None):
        raise ShardingError(f'experts=True splits "{other.node.name}" on axis 0, against its pin; drop one of the two')
    return {x: axis for x, axis in pins.items() if x not in placed}


def _names(name: str, data: object) -> list[str]:
    sources = data.origin.sources if isinstance(data, TensorData) and data.origin else []
    return [name, *(source.name for source in sources if source.name)]
