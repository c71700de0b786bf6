"""The sample's step on two ranks beside PyTorch with gloo, and its start-up beside `import torch`."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

from benchmarks._report import ROOT, launch, report
from samples.hcom_tp import make_pfa_hcom_graph as sample

BUILD_AND_DUMP = """
from samples.hcom_tp.make_pfa_hcom_graph import DumpFormat, build_graph
build_graph(2).dump_to_file(DumpFormat.kOnnx, "benchmark")
"""


def torch_step(feeds: sample.Arrays, dtype_name: str) -> Callable[[], object]:
    import torch
    import torch.distributed as dist
    import torch.nn.functional as F

    x = {name: torch.from_numpy(array).to(getattr(torch, dtype_name)) for name, array in feeds.items()}

    @torch.inference_mode()
    def step() -> object:
        q, k, v = (
            torch.unflatten(x[name], -1, (-1, sample.HEAD_SIZE)).transpose(1, 2) for name in ("query", "key", "value")
        )
        partial = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) @ x["projection"]
        dist.all_reduce(partial)
        return F.rms_norm(x["residual"] + partial, [sample.HIDDEN], x["gamma"], 1e-6)

    return step


def time_steps() -> None:
    """One rank: the three contenders take turns, so that a change in the machine's load meets them all."""
    import torch.distributed as dist

    from ge_builder.ge_global import GeApi
    from ge_builder.session import Session

    rank = int(os.environ["RANK_ID"])
    dist.init_process_group("gloo")
    GeApi.ge_initialize({"ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"], "ge.exec.rankId": str(rank)})
    session, data = Session(), sample.make_data()
    session.add_graph(0, sample.build_graph(2))
    feeds = sample.shard(data, rank, 2)
    steps = {
        "ours": lambda: session.run_graph(0, feeds)[0],
        **{name: torch_step(feeds, name) for name in ("float32", "float16")},
    }
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for name, step in steps.items():
        np.testing.assert_allclose(np.asarray(step()), sample.unsharded(data), atol=2e-2, err_msg=name)
    for _ in range(5):
        for name, step in steps.items():
            for _ in range(4 if name == "float16" else 40):
                started = time.perf_counter()
                step()
                seconds[name].append(time.perf_counter() - started)
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps({name: statistics.median(times) for name, times in seconds.items()}))


def seconds_to_run(program: str) -> float:
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(5):
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", program],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT)},
                check=True,
                timeout=120,
            )
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    step = launch(2, "benchmarks.sample", "rank")
    print("one step on 2 ranks, ms:", ", ".join(f"{name} {seconds * 1e3:.2f}" for name, seconds in step.items()))
    report("our speed over PyTorch with gloo", min(step["float32"], step["float16"]) / step["ours"], at_least=1.3)
    ours, theirs = seconds_to_run(BUILD_AND_DUMP), seconds_to_run("import torch")
    print(f"a new process, s: import, build and dump {ours:.2f}, import torch {theirs:.2f}")
    report("our start-up time over that of import torch", ours / theirs, at_most=0.6)


if __name__ == "__main__":
    time_steps() if sys.argv[1:] else main()
