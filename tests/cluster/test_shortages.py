"""Jobs that run short of disk space or descriptors, and a launcher whose keeper does not answer."""

import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from ge_builder.cluster import _keeper, _supervisor
from ge_builder.cluster.job_folder import new_job_folder
from ge_builder.cluster.launcher import launch
from ge_builder.cluster.placement import local_table, place
from ge_builder.error import GeError
from tests.support.environment import require
from tests.support.jobs import launched, state_of, wait_until
from tests.support.processes import execute, script

RUN = [sys.executable, "-m", "ge_builder", "run"]
SLEEPERS = ["-n", 2, "sh", "-c", "echo $PPID >keeper; touch pid.$$; until [ -e go ]; do sleep 0.05; done"]


def stopped_keeper():
    """Stop the keeper of `SLEEPERS`, and give the pids of the job."""
    wait_until(lambda: len(list(Path().glob("pid.*"))) == 2)
    keeper = int(Path("keeper").read_text())
    os.kill(keeper, signal.SIGSTOP)
    return [keeper, *(int(path.suffix[1:]) for path in Path().glob("pid.*"))]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9), (None, 0)])
def test_a_stopped_keeper_holds_up_no_ending(number, status):
    with launched(*SLEEPERS) as job:
        pids = stopped_keeper()
        job.send_signal(number) if number else Path("go").touch()
        assert job.wait(60) == status
    wait_until(lambda: not any(map(state_of, pids)))


def test_a_keeper_that_does_not_answer_is_killed_with_the_ranks(monkeypatch):
    deaf = script(
        """
        import os, signal, subprocess, time
        child = subprocess.Popen(["sleep", "300"])
        with open("pids", "w") as file:
            print(os.getpid(), child.pid, file=file)
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(300)
        """
    )
    monkeypatch.setattr(_keeper, "__file__", str(deaf))
    monkeypatch.setattr(_supervisor, "_KEEPER_TIME", 0.2)
    assert launch(["true"], place(local_table(1))).status == 128 + signal.SIGTERM
    wait_until(lambda: not any(map(state_of, Path("pids").read_text().split())))


def test_a_full_folder_neither_ends_a_job_nor_hides_a_deadlock():
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    program = script(
        """
        import contextlib, os, time
        from ge_builder.comm import world

        comm = world()
        comm.barrier()
        if comm.rank == 0:
            with contextlib.suppress(OSError), open(os.environ["TMPDIR"] + "/fill", "wb", 0) as file:
                while True:
                    file.write(bytes(4096))
        comm.barrier()
        time.sleep(0.4 * comm.rank)
        print(comm.all_reduce(comm.rank + 1))
        if comm.rank < 2:
            comm.group("pair", [0, 1]).barrier() if comm.rank else comm.barrier()
        else:
            comm.barrier()
        """
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        mounted = [*private, "sh", "-c", f'mount -t tmpfs -o size=256k none {folder} && exec "$@"', "-"]
        require(execute(*mounted, "true", status=None).returncode == 0, "a tmpfs can't be mounted")
        done = execute(*mounted, *RUN, "-n", 3, program, status=1, TMPDIR=folder, HCCL_EXEC_TIMEOUT=60)
    assert done.stdout.count("] 6\n") == 3 and "Deadlock: ranks wait for each other" in done.stderr


def test_a_low_soft_limit_is_raised_and_a_low_hard_one_is_named():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        execute("sh", "-c", 'ulimit -Sn 16; exec "$@"', "-", *RUN, "-n", 8, "--log-dir", "logs", "true", TMPDIR=folder)
        done = execute("sh", "-c", 'ulimit -n 16; exec "$@"', "-", *RUN, "-n", 8, "true", status=1, TMPDIR=folder)
        assert "may have 16; raise `ulimit -n`" in done.stderr and os.listdir(folder) == []


def test_a_job_s_folder_is_removed_even_with_no_descriptor_left():
    limits, opened = resource.getrlimit(resource.RLIMIT_NOFILE), []
    try:
        with pytest.raises(GeError, match="ulimit -n"), new_job_folder() as folder:
            (folder / "orders").touch()
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 1, limits[1]))
            while True:
                opened.append(os.open(os.devnull, os.O_RDONLY))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        list(map(os.close, opened))
    assert not folder.exists()


@pytest.mark.parametrize("first", ["", "world().barrier()"], ids=["in the first call", "in a long wait"])
def test_a_rank_with_no_descriptor_left_says_so(first):
    program = script(
        f"""
        import contextlib, os, resource, time
        from ge_builder.comm import world

        comm = world()
        {first}
        if comm.rank == 1:
            time.sleep(60)
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        with contextlib.suppress(OSError):
            while True:
                last = os.open(os.devnull, os.O_RDONLY)
        try:
            comm.barrier()
        finally:
            os.closerange(last - 4, last + 1)
        """
    )
    done = execute(*RUN, "-n", 2, program, status=1)
    assert "CommError: rank 0 can't communicate: too many open files" in done.stderr and "ulimit -n" in done.stderr
