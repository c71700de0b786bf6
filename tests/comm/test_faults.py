"""Every fault ends in an error that names it, on every rank that it affects."""

import os
import re
import signal

import pytest

from tests.comm.jobs import FIRST_LINE
from tests.comm.signals import await_mark, mark
from tests.support.jobs import wait_until
from tests.support.processes import cli


def test_the_odd_rank_of_eight_is_singled_out(jobs):
    ranks = jobs.run(
        """
        x = np.ones((8, 64), np.float16)
        for _ in range(2): world().barrier()
        if rank == 5: world().broadcast(x, root=0)
        else: world().all_reduce(x)
        """,
        8,
    )
    for rank in ranks:
        assert rank.fails("CollectiveMismatch") == (
            'collective 3 of group "hccl_world_group" differs between ranks\n'
            f"  ranks 0-4, 6, 7   all_reduce  sum     float16[8,64]   job.py:{FIRST_LINE + 3}\n"
            f"  rank 5            broadcast   root 0  float16[8,64]   job.py:{FIRST_LINE + 2}\n"
        )


def test_each_kind_of_difference_is_named_and_gives_no_result(jobs):
    ranks = jobs.run(
        """
        import pytest
        comm, x = world(), np.ones(1024, np.float32)
        def differs(pattern, kind=CollectiveMismatch):
            return pytest.raises(kind, match=f"(?s){pattern}")
        out = np.zeros(1024 - 24 * rank, np.float32)
        with differs(r"rank 0 .*\\[1024\\].*rank 1 .*\\[1000\\]"): comm.all_reduce(x[: len(out)], out=out)
        assert not out.any()
        with differs(r"\\[0\\].*\\[1000000\\]"): comm.all_reduce(np.ones(1_000_000 * rank))
        with differs("float32.*int32"): comm.all_reduce(x.view(np.int32) if rank else x)
        with differs("sum.*max"): comm.all_reduce(x, "max" if rank else "sum")
        with differs("root 0.*root 1"): comm.broadcast(x, rank)
        with differs("barrier.*all_gather"): comm.all_gather(x) if rank else comm.barrier()
        with differs(r"counts \\[1,1\\].*counts \\[2,1\\]"): comm.all_gather_v(x[:1], [1 + rank, 1])
        with differs("rank 0 sends 2 elements to rank 1, which expects 3"):
            comm.all_to_all_v(x, [2, 2], None, [2 + rank, 2], None)
        with differs(r"a send and its receive.*\\[1024\\].*\\[1000\\]"):
            comm.receive(1000, np.float32, 0) if rank else comm.send(x, 1)
        with differs("tag 1.*tag 2", Deadlock): comm.receive(1024, np.float32, 0, 2) if rank else comm.send(x, 1, 1)
        with differs("rank 0 waits for rank 1 +send", Deadlock): comm.send(x, 1 - rank)
        with differs('list of ranks of group "g"'): comm.group("g", [rank, 1 - rank]).barrier()
        assert comm.all_reduce([rank + 1]) == 3
        """,
        2,
    )
    for rank in ranks:
        rank.ends()


def deadlocked(jobs, size, call):
    ranks = jobs.run(f"comm = world()\ncomm.barrier()\nmark(f'waits{{rank}}')\nwith timed(): {call}", size)
    texts = [rank.fails("Deadlock") for rank in ranks]
    assert max(rank.failed_at for rank in ranks) - max(await_mark(f"waits{rank}") for rank in range(size)) < 3
    return texts


def test_ranks_that_wait_in_different_groups(jobs):
    for text in deadlocked(jobs, 4, "comm.group('ab'[rank // 2], range(4)).barrier()"):
        assert re.search(r'ranks 0, 1 wait for ranks 2, 3 +barrier +in group "a" +job.py', text)
        assert re.search(r'ranks 2, 3 wait for ranks 0, 1 +barrier +in group "b" +job.py', text)


def test_a_cycle_through_groups_of_different_ranks_and_a_rank_behind_it(jobs):
    call = "(comm.group('a', [0, 1, 2]) if rank < 2 else comm.group('b', [1, 2, 3]) if rank < 4 else comm).barrier()"
    for text in deadlocked(jobs, 5, call):
        assert re.search(r'ranks 0, 1 wait for rank 2 +barrier +in group "a"', text)
        assert re.search(r'ranks 2, 3 wait for rank 1 +barrier +in group "b"', text)


