"""The fused operators that prepare attention's operands, merge its results, or replace it."""

import numpy as np
import pytest
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from ge_builder.error import OperatorError, PortabilityWarning, UnsupportedError
from ge_builder.es import all as ge
from tests.ops.attention_oracle import one_sequence
from tests.ops.test_attention_forms import named
from tests.ops.test_kv_cache import int8, rounded
from tests.support.graphs import compute
from tests.support.operators import BF16, FLOATS, assert_close, case, rows

F16 = (np.float16,)


def norm(x, gamma, epsilon):
    return x * gamma / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def turned(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def unzipped(x):
    return x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape)


def put(cache, slot, token, strip=None):
    """Write a token element by element. A cache is [blocks, 4, ...], and with `strip` its memory is NZ."""
    block, row = divmod(slot, 4)
    for k, element in enumerate(token.ravel() if slot >= 0 else ()):
        cache[block].flat[row * token.size + k if strip is None else (k // strip * 4 + row) * strip + k % strip] = (
            element
        )


def scales(*shape, low=8.0):
    return lambda rng, _: rng.uniform(low, 4 * low, shape).astype(np.float32)


def latent_key(mode, index, *, heads=1, quantised=False, with_v=False):
    widths = (64, 32) if with_v else (32, 64)

    def oracle(kv, gamma, cos, sin, index, k_cache, ckv_cache, k_scale, c_scale, k_offset, v):
        if with_v:
            whole = norm(kv, gamma, 1e-5)
            pair = np.concatenate([turned(unzipped(whole[..., :32]), cos, sin), whole[..., 32:]], -1), v
        else:
            pair = turned(unzipped(kv[..., 64:]), cos, sin), norm(kv[..., :64], gamma, 1e-5)
        for cache, x, scale, offset in zip((k_cache, ckv_cache), pair, (k_scale, c_scale), (k_offset, 0), strict=True):
            for b, s in np.ndindex(2, 5):
                token = rounded(x[b, :, s] * scale + offset) if quantised else x[b, :, s]
                if mode == "Norm" and index[b, s] >= 0:
                    cache[b, :, index[b, s]] = token
                elif mode != "Norm":
                    slot = index[b * 2 + s // 4] if "BLK" in mode else index[b * 5 + s]
                    slot = slot // 4 * 4 + s % 4 if "BLK" in mode and slot >= 0 else slot
                    put(cache, slot, token, (32 if quantised else 16) if "NZ" in mode else None)
        return k_cache, ckv_cache, *pair

    given = {"kv": (2, heads, 5, 64 if with_v else 96), "gamma": (64,), "cos": (2, 1, 5, 32), "sin": (2, 1, 5, 32)}
    given["index"] = np.array(index)
    for name, width in zip(("k_cache", "ckv_cache"), widths, strict=True):
        shape = (2, heads, 6, width) if mode == "Norm" else (4, 4, heads, width)
        given[name] = int8(*shape) if quantised else shape
    for name, width in zip(("k_rope_scale", "c_kv_scale", "k_rope_offset"), (*widths, widths[0]), strict=True):
        given[name] = scales(heads, width) if quantised else None
    given["v"] = (2, heads, 5, 32) if with_v else None
    return named(ge.KvRmsNormRopeCache, given, oracle, over=F16, cache_mode=mode, is_output_kv=True)


SLOTS = [3, 15, -1, 0, 8, 9, 4, -1, 1, 12]
test_latent_keys = rows(
    latent_key("Norm", [[0, 5, -1, 2, 3], [4, 3, 2, 1, 0]]),
    latent_key("Norm", [[0, 5, -1, 2, 3], [4, 3, 2, 1, 0]], heads=2, quantised=True, with_v=True),
    *(latent_key(mode, SLOTS) for mode in ("PA", "PA_NZ")),
    latent_key("PA_BNSD", SLOTS, heads=2, with_v=True),
    latent_key("PA_NZ", SLOTS, heads=2, quantised=True),
    *(latent_key(mode, [12, 1, -1, 4]) for mode in ("PA_BLK_BNSD", "PA_BLK_NZ")),
)


def fused_qkv(quantised):
    strip = 32 if quantised else 16

    def oracle(qkv, q_gamma, k_gamma, cos, sin, index, _, k_cache, v_cache, k_scale, v_scale, v_offset):
        q, k, v = np.split(qkv.reshape(6, 8, 32), [4, 6], 1)
        q, k = (turned(norm(x, gamma, 1e-6), cos[:, None], sin[:, None]) for x, gamma in ((q, q_gamma), (k, k_gamma)))
        stored = (rounded(k / k_scale), rounded(v / v_scale + v_offset)) if quantised else (k, v)
        for cache, x in zip((k_cache, v_cache), stored, strict=True):
            for slot, token in zip(index, x, strict=True):
                put(cache, slot, token, strip)
        return q.reshape(6, -1), k_cache, v_cache, *(x.reshape(6, -1) if quantised else np.zeros(0) for x in (q, k, v))

    shape = (4, 64 // strip, 4, strip)
    given = {"qkv": (6, 256), "q_gamma": (32,), "k_gamma": (32,), "cos": (6, 32), "sin": (6, 32)}
    given |= {"index": np.array(SLOTS[:6]), "q_out": (6, 128)}
    given |= dict.fromkeys(("k_cache", "v_cache"), int8(*shape) if quantised else shape)
    given |= dict.fromkeys(("k_scale", "v_scale", "v_offset"), scales(2, 32, low=0.05) if quantised else None)
    attrs = {"qkv_size": [2, 3, 8, 32], "head_nums": [4, 2, 2], "is_output_qkv": quantised}
    return named(ge.QkvRmsNormRopeCache, given, oracle, over=F16, **attrs)


def requantised(outer, mode, indices, *, bias=None, kv_output=True):
    def oracle(x, cos, sin, k_cache, v_cache, indices, k_scale, v_scale, k_offset, weight=1, activation=None, added=0):
        if activation is not None:
            by_token = activation.reshape(*outer, 1)
            x = (x + added) * weight * by_token if bias is np.int32 else x * weight * by_token + added
        q, k, v = np.split(x.reshape(*outer, 8, 4), [4, 6], -2)
        q, k = (turned(y, cos.reshape(*outer, 1, 4), sin.reshape(*outer, 1, 4)) for y in (q, k))
        for cache, y in ((k_cache, k / k_scale + k_offset), (v_cache, v.astype(np.float16) / v_scale)):
            for t, token in enumerate(rounded(y).reshape(-1, 2, 4)):
                b, s = divmod(t, 3 if len(outer) > 1 else 1)
                put(cache, indices[t] if mode == "page" else b * 4 + indices[b] + s, token)
        return q, *((k, v) if kv_output else [np.zeros(0)] * 2), k_cache, v_cache

    table = (*outer, 1, 4) if len(outer) > 1 else (*outer, 4)
    given = {"x": (*outer, 32), "cos": table, "sin": table, "k_cache": int8(2, 4, 2, 4), "v_cache": int8(2, 4, 2, 4)}
    given |= {"indices": np.int32(indices)} | dict.fromkeys(("scale_k", "scale_v", "offset_k"), scales(2, 4, low=0.1))
    if bias is not None:
        given["x"] = np.random.default_rng(2).integers(-50, 50, (*outer, 32), np.int32)
        given |= {"weight_scale": scales(32, low=0.01), "activation_scale": scales(len(indices), low=0.5)}
        given["bias"] = (np.arange(32) % 5).astype(bias)
    attrs = {"size_splits": [16, 8, 8], "cache_mode": mode, "kv_output": kv_output}
    return named(ge.DequantRopeQuantKvcache, given, oracle, over=F16, **attrs)


test_fused_projections = rows(
    fused_qkv(quantised=False),
    fused_qkv(quantised=True),
    requantised((2, 3), "contiguous", [1, 0]),
    requantised((2, 3), "contiguous", [1, 0], kv_output=False),
    requantised((2, 3), "page", [7, 0, 2, 5, 3, 6], bias=np.int32),
    requantised((2,), "contiguous", [3, 1], bias=np.float32),
)


def by_row(x):
    scale = np.abs(x).max(-1, keepdims=True) / 127
    return np.rint(x / scale), scale


def prolog(op, outer, *, weights=False, tokens=False, caches=False, **attrs):
    """He = 12, Hcq = 10, N = 4, D = 6, Dr = 16 and Hckv = 32. The keywords say what is int8."""
    given = {"token_x": (*outer, 12), "weight_dq": (12, 10), "weight_uq_qr": (10, 88), "weight_uk": (4, 6, 32)}
    given |= {"weight_dkv_kr": (12, 48), "rmsnorm_gamma_cq": (10,), "rmsnorm_gamma_ckv": (32,)}
    given |= {"rope_sin": (*outer, 16), "rope_cos": (*outer, 16), "cache_index": np.reshape(SLOTS[:6], outer)}
    given |= {"kv_cache": (4, 4, 1, 32), "kr_cache": (4, 4, 1, 16)}
    if attrs.get("cache_mode") == "BSND":
        given |= {"kv_cache": (*outer, 1, 32), "kr_cache": (*outer, 1, 16), "cache_index": None}
    for name, scale, shape, is_int8 in (
        ("weight_uq_qr", "dequant_scale_w_uq_qr", scales(1, 88, low=0.05), weights),
        ("token_x", "dequant_scale_x", scales(6, 1, low=0.05), tokens),
        ("weight_dq", "dequant_scale_w_dq", scales(1, 10, low=0.05), tokens),
        ("weight_dkv_kr", "dequant_scale_w_dkv_kr", scales(1, 48, low=0.05), tokens),
        ("kv_cache", "quant_scale_ckv", np.full((1, 32), 20, np.float32) if tokens else scales(1, 32), caches),
        ("kr_cache", "quant_scale_ckr", scales(1, 16, low=2), caches and not tokens),
    ):
        given |= {name: int8(*given[name]), scale: shape} if is_int8 else {}
    given |= {"smooth_scales_cq": scales(1, 10, low=0.5)} if weights else {}

    def oracle(*arrays):
        a = dict(zip(given, arrays, strict=True))
        x = a["token_x"].reshape(6, 12) * a.get("dequant_scale_x", 1)
        cos, sin = a["rope_cos"].reshape(6, 16), a["rope_sin"].reshape(6, 16)
        dq, uq, dkv = (a[f"weight_{w}"] * a.get(f"dequant_scale_w_{w}", 1) for w in ("dq", "uq_qr", "dkv_kr"))
        c = norm(x @ dq, a["rmsnorm_gamma_cq"], 1e-5) * attrs.get("qc_qr_scale", 1)
        c, c_scale = by_row(c * a["smooth_scales_cq"]) if weights else (c, None)
        normalised = [c.reshape(*outer, 10), c_scale] if attrs.get("query_norm_flag") else [None, None]
        heads = ((c * c_scale if weights else c) @ uq).reshape(6, 4, 22)
        query, scale = np.einsum("tnd,ndh->tnh", heads[..., :6], a["weight_uk"]), np.zeros(1)
        rope = turned(unzipped(heads[..., 6:]), cos[:, None], sin[:, None])
        if tokens and caches:
            query, scale = by_row(query)
            rope = rope * 20 / scale
        key = norm(x @ dkv[:, :32], a["rmsnorm_gamma_ckv"], 1e-5) * attrs.get("kc_scale", 1)
        for name, y in (("kv", key), ("kr", turned(unzipped(x @ dkv[:, 32:]), cos, sin))):
            y = rounded(y * a[f"quant_scale_c{name}"]) if f"quant_scale_c{name}" in a else y
            if attrs.get("cache_mode") == "BSND":
                a[f"{name}_cache"] = y.reshape(*outer, 1, -1)
                continue
            for slot, token in zip(SLOTS, y, strict=False):
                put(a[f"{name}_cache"], slot, token, 16 if attrs.get("cache_mode") else None)
        results = [query.reshape(*outer, 4, 32), rope.reshape(*outer, 4, 16), a["kv_cache"], a["kr_cache"]]
        return results + {ge.MlaProlog: [], ge.MlaPrologV2: [scale]}.get(
            op, [scale, *(np.zeros(1) if x is None else x for x in normalised)]
        )

    return named(op, given, oracle, over=(BF16,), **attrs)


test_prologs = rows(
    prolog(ge.MlaProlog, (2, 3)),
    prolog(ge.MlaProlog, (6,), weights=True, caches=True),
    prolog(ge.MlaPrologV2, (6,), cache_mode="PA_NZ"),
    prolog(ge.MlaPrologV2, (2, 3), weights=True, tokens=True, caches=True),
    prolog(ge.MlaPrologV3, (2, 3), qc_qr_scale=0.5, kc_scale=2.0),
    prolog(ge.MlaPrologV3, (6,), weights=True, tokens=True, weight_quant_mode=2, query_norm_flag=True),
    prolog(ge.MlaPrologV3, (2, 3), cache_mode="BSND", query_norm_flag=True),
)


def gated(q, k, v, beta, state, lengths, slots, g=None, gk=None, accepted=None):
    """transformers' recurrence, one token at a time; it scales the query by 1 / sqrt(Dk), and its state is [Dk, Dv]."""
    out, start = np.zeros(v.shape), 0
    g = np.zeros(beta.shape) if g is None else g
    for number, length in enumerate(lengths):
        memory = torch.from_numpy(state[slots[start + (0 if accepted is None else accepted[number] - 1)]][None]).mT
        for t in range(start, start := start + length):
            memory = memory if gk is None else memory * torch.from_numpy(np.exp(gk[t, :, :, None]))
            token = (torch.from_numpy(x[None, t : t + 1]) for x in (q.repeat(2, 1), k.repeat(2, 1), v, g, beta))
            out[t], memory = torch_recurrent_gated_delta_rule(*token, initial_state=memory, output_final_state=True)
            state[slots[t]] = memory[0].mT
    return out, state


def decay(*shape):
    return lambda rng, _: -rng.random(shape, np.float32)


def merged(lse, go):
    lse = torch.from_numpy(np.where(np.isinf(lse), -np.inf, lse))
    return torch.einsum("st,std->td", lse.softmax(0), torch.from_numpy(np.stack(go))), lse.logsumexp(0)


DELTA = [(5, 2, 4), (5, 2, 4), (5, 4, 6), (5, 4), (7, 4, 6, 4), np.int32([2, 0, 3]), np.int32([6, 1, 0, 3, 4])]
LSE = [np.float32([0.5, np.inf, -80]), np.float32([2, -1, 90]), np.float32([-3.4e38, 0, 89])]
test_others = rows(
    case(ge.RecurrentGatedDeltaRule, DELTA, gated, scale_value=0.5),
    case(
        ge.RecurrentGatedDeltaRule, [*DELTA, decay(5, 4), decay(5, 4, 4), np.int32([2, 1, 2])], gated, scale_value=0.5
    ),
    case(ge.AttentionUpdate, [LSE, [(3, 8)] * 3], merged, over=FLOATS, update_type=1),
)


@pytest.mark.filterwarnings("ignore:.*the prototype lists")
def test_attention_over_two_parts_of_the_keys_merges_into_attention_over_all(rng):
    q, k, v = (rng.standard_normal((1, 2, length, 8), np.float32) for length in (3, 7, 7))

    def call(q, k, v):
        attrs = {"num_heads": 2, "input_layout": "BNSD", "softmax_lse_flag": True}
        cuts = ((slice(4), None), (slice(4, 7), None), (slice(2), np.array([0])))
        parts = [
            ge.FusedInferAttentionScore(q, [k[:, :, cut]], [v[:, :, cut]], actual_seq_lengths_kv=length, **attrs)
            for cut, length in cuts
        ]
        lse, go = [ge.Reshape(x.softmax_lse, [6]) for x in parts], [ge.Reshape(x.attention_out, [6, 8]) for x in parts]
        return ge.AttentionUpdate(lse, go, update_type=1)

    for actual, expected in zip(compute(call, q, k, v), one_sequence(q[0], k[0], v[0]), strict=True):
        assert_close(actual, expected.reshape(actual.shape))


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def latent(index=(0, 1), width=576, dtype=BF16):
    tables, caches = [zeros(1, 1, 2, 64)] * 2, [zeros(1, 16, 1, size, dtype=dtype) for size in (64, 512)]
    return [zeros(1, 1, 2, width), zeros(512), *tables, np.array(index), *caches]


def delta(lengths, slots):
    x = zeros(len(slots), 1, 2)
    return [x, x, x, zeros(len(slots), 1), zeros(2, 1, 2, 2), np.int32(lengths), np.int32(slots)]


ROPE = {"numQHeads": 1, "numKHeads": 1, "headSize": 32, "qStride": 32, "kStride": 32}
ROWS = [zeros(1, 32), zeros(1, 32), zeros(4, 32)]
PA = {"cache_mode": "PA", "is_output_kv": True}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "error", "message"),
    [
        (ge.KvRmsNormRopeCache, latent(index=(0, 16)), PA, OperatorError, "holds 16"),
        (ge.KvRmsNormRopeCache, latent(index=(3, 3)), PA, OperatorError, "holds 3 twice"),
        (ge.KvRmsNormRopeCache, latent(width=512), PA, OperatorError, "as wide as gamma"),
        (ge.KvRmsNormRopeCache, latent(dtype=np.int8), PA, OperatorError, "needs k_rope_scale"),
        (ge.KvRmsNormRopeCache, latent(), {"cache_mode": "PA"}, PortabilityWarning, "k_rope without is_output_kv"),
        (ge.RecurrentGatedDeltaRule, delta([3], [0, 1]), {}, OperatorError, "fit into the tokens"),
        (ge.RecurrentGatedDeltaRule, delta([2], [0, 2]), {}, OperatorError, "ssm_state_indices holds 2"),
        (ge.RecurrentGatedDeltaRule, delta([1], [0, 1]), {}, PortabilityWarning, "past the last sequence"),
        (ge.RopeWithSinCosCache, [np.array([4]), *ROWS], ROPE, OperatorError, "positions holds 4"),
        (ge.RopeWithSinCosCache, [np.array([0]), *ROWS], ROPE | {"qStride": 64}, UnsupportedError, "qStride=64"),
        (ge.RopeWithSinCosCache, [np.array([0]), *ROWS], ROPE | {"kStride": 0}, PortabilityWarning, "kStride=0"),
    ],
)
def test_mistakes_and_guesses_are_named(op, inputs, attrs, error, message):
    with pytest.raises(error, match=message):
        compute(lambda *operands: op(*operands, **attrs), *inputs)


def test_deepseeks_sizes_are_silent():
    assert not compute(lambda *operands: ge.KvRmsNormRopeCache(*operands, **PA), *latent())[0].any()
