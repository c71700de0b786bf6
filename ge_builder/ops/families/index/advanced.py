"""PyTorch's indexing by tensors, to read and to add."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import DynamicInput, Input, OptionalInput, Output
from ge_builder.ops.families.index.gather import require_along
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.rules import (
    axis_of,
    broadcast,
    require_integer,
    require_one_element,
    require_rank,
    require_shape,
    with_size,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_number, as_scalar, only_for_export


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
    reads_part_of = ("x",)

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

    def index_rule(self, x: TensorType, indices: Sequence[TensorType]) -> IndexRule:
        axes = self._axes(len(indices))
        y = [f"a{axis}" for axis in range(x.rank) if axis not in axes]
        y.insert(self._place(axes), "...")
        table = spelt_axes(x.rank, dict.fromkeys(axes, "_"))
        return IndexRule({"x": table, "indices": "..."}, {"y": " ".join(y)}, linear=["x"] * (x.dtype is not d.BOOL))

    def guesses(self, x: TensorType, indices: Sequence[TensorType]) -> Iterator[str]:
        if not self.indices_mask:
            yield "an empty indices_mask is taken to mean the leading axes"

    def kernel(self, x: Array, indices: Sequence[Array]) -> Array:
        by_axis: dict[int, Any] = dict(zip(self._axes(len(indices)), indices, strict=True))
        return np.asarray(x[tuple(by_axis.get(axis, slice(None)) for axis in range(x.ndim))])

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


class InplaceIndexAdd(Op):
    """var[..., indices[i], ...] += alpha * updates[..., i, ...] along `axis`, in place; returns `var`.

    This is `torch.index_add_`. Repeated indices add up, and none may be negative. `alpha` holds one number, and is 1
    when left out. It and `updates` are converted to var's dtype.
    """

    _TYPES = d.FLOATS | d.SIGNED | d.dtypes("UINT8 DOUBLE BOOL")
    proto = Proto(
        [Input("var", _TYPES), Input("indices", d.INDEX), Input("updates", _TYPES), OptionalInput("alpha", _TYPES)],
        [Output("var", _TYPES)],
        [Attr("axis", d.Int)],
    )
    moves = ("var",)

    def infer(self, var: TensorType, indices: TensorType, updates: TensorType, alpha: TensorType | None) -> TensorType:
        axis = axis_of(self.axis, var.rank)
        require_integer("indices", indices)
        require_rank("indices", indices, 0, 1)
        require_along("indices", indices, "var", var, axis, negatives=False)
        shape = with_size(var.shape, axis, indices.shape[0] if indices.rank else 1)
        require_shape("updates", updates, shape, f"what indices {indices} select of var {var}")
        if alpha is not None:
            require_one_element("alpha", alpha)
        return var

    def index_rule(self, var: TensorType, indices: TensorType, updates: TensorType, _: object) -> IndexRule:
        target, picks = spelt_axes(var.rank, {self.axis: "v"}), "i" if indices.rank else ""
        inputs = {"var": target, "indices": picks, "updates": spelt_axes(var.rank, {self.axis: picks or "1"})}
        rule = IndexRule(inputs, {"var": target}, indexed={"v": "indices"})
        if updates.dtype is var.dtype is not d.BOOL:
            rule.reduced, rule.linear, rule.added = {"i": "sum"}, ["updates"], ["var"]
        return rule

    def kernel(self, var: Array, indices: Array, updates: Array, alpha: Array | None) -> Array:
        dtype, rows = self.results[0].dtype, np.moveaxis(var, self.axis, 0)
        terms = widened(converted(np.moveaxis(updates, self.axis, 0), dtype))
        if alpha is not None:
            terms = terms * widened(converted(alpha.reshape(()), dtype))
        touched, places = np.unique(indices.ravel(), return_inverse=True)
        sums = widened(rows[touched])
        np.add.at(sums, places, terms)
        rows[touched] = sums
        return var

    def lower(self, onnx: Emitter, var: Operand, indices: Operand, updates: Operand, alpha: Operand | None) -> Operand:
        def like_var(x: Operand) -> Operand:
            return as_number(onnx, onnx.rounded(emit_converted(onnx, x, var.ge_dtype), var.ge_dtype))

        only_for_export(onnx, "NumPy touches only the rows that change, where ONNX Runtime copies all of var")
        axis, terms = self.axis % var.rank, like_var(updates)
        terms = terms if alpha is None else terms * like_var(as_scalar(onnx, alpha))
        places = onnx.Expand(onnx.Reshape(indices, with_size((1,) * var.rank, axis, -1)), onnx.Shape(terms))
        return onnx.ScatterElements(as_number(onnx, onnx.widen(var)), places, terms, axis=axis, reduction="add")
