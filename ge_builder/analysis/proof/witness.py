"""Look for inputs and weights on which an output differs. Only such a run, in float64, makes a refutation."""

from __future__ import annotations

import enum
import functools
import math
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ge_builder.analysis.cross_rank.replicas import same_data
from ge_builder.analysis.low_rank import LowRank
from ge_builder.analysis.proof.attempt import Attempt
from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.cases import IN_REFERENCE, Case
from ge_builder.analysis.proof.choices import WeightSite
from ge_builder.analysis.proof.contents import rounding, rounding_of
from ge_builder.analysis.proof.made_up import MOST_DENSE, Draw, drawn, low_rank, made_up_region, ways_to_draw
from ge_builder.analysis.proof.placement import Part, part_of_array
from ge_builder.analysis.proof.problem import REFERENCE, NeverRuns, Problem
from ge_builder.analysis.proof.weights import Catalogue, elements_of
from ge_builder.analysis.unrounded import Saturating, Unrounded, may_quantise_unseen, run_unrounded, wide
from ge_builder.error import GeError, UnsupportedError
from ge_builder.ir import Array, DataType, Node, TensorData, polynomial
from ge_builder.ir.dtypes import FLOATING, to_numpy
from ge_builder.ir.origin import Origin, WeightSource

_MOST_WORK = 3e9
"""Elements of activations that all runs together may compute."""
_WORK_PER_CALL = 20_000
_MOST_READ = 4e8
"""Elements of real weights. Past it, weights with an origin are made up."""
_NOISE, _MARGIN = 1e-7, 20
"""A difference counts if it is `_MARGIN` times the one that disturbing all numbers by their rounding makes."""


class _NoRun(Exception):
    """These graphs can't be run here."""


class Sign(enum.Flag):
    """What a run may show of the ranks."""

    DIFFERENCE = enum.auto()
    FAILURE = enum.auto()
    EITHER = DIFFERENCE | FAILURE


def find_witness(attempt: Attempt, catalogue: Catalogue, signs: Sign = Sign.EITHER) -> str | None:
    """How the ranks were seen to differ from the one-rank graph or to stop where it runs; None if they were not."""
    with warnings.catch_warnings(action="ignore"):
        for case in small_sizes(attempt.problem):
            try:
                if found := _Search(attempt, catalogue, case, signs).run():
                    return found
            except (_NoRun, NeverRuns, MemoryError, UnsupportedError):
                continue
    return None


def _work(problem: Problem) -> int:
    """About what one run of all the graphs costs, in elements. A weight that is only turned or a buffer is free."""
    nodes = (node for own in problem.live.values() for node in own if not node.is_start)
    computing = (node for node in nodes if node.op_type not in ("Transpose", "Cast", "Identity"))
    sizes = (x.type.size for node in computing if problem.written.isdisjoint(node.predecessors()) for x in node.outputs)
    return sum(max(size, 0) + _WORK_PER_CALL for size in sizes) or 1


def is_too_large(attempt: Attempt) -> bool:
    """Whether the sizes that the graphs fix make a run take long."""
    nodes = sum(map(len, attempt.problem.live.values()))
    return _work(attempt.problem) > _MOST_WORK / 100 + 2 * nodes * _WORK_PER_CALL


def small_sizes(problem: Problem) -> Iterator[Case]:
    """A few cases in which the sizes that vary are small numbers."""
    shapes = [shape_of(node.outputs[0].type) for node in problem.reference.inputs]
    free = {x for shape in shapes for size in shape for x in polynomial.symbols(size) if x.function is None}
    for extra in (2, 2 * len(problem.ranks) - 1, 0) if free else (0,):
        case = problem.case
        for symbol in free:
            case = case.where(symbol, int(min(symbol.low + extra, symbol.high)))
        yield case


def departure(actual: Array, expected: Array) -> float:
    """The largest difference over the largest magnitude. Infinite if shapes, integers or non-finite values differ."""
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "biu" and actual.dtype.kind in "biu":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return math.inf
    largest = float(np.abs(expected[finite] * 1.0).max(initial=0))
    return float(np.abs(actual[finite] * 1.0 - expected[finite]).max(initial=0)) / (largest or 1.0)


