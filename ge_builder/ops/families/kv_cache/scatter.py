"""Writes at given positions of a cache that has a row for each batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Node, Proto, TensorType
from ge_builder.ir.dtypes import COMPUTABLE
from ge_builder.ir.sizes import same
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import DynamicInput, DynamicOutput, Input, OptionalInput, Output
from ge_builder.ops.families.kv_cache.slots import quantised, require_same_dtype, require_scale, strip_width
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.indexing.work import CacheUse
from ge_builder.ops.inference.rules import (
    axis_of,
    differ,
    may_equal,
    require_float,
    require_integer,
    require_rank,
    require_shape,
    with_size,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand

_CACHED = d.FLOATS | d.FLOAT8S | {d.INT32, d.INT8, d.UINT8}
_QUANTISED = d.FLOAT8S | {d.INT8}
_LISTED = d.FLOATS | d.INTEGER


def _targets(indices: Array) -> list[tuple[int, int]]:
    """The batch and the first position that each row of Scatter's updates goes to."""
    targets: list[tuple[int, int]] = indices.tolist() if indices.ndim == 2 else [*enumerate(indices.ravel().tolist())]
    return targets


def _unaligned_rows(var: TensorType) -> Iterator[str]:
    if var.dtype in COMPUTABLE and var.shape[-1] > 0 and var.shape[-1] % (width := strip_width(var)):
        yield f"the last axis of var is {var.shape[-1]}, and a board takes a multiple of {width}"


