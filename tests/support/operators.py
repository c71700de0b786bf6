"""The harness behind every operator's test rows.

A row gives the operator, its inputs and an independent oracle. `check` runs it over each dtype, and in each way that
the executor may compute it: with static shapes, with every size -1, and by its NumPy kernel alone. For the row's first
dtype it also holds the operator's index rule and decomposition against the kernel.
"""

import contextlib
import warnings
from dataclasses import dataclass
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from ge_builder.error import PortabilityWarning
from ge_builder.es import GraphBuilder
from ge_builder.graph import Tensor
from ge_builder.ir.sizes import evaluated, is_expressed, number_of
from ge_builder.ops.registry import operators
from tests.support.graphs import flatten, input_like, run
from tests.support.index_rules import check_decomposition, check_index_rule

BF16 = ml_dtypes.bfloat16
FLOATS = (np.float32, np.float16, BF16)
INTEGERS = (np.int8, np.uint8, np.int16, np.int32, np.int64)
TOLERANCES = {
    "float64": 1e-12,
    "float32": 2e-5,
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
    "complex64": 2e-5,
    "complex128": 1e-12,
}
ROWS = []
"""Every row that was declared, for the tests that go over all operators."""


@dataclass
class Fixed:
    """An input that is a Const, not fed: an array, or a Python literal that the call promotes."""

    value: Any


@dataclass
class Row:
    op: Any
    inputs: list
    oracle: Any
    attrs: dict
    output: Any
    tolerance: float
    static: bool
    over: tuple


def case(op, inputs, oracle, *, over=FLOATS, output=None, tolerance=1.0, static=True, **attrs):
    """One pytest parameter per dtype of `over`.

    An input is a shape (random data of the row's dtype), a function of (rng, dtype), an array (fed as it is),
    `Fixed`, None, or a list of these for a dynamic input. The oracle gets one array per input, floats as float64 and
    lists as lists, and returns an array or a sequence of them. `output` picks the fields to compare; `tolerance` scales
    the dtype's; `static=False` says that the output's shape depends on fed values. Other keywords go to the operator.
    """
    row = Row(op, inputs, oracle, attrs, output, tolerance, static, tuple(over))
    ROWS.append(row)
    label = "-".join([op.__name__, *(f"{name}={value}" for name, value in attrs.items())])[:70]
    return [pytest.param(row, dtype, id=f"{label}-{np.dtype(dtype).name}") for dtype in over]


def rows(*cases):
    """Use as `test_rows = rows(case(...), case(...))`."""

    @pytest.mark.parametrize(("row", "dtype"), [parameter for parameters in cases for parameter in parameters])
    def test(row, dtype):
        check(row, dtype)

    return test


def torch_oracle(function):
    """An oracle from a function of PyTorch tensors."""
    import torch

    return lambda *arrays: function(*map(torch.from_numpy, arrays))


def random(rng, shape, dtype):
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind in "iu":
        return np.asarray(rng.integers(-9 if kind == "i" else 0, 10, shape)).astype(dtype)
    imaginary = 1j * rng.standard_normal(shape) if kind == "c" else 0
    return np.asarray(rng.standard_normal(shape) + imaginary).astype(dtype)


def _materialise(spec, rng, dtype):
    if isinstance(spec, list):
        return [_materialise(item, rng, dtype) for item in spec]
    if isinstance(spec, tuple):
        return random(rng, spec, dtype)
    if callable(spec):
        made = spec(rng, dtype)
        return made if isinstance(made, Fixed) else np.asarray(made)
    return np.asarray(spec) if isinstance(spec, np.generic) else spec


def _for_oracle(x):
    if isinstance(x, list):
        return [_for_oracle(item) for item in x]
    if x is None:
        return None
    array = np.array(x.value if isinstance(x, Fixed) else x)
    return array.astype(np.float64) if "float" in array.dtype.name else array


