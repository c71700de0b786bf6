"""PyTorch's indexing by tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import DynamicInput, Input, Output
from ge_builder.ops.families.index.gather import require_along
from ge_builder.ops.inference.rules import broadcast, require_integer
from ge_builder.ops.lowering.emitter import Emitter, Operand


class IndexByTensor(Op):
    """y = x[indices[0], :, indices[1], ...], as in NumPy and PyTorch: `indices_mask` has a 1 for each indexed axis.

    The indices broadcast together. Their axes replace the indexed ones if those are adjacent, and come first if not.
    An empty mask indexes the leading axes (a guess). A negative index counts from the end.
    """

    _TYPES = d.BASIC | {d.BOOL}
    proto = Proto(
        [Input("x", _TYPES), DynamicInput("indices", {d.INT64})],
        [Output("y", _TYPES)],
        [Attr("indices_mask", d.ListInt, [])],
    )
    moves = ("x",)
    any_rank = any_dtype = True

    def _axes(self, count: int) -> list[int]:
        mask = self.indices_mask or [1] * count
        if not count or not set(mask) <= {0, 1} or sum(mask) != count:
            raise OperatorError(
                f"indices_mask={self.indices_mask} must hold a 1 for each of the {count} indices, at least one, "
                "and otherwise 0"
            )
        return [axis for axis, bit in enumerate(mask) if bit]

    @staticmethod
    def _place(axes: Sequence[int]) -> int:
        """The axis of y at which the indices' axes start."""
        return axes[0] if axes[-1] - axes[0] < len(axes) else 0

    def infer(self, x: TensorType, indices: Sequence[TensorType]) -> TensorType:
        axes, named = self._axes(len(indices)), {f"indices[{k}]": index for k, index in enumerate(indices)}
        if x.ranked and max(len(self.indices_mask), len(axes)) > x.rank:
            raise ShapeError(f"x {x} has too few axes for {len(axes)} indices with indices_mask={self.indices_mask}")
        for axis, (name, index) in zip(axes, named.items(), strict=True):
            require_integer(name, index)
            if x.ranked:
                require_along(name, index, "x", x, axis, negatives=True)
        selected = broadcast(**named)
        if not x.ranked or selected == UNKNOWN_RANK:
            return TensorType(x.dtype, UNKNOWN_RANK)
        rest, place = tuple(size for axis, size in enumerate(x.shape) if axis not in axes), self._place(axes)
        return TensorType(x.dtype, rest[:place] + selected + rest[place:])

    def kernel(self, x: Array, indices: Sequence[Array]) -> Array:
        by_axis: dict[int, Any] = dict(zip(self._axes(len(indices)), indices, strict=True))
        return x[tuple(by_axis.get(axis, slice(None)) for axis in range(x.ndim))]

    def lower(self, onnx: Emitter, x: Operand, indices: Sequence[Operand]) -> Operand:
        axes = self._axes(len(indices))
        if len(axes) == 1:
            return onnx.Gather(x, indices[0], axis=axes[0])
        columns = [onnx.cast(index, d.INT64) for index in indices]
        common = onnx.Shape(onnx.Max(*columns))
        coordinates = onnx.Concat(*(onnx.Unsqueeze(onnx.Expand(column, common), [-1]) for column in columns), axis=-1)
        order = axes + [axis for axis in range(x.rank) if axis not in axes]
        y = onnx.GatherND(x if order == sorted(order) else onnx.Transpose(x, perm=order), coordinates)
        place, selected = self._place(axes), max(index.rank for index in indices)
        back = [*range(selected, selected + place), *range(selected), *range(selected + place, self.results[0].rank)]
        return onnx.Transpose(y, perm=back) if place else y
