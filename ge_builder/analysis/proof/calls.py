"""A call as the laws need it: its index rule with sizes as numbers, and what tells its function from others."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ge_builder.analysis.proof.frames import Operand, Shape
from ge_builder.analysis.proof.tensors import Tensor, count, joined, narrowed
from ge_builder.ir import DataType, Format, Node, TensorType
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.polynomial import Number, Undecidable
from ge_builder.ir.sizes import number_of
from ge_builder.ops.base import Op
from ge_builder.ops.indexing.factors import Axis, Factoring, Role, factoring

Axes: TypeAlias = Sequence[Sequence[Shape]]
"""For each axis its pieces, and for each piece its factors with their sizes."""
_INDEX = (DataType.DT_INT32, DataType.DT_INT64)


class Mismatch(Undecidable):
    """Two sizes of a call that must be equal, unless one is 1, and whose polynomials differ."""


def shape_of(x: TensorType) -> tuple[Number, ...]:
    return tuple(map(number_of, x.shape)) if -1 in x.shape else x.shape


def _frozen(value: Any) -> Hashable:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _type_key(x: TensorType) -> Hashable:
    known = x.value is not None or x.partial is not None
    elements = tuple(map(number_of, x.elements or ())) if known and x.dtype in _INDEX and x.size <= 64 else None  # type: ignore[arg-type]
    is_zero = x.value is not None and x.value.size == 1 and not x.value.any()  # a rule may ask, as that of a padding
    return x.dtype, shape_of(x), elements, is_zero


def signature(node: Node) -> tuple[Hashable, ...]:
    """Equal for calls that do the same to their operands."""
    attrs = [(name, _frozen(value)) for name, value in node.attrs.items() if name[0] != "_"]
    formats = [(k, x.desc.format) for k, x in enumerate(node.inputs) if x and x.desc and x.desc.format is not _ND]
    if node.input_descs:
        formats += [(~slot, desc.format) for slot, desc in node.input_descs.items() if desc.format is not _ND]
    types = [x and _type_key(x.type) for x in node.inputs]
    return node.proto, tuple(attrs), tuple(formats), *types, *[(x.type.dtype, shape_of(x.type)) for x in node.outputs]


_ND = Format.FORMAT_ND


def kind_of(dtype: DataType) -> str:
    """Dtypes of one kind hold the same numbers, as far as the proof goes."""
    return "float" if dtype in FLOATING else "index" if dtype in _INDEX else dtype.name


class Operation:
    """What all calls of one signature share."""

    def __init__(self, op: Op, key: Hashable) -> None:
        self.op, self.name, self._signature = op, op.proto.name, key
        self.types = [x and x.type for x in op.node.inputs]
        self.results = [x.type for x in op.node.outputs]
        self.found: Factoring | None = factoring(op, self.types, self.results)
        self.mismatch: tuple[Number, Number] | None = None
        """Two sizes that the rule takes to be equal, and whose polynomials differ."""
        self._whole = (f"whole {number}" for number in itertools.count())
        found = self.found
        self.operands = [x and self._axes(x, found and found.operands[k]) for k, x in enumerate(self.types)]
        self.outputs = [self._axes(x, found and found.results[k]) for k, x in enumerate(self.results)]

    def _axes(self, x: TensorType, axes: Sequence[Axis] | None) -> Axes:
        spelt: list[Sequence[Shape]] = []
        for k, size in enumerate(shape_of(x)):
            if axes is not None and self.found is not None:
                pieces = [[(name, number_of(self.found.sizes[name])) for name in piece] for piece in axes[k]]
                if (stated := sum(count(n for _, n in piece) for piece in pieces)) == size:
                    spelt.append(pieces)
                    continue
                self.mismatch = size, stated
            spelt.append([[(next(self._whole), size)]])
        return spelt

    def require_equal_sizes(self) -> None:
        if self.mismatch is not None:
            raise Mismatch(*self.mismatch)

    def role(self, factor: str) -> Role:
        return self.found.roles.get(factor, Role.WHOLE) if self.found else Role.WHOLE

    def reduced(self) -> dict[str, Role]:
        combining = (Role.SUM, Role.MAX, Role.MIN)
        return {name: role for name, role in self.found.roles.items() if role in combining} if self.found else {}

    def shape(self, slot: int) -> Shape:
        """The factors of an operand whose axes are one piece each."""
        return flat(self.operands[slot] or ())

    def pieces(self, slot: int, tensor: Tensor, wanted: Callable[[Shape], bool] | None = None) -> Iterator[Operand]:
        """An operand's boxes, one for each choice of a piece on each axis."""
        axes = self.operands[slot]
        assert axes is not None
        lengths = [[count(size for _, size in piece) for piece in axis] for axis in axes]
        for choice in itertools.product(*(range(len(axis)) for axis in axes)):
            factors = [factor for axis, k in zip(axes, choice, strict=True) for factor in axis[k]]
            if wanted is None or wanted(factors):
                part, shape = tensor, [sum(axis) for axis in lengths]
                for axis, k in enumerate(choice):
                    part = narrowed(part, shape, axis, sum(lengths[axis][:k]), lengths[axis][k])
                    shape[axis] = lengths[axis][k]
                yield part, factors

    def assembled(self, slot: int, box: Callable[[Shape, tuple[int, ...]], Tensor]) -> Tensor:
        """A result, from the tensor of each choice of a piece on each axis."""
        axes = self.outputs[slot]
        lengths = [[count(size for _, size in piece) for piece in axis] for axis in axes]

        def built(choice: tuple[int, ...]) -> Tensor:
            if (axis := len(choice)) == len(axes):
                return box([factor for pieces, k in zip(axes, choice, strict=True) for factor in pieces[k]], choice)
            if len(axes[axis]) == 1:
                return built((*choice, 0))
            parts = [(built((*choice, k)), length) for k, length in enumerate(lengths[axis]) if length != 0]
            outer = count(lengths[before][k] for before, k in enumerate(choice))
            return joined(parts, outer, count(map(sum, lengths[axis + 1 :])))

        return built(())

    @cached_property
    def settings(self) -> tuple[Hashable, frozenset[int]]:
        """What tells the function from others whatever the sizes of the factors that pass, and the slots that says."""
        op, node = self.op, self.op.node
        stated = self.found.stated({}) if self.found else {}
        kept = {name: [k for k, entry in enumerate(entries) if entry is None] for name, entries in stated.items()}
        said: list[Hashable] = []
        for name in (*op.proto.attr, *(name for name in node.attrs if name not in op.proto.attr and name[0] != "_")):
            value: Any = node.attrs.get(name, getattr(op, name, None))
            said.append(_frozen([np.ravel(value)[k] for k in kept[name]] if name in kept else value))
        slots = set()
        linear = {slot for own in self.found.linear for slot in own} if self.found else set()
        for slot, ((port, _), x) in enumerate(zip(node.input_ports(), self.types, strict=False)):
            if x is None or x.dtype not in _INDEX:
                continue
            elementwise = self.found is not None and self.found.rule.inputs.get(port.name) == "..."
            whole = (
                not elementwise
                and bool(x.rank == 0 or self.found is None or port.name not in self.found.rule.inputs)
                and all(
                    self.role(name) is Role.WHOLE for axis in self.operands[slot] or () for y in axis for name, _ in y
                )
            )
            entries = [(x.elements or [None] * x.size)[k] for k in kept.get(port.name, ())]
            if port.name in kept and None not in entries:
                said.append(tuple(number_of(entry or 0) for entry in entries))
            elif whole and x.value is not None and x.size <= 64 and slot not in linear:
                said.append((port.name, *x.value.ravel().tolist()))
            else:
                continue
            slots.add(slot)
        kinds = [x and kind_of(x.dtype) for x in self.results]
        return (self.name, *kinds, self._signature[2], *said), frozenset(slots)  # type: ignore[index]

    @cached_property
    def counts_axes_from_the_front(self) -> bool:
        """Whether a setting may name an axis by a number whose meaning changes with the operands' ranks."""
        items = [y for x in self.settings[0][1:] for y in (x if isinstance(x, tuple) else (x,))]  # type: ignore[index]
        return any(isinstance(item, int) and not isinstance(item, bool) and 0 <= item < 8 for item in items)


def flat(axes: Axes) -> Shape:
    return [factor for (piece,) in axes for factor in piece]
