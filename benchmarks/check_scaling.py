"""The CPU time that `check` takes per node, for 1,024 ranks beside 64, each with its own graph of 1,000 nodes."""

from __future__ import annotations

import gc
import time

import ge_builder
from benchmarks._report import report
from ge_builder.es import GraphBuilder
from ge_builder.es.all import HcomAllReduce, Relu
from ge_builder.graph import DataType, Graph

NODES, FEW, MANY, TENSOR = 1000, 64, 1024, 8


def build(tensor_group: str) -> Graph:
    """Every tenth node is a collective, in the rank's tensor group and in the world by turns."""
    builder = GraphBuilder("step")
    x = own = builder.create_input(0, data_type=DataType.DT_FLOAT16, shape=[8, 64])
    for index in range(NODES - 2):
        group = tensor_group if index % 20 else "hccl_world_group"
        x = x * own if index % 10 == 1 else Relu(x) if index % 10 else HcomAllReduce(x, reduction="sum", group=group)
    return builder.build_and_reset([x])


def seconds_to_check(graphs: list[Graph]) -> float:
    groups = ge_builder.Groups(tensor=TENSOR, data=len(graphs) // TENSOR)
    started = time.process_time()
    found = ge_builder.check(graphs, groups=groups)
    seconds = time.process_time() - started
    assert not found.findings and found.matched == NODES // 20 * (1 + len(graphs) // TENSOR), found
    return seconds


def main() -> None:
    graphs = [build(f"tensor_{rank // TENSOR}") for rank in range(MANY)]
    gc.collect()
    per_node = {}
    for ranks in (FEW, MANY):
        seconds = min(seconds_to_check(graphs[:ranks]) for _ in range(2))
        per_node[ranks] = seconds / (ranks * NODES)
        print(f"{ranks:5} ranks of {NODES} nodes: {seconds:5.2f} s, {per_node[ranks] * 1e6:.2f} µs per node")
    report(f"time per node of {MANY} ranks beside {FEW}", per_node[MANY] / per_node[FEW], at_most=1.5)


if __name__ == "__main__":
    main()
