"""The four collectives from 1 KB to 64 MB beside MPI and gloo, with every check on, in under a minute on 2 ranks.

    python -m benchmarks.collectives [--ranks 2 8] [--plot docs/img/collectives.png]

The three libraries run in the same processes and take turns. The size is that of a rank's larger buffer.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks._report import ROOT, report
from ge_builder.cluster import RankTable
from ge_builder.comm import Communicator, world

SIZES = [1024 * 4**power for power in range(9)]
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
LIBRARIES = ["ge_builder", "MPI", "gloo"]
IN_PLACE = "ge_builder, in place"
"""gloo's all-reduce works only in place, so this is what it is compared with."""
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
Times = dict[str, dict[str, list[float]]]
"""Microseconds for each collective, library and size."""


def contest(comm: Communicator, calls: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Each call's median microseconds on the slowest rank, over batches that take turns."""

    def batch(call: Callable[[], object], repeats: int) -> float:
        comm.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return float(comm.all_reduce((time.perf_counter() - start) / repeats, "max"))

    for call in calls.values():
        call()
    # The quickest of a few tries: the first calls after another library's wait for its threads to go to sleep.
    quickest = {name: min(batch(call, 1) for _ in range(2)) for name, call in calls.items()}
    repeats = {name: int(np.clip(0.015 / seconds, 1, 2000)) for name, seconds in quickest.items()}
    samples = [{name: batch(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(sample[name] for sample in samples) for name in calls}


def contenders(comm: Communicator, collective: str, size: int) -> dict[str, Callable[[], object]]:
    import torch
    from mpi4py import MPI
    from torch import distributed

    count, share = size // 4, size // 4 // comm.size
    x = np.random.default_rng(comm.rank).standard_normal(share if collective == "all_gather" else count, np.float32)
    ours, theirs = (np.empty(share if collective == "reduce_scatter" else count, np.float32) for _ in range(2))
    mpi = {
        "all_reduce": MPI.COMM_WORLD.Allreduce,
        "all_gather": MPI.COMM_WORLD.Allgather,
        "reduce_scatter": MPI.COMM_WORLD.Reduce_scatter_block,
        "all_to_all": MPI.COMM_WORLD.Alltoall,
    }[collective]
    given, filled = torch.from_numpy(x), torch.zeros(len(ours))
    gloo: Callable[[], object] = {
        "all_reduce": lambda: distributed.all_reduce(filled),
        "all_gather": lambda: distributed.all_gather_into_tensor(filled, given),
        "reduce_scatter": lambda: distributed.reduce_scatter_tensor(filled, given),
        "all_to_all": lambda: distributed.all_to_all_single(filled, given),
    }[collective]
    method = getattr(comm, collective)
    calls: dict[str, Callable[[], object]] = {
        "ge_builder": lambda: method(x, out=ours),
        "MPI": lambda: mpi(x, theirs),
        "gloo": gloo,
    }
    calls["ge_builder"]()
    calls["MPI"]()
    np.testing.assert_allclose(ours[:: len(ours) // 16], theirs[:: len(ours) // 16], atol=1e-5)
    if collective == "all_reduce":
        zeros = np.zeros(count, np.float32)
        calls[IN_PLACE] = lambda: comm.all_reduce(zeros, out=zeros)
        for name, dtype in HALVES.items():
            calls[name] = functools.partial(comm.all_reduce, x.astype(dtype), out=np.empty(count, dtype))
    return calls


def as_one_rank(folder: Path, collectives: list[str]) -> None:
    import torch
    from mpi4py import MPI

    rank, ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    os.environ["RANK_ID"] = str(rank)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    times: Times = {collective: {} for collective in collectives}
    for collective in collectives:
        for size in SIZES:
            calls = contenders(world(), collective, size)
            for name, microseconds in contest(world(), calls, 9 if ranks == 2 else 3).items():
                times[collective].setdefault(name, []).append(microseconds)
    torch.distributed.destroy_process_group()
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(times))


def measure(ranks: int, collectives: list[str]) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        RankTable.local(range(ranks)).save(f"{folder}/table.json")
        job = {"RANK_TABLE_FILE": f"{folder}/table.json", "GE_BUILDER_JOB_DIR": folder, "GLOO_SOCKET_IFNAME": "lo"}
        program = [sys.executable, "-W", "ignore", "-m", "benchmarks.collectives", "--as-rank", folder]
        command = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks), *program, "--only", *collectives]
        subprocess.run(command, cwd=ROOT, env=os.environ | job, stdin=subprocess.DEVNULL, check=True, timeout=3600)
        times: Times = json.loads(Path(folder, "times.json").read_text())
    return times


def label(size: int) -> str:
    return f"{size >> 20} MB" if size >> 20 else f"{size >> 10} KB"


def print_table(ranks: int, times: Times) -> None:
    for collective, rows in times.items():
        print(f"\n{f'{collective}, {ranks} ranks, µs':30}" + "".join(f"{label(size):>10}" for size in SIZES))
        for name, row in rows.items():
            title = f"{name}, as many elements" if name in HALVES else name
            print(f"  {title:28}" + "".join(f"{value:10,.{int(value < 100)}f}" for value in row))


def print_targets(times: Times) -> None:
    print("\nSpeed against MPI on 2 ranks")
    for collective, rows in times.items():
        speeds = np.array(rows["MPI"]) / rows["ge_builder"]
        report(f"  {collective}, geometric mean", statistics.geometric_mean(speeds), at_least=1.3)
        report(f"  {collective}, at the worst size ({label(SIZES[speeds.argmin()])})", speeds.min(), at_least=0.8)
    if "all_reduce" in times:
        print_all_reduce_targets(times["all_reduce"])


def print_all_reduce_targets(all_reduce: dict[str, list[float]]) -> None:
    ours, mpi, gloo = (np.array(all_reduce[name]) for name in LIBRARIES)
    sizes = np.array(SIZES)
    print("\nfloat32 all-reduce on 2 ranks")
    speed = statistics.geometric_mean((mpi / ours)[sizes >= 64 << 10])
    report("  speed against MPI, geometric mean from 64 KB up", speed, at_least=1.2)
    report("  time against MPI at 1 KB", ours[0] / mpi[0], at_most=3)
    report("  speed against gloo, both in place, at the worst size", min(gloo / all_reduce[IN_PLACE]), at_least=2)
    for name in HALVES:
        ratios, large = np.array(all_reduce[name]) / ours, sizes // 4 >= 256 << 10
        report(f"  {name} time against float32, worst from 256 K elements up", max(ratios[large]), at_most=2)
        report(f"  {name} time against float32, worst below", max(ratios[~large]), at_most=4)


def plot(results: Mapping[int, Times], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.2 * len(results)), layout="constrained")
    grid: Any = figure.subplots(len(results), len(next(iter(results.values()))), sharey="row", squeeze=False)
    for row, (ranks, times) in zip(grid, results.items(), strict=True):
        for axes, (collective, rows) in zip(row, times.items(), strict=True):
            for name, style in zip(LIBRARIES, ("o-", "s--", "^:"), strict=True):
                axes.loglog(SIZES, rows[name], style, label=name, markersize=4)
            axes.set_title(f"{collective}, {ranks} ranks")
            axes.set_xticks(SIZES[::2], map(label, SIZES[::2]))
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        row[0].set_ylabel("µs per call (lower is better)")
    grid[0][0].legend()
    figure.suptitle(f"float32 collectives on {len(os.sched_getaffinity(0))} CPU cores")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8], default=[2])
    parser.add_argument("--only", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--plot", type=Path, metavar="PNG")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        as_one_rank(arguments.as_rank, arguments.only)
        return
    results = {}
    for ranks in arguments.ranks:
        results[ranks] = measure(ranks, arguments.only)
        print_table(ranks, results[ranks])
    if 2 in results:
        print_targets(results[2])
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
