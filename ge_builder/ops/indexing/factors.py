"""An index rule applied to one call: the factors of each axis of each slot, with their sizes and roles."""

from __future__ import annotations

import enum
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, final

from ge_builder.ir import Port, TensorType, sizes
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import promoted_types, slots_of
from ge_builder.ops.indexing.rule import Axes, IndexRule
from ge_builder.ops.inference.attrs import refusal_of

Piece: TypeAlias = tuple[str, ...]
"""A product of factors, the outermost first. With none, its size is 1."""
Axis: TypeAlias = tuple[Piece, ...]
"""Pieces laid end to end."""
_ONE: Axis = ((),)
_REST: Axis = (("...",),)
_AXIS = re.compile(r"\[[^\]]*\]|\([^)]*\)|\S+")


class Role(enum.Enum):
    PASSES = "passes"
    WHOLE = "whole"
    DROPPED = "dropped"
    INDEXED = "indexed"
    SUM = "sum"
    MAX = "max"
    MIN = "min"
    PROD = "prod"


@final
@dataclass(slots=True)
class Factoring:
    """`IndexRule` explains the terms. Every axis is spelt out, and one that broadcasts has no factor."""

    rule: IndexRule
    operands: list[tuple[Axis, ...] | None]
    """By input slot; None for an absent one."""
    results: list[tuple[Axis, ...]]
    sizes: dict[str, int]
    roles: dict[str, Role]
    linear: list[list[int]]
    added: list[int]
    indexed: dict[str, int]

    def size(self, axis: Axis, part: Mapping[str, int] | None = None) -> int:
        """The size of an axis, where the factors of `part` have these sizes in place of their own."""
        known = self.sizes | dict(part) if part else self.sizes
        return sizes.total(sizes.product(int(f) if f.isdigit() else known[f] for f in piece) for piece in axis)

    def stated(self, part: Mapping[str, int]) -> dict[str, list[int | None]]:
        """The entries of each attribute or input that states sizes, for a part; None for one that stays as it is."""
        return {
            name: [None if axis == (("_",),) else self.size(axis, part) for axis in _parsed(text)]
            for name, text in self.rule.states.items()
        }


def factoring(op: Op, types: Sequence[TensorType | None], results: Sequence[TensorType]) -> Factoring | None:
    """The call's index rule; None if it has none, so that everything stays whole."""
    if op.index_rule is None or not all(x is None or x.ranked for x in (*types, *results)) or refusal_of(op):
        return None
    op.results = results
    rule = op.index_rule(*op.operands(promoted_types(op, types) if op.promotes else types))
    if rule is None:
        return None
    solver = _Solver(op, rule)
    outputs = [solver.add(rule.outputs, port, x) for port, x in zip(op.node.output_ports(), results, strict=True)]
    inputs = [x and solver.add(rule.inputs, port, x) for port, x in zip(op.node.input_ports(), types, strict=False)]
    solver.solve()
    kept = {factor for tensor in outputs for axis in tensor for piece in axis for factor in piece}
    indexed = {factor: slots[0] for factor, port in rule.indexed.items() if (slots := slots_of(op, [port]))}
    return Factoring(
        rule,
        [None if tensor is None else tuple(tensor) for tensor in inputs],
        [tuple(tensor) for tensor in outputs],
        solver.sizes,
        {factor: solver.role(factor, factor in kept) for factor in solver.sizes},
        [slots for ports in rule.linear if (slots := slots_of(op, ports.split()))],
        slots_of(op, rule.added),
        indexed,
    )


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> tuple[Axis, ...]:
    return tuple(
        tuple(tuple(re.findall(r"[^\s()]+", piece)) for piece in axis.strip("[]").split("|"))
        for axis in _AXIS.findall(text)
    )


class _Solver:
    """Finds each factor's size from the shapes."""

    def __init__(self, op: Op, rule: IndexRule) -> None:
        self._name, self._rule = op.proto.name, rule
        self.sizes = dict(rule.sizes)
        self._whole = set(rule.whole.split())
        self._fresh = (f"_{number}" for number in itertools.count())
        self._tensors: list[tuple[list[Axis], TensorType]] = []

    def add(self, ports: Mapping[str, Axes], place: tuple[Port, int | None], x: TensorType) -> list[Axis]:
        port, position = place
        given = ports.get(port.name, "_ " * x.rank)
        written = _parsed(given if isinstance(given, str) else given[position or 0])
        spare = x.rank - len(written) + (_REST in written)
        if spare < 0 or (spare and _REST not in written):
            raise AssertionError(f"the index rule of {self._name} gives {port.name} {x} the axes {given!r}")
        found: list[Axis] = []
        for axis in written:
            if axis == _REST:
                found += [((f"...{k}",),) for k in reversed(range(spare))]
            else:
                found.append(tuple(tuple(self._named(piece)) for piece in axis))
        self._tensors.append((found, x))
        return found

    def _named(self, piece: Piece) -> Iterator[str]:
        for factor in piece:
            if factor == "1":
                continue
            if factor == "_" or factor.isdigit():
                self._whole.add(name := next(self._fresh))
                if factor != "_":
                    self.sizes[name] = int(factor)
                factor = name
            yield factor

    def solve(self) -> None:
        places = [(tensor, k, size) for tensor, x in self._tensors for k, size in enumerate(x.shape)]
        pending = [(tensor[k], size) for tensor, k, size in sorted(places, key=lambda place: place[2] == 1)]
        while pending:
            left = [(axis, size) for axis, size in pending if size == 1 or not self._settle(axis, size)]
            if len(left) == len(pending):  # only now can an axis of size 1 be told from one that broadcasts
                left = [(axis, size) for axis, size in left if not self._settle(axis, size)]
            if len(left) == len(pending):
                raise AssertionError(f"the index rule of {self._name} needs `sizes` for the axis {left[0][0]}")
            pending = left
        for tensor, k, size in places:
            factors = [factor for piece in tensor[k] for factor in piece]
            found = sizes.total(sizes.product(self.sizes[factor] for factor in piece) for piece in tensor[k])
            if sizes.same(found, size):
                continue
            if size == 1:
                tensor[k] = _ONE
            elif min(found, size) < 0:  # at run time it may broadcast, or differ
                self._whole.update(factors)
            else:
                raise AssertionError(f"the index rule of {self._name} gives an axis of {size} the size {found}")

    def _settle(self, axis: Axis, size: int) -> bool:
        unknown = [factor for piece in axis for factor in piece if factor not in self.sizes]
        if size == 1 and len(axis) == 1:
            self.sizes.update(dict.fromkeys(unknown, 1))
        elif len(set(unknown)) > 1:
            return False
        elif unknown:
            known = [sizes.product(self.sizes.get(factor, 1) for factor in piece) for piece in axis]
            per_index = sizes.total(n for n, piece in zip(known, axis, strict=True) if unknown[0] in piece)
            others = sizes.total(n for n, piece in zip(known, axis, strict=True) if unknown[0] not in piece)
            self.sizes[unknown[0]] = sizes.quotient(sizes.minus(size, others), per_index) if per_index else 0
        return True

    def role(self, factor: str, kept: bool) -> Role:
        rule, written = self._rule, factor.rstrip("0123456789") if factor.startswith("...") else factor
        if factor in self._whole or written in self._whole:
            return Role.WHOLE
        if factor in rule.indexed:
            return Role.INDEXED
        if written in rule.reduced:
            return Role(rule.reduced[written])
        return Role.PASSES if kept else Role.DROPPED if rule.copies else Role.WHOLE
