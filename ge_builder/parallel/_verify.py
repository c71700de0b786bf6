"""Hold a sharded graph against the same graph on one rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import ge_builder
from ge_builder.error import ArgumentTypeError, InvalidValueError, ShardingError
from ge_builder.graph import DataType, Graph, Node, Tensor

Arrays: TypeAlias = list[NDArray[Any]]
Inputs: TypeAlias = Sequence[Any] | Mapping[str, Any]

_TOLERANCES = {DataType.DT_DOUBLE: 1e-10, DataType.DT_FLOAT: 1e-4, DataType.DT_FLOAT16: 5e-3, DataType.DT_BF16: 4e-2}
_SUMS = {"HcomAllReduce", "HcomReduceScatter", "HcomReduceScatterV", "HcomReduce"}
_LINEAR = {"Add", "AddN", "Sub", "Neg", "Mul", "Muls", "Div", "RealDiv", "ReduceSum", "ReduceMean", "Cast", "Identity"}
_LINEAR |= {"Reshape", "Squeeze", "Transpose", "Unsqueeze", "ConcatV2", "Pack", "Slice", "StridedSlice"}


def verify(
    build: Callable[[int, int], Graph],
    inputs: Inputs | Callable[[int, int], Inputs],
    world_size: int,
    *,
    sharded: Mapping[int, int] | None = None,
    tolerance: float | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
) -> float:
    """Simulate `build(rank, world_size)` on one rank and on `world_size`, and compare every rank's outputs.

    `inputs` go to every rank, or are a function of (rank, world_size). `sharded` maps the index of an output that
    the ranks hold in parts to its axis. An error is the largest difference over the largest one-rank magnitude;
    `tolerance` defaults by the coarsest float dtype in the graph, and integers must be equal. Returns the largest
    error, or raises `ShardingError` with the first `name_scope` whose replicated result departs. `groups` is as for
    `Simulator`; in the one-rank run, each group is that rank alone.
    """
    if not callable(build):
        raise ArgumentTypeError(f"build must be a function of (rank, world_size), not {type(build).__name__}")
    if not isinstance(sharded, Mapping | None):
        raise ArgumentTypeError(f"sharded must be a dict such as {{output index: axis}}, not {sharded!r}")
    if world_size < 1:
        raise ShardingError(f"world_size must be 1 or more, not {world_size}")
    single = [build(0, 1)]
    ranks = [build(rank, world_size) for rank in range(world_size)]

    def run(graphs: list[Graph], fetch: Sequence[str] = ()) -> list[Arrays]:
        feeds = [inputs(rank, len(graphs)) if callable(inputs) else inputs for rank in range(len(graphs))]
        members = {name: [0] for name in groups or ()} if graphs is single else groups
        simulator = ge_builder.Simulator(len(graphs), groups=members)
        simulator.add_graph(0, lambda rank, _: graphs[rank])
        results = simulator.run_graph(0, [_copied(feed) for feed in feeds], fetch=list(fetch))
        return [[tensor.numpy() for tensor in tensors] for tensors in results]

    expected, actual = run(single)[0], run(ranks)
    for index, output in enumerate(expected):
        if output.size and not np.isfinite(output).any():
            raise InvalidValueError(
                f"output {index} has no finite value even on one rank, so comparing it would prove nothing; "
                "GE_BUILDER_CHECK_NUMERICS=1 finds the node"
            )
    if tolerance is None:
        tolerance = _default_tolerance(single[0], expected)
    errors = _output_errors(expected, actual, sharded or {})
    worst, where = max(errors, key=lambda error: error[0], default=(0.0, ""))
    if worst <= tolerance:
        return worst
    scopes = _common_scopes([*single, *ranks])
    first = len(expected)
    fetched = [results[first:] for results in run(ranks, scopes)]
    culprit = _first_departure(scopes, run(single, scopes)[0][first:], fetched, ranks[0], tolerance)
    raise ShardingError(f"on {world_size} ranks, {where} (tolerance {tolerance:g})\n  {culprit}")


def _copied(feeds: Inputs) -> Any:
    """Each rank gets its own arrays, since a graph writes to its RefData inputs."""

    def copy(feed: Any) -> Any:
        return np.array(feed) if isinstance(feed, np.ndarray | Tensor) else feed

    if isinstance(feeds, Mapping):
        return {name: copy(feed) for name, feed in feeds.items()}
    if not isinstance(feeds, list | tuple):
        raise ArgumentTypeError(f"inputs must be a list or a dict of arrays, such as [x], not {type(feeds).__name__}")
    return [copy(feed) for feed in feeds]


def _default_tolerance(graph: Graph, outputs: Arrays) -> float:
    nodes = [node for node in graph.get_all_nodes() if node.get_outputs_size()]
    dtypes = {node.get_output_desc(0).data_type for node in nodes}
    dtypes |= {Tensor.from_numpy(output).data_type for output in outputs}
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)


def _error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    if expected.dtype.kind in "biu":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return np.inf
    difference = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
    return difference / (float(np.abs(expected[finite]).max(initial=0)) or 1.0)


def _how(error: float, expected: NDArray[Any]) -> str:
    if np.isfinite(error):
        return f"by {error:.3g} of its largest value"
    return "in its integers, which must be equal" if expected.dtype.kind in "biu" else "in where it has NaN or infinity"


def _output_errors(expected: Arrays, actual: list[Arrays], sharded: Mapping[int, int]) -> list[tuple[float, str]]:
    for rank, outputs in enumerate(actual):
        if len(outputs) != len(expected):
            raise ShardingError(f"rank {rank} has {len(outputs)} outputs, and the one-rank graph {len(expected)}")
    if unknown := sorted(set(sharded) - set(range(len(expected)))):
        raise ShardingError(f"sharded names output {unknown[0]}, but the graph has {len(expected)} outputs")
    errors = []
    for index, wanted in enumerate(expected):
        found = {f"output {index} of rank {rank}": outputs[index] for rank, outputs in enumerate(actual)}
        hint = f"if the ranks hold parts of it, pass sharded={{{index}: axis}}"
        if index in sharded:
            hint = f"its parts have shapes {[list(part.shape) for part in found.values()]}; check the axis"
            try:
                found = {
                    f"output {index}, joined on axis {sharded[index]},": np.concatenate(
                        list(found.values()), sharded[index]
                    )
                }
            except ValueError:
                raise ShardingError(f"output {index} can't be joined on axis {sharded[index]}: {hint}") from None
        for where, array in found.items():
            if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
                raise ShardingError(
                    f"{where} is {array.dtype}{list(array.shape)}, and on one rank "
                    f"{wanted.dtype}{list(wanted.shape)}; {hint}"
                )
            error = _error(array, wanted)
            errors.append((error, f"{where} departs from the one-rank run {_how(error, wanted)}"))
    return errors


def _last_nodes(graph: Graph) -> dict[str, Node]:
    """Each scope's last node, in the order that scopes end, inner ones first."""
    last: dict[str, Node] = {}
    for node in graph.get_direct_nodes():
        scope = node.scope if node.get_outputs_size() else ""
        while scope:
            last.pop(scope, None)
            last[scope] = node
            scope = scope.rpartition(".")[0]
    return last


