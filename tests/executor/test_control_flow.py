import numpy as np
import pytest

from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, PortabilityWarning, VariableError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.es.graph_builder import control_dependency_scope
from ge_builder.graph import DataType
from tests.support.graphs import compute, flatten, graph_of, run

X = np.array([1.0, 2.0], np.float32)


def sub(name, function, inputs=1):
    builder = GraphBuilder(name)
    return builder.build_and_reset(flatten(function(*builder.create_inputs(inputs))))


def branch(cond, x):
    return ge.If(cond, [x], 1, sub("yes", lambda t: t + 5), sub("no", lambda t: -t))


@pytest.mark.parametrize(("cond", "taken"), [(1, True), (0.0, False), (False, False), ([0], True), ([], False)])
def test_truth_is_the_prototypes(cond, taken):
    assert compute(branch, np.array(cond), X)[0].tolist() == ([6, 7] if taken else [-1, -2])


@pytest.mark.parametrize(("index", "factor"), [(0, 0), (1, 1), (2, 2), (7, 2), (-2, 2)])
def test_case(index, factor):
    def choose(index, x):
        return ge.Case(index, [x], 1, [sub(f"times{k}", lambda t, k=k: t * k) for k in range(3)])

    np.testing.assert_array_equal(compute(choose, np.array(index, np.int32), X)[0], X * factor)


def test_only_the_chosen_branch_runs_and_ranks_may_differ():
    def choose(cond, x, at):
        picked = ge.If(cond, [x, at], 1, sub("pick", lambda t, at: ge.GatherV2(t, at, 0), 2), sub("all", ge.Identity))
        return picked[0] * 2

    assert compute(choose, np.array(False), X, np.array(9))[0].tolist() == [2, 4]
    assert compute(choose, np.array(True), X, np.array(1))[0].tolist() == 4
    with pytest.raises(OutOfRangeError, match="GatherV2"):
        compute(choose, np.array(True), X, np.array(9))


@pytest.mark.parametrize("passes", [0, 1, 5])
def test_while_swaps_and_grows_its_values(passes):
    def loop(n, a, b):
        body = sub("body", lambda n, a, b, log: [n - 1, b, a + b, ge.ConcatV2([log, a], 0)], 4)
        return ge.While([n, a, b, a], 4, sub("cond", lambda n: ge.Greater(n, 0)), body)

    a, b, log = X, X * 3, X
    for _ in range(passes):
        a, b, log = b, a + b, np.concatenate([log, a])
    outputs = compute(loop, np.array(passes), X, X * 3)
    assert [y.tolist() for y in outputs] == [0, a.tolist(), b.tolist(), log.tolist()]
    assert not np.shares_memory(outputs[1], X)


def test_nested_calls():
    def call(cond, x):
        return ge.PartitionedCall([cond, x], 1, sub("f", branch, 2))

    assert compute(call, np.array(True), X)[0].tolist() == [6, 7]


def test_a_loop_writes_through_a_variable(session):
    builder = GraphBuilder()
    total, count = builder.create_variable(0, "total", value=X), builder.create_variable(1, "count", value=3)
    body = sub("body", lambda n, v: [n - 1, ge.AssignAdd(v, v)], 2)
    session.add_graph(0, builder.build_and_reset(ge.While([count, total], 2, sub("cond", ge.Identity), body)))
    with pytest.warns(PortabilityWarning, match='starts a loop value as variable "count"'):
        assert [t.data for t in session.run_graph(0, [])] == [0, [8, 16]]
    assert (session.get_variable("total").tolist(), session.get_variable("count")) == ([8, 16], 3)


def test_a_first_write_in_a_branch_counts_only_if_it_ran(session):
    builder = GraphBuilder()
    v = builder.create_variable(0, "v", shape=[2], data_type=DataType.DT_FLOAT)
    branches = sub("write", ge.Assign, 2), sub("read", ge.Add, 2)
    session.add_graph(0, builder.build_and_reset(ge.If(builder.create_input(0), [v, X], 1, *branches)))
    with pytest.raises(VariableError, match="before any write"):
        session.run_graph(0, [np.array(False)])
    assert [session.run_graph(0, [np.array(cond)])[0].data for cond in (True, False)] == [[1, 2], [2, 4]]


