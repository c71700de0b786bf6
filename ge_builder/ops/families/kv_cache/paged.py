"""The write into a paged cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Array, Attr, DataType, Proto, Shape, TensorType
from ge_builder.ir.dtypes import dtype_name
from ge_builder.ir.sizes import product
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.kv_cache import compression
from ge_builder.ops.families.kv_cache.slots import require_same_dtype, require_slots, strip_width, write_slots
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import differ, may_equal, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand


class ScatterPaKvCache(Op):
    """Write a paged KV cache in place: token t of key and of value goes to the slot slot_mapping[t] of its cache.

    key and value are [tokens, N, D]. A slot is block * block_size + row; the slots must be distinct, and a token whose
    slot is negative is skipped. The caches are [blocks, block_size, N, D], or with `scatter_mode` "NHSD"
    [blocks, N, block_size, D]. With `cache_mode` "PA_NZ" they are [blocks, N*D/w, block_size, w] or
    [blocks, N, D/w, block_size, w], where w elements are 32 bytes. If value_cache has fewer than two axes, only the key
    is written.

    The other scatter modes compress. The sequences have the lengths `seq_lens`, and the caches are
    [blocks, block_size, 1, D]. Each head of each sequence has an entry in slot_mapping, from which on its tokens are
    written, and one in `compress_lens`. "Alibi" keeps so many last tokens. "Omni" drops so many from
    `compress_seq_offset` on, unless that is -1, and "Rope" puts their mean in their place.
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
    choices = {"cache_mode": ("Norm", "PA_NZ"), "scatter_mode": ("None", "NHSD", "Nct", *compression.MODES)}
    notes = (
        "Warns of dtypes other than float16, bfloat16 and int8, which an A2 refuses.",
        'Refuses `scatter_mode` "Nct", which reads memory outside its operands, and compressing a key of four axes.',
    )
    moves = ("key", "key_cache", "value", "value_cache")

    @property
    def _is_plain(self) -> bool:
        return (self.cache_mode, self.scatter_mode) == ("Norm", "None")

    def _by_slot(self, shape: Shape) -> Shape:
        """A cache's shape with the rows of a block as its second axis."""
        return shape if self._is_plain else (shape[0], shape[-2], *shape[1:-2], shape[-1])

    def result_dtypes(self, *operands: TensorType) -> list[DataType]:
        return [operands[1].dtype, operands[4].dtype]

    def _check(self, name: str, x: TensorType, cache: TensorType, slots: TensorType) -> None:
        require_same_dtype(name, x, f"{name}_cache", cache)
        require_rank(f"{name}_cache", cache, *((4, 5) if self.cache_mode == "PA_NZ" else (4,)))
        token, meaning = self._by_slot(cache.shape)[2:], f"a token of {name}_cache {cache} for each slot"
        if self.cache_mode != "PA_NZ":
            require_shape(name, x, slots.shape + token, meaning)
            return
        require_shape(name, x, (*slots.shape, token[0] if cache.rank == 5 else -1, -1), meaning)
        if differ(token[-1], width := strip_width(cache)) or differ(product(token), product(x.shape[1:])):
            raise ShapeError(f"{name}_cache {cache} must hold a token of {name} {x} in strips of {width}")

    def infer(
        self, key: TensorType, keys: TensorType, slots: TensorType, value: TensorType, values: TensorType, *more: Any
    ) -> tuple[TensorType, TensorType]:
        mode = self.scatter_mode
        if self.cache_mode == "PA_NZ" and mode not in ("None", "Nct"):
            raise OperatorError(f'scatter_mode "{mode}" needs cache_mode "Norm"')
        if mode in compression.MODES:
            compression.check(mode, key, keys, slots, value, values, *more)
            return keys, values
        if mode == "Nct" or any(more):
            raise UnsupportedError(f'scatter_mode "{mode}" can\'t run on the CPU' + " with compression" * any(more))
        require_rank("slot_mapping", slots, 1)
        self._check("key", key, keys, slots)
        blocks = self._by_slot(keys.shape)[:2]
        if values.rank > 1:
            self._check("value", value, values, slots)
            if not may_equal(blocks, self._by_slot(values.shape)[:2]):
                raise ShapeError(f"key_cache {keys} and value_cache {values} must have the same blocks")
        require_slots("slot_mapping", slots, product(blocks), f"key_cache {keys}")
        return keys, values

    def limits(self, key: TensorType, *_: object) -> Iterator[str]:
        if key.dtype not in (d.FLOAT16, d.BF16, d.INT8):
            yield f"key is {dtype_name(key.dtype)}, and an A2 takes float16, bfloat16 and int8"

    def index_rule(
        self, key: TensorType, keys: TensorType, _: object, value: TensorType, values: TensorType, *more: object
    ) -> IndexRule | None:
        if self.scatter_mode not in ("None", "NHSD") or any(more):
            return None
        inputs, outputs = {}, {}
        for name, x, cache, depth in (("key", key, keys, "d"), ("value", value, values, "e")):
            if cache.rank < 2:
                continue
            heads = "m" if differ(x.shape[1], key.shape[1]) else "n"
            if self.cache_mode == "PA_NZ":
                depth, stored = "_", f"_ {heads} _ _ _" if cache.rank == 5 else f"_ ({heads} _) _ _"
            else:
                stored = f"_ _ {heads} {depth}" if self._is_plain else f"_ {heads} _ {depth}"
            inputs[name], outputs[f"{name}_cache"] = f"_ {heads} {depth}", stored
        return IndexRule(inputs | outputs, outputs)

    def kernel(self, key: Array, keys: Array, slots: Array, value: Array, values: Array, *more: Any) -> list[Array]:
        for x, cache in ((key, keys), (value, values)):
            if self.scatter_mode in compression.MODES:
                compression.write(self.scatter_mode, x, cache, slots, *more)
            elif cache.ndim > 1:
                write_slots(cache if self._is_plain else np.moveaxis(cache, -2, 1), slots, x)
        return [keys, values]

    def lower(
        self, onnx: Emitter, key: Operand, keys: Operand, slots: Operand, value: Operand, values: Operand, *more: Any
    ) -> list[Operand]:
        if not self._is_plain or values.rank < 2 or any(more):
            raise NoOnnxForm("only the plain layout of both caches is written without the kernel")
        slots, block_size = onnx.cast(slots, d.INT64), onnx.dim(keys, 1)
        used = onnx.Reshape(onnx.NonZero(onnx.GreaterOrEqual(slots, 0)), [-1])
        slots = onnx.Unsqueeze(onnx.Gather(slots, used), [1])
        places = onnx.Concat(slots / block_size, onnx.Mod(slots, block_size), axis=1)
        return [onnx.ScatterND(cache, places, onnx.Gather(x, used)) for x, cache in ((key, keys), (value, values))]
