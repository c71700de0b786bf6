"""Hold a sharded graph against the same graph on one rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import ge_builder
from ge_builder.analysis.comparison.culprit import first_wrong_node
from ge_builder.analysis.comparison.runs import Run
from ge_builder.analysis.comparison.tolerance import NOISE, by_coarsest_dtype, of_constants
from ge_builder.analysis.lockstep import ranks_with_outputs
from ge_builder.analysis.proof.mistakes import Mistake
from ge_builder.analysis.proof.prover import prove_graphs
from ge_builder.analysis.proof.report import Proof
from ge_builder.analysis.proof.witness import departure
from ge_builder.analysis.unrounded import quantises_unseen
from ge_builder.compiler.user_passes import Rewritten
from ge_builder.error import ArgumentTypeError, GeError, InvalidValueError, ShardingError
from ge_builder.exchange.layout import members_of
from ge_builder.executor.feeds import in_input_order
from ge_builder.graph import Graph, Tensor
from ge_builder.ir import TensorType
from ge_builder.session._feeds import feed_arrays
from ge_builder.session._snapshot import snapshot_of

Arrays: TypeAlias = list[NDArray[Any]]
Inputs: TypeAlias = Sequence[Any] | Mapping[str, Any]
Groups: TypeAlias = Mapping[str, Sequence[int]] | None

_HINTS: Mapping[str, str] = {
    Mistake.COUNTED_ON_EVERY_RANK: "look for a bias added on every rank, or a residual or a shared expert",
    Mistake.WRONG_OFFSET: "look for a weight, an input or a table that is split wrongly",
}


def verify(
    build: Callable[[int, int], Graph],
    inputs: Inputs | Callable[[int, int], Inputs],
    world_size: int,
    *,
    sharded: Mapping[int, int] | None = None,
    tolerance: float | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
) -> float:
    """Run `build(rank, world_size)` on one rank and on `world_size` without rounding, and compare all outputs.

    `inputs` go to every rank, or are a function of (rank, world_size). `sharded` maps the index of an output that
    the ranks hold in parts to its axis. An error is the largest difference over the largest one-rank magnitude. By
    default, `tolerance` allows only for constants that were rounded differently; integers must be equal. Returns the
    largest error, or raises `ShardingError` with the first wrong node. `groups` is as for `Simulator`; in the one-rank
    run, each group is that rank alone.
    """
    if not callable(build):
        raise ArgumentTypeError(f"build must be a function of (rank, world_size), not {type(build).__name__}")
    if not isinstance(sharded, Mapping | None):
        raise ArgumentTypeError(f"sharded must be a dict such as {{output index: axis}}, not {sharded!r}")
    if world_size < 1:
        raise ShardingError(f"world_size must be 1 or more, not {world_size}")
    sharded = sharded or {}
    single = _Side(build, inputs, 1, {name: [0] for name in groups or ()})
    ranks = _Side(build, inputs, world_size, groups)
    expected, actual = single.simulated()[0], ranks.declared(ranks.simulated())
    for index, output in enumerate(expected):
        if output.size and not np.isfinite(output).any():
            raise InvalidValueError(
                f"output {index} has no finite value even on one rank, so comparing it would prove nothing; "
                "GE_BUILDER_CHECK_NUMERICS=1 finds the node"
            )
    rounded = _output_errors(expected, actual, sharded)
    whole, parts = single.unrounded(), ranks.unrounded()
    unseen = any(quantises_unseen(node) for graph in (*whole.graphs, *parts.graphs) for node in graph.nodes)
    errors = _sharpened(
        rounded, expected, _output_errors(whole.outputs[0], ranks.declared(parts.outputs), sharded), unseen
    )
    worst = max(errors, key=lambda error: error.size, default=_Error(0.0, 0, None, ""))
    if worst.size <= max(tolerance or 0, NOISE):
        return worst.size
    proof = functools.cache(lambda: _proof(whole, parts, groups, sharded))
    if tolerance is None:
        tolerance = _default_tolerance(worst.size, whole, parts, proof)
    if worst.size <= tolerance:
        return worst.size
    account = _account(proof(), whole, parts, worst, tolerance)
    raise ShardingError(f"on {world_size} ranks, {worst.text} (tolerance {tolerance:.2g})\n{indent(account, '  ')}")


class _Error(NamedTuple):
    size: float
    output: int
    rank: int | None
    """None for an output that is joined from its parts."""
    text: str


class _Side:
    """The one-rank graph, or the ranks' graphs, with their feeds."""

    def __init__(self, build: Callable[[int, int], Graph], inputs: Any, size: int, groups: Groups) -> None:
        self._graphs, self._groups = [build(rank, size) for rank in range(size)], groups
        self._feeds = [_copied(inputs(rank, size) if callable(inputs) else inputs) for rank in range(size)]

    def simulated(self) -> list[Arrays]:
        """The outputs in the graphs' own dtypes. This run also finds what is wrong with a feed or a call."""
        simulator = ge_builder.Simulator(len(self._graphs), groups=self._groups)
        simulator.add_graph(0, lambda rank, _: self._graphs[rank])
        results = simulator.run_graph(0, [_copied(feed) for feed in self._feeds])
        return [[tensor.numpy() for tensor in tensors] for tensors in results]

    def declared(self, outputs: Sequence[Arrays]) -> dict[int, Arrays]:
        """By rank, without the stages of a pipeline that declare none."""
        return {rank: outputs[rank] for rank in ranks_with_outputs([graph._graph for graph in self._graphs])}

    def unrounded(self) -> Run:
        graphs, feeds = [], []
        for rank, graph in enumerate(self._graphs):
            own = snapshot_of(graph, 0, {})
            feeds.append(in_input_order(own.name, own.inputs, feed_arrays(self._feeds[rank])))
            graphs.append(Rewritten(own, rank).for_types([TensorType.of(x).bare() for x in feeds[-1]], {}))
        return Run.of(graphs, feeds, members_of(self._groups, len(graphs)))


