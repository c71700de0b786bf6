"""Uneven collectives, roots, transfers and grids of ranks."""

import numpy as np

from ge_builder.es import all as ge
from tests.support.shardings import GRID, WORLD, F, H, T
from tests.support.styles.registry import style


def counts_of(p, size):
    return np.int64([len(part) for part in np.array_split(np.arange(size), p.n)])


def send(x, to, tag=0, group=WORLD):
    ge.HcomSend(x, group=group, sr_tag=tag, dest_rank=to)


def receive(p, source, shape, tag=0, group=WORLD):
    return ge.HcomReceive(p.b, group=group, sr_tag=tag, src_rank=source, shape=shape, dtype=p.dtype)


def partial(p, x, name="", own=None):
    own = own or p.span(F)
    return ge.Relu(x @ p.w(f"up{name}", H, F)[:, own]) @ p.w(f"down{name}", F, H)[own]


@style("residual", "max")
def uneven_tokens(p):
    x, counts = p.input(T + 1, H), counts_of(p, T + 1)
    y = partial(p, x)
    if p.one:
        return ge.Tanh(x + y)
    reduction = "max" if p.m == "max" else "sum"
    y = ge.HcomReduceScatterV(y, counts[p.r], counts, reduction=reduction, group=WORLD)  # blame: max
    y = y + (x[: counts[p.r]] if p.m == "residual" else x[p.span(T + 1)])  # blame: residual
    return ge.HcomAllGatherV(ge.Tanh(y), counts[p.r], counts, group=WORLD)  # blame: residual


@style()
def uneven_exchange(p):
    x, rows, columns = p.input(T + 1, H + 1), counts_of(p, T + 1), counts_of(p, H + 1)
    if p.one:
        return ge.SoftmaxV2(ge.Tanh(x), axes=[0])
    mine = ge.Tanh(x[p.span(T + 1)])
    blocks = [ge.Reshape(mine[:, p.span(H + 1, rank=k)], [-1]) for k in range(p.n)]
    sent, got = rows[p.r] * columns, rows * columns[p.r]
    y = ge.HcomAllToAllV(ge.ConcatV2(blocks, 0), sent, sent.cumsum() - sent, got, got.cumsum() - got, group=WORLD)
    y = ge.Transpose(ge.SoftmaxV2(ge.Reshape(y, [T + 1, -1]), axes=[0]), [1, 0])
    return ge.Transpose(ge.HcomAllGatherV(y, columns[p.r], columns, group=WORLD), [1, 0])


@style("unreduced")
def reduced_to_a_root_and_broadcast(p):
    y = partial(p, p.input(T, H))
    if p.one:
        return ge.Sigmoid(y)
    y = y if p.m else ge.HcomReduce(y, root_rank=1, reduction="sum", group=WORLD)
    (y,) = ge.HcomBroadcast([y], root_rank=1, group=WORLD)  # blame: unreduced
    return ge.Sigmoid(y)  # blame: unreduced


