"""The projections that precede DeepSeek's multi-head latent attention."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import DTypeError, OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Array, Attr, DataType, Port, Proto, TensorType
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ir.sizes import product, total
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.kv_cache.slots import (
    quantised,
    require_scale,
    require_slots,
    require_strips,
    write_slots,
    write_strips,
)
from ge_builder.ops.families.norm.rms import rms_norm
from ge_builder.ops.families.quant.arithmetic import NumPyArithmetic
from ge_builder.ops.families.quant.dynamic import quantised_rows
from ge_builder.ops.families.rotary.rotation import REORDERED, rotate
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work
from ge_builder.ops.inference.attrs import refusal_of
from ge_builder.ops.inference.rules import may_equal, require_float, require_rank, require_shape

_FACTORS, _STORED = frozenset({d.INT8, d.BF16}), d.HALVES | {d.INT8}
_WEIGHTS = [
    *(Input(name, _FACTORS) for name in ("token_x", "weight_dq", "weight_uq_qr")),
    Input("weight_uk", d.HALVES),
    Input("weight_dkv_kr", _FACTORS),
    *(Input(name, d.HALVES) for name in ("rmsnorm_gamma_cq", "rmsnorm_gamma_ckv", "rope_sin", "rope_cos")),
]
_CACHES = [Input("kv_cache", _STORED), Input("kr_cache", _STORED)]
_DEQUANTISED = {
    "token_x": "dequant_scale_x",
    "weight_dq": "dequant_scale_w_dq",
    "weight_uq_qr": "dequant_scale_w_uq_qr",
    "weight_dkv_kr": "dequant_scale_w_dkv_kr",
}
"""Each operand that may be int8, with its scale."""
_SCALES = [
    OptionalInput(name, {d.FLOAT})
    for name in (*_DEQUANTISED.values(), "quant_scale_ckv", "quant_scale_ckr", "smooth_scales_cq")
]
_OUTPUTS: list[Port] = [Output("query", _STORED), Output("query_rope", _STORED), *_CACHES]
_QUERY_SCALE = Output("dequant_scale_q_nope", {d.FLOAT})
_ATTRS = [
    Attr("rmsnorm_epsilon_cq", d.Float, 1e-5),
    Attr("rmsnorm_epsilon_ckv", d.Float, 1e-5),
    Attr("cache_mode", d.String, "PA_BSND"),
]


def _product(x: Array, x_scale: Array | None, weight: Array, weight_scale: Array | None) -> Array:
    y = NumPyArithmetic(d.FLOAT).product(x, weight).astype(np.float32)
    for scale, shape in ((x_scale, (-1, 1)), (weight_scale, (-1,))):
        if scale is not None:
            y *= scale.reshape(shape)
    return y


class MlaProlog(Op):
    """The query of DeepSeek's latent attention, and the write of its two paged caches in place.

    token_x is [T, He] or [B, S, He]. With c = RmsNorm(token_x @ weight_dq), each of the N heads of c @ weight_uq_qr has
    D and then Dr elements. `query` is the first D times that head's [D, Hckv] of weight_uk, and `query_rope` is
    InterleaveRope of the others. token_x @ weight_dkv_kr has Hckv and then Dr elements: the RmsNorm of the first goes
    into `kv_cache`, and InterleaveRope of the others into `kr_cache`, at the slots `cache_index`. A negative slot is
    skipped. The caches are [blocks, block_size, 1, Hckv or Dr]; with `cache_mode` "PA_NZ" each block's memory is
    [Hckv/w, block_size, w], where w elements are 32 bytes.

    An int8 token_x has a scale for each token, and an int8 weight one for each column. Before an int8 weight_uq_qr, c
    goes through DynamicQuant with `smooth_scales_cq`. An int8 cache stores round(x * scale). The steps stay in float32
    here, and a board rounds to bfloat16 between them.
    """

    proto = Proto([*_WEIGHTS, Input("cache_index", {d.INT64}), *_CACHES, *_SCALES], _OUTPUTS, _ATTRS)
    choices: ClassVar[Mapping[str, Collection[Any]]] = {"cache_mode": ("PA_BSND", "PA_NZ")}
    notes: ClassVar[Sequence[str]] = (
        "Warns of sizes other than DeepSeek's: He of 7168, 7680 or 6144, Hcq 1536, Hckv 512, D 128, Dr 64, N a power "
        "of two up to 128, S up to 16, and blocks of 16 or 128.",
    )
    moves = ("kv_cache", "kr_cache")

    # For the versions that lack these attributes.
    qc_qr_scale = kc_scale = 1.0
    query_norm_flag = False

    def _by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        return {port.name: x for port, x in zip(self.proto.inputs, operands, strict=True)}

    def _quantises_query(self, given: dict[str, Any]) -> bool:
        is_asked = given["dequant_scale_x"] is not None and given["quant_scale_ckv"] is not None
        return is_asked and _QUERY_SCALE in self.proto.outputs

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        given = self._by_name(operands)
        real = given["weight_uk"].dtype
        dtypes = [d.INT8 if self._quantises_query(given) else real, real, given["kv_cache"].dtype]
        return [*dtypes, given["kr_cache"].dtype, d.FLOAT, given["weight_uq_qr"].dtype, d.FLOAT][
            : len(self.proto.outputs)
        ]

    def _check_quantisation(self, given: dict[str, Any]) -> None:
        for name, scale in _DEQUANTISED.items():
            if (given[name].dtype in INTEGRAL) != (given[scale] is not None):
                raise DTypeError(f"{name} {given[name]} takes {scale} exactly if it is int8")
        if len({given[name].dtype in INTEGRAL for name in ("token_x", "weight_dq", "weight_dkv_kr")}) > 1:
            raise DTypeError("token_x, weight_dq and weight_dkv_kr must all be int8, or none of them")
        if given["smooth_scales_cq"] is not None and given["dequant_scale_w_uq_qr"] is None:
            raise OperatorError("smooth_scales_cq is only for an int8 weight_uq_qr")
        for name, scale in (("kv_cache", "quant_scale_ckv"), ("kr_cache", "quant_scale_ckr")):
            require_scale(name, given[name], (scale, given[scale]), channels=given[name].shape[-1])
            if self.cache_mode == "PA_NZ":
                require_strips(name, given[name])

    def _check(self, given: dict[str, Any]) -> None:
        *outer, hidden = given["token_x"].shape
        (heads, depth, latent), rotated = given["weight_uk"].shape, given["rope_sin"].shape[-1]
        require_rank("weight_dq", given["weight_dq"], 2)
        is_paged = self.cache_mode.startswith("PA")
        require_rank("kv_cache", given["kv_cache"], 4 if is_paged else len(self.cache_mode))
        if rotated > 0 and rotated % 2:
            raise ShapeError(f"the last axis of rope_sin {given['rope_sin']} must be even")
        rank, blocks = given["weight_dq"].shape[1], given["kv_cache"].shape[:2] if is_paged else outer
        up, down = product((heads, total((depth, rotated)))), total((latent, rotated))
        for name, shape, meaning in (
            ("weight_dq", (hidden, rank), "He, Hcq"),
            ("weight_uq_qr", (rank, up), "Hcq, N * (D + Dr)"),
            ("weight_dkv_kr", (hidden, down), "He, Hckv + Dr"),
            ("rmsnorm_gamma_cq", (rank,), "Hcq"),
            ("rmsnorm_gamma_ckv", (latent,), "Hckv"),
            ("rope_sin", (*outer, rotated), "Dr for each token"),
            ("rope_cos", (*outer, rotated), "Dr for each token"),
            ("kv_cache", (*blocks, 1, latent), "Hckv for each slot"),
            ("kr_cache", (*blocks, 1, rotated), "Dr for each slot"),
            ("dequant_scale_x", (product(outer), 1), "T, 1"),
            ("dequant_scale_w_dq", (1, rank), "1, Hcq"),
            ("dequant_scale_w_uq_qr", (1, up), "1, N * (D + Dr)"),
            ("dequant_scale_w_dkv_kr", (1, down), "1, Hckv + Dr"),
            ("smooth_scales_cq", (1, rank), "1, Hcq"),
        ):
            if given[name] is not None:
                require_shape(name, given[name], shape, meaning)
        self._check_quantisation(given)
        if is_paged:
            self._check_index(given["cache_index"], given["token_x"], given["kv_cache"])

    def _check_index(self, index: TensorType | None, x: TensorType, cache: TensorType) -> None:
        if index is None:
            raise OperatorError(f'cache_mode "{self.cache_mode}" needs cache_index')
        if "BLK" in self.cache_mode:
            raise UnsupportedError(f'cache_mode "{self.cache_mode}" can\'t run on the CPU')
        require_shape("cache_index", index, x.shape[:-1], "a slot for each token")
        if slots := product(cache.shape[:2]):  # a cache without slots is not written
            require_slots("cache_index", index, slots, f"kv_cache {cache}")

    def infer(self, *operands: Any) -> list[TensorType]:
        given = self._by_name(operands)
        require_float("weight_uk", given["weight_uk"])
        for name, ranks in (("token_x", (2, 3)), ("weight_uk", (3,)), ("rope_sin", (2, 3))):
            require_rank(name, given[name], *ranks)
        if not refusal_of(self):
            self._check(given)
        outer, (heads, _, latent) = given["token_x"].shape[:-1], given["weight_uk"].shape
        shapes = [(*outer, heads, latent), (*outer, heads, given["rope_sin"].shape[-1])]
        shapes += [given["kv_cache"].shape, given["kr_cache"].shape]
        shapes += [(product(outer), heads, 1) if self._quantises_query(given) else (1,), (1,), (1,)]
        if self.query_norm_flag:
            shapes[5] = (*outer, given["weight_dq"].shape[-1])
            shapes[6] = (1,) if given["dequant_scale_w_uq_qr"] is None else (product(outer), 1)
        return list(map(TensorType, self.result_dtypes(*operands), shapes))

    def limits(self, *operands: Any) -> Iterator[str]:
        given = self._by_name(operands)
        x, (heads, *sizes) = given["token_x"], given["weight_uk"].shape
        sizes += [*given["weight_dq"].shape[1:], given["rope_sin"].shape[-1]]
        if x.shape[-1] not in (-1, 7168, 7680, 6144) or not may_equal(tuple(sizes), (128, 512, 1536, 64)):
            yield "a board takes only an He of 7168, 7680 or 6144, with Hcq 1536, Hckv 512, D 128 and Dr 64"
        if heads > 128 or (heads > 0 and heads & (heads - 1)):
            yield f"N is {heads}, and a board takes a power of two up to 128"
        if x.rank == 3 and x.shape[1] > 16:
            yield f"S is {x.shape[1]}, and a board takes at most 16; pass token_x as [T, He]"
        if self.cache_mode.startswith("PA") and given["kv_cache"].shape[1:2] not in ((-1,), (16,), (128,)):
            yield "a board takes only blocks of 16 or 128 tokens"
        if x.dtype is d.INT8 and _QUERY_SCALE not in self.proto.outputs:
            yield "an int8 token_x needs MlaPrologV2 or MlaPrologV3 on a board"

    def work(self, load: Load, x: TensorType, *others: Any) -> Work:
        tokens = product(x.shape[:-1])
        return Work(tokens * sum(weight.size for weight in others[:4]), x.dtype, others=self.results[0].size)

    def index_rule(self, *operands: Any) -> IndexRule:
        given = self._by_name(operands)
        heads = "_ " * (given["token_x"].rank - 1) + "n _"
        inputs = {"weight_uq_qr": "_ (n _)", "weight_uk": "n _ _", "dequant_scale_w_uq_qr": "_ (n _)"}
        scale = {"dequant_scale_q_nope": "_ n _"} if self._quantises_query(given) else {}
        return IndexRule(inputs, {"query": heads, "query_rope": heads} | scale)

    def _queries(self, given: dict[str, Any], x: Array) -> tuple[Array, Array, Array | None]:
        """Each head's D + Dr elements, as [T, N, D + Dr]; and c with its scales, if it is quantised."""
        low = _product(x, given["dequant_scale_x"], given["weight_dq"], given["dequant_scale_w_dq"])
        low, scale = rms_norm(low, given["rmsnorm_gamma_cq"], self.rmsnorm_epsilon_cq)[0] * self.qc_qr_scale, None
        if given["dequant_scale_w_uq_qr"] is not None:
            low, scale = quantised_rows(low if (smooth := given["smooth_scales_cq"]) is None else low * smooth)
            low = low.astype(np.int8)
        heads, depth, _ = given["weight_uk"].shape
        up = _product(low, scale, given["weight_uq_qr"], given["dequant_scale_w_uq_qr"])
        return up.reshape(len(x), heads, depth + given["rope_sin"].shape[-1]), low, scale

    def kernel(self, *operands: Any) -> list[Array]:
        given = self._by_name(operands)
        tokens, (_, depth, latent) = product(given["token_x"].shape[:-1]), given["weight_uk"].shape
        x, cos, sin = (
            given[name].reshape(tokens, given[name].shape[-1]) for name in ("token_x", "rope_cos", "rope_sin")
        )
        up, low, low_scale = self._queries(given, x)
        query = (up[..., :depth].swapaxes(0, 1) @ given["weight_uk"]).swapaxes(0, 1)
        query_rope, query_scale = rotate(REORDERED, up[..., depth:], cos[:, None], sin[:, None]), np.zeros(1)
        key_scale = given["quant_scale_ckv"]
        if given["dequant_scale_x"] is not None and key_scale is not None:
            key_scale = key_scale.ravel()[:1]
        if self._quantises_query(given):
            query, query_scale = quantised_rows(query)
            query_rope = query_rope * key_scale / query_scale[..., None]

        down = _product(x, given["dequant_scale_x"], given["weight_dkv_kr"], given["dequant_scale_w_dkv_kr"])
        key = rms_norm(down[:, :latent], given["rmsnorm_gamma_ckv"], self.rmsnorm_epsilon_ckv)[0] * self.kc_scale
        write = write_strips if self.cache_mode == "PA_NZ" else write_slots
        for cache, rows, scale in (
            (given["kv_cache"], key, key_scale),
            (given["kr_cache"], rotate(REORDERED, down[:, latent:], cos, sin), given["quant_scale_ckr"]),
        ):
            stored = quantised(cache, rows, scale, None, divides=False)
            if not self.cache_mode.startswith("PA"):
                cache[...] = stored.reshape(cache.shape)
            elif cache.size:
                write(cache, given["cache_index"], stored)
        results = [query, query_rope, given["kv_cache"], given["kr_cache"], query_scale]
        results += [y if self.query_norm_flag and y is not None else np.zeros(1) for y in (low, low_scale)]
        return [y if y.shape == x.shape else y.reshape(x.shape) for y, x in zip(results, self.results, strict=False)]


