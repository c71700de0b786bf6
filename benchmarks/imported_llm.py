"""SmolLM2-135M on two ranks, imported and partitioned, beside the sample's own sharding of it."""

from __future__ import annotations

import json
import statistics
import sys
import time
import warnings

import numpy as np

from benchmarks._report import ROOT, launch, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS, TURNS = 64, 8, 9


def time_both() -> None:
    """One rank: the two take turns, so that a change in the machine's load meets both."""
    sys.path.insert(0, str(ROOT / "samples/llm_tp"))
    import generate
    from checkpoint import Checkpoint

    warnings.simplefilter("ignore")
    checkpoints = {"by hand": Checkpoint(MODEL), "imported": Checkpoint(MODEL, imported=True)}
    models = {name: generate.Model(x, generate.DTYPES["float32"], PROMPT + STEPS) for name, x in checkpoints.items()}
    ids = np.random.default_rng(0).integers(0, 40000, PROMPT + STEPS).tolist()
    calls = [("prefill", 0, PROMPT), *(("decode", at, at + 1) for at in range(PROMPT, PROMPT + STEPS))]
    seconds: dict[str, list[float]] = {}
    for _ in range(TURNS):
        last = []
        for name, model in models.items():
            for stage, start, end in calls:
                started = time.perf_counter()
                logits = model.logits(ids[start:end], start)
                seconds.setdefault(f"{stage}, {name}", []).append(time.perf_counter() - started)
            last.append(logits)
        np.testing.assert_allclose(last[0], last[1], atol=2e-3)
    if generate.RANK == 0:
        print(json.dumps({name: statistics.median(times) for name, times in seconds.items()}))


def main() -> None:
    seconds = launch(2, "benchmarks.imported_llm", "rank")
    print("ms:", "; ".join(f"{name} {value * 1e3:.1f}" for name, value in seconds.items()))
    for stage in ("prefill", "decode"):
        ratio = seconds[f"{stage}, by hand"] / seconds[f"{stage}, imported"]
        report(f"{stage}, imported speed over hand-sharded", ratio, at_least=0.9)


if __name__ == "__main__":
    time_both() if sys.argv[1:] else main()
