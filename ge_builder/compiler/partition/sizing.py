"""Sizes as tensors of a rank's graph, computed from the shapes of its inputs where they vary."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from ge_builder.error import ShardingError
from ge_builder.ir import DataType, Value, polynomial, sizes
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ir.polynomial import Number, Polynomial, Symbol
from ge_builder.ops.editing.editor import Editor

_INT64 = DataType.DT_INT64


class Sizer:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._axes: dict[Number, tuple[Value, int]] = {}
        self._made: dict[Hashable, Value] = {}

    def notice(self, x: Value) -> None:
        """Remember a tensor whose shape shows sizes that vary."""
        for axis, size in enumerate(x.type.shape):
            if type(size) is sizes.Size and (x.node.is_input or not sizes.is_expressed(size)):
                self._axes.setdefault(size.polynomial, (x, axis))

    def forget(self) -> None:
        """Make sizes anew from now on."""
        self._made.clear()

    def vector(self, items: Sequence[int], dtype: DataType = _INT64) -> Value:
        if not any(type(item) is sizes.Size for item in items):
            return self._editor.const(np.array(items, to_numpy(dtype)))
        numbers = tuple(map(sizes.number_of, items))
        if (key := (numbers, dtype)) not in self._made:
            parts: list[Value] = []
            for is_fixed, run in itertools.groupby(numbers, lambda number: isinstance(number, int)):
                listed = list(run)
                parts += [self._editor.const(np.array(listed, np.int64))] if is_fixed else map(self.single, listed)
            joined = self._editor.call("ConcatV2", parts, 0) if len(parts) > 1 else parts[0]
            self._made[key] = joined if dtype is _INT64 else self._editor.call("Cast", joined, dst_type=int(dtype))
        return self._made[key]

    def single(self, size: Number) -> Value:
        """A size as an int64 vector of one element."""
        if not isinstance(size, Polynomial):
            return self._editor.const(np.array([size], np.int64))
        if size not in self._made:
            self._made[size] = self._computed(size)
        return self._made[size]

    def _computed(self, size: Polynomial) -> Value:
        call = self._editor.call
        if size in self._axes:
            x, axis = self._axes[size]
            length: Value = call("Slice", call("Shape", x, dtype=int(_INT64)), [axis], [1])
            return length
        if (symbol := next(polynomial.symbols(size))) and size == Polynomial.of(symbol):
            return self._derived(symbol)
        divisor, terms = math.lcm(*(coefficient.denominator for coefficient in size.terms.values())), []
        for monomial, coefficient in size.terms.items():
            factors: list[Number] = [*map(Polynomial.of, monomial)]
            factors += [int(coefficient * divisor)] * (coefficient * divisor != 1 or not monomial)
            terms.append(self._folded("Mul", [self.single(factor) for factor in factors]))
        total = self._folded("Add", terms)
        return total if divisor == 1 else self._folded("FloorDiv", [total, self.single(divisor)])

    def _derived(self, symbol: Symbol) -> Value:
        if symbol.function is None:
            raise ShardingError(f"the size {symbol.name} depends on the data, and a rank needs it where it has none")
        operators = {polynomial.floor_quotient: "FloorDiv", polynomial.least: "Minimum"}
        return self._folded(operators.get(symbol.function, "Maximum"), [*map(self.single, symbol.arguments)])

    def _folded(self, op_type: str, operands: Sequence[Value]) -> Value:
        return functools.reduce(lambda a, b: self._editor.node(op_type, a, b).outputs[0], operands)
