"""Random graphs give PyTorch's values, with the types that were inferred while building."""

import warnings

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ge_builder.error import PortabilityWarning
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType, Tensor
from tests.support.graphs import run

DTYPES = {
    torch.float32: DataType.DT_FLOAT,
    torch.float16: DataType.DT_FLOAT16,
    torch.bfloat16: DataType.DT_BF16,
    torch.float64: DataType.DT_DOUBLE,
    torch.int32: DataType.DT_INT32,
    torch.int64: DataType.DT_INT64,
}
BINARY = [
    (ge.Add, torch.add),
    (ge.Sub, torch.sub),
    (ge.Mul, torch.mul),
    (ge.Maximum, torch.maximum),
    (lambda a, b: ge.SelectV2(ge.Less(a, b), b, -a), lambda a, b: torch.where(a < b, b, -a)),
    (lambda a, b: ge.FloorMod(a, ge.Abs(b) + ge.OnesLike(b)), lambda a, b: a % (b.abs() + 1)),
    (lambda a, b: ge.Pack([a, ge.ZerosLike(a)], axis=-1), lambda a, b: torch.stack([a, torch.zeros_like(a)], -1)),
]
ALONG_AN_AXIS = [
    (lambda x, k: ge.ReduceSum(x, [k]), lambda t, k: t.double().sum(k).to(t.dtype)),
    (lambda x, k: ge.ReduceMin(x, [k], keep_dims=True), lambda t, k: t.amin(k, keepdim=True)),
    (lambda x, k: ge.ArgMaxV2(x, k), lambda t, k: t.argmax(k)),
    (lambda x, k: ge.Cumsum(x, k), lambda t, k: t.double().cumsum(k).to(t.dtype)),
    (lambda x, k: ge.TopKV2(x, 1, dim=k).values, lambda t, k: t.topk(1, k).values),
    (lambda x, k: ge.ConcatV2([x, -x], k), lambda t, k: torch.cat([t, -t], k)),
    (
        lambda x, k: ge.GatherV2(x, [0, -1, 0], k, negative_index_support=True),
        lambda t, k: t.index_select(k, torch.tensor([0, t.shape[k] - 1, 0])),
    ),
    (lambda x, k: ge.SplitV(x, [1, -1], k)[0], lambda t, k: t.narrow(k, 0, 1)),
    (lambda x, k: x[(slice(None),) * k + (slice(None, None, -1),)], lambda t, k: t.flip(k)),
    (lambda x, k: ge.Reshape(x, ge.ConcatV2([ge.Shape(x)[:k], [-1]], 0)), lambda t, k: t.flatten(k)),
    (
        lambda x, k: ge.Transpose(x, np.roll(np.arange(len(x.shape)), k)),
        lambda t, k: t.permute(np.roll(range(t.ndim), k).tolist()),
    ),
    (lambda x, k: ge.Tile(ge.ExpandDims(x, k), [2]), lambda t, k: t.unsqueeze(k).tile(2)),
]


def step(draw, pool):
    """One more (holder, tensor). Values stay small multiples of 1/4, so every result is exact, or rounded once."""
    x, t = draw(st.sampled_from(pool))
    kind = draw(st.sampled_from(["cast", "binary", "binary", "axis", "axis", "axis"]))
    if kind == "cast":
        dtype = draw(st.sampled_from(list(DTYPES)))
        return ge.Cast(x, dst_type=DTYPES[dtype]), t.to(dtype)
    if kind == "axis" and t.ndim:
        (ours, theirs), axis = draw(st.sampled_from(ALONG_AN_AXIS)), draw(st.integers(0, t.ndim - 1))
        return ours(x, axis), theirs(t, axis)
    y, u = draw(st.sampled_from([pair for pair in pool if _broadcast(t, pair[1])]))
    ours, theirs = draw(st.sampled_from(BINARY[:4] if t.dtype != u.dtype else BINARY))
    common = torch.promote_types(t.dtype, u.dtype)
    return ours(x, y), theirs(t.to(common), u.to(common))


def _broadcast(t, u):
    return all(a == b or 1 in (a, b) for a, b in zip(t.shape[::-1], u.shape[::-1], strict=False))


@settings(max_examples=120)
@given(st.data(), st.integers(0, 999))
def test_values_and_types(data, seed):
    rng, builder, open_sizes = np.random.default_rng(seed), GraphBuilder(), seed % 2
    feeds = [(rng.integers(-20, 21, shape) / 4).astype(np.float32) for shape in [(2, 3, 4), (3, 1), (4,), ()]]
    pool = [
        (
            builder.create_input(k, data_type=DataType.DT_FLOAT, shape=[-1] * x.ndim if open_sizes else x.shape),
            torch.from_numpy(np.asarray(x)),
        )
        for k, x in enumerate(feeds)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PortabilityWarning)
        for _ in range(data.draw(st.integers(8, 20))):
            x, t = step(data.draw, pool[-6:])
            exact = t.double()
            if t.numel() < 500 and t.ndim < 6 and exact.abs().max() < 1000 and (exact * 64 % 1 == 0).all():
                pool.append((x, t))
        wanted = [pair for pair in pool[:-1] if rng.random() < 0.4] + pool[-1:]
        outputs = run(builder.build_and_reset([x for x, _ in wanted]), *map(np.asarray, feeds))
    for (x, t), output in zip(wanted, outputs, strict=True):
        assert x.dtype is DTYPES[t.dtype] is Tensor.from_numpy(output).data_type
        assert all(size == real or (open_sizes and size == -1) for size, real in zip(x.shape, t.shape, strict=True))
        np.testing.assert_array_equal(output.astype(np.float64), t.double().numpy(), strict=True)
