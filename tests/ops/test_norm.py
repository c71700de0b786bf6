import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError, PortabilityWarning
from ge_builder.es import all as ge
from tests.support.graphs import compute, graph_of
from tests.support.operators import FLOATS, case, random, rows

T = torch.from_numpy
F32 = (np.float32,)


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (T(x).square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return F.rms_norm(T(x), gamma.shape, T(gamma), epsilon), rstd


def layer_norm(x, gamma, beta, axis=0, epsilon=1e-7):
    axes = tuple(range(axis % x.ndim, x.ndim))
    y = F.layer_norm(T(x), x.shape[axis:], eps=epsilon).numpy() * gamma + beta
    return y, x.mean(axes, keepdims=True), x.var(axes, keepdims=True)


def batch_norm(x, scale, offset, mean=None, variance=None, *, axis=-1, training=True, epsilon=1e-4, factor=1.0):
    x = T(x).movedim(axis, 1)
    running = [T(np.full(3, k, float) if given is None else given.copy()) for k, given in enumerate((mean, variance))]
    y = F.batch_norm(x, *running, T(scale), T(offset), training, factor, epsilon)
    used = (x.mean((0, 2, 3)), (x.var((0, 2, 3), correction=0) + epsilon).rsqrt()) if training else running
    return y.movedim(1, axis), *running, *used, np.zeros(1)


def channels(rng, _):
    return rng.uniform(0.5, 2, 3).astype(np.float32)


def large(rng, dtype):
    return (random(rng, (3, 64), np.float64) + 1025).astype(dtype)


def rounded(x):
    return np.clip(np.rint(x), -128, 127)


def quantised_twice(a, b, gamma, scales1, scales2, zeros1, zeros2, beta):
    y = rms_norm(a + b, gamma)[0].numpy() + beta
    return rounded(y / scales1 + zeros1), rounded(y / scales2), a + b


def quantised_by_row(used, peak=127):
    def oracle(a, b, gamma, first=None, second=None, beta=0):
        y = rms_norm(a + b, gamma)[0].numpy() + beta
        both = [y if smooth is None else y * smooth for smooth in (first, second)]
        scales = [np.abs(t).max(-1) / peak if k in used else np.zeros(1) for k, t in enumerate(both)]
        ys = [np.rint(t / scales[k][..., None]) if k in used else np.zeros(1) for k, t in enumerate(both)]
        return *ys, a + b, *scales

    return oracle


ROWS, SCALES = [(2, 3, 8), (2, 3, 8), (8,)], np.linspace(0.01, 0.1, 8, dtype=np.float32)
test_quantised = rows(
    case(ge.AddRmsNormQuant, [*ROWS, SCALES, SCALES[:1], np.arange(8, dtype=np.int32), None, (8,)], quantised_twice),
    case(
        ge.AddRmsNormQuant,
        [*ROWS, 1 / SCALES],
        lambda a, b, g, scales: (rounded(rms_norm(a + b, g)[0].numpy() * scales), np.zeros(1), a + b),
        div_mode=False,
    ),
    case(ge.AddRmsNormDynamicQuant, ROWS, quantised_by_row([0])),
    case(ge.AddRmsNormDynamicQuant, [*ROWS, (8,), (8,), (8,)], quantised_by_row([0, 1])),
    case(
        ge.AddRmsNormDynamicQuant, [*ROWS, None, (8,)], quantised_by_row([1], 7), output_mask=[False, True], dst_type=29
    ),
)

test_rows = rows(
    case(ge.RmsNorm, [(2, 5, 64), (64,)], rms_norm),
    case(ge.RmsNorm, [(2, 5, 6), (5, 6)], lambda x, g: rms_norm(x, g, 0.5), epsilon=0.5),
    case(ge.RmsNorm, [large, (64,)], rms_norm, over=(np.float16,)),
    case(ge.RmsNorm, [(4, 3), channels], rms_norm),
    case(ge.RmsNorm, [(0, 8), (8,)], rms_norm, over=F32),
    case(ge.RmsNorm, [(), ()], lambda x, g: x / np.sqrt(x * x + 1e-6) * g, over=F32, output="y"),
    case(ge.AddRmsNorm, [(2, 5, 64), (2, 5, 64), (64,)], lambda a, b, g: (*rms_norm(a + b, g), a + b)),
    case(ge.AddRmsNorm, [(3, 4), (3, 4), (3, 4)], lambda a, b, g: (*rms_norm(a + b, g, 0.25), a + b), epsilon=0.25),
    case(ge.GemmaRmsNorm, [(2, 5, 16), (16,)], lambda x, g: rms_norm(x, 1 + g)),
    case(ge.InplaceAddRmsNorm, [(2, 5, 16), (2, 5, 16), (16,)], lambda a, b, g: (*rms_norm(a + b, g), a + b)),
    case(
        ge.AddRmsNormCast,
        [(2, 5, 16), (2, 5, 16), (16,)],
        lambda a, b, g: (rms_norm(a + b, g)[0].half(), *rms_norm(a + b, g), a + b),
        over=(np.float16,),
    ),
    case(ge.LayerNorm, [(3, 8), (3, 8), (3, 8)], layer_norm),
    case(ge.LayerNorm, [(4, 3), channels, channels], lambda *a: layer_norm(*a, 1), begin_norm_axis=1),
    case(ge.LayerNorm, [(3, 8), (8,), (8,)], layer_norm, over=F32, begin_params_axis=-1),
    case(
        ge.LayerNorm,
        [(2, 3, 40), (40,), (40,)],
        lambda *arrays: layer_norm(*arrays, -1, 0.125),
        over=(*FLOATS, np.float64),
        begin_norm_axis=-1,
        begin_params_axis=-1,
        epsilon=0.125,
    ),
    case(ge.LayerNorm, [(2, 3, 4), (3, 4), (3, 4)], lambda *a: layer_norm(*a, 2), over=F32, begin_norm_axis=2),
    case(ge.LayerNorm, [large, (64,), (64,)], lambda *a: layer_norm(*a, 1), over=F32, tolerance=30, begin_norm_axis=1),
    case(ge.LayerNorm, [(0, 4), (4,), (4,)], lambda *a: layer_norm(*a, 1), over=F32, begin_norm_axis=1),
    case(ge.BatchNorm, [(2, 4, 5, 3), channels, channels], batch_norm),
    case(
        ge.BatchNorm,
        [(2, 4, 5, 3), channels, channels],
        lambda *arrays: batch_norm(*arrays, factor=0.25),
        over=F32,
        exponential_avg_factor=0.25,
    ),
    case(
        ge.BatchNorm,
        [(2, 3, 4, 5), *[channels] * 4],
        lambda *arrays: batch_norm(*arrays, axis=1, factor=0.25),
        data_format="NCHW",
        exponential_avg_factor=0.25,
    ),
    case(
        ge.BatchNorm,
        [(2, 4, 5, 3), *[channels] * 4],
        lambda *arrays: batch_norm(*arrays, training=False, epsilon=0.5),
        is_training=False,
        epsilon=0.5,
    ),
)


def test_layer_norms_moments_are_float32_if_gamma_is():
    x, gamma = np.zeros((2, 4), np.float16), np.ones(4, np.float32)
    assert [y.dtype for y in compute(ge.LayerNorm, x, gamma, gamma)] == [np.float16, np.float32, np.float32]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, half: ge.RmsNorm(x, half), "gamma is float16, and a board takes float32"),
        (lambda x, half: ge.LayerNorm(x, half, x), "gamma and beta differ.*neither the dtype of x nor float32"),
        (lambda x, half: ge.BatchNorm(x, x[0], x[0]), "x has 2 axes, and data_format NHWC has 4"),
    ],
)
def test_board_limits_warn(call, message):
    with pytest.warns(PortabilityWarning, match=message):
        graph_of(call, np.zeros((2, 4), np.float32), np.zeros(4, np.float16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, three, four: ge.RmsNorm(x, three), r"gamma float32\[3\] must match the last axes of x"),
        (lambda x, three, four: ge.AddRmsNorm(x, four, four), "must have the same shape"),
        (lambda x, three, four: ge.LayerNorm(x, four, three), r"beta float32\[3\] must match"),
        (lambda x, three, four: ge.LayerNorm(x, four, four, begin_norm_axis=4), "begin_norm_axis 4 is out of range"),
        (lambda x, three, four: ge.BatchNorm(x, three, three), "the channels of x .* as NHWC"),
        (lambda x, three, four: ge.BatchNorm(x, four, four, is_training=False), "needs the inputs mean and variance"),
    ],
)
def test_mistakes_raise_at_the_call(call, message):
    with pytest.raises(OperatorError, match=message):
        graph_of(call, *(np.zeros(shape, np.float32) for shape in ((2, 3, 5, 4), 3, 4)))
