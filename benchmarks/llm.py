"""SmolLM2 on two cores, beside llama.cpp and a loop that only reads the weights.

The contenders stay loaded and take short turns, and a ratio is the median over the rounds, because a shared machine's
speed drifts from one second to the next.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks._gguf import gguf_file
from benchmarks._llm_jobs import PROMPT, QUIET, STEPS, Figures, job
from benchmarks._report import ROOT, report, timed

PEERS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int8": "Q8_0", "w8a8": "Q8_0", "int4": "Q4_0"}
ROUNDS = {"prefill": 3, "decode": 7}


def take_turns(rounds: int, *turns: tuple[Callable[[str], Figures], str]) -> list[list[Figures]]:
    """Each contender's figures in each round. The pause lets the last one's threads stop spinning."""
    figures: list[list[Figures]] = [[] for _ in turns]
    for _ in range(rounds):
        for own, (ask, turn) in zip(figures, turns, strict=True):
            time.sleep(0.03)
            own.append(ask(turn))
    return figures


def speed(figures: Sequence[Figures]) -> str:
    return f"{statistics.median(turn['speed'] for turn in figures):.1f}"


def ratio(first: Sequence[Figures], second: Sequence[Figures]) -> float:
    return float(statistics.median(a["speed"] / b["speed"] for a, b in zip(first, second, strict=True)))


def against_llama_cpp(folder: Path, model: str, width: str, ranks: int) -> None:
    path = gguf_file(folder, model, PEERS[width])
    with (
        job(ranks, "ours", folder, width, PROMPT, threads=2 // ranks) as ours,
        job(1, "llama_cpp", folder, path) as peer,
        job(2, "reader") as reader,
    ):
        weights = str(ours("prefill")["weights"])
        take_turns(1, (peer, "prefill"), (reader, weights))
        own, theirs, reading = take_turns(ROUNDS["decode"], (ours, "decode"), (peer, "decode"), (reader, weights))
        own_prefill, their_prefill = take_turns(ROUNDS["prefill"], (ours, "prefill"), (peer, "prefill"))
    pairs = zip(own[0]["tokens"], theirs[0]["tokens"], strict=True)
    alike = next((count for count, (a, b) in enumerate(pairs) if a != b), STEPS)
    print(f"{model} in {width} beside {PEERS[width]}: the first {alike} of {STEPS} greedy tokens are the same")
    if alike < (STEPS if width == "float32" else 1):
        sys.exit("the two do not compute the same model")
    print(f"  tokens/s: decoding {speed(own)}, llama.cpp {speed(theirs)}, only reading {speed(reading)}", end="; ")
    print(f"prefill {speed(own_prefill)}, llama.cpp {speed(their_prefill)}")
    report("  decoding over llama.cpp", ratio(own, theirs), at_least=1)
    report("  decoding over only reading the weights", ratio(own, reading), at_least=0.7)
    report(f"  prefill of {PROMPT} over llama.cpp", ratio(own_prefill, their_prefill), at_least=1)
    private, shard = (own_prefill[-1][name] / 1e6 for name in ("private", "shard"))
    memory = f"  rank 0's private {private:.0f} MB over 1.3 x its shard of {shard:.0f} MB + 300 MB"
    report(memory, private / (1.3 * shard + 300), at_most=1)


def first_token(folder: Path, earlier: Path) -> None:
    def launch(checkout: Path) -> None:
        command = ["-m", "ge_builder", "run", "-n", "2", "samples/llm_tp/generate.py", "--max-new-tokens", "1"]
        variables = os.environ | QUIET | {"PYTHONPATH": str(checkout)}
        command += ["--model", str(folder)]
        subprocess.run([sys.executable, *command], cwd=checkout, env=variables, capture_output=True, check=True)

    rounds = [[timed(launch, checkout) for checkout in (ROOT, earlier)] for _ in range(4)][1:]
    now, then = (statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    what = f"launch to the first token, {now:.1f} s over the earlier checkout's {then:.1f} s"
    report(what, statistics.median(a / b for a, b in rounds), at_most=1.3)


def scaling(folder: Path) -> None:
    with (
        job(2, "ours", folder, "float32", PROMPT) as two,
        job(1, "ours", folder, "float32", PROMPT) as one,
        job(2, "ours", folder, "float32", 8192) as roomy,
        job(1, "transformers", folder) as peer,
    ):
        take_turns(1, *((ask, "prefill") for ask in (two, one, roomy, peer)))
        own, alone, large, theirs = take_turns(ROUNDS["decode"], *((ask, "decode") for ask in (two, one, roomy, peer)))
        own_prefill, their_prefill = take_turns(ROUNDS["prefill"], (two, "prefill"), (peer, "prefill"))
    print(f"decoding, tokens/s: 2 ranks {speed(own)}, 1 rank {speed(alone)}, transformers {speed(theirs)}")
    report("decoding over transformers on 2 threads", ratio(own, theirs), at_least=2)
    report("decoding over our 1 rank on 1 thread", ratio(own, alone), at_least=1.3)
    report("prefill over transformers", ratio(own_prefill, their_prefill), at_least=1)
    report("a token's time with a cache of 8,192 over one of 256", ratio(own, large), at_most=1.1)
    print(f"compilations for a new prompt length: {own_prefill[-1]['compiled']} (target 0)")


def download(model: str) -> Path:
    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{model}-Instruct", allow_patterns=["*.json", "model.safet*"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=("135M", "360M"), default=("135M", "360M"))
    parser.add_argument("--widths", nargs="*", choices=PEERS, default=tuple(PEERS)[:4])
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=2, help="1 gives that rank both threads")
    parser.add_argument("--earlier", type=Path, help="a checkout to compare the time to the first token with")
    parser.add_argument("--scaling", action="store_true", help="also compare with transformers and with one core")
    args = parser.parse_args()
    for model in args.models:
        for width in args.widths:
            against_llama_cpp(download(model), model, width, args.ranks)
    if args.earlier:
        first_token(download("135M"), args.earlier.resolve())
    if args.scaling:
        scaling(download("135M"))


if __name__ == "__main__":
    main()
