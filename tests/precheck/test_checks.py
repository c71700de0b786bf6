"""Each check's faults on one host, and its verdict on what several hosts found. No rank is started."""

import importlib.metadata
import itertools
import os
import socket
from pathlib import Path

import pytest

from ge_builder.cluster import Rank, RankTable
from ge_builder.comm.rendezvous.state import RankState, different_tables
from ge_builder.precheck.checks import CHECKS
from ge_builder.precheck.checks.communication import schedule
from ge_builder.precheck.job import Job, Parallelism
from ge_builder.precheck.rank import _in_our_terms
from ge_builder.precheck.speed import laggards
from tests.support.boards import CANN
from tests.support.driver import program, saved, server_with, v1_document

ADDRESSES = {4: "192.0.2.4", 5: "192.0.2.5"}
HEALTHY = {4: "OK", 5: "OK"}


def grid(hosts, each):
    return RankTable(Rank(rank, f"node_{rank // each}", rank % each) for rank in range(hosts * each))


def job_of(table=None, **settings):
    table = table or RankTable.load(saved(v1_document({"a": ADDRESSES})))
    return Job(table, 0, (), Path("out"), Path("hccn.conf"), 60, slow_ratio=1.5, min_bandwidth=25, **settings)


def failures(notes):
    return [note.message for note in notes if note.status == "failed"]


def look(name, job):
    notes = []
    facts = CHECKS[name].on_host(job, notes)
    return facts, notes


def found(name, job):
    facts, notes = look(name, job)
    return failures(notes + CHECKS[name].judge(job, {0: facts}, None).notes)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("HCCL_CONNECT_TIMEOUT", "120", "119"),
        ("HCCL_CONNECT_TIMEOUT", "7200", "2m"),
        ("HCCL_EXEC_TIMEOUT", "0", "-1"),
        ("HCCL_BUFFSIZE", "1", "0"),
        ("HCCL_DETERMINISTIC", "strict", "1"),
        ("HCCL_IF_BASE_PORT", "1024", "65521"),
        ("HCCL_NPU_SOCKET_PORT_RANGE", "2000-2010,2011", "2000-2010,2010"),
        ("HCCL_HOST_SOCKET_PORT_RANGE", "auto", "9-1"),
        ("HCCL_IF_IP", "127.0.0.1", "x.x.x.x"),
        ("HCCL_SOCKET_IFNAME", "=lo", "=l"),
        ("ASCEND_GLOBAL_LOG_LEVEL", "4", "5"),
        ("DUMP_GRAPH_FORMAT", "onnx|readable", "onnx,readable"),
        ("ASCEND_RT_VISIBLE_DEVICES", "4,5", "5,4"),
        ("ASCEND_RT_VISIBLE_DEVICES", "4,5,10", "4, 5"),
        ("ASCEND_RT_VISIBLE_DEVICES", "0,4,5", "0,1"),
        ("RANK_SIZE", "2", "8"),
        ("RANK_ID", "1", "2"),
        ("RANK_TABLE_FILE", "table.json", "absent.json"),
    ],
)
def test_a_variable_in_and_out_of_range(monkeypatch, name, good, bad):
    job = job_of()
    monkeypatch.setenv(name, good)
    assert found("env_variable", job) == []
    monkeypatch.setenv(name, bad)
    (message,) = found("env_variable", job)
    assert name in message and bad in message


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"ASCEND_RT_VISIBLE_DEVICES": "4,5", "DEVICE_ID": "4"}, "logical id from 0 to 1"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "4"}, "too few devices"),
        ({"CM_WORKER_SIZE": "2", "RANK_SIZE": "2"}, "must not be mixed"),
    ],
)
def test_variables_that_contradict_each_other(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert words in str(*found("env_variable", job_of(grid(1, 2))))


def test_a_busy_port_within_the_base_ports_range(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        monkeypatch.setenv("HCCL_IF_BASE_PORT", str(port - 31))
        assert f"{port} is busy" in str(*found("env_variable", job_of()))


def test_variables_are_compared_except_each_hosts_own_and_secrets(monkeypatch):
    job = job_of(grid(3, 1))
    usual, _ = look("env_variable", job)
    for name, value in {"HCCL_BUFFSIZE": "400", "HCCL_IF_IP": "127.0.0.1", "ASCEND_API_TOKEN": "hush"}.items():
        monkeypatch.setenv(name, value)
    odd, _ = look("env_variable", job)
    assert "hush" not in str(odd)
    assert failures(CHECKS["env_variable"].judge(job, {0: usual, 1: odd, 2: usual}, None).notes) == [
        "HCCL_BUFFSIZE differs between hosts: unset on nodes 0, 2; '400' on node 1"
    ]


@pytest.mark.parametrize(
    ("sizes", "divides"),
    [((2, 2, 2, 2), True), ((3, 1, 1, 1), False), ((4, 2, 2, 1), False), ((2, 1, 1, 4), True), ((2, 2, 1, 4), False)],
)
def test_parallel_sizes_must_divide_the_world(sizes, divides):
    assert (found("env_variable", job_of(grid(1, 8), parallelism=Parallelism(*sizes))) == []) == divides


def test_groups_are_laid_out_as_in_megatron():
    groups = Parallelism(tensor=2, pipeline=4).groups(16)
    assert groups["tensor"] == [[k, k + 1] for k in range(0, 16, 2)]
    assert groups["data"] == [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11], [12, 14], [13, 15]]
    assert groups["pipeline"] == [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]]


