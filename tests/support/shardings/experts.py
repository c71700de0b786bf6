"""Shardings of experts."""

import numpy as np

from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.shardings.ranks import WORLD, H, T, sharding

EXPERTS = 12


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


def routed(p, x):
    gates, ids, *_ = ge.MoeGatingTopKSoftmax(x @ p.w("router", H, EXPERTS), k=2)
    return gates, ids


def grouped(p, rows, counts, own=slice(None)):
    def product(x, weight):
        options = {"split_item": 3, "group_type": 0, "group_list_type": 1}
        return ge.GroupedMatmul([x], [weight[own]], *[[]] * 5, counts, None, y_num=1, **options)[0]  # blame: experts

    return product(ge.SwiGlu(product(rows, p.w("up", EXPERTS, H, 16))), p.w("down", EXPERTS, 8, H))


def sorted_rows(x, ids, experts=EXPERTS):
    rows, back, counts, _ = ge.MoeInitRoutingV2(x, ids, expert_num=experts, expert_tokens_count_or_cumsum_flag=2)
    return rows, back, ge.Cast(counts, dst_type=DataType.DT_INT64)


def finalized(rows, back, gates):
    return ge.MoeFinalizeRoutingV2(rows, back, scales=gates, drop_pad_mode=2)  # blame: unreduced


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


@sharding(sizes=(2,), sharded={0: 0})
def routed_with_a_histogram_and_a_matrix_of_counts(p):
    x = p.input(T // p.n, H)
    gates, ids = routed(p, x)
    counts = ge.ReduceSum(ge.OneHot(ids, EXPERTS, 1, 0), [0, 1])
    rows, back, *_ = ge.MoeInitRoutingV2(x, ids)
    if p.one:
        return finalized(grouped(p, rows, counts), back, gates)
    counts = p.gather(counts).reshape(p.n, p.n, -1)
    matrix, arriving = ge.ReduceSum(counts, [2]) * H, counts[:, p.r]
    rows = ge.HcomAllToAllVC(rows, matrix, rank=p.r, group=WORLD).reshape(-1, H)
    rows, _, _, counts = ge.MoeReRouting(rows, arriving)
    rows = ge.MoeReRouting(grouped(p, rows, counts, p.span(EXPERTS)), arriving.T)[0]
    return finalized(ge.HcomAllToAllVC(rows, matrix.T, rank=p.r, group=WORLD).reshape(-1, H), back, gates)


@sharding("bound: wrong offset", sizes=(2,))
def routed_to_fused_networks(p):
    x, own = p.input(T, H), p.span(EXPERTS)
    gates, ids = routed(p, x)
    if not p.one:
        inside = ge.LogicalAnd(ids >= own.start, ids < own.stop + bool(p.m))  # blame: bound
        gates = gates * inside.astype(gates.dtype)
        ids = ge.ClipByValue(ids - np.int32(own.start), np.int32(0), np.int32(EXPERTS // p.n - 1))
    rows, back, counts = sorted_rows(x, ids, EXPERTS // p.n)
    rows = ge.FFN(rows, p.w("up", EXPERTS, H, 8)[own], p.w("down", EXPERTS, 8, H)[own], counts, activation="silu")
    return p.sum(finalized(rows, back, gates))


@sharding("residual: counted on every rank", "max: wrong reduction", sizes=(2,))
def every_expert_split_with_a_residual(p):
    x, own = p.input(T, H), p.span(8)
    gates, ids = routed(p, x)
    rows, back, counts = sorted_rows(x, ids)
    rows = ge.FFN(
        rows, p.w("up", EXPERTS, H, 8)[..., own], p.w("down", EXPERTS, 8, H)[:, own], counts, activation="relu"
    )
    skip = x if p.r == 0 or p.m == "residual" else ge.ZerosLike(x)
    y = ge.MoeFinalizeRoutingV2(rows, back, skip, scales=gates, drop_pad_mode=2)  # blame: residual
    return ge.HcomAllReduce(y, reduction="max", group=WORLD) if p.m == "max" else p.sum(y)  # blame: max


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
