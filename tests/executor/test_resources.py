"""What running graphs takes from the process and the machine: threads, memory, files and the network."""

import gc
import os
import re
import shutil
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ge_builder
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType
from ge_builder.session import Session
from tests.support.environment import ROOT, require
from tests.support.processes import execute, script

WORLD = "hccl_world_group"


def thread_count():
    return len(os.listdir("/proc/self/task"))


def chain(size, dtypes, first):
    """A graph whose segments, between all-reduces, all differ: in constants, dtypes and numbers of ports."""
    builder = GraphBuilder()
    x = y = builder.create_input(0, data_type=DataType.DT_FLOAT, shape=[size])
    for step, dtype in enumerate(dtypes, first):
        y = ops.Cast(ops.Adds(y + x if step % 2 else y, value=step % 5), dst_type=dtype)
        y = ops.Cast(ops.HcomAllReduce(y, reduction="sum", group=WORLD), dst_type=DataType.DT_FLOAT) * (step + 1.0)
        y = y / (step + 1.0)
    return builder.build_and_reset([y])


@pytest.mark.parametrize("declared", [20_000, -1], ids=["fixed sizes", "open sizes"])
def test_threads_do_not_grow_with_segments_or_graphs(monkeypatch, rng, declared):
    monkeypatch.setenv("GE_BUILDER_THREADS", "4")
    GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    dtypes = [DataType.DT_FLOAT, DataType.DT_FLOAT16, DataType.DT_INT32] * 2
    x, before = rng.integers(0, 4, 20_000).astype(np.float32), thread_count()
    with Session() as session:
        for graph_id in (0, 1, 2, 0, 2):
            if graph_id not in session._graphs:
                session.add_graph(graph_id, chain(declared, dtypes, 6 * graph_id))
            steps = range(6 * graph_id, 6 * graph_id + 6)
            expected = x * (1 + sum(step % 2 for step in steps)) + sum(step % 5 for step in steps)
            np.testing.assert_array_equal(session.run_graph(graph_id, [x])[0].numpy(), expected)
        assert 3 <= thread_count() - before <= 5 * 3


def test_segments_that_share_a_pool_take_bfloat16_and_report_bad_indices(monkeypatch, rng):
    monkeypatch.setenv("GE_BUILDER_THREADS", "2")
    simulator, table = ge_builder.Simulator(1), rng.integers(-8, 8, (300, 100)).astype(ml_dtypes.bfloat16)
    for graph_id in range(4):
        builder = GraphBuilder()
        x = builder.create_input(0, data_type=DataType.DT_BF16, shape=[300, 100])
        indices = builder.create_input(1, data_type=DataType.DT_INT32, shape=[2])
        graph = builder.build_and_reset([ops.GatherV2(ops.Adds(x, value=graph_id), indices, 0)])
        simulator.add_graph(graph_id, lambda *_, graph=graph: graph)
        ((y,),) = simulator.run_graph(graph_id, [[table, np.int32([7, 299])]])
        np.testing.assert_array_equal(y.numpy().astype(np.float32), table[[7, 299]].astype(np.float32) + graph_id)
    with pytest.raises(ge_builder.error.OutOfRangeError, match="GatherV2"):
        simulator.run_graph(3, [[table, np.int32([7, 300])]])


def test_a_forked_child_runs_graphs_and_exits():
    program = script(
        """
        import os, signal, sys
        import numpy as np
        from ge_builder.es import GraphBuilder
        from ge_builder.ge_global import GeApi
        from ge_builder.session import Session

        GeApi.ge_initialize({"ge.exec.deviceId": "0"})
        session, x = Session(), np.ones((300, 300), np.float32)

        def run(graph_id, is_new):
            if is_new:
                builder = GraphBuilder()
                y = builder.create_input(0)
                session.add_graph(graph_id, builder.build_and_reset([y @ y + graph_id]))
            assert (session.run_graph(graph_id, [x])[0].numpy() == 300 + graph_id).all()

        for graph_id in range(3):
            run(graph_id, True)
        for closes in (False, True):
            if not (child := os.fork()):
                signal.alarm(60)
                for graph_id in range(6):
                    run(graph_id, graph_id >= 3)
                if closes:
                    session.close()
                sys.exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        run(0, False)
        """
    )
    execute(sys.executable, program, GE_BUILDER_THREADS=3, timeout=200)


