"""The expert-routing graph of GE's `transformer` and `transformer_nz` samples."""

import numpy as np
import pytest

from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType, Format
from tests.support.graphs import run

HIDDEN, EXPERTS = 7168, 256


def routing_graph(nz):
    b = GraphBuilder("MakeTransformerSubGraph")
    tokens, weights, bias = b.create_inputs(3)

    def as_float(x):
        return ge.Cast(x, dst_type=DataType.DT_FLOAT)

    def as_long(x):
        return ge.Cast(x, dst_type=DataType.DT_INT64)

    def tagged(x):
        return x.set_format(Format.FORMAT_FRACTAL_NZ) if nz else x

    transposed = ge.Transpose(as_float(tagged(weights)), b.create_vector_int64([1, 0]))
    scores = ge.Sigmoid(ge.MatMul(as_float(ge.Reshape(tokens, [-1, HIDDEN])), transposed))
    biased = ge.Reshape(scores, [-1, EXPERTS]) + as_float(tagged(ge.Unsqueeze(bias, axes=[0])))
    best_two = ge.ReduceSum(ge.TopKV2(biased, 2).values, [-1])
    rows = as_long(ge.TopKV2(best_two, 4, sorted=False).indices)
    marks = ge.ScatterElements(
        ge.ZerosLike(best_two), rows, ge.Fill(ge.Shape(rows), as_float(b.create_scalar_float(1.0)))
    )
    spread = ge.Identity(ge.BroadcastTo(ge.Unsqueeze(marks, axes=[-1]), [256, EXPERTS]))
    hidden = ge.LogicalNot(
        ge.Cast(ge.Reshape(spread, b.create_vector_int64([256, EXPERTS])), dst_type=DataType.DT_BOOL)
    )
    chosen = as_long(ge.TopKV2(ge.MaskedFill(biased, hidden, b.create_scalar_float(0.0)), 4, sorted=False).indices)
    scaled, last = ge.RealDiv(ge.GatherElements(scores, chosen, dim=1), 1e-20), b.create_scalar_float(2.5)
    return b.build_and_reset([chosen, as_float(scaled * last if nz else scaled + last)])


@pytest.mark.parametrize("nz", [False, True])
def test_it_routes_as_numpy_does(rng, nz):
    tokens, weights, bias = (
        rng.standard_normal(shape, np.float32) for shape in [(32, 8, HIDDEN), (EXPERTS, HIDDEN), (EXPERTS,)]
    )
    weights /= 64  # with the sample's own data most scores are exactly 1, and ties choose the rows
    chosen, scaled = run(routing_graph(nz), tokens, weights, bias)

    scores = 1 / (1 + np.exp(-tokens.reshape(-1, HIDDEN).astype(float) @ weights.T))
    biased = scores + bias
    rows = np.argsort(np.sort(biased)[:, -2:].sum(-1))[-4:]
    expected = np.tile(np.arange(4), (256, 1))  # in a row of zeros, the lowest indices win
    expected[rows] = np.argsort(-biased[rows])[:, :4]
    np.testing.assert_array_equal(chosen, expected, strict=True)
    picked = np.take_along_axis(scores, expected, 1) / 1e-20
    np.testing.assert_allclose(scaled, picked * 2.5 if nz else picked + 2.5, rtol=1e-4)
    assert scaled.dtype == np.float32
