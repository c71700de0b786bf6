"""Mistakes that show only some lines later, where a wrong part meets a right one."""

import numpy as np

from ge_builder.es import all as ge
from tests.support.shardings import HEADS, D, F, H, T, V
from tests.support.styles.registry import style


@style(
    "keys: wrong offset",
    "values: wrong offset",
    "strided: wrong offset",
    "factors: wrong order",
    "summed: surplus reduction",
    sizes=(2, 4),
)
def heads_spelt_out(p):
    x, own, heads = p.input(T, H), p.span(HEADS, D), HEADS // p.n
    q = x @ p.w("q", H, HEADS * D)[:, slice(p.r, None, p.n) if p.m == "strided" else own]  # blame: strided
    k = x @ p.w("k", H, HEADS * D)[:, p.span(HEADS, D, 0) if p.m == "keys" else own]  # blame: keys
    v = x @ p.w("v", H, HEADS * D)[:, p.span(HEADS, D, p.r + (p.m == "values"))]  # blame: values
    q, v = (y.reshape(T, heads, D).transpose(1, 0, 2) for y in (q, v))
    if p.m == "factors":
        k = k.reshape(T, D, heads)  # blame: factors
        k = k.transpose(2, 1, 0)
    else:
        k = k.reshape(T, heads, D).transpose(1, 2, 0)
    bias = x @ p.w("bias", H, T)
    if p.m == "summed":
        bias = ge.HcomAllReduce(bias, reduction="sum", group="hccl_world_group")  # blame: summed
    mixed = ge.SoftmaxV2((q @ k + bias) * p.k(0.5)) @ v
    return p.sum(mixed.transpose(1, 0, 2).reshape(T, -1) @ p.w("o", HEADS * D, H)[own])


@style("naive: wrong offset", "first: wrong offset", sizes=(3,))
def gate_and_up_with_a_bias(p):
    x, own = ge.LayerNormV4(p.input(T, H), [H], p.w("gamma", H), p.w("beta", H)).y, np.arange(F)[p.span(F)]
    both, first = np.r_[own, own + F], np.r_[own, own + F] - own[0]
    h = x @ p.w("gate_up", H, 2 * F)[:, p.span(2 * F) if p.m == "naive" else both]  # blame: naive
    h = h + p.w("bias", 2 * F)[first if p.m == "first" else both]  # blame: first
    return p.sum(ge.SwiGlu(h) @ p.w("down", F, H)[own])


@style("column: wrong offset", "missing: missing reduction", sizes=(3,))
def experts_one_by_one(p):
    x = p.input(T, H)
    gates, y = ge.SoftmaxV2(x @ p.w("router", H, 6)), None
    for local, expert in enumerate(range(6)[p.span(6)]):
        gate = ge.Slice(gates, [0, local if p.m == "column" else expert], [T, 1])  # blame: column
        own = gate * ge.Relu(x @ p.w(f"expert{expert}", H, H))
        y = own if y is None else y + own
    y = (y if p.m == "missing" else p.sum(y)) + ge.Tanh(x @ p.w("shared", H, H))  # blame: missing
    return x + y


@style("start: wrong offset", "tiled: wrong order", "sliced: missing reduction", sizes=(3,))
def tokens_cut_in_the_graph(p):
    rows = T // p.n
    x = ge.Slice(p.input(T, H), [p.r if p.m == "start" else p.r * rows, 0], [rows, H])  # blame: start
    h = ge.Tile(x, [p.n, 1]) if p.m == "tiled" else p.gather(x)  # blame: tiled
    y = ge.Gelu(h @ p.w("up", H, F)[:, p.span(F)]) @ p.w("down", F, H)[p.span(F)]
    y = ge.Slice(y, [p.r * rows, 0], [rows, H]) if p.m == "sliced" else p.scatter(y)  # blame: sliced
    return p.gather(x + y)


@style("table: wrong offset", "logic: wrong offset", "fill: wrong offset", sizes=(2,))
def vocabulary_filled_in(p):
    ids, own = p.input(T, dtype=np.int64), p.span(V)
    table = p.w("table", V, H)[p.span(V, rank=0) if p.m == "table" else own]
    if p.one:
        return ge.Gather(p.b.create_const(table), ids)
    low, high = ge.Less(ids, own.start), ge.GreaterEqual(ids, own.stop)
    outside = (ge.LogicalAnd if p.m == "logic" else ge.LogicalOr)(low, high)  # blame: logic
    local = ge.ClipByValue(ids - own.start, 0, len(table) - 1)
    rows = ge.Gather(p.b.create_const(table), local)  # blame: table
    return p.sum(ge.SelectV2(outside.reshape(T, 1), p.k(p.m == "fill"), rows))  # blame: fill
