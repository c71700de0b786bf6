"""An editor for imported graphs: it computes each value once, and turns symbolic sizes into tensors where needed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ge_builder.error import UnsupportedError
from ge_builder.ir import Array, DataType, Graph, Node, Value, polynomial, sizes
from ge_builder.ir.dtypes import FLOATING, NARROW_FLOATS, to_numpy
from ge_builder.ir.polynomial import Kind, Number, Polynomial, Symbol
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.registry import op_for

BOOL, INT32, INT64, FLOAT = DataType.DT_BOOL, DataType.DT_INT32, DataType.DT_INT64, DataType.DT_FLOAT
VIEWS = frozenset({"Reshape", "Unsqueeze", "Squeeze"})
_SIZE_OPERATORS: dict[Any, str] = {
    polynomial.floor_quotient: "FloorDiv",
    polynomial.least: "Minimum",
    polynomial.greatest: "Maximum",
}


def shape_of(x: Value) -> list[Number]:
    """The sizes of x: ints, and polynomials for those that vary."""
    return [sizes.number_of(size) for size in x.type.shape]


def literal(x: Value) -> Array | None:
    """The elements of a Const that is no weight."""
    return x.type.value if x.node.is_constant and x.node.attrs["value"].origin is None else None


def operand(x: Value, slot: int = 0) -> Value:
    """An input of the node that makes x."""
    value = x.node.inputs[slot]
    assert value is not None
    return value


def unviewed(x: Value) -> Value:
    """The value whose elements x holds in another shape."""
    while x.node.op_type in VIEWS:
        x = operand(x)
    return x


def unwidened(x: Value) -> Value:
    """The half-precision value that x was cast from, or else x."""
    is_widened = x.node.op_type == "Cast" and x.type.dtype is FLOAT and operand(x).type.dtype in NARROW_FLOATS
    return operand(x) if is_widened else x


class Builder(Editor):
    """A call that was made before gives the earlier result, and one on small literals gives a Const.

    Any size may be a polynomial over the sizes of earlier values.
    """

    def __init__(self, graph: Graph | str) -> None:
        """Build on a graph, or on a new one of this name."""
        super().__init__(Graph(graph) if isinstance(graph, str) else graph)
        self._made: dict[Hashable, Node] = {}
        self._axes: dict[Number, tuple[Value, int]] = {}
        self._scalars: dict[Number, Value] = {}
        self._meanings: dict[Value, Number] = {}

    def call(self, op_type: str, /, *inputs: Any, **keywords: Any) -> Any:
        key = op_type, _key(inputs), _key([*keywords.items()])
        node = self._made.get(key)
        if node is not None and self._is_earlier(node):
            self._share(node)
        else:
            node = self.node(op_type, *inputs, **keywords)
            op = op_for(node)
            if not (op.has_effect or op.aliases):
                self._made[key] = node
            for value in node.outputs:
                self.note_sizes(value)
        outputs = node.outputs
        if outputs[0].type.value is not None and all(x is None or literal(x) is not None for x in node.inputs):
            outputs = [x if x.type.value is None else self.const(x.type.value) for x in outputs]
        return outputs[0] if len(outputs) == 1 and not node.output_counts else list(outputs)

    def _is_earlier(self, node: Node) -> bool:
        return node in self and self.position(node) < (*self._place, math.inf)

    def _share(self, node: Node) -> None:
        """A node that several modules use belongs to the module that holds them all."""
        if node.scope and node.scope != self.scope:
            pairs = zip(node.scope.split("."), self.scope.split("."), strict=False)
            node.scope = ".".join(name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            for x in node.inputs:
                if x is not None and literal(x) is not None:
                    x.node.scope = node.scope

    # Sizes

    def note_sizes(self, x: Value) -> None:
        """Remember x as a place where its sizes can be read."""
        if -1 in x.type.shape:
            for axis, size in enumerate(shape_of(x)):
                if size not in self._axes or not self._is_earlier(self._axes[size][0].node):
                    self._axes[size] = x, axis

    def define(self, number: Number, scalar: Value) -> None:
        """State that an int64 scalar holds this number."""
        if isinstance(number, Polynomial):
            self._scalars[number], self._meanings[scalar] = scalar, number

    def number_in(self, scalar: Value) -> Number:
        """The number that an integer tensor of one element holds: a new unknown if nothing says what it is."""
        if scalar not in self._meanings:
            (item,) = scalar.type.elements or (None,)
            if item is not None:
                return sizes.number_of(item)
            unknown = Polynomial.of(Symbol(scalar.name, Kind.OPAQUE, -math.inf))
            self.define(unknown, self.reshape(self.cast(scalar, INT64), []))
            self._meanings[scalar] = unknown
        return self._meanings[scalar]

    def scalar(self, number: Number) -> Value:
        """An int64 scalar that holds the number."""
        if not isinstance(number, Polynomial):
            return self.const(number, INT64)
        if number in self._scalars and self._is_earlier(self._scalars[number].node):
            return self._scalars[number]
        is_symbol = [(len(term), factor) for term, factor in number.terms.items()] == [(1, 1)]
        if not is_symbol and all(self._is_known(x) for term in number.terms for x in term):
            scalar = self._computed(number)
        elif number in self._axes and self._is_earlier(self._axes[number][0].node):
            x, axis = self._axes[number]
            scalar = self.call("GatherV2", self.call("Shape", x, dtype=INT64), np.int64(axis), np.int64(0))
        elif is_symbol and (symbol := next(iter(number.terms))[0]).function in _SIZE_OPERATORS:
            scalar = self.call(_SIZE_OPERATORS[symbol.function], *map(self.scalar, symbol.arguments))
        else:
            raise UnsupportedError(f"the size {number} is not that of any tensor so far")
        self._meanings[scalar] = number
        return scalar  # type: ignore[no-any-return]

    def _is_known(self, symbol: Symbol) -> bool:
        number = Polynomial.of(symbol)
        return number in self._axes or number in self._scalars or symbol.function in _SIZE_OPERATORS

    def _computed(self, number: Polynomial) -> Any:
        divisor = math.lcm(*(factor.denominator for factor in number.terms.values()))
        terms = []
        for term, factor in number.terms.items():
            parts = [self.scalar(Polynomial.of(symbol)) for symbol in term]
            parts += [self.scalar(int(factor * divisor))] * (factor * divisor != 1 or not term)
            terms.append(functools.reduce(functools.partial(self.call, "Mul"), parts))
        total = functools.reduce(functools.partial(self.call, "Add"), terms)
        return total if divisor == 1 else self.call("FloorDiv", total, divisor)

    def vector(self, numbers: Sequence[Number]) -> Any:
        """An operand that lists the numbers: a literal if all are fixed."""
        if all(isinstance(number, int) for number in numbers):
            return np.array(numbers, np.int64)
        return self.call("Pack", [self.scalar(number) for number in numbers])

    # The calls that everything needs

    def cast(self, x: Value, dtype: DataType) -> Value:
        if x.type.dtype is not dtype:
            x = unwidened(x)
        return x if x.type.dtype is dtype else self.call("Cast", x, dst_type=dtype)

    def tensor(self, x: Any, dtype: DataType) -> Value:
        """A value, a number or a size, in this dtype."""
        if isinstance(x, Polynomial):
            x = self.scalar(x)
        if isinstance(x, Value):
            return self.cast(x, dtype)
        with np.errstate(over="ignore"):
            return self.const(
                np.asarray(float(x) if dtype in FLOATING and isinstance(x, int) else x).astype(to_numpy(dtype))
            )

    def reshape(self, x: Value, shape: Sequence[Number]) -> Any:
        """x in a shape that holds no -1. The shape is a constant wherever one -1 and copied sizes can state it."""
        shape = list(shape)
        if shape == shape_of(x):
            return x
        for source in dict.fromkeys([unviewed(x), x]):
            if (y := self._view(source, shape)) is not None:
                return y
        return self.call("Reshape", x, self.vector(shape))

    def _view(self, x: Value, shape: list[Number]) -> Any:
        old = shape_of(x)
        if shape == old:
            return x
        if not shape:  # an empty list of sizes would be an empty tensor, which keeps a plan from being bound
            return self.call("Squeeze", x, axis=list(range(len(old))))
        wanted = [size if isinstance(size, int) else -1 for size in shape]
        if wanted.count(-1) > 1:
            wanted = [0 if size < 0 and old[k : k + 1] == [shape[k]] else size for k, size in enumerate(wanted)]
        if wanted.count(-1) <= 1 and (0 not in shape or -1 not in wanted):
            return self.call("Reshape", x, np.array(wanted, np.int64))
        if (axes := _ones_added(old, shape)) is not None:
            return self.call("Unsqueeze", x, axes=axes)
        return None if (axes := _ones_added(shape, old)) is None else self.call("Squeeze", x, axis=axes)

    def transpose(self, x: Value, order: Sequence[int]) -> Any:
        order, shape = [axis % len(order) for axis in order], shape_of(x)
        if x.node.op_type == "Transpose" and (before := literal(operand(x, 1))) is not None:
            return self.transpose(operand(x), before[order].tolist())
        if (moved := [axis for axis in order if shape[axis] != 1]) == sorted(moved):
            return self.reshape(x, [shape[axis] for axis in order])
        return self.call("Transpose", x, np.array(order, np.int64))

    def swap(self, x: Value, first: int = -2, second: int = -1) -> Any:
        """x with two axes exchanged."""
        order = list(range(x.type.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(x, order)

    def broadcast(self, x: Value, shape: Sequence[Number]) -> Any:
        old = shape_of(x)
        if [1] * (len(shape) - len(old)) + old == list(shape):
            return self.reshape(x, shape)
        return self.call("BroadcastTo", x, self.vector(shape))

    def full(self, shape: Sequence[Number], value: Any, dtype: DataType) -> Any:
        filling = self.reshape(self.tensor(value, dtype), [])
        return self.call("Fill", self.vector(shape), filling) if shape else filling

    def arange(self, end: Number) -> Any:
        return self.call("Range", self.scalar(0), self.scalar(end), self.scalar(1))

    def narrow(self, x: Value, axis: int, start: Number, length: Number) -> Any:
        """`length` indices of one axis, which must all exist."""
        axis %= x.type.rank
        if length == shape_of(x)[axis]:
            return x
        if isinstance(start, int) and isinstance(length, int):
            return self.call("StridedSliceV2", x, [start], [start + length], [axis], [1])
        offsets = [start if k == axis else 0 for k in range(x.type.rank)]
        lengths = [length if k == axis else -1 for k in range(x.type.rank)]
        return self.call("Slice", x, self.vector(offsets), self.vector(lengths))

    def concat(self, parts: Sequence[Value], axis: int) -> Any:
        return parts[0] if len(parts) == 1 else self.call("ConcatV2", list(parts), axis % parts[0].type.rank)


def _ones_added(short: Sequence[Number], long: Sequence[Number]) -> list[int] | None:
    """The axes of size 1 that `long` has beyond `short`, if that is all the difference."""
    rest, added = list(short), []
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if rest else added


def _key(x: Any) -> Any:
    if isinstance(x, Value):
        if (array := literal(x)) is None or array.size > 64:
            return x
        x = array
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype, x.shape, x.tobytes()
    return tuple(map(_key, x)) if isinstance(x, list | tuple) else (type(x), repr(x))