class MlaPrologV2(MlaProlog):
    """MlaProlog that also quantises the query, if token_x and `kv_cache` are int8.

    The cache then has one scale, the first of `quant_scale_ckv`. `query` and `dequant_scale_q_nope`, which is
    [T, N, 1], are DynamicQuant of each head, and `query_rope` is multiplied by quant_scale_ckv / dequant_scale_q_nope.
    Otherwise `dequant_scale_q_nope` holds one 0.
    """

    proto = Proto(MlaProlog.proto.inputs, [*_OUTPUTS, _QUERY_SCALE], _ATTRS)


class MlaPrologV3(MlaProlog):
    """MlaPrologV2 in which c is multiplied by `qc_qr_scale`, and what goes into `kv_cache` by `kc_scale`.

    The operands' dtypes decide what is quantised; the three `_quant_mode` attributes only restate that. With
    `query_norm_flag`, `query_norm` is c, and `dequant_scale_q_norm` its scales of [T, 1] if it is quantised; otherwise
    they hold one 0. With `cache_mode` "BSND" or "TND" the caches have a row for each token, and need no `cache_index`.
    """

    proto = Proto(
        [
            *_WEIGHTS,
            *_CACHES,
            OptionalInput("cache_index", {d.INT64}),
            *_SCALES,
            OptionalInput("actual_seq_len", {d.INT32}),
            OptionalInput("k_nope_clip_alpha", {d.FLOAT}),
        ],
        [*_OUTPUTS, _QUERY_SCALE, Output("query_norm", _FACTORS), Output("dequant_scale_q_norm", {d.FLOAT})],
        [
            *_ATTRS,
            Attr("query_norm_flag", d.Bool, False),
            *(Attr(f"{name}_quant_mode", d.Int, 0) for name in ("weight", "kv_cache", "query")),
            Attr("ckvkr_repo_mode", d.Int, 0),
            Attr("quant_scale_repo_mode", d.Int, 0),
            Attr("tile_size", d.Int, 128),
            Attr("qc_qr_scale", d.Float, 1.0),
            Attr("kc_scale", d.Float, 1.0),
        ],
    )
    choices = {
        "cache_mode": ("PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND"),
        "weight_quant_mode": range(6),
        "kv_cache_quant_mode": range(4),
    }
    refuses = dict.fromkeys(
        ("k_nope_clip_alpha", "ckvkr_repo_mode", "quant_scale_repo_mode"), "quantising by tile is not implemented"
    )
    notes = (*MlaProlog.notes, "Refuses `kv_cache_quant_mode` 3, which quantises by tile, and the PA_BLK cache modes.")

    def _check(self, given: dict[str, Any]) -> None:
        if self.kv_cache_quant_mode == 3:
            raise UnsupportedError("kv_cache_quant_mode=3 can't run on the CPU: quantising by tile is not implemented")
        super()._check(given)
