"""Shardings in which two ways meet: a split embedding and a split loss, or padding and attention."""

import numpy as np

from ge_builder.es import all as ge
from tests.support.shardings import F, H, T, V
from tests.support.shardings.ranks import int8
from tests.support.styles.registry import style

TOKENS = 10
"""Three ranks and four need two rows of padding."""


def _own_rows(ids, own, rows_at):
    outside = ge.LogicalOr(ids < own.start, ids >= own.stop)
    rows = rows_at(ge.MaskedFill(ids - np.int32(own.start), outside, np.int32(0)))
    return ge.MaskedFill(rows, outside.reshape(T, 1), np.float32(0))


@style("total: missing reduction", sizes=(3,))
def loss_after_a_split_embedding(p):
    ids, targets, own = p.input(T, dtype=np.int32), p.input(T, 1, dtype=np.int32), p.span(V)
    table = p.b.create_const(p.w("table", V, H)[own])
    x = ge.GatherV2(table, ids, 0) if p.one else p.sum(_own_rows(ids, own, lambda at: ge.GatherV2(table, at, 0)))
    logits = ge.MatMul(ge.RmsNorm(x, p.w("gamma", H)).y, table, transpose_x2=True)
    if p.one:
        return -ge.GatherElements(ge.LogSoftmaxV2(logits), targets, dim=1)
    logits = logits - p.sum(ge.ReduceMax(logits, [1], keep_dims=True), "max")
    total = ge.ReduceSum(ge.Exp(logits), [1], keep_dims=True)
    total = ge.Log(total if p.m else p.sum(total))  # blame: total
    return total - p.sum(_own_rows(targets, own, lambda at: ge.GatherElements(logits, at, dim=1)))


