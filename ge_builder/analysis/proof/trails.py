"""Read a rank's values backwards: what they are made of, and which calls made them so."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from ge_builder.analysis.proof.atoms import PICKS, Atom
from ge_builder.analysis.proof.landmarks import Amount, Landmarks, amounts, by_factors
from ge_builder.analysis.proof.segments import Rows
from ge_builder.analysis.proof.tensors import Tensor, count, joined
from ge_builder.analysis.proof.terms import Factors, Terms, Unsupported
from ge_builder.analysis.proof.values import Held
from ge_builder.ir.polynomial import Undecidable
from ge_builder.ops.indexing.factors import Role


def back_from(held: Held, follows: Callable[[Held], bool], most: float = float("inf")) -> Iterator[Held]:
    """`held`, and what is reached from it through operands for which `follows` holds, the nearest first."""
    found, seen = [held], {held}
    for own in found:
        yield own
        fresh = [x for x in dict.fromkeys(own.sources) if x not in seen and len(found) < most and follows(x)]
        seen.update(fresh)
        found += fresh


def reveal_routed_rows(ends: Iterable[Held]) -> None:
    """Give rows that are sorted by expert a formula, their segments one after another, so that trails lead through."""
    seen = set(pending := list(ends))
    while pending:
        held = pending.pop()
        if isinstance(rows := held.sorted, Rows) and not isinstance(held.formula, Tensor):
            with contextlib.suppress(Undecidable, Unsupported):
                held.formula = joined([(x.data, count(x.data.digits)) for x in rows.segments], 1, 1)
        pending += (fresh := {x for x in held.operands if x is not None and x not in seen})
        seen |= fresh


def onward(held: Held, among: Sequence[Held], follows: Callable[[Held], bool]) -> list[Held]:
    """`held`, and those values `among` others that it goes into through values for which `follows` holds."""
    found = {held: None}
    for own in sorted((x for x in among if x.order > held.order), key=lambda x: x.order):
        if any(x in found for x in own.sources) and follows(own):
            found[own] = None
    return list(found)


def calls_like(held: Held, landmarks: Landmarks) -> Iterator[Held]:
    """The one-rank graph's calls of the same operator on the same kinds of product."""
    own = [kinds_of(x) for x in held.sources]
    calls = (x for x in landmarks.values if x.call and held.call and x.call.name == held.call.name)
    return (x for x in calls if [kinds_of(y) for y in x.sources] == own)


def call_like(held: Held, landmarks: Landmarks) -> Held | None:
    return next(calls_like(held, landmarks), None)


def atoms_within(sums: Sequence[Terms], *, through_sums: bool = False) -> set[Atom]:
    """The atoms of these sums, and those inside the foreign ones or, instead, inside those that are sums."""
    found = {atom for terms in sums for term in terms for atom, _ in term.factors}
    pending = list(found)
    while pending:
        atom = pending.pop()
        if atom.key[0] == PICKS and atom.key[1] not in found:
            found.add(atom.key[1])
            pending.append(atom.key[1])
        if atom.key == ("sum",) and len(found) < 64 if through_sums else atom.foreign:
            pending += (fresh := atom.parts() - found)
            found |= fresh
    return found


def kinds_of(held: Held) -> set[Factors]:
    """The kinds of product that a value sums."""
    return {term.factors for term in held.tensor.terms}


def atoms_of(held: Held) -> set[Atom]:
    return {atom for term in held.tensor.terms for atom, _ in term.factors}


def has_kind(held: Held, factors: Factors) -> bool:
    return any(term.factors == factors for term in held.tensor.terms)


def holds_gathered(held: Held) -> bool:
    return any(atom.key[0] == PICKS for atom in atoms_of(held))


def is_linear(held: Held) -> bool:
    """Whether it only moves, adds and scales its operands."""
    if held.call is not None and held.call.name in ("Add", "Sub"):  # a long sum among its operands may become an atom
        return True
    return kinds_of(held) <= {factors for x in held.sources for factors in kinds_of(x)} | {()}


def multiplies(held: Held) -> bool:
    """Whether it is a product that sums over an axis of several operands, as one with a matrix of weights is."""
    return len(held.sources) > 1 and (held.sorted is not None or bool(held.call and held.call.reduced()))


