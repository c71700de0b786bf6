"""Small graphs of fixed shapes keep their buffers between runs, which must never show."""

import numpy as np
import pytest

from ge_builder import Simulator
from ge_builder.error import OutOfRangeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.es.graph_builder import control_dependency_scope
from ge_builder.graph import DataType


@pytest.fixture
def random(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


def cached_sum():
    """Writes x @ weight into a row of a cache, and sums the cache's rows that `picks` names."""
    builder = GraphBuilder()
    x = builder.create_input(0, data_type=DataType.DT_FLOAT, shape=[1, 1, 3])
    at, picks = (builder.create_input(k, data_type=DataType.DT_INT64, shape=[k]) for k in (1, 2))
    weight = builder.create_variable(0, "weight", value=np.eye(3, dtype=np.float32))
    cache = builder.create_variable(1, "cache", value=np.zeros((1, 4, 3), np.float32))
    written = ge.Scatter(cache, at, x @ weight, reduce="update", axis=1)
    return builder.build_and_reset([ge.ReduceSum(ge.GatherV2(written, picks, 1), [1]), written])


def test_runs_follow_every_change_of_a_variable_and_keep_their_results(session, rng, random):
    builder = GraphBuilder()
    weight = builder.create_variable(0, "weight", shape=[3, 3], data_type=DataType.DT_FLOAT)
    session.add_graph(0, cached_sum())
    session.add_graph(1, builder.build_and_reset([ge.AssignAdd(weight, builder.create_input(0))]))
    weight, cache, results, expected = np.eye(3), np.zeros((1, 4, 3)), [], []
    for turn, change in enumerate([None, None, "add", "add", "set", None, "clear", "set", "add"]):
        if change == "add":
            session.run_graph(1, [step := random(3, 3)])
            weight = weight + step
        elif change == "set":
            session.set_variable("weight", weight := random(3, 3))
        elif change == "clear":
            session.set_variable("cache", (cache := cache * 0).astype(np.float32))
        x, at, picks = random(1, 1, 6)[..., ::2], turn // 2 % 4, rng.integers(4, size=2)
        results.append(session.run_graph(0, [x, np.array([at]), picks]))
        cache[0, at] = x[0, 0] @ weight
        expected.append([cache[:, picks].sum(1), cache.copy()])
    for outputs, wanted in zip(results, expected, strict=True):
        for output, array in zip(outputs, wanted, strict=True):
            np.testing.assert_allclose(output.numpy(), array, atol=1e-5)


@pytest.mark.parametrize(("at", "picks", "node"), [(4, [0, 0], "Scatter"), (0, [0, -1], "GatherV2")])
def test_a_bad_index_is_named_in_any_run_and_the_next_one_is_right(session, random, at, picks, node):
    session.add_graph(0, cached_sum())
    for _ in range(2):
        x = random(1, 1, 3)
        total, _ = session.run_graph(0, [x, np.array([0]), np.array([0, 0])])
        np.testing.assert_array_equal(total.numpy(), 2 * x[0])
        with pytest.raises(OutOfRangeError, match=rf"(?s){node}.*test_bound_plan.py:\d+"):
            session.run_graph(0, [x, np.array([at]), np.array(picks)])


@pytest.mark.parametrize("odd_rank", [None, 1])
def test_merged_collectives_follow_their_data_also_if_a_rank_does_not_merge(random, odd_rank):
    shapes = [(2, 3), (), (4,)]

    def build(rank, world_size):
        builder = GraphBuilder()
        xs = [builder.create_input(k, data_type=DataType.DT_FLOAT, shape=shape) for k, shape in enumerate(shapes)]
        sums = []
        for x in xs:
            with control_dependency_scope(sums[-1:] if rank == odd_rank else []):
                sums.append(ge.HcomAllReduce(x, reduction="sum", group="hccl_world_group"))
        return builder.build_and_reset(sums)

    simulator = Simulator(3)
    simulator.add_graph(0, build)
    feeds = [[[random(*shape) for shape in shapes] for _ in range(3)] for _ in range(3)]
    for inputs, results in zip(feeds, [simulator.run_graph(0, inputs) for inputs in feeds], strict=True):
        for outputs in results:
            for output, parts in zip(outputs, zip(*inputs, strict=True), strict=True):
                np.testing.assert_array_equal(output.numpy(), sum(parts))
