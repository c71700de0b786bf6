"""Layers with integer weights, against NumPy on the weights that the codes and scales stand for."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from ge_builder.error import GeError
from ge_builder.es import all as ge
from ge_builder.parallel import Linear, Weight
from tests.support.layers import assert_all_close, assert_proved, builder_of, on_ranks
from tests.support.quantization import quantized_linear, rounded_weight

MODES = ["int8", "w8a8", "int4"]
in_float32 = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


def packed(codes):
    fields = (codes.astype(np.int64) & 15).reshape(len(codes), -1, 8) << np.arange(0, 32, 4)
    return fields.sum(-1).astype(np.uint32).view(np.int32)


@in_float32
@pytest.mark.parametrize(
    ("held", "scale_shape", "options"),
    [
        (np.int8, (), {}),
        (np.int8, (11,), {"w8a8": True}),
        (np.int8, (11, 1), {"offset": True}),
        (np.int8, (11, 3), {"group_size": 32, "offset": True}),
        (ml_dtypes.int4, (11,), {}),
        (ml_dtypes.int4, (11, 5), {}),
        (packed, (11,), {}),
        (packed, (11, 2), {"offset": True}),
    ],
)
def test_given_codes_and_scales_in_columns_and_rows(rng, normal, held, scale_shape, options):
    x, codes, bias = normal(2, 3, 80), rng.integers(-8, 8, (11, 80)), normal(11)
    scale = rng.uniform(0.05, 0.1, scale_shape).astype(np.float32)
    offset = rng.integers(-2, 3, scale_shape).astype(np.float32) if options.get("offset") else None
    linear = Linear(held(codes) if held is packed else codes.astype(held), bias, scale, **options | {"offset": offset})

    def spread(factor):
        factor = np.reshape(factor, (-1, 1)) if np.ndim(factor) < 2 else factor
        return np.repeat(factor, options.get("group_size", 80 // factor.shape[1]), 1)[:, :80]

    weight = (codes + spread(0 if offset is None else offset)) * spread(scale)
    expected = (rounded_weight(x, "w8a8") if linear.w8a8 else x) @ weight.T + bias
    assert_all_close(on_ranks(3, lambda tp, x: tp.column_linear("c", x, linear, gather=True), x), expected)
    assert_all_close(on_ranks(3, lambda tp, x: tp.row_linear("r", tp.split(x, -1), linear), x), expected)


def model(normal, mode, dtype, width=72):
    """A tied table, attention and an MLP, whose splits cut groups. Each argument is a layer's weights."""
    shapes = [(50, 64), (96, 64), (48, 64), (48, 64), (64, 96), (width, 64), (width, 64), (64, width)]
    weights = [normal(*shape).astype(dtype) * 2 for shape in shapes]

    def layers(table, *others):
        def layer(tp, ids):
            x = tp.embedding("embed", ids, table)
            x += tp.attention("attn", x, *others[:4], heads=6, kv_heads=3)
            return tp.output_head("head", x + tp.gated_mlp("mlp", x, *others[4:]), table)

        return layer

    return layers(*(Linear(w).quantized(mode) for w in weights)), layers(*(rounded_weight(w, mode) for w in weights))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (ml_dtypes.bfloat16, 4e-2)])
def test_every_layer_in_half_precision_raises_no_warning(normal, mode, dtype, tolerance):
    (quantized, rounded), ids = model(normal, mode, dtype), np.array([[0, 49, 17, 30]])
    results = [y.astype(np.float32) for y in on_ranks(2, quantized, ids)]
    expected = on_ranks(1, rounded, ids, dtype=np.float16)[0]
    assert np.abs(results - expected).max() < (tolerance + 0.02 * (mode == "w8a8")) * np.abs(expected).max()
    variables = [x.name for x in builder_of(quantized, ids)(0, 2).get_all_nodes() if x.type == "Variable"]
    assert len(variables) == 10 and "head.weight" not in variables


@pytest.mark.parametrize("mode", MODES)
def test_every_layer_is_proved(normal, mode):
    assert_proved(2, model(normal, mode, np.float16, 160)[0], np.zeros((1, 4), np.int64), open_axis=1)


