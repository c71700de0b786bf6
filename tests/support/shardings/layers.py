"""Shardings of products, attention, tables and norms, and of the sequence, the batch and the layers."""

import numpy as np

from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.shardings.ranks import GRID, HEADS, WORLD, D, F, H, T, V, int8, sharding


def norm(p, x):
    return ge.RmsNorm(x, p.w("gamma", H)).y


@sharding(
    "missing: missing reduction",
    "twice: surplus reduction",
    "max: wrong reduction",
    "mean: wrong scale",
    "bias: counted on every rank",
    "residual: counted on every rank",
    "early: nonlinear operator on a partial sum",
    "rows: wrong offset",
    "up_bias: wrong offset",
    "no_bias: missing term",
)
def mlp(p):
    x, own = p.input(T, H), p.span(F)
    h = x @ p.w("up", H, F)[:, own]
    h = h + p.w("b1", F)[p.span(F, rank=0) if p.m == "up_bias" else own]  # blame: up_bias
    y = ge.Gelu(h) @ p.w("down", F, H)[p.span(F, rank=p.r + 1) if p.m == "rows" else own]  # blame: rows
    if p.m in ("bias", "residual"):
        y = y + (p.w("b2", H) if p.m == "bias" else x)  # blame: bias residual
    if p.m == "early":
        y = ge.Relu(y)  # blame: early
    if p.m not in ("missing",) and not p.one:
        y = ge.HcomAllReduce(y, reduction="max" if p.m == "max" else "sum", group=WORLD)  # blame: max
    if p.m == "twice":
        y = ge.HcomAllReduce(y, reduction="sum", group=WORLD)  # blame: twice
    if p.m == "mean":
        y = y / p.k(p.n)  # blame: mean
    if p.m not in ("bias", "no_bias"):
        y = y + p.w("b2", H)  # blame: missing
    if p.m != "residual":
        y = x + y  # blame: no_bias
    return norm(p, y)


@sharding()
def bias_on_one_rank(p):
    bias = p.w("b", H) if p.r == 0 else np.zeros(H, p.dtype)
    return p.sum(ge.MatMul(p.input(T, F)[:, p.span(F)], p.w("w", F, H)[p.span(F)], bias))


@sharding("halved: wrong scale", sizes=(3, 4))
def bias_divided(p):
    bias = p.b.create_const((p.w("b", H) / (2 if p.m else p.n)).astype(p.dtype))  # blame: halved
    return p.sum(p.input(T, F)[:, p.span(F)] @ p.w("w", F, H)[p.span(F)] + bias)


@sharding()
def split_input_and_transposed_weight(p):
    own = p.span(F + 1)
    x = p.input(T, own.stop - own.start)
    if p.one:
        return x @ p.w("w", F + 1, H) * p.k(0.3)
    return p.sum(ge.MatMul(x, np.ascontiguousarray(p.w("w", F + 1, H)[own].T * p.k(0.3)), transpose_x2=True))