class _AtPositions(Op):
    most_axes = 8

    def cache_use(self, var: TensorType, indices: TensorType, updates: TensorType, *_: object) -> CacheUse:
        return CacheUse(["var"], var.shape[0], var.shape[self.axis], updates.shape[self.axis])

    def checked(self, var: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require_integer("indices", indices)
        whole, part = var.shape, updates.shape
        axis = axis_of(self.axis, len(whole))
        if axis == 0:
            raise ShapeError(f"axis {self.axis} is the batch axis of var {var}; name the axis of the positions")
        if len(part) != len(whole) or not may_equal(part[1:axis] + part[axis + 1 :], whole[1:axis] + whole[axis + 1 :]):
            raise ShapeError(f"updates {updates} must match var {var} on every axis but 0 and {axis}")
        if part[axis] > whole[axis] >= 0:
            raise ShapeError(f"updates {updates} is longer than var {var} along axis {axis}")
        rows = indices.shape or (1,)
        if not may_equal(rows, (part[0], 2)[: len(rows)]):
            raise ShapeError(
                f"indices {indices} must hold one position, or one (batch, position) row, for each batch of updates "
                f"{updates}"
            )
        if len(rows) == 1 and part[0] > whole[0] >= 0:
            raise ShapeError(f"updates {updates} has more batches than var {var}")
        if indices.value is not None:
            for batch, start in _targets(indices.value):
                if batch < 0 or batch >= whole[0] >= 0:
                    raise OutOfRangeError(f"indices names batch {batch}, out of range for var {var}")
                if start < 0 or start + max(part[axis], 0) > whole[axis] >= 0:
                    raise OutOfRangeError(
                        f"indices holds position {start}, which puts updates {updates} out of range for var {var} "
                        f"along axis {axis}"
                    )
        return var

    def placed_axes(self, var: TensorType, indices: TensorType, updates: TensorType) -> dict[str, str]:
        by_batch = indices.rank == 1 and same(var.shape[0], updates.shape[0])
        cache = axes(var.rank, {0: "b" if by_batch else "_", self.axis: "_"})
        return {"var": cache, "updates": cache} | ({"indices": "b"} if by_batch else {})

    def write(self, var: Array, indices: Array, updates: Array) -> Array:
        axis = self.axis % var.ndim
        between, length = (slice(None),) * (axis - 1), updates.shape[axis]
        if len(updates) > 1 and np.may_share_memory(var, updates):
            updates = updates.copy()
        for row, (batch, start) in enumerate(_targets(indices)):
            var[(batch, *between, slice(start, start + length))] = updates[row]
        return var


class Scatter(_AtPositions):
    """Write a KV cache in place: updates[b] goes into var[b] along `axis`, from position indices[b] on.

    With indices of shape [n, 2], each row is (batch, position). `axis` is -2 for a BNSD cache and 1 for BSH or BSND.
    `reduce` is "update" or "none"; both overwrite. For PyTorch's scatter, see ScatterElements.
    """

    proto = Proto(
        [Input("var", _CACHED), Input("indices", d.INDEX), Input("updates", _CACHED)],
        [Output("var", _CACHED)],
        [Attr("reduce", d.String), Attr("axis", d.Int, -1)],
    )
    choices = {"reduce": ("update", "none")}
    moves = ("var", "updates")
    notes = ("Warns of an `axis` below -2, and of positions on a last axis that is no multiple of 32 bytes.",)

    def infer(self, var: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require_same_dtype("updates", updates, "var", var)
        return self.checked(var, indices, updates)

    def limits(self, var: TensorType, *_: object) -> Iterator[str]:
        if self.axis < -2:
            yield f"axis is {self.axis}, and a board counts only -1 and -2 from the end"
        if self.axis in (-1, var.rank - 1):
            yield from _unaligned_rows(var)

    def index_rule(self, var: TensorType, indices: TensorType, updates: TensorType) -> IndexRule:
        inputs = self.placed_axes(var, indices, updates)
        return IndexRule(inputs, {"var": inputs["var"]}, linear=["var updates"])

    kernel = _AtPositions.write

    def lower(self, onnx: Emitter, var: Operand, indices: Operand, updates: Operand) -> Operand:
        axis = self.axis % var.rank
        rows = onnx.cast(indices, d.INT64)
        if indices.rank == 2:
            batches, starts = onnx.multi("Split", 2, rows, axis=1, num_outputs=2)
        else:
            batches = onnx.Unsqueeze(onnx.Range(0, onnx.Size(rows), 1), [1])
            starts = onnx.Reshape(rows, [-1, 1])
        onnx.require(onnx.GreaterOrEqual(rows, 0))
        positions = onnx.Unsqueeze(starts + onnx.Range(0, onnx.Squeeze(onnx.dim(updates, axis)), 1), [2])
        places = onnx.Concat(onnx.Expand(onnx.Unsqueeze(batches, [2]), onnx.Shape(positions)), positions, axis=2)
        if axis == 1:
            return onnx.ScatterND(var, places, updates)
        swap = [{1: axis, axis: 1}.get(k, k) for k in range(var.rank)]
        written = onnx.ScatterND(onnx.Transpose(var, perm=swap), places, onnx.Transpose(updates, perm=swap))
        return onnx.Transpose(written, perm=swap)


class QuantUpdateScatter(_AtPositions):
    """Scatter of round(updates / quant_scales + quant_zero_points) into a quantised cache.

    There is a scale and a zero point for each element of the last axis. With `reciprocal_scale` the scales multiply.
    Integers are rounded half to even and clipped.
    """

    proto = Proto(
        [
            Input("var", _QUANTISED),
            Input("indices", d.INDEX),
            Input("updates", d.HALVES),
            Input("quant_scales", {d.BF16, d.FLOAT}),
            OptionalInput("quant_zero_points", {d.BF16, d.INT32}),
        ],
        [Output("var", _QUANTISED)],
        [
            Attr("reduce", d.String),
            Attr("axis", d.Int, -2),
            Attr("quant_axis", d.Int, -1),
            Attr("reciprocal_scale", d.Bool, False),
            Attr("round_mode", d.String, "rint"),
        ],
    )
    choices = {"reduce": ("update",), "round_mode": ("rint", "round", "hybrid")}
    refuses = {"round_mode": "the other modes are for hifloat8"}
    notes = ("Warns of a float8 cache, and of a last axis that is no multiple of 32 bytes, which an A2 refuses.",)
    moves = ("var",)

    def infer(
        self, var: TensorType, indices: TensorType, updates: TensorType, scales: TensorType, zeros: TensorType | None
    ) -> TensorType:
        require_float("updates", updates)
        self.checked(var, indices, updates)
        if axis_of(self.quant_axis, var.rank, "quant_axis") != var.rank - 1 or self.axis % var.rank == var.rank - 1:
            raise OperatorError(f"quant_axis={self.quant_axis} must be the last axis of var {var}, and axis another")
        require_scale("var", var, ("quant_scales", scales), ("quant_zero_points", zeros), channels=var.shape[-1])
        return var

    def limits(self, var: TensorType, *_: object) -> Iterator[str]:
        if var.dtype in d.FLOAT8S:
            yield "an A2 has no float8 cache"
        yield from _unaligned_rows(var)

    def index_rule(
        self, var: TensorType, indices: TensorType, updates: TensorType, *factors: TensorType | None
    ) -> IndexRule:
        inputs, last = self.placed_axes(var, indices, updates), f"a{var.rank - 1}"
        is_last = [x is None or (x.rank > 0 and same(x.size, x.shape[-1])) for x in factors]
        if all(is_last):
            named = zip(("quant_scales", "quant_zero_points"), factors, strict=True)
            inputs |= {name: "1 " * (x.rank - 1) + last for name, x in named if x is not None}
        return IndexRule(inputs, {"var": inputs["var"]}, whole="" if all(is_last) else last)

    def kernel(self, var: Array, indices: Array, updates: Array, scales: Array, zeros: Array | None) -> Array:
        rows = updates.reshape(math.prod(updates.shape[:-1]), updates.shape[-1])
        stored = quantised(var, rows, scales, zeros, divides=not self.reciprocal_scale)
        return self.write(var, indices, stored.reshape(updates.shape))


class ScatterList(Op):
    """Scatter into a list of caches, one for each batch: updates[b] goes into var[b] from position indice[b] on.

    `axis` is an axis of updates. With indice of shape [n, 2], each row is (position, length), and only the first so
    many of that batch's updates are written. A batch whose `mask` is 0 is skipped.
    """

    proto = Proto(
        [
            DynamicInput("var", _LISTED),
            Input("indice", d.INDEX),
            Input("updates", _LISTED),
            OptionalInput("mask", {d.UINT8}),
        ],
        [DynamicOutput("var", _LISTED)],
        [Attr("reduce", d.String, "update"), Attr("axis", d.Int, -2)],
    )
    choices = {"reduce": ("update",)}
    same_count = ("var",)
    moves = ("var", "updates")
    most_axes = 8

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.__dict__["aliases"] = dict.fromkeys(range(len(node.outputs)), 0)

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [operands[2].dtype]

    def _spans(self, indice: Array, length: int, mask: Array | None) -> Iterator[tuple[int, int, int]]:
        """The batch, the first position and the length of each write."""
        for batch, row in enumerate(indice.tolist()):
            if mask is None or mask[batch]:
                yield (batch, row[0], row[1]) if indice.ndim == 2 else (batch, row, length)

    def infer(
        self, var: Sequence[TensorType], indice: TensorType, updates: TensorType, mask: TensorType | None
    ) -> list[TensorType]:
        require_integer("indice", indice)
        require_rank("indice", indice, 1, 2)
        require_shape("indice", indice, (len(var), 2)[: indice.rank], "one entry for each tensor of var")
        if mask is not None:
            require_shape("mask", mask, (len(var),), "one entry for each tensor of var")
        if (axis := axis_of(self.axis, updates.rank)) == 0 or differ(updates.shape[0], len(var)):
            raise ShapeError(f"updates {updates} must have the {len(var)} batches on axis 0, and positions on another")
        for x in var:
            require_same_dtype("updates", updates, "var", x)
            require_shape("var", x, with_size(updates.shape, axis, -1)[1:], f"a batch of updates {updates}")
        if indice.value is not None and (mask is None or mask.value is not None) and (most := updates.shape[axis]) >= 0:
            for batch, start, length in self._spans(indice.value, most, None if mask is None else mask.value):
                if start < 0 or not 0 <= length <= most or start + length > var[batch].shape[axis - 1] >= 0:
                    raise OutOfRangeError(
                        f"indice puts {length} of updates {updates} at position {start}, out of range for var[{batch}] "
                        f"{var[batch]}"
                    )
        return list(var)

    def index_rule(self, var: Sequence[TensorType], _: object, updates: TensorType, __: object) -> IndexRule:
        cache = axes(updates.rank, {0: "", self.axis: "_"})
        return IndexRule({"var": cache, "updates": f"_ {cache}"}, {"var": cache}, linear=["var updates"])

    def kernel(self, var: Sequence[Array], indice: Array, updates: Array, mask: Array | None) -> list[Array]:
        axis = self.axis % updates.ndim
        before = (slice(None),) * (axis - 1)
        for batch, start, length in self._spans(indice, updates.shape[axis], mask):
            var[batch][(*before, slice(start, start + length))] = updates[(batch, *before, slice(length))]
        return list(var)
