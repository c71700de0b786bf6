import numpy as np
import pytest

from ge_builder.error import OperatorError, OutOfRangeError, UnsupportedError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.ge_global import GeApi
from ge_builder.session import Session
from tests.support.graphs import compute, graph_of, input_like
from tests.support.operators import FLOATS, case, rows

STORED = (*FLOATS, np.int8, np.int32)
F32 = (np.float32,)


def scattered(var, indices, updates, axis=-1):
    for place in np.ndindex(updates.shape):
        batch, start = indices[place[0]] if indices.ndim == 2 else (place[0], indices[place[0]])
        target = [batch, *place[1:]]
        target[axis] += start
        var[tuple(target)] = updates[place]
    return var


def scatter(var, indices, updates, axis, over=F32, reduce="update"):
    inputs = [var, np.array(indices, np.int32), updates]
    return case(ge.Scatter, inputs, lambda *arrays: scattered(*arrays, axis), over=over, reduce=reduce, axis=axis)


def paged(key, key_cache, slots, value, value_cache):
    for x, cache in ((key, key_cache), (value, value_cache)):
        cache.reshape(-1, *cache.shape[2:])[slots] = x
    return key_cache, value_cache


test_rows = rows(
    scatter((2, 3, 6, 4), [4, 0], (2, 3, 2, 4), -2, STORED),
    scatter((2, 6, 4), [5, 1], (2, 1, 4), 1, reduce="none"),
    scatter((2, 3, 6), [1, 2], (2, 3, 4), -1),
    scatter((4, 3, 6, 4), [[3, 1], [0, 4], [3, 3]], (3, 3, 2, 4), 2),
    scatter((2, 6, 4), [6, 1], (2, 0, 4), 1),
    case(
        ge.ScatterPaKvCache,
        [(3, 2, 4), (3, 4, 2, 4), np.array([11, 0, 5]), (3, 2, 6), (3, 4, 2, 6)],
        paged,
        over=STORED,
    ),
    case(
        ge.ScatterPaKvCache, [(0, 2, 4), (3, 4, 2, 4), np.zeros(0, np.int32), (0, 2, 4), (3, 4, 2, 4)], paged, over=F32
    ),
)


def test_writes_to_a_variable_add_up_and_a_failed_one_changes_nothing():
    builder, expected = GraphBuilder(), np.zeros((2, 1, 4, 2), np.float16)
    cache = builder.create_variable(0, "cache", value=expected.copy())
    positions, token = np.array([0, 2]), np.ones((2, 1, 1, 2), np.float16)
    written = ge.Scatter(
        cache, input_like(builder, 0, positions), input_like(builder, 1, token), reduce="update", axis=-2
    )
    GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    with Session() as session:
        session.add_graph(0, builder.build_and_reset([written]))
        for step in range(2):
            session.run_graph(0, [positions + step, token * (step + 1)])
            scattered(expected, positions + step, token * (step + 1), -2)
        with pytest.raises(OutOfRangeError, match=r"(?s)position 4.*Scatter_0 at test_kv_cache.py:\d+"):
            session.run_graph(0, [positions + 2, token])
        np.testing.assert_array_equal(session.get_variable("cache"), expected)


@pytest.mark.parametrize(
    ("indices", "updates", "axis", "message"),
    [
        ([0, 0], np.zeros((2, 1, 4), np.float32), 1, "must have the dtype of var"),
        ([0, 0], np.zeros((2, 6, 4), np.float16), 0, "is the batch axis"),
        ([0, 0], np.zeros((2, 1, 3), np.float16), 1, "on every axis but 0 and 1"),
        ([0, 0], np.zeros((2, 7, 4), np.float16), 1, "is longer than var"),
        ([0], np.zeros((2, 1, 4), np.float16), 1, "for each batch of updates"),
        ([0, -1], np.zeros((2, 1, 4), np.float16), 1, "position -1"),
        ([0, 5], np.zeros((2, 2, 4), np.float16), 1, "position 5"),
        ([[2, 0]], np.zeros((1, 1, 4), np.float16), 1, "names batch 2"),
    ],
)
def test_scatter_mistakes_raise_at_the_call(indices, updates, axis, message):
    def call(var, updates):
        return ge.Scatter(var, np.array(indices), updates, reduce="update", axis=axis)

    with pytest.raises(OperatorError, match=message):
        graph_of(call, np.zeros((2, 6, 4), np.float16), updates)


@pytest.mark.parametrize(
    ("slots", "attrs", "error", "message"),
    [
        ([0, 12], {}, OutOfRangeError, "holds 12"),
        ([0, -1], {}, OutOfRangeError, "holds -1"),
        ([3, 3], {}, OperatorError, "holds 3 twice"),
        ([0, 1, 2], {}, OperatorError, r"must have shape \[3, 2, 4\]"),
        ([0, 1], {"cache_mode": "PA_NZ"}, UnsupportedError, "cache_mode"),
    ],
)
def test_paged_mistakes_are_named(slots, attrs, error, message):
    token, cache = np.zeros((2, 2, 4), np.float16), np.zeros((3, 4, 2, 4), np.float16)
    with pytest.raises(error, match=message):
        compute(lambda *inputs: ge.ScatterPaKvCache(*inputs, **attrs), token, cache, np.array(slots), token, cache)
