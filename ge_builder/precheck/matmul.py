"""The matmul that the `cpu` and `npu` checks time. As a program, it times it through the `ascend` back end."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ge_builder.error import GeError
from ge_builder.precheck.base import Note
from ge_builder.precheck.speed import MOST_ROUNDS, laggards

SIZE = 512
_ROUND_SECONDS = 0.12
Matrix = NDArray[Any]


def operands(dtype: DTypeLike) -> tuple[Matrix, Matrix]:
    """Small whole numbers, whose product is exact even in float16."""
    left, right = np.random.default_rng(0).integers(-1, 2, (2, SIZE, SIZE)).astype(dtype)
    return left, right


def is_product(result: Matrix, left: Matrix, right: Matrix) -> bool:
    """Whether a result is the product, by Freivalds' test in integers, which shares no kernel with the matmul."""
    if result.shape != (SIZE, SIZE) or not np.isfinite(result).all():
        return False
    probe = np.random.default_rng(1).integers(1, 1000, SIZE)
    expected = left.astype(np.int64) @ (right.astype(np.int64) @ probe)
    return bool(np.array_equal((result.astype(np.float64) * probe).sum(axis=1), expected))


def gflops(multiply: Callable[[], object]) -> float:
    """The rate over one round, by the wall clock, so that time lost to other processes counts."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS or not calls:
        multiply()
        calls += 1
    return 2 * SIZE**3 * calls / elapsed / 1e9


def slow_notes(speeds: Mapping[int, Sequence[float]], ratio: float, name: Callable[[int], str]) -> list[Note]:
    notes = []
    for rank, usual in laggards(speeds, ratio).items():
        speed = statistics.median(speeds[rank])
        figures = f"{speed:.3g} GFLOP/s, {usual / speed:.1f}x slower than the median of {usual:.3g}"
        notes.append(Note("failed", f"{name(rank)} is slow: {figures}", [rank]))
    return notes


def describe(speeds: Mapping[int, Sequence[float]]) -> str:
    medians = [statistics.median(rounds) for rounds in speeds.values()]
    if len(medians) == 1:
        return f"matmul at {medians[0]:.3g} GFLOP/s, with no other rank to compare"
    return f"matmul at {min(medians):.3g}-{max(medians):.3g} GFLOP/s on {len(medians)} ranks"


def _on_the_board(device_id: str) -> dict[str, Any]:
    from ge_builder.es import GraphBuilder
    from ge_builder.es.all import MatMul
    from ge_builder.ge_global import GeApi
    from ge_builder.graph import DataType
    from ge_builder.session import Session

    left, right = operands(np.float16)
    builder = GraphBuilder("precheck")
    x1, x2 = (builder.create_input(k, data_type=DataType.DT_FLOAT16, shape=[SIZE, SIZE]) for k in range(2))
    graph = builder.build_and_reset([MatMul(x1, x2)])
    GeApi.ge_initialize({"ge.exec.deviceId": device_id, "ge.graphRunMode": "0"})
    try:
        with Session() as session:
            session.add_graph(0, graph)
            correct = is_product(session.run_graph(0, [left, right])[0].numpy(), left, right)
            rounds = [gflops(lambda: session.run_graph(0, [left, right])) for _ in range(MOST_ROUNDS)]
    finally:
        GeApi.ge_finalize()
    return {"correct": correct, "gflops": rounds}


if __name__ == "__main__":
    try:
        outcome = _on_the_board(sys.argv[1])
    except GeError as error:
        outcome = {"error": str(error)}
    Path(sys.argv[2]).write_text(json.dumps(outcome), encoding="utf-8")
