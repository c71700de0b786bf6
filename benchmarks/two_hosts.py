"""All-reduce on two hosts of two ranks: shared memory and one gloo link, beside gloo between all four ranks.

    python -m benchmarks.two_hosts [--rate 1gbit]

The hosts are network namespaces on this machine, or loopback where those can't be made. `--rate` slows their cable.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks._network import Network
from benchmarks._report import ROOT, report
from benchmarks.collectives import SIZES, contest, label
from ge_builder.cluster import Rank, RankTable
from ge_builder.comm import world

CASES = [("float16", 2 * 128 * 512 * 2), *(("float32", size) for size in SIZES[:-1])]
"""The first is the sample's."""
_QUIET = {"GE_BUILDER_BACKEND": "cpu", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def bytes_sent() -> int:
    rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    return sum(int(row[9]) for row in rows if row[0] != "lo:")


def as_one_rank(results: Path) -> None:
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    comm, rows = world(), []
    for dtype, size in CASES:
        x = np.zeros(size // np.dtype(dtype).itemsize, dtype)
        calls = {
            "ours": functools.partial(comm.all_reduce, x, out=x),
            "flat": functools.partial(torch.distributed.all_reduce, torch.from_numpy(x)),
        }
        times, sent = contest(comm, calls, 9), {}
        for name, call in calls.items():
            before = bytes_sent()
            call()
            comm.barrier()
            sent[name] = bytes_sent() - before
        rows.append((times, sent))
    torch.distributed.destroy_process_group()
    if comm.rank == 0:
        results.write_text(json.dumps(rows))


def measure(network: Network, folder: Path) -> list[tuple[dict[str, float], dict[str, int]]]:
    RankTable(Rank(rank, "ab"[rank // 2], rank % 2, f"192.0.2.{rank + 1}") for rank in range(4)).save(folder / "t.json")
    run = [sys.executable, "-m", "ge_builder", "run", "--rank-table", str(folder / "t.json")]
    program = ["-m", "benchmarks.two_hosts", "--as-rank", str(folder / "results.json")]
    variables = os.environ | network.variables | {"GLOO_SOCKET_IFNAME": network.interface} | _QUIET
    hosts = [
        subprocess.Popen([*network.prefix(host), *run, "--node-rank", str(host), *program], cwd=ROOT, env=variables)
        for host in (0, 1)
    ]
    try:
        if any(host.wait(900) for host in hosts):
            sys.exit("a host failed")
    finally:
        for host in hosts:
            host.terminate()
    return [tuple(row) for row in json.loads((folder / "results.json").read_text())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", help="the cable's speed, as tc writes it")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        as_one_rank(arguments.as_rank)
        return
    with Network() as network, tempfile.TemporaryDirectory() as folder:
        if arguments.rate:
            network.limit(arguments.rate)
        rows = measure(network, Path(folder))
    print(f"2 hosts of 2 ranks, {'in network namespaces' if network.is_real else 'on loopback'}")
    for (dtype, size), (times, sent) in zip(CASES, rows, strict=True):
        traffic = f"; a host sends {sent['ours']:,} bytes against {sent['flat']:,}" if network.is_real else ""
        print(
            f"{dtype} {label(size):>6}: {times['ours']:9,.0f} µs, flat gloo {times['flat']:9,.0f} µs: "
            f"{times['flat'] / times['ours']:.2f}x as fast{traffic}"
        )
    report("Speed against flat gloo at the worst size", min(t["flat"] / t["ours"] for t, _ in rows), at_least=1.0)


if __name__ == "__main__":
    main()
