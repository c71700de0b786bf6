from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ge_builder
from ge_builder.compiler.pipeline import compile_graph
from ge_builder.compiler.plan import Communicate
from ge_builder.error import CollectiveMismatch
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.graph import DataType
from tests.support.collectives import WORLD, after, all_reduce, assert_identical, cases, simulated
from tests.support.graphs import graph_of, input_like

X = np.arange(4, dtype=np.float32)


def transfers(graph):
    """How many tensors travel in each transfer."""
    feeds = [node.outputs[0].declared for node in graph._graph.inputs]
    steps = compile_graph(graph._graph, feeds, {}, warns=False).steps
    return [len(step.outputs) for step in steps if isinstance(step, Communicate)]


def by_id(x, number):
    return all_reduce(x, fusion=2, fusion_id=number)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: [all_reduce(x * float(k)) + 1.0 for k in range(64)], [64]),
        (lambda x: [all_reduce(x, fusion=0) for _ in range(2)], [1, 1]),
        (lambda x: [all_reduce(x, "max") for _ in range(2)], [1, 1]),
        (lambda x: [by_id(x, number) for number in (0, 0, 1, 1, 1, 0)], [2, 3, 1]),
        (lambda x: [all_reduce(x), all_reduce(x, group="other"), all_reduce(x)], [1, 1, 1]),
        (lambda x: [all_reduce(x), all_reduce(ops.Cast(x, dst_type=DataType.DT_INT32))], [1, 1]),
        (lambda x: [all_reduce(all_reduce(x) + 1.0), all_reduce(x)], [1, 2]),
        (lambda x: all_reduce(after(x, all_reduce(x))), [1, 1]),
        (lambda x: after(x, all_reduce(x), all_reduce(x)), [2]),
    ],
)
def test_what_merges(function, expected):
    assert transfers(graph_of(function, X)) == expected


def test_every_kind_merges():
    case = next(case for case in cases(2) if "merged" in case.name)
    assert transfers(case.graph(0)) == [2, 2, 2, 3, 2, 2]


def test_large_tensors_merge_only_when_asked_and_unknown_sizes_never():
    large = np.zeros(100_000, np.float32)
    assert transfers(graph_of(lambda x: [all_reduce(x), all_reduce(x), by_id(x, 0), by_id(x, 0)], large)) == [1, 1, 2]
    builder = GraphBuilder()
    x = input_like(builder, 0, X, shape=[-1])
    assert transfers(builder.build_and_reset([by_id(x, 0), by_id(x, 0)])) == [1, 1]


def test_updates_of_variables_do_not_stand_in_the_way():
    def function(x):
        weights = [x.get_owner_builder().create_variable(k, f"w{k}", value=X) for k in range(5)]
        return [ops.AssignAdd(weight, all_reduce(x * weight)) for weight in weights]

    assert transfers(graph_of(function, X)) == [5]


STEPS = st.lists(
    st.tuples(st.sampled_from(["reduce", "reduce", "add", "write", "read"]), *[st.integers(0, 99)] * 2), max_size=14
)


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
@given(STEPS)
def test_random_programs_over_variables_give_what_they_do_in_order(steps):
    def function(rank, x):
        variables = [x.get_owner_builder().create_variable(k, f"v{k}", value=X + k) for k in range(2)]
        values = [x]
        for kind, a, b in steps:
            first, variable = values[a % len(values)], variables[b % 2]
            if kind == "write":
                ops.AssignAdd(variable, first)
            elif kind == "add":
                values.append(first + values[b % len(values)])
            else:
                values.append(first + variable if kind == "read" else all_reduce(variable if a % 3 == 0 else first))
        return [*values, *map(ops.Identity, variables)]

    start = np.stack([X, 10 - X])
    values, variables = [start], [np.stack([X + k] * 2) for k in range(2)]
    for kind, a, b in steps:
        first, variable = values[a % len(values)], variables[b % 2]
        if kind == "write":
            variable += first
        elif kind == "add":
            values.append(first + values[b % len(values)])
        else:
            values.append(
                first + variable if kind == "read" else np.stack([(variable if a % 3 == 0 else first).sum(0)] * 2)
            )
    expected = [[value[rank] for value in (*values, *variables)] for rank in range(2)]
    assert_identical(simulated(function, [[x] for x in start]), expected)


def test_ranks_that_merge_differently_still_meet():
    def function(rank, x):
        first = all_reduce(x)
        return [first, all_reduce(first if rank else x), all_reduce(x)]

    assert_identical(simulated(function, [[X], [X]]), [[2 * X, 3 * X, 2 * X]] * 2)


def test_equal_totals_do_not_hide_members_that_differ():
    inputs = [[X, X[:1], X[:3]], [X, X[:3], X[:1]]]
    with pytest.raises(CollectiveMismatch, match=r"(?s)collective 2 of.*float32\[1\].*float32\[3\] +collectives.py"):
        simulated(lambda rank, *xs: [all_reduce(x) for x in xs], inputs)


def test_equal_sums_of_matrices_do_not_hide_matrices_that_differ():
    def function(rank, x):
        matrices = [np.eye(2, dtype=np.int64), np.ones((2, 2), np.int64)][:: 1 - 2 * rank]
        return [ops.HcomAllToAllVC(x, m, rank=rank, group=WORLD, fusion=2, fusion_id=0) for m in matrices]

    with pytest.raises(CollectiveMismatch, match="collective 1 of"):
        simulated(function, [[X], [X]])


def test_a_dump_after_fusion_has_one_node_and_checks_and_runs(monkeypatch):
    monkeypatch.setenv("DUMP_GE_GRAPH", "1")
    monkeypatch.setenv("DUMP_GRAPH_LEVEL", "3")
    simulated(lambda rank, x: [all_reduce(x + float(k)) for k in range(3)], [[X], [X]])
    monkeypatch.delenv("DUMP_GE_GRAPH")
    graphs = [ge_builder.load(path) for path in sorted(Path().glob("ge_proto*"))]
    assert [node.type for node in graphs[0].get_all_nodes()].count("HcomAllReduce") == 1
    assert ge_builder.check(graphs).matched == 3
    np.testing.assert_array_equal(ge_builder.simulate(graphs, [[X], [X]])[1][2], 2 * X + 4)


def test_counts_may_change_from_run_to_run():
    def build(rank, size):
        builder = GraphBuilder()
        x, matrix = builder.create_inputs(2)
        calls = [ops.HcomAllToAllVC(y, matrix, rank=rank, group=WORLD, fusion=2, fusion_id=0) for y in (x, x + 10.0)]
        return builder.build_and_reset(calls)

    simulator = ge_builder.Simulator(2)
    simulator.add_graph(0, build)
    for matrix, expected in (([[1, 2], [0, 1]], [1, 2, 0]), ([[3, 1], [2, 0]], [3])):
        results = simulator.run_graph(0, [[X, np.array(matrix)]] * 2)[1]
        assert [y.numpy().tolist() for y in results] == [expected, [n + 10 for n in expected]]


def test_the_numerics_check_names_the_member_that_overflowed(monkeypatch):
    monkeypatch.setenv("GE_BUILDER_CHECK_NUMERICS", "1")
    with pytest.raises(FloatingPointError, match="HcomAllReduce_1 "):
        simulated(lambda rank, *xs: [all_reduce(x) for x in xs], [[X, X + 3e38]] * 2)
