"""A graph of 64 small all-reduces on two ranks, fused beside unfused."""

from __future__ import annotations

import json
import os
import statistics
import time

import numpy as np

from benchmarks._report import launch, report
from ge_builder.es import GraphBuilder
from ge_builder.es.all import HcomAllReduce
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType, Graph
from ge_builder.session import Session

TENSORS, ELEMENTS = 64, 256
VARIANTS = {"unfused": (0, -1), "fusion=1": (1, -1), "fusion=2": (2, 0)}


def build(fusion: int, fusion_id: int) -> Graph:
    builder = GraphBuilder("sums")
    inputs = [builder.create_input(index, data_type=DataType.DT_FLOAT, shape=[ELEMENTS]) for index in range(TENSORS)]
    return builder.build_and_reset(
        [
            HcomAllReduce(x, reduction="sum", group="hccl_world_group", fusion=fusion, fusion_id=fusion_id)
            for x in inputs
        ]
    )


def time_runs() -> None:
    """One rank. The variants take turns, so that a change in the machine's load meets them all."""
    rank = int(os.environ["RANK_ID"])
    GeApi.ge_initialize({"ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"], "ge.exec.rankId": str(rank)})
    data = np.random.default_rng(0).standard_normal((2, TENSORS, ELEMENTS), np.float32)
    session, feeds = Session(), list(data[rank])
    for graph_id, attrs in enumerate(VARIANTS.values()):
        session.add_graph(graph_id, build(*attrs))
        np.testing.assert_array_equal(session.run_graph(graph_id, feeds), data[0] + data[1])
    seconds: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for _ in range(500):
        for graph_id, name in enumerate(VARIANTS):
            started = time.perf_counter()
            session.run_graph(graph_id, feeds)
            seconds[name].append(time.perf_counter() - started)
    GeApi.ge_finalize()
    if rank == 0:
        print(json.dumps({name: statistics.median(times) for name, times in seconds.items()}))


def main() -> None:
    medians = launch(2, "benchmarks.fusion")
    print(f"run_graph of {TENSORS} all-reduces of {ELEMENTS} float32 each, 2 ranks on the CPU, median")
    for name, seconds in medians.items():
        print(f"  {name:9} {seconds * 1e6:7.0f} µs")
    for name in list(VARIANTS)[1:]:
        report(f"speed of {name} beside unfused", medians["unfused"] / medians[name], at_least=2)


if __name__ == "__main__":
    if "RANK_ID" in os.environ:
        time_runs()
    else:
        main()