@in_float32
@pytest.mark.parametrize("mode", MODES)
def test_stacked_experts(normal, mode):
    x, up, down, ends = normal(5, 64), normal(3, 80, 64), normal(3, 7, 80), np.array([2, 2, 5])
    layers = Linear(up).quantized(mode), Linear(down).quantized(mode)

    def layer(tp, x, ends):
        return tp.row_linear("down", tp.column_linear("up", x, layers[0], group_list=ends), layers[1], group_list=ends)

    expected = [
        quantized_linear(quantized_linear(row, up[k], mode), down[k], mode)
        for row, k in zip(x, [0, 0, 2, 2, 2], strict=True)
    ]
    assert_all_close(on_ranks(2, layer, x, ends), expected)
    assert_proved(2, layer, x, ends)


@in_float32
def test_layers_of_one_input_may_be_quantised_differently(normal):
    x, gate, up, down = normal(2, 64), normal(8, 64), normal(8, 64), normal(5, 8)
    layers = Linear(gate).quantized("int4"), up, Linear(down).quantized()
    hidden = np.maximum(quantized_linear(x, gate, "int4"), 0) * (x @ up.T)
    results = on_ranks(2, lambda tp, x: tp.gated_mlp("m", x, *layers, activation=ge.Relu), x)
    assert_all_close(results, quantized_linear(hidden, down, "int8"))


def test_a_linear_is_still_a_pair():
    linear = Linear("codes", "bias", "scale", w8a8=True)
    weight, bias = linear
    assert (weight, bias) == linear == ("codes", "bias")
    for twin in (linear._replace(bias=None), pickle.loads(pickle.dumps(linear))):
        assert (twin.weight, twin.scale, twin.w8a8) == ("codes", "scale", True)


def test_a_weightless_layer_is_quantised_and_proved():
    up, down = (Linear(Weight(shape, np.float16)).quantized("int4") for shape in ([28672, 8192], [8192, 28672]))
    assert_proved(8, lambda tp, x: tp.gated_mlp("mlp", x, up, up, down), np.zeros((1, 8192), np.float16))


CODES, SCALE = np.ones((8, 8), np.int8), np.ones(8, np.float16)


@pytest.mark.parametrize(
    "layer",
    [
        lambda tp, x: tp.column_linear("l", x, CODES),
        lambda tp, x: tp.row_linear("l", x, Linear(CODES.astype(ml_dtypes.int4), SCALE)),
        lambda tp, x: tp.output_head("l", x, CODES.astype(np.int32)),
        lambda tp, x: tp.embedding("l", ge.Cast(x, dst_type=np.int64), CODES),
        lambda tp, x: tp.gated_mlp("l", x, Linear(CODES, scale=SCALE), CODES, Linear(CODES, scale=SCALE)),
        lambda tp, x: tp.attention("l", x, *[CODES] * 4, heads=2),
        lambda tp, x: tp.moe("l", x, CODES.astype(np.float16), *[[CODES] * 8] * 3, top_k=1),
    ],
)
def test_an_integer_weight_without_a_scale_is_refused(layer):
    with pytest.raises(GeError, match=r"l.*the weight is int\d+ and has no scale"):
        builder_of(layer, np.ones((2, 8), np.float16))(0, 1)


def test_integer_activations_still_take_an_integer_weight():
    x = np.arange(16, dtype=np.int32).reshape(2, 8)
    results = on_ranks(2, lambda tp, x: tp.column_linear("c", x, CODES.astype(np.int32), gather=True), x)
    assert_all_close(results, x @ CODES.T)


@pytest.mark.parametrize(
    ("linear", "message"),
    [
        (Linear(CODES.astype(np.uint8), scale=SCALE), "must be int8, int4, or int32.*not uint8"),
        (Linear(CODES, scale=SCALE[:3]), r"must be one number, \[8\].*not \[3\]"),
        (Linear(CODES, scale=np.ones((8, 3))), "8 inputs don't make the scale's 3 groups; give the group_size"),
        (Linear(CODES, scale=CODES[0]), "a scale must be a float"),
        (Linear(CODES, scale=np.ones((8, 2)), w8a8=True), "w8a8 takes an int8 weight with one scale for each output"),
        (Linear(CODES, scale=np.ones((8, 2)), offset=SCALE), "the offset must have the shape of the scale"),
        (Linear(CODES.astype(np.float16), w8a8=True), "need an integer weight with its scale"),
    ],
)
def test_a_slip_is_named(linear, message):
    with pytest.raises(GeError, match=message):
        builder_of(lambda tp, x: tp.column_linear("c", x, linear), np.ones((2, 8), np.float16))(0, 1)
