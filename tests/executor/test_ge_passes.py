"""What GE's compiler refuses, drops and prunes: the warnings, and how the ascend back end keeps the CPU's results."""

import importlib
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import ge_builder
from ge_builder.error import GeError, PortabilityWarning, UnsupportedError, VariableError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.es.graph_builder import InputType, control_dependency_scope
from ge_builder.formats.schema import ModelDef
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType, Tensor
from ge_builder.session import Session
from tests.support.boards import WITH_CANN
from tests.support.graphs import graph_of, input_like
from tests.support.processes import cli, script

FLOAT = DataType.DT_FLOAT
X = np.array([1.5, -2.0], np.float32)
ONES = np.ones(2, np.float32)

SNAPSHOTS = {
    "Identity": ops.Identity,
    "IdentityN": lambda v: ops.IdentityN([v], 1)[0],
    "two Identities": lambda v: ops.Identity(ops.Identity(v)),
    "Reshape": lambda v: ops.Reshape(v, [2]),
    "Cast": lambda v: ops.Cast(v, dst_type=FLOAT),
    "Transpose": lambda v: ops.Transpose(v, [0]),
}


def run(session, graph_id, *feeds, **options):
    return [output.numpy() for output in session.run_graph(graph_id, list(feeds), **options)]


def through_cann_alone(cann, graph, *feeds):
    """Run a graph's file as it is, after setting its variable `v` to ones."""
    ge = {name: importlib.import_module(f"ge.{name}") for name in ("graph", "session")}
    builder, session = GraphBuilder("init"), ge["session"].Session()
    variable = builder.create_variable(0, "v", shape=[2], data_type=FLOAT)
    init = builder.build_and_reset([ops.Assign(variable, builder.create_const(ONES))])
    for graph_id, (member, arrays) in enumerate([(init, []), (graph, feeds)]):
        member.save_to_air("alone.air")
        loaded = ge["graph"].Graph()
        loaded.load_from_air("alone.air")
        session.add_graph(graph_id, loaded)
        outputs = session.run_graph(graph_id, [ge["graph"].Tensor(x.tolist(), shape=list(x.shape)) for x in arrays])
    return [output.data for output in outputs]


def read_then_write(snapshot, *, marked=False, use=lambda before: before):
    builder = GraphBuilder()
    variable, x = builder.create_variable(0, "v", value=ONES), input_like(builder, 0, X)
    before = snapshot(variable)
    for name in ("no_need_constant_folding", "_cannot_be_deleted") if marked else ():
        builder.set_node_attr_bool(before, name, True)
    result = use(before)
    with control_dependency_scope([result]):
        after = ops.AssignAdd(variable, x)
    return builder.build_and_reset([result, after])


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_a_snapshot_warns_and_keeps_its_value_on_both_back_ends(board, name):
    lost = r'holds variable "v" as it was before the write by AssignAdd_\d .* GE deletes the node'
    with pytest.warns(PortabilityWarning, match=lost):
        board.add_graph(0, read_then_write(SNAPSHOTS[name]))
    np.testing.assert_array_equal(run(board, 0, X), [ONES, 1 + X])
    with pytest.warns(PortabilityWarning, match=lost):
        (outputs,) = ge_builder.simulate([read_then_write(SNAPSHOTS[name])], [[X]])
    np.testing.assert_array_equal([output.numpy() for output in outputs], [ONES, 1 + X])


def test_ge_loses_a_snapshot_unless_it_is_marked_or_used_before_the_write(board, cann):
    assert through_cann_alone(cann, read_then_write(ops.Identity), X)[0] == [2.5, -1]
    for graph in (read_then_write(ops.Identity, marked=True), read_then_write(ops.Identity, use=ops.Abs)):
        assert through_cann_alone(cann, graph, X)[0] == [1, 1]
        with warnings.catch_warnings(action="error"):
            ge_builder.simulate([graph], [[X]])


def test_fetch_gives_each_value_as_it_was_made(board):
    builder = GraphBuilder()
    variable, x = builder.create_variable(0, "v", value=ONES), input_like(builder, 0, X)
    once = ops.AssignAdd(variable, x)
    board.add_graph(0, builder.build_and_reset([ops.AssignAdd(once, x)]))
    np.testing.assert_array_equal(run(board, 0, X, fetch=[variable, once]), [1 + 2 * X, ONES, 1 + X])


def test_a_loop_value_that_starts_as_a_variable_is_carried_on(board, cann):
    count, builder = np.array(0, np.int32), GraphBuilder()
    cond = graph_of(lambda i, _: ops.Less(i, np.int32(3)), count, X, name="cond")
    body = graph_of(lambda i, v: [i + np.int32(1), v + v], count, X, name="body")
    starts = [builder.create_const(count), builder.create_variable(0, "v", value=ONES)]
    graph = builder.build_and_reset([ops.While(starts, 2, cond, body)[1]])
    assert through_cann_alone(cann, graph) == [[1, 1]]
    with pytest.warns(PortabilityWarning, match='starts a loop value as variable "v"'):
        board.add_graph(0, graph)
    np.testing.assert_array_equal([run(board, 0)[0], board.get_variable("v")], [8 * ONES, ONES])


