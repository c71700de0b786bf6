"""Sizes that depend on the data. Each graph names its own, so they are renamed until equal names mean equal sizes."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.cases import IN_REFERENCE, Case
from ge_builder.analysis.proof.frames import same
from ge_builder.analysis.proof.values import Held
from ge_builder.ir import Node, TensorType, Value
from ge_builder.ir.polynomial import Kind, Number, Polynomial, Symbol, substituted, symbols
from ge_builder.ir.sizes import Size, size_of

_ON_A_RANK = "a rank's size of "


def has_unknowns(x: TensorType) -> bool:
    return -1 in x.shape and any(symbol.kind is Kind.OPAQUE for size in shape_of(x) for symbol in symbols(size))


class Unknowns:
    """One attempt's names. A rank's size gets the one-rank graph's name if the same call on the same values made it."""

    def __init__(self, inferred: dict[Value, TensorType], case: Case) -> None:
        self._case, self._inferred = case, inferred
        """The types as they were before any attempt renamed their sizes."""
        self._names: dict[tuple[int, Symbol], Number] = {}
        self._made: dict[Hashable, list[tuple[Sequence[Held | None], Number]]] = {}

    def rename(self, rank: int, node: Node, operands: Sequence[Held | None]) -> None:
        """Rename the sizes in the types of a node's results."""
        for value in node.outputs:
            if -1 in value.type.shape or value.type.partial is not None:
                value.type = self._renamed(rank, value, operands)

    def _renamed(self, rank: int, value: Value, operands: Sequence[Held | None]) -> TensorType:
        def named(size: int, axis: int | None = None) -> int:
            if type(size) is not Size:
                return size
            name = functools.partial(self._name, rank, value.node, (value.index, axis), operands)
            return size_of(substituted(size.polynomial, name))

        x = self._inferred.setdefault(value, value.type)
        partial = None if x.partial is None else np.fromiter(map(named, x.partial.flat), object).reshape(x.shape)
        return TensorType(x.dtype, tuple(map(named, x.shape, range(x.rank))), x.value, partial)

    def _name(self, rank: int, node: Node, place: Hashable, operands: Sequence[Held | None], symbol: Symbol) -> Number:
        if symbol.kind is not Kind.OPAQUE or symbol.name.startswith((IN_REFERENCE, _ON_A_RANK)):
            return Polynomial.of(symbol)
        if (rank, symbol) not in self._names:
            key = node.proto, repr(sorted((k, x) for k, x in node.attrs.items() if k[0] != "_")), place
            alike = self._made.setdefault(key, [])
            found = next((name for theirs, name in alike if all(map(_agree, operands, theirs))), None)
            if found is None:
                name = IN_REFERENCE + symbol.name if rank < 0 else f"{_ON_A_RANK}{symbol.name} ({len(self._names)})"
                found = self._case.number(Polynomial.of(symbol._replace(name=name)))
                alike += [(operands, found)] * (len(operands) > 0 and node.attrs.get("group") is None)
            self._names[rank, symbol] = found
        return self._names[rank, symbol]


def _agree(a: Held | None, b: Held | None) -> bool:
    if a is None or b is None:
        return a is b
    is_plain = a.sorted is None and b.sorted is None
    return is_plain and shape_of(a.type) == shape_of(b.type) and same(a.tensor, b.tensor)
