"""SmolLM2-135M on two cores beside transformers: `python -m benchmarks.llm [speed] [scaling] [memory]`.

The contenders stay loaded and take short turns, and a ratio is the median over the rounds, because a shared machine's
speed drifts from one second to the next.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks._report import ROOT, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [(index * 7919) % 49152 for index in range(256)]
CONTEXT, STEPS, ROUNDS = 32, 8, 15
ONE_THREAD = {"GE_BUILDER_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
QUIET = {"PYTHONWARNINGS": "ignore", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
Figures = dict[str, float]


def one_turn(step: Callable[[list[int], int], int]) -> Figures:
    """Tokens per second. `step(tokens, start)` gives the next token."""

    def timed(tokens: list[int], start: int) -> tuple[float, int]:
        started = time.perf_counter()
        token = step(tokens, start)
        return time.perf_counter() - started, token

    prefill = timed(PROMPT, 0)[0]
    decode = [timed(PROMPT[:CONTEXT], 0)]
    for position in range(CONTEXT, CONTEXT + STEPS):
        decode.append(timed([decode[-1][1]], position))
    return {"prefill": len(PROMPT) / prefill, "decode": 1 / statistics.median(t for t, _ in decode[1:])}


def serve_transformers() -> None:
    import torch
    import transformers

    torch.set_num_threads(2)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cache = None

    def step(tokens: list[int], start: int) -> int:
        nonlocal cache
        with torch.inference_mode():
            done = model(torch.tensor([tokens]), cache=cache if start else None, logits_to_keep=1)
        cache = done.cache
        return int(done.logits[0, -1].argmax())

    while sys.stdin.readline():
        print(json.dumps(one_turn(step)), flush=True)


def serve_ours(dtype: str, capacity: int) -> None:
    """One rank. Rank 0 reports, since it has the largest shard."""
    sys.path.insert(0, str(ROOT / "samples/llm_tp"))
    import generate
    from checkpoint import Checkpoint
    from models import build

    from ge_builder import comm

    generate.say = lambda text: None
    checkpoint = Checkpoint(MODEL)
    model = generate.Model(checkpoint, generate.DTYPES[dtype], capacity)
    graph = build(checkpoint, "decode", generate.RANK, generate.WORLD_SIZE, generate.DTYPES[dtype], capacity)
    weights = [node for node in graph.get_all_nodes() if node.type == "Variable" and node.name.endswith("weight")]
    shard = sum(math.prod(node.get_output_desc(0).shape) for node in weights) * (4 if dtype == "float32" else 2)
    logged: list[str] = []
    logger = logging.getLogger("ge_builder")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: bool(logged.append(record.getMessage())))  # type: ignore[func-returns-value]

    while comm.world().broadcast(np.array(generate.RANK == 0 and bool(sys.stdin.readline())), root=0):
        speeds = one_turn(lambda tokens, start: int(model.logits(tokens, start).argmax()))
        fields = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
        private = sum(int(fields[name].split()[0]) * 1024 for name in ("Private_Clean", "Private_Dirty"))
        compiled = sum(message.startswith("compiled") for message in logged)
        if generate.RANK == 0:
            print(json.dumps(speeds | {"compiled": compiled, "private": private, "shard": shard}), flush=True)


def serve_stream() -> None:
    """Only pass a vector through this rank's part of as many weights, which is all that memory allows a decoder."""
    from ge_builder import comm

    world, vector = comm.world(), np.ones(576, np.float32)
    matrices = np.ones((152 // world.size, 576, 1536), np.float32)

    def step(tokens: list[int], start: int) -> int:
        return int(world.all_reduce((vector @ matrices)[0, 0]))

    while world.broadcast(np.array(world.rank == 0 and bool(sys.stdin.readline())), root=0):
        speeds = one_turn(step)
        if world.rank == 0:
            print(json.dumps(speeds), flush=True)


def take_turns(rounds: int, **contenders: tuple[object, ...]) -> dict[str, list[Figures]]:
    """A contender is its ranks and then the arguments of `serve`. Its first turn only warms up."""
    turns: dict[str, list[Figures]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, (ranks, *settings) in contenders.items():
            command = ["-m", "ge_builder", "run", "-n", ranks, "--untagged", 0, "-m", "benchmarks.llm", "serve"]
            jobs[name] = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, *map(str, [*command, *settings])],
                    cwd=ROOT,
                    env=os.environ | ONE_THREAD | QUIET,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    bufsize=1,
                )
            )
        for _ in range(1 + rounds):
            for name, job in jobs.items():
                assert job.stdin and job.stdout
                job.stdin.write("turn\n")
                turns[name].append(json.loads(job.stdout.readline() or sys.exit(f"the job {name} failed")))
    return {name: figures[1:] for name, figures in turns.items()}


def ratio(figure: str, first: list[Figures], second: list[Figures]) -> float:
    return statistics.median(a[figure] / b[figure] for a, b in zip(first, second, strict=True))


def main(parts: list[str]) -> None:
    if "speed" in parts:
        turns = take_turns(
            ROUNDS,
            two_ranks=(2, "float32", 256),
            one_rank=(1, "float32", 256),
            transformers=(1, "transformers"),
            two_streams=(2, "stream"),
            one_stream=(1, "stream"),
        )
        two, one, theirs, two_streams, one_stream = turns.values()
        for name, figures in list(turns.items())[:3]:
            prefill, decode = (statistics.median(turn[key] for turn in figures) for key in ("prefill", "decode"))
            print(f"{name}, tokens/s: prefill of 256 {prefill:.0f}, decode {decode:.1f}")
        report("decoding over transformers on 2 threads", ratio("decode", two, theirs), at_least=2)
        report("decoding over our 1 rank on 1 thread", ratio("decode", two, one), at_least=1.3)
        print(f"  only reading the weights, 2 cores over 1: {ratio('decode', two_streams, one_stream):.2f}x")
        report("prefill over transformers", ratio("prefill", two, theirs), at_least=1)
    if "scaling" in parts:
        small, large = take_turns(ROUNDS, small=(2, "float32", 256), large=(2, "float32", 8192)).values()
        report("a token's time with a cache of 8,192 over one of 256", ratio("decode", small, large), at_most=1.1)
        print(f"compilations for two new prompt lengths: {small[-1]['compiled']} (target 0)")
    for dtype in ("float32", "float16", "bfloat16") if "memory" in parts else ():
        (last,) = take_turns(1, only=(2, dtype, 256))["only"]
        sizes = ", ".join(f"{name} {last[name] / 1e6:.0f} MB" for name in ("shard", "private"))
        print(f"{dtype}: {sizes}, decode {last['decode']:.1f} tokens/s")
        report("  private memory over 1.3 shards + 200 MB", last["private"] / (1.3 * last["shard"] + 200e6), at_most=1)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", "transformers"]:
            serve_transformers()
        case ["serve", "stream"]:
            serve_stream()
        case ["serve", dtype_name, tokens]:
            serve_ours(dtype_name, int(tokens))
        case wanted:
            main(wanted or ["speed", "scaling", "memory"])