@sharding("order: wrong order")
def column_gathered(p):
    y = p.input(T, H) @ p.w("w", H, F)[:, p.span(F)]
    if p.m:
        y = ge.Reshape(p.gather(y), [T, F])  # blame: order
    elif not p.one:
        y = ge.Reshape(ge.Transpose(ge.Reshape(p.gather(y), [p.n, T, F // p.n]), [1, 0, 2]), [T, F])
    return ge.Tanh(y @ p.w("next", F, H))


@sharding("reduced: wrong reduction", sharded={0: -1})
def column_kept(p):
    y = p.input(T, H) @ p.w("w", H, F)[:, p.span(F)]
    return ge.HcomAllReduce(y, reduction="sum", group=WORLD) if p.m else y  # blame: reduced


@sharding("across: wrong offset")
def fused_gate_and_up(p):
    x, w, own = p.input(T, H), p.w("gate_up", H, 2 * F), p.span(F)
    mine = w[:, p.span(2 * F)] if p.m else np.concatenate([w[:, :F][:, own], w[:, F:][:, own]], 1)
    if p.one:
        return ge.SwiGlu(x @ w) @ p.w("down", F, H)
    gate, up = ge.Split(1, x @ mine, 2)
    h = ge.Swish(gate) * up  # blame: across
    return p.sum(h @ p.w("down", F, H)[own])


def heads_of(x, size=D):
    return ge.Transpose(ge.Reshape(x, [T, -1, size]), [1, 0, 2])


def spelt_out(p, q, k, v, axis=-1):
    scores = ge.BatchMatMul(q, k, adj_x2=True) * p.k(D**-0.5) + np.triu(np.full((T, T), -np.inf, p.dtype), 1)
    return ge.Reshape(ge.Transpose(ge.SoftmaxV2(scores, axes=[axis]) @ v, [1, 0, 2]), [T, -1])


@sharding("kv: wrong offset", sizes=(2, 3, 4, 5))
def grouped_attention(p):
    """Two KV heads for twelve queries: uneven on 5 ranks, and replicated on 3 and more."""
    x, own = p.input(T, H), p.span(HEADS, D)
    kv = [head // 6 for head in range(HEADS)[p.span(HEADS)]]
    kv = [1 - head for head in kv] if p.m else kv
    columns = np.concatenate([np.arange(head * D, head * D + D) for head in kv])
    q = heads_of(x @ p.w("q", H, HEADS * D)[:, own])
    if p.one:
        k, v = (ge.GatherV2(heads_of(x @ p.w(name, H, 2 * D)), kv, 0) for name in "kv")
    else:
        k, v = (heads_of(x @ p.w(name, H, 2 * D)[:, columns]) for name in "kv")  # blame: kv
    scores = ge.BatchMatMul(q, k, adj_x2=True)
    y = ge.Reshape(ge.Transpose(ge.SoftmaxV2(scores * p.k(0.5), axes=[-1]) @ v, [1, 0, 2]), [T, -1])
    return p.sum(y @ p.w("o", HEADS * D, H)[own])


@sharding("cut: wrong offset")
def fused_attention(p):
    x, own, width = p.input(1, T, H), p.span(HEADS, D), HEADS * D
    w = p.w("qkv", H, 3 * width)
    mine = w[:, p.span(3 * width)] if p.m else np.concatenate([w[:, k * width :][:, own] for k in range(3)], 1)
    q, k, v = ge.Split(2, x @ mine, 3)  # blame: cut
    y = ge.PromptFlashAttention(q, k, v, num_heads=HEADS // p.n, scale_value=0.5, input_layout="BSH")
    return p.sum(y @ p.w("o", width, H)[own])


@sharding()
def fused_against_spelt_out(p):
    x, own = p.input(T, H), p.span(HEADS, D)
    q, k, v = (heads_of(x @ p.w(name, H, HEADS * D)[:, own]) for name in "qkv")
    if p.one:
        options = {"num_heads": HEADS, "scale_value": D**-0.5, "input_layout": "BNSD"}
        y = ge.Reshape(
            ge.Transpose(ge.PromptFlashAttention(q[None], k[None], v[None], **options)[0], [1, 0, 2]), [T, -1]
        )
    else:
        y = ge.SoftmaxV2(ge.BatchMatMul(q * p.k(D**-0.5), k, adj_x2=True), axes=[-1]) @ v
        y = ge.Reshape(ge.Transpose(y, [1, 0, 2]), [T, -1])
    return p.sum(y @ p.w("o", HEADS * D, H)[own])


@sharding("unmasked: wrong offset", "edge: wrong offset", "unclamped: wrong offset")
def vocabulary(p):
    ids, own = p.input(T, dtype=DataType.DT_INT64), p.span(V)
    table = p.w("table", V, H)[own]
    if p.one:
        return norm(p, ge.GatherV2(table, ids, 0))
    inside = ge.LogicalAnd(ids >= own.start, ids <= own.stop if p.m == "edge" else ids < own.stop)  # blame: edge
    local = ids - own.start if p.m == "unclamped" else ge.ClipByValue(ids - own.start, 0, len(table) - 1)
    rows = ge.GatherV2(table, local, 0)  # blame: unmasked unclamped
    return norm(p, p.sum(rows if p.m == "unmasked" else rows * ge.Cast(inside, dst_type=rows.dtype)[:, None]))


@sharding(sizes=(2, 5))
def vocabulary_by_division(p):
    ids, rows = p.input(3, T, dtype=DataType.DT_INT32), V // p.n
    table = p.w("table", V, H)[p.span(V)]
    if p.one:
        return ge.GatherV2(table, ids, 0)
    mine = ge.Equal(ge.FloorDiv(ids, np.int32(rows)), np.int32(p.r))
    return p.sum(ge.SelectV2(mine[..., None], ge.GatherV2(table, ge.FloorMod(ids, np.int32(rows)), 0), p.k(0)))


@sharding("table: wrong offset")
def sequence_parallel(p):
    x, own = p.input(T, H)[p.span(T)], p.span(F)
    h = norm(p, x) * p.w("position", T, H)[p.span(T, rank=0) if p.m else p.span(T)]  # blame: table
    y = p.scatter(ge.Relu(p.gather(h) @ p.w("up", H, F)[:, own]) @ p.w("down", F, H)[own])
    return p.gather(x + y)


@sharding("kept: unmasked padding")
def padded_sequence(p):
    x, own, extra = p.input(T + 1, H), p.span(F), -(T + 1) % p.n
    y = ge.Relu(x @ p.w("up", H, F)[:, own]) @ p.w("down", F, H)[own]
    y = p.gather(ge.Tanh(p.scatter(ge.Pad(y, [[0, extra], [0, 0]]))))
    return y[extra:] if p.m else y[: T + 1]  # blame: kept


@sharding()
def tokens_that_vary(p):
    x, own = p.input("tokens", H), p.span(F)
    y = ge.Relu(x @ p.w("up", H, F)[:, own]) @ p.w("down", F, H)[own]
    if p.one:
        return norm(p, y)
    tokens = ge.Shape(x, dtype=DataType.DT_INT64)[:1]
    y = ge.Pad(y, ge.ConcatV2([[0], ge.FloorMod(-tokens, p.n), [0, 0]], 0))
    return ge.Slice(p.gather(norm(p, p.scatter(y))), [0, 0], ge.ConcatV2([tokens, [H]], 0))


@sharding("local: wrong axis", "count: wrong scale", sharded={0: 1})
def norm_over_a_split_axis(p):
    own = p.span(F)
    h, gamma = p.input(T, H) @ p.w("w", H, F)[:, own], p.w("g", F)[own]
    if p.one or p.m == "local":
        return ge.RmsNorm(h, gamma, epsilon=1e-5).y  # blame: local
    squares = p.sum(ge.ReduceSum(h * h, [1], keep_dims=True))
    mean = squares / p.k(F // p.n if p.m else F)  # blame: count
    return h / ge.Sqrt(mean + p.k(1e-5)) * gamma


@sharding(sharded={0: 1})
def layer_norm_by_moments(p):
    own = p.span(F)
    h, gamma, beta = p.input(T, F)[:, own], p.w("g", F)[own], p.w("b", F)[own]
    if p.one:
        return ge.LayerNorm(h, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=1e-5).y
    mean, square = (p.sum(ge.ReduceMean(x, [1], keep_dims=True)) / p.k(p.n) for x in (h, h * h))
    return (h - mean) * ge.Rsqrt(square - mean * mean + p.k(1e-5)) * gamma + beta


@sharding("sum: missing reduction", sharded={0: 1})
def softmax_over_a_split_axis(p):
    logits = p.input(T, H) @ p.w("head", H, V)[:, p.span(V)]
    if p.one:
        return ge.SoftmaxV2(logits, axes=[-1])
    e = ge.Exp(logits - p.sum(ge.ReduceMax(logits, [1], keep_dims=True), "max"))
    total = ge.ReduceSum(e, [1], keep_dims=True)
    return e / (total if p.m else p.sum(total))  # blame: sum


@sharding(sharded={0: 1})
def softmax_with_local_maxima(p):
    logits = p.input(T, H) @ p.w("head", H, V)[:, p.span(V)]
    if p.one:
        return ge.SoftmaxV2(logits, axes=[-1])
    local = ge.ReduceMax(logits, [1], keep_dims=True)
    e, rescale = ge.Exp(logits - local), ge.Exp(local - p.sum(local, "max"))
    return e * rescale / p.sum(ge.ReduceSum(e, [1], keep_dims=True) * rescale)


@sharding()
def two_sums_at_once(p):
    x, own = p.input(T, F)[:, p.span(F)], p.span(F)
    a, b = x @ p.w("a", F, H)[own], x @ p.w("b", F, H)[own]
    if not p.one:
        a, b = ge.Split(1, p.sum(ge.ConcatV2([a, b], 1)), 2)
    return ge.Sigmoid(a) * b


@sharding()
def gate_on_a_partial_sum(p):
    x, own = p.input(T, H), p.span(F)
    y = ge.Relu(x @ p.w("up", H, F)[:, own]) @ p.w("down", F, H)[own]
    return p.sum(y * ge.Sigmoid(x @ p.w("gate", H, 1)) @ p.w("after", H, H))


@sharding()
def fused_collectives(p):
    x, own = p.input(T // p.n, H), p.span(F)
    up, down, last = p.w("up", H, F)[:, own], p.w("down", F, H)[own], p.w("last", F, H)[own]
    if p.one:
        return ge.Relu(ge.Relu(x @ up) @ down @ up) @ last
    h = ge.Relu(ge.AllGatherMatmul(x, up, group=WORLD, rank_size=p.n).y)
    y = ge.MatmulReduceScatter(h, down, group=WORLD, rank_size=p.n)
    return ge.MatmulAllReduce(ge.Relu(ge.AllGatherMatmul(y, up, group=WORLD).y), last, group=WORLD)


@sharding("scales: wrong offset")
def quantised_weights(p):
    x, own = ge.Cast(p.input(T, H), dst_type=DataType.DT_FLOAT16), p.span(F)
    scales = [(np.abs(p.w(name, size)) / 100).astype(np.float16) for name, size in (("s1", F), ("s2", H))]
    mine = scales[0][p.span(F, rank=0) if p.m else own]
    h = ge.WeightQuantBatchMatmulV2(x, int8("up", H, F)[:, own], mine)  # blame: scales
    return p.sum(ge.WeightQuantBatchMatmulV2(ge.Relu(h), int8("down", F, H)[own], scales[1]))


@sharding()
def own_activation_scales(p):
    x, own = ge.Cast(p.input(T, F), dst_type=DataType.DT_FLOAT16)[:, p.span(F)], p.span(F)
    q, scale, *_ = ge.DynamicQuant(x)
    weight_scale = np.abs(p.w("s", H)).astype(np.float32) / 100
    return p.sum(
        ge.QuantBatchMatmulV3(q, int8("w", F, H)[own], weight_scale, None, None, scale, dtype=int(DataType.DT_FLOAT16))
    )


@sharding()
def pipeline(p):
    x = (
        p.input(T, H)
        if p.r == 0
        else ge.HcomReceive(p.b, group=WORLD, sr_tag=0, src_rank=p.r - 1, shape=[T, H], dtype=p.dtype)
    )
    for layer in range(12)[p.span(12)]:
        x = x + ge.Tanh(x @ p.w(f"layer {layer}", H, H))
    if p.r == p.n - 1:
        return x
    ge.HcomSend(x, group=WORLD, sr_tag=0, dest_rank=p.r + 1)
    return []


@sharding("data: wrong group", sizes=(4,), groups=GRID, sharded={0: 0})
def sub_groups(p):
    own = slice(0, F) if p.one else slice(p.r % 2 * F // 2, (p.r % 2 + 1) * F // 2)
    y = ge.Relu(p.input(T if p.one else T // 2, H) @ p.w("up", H, F)[:, own]) @ p.w("down", F, H)[own]
    group = f"dp{p.r % 2}" if p.m else f"tp{p.r // 2}"
    return y if p.one else ge.HcomAllReduce(y, reduction="sum", group=group)  # blame: data


@sharding("half: wrong group", sizes=(4,), groups=GRID)
def reduced_in_two_steps(p):
    y = p.input(T, F)[:, p.span(F)] @ p.w("w", F, H)[p.span(F)]
    y = y if p.one else ge.HcomAllReduce(y, reduction="sum", group=f"tp{p.r // 2}")  # blame: half
    return ge.Tanh(y if p.m else p.sum(y, group=f"dp{p.r % 2}"))


@sharding()
def cache(p):
    heads, own = HEADS // p.n, p.span(HEADS, D)
    x, start = p.input(1, H), p.input(1, dtype=DataType.DT_INT64)
    q, k, v = (ge.Reshape(x @ p.w(name, H, HEADS * D)[:, own], [1, heads, 1, D]) for name in "qkv")
    stores = [p.b.create_variable(j, name, value=np.zeros((1, heads, 16, D), p.dtype)) for j, name in enumerate("kv")]
    k, v = (ge.Scatter(store, start, new, reduce="update", axis=-2) for store, new in zip(stores, (k, v), strict=True))
    y = ge.IncreFlashAttention(
        q, [k], [v], actual_seq_lengths=start + 1, num_heads=heads, num_key_value_heads=heads, input_layout="BNSD"
    )
    return p.sum(ge.Reshape(y, [1, -1]) @ p.w("o", HEADS * D, H)[own])
