"""Constants and weights as formulas: numbers, counts, and parts of the one-rank graph's weights."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ge_builder.analysis.proof.algebra import Algebra
from ge_builder.analysis.proof.atoms import Atom, Leaf
from ge_builder.analysis.proof.choices import Choices
from ge_builder.analysis.proof.contents import Box, Entry, copy_of, places, rounding, rounding_of
from ge_builder.analysis.proof.laws import keeps_numbers
from ge_builder.analysis.proof.tensors import EMPTY, Block, Tensor, coalesced, of_blocks, whole
from ge_builder.analysis.proof.terms import Term, Terms, Unsupported
from ge_builder.error import GeError
from ge_builder.formats.constants import constant_array
from ge_builder.ir import Array, Node, TensorData
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.origin import Origin, Piece, WeightSource

_MOST_FOUND_TWICE = 1 << 14
"""A larger array that is found whole is not looked for anywhere else."""
Reader = Callable[[], Array | None]


def elements_of(node: Node, folder: str) -> Array | None:
    data: TensorData | None = node.attrs.get("value")
    if not node.is_file_constant:
        return data and data.read()
    try:
        return constant_array(node, folder)
    except GeError:
        return None


class Catalogue:
    """The one-rank graph's weights, in which the ranks' plain arrays are looked for. Every attempt shares it."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.found_by_contents: set[Hashable] = set()
        """The keys of the entries in which a rank's array was found."""
        self.inexact: dict[Hashable, float] = {}
        """The rounding error of each site whose array equals the one-rank graph's only within it."""
        self._uses: dict[WeightSource, dict[Origin, Reader]] = {}
        self._by_summary: dict[Hashable, list[Entry]] = {}
        self._cursor = 0

    @property
    def unknown(self) -> set[WeightSource]:
        """The sources whose elements the formulas don't depend on."""
        return {x for x in self.entries.keys() - self.found_by_contents if isinstance(x, WeightSource)}

    def add_source(self, source: WeightSource, origin: Origin, read: Reader, name: str) -> None:
        if source not in self._uses:
            gather = functools.partial(self._elements_of, source)
            self.entries[source] = Entry(source, source.name or name, source.shape, gather)
        self._uses.setdefault(source, {})[origin] = read

    def _elements_of(self, source: WeightSource) -> Array | None:
        """As much of a source as the graph holds."""
        found = None
        for origin, read in self._uses[source].items():
            if (held := read()) is None:
                continue
            if origin.shape == source.shape and origin.pieces == Origin.of(source).pieces:
                return held
            if found is None:
                found = np.full(math.prod(source.shape), np.nan, held.dtype if rounding(held.dtype) else np.float64)
            for piece in (piece for piece in origin.pieces if piece.source == source):
                address, runs = _addressed(piece)
                lengths, strides = zip(*[run for axis in runs for run in axis] or [(1, 0)], strict=True)
                box = held[tuple(slice(at, at + size) for at, size in zip(piece.at, piece.shape, strict=True))]
                as_strided(found[address:], lengths, np.multiply(strides, found.itemsize))[...] = box.reshape(lengths)
        return found

    def add_array(self, array: Array, name: str) -> list[Box]:
        """The array as a weight of its own, or as an earlier one that it is a copy of."""
        if box := self._as_copy(array):
            return [box]
        entry = Entry(("array", len(self.entries)), name, array.shape, lambda: array)
        self.entries[entry.key] = entry
        self._by_summary.setdefault(_summary(array), []).append(entry)
        return [Box((0,) * array.ndim, array.shape, entry, 0, tuple(_row_major(array.shape)))]

    def _as_copy(self, array: Array) -> Box | None:
        return next((box for x in self._by_summary.get(_summary(array), ()) if (box := copy_of(array, x))), None)

    def places(self, array: Array, name: str, *, small_only: bool) -> Iterator[list[Box]]:
        """The ways to make up an array. One of equal elements fits at so many places that it is `small_only`."""
        sources = (x for x in self.entries.values() if x.key in self._uses and math.prod(x.shape) == array.size)
        namesakes = (box for x in sources if x.name == name and (box := copy_of(array, x)))
        if box := self._as_copy(array) or next(namesakes, None):
            yield [box]
            if array.size > _MOST_FOUND_TWICE:
                return
        # Ranks use their weights in the one-rank graph's order, so the search goes on from the latest find.
        listed = [x for x in self.entries.values() if not small_only or math.prod(x.shape) <= _MOST_FOUND_TWICE]
        near = sorted(range(len(listed)), key=lambda k: (listed[k].name != name, abs(k - self._cursor - 0.6)))
        for boxes in places(array, [listed[k] for k in near]):
            self._cursor = max((listed.index(x.entry) for x in boxes if x.entry), default=self._cursor)
            yield boxes


