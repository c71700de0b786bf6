"""Graphs on real processes, and how `ge_initialize` makes a process a rank."""

import json
import pickle
import re
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest

import ge_builder
from ge_builder.cluster import RankTable
from ge_builder.error import GeError, OperatorError, PortabilityWarning
from ge_builder.ge_global import GeApi
from ge_builder.graph import DumpFormat
from ge_builder.session import Session
from tests.support import fused_collectives, ge_samples
from tests.support.collectives import all_reduce, assert_identical, cases
from tests.support.graphs import compute, graph_of
from tests.support.processes import cli, script

X = np.ones(4, np.float32)
PRELUDE = """
import os, pickle, time
import numpy as np
import ge_builder
from ge_builder.error import GeError
from ge_builder.es import all as ops
from ge_builder.ge_global import GeApi
from ge_builder.session import Session
from tests.support import ge_samples
from tests.support.collectives import *

rank, size = int(os.environ["RANK_ID"]), int(os.environ["RANK_SIZE"])
X, results = np.arange(4, dtype=np.float32) + rank, []
GeApi.ge_initialize({"ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"], "ge.exec.rankId": str(rank), **OPTIONS})

def run(graph, *feeds, earlier_runs=0):
    with Session() as session:
        session.add_graph(0, graph)
        try:
            for _ in range(earlier_runs):
                session.run_graph(0, [*map(np.ones_like, feeds[:1]), *feeds[1:]])
            results.append([y.numpy() for y in session.run_graph(0, list(feeds))])
        except GeError as error:
            results.append(f"{type(error).__name__}: {error}")
"""


def on_ranks(size, body, options=None):
    """Each rank's results: the outputs or the error of each `run` in `body`."""
    ending = "\nwith open(f'results{rank}', 'wb') as file: pickle.dump(results, file)"
    path = script(PRELUDE.replace("OPTIONS", repr(options or {})) + textwrap.dedent(body) + ending)
    cli("run", "-n", size, path, HCCL_EXEC_TIMEOUT=60)
    return [pickle.loads(Path(f"results{rank}").read_bytes()) for rank in range(size)]


@pytest.mark.parametrize(("size", "earlier_runs"), [(2, 2), (3, 1), (8, 0)])
def test_every_collective_equals_numpy_as_in_simulate(size, earlier_runs):
    body = f"for case in cases(size): run(case.graph(rank), *case.inputs[rank], {earlier_runs=})"
    results = on_ranks(size, body)
    for case, actual in zip(cases(size), zip(*results, strict=True), strict=True):
        assert_identical(actual, case.expected, case.name)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_expert_parallelism_and_the_fused_all_to_alls_equal_numpy(size):
    body = """
    from tests.support.fused_collectives import cases
    for case in cases(size):
        run(case.graph(rank), *case.inputs[rank], earlier_runs=1)
    """
    for case, actual in zip(fused_collectives.cases(size), zip(*on_ranks(size, body), strict=True), strict=True):
        assert_identical(actual, case.expected, case.name)


def test_ges_samples_and_simulate_bit_for_bit():
    body = """
    for build in (ge_samples.tensor_parallel, ge_samples.expert_parallel):
        graph, feeds = build()
        run(graph, *feeds)
    graph, feeds = ge_samples.tensor_parallel()
    run(graph, *ge_samples.randomised(feeds, rank))
    """
    results = on_ranks(2, body)
    for (partial, total, normed), (experts,), _ in results:
        assert partial.shape == (2, 128, 512) and experts.shape == (4, 512)
        assert [np.unique(y).tolist() for y in (partial, total, normed)] == [[512], [1024], [1]]
        np.testing.assert_allclose(experts, 256.5, rtol=1e-6)
    graph, feeds = ge_samples.tensor_parallel()
    simulated = ge_builder.simulate([graph] * 2, [ge_samples.randomised(feeds, rank) for rank in range(2)])
    assert len(np.unique(results[0][2][2])) > 1000
    assert_identical([own[2] for own in results], [[y.numpy() for y in own] for own in simulated])


