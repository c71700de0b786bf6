"""Jobs of several hosts: in network namespaces where those can be made, and else on loopback."""

import contextlib
import socket
from pathlib import Path

import pytest

from benchmarks._network import free_port
from ge_builder.cluster import Rank, RankTable
from ge_builder.comm.hosts import addresses
from ge_builder.error import InvalidValueError
from tests.comm.signals import await_mark, mark
from tests.support.environment import ROOT, require


def table_of(servers, name="table.json"):
    """Rank r is on the host called `servers[r]`."""
    RankTable(Rank(rank, server, rank) for rank, server in enumerate(servers)).save(name)
    return name


@pytest.fixture
def spread(jobs, network):
    """Start a program on hosts "a" and "b"."""

    def start(text, servers, **variables):
        program, table = jobs.program(text), table_of(servers)
        return [
            jobs.start(program, rank, table, network.prefix("ab".index(server)), **network.variables | variables)
            for rank, server in enumerate(servers)
        ]

    return start


def test_every_collective_and_group_on_three_uneven_hosts(jobs):
    program = jobs.program(
        """
        from tests.comm.trials import MOVING, REDUCIBLE, REDUCING, Trials
        Trials(world(), exact=True).sweep(small=[0], large=[70_001])
        for name, ranks in {"backwards": [3, 2, 1, 0], "no rank 0": [2, 1], "one host": [0, 2]}.items():
            if rank in ranks:
                trials = Trials(world().group(name, ranks), exact=True)
                for kind in (*REDUCING, *MOVING):
                    trials.run(kind, REDUCIBLE[1], 5)
        assert world().group("x" * 127, range(4)).all_gather(np.zeros([1] * 60)).size == 4
        xs = np.random.default_rng(0).standard_normal((4, 100_000)).astype(np.float16)
        a, b, c, d = xs.astype(np.float32)
        for count in (10, 100_000):
            assert np.array_equal(world().all_reduce(xs[rank, :count]), ((a + c) + b + d).astype(np.float16)[:count])
        """
    )
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank in [jobs.start(program, rank, table_of("abac"), **master) for rank in range(4)]:
        rank.ends()
    assert jobs.leftovers() == []


@pytest.mark.slow
def test_a_large_all_reduce_is_pipelined_in_chunks_and_other_calls_are_told_apart(spread):
    ranks = spread(
        """
        import ml_dtypes, pytest
        comm = world()
        for dtype, count in [("f4", 2_400_001), ("f4", 200_001), ("f2", 2_200_003), (ml_dtypes.bfloat16, 140_000)]:
            xs = np.random.default_rng(0).standard_normal((4, count), np.float32).astype(dtype)
            a, b, c, d = xs.astype(np.float32)
            expected, x = ((a + b) + (c + d)).astype(dtype), xs[rank].copy()
            assert np.array_equal(comm.all_reduce(x), expected) and np.array_equal(x, xs[rank])
            assert np.array_equal(comm.all_reduce(x, out=x), expected)
        with pytest.raises(CollectiveMismatch, match="(?s)all_reduce.*rank 3 +all_gather_v"):
            comm.all_gather_v([1], [1] * 4) if rank == 3 else comm.all_reduce([1])
        assert comm.all_reduce(rank) == 6
        """,
        "aabb",
    )
    for rank in ranks:
        rank.ends()


def test_the_sample_on_two_hosts_of_two_ranks(jobs, network):
    table, sample = table_of("aabb"), ROOT / "samples/hcom_tp/make_pfa_hcom_graph.py"
    master = ["--master-addr", network.addresses[0], "--master-port", network.variables["MASTER_PORT"]]
    commands = [["run", "--rank-table", table, "--node-rank", host, *master, sample] for host in (0, 1)]
    for launcher in [jobs.command(network.prefix(host), commands[host]) for host in (0, 1)]:
        assert launcher.ends().count("error") >= 2


def test_an_all_reduce_crosses_once_per_host_and_a_mismatch_is_named_on_both(spread, network):
    ranks = spread(
        """
        def sent():
            lines = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
            return sum(int(line[9]) for line in lines if line[0] != "lo:")
        world().barrier()
        before = sent()
        x = np.arange(1 << 20, dtype=np.int32)
        assert np.array_equal(world().all_reduce(x + rank), 4 * x + 6)
        world().barrier()
        print(sent() - before, file=open(f"sent{rank}", "w"))
        world().all_reduce(np.ones(1000 if rank == 3 else 1024))
        """,
        "aabb",
    )
    for rank in ranks:
        rank.fails("CollectiveMismatch", "ranks 0-2   all_reduce  sum  float64[1024]", "rank 3 ", "[1000]")
    if network.is_real:
        assert all(4 << 20 <= int(Path(f"sent{rank}").read_text()) < 5 << 20 for rank in (0, 2))


