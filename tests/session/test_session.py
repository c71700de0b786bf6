import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ge_builder.allocator import Allocator, MemBlock
from ge_builder.error import (
    GeError,
    GeWarning,
    NumericsError,
    OutOfRangeError,
    PortabilityWarning,
    ShapeError,
    get_ge_error_msg,
)
from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as ge
from ge_builder.executor import backend
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType, Tensor
from ge_builder.session import Session
from tests.support.graphs import graph_of, run
from tests.support.processes import execute, script

X = np.array([1.0, -2.0], np.float32)


def test_ges_own_flow():
    early = Session()
    with pytest.raises(GeError, match=r"^AddGraph failed; graph_id=1; GE is not initialised") as error:
        early.add_graph(1, graph_of(ge.Relu, X))
    assert (error.value.api_name, error.value.context) == ("AddGraph", {"graph_id": 1})
    assert get_ge_error_msg() == error.value.error_message
    assert GeApi().ge_finalize() == GeApi().ge_initialize({"ge.exec.deviceId": "0", "ge.graphRunMode": "0"}) == 0
    assert early.add_graph(1, graph_of(ge.Relu, X)) == 0
    assert early.run_graph(1, [Tensor([1.0, -2.0], shape=[2])])[0].data == [1.0, 0.0]
    GeApi().ge_finalize()
    with pytest.raises(GeError):
        early.run_graph(1, [X])


def test_options():
    for error, config in (
        (TypeError, {}),
        (TypeError, []),
        (AttributeError, {"a": 1}),
        (GeError, {"ge.graphRunMode": "x"}),
    ):
        with pytest.raises(error):
            GeApi.ge_initialize(config)
    with pytest.warns(GeWarning, match='did you mean "ge.exec.deviceId"'):
        GeApi.ge_initialize({"ge.exec.deviceID": "0"})


def test_graph_ids(session):
    graph = graph_of(ge.Relu, X)
    session.add_graph(1, graph)
    with pytest.raises(GeError, match="in use"):
        session.add_graph(1, graph_of(ge.Neg, X))
    with pytest.raises(GeError, match="already added"):
        session.add_graph(2, graph)
    session.remove_graph(1)
    with pytest.raises(GeError, match="no graph 1"):
        session.run_graph(1, [X])
    assert session.add_graph(2, graph) == 0


def test_what_needs_a_device_says_so(session):
    class Mine(Allocator):
        def malloc(self, size):
            return MemBlock(0, size)

        def free(self, block):
            pass

    for call in (
        lambda: session.run_graph_with_stream_async(1, 16, []),
        lambda: session.register_external_allocator(16, Mine()),
        lambda: session.unregister_external_allocator(16),
    ):
        with pytest.raises(GeError, match=r"stream=0x10; .*device"):
            call()


def test_a_session_keeps_a_snapshot(session):
    graph = graph_of(ge.Relu, X)
    session.add_graph(0, graph)
    graph.remove_node(graph.find_node_by_name("Relu_0"))
    assert session.run_graph(0, {"input_0": X})[0].data == [1.0, 0.0]


def test_wrong_feeds_are_named(session):
    session.add_graph(0, graph_of(ge.Add, X, X))
    with pytest.raises(GeError, match=r"takes 2 inputs .* but 1 were fed"):
        session.run_graph(0, [X])
    with pytest.raises(GeError, match='"input_1" is missing, "y" is not one'):
        session.run_graph(0, {"input_0": X, "y": X})
    with pytest.raises(TypeError, match=r"inputs\[1\]"):
        session.run_graph(0, [X, [1.0, 2.0]])


def test_another_type_runs_as_fed_with_a_warning(session):
    session.add_graph(0, graph_of(lambda x: x / 2, X))
    with pytest.warns(PortabilityWarning, match=r"declared float32\[2\] and was fed int64\[1,3\]") as caught:
        assert session.run_graph(0, [np.array([[3, 4, -7]])])[0].data == [[1, 2, -4]]
    assert caught[0].filename == __file__


def test_open_sizes_compile_once_and_are_still_checked(session, caplog):
    builder = GraphBuilder()
    x, y = (builder.create_input(k, data_type=DataType.DT_FLOAT, shape=[-1, 2]) for k in range(2))
    session.add_graph(0, builder.build_and_reset([ge.Reshape(x + y, [-1])]))
    with caplog.at_level(logging.INFO, "ge_builder"):
        for rows in (3, 1, 0, 7):
            ones = np.ones((rows, 2), np.float32)
            assert session.run_graph(0, [ones, ones])[0].data == [2.0] * rows * 2
    assert sum("compiled" in record.message for record in caplog.records) == 1
    with pytest.raises(ShapeError, match=r"float32\[7,2\] and x2 float32\[3,2\]"):
        session.run_graph(0, [ones, ones[:3]])


def test_with_no_declared_output_the_unconsumed_ones_are_returned():
    builder = GraphBuilder()
    x, _ = builder.create_inputs(2)
    ge.Neg(ge.TopKV2(x, 1).values)
    assert [output.tolist() for output in run(builder.build_and_reset(), X, X)] == [[0], [-1.0]]


