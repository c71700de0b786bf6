"""The cost of a node: building beside `torch.fx`, and building, compiling and running as graphs grow."""

from __future__ import annotations

import gc
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import chdir
from typing import Any

import numpy as np
import torch
import torch.fx

from benchmarks._report import report, timed
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType, DumpFormat, Graph
from ge_builder.session import Session

FEEDS = [np.ones((8, 8), np.float32), np.eye(8, dtype=np.float32)]


def chain(x: Any, w: Any, nodes: int, matmul: Callable[..., Any], unary: list[Callable[..., Any]]) -> Any:
    """Three nodes a block. The activations follow no period, so that no two segments share a compiled session."""
    for choice in np.random.default_rng(0).integers(len(unary), size=nodes // 3):
        x = unary[choice](matmul(x, w) + x)
    return x


def build(nodes: int) -> Graph:
    builder = GraphBuilder()
    x, w = (builder.create_input(index, data_type=DataType.DT_FLOAT, shape=[8, 8]) for index in range(2))
    return builder.build_and_reset([chain(x, w, nodes, ge.MatMul, [ge.Tanh, ge.Sigmoid])])


def trace(nodes: int) -> None:
    """Only torch.fx's proxies: no shapes, no source lines, and none of the code that `symbolic_trace` generates."""
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    x, w = (torch.fx.Proxy(graph.placeholder(name), tracer) for name in "xw")
    graph.output(chain(x, w, nodes, torch.matmul, [torch.tanh, torch.sigmoid]).node)


def microseconds_per_node(nodes: int) -> dict[str, float]:
    """The mean over 10,000 nodes, so that both sizes are timed for equally long on a machine whose speed drifts."""
    seconds: dict[str, float] = defaultdict(float)
    for _ in range(10_000 // nodes):
        with Session() as session:
            graph = build(nodes)
            first = timed(session.add_graph, 0, graph) + timed(session.run_graph, 0, FEEDS)
            run = statistics.median(timed(session.run_graph, 0, FEEDS) for _ in range(5))
        stages = {"torch.fx": timed(trace, nodes), "build": timed(build, nodes), "compile": first - run, "run": run}
        for stage, spent in stages.items():
            seconds[stage] += spent
    return {stage: total / 10_000 * 1e6 for stage, total in seconds.items()}


def main() -> None:
    GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    gc.freeze()  # or each full collection would walk PyTorch's modules, and charge whoever triggers it
    rounds = [(microseconds_per_node(1_000), microseconds_per_node(10_000)) for _ in range(5)]
    for stage in rounds[0][0]:
        small, large = (statistics.median(pair[size][stage] for pair in rounds) for size in range(2))
        print(f"{stage}, µs per node: {small:.1f} at 1,000 nodes, {large:.1f} at 10,000")
    report("building over torch.fx", statistics.median(x["build"] / x["torch.fx"] for _, x in rounds), at_most=1.0)
    for stage in ("build", "compile", "run"):
        growth = statistics.median(many[stage] / few[stage] for few, many in rounds)
        report(f"{stage} per node, 10,000 nodes over 1,000", growth, at_most=1.5)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        seconds = timed(lambda: build(100_000).dump_to_file(DumpFormat.kOnnx))
    print(f"a chain of 100,000 nodes was built and dumped in {seconds:.1f} s")


if __name__ == "__main__":
    main()
