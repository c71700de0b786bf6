"""The proof, from graphs to a verdict: each case of the sizes, at growing depth, with the choices that get furthest."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ge_builder._source import Source
from ge_builder.analysis.cross_rank.checker import check_graphs, groups_in_use
from ge_builder.analysis.proof.algebra import Depth
from ge_builder.analysis.proof.attempt import Attempt, Stuck
from ge_builder.analysis.proof.blame import Blame, Examiner, Mistake
from ge_builder.analysis.proof.calls import Mismatch
from ge_builder.analysis.proof.cases import Case
from ge_builder.analysis.proof.choices import Choices, WeightSite
from ge_builder.analysis.proof.holdings import Holdings
from ge_builder.analysis.proof.landmarks import ancestors
from ge_builder.analysis.proof.lookups import OutOfRange
from ge_builder.analysis.proof.problem import REFERENCE, Claim, NeverRuns, Problem
from ge_builder.analysis.proof.repeats import shortened
from ge_builder.analysis.proof.report import Culprit, Operand, Proof
from ge_builder.analysis.proof.routing import SORTS
from ge_builder.analysis.proof.shrinking import shrunken
from ge_builder.analysis.proof.tensors import Tensor
from ge_builder.analysis.proof.trails import suspects
from ge_builder.analysis.proof.values import Held
from ge_builder.analysis.proof.weights import Catalogue
from ge_builder.analysis.proof.witness import find_witness, is_too_large, small_sizes
from ge_builder.error import GeError, InvalidValueError, OutOfRangeError, ShapeError
from ge_builder.ir import Graph, Node
from ge_builder.ir.dtypes import FLOATING, dtype_name
from ge_builder.ir.origin import WeightSource
from ge_builder.ir.polynomial import Undecidable
from ge_builder.ops.inference.infer import apply_rule, input_types, port_name
from ge_builder.ops.registry import op_for

_MOST_CASES = 256
_MOST_NODES_RETRIED = 6000
"""Other choices are tried until those that did not help have gone through this many nodes."""
_SMALL = 4000
"""Up to this many nodes, graphs that fuse differently are also looked at spelt out, for the best account."""
_CLEAR = set(Mistake) - {Mistake.OTHER, Mistake.WRONG_AXIS, Mistake.WRONG_OFFSET, Mistake.MISSING_TERM}


class Way(NamedTuple):
    depth: Depth
    routed: bool


def _ways(problem: Problem) -> list[Way]:
    """From the quickest to the most thorough."""
    names = {node.op_type for nodes in problem.live.values() for node in nodes}
    depths = [depth for depth in Depth if depth is not Depth.SPELT_OUT or problem.used_differently]
    return [Way(depth, routed) for depth in depths for routed in (False, True)[: 1 + bool(names & SORTS)]]


class _Failure(NamedTuple):
    attempt: Attempt
    blame: Blame | None
    examiner: Examiner | None

    @property
    def progress(self) -> tuple[int, bool]:
        return (
            (self.blame.reached, self.blame.mistake is not Mistake.OTHER)
            if self.blame
            else (-1, self.attempt.routes is not None)
        )


def prove_graphs(
    reference: Graph,
    ranks: Sequence[Graph],
    groups: Mapping[str, Sequence[int]] | None,
    sharded: Mapping[int, int],
    split_inputs: Mapping[int, int],
) -> Proof:
    with (
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):  # the graphs gave theirs when they were built
        claim = Claim(reference, ranks, {}, sharded, split_inputs)
        return _by_repeated_layers(claim, groups) or _decided(claim, groups, Catalogue())


def _by_repeated_layers(claim: Claim, groups: Mapping[str, Sequence[int]] | None) -> Proof | None:
    if (short := shortened(claim)) is None:
        return None
    _require_comparable(claim)
    proof = _decided(short.claim, groups, catalogue := Catalogue())
    unknown = {x.key for x in catalogue.entries.keys() - catalogue.found_by_contents if isinstance(x, WeightSource)}
    if not (proof.ok and short.weights <= unknown):
        return None
    return replace(proof, _splits=lambda rank: whole().splits(rank))


def _decided(claim: Claim, groups: Mapping[str, Sequence[int]] | None, catalogue: Catalogue) -> Proof:
    report = check_graphs(claim.ranks, groups)
    if report.errors:
        verdict = "undecided" if report.errors[0].kind == "invalid" else "refuted"
        kind = Mistake.MISMATCHED_CALLS.value if verdict == "refuted" else None
        return Proof(verdict, len(claim.ranks), report.errors[0].message, kind=kind)  # type: ignore[arg-type]
    claim = replace(claim, groups=groups_in_use(claim.ranks, groups))
    _require_comparable(claim)
    return _Prover(claim, catalogue).run()


def _never_runs(stuck: Stuck) -> bool:
    """Whether the one-rank graph's node breaks its shape rule, as it may once a case fixes sizes of the data."""
    try:
        if stuck.rank == REFERENCE and not (stuck.node.is_start or stuck.node.subgraphs):
            apply_rule(op_for(stuck.node), input_types(stuck.node))
    except (ShapeError, OutOfRangeError):
        return True
    return False


