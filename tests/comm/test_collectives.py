"""Right answers on real processes."""

import numpy as np
import pytest

from ge_builder.comm import world
from tests.comm.trials import MOVING, REDUCIBLE, REDUCING, Trials


@pytest.mark.parametrize("size", [2, 3, 8])
def test_every_collective_matches_numpy(jobs, size):
    ranks = jobs.run(
        """
        from tests.comm.trials import Trials
        Trials(world()).sweep(small=[0, 1], large=[900, 20_001, 300_001] if world().size < 8 else [900, 140_001])
        """,
        size,
    )
    for rank in ranks:
        assert rank.ends() == ""
    assert jobs.leftovers() == []


def test_a_world_of_one_needs_no_job():
    with world() as comm:
        assert (comm.rank, comm.size, comm.name, comm.ranks) == (0, 1, "hccl_world_group", (0,))
        with np.errstate():
            trials = Trials(comm)
            for kind in {*REDUCING, *MOVING} - {"send"}:
                trials.run(kind, REDUCIBLE[1], 5)
        comm.barrier()
        x = np.arange(3)
        assert not np.shares_memory(comm.all_reduce(x), x)


def test_groups_overlap_and_count_ranks_in_their_own_order(jobs):
    ranks = jobs.run(
        """
        from tests.comm.trials import MOVING, REDUCIBLE, REDUCING, Trials
        lists = {"backwards": [3, 2, 1, 0], "three": [2, 0, 3], "even": [0, 2], "odd": [3, 1], "twin": [0, 2]}
        groups = {name: world().group(name, ranks) for name, ranks in lists.items()}
        trials = [Trials(groups[name]) for name in lists if rank in lists[name]]
        for kind in (*REDUCING, *MOVING):
            for count in (3, 80_000):
                for each in trials:
                    each.run(kind, REDUCIBLE[0], count)
        assert groups["backwards"].rank == 3 - rank
        assert groups["backwards"].all_gather(rank).tolist() == [3, 2, 1, 0]
        assert world().group(f"only {rank}", [rank]).all_reduce([rank]).tolist() == [rank]
        """,
        4,
    )
    for rank in ranks:
        rank.ends()


def test_awkward_arrays(jobs):
    ranks = jobs.run(
        """
        import warnings
        warnings.simplefilter("error")
        np.seterr(all="raise")
        comm = world()
        grid = np.arange(300_000.0).reshape(600, 500)
        assert np.array_equal(comm.all_reduce((grid + rank).T), 2 * grid.T + 1)
        assert comm.all_reduce(rank + 1).shape == () and comm.all_reduce(rank + 1) == 3
        assert comm.all_gather(np.empty((0, 3))).shape == (0, 3)
        for dtype in (np.float16, np.float32):
            assert np.isinf(comm.all_reduce(np.full(5, np.finfo(dtype).max))).all()
            assert np.isnan(comm.all_reduce(np.full(5000, np.nan if rank else 1, dtype), "max")).all()

        strided = np.zeros((600, 1000))[:, ::2]
        assert comm.all_reduce(grid, out=strided) is strided and np.array_equal(strided, 2 * grid)
        x = grid + rank
        comm.all_to_all(x, out=x)
        assert np.array_equal(x, np.concatenate([np.split(grid + sender, 2)[rank] for sender in (0, 1)]))
        shifted = np.arange(200_001.0)
        comm.all_reduce(shifted[:-1], out=shifted[1:])
        assert np.array_equal(shifted[1:], 2 * np.arange(200_000.0))
        for _ in range(2):  # a repeated small call takes a shorter way
            small = np.arange(8.0) + 10 * rank
            assert comm.all_gather(small[2:6:2], out=small[3:7]).tolist() == [2, 4, 12, 14]
            small = np.arange(8.0).reshape(4, 2) + 10 * rank
            assert comm.all_to_all(small.T, out=small.reshape(2, 4)).tolist() == [
                [column + rank for column in (0, 2, 4, 6)], [column + rank for column in (10, 12, 14, 16)]
            ]
            small = np.arange(4.0) + 10 * rank
            assert comm.reduce_scatter(small, out=small[1:3]).tolist() == [[10, 12], [14, 16]][rank]
        dirty = np.full(2, 7)
        assert comm.reduce([1, 2], 0, out=dirty).tolist() == ([0, 0] if rank else [2, 4])

        counts = [1, 2]
        for counts[0] in (1, 3):
            assert len(comm.all_gather_v(np.zeros(counts[rank]), counts)) == sum(counts)
        """,
        2,
    )
    for rank in ranks:
        rank.ends()