def test_a_reader_after_a_write_to_an_ordinary_tensor_sees_the_old_value(board, cann):
    builder = GraphBuilder()
    old = ops.Abs(input_like(builder, 0, X))
    graph = builder.build_and_reset([ops.AssignAdd(old, old) - old])
    assert through_cann_alone(cann, graph, X) == [[0, 0]]
    with pytest.warns(PortabilityWarning, match="which Sub_2 reads afterwards"):
        board.add_graph(0, graph)
    np.testing.assert_array_equal(run(board, 0, X), [abs(X)])


STEPS = [
    lambda x, _: ops.Identity(x),
    lambda x, _: ops.Reshape(x, [2]),
    lambda x, _: ops.Cast(x, dst_type=FLOAT),
    lambda x, y: ops.IdentityN([x, y], 2)[1],
    lambda x, y: x * y + 1.0,
    ops.Assign,
    ops.AssignAdd,
]


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_random_reads_and_writes_give_the_cpus_results_after_ges_passes(board):
    def build(seed):
        chance, builder = random.Random(seed), GraphBuilder()
        cache = input_like(builder, 0, X, type_str=InputType.REF_DATA)
        values = [builder.create_variable(0, f"v{seed}", value=ONES), cache, builder.create_const(3 * X)]
        for _ in range(chance.randint(2, 8)):
            values.append(chance.choice(STEPS)(*chance.choices(values, k=2)))
        fetch = [value.name for value in chance.sample(values, chance.randint(0, 2))]
        return builder.build_and_reset(chance.sample(values, chance.randint(0, 3))), fetch

    for seed in range(40):
        (graph, fetch), caches, cpu = build(seed), [X.copy(), X.copy()], ge_builder.Simulator(1)
        board.add_graph(seed, graph)
        cpu.add_graph(0, lambda *_, seed=seed: build(seed)[0])
        expected = [output.numpy() for output in cpu.run_graph(0, [caches[:1]], fetch=fetch)[0]]
        np.testing.assert_array_equal(
            [*run(board, seed, caches[1], fetch=fetch), caches[1], board.get_variable(f"v{seed}")],
            [*expected, caches[0], cpu.get_variable(0, f"v{seed}")],
            f"seed {seed}",
        )


def test_ge_prunes_a_graph_without_outputs_and_returns_nothing(board, cann):
    builder = GraphBuilder()
    ops.HcomSend(ops.Abs(input_like(builder, 0, X)), group="hccl_world_group", sr_tag=0, dest_rank=1)
    assert through_cann_alone(cann, builder.build_and_reset(), X) == []  # a send to rank 1 of 1 would have raised


def test_the_send_of_a_graph_without_outputs_reaches_its_peer():
    program = script("""
        import os, warnings
        import numpy as np
        from ge_builder.es import GraphBuilder, all as ops
        from ge_builder.ge_global import GeApi
        from ge_builder.session import Session

        warnings.simplefilter("ignore")
        rank, builder, world = os.environ["RANK_ID"], GraphBuilder(), {"group": "hccl_world_group", "sr_tag": 0}
        table = os.environ["RANK_TABLE_FILE"]
        GeApi.ge_initialize({"ge.exec.deviceId": rank, "ge.exec.rankId": rank, "ge.exec.rankTableFile": table})
        if rank == "0":
            ops.HcomSend(builder.create_const(np.float32([3, 4])), dest_rank=1, **world)
        else:
            ops.HcomReceive(builder, src_rank=0, shape=[2], dtype=ops.DataType.DT_FLOAT, **world)
        with Session() as session:
            session.add_graph(0, builder.build_and_reset())
            print([output.data for output in session.run_graph(0, [])])
        GeApi.ge_finalize()
    """)
    done = cli("run", "--backend", "ascend", "-n", 2, program, PYTHONPATH=WITH_CANN)
    assert [line.split(maxsplit=2)[-1] for line in sorted(done.stdout.splitlines())] == ["[]", "[[3.0, 4.0]]"]


def test_a_write_to_a_constant_warns_and_works_on_a_copy(board, cann):
    builder = GraphBuilder()
    graph = builder.build_and_reset([ops.AssignAdd(builder.create_const(ONES), input_like(builder, 0, X))])
    with pytest.raises(RuntimeError, match="writes to a constant"):
        through_cann_alone(cann, graph, X)
    with pytest.warns(PortabilityWarning, match=r"AssignAdd_1 .* in place to the constant Const_0.* GE refuses"):
        board.add_graph(0, graph)
    np.testing.assert_array_equal([run(board, 0, X)[0], run(board, 0, X)[0]], [1 + X, 1 + X])
    with pytest.warns(PortabilityWarning, match="GE refuses"):
        ge_builder.simulate([graph], [[X]])