class _Search:
    def __init__(self, attempt: Attempt, catalogue: Catalogue, case: Case, signs: Sign) -> None:
        self._catalogue, self._signs = catalogue, signs
        named = {x.name: n for x, n in case.values.items() if not x.name.startswith(("(", IN_REFERENCE))}
        self._sizes = ", ".join(f"{name} = {n}" for name, n in named.items())
        self._layout, self._layouts, self._walker = 0, 1, Unrounded
        try:
            self._problem = attempt.problem if case is attempt.problem.case else Problem(attempt.problem.claim, case)
        except GeError:
            raise _NoRun from None
        self._ranges = {node.name: atom.range for node, atom in attempt.inputs.items()}
        self._edges = {
            node.name: sorted(attempt.laws.lookups.edges.get(atom, ())) for node, atom in attempt.inputs.items()
        }
        self._taken: list[dict[Node, Draw]] = []
        self._made_up: set[WeightSource] = set()
        self._starts = {rank: [node for node in nodes if node.is_start] for rank, nodes in self._problem.live.items()}
        self._weights: dict[Origin, Array | LowRank] = {}
        self._in_every_graph: dict[Origin | None, bool] = {}

    def run(self) -> str | None:
        if 2 * (work := _work(self._problem)) > _MOST_WORK:
            raise _NoRun
        data = [x for nodes in self._starts.values() for node in nodes if (x := _data(node)) and x.origin]
        sources = {source for x in data for source in x.origin.sources if not source.zeros}  # type: ignore[union-attr]
        lacking = {source for x in data if not x.present for source in x.origin.sources} & sources  # type: ignore[union-attr]
        # A rank's plain array may stand for any weight whose elements it equals, so those elements must stay.
        own = (_data(node) for rank, nodes in self._starts.items() if rank != REFERENCE for node in nodes)
        has_plain = any(x and x.dtype in FLOATING and x.shape and not self._is_placed_by_origin(x) for x in own)
        free = lacking if has_plain else sources - self._catalogue.found_by_contents
        too_many = sum(math.prod(source.shape) for source in sources - lacking) > _MOST_READ
        first = lacking | free if too_many else lacking
        if first & self._catalogue.found_by_contents:
            raise _NoRun
        edges = max(map(len, self._edges.values()), default=0)
        trials = min(4 + edges, max(1, int(_MOST_WORK / 20 / work)))
        for self._made_up in [first, *[free] * (free != first)]:
            self._weights.clear()
            if found := self._in_every_layout(trials):
                return found + (f", with {self._sizes}" if self._sizes else "")
        return None

    def _is_placed_by_origin(self, data: TensorData) -> bool:
        return data.origin is not None and all(x.zeros or x in self._catalogue.entries for x in data.origin.sources)

    def _in_every_layout(self, trials: int) -> str | None:
        """Where the shapes leave open which ranks hold the same part of an input, each way must show a difference."""
        found = None
        self._layout = 0
        while self._layout < self._layouts:
            if not (found := next(filter(None, map(self._in_every_run, range(trials))), None)):
                return None
            self._layout += 1
        return found

    def _in_every_run(self, seed: int) -> str | None:
        """A difference may come from a quantisation that only one side is seen to make, so it must show without any."""
        self._walker = Unrounded
        found = self._trial(seed)
        if found and may_quantise_unseen([node for nodes in self._problem.live.values() for node in nodes]):
            self._walker = Saturating
            return self._trial(seed) and found
        return found

    def _trial(self, seed: int) -> str | None:
        for draws in self._draws():
            feeds = self._feeds(seed, draws)
            try:
                expected = self._results(REFERENCE, feeds, disturbed=False)[0]
                self._taken += [draws] * (len(set(draws.values())) > 1 and draws not in self._taken)
                break
            except UnsupportedError:
                raise
            except GeError:
                continue
        else:
            return None
        if any(np.isnan(x).any() for x in expected.values() if x.dtype.kind == "f"):
            return None
        try:
            actual = self._results(0, feeds, disturbed=False)
        except UnsupportedError:
            raise
        except GeError as error:
            if Sign.FAILURE not in self._signs:
                return None
            return f"in a run on random inputs that one rank takes, the ranks stop: {str(error).splitlines()[0]}"
        found = sorted(self._departures(actual, expected), key=lambda item: -item[0])
        if Sign.DIFFERENCE not in self._signs or not found or found[0][0] <= _MARGIN * _NOISE:
            return None
        try:
            noisy = self._results(0, feeds, disturbed=True), self._results(REFERENCE, feeds, disturbed=True)[0]
        except GeError:
            return None
        for size, rank, key, twin in found:
            noise = max(departure(noisy[0][rank][key], actual[rank][key]), departure(noisy[1][twin], expected[twin]))
            if size > _MARGIN * max(noise, _NOISE):
                what = f"output {key}" if isinstance(key, int) else f'"{key}"'
                how = f"by {size:.2g} of its largest value" if math.isfinite(size) else "from the one-rank graph's"
                return f"in a float64 run on random inputs, {what} of rank {rank} differs {how}"
        return None

    def _departures(
        self, actual: Sequence[dict[Any, Array]], expected: dict[Any, Array]
    ) -> Iterator[tuple[float, int, Any, Any]]:
        """A result counts as different only if it is no part that it could be."""
        problem = self._problem
        for rank, results in enumerate(actual):
            nodes = {node.name: node for node in self._starts[rank] if node in problem.written}
            for key, array in results.items():
                twin: int | str
                if isinstance(key, int):
                    shapes = {k: own[key].shape for k, own in enumerate(actual) if key in own}
                    twin, parts = key, problem.output_parts(key, expected[key].shape, shapes, rank)
                elif nodes[key] in problem.guessed:
                    continue
                elif (node := problem.twins.get((rank, nodes[key]))) is not None and node.name in expected:
                    twin, parts = node.name, problem.parts(rank, nodes[key], node)
                else:
                    continue
                sizes = (departure(array, part_of_array(expected[twin], part)) for part in parts)
                yield min(sizes, default=math.inf), rank, key, twin

    def _draws(self) -> Iterator[dict[Node, Draw]]:
        """Integers of unknown meaning are drawn in other ways until the graph takes them."""
        starts = dict.fromkeys((*self._problem.reference.inputs, *self._starts[REFERENCE]))
        fed = [x for x in starts if x.outputs[0].type.dtype not in FLOATING and (x.is_input or x.is_variable)]
        return ways_to_draw(fed, self._taken)

    def _feeds(self, seed: int, draws: dict[Node, Draw]) -> dict[Node, Array]:
        """Arrays for the one-rank graph's inputs, and for its variables that have no value."""
        rng, feeds = np.random.default_rng(seed), {}
        tokens = next((size for node in self._problem.reference.inputs for size in node.outputs[0].type.shape or ()), 1)
        for node in (*self._problem.reference.inputs, *self._starts[REFERENCE]):
            x = node.outputs[0].type
            if node in feeds or not (node.is_input or (node.is_variable and _data(node) is None)):
                continue
            if not (x.static and x.typed) or x.size > 1 << 27:
                raise _NoRun
            if node.is_variable and node in self._problem.written:  # whichever part a rank's is, it is zeros too
                feeds[node] = np.zeros(x.shape, to_numpy(x.dtype))
                continue
            if x.dtype in FLOATING:
                feeds[node] = rng.standard_normal(x.shape) * (1, 1, 0.2, 3)[seed % 4] - (0, 0, 0.4, 0)[seed % 4]
                continue
            span = self._ranges.get(node.name) or (0, 2 if x.dtype is DataType.DT_BOOL else 8)
            feeds[node] = drawn(draws[node], rng, span, x.shape, tokens).astype(to_numpy(x.dtype))
            if (edges := self._edges.get(node.name)) and draws[node] is Draw.ANY and seed:
                feeds[node][...] = np.resize(np.roll(edges, -seed), x.shape)  # where a rank's mask or shift changes
        return feeds

    def _results(self, side: int, feeds: dict[Node, Array], *, disturbed: bool) -> list[dict[Any, Array]]:
        """The outputs by index, and the small written variables by name, of the one-rank graph or of each rank."""
        problem = self._problem
        graphs = [(REFERENCE, problem.reference)] if side == REFERENCE else list(enumerate(problem.ranks))
        walkers = [
            self._walker(
                max(rank, 0),
                graph,
                problem.groups_of(rank),
                functools.partial(self._start, rank, graph.folder, feeds, disturbed),
            )
            for rank, graph in graphs
        ]
        for walker in walkers:
            walker.forgets = True
        outputs = run_unrounded(walkers, [problem.live[rank] for rank, _ in graphs])
        return [
            dict(enumerate(own if rank == REFERENCE or problem.claim.has_outputs(rank) else ()))
            | {k.name: x for k, x in walker.buffers.items() if k in problem.written and x.size <= MOST_DENSE}
            for (rank, _), own, walker in zip(graphs, outputs, walkers, strict=True)
        ]

    def _start(self, rank: int, folder: str, feeds: dict[Node, Array], disturbed: bool, node: Node) -> Any:
        problem, error = self._problem, _NOISE
        if node.is_input or (node.is_variable and _data(node) is None):
            value: Any = feeds.get(node) if rank == REFERENCE else self._part_of_feed(rank, node, feeds)
        else:
            value = self._weight(node, folder)
            error *= _number(node) is None  # an exponent must stay the integer that it is
            error = max(
                error, self._catalogue.inexact.get(WeightSite.of(rank, node), 0), self._rounding_alone(rank, node)
            )
        if value is None:
            raise _NoRun
        if isinstance(value, LowRank):
            return value
        if value.size > _MOST_READ and node not in problem.written:
            raise _NoRun
        if node in problem.written and not any(value.strides) and value.size and not value.flat[0]:
            return np.zeros(value.shape, wide(value[(slice(0, 1),) * value.ndim]).dtype)
        if disturbed and "float" in value.dtype.name:
            rng = np.random.default_rng(value.size if value.ndim else zlib.crc32(value.tobytes()))
            signs = rng.choice([-1.0, 1.0], value.shape[-1:])  # numbers move unequally, or a quotient would stay
            signs = signs if value.ndim else signs * rng.uniform(0.5, 1)
            return np.asarray(wide(value) * (1 + error * signs))
        return np.array(value) if node in problem.written else value

    def _part_of_feed(self, rank: int, node: Node, feeds: dict[Node, Array]) -> Array | None:
        twin = self._problem.twins.get((rank, node))
        if twin not in feeds or (node in self._problem.guessed and node not in self._problem.written):
            return None
        parts: list[Part] = list(self._problem.parts(rank, node, twin))
        if not (node.is_variable and twin in self._problem.written):
            self._layouts = max(self._layouts, len(parts))
        return part_of_array(feeds[twin], parts[self._layout % len(parts)]) if parts else None

    @functools.cached_property
    def _numbers(self) -> dict[bool, set[float]]:
        """The single float constants of the one-rank graph, and those of the ranks."""
        found: dict[bool, set[float]] = {True: set(), False: set()}
        for rank, nodes in self._starts.items():
            found[rank == REFERENCE].update(x for node in nodes if (x := _number(node)) is not None)
        return found

    def _is_in_every_graph(self, data: TensorData) -> bool:
        """Whether all graphs hold these very elements, so that their rounding makes no difference between them."""
        if data.origin not in self._in_every_graph:
            held = (filter(None, map(_data, nodes)) for nodes in self._starts.values())
            self._in_every_graph[data.origin] = data.present and all(
                any(x.present and same_data(x, data) for x in own) for own in held
            )
        return self._in_every_graph[data.origin]

    def _rounding_alone(self, rank: int, node: Node) -> float:
        """The rounding of a number or a converted weight that only one side has."""
        data, number = _data(node), _number(node)
        if number is not None and number not in self._numbers[rank != REFERENCE]:
            return rounding_of(number, to_numpy(node.outputs[0].type.dtype))
        pieces = data.origin.pieces if data and data.origin and not data.origin.readable else ()
        casts = [x for piece in pieces for x in piece.casts if piece.source not in self._made_up]
        if not (casts and data) or self._is_in_every_graph(data):
            return 0
        return max(rounding(to_numpy(x)) for x in casts)

    def _weight(self, node: Node, folder: str) -> Any:
        data = _data(node)
        origin = data and data.origin
        if origin is None:
            return elements_of(node, folder)
        if all(source.zeros for source in origin.sources):
            return np.broadcast_to(np.zeros((), to_numpy(origin.dtype)), origin.shape)
        made_up = [source in self._made_up for source in origin.sources if not source.zeros]
        if not (any(made_up) or origin.readable):
            return elements_of(node, folder)
        if not (all(made_up) or origin.readable):
            raise _NoRun
        if origin not in self._weights:
            large = all(made_up) and len(origin.shape) > 1 and math.prod(origin.shape) > MOST_DENSE
            self._weights[origin] = (low_rank(origin) if large else None) or self._read(origin)
        return self._weights[origin]

    def _read(self, origin: Origin) -> Array:
        if math.prod(origin.shape) > 1 << 27:
            raise _NoRun
        dtype = DataType.DT_DOUBLE if origin.dtype in FLOATING else origin.dtype
        pieces = []
        for piece in origin.pieces:
            source = piece.source
            reader = (
                functools.partial(made_up_region, source) if source in self._made_up or source.zeros else source.reader
            )
            if dtype is DataType.DT_DOUBLE:
                piece = replace(piece, casts=())
            pieces.append(
                replace(piece, source=replace(source, dtype=dtype if not piece.casts else source.dtype, reader=reader))
            )
        return Origin(origin.shape, dtype, tuple(pieces)).read()


def _data(node: Node) -> TensorData | None:
    data = node.attrs.get("value")
    return data if isinstance(data, TensorData) and (data.present or data.origin) else None


def _number(node: Node) -> float | None:
    x = node.outputs[0].type
    if x.dtype not in FLOATING or x.value is None or not x.size or x.value.flat[0] != x.value.flat[-1]:
        return None
    return float(x.value.flat[0])
