"""Whole blocks, in which a mistake must be told from the right steps around it."""

import numpy as np

from ge_builder.es import all as ge
from tests.support.shardings import HEADS, WORLD, D, F, H, T, V
from tests.support.styles.registry import style


def constant(p, array):
    return p.b.create_const(np.ascontiguousarray(array))


@style(
    "missing: missing reduction",
    "columns: wrong offset",
    "broadcast: wrong reduction",
    "root: wrong reduction",
    "bias: counted on every rank",
    "halved: wrong scale",
    sizes=(3,),
)
def layers_with_fused_norms(p):
    x = h = p.input(1, T, H)
    for layer in range(2):
        m, own = p.m * layer, p.span(HEADS, D)
        q, k, v = (h @ p.w(f"{name}{layer}", H, HEADS * D)[:, own] for name in "qkv")
        heads = [y.reshape(1, T, -1, D) for y in (q, k, v)]
        mixed = ge.PromptFlashAttention(*heads, num_heads=HEADS // p.n, input_layout="BSND").reshape(1, T, -1)
        y = mixed @ p.w(f"o{layer}", HEADS * D, H)[p.span(HEADS, D, p.r + (m == "columns"))]  # blame: columns
        bias = p.w(f"bias{layer}", H)
        if m == "halved":
            y = y + constant(p, bias / 2)  # blame: halved
        elif p.r == 0 or (m == "bias" and p.r == 1):
            y = y + constant(p, bias)  # blame: bias
        if m == "broadcast":
            (y,) = ge.HcomBroadcast([y], root_rank=2, group=WORLD)  # blame: broadcast
        elif m == "root":
            y = ge.HcomReduce(y, root_rank=0, reduction="sum", group=WORLD)  # blame: root
        y = y if m in ("missing", "broadcast", "root") else p.sum(y)
        h, _, x = ge.AddRmsNorm(y, x, constant(p, p.w(f"gamma{layer}", H)))  # blame: missing
    return h


@style("tiled: wrong order", "axis: wrong axis", sizes=(3,))
def rotated_heads_that_share_keys(p):
    x, cos, sin, groups = p.input(T, H), p.input(T, 1, D), p.input(T, 1, D), 6 // p.n
    q, k, v = (
        (x @ p.w(name, H, heads * D)[:, p.span(heads, D)]).reshape(T, -1, D)
        for name, heads in (("q", 12), ("k", 6), ("v", 6))
    )
    q, k = (y * cos + ge.ConcatV2([-y[..., D // 2 :], y[..., : D // 2]], -1) * sin for y in (q, k))
    if p.m == "tiled":
        k, v = (ge.Tile(y, [1, 2, 1]) for y in (k, v))  # blame: tiled
    else:
        k, v = (ge.BroadcastTo(y[:, :, None], [T, groups, 2, D]).reshape(T, -1, D) for y in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0)
    weights = ge.SoftmaxV2(scores, axes=[-2 if p.m == "axis" else -1])  # blame: axis
    mixed = (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(T, -1)
    return p.sum(mixed @ p.w("o", 12 * D, H)[p.span(12, D)])


@style("front: unmasked padding", "mean: unmasked padding", "residual: wrong offset", sizes=(3,))
def padded_tokens_with_biases(p):
    rows, own = -(-10 // p.n), p.span(F)
    x = ge.Pad(p.input(10, H), [[0, rows * p.n - 10], [0, 0]])
    mine = x[p.r * rows : (p.r + 1) * rows]
    h = ge.Gelu(p.gather(mine) @ p.w("up", H, F)[:, own] + p.w("bias", F)[own])
    y = p.scatter(h @ p.w("down", F, H)[own]) + (x[:rows] if p.m == "residual" else mine)  # blame: residual
    y = p.gather(y)
    kept = y[-10:] if p.m == "front" else y[:10]  # blame: front
    return [kept, ge.ReduceMean(y if p.m == "mean" else kept, [0])]  # blame: mean


@style("reversed: wrong order", "same: wrong offset", sizes=(3,))
def padded_logits_joined_by_hand(p):
    columns = -(-V // p.n)
    first = 0 if p.m == "same" else p.r * columns
    head = np.pad(p.w("head", H, V), [[0, 0], [0, columns * p.n - V]])[:, first : first + columns]
    logits = p.input(T, H) @ head  # blame: same
    parts = ge.Split(0, p.gather(logits), p.n)
    joined = ge.ConcatV2(parts[::-1] if p.m == "reversed" else parts, 1)  # blame: reversed
    return joined[:, :V]


@style("unmasked: unmasked padding", sizes=(3, 4))
def padded_logits_masked_by_infinity(p):
    size = -(-V // p.n) * p.n
    logits = p.input(T, H) @ np.pad(p.w("head", H, V), [[0, 0], [0, size - V]])[:, p.span(size)]
    mask = np.where(np.arange(size) < V, 0, -np.inf).astype(p.dtype)[p.span(size)]
    weights = ge.SoftmaxV2(p.gather((logits if p.m else logits + mask).T).T)  # blame: unmasked
    return weights[:, :V]


@style("bound: wrong offset", "shift: wrong offset", "target: missing reduction", sizes=(2, 3))
def cross_entropy_against_log_softmax(p):
    own = p.span(V)
    logits, ids = p.input(T, H) @ p.w("head", H, V)[:, own], p.input(T, 1, dtype=np.int32)
    if p.one:
        return -ge.GatherElements(ge.LogSoftmaxV2(logits), ids, dim=1)
    if p.n == 3:
        logits = logits - p.sum(ge.ReduceMax(logits, [1], keep_dims=True), "max")
    outside = ge.LogicalOr(ids < own.start, ids >= own.stop + (p.m == "bound"))  # blame: bound
    local = ids - np.int32(own.start - (p.m == "shift"))  # blame: shift
    target = ge.GatherElements(logits, ge.ClipByValue(local, 0, own.stop - own.start - 1), dim=1)
    target = ge.SelectV2(outside, p.k(0), target)
    total = ge.Log(p.sum(ge.ReduceSum(ge.Exp(logits), [1], keep_dims=True)))
    return total - (target if p.m == "target" else p.sum(target))  # blame: target


@style("means: wrong scale", "local: missing reduction", sizes=(3,), sharded={0: 1})
def layer_norm_of_uneven_parts(p):
    own = p.span(V)
    h, gamma, beta = p.input(T, H) @ p.w("w", H, V)[:, own], p.w("g", V)[own], p.w("b", V)[own]
    if p.one:
        return ge.LayerNormV4(h, [V], gamma, beta)[0]
    if p.m:
        mean = ge.ReduceMean(h, [1], keep_dims=True)
        mean = p.sum(mean) / p.k(p.n) if p.m == "means" else mean  # blame: means
    else:
        mean = p.sum(ge.ReduceSum(h, [1], keep_dims=True)) / p.k(V)
    centred = h - mean  # blame: local
    variance = p.sum(ge.ReduceSum(centred * centred, [1], keep_dims=True)) / p.k(V)
    return centred * ge.Rsqrt(variance + p.k(1e-5)) * gamma + beta


@style("halves: wrong offset", "rows: wrong offset", sizes=(2,))
def routed_experts_each_split(p):
    x, own = p.input("tokens", H), p.span(F)
    gates, ids, _ = ge.MoeGatingTopKSoftmax(x @ p.w("router", H, 4), k=2)
    rows, back, ends, _ = ge.MoeInitRoutingV2(x, ids, expert_num=4, expert_tokens_count_or_cumsum_flag=1)
    grouped = [[], [], [], [], [], ends.astype(np.int64), None, 1]
    up, down = p.w("up", 4, H, 2 * F), p.w("down", 4, F, H)[:, p.span(F, rank=0 if p.m == "rows" else None)]
    up = up[..., p.span(2 * F)] if p.m == "halves" else up.reshape(4, H, 2, F)[..., own].reshape(4, H, -1)
    (h,) = ge.GroupedMatmul([rows], [up], *grouped, split_item=3, group_type=0)
    h = ge.SwiGlu(h, dim=-1)  # blame: halves
    (y,) = ge.GroupedMatmul([h], [down], *grouped, split_item=3, group_type=0)  # blame: rows
    return p.sum(ge.MoeFinalizeRoutingV2(y, back, scales=gates, expert_idx=ids, drop_pad_mode=2))


@style("axis: wrong axis", sizes=(2,))
def reduced_through_an_all_to_all(p):
    y = p.input(T, F)[:, p.span(F)] @ p.w("w", F, H)[p.span(F)]
    if p.one:
        return y
    parts = ge.HcomAllToAll(y, group=WORLD).reshape([-1, p.n, H] if p.m else [p.n, -1, H])
    return p.gather(ge.ReduceSum(parts, [1 if p.m else 0]))  # blame: axis


@style("flat: wrong order", "sliced: missing reduction", "norm: nonlinear operator on a partial sum", sizes=(2,))
def deep_residual_stream_split_by_tokens(p):
    x, own = p.input(2, T, H)[:, p.span(T)], p.span(F)
    for layer in range(5):
        m = p.m if layer == 3 else ""
        h = p.gather(ge.RmsNorm(x, p.w(f"gamma{layer}", H)).y.transpose(1, 0, 2)).transpose(1, 0, 2)
        y = ge.Gelu(h @ p.w(f"up{layer}", H, F)[:, own]) @ p.w(f"down{layer}", F, H)[own]
        if m == "norm":
            y = ge.RmsNorm(y, p.w(f"gamma{layer}", H)).y  # blame: norm
        if m == "flat":
            y = p.scatter(y.reshape(-1, H)).reshape(2, -1, H)  # blame: flat
        elif m == "sliced":
            y = y[:, p.span(T)]  # blame: sliced
        else:
            y = p.scatter(y.transpose(1, 0, 2)).transpose(1, 0, 2)
        x = x + y
    return p.gather(x.transpose(1, 0, 2))


@style("another: wrong offset", sizes=(4,), sharded={0: 0})
def one_expert_on_each_rank(p):
    x, experts = p.input(T // p.n, H), p.w("experts", 4, H, H)
    gates, ids, _ = ge.MoeGatingTopKSoftmax(x @ p.w("router", H, 4), k=2)
    rows, back, counts, _ = ge.MoeInitRoutingV2(x, ids, expert_num=4, expert_tokens_count_or_cumsum_flag=2)
    counts = counts.astype(np.int64)
    if p.one:
        options = {"split_item": 3, "group_type": 0, "group_list_type": 1}
        (y,) = ge.GroupedMatmul([rows], [experts], [], [], [], [], [], counts, None, 1, **options)
    else:
        out, into = (
            (n * H, ge.Cumsum(n * H, 0, exclusive=True)) for n in (counts, ge.HcomAllToAll(counts, group=WORLD))
        )
        y = ge.HcomAllToAllV(rows, *out, *into, group=WORLD).reshape(-1, H)
        y = y @ experts[3 - p.r if p.m else p.r]  # blame: another
        y = ge.HcomAllToAllV(y, *into, *out, group=WORLD).reshape(2 * T // p.n, H)
    return ge.MoeFinalizeRoutingV2(y, back, scales=gates, expert_idx=ids, drop_pad_mode=2)


@style("zeros: unmasked padding", sizes=(3,))
def largest_of_padded_tokens(p):
    x, rows = p.input(4, H), -(-4 // p.n)
    mine = ge.Pad(x, [[0, rows * p.n - 4], [0, 0]])[p.r * rows : (p.r + 1) * rows] if p.m else x[p.span(4)]
    return p.sum(ge.ReduceMax(mine, [0]), "max")  # blame: zeros