def _common_scopes(graphs: list[Graph]) -> list[str]:
    """Without those that end in a variable, or that `fetch` would take for a node's name."""
    ends = [_last_nodes(graph) for graph in graphs]
    names = {node.name for node in graphs[0].get_direct_nodes()}
    return [scope for scope in ends[-1] if scope not in names and all(scope in end for end in ends)]


def _first_departure(scopes: list[str], expected: Arrays, actual: list[Arrays], graph: Graph, tolerance: float) -> str:
    last = _last_nodes(graph)
    compared = [
        (scope, wanted, parts, max(_error(part, wanted) for part in parts))
        for scope, wanted, *parts in zip(scopes, expected, *actual, strict=True)
        if all(part.shape == wanted.shape for part in parts)  # there is nothing to hold a shard against
    ]
    right = [
        last[scope] for scope, wanted, _, error in compared if error <= tolerance and wanted.dtype.kind not in "biu"
    ]
    harmless = _sources(graph, right)
    for scope, wanted, parts, error in compared:
        agree = all(np.array_equal(part, parts[0]) for part in parts)
        if error <= tolerance or (last[scope] in harmless and not agree):
            continue
        adds_up = _error(np.sum([part.astype(np.float64) for part in parts], axis=0), wanted) <= tolerance
        if adds_up and _is_summed_later(last[scope]):
            continue
        if adds_up:
            hint = "the ranks' results add up to the right one, so an all-reduce is missing"
        elif agree:
            hint = "the ranks agree with each other: look for a bias added on every rank, or a weight split wrongly"
        else:
            hint = "the ranks also differ from each other: look for a missing all-reduce, or a weight split wrongly"
        place = f"{last[scope].name} at {last[scope].source}"
        return f'the first scope that departs is "{scope}", {_how(error, wanted)} ({place})\n  {hint}'
    if not scopes:
        return "put each layer in a name_scope to find the place"
    unknown = f"; {len(scopes) - len(compared)} sharded ones can't be compared" if len(compared) < len(scopes) else ""
    return f"none of the {len(compared)} scopes with a replicated result departs{unknown}"


def _sources(graph: Graph, nodes: Sequence[Node]) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    found = set(nodes)
    for node in reversed(graph.get_direct_nodes()):
        ports = range(node.get_outputs_size())
        if any(reader in found for port in ports for reader, _ in node.get_out_data_nodes_and_port_indexes(port)):
            found.add(node)
    return found


def _is_summed_later(node: Node) -> bool:
    """Whether a partial sum is on its way to a collective, and so is not meant to be replicated yet."""
    pending, seen = [node], {node}
    while pending:
        for reader, _ in pending.pop().get_out_data_nodes_and_port_indexes(0):
            if reader.type in _SUMS:
                return True
            if reader.type in _LINEAR and reader not in seen:
                seen.add(reader)
                pending.append(reader)
    return False
