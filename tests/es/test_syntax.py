"""NumPy's everyday syntax on tensors, held against NumPy, and the errors for common slips."""

import ml_dtypes
import numpy as np
import pytest
import torch

from ge_builder.error import ShapeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.es import math as es_math
from ge_builder.graph import DataType, Tensor, TensorDesc
from tests.support.graphs import compute, input_like

X = np.arange(24).reshape(2, 3, 4) % 5


@pytest.fixture
def x():
    return input_like(GraphBuilder(), 0, X.astype(np.float32))


def everyday(x):
    return [
        *(x.reshape(6, -1), x.reshape([4, 6]), x[0, 0, :1].reshape(()), x.T, x.transpose(1, -1, 0), x.transpose()),
        *(x.astype(np.float32), x.astype(x.dtype), x**2, 2**x),
        *(x < 2, x <= 2, x > x[0], x >= [1, 2, 3, 4], 3 > x, x == 0, x != 1, 2 == x, x == [0, 1, 0, 1]),  # noqa: SIM300
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_methods_and_operators_give_numpys_values_and_dtypes(dtype):
    array = X.astype(dtype)

    def both(x):
        return [*everyday(x), array[0] == x, array[0] < x, x != array[1]]

    for got, expected in zip(compute(both, array), both(array), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_a_number_that_the_dtype_cannot_hold_is_not_rounded_into_it():
    got = compute(lambda x: [x < 2.5, x == 2.5, x < 1000, x == torch.tensor(2)], X.astype(np.int8))
    assert np.array_equal(got, [X < 2.5, X == 2.5, X < 1000, X == 2])


def test_between_tensors_equality_is_identity_and_a_mask_has_no_truth(x):
    y = -x
    assert x and x == x and x != y and x in [y, x] and {x: 1}[x] and x not in (None, "x", [], [y])
    with pytest.raises(TypeError, match="no truth value"):
        bool(x == 0)
    with pytest.raises(TypeError, match="no truth value"):
        max(x, y)


def test_ranks_and_orders_that_do_not_fit_are_named(x):
    unknown = x.get_owner_builder().create_input(1)
    assert (x.ndim, unknown.ndim) == (3, None)
    for slip, message in [
        (lambda: unknown.T, "rank .* is unknown"),
        (lambda: x.transpose(1, 2), "all 3 axes"),
        (lambda: x.reshape(0, 12), "not 0"),
    ]:
        with pytest.raises(ShapeError, match=message):
            slip()


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("f2"), torch.float16])
def test_other_dtypes_stand_for_a_data_type(dtype, x):
    builder = x.get_owner_builder()
    tensors = [
        builder.create_input(1, data_type=dtype),
        builder.create_input(2).set_data_type(dtype),
        builder.create_variable(0, "v", data_type=dtype, value=[1]),
        builder.create_const([1], dtype),
        op.Cast(x, dst_type=dtype),
        op.FileConstant(builder, shape=[1], dtype=dtype),
    ]
    others = [Tensor([1], data_type=dtype), TensorDesc(data_type=dtype), TensorDesc().set_data_type(dtype)]
    assert {t.dtype for t in tensors} | {t.data_type for t in others} == {DataType.DT_FLOAT16}
    assert x.astype(ml_dtypes.bfloat16).dtype is DataType.DT_BF16


@pytest.mark.parametrize(
    "slip",
    [
        op.Relu,
        lambda y: y * 2,
        lambda y: y + 1.0,
        lambda y: y.y + y,
        lambda y: y @ y.y,
        lambda y: np.ones(4) * y,
        lambda y: y.shape,
        lambda y: op.ConcatV2([y, y.y], 0),
        lambda y: y.y.get_owner_builder().build_and_reset([y]),
    ],
)
def test_several_outputs_used_as_one_say_which_to_use(slip, x):
    result = op.RmsNorm(x, np.ones(4, np.float32))
    with pytest.raises(TypeError, match=r"RmsNorm has several outputs; use \.y \(or \.rstd\)"):
        slip(result)
    assert len((x,) + result + (x,)) == 4  # noqa: RUF005


def test_a_near_miss_gets_a_suggestion():
    with pytest.raises(AttributeError, match=r"did you mean SoftmaxV2\?"):
        op.Softmax  # noqa: B018
    with pytest.raises(ImportError, match="did you mean MatMul"):
        from ge_builder.es.all import matmul  # noqa: F401
    with pytest.raises(AttributeError, match=r"it is in ge_builder\.es\.all"):
        es_math.HcomAllReduce  # noqa: B018
    assert not hasattr(op, "Softmax")