def test_groups_from_the_option_and_from_comm_and_a_mismatch_among_merged_calls():
    body = """
    groups = ge_builder.Groups(tensor=2, data=2)
    run(graph_of(lambda x: [all_reduce(x, group=groups.of(rank, axis).name) for axis in ("tensor", "data")], X), X)
    ge_builder.comm.world().group("backwards", [3, 2, 1, 0])
    run(graph_of(lambda x: ops.HcomAllGather(x[:1], rank_size=4, group="backwards"), X), X)
    run(graph_of(lambda x: [y := all_reduce(x), all_reduce(y if rank == 1 else x)], X), X)
    sizes = (3, 1) if rank == 2 else (1, 3)
    run(graph_of(lambda x: [ops.HcomAllReduce(x[:n], reduction="sum", group=WORLD) for n in (4, *sizes)], X), X)
    """
    results = on_ranks(4, body, ge_builder.Groups(tensor=2, data=2).options())
    assert [[y[0] for y in own[0]] for own in results] == [[1, 2], [1, 4], [5, 2], [5, 4]]
    for _, (backwards,), (total, mixed), error in results:
        assert (backwards.tolist(), total[0], mixed[0]) == ([3, 2, 1, 0], 6, 11)
        assert re.sub(r"script.py:\d+", "HERE", error).splitlines() == [
            'CollectiveMismatch: collective 4 of group "hccl_world_group" differs between ranks',
            "  ranks 0, 1, 3   HcomAllReduce  sum  float32[1]   HERE",
            "  rank 2          HcomAllReduce  sum  float32[3]   HERE",
        ]


def test_a_failure_on_every_rank_is_survived_and_one_on_a_single_rank_stops_all():
    body = """
    def graph():
        return graph_of(lambda x, at: all_reduce(ops.GatherV2(all_reduce(x), at, 0)), X, np.int32(0))
    run(graph(), X, np.int32(99))
    run(graph(), X, np.int32(1))
    run(graph(), X, np.int32(99 if rank else 1))
    if rank:  # lives on and makes no call, until its peer has given up
        while not os.path.exists("gave_up"):
            time.sleep(0.01)
    open("gave_up", "w").close()
    run(graph(), X, np.int32(1))
    """
    waiting, failing = on_ranks(2, body)
    for own in (waiting, failing):
        assert own[0].startswith("OutOfRangeError")
        assert own[1][0] == 6
        assert own[3].startswith("PeerLost")
    assert re.match(r"(?s)PeerLost: .*rank 1.*GatherV2.*99", waiting[2])


@pytest.mark.parametrize(("wrong", "cause"), [("0, [[1.0]]", "a Tensor or a NumPy array"), ("7, [X]", "no graph 7")])
def test_a_run_that_one_rank_refuses_never_pairs_with_its_next(wrong, cause):
    body = f"""
    session = Session()
    session.add_graph(0, graph_of(all_reduce, X))
    session.add_graph(1, graph_of(lambda x: x + x, X))

    def attempt(*arguments):
        try:
            results.append(session.run_graph(*arguments)[0].numpy()[0])
        except (GeError, TypeError) as error:
            results.append(f"{{type(error).__name__}}: {{error}}")

    attempt({wrong})
    attempt(1, [[1.0] if rank else X])
    attempt(0, [X])
    attempt({wrong}) if rank else attempt(0, [X])
    attempt(0, [X + 100])
    """
    waiting, refusing = on_ranks(2, body)
    for own in (waiting, refusing):
        assert cause in own[0] and own[2] == 1
        assert own[4].startswith("PeerLost")
    assert re.match(rf"(?s)PeerLost: .*rank 1.*{cause}", waiting[3])


def test_a_run_on_a_closed_session_never_pairs_with_the_next():
    body = """
    if rank:
        session = Session()
        session.close()
        try:
            session.run_graph(0, [X])
        except GeError:
            pass
    run(graph_of(all_reduce, X), X)
    """
    for (result,) in on_ranks(2, body):
        assert re.match("PeerLost: .*rank 1 gave up .*this Session is closed", str(result))


def test_a_mismatch_in_a_sub_group_reaches_the_ranks_outside_it_and_their_run_pairs_with_no_later_one():
    body = """
    for step in (1, 2):
        x = X[: 3 if (rank, step) == (0, 1) else 4]
        run(graph_of(lambda x, y: [all_reduce(x, group="pair") if rank < 2 else x, all_reduce(y)], x, X), x, X * step)
    """
    for own in on_ranks(3, body, ge_builder.Groups({"pair": [0, 1]}).options()):
        for result in own:
            assert re.match(r'CollectiveMismatch: .*collective 1 of group "pair" differs', str(result))