def test_the_program_s_own_process_group_works_before_and_after_ours(spread, network):
    ranks = spread(
        """
        import torch, torch.distributed as dist
        def theirs():
            total = torch.ones(1)
            dist.all_reduce(total)
            return total.item()
        if os.environ["FIRST"] == "ours": assert world().all_reduce(1) == 2
        dist.init_process_group("gloo", rank=rank, world_size=2)
        assert theirs() == world().all_reduce(1) == theirs() == 2
        dist.destroy_process_group()
        world().close()
        assert world().all_reduce(2) == 4
        """,
        "ab",
        FIRST="ours",
        GLOO_SOCKET_IFNAME=network.interface,
        HCCL_SOCKET_IFNAME=f"={network.interface}",
    )
    for rank in ranks:
        rank.ends()
    variables = network.variables | {"FIRST": "theirs", "GLOO_SOCKET_IFNAME": network.interface}
    for rank in spread(Path("job.py").read_text(), "ab", **variables):
        rank.ends()


def test_a_deadlock_across_hosts(spread):
    for rank in spread("world().receive(1, int, (rank + 1) % 3)", "aab"):
        rank.fails("Deadlock", "rank 0 waits for rank 1", "rank 1 waits for rank 2", "rank 2 waits for rank 0")


@pytest.mark.parametrize(
    ("servers", "victim", "words"),
    [("abb", 2, "rank 2 is gone"), ("aab", 2, "host b (rank 2) is gone"), ("ab", 0, "rank 0")],
    ids=["a rank", "a host", "the master"],
)
def test_a_loss_is_named_on_every_host(spread, servers, victim, words):
    ranks = spread(
        f"for _ in range(2): world().barrier()\nif rank == {victim}: os._exit(9)\nworld().barrier()", servers
    )
    for rank in ranks[:victim] + ranks[victim + 1 :]:
        rank.fails("PeerLost", words)
        assert "LinkError" not in rank.ends(1)


def test_a_cut_link_is_named_on_every_host(spread, network):
    require(network.is_real, "network namespaces can't be made")
    program = """
        from ge_builder.comm.hosts import gloo
        gloo._STORE_TIMEOUT /= 4  # so that the cut outlasts it
        world().barrier()
        mark(f"met{rank}"), await_mark("cut")
        with timed(): world().barrier()
        """
    ranks = spread(program, "ab", HCCL_EXEC_TIMEOUT=4)
    await_mark("met0"), await_mark("met1")
    network.cut()
    mark("cut")
    for rank, other in zip(ranks, ["host b (rank 1)", "host a (rank 0)"], strict=True):
        rank.fails("CommTimeout", "HCCL_EXEC_TIMEOUT is 4 s", other, "the link to it is cut")
        assert rank.failed_at - await_mark("cut") < 6


def test_an_interface_that_does_not_reach_the_other_host(spread, network):
    require(network.is_real, "network namespaces can't be made")
    for rank in spread("world().barrier()", "ab", HCCL_IF_IP="127.0.0.1"):
        rank.fails("CommError", "at 127.0.0.1, can't connect with host", "HCCL_IF_IP or HCCL_SOCKET_IFNAME")


def test_a_busy_port_is_named_on_every_host(jobs):
    program, table = jobs.program("world().barrier()"), table_of("ab")
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "HCCL_CONNECT_TIMEOUT": 1}
        ranks = [jobs.start(program, rank, table, **master) for rank in (0, 1)]
        ranks[0].fails("CommError", f"port {port}", "busy", "--master-port")
        ranks[1].fails("CommTimeout", f"127.0.0.1:{port}", "another program", "HCCL_CONNECT_TIMEOUT")


def test_a_missing_extra_is_named_and_the_other_host_names_the_missing_rank(spread):
    ranks = spread("if rank: sys.modules['torch'] = None\nworld().barrier()", "ab", HCCL_CONNECT_TIMEOUT=1)
    ranks[1].fails("CommError", "pip install '.[gloo]'")
    ranks[0].fails("CommTimeout", "rank 1 never joined")


def test_hosts_that_read_different_tables(jobs, network):
    program, tables = jobs.program("world().barrier()"), [table_of("ab", "a.json"), table_of("ac", "b.json")]
    for rank in [jobs.start(program, host, tables[host], network.prefix(host), **network.variables) for host in (0, 1)]:
        rank.fails("CommError", "different rank tables", "a.json", "b.json")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"HCCL_SOCKET_IFNAME": "eth,enp"}, "enp1"),
        ({"HCCL_SOCKET_IFNAME": "^enp"}, "eth0"),
        ({"HCCL_SOCKET_IFNAME": "^e"}, "docker0"),
        ({"HCCL_SOCKET_IFNAME": "=eth01"}, "eth01"),
        ({"HCCL_SOCKET_IFNAME": "^=enp1,eth0"}, "eth01"),
        ({"HCCL_SOCKET_IFNAME": "eth", "HCCL_IF_IP": "127.0.0.1"}, "127.0.0.1"),
        ({"HCCL_SOCKET_IFNAME": "=eth"}, InvalidValueError),
        ({"HCCL_IF_IP": "eth0"}, InvalidValueError),
        ({"HCCL_IF_IP": "0.0.0.0"}, InvalidValueError),
    ],
)
def test_the_interface_is_picked_as_hccl_picks_it(monkeypatch, variables, expected):
    monkeypatch.setattr(addresses, "interfaces", lambda: {n: n for n in ("lo", "docker0", "eth01", "eth0", "enp1")})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    is_refused = expected is InvalidValueError
    with pytest.raises(InvalidValueError, match="this host has lo") if is_refused else contextlib.nullcontext():
        assert addresses.chosen_address() == expected
