"""What one call's index rule says about cuts: where a stripe goes, and how the call runs on parts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ge_builder.compiler.partition.layouts import Cut, Layout, Stripe, fixed
from ge_builder.ir import TensorType, sizes
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.polynomial import Number, exact_quotient, is_whole
from ge_builder.ops.base import Op
from ge_builder.ops.indexing.factors import Axis, Factoring, Piece, Role, factoring

MOST_STRIPES = 1024
REDUCED = frozenset({Role.SUM, Role.MAX, Role.MIN, Role.PROD, Role.INDEXED})
Cuts: TypeAlias = tuple[tuple[str, Cut], ...]
"""The cuts of one call, each with its factor."""


class Found(NamedTuple):
    """A stripe of one factor."""

    factor: str
    stripe: Stripe


class Coarser(NamedTuple):
    """The units lie across several factors. Seen as [outer, units, rest], the middle ones would lie in one."""

    outer: int
    units: int


@dataclass(frozen=True, slots=True, eq=False)
class Way:
    """A call on parts: the layout that it needs of each operand, and gives each result."""

    cuts: Cuts
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    reduction: Role | None
    """How the ranks' results combine, if each is only a term."""

    @property
    def levels(self) -> tuple[Number, ...]:
        return max((cut.levels for _, cut in self.cuts), key=len)


