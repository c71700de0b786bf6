"""Linear layers, MLPs and experts."""

import numpy as np

from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.shardings import WORLD, F, H, T, int8
from tests.support.styles.registry import style


def cut(p, array, axis=0, rank=None):
    return np.array_split(array, p.n, axis)[p.r if rank is None else rank % p.n].copy()


@style("bias", "missing", "reversed")
def torch_layout(p):
    x = p.input(2, T, H)
    up, down = cut(p, p.w("up", F, H)), cut(p, p.w("down", H, F), 1, p.n - 1 - p.r if p.m == "reversed" else None)
    h = ge.Gelu(ge.MatMulV2(ge.Reshape(x, [-1, H]), up, cut(p, p.w("b1", F)), transpose_x2=True))
    bias = p.w("b2", H)
    y = ge.MatMulV2(h, down, bias if p.one or p.m == "bias" else None, transpose_x2=True)  # blame: bias reversed
    y = y if p.m == "missing" else p.sum(y)
    y = y if p.one or p.m == "bias" else ge.BiasAdd(y, bias)  # blame: missing
    return ge.Reshape(y, [2, T, H]) + x


@style("twice")
def flat_on_the_ranks_only(p):
    x, up, down = p.input(2, T, H), p.w("up", H, F), p.w("down", F, H)
    if p.one:
        return ge.BatchMatMulV2(ge.Relu(ge.BatchMatMulV2(x, up)), down)
    y = p.sum(ge.MatMul(ge.Relu(ge.MatMul(ge.Reshape(x, [2 * T, H]), cut(p, up, 1))), cut(p, down)))
    y = ge.HcomAllReduce(y, reduction="sum", group=WORLD) if p.m else y  # blame: twice
    return ge.Reshape(y, [2, T, H])


@style("offset")
def whole_weights_sliced_in_the_graph(p):
    x, width = p.input(T, H), F // p.n
    up, down = p.b.create_const(p.w("up", H, F)), p.b.create_const(p.w("down", F, H))
    h = ge.Tanh(x @ ge.Slice(up, [0, p.r * width], [H, width]))
    rows = ge.Slice(down, [p.r if p.m else p.r * width, 0], [width, H])  # blame: offset
    return p.sum(h @ rows)  # blame: offset


@style("contiguous")
def round_robin_units(p):
    x, width = p.input(T, H), F // p.n
    h = ge.Relu(x @ p.w("up", H, F)[:, p.r :: p.n])
    down = p.w("down", F, H)
    return p.sum(h @ (down[p.r * width : (p.r + 1) * width] if p.m else down[p.r :: p.n]))  # blame: contiguous


@style("swapped")
def interleaved_gate_and_up(p):
    x, gate, up = p.input(T, H), p.w("gate", H, F), p.w("up", H, F)
    if p.one:
        return (ge.Swish(x @ gate) * (x @ up)) @ p.w("down", F, H)
    both = ge.Reshape(x @ np.stack([cut(p, gate, 1), cut(p, up, 1)], -1).reshape(H, -1), [T, -1, 2])
    g, u = ge.Unpack(both, num=2, axis=2)[:: -1 if p.m else 1]
    h = g * ge.Sigmoid(g) * u  # blame: swapped
    return p.sum(h @ cut(p, p.w("down", F, H)))


@style("mean")
def sum_by_gathering(p):
    y = p.input(T, F)[:, p.span(F)] @ cut(p, p.w("w", F, H))
    if p.one:
        return ge.Relu(y)
    parts = p.gather(ge.ExpandDims(y, 0))
    return ge.Relu(ge.ReduceMean(parts, [0]) if p.m else ge.ReduceSum(parts, [0]))  # blame: mean


@style("order")
def joined_by_split_and_concat(p):
    y = p.input(T, H) @ cut(p, p.w("w", H, F), 1)
    if not p.one:
        parts = ge.Split(0, p.gather(y), p.n)
        y = ge.ConcatV2(parts[::-1] if p.m else parts, 1)  # blame: order
    return ge.SoftmaxV2(y, axes=[-1])


@style("place")
def gathered_by_summing_padded_parts(p):
    own = p.span(F + 1)
    y = p.input(T, H) @ p.w("w", H, F + 1)[:, own]
    before = 0 if p.m else own.start
    y = ge.Pad(y, [[0, 0], [before, F + 1 - before - (own.stop - own.start)]])  # blame: place
    return ge.Tanh(p.sum(y))  # blame: place


@style("unreduced", sharded={0: 0})
def transposed_activations(p):
    x = ge.Transpose(p.input(T, H), [1, 0])
    h = ge.Relu(ge.MatMul(cut(p, p.w("up", F, H)), x))
    y = ge.MatMul(cut(p, p.w("down", H, F), 1), h)  # blame: unreduced
    return y[p.span(H)] if p.m else p.scatter(y)  # blame: unreduced


@style("scale")
def low_rank_adapter(p):
    x, own = p.input(T, F)[:, p.span(F)], p.span(F)
    base, narrow = x @ p.w("w", F, H)[own], x @ p.w("a", F, 4)[own]
    if p.one:
        return base + ge.Muls(narrow @ p.w("b", 4, H), value=0.5)
    extra = ge.Muls(p.sum(narrow) @ p.w("b", 4, H), value=0.5 if p.m else 0.5 / p.n)  # blame: scale
    return p.sum(base + extra)  # blame: scale


@style("every")
def residual_on_the_last_rank(p):
    x = p.input(T, H)
    y = ge.Square(x @ cut(p, p.w("up", H, F), 1)) @ cut(p, p.w("down", F, H))
    y = ge.Axpy(y, x, alpha=1.0 if p.m or p.r == p.n - 1 else 0.0)  # blame: every
    return ge.RmsNorm(p.sum(y), p.w("gamma", H)).y