def _copied(feeds: Inputs) -> Any:
    """Each rank gets its own arrays, since a graph writes to its RefData inputs."""

    def copy(feed: Any) -> Any:
        return np.array(feed) if isinstance(feed, np.ndarray | Tensor) else feed

    if isinstance(feeds, Mapping):
        return {name: copy(feed) for name, feed in feeds.items()}
    if not isinstance(feeds, list | tuple):
        raise ArgumentTypeError(f"inputs must be a list or a dict of arrays, such as [x], not {type(feeds).__name__}")
    return [copy(feed) for feed in feeds]


def _sharpened(rounded: Sequence[_Error], expected: Arrays, exact: Sequence[_Error], unseen: bool) -> Iterator[_Error]:
    """The errors without rounding. An overflow on one side still counts, and a tie that only float64 breaks doesn't.

    Nor does a quantisation that is `unseen` on one side, so that only the other runs without it.
    """
    for coarse, sharp in zip(rounded, exact, strict=True):
        if expected[coarse.output].dtype.kind in "biu" or (unseen and np.isfinite(coarse.size)):
            yield min(sharp, coarse)
        else:
            yield sharp if np.isfinite(coarse.size) else coarse


def _default_tolerance(error: float, whole: Run, parts: Run, proof: Callable[[], Proof | None]) -> float:
    """What rounded constants explain. A verdict of the proof tells a small mistake from those more finely."""
    least, most = by_coarsest_dtype(whole, parts)
    if error <= least:
        return least
    if error > most:
        return most
    found = proof()
    if found is None or found.verdict == "undecided" or found.kind == Mistake.OTHER:
        return min(most, max(least, of_constants(whole, parts)))
    return most if found.ok else least


def _proof(whole: Run, parts: Run, groups: Groups, sharded: Mapping[int, int]) -> Proof | None:
    """None unless the ranks were fed as the proof takes them to be."""
    if not parts.is_fed_from(whole):
        return None
    try:
        return prove_graphs(whole.graphs[0], parts.graphs, groups, sharded, {})
    except GeError:
        return None


def _account(proof: Proof | None, whole: Run, parts: Run, error: _Error, tolerance: float) -> str:
    """The first wrong node by the proof, unless the numbers show an earlier one, or the proof has no account."""
    found = first_wrong_node(whole, parts, error.output, error.rank, tolerance)
    if found is None:
        return "without rounding the results agree: a value overflows its dtype; GE_BUILDER_CHECK_NUMERICS=1 finds it"
    scope, kind, text = found.node.scope, str(found.mistake), f"{found.node.label} {found.text}"
    text += f"\n  Mistake: {kind}."
    if proof is not None and proof.verdict == "refuted" and (node := proof.node) and node.rank is not None:
        names = [x.name for x in parts.graphs[node.rank].ordered()]
        is_earlier = node.name in names and found.node.name in names[: names.index(node.name)]
        if not (is_earlier and found.is_certain) and (proof.kind != Mistake.OTHER or node.operands):
            scope, kind, text = node.scope, str(proof.kind), str(replace(proof, evidence="")).removeprefix("refuted: ")
    lines = [text, _HINTS[kind]] if kind in _HINTS else [text]
    if scope:
        lines.insert(0, f'the first scope that departs is "{scope}"')
    elif scopes := {node.scope for node in parts.graphs[0].nodes if node.scope}:
        lines.insert(0, f"none of the {len(scopes)} scopes holds the first wrong node")
    return "\n".join(lines)


def _how(error: float, expected: NDArray[Any]) -> str:
    if np.isfinite(error):
        return f"by {error:.3g} of its largest value"
    return "in its integers, which must be equal" if expected.dtype.kind in "biu" else "in where it has NaN or infinity"


def _output_errors(expected: Arrays, actual: Mapping[int, Arrays], sharded: Mapping[int, int]) -> list[_Error]:
    for rank, outputs in actual.items():
        if len(outputs) != len(expected):
            raise ShardingError(f"rank {rank} has {len(outputs)} outputs, and the one-rank graph {len(expected)}")
    if unknown := sorted(set(sharded) - set(range(len(expected)))):
        raise ShardingError(f"sharded names output {unknown[0]}, but the graph has {len(expected)} outputs")
    errors = []
    for index, wanted in enumerate(expected):
        found: dict[int | None, NDArray[Any]] = {rank: outputs[index] for rank, outputs in actual.items()}
        hint = f"if the ranks hold parts of it, pass sharded={{{index}: axis}}"
        if index in sharded:
            hint = f"its parts have shapes {[list(part.shape) for part in found.values()]}; check the axis"
            try:
                found = {None: np.concatenate(list(found.values()), sharded[index])}
            except ValueError:
                raise ShardingError(f"output {index} can't be joined on axis {sharded[index]}: {hint}") from None
        for owner, array in found.items():
            where = f"output {index}" + (
                f", joined on axis {sharded[index]}," if owner is None else f" of rank {owner}"
            )
            if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
                raise ShardingError(
                    f"{where} is {array.dtype}{list(array.shape)}, and on one rank "
                    f"{wanted.dtype}{list(wanted.shape)}; {hint}"
                )
            error = departure(array, wanted)
            errors.append(_Error(error, index, owner, f"{where} departs from the one-rank run {_how(error, wanted)}"))
    return errors