def test_a_requirements_file():
    version = importlib.metadata.version("numpy")
    Path("more.txt").write_text("-r requirements.txt\nNo_Such.Package>=1\n")
    Path("pins.txt").write_text("never-installed==1\n")
    lines = [
        f"NumPy=={version} \\",
        "    --hash=sha256:00  # pinned",
        "click<1",
        'click<2; python_version < "3"',
        "--no-index",
        "-r more.txt",
        "-c pins.txt",
        "numpy=2",
    ]
    Path("requirements.txt").write_bytes("\r\n".join(lines).encode("utf-16"))
    old, absent, garbled = found("python_lib", job_of(requirements=Path("requirements.txt")))
    assert "requirements.txt, line 3, asks for click<1" in old
    assert absent.startswith("No_Such.Package is not installed")
    assert "line 8, is not a requirement" in garbled


@pytest.mark.parametrize("marker", ['python_version ~= "x"', '"a" in extras'])
def test_a_marker_with_no_meaning_is_a_finding(marker):
    Path("requirements.txt").write_text(f"numpy; {marker}")
    assert "line 1, is not a requirement" in str(*found("python_lib", job_of(requirements=Path("requirements.txt"))))


def test_a_package_whose_metadata_can_not_be_read_is_left_out(monkeypatch):
    Path("site/old-1.dist-info").mkdir(parents=True)
    Path("site/old-1.dist-info/METADATA").write_text("Name: old\nVersion: 1\nSummary: 旧", encoding="gbk")
    monkeypatch.syspath_prepend(os.path.abspath("site"))
    installed, (note,) = look("python_lib", job_of())
    assert "numpy" in installed and note.status == "warning" and os.path.abspath("site") in note.message


def test_versions_that_differ_between_hosts():
    hosts = {0: {"numpy": "2.1.0", "vim": "1"}, 1: {"numpy": "2.2.0"}}
    notes = CHECKS["python_lib"].judge(job_of(grid(2, 1)), hosts, None).notes
    assert failures(notes) == ["numpy differs between hosts: 2.1.0 on node 0; 2.2.0 on node 1"]
    assert [note.status for note in notes if "vim" in note.message] == ["warning"]


def test_only_what_lags_in_nearly_every_round_is_slow():
    assert laggards({0: [10] * 9, 1: [6] * 8 + [10]}, 1.5) == {1: 10}
    assert laggards({0: [10] * 9, 1: [1] * 5 + [10] * 4}, 1.5) == {}
    assert laggards({0: [10], 1: [10], 2: [10], 3: [40]}, 1.5) == {}
    assert set(laggards({0: [10], 1: [10], 2: [3], 3: [3]}, 1.5)) == {2, 3}


@pytest.fixture
def on_server(monkeypatch):
    monkeypatch.syspath_prepend(CANN)
    return lambda *devices, **faults: monkeypatch.setenv("PATH", server_with(*devices, **faults))


def test_a_healthy_server_has_no_finding(on_server):
    on_server(HEALTHY, ADDRESSES)
    Path("hccn.conf").write_text("address_4=192.0.2.4\naddress_5=192.0.2.5\n")
    facts, notes = look("npu", job_of())
    assert (notes, facts["runnable"]) == ([], {"0": 0, "1": 1})


@pytest.mark.parametrize(
    ("health", "addresses", "faults", "words"),
    [
        (
            HEALTHY,
            ADDRESSES,
            {"chip": "d806"},
            "A5 (d806), which needs a version 2.0 table, and this one is version 1.0",
        ),
        ({4: "OK", 5: "Critical"}, ADDRESSES, {}, "device 5 (rank 1) has the health Critical"),
        ({4: "OK"}, ADDRESSES, {}, "device 5 (rank 1) is missing"),
        (HEALTHY, {4: "192.0.2.4", 5: "192.0.2.99"}, {}, '"192.0.2.5" in the table, but hccn_tool gives 192.0.2.99'),
        (HEALTHY, {4: "192.0.2.4"}, {}, "hccn_tool gives none"),
        (HEALTHY, ADDRESSES, {"tls_on": [5]}, "off on rank 0; on on rank 1"),
    ],
)
def test_a_boards_fault_is_named(on_server, health, addresses, faults, words):
    on_server(health, addresses, **faults)
    assert words in str(*found("npu", job_of()))


