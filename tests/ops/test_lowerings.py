"""ONNX Runtime and the NumPy kernels give the same numbers, and refuse the same calls with the same error."""

import warnings
import zlib
from unittest import mock

import numpy as np
import pytest

from ge_builder.error import OperatorError, PortabilityWarning
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.ops.registry import operators
from tests.support.graphs import flatten, input_like, run
from tests.support.operators import assert_close
from tests.support.random_calls import CALLS, Draw

WAYS = ("constant", "static", "open sizes", "sizes from data")


def outcome(name, arrays, attrs, way_of):
    """The outputs, or the class of the error. `way_of(array)` says how each input reaches the operator."""
    builder, feeds = GraphBuilder(), []

    def fed(array, **declared):
        feeds.append(array)
        return input_like(builder, len(feeds) - 1, array, **declared)

    def operand(x):
        if x is None or isinstance(x, list):
            return x and [operand(item) for item in x]
        way = way_of(x)
        if way == "constant":
            return builder.create_const(x)
        if way == "sizes from data" and x.ndim:
            return ge.Slice(fed(x), [0] * x.ndim, fed(np.array(x.shape)))
        return fed(x, shape=[-1] * x.ndim) if way == "open sizes" else fed(x)

    try:
        holders = flatten(getattr(ge, name)(*map(operand, arrays), **attrs))
        outputs = run(builder.build_and_reset(holders), *feeds)
    except OperatorError:
        return OperatorError
    for holder, output in zip(holders, outputs, strict=True):
        if holder.shape is not None and output.size:
            assert all(size in (-1, real) for size, real in zip(holder.shape, output.shape, strict=True))
    return outputs


def compare(name, seed):
    draw = Draw(np.random.default_rng([zlib.crc32(name.encode()), seed]))
    ways = []

    def way_of(x):
        likely_axes = x.dtype in (np.int32, np.int64) and x.ndim < 2
        ways.append(draw.pick(WAYS + ("constant", "constant", "static") * 3 * likely_axes))
        return ways[-1]

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", PortabilityWarning)
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        arrays, attrs = CALLS[name](draw)
        with mock.patch.object(operators()[name], "lower", None):
            expected = outcome(name, arrays, attrs, lambda _: "static")
        actual = outcome(name, arrays, attrs, way_of)
        try:
            assert (actual is OperatorError) == (expected is OperatorError)
            for got, wanted in () if expected is OperatorError else zip(actual, expected, strict=True):
                assert got.dtype == wanted.dtype
                assert_close(got, wanted)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {name}{arrays} {attrs} {ways}\ngave {actual}\nnot {expected}")
            raise


@pytest.mark.parametrize("name", CALLS)
def test_both_ways_of_computing_agree(name):
    for seed in range(15):
        compare(name, seed)