@pytest.mark.parametrize(("options", "removals"), [({}, 0), ({"ge.exec.variable_acc": "True"}, 2)])
def test_graphs_that_share_a_variable_outlive_a_change_of_its_layout(cann, options, removals):
    GeApi.ge_initialize({"ge.exec.deviceId": "0"} | options)
    session, builder = Session(), GraphBuilder()
    halved = ops.Cast(builder.create_variable(0, "w", shape=[2], data_type=FLOAT), dst_type=DataType.DT_FLOAT16)
    session.add_graph(0, builder.build_and_reset([halved]))
    for value in (X, 2 * X):
        session.set_variable("w", value)
        np.testing.assert_array_equal([session.get_variable("w"), run(session, 0)[0]], [value, value])
    assert [call[0] for call in cann.calls].count("remove_graph") == removals


@pytest.mark.parametrize("back_end", ["session", "board"])
def test_a_variable_with_ges_empty_default_value_has_none(request, back_end):
    session, builder = request.getfixturevalue(back_end), GraphBuilder()
    variable = builder.create_variable(0, "v", shape=[2], data_type=FLOAT)
    graph = builder.build_and_reset([ops.AssignAdd(variable, input_like(builder, 0, X))])
    graph.find_node_by_name("v").set_attr("value", Tensor())
    graph.save_to_air("step.air")
    session.add_graph(0, ge_builder.load("step.air"))
    session.add_graph(1, graph)
    with pytest.raises(VariableError, match="before any write"):
        run(session, 0, X)
    session.set_variable("v", ONES)
    np.testing.assert_array_equal([run(session, 0, X)[0], run(session, 1, X)[0]], [1 + X, 1 + 2 * X])


def test_inferred_descs_are_saved_with_an_origin_shape_that_follows_edits():
    def shapes(graph):
        graph.save_to_air("g.air")
        (op,) = (op for op in ModelDef.FromString(Path("g.air").read_bytes()).graph[0].op if op.type == "Abs")
        descs = [*op.input_desc, *op.output_desc]
        assert all(desc.attr["origin_shape_initialized"].b for desc in descs)
        return [(list(desc.shape.dim), list(desc.attr["origin_shape"].list.i)) for desc in descs]

    assert shapes(graph_of(lambda x, y: [ops.Abs(x), y], X, np.ones(3, np.float32))) == [([2], [2])] * 2
    graph = ge_builder.load("g.air")
    x, y, node = map(graph.find_node_by_name, ("input_0", "input_1", "Abs_0"))
    graph.remove_edge(x, 0, node, 0)
    graph.add_data_edge(y, 0, node, 0)
    assert shapes(graph) == [([3], [3])] * 2


@pytest.fixture
def offline(cann):
    module = importlib.import_module("ge_builder.offline_compile")
    module.build_initialize({"ge.socVersion": "Ascend910B1"})
    yield module
    module.build_finalize()
    del sys.modules[module.__name__], ge_builder.offline_compile


def test_offline_compile_hands_graphs_to_cann(offline, cann):
    builder = GraphBuilder()
    cache, x = input_like(builder, 0, X, type_str=InputType.REF_DATA), input_like(builder, 1, X)
    graph = builder.build_and_reset([ops.Abs(ops.AssignAdd(cache, x))])
    model = offline.build_model(graph, {"input_format": "ND"})
    offline.save_model(Path("one"), model)
    assert Path("one.om").read_text() == "Data RefData AssignAdd Abs NetOutput"
    assert model.length == model.get_length() == 36
    assert [call[-1] for call in cann.calls] == [{"ge.socVersion": "Ascend910B1"}, {"input_format": "ND"}]
    pair = [offline.GraphWithOptions(graph_of(op, X)) for op in (ops.Neg, ops.Abs)]
    offline.bundle_save_model("two", offline.bundle_build_model(pair))
    assert Path("two.om").read_text() == "Data Neg NetOutput\nData Abs NetOutput"
    assert list(Path("tmp").iterdir()) == []


def test_offline_compile_names_what_a_model_cannot_hold(offline):
    builder = GraphBuilder()
    shapeless = builder.build_and_reset([ops.Abs(builder.create_input(0))])
    with pytest.raises(UnsupportedError, match=r"input_0 .* as a scalar"):
        offline.build_model(shapeless)
    assert offline.build_model(shapeless, {"input_shape": "input_0:2"}).length
    with pytest.raises(UnsupportedError, match=r"variable v .* has an initial value"):
        offline.build_model(read_then_write(ops.Abs))
    with pytest.raises(ValueError, match="two or more graphs"):
        offline.bundle_build_model([offline.GraphWithOptions(shapeless)])
    with pytest.raises(TypeError, match="model must be a ModelBuffer"):
        offline.save_model("model", None)
    offline.build_finalize()
    with pytest.raises(GeError, match=r"BuildModel failed; .* not initialised"):
        offline.build_model(graph_of(ops.Abs, X))
