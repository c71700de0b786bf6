"""Seeded random graphs, partitioned in every way, give what one rank gives."""

import contextlib
import math

import numpy as np
import pytest

import ge_builder
from ge_builder.error import OperatorError, ShardingError
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.ir import sizes
from tests.support.partitioned import Builder, assert_like_one_rank, collectives

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
OPTIONS = [{}, {}, {"sequence": True}, {"data": 2}, {"pipeline": 2}, {"fused": True}]


def remembered(b, name, x):
    """A product with the `x` of the run before, where the sizes are fixed."""
    if -1 in x.shape:
        return x
    before = ge.Tanh(state := b.weight(name, *x.shape))
    ge.Assign(state, x)
    return b.linear(name + "a", before, 12)


def grow(b, values):
    """Add one operator on a recent value."""
    rng = b.rng
    x = values[-1 - min(int(rng.exponential(1.0)), len(values) - 1)]
    shape, name = list(x.shape), f"w{b.count}"
    width, axis, parts = shape[-1], int(rng.integers(len(shape))), int(rng.choice([2, 3, 4]))
    alike = [y for y in values if y is not x and sizes.same_shape(y._value.type.shape, x._value.type.shape)] or [x]
    other = alike[rng.integers(len(alike))]
    moves = [
        *[lambda: b.linear(name, x, int(rng.choice([7, 12, 24, 36])), bias=rng.random() < 0.5)] * 6,
        lambda: b.linear(name, ge.Tanh(b.linear(name + "a", x, 24)), width) + x,
        lambda: ge.Tanh(b.linear(name, ge.Tanh(b.linear(name + "a", x, 2)), width)) * b.linear(name + "b", x, width),
        lambda: remembered(b, name, x),
        lambda: x + other,
        lambda: x - other,
        lambda: x * ge.Sigmoid(other),
        lambda: x * b.weight(name, width),
        lambda: ge.Tanh(x),
        lambda: ge.SwiGlu(x),
        lambda: b.norm(name, x),
        lambda: ge.SoftmaxV2(x, axes=[axis]),
        lambda: ge.Cumsum(x, axis),
        lambda: ge.ReduceSum(x, [axis], keep_dims=True) + x,
        lambda: ge.ReduceMean(x, [axis], keep_dims=True) * x,
        lambda: ge.ReduceMean(x, [axis]),
        lambda: x - ge.ReduceMax(x, [axis], keep_dims=True),
        lambda: ge.Reshape(x, [*[0] * (len(shape) - 1), parts, -1]),
        lambda: ge.Reshape(x, [*[0] * (len(shape) - 2), -1]),
        lambda: ge.Reshape(x, [-1, width]),
        lambda: ge.Reshape(ge.Tanh(ge.Reshape(x, [-1, math.gcd(width, 2 * parts)])), ge.Shape(x)),
        lambda: ge.Transpose(x, rng.permutation(len(shape)).tolist()),
        lambda: ge.ConcatV2([x, other], axis),
        lambda: ge.Split(-1, x, num_split=parts)[1],
        lambda: x[..., 1:-2],
        lambda: ge.Tile(x, [1 + (k == axis) for k in range(len(shape))]),
        lambda: ge.BatchMatMul(ge.Tanh(ge.BatchMatMul(x, other, adj_x2=True)), other),
        lambda: x / ge.Cast(ge.Shape(x)[axis], dst_type=DataType.DT_FLOAT),
    ]
    with contextlib.suppress(OperatorError):
        y = moves[rng.integers(len(moves))]()
        if 2 <= len(y.shape) <= 5 and y.shape[-1] > 0 and 0 not in y.shape and abs(np.prod(y.shape)) < 20000:
            values.append(y)


def random_graph(seed):
    b = Builder("random", seed)
    shape = [[4, 6, 12], ["batch", 6, 12], [2, "tokens", 12], ["batch", "tokens", 12]][seed % 4]
    values = [b.create_input(0, data_type=DataType.DT_FLOAT, shape=shape)]
    for _ in range(16):
        grow(b, values)
    x = b.rng.normal(size=[{"batch": 3, "tokens": 5}.get(size, size) for size in shape]).astype(np.float32)
    return b.build_and_reset([values[-1], values[len(values) // 2]]), x


@pytest.mark.parametrize("first", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(24, 144, 24))])
def test_random_graphs_give_one_ranks_results(first):
    communicating = 0
    for seed in range(first, first + 24):
        graph, x = random_graph(seed)
        options = OPTIONS[seed // 4 % len(OPTIONS)]
        count = (2, 3, 5)[seed % 3] * options.get("data", options.get("pipeline", 1))
        try:
            with contextlib.suppress(ShardingError):
                ranks = ge_builder.partition(graph, count, **options)
                assert_like_one_rank(graph, ranks, [x], [-x])
                communicating += bool(collectives(ranks[0])) and "Collectives" in str(ranks)
        except Exception as error:
            error.add_note(f"seed {seed}, {count} ranks, {options}")
            raise
    assert communicating >= 16
