import numpy as np
import pytest

from ge_builder.error import OperatorError, OutOfRangeError, PortabilityWarning, UnsupportedError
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
        cache.reshape(-1, *cache.shape[2:])[slots[slots >= 0]] = x[slots >= 0]
    return key_cache, value_cache


def paged_by_head(key, key_cache, slots, value, value_cache):
    """For the layouts whose last axis but one has the rows of a block."""
    for x, cache in ((key, key_cache), (value, value_cache)):
        for token, slot in zip(x, slots, strict=True):
            if slot >= 0 and cache.ndim > 1:
                cache[slot // 4, ..., slot % 4, :].flat = token.ravel()
    return key_cache, value_cache


def by_head(key_cache, value_cache, **attrs):
    inputs = [(3, 2, 32), key_cache, np.array([11, -1, 5]), (3, 2, 16), value_cache]
    return case(ge.ScatterPaKvCache, inputs, paged_by_head, over=(np.float16,), **attrs)


def int8(*shape):
    return lambda rng, _: rng.integers(-9, 9, shape).astype(np.int8)


def rounded(x):
    return np.clip(np.rint(x), -128, 127)


def listed(var, indice, updates, mask):
    for batch, cache in enumerate(var):
        start, length = indice[batch] if indice.ndim == 2 else (indice[batch], updates.shape[2])
        for k in range(length if mask is None or mask[batch] else 0):
            cache[:, start + k] = updates[batch, :, k]
    return var


SCALES = np.float32([0.5, 2**-7, 0.125, 2])


def compressed(mode, *kept):
    """Two sequences, of tokens 0 to 3 and 4 to 6, with two heads. `kept` lists the tokens whose mean each slot gets."""
    slots = np.int32([0, 4, 9, 12])

    def oracle(key, key_cache, _, value, value_cache, *__):
        for x, cache in ((key, key_cache), (value, value_cache)):
            for k, run in enumerate(kept):
                for step, tokens in enumerate(run):
                    cache.reshape(16, 4)[slots[k] + step] = x[np.atleast_1d(tokens), k % 2].mean(0)
        return key_cache, value_cache

    pair, offsets = [(7, 2, 4), (4, 4, 1, 4)], None if mode == "Alibi" else np.int32([1, -1, 1, 0])
    inputs = [*pair, slots, *pair, np.int32([2, 3, 0, 3]), offsets, np.int32([4, 3])]
    return case(ge.ScatterPaKvCache, inputs, oracle, scatter_mode=mode)


test_compression = rows(
    compressed("Alibi", [2, 3], [1, 2, 3], [], [4, 5, 6]),
    compressed("Omni", [0, 3], [0, 1, 2, 3], [4, 5, 6], []),
    compressed("Rope", [0, [1, 2], 3], [0, 1, 2, 3], [4, 5, 6], [[4, 5, 6]]),
)

test_rows = rows(
    case(ge.ScatterPaKvCache, [(3, 2, 4), (3, 4, 2, 4), np.array([11, -1, -1]), (3, 2, 6), (3, 4, 2, 6)], paged),
    by_head((3, 2, 4, 32), (3, 2, 4, 16), scatter_mode="NHSD"),
    by_head((3, 2, 4, 32), (0,), scatter_mode="NHSD"),
    by_head((3, 4, 4, 16), (3, 2, 1, 4, 16), cache_mode="PA_NZ"),
    case(
        ge.QuantUpdateScatter,
        [int8(2, 3, 6, 4), np.array([4, 0]), (2, 3, 2, 4), SCALES, np.int32([1, -2, 0, 3])],
        lambda var, at, x, scales, zeros: scattered(var, at, rounded(x / scales + zeros), -2),
        reduce="update",
    ),
    case(
        ge.QuantUpdateScatter,
        [int8(3, 6, 4), np.array([[2, 1], [0, 5]]), (2, 1, 4), 16 * SCALES[None, None]],
        lambda var, at, x, scales: scattered(var, at, rounded(x * scales), 1),
        reduce="update",
        axis=1,
        reciprocal_scale=True,
    ),
    case(ge.ScatterList, [[(3, 6, 4), (3, 5, 4)], np.array([4, 0]), (2, 3, 2, 4), None], listed, over=STORED),
    case(
        ge.ScatterList, [[(3, 6, 4)] * 3, np.array([[4, 1], [9, 9], [1, 2]]), (3, 3, 2, 4), np.uint8([1, 0, 1])], listed
    ),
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


def test_scatter_list_writes_into_each_variable():
    builder = GraphBuilder()
    caches = [builder.create_variable(k, f"cache{k}", value=np.zeros((3, 2), np.float16)) for k in range(2)]
    written = ge.ScatterList(caches, np.array([2, 0]), builder.create_const(np.ones((2, 1, 2), np.float16)), None)
    GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    with Session() as session:
        session.add_graph(0, builder.build_and_reset([written[0]]))
        session.run_graph(0, [])
        assert [session.get_variable(f"cache{k}")[:, 0].tolist() for k in range(2)] == [[0, 0, 1], [1, 0, 0]]


def test_scatter_list_names_a_write_out_of_range():
    with pytest.raises(OutOfRangeError, match=r"position 2, out of range for var\[0\]"):
        graph_of(
            lambda var, x: ge.ScatterList([var], np.array([2]), x, None),
            np.zeros((3, 2), "f2"),
            np.zeros((1, 2, 2), "f2"),
        )


@pytest.mark.parametrize(("axis", "message"), [(-1, "a multiple of 16"), (-3, "only -1 and -2")])
def test_scatter_warns_of_a_boards_limits(axis, message):
    with pytest.warns(PortabilityWarning, match=message):
        graph_of(lambda x: ge.Scatter(x, np.array([0]), x, reduce="update", axis=axis), np.zeros((1, 2, 2, 2), "f2"))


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
        ([3, 3], {}, OperatorError, "holds 3 twice"),
        ([0, 1, 2], {}, OperatorError, r"must have shape \[3, 2, 4\]"),
        ([0, 1], {"cache_mode": "PA_NZ"}, OperatorError, "in strips of 16"),
        ([0, 1], {"scatter_mode": "Nct"}, UnsupportedError, "scatter_mode"),
        ([0, 1], {"scatter_mode": "Omni"}, OperatorError, "needs compress_lens"),
    ],
)
def test_paged_mistakes_are_named(slots, attrs, error, message):
    token, cache = np.zeros((2, 2, 4), np.float16), np.zeros((3, 4, 2, 4), np.float16)
    with pytest.raises(error, match=message):
        compute(lambda *inputs: ge.ScatterPaKvCache(*inputs, **attrs), token, cache, np.array(slots), token, cache)
