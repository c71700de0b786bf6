"""Estimates beside the published measurements that docs/estimates.md cites."""

import pytest

from benchmarks import _decoders as decoders
from benchmarks._decoders import decoder
from ge_builder import estimate
from ge_builder.es import all as ge
from ge_builder.graph import DataType as DT
from tests.support.collectives import WORLD, after, all_reduce, receive, send
from tests.support.paper_graphs import weightless

GIB, MIB = 1 << 30, 1 << 20


@pytest.mark.parametrize(
    ("model", "ranks", "weights", "tokens", "cache"),
    [
        (decoders.QWEN2_32B, 4, 15.3924, 128, None),
        (decoders.QWEN2_7B, 1, 14.2713, 128, None),
        (decoders.QWEN3_06B, 1, 1.1397, 500_480, 53.47),
        (decoders.QWEN3_8B, 1, 15.2859, 284_416, 39.06),
    ],
)
def test_weights_and_caches_match_the_logs(model, ranks, weights, tokens, cache):
    found = estimate([decoder(model, 0, ranks, capacity=tokens)] * ranks)
    assert found.ranks[0].weight_bytes / GIB == pytest.approx(weights, abs=0.2)
    assert cache is None or found.ranks[0].cache_bytes / GIB == pytest.approx(cache, abs=0.2)
    assert found.fits and not found.not_counted


@pytest.mark.parametrize(
    ("board", "ranks", "batch", "context", "measured"), [("910B3", 4, 1, 735, 0.0528), ("910B4-1", 2, 16, 2048, 0.048)]
)
def test_a_decoding_floor_lies_between_reading_the_weights_and_the_measured_step(
    board, ranks, batch, context, measured
):
    found = estimate([decoder(decoders.QWEN3_32B, 0, ranks, batch=batch, capacity=context)] * ranks, board)
    read = 2 * (32.76e9 - 151936 * 5120) / ranks  # the embedding's table is not read
    assert read / (1.6 * 2**40) < found.seconds < measured


@pytest.mark.parametrize(("ranks", "reduced", "gathered"), [(2, 18, 38), (4, 30, 64), (8, 72, 149)])
def test_no_collective_is_slower_than_measured(ranks, reduced, gathered):
    gather = weightless(lambda x: ge.HcomAllGather(x, rank_size=ranks, group=WORLD), [GIB // 2 // ranks])
    for graph, measured in ((weightless(all_reduce, [GIB // 2]), reduced), (gather, gathered)):
        assert measured < GIB / estimate([graph] * ranks).seconds / 1e9 < 2 * measured


@pytest.mark.parametrize(
    ("board", "servers", "measured"), [("910B3", 1, 26.8), ("910B3", 2, 23.8), ("910_9382", 2, 118)]
)
def test_no_link_is_slower_than_measured(board, servers, measured):
    ends = [weightless(lambda x: after(x, send(x, 1)), [64 * MIB]), weightless(lambda x: receive(x, 0), [64 * MIB])]
    assert measured < 128 * MIB / estimate(ends, board, servers=servers).seconds / 1e9 < 2 * measured


def test_no_operator_is_slower_than_measured():
    for dtype, teraflops in ((DT.DT_BF16, 328), (DT.DT_FLOAT, 87)):
        product = estimate(weightless(ge.MatMul, [8192, 8192], [8192, 8192], dtype=dtype), "910B2")
        assert teraflops < 2 * 8192**3 / product.seconds / 1e12 < 1.2 * teraflops
    assert estimate(weightless(ge.TensorMove, [224 * MIB]), "910B2").seconds < 2 * 448 * MIB / 1.446e12
    assert estimate(weightless(ge.Exp, [GIB], dtype=DT.DT_FLOAT), "910B2").seconds < 4 * GIB / 642e9
