"""Calls of each collective, checked against its definition in plain NumPy. Real ranks run this.

All ranks draw the same random numbers, so each knows the others' data, which differs from its own.
"""

import functools
import random

import ml_dtypes
import numpy as np

REDUCIBLE = [np.dtype(name) for name in ("float32", "float16", "int8", "int16", "int32", "int64", "float64")]
REDUCIBLE.append(np.dtype(ml_dtypes.bfloat16))
MOVABLE = [*REDUCIBLE, *map(np.dtype, ("bool", "uint8", "uint16", "complex64"))]
REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
REDUCING = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v")
MOVING = ("all_gather", "all_gather_v", "gather", "broadcast", "all_to_all", "all_to_all_v", "all_to_all_vc", "send")
_POOL = 100_003


@functools.cache
def _pool(dtype, exact):
    rng = np.random.default_rng(0)
    if exact or dtype.kind in "iub":
        return rng.integers(*((-2, 3) if exact else (-99, 99)), 2 * _POOL).astype(dtype)
    return rng.standard_normal(2 * _POOL).astype(dtype)


class Trials:
    """`exact` draws small whole numbers, whose reductions do not depend on the order."""

    def __init__(self, comm, exact=False):
        self.comm, self.rank, self.size, self.exact = comm, comm.rank, comm.size, exact
        self.random = random.Random(0)
        np.seterr(all="ignore")

    def run(self, kind, dtype, count, reduction="sum"):
        self.dtype, self.reduction = dtype, reduction
        actual, expected = getattr(self, kind)(count)
        case = kind, dtype, count, reduction
        assert (actual.dtype, actual.shape) == (dtype, expected.shape), case
        assert actual.tobytes() == expected.tobytes(), case

    def sweep(self, small, large):
        """Every kind with every dtype and reduction, and with every count, the large ones in two dtypes."""
        self.comm.barrier()
        for kind in (*REDUCING, *MOVING):
            for dtype in REDUCIBLE if kind in REDUCING else MOVABLE:
                for reduction in REDUCTIONS if kind in REDUCING else ["sum"]:
                    self.run(kind, dtype, 7, reduction)
            for count in (*small, *large):
                for dtype in REDUCIBLE[:2]:
                    self.run(kind, dtype, count)

    def data(self, count):
        start, pool = self.random.randrange(_POOL), _pool(self.dtype, self.exact)
        return pool[start : start + count] if count <= _POOL else np.resize(pool[start : start + _POOL], count)

    def each(self, count):
        return [self.data(count) for _ in range(self.size)]

    def reduced(self, arrays):
        wide = np.float32 if self.dtype.itemsize == 2 and self.dtype.kind not in "iu" else self.dtype
        return functools.reduce(REDUCTIONS[self.reduction], [x.astype(wide) for x in arrays]).astype(self.dtype)

    def counts(self, most):
        return [self.random.choice([0, most, self.random.randint(0, most)]) for _ in range(self.size)]

    def scattered(self, counts):
        """Displacements that put the blocks in reverse order with gaps, and the length that they take."""
        starts = [sum(counts[index + 1 :]) + self.size - index for index in range(self.size)]
        return starts, starts[0] + counts[0]

    def placed(self, blocks, starts, length):
        result = np.zeros((length, *blocks[0].shape[1:]), self.dtype)
        for start, block in zip(starts, blocks, strict=True):
            result[start : start + len(block)] = block
        return result

    def only_on(self, root, expected):
        return expected if self.rank == root else np.zeros_like(expected)

    def all_reduce(self, count):
        xs = self.each(count)
        if self.random.random() < 0.5:
            return self.comm.all_reduce(xs[self.rank], self.reduction), self.reduced(xs)
        x = xs[self.rank].copy()
        assert self.comm.all_reduce(x, self.reduction, out=x) is x
        return x, self.reduced(xs)

    def reduce(self, count):
        xs, root = self.each(count), self.random.randrange(self.size)
        return self.comm.reduce(xs[self.rank], root, self.reduction), self.only_on(root, self.reduced(xs))

    def reduce_scatter(self, count):
        xs = [x.reshape(self.size, count) for x in self.each(count * self.size)]
        expected = self.reduced([x[self.rank : self.rank + 1] for x in xs])
        return self.comm.reduce_scatter(xs[self.rank], self.reduction), expected

    def reduce_scatter_v(self, count):
        counts = self.counts(count)
        starts, rows = self.scattered(counts)
        xs = [x.reshape(rows, 2) for x in self.each(rows * 2)]
        expected = self.reduced([x[starts[self.rank] :][: counts[self.rank]] for x in xs])
        return self.comm.reduce_scatter_v(xs[self.rank], counts, starts, self.reduction), expected

    def all_gather(self, count):
        xs = [x.reshape(1, count) for x in self.each(count)]
        return self.comm.all_gather(xs[self.rank]), np.concatenate(xs)

    def all_gather_v(self, count):
        counts = self.counts(count)
        starts, rows = self.scattered(counts)
        xs = [self.data(own * 2).reshape(own, 2) for own in counts]
        return self.comm.all_gather_v(xs[self.rank], counts, starts), self.placed(xs, starts, rows)

    def gather(self, count):
        xs, root = self.each(count), self.random.randrange(self.size)
        return self.comm.gather(xs[self.rank], root), self.only_on(root, np.concatenate(xs))

    def broadcast(self, count):
        xs, root = self.each(count), self.random.randrange(self.size)
        return self.comm.broadcast(xs[self.rank], root), xs[root]

    def all_to_all(self, count):
        xs = [x.reshape(self.size, count) for x in self.each(count * self.size)]
        return self.comm.all_to_all(xs[self.rank]), np.stack([x[self.rank] for x in xs])

    def all_to_all_v(self, count):
        matrix = [self.counts(count) for _ in range(self.size)]
        layouts = [self.scattered(row) for row in matrix]
        xs = [self.data(length) for _, length in layouts]
        column = [row[self.rank] for row in matrix]
        blocks = [x[starts[self.rank] :][:n] for x, (starts, _), n in zip(xs, layouts, column, strict=True)]
        starts, length = self.scattered(column)
        actual = self.comm.all_to_all_v(xs[self.rank], matrix[self.rank], layouts[self.rank][0], column, starts)
        return actual, self.placed(blocks, starts, length)

    def all_to_all_vc(self, count):
        matrix = [self.counts(count) for _ in range(self.size)]
        xs = [self.data(sum(row)) for row in matrix]
        blocks = [x[sum(row[: self.rank]) :][: row[self.rank]] for x, row in zip(xs, matrix, strict=True)]
        return self.comm.all_to_all_vc(xs[self.rank], matrix), np.concatenate(blocks)

    def send(self, count):
        """Round the ring, from a random rank on."""
        xs, first = self.each(count), self.random.randrange(self.size)
        before, after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        if self.rank == first:
            self.comm.send(xs[self.rank], after, tag=count)
        received = self.comm.receive([count], self.dtype, before, tag=count)
        if self.rank != first:
            self.comm.send(xs[self.rank], after, tag=count)
        return received, xs[before]


class Recorder:
    """Stands in for a communicator and keeps its calls, so that checked trials can be repeated cheaply."""

    def __init__(self, comm):
        self.comm, self.rank, self.size, self.calls = comm, comm.rank, comm.size, []

    def __getattr__(self, name):
        def call(*arguments, **options):
            again = functools.partial(getattr(self.comm, name), *map(_kept, arguments), **options)
            again.keywords.pop("out", None)
            result = getattr(self.comm, name)(*arguments, **options)
            self.calls.append((again, None if result is None else result.tobytes()))
            return result

        return call

    def take(self):
        calls, self.calls = self.calls, []
        return calls


def _kept(value):
    if isinstance(value, list):
        return tuple(map(_kept, value))
    return value.copy() if isinstance(value, np.ndarray) else value
