"""Inputs for the test rows of quantised operators."""

import ml_dtypes
import numpy as np

from tests.support.operators import BF16

F32, INT4 = np.float32, ml_dtypes.int4
ONE, HALVES = (F32,), (np.float16, BF16)


def int8(*shape):
    return lambda rng, _: rng.integers(-128, 128, shape, np.int8)


def int4(*shape):
    return lambda rng, _: rng.integers(-8, 8, shape).astype(INT4)


def int32(*shape):
    return lambda rng, _: rng.integers(-9000, 9000, shape, np.int32)


def small(*shape, dtype=None):
    return lambda rng, own: rng.uniform(0.001, 0.01, shape).astype(dtype or own)


def wide(x):
    return x.astype(np.float64)