def drops_elements(held: Held) -> bool:
    return bool(held.call and held.call.found and Role.DROPPED in held.call.found.roles.values())


def selects(held: Held) -> bool:
    """Whether it is some of its operand's elements, as a slice or one output of a split is."""
    if _gathers_by_constants(held):
        return 0 <= held.type.size < held.sources[0].type.size
    return drops_elements(held) or held.at.op_type in ("Split", "SplitV", "Unpack")


def _gathers_by_constants(held: Held) -> bool:
    indices = held.operands[1] if held.call and held.call.name == "GatherV2" and held.sources else None
    return indices is not None and indices.array is not None


def has_padding(held: Held, *, multiplied: bool = False) -> bool:
    """Whether zeros were put beside its elements; with `multiplied`, also before a product."""
    near = list(back_from(held, lambda x: is_linear(x) or (multiplied and multiplies(x)), 40))
    moves = [y for x in (near if multiplied else [held]) for y in moves_before(x)]
    moves += [y for x in near if multiplied for y in x.sources if y.at.is_start]
    return any(x.call and x.call.name.startswith("Pad") for x in near) or any(
        len(x.tensor.blocks) > 1 and not all(block.terms for block in x.tensor.blocks) for x in moves
    )


def is_made_of_padding(held: Held) -> bool:
    """Whether what only a rank computes in it comes from padded rows: from weights alone, and from no input."""
    strange = [x for x in held.tensor.blocks if any(atom.foreign for term in x.terms for atom, _ in term.factors)]
    seen = set(pending := [atom for block in strange for term in block.terms for atom, _ in term.factors])
    while pending:
        atom = pending.pop()
        if atom.key[0] in ("input", PICKS):
            return False
        pending += (fresh := atom.parts() - seen)
        seen |= fresh
    before = back_from(held, lambda _: True)
    return bool(strange) and any(len({not y.terms for y in x.tensor.blocks}) > 1 for x in before if x.sources)


def lacks_terms_in_places(held: Held) -> bool:
    """Whether some elements are sums of fewer kinds than the others because an operand was padded."""
    if len({frozenset(by_factors(block.terms)) for block in held.tensor.blocks}) < 2:
        return False
    return any(not block.terms for x in back_from(held, lambda _: True, 16) for block in x.tensor.blocks)


def moves_before(held: Held) -> Iterator[Held]:
    """The calls that only moved a value's elements about since it was computed, the latest first."""
    while held.sources and (
        (held.group and not held.group[0])
        or (held.call and held.call.found and (held.call.found.rule.copies or held.call.found.rule.reshapes))
        or _gathers_by_constants(held)
    ):
        yield held
        held = next((x for x in held.sources if x.rank == held.rank), held.sources[0])


def last_step(held: Held) -> Held:
    """The latest call that changed a value's formula."""
    while (
        len(held.sources) == 1
        and held.sources[0].tensor is held.tensor
        and held.sources[0].sources
        and held.call
        and held.call.name in ("Cast", "Identity")
    ):
        held = held.sources[0]
    return held


def of_both_signs(terms: Terms) -> set[Factors]:
    """The kinds of product that a sum both adds and subtracts, as a value less its mean does."""
    return {x.factors for x in terms if x.coefficient > 0} & {x.factors for x in terms if x.coefficient < 0}


def scalings_in(held: Held) -> Iterator[tuple[float, Factors]]:
    """Each number that a call multiplies a kind of product by, with that kind. A weight may be scaled too."""
    if not held.tensor.blocks:
        return
    before = {
        k: x
        for source in reversed(held.sources)
        for block in source.tensor.blocks
        for k, x in amounts(block.terms).items()
    }
    after = {k: x for block in held.tensor.blocks[:16] for k, x in amounts(block.terms).items()}
    centred = {k for x in (held, *held.sources) for block in x.tensor.blocks[:16] for k in of_both_signs(block.terms)}
    for factors, own in after.items():
        old = before.get(factors, None if held.sources or not factors else Amount(1, 1.0))
        if old is not None and old.coefficient and factors not in centred and not own.is_as_large(old):
            yield own.coefficient / old.coefficient, factors


def suspects(held: Held, most: int = 32) -> list[object]:
    """The sites of the choices that went into a value, the nearest first."""
    return list(dict.fromkeys(x.site for x in back_from(held, lambda _: True, most) if x.site is not None))
