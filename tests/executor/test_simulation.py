import sys

import numpy as np
import pytest

from ge_builder import Groups, Simulator, simulate
from ge_builder.error import CollectiveMismatch, Deadlock, GeError, OutOfRangeError, VariableError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.graph import Tensor
from tests.support.collectives import after, all_reduce, receive, send, simulated
from tests.support.graphs import graph_of, input_like
from tests.support.processes import execute

X = np.arange(4, dtype=np.float32)


def test_64_ranks_in_three_axes():
    groups = Groups(tensor=4, pipeline=2, data=8)
    axes = ("tensor", "pipeline", "data")
    results = simulated(
        lambda rank, x: [all_reduce(x, group=groups.of(rank, axis).name) for axis in axes],
        [[np.int32(rank)] for rank in range(64)],
        groups=groups,
    )
    grid = np.arange(64).reshape(8, 2, 4)
    sums = [np.broadcast_to(grid.sum(axis, keepdims=True), grid.shape).ravel() for axis in (2, 1, 0)]
    np.testing.assert_array_equal(results, np.transpose(sums))


def accumulate(rank, world_size):
    builder = GraphBuilder("accumulate")
    total = builder.create_variable(0, "total", value=X * rank)
    return builder.build_and_reset([ops.AssignAdd(total, all_reduce(input_like(builder, 0, X, name="x")))])


def report(rank, world_size):
    builder = GraphBuilder("report")
    return builder.build_and_reset([all_reduce(builder.create_variable(0, "total"), "max")])


def test_graphs_share_each_ranks_variables():
    simulator = Simulator(3)
    simulator.add_graph(0, accumulate)
    simulator.add_graph(1, report)
    results = simulator.run_graph(0, [[X], [Tensor.from_numpy(X)], {"x": X}], fetch=["HcomAllReduce_0"])
    assert [[y.numpy()[1] for y in own] for own in results] == [[3, 3], [4, 3], [5, 3]]
    np.testing.assert_array_equal(simulator.get_variable(1, "total"), 4 * X)
    simulator.set_variable(0, "total", 9 * X)
    simulator.remove_graph(0)
    np.testing.assert_array_equal(simulator.run_graph(1, [[], [], []])[2][0].numpy(), 9 * X)
    with pytest.raises(VariableError, match=r'rank 2: .*did you mean "total"'):
        simulator.get_variable(2, "totals")


def test_a_failed_build_or_run_leaves_the_simulator_usable():
    simulator = Simulator(2)
    with pytest.raises(ZeroDivisionError) as raised:
        simulator.add_graph(0, lambda rank, size: accumulate(1 // (1 - rank), size))
    assert raised.value.__notes__ == ["raised on rank 1"]
    simulator.add_graph(
        0, lambda rank, size: graph_of(lambda x, at: all_reduce(ops.GatherV2(x, at, 0)), X, np.int32(0))
    )
    with pytest.raises(OutOfRangeError, match=r"^rank 1: GatherV2"):
        simulator.run_graph(0, [[X, np.int32(1)], [X, np.int32(9)]])
    assert simulator.run_graph(0, [[X, np.int32(1)], [X, np.int32(3)]])[0][0].numpy() == 4


def test_each_rank_owns_its_result():
    first, second = simulated(lambda rank, x: all_reduce(x), [[X], [X]])
    assert not np.shares_memory(first[0], second[0])


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda rank, x: x if rank else all_reduce(x), CollectiveMismatch, r"rank 1 +\(no call\)"),
        (lambda rank, x: x if rank else after(x, send(x, 1)), CollectiveMismatch, "has no receive"),
        (lambda rank, x: receive(x[:3], 0) if rank else after(x, send(x, 1)), CollectiveMismatch, "its receive"),
        (lambda rank, x: after(receive(x, 1 - rank), send(x, 1 - rank)), Deadlock, "rank 1 waits for rank 0"),
        (lambda rank, x: after(x, send(x, 1 - rank)), Deadlock, "rank 0 waits for rank 1"),
    ],
)
def test_what_would_hang_raises(function, kind, message):
    with pytest.raises(kind, match=message):
        simulated(function, [[X], [X]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph: simulate([graph] * 2, [[X]]), "1 lists, but there are 2 ranks"),
        (lambda graph: simulate([graph] * 2, [X, X]), "one list of inputs per rank"),
        (lambda graph: simulate([graph] * 2, [[X], []]), "rank 1: .* takes 1 inputs"),
        (lambda graph: simulate([graph] * 2, [[X]] * 2, groups=Groups(tensor=4)), "lay out 4 ranks, but there are 2"),
        (lambda graph: Simulator(0), "world_size is 0"),
        (lambda graph: Simulator(2).add_graph(0, graph), "a function of"),
        (lambda graph: Simulator(2).add_graph(0, lambda rank, size: None), "what build returns"),
        (lambda graph: Simulator(2).run_graph(7, [[], []]), "has no graph 7"),
        (lambda graph: Simulator(2).get_variable(-1, "w"), "no rank -1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((GeError, TypeError), match=message):
        call(graph_of(all_reduce, X))


def test_simulate_and_check_import_nothing_that_needs_linux():
    program = """
import os, sys, numpy
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
del os.sched_getaffinity
import ge_builder
from tests.support.collectives import all_reduce, graph_of
graphs = [graph_of(all_reduce, numpy.float32(1))] * 2
assert ge_builder.check(graphs) and ge_builder.simulate(graphs, [[numpy.float32(1)]] * 2)[0][0].numpy() == 2
print([name for name in sys.modules if name.startswith("ge_builder.comm")])
"""
    assert execute(sys.executable, "-c", program).stdout == "[]\n"