def test_an_hccn_tool_that_needs_root_does_not_blame_the_table(on_server):
    on_server(HEALTHY, ADDRESSES)
    program("hccn_tool", "echo only root may; exit 1")
    Path("hccn.conf").write_text("address_4=192.0.2.4\naddress_5=192.0.2.5\n")
    (note,) = look("npu", job_of())[1]
    assert note.status == "warning" and "only root may" in note.message


def test_a_garbled_hccn_conf_hides_no_other_fault(on_server):
    on_server(HEALTHY, ADDRESSES | {5: "192.0.2.99"})
    Path("hccn.conf").write_text("address_4 192.0.2.4\n")
    garbled, wrong = found("npu", job_of())
    assert "line 1" in garbled and "192.0.2.99" in wrong


def test_a_hidden_device_does_not_pass_untried(on_server, monkeypatch):
    on_server(HEALTHY, ADDRESSES)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,4")
    assert "hides device 5 from rank 1" in str(*found("npu", job_of()))


def test_other_counts_on_another_host_are_not_called_other_tables():
    tables = grid(2, 2), grid(2, 1)
    error = different_tables(*(RankState.of_this_process(table, 0) for table in tables))
    assert "--nnodes 2 --nproc_per_node 2" in _in_our_terms(error, job_of(tables[0]), have_met=False)


def test_a_held_device_is_reported_and_left_alone(on_server):
    on_server(HEALTHY | {6: "Alarm"}, ADDRESSES, processes={4: os.getpid(), 6: 1})
    facts, notes = look("npu", job_of())
    assert f"device 4 (rank 0) is held by process {os.getpid()} (python3)" in str(*failures(notes))
    assert list(facts["runnable"]) == ["1"]


def test_the_table_against_hccn_conf_and_a_link_that_is_down(on_server):
    on_server(HEALTHY, ADDRESSES, down=[5])
    Path("hccn.conf").write_text("address_4=192.0.2.44\naddress_5=192.0.2.5\n")
    table = RankTable.load(saved(v1_document({"a": ADDRESSES, "b": {0: "192.0.2.8", 1: "192.0.2.9"}})))
    stale, down = found("npu", job_of(table))
    assert "hccn.conf gives 192.0.2.44" in stale
    assert down == "the link of device 5 (rank 1) is DOWN"


def test_a_broken_npu_smi_and_too_few_devices(on_server):
    on_server(HEALTHY, ADDRESSES)
    assert found("npu", job_of(grid(1, 3))) == ["no NPU is left for rank 2: there are 2"]
    program("npu-smi", "echo dcmi module initialize failed; exit 187")
    assert "dcmi module initialize failed" in str(*found("npu", job_of()))


@pytest.mark.parametrize(("hosts", "each"), [(1, 2), (1, 8), (2, 1), (3, 2), (20, 16)])
def test_every_rank_meets_others_and_no_host_is_busy_twice(hosts, each):
    steps = schedule(grid(hosts, each))
    for step in steps:
        busy = [host for pair in step for host in {rank // each for rank in pair}]
        assert len(busy) == len(set(busy))
    pairs = [pair for step in steps for pair in step]
    assert len(pairs) == len(set(pairs))
    crossing = {rank for a, b in pairs if a // each != b // each for rank in (a, b)}
    assert crossing == set(range(hosts * each) if hosts > 1 else ())
    assert set(itertools.combinations(range(min(each, 5)), 2)) <= set(pairs)


def link_failures(table, speed):
    pairs = [pair for step in schedule(table) for pair in step]
    links = [{"ranks": pair, "rounds": [speed(*pair)] * 9, "correct": True} for pair in pairs]
    return failures(CHECKS["communication"].judge(job_of(table), {}, {"links": links, "groups": []}).notes)


def test_a_link_between_hosts_is_compared_with_its_like():
    assert link_failures(grid(3, 2), lambda a, b: 5000 if a // 2 == b // 2 else 500) == []
    slow = link_failures(grid(3, 2), lambda a, b: 5000 if a // 2 == b // 2 else 100 if b // 2 == 2 else 500)
    assert slow[0] == "every slow link ends on server node_2" and len(slow) == 5


def test_the_only_link_is_held_to_the_floor():
    assert link_failures(grid(2, 1), lambda a, b: 10) == [
        "the link between rank 0 and rank 1 (node_0 to node_1) is slow: 10.0 MB/s, below --min-bandwidth 25"
    ]


def test_io_measures_and_leaves_nothing_behind():
    facts, notes = look("io", job_of())
    assert notes == [] and len(facts) == 5 and all(value > 0 for value in facts.values())
    assert list(Path("out").iterdir()) == []
    slow = facts | {"large_write_mb_per_s": facts["large_write_mb_per_s"] / 10}
    (note,) = CHECKS["io"].judge(job_of(grid(2, 1)), {0: facts, 1: slow}, []).notes
    assert note.node_rank == 1 and note.message.startswith("large writes")