@pytest.mark.parametrize("ending", ["remove_graph", "close", "simulate"])
def test_a_graph_s_weights_go_with_it(session, ending):
    def graph():
        builder, weight = GraphBuilder(), np.ones((4200, 1024), np.float32)
        row = ops.GatherV2(builder.create_const(weight), builder.create_input(0, data_type=DataType.DT_INT32), 0)
        built = builder.build_and_reset([row])
        data = [node.attrs["value"].array for node in built._graph.nodes if node.is_constant]
        held.extend(weakref.ref(array) for array in data if array.shape == weight.shape)
        return built

    held = []
    gc.disable()
    try:
        if ending == "simulate":
            simulator = ge_builder.Simulator(1)
            simulator.add_graph(0, lambda *_: graph())
            simulator.run_graph(0, [[np.int32([0])]])
            assert held[0]() is not None
            del simulator
        else:
            session.add_graph(0, graph())
            session.run_graph(0, [np.int32([0])])
            assert held[0]() is not None
            session.remove_graph(0) if ending == "remove_graph" else session.close()
        assert held[0]() is None
    finally:
        gc.enable()


def test_onnx_runtime_is_imported_in_one_place():
    pattern = re.compile(r"^\s*(import|from) onnxruntime", re.MULTILINE)
    files = [path for folder in ("ge_builder", "samples") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in files if pattern.search(path.read_text(encoding="utf-8"))] == ["_onnxruntime.py"]


@pytest.mark.parametrize(("given", "kept"), [("", "1"), ("true", "true")])
def test_telemetry_is_turned_off_unless_the_user_has_spoken(monkeypatch, given, kept):
    from ge_builder._onnxruntime import onnxruntime

    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given)
    onnxruntime.__wrapped__()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == kept


@pytest.mark.slow
def test_a_job_on_one_host_makes_no_connection_and_leaves_no_file(monkeypatch):
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    require(shutil.which("strace"), "strace is not on the path")
    require(execute(*isolated, "true", status=None).returncode == 0, "network namespaces can't be made")
    program = script(
        """
        import os, time
        import numpy as np
        from ge_builder.comm import world
        from ge_builder.es import GraphBuilder, all as ops
        from ge_builder.ge_global import GeApi
        from ge_builder.session import Session

        assert (world().all_reduce(np.ones(2000, np.float16)) == 2).all()  # this loads ONNX Runtime too
        options = {"ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"], "ge.exec.rankId": os.environ["RANK_ID"]}
        GeApi.ge_initialize(options)
        builder, session = GraphBuilder(), Session()
        x = builder.create_input(0)
        y = ops.HcomAllReduce(x + x, reduction="sum", group="hccl_world_group")
        session.add_graph(0, builder.build_and_reset([y]))
        print(session.run_graph(0, [np.ones(1, np.float32)])[0].numpy())
        time.sleep(15)  # telemetry is sent after some seconds
        """
    )
    home, temporary = Path("home").resolve(), Path("tmp").resolve()
    home.mkdir(), temporary.mkdir()
    for name in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CI"):
        monkeypatch.delenv(name, raising=False)
    traced = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", "calls"]
    launch = [sys.executable, "-m", "ge_builder", "run", "-n", 2, program]
    assert execute(*isolated, *traced, *launch, HOME=home, TMPDIR=temporary).stdout.count("[4.]") == 2
    calls = Path("calls").read_text()
    assert "AF_UNIX" in calls and "AF_INET" not in calls
    assert [*home.iterdir(), *temporary.iterdir()] == []
