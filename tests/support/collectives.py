"""Graphs with collectives and what NumPy says of them, for `simulate` and for real processes alike."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

import ge_builder
from ge_builder.error import PortabilityWarning
from ge_builder.es import all as ops
from tests.support.graphs import graph_of

WORLD = "hccl_world_group"
REDUCIBLE = [np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.int16, np.int32, np.int64]
MOVABLE = [*REDUCIBLE, np.float64, np.uint8, np.uint64, np.bool_]
UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class Case(NamedTuple):
    name: str
    function: Callable
    """From the rank and the graph's inputs to its outputs."""
    inputs: list
    """For each rank, its arrays."""
    expected: list

    def graph(self, rank):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PortabilityWarning)
            return graph_of(lambda *inputs: self.function(rank, *inputs), *self.inputs[rank])


def simulated(function, inputs, **options):
    """Each rank's outputs, as arrays, of `function(rank, *inputs)`."""
    graphs = [graph_of(lambda *xs, rank=rank: function(rank, *xs), *own) for rank, own in enumerate(inputs)]
    return [[y.numpy() for y in outputs] for outputs in ge_builder.simulate(graphs, inputs, **options)]


def assert_identical(actual, expected, what=""):
    """Ranks' lists of arrays, in dtype, shape and every bit."""
    describe = lambda ranks: [[(x.dtype, x.shape, x.tobytes()) for x in own] for own in ranks]  # noqa: E731
    assert describe(actual) == describe(expected), what


def reduced(arrays, reduction="sum"):
    dtype = arrays[0].dtype
    total = arrays[0].astype(np.float32 if dtype.name in ("float16", "bfloat16") else dtype)
    for array in arrays[1:]:
        total = UFUNCS[reduction](total, array.astype(total.dtype))
    return np.asarray(total).astype(dtype)


def cases(size):
    rng = np.random.default_rng(size)

    def data(shape, dtype=np.float32):
        if dtype is np.bool_:
            return [rng.random(shape) < 0.5 for _ in range(size)]
        scale = 40 if np.dtype(dtype).kind in "iu" else 2
        return [
            np.asarray(rng.standard_normal(shape) * scale).astype(np.int64 if scale > 2 else float).astype(dtype)
            for _ in range(size)
        ]

    for dtype in REDUCIBLE:
        yield _reducing(size, data((2 * size, 5), dtype))
    for dtype in MOVABLE:
        yield _moving(size, data((size, 3), dtype))
    yield _reducing(size, data((0, 5)), "empty ")
    yield _moving(size, data((0, 3)), "empty ")
    yield _reducing(size, data((size, 70_001)), "large ")
    for fed in (False, True):
        yield _rows(size, data((2 * size + 3, 2)), fed)
        yield _pairs(size, data((3 * size + 1,), np.int32), rng.integers(0, 4, (size, size)), fed)
    yield _ring(size, data((2, 3), np.float16))
    yield _control_flow(size, data((4,)))
    yield _merged(size, data((size, 2)), data((2 * size, 3)), rng.integers(0, 3, (2, size, size)))
    for dtype in (np.float16, ml_dtypes.bfloat16):
        yield _with_matmuls(size, rng, dtype)


def _reducing(size, xs, label=""):
    root = size - 1

    def function(rank, x):
        return [
            [
                ops.HcomAllReduce(x, reduction=reduction, group=WORLD),
                ops.HcomReduce(x, root_rank=root, reduction=reduction, group=WORLD),
                ops.HcomReduceScatter(x, reduction=reduction, group=WORLD, rank_size=size),
            ]
            for reduction in UFUNCS
        ]

    totals = [reduced(xs, reduction) for reduction in UFUNCS]
    expected = [
        [y for t in totals for y in (t, t if rank == root else np.zeros_like(t), np.split(t, size)[rank])]
        for rank in range(size)
    ]
    return Case(f"{label}reductions of {xs[0].dtype}", function, [[x] for x in xs], expected)


