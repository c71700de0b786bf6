"""Writes into a key or value cache."""

from __future__ import annotations

import numpy as np

from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ir.sizes import same
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.inference.rules import (
    axis_of,
    differ,
    may_equal,
    product,
    require_in_range,
    require_integer,
    require_rank,
    require_shape,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand

_CACHED = d.FLOATS | d.FLOAT8S | {d.INT32, d.INT8, d.UINT8}


def _require_same_dtype(name: str, x: TensorType, cache_name: str, cache: TensorType) -> None:
    if x.dtype is not cache.dtype:
        raise DTypeError(f"{name} {x} must have the dtype of {cache_name} {cache}; convert it with Cast")


def _targets(indices: Array) -> list[tuple[int, int]]:
    """The batch and the first position that each row of Scatter's updates goes to."""
    targets: list[tuple[int, int]] = indices.tolist() if indices.ndim == 2 else [*enumerate(indices.ravel().tolist())]
    return targets


class Scatter(Op):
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

    def infer(self, var: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require_integer("indices", indices)
        _require_same_dtype("updates", updates, "var", var)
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

    def index_rule(self, var: TensorType, indices: TensorType, updates: TensorType) -> IndexRule:
        by_batch = indices.rank == 1 and same(var.shape[0], updates.shape[0])
        cache = axes(var.rank, {0: "b" if by_batch else "_", self.axis: "_"})
        inputs = {"var": cache, "updates": cache} | ({"indices": "b"} if by_batch else {})
        return IndexRule(inputs, {"var": cache}, linear=["var updates"])

    def kernel(self, var: Array, indices: Array, updates: Array) -> Array:
        axis = self.axis % var.ndim
        between, length = (slice(None),) * (axis - 1), updates.shape[axis]
        if len(updates) > 1 and np.may_share_memory(var, updates):
            updates = updates.copy()
        for row, (batch, start) in enumerate(_targets(indices)):
            var[(batch, *between, slice(start, start + length))] = updates[row]
        return var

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


class ScatterPaKvCache(Op):
    """Write a paged KV cache in place: token t of key and of value goes to the slot slot_mapping[t] of its cache.

    key and value are [tokens, N, D] and the caches [blocks, block_size, N, D]. A slot is block * block_size + row;
    the slots must be distinct.
    """

    proto = Proto(
        [
            Input("key", d.ALL),
            Input("key_cache", d.ALL),
            Input("slot_mapping", d.INDEX),
            Input("value", d.ALL),
            Input("value_cache", d.ALL),
            OptionalInput("compress_lens", d.INDEX),
            OptionalInput("compress_seq_offset", d.INDEX),
            OptionalInput("seq_lens", d.INDEX),
        ],
        [Output("key_cache", d.ALL), Output("value_cache", d.ALL)],
        [
            Attr("cache_mode", d.String, "Norm"),
            Attr("scatter_mode", d.String, "None"),
            Attr("strides", d.ListInt, [1, 1]),
            Attr("offsets", d.ListInt, [0, 0]),
        ],
    )
    refuses = dict.fromkeys(
        ("compress_lens", "compress_seq_offset", "seq_lens", "cache_mode", "scatter_mode", "strides", "offsets"),
        "only the plain mode is documented",
    )
    moves = ("key", "key_cache", "value", "value_cache")

    def result_dtypes(self, *operands: TensorType) -> list[DataType]:
        return [operands[1].dtype, operands[4].dtype]

    def infer(
        self,
        key: TensorType,
        key_cache: TensorType,
        slots: TensorType,
        value: TensorType,
        value_cache: TensorType,
        *compression: TensorType | None,
    ) -> tuple[TensorType, TensorType]:
        if any(compression) or (self.cache_mode, self.scatter_mode) != ("Norm", "None"):
            return key_cache, value_cache  # the other modes have other shapes, and are refused when run
        require_integer("slot_mapping", slots)
        require_rank("slot_mapping", slots, 1)
        for name, x, cache in (("key", key, key_cache), ("value", value, value_cache)):
            require_rank(f"{name}_cache", cache, 4)
            require_shape(name, x, slots.shape + cache.shape[2:], f"a token of {name}_cache {cache} for each slot")
            _require_same_dtype(name, x, f"{name}_cache", cache)
        if any(map(differ, key_cache.shape[:2], value_cache.shape[:2])):
            raise ShapeError(f"key_cache {key_cache} and value_cache {value_cache} must have the same blocks")
        require_in_range("slot_mapping", slots, 0, product(key_cache.shape[:2]), f"the slots of key_cache {key_cache}")
        if slots.value is not None and slots.size > 1:
            ordered = np.sort(slots.value)
            if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
                raise OperatorError(f"slot_mapping holds {repeated[0]} twice; each token needs a slot of its own")
        return key_cache, value_cache

    def index_rule(self, *_: object) -> IndexRule:
        caches = {"key_cache": "_ _ n d", "value_cache": "_ _ n e"}
        return IndexRule({"key": "_ n d", "value": "_ n e"} | caches, caches)

    def kernel(
        self, key: Array, key_cache: Array, slots: Array, value: Array, value_cache: Array, *_: None
    ) -> tuple[Array, Array]:
        places = np.divmod(slots.astype(np.int64), key_cache.shape[1])
        key_cache[places], value_cache[places] = key, value
        return key_cache, value_cache

    def lower(
        self, onnx: Emitter, key: Operand, keys: Operand, slots: Operand, value: Operand, values: Operand, *_: None
    ) -> tuple[Operand, Operand]:
        slots, block_size = onnx.Unsqueeze(onnx.cast(slots, d.INT64), [1]), onnx.dim(keys, 1)
        onnx.require(onnx.GreaterOrEqual(slots, 0))
        places = onnx.Concat(slots / block_size, onnx.Mod(slots, block_size), axis=1)
        return onnx.ScatterND(keys, places, key), onnx.ScatterND(values, places, value)
