"""The back end "ge" of `torch.distributed`, in real processes."""

import json
import re
import sys
from pathlib import Path

import pytest

from benchmarks._network import Network, free_port
from tests.comm.jobs import Jobs
from tests.support.processes import cli, execute, script

PROGRAM = Path(__file__).with_name("checks.py")
CHECKS = re.findall(r"^def (check_\w+)", PROGRAM.read_text(), re.MULTILINE)


def results_in(folder, size):
    return [json.loads(Path(folder, f"results{rank}.json").read_text()) for rank in range(size)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backend")
    cli("run", "-n", 2, PROGRAM, cwd=folder)
    return results_in(folder, 2)


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks_of_the_launcher(results, check):
    for result in results:
        assert not result[check], result[check]


@pytest.mark.slow
def test_on_two_uneven_hosts_that_know_only_torchs_variables():
    jobs = Jobs()
    with Network() as network:
        variables = network.variables | {"GLOO_SOCKET_IFNAME": network.interface, "WORLD_SIZE": 3, "SEVERAL_HOSTS": 1}
        try:
            ranks = [
                jobs.start(PROGRAM, "", "", network.prefix(host), RANK=rank, OMP_NUM_THREADS=1, **variables)
                for rank, host in enumerate([0, 1, 0])
            ]
            for rank in ranks:
                rank.ends(timeout=200)
        finally:
            jobs.end_all()
    assert results_in(".", 3) == [dict.fromkeys(CHECKS, "")] * 3
    assert jobs.leftovers() == []


FAULTS = """
import os, time
from datetime import timedelta
import torch, torch.distributed as dist
import ge_builder.torch_backend
from ge_builder.error import CommError

def cycle(rank):
    dist.recv(torch.zeros(3), 1 - rank)
def sends(rank):
    dist.send(torch.zeros(3), 1 - rank)
def transfer_and_collective(rank):
    dist.barrier(async_op=True).wait() if rank else dist.recv(torch.zeros(3), 1)
def late(rank):
    time.sleep(2) if rank else dist.barrier(dist.new_group([0, 1], timeout=timedelta(seconds=0.5)))
def left(rank):
    dist.isend(torch.zeros(3), 0, tag=1) if rank else dist.recv(torch.zeros(3), 1)
def killed(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    if rank:
        os.kill(os.getpid(), 9)
    model(torch.ones(3)).sum().backward()

def main(rank):
    for fault in (cycle, sends, transfer_and_collective, late, left, killed):
        address = f"file://{os.getcwd()}/{fault.__name__}.store"
        dist.init_process_group("ge", init_method=address, rank=rank, world_size=2)
        start = time.monotonic()
        try:
            fault(rank)
        except CommError as error:
            print(type(error).__name__, time.monotonic() - start, error, file=open(f"{fault.__name__}{rank}", "w"))
        dist.destroy_process_group()

ranks = [torch.multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(2)]
[process.start() for process in ranks]
[process.join() for process in ranks]
assert [process.exitcode for process in ranks] == [0, -9]
"""


@pytest.mark.slow
def test_cycles_timeouts_and_lost_peers_are_named():
    execute(sys.executable, script(FAULTS))
    expected = {
        "cycle0": ["Deadlock", "rank 1 waits for rank 0", "receive", "float32[3]", "script.py:9"],
        "cycle1": ["Deadlock", "rank 0 waits for rank 1"],
        "sends0": ["Deadlock", "send", "script.py:11"],
        "transfer_and_collective0": ["Deadlock", "receive", "barrier", "script.py:13"],
        "transfer_and_collective1": ["Deadlock", "receive", "barrier", "script.py:13"],
        "late0": ["CommTimeout", "for rank 1", "the process group's timeout is 0.5 s", "script.py:15"],
        "left0": ["PeerLost", "rank 1 is gone", "script.py:17"],
        "killed0": ["PeerLost", "rank 1 is gone", "was killed", "script.py:22"],
    }
    for name, words in expected.items():
        text = Path(name).read_text()
        assert [word for word in words if word not in text] == [] and float(text.split()[1]) < 20, text


@pytest.mark.slow
def test_under_torchrun_beside_gloo_and_again_after_leaving():
    program = script("""
        import torch, torch.distributed as dist
        import ge_builder.torch_backend
        for _ in range(2):
            dist.init_process_group("ge")
            dist.all_reduce(x := torch.ones(1))
            dist.destroy_process_group()
        dist.init_process_group("gloo")
        dist.all_reduce(x, group=(ours := dist.new_group(backend="ge")))
        dist.all_reduce(x, group=ours, async_op=True) if dist.get_rank() else dist.all_reduce(x, group=ours)
        assert dist.get_rank() or x == 8
    """)
    execute(
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}", program
    )
