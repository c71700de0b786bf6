"""The figures of docs/estimates.md beside published measurements, and the CPU time of estimating 1,024 ranks."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

import ge_builder
from benchmarks import _decoders as decoders
from benchmarks._decoders import decoder
from benchmarks._report import report
from ge_builder.es import GraphBuilder, TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType, Graph

GIB, WORLD = 1 << 30, "hccl_world_group"


def graph_of(
    function: Callable[[TensorHolder], TensorHolder], *shape: int, dtype: DataType = DataType.DT_FLOAT
) -> Graph:
    builder = GraphBuilder("step")
    return builder.build_and_reset([function(builder.create_input(0, data_type=dtype, shape=shape))])


def memory() -> None:
    for name, model, ranks, tokens, measured in (
        ("Qwen2.5-32B", decoders.QWEN2_32B, 4, 1, "15.39"),
        ("Qwen2.5-7B", decoders.QWEN2_7B, 1, 1, "14.27"),
        ("Qwen3-0.6B", decoders.QWEN3_06B, 1, 500_480, "1.14, and 53.47"),
        ("Qwen3-8B", decoders.QWEN3_8B, 1, 284_416, "15.29, and 39.06"),
    ):
        rank = ge_builder.estimate([decoder(model, 0, ranks, capacity=tokens)] * ranks).ranks[0]
        cache = f", and a cache of {rank.cache_bytes / GIB:.2f}" * (tokens > 1)
        print(f"{name} on {ranks}: weights {rank.weight_bytes / GIB:.2f} GiB{cache} (measured {measured})")


def steps() -> None:
    for board, ranks, batch, context, measured in (("910B3", 4, 1, 735, 52.8), ("910B4-1", 2, 16, 2048, 48)):
        graph = decoder(decoders.QWEN3_32B, 0, ranks, batch=batch, capacity=context)
        floor = ge_builder.estimate([graph] * ranks, board).seconds * 1e3
        print(f"Qwen3-32B on {ranks} x {board}, batch {batch}: {floor:.1f} ms a token (measured {measured})")


def rates() -> None:
    for ranks, reduced, gathered in ((2, 18, 38), (4, 30, 64), (8, 72, 149)):
        reduce = graph_of(lambda x: ge.HcomAllReduce(x, reduction="sum", group=WORLD), GIB // 4)
        gather = graph_of(lambda x, n=ranks: ge.HcomAllGather(x, rank_size=n, group=WORLD), GIB // 4 // ranks)  # type: ignore[misc]
        for name, graph, measured in (("all-reduce", reduce, reduced), ("all-gather", gather, gathered)):
            rate = GIB / ge_builder.estimate([graph] * ranks).seconds / 1e9
            print(f"{name} on {ranks}: {rate:.0f} GB/s (measured {measured})")
    for name, graph, amount, unit, stated in (
        ("bfloat16 product", graph_of(lambda x: x @ x, 8192, 8192, dtype=DataType.DT_BF16), 2 * 8192**3, "TFLOPS", 328),
        ("float32 product", graph_of(lambda x: x @ x, 8192, 8192), 2 * 8192**3, "TFLOPS", 87),
        ("copy of 448 MiB", graph_of(ge.TensorMove, 112 << 20), 896 << 20, "TB/s", 1.41),
        ("exp of 4 GiB", graph_of(ge.Exp, GIB), 8 * GIB, "TB/s", 1.28),
    ):
        print(f"{name}: {amount / ge_builder.estimate(graph, '910B2').seconds / 1e12:.4g} {unit} (measured {stated})")


def seconds_to_estimate(ranks: int, pipeline: int, data: int) -> float:
    """With building the ranks' graphs, and without making the plan."""
    whole = decoder(decoders.LLAMA_405B, batch=data, capacity=8192)
    graphs = ge_builder.partition(whole, ranks, pipeline=pipeline, data=data)
    gc.collect()
    started = time.process_time()
    found = ge_builder.estimate(graphs)
    seconds = time.process_time() - started
    assert len(found.ranks) == ranks and not found.not_counted
    print(f"405B on {ranks} ranks, pipeline {pipeline} x data {data}: {seconds:.2f} s; {str(found).splitlines()[0]}")
    return seconds


def main() -> None:
    memory()
    steps()
    rates()
    few = seconds_to_estimate(8, 1, 1)
    for pipeline, data in ((1, 128), (16, 8)):
        ratio = seconds_to_estimate(1024, pipeline, data) / few
        report(f"time of 1,024 ranks in {pipeline} stages beside 8", ratio, at_most=3)


if __name__ == "__main__":
    main()
