"""What the basic operators' index rules and symbolic sizes say. The harness holds them against the kernels."""

import numpy as np
import pytest
import torch.nn.functional as F

from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.ir.sizes import evaluated
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.indexing.factors import Role, factoring
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for
from tests.support.graphs import run
from tests.support.index_rules import check_decomposition
from tests.support.operators import Fixed, case, rows, torch_oracle

F32 = (np.float32,)
ONES = [1, 1, 1, 1]
PICKS = np.array([[3, 0, 3, 1], [1, 2, 0, 0]])


def open_input(*shape):
    return GraphBuilder().create_input(0, data_type=DataType.DT_FLOAT, shape=shape)


def roles(node):
    found = factoring(op_for(node), input_types(node), [y.type for y in node.outputs])
    return [[found.roles[factor] for piece in axis for factor in piece] for axis in found.operands[0]]


test_rows = rows(
    case(ge.Identity, [(2, 3)], lambda x: x, over=F32),
    case(ge.IdentityN, [[(2, 3), (4,)]], list, over=F32),
    case(ge.GatherNd, [(4, 3), PICKS[..., None]], lambda x, i: x[i[..., 0]], over=F32),
    case(
        ge.ScatterElements,
        [(2, 4), Fixed(PICKS), (2, 4)],
        torch_oracle(lambda x, i, u: x.scatter_add(1, i, u)),
        over=F32,
        axis=1,
        reduction="add",
    ),
    case(
        ge.Conv2D,
        [(2, 4, 3, 2), (6, 4, 1, 1), (6,)],
        torch_oracle(F.conv2d),
        over=F32,
        strides=ONES,
        pads=[0] * 4,
        data_format="NCHW",
    ),
    case(
        ge.TransData,
        [(32, 48)],
        lambda x: x.reshape(2, 16, 3, 16).transpose(2, 0, 1, 3),
        over=F32,
        src_format="ND",
        dst_format="FRACTAL_NZ",
    ),
)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: ge.ReduceSum(x, [1]), [[Role.PASSES], [Role.SUM]]),
        (lambda x: ge.ReduceMax(x, [0], keep_dims=True), [[Role.MAX], [Role.PASSES]]),
        (lambda x: ge.ReduceMean(x, [1]), [[Role.PASSES], [Role.WHOLE]]),
        (ge.SoftmaxV2, [[Role.PASSES], [Role.WHOLE]]),
        (ge.SwiGlu, [[Role.PASSES], [Role.WHOLE, Role.PASSES]]),
        (lambda x: ge.Gather(x, [0, 1]), [[Role.INDEXED], [Role.PASSES]]),
        (lambda x: ge.Gather(x, [0, 1], negative_index_support=True), [[Role.WHOLE], [Role.PASSES]]),
        (lambda x: ge.ScatterUpdate(x, [0], 1.0), [[Role.INDEXED], [Role.PASSES]]),
        (lambda x: ge.Assign(x, x), [[Role.PASSES], [Role.PASSES]]),
        (lambda x: ge.TopKV2(x, 2).values, [[Role.PASSES], [Role.WHOLE]]),
    ],
)
def test_the_roles_of_the_first_operands_factors(call, expected):
    assert roles(call(open_input("tokens", 8))._value.node) == expected


@pytest.mark.parametrize(
    "call", [ge.SoftmaxV2, ge.LogSoftmaxV2, lambda x: ge.ReduceMean(x, [1]), lambda x: ge.ArgMaxV2(x, 1)]
)
def test_no_part_of_a_decomposition_keeps_the_reduced_axis_whole(call):
    node = call(open_input("tokens", 8))._value.node
    op, expansion = op_for(node), Expansion(node)
    op.decompose(expansion, *op.operands(node.inputs))
    found = [role for part in expansion.nodes if part.inputs for axis in roles(part) for role in axis]
    assert Role.WHOLE not in found
    assert {Role.SUM, Role.MIN} & set(found)


def test_a_mean_over_an_open_axis_decomposes(rng):
    node = ge.ReduceMean(open_input("tokens", 8), [0, 1])._value.node
    check_decomposition(node, [rng.standard_normal((5, 8), np.float32), np.array([0, 1])], 1e-6)


def image(x):
    return ge.Reshape(x, [1, -1, 4, 1])


def ones(dims):
    return ge.Fill(ge.Reshape(dims, [-1]), 1.0)


def tokens(x):
    return ge.Shape(x, dtype=DataType.DT_INT64)[0]


@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        (lambda x: ge.Range(2, tokens(x) * 3, 2), lambda n: [len(range(2, 3 * n, 2))]),
        (lambda x: ge.Range(tokens(x), 1, -3, is_closed=True), lambda n: [len(range(n, 0, -3))]),
        (lambda x: ones(ge.ReduceProd(ge.Shape(x), [0])), lambda n: [4 * n]),
        (lambda x: ones(ge.RealDiv(tokens(x), 2)), lambda n: [n // 2]),
        (lambda x: ones(ge.SelectV2(ge.Equal(tokens(x), -1), 7, tokens(x))), lambda n: [n]),
        (lambda x: ones(ge.Select(ge.Less(tokens(x), 1), 7, tokens(x) + 1)), lambda n: [n + 1]),
        (lambda x: ge.OneHot([0, 1], tokens(x), 1.0, 0.0), lambda n: [2, n]),
        (lambda x: ge.TopKV2(x, tokens(x), dim=0).values, lambda n: [n, 4]),
        (lambda x: ge.SwiGlu(ge.Tile(x, [2, 1]), dim=0), lambda n: [n, 4]),
        (lambda x: ge.BroadcastTo(x, [2, -1, -1]), lambda n: [2, n, 4]),
        (
            lambda x: ge.MaxPool(image(x), ksize=[1, 2, 1, 1], strides=[1, 3, 1, 1], padding="SAME"),
            lambda n: [1, -(-n // 3), 4, 1],
        ),
        (
            lambda x: ge.Conv2D(image(x), np.ones((3, 1, 1, 2), "f"), strides=[1, 2, 1, 1], pads=[1, 0, 0, 0]),
            lambda n: [1, n // 2, 4, 2],
        ),
        (lambda x: ge.TransData(x, src_format="ND", dst_format="FRACTAL_NZ"), lambda n: [1, -(-n // 16), 16, 16]),
    ],
)
def test_a_size_follows_from_the_inputs(call, sizes):
    x = open_input("tokens", 4)
    y = call(x)
    for n in (6, 7, 17):
        assert [evaluated(size, {"tokens": n}) for size in y._type.shape] == sizes(n)
    assert list(run(x.get_owner_builder().build_and_reset([y]), np.ones((7, 4), np.float32))[0].shape) == sizes(7)


def test_a_comparison_that_depends_on_the_size_is_not_decided():
    x = open_input("tokens", 4)
    assert ge.Equal(tokens(x), 3)._type.value is None
    assert ge.Less(tokens(x), 3)._type.value is None
