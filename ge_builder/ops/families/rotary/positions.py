"""Rotary position embedding that looks its angles up by position."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.rotary.rotation import HALF, INTERLEAVE, rotate
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import (
    differ,
    require_float,
    require_in_range,
    require_integer,
    require_rank,
    require_shape,
)


class RopeWithSinCosCache(Op):
    """Rotate the first R elements of each head of queryIn and keyIn, which are [T, heads * headSize], as vLLM does.

    Row positions[t] of `cosSinCache` holds token t's R / 2 cosines and then as many sines. With `isNeoxStyle` the
    halves of those elements are paired, and otherwise neighbours. With `mropeSection`, positions is [3, T], and each
    of its rows picks that many of the angles in turn. `qStride` and `kStride` are the lengths of a token's row; 0 is
    taken as that length (a guess).
    """

    proto = Proto(
        [Input("positions", d.INDEX), *(Input(name, d.FLOATS) for name in ("queryIn", "keyIn", "cosSinCache"))],
        [Output("queryOut", d.FLOATS), Output("keyOut", d.FLOATS)],
        [
            *(Attr(name, d.Int) for name in ("numQHeads", "numKHeads", "headSize")),
            Attr("mropeSection", d.ListInt, [0, 0, 0]),
            Attr("qStride", d.Int, 0),
            Attr("kStride", d.Int, 0),
            Attr("isNeoxStyle", d.Bool, True),
        ],
    )
    notes = (
        "Warns of a headSize or an R above 128 or that is no multiple of 64 bytes, and of a stride of 0.",
        "Refuses any other stride, which reads memory outside the operand.",
    )

    def _rows(self) -> list[tuple[str, int, int]]:
        """The name of each stride, its value and the length of its operand's rows."""
        heads = (("qStride", self.numQHeads), ("kStride", self.numKHeads))
        return [(name, getattr(self, name), count * self.headSize) for name, count in heads]

    def check_attrs(self) -> None:
        if min(self.numQHeads, self.numKHeads, self.headSize) < 1:
            raise OperatorError("numQHeads, numKHeads and headSize must be above 0")
        if any(self.mropeSection) and (len(self.mropeSection) != 3 or min(self.mropeSection) < 0):
            raise OperatorError(f"mropeSection={list(self.mropeSection)} must be three counts")

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [operands[1].dtype, operands[2].dtype]

    def infer(self, positions: TensorType, query: TensorType, key: TensorType, cache: TensorType) -> list[TensorType]:
        is_multimodal = any(self.mropeSection)
        require_integer("positions", positions)
        require_shape("positions", positions, (3, -1) if is_multimodal else (-1,), "by mropeSection")
        require_rank("cosSinCache", cache, 2)
        width = cache.shape[1]
        if width > self.headSize or (width >= 0 and width % 2):
            raise ShapeError(f"the last axis of cosSinCache {cache} must be even, and at most headSize={self.headSize}")
        if is_multimodal and differ(width, 2 * sum(self.mropeSection)):
            raise ShapeError(f"mropeSection={list(self.mropeSection)} must add up to half a row of cosSinCache {cache}")
        require_in_range("positions", positions, 0, cache.shape[0], f"the rows of cosSinCache {cache}")
        for name, x, (attr, stride, length) in zip(("queryIn", "keyIn"), (query, key), self._rows(), strict=True):
            require_float(name, x)
            require_shape(name, x, (positions.shape[-1], length), "heads * headSize elements for each position")
            if stride not in (0, length):
                raise UnsupportedError(
                    f"{attr}={stride} can't run on the CPU: the rows of {name} have {length} elements"
                )
        return [query, key]

    def limits(self, _: TensorType, query: TensorType, __: TensorType, cache: TensorType) -> Iterator[str]:
        unit = 16 if query.dtype is d.FLOAT else 32
        for name, size in (("headSize", self.headSize), ("a row of cosSinCache", cache.shape[-1])):
            if size > 128 or (size > 0 and size % unit):
                yield f"{name} is {size}, and a board takes a multiple of {unit} up to 128"

    def guesses(self, *_: object) -> Iterator[str]:
        for name, stride, length in self._rows():
            if not stride:
                yield f"{name}=0 is taken as {length} here, and a board's kernel steps by it as it is"

    def index_rule(self, positions: TensorType, *_: object) -> IndexRule:
        is_grouped = self.numQHeads % self.numKHeads == 0
        heads = "g r" if is_grouped else "n"
        query, key = f"t ({heads} d)", "t (g d)"
        return IndexRule(
            {"positions": "_ t" if positions.rank == 2 else "t", "queryIn": query, "keyIn": key},
            {"queryOut": query, "keyOut": key},
            {"g": self.numKHeads, "d": self.headSize},
            whole="d",
            linear=["queryIn keyIn"],
            states={"numQHeads": f"({heads})", "numKHeads": "g", "qStride": f"({heads} d)", "kStride": "(g d)"},
        )

    def kernel(self, positions: Array, query: Array, key: Array, cache: Array) -> list[Array]:
        tables = np.split(cache[positions], 2, -1)
        if positions.ndim == 2:
            row = np.arange(3).repeat(self.mropeSection)
            tables = [table[row, :, np.arange(len(row))].T for table in tables]
        cos, sin = ((np.tile(table, 2) if self.isNeoxStyle else table.repeat(2, -1))[:, None] for table in tables)
        mode, size = HALF if self.isNeoxStyle else INTERLEAVE, self.headSize
        return [
            rotate(mode, x.reshape(len(x), x.shape[1] // size, size), cos, sin).reshape(x.shape) for x in (query, key)
        ]
