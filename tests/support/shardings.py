"""Hand-written shardings, right and wrong, in plain ES calls.

Each is a function of a `Rank`, which is the one-rank graph when its size is 1. `m` names the mistake to make. The line
that a refutation must name carries the comment `# blame: NAME`.
"""

import zlib

import numpy as np

from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType

WORLD = "hccl_world_group"
T, H, F, V, HEADS, D = 12, 24, 48, 50, 12, 4
SHARDINGS = {}


class Rank:
    def __init__(self, rank, size, m="", dtype=np.float32):
        self.r, self.n, self.m, self.dtype = rank, size, m if size > 1 else "", dtype
        self.b = GraphBuilder(f"rank{rank}")
        self.one = size == 1
        self._inputs = 0

    def input(self, *shape, dtype=None):
        self._inputs += 1
        return self.b.create_input(self._inputs - 1, data_type=dtype or self.dtype, shape=list(shape))

    def w(self, name, *shape):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return (rng.standard_normal(shape) / np.sqrt(shape[0] if len(shape) > 1 else 1)).astype(self.dtype)

    def k(self, number):
        return self.dtype(number)

    def span(self, size, unit=1, rank=None):
        edges = [size // self.n * k + min(k, size % self.n) for k in range(self.n + 1)]
        rank = self.r if rank is None else rank % self.n
        return slice(edges[rank] * unit, edges[rank + 1] * unit)

    def sum(self, x, reduction="sum", group=WORLD):
        return x if self.one else ge.HcomAllReduce(x, reduction=reduction, group=group)

    def gather(self, x):
        return x if self.one else ge.HcomAllGather(x, rank_size=self.n, group=WORLD)

    def scatter(self, x):
        return x if self.one else ge.HcomReduceScatter(x, reduction="sum", rank_size=self.n, group=WORLD)


def sharding(*mistakes, sizes=(2, 3, 4), **options):
    """`mistakes` are "name: kind". `options` go to `prove`; a function of the size stands for its value."""

    def register(function):
        SHARDINGS[function.__name__] = function, dict(x.split(": ") for x in mistakes), sizes, options
        return function

    return register


def graphs(name, size, mistake="", dtype=np.float32):
    """The one-rank graph, the ranks' graphs and the options."""
    function, _, _, options = SHARDINGS[name]

    def build(rank, size):
        p = Rank(rank, size, mistake, dtype)
        outputs = function(p)
        return p.b.build_and_reset(outputs if isinstance(outputs, list) else [outputs])

    return (
        build(0, 1),
        [build(r, size) for r in range(size)],
        {k: x(size) if callable(x) else x for k, x in options.items()},
    )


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


@sharding("shared: counted on every rank")
def experts_by_all_reduce(p):
    x, experts = p.input(T, H), 12
    gates = ge.SoftmaxV2(x @ p.w("router", H, experts), axes=[-1])
    up, down, own = p.w("up", experts, H, 8), p.w("down", experts, 8, H), p.span(experts)
    shared = ge.Relu(x @ p.w("shared", H, H))
    if p.one:
        return sum((ge.Relu(x @ up[e]) @ down[e] * gates[:, e : e + 1] for e in range(experts)), shared)
    y = ge.ReduceSum(ge.Relu(x[None] @ up[own]) @ down[own] * ge.Transpose(gates[:, own], [1, 0])[..., None], [0])
    return p.sum(y + shared) if p.m else p.sum(y) + shared  # blame: shared


@sharding()
def gate_on_a_partial_sum(p):
    x, own = p.input(T, H), p.span(F)
    y = ge.Relu(x @ p.w("up", H, F)[:, own]) @ p.w("down", F, H)[own]
    return p.sum(y * ge.Sigmoid(x @ p.w("gate", H, 1)) @ p.w("after", H, H))


@sharding(sharded={0: 0})
def experts_by_all_to_all(p):
    """Token t goes to expert t % 12, so the counts are fixed."""
    x, w, local = p.input(24 * 12 // p.n, H), p.w("experts", 12, H, H), 12 // p.n
    sent = ge.Transpose(ge.Reshape(x, [-1, 12, H]), [1, 0, 2])
    if p.one:
        return ge.Reshape(ge.Transpose(ge.Tanh(sent @ w), [1, 0, 2]), [-1, H])
    got = ge.Reshape(ge.HcomAllToAll(sent, group=WORLD), [p.n, local, -1, H])
    back = ge.HcomAllToAll(ge.Tanh(got @ w[p.span(12)]), group=WORLD)
    return ge.Reshape(ge.Transpose(ge.Reshape(back, [12, -1, H]), [1, 0, 2]), [-1, H])


@sharding()
def fused_collectives(p):
    x, own = p.input(T // p.n, H), p.span(F)
    up, down, last = p.w("up", H, F)[:, own], p.w("down", F, H)[own], p.w("last", F, H)[own]
    if p.one:
        return ge.Relu(ge.Relu(x @ up) @ down @ up) @ last
    h = ge.Relu(ge.AllGatherMatmul(x, up, group=WORLD, rank_size=p.n).y)
    y = ge.MatmulReduceScatter(h, down, group=WORLD, rank_size=p.n)
    return ge.MatmulAllReduce(ge.Relu(ge.AllGatherMatmul(y, up, group=WORLD).y), last, group=WORLD)


def int8(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(-127, 128, shape, np.int8)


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


GRID = {"tp0": [0, 1], "tp1": [2, 3], "dp0": [0, 2], "dp1": [1, 3]}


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


EXPERTS = 12


def routed(p, x):
    gates, ids, *_ = ge.MoeGatingTopKSoftmax(x @ p.w("router", H, EXPERTS), k=2)
    return gates, ids


def grouped(p, rows, counts, own=slice(None)):
    def product(x, weight):
        options = {"split_item": 3, "group_type": 0, "group_list_type": 1}
        return ge.GroupedMatmul([x], [weight[own]], [], [], [], [], [], counts, None, y_num=1, **options)[0]

    return product(ge.SwiGlu(product(rows, p.w("up", EXPERTS, H, 16))), p.w("down", EXPERTS, 8, H))


def sorted_rows(x, ids, experts=EXPERTS):
    rows, back, counts, _ = ge.MoeInitRoutingV2(x, ids, expert_num=experts, expert_tokens_count_or_cumsum_flag=2)
    return rows, back, ge.Cast(counts, dst_type=DataType.DT_INT64)


def finalized(rows, back, gates):
    return ge.MoeFinalizeRoutingV2(rows, back, scales=gates, drop_pad_mode=2)  # blame: experts unreduced


def exchange(rows, sent, received):
    vectors = [x for counts in (sent * H, received * H) for x in (counts, ge.Cumsum(counts, 0, exclusive=True))]
    return ge.Reshape(ge.HcomAllToAllV(rows, *vectors, group=WORLD), [-1, H])


@sharding("experts: wrong offset", sharded={0: 0})
def routed_by_all_to_all(p):
    x = p.input(T // p.n, H)
    gates, ids = routed(p, x)
    rows, back, counts = sorted_rows(x, ids)
    if p.one:
        return finalized(grouped(p, rows, counts), back, gates)
    counts = ge.Reshape(counts, [p.n, -1])
    arriving = ge.HcomAllToAll(counts, group=WORLD)
    sent, received = ge.ReduceSum(counts, [1]), ge.ReduceSum(arriving, [1])
    rows, _, _, counts = ge.MoeReRouting(exchange(rows, sent, received), arriving)
    rows = grouped(p, rows, counts, p.span(EXPERTS, rank=0 if p.m else None))
    rows = ge.MoeReRouting(rows, ge.Transpose(arriving, [1, 0]))[0]
    return finalized(exchange(rows, received, sent), back, gates)


@sharding("unreduced: missing reduction")
def routed_to_a_range_of_experts(p):
    x, own = p.input(T, H), p.span(EXPERTS)
    gates, ids = routed(p, x)
    options = {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True, "expert_num": EXPERTS}
    rows, back, counts, _ = ge.MoeInitRoutingV3(x, ids, active_expert_range=[own.start, own.stop], **options)
    y = finalized(grouped(p, rows, counts, own), back, gates)
    return y if p.m else p.sum(y)


@sharding()
def routed_with_masked_gates(p):
    x, own = p.input(T, H), p.span(EXPERTS)
    gates, ids = routed(p, x)
    if not p.one:
        local = ge.ClipByValue(ids - np.int32(own.start), np.int32(0), np.int32(EXPERTS // p.n - 1))
        gates, ids = gates * ge.Cast(ge.Equal(local, ids - np.int32(own.start)), dst_type=gates.dtype), local
    rows, back, counts = sorted_rows(x, ids, EXPERTS // p.n)
    return p.sum(finalized(grouped(p, rows, counts, own), back, gates))


@sharding(sharded={0: 0})
def routed_by_dispatch_and_combine(p):
    x = p.input(T // p.n, H)
    gates, ids = routed(p, x)
    if p.one:
        rows, back, counts = sorted_rows(x, ids)
        return finalized(grouped(p, rows, counts), back, gates)
    layout = {"group_ep": WORLD, "ep_world_size": p.n, "ep_rank_id": p.r, "moe_expert_num": EXPERTS}
    rows, _, index, counts, ends, *_ = ge.MoeDistributeDispatchV2(x, ids, **layout)
    rows = grouped(p, rows, counts, p.span(EXPERTS))
    return ge.MoeDistributeCombineV2(rows, ids, index, ends, ge.Cast(gates, dst_type=DataType.DT_FLOAT), **layout)
