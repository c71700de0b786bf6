import numpy as np
import pytest

from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, VariableError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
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