def _moving(size, xs, label=""):
    root = size // 2

    def function(rank, x):
        joined = ops.HcomAllGather(x, rank_size=size, group=WORLD)
        return [
            joined,
            ops.HcomGather(x, root_rank=root, rank_size=size, group=WORLD),
            ops.HcomBroadcast([x, joined], 2, root_rank=root, group=WORLD),
            ops.HcomAllToAll(x, group=WORLD),
        ]

    whole = np.concatenate(xs)
    swapped = [np.concatenate([np.split(x, size)[rank] for x in xs]) for rank in range(size)]
    expected = [
        [whole, whole if rank == root else np.zeros_like(whole), xs[root], whole, swapped[rank]] for rank in range(size)
    ]
    return Case(f"{label}moves of {xs[0].dtype}", function, [[x] for x in xs], expected)


def _with_counts(name, function, xs, counts, expected, fed):
    """The counts are inputs of the graph, or else constants."""
    if fed:
        return Case(f"{name}, counts fed", function, [[x, *own] for x, own in zip(xs, counts, strict=True)], expected)
    constant = lambda rank, x: function(rank, x, *counts[rank])  # noqa: E731
    return Case(f"{name}, counts constant", constant, [[x] for x in xs], expected)


def _rows(size, xs, fed):
    counts = np.array([(rank + 2) % 3 for rank in range(size)])
    starts = 2 * np.arange(size)[::-1] + 1

    def function(rank, x, own, counts, starts):
        return [
            ops.HcomAllGatherV(x, own, counts, group=WORLD),
            ops.HcomAllGatherV(x, own, counts, starts, group=WORLD),
            ops.HcomReduceScatterV(x, own, counts, reduction="sum", group=WORLD),
            ops.HcomReduceScatterV(x, own, counts, starts, reduction="max", group=WORLD),
        ]

    spread = np.zeros(((starts + counts).max(), 2), np.float32)
    for x, start, count in zip(xs, starts, counts, strict=True):
        spread[start : start + count] = x[:count]
    packed = np.concatenate([x[:count] for x, count in zip(xs, counts, strict=True)])
    sums = np.split(reduced(xs), counts.cumsum())
    expected = [[packed, spread, sums[r], reduced(xs, "max")[starts[r] :][: counts[r]]] for r in range(size)]
    return _with_counts(
        "uneven rows", function, xs, [[counts[[r]], counts, starts] for r in range(size)], expected, fed
    )


def _exchanged(xs, matrix, rank):
    return np.concatenate([np.split(x.ravel(), row.cumsum())[rank] for x, row in zip(xs, matrix, strict=True)])


def _pairs(size, xs, matrix, fed):
    starts = 3 * np.arange(size)

    def function(rank, x, matrix, sent, received, starts):
        return [
            ops.HcomAllToAllVC(x, matrix, rank=rank, group=WORLD),
            ops.HcomAllToAllV(x, sent, starts, received, starts, group=WORLD),
        ]

    expected = []
    for rank in range(size):
        spread = np.zeros((starts + matrix[:, rank]).max(), np.int32)
        for x, start, count in zip(xs, starts, matrix[:, rank], strict=True):
            spread[start : start + count] = x[starts[rank] :][:count]
        expected.append([_exchanged(xs, matrix, rank), spread])
    counts = [[matrix, matrix[rank], matrix[:, rank], starts] for rank in range(size)]
    return _with_counts("uneven pairs", function, xs, counts, expected, fed)


def send(x, dest, tag=0, group=WORLD):
    return ops.HcomSend(x, group=group, sr_tag=tag, dest_rank=dest)


def receive(like, source, tag=0, group=WORLD):
    builder = like.get_owner_builder()
    return ops.HcomReceive(builder, group=group, sr_tag=tag, src_rank=source, shape=like.shape, dtype=like.dtype)


def after(x, *others):
    y = ops.Identity(x)
    x.get_owner_builder().add_control_dependency(y, list(others))
    return y


def _ring(size, xs):
    def function(rank, x):
        if size == 1:
            return ops.Identity(x)
        if rank:
            y = receive(x, rank - 1, 7)
            return after(y, send(x, (rank + 1) % size, 7))
        sent = send(x, 1, 7)
        return after(receive(x, size - 1, 7), sent)

    return Case("a ring of sends", function, [[x] for x in xs], [[xs[rank - 1]] for rank in range(size)])


