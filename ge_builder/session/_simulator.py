"""`Simulator` and `simulate`: every rank of a job in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ge_builder.error import GeError, InvalidValueError
from ge_builder.exchange.layout import members_of
from ge_builder.executor.simulation import Simulation, blame
from ge_builder.graph import Graph, Tensor
from ge_builder.graph._arguments import NotCopyable, expect, expect_int, wrong_type
from ge_builder.ir import Array
from ge_builder.session._check import groups_of, one_per_rank
from ge_builder.session._feeds import Feed, Fetch, feed_array, feed_arrays, fetch_targets
from ge_builder.session._snapshot import snapshot_of

Inputs: TypeAlias = Sequence[Sequence[Feed] | Mapping[str, Feed]]
_MOST_RANKS = 1 << 16


class Simulator(NotCopyable):
    """A `Session` for each of `world_size` ranks, run in the calling thread. It needs no `ge_initialize`.

    `groups` maps each sub-group's name to its world ranks. Results equal, bit for bit, those of real processes on
    one host at the same thread count.
    """

    def __init__(self, world_size: int, *, groups: Mapping[str, Sequence[int]] | None = None) -> None:
        world_size = expect_int("world_size", world_size)
        if not 0 < world_size <= _MOST_RANKS:
            raise InvalidValueError(f"world_size is {world_size}; simulate from 1 to {_MOST_RANKS} ranks")
        self._simulation = Simulation(world_size, members_of(groups, world_size))
        self._runtimes = self._simulation.runtimes

    @property
    def world_size(self) -> int:
        return len(self._runtimes)

    def add_graph(self, graph_id: int, build: Callable[[int, int], Graph] | Sequence[Graph]) -> None:
        """Give each rank the graph that `build(rank, world_size)` returns. If one fails, none keeps its graph.

        `build` may also be the ranks' graphs. The result of `partition` brings its groups along.
        """
        graph_id = expect_int("graph_id", graph_id)
        if isinstance(build, Sequence) and not isinstance(build, str):
            build = self._listed(build)
        if not callable(build):
            raise wrong_type("build", "a function of (rank, world_size) that returns a Graph", build)
        if graph_id in self._runtimes[0].graphs:
            raise GeError(f"the graph id {graph_id} is in use; call remove_graph first, or choose another")
        with contextlib.ExitStack() as undo:
            for rank, runtime in enumerate(self._runtimes):
                with _on_rank(rank):
                    snapshot = snapshot_of(
                        expect("what build returns", build(rank, self.world_size), Graph), graph_id, {}
                    )
                    if not snapshot.nodes:
                        raise GeError(f'graph "{snapshot.name}" has no nodes; make graphs with a GraphBuilder')
                    runtime.add_graph(graph_id, snapshot)
                undo.callback(runtime.remove_graph, graph_id)
            undo.pop_all()

    def _listed(self, given: Sequence[Graph]) -> Callable[[int, int], Graph]:
        if len(graphs := one_per_rank(given)) != self.world_size:
            raise InvalidValueError(f"there are {len(graphs)} graphs, but {self.world_size} ranks")
        groups = members_of(groups_of(given, None), self.world_size)
        for name, ranks in groups.items():
            if (own := self._simulation.groups.get(name, ranks)) != ranks:
                raise InvalidValueError(
                    f'the graphs need group "{name}" to be {list(ranks)}, but here it is {list(own)}; '
                    "use a new Simulator"
                )
        self._simulation.add_groups(groups)
        return lambda rank, _: graphs[rank]

    def remove_graph(self, graph_id: int) -> None:
        """The variables keep their values."""
        graph_id = self._known(graph_id)
        for runtime in self._runtimes:
            runtime.remove_graph(graph_id)

    def run_graph(self, graph_id: int, inputs: Inputs, *, fetch: Sequence[Fetch] | None = None) -> list[list[Tensor]]:
        """Run the graph on every rank. `inputs[rank]`, `fetch` and the results are as in `Session.run_graph`."""
        graph_id, targets = self._known(graph_id), fetch_targets(fetch)
        if not isinstance(inputs, list | tuple) or not all(isinstance(x, list | tuple | Mapping) for x in inputs):
            raise wrong_type("inputs", "a list with one list of inputs per rank, such as [[x0], [x1]]", inputs)
        if len(inputs) != self.world_size:
            raise InvalidValueError(f"inputs has {len(inputs)} lists, but there are {self.world_size} ranks")
        programs = []
        for rank, runtime in enumerate(self._runtimes):
            with _on_rank(rank):
                programs.append(runtime.run_graph(graph_id, feed_arrays(inputs[rank]), targets))
        return [[Tensor.from_numpy(output) for output in outputs] for outputs in self._simulation.run(programs)]

    def get_variable(self, rank: int, name: str) -> Array:
        """A copy of the variable's value on `rank`."""
        with _on_rank(self._rank(rank)):
            return self._runtimes[rank].variables.read(expect("name", name, str))

    def set_variable(self, rank: int, name: str, value: Feed) -> None:
        """Copy `value` into the variable on `rank`; its dtype and shape must be the declared ones."""
        with _on_rank(self._rank(rank)):
            self._runtimes[rank].variables.write(expect("name", name, str), feed_array("value", value), "set_variable")

    def _rank(self, rank: Any) -> int:
        if not 0 <= (number := expect_int("rank", rank)) < self.world_size:
            raise InvalidValueError(f"there is no rank {number}; the ranks are 0 to {self.world_size - 1}")
        return number

    def _known(self, graph_id: Any) -> int:
        graphs = self._runtimes[0].graphs
        if (number := expect_int("graph_id", graph_id)) not in graphs:
            raise GeError(f"this Simulator has no graph {number}; its ids are {sorted(graphs)}")
        return number

    def __repr__(self) -> str:
        return f"<Simulator of {self.world_size} ranks with graphs {sorted(self._runtimes[0].graphs)}>"


def simulate(
    graphs: Sequence[Graph],
    inputs: Inputs,
    *,
    groups: Mapping[str, Sequence[int]] | None = None,
    fetch: Sequence[Fetch] | None = None,
) -> list[list[Tensor]]:
    """Run `graphs[rank]` on `inputs[rank]` for every rank, in this thread, and return each rank's outputs."""
    listed = one_per_rank(graphs)
    simulator = Simulator(len(listed), groups=groups_of(graphs, groups))
    simulator.add_graph(0, listed)
    return simulator.run_graph(0, inputs, fetch=fetch)


@contextlib.contextmanager
def _on_rank(rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        blame(error, rank)
        raise
