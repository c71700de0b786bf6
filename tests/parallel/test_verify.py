import numpy as np
import pytest

from ge_builder.error import GeError, ShardingError
from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as ge
from ge_builder.parallel import shard, verify
from tests.support.collectives import all_reduce
from tests.support.graphs import input_like
from tests.support.operators import FLOATS

normal = np.random.default_rng(0).standard_normal
X, UP, DOWN, BIAS = normal((4, 8)), normal((3, 8, 8)) / 3, normal((3, 8, 8)) / 3, normal((3, 8)) / 2
X32 = X.astype(np.float32)


def mlp(mistake, dtype=np.float32):
    """Three blocks sharded by hand, with the mistake in the second."""

    def build(rank, world_size):
        builder = GraphBuilder()
        x, mine = input_like(builder, 0, X.astype(dtype)), shard(8, rank, world_size)
        for index in range(3):
            fault = mistake if index == 1 else None
            up, down, bias = (weights[index].astype(dtype) for weights in (UP, DOWN, BIAS))
            with name_scope(f"layers.{index}"):
                with name_scope("up"):
                    hidden = ge.Relu(x @ up[:, mine])
                with name_scope("down"):
                    with name_scope("partial"):
                        y = hidden @ (down[:, mine].T if fault == "axis" and world_size > 1 else down[mine])
                    if fault == "bias":
                        y += bias
                    if fault != "all-reduce":
                        y = ge.HcomAllReduce(y, reduction="sum", group="hccl_world_group")
                    if fault != "bias":
                        y += bias
                x += y
        return builder.build_and_reset([x, hidden])

    return build


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_right_sharding_passes(dtype):
    assert 0 <= verify(mlp(None, dtype), [X.astype(dtype)], 3, sharded={1: -1}) < 0.04


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("mistake", "found"),
    [
        ("all-reduce", r'"layers.1.down(.partial)?"(?s:.*)all-reduce'),
        ("bias", r'"layers.1.down"(?s:.*)bias added on every rank'),
        ("axis", r'"layers.1.down.partial"(?s:.*)split wrongly'),
    ],
)
def test_each_mistake_is_placed(mistake, found, dtype):
    with pytest.raises(ShardingError, match=found):
        verify(mlp(mistake, dtype), [X.astype(dtype)], 2, sharded={1: -1})


def test_a_sharded_output_must_be_declared():
    with pytest.raises(ShardingError, match=r"sharded=\{1: axis\}"):
        verify(mlp(None), [X.astype(np.float32)], 2)
    with pytest.raises(ShardingError, match="check the axis"):
        verify(mlp(None), [X.astype(np.float32)], 2, sharded={1: 0})


def test_a_nan_on_one_rank_is_a_departure():
    def build(rank, world_size):
        builder = GraphBuilder()
        return builder.build_and_reset([builder.create_input(0) * 1.0])

    with pytest.raises(ShardingError, match="output 0 of rank 1"):
        verify(build, lambda rank, _: [np.float32([1, np.nan if rank else 1])], 2)


def of_x(body):
    def build(rank, world_size):
        builder = GraphBuilder()
        return builder.build_and_reset([body(input_like(builder, 0, X32), rank, world_size)])

    return build


def test_a_result_that_is_each_ranks_own_is_not_blamed_for_a_later_mistake():
    def body(x, rank, world_size):
        with name_scope("own"):
            own = x + float(rank)
        with name_scope("right"):
            x = all_reduce(own - float(rank)) / float(world_size)
        with name_scope("partial"):
            partial = x / float(world_size)
        with name_scope("wrong"):
            return all_reduce(partial * 0.5 + 1.0)

    with pytest.raises(ShardingError, match='first scope that departs is "wrong"'):
        verify(of_x(body), [X32], 2)


def test_integers_that_differ_are_worded_as_such():
    def body(x, rank, _):
        with name_scope("layer"):
            x = ge.Relu(x)
        return ge.ArgMaxV2(x, -1) + rank

    with pytest.raises(ShardingError, match=r"rank 1 .* in its integers.*\n  none of the 1 scopes"):
        verify(of_x(body), [X32], 2)


def test_a_sub_group():
    def body(x, rank, world_size):
        return all_reduce(x, group=f"tp{rank // 2}") / float(min(world_size, 2))

    assert verify(of_x(body), [X32], 4, groups={"tp0": [0, 1], "tp1": [2, 3]}) == 0


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([X32 * np.nan], {}, "output 0 has no finite value even on one rank"),
        (X32, {}, r"such as \[x\], not ndarray"),
        ([X32.tolist()], {}, "not list"),
        ([X32], {"sharded": [0]}, "sharded must be a dict"),
    ],
)
def test_what_cannot_be_compared_is_refused(inputs, options, message):
    with pytest.raises((GeError, TypeError), match=message):
        verify(of_x(lambda x, *_: all_reduce(x)), inputs, 2, **options)
