"""Partitioning: `python -m benchmarks.partitioning [large] [growth] [decoding]`.

`large` sets partitioning and proving two models beside their import from a configuration, each in a new process whose
peak memory is reported. `growth` doubles the layers and the ranks. `decoding` sets the imported and partitioned
SmolLM2-135M beside the LLM sample's hand-sharded one, in turns.
"""

from __future__ import annotations

import json
import os
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ge_builder
from benchmarks._report import ROOT, launch, report
from benchmarks.importing import LLAMA_70B
from ge_builder.graph import Graph

LARGE: dict[str, tuple[dict[str, Any], int]] = {"llama": (LLAMA_70B, 8), "deepseek_v3": ({}, 64)}
"""Each architecture's settings and ranks. The defaults of deepseek_v3 are DeepSeek-V3's."""
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [(index * 7919) % 49152 for index in range(32)]
CAPACITY, STEPS, ROUNDS = 256, 8, 9


def imported(architecture: str, **settings: Any) -> tuple[Sequence[Graph], float]:
    import transformers

    config = transformers.AutoConfig.for_model(architecture, **LARGE[architecture][0] | settings)
    started = time.process_time()
    graphs = ge_builder.from_transformers(config, dtype="bfloat16", weights=False)
    return graphs, time.process_time() - started


def partition_and_prove(graphs: Sequence[Graph], ranks: int) -> dict[str, Any]:
    """CPU seconds for both graphs and all their ranks."""
    marks = [time.process_time()]
    results = ge_builder.partition(graphs, ranks)
    marks.append(time.process_time())
    built = [list(result) for result in results]
    marks.append(time.process_time())
    verdicts = {ge_builder.prove(graph, own).verdict for graph, own in zip(graphs, built, strict=True)}
    marks.append(time.process_time())
    times = dict(zip(("plan", "build", "prove"), np.diff(marks).tolist(), strict=True))
    return times | {"all": marks[-1] - marks[0], "verdict": " and ".join(sorted(verdicts))}


def large_here(architecture: str) -> None:
    graphs, seconds = imported(architecture)
    figures = partition_and_prove(graphs, LARGE[architecture][1])
    print(json.dumps(figures | {"import": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))


def large() -> None:
    for architecture, (_, ranks) in LARGE.items():
        command = [sys.executable, "-m", "benchmarks.partitioning", "large_here", architecture]
        figures = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=3600).stdout)
        times = ", ".join(f"{name} {figures[name]:.1f} s" for name in ("import", "plan", "build", "prove"))
        print(f"{architecture} on {ranks} ranks: {times}; {figures['verdict']}")
        report("partitioning and proving against the import", figures["all"] / figures["import"], at_most=1)
        report("peak memory of all three, against 2 GB", figures["peak"] / 2e9, at_most=1)


def growth() -> None:
    short, long = (imported("llama", num_hidden_layers=layers)[0] for layers in (16, 32))
    partition_and_prove(short, 2)
    turns = [[partition_and_prove(*case)["all"] for case in ((short, 8), (long, 8), (short, 16))] for _ in range(3)]
    base, deeper, wider = np.median(turns, axis=0)
    report("twice the layers", deeper / base, at_most=2.2)
    report("twice the ranks", wider / base, at_most=2.2)


def token_time(logits: Callable[[list[int], int], np.ndarray]) -> float:
    logits(PROMPT, 0)
    marks = [time.perf_counter()]
    for k, token in enumerate(PROMPT[:STEPS]):
        logits([token], len(PROMPT) + k)
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def decoding_here() -> None:
    sys.path.insert(0, str(ROOT / "samples/llm_tp"))
    import generate
    from checkpoint import Checkpoint

    from ge_builder import comm
    from ge_builder.session import Session

    generate.say = lambda text: None
    by_hand = generate.Model(Checkpoint(MODEL), generate.DTYPES["float32"], CAPACITY)
    world, session = comm.world(), Session()
    graphs = ge_builder.from_transformers(MODEL, capacity=CAPACITY, dtype="float32", last_logits=True)
    for graph_id, ranks in enumerate(ge_builder.partition(graphs, world.size)):
        session.add_graph(graph_id, ranks[world.rank])

    def partitioned(tokens: list[int], start: int) -> np.ndarray:
        return np.asarray(session.run_graph(int(len(tokens) == 1), [np.array([tokens]), np.array([start])])[0])

    is_same = int(partitioned(PROMPT, 0).argmax()) == int(by_hand.logits(PROMPT, 0).argmax())
    rounds = [(token_time(partitioned), token_time(by_hand.logits)) for _ in range(ROUNDS + 1)][1:]
    if world.rank == 0:
        print(json.dumps({"rounds": rounds, "same": is_same}))


def decoding() -> None:
    for ranks in (1, 2, 3):
        threads = os.environ.get("GE_BUILDER_THREADS", "1")
        figures = launch(ranks, "benchmarks.partitioning", "decoding_here", GE_BUILDER_THREADS=threads)
        if not figures["same"]:
            sys.exit(f"on {ranks} ranks the two models choose different tokens")
        ours, theirs = (statistics.median(times) * 1e3 for times in zip(*figures["rounds"], strict=True))
        print(f"SmolLM2-135M in float32 on {ranks} ranks, a token: partitioned {ours:.1f} ms, by hand {theirs:.1f} ms")
        report("its time against the hand-sharded", statistics.median(a / b for a, b in figures["rounds"]), at_most=1.1)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ge_builder.PortabilityWarning)
    if sys.argv[1:2] == ["large_here"]:
        large_here(sys.argv[2])
    else:
        for name in sys.argv[1:] or ["large", "growth", "decoding"]:
            {"large": large, "growth": growth, "decoding": decoding, "decoding_here": decoding_here}[name]()
