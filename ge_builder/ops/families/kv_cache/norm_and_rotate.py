"""Operators that normalise and rotate keys on their way into a cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ir.sizes import product, quotient, total
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.kv_cache.slots import (
    quantised,
    require_scale,
    require_slots,
    require_strips,
    strip_width,
    unaligned_blocks,
    write_slots,
    write_strips,
)
from ge_builder.ops.families.norm.rms import rms_norm
from ge_builder.ops.families.rotary.rotation import HALF, REORDERED, check_rotation, rotate
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import (
    differ,
    may_equal,
    require_float,
    require_in_range,
    require_integer,
    require_rank,
    require_shape,
    with_size,
)

_CACHES = d.FLOATS | {d.INT8}
_HALF_CACHES = d.HALVES | {d.INT8}


def _factors(*names: str) -> list[Any]:
    return [OptionalInput(name, {d.FLOAT}) for name in names]


class KvRmsNormRopeCache(Op):
    """Normalise and rotate DeepSeek's compressed key, and write it into two caches in place.

    kv is [B, N, S, Dv + Dk]. `c_kv` is the RmsNorm of its first Dv elements, which gamma has, and goes into
    `ckv_cache`. `k_rope` is InterleaveRope of the others, and goes into `k_cache`. With `v`, all of kv is normalised,
    `k_rope` is that with as many first elements rotated as cos has, and `c_kv` is v. A cache with a scale stores
    round(x * scale + offset). A board fills `k_rope` and `c_kv` only with `is_output_kv`, and in mode "Norm" only
    with v and a scale.

    With `cache_mode` "Norm" the caches are [B, N, positions, D], and index is [B, S]. In the other modes they are
    [blocks, block_size, N, D]. "PA" and "PA_BNSD" have a slot for each token. "PA_BLK_BNSD" has one for each block_size
    tokens of a batch, which fill that slot's block. "PA_NZ" and "PA_BLK_NZ" are alike, but each block's memory is
    [N*D/w, block_size, w], where w elements are 32 bytes. A negative index is skipped.
    """

    proto = Proto(
        [
            *(Input(name, d.FLOATS) for name in ("kv", "gamma", "cos", "sin")),
            Input("index", {d.INT64}),
            Input("k_cache", _CACHES),
            Input("ckv_cache", _CACHES),
            *_factors("k_rope_scale", "c_kv_scale", "k_rope_offset", "c_kv_offset"),
            OptionalInput("v", d.FLOATS),
        ],
        [
            Output("k_cache", _CACHES),
            Output("ckv_cache", _CACHES),
            Output("k_rope", d.FLOATS),
            Output("c_kv", d.FLOATS),
        ],
        [Attr("epsilon", d.Float, 1e-5), Attr("cache_mode", d.String, "Norm"), Attr("is_output_kv", d.Bool, False)],
    )
    choices = {"cache_mode": ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")}
    notes = (
        "Warns of what an A2 refuses: float32, sizes other than N = 1, Dv = 512 and Dk = 64 (with v: 192, 128 and 64), "
        'blocks that are no multiple of 32 bytes, and without v scales in mode "Norm". There it ignores the offsets.',
    )
    moves = ("k_cache", "ckv_cache")

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [operands[5].dtype, operands[6].dtype, operands[0].dtype, operands[0].dtype]

    def _check_index(self, index: TensorType, kv: TensorType, cache: TensorType) -> None:
        batch, _, tokens, _ = kv.shape
        if self.cache_mode == "Norm":
            require_integer("index", index)
            require_shape("index", index, (batch, tokens), "a position for each token")
            require_in_range("index", index, -1, cache.shape[2], f"the positions of k_cache {cache}")
            for row in () if index.value is None else index.value:
                require_slots("a row of index", TensorType.of(row), -1, f"k_cache {cache}")
            return
        size = cache.shape[1] if "BLK" in self.cache_mode else 1
        count = -(-tokens // size) if min(tokens, size - 1) >= 0 else -1
        require_shape("index", index, (product((batch, count)),), f"a slot for each {size} tokens of a batch")
        require_slots("index", index, product(cache.shape[:2]), f"k_cache {cache}", size)

    def infer(self, kv: TensorType, gamma: TensorType, cos: TensorType, sin: TensorType, *others: Any) -> list[Any]:
        index, k_cache, ckv_cache, k_scale, c_scale, k_offset, c_offset, v = others
        require_float("kv", kv)
        for name, x, rank in (("kv", kv, 4), ("gamma", gamma, 1), ("cos", cos, 4), ("sin", sin, 4)):
            require_rank(name, x, rank)
        normalised, rotated = gamma.shape[0], cos.shape[3]
        if v is None:
            widths, wanted = (rotated, normalised), total((rotated, normalised))
        else:
            require_shape("v", v, with_size(kv.shape, 3, -1), f"the tokens of kv {kv}")
            widths, wanted = (kv.shape[3], v.shape[3]), normalised
        if differ(kv.shape[3], wanted) or rotated > kv.shape[3] >= 0:
            held = f"gamma {gamma} and cos {cos} together" if v is None else f"gamma {gamma}, and at least as cos {cos}"
            raise ShapeError(f"the last axis of kv {kv} must be as wide as {held}")
        check_rotation(REORDERED, "kv", TensorType(kv.dtype, with_size(kv.shape, 3, rotated)), cos=cos, sin=sin)
        batch, heads = kv.shape[:2]
        for name, cache, width, factors in (
            ("k_cache", k_cache, widths[0], (("k_rope_scale", k_scale), ("k_rope_offset", k_offset))),
            ("ckv_cache", ckv_cache, widths[1], (("c_kv_scale", c_scale), ("c_kv_offset", c_offset))),
        ):
            require_rank(name, cache, 4)
            outer = (batch, heads, k_cache.shape[2]) if self.cache_mode == "Norm" else (*k_cache.shape[:2], heads)
            require_shape(name, cache, (*outer, width), f'for kv {kv} in cache_mode "{self.cache_mode}"')
            require_scale(name, cache, *factors, channels=product((heads, width)))
            if "NZ" in self.cache_mode:
                require_strips(name, cache)
        self._check_index(index, kv, k_cache)
        return [k_cache, ckv_cache, *(TensorType(kv.dtype, with_size(kv.shape, 3, width)) for width in widths)]

    def limits(self, kv: TensorType, gamma: TensorType, cos: TensorType, *others: Any) -> Iterator[str]:
        _, _, k_cache, ckv_cache, k_scale, c_scale, _, _, v = others
        if kv.dtype is d.FLOAT:
            yield "kv is float32, and a board takes float16 and bfloat16"
        if v is None and not may_equal((kv.shape[1], gamma.shape[0], cos.shape[3]), (1, 512, 64)):
            yield "without v, an A2 takes only one head, of 512 normalised and 64 rotated elements"
        if v is not None and not may_equal((gamma.shape[0], v.shape[3], cos.shape[3]), (192, 128, 64)):
            yield "with v, an A2 takes only keys of 192, of which 64 are rotated, and values of 128"
        if self.cache_mode != "Norm":
            yield from unaligned_blocks(k_cache.shape[1], k_cache, ckv_cache)
        elif v is None and (k_scale or c_scale) is not None:
            yield 'without v, an A2 does not quantise in cache_mode "Norm"'

    def guesses(self, *operands: Any) -> Iterator[str]:
        if operands[11] is None and (operands[9] or operands[10]) is not None:
            yield "without v, an A2 ignores k_rope_offset and c_kv_offset, which are added here and on an A5"

    def unspecified(self, *operands: Any) -> dict[int, str]:
        is_filled = self.cache_mode != "Norm" or (operands[11] is not None and any(operands[7:9]))
        why = 'in cache_mode "Norm"' if self.is_output_kv else "without is_output_kv"
        return {} if self.is_output_kv and is_filled else {2: f"k_rope {why}", 3: f"c_kv {why}"}

    def index_rule(self, kv: TensorType, *others: Any) -> IndexRule | None:
        factors = dict(zip(("k_rope_scale", "c_kv_scale", "k_rope_offset", "c_kv_offset"), others[6:10], strict=True))
        by_head = {name: "n _" for name, x in factors.items() if x is not None and x.size != 1}
        fits = all(x is None or x.size == 1 or x.shape[:-1] == kv.shape[1:2] for x in factors.values())
        is_whole = "NZ" in self.cache_mode or not fits
        batch, heads = "b" if self.cache_mode == "Norm" else "_", "_" if is_whole else "n"
        tokens, cache = f"{batch} {heads} _ _", f"b {heads} _ _" if self.cache_mode == "Norm" else f"_ _ {heads} _"
        outputs = {"k_cache": cache, "ckv_cache": cache, "k_rope": tokens, "c_kv": tokens}
        inputs = outputs | dict.fromkeys(("kv", "cos", "sin", "v"), tokens) | ({} if is_whole else by_head)
        return IndexRule(inputs | ({"index": "b _"} if self.cache_mode == "Norm" else {}), outputs)

    def _slots(self, index: Array, cache: Array, batch: int, tokens: int) -> Array:
        """The slot of each token. In mode "Norm" a batch's row counts as a block."""
        if self.cache_mode == "Norm":
            return np.where(index < 0, -1, index + np.arange(batch)[:, None] * cache.shape[2])
        if "BLK" not in self.cache_mode:
            return index
        number, row = np.divmod(np.arange(tokens), size := cache.shape[1])
        starts = index.reshape(batch, -(-tokens // size))[:, number]
        return np.where(starts < 0, -1, starts // size * size + row)

    def kernel(self, kv: Array, gamma: Array, cos: Array, sin: Array, index: Array, *others: Any) -> list[Array]:
        k_cache, ckv_cache, k_scale, c_scale, k_offset, c_offset, v = others
        normalised, _ = rms_norm(kv[..., : len(gamma)], gamma, self.epsilon)
        k_rope = rotate(REORDERED, kv[..., len(gamma) :] if v is None else normalised, cos, sin)
        c_kv = normalised if v is None else v
        batch, heads, tokens, _ = kv.shape
        slots = self._slots(index, k_cache, batch, tokens)
        write = write_strips if "NZ" in self.cache_mode else write_slots
        for cache, x, scale, offset in ((k_cache, k_rope, k_scale, k_offset), (ckv_cache, c_kv, c_scale, c_offset)):
            rows = x.swapaxes(1, 2).reshape(batch * tokens, heads, x.shape[3])
            rows = quantised(cache, rows, scale, offset, divides=False)
            write(cache.swapaxes(1, 2) if self.cache_mode == "Norm" else cache, slots, rows)
        return [k_cache, ckv_cache, k_rope, c_kv]


class QkvRmsNormRopeCache(Op):
    """Split a fused QKV, normalise and rotate each head of the query and the key, and write all three in place.

    qkv is [B*S, (Nq + Nk + Nv) * D], as `qkv_size` = [B, S, Nq + Nk + Nv, D] and `head_nums` = [Nq, Nk, Nv] state. The
    norm is RmsNorm and the rotation RotaryMul, with cos and sin of [B*S, D]. The query goes into `q_out`. The key and
    the value go to the slots `index` of caches of [blocks, N*D/w, block_size, w], where w elements are 32 bytes; a
    negative slot is skipped. A cache with a scale stores round(x / scale + offset). With `is_output_qkv` the last three
    outputs are the query, the key and the value before that, and otherwise they are empty.
    """

    proto = Proto(
        [
            *(Input(name, d.HALVES) for name in ("qkv", "q_gamma", "k_gamma", "cos", "sin")),
            Input("index", {d.INT64}),
            Input("q_out", d.HALVES),
            Input("k_cache", _HALF_CACHES),
            Input("v_cache", _HALF_CACHES),
            *_factors("k_scale", "v_scale", "k_offset", "v_offset"),
        ],
        [
            Output("q_out", d.HALVES),
            Output("k_cache", _HALF_CACHES),
            Output("v_cache", _HALF_CACHES),
            *(Output(f"{x}_out_before_quant", d.HALVES) for x in "qkv"),
        ],
        [
            Attr("qkv_size", d.ListInt),
            Attr("head_nums", d.ListInt),
            Attr("epsilon", d.Float, 1e-6),
            Attr("cache_mode", d.String, "PA_NZ"),
            Attr("is_output_qkv", d.Bool, False),
        ],
    )
    choices = {"cache_mode": ("PA_NZ",)}
    notes = ("Warns of a block that is no multiple of 32 bytes.",)
    moves = ("q_out", "k_cache", "v_cache")

    def check_attrs(self) -> None:
        sizes, heads = list(self.qkv_size), list(self.head_nums)
        if len(sizes) != 4 or len(heads) != 3 or min(*sizes[2:], *heads) < 1 or sum(heads) != sizes[2] or sizes[3] % 2:
            raise OperatorError(
                f"qkv_size={sizes} must be [B, S, N, D] with an even D, and head_nums={heads} three counts that add "
                "up to N"
            )

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [*(x.dtype for x in operands[6:9]), *[operands[0].dtype] * 3]

    def infer(self, qkv: TensorType, *others: Any) -> list[TensorType]:
        *weights, index, q_out, k_cache, v_cache, k_scale, v_scale, k_offset, v_offset = others
        batch, length, heads, depth = self.qkv_size
        tokens, widths = product((batch, length)), [count * depth for count in self.head_nums]
        stated = f"by qkv_size={list(self.qkv_size)} and head_nums={list(self.head_nums)}"
        require_float("qkv", qkv)
        require_float("q_out", q_out)
        shapes = [(tokens, heads * depth), (depth,), (depth,), (tokens, depth), (tokens, depth), (tokens,)]
        given = (qkv, *weights, index, q_out)
        for port, x, shape in zip(self.proto.inputs, given, [*shapes, (tokens, widths[0])], strict=False):
            require_shape(port.name, x, shape, stated)
        require_rank("k_cache", k_cache, 4)
        blocks, _, size, _ = k_cache.shape
        for x, cache, width, scale, offset in (
            ("k", k_cache, widths[1], k_scale, k_offset),
            ("v", v_cache, widths[2], v_scale, v_offset),
        ):
            if depth % (strip := strip_width(cache)):
                raise ShapeError(f"D = {depth} must be a multiple of {strip} for {x}_cache {cache}")
            require_shape(f"{x}_cache", cache, (blocks, quotient(width, strip), size, strip), stated)
            require_scale(f"{x}_cache", cache, (f"{x}_scale", scale), (f"{x}_offset", offset), channels=width)
        require_slots("index", index, product((blocks, size)), f"k_cache {k_cache}")
        before = [TensorType(qkv.dtype, (qkv.shape[0], width) if self.is_output_qkv else (0,)) for width in widths]
        return [q_out, k_cache, v_cache, *before]

    def limits(self, *operands: Any) -> Iterator[str]:
        return unaligned_blocks(operands[7].shape[2], *operands[7:9])

    def index_rule(self, *operands: Any) -> IndexRule | None:
        (heads, kv_heads, value_heads), depth = self.head_nums, self.qkv_size[3]
        factors = dict(zip(("k_scale", "v_scale", "k_offset", "v_offset"), operands[9:], strict=True))
        by_head = {name: x for name, x in factors.items() if x is not None and x.size != 1}
        if kv_heads != value_heads or heads % kv_heads or any(x.shape != (kv_heads, depth) for x in by_head.values()):
            return None
        outputs = {"q_out": "_ (g r d)", "k_cache": "_ (g _) _ _", "v_cache": "_ (g _) _ _"}
        inputs = outputs | {"qkv": "_ [(g r d) | (g d) | (g d)]"} | dict.fromkeys(by_head, "g d")
        if self.is_output_qkv:
            outputs |= {f"{x}_out_before_quant": "_ (g r d)" if x == "q" else "_ (g d)" for x in "qkv"}
        states = {"qkv_size": "_ _ [(g r) | g | g] _", "head_nums": "(g r) g g"}
        return IndexRule(inputs, outputs, {"g": kv_heads, "r": heads // kv_heads, "d": depth}, whole="d", states=states)

    def kernel(self, qkv: Array, q_gamma: Array, k_gamma: Array, cos: Array, sin: Array, *others: Any) -> list[Array]:
        index, q_out, k_cache, v_cache, k_scale, v_scale, k_offset, v_offset = others
        q, k, v = np.split(qkv.reshape(len(qkv), *self.qkv_size[2:]), np.cumsum(self.head_nums[:2]), 1)
        q, k = (
            rotate(HALF, rms_norm(x, gamma, self.epsilon)[0], cos[:, None], sin[:, None])
            for x, gamma in ((q, q_gamma), (k, k_gamma))
        )
        q_out[...] = q.reshape(q_out.shape)
        for cache, x, scale, offset in ((k_cache, k, k_scale, k_offset), (v_cache, v, v_scale, v_offset)):
            write_slots(cache.swapaxes(1, 2), index, quantised(cache, x, scale, offset, divides=True))
        pairs = zip((q, k, v), self.results[3:], strict=True)
        return [q_out, k_cache, v_cache, *(x.reshape(y.shape) if self.is_output_qkv else np.zeros(0) for x, y in pairs)]
