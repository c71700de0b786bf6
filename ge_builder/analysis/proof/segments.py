"""Rows that are sorted by expert. How many each expert has depends on the data, but which rows they are does not.

A *routing* gives each copy of each token an expert. A *segment* is the rows of one routing for one expert, and is held
as what every copy would be if it went to that expert. Counts are formulas over one atom per routing, so a count can be
told to be exactly the length of some segments.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ge_builder.analysis.proof.atoms import Atom
from ge_builder.analysis.proof.tensors import Block, Tensor, count, of_blocks, unrolled
from ge_builder.analysis.proof.terms import Term, Unsupported, simplified
from ge_builder.ir.polynomial import Number

Key: TypeAlias = tuple[Atom, int]
"""A routing's atom of counts, and an expert."""
Length: TypeAlias = dict[Key, float]
"""A sum of segments' lengths, each times a number."""
MOST_SEGMENTS = 4096


@dataclass(frozen=True)
class Routing:
    counts: Atom
    ids: Tensor
    """[tokens, k]"""
    tokens: Number
    k: Number
    experts: int


class Segment(NamedTuple):
    routing: Routing
    expert: int
    data: Tensor
    """[tokens * k, width]"""

    @property
    def key(self) -> Key:
        return self.routing.counts, self.expert


class Rows(NamedTuple):
    """A tensor that begins with these segments, one after the other."""

    segments: tuple[Segment, ...]
    width: Number
    zeros_follow: bool = False
    """Whether the rows after them, if there are any, are zeros."""

    @property
    def keys(self) -> tuple[Key, ...]:
        return tuple(segment.key for segment in self.segments)


class Unsorting(NamedTuple):
    """For each copy of a routing, its row among those of the `experts`, or -1."""

    routing: Routing
    experts: range
    by_token: bool
    """Whether the copies are numbered i * k + j, and not j * tokens + i."""


class Reordering(NamedTuple):
    """Indices that gather rows with the segments `keys` into the order `order` of those segments."""

    keys: tuple[Key, ...]
    order: tuple[int, ...]

    @property
    def inverse(self) -> Reordering:
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        return Reordering(tuple(self.keys[k] for k in self.order), tuple(back))

    def applied(self, rows: Rows) -> Rows:
        if rows.keys != self.keys:
            raise Unsupported("its indices were made for rows in another order")
        return Rows(tuple(rows.segments[k] for k in self.order), rows.width)


class Unfollowed:
    """A value that depends on the routing in a way that the laws say nothing of. It is harmless until it is read."""


Sorted: TypeAlias = Rows | Unsorting | Reordering | Unfollowed


def lengths_in(tensor: Tensor) -> list[Length]:
    """Each element of a tensor of counts."""
    size = count(tensor.digits)
    if not isinstance(size, int) or size > MOST_SEGMENTS:
        raise Unsupported("it has too many counts")
    blocks = list(tensor.blocks)
    for digit in range(len(tensor.digits)):
        blocks = [part for block in blocks for part in unrolled(block, digit)]
    return [_length(block.terms) for block in sorted(blocks, key=lambda block: block.start)]


def _length(terms: Sequence[Term]) -> Length:
    found: Counter[Key] = Counter()
    for term in terms:
        if [(atom.key[0], power) for atom, power in term.factors] != [("routing", 1)]:
            raise Unsupported("its counts are not those of the routing")
        for steps in itertools.product(*(range(0, n * vector[0], vector[0]) for n, vector in term.sums)):  # type: ignore[arg-type]
            found[term.factors[0][0], term.offset[0] + sum(steps)] += term.coefficient  # type: ignore[index, assignment]
    return {key: weight for key, weight in found.items() if weight}


def total_length(keys: Sequence[Key]) -> Length:
    return dict(Counter(keys))


def combination(*scaled: tuple[float, Length]) -> Length:
    found: Counter[Key] = Counter()
    for weight, length in scaled:
        found.update({key: weight * own for key, own in length.items()})
    return {key: weight for key, weight in found.items() if weight}


def running(lengths: Sequence[Length]) -> list[Length]:
    """0, and the sum up to and including each."""
    sums: list[Length] = [{}]
    for length in lengths:
        sums.append(combination((1, sums[-1]), (1, length)))
    return sums


def tensor_of(lengths: Sequence[Length]) -> Tensor:
    blocks = []
    for k, length in enumerate(lengths):
        runs: list[list[Any]] = []
        for (atom, expert), weight in length.items():
            if runs and runs[-1][:2] == [atom, weight] and sum(runs[-1][2:]) == expert:
                runs[-1][3] += 1
            else:
                runs.append([atom, weight, expert, 1])
        terms = [Term(x, 0.0, ((atom, 1),), (first,), ((0,),), ((n, (1,)),) * (n > 1)) for atom, x, first, n in runs]
        blocks.append(Block((k,), (1,), simplified(terms)))
    return of_blocks([len(lengths)], blocks)


def place_of(rows: Rows, start: Length, unit: Number = 1) -> int:
    """The number of the segments that `start` elements, of `unit` to a row, pass over."""
    wanted = {key: weight / unit for key, weight in start.items()}  # type: ignore[operator]
    place = round(sum(wanted.values()))
    if wanted != total_length(rows.keys[:place]):
        raise Unsupported("its counts don't cut the rows where one expert's end")
    return place


def cut(rows: Rows, ends: Sequence[Length], unit: Number = 1) -> list[tuple[Segment, ...]]:
    """The segments between each end and the next."""
    places = [place_of(rows, end, unit) for end in ends]
    return [rows.segments[a:b] for a, b in itertools.pairwise(places)]
