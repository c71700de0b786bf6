"""Finding each other, and keeping jobs, users and forked children apart."""

import os
import socket
import stat
import sys
from pathlib import Path

import pytest

from ge_builder.cluster import Rank, RankTable
from ge_builder.comm import world
from ge_builder.error import CommError, InvalidValueError
from tests.comm.signals import await_mark, mark

SUM = "mark(f'up{rank}')\nprint(world().all_reduce(int(os.environ.get('VALUE', 1)) + rank))"


@pytest.mark.parametrize("first", [0, 1])
def test_ranks_started_by_hand_meet_in_either_order(jobs, first):
    program, table = jobs.program(f"world()\n{SUM}"), jobs.table(2)
    early = jobs.start(program, first, table)
    await_mark(f"up{first}")
    late = jobs.start(program, 1 - first, Path(table).resolve())
    assert early.ends() == late.ends() == "3\n"
    assert jobs.leftovers() == []


def test_ranks_meet_through_copies_of_one_table(jobs):
    program = jobs.program(SUM)
    ranks = [jobs.start(program, rank, jobs.table(3, f"copy{rank}.json")) for rank in range(3)]
    assert [rank.ends() for rank in ranks] == ["6\n"] * 3
    assert jobs.leftovers() == []


@pytest.mark.parametrize("apart", ["GE_BUILDER_JOB_DIR", "table"])
def test_two_jobs_at_once_do_not_mix(jobs, apart):
    program = jobs.program("mark(f'up{os.getpid()}'), await_mark('go')\n" + SUM)
    names = {10: jobs.table(2, "a.json"), 20: jobs.table(2, "b.json")} if apart == "table" else {10: "a", 20: "b"}
    jobs.table(2)
    order = [(10, 0), (20, 1), (20, 0), (10, 1)]
    ranks = [jobs.start(program, rank, VALUE=value, **{apart: names[value]}) for value, rank in order]
    for rank in ranks:
        await_mark(f"up{rank.pid}")
    mark("go")
    assert [rank.ends() for rank in ranks] == ["21\n", "41\n", "41\n", "21\n"]


def test_a_killed_job_does_not_harm_the_next(jobs):
    killed = jobs.run("world().barrier()\nmark(f'met{rank}')\nwhile True: world().barrier()", 2)
    await_mark("met0"), await_mark("met1")
    for rank in killed:
        rank.process.kill()
    for rank in killed:
        rank.process.wait()
    assert [rank.ends() for rank in jobs.run(SUM, 2)] == ["3\n"] * 2
    assert jobs.leftovers() == []


def test_a_rank_that_was_killed_alone_does_not_harm_the_next_job(jobs):
    jobs.start(jobs.program("world()\nos.kill(os.getpid(), 9)"), 1, jobs.table(2)).ends(-9)
    program = jobs.program(f"world()\n{SUM}")
    first = jobs.start(program, 0)
    await_mark("up0")
    assert jobs.start(program, 1).ends() == first.ends() == "3\n"


def test_joining_again_and_again_with_one_rank_far_ahead(jobs):
    ranks = jobs.run(
        """
        import threading
        from ge_builder.cluster import RankTable
        from ge_builder.comm.joining import join
        table = RankTable.load("table.json")
        if rank == 1: await_mark("ahead")
        join(table, rank).close()
        if rank == 1: time.sleep(0.5)
        for turn in range(4):
            with join(table, rank) as graphs:
                if rank == 0: mark("ahead")
                with world() as arrays:
                    assert arrays.group("both", [1, 0]).ranks == graphs.ranks_of("both") == (1, 0)
                    assert (arrays if rank else graphs).all_reduce(turn) == 2 * turn
                graphs.barrier()
            if turn == 0:
                descriptors = len(os.listdir("/proc/self/fd"))
        assert len(os.listdir("/proc/self/fd")) == descriptors and threading.active_count() == 1
        assert "memfd" not in Path("/proc/self/maps").read_text()
        """,
        2,
    )
    for rank in ranks:
        rank.ends()
    assert jobs.leftovers() == []


def test_a_forked_child_neither_corrupts_the_group_nor_keeps_it_alive(jobs):
    ranks = jobs.run(
        """
        comm = world()
        comm.barrier()
        if (child := os.fork()) == 0:
            try:
                comm.barrier()
            except CommError as error:
                comm.close()
                sys.exit(0 if "fork" in str(error) and "memfd" not in Path("/proc/self/maps").read_text() else 1)
            sys.exit(1)
        assert os.waitpid(child, 0)[1] == 0
        time.sleep(0.3 * rank)
        assert comm.all_reduce(rank) == 1
        if rank == 1:
            if os.fork() == 0:
                await_mark("over")
                os._exit(0)
            mark("gone")
            os.kill(os.getpid(), 9)
        with timed(): comm.barrier()
        """,
        2,
    )
    try:
        ranks[0].fails("PeerLost", "rank 1 is gone")
        assert ranks[0].failed_at - await_mark("gone") < 2
    finally:
        mark("over")


