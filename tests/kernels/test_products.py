"""Compiled products against NumPy in float64. The sizes leave a remainder after every kind of block."""

import ml_dtypes
import numpy as np
import pytest

from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.kernels.rounding import BF16, F16, F32, assert_rounded_once, wide

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
ROWS = (1, 3, 11, 266, 271)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def stored(weight, flipped):
    return np.ascontiguousarray(weight.swapaxes(-1, -2)) if flipped else weight


def packed(values):
    fields = (values.astype(np.int64) & 15).reshape(len(values), -1, 8) << np.arange(0, 32, 4)
    return fields.sum(-1).astype(np.uint32).view(np.int32)


@pytest.mark.parametrize(
    ("dtype", "flipped"), [(F16, True), (BF16, False), slow(F32, True), slow(F32, False), slow(BF16, True)]
)
def test_float_products(on_kernels, normal, dtype, flipped):
    def product(w, b, x):
        return ge.BatchMatMulV2(x, w, b, adj_x2=flipped)

    for rows, inner, columns in [*((rows, 301, 235) for rows in ROWS), (2, 3, 2), (7, 3, 2), (2, 19, 4133)]:
        x, weight, bias = normal(dtype, 1, rows, inner), normal(dtype, inner, columns), normal(dtype, columns)
        (y,) = on_kernels(product, stored(weight, flipped), bias, x, varies=1)
        assert_rounded_once(y, wide(x) @ wide(weight) + wide(bias), dtype)


def test_a_weight_for_each_batch(on_kernels, normal):
    for rows in (1, 9):
        x, weight = normal(F32, 2, 3, rows, 45), normal(F32, 2, 3, 45, 21)
        (y,) = on_kernels(lambda w, x: ge.BatchMatMul(x, w), weight, x, varies=2)
        assert_rounded_once(y, wide(x) @ wide(weight), F32)


def test_a_weight_is_read_where_it_lies_through_a_cast_and_a_transposition(on_kernels, normal):
    x, weight = normal(F32, 2, 130), normal(BF16, 70, 130)
    (y,) = on_kernels(
        lambda w, x: ge.MatMul(x, ge.Transpose(ge.Cast(w, dst_type=DataType.DT_FLOAT), [1, 0])), weight, x
    )
    assert_rounded_once(y, wide(x) @ wide(weight).T, F32)


@pytest.mark.parametrize(
    ("form", "flipped", "group"),
    [
        ("int8", True, 0),
        ("packed", True, 32),
        ("packed", False, 64),
        slow("int8", False, 0),
        slow("int8", True, 96),
        slow("int4", True, 32),
        slow("int4", False, 0),
    ],
)
def test_quantised_weights(on_kernels, normal, rng, form, flipped, group):
    inner, columns = (296, 232) if form == "packed" else (301, 235)
    values = rng.integers(*((-128, 128) if form == "int8" else (-8, 8)), (inner, columns)).astype(np.int8)
    weight = stored(values, flipped)
    weight = packed(weight) if form == "packed" else weight.astype(ml_dtypes.int4) if form == "int4" else weight
    scale, offset = (normal(F16, -(-inner // (group or inner)), columns) for _ in range(2))
    exact = (values + wide(offset).repeat(group or inner, 0)[:inner]) * wide(scale).repeat(group or inner, 0)[:inner]
    bias = normal(F16, columns)

    def product(w, s, o, b, x):
        return ge.WeightQuantBatchMatmulV2(x, w, s, o, bias=b, transpose_weight=flipped, antiquant_group_size=group)

    for rows in ROWS:
        x = normal(F16, rows, inner)
        (y,) = on_kernels(product, weight, stored(scale, flipped), stored(offset, flipped), bias, x)
        assert_rounded_once(y, wide(x) @ exact + wide(bias), F16)


@pytest.mark.parametrize("flipped", [True, slow(False)])
def test_integer_sums_are_exact_far_past_what_float32_holds(on_kernels, rng, flipped):
    weight, bias = rng.integers(-128, -100, (4099, 37)).astype(np.int8), rng.integers(-99, 99, 37).astype(np.int32)
    for rows in ROWS:
        x = rng.integers(-128, -100, (rows, 4099)).astype(np.int8)
        x[0], weight[:, 0] = -128, -128
        (y,) = on_kernels(lambda w, b, x: ge.MatMulV2(x, w, b, transpose_x2=flipped), stored(weight, flipped), bias, x)
        np.testing.assert_array_equal(y, x.astype(np.int64) @ weight.astype(np.int64) + bias)


def test_w8a8(on_kernels, normal, rng):
    def layer(w, s, b, x):
        quantised, steps = ge.DynamicQuant(x)
        y = ge.QuantBatchMatmulV3(quantised, w, s, None, b, steps, dtype=DataType.DT_FLOAT16, transpose_x2=True)
        return y, quantised, steps

    weight, scale, bias = rng.integers(-128, 128, (235, 301)).astype(np.int8), normal(F32, 235), normal(F16, 235)
    for rows in ROWS:
        x = normal(F16, rows, 301)
        x[1:2] = 0
        y, quantised, steps = on_kernels(layer, weight, scale, bias, x)
        np.testing.assert_array_equal(steps, np.abs(x.astype(F32)).max(1) / F32(127))
        np.testing.assert_array_equal(quantised, np.rint(x.astype(F32) / np.where(steps, steps, F32(1))[:, None]))
        assert_rounded_once(y, wide(quantised) @ wide(weight).T * scale * steps[:, None] + wide(bias), F16)


@pytest.mark.parametrize("form", ["float", slow("weight-only"), slow("w8a8")])
def test_experts(on_kernels, normal, rng, form):
    counts = np.array([2, 0, 9, 1])
    experts = np.arange(4).repeat(counts)
    x, weight = normal(F16, 12, 96), normal(F16, 4, 96, 75)
    options = {"split_item": 3, "group_type": 0, "group_list_type": int(form == "float"), "y_num": 1}
    if form != "float":
        weight = rng.integers(-128, 128, weight.shape).astype(np.int8)
    if form == "float":
        bias = normal(F16, 4, 75)
        (y,) = on_kernels(
            lambda w, b, c, x: ge.GroupedMatmul([x], [w], [b], [], [], [], [], c, None, **options),
            weight,
            bias,
            counts,
            x,
        )
        exact = np.einsum("mk,mkn->mn", wide(x), wide(weight)[experts]) + bias[experts]
    elif form == "weight-only":
        scale = normal(F16, 4, 3, 75)
        (y,) = on_kernels(
            lambda w, s, c, x: ge.GroupedMatmul(
                [x], [w], [], [], [], [s], [], c, None, transpose_weight=True, **options
            ),
            *(stored(weight, True), scale, counts.cumsum(), x),
        )
        exact = np.einsum("mk,mkn->mn", wide(x), (weight * wide(scale).repeat(32, 1))[experts])
    else:
        x, scale, steps = rng.integers(-128, 128, x.shape).astype(np.int8), normal(F32, 4, 75) / 99, normal(F32, 12)
        (y,) = on_kernels(
            lambda w, s, t, c, x: ge.GroupedMatmul([x], [w], [], [s], [], [], [], c, t, **options),
            *(weight, scale, steps, counts.cumsum(), x),
        )
        exact = np.einsum("mk,mkn->mn", wide(x), wide(weight)[experts]) * scale[experts] * steps[:, None]
    assert_rounded_once(y, exact, F16)
