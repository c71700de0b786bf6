"""SmolLM2-135M on two cores beside transformers: `python -m benchmarks.llm [speed] [scaling] [memory]`."""

from __future__ import annotations

import json
import logging
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks._report import ROOT, launch, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [(index * 7919) % 49152 for index in range(256)]
CONTEXT, STEPS = 32, 48


def speeds(step: Callable[[list[int], int], int]) -> dict[str, float]:
    """`step(tokens, start)` gives the next token. Median tokens per second."""

    def timed(tokens: list[int], start: int) -> tuple[float, int]:
        started = time.perf_counter()
        token = step(tokens, start)
        return time.perf_counter() - started, token

    prefill = [timed(PROMPT, 0)[0] for _ in range(4)][1:]
    decode = [timed(PROMPT[:CONTEXT], 0)]
    for position in range(CONTEXT, CONTEXT + STEPS):
        decode.append(timed([decode[-1][1]], position))
    return {
        "prefill": len(PROMPT) / statistics.median(prefill),
        "decode": 1 / statistics.median(t for t, _ in decode[1:]),
    }


def theirs() -> dict[str, float]:
    import torch
    import transformers

    torch.set_num_threads(2)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    cache = None

    def step(tokens: list[int], start: int) -> int:
        nonlocal cache
        with torch.inference_mode():
            done = model(torch.tensor([tokens]), past_key_values=cache if start else None, logits_to_keep=1)
        cache = done.past_key_values
        return int(done.logits[0, -1].argmax())

    return speeds(step)


def ours(dtype: str, capacity: int) -> dict[str, float] | None:
    """One rank. Rank 0 reports, since it has the largest shard."""
    sys.path.insert(0, str(ROOT / "samples/llm_tp"))
    import generate
    from checkpoint import Checkpoint
    from models import build

    checkpoint = Checkpoint(MODEL)
    model = generate.Model(checkpoint, generate.DTYPES[dtype], capacity)
    compiled: list[str] = []
    logger = logging.getLogger("ge_builder")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: bool(compiled.append(record.msg) if "compiled" in record.msg else None))
    result = speeds(lambda tokens, start: int(model.logits(tokens, start).argmax()))

    fields = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
    private = sum(int(fields[name].split()[0]) * 1024 for name in ("Private_Clean", "Private_Dirty"))
    graph = build(checkpoint, "decode", generate.RANK, generate.WORLD_SIZE, generate.DTYPES[dtype], capacity)
    weights = [node for node in graph.get_all_nodes() if node.type == "Variable" and node.name.endswith("weight")]
    shard = sum(math.prod(node.get_output_desc(0).shape) for node in weights) * (4 if dtype == "float32" else 2)
    return result | {"compiled": len(compiled), "private": private, "shard": shard} if generate.RANK == 0 else None


def measure(ranks: int, dtype: str = "float32", capacity: int = 256) -> Any:
    return launch(ranks, "benchmarks.llm", "ours", dtype, capacity, GE_BUILDER_THREADS="1")


def main(parts: list[str]) -> None:
    two = measure(2)
    if "speed" in parts:
        runs = {"2 ranks": two, "1 rank on 1 thread": measure(1), "transformers": launch(1, "benchmarks.llm", "theirs")}
        for name, run in runs.items():
            print(f"{name}, tokens/s: prefill of 256 {run['prefill']:.0f}, decode {run['decode']:.1f}")
        report("decoding over transformers on 2 threads", two["decode"] / runs["transformers"]["decode"], at_least=2)
        report("decoding over our 1 rank", two["decode"] / runs["1 rank on 1 thread"]["decode"], at_least=1.3)
        report("prefill over transformers", two["prefill"] / runs["transformers"]["prefill"], at_least=1)
    if "scaling" in parts:
        report(
            "a token's time with a cache of 8,192 over 256",
            two["decode"] / measure(2, capacity=8192)["decode"],
            at_most=1.1,
        )
        print(f"compilations for two new prompt lengths: {two['compiled']} (target 0)")
    if "memory" in parts:
        for dtype in ("float32", "float16", "bfloat16"):
            run = two if dtype == "float32" else measure(2, dtype)
            sizes = ", ".join(f"{name} {run[name] / 1e6:.0f} MB" for name in ("shard", "private"))
            print(f"{dtype}: {sizes}, decode {run['decode']:.1f} tokens/s")
            report(
                f"{dtype} private memory over 1.3 shards + 200 MB",
                run["private"] / (1.3 * run["shard"] + 200e6),
                at_most=1,
            )


if __name__ == "__main__":
    if sys.argv[1:2] in (["ours"], ["theirs"]):
        if figures := ours(sys.argv[2], int(sys.argv[3])) if sys.argv[1] == "ours" else theirs():
            print(json.dumps(figures))
    else:
        main(sys.argv[1:] or ["speed", "scaling", "memory"])