def test_forked_workers_of_a_world_of_one_become_ranks_and_say_how_they_ended(jobs):
    program = jobs.program(
        """
        import multiprocessing
        table = os.environ.pop("RANK_TABLE_FILE")
        assert world().size == 1

        def work(rank):
            os.environ.update(RANK_ID=str(rank), RANK_TABLE_FILE=table)
            total = world().all_reduce(rank + 1)
            if rank:
                raise ValueError(f"the sum is {total}")
            world().barrier()

        workers = [multiprocessing.get_context("fork").Process(target=work, args=[rank]) for rank in (0, 1)]
        for worker in workers: worker.start()
        for worker in workers: worker.join()
        """
    )
    output = jobs.start(program, 0, jobs.table(2)).ends()
    # In newer Pythons a worker's error is gone by the time that its finalisers run.
    says_less = sys.version_info >= (3, 13) and "exited. Rank 0 was waiting" in output
    assert says_less or "raised ValueError: the sum is 3. Rank 0 was waiting" in output


def test_a_job_is_private_and_opens_no_network_port(jobs):
    deep = Path("a long name " * 15).resolve()
    deep.mkdir()
    ranks = jobs.run("os.umask(0)\nworld().barrier()\nmark(f'met{rank}')\nawait_mark('seen')", 2, TMPDIR=deep)
    await_mark("met0"), await_mark("met1")
    (root,) = deep.iterdir()
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    local = {line.split()[6]: line for line in Path("/proc/net/unix").read_text().splitlines()}
    for rank in ranks:
        targets = [os.readlink(path) for path in Path(f"/proc/{rank.pid}/fd").iterdir()]
        (inode,) = [target[8:-1] for target in targets if target.startswith("socket:")]
        assert int(local[inode].split()[4]) == socket.SOCK_DGRAM and "@" not in local[inode]
    mark("seen")
    for rank in ranks:
        rank.ends()


@pytest.mark.parametrize("trouble", ["open to others", "a link"])
def test_a_folder_that_is_not_private_is_refused(jobs, monkeypatch, trouble):
    Path("job").mkdir()
    Path("real").mkdir(0o700)
    if trouble == "a link":
        Path("job/ranks").symlink_to("../real")
    else:
        Path("real").rename("job/ranks").chmod(0o777)
    for name, value in {"GE_BUILDER_JOB_DIR": "job", "RANK_ID": "0", "RANK_TABLE_FILE": jobs.table(2)}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CommError, match="not a folder private to you"):
        world()


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK_SIZE": "2"}, "RANK_SIZE is 2, but RANK_TABLE_FILE is not set"),
        ({"RANK_ID": "1"}, "RANK_ID is 1, but RANK_TABLE_FILE is not set"),
        ({"RANK_TABLE_FILE": "table.json"}, "has 2 ranks, but RANK_ID is not set"),
        ({"RANK_TABLE_FILE": "table.json", "RANK_ID": "2"}, "has no rank 2"),
        ({"RANK_TABLE_FILE": "table.json", "RANK_ID": "one"}, "RANK_ID is 'one'"),
        ({"RANK_TABLE_FILE": "table.json", "RANK_ID": "0", "RANK_SIZE": "4"}, "RANK_SIZE is 4, but"),
        ({"RANK_TABLE_FILE": "table.json", "RANK_ID": "0", "HCCL_EXEC_TIMEOUT": "-1"}, "HCCL_EXEC_TIMEOUT is '-1'"),
        ({"RANK_TABLE_FILE": "table.json", "RANK_ID": "0", "HCCL_CONNECT_TIMEOUT": "nan"}, "HCCL_CONNECT_TIMEOUT"),
        ({"RANK_TABLE_FILE": "hosts.json", "RANK_ID": "0"}, "MASTER_ADDR or with `ge-builder run --master-addr`"),
    ],
)
def test_a_job_that_is_half_described_is_no_world_of_one(jobs, monkeypatch, variables, words):
    jobs.table(2)
    RankTable([Rank(0, "a", 0), Rank(1, "b", 0)]).save("hosts.json")
    for name, value in {"GE_BUILDER_JOB_DIR": "job", **variables}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InvalidValueError, match=words):
        world()
