"""Copy, reorder, flatten, broadcast and mirror a tensor, as PyTorch's views do."""

from __future__ import annotations

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.shape.views import Mover
from ge_builder.ops.inference.rules import broadcast_shapes, distinct_axes, integer_vector
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import int64_vector, widened_if


class TensorMove(Mover):
    """y = a copy of x, which an operator that writes in place may then change without touching x."""

    _TYPES = d.REAL_NUMBER | d.FLOAT8S | d.dtypes("BOOL COMPLEX32 COMPLEX64")
    proto = Proto([Input("x", _TYPES)], [Output("y", _TYPES)])

    def infer(self, x: TensorType) -> TensorType:
        return x

    def kernel(self, x: Array) -> Array:
        return x.copy()

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Identity(x)


class Permute(Mover):
    """y = x with its axes reordered: axis i of y is axis order[i] of x. `order` names each axis once."""

    _TYPES = d.dtypes("FLOAT16 FLOAT")
    proto = Proto([Input("x", _TYPES)], [Output("y", _TYPES)], [Attr("order", d.ListInt, [0])])

    def _order(self) -> tuple[int, ...]:
        return distinct_axes(self.order, len(self.order), "order")

    def infer(self, x: TensorType) -> TensorType:
        if x.ranked and x.rank != len(self.order):
            raise ShapeError(f"order {self.order} must name each of the {x.rank} axes of x {x}")
        return TensorType(x.dtype, tuple(x.shape[axis] if x.ranked else -1 for axis in self._order()))

    def kernel(self, x: Array) -> Array:
        return x.transpose(self.order)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        return onnx.Transpose(x, perm=self._order()) if x.rank else x


class Expand(Mover):
    """y = x broadcast with `shape`, which has at least as many axes. A size of 1 or -1 there keeps that of x."""

    _TYPES = d.FLOATS | d.INDEX | d.dtypes("INT8 UINT8 BOOL")
    proto = Proto([Input("x", _TYPES), Input("shape", d.INDEX)], [Output("y", _TYPES)])

    def infer(self, x: TensorType, shape: TensorType) -> TensorType:
        given = integer_vector("shape", shape)
        if given is None:
            return TensorType(x.dtype, UNKNOWN_RANK)
        if any(size is not None and size < -1 for size in given):
            raise ShapeError(f"shape {list(given)} may hold no negative size but -1")
        wanted = tuple(-1 if size is None else 1 if size == -1 else size for size in given)
        own = x.shape if x.ranked else (-1,) * len(wanted)
        if len(wanted) < len(own) or (sizes := broadcast_shapes(own, wanted)) is None:
            raise ShapeError(f"x {x} does not broadcast to shape {list(given)}")
        return TensorType(x.dtype, sizes)

    def kernel(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, shape: Operand) -> Operand:
        sizes = int64_vector(onnx, shape)
        if sizes.value is None:
            onnx.require(onnx.GreaterOrEqual(sizes, -1))
        return onnx.Expand(
            widened_if(onnx, x, [d.BF16]), onnx.Abs(sizes) if sizes.value is None else np.abs(sizes.value)
        )