@style()
def weight_broadcast_from_the_first_rank(p):
    w = p.b.create_const(p.w("w", H, H) if p.r == 0 else np.zeros((H, H), p.dtype))
    w = w if p.one else ge.HcomBroadcast([w], root_rank=0, group=WORLD)[0]
    return p.gather(ge.Relu(p.input(T // p.n, H) @ w))


@style("short", sizes=(3, 4))
def ring_of_transfers(p):
    total = passed = partial(p, p.input(T, H))
    for step in range(p.n - 1 - bool(p.m)):
        if p.r == 0:
            send(passed, 1, step)
        got = receive(p, (p.r - 1) % p.n, [T, H], step)
        if p.r:
            send(passed, (p.r + 1) % p.n, step)
        total, passed = total + got, got  # blame: short
    return ge.Tanh(total)  # blame: short


@style("stage", sizes=(2, 3))
def pipeline_of_small_batches(p):
    x, outputs = p.input(T, H) if p.r == 0 else None, []
    for batch in range(2):
        h = x[batch * 6 : batch * 6 + 6] if p.r == 0 else receive(p, p.r - 1, [6, H], batch)
        for layer in range(6)[p.span(6, rank=0 if p.m else None)]:
            h = ge.Gelu(h @ p.w(f"layer {layer}", H, H))  # blame: stage
        outputs += [h] if p.r == p.n - 1 else []
        if p.r < p.n - 1:
            send(h, p.r + 1, batch)
    return [ge.ConcatV2(outputs, 0)] if outputs else []


@style("missing", sizes=(4,), groups=GRID)
def two_stages_of_two_ranks(p):
    if p.one:
        return partial(p, ge.Tanh(partial(p, p.input(T, H), "0")), "1")
    stage, half = p.r // 2, slice(p.r % 2 * F // 2, (p.r % 2 + 1) * F // 2)
    if stage:
        return p.sum(partial(p, receive(p, p.r - 2, [T, H]), "1", half), group="tp1")
    y = partial(p, p.input(T, H), "0", half)
    send(ge.Tanh(y if p.m else p.sum(y, group="tp0")), p.r + 2)  # blame: missing
    return []


@style("world", "swapped", sizes=(4,), groups=GRID)
def weights_split_both_ways(p):
    x, w = p.input(T, H), p.w("w", H, F)
    if p.one:
        return ge.Transpose(ge.Relu(x @ w), [1, 0])
    rows, columns = slice(p.r % 2 * 12, p.r % 2 * 12 + 12), slice(p.r // 2 * 24, p.r // 2 * 24 + 24)
    group = {"world": WORLD, "swapped": f"dp{p.r % 2}"}.get(p.m, f"tp{p.r // 2}")
    y = ge.HcomAllReduce(x[:, rows] @ w[rows, columns], reduction="sum", group=group)  # blame: world swapped
    return ge.HcomAllGather(ge.Transpose(ge.Relu(y), [1, 0]), rank_size=2, group=f"dp{p.r % 2}")


@style("batch", sizes=(2, 4))
def sequence_parallel_with_a_batch(p):
    x = p.input(4, T, H)
    y = partial(p, x)
    if p.one:
        return ge.RmsNorm(x + y, p.w("gamma", H)).y
    if p.m:
        y = ge.Reshape(p.scatter(y), [4, T // p.n, H])  # blame: batch
    else:
        y = ge.Transpose(p.scatter(ge.Transpose(y, [1, 0, 2])), [1, 0, 2])
    y = ge.RmsNorm(x[:, p.span(T)] + y, p.w("gamma", H)).y  # blame: batch
    return ge.Transpose(p.gather(ge.Transpose(y, [1, 0, 2])), [1, 0, 2])


@style("crossed", sharded={0: 0})
def tokens_split_and_weights_whole(p):
    own = p.span(F) if p.m else slice(0, F)
    h = ge.Relu(p.input(T // p.n, H) @ p.w("up", H, F)[:, own])  # blame: crossed
    y = h @ p.w("down", F, H)[own]  # blame: crossed
    return ge.HcomAllReduce(y, reduction="sum", group=WORLD) if p.m else y  # blame: crossed


@style("gather")
def scattered_and_gathered_flat(p):
    y = partial(p, p.input(5, H))
    if p.one:
        return ge.Exp(y)
    flat = ge.Reshape(y, [-1])
    part = flat[p.span(5 * H)] if p.m else p.scatter(flat)  # blame: gather
    return ge.Exp(ge.Reshape(p.gather(part), [5, H]))  # blame: gather


@style("twice")
def reduced_in_chunks(p):
    chunks = [p.sum(y) for y in ge.Split(0, partial(p, p.input(T, H)), 3)]
    if p.m:
        chunks[1] = ge.HcomAllReduce(chunks[1], reduction="sum", group=WORLD)  # blame: twice
    return ge.Tanh(ge.ConcatV2(chunks, 0))


@style("half")
def branches_side_by_side(p):
    x = p.input("batch", "tokens", H)
    a, b = partial(p, x, "a"), partial(p, x, "b")
    return x + p.sum(a) + b if p.m else x + p.sum(a + b)  # blame: half


@style("layer")
def stages_that_leave_statistics_unused(p):
    x = p.input(T, H) if p.r == 0 else receive(p, p.r - 1, [T, H])
    for layer in range(4)[p.span(4, rank=0 if p.m else None)]:
        x = ge.RmsNorm(x, p.w(f"gamma{layer}", H)).y @ p.w(f"w{layer}", H, H)  # blame: layer
    if p.r == p.n - 1:
        return x
    send(x, p.r + 1)
    return []


@style("order", sizes=(2, 3))
def columns_gathered_for_tokens_that_vary(p):
    y = p.gather(p.input("tokens", H) @ p.w("w", H, F)[:, p.span(F)])
    y = y if p.m else y.reshape(p.n, -1, F // p.n).transpose(1, 0, 2)
    return y.reshape(-1, F)  # blame: order
