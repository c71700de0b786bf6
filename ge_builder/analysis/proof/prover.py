"""The proof, from graphs to a verdict: each case of the sizes, at growing depth, with the choices that get furthest."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ge_builder.analysis.cross_rank.checker import check_graphs, groups_in_use
from ge_builder.analysis.proof import PROOF_TIMEOUT
from ge_builder.analysis.proof.algebra import Depth
from ge_builder.analysis.proof.attempt import Attempt, Stuck
from ge_builder.analysis.proof.blame import Examiner
from ge_builder.analysis.proof.calls import Mismatch
from ge_builder.analysis.proof.cases import Case
from ge_builder.analysis.proof.choices import Choices, WeightSite
from ge_builder.analysis.proof.lookups import OutOfRange
from ge_builder.analysis.proof.mistakes import Mistake
from ge_builder.analysis.proof.problem import REFERENCE, Claim, NeverRuns, Problem
from ge_builder.analysis.proof.repeats import shortened
from ge_builder.analysis.proof.report import Proof
from ge_builder.analysis.proof.routing import SORTS
from ge_builder.analysis.proof.shrinking import shrunken
from ge_builder.analysis.proof.tensors import PastTheEnd
from ge_builder.analysis.proof.thinning import thinned
from ge_builder.analysis.proof.trails import suspects
from ge_builder.analysis.proof.verdicts import Failure, found_nowhere, in_case, not_proved, proved, splits_of
from ge_builder.analysis.proof.weights import Catalogue
from ge_builder.analysis.proof.witness import Sign, find_witness, is_too_large, small_sizes
from ge_builder.error import GeError, InvalidValueError, OutOfRangeError, ShapeError
from ge_builder.ir import Graph
from ge_builder.ir.polynomial import Undecidable
from ge_builder.ops.inference.infer import apply_rule, input_types
from ge_builder.ops.registry import op_for

_MOST_CASES = 256
_BOUNDED = {"Slice", "Gather", "GatherV2"}
"""The operators that stop with an error where they would read outside an axis."""
_MOST_NODES_RETRIED = 6000
"""Other choices are tried until those that did not help have gone through this many nodes."""
_MOST_NODES_RUN = 200_000
"""No run can show a mistake in larger graphs, so naming it in a few of their layers is all that can be done."""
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


def prove_graphs(
    reference: Graph,
    ranks: Sequence[Graph],
    groups: Mapping[str, Sequence[int]] | None,
    sharded: Mapping[int, int],
    split_inputs: Mapping[int, int],
    timeout: float = PROOF_TIMEOUT,
) -> Proof:
    with (
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):  # the graphs gave theirs when they were built
        claim = Claim(reference, ranks, {}, sharded, split_inputs, time.monotonic() + timeout)
        proof = _by_repeated_layers(claim, groups)
        return _decided(claim, groups, Catalogue()) if proof is None else proof


def _by_repeated_layers(claim: Claim, groups: Mapping[str, Sequence[int]] | None) -> Proof | None:
    """None unless a shorter claim, which implies this one, is proved or shows all that can be shown."""
    if (short := shortened(claim)) is None:
        return None
    _require_comparable(claim)
    proof = _decided(short.claim, groups, catalogue := Catalogue())
    if proof._is_final:
        return replace(proof, _splits=None)
    if not (proof.ok and short.weights <= {x.key for x in catalogue.unknown}):
        return None
    whole = functools.cache(
        lambda: _decided(replace(claim, deadline=time.monotonic() + PROOF_TIMEOUT), groups, Catalogue())
    )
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
    """Whether the one-rank graph's node reads past the end of a table, or breaks its shape rule, in this case."""
    if stuck.rank == REFERENCE and isinstance(stuck.error, PastTheEnd) and stuck.node.op_type in _BOUNDED:
        return True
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
        pending, first = [Case()], None
        assumed: dict[str, None] = {}
        quickest = math.inf
        for _ in range(_MOST_CASES):
            if not pending:
                break
            case, started = pending.pop(), time.monotonic()
            if first is not None and started + quickest * (len(pending) + 1) / 2 > self._claim.deadline:
                reason = (
                    f"its sizes that vary leave {len(pending) + 1} cases of {quickest:.2g} s or more each, too many "
                    "for the proof's timeout; raise that, or give the inputs fixed sizes"
                )
                return Proof("undecided", self._size, reason, _is_final=True)
            try:
                outcome = self._decide(Problem(self._claim, case))
            except NeverRuns:
                continue
            except GeError as error:
                return Proof("undecided", self._size, f"a graph's types don't fit{in_case(case)}: {error}")
            if isinstance(outcome, Proof):
                return outcome
            if isinstance(outcome, list):
                pending += outcome
            else:
                first, assumed = first or outcome, assumed | dict.fromkeys(case.multiples)
                quickest = min(quickest, time.monotonic() - started)
        if pending or first is None:
            reason = f"its sizes that vary make more than {_MOST_CASES} cases" if pending else "no size fits it"
            return Proof(
                "undecided", self._size, f"{reason}; give the inputs fixed sizes, or name those that are equal"
            )
        return proved(first, assumed)

    def _decide(self, problem: Problem) -> Attempt | list[Case] | Proof:
        """An attempt that proves the case, cases to prove in its place, or the verdict."""
        choices = self._choices = Choices(self._choices)
        best: Failure | None = None
        witness = functools.cache(self._witness)
        ways = sorted(_ways(problem), key=lambda way: way != self._way)
        # Looking for other places of the ranks' arrays is slow, so every way is tried without that first.
        for with_arrays, way in itertools.product((False, True), ways):
            if best is not None and not self._may_help(way, with_arrays, best):
                break
            if best is not None and way.depth is Depth.MULTIPLIED_OUT and self._is_miscut(best) and witness(best):
                break
            failure = self._examined(problem, way, choices)
            has_others = failure.blame and any(self._other_choices(failure, choices, with_arrays))
            # A run that differs does so for every part that an input or a variable may be.
            if has_others and (best is None or with_arrays or not witness(best)):
                failure = self._with_other_choices(failure, way, choices, with_arrays)
            if failure.attempt.proved:
                self._way = way
                return failure.attempt
            if (cases := _cases_instead(failure.attempt)) is not None:
                return cases
            best = failure if best is None or _tells_more(failure, best) else best
            if best is failure and (refutation := self._refutation_with_fewer_layers(best)) is not None:
                return refutation
            fuses_differently = way.depth is Depth.FUSED and problem.used_differently and self._nodes <= _SMALL
            may_cancel = best.blame is not None and best.blame.may_cancel and self._nodes <= _SMALL
            may_route = not way.routed and Way(way.depth, True) in ways and _is_at_routed_rows(best)
            if _is_clear(best) and not (fuses_differently or may_cancel or may_route) and witness(best):
                break
        assert best is not None
        ends_at_a_size = best.attempt.stuck and isinstance(best.attempt.stuck.error, Undecidable)
        if ends_at_a_size and (refutation := self._refutation_at_small_sizes(problem)) is not None:
            return refutation
        return replace(not_proved(best, witness(best)), _is_final=self._is_final(best))

    def _is_miscut(self, best: Failure) -> bool:
        """Multiplying out all the layers after a wrong part takes long, and names the same node."""
        return self._nodes > _SMALL and best.blame is not None and best.blame.mistake is Mistake.WRONG_OFFSET

    def _is_final(self, best: Failure) -> bool:
        return time.monotonic() > self._claim.deadline or (_is_clear(best) and self._claim.stands_for > _MOST_NODES_RUN)

    def _refutation_at_small_sizes(self, problem: Problem) -> Proof | None:
        """Formulas that end at a size that varies may go on, and part, once it is a number."""
        case = next(small_sizes(problem))
        try:
            outcome = None if case is problem.case else self._decide(Problem(self._claim, case))
        except (NeverRuns, GeError):
            return None
        return outcome if isinstance(outcome, Proof) and outcome.verdict == "refuted" else None

    def _may_help(self, way: Way, with_arrays: bool, best: Failure) -> bool:
        if self._is_final(best):
            return False
        if self._claim.seams and (with_arrays or (way.depth is Depth.MULTIPLIED_OUT and _is_clear(best))):
            return False  # the whole claim is tried next
        others = self._other_choices(best, self._choices, True) if with_arrays and best.blame else ()
        if with_arrays and not any(isinstance(site, WeightSite) for site, _ in others):
            return False
        # After a clear mistake, every later formula of a large graph would grow.
        return not (way.depth is Depth.MULTIPLIED_OUT and self._nodes > _SMALL and _is_clear(best))

    def _with_other_choices(self, best: Failure, way: Way, choices: Choices, with_arrays: bool) -> Failure:
        """Try other choices near each failure, for as long as one gets further."""
        problem, tries = best.attempt.problem, self._retries
        improved = True
        while improved and best.blame is not None:
            improved = False
            for site, number in self._other_choices(best, choices, with_arrays):
                if tries <= 0 or time.monotonic() > self._claim.deadline:
                    return best
                before, choices.taken[site] = choices.taken.get(site, 0), number
                other = self._examined(problem, way, choices)
                if other.attempt.proved or other.progress[0] > best.progress[0] or _is_nearer(other, best):
                    best, improved = other, True
                    break
                tries, choices.taken[site] = tries - 1, before
        return best

    def _examined(self, problem: Problem, way: Way, choices: Choices) -> Failure:
        attempt = Attempt(problem, *way, self._catalogue, choices)
        if attempt.stuck or not attempt.wrong:
            return Failure(attempt, None, None)
        examiner = Examiner(attempt)
        return Failure(attempt, examiner.blame(), examiner)

    @staticmethod
    def _other_choices(failure: Failure, choices: Choices, with_arrays: bool) -> Iterator[tuple[object, int]]:
        assert failure.blame is not None
        near = [*suspects(failure.blame.held), *suspects(failure.blame.noticed)]
        near = [site for site in near if with_arrays or not isinstance(site, WeightSite)]
        outputs = [site for site in choices.sites if isinstance(site, tuple) and site[:1] == ("output",)]
        for site in dict.fromkeys([*near, *outputs]):
            for number in range(32) if site in choices.sites else ():
                if choices.option(site, number) is None:
                    break
                if number != choices.taken.get(site, 0):
                    yield site, number

    def _witness(self, failure: Failure) -> str | None:
        """None too where not all the ranks' constants were placed, since their rounding is then not known."""
        attempt = failure.attempt
        if self._claim.seams:  # what differs at a seam may never reach an output
            return None
        if attempt.stuck is not None:
            fails = isinstance(attempt.stuck.error, OutOfRange)
            return find_witness(attempt, self._catalogue, Sign.FAILURE) if fails else None
        if found_nowhere(attempt):
            return None
        small = self._witness_with_fewer_tokens(failure) if is_too_large(attempt) else None
        return small or find_witness(attempt, self._catalogue)

    def _witness_with_fewer_tokens(self, failure: Failure) -> str | None:
        """It counts only if the smaller graphs make the same mistake at the same node."""
        problem = failure.attempt.problem
        way = Way(failure.attempt.algebra.depth, failure.attempt.routes is not None)
        for claim in shrunken(replace(self._claim, reference=problem.reference, ranks=problem.ranks)):
            with contextlib.suppress(GeError, NeverRuns):
                small = self._examined(Problem(claim, problem.case), way, Choices(self._choices))
                found = [x and (x.held.rank, x.held.at.name, x.mistake) for x in (small.blame, failure.blame)]
                if found[0] == found[1] and (witness := find_witness(small.attempt, self._catalogue, Sign.DIFFERENCE)):
                    first = small.attempt.problem.reference.inputs[0]
                    return f"{witness}, with the input cut down to {first.outputs[0].type}"
        return None

    def _refutation_with_fewer_layers(self, failure: Failure) -> Proof | None:
        attempt, is_large = failure.attempt, self._nodes > _SMALL or is_too_large(failure.attempt)
        if not is_large or failure.blame is None or self._claim.seams or found_nowhere(attempt):
            return None
        if (claim := thinned(attempt, failure.blame.held, self._catalogue.unknown)) is None:
            return None
        if (proof := _Prover(claim, Catalogue()).run()).verdict != "refuted":
            return None
        evidence = f"{proof.evidence}, and with the weights of distant layers at 0"
        return replace(proof, evidence=evidence, _splits=splits_of(attempt))


