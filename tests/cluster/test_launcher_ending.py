"""How a job ends: the first failure, signals, and that nothing is left behind."""

import os
import signal
from pathlib import Path

import pytest

from ge_builder.cluster import Rank, RankTable
from ge_builder.cluster.job_folder import new_job_folder
from ge_builder.error import GeError
from tests.support.jobs import launched, state_of, wait_until
from tests.support.processes import cli, script

AFTER = 'after() { until [ -e "$GE_BUILDER_JOB_DIR/exited.$1" ]; do sleep 0.02; done; }\n'
FAMILY = """
    echo "$GE_BUILDER_JOB_DIR" >folder
    stubborn='trap "" TERM INT HUP; touch pid.$$; exec sleep 300'
    (setsid sh -c "$stubborn" &)
    sh -c "$stubborn" &
    touch pid.$$
"""
"""A rank with a child, and with an orphan in another session. Both ignore every signal that they can."""


def ranks(*commands):
    """The arguments that run one shell command per rank."""
    for rank, command in enumerate(commands):
        Path(f"rank_{rank}.sh").write_text(AFTER + command)
    return ["-n", len(commands), "sh", "rank_{rank}.sh"]


def summary_of(done):
    return done.stderr[done.stderr.index("ge-builder run: ") :].removeprefix("ge-builder run: ").splitlines()


def family(count):
    wait_until(lambda: len(list(Path().glob("pid.*"))) == count)
    return [int(path.suffix[1:]) for path in Path().glob("pid.*")]


def leftovers(pids):
    return [pid for pid in pids if state_of(pid)] + [
        path for path in Path("folder").read_text().split() if Path(path).exists()
    ]


def test_the_first_failure_leads_and_the_rest_are_stopped():
    commands = [
        FAMILY + "exec sleep 300",
        "after 2; echo second >&2; exit 9",
        "until [ -e go ]; do sleep 0.02; done; seq 100 >&2; exit 7",
    ]
    with launched(*ranks(*commands), text=True) as job:
        pids = family(3)
        Path("go").touch()
        stdout, stderr = job.communicate(timeout=30)
    assert (job.returncode, stdout, leftovers(pids)) == (7, "", [])
    assert "[rank 1] second\n" in stderr
    assert stderr.partition("ge-builder run: ")[2].splitlines() == [
        "rank 2 failed first: it exited with status 7",
        "  its last lines on stderr:",
        *(f"    {number}" for number in range(86, 101)),
        "  rank 1: exited with status 9",
        "  rank 0: stopped by the launcher",
    ]


def test_a_rank_that_ends_well_lets_the_others_finish():
    done = cli("run", *ranks("true", 'after 0; sleep 2.3; cat "$GE_BUILDER_JOB_DIR/exited.0"'))
    assert (done.stdout, done.stderr) == ("[rank 1] 0\n", "")


def test_a_signal_is_named_and_gives_the_shells_status():
    done = cli("run", *ranks("true", "kill -SEGV $$"), status=128 + signal.SIGSEGV)
    assert summary_of(done)[0] == "rank 1 failed first: it was killed by SIGSEGV"


def test_a_victim_does_not_lead_though_it_ends_sooner():
    program = script("""
        import os, sys, time
        import numpy as np
        from ge_builder.es import GraphBuilder
        from ge_builder.es.all import HcomAllReduce
        from ge_builder.ge_global import GeApi
        from ge_builder.session import Session

        rank = os.environ["RANK_ID"]
        GeApi.ge_initialize({"ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"], "ge.exec.rankId": rank})
        if rank == "1":
            print("the real cause", file=sys.stderr)
            GeApi.ge_finalize()
            while not os.path.exists(os.environ["GE_BUILDER_JOB_DIR"] + "/exited.0"):
                time.sleep(0.02)
            time.sleep(2.3)
            os._exit(5)
        builder, session = GraphBuilder(), Session()
        total = HcomAllReduce(builder.create_input(0), reduction="sum", group="hccl_world_group")
        session.add_graph(0, builder.build_and_reset([total]))
        try:
            session.run_graph(0, [np.ones(2, np.float32)])
        except RuntimeError:
            sys.exit(255)
    """)
    assert summary_of(cli("run", "-n", 2, program, status=5)) == [
        "rank 1 failed first: it exited with status 5",
        "  its last lines on stderr:",
        "    the real cause",
        "  rank 0: exited with status 255 after losing a peer",
    ]


