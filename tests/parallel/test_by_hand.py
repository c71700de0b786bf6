"""Parts of weights, collectives, norms and partial rotary in attention, and experts, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import GeError
from ge_builder.es import all as ge
from ge_builder.parallel import Linear, PagedKvCache
from tests.support.layers import assert_all_close, assert_proved, builder_of, on_ranks

T = torch.from_numpy
in_float32 = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


@pytest.mark.parametrize(("axis", "unit"), [(0, 1), (1, 2), (-1, 1)])
def test_a_part_along_any_axis_and_back(normal, axis, unit):
    x, weight = normal(1), normal(4, 10, 6)
    parts = np.array_split(np.arange(weight.shape[axis]).reshape(-1, unit), 3)
    for own, part in zip(on_ranks(3, lambda tp, x: tp.sharded("w", weight, axis, unit=unit), x), parts, strict=True):
        np.testing.assert_array_equal(own, weight.take(part.ravel(), axis))

    def layer(tp, x):
        return tp.all_gather(x * tp.sharded("w", weight, axis, unit=unit), axis, size=weight.shape[axis], unit=unit)

    assert_all_close(on_ranks(3, layer, x), x * weight)
    assert_proved(3, layer, x)


@pytest.mark.parametrize("open_axis", [None, 1])
def test_each_collective(normal, open_axis):
    x = normal(6, 7, 3)
    terms = [x * (rank + 1) for rank in range(3)]
    for call, expected in [
        (lambda tp, x: tp.all_reduce(x), [x * 6] * 3),
        (lambda tp, x: tp.all_reduce(x, "min"), [np.min(terms, 0)] * 3),
        (lambda tp, x: tp.all_gather(x, -1), [np.concatenate(terms, -1)] * 3),
        (lambda tp, x: tp.reduce_scatter(x, 1), np.array_split(x * 6, 3, 1)),
        (lambda tp, x: tp.broadcast(x, 1), [terms[1]] * 3),
        (lambda tp, x: tp.all_to_all(x, 0, 2), np.split(np.concatenate(terms, 2), 3)),
        (
            lambda tp, x: tp.all_gather(tp.split(x, 1), 1, size=ge.Shape(x, dtype=np.int64)[1]),
            [x * np.array([1, 1, 1, 2, 2, 3, 3])[:, None]] * 3,
        ),
    ]:
        results = on_ranks(3, lambda tp, x, call=call: call(tp, x * (tp.rank + 1.0)), x, open_axis=open_axis)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, atol=1e-6)


def test_a_sharding_by_hand_is_proved(normal):
    x, weight = normal(6, 9), normal(9, 3)

    def layer(tp, x):
        rows = tp.reduce_scatter(tp.all_to_all(tp.split(tp.broadcast(x)), 1, 0) @ tp.sharded("w", weight))
        return tp.all_gather(ge.Relu(rows))

    assert_all_close(on_ranks(3, layer, x), np.maximum(x @ weight, 0))
    assert_proved(3, layer, x)


@in_float32
@pytest.mark.parametrize(("across", "width"), [(False, 8), (True, 4), (None, 2)])
@pytest.mark.parametrize("world_size", [2, 3])
def test_norms_of_queries_and_keys_and_partial_rotary(normal, across, width, world_size):
    x, rotary = normal(2, 5, 10) * 4, [normal(1, 1, 5, width), normal(1, 1, 5, width)]
    weights = [normal(48, 10), normal(16, 10), normal(16, 10), normal(10, 48)]
    gammas = [normal(n if across else 8) + 1 for n in (48, 16)]
    norms = [ge.Tanh] * 2 if across is None else gammas

    def layer(tp, x, *rotary):
        options = {"query_norm": norms[0], "key_norm": norms[1], "norm_epsilon": 0.1}
        return tp.attention("attn", x, *weights, heads=6, kv_heads=2, rotary=rotary, **options)

    def heads(weight, gamma=None):
        y = F.linear(T(x), T(weight))
        if gamma is not None:
            y = (
                y.tanh()
                if across is None
                else F.rms_norm(y.unflatten(-1, (-1, len(gamma))), gamma.shape, T(gamma), 0.1)
            )
        y = y.reshape(2, 5, -1, 8).transpose(1, 2)
        a, b, kept = y.split([width // 2, width // 2, 8 - width], -1)
        rotated = torch.cat([a, b], -1) * T(rotary[0]) + torch.cat([-b, a], -1) * T(rotary[1])
        return y if gamma is None else torch.cat([rotated, kept], -1)

    y = F.scaled_dot_product_attention(*map(heads, weights, [*gammas, None]), is_causal=True, enable_gqa=True)
    assert_all_close(on_ranks(world_size, layer, x, *rotary), F.linear(y.transpose(1, 2).flatten(2), T(weights[3])))
    assert_proved(world_size, layer, x, *rotary)


@pytest.mark.parametrize(
    ("routing", "options"), [("normalized", {"open_axis": 1}), ("plain", {"sequence_parallel": True}), ("own", {})]
)
def test_a_mixture_of_experts_with_biases_and_a_shared_one(normal, routing, options):
    x, router = normal(2, 5, 10) * 4, normal(4, 10)
    experts = [[Linear(normal(*shape), normal(shape[0])) for shape in ((7, 10), (7, 10), (10, 7))] for _ in range(5)]
    gate, up, down = map(list, zip(*experts[:4], strict=True))
    down = Linear(*map(np.stack, zip(*down, strict=True)))

    def layer(tp, x):
        def own(rows):
            return ge.TopKV2(ge.Sigmoid(ge.MatMul(rows, tp.replicated("router", router), transpose_x2=True)), 2)

        how = {"router": own} if routing == "own" else {"router": router, "top_k": 2, "normalize": routing != "plain"}
        return tp.gather_tokens(
            tp.moe("moe", tp.split_tokens(x), gate=gate, up=up, down=down, shared=experts[4], **how)
        )

    def mlp(gate, up, down):
        return F.linear(F.silu(F.linear(T(x), *map(T, gate))) * F.linear(T(x), *map(T, up)), *map(T, down))

    logits = T(x @ router.T)
    weights, chosen = (logits.sigmoid() if routing == "own" else logits.softmax(-1)).topk(2)
    weights = weights / weights.sum(-1, keepdim=True) if routing == "normalized" else weights
    dense = torch.zeros(2, 5, 4).scatter(-1, chosen, weights)
    expected = mlp(*experts[4]) + sum(dense[..., k, None] * mlp(*experts[k]) for k in range(4))
    assert_all_close(on_ranks(3, layer, x, **options), expected)
    assert_proved(3, layer, x, **options)


W = np.ones((4, 4), np.float16)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda tp, x: tp.sharded("w", W, 2), "w: there is no axis 2 in a tensor of 2 axes"),
        (lambda tp, x: tp.sharded("w", W, unit=3), "4 items, which are no whole units of 3"),
        (lambda tp, x: tp.sharded("w", W, unit=4), "1 units of 4 can't be split over 2 ranks"),
        (lambda tp, x: tp.all_gather(x, size=9), "rank 0's part of 9 is 5, not 3"),
        (lambda tp, x: tp.all_reduce(x, "mean"), "one of sum, max, min, prod"),
        (lambda tp, x: tp.all_to_all(x), "2 ranks don't divide the 3 items"),
        (lambda tp, x: tp.broadcast(x, 2), "the root 2 is not one of 2 ranks"),
        (lambda tp, x: tp.attention("a", x, W, W, W, W, heads=2, key_norm=W[0, :3]), r"key_norm must be \[2\].*\[4\]"),
        (lambda tp, x: tp.moe("m", x, W, W, W, W, top_k=1), r"must be \[experts, outputs, inputs\]"),
        (lambda tp, x: tp.moe("m", x, W, [W] * 4, [W] * 4, [W] * 3, top_k=1), r"\[4, 4, 3\] experts"),
        (lambda tp, x: tp.moe("m", x, W, *[[W] * 3] * 3, top_k=1), "the router scores 4 experts, but there are 3"),
        (lambda tp, x: tp.moe("m", x, W, *[[W] * 4] * 3, top_k=5), "top_k must be from 1 to .* 4, not 5"),
        (lambda tp, x: PagedKvCache(4, 16, x, x), r"block_table must be declared int32 \[batch, blocks\]"),
    ],
)
def test_a_slip_is_named(layer, message):
    with pytest.raises(GeError, match=message):
        builder_of(layer, np.ones((3, 4), np.float16))(0, 2)