@style("bias")
def general_product(p):
    x, bias = p.input(T, F)[:, p.span(F)], np.tile(p.w("c", 1, H), (T, 1))
    y = ge.GEMM(x, cut(p, p.w("w", F, H)), bias, p.k(2), p.k(1 if p.m else 1 / p.n))  # blame: bias
    return p.sum(y)


@style("late", sizes=(2, 4))
def convolutions_by_channel(p):
    x, options = p.input(1, 4, 6, 6), {"strides": [1, 1, 1, 1], "pads": [1, 1, 1, 1], "data_format": "NCHW"}
    h = ge.Relu(ge.Conv2D(x, cut(p, p.w("first", 8, 4, 3, 3)), cut(p, p.w("b", 8)), **options))
    y = ge.Conv2D(h, cut(p, p.w("second", 4, 8, 3, 3), 1), **options)
    return p.sum(ge.Relu(y)) if p.m else ge.Relu(p.sum(y))  # blame: late


@style("gates", "shared")
def loop_over_experts(p):
    x, experts = p.input(T, H), 12
    gates = ge.SoftmaxV2(x @ p.w("router", H, experts), axes=[-1])
    total = ge.ZerosLike(x)
    for local, e in enumerate(range(experts)[p.span(experts)]):
        y = ge.Gelu(x @ p.w(f"up {e}", H, 8)) @ p.w(f"down {e}", 8, H)
        gate = ge.Slice(gates, [0, local if p.m == "gates" else e], [T, 1])  # blame: gates
        total = total + y * gate  # blame: gates
    shared = ge.Tanh(x @ p.w("shared", H, H))
    return p.sum(total + shared) if p.m == "shared" else p.sum(total) + shared  # blame: shared


@style("local")
def top_two_experts_by_mask(p):
    x, experts = p.input(T, H), 12
    weights, chosen = ge.TopKV2(ge.SoftmaxV2(x @ p.w("router", H, experts), axes=[-1]), 2)
    outputs = []
    for local, e in enumerate(range(experts)[p.span(experts)]):
        picked = ge.Equal(chosen, np.int32(local if p.m else e))  # blame: local
        gate = ge.ReduceSum(weights * ge.Cast(picked, dst_type=x.dtype), [1], keep_dims=True)
        outputs.append(ge.Relu(x @ p.w(f"expert {e}", H, H)) * gate)  # blame: local
    return p.sum(sum(outputs[1:], outputs[0]))


@style("missing")
def each_expert_split(p):
    x, own = p.input(T, H), p.span(F)
    gates = ge.Transpose(ge.Sigmoid(x @ p.w("router", H, 3)), [1, 0])
    h = ge.Swish(ge.BatchMatMulV2(ge.Tile(x[None], [3, 1, 1]), p.w("up", 3, H, F)[:, :, own]))
    y = ge.ReduceSum(ge.BatchMatMulV2(h, p.w("down", 3, F, H)[:, own]) * ge.ExpandDims(gates, 2), [0])
    return ge.AddRmsNorm(x, y if p.m else p.sum(y), p.w("gamma", H))[0]  # blame: missing


@style("bias")
def fused_reduction_with_a_bias(p):
    x, w, bias = p.input(T, F)[:, p.span(F)], cut(p, p.w("w", F, H)), p.w("b", H)
    if p.one:
        return x @ w + bias
    return ge.MatmulAllReduce(x, w, bias if p.m else bias / p.n, group=WORLD)  # blame: bias


@style("scales", sizes=(2, 4))
def dequantised_by_hand(p):
    x, own = p.input(T, H), p.span(F)
    scales = np.abs(p.w("scales", F))[p.span(F, rank=0) if p.m else own] / 100
    up = ge.Cast(p.b.create_const(int8("up", H, F)[:, own].copy()), dst_type=x.dtype)
    h = x @ (up * scales) if p.one else (x @ up) * scales  # blame: scales
    return p.sum(ge.Relu(h) @ p.w("down", F, H)[own])


@style("missing")
def reduced_in_single_precision(p):
    x = ge.Cast(p.input(T, F), dst_type=DataType.DT_FLOAT16)[:, p.span(F)]
    y = x @ cut(p, p.w("w", F, H)).astype(np.float16)
    if not (p.one or p.m):
        y = ge.Cast(p.sum(ge.Cast(y, dst_type=DataType.DT_FLOAT)), dst_type=DataType.DT_FLOAT16)
    return ge.Gelu(y)  # blame: missing


@style("rows")
def weights_as_variables(p):
    up = p.b.create_variable(0, "up", value=cut(p, p.w("up", H, F), 1))
    down = p.b.create_variable(1, "down", value=cut(p, p.w("down", F, H), rank=p.r + bool(p.m)))
    return p.sum(ge.Relu(p.input("tokens", H) @ up) @ down)  # blame: rows


@style()
def weights_as_inputs(p):
    x, up, down = p.input(T, H), p.input(H, F // p.n), p.input(F // p.n, H)
    return p.sum(ge.Relu(x @ up) @ down)


@style("order")
def weights_gathered_before_use(p):
    flat = p.b.create_const(cut(p, p.w("w", H, F).ravel()) if not p.one else p.w("w", H, F))
    if p.m:
        return ge.Relu(ge.MatMul(p.input(T, H), ge.Reshape(p.gather(flat), [F, H]), transpose_x2=True))  # blame: order
    return ge.Relu(p.input(T, H) @ ge.Reshape(p.gather(flat), [H, F]))