def test_outputs_share_memory_with_nothing(session):
    def outputs(x):
        y = -x
        return [x, y, y, ge.Identity(x), ge.Reshape(y, [2, 1]), x.get_owner_builder().create_const(X)]

    session.add_graph(0, graph_of(outputs, X))
    arrays = [X, *(tensor.numpy() for _ in range(2) for tensor in session.run_graph(0, [X]))]
    assert not any(np.shares_memory(a, b) for k, a in enumerate(arrays) for b in arrays[:k])
    assert all(array.flags.writeable for array in arrays)


def test_fetch(session):
    builder = GraphBuilder()
    x = builder.create_input(0)
    with name_scope("layers.0.attn"):
        doubled = x * 2
        top = ge.TopKV2(doubled, 1)
    unused = -doubled
    session.add_graph(0, builder.build_and_reset([top.values]))
    fetch = [doubled, "Mul_1", "layers.0.attn/TopKV2_3:1", "layers.0", unused]
    assert [t.data for t in session.run_graph(0, [X], fetch=fetch)] == [[2], [2, -4], [2, -4], [0], [2], [-2, 4]]
    with pytest.raises(GeError, match='did you mean "Mul_1"'):
        session.run_graph(0, [X], fetch=["Mul1"])
    with pytest.raises(GeError, match="not a node of"):
        session.run_graph(0, [X], fetch=[GraphBuilder().create_input(0)])


def test_a_failure_at_run_time_names_the_node_and_its_line(session):
    session.add_graph(0, graph_of(lambda x, at: ge.GatherV2(-x, at, 0) + 1, X, [0]))
    with pytest.raises(OutOfRangeError, match=r"(?s)holds 5.*in GatherV2_2 at test_session.py:\d+") as error:
        session.run_graph(0, [X, np.array([5])])
    assert "onnx" not in str(error.value).lower()
    assert session.run_graph(0, [X, np.array([1])])[0].data == [3.0]


def test_the_first_nan_is_named(session, monkeypatch):
    session.add_graph(0, graph_of(lambda x: ge.Relu(ge.Sqrt(x + 0.0)), X))
    monkeypatch.setenv("GE_BUILDER_CHECK_NUMERICS", "1")
    assert session.run_graph(0, [X * X])[0].data == [1.0, 2.0]
    with pytest.raises(NumericsError, match=r"rank 0: .*Sqrt_2 at test_session.py:\d+ gave NaN at \[1\]"):
        session.run_graph(0, [X])


@pytest.mark.parametrize(("level", "to_stdout", "streams"), [("1", "1", "out"), ("1", "0", "err"), ("3", "1", "")])
def test_the_log_variables(level, to_stdout, streams):
    program = script("""
        from ge_builder.ge_global import GeApi
        GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    """)
    done = execute(sys.executable, program, ASCEND_GLOBAL_LOG_LEVEL=level, ASCEND_SLOG_PRINT_TO_STDOUT=to_stdout)
    assert ("[INFO] GE(rank 0)" in done.stdout, "[INFO] GE(rank 0)" in done.stderr) == (
        streams == "out",
        streams == "err",
    )


def test_building_imports_nothing_heavy():
    program = script("""
        import sys, ge_builder
        assert "numpy" not in sys.modules
        from ge_builder.es.all import *
        from ge_builder.session import Session
        Relu(GraphBuilder().create_input(0))
        print({"onnx", "onnxruntime", "torch", "rich", "click", "netron"} & set(sys.modules))
    """)
    assert execute(sys.executable, program).stdout == "set()\n"


def test_a_nan_among_constants_is_blamed_on_the_node_that_made_it(monkeypatch):
    monkeypatch.setenv("GE_BUILDER_CHECK_NUMERICS", "1")
    with pytest.raises(NumericsError, match="Sqrt_1"):
        run(graph_of(lambda x: ge.Sqrt(x.get_owner_builder().create_scalar_float(-1)) + x, X), X)


def test_a_graph_has_one_id_in_each_session(session):
    graph = graph_of(ge.Relu, X)
    session.add_graph(1, graph)
    assert Session().add_graph(2, graph) == 0
    with pytest.raises(GeError, match="already added with id 1"):
        session.add_graph(3, graph)
    graph_of(ge.Neg, X).save_to_air("other.air")
    graph.load_from_air("other.air")
    session.add_graph(3, graph)
    assert [session.run_graph(k, [X])[0].data for k in (1, 3)] == [[1, 0], [-1, 2]]


def test_threads_share_a_new_session(session, monkeypatch):
    job = type(backend.current_job())
    open_session = job.open_session
    monkeypatch.setattr(job, "open_session", lambda *args: time.sleep(0.02) or open_session(*args))
    graphs = [graph_of(lambda x, k=k: x * k, X) for k in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(session.add_graph, range(4), graphs)) == [0] * 4
        results = pool.map(lambda k: session.run_graph(k, [X])[0].data, range(4))
        assert list(results) == [(X * k).tolist() for k in range(4)]
