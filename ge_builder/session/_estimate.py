"""`estimate`: whether the ranks' graphs would fit on boards, and how fast a step could be."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ge_builder._source import warn
from ge_builder.analysis.estimate.boards import board_of
from ge_builder.analysis.estimate.job import Job, Ranks, Setting
from ge_builder.analysis.estimate.network import Network
from ge_builder.analysis.estimate.result import Estimate
from ge_builder.cluster.table import RankTable
from ge_builder.error import ArgumentTypeError, GeWarning, InvalidValueError
from ge_builder.graph import Graph
from ge_builder.graph._arguments import expect, expect_int, expect_ints, expect_path
from ge_builder.graph.graph import load
from ge_builder.session._partition import Partition

_LARGEST_SIZE = 1 << 40


def estimate(
    graphs: Any,
    board: str | os.PathLike[str] | Mapping[str, Any] = "910B3",
    *,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    context: int | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
    servers: int | None = None,
    rank_table: RankTable | str | os.PathLike[str] | None = None,
    imbalance: float = 1.0,
) -> Estimate:
    """Work out on paper what each rank would hold, compute and send, and a floor for the time of one step.

    `graphs` is one graph, or one for each rank, such as the result of `partition`; a file's path stands for its graph.
    Graphs that share variables go in a mapping or a named tuple of those, as `from_transformers` gives them.

    `board` is a name, a board file, or a mapping with such a file's keys. `sizes` has a value for each size that
    varies, or a shape for each such input, by name. `context` is how many tokens a cache holds for each sequence after
    the step: by default all that it can for a step of one token, and else only those of the step. Ranks fill one server
    after another, unless `servers` or a `rank_table` places them. A rank that holds some of the experts gets
    `imbalance` times its even share of the tokens.
    """
    chip, steps = board_of(board), _steps(graphs)
    counts = {name: len(ranks) for name, ranks in steps.items()}
    if len(set(counts.values())) > 1:
        raise InvalidValueError(f"graphs that share variables need the same number of ranks, and these have {counts}")
    (world_size,) = set(counts.values())
    if servers is not None and rank_table is not None:
        raise InvalidValueError("give servers or rank_table, not both")
    if rank_table is not None and not isinstance(rank_table, RankTable):
        rank_table = RankTable.load(expect_path("rank_table", rank_table), warn=False)
    if not (isinstance(imbalance, numbers.Real) and 1 <= imbalance < math.inf):
        raise InvalidValueError(f"imbalance is {imbalance!r}; it is 1 for even routing, and more for a busier rank")
    setting = Setting(_sizes(sizes), None if context is None else _size("context", context), float(imbalance))
    network = Network(chip, world_size, None if servers is None else expect_int("servers", servers), rank_table)
    if groups is None:
        groups = getattr(next(iter(steps.values())), "groups", None)
    job = Job({name: _ranks(ranks, setting) for name, ranks in steps.items()}, world_size, groups)
    result = Estimate(job, chip, network, setting)
    if result.unused_sizes:
        warn(f"sizes names {', '.join(map(repr, result.unused_sizes))}, which varies in no graph", GeWarning)
    return result


def _is_one(graphs: Any) -> bool:
    return isinstance(graphs, Graph | str | os.PathLike)


def _steps(graphs: Any) -> dict[str, Sequence[Any]]:
    """Each graph's ranks, by its name."""
    if isinstance(graphs, tuple) and hasattr(graphs, "_asdict"):
        graphs = graphs._asdict()
    elif (
        isinstance(graphs, list | tuple) and graphs and all(isinstance(x, Sequence) and not _is_one(x) for x in graphs)
    ):
        named = [_steps(ranks).popitem() for ranks in graphs]
        graphs = dict(named) if len(dict(named)) == len(named) else {f"graph {k}": x[1] for k, x in enumerate(named)}
    if isinstance(graphs, Mapping) and graphs:
        return {str(name): _listed(ranks) for name, ranks in graphs.items()}
    ranks = _listed(graphs)
    return {ranks[0].name: ranks}


def _listed(graphs: Any) -> Sequence[Graph]:
    if _is_one(graphs):
        graphs = [graphs]
    if not isinstance(graphs, Sequence | Mapping):
        raise ArgumentTypeError(f"graphs must be a Graph or one for each rank, not {type(graphs).__name__}")
    if not graphs or isinstance(graphs, Mapping):
        raise InvalidValueError("graphs is empty, or nested too deeply; pass one graph per rank")
    if isinstance(graphs, Partition):
        return graphs
    files = {path: load(path) for path in {x for x in graphs if isinstance(x, str | os.PathLike)}}
    return [files[x] if _is_one(x) and x in files else expect(f"graphs[{k}]", x, Graph) for k, x in enumerate(graphs)]


def _ranks(graphs: Sequence[Graph], setting: Setting) -> Ranks:
    values = {name: size for name, size in setting.sizes.items() if isinstance(size, int)}
    alike = graphs._alike(values) if isinstance(graphs, Partition) else range(len(graphs))
    return Ranks(lambda rank: graphs[rank]._graph, alike)


def _size(name: str, value: Any) -> int:
    if not 1 <= (size := expect_int(name, value)) <= _LARGEST_SIZE:
        raise InvalidValueError(f"{name} is {size}; it must be from 1 to {_LARGEST_SIZE}")
    return size


def _sizes(sizes: Any) -> dict[str, int | tuple[int, ...]]:
    if not isinstance(sizes, Mapping | None):
        raise ArgumentTypeError(f'sizes must be a mapping such as {{"tokens": 128}}, not {type(sizes).__name__}')
    found: dict[str, int | tuple[int, ...]] = {}
    for name, value in (sizes or {}).items():
        label = f"sizes[{name!r}]"
        is_shape = isinstance(value, list | tuple)
        found[str(name)] = (
            tuple(_size(label, n) for n in expect_ints(label, value)) if is_shape else _size(label, value)
        )
    return found
