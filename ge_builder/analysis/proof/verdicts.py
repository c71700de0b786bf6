"""From attempts to a `Proof`: the verdict's words, the wrong node's operands and the notes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ge_builder._source import Source
from ge_builder.analysis.proof.attempt import Attempt, Stuck
from ge_builder.analysis.proof.blame import Blame, Examiner
from ge_builder.analysis.proof.cases import Case
from ge_builder.analysis.proof.holdings import Holdings
from ge_builder.analysis.proof.landmarks import ancestors
from ge_builder.analysis.proof.mistakes import Mistake
from ge_builder.analysis.proof.problem import REFERENCE
from ge_builder.analysis.proof.report import Culprit, Operand, Proof
from ge_builder.analysis.proof.values import Held
from ge_builder.ir import Node
from ge_builder.ir.dtypes import FLOATING, dtype_name
from ge_builder.ops.inference.infer import port_name


class Failure(NamedTuple):
    """An attempt, with the first wrong node if it has one."""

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


def proved(attempt: Attempt, assumed: Iterable[str]) -> Proof:
    """`assumed` says what the sizes were taken to be multiples of."""
    size = len(attempt.ranks)
    notes = [f"it holds where {x}; for other sizes a graph stops with an error" for x in assumed]
    reason = f"the {size} ranks compute" if size > 1 else "the rank computes"
    reason += " what the one-rank graph does, for all inputs and weights, over the real numbers"
    return Proof("proved", size, reason, notes=(*notes, *_casts(attempt)), _splits=splits_of(attempt))


def not_proved(failure: Failure, witness: str | None) -> Proof:
    attempt, blame, examiner = failure
    size, where = len(attempt.ranks), in_case(attempt.problem.case)
    if attempt.stuck is not None:
        return _stuck(attempt.stuck, size, witness, where)
    assert blame is not None and examiner is not None
    if (stray := found_nowhere(attempt)) is not None:
        reason = (
            f"{stray.at.label} on rank {stray.rank} is found nowhere in the one-rank graph's constants. Cut both "
            "from one array or one Weight, and give a weight without elements the same name on both sides."
        )
        return Proof("undecided", size, reason, Culprit.of(stray.at, stray.rank))
    held = blame.held
    node = Culprit.of(held.at, held.rank, _operands(held, examiner.holdings))
    proof = Proof("refuted", size, f"{held.at.label} {blame.text}", node, _splits=splits_of(attempt))
    if witness:
        return replace(proof, kind=blame.mistake.value, evidence=witness)
    reason = (
        f"{held.at.label} is where the formulas part{where}, but no run showed an output that differs: a later "
        f"operator may absorb it, the two may be equal by a law that the proof lacks, or the graphs are too "
        f"large to run in time. If it is a mistake, the node {blame.text}"
    )
    return replace(proof, verdict="undecided", reason=reason)


def _stuck(stuck: Stuck, size: int, witness: str | None, where: str) -> Proof:
    side = "in the one-rank graph" if stuck.rank == REFERENCE else f"on rank {stuck.rank}"
    node = Culprit.of(stuck.node, stuck.rank)
    if witness:
        reason = f"{stuck.node.label} fails {side}: {stuck.error}. Clamp the indices, and mask the rows of those."
        return Proof("refuted", size, reason, node, Mistake.WRONG_OFFSET.value, witness)
    return Proof("undecided", size, f"{stuck.node.label} {side}{where}: {stuck.error}", node)


def in_case(case: Case) -> str:
    values = [f"{symbol.name} = {value}" for symbol, value in case.values.items() if symbol.name != str(value)]
    return f" (for {', '.join(values[-3:])})" if values else ""


def found_nowhere(attempt: Attempt) -> Held | None:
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


def splits_of(attempt: Attempt) -> functools._lru_cache_wrapper[dict[str, str]]:
    @functools.cache
    def holdings() -> Holdings:
        return Examiner(attempt).holdings

    @functools.cache
    def splits(rank: int) -> dict[str, str]:
        walker = attempt.ranks[rank]
        own = set(walker.graph.nodes)
        values = {value: held for value, held in walker.values.items() if value.node in own}
        values |= {node.outputs[0]: held for node, held in walker.buffers.items()}
        return {x.name: holdings().label(held) for x, held in values.items() if held.is_plain}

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
