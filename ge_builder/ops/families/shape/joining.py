"""Join tensors along an axis, and cut one into several."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Node, Proto, Shape, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.declare import DynamicInput, DynamicOutput, Input, Output
from ge_builder.ops.families.shape.views import Mover
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.inference.rules import axis_of, differ, integer_scalar, integer_vector, may_equal, merge, with_size
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import int64_vector, known_int

_JOINED = d.BASIC | d.FLOAT8S | d.dtypes("BOOL FLOAT8_E8M0")
_SPLIT = d.BASIC - d.dtypes("COMPLEX32") | {d.BOOL}
_STRING = d.dtypes("STRING")
_N = Attr("N", d.Int, 1)


class _Join(Mover):
    same_count = ("x", "N")
    promotes = ("x",)
    one_dtype = True
    N: int

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        if self.N == 1 and node.input_counts:  # GE counts the tensors where a file leaves N at its default
            self.N = node.input_counts[0]

    def _common_shape(self, x: Sequence[TensorType], free_axis: int | None = None) -> Shape:
        """What the tensors say of the shape that they share, with -1 at `free_axis`."""
        if not x:
            raise OperatorError("x must hold at least one tensor")
        ranked = [(k, item) for k, item in enumerate(x) if item.ranked]
        if not ranked:
            return UNKNOWN_RANK
        first, model = ranked[0]
        axis = None if free_axis is None else axis_of(free_axis, model.rank, "concat_dim")
        common: Shape = (-1,) * model.rank
        for k, item in ranked:
            shape = item.shape if axis is None or item.rank != model.rank else with_size(item.shape, axis, -1)
            if not may_equal(common, shape):
                apart = "" if axis is None else f" apart from axis {axis}"
                raise ShapeError(f"x[{k}] {item} must have the shape of x[{first}] {model} and of the others{apart}")
            common = merge(common, shape)
        return common

    def _concatenated(self, x: Sequence[TensorType], concat_dim: TensorType) -> TensorType:
        axis = integer_scalar("concat_dim", concat_dim)
        if len(x) == 1 and not x[0].rank:
            return x[0]
        x = [item if item.rank else TensorType(item.dtype, (1,)) for item in x]
        if axis is None:
            shape = self._common_shape([TensorType(t.dtype, (-1,) * t.rank) if t.ranked else t for t in x])
        elif (shape := self._common_shape(x, axis)) != UNKNOWN_RANK:
            shape = with_size(shape, axis, sizes.total(item.shape[axis] if item.ranked else -1 for item in x))
        return TensorType(x[0].dtype, shape)

    def _concatenation(self, x: Sequence[TensorType], concat_dim: TensorType) -> IndexRule | None:
        if concat_dim.value is None or not all(item.rank for item in x):
            return None
        parts, joined = _pieces(x[0].rank, concat_dim.value.item(), len(x))
        return IndexRule({"x": parts}, {"y": joined}, linear=["x"], copies=True)

    def _joined(self, x: Sequence[Array], concat_dim: Array) -> Array:
        return x[0] if len(x) == 1 else np.concatenate(list(map(np.atleast_1d, x)), concat_dim.item())

    def _emit_joined(self, onnx: Emitter, x: Sequence[Operand], concat_dim: Operand) -> Operand:
        axis = known_int(concat_dim)
        if len(x) == 1:
            return x[0]
        return onnx.Concat(*(item if item.rank else onnx.Unsqueeze(item, [0]) for item in x), axis=axis)


def _pieces(rank: int, axis: int, count: int) -> tuple[list[str], str]:
    """The axes of `count` tensors that differ along `axis`, and those of the tensor that joins them."""
    names = [f"p{k}" for k in range(count)]
    return [axes(rank, {axis: name}) for name in names], axes(rank, {axis: f"[{'|'.join(names)}]"})


class Concat(_Join):
    """y = the tensors x joined along the existing axis `concat_dim`. A scalar counts as a vector of one element."""

    proto = Proto([Input("concat_dim", d.INDEX), DynamicInput("x", _JOINED)], [Output("y", _JOINED)], [_N])

    def infer(self, concat_dim: TensorType, x: Sequence[TensorType]) -> TensorType:
        return self._concatenated(x, concat_dim)

    def index_rule(self, concat_dim: TensorType, x: Sequence[TensorType]) -> IndexRule | None:
        return self._concatenation(x, concat_dim)

    def kernel(self, concat_dim: Array, x: Sequence[Array]) -> Array:
        return self._joined(x, concat_dim)

    def lower(self, onnx: Emitter, concat_dim: Operand, x: Sequence[Operand]) -> Operand:
        return self._emit_joined(onnx, x, concat_dim)


class ConcatV2(_Join):
    __doc__ = Concat.__doc__

    proto = Proto(
        [DynamicInput("x", _JOINED | _STRING), Input("concat_dim", d.INDEX)], [Output("y", _JOINED | _STRING)], [_N]
    )

    def infer(self, x: Sequence[TensorType], concat_dim: TensorType) -> TensorType:
        return self._concatenated(x, concat_dim)

    def index_rule(self, x: Sequence[TensorType], concat_dim: TensorType) -> IndexRule | None:
        return self._concatenation(x, concat_dim)

    def kernel(self, x: Sequence[Array], concat_dim: Array) -> Array:
        return self._joined(x, concat_dim)

    def lower(self, onnx: Emitter, x: Sequence[Operand], concat_dim: Operand) -> Operand:
        return self._emit_joined(onnx, x, concat_dim)


def _stack(rank: int, axis: int, count: int) -> tuple[list[str], str, dict[str, int]]:
    """Like `_pieces`, for tensors that lack the axis. Each has its piece, of size 1, as a factor of its first axis."""
    names = [f"p{k}" for k in range(count)]
    first, *others = axes(rank, {axis: ""}).split()
    parts = [" ".join([f"({name} {first})", *others]) for name in names]
    return parts, _pieces(rank, axis, count)[1], dict.fromkeys(names, 1)


class Pack(_Join):
    """y = the tensors x, all of one shape, stacked along the new axis `axis`."""

    _TYPES = d.BASIC | _STRING | {d.BOOL}
    proto = Proto([DynamicInput("x", _TYPES)], [Output("y", _TYPES)], [Attr("axis", d.Int, 0), _N])

    def infer(self, x: Sequence[TensorType]) -> TensorType:
        shape = self._common_shape(x)
        if shape != UNKNOWN_RANK:
            axis = axis_of(self.axis, len(shape) + 1)
            shape = (*shape[:axis], len(x), *shape[axis:])
        return TensorType(x[0].dtype, shape)

    def index_rule(self, x: Sequence[TensorType]) -> IndexRule | None:
        if not x[0].rank:
            return None
        part, stacked, ones = _stack(x[0].rank + 1, self.axis, len(x))
        return IndexRule({"x": part}, {"y": stacked}, ones, linear=["x"], copies=True)

    def kernel(self, x: Sequence[Array]) -> Array:
        return np.stack(x, self.axis)

    def lower(self, onnx: Emitter, x: Sequence[Operand]) -> Operand:
        return onnx.Concat(*(onnx.Unsqueeze(item, [self.axis]) for item in x), axis=self.axis)


class _Split(Mover):
    same_count = ("y", "num_split")
    reads_part_of = ("x",)

    def check_attrs(self) -> None:
        if self.num_split < 1:
            raise OperatorError(f"num_split={self.num_split} must be at least 1")

    def _axis(self, x: TensorType, split_dim: TensorType) -> int | None:
        axis = integer_scalar("split_dim", split_dim)
        return axis_of(axis, x.rank, "split_dim") if axis is not None and x.ranked else None

    def _unknown_parts(self, x: TensorType) -> list[TensorType]:
        return [TensorType(x.dtype, (-1,) * x.rank if x.ranked else UNKNOWN_RANK)] * int(self.num_split)

    def _parts(self, x: Array, split_dim: Array) -> list[Array]:
        axis = split_dim.item()
        return np.split(x, np.cumsum([part.shape[axis] for part in self.results[:-1]], dtype=int), axis)


class Split(_Split):
    """y = x cut into `num_split` equal parts along the axis `split_dim`."""

    proto = Proto(
        [Input("split_dim", {d.INT32}), Input("x", _SPLIT)], [DynamicOutput("y", _SPLIT)], [Attr("num_split", d.Int)]
    )

    def infer(self, split_dim: TensorType, x: TensorType) -> list[TensorType]:
        axis, count = self._axis(x, split_dim), int(self.num_split)
        if axis is None:
            return self._unknown_parts(x)
        size = x.shape[axis]
        if size > 0 and size % count:
            raise ShapeError(f"axis {axis} of x {x} does not divide into {count} equal parts; SplitV takes sizes")
        return [TensorType(x.dtype, with_size(x.shape, axis, sizes.quotient(size, count)))] * count

    def index_rule(self, split_dim: TensorType, x: TensorType) -> IndexRule | None:
        if split_dim.value is None:
            return None
        axis, names = split_dim.value.item(), [f"p{k}" for k in range(self.num_split)]
        joined = axes(x.rank, {axis: f"[{'|'.join(f'({name} n)' for name in names)}]"})
        parts = [axes(x.rank, {axis: f"({name} n)"}) for name in names]
        return IndexRule({"x": joined}, {"y": parts}, dict.fromkeys(names, 1), linear=["x"], copies=True)

    def kernel(self, split_dim: Array, x: Array) -> list[Array]:
        return self._parts(x, split_dim)

    def lower(self, onnx: Emitter, split_dim: Operand, x: Operand) -> list[Operand]:
        axis, count = known_int(split_dim), self.num_split
        size = x.shape[axis]
        # Given the sizes, ONNX refuses an uneven split; given only their number, it makes one.
        parts = [size // count] * count if size >= 0 else onnx.Expand(onnx.dim(x, axis) / count, [count])
        return onnx.multi("Split", count, x, parts, axis=axis)


class SplitV(_Split):
    """y = x cut along the axis `split_dim` into parts of `size_splits`, of which one may be -1, for the rest."""

    proto = Proto(
        [Input("x", _SPLIT | _STRING), Input("size_splits", d.INDEX), Input("split_dim", d.INDEX)],
        [DynamicOutput("y", _SPLIT | _STRING)],
        [Attr("num_split", d.Int)],
    )

    notes = ("Warns of a size of 0.",)

    def limits(self, x: TensorType, size_splits: TensorType, split_dim: TensorType) -> Iterator[str]:
        if 0 in (size_splits.ints or ()):
            yield "size_splits holds 0, and each part must have an element"

    @staticmethod
    def implied_count(types: Sequence[TensorType], attrs: Mapping[str, Any]) -> int | None:
        return types[1].size if types[1].size >= 0 else None

    def infer(self, x: TensorType, size_splits: TensorType, split_dim: TensorType) -> list[TensorType]:
        given = integer_vector("size_splits", size_splits)
        if given is not None and len(given) != self.num_split:
            raise ShapeError(f"size_splits {size_splits} must hold one size for each of num_split={self.num_split}")
        known = [size for size in given or () if size is not None]
        if known.count(-1) > 1 or min(known, default=0) < -1:
            raise ShapeError(f"size_splits {known} may hold one -1 and no other negative size")
        axis = self._axis(x, split_dim)
        if axis is None:
            return self._unknown_parts(x)
        parts = [-1 if size is None else size for size in size_splits.elements or [None] * self.num_split]
        if x.shape[axis] >= 0 and len(known) == len(parts):
            rest = x.shape[axis] - sum(size for size in known if size >= 0)
            if rest < 0 or (rest and -1 not in known):
                raise ShapeError(f"size_splits {known} must add up to {x.shape[axis]}, axis {axis} of x {x}")
        if given is not None and -1 in known:
            last = given.index(-1)
            parts[last] = sizes.minus(x.shape[axis], sizes.total(parts[:last] + parts[last + 1 :]))
        return [TensorType(x.dtype, with_size(x.shape, axis, size)) for size in parts]

    def index_rule(self, x: TensorType, size_splits: TensorType, split_dim: TensorType) -> IndexRule | None:
        if split_dim.value is None:
            return None
        parts, joined = _pieces(x.rank, split_dim.value.item(), self.num_split)
        states = {"size_splits": " ".join(f"p{k}" for k in range(self.num_split))}
        return IndexRule({"x": joined}, {"y": parts}, linear=["x"], states=states, copies=True)

    def kernel(self, x: Array, size_splits: Array, split_dim: Array) -> list[Array]:
        return self._parts(x, split_dim)

    def lower(self, onnx: Emitter, x: Operand, size_splits: Operand, split_dim: Operand) -> list[Operand]:
        axis = known_int(split_dim)
        inferred = [part.shape[axis] for part in self.results]
        if size_splits.value is not None and -1 not in inferred:
            return onnx.multi("Split", self.num_split, x, inferred, axis=axis)
        given = int64_vector(onnx, size_splits)
        is_rest = onnx.Equal(given, -1)
        onnx.require(onnx.LessOrEqual(onnx.ReduceSum(onnx.cast(is_rest, d.INT64)), 1))
        parts = onnx.Where(is_rest, onnx.dim(x, axis) - onnx.ReduceSum(given) - 1, given)
        onnx.require(onnx.GreaterOrEqual(parts, 0))
        return onnx.multi("Split", self.num_split, x, parts, axis=axis)


class Unpack(Mover):
    """y[i] = slice i of x along `axis`, which is dropped; `num` is that axis's size."""

    proto = Proto([Input("x", d.BASIC)], [DynamicOutput("y", d.BASIC)], [Attr("num", d.Int), Attr("axis", d.Int, 0)])
    same_count = ("y", "num")

    @staticmethod
    def implied_count(types: Sequence[TensorType], attrs: Mapping[str, Any]) -> int | None:
        x, axis = types[0], attrs["axis"]
        size = x.shape[axis] if axis in range(-x.rank, x.rank) and hasattr(axis, "__index__") else -1
        return size if size >= 0 else None

    def infer(self, x: TensorType) -> list[TensorType]:
        if not x.ranked:
            return [x] * int(self.num)
        axis = axis_of(self.axis, x.rank)
        if differ(x.shape[axis], self.num):
            raise ShapeError(f"num={self.num} must be {x.shape[axis]}, the size of axis {axis} of x {x}")
        return [TensorType(x.dtype, x.shape[:axis] + x.shape[axis + 1 :])] * int(self.num)

    def index_rule(self, x: TensorType) -> IndexRule | None:
        if x.rank == 1 or not self.num:
            return None
        parts, stacked, ones = _stack(x.rank, self.axis, self.num)
        return IndexRule({"x": stacked}, {"y": parts}, ones, linear=["x"], copies=True)

    def kernel(self, x: Array) -> list[Array]:
        return list(np.moveaxis(x, self.axis, 0))

    def lower(self, onnx: Emitter, x: Operand) -> list[Operand]:
        parts = onnx.multi("Split", self.num, x, [1] * self.num, axis=self.axis) if self.num else []
        return [onnx.Squeeze(part, [self.axis]) for part in parts]