def subgraph(name, function, *likes):
    return graph_of(function, *likes, name=name)


def all_reduce(x, reduction="sum", group=WORLD, **attrs):
    return ops.HcomAllReduce(x, reduction=reduction, group=group, **attrs)


def branch(cond, x, then, otherwise):
    """If, with branches that are functions of `x`."""
    like = np.zeros(x.shape, np.float32)
    return ops.If(
        cond,
        [x],
        1,
        subgraph(f"then_{cond.name}{x.name}", then, like),
        subgraph(f"else_{cond.name}{x.name}", otherwise, like),
    )[0]


def loop(passes, x, body):
    """While, whose `body` is a function of `x`."""
    likes = np.int32(0), np.zeros(x.shape, np.float32)
    one = np.int32(1)
    test = subgraph("test", lambda n, x: ops.GreaterEqual(n, one), *likes)
    return ops.While([passes, x], 2, test, subgraph("body", lambda n, x: [n - one, body(x)], *likes))[1]


def _control_flow(size, xs):
    def function(rank, x, yes, no, passes):
        chosen = [branch(cond, x, all_reduce, lambda x: all_reduce(x, "max")) for cond in (yes, no)]
        return [*chosen, loop(passes, x, lambda x: all_reduce(x) + all_reduce(x + float(rank)))]

    state = xs
    for _ in range(3):
        state = [reduced(state) + reduced([x + np.float32(rank) for rank, x in enumerate(state)])] * size
    inputs = [[x, np.bool_(True), np.bool_(False), np.int32(3)] for x in xs]
    return Case("If and While", function, inputs, [[reduced(xs), reduced(xs, "max"), state[0]]] * size)


def _merged(size, xs, ys, matrices):
    together = {"group": WORLD, "fusion": 2, "fusion_id": 5}

    def function(rank, *pair):
        return [
            [ops.HcomAllReduce(x, reduction="sum", **together) for x in pair],
            [ops.HcomAllGather(x, rank_size=size, **together) for x in pair],
            [ops.HcomReduceScatter(x, reduction="min", rank_size=size, **together) for x in pair],
            [ops.HcomBroadcast(list(x), root_rank=0, **together) for x in (pair, pair[:1])],
            [ops.HcomReduce(x, reduction="sum", root_rank=0, **together) for x in pair],
            [ops.HcomAllToAllVC(x, matrix, rank=rank, **together) for x, matrix in zip(pair, matrices, strict=True)],
        ]

    expected = [
        [
            *(reduced(all) for all in (xs, ys)),
            *(np.concatenate(all) for all in (xs, ys)),
            *(np.split(reduced(all, "min"), size)[rank] for all in (xs, ys)),
            *(xs[0], ys[0], xs[0]),
            *(np.zeros_like(all[0]) if rank else reduced(all) for all in (xs, ys)),
            *(_exchanged(all, matrix, rank) for all, matrix in zip((xs, ys), matrices, strict=True)),
        ]
        for rank in range(size)
    ]
    return Case("every merged kind", function, [list(pair) for pair in zip(xs, ys, strict=True)], expected)


def _with_matmuls(size, rng, dtype):
    """Small whole numbers, so that a product is exact in any order of summation."""
    shapes = [(2 * size, 256), (256, 5), (5,)]
    inputs = [[rng.integers(-3, 4, shape).astype(dtype) for shape in shapes] for _ in range(size)]

    def function(rank, *operands):
        return [
            ops.MatmulAllReduce(*operands, group=WORLD),
            ops.MatmulReduceScatter(*operands, group=WORLD, rank_size=size),
            *ops.AllGatherMatmul(*operands, group=WORLD, rank_size=size),
        ]

    def product(x, weight, bias):
        return (x.astype(float) @ weight.astype(float) + bias.astype(float)).astype(dtype)

    total, joined = reduced([product(*own) for own in inputs]), np.concatenate([own[0] for own in inputs])
    expected = [
        [total, rows, product(joined, *own[1:]), joined]
        for rows, own in zip(np.split(total, size), inputs, strict=True)
    ]
    return Case(f"matmuls of {np.dtype(dtype)}", function, inputs, expected)
