"""This checkout beside a release: building, compiling, running and the collectives, in turns. Needs git."""

from __future__ import annotations

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

RELEASE, NODES, TURNS = "fb8be08", 3000, 5
ROOT = Path(__file__).resolve().parent.parent


def least_time(function: Callable[[], object], tries: int) -> float:
    times = []
    for _ in range(tries):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def measure() -> None:
    """One of two ranks, with only what the release already had. Rank 0 goes on alone to the graphs."""
    from ge_builder import comm
    from ge_builder.es import GraphBuilder
    from ge_builder.es import all as ge
    from ge_builder.ge_global import GeApi
    from ge_builder.graph import DataType, Graph
    from ge_builder.session import Session

    def build() -> Graph:
        builder = GraphBuilder()
        x, w = (builder.create_input(index, data_type=DataType.DT_FLOAT, shape=[8, 8]) for index in range(2))
        for choice in np.random.default_rng(0).integers(2, size=NODES // 3):
            x = (ge.Tanh, ge.Sigmoid)[choice](ge.MatMul(x, w) + x)
        return builder.build_and_reset([x])

    def compile_and_run(runs: int = 0) -> float:
        with Session() as session:
            session.add_graph(0, graph)
            session.run_graph(0, feeds)
            return least_time(lambda: session.run_graph(0, feeds), runs) if runs else 0

    seconds, world = {}, comm.world()
    for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        for size, elements, tries in (("1 KB", 1 << 8, 2000), ("1 MB", 1 << 18, 100)):
            call, data = getattr(world, name), np.ones(elements, np.float32)
            times = [least_time(lambda: call(data), 1) for _ in range(tries)]  # noqa: B023
            seconds[f"{name}, {size}"] = statistics.median(times)
    if world.rank == 0:
        GeApi.ge_initialize({"ge.exec.deviceId": "0"})
        graph, feeds = build(), [np.ones((8, 8), np.float32), np.eye(8, dtype=np.float32)]
        seconds |= {"building": least_time(build, 3), "compiling": least_time(compile_and_run, 2)}
        print(json.dumps(seconds | {"running": compile_and_run(50)}))


def turn(tree: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "ge_builder", "run", "-n", "2", __file__, "--measure"]
    variables = os.environ | {"PYTHONPATH": str(tree), "ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, cwd=tree, env=variables, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    seconds: dict[str, float] = json.loads(done.stdout[done.stdout.index("{") :])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", default=RELEASE)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    if (arguments := parser.parse_args()).measure:
        measure()
        return
    from benchmarks._report import report

    command = ["git", "archive", "--end-of-options", arguments.release, "ge_builder"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=60).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        turns = [(turn(ROOT), turn(Path(folder))) for _ in range(TURNS)]
    for name in turns[0][0]:
        ratio = statistics.median(now[name] / before[name] for now, before in turns)
        report(f"time of {name} over {arguments.release}'s", ratio, at_most=1.1)


if __name__ == "__main__":
    main()