def test_ranks_that_give_one_group_different_members(jobs):
    for text in deadlocked(jobs, 3, "comm.group('a', range(3 if rank else 2)).barrier()"):
        assert 'Group "a" holds ranks 0, 1 on rank 0 and ranks 0-2 on rank 1' in text


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_that_all_receive_first(jobs, size):
    for text in deadlocked(jobs, size, f"comm.receive(4, 'f4', (rank + 1) % {size})"):
        for rank in range(size):
            assert re.search(rf"rank {rank} waits for rank {(rank + 1) % size} +receive", text)


def test_a_chain_of_waits_for_a_slow_rank_is_no_deadlock(jobs):
    ranks = jobs.run(
        """
        comm = world()
        comm.barrier()
        time.sleep(1.5) if rank == 2 else comm.receive(1, int, rank + 1)
        if rank: comm.send([1], rank - 1)
        comm.barrier()
        """,
        3,
    )
    for rank in ranks:
        rank.ends()


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("os.kill(os.getpid(), 9)", "was killed"),
        ("raise ValueError('bad luck')", "raised ValueError: bad luck"),
        ("sys.exit(0)", "exited"),
        ("comm.close(); time.sleep(60)", "closed its communicator"),
    ],
)
@pytest.mark.parametrize("met", [False, True], ids=["before any call", "after a call"])
def test_a_peer_that_is_gone(jobs, ending, words, met):
    ranks = jobs.run(
        f"""
        comm = world()
        if {met}: comm.barrier()
        mark(f"ready{{rank}}")
        if rank == 1:
            await_mark("ready0"), await_mark("ready2"), mark("gone")
            {ending}
        with timed(): comm.all_reduce(np.ones(4))
        """,
        3,
    )
    for rank in ranks[::2]:
        rank.fails("PeerLost", "rank 1 is gone", f"pid {ranks[1].pid}", words)
        assert rank.failed_at - await_mark("gone") < 2
        assert "watch.py" not in rank.output


def test_a_peer_that_is_killed_in_mid_transfer(jobs):
    ranks = jobs.run(
        """
        x = np.ones(1 << 24, np.float32)
        with timed():
            while True:
                world().all_reduce(x, "max", out=x)
                mark(f"busy{rank}")
        """,
        3,
    )
    await_mark("busy0")
    mark("gone")
    ranks[0].process.kill()
    for rank in ranks[1:]:
        rank.fails("PeerLost", "rank 0 is gone")
        assert rank.failed_at - await_mark("gone") < 2


def test_a_killed_peer_is_named_while_another_is_merely_late(jobs):
    ranks = jobs.run(
        """
        world().barrier()
        mark(f"ready{rank}")
        if rank == 1: time.sleep(60)
        if rank == 2: signal.alarm(1)
        world().barrier()
        """,
        3,
    )
    ranks[0].fails("PeerLost", "rank 2 is gone")
    assert ranks[1].process.poll() is None


def test_the_first_loss_is_named_down_a_pipeline(jobs):
    ranks = jobs.run("world().barrier()\nworld().receive(1, int, rank - 1) if rank else os._exit(0)", 3)
    for rank in ranks[1:]:
        rank.fails("PeerLost", "rank 0 is gone")


def test_a_peer_that_ended_while_this_rank_was_still_starting(jobs):
    program, table = (
        jobs.program("if rank == 0: mark('up'), await_mark('over')\nworld()\nif rank == 0: world().barrier()"),
        jobs.table(2),
    )
    slow = jobs.start(program, 0, table)
    await_mark("up")
    jobs.start(program, 1, table).ends()
    mark("over")
    slow.fails("PeerLost", "rank 1 is gone")
    assert jobs.leftovers() == []


def test_under_the_launcher_a_peer_that_never_joined_is_gone_too(jobs):
    done = cli("run", "-n", 2, jobs.program("if rank == 0: world().barrier()"), status=1)
    assert "rank 1 exited with status 0 before it joined" in done.stdout + done.stderr


def test_a_rank_that_is_not_needed_may_leave(jobs):
    ranks = jobs.run(
        """
        world().barrier()
        if rank == 1: time.sleep(1.2)
        if rank: world().group("rest", [1, 2]).barrier()
        """,
        3,
    )
    for rank in ranks:
        rank.ends()