class Rule:
    """A `Factoring` with its answers remembered, for all calls of one signature. A port is an operand or a result."""

    def __init__(self, found: Factoring) -> None:
        self.found, self.roles = found, dict(found.roles)
        self.ports = [axes or () for axes in (*found.operands, *found.results)]
        self.operands = len(found.operands)
        self.sizes = {factor: sizes.number_of(size) for factor, size in found.sizes.items()}
        self.normalised: set[str] = set()
        """Whole factors that `decompose` would let through, at the price of one small reduction."""
        kept = {factor for axes in found.results for factor in factors_of(axes)}
        for factor, role in found.roles.items():
            if (role is Role.INDEXED and (factor in kept or found.sizes[factor] < 0)) or self.sizes[factor] == -1:
                self.roles[factor] = Role.WHOLE
        self._located: dict[Hashable, Found | Coarser | None] = {}
        self._spread: dict[Hashable, list[tuple[int, int, Stripe]] | None] = {}
        self._ways: dict[Cuts, Way | None] = {}

    def is_whole(self, factor: str) -> bool:
        return self.roles[factor] is Role.WHOLE and factor not in self.normalised

    def locate(self, port: int, axis: int, stripe: Stripe, units: Number) -> Found | Coarser | None:
        """The factor that a stripe of a port's axis lies in; None if the call needs it whole."""
        key = port, axis, stripe, units
        if key not in self._located:
            found = self._locate(self.ports[port][axis], stripe, units) if self.ports[port] else None
            is_barred = isinstance(found, Found) and (self.is_whole(found.factor) or not self.spread(found, units))
            self._located[key] = None if is_barred else found
        return self._located[key]

    def _locate(self, axis: Axis, stripe: Stripe, units: Number) -> Found | Coarser | None:
        if any(self.found.sizes[factor] < 0 for factor in factors_of([axis])):
            return self._locate_in_varying(axis[0], stripe, units) if len(axis) == 1 else None
        if not (isinstance(units, int) and isinstance(stripe.width, int) and stripe.repeats == 1):
            return None
        start = stripe.start
        for piece in axis:
            if start < (size := self.found.size((piece,))):
                fits = start + units * stripe.width <= size
                return self._locate_in_piece(piece, start, stripe.width, units) if fits else None
            start -= size
        return None

    def _locate_in_piece(self, piece: Piece, start: int, width: int, units: int) -> Found | Coarser | None:
        stride, span = self.found.size((piece,)), units * width
        for factor in piece:
            stride //= self.found.sizes[factor]
            if start % stride + span <= stride:  # it lies within one index of this factor
                start %= stride
            elif start % stride or span % stride:
                return None
            elif width % stride == 0:
                return Found(factor, Stripe(start // stride, width // stride))
            else:
                return self._coarser(factor, span // stride, units)
        return None

    def _coarser(self, factor: str, covered: int, units: int) -> Coarser | None:
        if not self.is_whole(factor) and (common := math.gcd(covered, units)) > 1:
            return Coarser(1, common)
        return Coarser(covered, units // covered) if units % covered == 0 and units > covered else None

    def _locate_in_varying(self, piece: Piece, stripe: Stripe, units: Number) -> Found | Coarser | None:
        repeats = stripe.repeats
        for position, factor in enumerate(piece):
            if (left := _quotient(repeats, size := self.sizes[factor])) is not None:
                repeats = left
                continue
            if (width := _quotient(stripe.width, self._product(piece[position + 1 :]))) is not None:
                if isinstance(size, int):  # `spread` finds the other repeats
                    return Found(factor, Stripe(0, width)) if repeats == 1 else None
                return Found(factor, Stripe(0, width, repeats))
            covered = _quotient(size, repeats)
            return (
                self._coarser(factor, covered, units) if isinstance(covered, int) and isinstance(units, int) else None
            )
        return None

    def _product(self, factors: Sequence[str]) -> Number:
        return sizes.number_of(self.found.size((tuple(factors),)))

    def spread(self, found: Found, units: Number) -> list[tuple[int, int, Stripe]] | None:
        """The port, the axis and the stripe of each place that a factor's stripe is seen; None if one has no form."""
        key = found, units
        if key not in self._spread:
            seen = [
                (port, k, self._stripes(axis, piece, found, units))
                for port, axes in enumerate(self.ports)
                for k, axis in enumerate(axes)
                for piece, factors in enumerate(axis)
                if found.factor in factors
            ]
            listed = [(port, k, stripe) for port, k, stripes in seen for stripe in stripes]
            self._spread[key] = listed if all(stripes for *_, stripes in seen) else None
        return self._spread[key]

    def _stripes(self, axis: Axis, piece: int, found: Found, units: Number) -> list[Stripe]:
        factor, (start, width, repeats) = found
        position = axis[piece].index(factor)
        outer, inner = self._product(axis[piece][:position]), self._product(axis[piece][position + 1 :])
        if any(self.found.sizes[other] < 0 for other in factors_of([axis])):
            fills = len(axis) == 1 and repeats * units * width == self.sizes[factor] and -1 not in (outer, inner)
            return [Stripe(0, width * inner, repeats * outer)] * fills
        if fixed(outer) > MOST_STRIPES:
            return []
        first, period = self.found.size(axis[:piece]) + start * fixed(inner), fixed(self.sizes[factor] * inner)
        return [Stripe(first + k * period, width * inner) for k in range(fixed(outer) if inner else 0)]

    def way(self, cuts: Cuts) -> Way | None:
        """The call with these cuts of its factors, or None if they don't go together."""
        if cuts not in self._ways:
            self._ways[cuts] = self._way(cuts)
        return self._ways[cuts]

    def _way(self, cuts: Cuts) -> Way | None:
        roles = {self.roles[factor] for factor, _ in cuts}
        reduction = next(iter(roles & REDUCED), None)
        if any(_overlaps(cut) for _, cut in cuts) or (reduction and not (len(roles) == 1 and self._tiles(cuts))):
            return None
        for levels, axes in itertools.product({cut.levels for _, cut in cuts}, self.ports):
            factors = {factor for factor, cut in cuts if cut.levels == levels}
            met = [(k, len(factors.intersection(piece))) for k, axis in enumerate(axes) for piece in axis]
            if len({k for k, count in met if count}) > 1 or any(count > 1 for _, count in met):
                return None  # a rank would hold only blocks of the diagonal
        layouts = [tuple(self._layout(port, cuts)) for port in range(len(self.ports))]
        return Way(cuts, tuple(layouts[: self.operands]), tuple(layouts[self.operands :]), reduction)

    def _tiles(self, cuts: Cuts) -> bool:
        """Whether each index of the reduced factors is in one rank's term, once copies are left out."""
        if self.roles[cuts[0][0]] is Role.INDEXED and not (len(cuts) == len(cuts[0][1].stripes) == 1):
            return False
        is_chain = sorted(len(cut.levels) for _, cut in cuts) == list(range(1, len(cuts) + 1))
        return is_chain and all(cut.covered == self.sizes[factor] for factor, cut in cuts)

    def _layout(self, port: int, cuts: Cuts) -> Iterator[tuple[int, Cut]]:
        for levels in sorted({cut.levels for _, cut in cuts}, key=len):
            own = [Found(factor, stripe) for factor, cut in cuts if cut.levels == levels for stripe in cut.stripes]
            seen = [(k, x) for found in own for at, k, x in self.spread(found, levels[-1]) or () if at == port]
            if seen:
                yield seen[0][0], Cut(levels, in_order([stripe for _, stripe in seen]))


def in_order(stripes: Sequence[Stripe] | set[Stripe]) -> tuple[Stripe, ...]:
    return tuple(sorted(stripes, key=lambda stripe: stripe.start))


def factors_of(axes: Sequence[Axis] | None) -> list[str]:
    return [factor for axis in axes or () for piece in axis for factor in piece]


def _quotient(a: Number, b: Number) -> Number | None:
    found = exact_quotient(a, b)
    return found if found is not None and is_whole(found) else None


def _overlaps(cut: Cut) -> bool:
    return any(
        not isinstance(span := a.repeats * cut.units * a.width, int) or a.start + span > b.start
        for a, b in itertools.pairwise(cut.stripes)
    )


class Rules:
    """The rules of calls. Layers repeat, so each signature is worked out once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Rule | None] = {}

    def of(self, op: Op) -> Rule | None:
        node = op.node
        if op.index_rule is None:
            return None
        types, results = [x and x.type for x in node.inputs], [y.type for y in node.outputs]
        key = node.op_type, _attrs_key(node.attrs), tuple(node.input_counts), *map(_type_key, (*types, *results))
        if key not in self._known:
            found = factoring(op, types, results) if all(x is None or x.typed for x in (*types, *results)) else None
            self._known[key] = found and Rule(found)
        return self._known[key]


def _attrs_key(attrs: Mapping[str, object]) -> str:
    return repr([item for item in attrs.items() if not item[0].startswith("_")])


def _type_key(x: TensorType | None) -> Hashable:
    if x is None:
        return None
    known: Hashable = None
    if x.value is not None:
        known = x.value.tobytes() if x.size <= 64 else x.dtype in FLOATING or id(x.value)
    elif x.partial is not None:
        known = tuple(item and sizes.number_of(item) for item in x.elements or ())
    return x.dtype, tuple(map(sizes.number_of, x.shape)), known
