"""A tensor's shape, and the same elements in another one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ge_builder import ir
from ge_builder.error import OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.indexing.views import reshaping
from ge_builder.ops.inference.fold import with_elements
from ge_builder.ops.inference.rules import (
    axis_of,
    differ,
    distinct_axes,
    index_dtype,
    integer_scalar,
    integer_vector,
    product,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import int64_vector, known_int, known_ints


class Mover(Op):
    """An operator that only moves the elements of its input `x`."""

    moves = ("x",)
    any_rank = any_dtype = True


class Shape(Mover):
    """y = the sizes of x, as a vector of `dtype`: int32 by default, or int64."""

    proto = Proto([Input("x", d.ALL)], [Output("y", d.INDEX)], [Attr("dtype", d.Int, int(d.INT32))])
    knows_values = gives_shape = True
    reads_part_of = ("x",)

    def infer(self, x: TensorType) -> TensorType:
        dtype = index_dtype("dtype", self.dtype)
        if not x.ranked:
            return TensorType(dtype, (-1,))
        if dtype is d.INT32 and max(x.shape, default=0) >= 2**31:
            raise OutOfRangeError(f"a size of x {x} does not fit in int32; pass dtype=DataType.DT_INT64")
        return with_elements(TensorType(dtype, (x.rank,)), [None if type(n) is int and n < 0 else n for n in x.shape])

    def kernel(self, x: Array) -> Array:
        return np.array(x.shape, np.int64)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Shape(x)


class _View(Mover):
    def kernel(self, x: Array, *_: Array) -> Array:
        return x.reshape(self.results[0].shape)

    def index_rule(self, x: TensorType, *_: TensorType) -> IndexRule | None:
        return reshaping(x.shape, self.results[0].shape)


class Reshape(_View):
    """y = the elements of x, in row-major order, in `shape`.

    One size may be -1, for whatever is left. A 0 copies x's size at that index; it is a real 0 if x is empty and no
    size is -1 (a guess), or if the private attribute `allowzero` is 1. As in Caffe, only `num_axes` axes from
    `axis` are reshaped, and -1 means all the rest.
    """

    proto = Proto(
        [Input("x", d.ALL), Input("shape", d.INDEX)],
        [Output("y", d.ALL)],
        [Attr("axis", d.Int, 0), Attr("num_axes", d.Int, -1)],
    )

    @property
    def _whole(self) -> bool:
        return bool(self.axis == 0 and self.num_axes == -1)

    @property
    def _allows_zero(self) -> bool:
        return bool(self.node.attrs.get("allowzero") == 1)

    def _span(self, rank: int) -> tuple[int, int]:
        start = self.axis if self.axis >= 0 else self.axis + rank + 1
        stop = rank if self.num_axes == -1 else start + self.num_axes
        if not 0 <= start <= stop <= rank:
            raise ShapeError(f"axis={self.axis} and num_axes={self.num_axes} are no range of x's {rank} axes")
        return start, stop

    def infer(self, x: TensorType, shape: TensorType) -> TensorType:
        wanted = integer_vector("shape", shape)
        if wanted is None or not (x.ranked or self._whole):
            return TensorType(x.dtype, UNKNOWN_RANK)
        if wanted.count(-1) > 1 or any(size is not None and size < -1 for size in wanted):
            raise ShapeError(f"shape {_listed(wanted)} may hold one -1 and no other negative size")
        if not x.ranked:
            return TensorType(x.dtype, tuple(size or -1 for size in wanted))
        start, stop = self._span(x.rank)
        return TensorType(x.dtype, x.shape[:start] + self._resolved(x, x.shape[start:stop], shape) + x.shape[stop:])

    def _resolved(self, x: TensorType, old: ir.Shape, shape: TensorType) -> ir.Shape:
        wanted, elements = shape.ints or (), shape.elements or ()
        literal = self._allows_zero or (0 in x.shape and -1 not in wanted)
        copied = [] if literal else [k for k, size in enumerate(wanted) if size == 0]
        if copied and copied[-1] >= len(old):
            if -1 in x.shape and -1 not in wanted:  # x may turn out to be empty
                return tuple(size or -1 for size in wanted)
            raise ShapeError(f"the 0 at index {copied[-1]} of shape {_listed(wanted)} has no size of x {x} to copy")
        new = [old[k] if k in copied else -1 if size is None else size for k, size in enumerate(elements)]
        # Copied sizes cancel, so the rest can be worked out even where they are unknown.
        have = product(size for k, size in enumerate(old) if k not in copied)
        given = product(size for k, size in enumerate(new) if k not in copied and wanted[k] != -1)
        if None not in wanted and (
            differ(have, given) if -1 not in wanted else not given or (have >= 0 and have % given)
        ):
            raise ShapeError(f"the elements of x {x} don't fill shape {_listed(wanted)} exactly")
        if -1 in wanted:
            new[wanted.index(-1)] = sizes.quotient(have, given)
        return tuple(new)

    def index_rule(self, x: TensorType, shape: TensorType) -> IndexRule:  # type: ignore[override]
        y = self.results[0]
        start, stop = self._span(x.rank)
        return reshaping(x.shape, y.shape, stated=("shape", slice(start, y.rank - x.rank + stop)))

    def lower(self, onnx: Emitter, x: Operand, shape: Operand) -> Operand:
        y = self.results[0]
        if y.static and shape.value is not None and -1 not in x.shape:
            return onnx.Reshape(x, y.shape, allowzero=1)
        wanted = int64_vector(onnx, shape)
        if -1 in x.shape and (shape.value is None or not shape.value.all()):
            onnx.require(onnx.Greater(onnx.Shape(x), 0))  # an empty x reads a 0 differently, so the kernel takes over
        if not self._whole:
            start, stop = self._span(x.rank)
            wanted = onnx.Concat(onnx.Shape(x, end=start), wanted, onnx.Shape(x, start=stop), axis=0)
        return onnx.Reshape(x, wanted, allowzero=int(self._allows_zero))


def _listed(sizes: Sequence[int | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"


class Squeeze(_View):
    """y = x without the axes `axis`, which must have size 1; by default without every axis of size 1."""

    proto = Proto([Input("x", d.ALL)], [Output("y", d.ALL)], [Attr("axis", d.ListInt, [])])

    def infer(self, x: TensorType) -> TensorType:
        if not x.ranked or not (self.axis or x.static):
            return TensorType(x.dtype, UNKNOWN_RANK)
        axes = self._axes(x.shape)
        for axis in axes:
            if differ(x.shape[axis], 1):
                raise ShapeError(f"axis {axis} of x {x} has size {x.shape[axis]}, and only size 1 can be squeezed")
        return TensorType(x.dtype, tuple(size for k, size in enumerate(x.shape) if k not in axes))

    def _axes(self, shape: ir.Shape) -> tuple[int, ...]:
        return tuple(axis_of(axis, len(shape)) for axis in self.axis) or tuple(k for k, n in enumerate(shape) if n == 1)

    def index_rule(self, x: TensorType, *_: TensorType) -> IndexRule | None:
        squeezed = self._axes(x.shape)
        if not squeezed:  # a part of size 1 would lose its axis
            return None
        return replace(reshaping(x.shape, self.results[0].shape), states={"axis": " ".join(map(str, squeezed))})

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        axes = self._axes(x.shape)
        return onnx.Squeeze(x, sorted(set(axes))) if axes else x


def _with_ones(shape: ir.Shape, axes: Sequence[int], name: str) -> ir.Shape:
    rank, old = len(shape) + len(axes), iter(shape)
    added = distinct_axes(axes, rank, name)
    return tuple(1 if k in added else next(old) for k in range(rank))


class Unsqueeze(_View):
    """y = x with a new axis of size 1 at each of `axes`, which count the axes of y."""

    proto = Proto([Input("x", d.ALL)], [Output("y", d.ALL)], [Attr("axes", d.ListInt, [])])

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.dtype, _with_ones(x.shape, self.axes, "axes") if x.ranked else UNKNOWN_RANK)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Unsqueeze(x, self.axes) if self.axes else x


class ExpandDims(_View):
    """y = x with a new axis of size 1 at `axis`, which counts the axes of y."""

    proto = Proto([Input("x", d.ALL), Input("axis", d.INDEX)], [Output("y", d.ALL)])

    def infer(self, x: TensorType, axis: TensorType) -> TensorType:
        given = integer_scalar("axis", axis)
        if not x.ranked:
            return x
        return TensorType(x.dtype, (-1,) * (x.rank + 1) if given is None else _with_ones(x.shape, [given], "axis"))

    def lower(self, onnx: Emitter, x: Operand, axis: Operand) -> Operand:
        return onnx.Unsqueeze(x, [known_int(axis)])


class Transpose(Mover):
    """y = x with its axes reordered: axis i of y is axis perm[i] of x."""

    _TYPES = d.BASIC | d.FLOAT8S | {d.BOOL}
    proto = Proto([Input("x", _TYPES), Input("perm", d.INDEX)], [Output("y", _TYPES)])
    most_axes = 8

    def infer(self, x: TensorType, perm: TensorType) -> TensorType:
        order = integer_vector("perm", perm)
        if order is None:
            return TensorType(x.dtype, (-1,) * x.rank if x.ranked else UNKNOWN_RANK)
        shape = x.shape if x.ranked else (-1,) * len(order)
        if len(order) != len(shape):
            raise ShapeError(f"perm {_listed(order)} must name each of the {x.rank} axes of x {x}")
        distinct_axes((axis for axis in order if axis is not None), len(shape), "perm")
        return TensorType(x.dtype, tuple(-1 if axis is None else shape[axis] for axis in order))

    def index_rule(self, x: TensorType, perm: TensorType) -> IndexRule | None:
        if perm.value is None:
            return None
        order = " ".join(f"a{axis % x.rank}" for axis in perm.value.ravel().tolist())
        return IndexRule({"x": axes(x.rank)}, {"y": order}, linear=["x"], copies=True)

    def kernel(self, x: Array, perm: Array) -> Array:
        return x.transpose(perm.ravel().tolist())

    def lower(self, onnx: Emitter, x: Operand, perm: Operand) -> Operand:
        order = [axis_of(axis, x.rank) for axis in known_ints(perm)]
        return x if order == sorted(order) else onnx.Transpose(x, perm=order)
