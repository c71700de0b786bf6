"""Attention."""

import numpy as np

from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.shardings import HEADS, WORLD, D, H, T
from tests.support.styles.registry import style

CAUSAL = np.triu(np.ones((T, T), bool), 1)
ANGLES = np.tile(np.arange(T)[:, None] * 100.0 ** -(np.arange(D // 2) / D), 2)


def heads_first(x, tokens=T):
    return ge.Transpose(ge.Reshape(x, [tokens, -1, D]), [1, 0, 2])


def merged(y, tokens=T):
    return ge.Reshape(ge.Transpose(y, [1, 0, 2]), [tokens, -1])


def attend(q, k, v):
    return ge.SoftmaxV2(ge.Muls(q @ ge.Transpose(k, [0, 2, 1]), value=0.5), axes=[-1]) @ v


def rotated(x, cos, sin):
    return x * cos + ge.ConcatV2([-x[..., D // 2 :], x[..., : D // 2]], -1) * sin


@style("output", "scale")
def loop_over_heads(p):
    x, total = p.input(T, H), None
    for local, head in enumerate(range(HEADS)[p.span(HEADS)]):
        q, k, v = (x @ p.w(name, H, HEADS * D)[:, head * D : head * D + D] for name in "qkv")
        scores = ge.MatMul(q, k, transpose_x2=True) / p.k(np.sqrt(D * p.n if p.m == "scale" else D))  # blame: scale
        y = ge.SoftmaxV2(ge.MaskedFill(scores, CAUSAL, p.k(-1e4)), axes=[-1]) @ v
        y = y @ p.w("o", HEADS, D, H)[local if p.m == "output" else head]  # blame: output
        total = y if total is None else total + y
    return p.sum(total)


@style()
def loop_against_a_batch_of_heads(p):
    x, own = p.input(T, H), p.span(HEADS, D)
    q, k, v = (x @ p.w(name, H, HEADS * D)[:, own] for name in "qkv")
    if p.one:
        return merged(attend(heads_first(q), heads_first(k), heads_first(v))) @ p.w("o", HEADS * D, H)
    parts = zip(*(ge.Split(1, y, HEADS // p.n) for y in (q, k, v)), strict=True)
    heads = [ge.SoftmaxV2(ge.MatMul(a, b, transpose_x2=True) * p.k(0.5), axes=[-1]) @ c for a, b, c in parts]
    return p.sum(ge.ConcatV2(heads, 1) @ p.w("o", HEADS * D, H)[own])


@style("across", "tiled", sizes=(2,))
def fused_with_unequal_parts(p):
    x, w, kv = p.input(T, H), p.w("qkv", (HEADS + 8) * D, H), 4 // p.n
    parts = np.split(w, [HEADS * D, (HEADS + 4) * D])
    mine = np.split(w, p.n)[p.r] if p.m == "across" else np.concatenate([np.split(y, p.n)[p.r] for y in parts])
    fused = ge.MatMul(x, mine, transpose_x2=True)  # blame: across
    q, k, v = map(heads_first, ge.SplitV(fused, [3 * kv * D, kv * D, kv * D], 1, num_split=3))
    if p.m == "tiled":
        k, v = (ge.Tile(y, [3, 1, 1]) for y in (k, v))  # blame: tiled
    else:
        k, v = (ge.Reshape(ge.BroadcastTo(y[:, None], [kv, 3, T, D]), [-1, T, D]) for y in (k, v))
    scores = ge.BatchMatMul(q, k, adj_x2=True)  # blame: across tiled
    y = merged(ge.SoftmaxV2(scores, axes=[-1]) @ v)
    return p.sum(ge.MatMul(y, np.split(p.w("o", H, HEADS * D), p.n, 1)[p.r], transpose_x2=True))


@style("order")
def fused_head_by_head(p):
    x, w = p.input(2, T, H), p.w("qkv", H, HEADS, 3, D)[:, p.span(HEADS)]
    fused = x @ w.reshape(H, -1)
    if p.m:
        q, k, v = ge.Unpack(ge.Reshape(fused, [2, T, 3, -1, D]), num=3, axis=2)  # blame: order
    else:
        q, k, v = ge.Unpack(ge.Reshape(fused, [2, T, -1, 3, D]), num=3, axis=3)
    scores = ge.Transpose(q, [0, 2, 1, 3]) @ ge.Transpose(k, [0, 2, 3, 1])  # blame: order
    y = ge.SoftmaxV2(ge.SelectV2(CAUSAL, p.k(-np.inf), scores), axes=[3]) @ ge.Transpose(v, [0, 2, 1, 3])
    return p.sum(ge.Reshape(ge.Transpose(y, [0, 2, 1, 3]), [2, T, -1]) @ p.w("o", HEADS * D, H)[p.span(HEADS, D)])


@style("summed")
def one_kv_head_on_every_rank(p):
    x, own = p.input(T, H), p.span(HEADS, D)
    q, k, v = heads_first(x @ p.w("q", H, HEADS * D)[:, own]), x @ p.w("k", H, D), x @ p.w("v", H, D)
    v = ge.HcomAllReduce(v, reduction="sum", group=WORLD) if p.m else v  # blame: summed
    return p.sum(merged(attend(q, k[None], v[None])) @ p.w("o", HEADS * D, H)[own])


@style("slopes")
def linear_biases_by_head(p):
    x, own = p.input(T, H), p.span(HEADS, D)
    q, k, v = (heads_first(x @ p.w(name, H, HEADS * D)[:, own]) for name in "qkv")
    slopes = 2.0 ** -(np.arange(1, HEADS + 1) * 8 / HEADS)[p.span(HEADS, rank=0 if p.m else None)]
    bias = (slopes[:, None, None] * np.arange(T)).astype(p.dtype)
    scores = ge.BatchMatMul(q, k, adj_x2=True) + bias  # blame: slopes
    y = ge.SoftmaxV2(scores, axes=[-1]) @ v  # blame: slopes
    return p.sum(merged(y) @ p.w("o", HEADS * D, H)[own])


@style("order")
def rotary_fused_on_the_ranks(p):
    x, own = p.input(T, H), p.span(HEADS, D)
    cos, sin = np.cos(ANGLES).astype(p.dtype), np.sin(ANGLES).astype(p.dtype)
    q, k, v = (heads_first(x @ p.w(name, H, HEADS * D)[:, own]) for name in "qkv")
    tables = cos[None, None], sin[None, None]
    q, k = (rotated(y, cos, sin) if p.one else ge.RotaryMul(y[None], *tables)[0] for y in (q, k))
    y = attend(q, k, v)
    y = ge.Reshape(y, [T, -1]) if p.m else merged(y)  # blame: order
    return p.sum(y @ p.w("o", HEADS * D, H)[own])


@style("table", "mask", sharded={0: 0})
def queries_split_by_position(p):
    own, tokens = p.span(T), T // p.n
    x, rows = p.input(tokens, H), slice(0, tokens) if p.m == "table" else own
    cos, sin = np.cos(ANGLES[rows]).astype(p.dtype), np.sin(ANGLES[rows]).astype(p.dtype)
    q, k, v = (x @ p.w(name, H, D) for name in "qkv")
    turned = [ge.ConcatV2([-y[:, D // 2 :], y[:, : D // 2]], 1) for y in (q, k)]
    q, k = q * cos + turned[0] * sin, k * cos + turned[1] * sin  # blame: table
    mask = np.where(CAUSAL, -1e4, 0).astype(p.dtype)[slice(0, tokens) if p.m == "mask" else own]
    scores = ge.MatMul(q, p.gather(k), transpose_x2=True) + mask  # blame: mask
    return ge.SoftmaxV2(scores, axes=[-1]) @ p.gather(v)  # blame: mask


@style("order", sharded={0: 0})
def tokens_to_heads_and_back(p):
    tokens, width = T // p.n, HEADS * D // p.n
    x = p.input(tokens, H)

    def to_heads(y):
        sent = ge.Transpose(ge.Reshape(y, [tokens, p.n, width]), [1, 0, 2])
        return heads_first(y if p.one else ge.HcomAllToAll(sent, group=WORLD))

    y = merged(attend(*(to_heads(x @ p.w(name, H, HEADS * D)) for name in "qkv")))
    if not p.one:
        y = ge.HcomAllToAll(ge.Reshape(y, [p.n, tokens, width]), group=WORLD)
        y = ge.Reshape(y if p.m else ge.Transpose(y, [1, 0, 2]), [tokens, -1])  # blame: order
    return y @ p.w("o", HEADS * D, H)


@style("local")
def keys_split_by_position(p):
    q, k, v = p.input(1, D), p.input(T // p.n, D), p.input(T // p.n, D)
    scores = ge.MatMul(q, k, transpose_x2=True)
    if p.one or p.m:
        return p.sum(ge.SoftmaxV2(scores, axes=[-1]) @ v)  # blame: local
    e = ge.Exp(scores - p.sum(ge.ReduceMax(scores, [1], keep_dims=True), "max"))
    return p.sum(e @ v) / p.sum(ge.ReduceSum(e, [1], keep_dims=True))


@style("kv", sizes=(4,))
def fused_with_replicated_kv_heads(p):
    x, own = p.input(1, T, H), p.span(HEADS, D)
    head = p.r % 2 if p.m else p.r // 2
    kv = slice(0, 2 * D) if p.one else slice(head * D, head * D + D)
    q, k, v = x @ p.w("q", H, HEADS * D)[:, own], x @ p.w("k", H, 2 * D)[:, kv], x @ p.w("v", H, 2 * D)[:, kv]
    options = {"num_heads": HEADS // p.n, "num_key_value_heads": 2 if p.one else 1, "scale_value": 0.5}
    y = ge.PromptFlashAttention(q, k, v, atten_mask=CAUSAL, **options)  # blame: kv
    return p.sum(y @ p.w("o", HEADS * D, H)[own])


@style("missing", sharded={1: 0})
def cache_passed_in_and_out(p):
    x, past, own = p.input(1, H), p.input(HEADS // p.n, "past", D), p.span(HEADS, D)
    q, new = (heads_first(x @ p.w(name, H, HEADS * D)[:, own], 1) for name in "qk")
    keys = ge.ConcatV2([past, new], 1)
    y = merged(attend(q, keys, keys), 1) @ p.w("o", HEADS * D, H)[own]
    return [x + (y if p.m else p.sum(y)), keys]  # blame: missing


@style("offset", sharded={0: 0})
def positions_looked_up(p):
    tokens = T // p.n
    x, start = p.input(tokens, H), p.input(1, dtype=DataType.DT_INT64)
    positions = start + np.arange(tokens) + (0 if p.m else p.r * tokens)  # blame: offset
    return ge.Tanh(x + ge.GatherV2(p.w("positions", 64, H), positions, 0))  # blame: offset
