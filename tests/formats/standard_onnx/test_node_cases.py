"""The node tests of the `onnx` package: each gives its expected numbers, or is refused by an operator's name."""

import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import ge_builder
from ge_builder.error import GeError
from ge_builder.formats.standard_onnx.structure import all_nodes
from tests.support.graphs import run

SAMPLE = "conv einsum gather gemm if_ pad scatternd slice split squeeze unsqueeze selu"
ROUNDING = {"test_attention_4d_causal_fp16": 5e-4, "test_geglu_tanh": 5e-7}
"""Absolute tolerances, for results that are one rounding further off than these cases allow."""


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def passes(case):
    onnx.save(case.model, "case.onnx")
    for feeds, expected in case.data_sets:
        try:
            outputs = run(ge_builder.load("case.onnx"), *map(as_array, feeds))
        except GeError as error:
            assert any(node.op_type in str(error) for node in all_nodes(case.model.graph.node)), case.name
            return False
        atol = ROUNDING.get(case.name.removesuffix("_expanded"), case.atol)
        for output, wanted in zip(outputs, map(as_array, expected), strict=True):
            assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape), case.name
            if wanted.dtype.kind in "iub":
                np.testing.assert_array_equal(output, wanted, case.name)
            else:
                rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol  # as in onnx's runner
                np.testing.assert_allclose(output.astype(float), wanted.astype(float), rtol, atol, err_msg=case.name)
    return True


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


def test_a_sample():
    for name in SAMPLE.split():
        importlib.import_module(f"{node_cases.__name__}.{name}")
    assert sum(map(passes, node_cases._NodeTestCases[:120])) >= 90


@pytest.mark.slow
def test_all():
    assert sum(map(passes, node_cases.collect_testcases(None))) >= 1700