def test_a_rank_that_raised_and_hangs_still_leads():
    raises = "echo 'Traceback (most recent call last):' >&2; echo KeyError >&2; exec sleep 300"
    summary = summary_of(cli("run", *ranks("echo 'ge_builder.error.PeerLost: rank 1' >&2; exit 1", raises), status=1))
    assert summary[0].startswith("rank 1 failed first: it had raised an exception")
    assert "    KeyError" in summary


@pytest.mark.parametrize("error", ["PeerLost", "CommTimeout"])
def test_victims_alone_point_to_the_other_hosts(error):
    RankTable([Rank(0, "a", 0, "192.0.2.1"), Rank(1, "b", 0, "192.0.2.2")]).save("hosts.json")
    options = ["--rank-table", "hosts.json", "--node-rank", 1, "--master-addr", "127.0.0.1"]
    done = cli("run", *options, "sh", "-c", f"echo {error}: rank 0 >&2; exit 1", status=1, HCCL_CONNECT_TIMEOUT=100_000)
    assert "other hosts" in summary_of(done)[-1]


def test_a_full_disk_is_named():
    Path("logs").mkdir()
    Path("logs/rank_0.log").symlink_to("/dev/full")
    assert "logs/rank_0.log can't be written" in cli("run", "--log-dir", "logs", "echo", status=1).stderr
    with pytest.raises(GeError, match=r"No space left.*TMPDIR"), new_job_folder():
        Path("/dev/full").write_text("orders")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_every_descendant_ends_with_the_launcher(number):
    polite = "trap 'touch tidied; exit' INT TERM" + FAMILY + "wait"
    with launched(*ranks(polite, "trap '' INT TERM" + FAMILY + "wait")) as job:
        pids = family(6)
        os.killpg(job.pid, number)  # as a terminal, or `timeout`, does it
        if number == signal.SIGKILL:
            wait_until(lambda: not leftovers(pids), 30)
        else:
            assert job.wait(30) == 128 + number
            assert (leftovers(pids), job.stderr.read()) == (
                [],
                f"ge-builder run: stopped the job on {number.name}\n".encode(),
            )
    assert Path("tidied").exists()


def test_a_daemon_does_not_outlive_a_job_that_ends_well():
    assert cli("run", *ranks("setsid sleep 300 & echo $! >daemon", "true")).stderr == ""
    assert state_of(int(Path("daemon").read_text())) is None


def test_the_ranks_end_if_their_keeper_is_killed():
    with launched(
        *ranks('echo "$GE_BUILDER_JOB_DIR" >folder; echo $PPID >keeper; sleep 300 & touch pid.$! pid.$$; wait')
    ) as job:
        pids = family(2)
        os.kill(int(Path("keeper").read_text()), signal.SIGKILL)
        assert job.wait(30) == 1
    wait_until(lambda: not leftovers(pids), 30)


def test_ctrl_z_suspends_the_ranks_too():
    with launched(*ranks("touch pid.$$; exec sleep 300")) as job:
        pids = [job.pid, *family(1)]
        job.send_signal(signal.SIGTSTP)
        wait_until(lambda: set(map(state_of, pids)) == {"T"})
        job.send_signal(signal.SIGCONT)
        wait_until(lambda: set(map(state_of, pids)) == {"S"})
        job.terminate()
        assert job.wait(30) == 128 + signal.SIGTERM
