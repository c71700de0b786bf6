"""What `ge-builder convert` writes as standard ONNX loads again, and gives the same numbers."""

import warnings

import numpy as np
import pytest

import ge_builder
from ge_builder.compiler.export import export_onnx
from ge_builder.error import GeWarning, UnsupportedError
from ge_builder.es import all as ge
from tests.compiler.test_export import ROWS
from tests.support.graphs import graph_of, run
from tests.support.operators import _for_oracle, arrays_of, assert_close, build

X = np.float32([[1, -2, 3], [4, 5, -6]])


def reloaded(graph):
    export_onnx(graph._graph, "model.onnx")
    return ge_builder.load("model.onnx")


def test_case_takes_each_branch():
    branches = [graph_of(lambda x, k=k: x + float(k), X, name=f"branch{k}") for k in range(41)]
    graph = reloaded(graph_of(lambda index, x: ge.Case(index, [x], 1, branches), np.int32(0), X))
    np.testing.assert_array_equal(run(graph, np.int32(17), X), [X + 17])


def test_a_loop_may_grow_its_value():
    n = np.int64(0)
    cond = graph_of(lambda n, x: ge.Greater(n, 0), n, X, name="cond")
    body = graph_of(lambda n, x: [n - 1, ge.ConcatV2([x, x * 2.0], 0)], n, X, name="body")
    graph = reloaded(graph_of(lambda n, x: ge.While([n, x], 2, cond, body), n, X))
    np.testing.assert_array_equal(run(graph, np.int64(2), X)[1], np.concatenate([X, 2 * X, 2 * X, 4 * X]))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({row.op.__name__ for row in ROWS}))
def test_each_operator_gives_its_oracles_result(name):
    for row in [row for row in ROWS if row.op.__name__ == name][:2]:
        arrays = arrays_of(row, row.over[0])
        with warnings.catch_warnings(action="ignore", category=GeWarning):
            graph, _, feeds = build(
                row, arrays, lambda x: {"shape": [-1, *x.shape[1:]]} if x.ndim > 1 and x.size else {}
            )
            try:
                outputs = run(reloaded(graph), *feeds)
            except UnsupportedError as error:
                assert "has no form in standard ONNX" in str(error)
                continue
        expected = row.oracle(*_for_oracle(arrays))
        for output, wanted in zip(outputs, expected if isinstance(expected, list | tuple) else [expected], strict=True):
            assert_close(output, wanted, row.tolerance)