@style("unmasked: unmasked padding", sizes=(3,))
def attention_over_masked_padding(p):
    rows = -(-TOKENS // p.n)
    x = ge.Pad(p.input(TOKENS, H), [[0, rows * p.n - TOKENS], [0, 0]])[p.r * rows : (p.r + 1) * rows]
    h = ge.RmsNorm(x, p.w("gamma", H)).y
    scores = (h @ p.w("q", H, H)) @ p.gather(h @ p.w("k", H, H)).T
    if not (p.one or p.m):
        scores = ge.MaskedFill(scores, np.arange(rows * p.n) >= TOKENS, p.k(-np.inf))
    weights = ge.SoftmaxV2(scores)  # blame: unmasked
    return p.gather(x + weights @ p.gather(h @ p.w("v", H, H)))[:TOKENS]


@style("reversed: wrong order", "tail: unmasked padding", "front: unmasked padding", sizes=(3,))
def padding_taken_off_and_put_back(p):
    rows, own = -(-TOKENS // p.n), p.span(F)
    extra, place = rows * p.n - TOKENS, p.n - 1 - p.r if p.m == "reversed" else p.r
    x = p.input(TOKENS, H)
    x = x if p.one else ge.Pad(x, [[0, extra], [0, 0]])[place * rows : (place + 1) * rows]  # blame: reversed
    for layer in range(2):
        h = p.gather(ge.LayerNormV4(x, [H], p.w(f"gamma{layer}", H), p.w(f"beta{layer}", H)).y)
        h = h @ p.w(f"up{layer}", H, F)[:, own]
        h = h[extra:] if p.m == "tail" and layer else h[:TOKENS]  # blame: tail
        y = ge.Gelu(h) @ p.w(f"down{layer}", F, H)[own]
        y = y if p.one else ge.Pad(y, [[extra, 0] if p.m == "front" else [0, extra], [0, 0]])  # blame: front
        x = x + p.scatter(y) + p.w(f"bias{layer}", H)
    return p.gather(x)[:TOKENS]


@style("joined: wrong order", "slight: wrong scale", sizes=(2,))
def three_fused_parts(p):
    own = np.arange(F)[p.span(F)]
    order = (0, 2, 1) if p.m == "joined" else (0, 1, 2)
    fused = p.input(T, H) @ p.w("fused", H, 3 * F)[:, np.concatenate([own + k * F for k in order])]
    a, b, c = ge.SplitV(fused, [len(own)] * 3, 1)  # blame: joined
    y = (ge.Maximum(a, b) * ge.Tanh(c)) @ p.w("down", F, H)[own]
    y = y + p.b.create_const(p.w("bias", H)) * p.k((1.001 if p.m == "slight" else 1) / p.n)  # blame: slight
    return ge.Tanh(p.sum(y))


@style("own: missing reduction", sizes=(3,))
def gates_that_are_renormalised(p):
    x, own = p.input(T, H), p.span(6)
    gates = ge.Sigmoid(x @ p.w("router", H, 6))
    mine = gates[:, own]
    mine = mine / ge.ReduceSum(mine if p.m else gates, [1], keep_dims=True)  # blame: own
    return p.sum(mine @ p.w("experts", 6, H)[own])


@style(sizes=(4,))
def cache_shared_by_every_other_rank(p):
    own = slice(0, H) if p.one else slice(p.r % 2 * H // 2, (p.r % 2 + 1) * H // 2)
    cache = p.b.create_variable(0, "cache", value=p.w("cache", T, H)[:, own].copy())
    cache = ge.AssignAdd(cache, p.input(T, H) @ p.w("k", H, H)[:, own])
    return p.sum(ge.Tanh(cache) @ p.w("o", H, H)[own]) * p.k(1 if p.one else 0.5)


@style("values: wrong offset", sizes=(2,))
def attention_with_a_paged_cache(p):
    x, own, heads = p.input(4, H), p.span(4, 8), 4 // p.n
    slots, table, lengths = p.input(4, dtype=np.int32), p.input(4, 1, dtype=np.int32), p.input(4, dtype=np.int64)
    q, k = (x @ p.w(name, H, 32)[:, own] for name in "qk")
    v = x @ p.w("v", H, 32)[:, p.span(4, 8, p.r + 1) if p.m else own]  # blame: values
    keys, values = (p.b.create_variable(n, f"cache{n}", value=np.zeros((4, 2, heads, 8), p.dtype)) for n in (0, 1))
    caches = ge.ScatterPaKvCache(k.reshape(4, heads, 8), keys, slots, v.reshape(4, heads, 8), values)
    paged = {"actual_seq_lengths": lengths, "block_table": table, "block_size": 2, "num_key_value_heads": heads}
    y = ge.IncreFlashAttention(q.reshape(4, 1, -1), *([c.reshape(4, 2, -1)] for c in caches), num_heads=heads, **paged)
    return p.sum(y.reshape(4, -1) @ p.w("o", 32, H)[own])


@style("twice: surplus reduction", sizes=(3,))
def attention_of_packed_sequences(p):
    x, ends, own, heads = p.input(T, H), p.input(3, dtype=np.int64), p.span(6, 8), 6 // p.n
    q, k, v = ((x @ p.w(name, H, 48)[:, own]).reshape(T, heads, 8) for name in "qkv")
    packed = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends, "input_layout": "TND"}
    y = ge.FusedInferAttentionScore(q, [k], [v], num_heads=heads, **packed)[0].reshape(T, -1) @ p.w("o", 48, H)[own]
    if p.m:
        y = ge.HcomAllReduce(y, reduction="sum", group="hccl_world_group")  # blame: twice
    return p.gather(p.scatter(y))


@style("unscaled: wrong scale", "norm: nonlinear operator on a partial sum", sizes=(2,))
def quantised_experts_each_split(p):
    x, own = p.input(T, H), p.span(F)
    gates, ids, rows = ge.MoeGatingTopKSoftmax(x @ p.w("router", H, 3), k=2)
    y, back, experts = ge.MoeInitRouting(x, rows, ids, active_num=T)
    ends = ge.MoeComputeExpertTokens(experts, num_experts=3).astype(np.int64)

    def product(y, weight, scale, *, scaled=True):
        y, per_token = ge.DynamicQuant(y)
        operands = [y], [weight], [], [np.abs(scale) / 99], [], [], [], ends, per_token if scaled else None
        return ge.GroupedMatmul(*operands, y_num=1, split_item=3, group_type=0, dtype=3)[0]  # blame: unscaled

    y = ge.Gelu(product(y, int8("up", 3, H, F)[..., own], p.w("up_scale", 3, F)[:, own]))
    y = product(y, int8("down", 3, F, H)[:, own], p.w("down_scale", 3, H), scaled=p.m != "unscaled")
    y = ge.MoeFinalizeRoutingV2(y, back, scales=gates)
    return p.sum(ge.Tanh(y)) if p.m == "norm" else ge.Tanh(p.sum(y))  # blame: norm


@style("half: missing reduction", sizes=(3,))
def sum_in_two_halves(p):
    y = ge.Gelu(p.input(T, H) @ p.w("up", H, F)[:, p.span(F)]) @ p.w("down", F, H)[p.span(F)]
    first, second = y[: T // 2], y[T // 2 :]
    return ge.Tanh(ge.ConcatV2([p.sum(first), second if p.m else p.sum(second)], 0))  # blame: half


@style("missing: missing reduction", sizes=(2,))
def gated_partial_sums_reduced_at_once(p):
    x, own = p.input(T, H), p.span(F)
    a, b = (ge.Gelu(x @ p.w(f"up{k}", H, F)[:, own]) @ p.w(f"down{k}", F, H)[own] for k in (0, 1))
    y = a + b * ge.Sigmoid(x @ p.w("gate", H, 1))
    return x + (y if p.m else p.sum(y))  # blame: missing
