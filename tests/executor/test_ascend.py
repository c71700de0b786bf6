"""The ascend back end, against the stand-in for CANN's `ge`."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ge_builder
from ge_builder import formats
from ge_builder.error import FeedWarning, GeError, PortabilityWarning, UnsupportedError, VariableError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.es.graph_builder import InputType
from ge_builder.executor.ascend import variables
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType, Format, Graph
from ge_builder.session import Session
from tests.support.boards import WITH_CANN
from tests.support.environment import ROOT, shared
from tests.support.graphs import graph_of, input_like
from tests.support.processes import cli

FLOAT = DataType.DT_FLOAT
X = np.array([1.5, -2.0], np.float32)


def calls(cann, name):
    return [arguments for called, *arguments in cann.calls if called == name]


def operators(cann, op_type):
    return [op for _, model, _ in calls(cann, "add_graph") for op in model.graph[0].op if op.type == op_type]


def run(session, graph_id, *feeds, **options):
    return [output.numpy() for output in session.run_graph(graph_id, list(feeds), **options)]


def counter(name="total", **declaration):
    builder = GraphBuilder("step")
    total = builder.create_variable(0, name, **declaration)
    return builder.build_and_reset([ops.AssignAdd(total, input_like(builder, 0, X))])


def test_options_and_ids_reach_cann_unchanged(cann):
    options = {"ge.exec.deviceId": "3", "ge.exec.precision_mode": "force_fp16", "ge.ofANewerRelease": "1"}
    assert GeApi.ge_initialize(options) == 0
    session = Session({"ge.session": "s"})
    session.add_graph(7, graph_of(lambda x: x + x, X, name="图"), {"ge.graph": "g"})
    np.testing.assert_array_equal(run(session, 7, X)[0], 2 * X)
    GeApi.ge_finalize()
    assert calls(cann, "ge_initialize") == [[options]]
    assert calls(cann, "Session") == [[{"ge.session": "s"}]]
    ((graph_id, model, graph_options),) = calls(cann, "add_graph")
    assert (graph_id, graph_options, model.graph[0].name) == (7, {"ge.graph": "g"}, "图")
    assert [op.type for op in model.graph[0].op] == ["Data", "Add", "NetOutput"]
    assert [call[0] for call in cann.calls[-2:]] == ["~Session", "ge_finalize"]


DTYPES = [
    *(np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)),
    *map(np.dtype, (np.float16, np.float32, np.float64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, bool)),
]


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_bit_is_lost_either_way(board, cann, rng, dtype):
    raw = rng.integers(0, 2 if dtype.kind == "b" else 256, (6, 64, dtype.itemsize), np.uint8)
    if dtype.kind != "b":
        raw[0, :, -2:] = 255  # NaNs, each with a payload of its own
        raw[1, :, 1:] = 0  # subnormal numbers
    whole = raw.view(dtype)[..., 0]
    arrays = [whole, whole.T[::2], whole[0, 0, ...], whole[2, 3, ...], whole[:0]]
    board.add_graph(0, graph_of(lambda *inputs: list(map(ops.Identity, inputs)), *arrays))
    for fed, returned in zip(arrays, run(board, 0, *arrays), strict=True):
        assert (returned.dtype, returned.shape, returned.tobytes()) == (dtype, fed.shape, fed.tobytes())
    assert [tensor._bytes for tensor in calls(cann, "run_graph")[0][1]] == [array.tobytes() for array in arrays]


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_a_dtype_that_cann_cannot_carry_is_refused_by_name(board):
    wide = np.ones(2, np.complex128)
    board.add_graph(0, graph_of(ops.Identity, wide))
    with pytest.raises(UnsupportedError, match=r"input input_0 .* is complex128"):
        run(board, 0, wide)
    builder = GraphBuilder("g")
    board.add_graph(1, builder.build_and_reset([builder.create_const(wide)]))
    with pytest.raises(UnsupportedError, match='output 0 of graph "g" is complex128'):
        run(board, 1)


def test_a_feed_has_its_inputs_format(board, cann):
    builder = GraphBuilder()
    image = np.zeros((1, 2, 2, 3), np.float32)
    board.add_graph(
        0, builder.build_and_reset([ops.Identity(input_like(builder, 0, image, format=Format.FORMAT_NHWC))])
    )
    run(board, 0, image)
    assert calls(cann, "run_graph")[0][1][0].format.name == "FORMAT_NHWC"


def test_undeclared_inputs_are_declared_as_fed(board, cann):
    builder = GraphBuilder()
    (x,) = builder.create_inputs(1)
    board.add_graph(0, builder.build_and_reset([x * x]))
    for feed in (np.arange(6, dtype=np.int32).reshape(2, 3), X, X + 1):
        np.testing.assert_array_equal(run(board, 0, feed)[0], feed * feed, strict=True)
    descs = [op.output_desc[0] for op in operators(cann, "Data")]
    assert [(desc.dtype, list(desc.shape.dim)) for desc in descs] == [(7, [2, 3]), (1, [2])]  # the file's INT32, FLOAT
    board.remove_graph(0)
    assert len(calls(cann, "remove_graph")) == 2


def test_a_size_declared_open_is_handed_over_once(board, cann):
    builder = GraphBuilder()
    x = builder.create_input(0, data_type=FLOAT, shape=[-1])
    board.add_graph(0, builder.build_and_reset([x + x]))
    assert [run(board, 0, np.ones(n, np.float32))[0].tolist() for n in (1, 3)] == [[2], [2, 2, 2]]
    assert [list(op.output_desc[0].shape.dim) for op in operators(cann, "Data")] == [[-1]]
    with pytest.warns(FeedWarning):
        assert run(board, 0, np.ones((1, 1), np.float32))[0].tolist() == [[2]]


def test_only_the_latest_forms_of_a_graph_stay_on_the_board(board, cann):
    builder = GraphBuilder()
    board.add_graph(0, builder.build_and_reset([ops.Identity(builder.create_input(0))]))
    for size in range(1, 41):
        assert run(board, 0, np.arange(size))[0].tolist() == list(range(size))
    assert len(calls(cann, "add_graph")) - len(calls(cann, "remove_graph")) == 32


def test_dict_feeds_fetch_and_a_graph_without_outputs(board):
    builder = GraphBuilder()
    a, b = (input_like(builder, index, X, name=name) for index, name in enumerate("ab"))
    total = a + b
    total * a, total * b
    board.add_graph(0, builder.build_and_reset())
    outputs = board.run_graph(0, {"b": 2 * X, "a": X}, fetch=[total, "b"])
    np.testing.assert_array_equal([output.numpy() for output in outputs], [3 * X * X, 6 * X * X, 3 * X, 2 * X])
    assert len(run(board, 0, X, X)) == 2


def test_a_users_id_may_be_one_that_a_helper_graph_has(board, cann):
    board.set_variable("v", X)
    board.get_variable("v")
    taken = calls(cann, "add_graph")[0][0]
    board.add_graph(taken, graph_of(lambda x: x * x, X))
    np.testing.assert_array_equal(run(board, taken, X)[0], X * X)


def test_refdata_is_written_back(board):
    builder = GraphBuilder()
    cache, step = input_like(builder, 0, X, type_str=InputType.REF_DATA), input_like(builder, 1, X)
    board.add_graph(0, builder.build_and_reset([ops.AssignAdd(ops.AssignAdd(cache, step), step) * step]))
    memory = np.ones(4, np.float32)
    product, before = run(board, 0, memory[::2], X, fetch=[cache])
    np.testing.assert_array_equal([product, before], [(1 + 2 * X) * X, [1, 1]])
    assert memory.tolist() == [4, 1, -3, 1]
    with pytest.raises(GeError, match="needs a writable array"):
        run(board, 0, np.broadcast_to(X, (2,)), X)


def test_a_write_that_reaches_no_output_still_runs(board):
    builder = GraphBuilder()
    x = input_like(builder, 0, X)
    ops.AssignAdd(builder.create_variable(0, "total", value=X), x)
    with pytest.warns(PortabilityWarning, match="reaches no output"):
        board.add_graph(0, builder.build_and_reset([x * x]))
    run(board, 0, X)
    np.testing.assert_array_equal(board.get_variable("total"), 2 * X)


def test_an_initial_value_is_assigned_once_and_never_travels_in_the_file(board, cann):
    loads = []
    board.add_graph(0, counter(shape=[2], data_type=FLOAT, value=lambda: loads.append(1) or X.copy()))
    assert loads == []
    np.testing.assert_array_equal([run(board, 0, X)[0], run(board, 0, X)[0]], [2 * X, 3 * X])
    board.remove_graph(0)
    board.add_graph(1, counter(value=X))
    np.testing.assert_array_equal(run(board, 1, X)[0], 4 * X)
    assert (len(loads), len(operators(cann, "Assign"))) == (1, 1)
    assert not any("value" in op.attr for op in operators(cann, "Variable"))


def test_an_initial_value_that_was_never_used_gives_way_to_the_next_graphs(board):
    board.add_graph(0, counter(value=X))
    board.remove_graph(0)
    board.add_graph(0, counter(value=5 * X))
    np.testing.assert_array_equal(run(board, 0, X)[0], 6 * X)


def test_initial_values_go_up_in_batches(board, cann, monkeypatch):
    monkeypatch.setattr(variables, "_BATCH_BYTES", 2 * X.nbytes)
    builder = GraphBuilder()
    weights = [builder.create_variable(k, f"w{k}", value=k * X) for k in range(5)]
    board.add_graph(0, builder.build_and_reset(list(map(ops.Identity, weights))))
    np.testing.assert_array_equal(run(board, 0), [k * X for k in range(5)])
    assert [len(feeds) for _, feeds in calls(cann, "run_graph")] == [2, 2, 1, 0]


def test_variables_are_set_and_read_through_graphs(board, cann):
    value = X.copy()
    board.set_variable("total", value)
    value[:] = 0
    board.add_graph(0, counter())
    run(board, 0, X)
    np.testing.assert_array_equal(board.get_variable("total"), 2 * X)
    board.set_variable("total", 5 * X)
    run(board, 0, X)
    np.testing.assert_array_equal(board.get_variable("total"), 6 * X)
    assert len(calls(cann, "add_graph")) == 3
    with pytest.raises(UnsupportedError, match=r"float32\[2\] on the board"):
        board.set_variable("total", np.zeros(3, np.float32))


def test_an_undeclared_variable_takes_the_type_that_is_assigned(board, cann):
    builder = GraphBuilder("init")
    board.add_graph(
        0, builder.build_and_reset([ops.Assign(builder.create_variable(0, "total"), builder.create_const(X))])
    )
    board.add_graph(1, counter())
    run(board, 0), run(board, 0)
    np.testing.assert_array_equal(run(board, 1, X)[0], 2 * X)
    assert [list(op.output_desc[0].shape.dim) for op in operators(cann, "Variable")] == [[2], [2]]


def test_mistakes_with_variables_are_named(board):
    board.add_graph(0, counter(shape=[2], data_type=FLOAT))
    with pytest.raises(VariableError, match=r'"total" is read by AssignAdd_0 at test_ascend.py:\d+ before any write'):
        run(board, 0, X)
    with pytest.raises(VariableError, match="before any write"):
        board.get_variable("total")
    with pytest.raises(VariableError, match='did you mean "total"'):
        board.get_variable("totl")
    with pytest.raises(VariableError, match=r"set_variable writes int64\[2\]"):
        board.set_variable("total", np.zeros(2, np.int64))
    board.set_variable("other", np.zeros(3, np.float32))
    with pytest.raises(VariableError, match=r"float32\[3\] in this session"):
        board.add_graph(1, counter("other", shape=[2], data_type=FLOAT))
    board.add_graph(2, counter("shapeless"))
    with pytest.raises(UnsupportedError, match=r"shapeless .* a board needs its dtype and every size"):
        run(board, 2, X)


def test_graphs_that_ge_saved_run(board):
    for graph_id, name in enumerate(("init", "step")):
        graph = Graph()
        graph.load_from_air(str(next(shared("fixtures/ge/variable").glob(f"*{name}*.air"))))
        board.add_graph(graph_id, graph)
    run(board, 0, X)
    np.testing.assert_array_equal(run(board, 1, X, fetch=["x"]), [2 * X, X])


def test_control_flow_keeps_its_subgraphs(board):
    branches = graph_of(lambda x: x + x, X, name="then"), graph_of(lambda x: x * x, X, name="else")
    board.add_graph(0, graph_of(lambda condition, x: ops.If(condition, [x], 1, *branches), np.array(True), X))
    np.testing.assert_array_equal([run(board, 0, np.array(flag), X)[0] for flag in (True, False)], [2 * X, X * X])


def test_a_weight_files_path_holds_from_the_temporary_folder(board):
    def reading(name):
        builder = GraphBuilder()
        return builder.build_and_reset([ops.FileConstant(builder, file_path=name, shape=[2], dtype=FLOAT)])

    X.tofile("weight.bin")
    board.add_graph(0, reading("weight.bin"))
    np.testing.assert_array_equal(run(board, 0)[0], X)
    with pytest.raises(GeError, match=r"FileConstant_0 .* can't read /.*/absent\.bin"):
        board.add_graph(1, reading("absent.bin"))
    reading("../weight.bin").save_to_air("elsewhere/model.air")
    with pytest.raises(GeError, match="leaves the graph file's folder"):
        board.add_graph(1, ge_builder.load("elsewhere/model.air"))


def test_weights_beside_a_huge_model_stay_until_it_is_removed(board, monkeypatch):
    monkeypatch.setattr(formats, "weights_fit", lambda graph: False)
    builder = GraphBuilder()
    board.add_graph(0, builder.build_and_reset([builder.create_const(X) * input_like(builder, 0, X)]))
    assert len(list(Path("tmp").rglob("*_file"))) == 1
    np.testing.assert_array_equal(run(board, 0, X)[0], X * X)
    board.remove_graph(0)
    assert [path for path in Path("tmp").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("end", [Session.close, lambda session: GeApi.ge_finalize()], ids=["close", "finalize"])
def test_temporary_files_are_removed(board, end):
    board.add_graph(0, counter(value=X))
    run(board, 0, X)
    assert [path for path in Path("tmp").rglob("*") if path.is_file()] == []
    end(board)
    assert os.listdir("tmp") == []


def test_a_status_code_is_an_error(cann):
    cann.statuses["ge_initialize"] = 145000
    with pytest.raises(GeError, match=r"GEInitialize failed.*ge_initialize returned the status 145000"):
        GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    cann.statuses = {"add_graph": -1, "ge_finalize": 5}
    GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    session = Session()
    with pytest.raises(GeError, match=r"AddGraph failed; graph_id=0; .* status -1"):
        session.add_graph(0, graph_of(ops.Identity, X))
    del cann.statuses["add_graph"]
    session.add_graph(0, graph_of(ops.Identity, X))
    np.testing.assert_array_equal(run(session, 0, X)[0], X)
    with pytest.raises(GeError, match="status 5"):
        GeApi.ge_finalize()


def test_canns_exception_becomes_ours_with_its_text(cann):
    with pytest.raises(GeError, match="E10001: no device 99"):
        GeApi.ge_initialize({"ge.exec.deviceId": "99"})


def test_checking_numerics_is_refused(board, monkeypatch):
    board.add_graph(0, graph_of(ops.Identity, X))
    monkeypatch.setenv("GE_BUILDER_CHECK_NUMERICS", "1")
    with pytest.raises(UnsupportedError, match="GE_BUILDER_CHECK_NUMERICS"):
        run(board, 0, X)


def test_the_sample_checks_its_numbers_on_two_ranks():
    sample = ROOT / "samples/hcom_tp/make_pfa_hcom_graph.py"
    logs = {"ASCEND_GLOBAL_LOG_LEVEL": 1, "PYTHONPATH": WITH_CANN}
    done = cli("run", "--backend", "ascend", "-n", 2, sample, **logs)
    assert done.stdout.count("the largest error") == done.stderr.count('handed graph "MakePfaHcomGraph" to CANN') == 2


def test_a_variable_has_one_format_in_all_graphs_because_ge_keys_it_by_that(board, cann):
    def reader(format):
        builder = GraphBuilder("reader")
        weight = builder.create_variable(0, "w", shape=[1, 1, 1, 2], data_type=FLOAT)
        return builder.build_and_reset([ops.Neg(weight.set_format(format))])

    board.add_graph(0, reader(Format.FORMAT_ND))
    board.add_graph(1, reader(Format.FORMAT_HWCN))
    board.set_variable("w", X.reshape(1, 1, 1, 2))
    for graph_id in (0, 1):
        np.testing.assert_array_equal(run(board, graph_id)[0].ravel(), -X)
    models = {graph_id: model for graph_id, model, _ in calls(cann, "add_graph")}
    ran = [op for graph_id, _ in calls(cann, "run_graph") for op in models[graph_id].graph[0].op]
    assert [op.output_desc[0].layout for op in ran if op.type == "Variable"] == ["HWCN"] * 3
    with pytest.raises(VariableError, match='FORMAT_NCHW in graph "reader", but FORMAT_HWCN'):
        board.add_graph(2, reader(Format.FORMAT_NCHW))
