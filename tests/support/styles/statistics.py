"""Vocabularies, losses, norms and other statistics over a split axis."""

import numpy as np

from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.shardings import WORLD, F, H, T, V
from tests.support.styles.registry import style

IDS = DataType.DT_INT32


@style("shift")
def embedding_by_one_hot(p):
    ids, own = p.input(T, dtype=IDS), p.span(V)
    hot = ge.OneHot(ids - (0 if p.m else own.start), own.stop - own.start, p.k(1), p.k(0))  # blame: shift
    return p.sum(hot @ p.w("table", V, H)[own])  # blame: shift


@style("unmasked", "edge")
def embedding_with_masked_ids(p):
    ids, own = p.input(2, T, dtype=IDS), p.span(V)
    if p.one:
        return ge.Gather(p.w("table", V, H), ids)
    outside = ge.LogicalOr(ids < own.start, ids >= own.stop - (p.m == "edge"))  # blame: edge
    rows = ge.Gather(p.w("table", V, H)[own], ge.MaskedFill(ids - own.start, outside, 0))  # blame: unmasked edge
    rows = rows if p.m == "unmasked" else ge.MaskedFill(rows, ge.ExpandDims(outside, -1), p.k(0))  # blame: edge
    return p.sum(rows)  # blame: unmasked


@style("positions")
def embedding_with_a_spare_row(p):
    ids, own, positions = p.input(T, dtype=IDS), p.span(V), p.w("positions", T, H)
    if p.one:
        return ge.GatherV2(p.w("table", V, H), ids, 0) + positions
    table = np.concatenate([p.w("table", V, H)[own], np.zeros((1, H), p.dtype)])
    local = ge.SelectV2(ge.LogicalAnd(ids >= own.start, ids < own.stop), ids - own.start, np.int32(len(table) - 1))
    rows = ge.GatherV2(table, local, 0)
    return p.sum(rows + positions) if p.m else p.sum(rows) + positions  # blame: positions


@style()
def embedding_split_by_columns(p):
    rows = ge.GatherV2(p.w("table", V, H)[:, p.span(H)], p.input(T, dtype=IDS), 0)
    return ge.Transpose(p.gather(ge.Transpose(rows, [1, 0])), [1, 0])


@style("total", "maximum")
def cross_entropy_with_soft_labels(p):
    own = p.span(V)
    logits, labels = p.input(T, H) @ p.w("head", H, V)[:, own], p.input(T, V)[:, own]
    if p.one:
        return -ge.ReduceSum(ge.LogSoftmaxV2(logits) * labels, [1])
    top = ge.ReduceMax(logits, [1], keep_dims=True)
    shifted = logits - (top if p.m == "maximum" else p.sum(top, "max"))  # blame: maximum
    total = ge.ReduceSum(ge.Exp(shifted), [1], keep_dims=True)
    logarithm = ge.Log(total if p.m == "total" else p.sum(total))  # blame: total
    return -p.sum(ge.ReduceSum((shifted - logarithm) * labels, [1]))


@style("target")
def cross_entropy_with_ids(p):
    own = p.span(V)
    logits, ids = p.input(T, H) @ p.w("head", H, V)[:, own], p.input(T, 1, dtype=IDS)
    total = ge.Log(p.sum(ge.ReduceSum(ge.Exp(logits), [1], keep_dims=True)))
    if p.one:
        return ge.ReduceMean(total - ge.GatherElements(logits, ids, dim=1), [0, 1])
    inside = ge.Cast(ge.LogicalAnd(ids >= own.start, ids < own.stop), dst_type=logits.dtype)
    local = ge.Minimum(ge.Maximum(ids - own.start, 0), own.stop - own.start - 1)
    target = ge.GatherElements(logits, local, dim=1) * inside
    return ge.ReduceMean(total - (target if p.m else p.sum(target)), [0, 1])  # blame: target