def _cases_instead(attempt: Attempt) -> list[Case] | None:
    """If the attempt ended at sizes that it could not compare: cases in which it may. None are left of one that
    the one-rank graph refuses."""
    if attempt.stuck is not None and attempt.problem.case.values and _never_runs(attempt.stuck):
        return []
    if attempt.stuck is None or not isinstance(error := attempt.stuck.error, Undecidable):
        return None
    must_agree = isinstance(error, Mismatch) and attempt.stuck.rank == REFERENCE
    return attempt.problem.case.split(*error.sides, must_agree=must_agree)


def _is_clear(failure: Failure) -> bool:
    return failure.blame is not None and failure.blame.mistake in _CLEAR


def _is_at_routed_rows(failure: Failure) -> bool:
    """Whether it showed at an operator for experts, through which only the laws of routed rows see."""
    is_routed = failure.attempt.routes is not None
    return not is_routed and failure.blame is not None and op_for(failure.blame.noticed.at).family == "moe"


def _tells_more(deeper: Failure, best: Failure) -> bool:
    """Whether a more thorough attempt got further. One that then can't tell the kind of mistake has lost the trail."""
    depths = best.attempt.algebra.depth, deeper.attempt.algebra.depth
    if depths == (Depth.FUSED, Depth.SPELT_OUT):  # while an operator is fused on one side, the other's steps look wrong
        return deeper.progress >= best.progress
    kinds = {x.blame and x.blame.mistake for x in (best, deeper)}
    if depths[0] is not depths[1] is Depth.MULTIPLIED_OUT and kinds == {Mistake.WRONG_OFFSET}:
        return False  # sums that are multiplied out show only later that their parts don't belong together
    has_lost_it = best.blame and deeper.blame and deeper.blame.mistake is Mistake.OTHER
    if has_lost_it and best.blame and best.blame.mistake not in (Mistake.OTHER, Mistake.WRONG_AXIS):
        return False
    return deeper.progress > best.progress


def _is_nearer(a: Failure, b: Failure) -> bool:
    return a.blame is not None and a.progress[0] == b.progress[0] and a.attempt.distance < b.attempt.distance
