"""Inputs that the caller says are split along a size that varies."""

import numpy as np
import pytest

import ge_builder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.shardings import F, H, Rank

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


def sequence_parallel(p):
    x, own = p.input(-1, H), p.span(F)
    hidden = ge.Gelu(p.gather(x) @ p.w("up", H, F)[:, own])
    return x + p.scatter(hidden @ p.w("down", F, H)[p.span(F, rank=0 if p.m else None)])


def mean_loss(p):
    total = p.sum(ge.ReduceMean(ge.Square(p.input(-1, H) - p.input(-1, H)), [0, 1]))
    return total if p.m else total / p.k(p.n)


def counted_rows(p):
    x = p.input(-1, H)
    if p.one:
        return ge.ReduceMean(ge.Tanh(x), [0])
    rows = ge.Shape(x)[0].astype(np.float32)
    return p.sum(ge.ReduceSum(ge.Tanh(x), [0])) / (rows if p.m else p.sum(rows))


def causal_mask(p):
    x = p.input(-1, H)
    rows = ge.Shape(x, dtype=DataType.DT_INT64)[0]
    own = ge.Range(0, rows, 1) + rows * (0 if p.m else p.r)
    future = ge.Greater(ge.Range(0, rows * p.n, 1)[None], own[:, None])
    return ge.SoftmaxV2(ge.MaskedFill(x @ p.gather(x).T, future, float("-inf")))


@pytest.mark.parametrize("mistake", ["", "made"])
@pytest.mark.parametrize(
    ("body", "inputs", "sharded"),
    [
        (sequence_parallel, {0: 0}, {0: 0}),
        (mean_loss, {0: 0, 1: 0}, {}),
        (counted_rows, {0: 0}, {}),
        (causal_mask, {0: 0}, {0: 0}),
    ],
)
def test_equal_shares_of_the_tokens_are_decided(body, inputs, sharded, mistake):
    ranks = [Rank(0, 1), *(Rank(rank, 3, mistake) for rank in range(3))]
    graph, *graphs = (p.b.build_and_reset([body(p)]) for p in ranks)
    proof = ge_builder.prove(graph, graphs, inputs=inputs, sharded=sharded)
    assert proof.verdict == ("refuted" if mistake else "proved"), proof
    assert mistake or "a multiple of 3" in proof.notes[0]
