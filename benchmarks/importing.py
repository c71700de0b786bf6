"""Importing models: `python -m benchmarks.importing [converting] [decoding]`.

`converting` sets the conversion of a Llama of 70B's shape on `meta` beside its `torch.export`, in a new process whose
peak memory is reported. `decoding` sets the imported SmolLM2-135M beside the LLM sample's hand-written one, in turns.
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
from collections.abc import Callable

import numpy as np

import ge_builder
from benchmarks._report import ROOT, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
PROMPT = [(index * 7919) % 49152 for index in range(32)]
CAPACITY, STEPS, ROUNDS = 256, 8, 9


def convert_here() -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model("llama", use_cache=False, **LLAMA_70B)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        ids = torch.zeros(1, 8, dtype=torch.int64)
    started = time.process_time()
    program = torch.export.export(model.eval(), (ids,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    exported = time.process_time()
    graph = ge_builder.from_torch(program)
    figures = {"export": exported - started, "convert": time.process_time() - exported}
    figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps(figures | {"nodes": len(graph.get_all_nodes())}))


def converting() -> None:
    command = [sys.executable, "-m", "benchmarks.importing", "convert_here"]
    figures = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=900).stdout)
    print("70B Llama: torch.export {export:.1f} s, converting {convert:.1f} s, {nodes} nodes".format(**figures))
    report("converting against torch.export", figures["convert"] / figures["export"], at_most=1)
    report("peak memory of both, against 1 GB", figures["peak"], at_most=1)


def token_time(logits: Callable[[list[int], int], np.ndarray]) -> float:
    logits(PROMPT, 0)
    marks = [time.perf_counter()]
    for k, token in enumerate(PROMPT[:STEPS]):
        logits([token], len(PROMPT) + k)
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def decoding() -> None:
    os.environ.setdefault("GE_BUILDER_THREADS", "1")
    sys.path.insert(0, str(ROOT / "samples/llm_tp"))
    import generate
    from checkpoint import Checkpoint

    from ge_builder.session import Session

    generate.say = lambda text: None
    by_hand = generate.Model(Checkpoint(MODEL), generate.DTYPES["float32"], CAPACITY)
    session = Session()
    for graph_id, graph in enumerate(
        ge_builder.from_transformers(MODEL, capacity=CAPACITY, dtype="float32", last_logits=True)
    ):
        session.add_graph(graph_id, graph)

    def imported(tokens: list[int], start: int) -> np.ndarray:
        return np.asarray(session.run_graph(int(len(tokens) == 1), [np.array([tokens]), np.array([start])])[0])

    rounds = [(token_time(imported), token_time(by_hand.logits)) for _ in range(ROUNDS + 1)][1:]
    ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    print(f"SmolLM2-135M in float32, a token: imported {ours:.1f} ms, hand-written {theirs:.1f} ms")
    report(
        "the imported model's time against the hand-written", statistics.median(a / b for a, b in rounds), at_most=1.1
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ge_builder.PortabilityWarning)
    for name in sys.argv[1:] or ["converting", "decoding"]:
        {"converting": converting, "decoding": decoding, "convert_here": convert_here}[name]()
