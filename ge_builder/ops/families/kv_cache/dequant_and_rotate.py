"""The operator that takes a quantised QKV projection to a rotated query and an int8 cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ir.dtypes import INTEGRAL, to_numpy
from ge_builder.ir.sizes import product, quotient, same
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.kv_cache.slots import quantised, require_scale, require_slots, write_slots
from ge_builder.ops.families.rotary.rotation import HALF, rotate
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import differ, require_float, require_integer, require_rank, require_shape

_FACTORS = ("scale_k", "scale_v", "offset_k", "offset_v")


class DequantRopeQuantKvcache(Op):
    """Split a fused QKV by `size_splits`, rotate the query and the key, and write the key and value into int8 caches.

    x is [B, S, H] or [B, H]. If it is int32, it becomes x * weight_scale * activation_scale first; an int32 bias is
    added before that and any other after it. The rotation is RotaryMul's, with one row of cos and sin for each token.
    The caches are [C, positions, Nkv, D], and store round(x / scale + offset). With `cache_mode` "contiguous", batch b
    goes into row b from position indices[b] on; with "page", each token has a slot. q is [B, S, Nq, D] or [B, Nq, D],
    in the dtype of cos. k and v are alike with `kv_output`, and otherwise empty.
    """

    proto = Proto(
        [
            Input("x", d.HALVES | {d.INT32}),
            Input("cos", d.HALVES),
            Input("sin", d.HALVES),
            Input("k_cache", {d.INT8}),
            Input("v_cache", {d.INT8}),
            Input("indices", d.INDEX),
            *(Input(name, {d.FLOAT}) for name in _FACTORS[:2]),
            *(OptionalInput(name, {d.FLOAT}) for name in (*_FACTORS[2:], "weight_scale", "activation_scale")),
            OptionalInput("bias", d.FLOATS | {d.INT32}),
        ],
        [*(Output(name, d.HALVES) for name in "qkv"), Output("k_cache", {d.INT8}), Output("v_cache", {d.INT8})],
        [
            Attr("size_splits", d.ListInt),
            Attr("quant_mode", d.String, "static"),
            Attr("layout", d.String, "BSND"),
            Attr("kv_output", d.Bool, False),
            Attr("cache_mode", d.String, "contiguous"),
        ],
    )
    choices = {"quant_mode": ("static",), "layout": ("BSND",), "cache_mode": ("contiguous", "page")}
    notes = ("Warns of an H above 4096 or that is no multiple of 64.",)
    moves = ("k_cache", "v_cache")

    def check_attrs(self) -> None:
        if len(splits := list(self.size_splits)) != 3 or min(splits) < 1 or splits[1] != splits[2]:
            raise OperatorError(f"size_splits={splits} must be the widths of q, k and v, the last two equal")

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [*[operands[1].dtype] * 3, operands[3].dtype, operands[4].dtype]

    def _check_indices(self, indices: TensorType, x: TensorType, cache: TensorType) -> None:
        batch, length = x.shape[0], product(x.shape[1:-1])
        if self.cache_mode == "page":
            require_shape("indices", indices, (product((batch, length)),), "a slot for each token")
            require_slots("indices", indices, product(cache.shape[:2]), f"k_cache {cache}")
            return
        require_integer("indices", indices)
        require_shape("indices", indices, (batch,), "a position for each batch")
        if batch > cache.shape[0] >= 0:
            raise ShapeError(f"x {x} has more batches than k_cache {cache}")
        for start in () if indices.value is None else indices.value.tolist():
            if start < 0 or start + max(length, 0) > cache.shape[1] >= 0:
                raise OutOfRangeError(f"indices holds {start}, which puts x {x} out of range for k_cache {cache}")

    def infer(self, x: TensorType, cos: TensorType, sin: TensorType, k_cache: TensorType, *others: Any) -> list[Any]:
        v_cache, indices, k_scale, v_scale, k_offset, v_offset, weight_scale, activation_scale, bias = others
        require_rank("x", x, 2, 3)
        require_rank("k_cache", k_cache, 4)
        require_shape("v_cache", v_cache, k_cache.shape, "as k_cache has")
        outer, width, (heads, depth) = x.shape[:-1], sum(self.size_splits), k_cache.shape[2:]
        require_shape("x", x, (*outer, width), "the sum of size_splits")
        is_cut = depth < 0 or (depth and not depth % 2 and not self.size_splits[0] % depth)
        if differ(product((heads, depth)), self.size_splits[1]) or not is_cut:
            raise ShapeError(
                f"size_splits={list(self.size_splits)} must cut x into the even heads of k_cache {k_cache}"
            )
        for name, table in (("cos", cos), ("sin", sin)):
            require_float(name, table)
            wanted = (*outer, depth) if table.rank == x.rank else (*outer, 1, depth)
            require_shape(name, table, wanted, "a row for each token")
        for k, cache, scale, offset in (("k", k_cache, k_scale, k_offset), ("v", v_cache, v_scale, v_offset)):
            factors = (f"scale_{k}", scale), (f"offset_{k}", offset)
            require_scale(f"{k}_cache", cache, *factors, channels=self.size_splits[1])
        if x.dtype in INTEGRAL:
            if weight_scale is None:
                raise OperatorError(f"x {x} needs weight_scale")
            sizes = (("weight_scale", weight_scale, width), ("activation_scale", activation_scale, product(outer)))
            for name, factor, size in (*sizes, ("bias", bias, width)):
                if factor is not None and differ(factor.size, size):
                    raise ShapeError(f"{name} {factor} must hold {size} numbers for x {x}")
        self._check_indices(indices, x, k_cache)
        kv = (*outer, heads, depth) if self.kv_output else (0,) if x.rank == 3 else (0, 0, 0)
        shapes = ((*outer, quotient(self.size_splits[0], depth), depth), kv, kv)
        return [*(TensorType(cos.dtype, shape) for shape in shapes), k_cache, v_cache]

    def limits(self, *_: object) -> Iterator[str]:
        if (width := sum(self.size_splits)) > 4096 or width % 64:
            yield f"H is {width}, and a board takes a multiple of 64 up to 4096"

    def index_rule(self, x: TensorType, *others: Any) -> IndexRule | None:
        given = dict(zip((port.name for port in self.proto.inputs[1:]), others, strict=True))
        (rows, _, heads, depth), (query, key, _) = given["k_cache"].shape, self.size_splits
        if min(heads, depth) < 1 or query % key:
            return None
        by_batch = self.cache_mode == "contiguous" and same(rows, x.shape[0]) and given["activation_scale"] is None
        batch, fused = "b" if by_batch else "_", "[(g r d) | (g d) | (g d)]"
        outer = batch + " _" * (x.rank - 2)
        outputs = {"q": f"{outer} (g r) d"} | dict.fromkeys(("k_cache", "v_cache"), f"{batch} _ g d")
        inputs = outputs | {"x": f"{outer} {fused}", "indices": batch}
        inputs |= {name: batch + " _" * (given[name].rank - 1) for name in ("cos", "sin")}
        forms = {(heads, depth): "g d", (key,): "(g d)", (1,): "1", (query + 2 * key,): fused}
        for name in (*_FACTORS, "weight_scale", "bias"):
            if (factor := given[name]) is not None:
                if factor.shape not in forms:
                    return None
                inputs[name] = forms[factor.shape]
        if self.kv_output:
            outputs |= dict.fromkeys("kv", f"{outer} g d")
        sizes = {"g": heads, "r": query // key, "d": depth}
        return IndexRule(inputs, outputs, sizes, whole="d", states={"size_splits": "(g r d) (g d) (g d)"})

    def _dequantised(self, x: Array, weight_scale: Array, activation_scale: Array | None, bias: Array | None) -> Array:
        is_exact = bias is not None and bias.dtype.kind == "i"
        y: Array = (x + bias.ravel() if bias is not None and is_exact else x).astype(np.float32) * weight_scale.ravel()
        if activation_scale is not None:
            y *= activation_scale.reshape(-1, 1)
        return y if bias is None or is_exact else y + bias.ravel()

    def kernel(self, x: Array, cos: Array, sin: Array, k_cache: Array, v_cache: Array, *others: Any) -> list[Array]:
        indices, k_scale, v_scale, k_offset, v_offset, *dequantisation = others
        length, depth, width = product(x.shape[1:-1]), k_cache.shape[3], x.shape[-1]
        rows = x.reshape(-1, width)
        if rows.dtype.kind in "iu":
            rows = self._dequantised(rows, *dequantisation)
        q, k, v = np.split(rows.reshape(-1, width // depth, depth), np.cumsum(self.size_splits[:2]) // depth, 1)
        q, k = (rotate(HALF, y, cos.reshape(-1, 1, depth), sin.reshape(-1, 1, depth)) for y in (q, k))
        v = v.astype(to_numpy(self.results[2].dtype)).astype(np.float32)  # a board quantises the v that it returns
        if self.cache_mode == "contiguous":
            indices = (np.arange(len(x)) * k_cache.shape[1] + indices)[:, None] + np.arange(length)
        for cache, y, scale, offset in ((k_cache, k, k_scale, k_offset), (v_cache, v, v_scale, v_offset)):
            write_slots(cache, indices, quantised(cache, y, scale, offset, divides=True))
        k, v = (y.reshape(self.results[1].shape) if self.kv_output else np.zeros(self.results[1].shape) for y in (k, v))
        return [q.reshape(self.results[0].shape), k, v, k_cache, v_cache]
