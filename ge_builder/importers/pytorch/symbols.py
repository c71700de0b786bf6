"""torch's symbolic sizes, which are SymPy expressions, as our polynomials."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ge_builder.error import UnsupportedError
from ge_builder.ir import DataType, Value, polynomial
from ge_builder.ir.polynomial import Number
from ge_builder.ops.editing.builder import BOOL, INT64, Builder, shape_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": polynomial.least,
    "Max": polynomial.greatest,
}
_ON_FLOATS = {
    **{name: name for name in ("Add", "Mul", "Pow", "Abs")},
    **{f"OpaqueUnaryFn_{name.lower()}": name for name in ("Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh")},
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "RealDiv"),
    **dict.fromkeys(("FloatPow", "PowByNatural"), "Pow"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "Trunc"),
    "FloorToInt": "Floor",
    "CeilToInt": "Ceil",
    "RoundToInt": "Round",
    "Min": "Minimum",
    "Max": "Maximum",
    "ToFloat": "Identity",
}
_ON_TRUTHS = {"And": "LogicalAnd", "Or": "LogicalOr", "Not": "LogicalNot"}
_COMPARISONS = {"==": "Equal", "!=": "NotEqual", "<": "Less", "<=": "LessEqual", ">": "Greater", ">=": "GreaterEqual"}


class Symbols:
    """What each of torch's symbols stands for in the graph."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._numbers: dict[Any, Number] = {}
        self._values: dict[Any, Value] = {}

    def bind(self, size: Any, number: Number) -> None:
        """State what a size is. A symbol that only a linear expression has shown so far is solved for."""
        if not isinstance(size, torch.SymInt) or (expression := size.node.expr).is_number:
            return
        unbound = [symbol for symbol in expression.free_symbols if symbol not in self._numbers]
        if len(unbound) == 1:
            offset, rest = expression.as_coeff_Add()
            factor, symbol = rest.as_coeff_Mul()
            if symbol == unbound[0]:
                self._numbers[symbol] = (number - int(offset)) // int(factor)
        if unbound:
            self._numbers.setdefault(expression, number)

    def bind_result(self, example: Any, value: Value) -> None:
        """Take from a value the symbols that its example is the first to show."""
        if isinstance(example, torch.Tensor):
            for size, number in zip(example.shape, shape_of(value), strict=False):
                self.bind(size, number)
        elif isinstance(example, torch.SymInt):
            self.bind(example, self._builder.number_in(value))
        elif isinstance(example, SYMBOLIC):
            self._values[example.node.expr] = self._builder.reshape(value, [])

    def of(self, x: Any) -> Any:
        """A plain number as it is, a symbolic integer as a `Number`, and a symbolic float or bool as a scalar."""
        if isinstance(x, torch.SymInt):
            return self._number(x.node.expr)
        if isinstance(x, torch.SymBool):
            return self._truth(x.node.expr)
        return self._float(x.node.expr) if isinstance(x, torch.SymFloat) else x

    def _number(self, expression: Any) -> Number:
        if expression.is_Integer:
            return int(expression)
        if (number := self._numbers.get(expression)) is None:
            name = type(expression).__name__
            if name in _ON_SIZES and all(part.is_integer for part in expression.args):
                number = functools.reduce(_ON_SIZES[name], map(self._number, expression.args))
            elif expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
                number = math.prod([self._number(expression.base)] * int(expression.exp))
            else:
                number = self._builder.number_in(self._builder.cast(self._computed(expression), INT64))
            assert number is not None
            self._numbers[expression] = number
        return number

    def _float(self, expression: Any) -> Value:
        if expression in self._values:
            return self._builder.cast(self._values[expression], DataType.DT_DOUBLE)
        if expression.is_number:
            return self._builder.tensor(float(expression), DataType.DT_DOUBLE)
        if expression.is_integer:
            return self._builder.tensor(self._number(expression), DataType.DT_DOUBLE)
        return self._computed(expression)

    def _computed(self, expression: Any) -> Value:
        if (op_type := _ON_FLOATS.get(type(expression).__name__)) is None:
            raise UnsupportedError(f"the symbolic number {expression} can't be computed in a graph")
        return self._folded(op_type, [self._float(part) for part in expression.args])

    def _truth(self, expression: Any) -> Value:
        if expression in self._values:
            return self._values[expression]
        if isinstance(expression, sympy.Rel):
            return self._folded(_COMPARISONS[expression.rel_op], [self._float(part) for part in expression.args])
        if (op_type := _ON_TRUTHS.get(type(expression).__name__)) is None:
            return self._builder.tensor(bool(expression), BOOL)
        return self._folded(op_type, [self._truth(part) for part in expression.args])

    def _folded(self, op_type: str, operands: list[Value]) -> Value:
        call: Callable[..., Value] = functools.partial(self._builder.call, op_type)
        return call(*operands) if len(operands) == 1 else functools.reduce(call, operands)