def build(row, arrays, declare):
    """The graph, its outputs' holders and its feeds. `declare(array)` overrides what an input declares."""
    builder, feeds = GraphBuilder(), []

    def operand(x):
        if isinstance(x, list):
            return [operand(item) for item in x]
        if isinstance(x, Fixed):
            return builder.create_const(x.value)
        if x is None:
            return None
        feeds.append(x)
        return input_like(builder, len(feeds) - 1, x, **declare(x))

    results = row.op(*map(operand, arrays), **row.attrs)
    if row.output is not None:
        results = [getattr(results, name) for name in ([row.output] if isinstance(row.output, str) else row.output)]
    holders = flatten(results)
    return builder.build_and_reset(holders), holders, feeds


def arrays_of(row, dtype):
    return _materialise(row.inputs, np.random.default_rng(0), dtype)


def assert_close(actual, expected, tolerance=1.0):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.name in TOLERANCES:
        bound, wide = (
            TOLERANCES[actual.dtype.name] * tolerance,
            np.complex128 if actual.dtype.kind == "c" else np.float64,
        )
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol=bound, atol=bound)
    else:
        np.testing.assert_array_equal(actual, expected)


def check(row, dtype):
    arrays = arrays_of(row, dtype)
    expected = row.oracle(*_for_oracle(arrays))
    expected = list(expected) if isinstance(expected, list | tuple) else [expected]
    ways = {
        "static": lambda x: {},
        "open sizes": lambda x: {"shape": [-1] * x.ndim},
        "undeclared": lambda x: {"shape": None, "data_type": None},
    }
    for way, declare in ways.items():
        kernel_only = mock.patch.object(operators()[row.op.__name__], "lower", None)
        with warnings.catch_warnings(), kernel_only if way == "undeclared" else contextlib.nullcontext():
            warnings.simplefilter("ignore", PortabilityWarning)
            graph, holders, feeds = build(row, arrays, declare)
            # Reversed twice: the same values, in memory that is not contiguous.
            fed = [np.flip(np.flip(x).copy()) if way != "static" and x.ndim else x.copy() for x in feeds]
            outputs = run(graph, *fed)
        for before, after in zip(feeds, fed, strict=True):
            assert before.tobytes() == after.tobytes(), f"{way}: an input was written to"
        for holder, output, wanted in zip(holders, outputs, expected, strict=True):
            assert_close(output, wanted, row.tolerance)
            _assert_inferred(holder, output, way, exact=way == "static" and row.static)
            _assert_symbols(holder, output, feeds)
        if way == "static" and dtype is row.over[0]:
            with warnings.catch_warnings(action="ignore", category=PortabilityWarning):
                _check_rules(row, holders[0]._value.node, feeds, outputs)


def _check_rules(row, node, feeds, outputs):
    if operators()[node.op_type].kernel is None:
        return
    arrays = [x and (feeds[x.node.attrs["index"]] if x.type.value is None else x.type.value) for x in node.inputs]
    dtypes = [x.dtype.name for x in (*arrays, *outputs) if x is not None]
    bound = max(TOLERANCES.get(name, 0) for name in ("float64", *dtypes)) * row.tolerance
    check_index_rule(node, arrays, bound)
    check_decomposition(node, arrays, bound)


def _assert_symbols(holder, output, feeds):
    """A size that the shape rule expressed in the inputs' sizes has that value. Those are taken to be at least 1."""
    fed = {f"input_{index}.shape[{axis}]": n for index, x in enumerate(feeds) for axis, n in enumerate(x.shape)}
    if holder.shape is not None and 0 not in fed.values():
        for size, actual in zip(holder._type.shape, output.shape, strict=True):
            if is_expressed(size):
                assert evaluated(size, fed) == actual, f"{number_of(size)} for {fed} gave {output.shape}"


def _assert_inferred(holder, output, way, exact):
    dtype = Tensor.from_numpy(output).data_type
    assert holder.dtype is dtype or (holder.dtype is None and way == "undeclared"), f"{way}: {holder} gave {dtype.name}"
    if exact:
        assert holder.shape == output.shape, f"{way}: {holder} gave {output.shape}"
    elif holder.shape is not None:
        sizes = zip(holder.shape, output.shape, strict=True)
        assert all(inferred in (-1, actual) for inferred, actual in sizes), f"{way}: {holder} gave {output.shape}"
