"""`partition`: one graph becomes one for each rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

from ge_builder import _html, ir
from ge_builder._collector import collector_paused
from ge_builder.compiler.partition.job import Job, Options
from ge_builder.compiler.partition.report import Report
from ge_builder.error import InvalidValueError
from ge_builder.exchange.layout import Groups
from ge_builder.graph import Graph
from ge_builder.graph._arguments import expect, expect_int, expect_list, wrong_type


class Partition(Sequence[Graph]):
    """The ranks' graphs, each built when it is first asked for. Printing it shows the plan."""

    def __init__(self, job: Job, number: int) -> None:
        self._job, self._number = job, number
        self._graphs: dict[int, Graph] = {}
        self._build: Callable[[int], ir.Graph] = lambda rank: job.graph(number, rank)

    def _with(self, build: Callable[[int], ir.Graph]) -> Partition:
        """The same plan and groups, whose graphs `build` makes from their ranks."""
        twin = Partition(self._job, self._number)
        twin._build = build
        return twin

    @property
    def groups(self) -> Groups:
        """The sub-groups that the graphs use. Pass its `options()` to `ge_initialize`."""
        return self._job.groups

    def _alike(self, values: Mapping[str, int]) -> Sequence[int]:
        """For each rank, the first whose graph costs the same. Nothing is built."""
        return self._job.alike(values)

    def __len__(self) -> int:
        return self._job.options.ranks

    @overload
    def __getitem__(self, rank: int) -> Graph: ...

    @overload
    def __getitem__(self, rank: slice) -> list[Graph]: ...

    def __getitem__(self, rank: int | slice) -> Graph | list[Graph]:
        if isinstance(rank, slice):
            with collector_paused():
                return [self[number] for number in range(len(self))[rank]]
        if not -len(self) <= (rank := expect_int("rank", rank)) < len(self):
            raise IndexError(f"there is no rank {rank}; the ranks are 0 to {len(self) - 1}")
        if (rank := rank % len(self)) not in self._graphs:
            self._graphs[rank] = Graph._view(self._build(rank))
        return self._graphs[rank]

    def __iter__(self) -> Iterator[Graph]:
        """It builds ahead in batches that double, so that the cycle collector walks the earlier graphs less often."""
        done = 0
        while batch := self[done : 2 * done + 1]:
            yield from batch
            done += len(batch)

    def __str__(self) -> str:
        return str(Report(self._job, self._number))

    def __repr__(self) -> str:
        return f'<Partition of "{self._job.graphs[self._number].name}" on {len(self)} ranks>'

    def _repr_html_(self) -> str:
        report = Report(self._job, self._number)
        title, *rest = report.headline()
        tables = (part for name, rows in report.sections() for part in (_html.heading(name), _html.table((), rows)))
        return _html.page(_html.heading(title), *(_html.element("p", line) for line in rest), *tables)


@overload
def partition(
    graph: Graph,
    ranks: int,
    *,
    pipeline: int = 1,
    data: int = 1,
    sequence: bool = False,
    experts: bool = False,
    pins: Mapping[str, int | None] | None = None,
    fused: bool = False,
) -> Partition: ...


@overload
def partition(
    graph: Sequence[Graph],
    ranks: int,
    *,
    pipeline: int = 1,
    data: int = 1,
    sequence: bool = False,
    experts: bool = False,
    pins: Mapping[str, int | None] | None = None,
    fused: bool = False,
) -> tuple[Partition, ...]: ...


def partition(
    graph: Graph | Sequence[Graph],
    ranks: int,
    *,
    pipeline: int = 1,
    data: int = 1,
    sequence: bool = False,
    experts: bool = False,
    pins: Mapping[str, int | None] | None = None,
    fused: bool = False,
) -> Partition | tuple[Partition, ...]:
    """One graph for each of `ranks` ranks. Each takes the whole inputs of `graph` and returns its whole outputs.

    The weights are split over the ranks that `pipeline` stages and `data` shares of the batch leave. With `sequence`
    these also share out the tokens between products, and with `experts` they hold whole experts. `pins` maps patterns
    of weights' names, such as "*lm_head*", to the axis to split, or to None to keep them whole. `fused` asks for the
    boards' fused matmul collectives. Graphs that share variables are partitioned together, into one result each.
    """
    if not isinstance(graph, Graph | list | tuple):
        raise wrong_type("graph", "a Graph, or a list of graphs that share variables", graph)
    graphs = [graph] if isinstance(graph, Graph) else expect_list("graph", graph, Graph)
    if not graphs:
        raise InvalidValueError("graph is an empty list; pass a Graph, or the graphs that share variables")
    options = Options(
        expect_int("ranks", ranks),
        expect_int("pipeline", pipeline),
        expect_int("data", data),
        expect("sequence", sequence, bool),
        expect("experts", experts, bool),
        _pins(pins),
        expect("fused", fused, bool),
    )
    job = Job([each._graph for each in graphs], options)
    results = tuple(Partition(job, number) for number in range(len(graphs)))
    return results[0] if isinstance(graph, Graph) else results


def _pins(given: Any) -> dict[str, int | None]:
    if not isinstance(given, Mapping | None):
        raise wrong_type("pins", 'a dict such as {"*.lm_head.weight": 0, "*.router.*": None}', given)
    return {
        expect("a key of pins", pattern, str): None if axis is None else expect_int(f"pins[{pattern!r}]", axis)
        for pattern, axis in (given or {}).items()
    }