@style("kept", sizes=(3, 4))
def padded_vocabulary(p):
    x, head, rows = p.input(T, H), p.w("head", V, H), -(-V // p.n)
    mine = np.pad(head, [[0, rows * p.n - V], [0, 0]])[p.r * rows : (p.r + 1) * rows]
    logits = ge.Transpose(p.gather(ge.MatMul(mine, x, transpose_x2=True)), [1, 0])
    if p.m:
        return ge.SoftmaxV2(logits, axes=[-1])[:, :V]  # blame: kept
    return ge.SoftmaxV2(logits[:, :V], axes=[-1])


@style("sum")
def largest_logit(p):
    top = ge.ReduceMax(p.input(T, H) @ p.w("head", H, V)[:, p.span(V)], [1])
    return top if p.one else ge.HcomAllReduce(top, reduction="sum" if p.m else "max", group=WORLD)  # blame: sum


@style("offset", sizes=(2,))
def greedy_token(p):
    logits = p.input(T, H) @ p.w("head", H, V)[:, p.span(V)]
    if p.one:
        return ge.ArgMaxV2(logits, 1)
    index = ge.ArgMaxV2(logits, 1) + (0 if p.m else p.span(V).start)  # blame: offset
    top = ge.ReduceMax(logits, [1])
    return p.sum(ge.SelectV2(ge.Equal(top, p.sum(top, "max")), index, V), "min")  # blame: offset


@style("count", "local", sharded={0: -1})
def layer_norm_in_two_passes(p):
    own = p.span(F)
    x, gamma, beta = p.input(2, T, F // p.n), p.w("g", F)[own], p.w("b", F)[own]
    if p.one:
        return ge.LayerNorm(x, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=1e-5).y
    mean = p.sum(ge.ReduceSum(x, [-1], keep_dims=True)) * p.k(p.n / F if p.m == "count" else 1 / F)  # blame: count
    squares = ge.ReduceSum(ge.Pow(x - mean, p.k(2)), [-1], keep_dims=True)
    variance = ge.Adds((squares if p.m == "local" else p.sum(squares)) / p.k(F), value=1e-5)  # blame: local
    return (x - mean) * ge.Pow(variance, p.k(-0.5)) * gamma + beta  # blame: local


@style("roots", sharded={0: 1})
def unit_length(p):
    h = p.input(T, H) @ p.w("w", H, F)[:, p.span(F)]
    squares = ge.ReduceSum(ge.Square(h), [1], keep_dims=True)
    return h * ge.Reciprocal(p.sum(ge.Sqrt(squares)) if p.m else ge.Sqrt(p.sum(squares)))  # blame: roots


@style()
def norm_factor_applied_after_the_product(p):
    own = p.span(F)
    x, gamma, w = p.input(T, F)[:, own], p.w("g", F)[own], p.w("w", F, H)[own]
    if p.one:
        return ge.RmsNorm(x, gamma, epsilon=1e-5).y @ w
    both = p.sum(ge.ConcatV2([(x * gamma) @ w, ge.ReduceSum(x * x, [1], keep_dims=True)], 1))
    return both[:, :H] * ge.Rsqrt(both[:, H:] / p.k(F) + p.k(1e-5))


@style("undivided")
def loss_over_a_split_batch(p):
    x, y = p.input(T // p.n, H), p.input(T // p.n, 1)
    loss = ge.ReduceMean(ge.Square(x @ p.w("w", H, 1) - y), [0, 1])  # blame: undivided
    loss = loss if p.m else loss / p.k(p.n)
    return loss if p.one else ge.HcomAllReduce(loss, reduction="sum", group=WORLD)  # blame: undivided


@style("padding")
def mean_over_padded_tokens(p):
    rows = -(-(T + 1) // p.n)
    x = ge.Pad(p.input(T + 1, H), [[0, rows * p.n - T - 1], [0, 0]])[p.r * rows : (p.r + 1) * rows]
    real = (np.arange(p.r * rows, (p.r + 1) * rows) <= T).astype(p.dtype)[:, None]
    h = ge.Sigmoid(x @ p.w("w", H, H))  # blame: padding
    total = ge.ReduceSum(h if p.one or p.m else h * real, [0])  # blame: padding
    return p.sum(total) / p.k(T + 1)


@style("unreduced", "undivided")
def gradient_step(p):
    w = p.b.create_variable(0, "w", value=p.w("w", H, 4))
    x, y = p.input(T // p.n, H), p.input(T // p.n, 4)
    gradient = ge.MatMul(x, x @ w - y, transpose_x1=True)  # blame: unreduced
    gradient = gradient / p.k(T // p.n if p.m == "undivided" else T)  # blame: undivided
    return ge.AssignAdd(w, (gradient if p.m == "unreduced" else p.sum(gradient)) * p.k(-0.1))  # blame: unreduced


@style("local", sharded={0: 0})
def batch_statistics(p):
    x = p.input(T // p.n, H)
    mean = ge.ReduceMean(x, [0])  # blame: local
    centred = x - (mean if p.m else p.sum(mean) / p.k(p.n))  # blame: local
    return centred * ge.Rsqrt(p.sum(ge.ReduceMean(centred * centred, [0])) / p.k(p.n) + p.k(1e-3))