def test_a_rank_that_ends_is_missed_after_ranks_merged_differently():
    body = """
    run(graph_of(lambda x: [all_reduce(y, fusion=1 - rank) for y in (x, x + x)], X), X)
    if rank:
        run(graph_of(all_reduce, X), X)
    """
    _, ((_, doubled), error) = on_ranks(2, body)
    assert doubled.tolist() == [2, 6, 10, 14]
    assert error.startswith("PeerLost: rank 0 is gone")


def table(*devices):
    RankTable.local(devices).save("table.json")
    return {"ge.exec.rankTableFile": "table.json"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'also pass "ge.exec.rankId"'),
        ({"ge.exec.rankId": "2"}, "has no rank 2"),
        ({"ge.exec.rankId": "one"}, "give a whole number"),
        ({"ge.exec.podName": "worker-0"}, "it names no pods"),
        ({"ge.exec.rankId": "0", "ge.exec.rankTableFile": "absent.json"}, "absent.json"),
        ({"ge.exec.rankId": "0", "ge.exec.hcomGrouplist": "[{]"}, "is not JSON"),
        (
            {"ge.exec.rankId": "0", **ge_builder.Groups(tensor=4).options()},
            "lists rank 2, but the job has ranks 0 to 1",
        ),
    ],
)
def test_options_that_name_no_rank_or_group(options, message):
    with pytest.raises(GeError, match=message):
        GeApi.ge_initialize(table(0, 1) | options)


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"RANK_SIZE": "2"}, {}),
        ({"RANK_ID": "1"}, {}),
        ({"RANK_TABLE_FILE": "table.json"}, {}),
        ({}, {"ge.exec.rankId": "1"}),
    ],
)
def test_a_rank_of_several_is_never_a_silent_world_of_one(monkeypatch, variables, options):
    table(0, 1)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    GeApi.ge_initialize({"ge.exec.deviceId": "0", **options})
    session = Session()
    session.add_graph(0, graph_of(lambda x: x + x, X))
    session.add_graph(1, graph_of(all_reduce, X))
    assert session.run_graph(0, [X])[0].numpy()[0] == 2
    with pytest.raises(OperatorError, match="initialised without its rank"):
        session.run_graph(1, [X])


def test_a_launched_job_of_one_needs_no_rank(monkeypatch):
    table(0)
    for name, value in {"RANK_ID": "0", "RANK_SIZE": "1", "RANK_TABLE_FILE": "table.json"}.items():
        monkeypatch.setenv(name, value)
    np.testing.assert_array_equal(compute(all_reduce, X)[0], X)


@pytest.mark.parametrize(
    ("visible", "device", "warning"),
    [
        ("", "5", None),
        ("", "-1", None),
        ("4,5", "1", None),
        ("", "1", "on device 5"),
        ("4,5", "5", "makes device 1"),
        ("0,1", "1", "hidden"),
    ],
)
def test_a_device_that_differs_from_the_tables_warns(monkeypatch, visible, device, warning):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    with pytest.warns(PortabilityWarning, match=warning) if warning else warnings.catch_warnings(action="error"):
        GeApi.ge_initialize(table(4, 5) | {"ge.exec.rankId": "1", "ge.exec.deviceId": device})


def test_a_pod_finds_its_rank_which_logs_and_dumps_then_carry(monkeypatch, capsys):
    def pod(name, *devices):
        return {
            "pod_name": name,
            "server_id": "127.0.0.1",
            "devices": [{"device_id": d, "device_ip": ""} for d in devices],
        }

    group = {
        "group_name": "g",
        "device_count": "3",
        "instance_count": "2",
        "instance_list": [pod("a", "0"), pod("b", "2", "3")],
    }
    Path("table.json").write_text(json.dumps({"status": "completed", "group_count": "1", "group_list": [group]}))
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(12))
    with monkeypatch.context() as logged:
        logged.setenv("ASCEND_GLOBAL_LOG_LEVEL", "1")
        logged.setenv("DUMP_GRAPH_PATH", "dumps")
        GeApi.ge_initialize({"ge.exec.rankTableFile": "table.json", "ge.exec.podName": "b", "ge.exec.deviceId": "3"})
        path = graph_of(all_reduce, X).dump_to_file(DumpFormat.kOnnx, "g")
    ge_builder._log.configure()
    assert re.search(r"GE\(rank 2\).* rank 2 of 3, with 4 threads", capsys.readouterr().err)
    assert re.search(r"deviceid_3/ge_onnx.*_g_rank2.pbtxt", str(path))
