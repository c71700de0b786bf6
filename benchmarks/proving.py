"""`prove` on weightless models of Llama-3.1's shapes, against the time that building their graphs takes."""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import ge_builder
from ge_builder.graph import DataType, Graph
from ge_builder.parallel import TensorParallel

SHAPES = {
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
    "405B": {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128},
}
RUNS = [("70B", 20, 8, "decode"), ("70B", 80, 8, "decode"), ("70B", 80, 8, "prefill"), ("405B", 126, 16, "decode")]
RUNS += [("70B", 80, 8, "mistake")]


def measure(shape: str, layers: int, ranks: int, graph: str) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "samples" / "llm_tp"))
    from checkpoint import Checkpoint
    from models import build

    config = {"model_type": "llama", "num_hidden_layers": layers, "num_key_value_heads": 8, "vocab_size": 128256}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | SHAPES[shape]))
        model = Checkpoint(folder, with_weights=False)
    warnings.simplefilter("ignore")
    prove = ge_builder.prove
    if graph == "mistake":
        refute(lambda rank, size: build(model, "decode", rank, size, DataType.DT_FLOAT16, 8192), ranks, layers // 2)
        return
    start = time.process_time()
    places = [(0, 1), *((rank, ranks) for rank in range(ranks))]
    whole, *parts = (build(model, graph, rank, size, DataType.DT_FLOAT16, 8192) for rank, size in places)
    built = time.process_time()
    prove(whole, parts).raise_for_errors()
    building, proving = built - start, time.process_time() - built
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{shape:>4} {graph:7} {layers:3} layers {ranks:2} ranks: built in {building:.2f} s, proved in {proving:.2f} s "
        f"({proving / building:.2f}x, {proving / layers * 1e3:.1f} ms a layer), {memory:.0f} MB at the peak"
    )


def refute(build: Callable[[int, int], Graph], ranks: int, layer: int) -> None:
    """One layer's attention loses its all-reduce."""
    reduce = TensorParallel._sum

    def but_one(tp: TensorParallel, x: Any) -> Any:
        return x if x._value.node.scope.startswith(f"layers.{layer}.attn") else reduce(tp, x)

    with mock.patch.object(TensorParallel, "_sum", but_one):
        whole, parts = build(0, 1), [build(rank, ranks) for rank in range(ranks)]
    start = time.process_time()
    proof = ge_builder.prove(whole, parts)
    seconds, memory = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"without one all-reduce: {proof.verdict} in {seconds:.1f} s, {memory:.0f} MB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=int, help="only this row, in this process")
    if (row := parser.parse_args().run) is not None:
        measure(*RUNS[row])
        return
    for row in range(len(RUNS)):  # each in a process of its own, so that no cache and no memory carries over
        subprocess.run([sys.executable, __file__, "--run", str(row)], check=True, timeout=600)


if __name__ == "__main__":
    main()