def _summary(array: Array) -> Hashable:
    """The same for an array, its transposes and its reshapes."""
    return array.size, array.dtype, array.flat[0].tobytes(), array.flat[-1].tobytes()


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _addressed(piece: Piece) -> tuple[int, list[list[tuple[int, int]]]]:
    """A piece's first element in its flattened source, and for each axis its runs' lengths and strides."""
    strides = _row_major(piece.source.shape)
    address = sum(index * stride for index, stride in zip(piece.start, strides, strict=True))
    return address, [[(run.length, run.step * strides[run.axis]) for run in runs] for runs in piece.axes]


class Weights:
    """The formulas of one attempt's constants."""

    def __init__(self, algebra: Algebra, catalogue: Catalogue, choices: Choices, exact: Container[float]) -> None:
        """The numbers in `exact` count as free of rounding."""
        self._algebra, self._catalogue, self._choices, self._exact = algebra, catalogue, choices, exact
        self._known: dict[Hashable, Tensor] = {}

    def of_node(self, node: Node, folder: str, site: Hashable) -> Tensor:
        data: TensorData | None = node.attrs.get("value")
        origin = data and data.origin
        name = f'"{node.name}"' if node.is_variable else node.label
        read = functools.partial(elements_of, node, folder)
        if origin is not None and self._knows(origin, read, name):
            if origin not in self._known:
                self._known[origin] = self._of_origin(origin)
            return self._known[origin]
        if (array := read()) is not None:
            return self.of_array(array, name, site)
        return self._unknown(node.outputs[0].type.shape, name, site)

    def _knows(self, origin: Origin, read: Reader, name: str) -> bool:
        if not all(keeps_numbers(x.source.dtype, to) or to in FLOATING for x in origin.pieces for to in x.casts):
            return False
        sources = [source for source in origin.sources if not source.zeros]
        if self._algebra.atoms.on_ranks:
            return all(source in self._catalogue.entries for source in sources)
        for source in sources:
            self._catalogue.add_source(source, origin, read, name)
        return True

    def _atom(self, entry: Entry) -> Atom:
        named = isinstance(entry.key, WeightSource) and entry.key.name
        leaf = Leaf(f'"{entry.name}"' if named else entry.name, entry.shape, True)
        return self._algebra.atoms.named(("weight", entry.key), 1, leaf)

    def _unknown(self, shape: Sequence[int], name: str, site: Hashable) -> Tensor:
        if min(shape, default=0) < 0:
            raise Unsupported(f"{name} has no value and no shape")
        atom = self._algebra.atoms.named(("nowhere", site), 1, Leaf(name, tuple(shape), True))
        return whole(shape, (Term(1.0, 0.0, ((atom, 1),), (0,), tuple((x,) for x in _row_major(shape))),))

    def _of_origin(self, origin: Origin) -> Tensor:
        blocks = []
        for piece in origin.pieces:
            if piece.source.zeros:
                blocks.append(Block(piece.at, piece.shape, ()))
                continue
            factors = ((self._atom(self._catalogue.entries[piece.source]), 1),)
            address, runs = _addressed(piece)
            if len(origin.pieces) == 1:
                lengths, strides = zip(*[run for axis in runs for run in axis] or [(1, 0)], strict=True)
                return whole(lengths, (Term(1.0, 0.0, factors, (address,), tuple((x,) for x in strides)),))
            inner = [axis[-1] if axis else (1, 0) for axis in runs]
            outer = [
                [sum(x) for x in itertools.product(*([k * s for k in range(n)] for n, s in axis[:-1]))] for axis in runs
            ]
            for rows in itertools.product(*map(enumerate, outer)):
                start = tuple(at + k * length for at, (k, _), (length, _) in zip(piece.at, rows, inner, strict=True))
                term = Term(1.0, 0.0, factors, (address + sum(x for _, x in rows),), tuple((x,) for _, x in inner))
                blocks.append(Block(start, tuple(length for length, _ in inner), (term,)))
        return coalesced(of_blocks(origin.shape, blocks))

    def of_array(self, array: Array, name: str, site: Hashable) -> Tensor:
        if not array.size:
            return EMPTY
        if array.dtype.kind in "cOSU":
            raise Unsupported(f"{name} does not hold real numbers")
        if self._algebra.atoms.on_ranks and (array.ndim or rounding(array.dtype)):
            boxes = self._choices.pick(site, lambda: self._options(array, name))
        else:
            boxes = _as_numbers(array) or self._catalogue.add_array(array, name)
        if boxes is None:
            return self._unknown(array.shape, name, site)
        if self._algebra.atoms.on_ranks:
            entries = [box.entry for box in boxes if box.entry]
            self._catalogue.found_by_contents.update(entry.key for entry in entries)
            errors = [
                rounding(x) for entry in entries if entry.dtype != array.dtype for x in (entry.dtype, array.dtype)
            ]
            if error := max([*errors, *(box.error for box in boxes if box.entry)], default=0):
                self._catalogue.inexact[site] = error
        key = array.shape, tuple(boxes)
        if key not in self._known:
            blocks = [Block(box.start, box.extent, self._terms(box)) for box in boxes]
            self._known[key] = coalesced(of_blocks(array.shape, blocks))
        return self._known[key]

    def _options(self, array: Array, name: str) -> Iterator[list[Box]]:
        numbers = _as_numbers(array)
        # One float in a vector is more likely a weight's element than a number that happens to equal one.
        likely_a_part = array.size == 1 and array.ndim and rounding(array.dtype) and array.item() not in (0, 1)
        if numbers and not likely_a_part:
            yield numbers
        if numbers and array.size == 1 and not numbers[0].error and not likely_a_part:
            return  # a plain number such as 0, 1 or 0.5 is what it is
        for boxes in self._catalogue.places(array, name, small_only=numbers is not None):
            if not numbers or any(box.entry for box in boxes):
                yield boxes
        if numbers and likely_a_part:
            yield numbers

    def _terms(self, box: Box) -> Terms:
        steps = tuple((stride,) for stride in box.strides)
        if box.entry is not None:
            return (Term(box.scale, box.error, ((self._atom(box.entry), 1),), (box.address,), steps),)
        if any(box.strides):
            return self._algebra.counting((box.address,), steps)
        return self._algebra.literal(box.scale, len(steps), 0.0 if box.scale in self._exact else box.error)


def _as_numbers(array: Array) -> list[Box] | None:
    """An array whose elements are all the same, or integers that go up in even steps, as one box with no entry."""
    corner, first = (0,) * array.ndim, array.flat[0]
    if array.flat[-1] == first == array.flat[array.size // 2] and (array == first).all():
        error = rounding_of(float(first), array.dtype)
        return (
            None
            if array.dtype.kind in "iu" and abs(int(first)) > 2**53
            else [Box(corner, array.shape, None, 0, corner, float(first), error)]
        )
    if array.dtype.kind != "i" or array.itemsize < 4:
        return None
    steps = [
        int(np.moveaxis(array, axis, -1).flat[min(1, size - 1)]) - int(first) for axis, size in enumerate(array.shape)
    ]
    if int(first) + sum(step * (size - 1) for step, size in zip(steps, array.shape, strict=True)) != array.flat[-1]:
        return None
    indices: Sequence[Array] = np.indices(array.shape, sparse=True)
    even = sum(step * index for step, index in zip(steps, indices, strict=True))
    return [Box(corner, array.shape, None, int(first), tuple(steps))] if np.array_equal(even + first, array) else None
