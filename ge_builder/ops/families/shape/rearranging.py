"""Copy, reorder, flatten, broadcast and mirror a tensor, as PyTorch's views do."""

from __future__ import annotations

import functools

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Node, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.shape.growing import _Pad
from ge_builder.ops.families.shape.views import Mover, _View
from ge_builder.ops.indexing.rule import IndexRule, elementwise
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.rules import axis_of, broadcast_shapes, distinct_axes, integer_vector, product
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import END, int64_vector, known_ints, widened_if


class TensorMove(Mover):
    """y = a copy of x, which an operator that writes in place may then change without touching x."""

    _TYPES = d.REAL_NUMBER | d.FLOAT8S | d.dtypes("BOOL COMPLEX32 COMPLEX64")
    proto = Proto([Input("x", _TYPES)], [Output("y", _TYPES)])

    def infer(self, x: TensorType) -> TensorType:
        return x

    def index_rule(self, x: TensorType) -> IndexRule:
        return elementwise(self, linear=["x"], copies=True)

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

    def index_rule(self, x: TensorType) -> IndexRule:
        order = " ".join(f"a{axis}" for axis in self._order())
        return IndexRule({"x": spelt_axes(x.rank)}, {"y": order}, linear=["x"], copies=True)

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
        wanted = tuple(
            -1 if n is None else 1 if k == -1 else n for k, n in zip(given, shape.elements or (), strict=True)
        )
        own = x.shape if x.ranked else (-1,) * len(wanted)
        if len(wanted) < len(own) or (sizes := broadcast_shapes(own, wanted)) is None:
            raise ShapeError(f"x {x} does not broadcast to shape {list(given)}")
        return TensorType(x.dtype, sizes)

    def index_rule(self, x: TensorType, shape: TensorType) -> IndexRule:
        y = spelt_axes(self.results[0].rank)
        own = " ".join(y.split()[self.results[0].rank - x.rank :])
        return IndexRule({"x": own}, {"y": y}, linear=["x"], states={"shape": y}, copies=True)

    def kernel(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, shape: Operand) -> Operand:
        sizes = int64_vector(onnx, shape)
        if sizes.value is None:
            onnx.require(onnx.GreaterOrEqual(sizes, -1))
        return onnx.Expand(
            widened_if(onnx, x, [d.BF16]), onnx.Abs(sizes) if sizes.value is None else np.abs(sizes.value)
        )


class _Flattening(_View):
    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        groups = self.groups(x.rank)
        if self.results[0].static and -1 not in x.shape:
            return onnx.Reshape(x, self.results[0].shape, allowzero=1)
        sizes = [
            functools.reduce(onnx.Mul, [onnx.dim(x, k) for k in group] or [onnx.constant([1])]) for group in groups
        ]
        return onnx.Reshape(x, onnx.Concat(*sizes, axis=0), allowzero=1)

    def groups(self, rank: int) -> list[range]:
        """For each axis of y, the axes of x that it is made of."""
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        if not x.ranked:
            return x
        return TensorType(x.dtype, tuple(product(x.shape[k] for k in group) for group in self.groups(x.rank)))


class Flatten(_Flattening):
    """y = x as a matrix: the axes before `axis` become the rows, and the others the columns."""

    proto = Proto([Input("x", d.ALL)], [Output("y", d.ALL)], [Attr("axis", d.Int, 1)])

    def groups(self, rank: int) -> list[range]:
        axis = rank if self.axis == rank else axis_of(self.axis, rank)
        return [range(axis), range(axis, rank)]


class FlattenV2(_Flattening):
    """y = x with the axes from `axis` to `end_axis`, both included, made into one: `torch.flatten`."""

    _TYPES = d.INTEGER | d.dtypes("FLOAT16 FLOAT")
    proto = Proto([Input("x", _TYPES)], [Output("y", _TYPES)], [Attr("axis", d.Int, 1), Attr("end_axis", d.Int, -1)])

    def groups(self, rank: int) -> list[range]:
        first, last = axis_of(self.axis, max(rank, 1)), axis_of(self.end_axis, max(rank, 1), "end_axis")
        if first > last:
            raise ShapeError(f"axis={self.axis} must not come after end_axis={self.end_axis}")
        single = [range(k, k + 1) for k in range(rank)]
        return [*single[:first], range(first, min(last + 1, rank)), *single[last + 1 :]]


_MIRRORED = d.FLOATS | d.SIGNED | d.dtypes("UINT8 UINT16 BOOL DOUBLE COMPLEX64 COMPLEX128")


class ReverseV2(Mover):
    """y = x with the order of its elements reversed along each of `axis`: `torch.flip`."""

    _TYPES = _MIRRORED | d.dtypes("STRING")
    proto = Proto([Input("x", _TYPES), Input("axis", d.INDEX)], [Output("y", _TYPES)])

    def infer(self, x: TensorType, axis: TensorType) -> TensorType:
        given = integer_vector("axis", axis)
        if x.ranked and given:
            distinct_axes((k for k in given if k is not None), max(x.rank, 1), "axis")
        return x

    def index_rule(self, x: TensorType, axis: TensorType) -> IndexRule | None:
        if axis.value is None or not x.rank:
            return None
        spelt = spelt_axes(x.rank, dict.fromkeys(axis.value.ravel().tolist(), "_"))
        return IndexRule({"x": spelt}, {"y": spelt}, linear=["x"])

    def kernel(self, x: Array, axis: Array) -> Array:
        return np.flip(x, tuple(axis.ravel().tolist())) if x.ndim else x

    def lower(self, onnx: Emitter, x: Operand, axis: Operand) -> Operand:
        axes = known_ints(axis)
        backward = [-1] * len(axes)
        return onnx.Slice(x, backward, [-END] * len(axes), axes, backward) if axes and x.rank else x


class MirrorPad(_Pad):
    """y = x with paddings[i][0] mirrored elements before axis i and paddings[i][1] after it.

    `mode` "REFLECT" mirrors about the outermost element, and "SYMMETRIC" repeats that too.
    """

    _TYPES = _MIRRORED | d.UNSIGNED | d.FLOAT8S | d.dtypes("FLOAT8_E8M0")
    proto = Proto([Input("x", _TYPES), Input("paddings", d.INDEX)], [Output("y", _TYPES)], [Attr("mode", d.String)])
    notes = ("Negative paddings can't run on the CPU.",)

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.mode = str(self.mode).lower()

    def check_attrs(self) -> None:
        if (given := self.node.attrs["mode"]) not in ("REFLECT", "SYMMETRIC"):
            raise OperatorError(f"mode={given!r} is not valid; use 'REFLECT' or 'SYMMETRIC'")

    def infer(self, x: TensorType, paddings: TensorType, value: TensorType | None = None) -> TensorType:
        if paddings.value is not None and (paddings.value < 0).any():
            raise UnsupportedError("negative paddings can't be computed on the CPU; crop with Slice")
        return super().infer(x, paddings)