def test_an_unconsumed_if_is_the_output():
    builder = GraphBuilder()
    branch(*builder.create_inputs(2))
    assert [y.tolist() for y in run(builder.build_and_reset(), np.array(1), X)] == [[6, 7]]


def test_mistakes_in_subgraphs():
    def attempt(first, second, outputs=1):
        return graph_of(lambda cond, x: ge.If(cond, [x], outputs, first, second), True, X)

    kept = sub("kept", ge.Relu)
    with pytest.raises(DTypeError, match='float32\\[2\\] in "kept" and int32\\[2\\] in "int"'):
        attempt(kept, sub("int", lambda t: ge.Cast(t, dst_type=DataType.DT_INT32)))
    with pytest.raises(OperatorError, match="declares 1 outputs, and needs 2"):
        attempt(kept, sub("other", ge.Neg), outputs=2)
    with pytest.raises(OperatorError, match="inputs of index"):
        attempt(kept, sub("two", ge.Add, 2))
    with pytest.raises(RuntimeError, match="already belongs"):
        attempt(kept, kept)
    with pytest.raises(RuntimeError, match='several graphs are named "kept"'):
        attempt(kept, sub("kept", ge.Neg))


def test_branches_with_no_outputs_run_for_their_writes(session):
    builder = GraphBuilder()
    v = builder.create_variable(0, "v", value=X)
    branches = sub("write", lambda v: [ge.AssignAdd(v, v)][:0]), sub("idle", lambda v: [])
    assert ge.If(builder.create_input(0), [v], 0, *branches) == []
    session.add_graph(0, builder.build_and_reset())
    with pytest.warns(PortabilityWarning, match="reaches no output"):
        assert [session.run_graph(0, [np.array(cond)]) for cond in (True, False)] == [[], []]
    assert session.get_variable("v").tolist() == [2, 4]


def test_a_branch_that_is_not_taken_need_not_fit_the_fed_sizes(session):
    builder = GraphBuilder()
    cond, x = builder.create_input(0), builder.create_input(1, data_type=DataType.DT_FLOAT, shape=[-1])
    chosen = ge.If(cond, [x], 1, sub("third", lambda t: t[2]), sub("sum", lambda t: ge.ReduceSum(t, [0])))
    session.add_graph(0, builder.build_and_reset([chosen[0] * 2]))
    assert session.run_graph(0, [np.array(False), X])[0].data == 6
    assert session.run_graph(0, [np.array(True), np.float32([1, 2, 4])])[0].data == 8
    with pytest.raises(OutOfRangeError, match=r"in StridedSlice_3 at test_control_flow.py"):
        session.run_graph(0, [np.array(True), X])


def looping(step):
    builder = GraphBuilder()
    start = [builder.create_scalar_int64(3), builder.create_variable(0, "v", value=X)]
    body = sub("body", lambda n, v: [n - 1, step(n, v)], 2)
    return builder.build_and_reset(ge.While(start, 2, sub("cond", ge.Identity), body)[1:])


def test_a_loop_writes_to_a_variable_through_a_branch(session):
    def all_but_the_last(n, v):
        return ge.If(n - 1, [v], 1, sub("write", lambda v: ge.AssignAdd(v, v)), sub("keep", lambda v: v))[0]

    session.add_graph(0, looping(all_but_the_last))
    assert session.run_graph(0, [])[0].data == session.get_variable("v").tolist() == [4, 8]


def test_a_loop_that_does_not_hand_its_variable_on_is_warned_of(session):
    session.add_graph(0, looping(lambda n, v: ge.AssignAdd(v, v) * 1))
    with pytest.warns(PortabilityWarning, match='starts as variable "v", but its body returns another'):
        assert session.run_graph(0, [])[0].data == [8, 16]
    assert session.get_variable("v").tolist() == [1, 2]


def test_subgraphs_can_be_built_inside_a_control_dependency_scope():
    def after(cond, x):
        with control_dependency_scope([-x]):
            return branch(cond, x)

    graph = graph_of(after, True, X)
    controlled = {node.name: [n.name for n in node.get_in_control_nodes()] for node in graph.get_all_nodes()}
    assert {name: before for name, before in controlled.items() if before} == {"If_1": ["Neg_0"]}
    assert run(graph, np.array(True), X)[0].tolist() == [6, 7]
