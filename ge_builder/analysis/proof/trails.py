"""Read a rank's values backwards: what they are made of, and which calls made them so."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ge_builder.analysis.proof.atoms import Atom
from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.landmarks import Amount, amounts, by_factors, nearly
from ge_builder.analysis.proof.lookups import PICKS
from ge_builder.analysis.proof.tensors import coalesced, count, regrouped
from ge_builder.analysis.proof.terms import Factors, Terms, Unsupported, stretched
from ge_builder.analysis.proof.values import Held
from ge_builder.ir.polynomial import Undecidable


def back_from(held: Held, follows: Callable[[Held], bool], most: float = float("inf")) -> Iterator[Held]:
    """`held`, and what is reached from it through operands for which `follows` holds, the nearest first."""
    found, seen = [held], {held}
    for own in found:
        yield own
        fresh = [x for x in dict.fromkeys(own.sources) if x not in seen and len(found) < most and follows(x)]
        seen.update(fresh)
        found += fresh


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
    return kinds_of(held) <= {factors for x in held.sources for factors in kinds_of(x)} | {()}


def has_padding(held: Held) -> bool:
    return any(x.call and x.call.name.startswith("Pad") for x in back_from(held, is_linear, 40)) or any(
        len(x.tensor.blocks) > 1 and not all(block.terms for block in x.tensor.blocks) for x in moves_before(held)
    )


def moves_before(held: Held) -> Iterator[Held]:
    """The calls that only moved a value's elements about since it was computed, the latest first."""
    while held.sources and (
        (held.group and not held.group[0])
        or (held.call and held.call.found and (held.call.found.rule.copies or held.call.found.rule.reshapes))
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


def is_scrambled(held: Held) -> bool:
    """Whether some axis does not run evenly through the coordinates of one atom."""
    try:
        tensor, axes = regrouped(held.tensor, shape_of(held.type))
        tensor = coalesced(tensor)
    except (Undecidable, Unsupported):
        return False
    if len(tensor.blocks) > 1 and len({tuple(by_factors(block.terms)) for block in tensor.blocks}) == 1:
        return True
    return any(
        any(term.steps[k])
        and any(term.steps[k + 1])
        and term.steps[k] != stretched(term.steps[k + 1], count(tensor.digits[k + 1 : k + 2]))
        for term in tensor.terms
        for axis in axes
        for k in axis[:-1]
    )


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
    for factors, own in after.items():
        old = before.get(factors, None if held.sources or not factors else Amount(1, 1.0))
        if old is not None and old.coefficient and not nearly(own.coefficient, old.coefficient):
            yield own.coefficient / old.coefficient, factors


def suspects(held: Held, most: int = 32) -> list[object]:
    """The sites of the choices that went into a value, the nearest first."""
    return list(dict.fromkeys(x.site for x in back_from(held, lambda _: True, most) if x.site is not None))
