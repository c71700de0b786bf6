import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from ge_builder.exchange.reduction import reduce_into, reducer

UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
HALVES = [np.float16, ml_dtypes.bfloat16]


def reduced(parts, reduction):
    out = np.empty_like(parts[0])
    reduce_into(out, parts, reduction)
    return out


def bits(array):
    """Which of two NaNs an addition keeps is up to the processor."""
    return np.where(np.isnan(array), array.dtype.type(np.nan), array).tobytes()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("count", [1, 5000])
def test_half_precision_rounds_once(dtype, count):
    large = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
    assert (reduced([np.full(count, value, dtype) for value in (large, 1, 1)], "sum") == large + 2).all()


def test_parts_are_added_in_their_order():
    assert reduced([np.float32([value]) for value in (1e8, 1, -1e8, 1)], "sum") == 1


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
@pytest.mark.parametrize("reduction", UFUNCS)
@pytest.mark.parametrize("ranks", [2, 3])
def test_no_bit_depends_on_how_an_array_is_cut(rng, dtype, reduction, ranks):
    """Real ranks reduce in pieces and `simulate` all at once, and the size picks the kernel."""
    limits = ml_dtypes.finfo(dtype)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, limits.max, limits.smallest_subnormal], dtype)
    corners = np.array(list(itertools.product(special, repeat=ranks)), dtype).T
    parts = list(np.concatenate([corners, rng.standard_normal((ranks, 1001)).astype(dtype), corners], axis=1))
    whole = reduced(parts, reduction)
    with np.errstate(all="ignore"):
        expected = functools.reduce(UFUNCS[reduction], [part.astype(np.float32) for part in parts]).astype(dtype)
    np.testing.assert_array_equal(whole.astype(np.float32), expected.astype(np.float32))
    for size in (1, 37, 801):
        pieces = [reduced([part[i : i + size] for part in parts], reduction) for i in range(0, len(whole), size)]
        assert bits(np.concatenate(pieces)) == bits(whole)
    again = np.empty_like(whole)
    reducer(parts, reduction, np.empty_like(whole))(again)
    assert bits(again) == bits(whole)
