"""The editor that converters build with. It folds what is constant, and computes each shape only once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ge_builder.formats.standard_onnx.problems import Refusal, Unknown
from ge_builder.ir import DataType, Graph, Node, TensorData, TensorType, Value, sizes
from ge_builder.ir.dtypes import NARROW_FLOATS, to_numpy
from ge_builder.ir.polynomial import Kind, Polynomial, Symbol
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.inference.rules import axis_of

INT64 = DataType.DT_INT64
_INDEX = (DataType.DT_INT32, INT64)
_SMALL = 64


def rank(x: Value) -> int:
    if not x.type.ranked:
        raise Unknown("the rank of an operand is known only at run time")
    return x.type.rank


def ints(x: Value | None) -> list[int] | None:
    """The elements of an index tensor, if all are known."""
    return None if x is None or x.type.value is None else x.type.value.ravel().tolist()


def count(x: Value) -> int:
    if x.type.size < 0:
        raise Unknown("the length of a list of axes or sizes is known only at run time")
    if x.type.size > _SMALL:
        raise Refusal(f"it lists more than {_SMALL} axes or sizes")
    return x.type.size


def axis_from_start(x: Value, axis: int) -> int:
    return axis_of(axis, x.type.rank) if x.type.ranked else axis


class Names:
    """The names of a model's nodes, which differ across its subgraphs too."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._numbers = itertools.count()

    def claim(self, name: str, *, numbered: bool = False) -> str:
        found = name
        while numbered or found in self.taken:
            found, numbered = f"{name}_{next(self._numbers)}", False
        self.taken.add(found)
        return found


class OnnxEditor(Editor):
    def __init__(self, name: str, names: Names) -> None:
        super().__init__(Graph(name))
        self.names = names
        self._by_content: dict[Hashable, Value] = {}
        self._from_weights: set[Value] = set()

    def _name_for(self, op_type: str) -> str:
        return self.names.claim(op_type, numbered=True)

    def feed(self, index: int, x: TensorType, name: str, size_names: Sequence[str]) -> Value:
        """An input of the model. While it is converted its sizes may be 0, so no folding fails an empty KV cache."""
        value = self.input(index, x, name)
        if -1 in x.shape:
            value.declare().set_shape(x.shape, size_names)
            symbols = (Symbol(given or f"{name}[{k}]", Kind.NAMED, low=0) for k, given in enumerate(size_names))
            shape = [n if n >= 0 else sizes.Size(Polynomial.of(s)) for n, s in zip(x.shape, symbols, strict=True)]
            value.type = TensorType(x.dtype, tuple(shape))
            for axis in range(x.rank):  # later uses of a size then read it from here
                self.vector([self.size(value, axis)])
        return value

    def weight(self, name: str, data: TensorData) -> Value:
        """An initializer. Scalars and short lists of indices are an operator's arguments, and get no origin."""
        if not data.shape or (data.dtype in _INDEX and len(data.shape) == 1 and data.type.size <= _SMALL):
            data.origin = None
        value = self.const(data)
        self.rename(value.node, name)
        if data.origin is not None:
            self._from_weights.add(value)
        return value

    def const(self, value: Any, dtype: DataType | None = None) -> Value:
        if isinstance(value, TensorData):
            return super().const(value)
        array = np.asarray(value, None if dtype is None else to_numpy(dtype))
        if array.size > _SMALL:
            return super().const(array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._by_content or self._by_content[key].node not in self:
            self._by_content[key] = super().const(array)
        return self._by_content[key]

    def call(self, op_type: str, /, *inputs: Any, **keywords: Any) -> Any:
        node = self.node(op_type, *inputs, **keywords)
        results = [self._settled(node, value) for value in node.outputs]
        return results[0] if len(results) == 1 and not node.output_counts else results

    def _settled(self, node: Node, value: Value) -> Value:
        x = value.type
        if x.value is not None:
            if x.dtype in _INDEX or self._from_weights.isdisjoint(node.inputs):
                return self.const(x.value)
            self._from_weights.add(value)
        elif x.partial is not None and None not in (items := x.elements or ()):
            key = (x.dtype, x.shape, tuple(sizes.number_of(item or 0) for item in items))
            if key not in self._by_content or self._by_content[key].node not in self:
                self._by_content[key] = value
            return self._by_content[key]
        return value

    def value(self, op_type: str, /, *inputs: Any, **keywords: Any) -> Value:
        """`call`, which gives the first output."""
        node = self.node(op_type, *inputs, **keywords)
        return self._settled(node, node.outputs[0])

    def cast(self, x: Value, dtype: DataType) -> Value:
        return x if x.type.dtype is dtype else self.value("Cast", x, dst_type=dtype)

    def widened(self, x: Value) -> Value:
        return self.cast(x, DataType.DT_FLOAT) if x.type.dtype in NARROW_FLOATS else x

    def axes_from_start(self, x: Value, axes: Value) -> Value:
        known = ints(axes)
        return axes if known is None else self.const([axis_from_start(x, axis) for axis in known], INT64)

    def like(self, x: Value, number: float) -> Value:
        """A scalar of x's dtype."""
        if not x.type.typed:
            raise Unknown("the dtype of an operand is known only at run time")
        return self.const(number, x.type.dtype)

    def shape(self, x: Value) -> Value:
        """Sizes that were read before are not read from x, so that a shape does not wait for an activation."""
        if x.type.ranked and not x.type.static:
            found = [n if n >= 0 else self._by_content.get((INT64, (), (sizes.number_of(n),))) for n in x.type.shape]
            if None not in found:
                return self.vector([size for size in found if size is not None])
        return self.value("Shape", x, dtype=INT64)

    def size(self, x: Value, axis: int | Value) -> Value:
        """The size of an axis, as a scalar."""
        if isinstance(axis, int) and x.type.ranked:
            return self.value("GatherV2", self.shape(x), axis_of(axis, x.type.rank), 0)
        return self.value("GatherV2", self.shape(x), axis, 0, negative_index_support=True)

    def sizes(self, x: Value) -> list[Value]:
        return [self.size(x, axis) for axis in range(rank(x))]

    def item(self, vector: Value, index: int) -> Value:
        return self.value("GatherV2", vector, index, 0)

    def vector(self, items: Sequence[Value | int]) -> Value:
        """Integer scalars as an int64 vector."""
        if not items:
            return self.const([], INT64)
        return self.value(
            "Pack", [self.cast(x, INT64) if isinstance(x, Value) else self.const(x, INT64) for x in items]
        )

    def product(self, items: Sequence[Value]) -> Value:
        result = items[0] if items else self.const(1, INT64)
        for item in items[1:]:
            result = self.value("Mul", result, item)
        return result

    def reshape(self, x: Value, shape: Sequence[Value | int]) -> Value:
        return self.value("Reshape", x, self.vector(shape))

    def scalar(self, x: Value) -> Value:
        return x if x.type.shape == () else self.reshape(x, [])

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == list(range(x.type.rank)) else self.value("Transpose", x, list(order))

    def along(self, vector: Value, axis: int, axes: int) -> Value:
        """A vector that broadcasts along one of so many axes."""
        later = axes - 1 - axis_of(axis, axes)
        return self.value("Unsqueeze", vector, axes=range(1, later + 1)) if later else vector

    def from_start(self, index: Value, size: Value) -> Value:
        """Indices that may count from the end of an axis of `size`, counted from its start."""
        if index.type.value is not None and not (index.type.value < 0).any():
            return index
        wrapped = self.value("Add", index, self.cast(size, index.type.dtype))
        return self.value("SelectV2", self.value("Less", index, 0), wrapped, index)
