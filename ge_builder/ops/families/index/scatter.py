"""Write elements by their indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, DataType, Proto, TensorType, sizes
from ge_builder.ir.dtypes import FLOATING, dtype_name
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.conversion import converted, converted_like, emit_converted
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.index.gather import (
    FLOAT8S,
    coordinates_of,
    element_axes,
    element_axis,
    element_index,
    nd_axes,
    nd_index,
    nd_result,
    numbered,
    require_along,
    spelt_with,
)
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import beyond_an_a2, require_integer, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_number, require_no_negatives, shape_of, widened_if


class _Writer(Op):
    any_rank = any_dtype = True
    most_axes = 8
    notes: ClassVar[Sequence[str]] = ("Updates of another dtype are converted, with a warning.",)

    def limits(self, target: TensorType, indices: TensorType, updates: TensorType) -> Iterator[str]:
        yield from beyond_an_a2(target.dtype)
        if updates.dtype is not target.dtype:
            yield f"updates is {dtype_name(updates.dtype)}, and is written into {dtype_name(target.dtype)}"

    def _keeps_values(self, updates: TensorType) -> bool:
        """Whether converting `updates` changes them by a rounding at most, so that the result is linear in them."""
        dtype = self.results[0].dtype
        return dtype in FLOATING or (dtype is updates.dtype and dtype is not d.BOOL)

    def _like(self, onnx: Emitter, updates: Operand, target: Operand) -> Operand:
        if updates.ge_dtype is not target.ge_dtype:
            updates = emit_converted(onnx, updates, target.ge_dtype)
        return onnx.cast(updates, target.dtype)


class ScatterElements(_Writer):
    """y = data, with y[indices[i, j], j] = updates[i, j] for axis=0, and so on: ONNX's operator and `torch.scatter`.

    `reduction` "add" or "mul" combines an update with what is there; with "none" the last of repeated indices wins.
    A negative index counts from the end.
    """

    proto = Proto(
        [Input("data", d.NUMBER), Input("indices", d.INDEX), Input("updates", d.NUMBER)],
        [Output("y", d.NUMBER)],
        [Attr("axis", d.Int, 0), Attr("reduction", d.String, "none")],
    )
    choices = {"reduction": ("none", "add", "mul")}

    def infer(self, data: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require_integer("indices", indices)
        if data.ranked and indices.ranked:
            element_axis("indices", indices, "data", data, self.axis, negatives=True)
        if indices.ranked and updates.ranked:
            pairs = zip(updates.shape, indices.shape, strict=False)
            if updates.rank != indices.rank or any(0 <= have < needed for have, needed in pairs):
                raise ShapeError(f"updates {updates} must have an element for each of indices {indices}")
        return data

    def index_rule(self, data: TensorType, indices: TensorType, updates: TensorType) -> IndexRule | None:
        if not data.rank:
            return None
        axis = self.axis % data.rank
        shared = element_axes(axis, data, indices, updates)
        target = spelt_with(shared, axis, "v")
        picks = spelt_with(shared, axis, "i" if sizes.same(indices.shape[axis], updates.shape[axis]) else "_")
        rule = IndexRule({"data": target, "indices": picks, "updates": picks}, {"y": target})
        if indices.value is not None and indices.value.min(initial=0) >= 0:
            rule.indexed = {"v": "indices"}
        else:  # a negative index would count from the end of a part
            rule.whole = "v"
        if self.reduction == "add" and self._keeps_values(updates):
            rule.reduced, rule.linear, rule.added = {"i": "sum"}, ["updates"], ["data"]
        elif self.reduction == "none" and self._keeps_values(updates):
            rule.linear = ["data updates"]
        return rule

    def kernel(self, data: Array, indices: Array, updates: Array) -> Array:
        y, indices = np.array(data, order="C", ndmin=1), np.atleast_1d(indices)
        used = np.atleast_1d(updates)[tuple(map(slice, indices.shape))]
        used, index = converted(used, self.results[0].dtype).astype(y.dtype), element_index(indices, self.axis)
        if self.reduction == "none":
            y[index] = used
        else:
            (np.add if self.reduction == "add" else np.multiply).at(y, index, used)
        return y.reshape(data.shape)

    def lower(self, onnx: Emitter, data: Operand, indices: Operand, updates: Operand) -> Operand:
        used = self._like(onnx, updates, data)
        if updates.shape != indices.shape or -1 in indices.shape:
            used = onnx.Slice(used, [0] * indices.rank, shape_of(onnx, indices))
        operands = [as_number(onnx, data), indices, as_number(onnx, used)]
        if not data.rank:
            operands = [onnx.Unsqueeze(x, [0]) for x in operands]
        y = onnx.ScatterElements(*operands, axis=self.axis, reduction=self.reduction)
        return y if data.rank else onnx.Squeeze(y)


class _InPlaceWriter(_Writer):
    moves = ("var", "updates")
    notes = (*_Writer.notes, "Warns when a repeated index is given different updates: a board keeps no order.")

    def _rule(self, target: str, picks: str, selected: str, updates: TensorType) -> IndexRule:
        return IndexRule(
            {"var": target, "indices": picks, "updates": selected if updates.rank else ""},
            {"var": target},
            indexed={"v": "indices"} if "v" in target.split() else {},
            linear=["var updates"] * self._keeps_values(updates),
        )

    def _write(self, var: Array, index: tuple[Array, ...], updates: Array) -> None:
        updates = converted_like(updates, var)
        var[index] = updates
        if updates.ndim and index[0].size > 1:
            places = np.ravel_multi_index(index, var.shape[: len(index)])
            if np.unique(places).size < places.size and var[index].tobytes() != updates.tobytes():
                self.warn_of_guess("indices names one place twice with different updates; here the last one wins")


def _in_place(allowed: frozenset[DataType]) -> Proto:
    return Proto(
        [Input("var", allowed), Input("indices", d.INDEX), Input("updates", allowed)],
        [Output("var", allowed)],
        [Attr("use_locking", d.Bool, False)],
    )


class ScatterNdUpdate(_InPlaceWriter):
    """var[tuple(indices[i...])] = updates[i...], in place; returns `var`.

    The last axis of `indices` holds coordinates along var's leading axes, none of them negative. The last of repeated
    indices wins, and `use_locking` changes nothing.
    """

    proto = _in_place(d.BASIC | d.FLOAT8S | {d.BOOL})

    def infer(self, var: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        if (shape := nd_result(indices, "var", var, negatives=False)) != UNKNOWN_RANK:
            require_shape("updates", updates, shape, f"what indices {indices} select of var {var}")
        return var

    def index_rule(self, var: TensorType, indices: TensorType, updates: TensorType) -> IndexRule | None:
        return None if indices.shape[-1] < 0 else self._rule(*nd_axes(var, indices), updates)

    def kernel(self, var: Array, indices: Array, updates: Array) -> Array:
        self._write(var[None], nd_index(indices), updates)
        return var

    def lower(self, onnx: Emitter, var: Operand, indices: Operand, updates: Operand) -> Operand:
        require_no_negatives(onnx, indices)
        return onnx.ScatterND(var, coordinates_of(onnx, indices), self._like(onnx, updates, var))


class ScatterUpdate(_InPlaceWriter):
    """var[indices] = updates along the first axis, in place; returns `var`.

    `updates` has the shape of `var[indices]`, or is a scalar. An index must not be negative. The last of repeated
    indices wins, and `use_locking` changes nothing.
    """

    proto = _in_place(d.FLOATS | d.INDEX | FLOAT8S | d.dtypes("INT8 UINT8 UINT32 UINT64"))

    def infer(self, var: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require_integer("indices", indices)
        if not var.rank:
            raise ShapeError(f"var {var} must have an axis to index")
        if var.ranked and indices.ranked:
            require_along("indices", indices, "var", var, 0, negatives=False)
            if updates.rank:
                shape = indices.shape + var.shape[1:]
                require_shape("updates", updates, shape, f"what indices {indices} select of var {var}")
        return var

    def index_rule(self, var: TensorType, indices: TensorType, updates: TensorType) -> IndexRule:
        picks, rest = numbered("i", indices.rank), numbered("r", var.rank - 1)
        return self._rule(" ".join(["v", *rest]), " ".join(picks), " ".join(picks + rest), updates)

    def kernel(self, var: Array, indices: Array, updates: Array) -> Array:
        self._write(var, (indices,), updates)
        return var

    def lower(self, onnx: Emitter, var: Operand, indices: Operand, updates: Operand) -> Operand:
        require_no_negatives(onnx, indices)
        rows = self._like(onnx, updates, var)
        if not updates.rank:
            shape = onnx.Concat(shape_of(onnx, indices), onnx.Shape(var, start=1), axis=0)
            rows = onnx.cast(onnx.Expand(widened_if(onnx, rows, [d.BF16]), shape), var.dtype)
        return onnx.ScatterND(var, onnx.Unsqueeze(onnx.cast(indices, d.INT64), [-1]), rows)
