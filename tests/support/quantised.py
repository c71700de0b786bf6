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


def packed(scale, offset=0):
    """The 64-bit word of a scale that 19 bits hold exactly, and of a whole offset."""
    bits = np.asarray(scale, F32).view(np.uint32).astype(np.int64)
    assert not (bits % 2**13).any()
    return (bits + np.asarray(offset, np.int64) % 512 * 2**37 + 2**46).astype(np.uint64)


def steps(*shape):
    """Scales that every dtype, and a packed word, holds exactly."""
    return np.random.default_rng(len(shape)).integers(1, 16, shape) / F32(2048)


def dynamic(t, peak=127):
    t = np.asarray(t).astype(F32)
    scale = np.abs(t).max(-1, initial=0) / F32(peak)
    return np.rint(t / np.where(scale == 0, 1, scale)[..., None]), scale


def clipped(t, how=np.rint, low=-128, high=127):
    return np.clip(how(t), low, high)
