"""Shardings whose ranks take right steps that the one-rank graph lacks. A mistake must be told from those."""

import numpy as np

from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.shardings.ranks import WORLD, D, F, H, T, V, int8, sharding


@sharding("offset: wrong offset", sizes=(2,))
def divided_bias_in_a_product(p):
    x, own = p.input(T, F), p.span(F)
    x = ge.Slice(x, [0, p.r if p.m else own.start], [T, F // p.n])  # blame: offset
    return ge.Tanh(p.sum(ge.MatMul(x, p.w("w", F, H)[own], p.w("bias", H) / p.n)))


@sharding("bias: wrong scale", sizes=(2,))
def folded_factor_and_a_symmetric_table(p):
    x, own, heads = p.input(T, H), p.span(4, D), 4 // p.n
    w, bias, factor = p.w("q", H, 4 * D)[:, own], p.w("bias", 4 * D)[own], p.k(1 if p.one else 0.3)
    q = x @ (w * factor)
    q = q + (bias if p.m else bias * factor)  # blame: bias
    scores = q.reshape(T, heads, D).transpose(1, 0, 2) @ (x @ p.w("k", H, D)).T
    distances = np.abs(np.subtract.outer(np.arange(T), np.arange(T))) * -(0.5 ** np.arange(1, 5))[:, None, None]
    scores = (ge.Muls(scores, value=0.3) if p.one else scores) + distances[p.span(4)].astype(p.dtype)
    return p.gather(ge.SoftmaxV2(scores, axes=[-1 if p.one else 2]))


@sharding("early: wrong reduction", "unreduced: missing reduction", sizes=(2,))
def integer_sums_that_are_scaled_later(p):
    own, scales = p.span(F), np.abs(p.w("scales", H))
    q, by_token = ge.DynamicQuant(p.input(T, F)[:, own])
    if p.one:
        return ge.QuantBatchMatmulV3(q, int8("w", F, H), scales, pertoken_scale=by_token, dtype=DataType.DT_FLOAT)
    y = ge.QuantBatchMatmulV3(q, int8("w", F, H)[own], scales, dtype=DataType.DT_INT32)  # blame: unreduced
    if p.m == "early":
        y = ge.HcomAllReduce(y, reduction="sum", group=WORLD)  # blame: early
    y = y.astype(np.float32) * by_token[:, None]
    return (y if p.m else p.sum(y)) * scales  # blame: unreduced


@sharding("stale: wrong scale", sizes=(2,))
def smoothed_activations_with_their_own_scales(p):
    x, own = p.input(T, H), p.span(F)
    q, by_token = ge.DynamicQuant(ge.Gelu(x @ p.w("up", H, F)[:, own]), p.w("smooth", F)[own])
    options = {"pertoken_scale": ge.DynamicQuant(x).scale if p.m else by_token, "dtype": DataType.DT_FLOAT}
    return p.sum(ge.QuantBatchMatmulV3(q, int8("down", F, H)[own], p.w("scales", H), **options))  # blame: stale


@sharding("bound: wrong offset", sizes=(2,))
def merged_log_sum_exps(p):
    x, labels, own = p.input(T, H), p.input(T, 1, dtype=np.int64), p.span(V)
    logits = x @ p.w("head", H, V)[:, own]
    if p.one:
        return -ge.GatherElements(ge.LogSoftmaxV2(logits), labels, dim=1)
    total = ge.Log(p.sum(ge.Exp(ge.ReduceLogSumExp(logits, [1], keep_dims=True))))
    inside = ge.LogicalAnd(labels >= own.start + bool(p.m), labels < own.stop)  # blame: bound
    picked = ge.GatherElements(logits, ge.ClipByValue(labels - own.start, 0, own.stop - own.start - 1), dim=1)
    return total - p.sum(ge.SelectV2(inside, picked, 0.0))


@sharding("edge: unmasked padding", sizes=(3,))
def padded_hidden_units(p):
    """The last of three ranks has one unit, and two of padding."""
    extra, own = (0, 0 if p.one else 2), slice(None) if p.one else p.span(9)
    up, bias = np.pad(p.w("up", H, 7), [(0, 0), extra]), np.pad(p.w("bias", 7), extra)
    hidden = ge.Sigmoid(ge.MatMul(p.input(T, H), up[:, own], bias[own]))
    down = np.pad(p.w("down", 7, H), [extra, (0, 0)], "edge" if p.m else "constant")
    y = hidden @ down[own]  # blame: edge
    return p.sum(y)


@sharding("undivided: wrong scale", sizes=(2,))
def a_mean_of_means(p):
    x = p.input(T, F)[:, p.span(F)]
    own = ge.ReduceMean(x, [1], keep_dims=True)
    total = own if p.one else ge.HcomAllReduce(own, reduction="sum", group=WORLD)  # blame: undivided
    return ge.Tanh(total if p.m or p.one else total / p.k(p.n))


@sharding("max: wrong reduction", "strided: wrong offset", sizes=(2,))
def weights_cut_in_the_graph_and_a_gathered_sum(p):
    x, own = p.input(T, H), p.span(F)
    gate, up = ge.Split(1, p.b.create_const(p.w("both", H, 2 * F)), num_split=2)
    if not p.one:
        gate = gate[:, own]
        up = ge.GatherV2(up, np.arange(p.r, F, p.n) if p.m == "strided" else np.arange(F)[own], 1)  # blame: strided
    parts = p.gather(((ge.Swish(x @ gate) * (x @ up)) @ p.w("down", F, H)[own])[None])
    return ge.Relu((ge.ReduceMax if p.m == "max" else ge.ReduceSum)(parts, [0]))  # blame: max


@sharding("across: wrong offset", sizes=(2,), sharded={0: 1})
def a_fused_product_that_fills_a_cache(p):
    x, w, heads = p.input(1, H), p.w("qk", H, 2, 4 * D), 4 // p.n
    cache = p.input(1, heads, 8, D)
    own = w.reshape(H, -1)[:, p.span(8, D)] if p.m else w[..., p.span(4, D)].reshape(H, -1)
    both = x @ own  # blame: across
    q, k = (y.reshape(1, heads, 1, D) for y in ge.Split(1, both, num_split=2))
    return ge.Scatter(cache, p.input(1, dtype=np.int64), k, reduce="update", axis=-2) * q


@sharding("interleaved: wrong order", sizes=(2,), sharded={0: 0})
def a_fused_product_that_is_unpacked(p):
    heads, w = 4 // p.n, p.w("qk", H, 2, 4 * D)[..., p.span(4, D)].reshape(H, -1)
    shape, order = ((T, heads, 2, D), (2, 1, 0, 3)) if p.m else ((T, 2, heads, D), (1, 2, 0, 3))
    both = (p.input(T, H) @ w).reshape(*shape)  # blame: interleaved
    q, k = ge.Unpack(both.transpose(*order))
    return ge.SoftmaxV2(ge.BatchMatMul(q, k, adj_x2=True))


@sharding("first: wrong offset", sizes=(3,), sharded={0: 0})
def rows_of_a_banded_and_a_built_mask(p):
    x, own = p.input(48, D), p.span(48)
    band = np.where(np.abs(np.subtract.outer(np.arange(48), np.arange(48))) < 20, 0, -100).astype(p.dtype)
    future = ge.Triu(p.b.create_const(np.ones((48 // p.n, 48), p.dtype)), diagonal=own.start + 1)
    scores = x[own] @ x.T - future * p.k(100)
    scores = scores + band[p.span(48, rank=0 if p.m else None)]  # blame: first
    return ge.SoftmaxV2(scores) @ x


@sharding(sizes=(2,))
def a_divided_bias_that_starts_with_zero(p):
    y = p.input(T, F // p.n) @ p.w("w", F, H)[p.span(F)]
    return p.sum(y + np.arange(H, dtype=p.dtype) / p.n)