@pytest.mark.parametrize("refusing", [(), (1,)], ids=["read from the peer", "through shared memory"])
def test_large_blocks_whether_or_not_ranks_may_read_each_other_s_memory(jobs, refusing):
    program = jobs.program(
        """
        import logging
        from tests.comm.trials import MOVING, REDUCIBLE, Trials
        logging.basicConfig(level=logging.INFO)
        trials = Trials(world())
        for kind in ("reduce_scatter", "reduce_scatter_v", *MOVING):
            for dtype in (REDUCIBLE[0], REDUCIBLE[-1]):
                trials.run(kind, dtype, 1_100_001, "max" if dtype.itemsize == 2 else "sum")
        memory = np.arange(600_000.0) + rank
        memory.flags.writeable = False
        expected = np.tile(np.arange(300_000.0) + rank * 300_000, 2) + np.repeat([0, 1], 300_000)
        for shift in range(9):  # a result that starts just past the data within a page is copied in another way
            out = np.empty(601_024)
            start = (memory.ctypes.data - out.ctypes.data) // 8 % 512 + shift
            result = world().all_to_all(memory, out=out[start : start + 600_000])
            assert np.array_equal(result, expected)
        """
    )
    table = jobs.table(2)
    ranks = [jobs.start(program, rank, table, GE_BUILDER_SINGLE_COPY=int(rank not in refusing)) for rank in (0, 1)]
    fell_back = {"through shared memory" in rank.ends() for rank in ranks}
    assert fell_back == {True} if refusing else len(fell_back) == 1  # the system may refuse too


def test_a_send_ends_only_when_it_is_received_and_the_wait_is_counted(jobs):
    ranks = jobs.run(
        """
        comm = graph_world()
        comm.barrier()
        if rank == 0:
            before = comm.waited_ns
            mark("sending")
            comm.send(np.int8(1), 1)
            assert Path("receiving").exists() and comm.waited_ns - before > 0.2e9
        else:
            await_mark("sending")
            time.sleep(0.4)
            mark("receiving")
            assert comm.receive((), np.int8, 0) == 1
        """,
        2,
    )
    for rank in ranks:
        rank.ends()


def test_shared_memory_is_small_and_unnamed_whatever_the_size(jobs):
    ranks = jobs.run(
        """
        assert (world().all_reduce(np.ones(20_000_000, np.float32)) == 2).all()
        shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.split()[1] == "rw-s"]
        spans = [[int(address, 16) for address in line.split()[0].split("-")] for line in shared]
        assert 0 < sum(stop - start for start, stop in spans) < 4 << 20
        assert all("/memfd:" in line for line in shared)
        """,
        2,
    )
    for rank in ranks:
        rank.ends()


def test_merged_calls_that_differ_are_withdrawn(jobs):
    ranks = jobs.run(
        """
        from ge_builder.exchange.request import Origin, Request
        comm = graph_world()
        def reduce(count, parts=()):
            origin = Origin("HcomAllReduce", "model.py:31")
            return comm.answer(Request("all_reduce", comm.name, origin, np.ones(count), {}, parts))
        assert reduce(5, (2, 3)).tolist() == [2] * 5
        assert reduce(5, [(2, 3), (3, 2)][rank]) is None
        if rank == 0:
            assert reduce(5, (2, 3)) is None
        assert reduce(2).tolist() == [2] * 2
        reduce(3 + rank)
        """,
        2,
    )
    for rank in ranks:
        rank.fails("CollectiveMismatch", "collective 4 of", "rank 1   HcomAllReduce  sum  float64[4]   model.py:31")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_100000_random_collectives_give_no_wrong_byte_and_no_growth(jobs):
    ranks = jobs.run(
        """
        from tests.comm.trials import MOVING, REDUCIBLE, REDUCING, REDUCTIONS, Recorder, Trials
        def footprint():
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            return np.array([pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd"))])
        recorder = Recorder(world())
        trials = Trials(recorder)
        draw, kinds, reductions = trials.random, [*REDUCING, *MOVING], list(REDUCTIONS)
        def new_trial(most):
            trials.run(draw.choice(kinds), draw.choice(REDUCIBLE), draw.randrange(most), draw.choice(reductions))
            return recorder.take()
        # Working out an answer takes longer than the collective, so most are drawn from a deck of checked ones.
        deck = [new_trial(2 ** draw.randrange(11)) for _ in range(300)]
        large = [new_trial(200_000) for _ in range(20)]
        for index in range(100_000):
            if index == 30_000:
                warm = footprint()
            if index % 100 == 0:
                new_trial(1000)
            for call, expected in draw.choice(deck if index % 500 else large):
                result = call()
                assert expected is None or result.tobytes() == expected, (index, call.func.__name__)
        memory, descriptors = footprint() - warm
        assert memory < 6 << 20 and descriptors == 0, (memory, descriptors)
        """,
        4,
    )
    for rank in ranks:
        rank.ends(timeout=800)
