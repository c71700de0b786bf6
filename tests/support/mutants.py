"""Random shardings, damaged at random, and their verdicts held against a float64 simulation.

    python -m tests.support.mutants FIRST_SEED COUNT

The oracle is `simulate`, which shares no code with the proof's own runs but the operators' kernels.
"""

import sys
import warnings
from collections import Counter

import numpy as np

import ge_builder
from ge_builder.error import GeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.ops.registry import operators

WORLD = "hccl_world_group"
ACTIVATIONS = [ge.Tanh, ge.Sigmoid, ge.Relu, ge.Gelu, ge.Swish, ge.Square]


class Program:
    """One rank's graph. Every rank draws the same layers from the seed; `damage` is the number of the site to break."""

    def __init__(self, seed, rank, size, damage=None, victim=None):
        self.draw, self.r, self.n, self.one = np.random.default_rng(seed), rank, size, size == 1
        self.b, self.sites, self.done = GraphBuilder(), 0, None
        self._damage = None if self.one else damage
        self._hit = victim in (None, rank)
        self.T, self.H = self.pick(1, 2, 5, 12), self.pick(4, 6, 12)
        self.V = self.pick(7, 12)
        self.embeds = self.pick(False, False, True)

    def pick(self, *options):
        return options[self.draw.integers(len(options))]

    def w(self, *shape):
        return self.draw.standard_normal(shape) / np.sqrt(shape[0] if len(shape) > 1 else 1)

    def c(self, array):
        return self.b.create_const(np.array(array, np.float64))

    def broken(self, what, alone=False):
        """Whether this site is the damaged one. With `alone`, the damage may be on one rank only."""
        self.sites += 1
        if self.sites - 1 != self._damage:
            return False
        self.done = what
        return self._hit or not alone

    def span(self, size, unit=1):
        edges = [size // self.n * k + min(k, size % self.n) for k in range(self.n + 1)]
        start, stop = edges[self.r], edges[self.r + 1]
        if self.broken("the first rank's range", alone=True):
            start, stop = 0, stop - start
        if self.broken("a range moved by one", alone=True):
            start, stop = (start + 1, stop + 1) if stop < size else (start - 1, stop - 1)
        return slice(start * unit, stop * unit)

    def reduce(self, x, reduction="sum"):
        steps = [(reduction, 1)]
        if self.broken("no reduction"):
            steps = []
        if self.broken("a reduction twice"):
            steps *= 2
        if self.broken("another reduction"):
            steps = [("min" if reduction == "max" else "max", 1)]
        if self.broken("a mean for a sum"):
            steps = [(reduction, 1 / self.n)]
        if self.broken("a nonlinear operator first"):
            x = ge.Tanh(x)
        if self.broken("one rank's part scaled", alone=True):
            x = x * self.c(1.05)
        for kind, scale in () if self.one else steps:
            x = ge.HcomAllReduce(x, reduction=kind, group=WORLD)
            x = x if scale == 1 else x * self.c(scale)
        return x

    def gather_columns(self, y, width):
        wrong = self.broken("no transpose after a gather")
        if self.one:
            return y
        y = ge.Reshape(ge.HcomAllGather(y, rank_size=self.n, group=WORLD), [self.n, self.T, -1])
        return ge.Reshape(y if wrong else ge.Transpose(y, [1, 0, 2]), [self.T, width])

    def product(self, x, weight):
        style = self.pick("plain", "transposed", "scaled")
        if self.one or style == "plain":
            return x @ self.c(weight)
        if style == "transposed":
            return ge.MatMul(x, self.c(weight.T), transpose_x2=True)
        return x @ self.c(weight * 3) / self.c(3)

    def row_product(self, h, weight, rows):
        """The sum over the ranks of h @ weight[rows], plus a bias."""
        y, bias, style = self.product(h, weight[rows]), self.w(weight.shape[1]), self.pick("after", "first", "shared")
        if self.broken("a bias on every rank"):
            return self.reduce(y + self.c(bias))
        if self.one or style == "after":
            y = self.reduce(y)
            return y if self.broken("no bias", alone=True) else y + self.c(bias)
        self.sites += 1
        if style == "shared":
            return self.reduce(y + self.c(bias / self.n))
        return self.reduce(y + self.c(bias) if self.r == 0 else y)

    def mlp(self, x):
        width, act = self.pick(4, 7, 12), self.pick(*ACTIVATIONS)
        h = self.product(x, self.w(self.H, width)[:, self.span(width)]) + self.c(self.w(width)[self.span(width)])
        return x + self.row_product(act(h), self.w(width, self.H), self.span(width))

    def gated(self, x):
        width = self.pick(4, 12)
        w, gate, up = self.w(self.H, 2 * width), self.span(width), self.span(width)
        halves = [w[:, :width][:, gate], w[:, width:][:, up]][:: -1 if self.broken("gate and up swapped", True) else 1]
        h = x @ self.c(np.concatenate(halves, 1))
        gate, up = ge.Split(1, h, 2)
        h = ge.SwiGlu(h) if self.pick(True, False) == self.one else ge.Swish(gate) * up
        return self.row_product(h, self.w(width, self.H), self.span(width))

    def attention(self, x):
        heads, size = self.pick(4, 5), self.pick(1, 2, 3)
        q, k, v = (
            ge.Transpose(
                ge.Reshape(
                    self.product(x, self.w(self.H, heads * size)[:, self.span(heads, size)]), [self.T, -1, size]
                ),
                [1, 0, 2],
            )
            for _ in range(3)
        )
        scale = 0.7 if self.broken("another attention scale", alone=True) else 0.5
        axis = 1 if self.broken("softmax over the queries", alone=True) else 2
        y = ge.SoftmaxV2(ge.BatchMatMul(q, k, adj_x2=True) * self.c(scale), axes=[axis]) @ v
        y = y if self.broken("heads not transposed back", alone=True) else ge.Transpose(y, [1, 0, 2])
        return x + self.row_product(ge.Reshape(y, [self.T, -1]), self.w(heads * size, self.H), self.span(heads, size))

    def gathered(self, x):
        y = self.gather_columns(self.product(x, self.w(self.H, 12)[:, self.span(12)]), 12)
        return self.pick(*ACTIVATIONS)(y) @ self.c(self.w(12, self.H))

    def split_norm(self, x):
        h, gamma = self.product(x, self.w(self.H, 12)[:, self.span(12)]), self.c(self.w(12)[self.span(12)])
        count = 12 // self.n if self.broken("a mean over the rank's count") else 12
        mean = self.reduce(ge.ReduceSum(h * h, [1], keep_dims=True)) / self.c(count)
        return self.row_product(h * ge.Rsqrt(mean + self.c(0.125)) * gamma, self.w(12, self.H), self.span(12))

    def split_softmax(self, x):
        h = self.product(x, self.w(self.H, 7)[:, self.span(7)])
        e = ge.Exp(h - self.reduce(ge.ReduceMax(h, [1], keep_dims=True), "max"))
        e = e / self.reduce(ge.ReduceSum(e, [1], keep_dims=True))
        return self.row_product(ge.SoftmaxV2(h, axes=[-1]) if self.one else e, self.w(7, self.H), self.span(7))

    def sequence(self, x):
        extra, rows = -self.T % self.n, self.span(self.H)
        y, table = x[:, rows] @ self.c(self.w(self.H, self.H)[self.span(self.H)]), self.w(self.T, self.H)
        wrong_rows, wrong_table = self.broken("the padding kept"), self.broken("the first rank's table", alone=True)
        if self.one:
            return ge.Sigmoid(y + self.c(table))
        y = ge.HcomReduceScatter(ge.Pad(y, [[0, extra], [0, 0]]), reduction="sum", rank_size=self.n, group=WORLD)
        table = np.split(np.pad(table, [[0, extra], [0, 0]]), self.n)[0 if wrong_table else self.r]
        y = ge.HcomAllGather(ge.Sigmoid(y + self.c(table)), rank_size=self.n, group=WORLD)
        return y[extra:] if wrong_rows else y[: self.T]

    def absorbing(self, x):
        """A change that the next operator may undo."""
        kind, shift = self.pick("softmax", "layer norm", "mask", "sign"), self.broken("a shift", alone=True)
        x = x + self.c(0.75) if shift else x
        x = x * self.c(2) if self.broken("a factor", alone=True) else x
        if kind == "softmax":
            return ge.SoftmaxV2(x, axes=[-1])
        if kind == "layer norm":
            centred = x - ge.ReduceMean(x, [1], keep_dims=True)
            return centred * ge.Rsqrt(ge.ReduceMean(centred * centred, [1], keep_dims=True) + self.c(0.125))
        if kind == "mask":
            return ge.SelectV2(self.b.create_const(np.arange(self.H) % 3 > 0), x, self.c(0))
        return ge.Cast(x > self.c(0), dst_type=DataType.DT_DOUBLE) + self.c(self.w(self.H))

    def embedding(self, ids):
        rows, table = self.span(self.V), self.w(self.V, self.H)
        stop = rows.stop + self.broken("a mask one too wide", True) - self.broken("a mask one too narrow", True)
        start, unmasked = 0 if self.broken("no shift", alone=True) else rows.start, self.broken("no mask", alone=True)
        found = ge.GatherV2(
            self.c(table[rows]), ids if self.one else ge.ClipByValue(ids - start, 0, len(table[rows]) - 1), 0
        )
        if not (self.one or unmasked):
            found = ge.SelectV2(ge.LogicalAnd(ids >= rows.start, ids < stop)[:, None], found, self.c(0))
        return self.reduce(found)

    def build(self):
        if self.embeds:
            x = self.embedding(self.b.create_input(0, data_type=DataType.DT_INT64, shape=[self.T]))
        else:
            x = self.b.create_input(0, data_type=DataType.DT_DOUBLE, shape=[self.T, self.H])
        layers = [self.mlp, self.gated, self.attention, self.gathered, self.split_norm, self.split_softmax]
        for _ in range(self.pick(1, 1, 1, 1, 1, 2)):
            x = self.pick(*layers, self.sequence, self.absorbing)(x)
        end = self.pick("plain", "plain", "plain", "absorbing", "argmax")
        x = self.absorbing(x) if end == "absorbing" else ge.ArgMaxV2(x, 1) if end == "argmax" else x
        return self.b.build_and_reset([x])

    def feeds(self, rng, trial):
        if self.embeds:  # each id at each place, and then any mix of them
            return [(np.arange(self.T) * 5 + trial) % self.V if trial < 12 else rng.integers(self.V, size=self.T)]
        return [rng.standard_normal((self.T, self.H)) * (1, 0.1, 4)[trial % 3]]


def differs(program, graph, ranks, trials):
    """Whether `simulate` shows an output that differs, or ranks that fail."""
    rng, one, many = np.random.default_rng(1), ge_builder.Simulator(1), ge_builder.Simulator(len(ranks))
    one.add_graph(0, lambda *_: graph)
    many.add_graph(0, lambda rank, _: ranks[rank])
    for trial in range(trials):
        feeds = program.feeds(rng, trial)
        expected = one.run_graph(0, [feeds])[0][0].numpy()
        try:
            outputs = many.run_graph(0, [feeds] * len(ranks))
        except GeError:
            return True
        for (output,) in outputs:
            if output.numpy().shape != expected.shape or not np.allclose(output.numpy(), expected, 1e-6, 1e-7):
                return True
    return False


def judge(seed):
    """(the damage or None, the verdict, whether the simulation differs), or None if the damage does not build."""
    rng = np.random.default_rng([seed, 1])
    size, whole, counting = int(rng.choice([2, 2, 2, 3, 3, 4])), Program(seed, 0, 1), Program(seed, 0, 2)
    with warnings.catch_warnings(action="ignore"):
        graph, _ = whole.build(), counting.build()
        damage = None if rng.random() < 0.05 else rng.integers(counting.sites)
        victim = int(rng.integers(size)) if rng.random() < 0.3 else None
        programs = [Program(seed, rank, size, damage, victim) for rank in range(size)]
        try:
            ranks = [program.build() for program in programs]
        except GeError:
            return None
        proof = ge_builder.prove(graph, ranks)
        # A refutation may rest on rare inputs, such as one id, so the simulation looks longer before it objects.
        trials = 600 if proof.verdict == "refuted" else 12 if whole.embeds else 3
        return programs[0].done, proof, differs(whole, graph, ranks, trials)


def sweep(seeds):
    """How often each (damaged, verdict, differs) came about, and the seeds of false verdicts."""
    counts, false = Counter(), []
    for seed in seeds:
        if (found := judge(seed)) is not None:
            damage, proof, differing = found
            counts[damage is not None, proof.verdict, differing] += 1
            false += [seed] * ((proof.verdict, differing) in (("proved", True), ("refuted", False)))
    return counts, false


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for kind in operators().values():
        kind.lower = None  # NumPy starts sooner than ONNX Runtime, and the graphs are tiny
    counts, false = sweep(range(first, first + count))
    for (damaged, verdict, differing), n in sorted(counts.items()):
        print(f"{'damaged' if damaged else 'right':8} {verdict:10} {'differs' if differing else 'equal':8} {n}")
    print(f"false verdicts: {false}")
    sys.exit(bool(false))
