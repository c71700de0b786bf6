"""What a sharding is written with: a rank, the sizes, and the table of shardings."""

import zlib

import numpy as np

from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge

WORLD = "hccl_world_group"
T, H, F, V, HEADS, D = 12, 24, 48, 50, 12, 4
GRID = {"tp0": [0, 1], "tp1": [2, 3], "dp0": [0, 2], "dp1": [1, 3]}
SHARDINGS = {}


class Rank:
    def __init__(self, rank, size, m="", dtype=np.float32):
        self.r, self.n, self.m, self.dtype = rank, size, m if size > 1 else "", dtype
        self.b = GraphBuilder(f"rank{rank}")
        self.one = size == 1
        self._inputs = 0

    def input(self, *shape, dtype=None):
        self._inputs += 1
        return self.b.create_input(self._inputs - 1, data_type=dtype or self.dtype, shape=list(shape))

    def w(self, name, *shape):
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return (rng.standard_normal(shape) / np.sqrt(shape[0] if len(shape) > 1 else 1)).astype(self.dtype)

    def k(self, number):
        return self.dtype(number)

    def span(self, size, unit=1, rank=None):
        edges = [size // self.n * k + min(k, size % self.n) for k in range(self.n + 1)]
        rank = self.r if rank is None else rank % self.n
        return slice(edges[rank] * unit, edges[rank + 1] * unit)

    def sum(self, x, reduction="sum", group=WORLD):
        return x if self.one else ge.HcomAllReduce(x, reduction=reduction, group=group)

    def gather(self, x):
        return x if self.one else ge.HcomAllGather(x, rank_size=self.n, group=WORLD)

    def scatter(self, x):
        return x if self.one else ge.HcomReduceScatter(x, reduction="sum", rank_size=self.n, group=WORLD)


def sharding(*mistakes, sizes=(2, 3, 4), **options):
    """`mistakes` are "name: kind". `options` go to `prove`; a function of the size stands for its value."""

    def register(function):
        SHARDINGS[function.__name__] = function, dict(x.split(": ") for x in mistakes), sizes, options
        return function

    return register


def graphs(name, size, mistake="", dtype=np.float32):
    """The one-rank graph, the ranks' graphs and the options."""
    function, _, _, options = SHARDINGS[name]

    def build(rank, size):
        p = Rank(rank, size, mistake, dtype)
        outputs = function(p)
        return p.b.build_and_reset(outputs if isinstance(outputs, list) else [outputs])

    return (
        build(0, 1),
        [build(r, size) for r in range(size)],
        {k: x(size) if callable(x) else x for k, x in options.items()},
    )


def int8(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(-127, 128, shape, np.int8)