def _require_comparable(claim: Claim) -> None:
    outputs = claim.reference.results()
    counts = [len(graph.results()) * claim.has_outputs(rank) for rank, graph in enumerate(claim.ranks)]
    for rank, count in enumerate(counts):
        if count not in (0, len(outputs)) or not (any(counts) or not outputs):
            raise InvalidValueError(
                f"rank {rank} has {count} outputs, and the one-rank graph {len(outputs)}; "
                "a rank has all of them or, as a stage of a pipeline, none"
            )
    inputs = [node.outputs[0] for node in claim.reference.inputs]
    for name, given, values in (("sharded", claim.sharded, outputs), ("inputs", claim.split_inputs, inputs)):
        for index, axis in given.items():
            if not 0 <= index < len(values):
                raise InvalidValueError(
                    f"{name} names the index {index}, but the one-rank graph has {len(values)} there"
                )
            if (x := values[index].type).ranked and not -x.rank <= axis < x.rank:
                raise InvalidValueError(f"{name} gives the axis {axis} for index {index}, which is {x}")


class _Prover:
    def __init__(self, claim: Claim, catalogue: Catalogue) -> None:
        self._claim, self._size = claim, len(claim.ranks)
        self._nodes = sum(len(graph.nodes) for graph in (claim.reference, *claim.ranks))
        self._catalogue = catalogue
        self._retries = max(2, _MOST_NODES_RETRIED // max(self._nodes, 500))
        self._choices = Choices()
        self._way: Way | None = None
        """The way that the latest case needed, at which the next one starts."""

    def run(self) -> Proof:
        pending, proved = [Case()], None
        assumed: dict[str, None] = {}
        for _ in range(_MOST_CASES):
            if not pending:
                break
            case = pending.pop()
            try:
                outcome = self._decide(Problem(self._claim, case))
            except NeverRuns:
                continue
            except GeError as error:
                return Proof("undecided", self._size, f"a graph's types don't fit{_where(case)}: {error}")
            if isinstance(outcome, Proof):
                return outcome
            if isinstance(outcome, list):
                pending += outcome
            else:
                proved, assumed = proved or outcome, assumed | dict.fromkeys(case.multiples)
        if pending or proved is None:
            reason = f"its sizes that vary make more than {_MOST_CASES} cases" if pending else "no size fits it"
            return Proof(
                "undecided", self._size, f"{reason}; give the inputs fixed sizes, or name those that are equal"
            )
        notes = [f"it holds where {x}; for other sizes a graph stops with an error" for x in assumed]
        reason = f"the {self._size} ranks compute" if self._size > 1 else "the rank computes"
        reason += " what the one-rank graph does, for all inputs and weights, over the real numbers"
        return Proof("proved", self._size, reason, notes=(*notes, *_casts(proved)), _splits=_splits_of(proved))

    def _decide(self, problem: Problem) -> Attempt | list[Case] | Proof:
        """An attempt that proves the case, cases to prove in its place, or the verdict."""
        choices = self._choices = Choices(self._choices)
        best, searched, witness = None, None, None
        ways = sorted(_ways(problem), key=lambda way: way != self._way)
        # Looking for other places of the ranks' arrays is slow, so every way is tried without that first.
        for way, with_arrays in [*((way, False) for way in ways), *((way, True) for way in ways)]:
            if with_arrays and not (best and best.blame and any(self._other_choices(best, choices, True))):
                break
            if searched and way.depth is Depth.MULTIPLIED_OUT and self._nodes > _SMALL:
                break  # a clear mistake makes every later formula of a large graph grow
            failure = self._attempt(problem, way, choices, with_arrays)
            attempt = failure.attempt
            if attempt.proved:
                self._way = way
                return attempt
            if attempt.stuck and isinstance(error := attempt.stuck.error, Undecidable):
                must_agree = isinstance(error, Mismatch) and attempt.stuck.rank == REFERENCE
                if (cases := problem.case.split(*error.sides, must_agree=must_agree)) is not None:
                    return cases
            if attempt.stuck and problem.case.values and _never_runs(attempt.stuck):
                return []
            best = failure if best is None or _tells_more(failure, best) else best
            is_clear = best is not searched and best.blame is not None and best.blame.mistake in _CLEAR
            is_alike = way.depth is not Depth.FUSED or not problem.used_differently
            if (self._nodes > _SMALL or is_alike) and is_clear:
                searched, witness = best, self._witness(best)
                if witness:
                    break
        assert best is not None
        ends_at_a_size = best.attempt.stuck and isinstance(best.attempt.stuck.error, Undecidable)
        if ends_at_a_size and (refutation := self._refutation_at_small_sizes(problem)) is not None:
            return refutation
        return self._verdict(best, witness if best is searched else self._witness(best))

    def _refutation_at_small_sizes(self, problem: Problem) -> Proof | None:
        """Formulas that end at a size that varies may go on, and part, once it is a number."""
        case = next(small_sizes(problem))
        try:
            outcome = None if case is problem.case else self._decide(Problem(self._claim, case))
        except (NeverRuns, GeError):
            return None
        return outcome if isinstance(outcome, Proof) and outcome.verdict == "refuted" else None

    def _attempt(self, problem: Problem, way: Way, choices: Choices, with_arrays: bool) -> _Failure:
        """An attempt, after other choices near each failure were tried for as long as one got further."""
        best, tries = self._examined(problem, way, choices), self._retries
        improved = True
        while improved and best.blame is not None:
            improved = False
            for site, number in self._other_choices(best, choices, with_arrays):
                if tries <= 0:
                    return best
                before, choices.taken[site] = choices.taken.get(site, 0), number
                other = self._examined(problem, way, choices)
                if other.attempt.proved or other.progress[0] > best.progress[0] or _is_nearer(other, best):
                    best, improved = other, True
                    break
                tries, choices.taken[site] = tries - 1, before
        return best

    def _examined(self, problem: Problem, way: Way, choices: Choices) -> _Failure:
        attempt = Attempt(problem, *way, self._catalogue, choices)
        if attempt.stuck or not attempt.wrong:
            return _Failure(attempt, None, None)
        examiner = Examiner(attempt)
        return _Failure(attempt, examiner.blame(), examiner)

    @staticmethod
    def _other_choices(failure: _Failure, choices: Choices, with_arrays: bool) -> Iterator[tuple[object, int]]:
        assert failure.blame is not None
        near = [site for site in suspects(failure.blame.held) if with_arrays or not isinstance(site, WeightSite)]
        outputs = [site for site in choices.sites if isinstance(site, tuple) and site[:1] == ("output",)]
        for site in dict.fromkeys([*near, *outputs]):
            for number in range(32) if site in choices.sites else ():
                if choices.option(site, number) is None:
                    break
                if number != choices.taken.get(site, 0):
                    yield site, number

    def _witness(self, failure: _Failure) -> str | None:
        """None too where not all the ranks' constants were placed, since their rounding is then not known."""
        attempt = failure.attempt
        if attempt.stuck is not None:
            fails = isinstance(attempt.stuck.error, OutOfRange)
            return find_witness(attempt, self._catalogue, failures_only=True) if fails else None
        if _found_nowhere(attempt):
            return None
        small = self._witness_with_fewer_tokens(failure) if is_too_large(attempt) else None
        return small or find_witness(attempt, self._catalogue)

    def _witness_with_fewer_tokens(self, failure: _Failure) -> str | None:
        """It counts only if the smaller graphs make the same mistake at the same node."""
        if failure.blame is None or (claim := shrunken(self._claim)) is None:
            return None
        way = Way(failure.attempt.algebra.depth, failure.attempt.routes is not None)
        small = self._examined(Problem(claim, failure.attempt.problem.case), way, Choices(self._choices))
        found = [x and (x.held.rank, x.held.at.name, x.mistake) for x in (small.blame, failure.blame)]
        witness = find_witness(small.attempt, self._catalogue) if found[0] == found[1] else None
        return witness and f"{witness}, with the input cut down to {claim.reference.inputs[0].outputs[0].type}"

    def _verdict(self, failure: _Failure, witness: str | None) -> Proof:
        attempt, blame, examiner = failure
        where = _where(attempt.problem.case)
        if attempt.stuck is not None:
            return self._stuck(attempt.stuck, witness, where)
        assert blame is not None and examiner is not None
        if (stray := _found_nowhere(attempt)) is not None:
            reason = (
                f"{stray.at.label} on rank {stray.rank} is found nowhere in the one-rank graph's constants. Cut both "
                "from one array or one Weight, and give a weight without elements the same name on both sides."
            )
            return Proof("undecided", self._size, reason, Culprit.of(stray.at, stray.rank))
        held = blame.held
        node = Culprit.of(held.at, held.rank, _operands(held, examiner.holdings))
        proof = Proof("refuted", self._size, f"{held.at.label} {blame.text}", node, _splits=_splits_of(attempt))
        if witness:
            return replace(proof, kind=blame.mistake.value, evidence=witness)
        reason = (
            f"{held.at.label} is where the formulas part{where}, but no run showed an output that differs: a later "
            f"operator may absorb it, the two may be equal by a law that the proof lacks, or the graphs are too "
            f"large to run. If it is a mistake, the node {blame.text}"
        )
        return replace(proof, verdict="undecided", reason=reason)

    def _stuck(self, stuck: Stuck, witness: str | None, where: str) -> Proof:
        side = "in the one-rank graph" if stuck.rank == REFERENCE else f"on rank {stuck.rank}"
        node = Culprit.of(stuck.node, stuck.rank)
        if witness:
            reason = f"{stuck.node.label} fails {side}: {stuck.error}. Clamp the indices, and mask the rows of those."
            return Proof("refuted", self._size, reason, node, Mistake.WRONG_OFFSET.value, witness)
        return Proof("undecided", self._size, f"{stuck.node.label} {side}{where}: {stuck.error}", node)


def _tells_more(deeper: _Failure, best: _Failure) -> bool:
    """Whether a more thorough attempt got further. One that then can't tell the kind of mistake has lost the trail."""
    has_lost_it = best.blame and deeper.blame and deeper.blame.mistake is Mistake.OTHER
    if has_lost_it and best.blame and best.blame.mistake not in (Mistake.OTHER, Mistake.WRONG_AXIS):
        return False
    return deeper.progress > best.progress


def _is_nearer(a: _Failure, b: _Failure) -> bool:
    return a.blame is not None and a.progress[0] == b.progress[0] and a.attempt.distance < b.attempt.distance


def _where(case: Case) -> str:
    values = [f"{symbol.name} = {value}" for symbol, value in case.values.items() if symbol.name != str(value)]
    return f" (for {', '.join(values[-3:])})" if values else ""


def _found_nowhere(attempt: Attempt) -> Held | None:
    """A rank's constant that goes into a wrong result, and that is no part of the one-rank graph's."""
    starts = (x for x in ancestors(wrong.held for wrong in attempt.wrong) if not x.sources)
    return next(
        (x for x in starts if any(a.foreign and a.key[0] == "nowhere" for t in x.tensor.terms for a, _ in t.factors)),
        None,
    )


def _operands(held: Held, holdings: Holdings) -> tuple[Operand, ...]:
    """Those of the user's node, of which the wrong call may be a part."""
    inner = [x for x in _parts_of(held) for x in x.sources if x.at is not held.at]
    if held.group is not None:
        own = list({x.rank: x for x in reversed(inner)}.values())[::-1][:4]
        return tuple(Operand("x", str(x.type), holdings.describe(x)) for x in own if x.tensor.blocks)
    ports = {value: port_name(*port) for port, value in zip(held.at.input_ports(), held.at.inputs, strict=False)}
    found = {}
    for x in inner:
        name = next((name for value, name in ports.items() if value and value.type is x.type), None)
        if x.tensor.blocks and (name or len(_parts_of(held)) == 1):
            found[x] = Operand(name or "x", str(x.type), holdings.describe(x))
    return tuple(found.values())[:6]


def _parts_of(held: Held) -> list[Held]:
    found = [held]
    for own in found:
        found += [x for x in own.sources if x.at is held.at and x not in found]
    return found


def _splits_of(attempt: Attempt) -> functools._lru_cache_wrapper[dict[str, str]]:
    @functools.cache
    def holdings() -> Holdings:
        return Examiner(attempt).holdings

    @functools.cache
    def splits(rank: int) -> dict[str, str]:
        walker = attempt.ranks[rank]
        own = set(walker.graph.nodes)
        values = {value: held for value, held in walker.values.items() if value.node in own}
        values |= {node.outputs[0]: held for node, held in walker.buffers.items()}
        return {x.name: holdings().label(held) for x, held in values.items() if isinstance(held.formula, Tensor)}

    return splits


def _casts(attempt: Attempt) -> Iterator[str]:
    """A note for each line whose Cast only one side makes."""

    def kind(node: Node) -> tuple[object, ...]:
        return node.inputs[0].type.dtype, node.outputs[0].type.dtype  # type: ignore[union-attr]

    def casts(rank: int) -> list[Node]:
        found = [node for node in attempt.problem.live[rank] if node.op_type == "Cast"]
        return [node for node in found if len(set(kind(node))) > 1 and set(kind(node)) <= FLOATING]

    whole, own = casts(REFERENCE), [node for rank in range(len(attempt.ranks)) for node in casts(rank)]
    most: Counter[tuple[object, ...]] = Counter()
    for rank in range(len(attempt.ranks)):
        most |= Counter(map(kind, casts(rank)))
    expected, lines = Counter(map(kind, whole)), [{node.source for node in side} for side in (whole, own)]
    everywhere = Counter(map(kind, own))
    sides: list[tuple[str, list[Node], Counter[tuple[object, ...]], set[Source | None]]] = [
        ("the ranks", own, most - expected, lines[0]),
        ("the one-rank graph", whole, expected - everywhere, lines[1]),
    ]
    for side, nodes, surplus, others in sides:
        alone = [node for node in nodes if kind(node) in surplus]
        alone = [node for node in alone if node.source not in others] or alone[:1]
        for node in list({node.source: node for node in reversed(alone)}.values())[::-1][:3]:
            source, target = map(dtype_name, kind(node))  # type: ignore[arg-type]
            yield f"{node.label} casts {source} to {target} in {side} only, so the two round differently"