def test_peers_that_never_start_and_a_line_every_ten_seconds(jobs):
    program, table = jobs.program("world().barrier()"), jobs.table(4)
    ranks = [jobs.start(program, rank, table, HCCL_CONNECT_TIMEOUT=10.5) for rank in (0, 2)]
    for rank in ranks:
        rank.fails("CommTimeout", "has waited 1", "for ranks 1, 3", "HCCL_CONNECT_TIMEOUT is 10.5 s", "never joined")
    lines = re.findall(r"ge_builder: rank . has waited 10\.\d s for ranks 1, 3", ranks[0].output + ranks[1].output)
    assert len(lines) in (1, 2)
    assert jobs.leftovers() == []


def test_a_timeout_says_so_if_the_rendezvous_folder_was_cleaned_away(jobs):
    program = jobs.program(
        """
        import shutil
        comm = world()
        shutil.rmtree("job")
        comm.barrier()
        """
    )
    rank = jobs.start(program, 0, jobs.table(2), GE_BUILDER_JOB_DIR="job", HCCL_CONNECT_TIMEOUT=0.2)
    assert "never joined" not in rank.fails("CommTimeout", "was removed", "TMPDIR")


def test_a_stopped_peer(jobs):
    ranks = jobs.run(
        """
        world().barrier()
        if rank == 1: os.kill(os.getpid(), signal.SIGSTOP)
        world().barrier()
        """,
        3,
        HCCL_EXEC_TIMEOUT=1.5,
    )
    for rank in ranks[::2]:
        text = rank.fails("CommTimeout", "for rank 1 in", "HCCL_EXEC_TIMEOUT is 1.5 s", "rank 1 is stopped")
        assert 1.5 <= float(re.search(r"waited ([\d.]+) s", text)[1]) < 3.5


def test_two_processes_that_claim_one_rank(jobs):
    program, table = jobs.program("world().barrier()"), jobs.table(2)
    twins = [jobs.start(program, 0, table) for _ in range(2)]
    for twin in twins:
        twin.fails("CommError", "two processes claim rank 0", *(f"pid {each.pid}" for each in twins))


@pytest.mark.parametrize("job_folder", [True, False], ids=["of one job", "started by hand"])
def test_ranks_that_read_different_tables(jobs, job_folder):
    program, tables = jobs.program("world().barrier()"), [jobs.table([0, 1], "a.json"), jobs.table([4, 5], "b.json")]
    variables = {"GE_BUILDER_JOB_DIR": "job"} if job_folder else {}
    for rank in [jobs.start(program, rank, tables[rank], **variables) for rank in (0, 1)]:
        rank.fails("CommError", "different rank tables", "rank 0", "a.json", "rank 1", "b.json")


@pytest.mark.parametrize("met", [False, True], ids=["before any call", "after a call"])
def test_ctrl_c_stops_a_wait_at_once(jobs, met):
    ranks = jobs.run(
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if {met}: world().barrier()
        if rank == 0: world(), await_mark("interrupted")
        with timed(): world().barrier()
        """,
        2,
    )
    wait_until(lambda: any('"barrier"' in file.read_text() for file in jobs.temporary.glob("*/*/1.state")))
    mark("signalled")
    os.kill(ranks[1].pid, signal.SIGINT)
    assert ranks[1].ends(-signal.SIGINT).endswith("KeyboardInterrupt\n")
    assert ranks[1].failed_at - await_mark("signalled") < 1
    mark("interrupted")
    ranks[0].fails("PeerLost", "rank 1 is gone", "KeyboardInterrupt")


def test_after_a_timeout_no_call_pairs_with_an_older_one_but_joining_again_works(jobs):
    ranks = jobs.run(
        """
        import pytest
        comm = world()
        comm.barrier()
        if rank == 1: await_mark("gave up")
        with pytest.raises(CommTimeout):
            comm.all_reduce([1])
        if rank == 0: mark("gave up")
        with pytest.raises(CommTimeout, match="earlier failure"):
            comm.all_reduce([2])
        comm.close()
        os.environ["HCCL_EXEC_TIMEOUT"] = "0"
        assert world().all_reduce([3]) == 6
        """,
        2,
        HCCL_EXEC_TIMEOUT=1.5,
    )
    for rank in ranks:
        rank.ends()


def test_a_run_that_only_some_ranks_give_up(jobs):
    ranks = jobs.run(
        """
        comm = graph_world()
        comm.abandon("a bad feed everywhere", 1)
        comm.barrier()
        if rank == 0:
            comm.abandon("a bad feed here", 2)
            await_mark("told")
        try:
            comm.barrier()
        finally:
            if rank: mark("told")
        """,
        2,
    )
    for rank in ranks:
        rank.fails("PeerLost", "rank 0 gave up", "a bad feed here")
