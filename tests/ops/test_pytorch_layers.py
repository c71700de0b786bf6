"""The operators behind PyTorch's linear, normalisation, convolution and pooling layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError, PortabilityWarning
from ge_builder.es import all as ge
from ge_builder.graph import DataType, Format
from tests.support.graphs import compute, graph_of
from tests.support.operators import BF16, Fixed, case, rows, torch_oracle

T = torch.from_numpy
F32 = (np.float32,)
BOTH = (np.float32, np.float16)


def layer_norm(x, shape, gamma, beta):
    return torch.native_layer_norm(T(x), shape.tolist(), *(w if w is None else T(w) for w in (gamma, beta)), 1e-5)


def positive(rng, dtype):
    return rng.uniform(0.5, 2, 3).astype(dtype)


def trained(x, weight, bias, mean, variance):
    y = F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.25)
    return y, mean, variance, *torch.var_mean(x, (0, 2, 3), correction=0)[::-1]


def group_norm(x, gamma, beta):
    return torch.native_group_norm(x, gamma, beta, 2, 6, 5, 3, 1e-5)


def average(ceil_mode, exclusive, divisor):
    return case(
        ge.AvgPoolV2,
        [(2, 3, 6, 8)],
        lambda x: F.avg_pool2d(T(x), (3, 2), (2, 3), 1, ceil_mode, not exclusive, divisor or None),
        over=F32,
        ceil_mode=ceil_mode,
        exclusive=exclusive,
        divisor_override=divisor,
        ksize=[1, 1, 3, 2],
        strides=[1, 1, 2, 3],
        pads=[1] * 4,
    )


def with_ties(rng, dtype):
    return rng.choice([-np.inf, 0, 1, 2, np.nan], (2, 3, 6, 8), p=[0.5, 0.15, 0.15, 0.1, 0.1]).astype(dtype)


def resized(oracle, over=F32, **attrs):
    return case(
        ge.ResizeNearestNeighborV2,
        [(2, 3, 4, 5), Fixed(np.int32([7, 3]))],
        lambda x, _: oracle(T(x)),
        over=over,
        **attrs,
    )


test_rows = rows(
    case(
        ge.GEMM,
        [(3, 5), (5, 4), (3, 4), (1,), (1,)],
        lambda a, b, c, alpha, beta: alpha * (a @ b) + beta * c,
        over=(*BOTH, np.int32),
    ),
    case(
        ge.GEMM,
        [(5, 3), (4, 5), (4,), (), ()],
        lambda a, b, c, alpha, beta: alpha * (1.0 * a.T @ b.T) + 1.0 * beta * c,
        over=(np.float32, np.int8),
        transpose_a=True,
        transpose_b=True,
    ),
    case(ge.LayerNormV4, [(2, 3, 8), Fixed([8]), (8,), (8,)], layer_norm, over=BOTH),
    case(ge.LayerNormV4, [(2, 3, 8), Fixed([3, 8]), None, None], layer_norm, over=F32),
    case(
        ge.BNInfer,
        [(2, 3, 4, 2), (3,), (3,), (3,), positive],
        torch_oracle(lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, eps=0.1)),
        over=BOTH,
        epsilon=0.1,
    ),
    case(ge.BatchNormV3, [(2, 3, 4, 2), (3,), (3,), (3,), positive], torch_oracle(trained), over=BOTH, momentum=0.25),
    case(
        ge.BatchNormV3,
        [(2, 3, 4), (3,), (3,), (3,), positive],
        torch_oracle(lambda x, w, b, mean, var: (F.batch_norm(x, mean, var, w, b), mean, var, mean, var)),
        over=F32,
        is_training=False,
    ),
    case(
        ge.GroupNorm,
        [(2, 6, 5), (6,), (6,)],
        torch_oracle(
            lambda x, w, b: (F.group_norm(x, 2, w, b, 1e-4), *torch.var_mean(x.view(2, 2, -1), 2, correction=0)[::-1])
        ),
        over=BOTH,
        num_groups=2,
    ),
    case(
        ge.GroupNormV2,
        [(2, 6, 5), (6,), (6,)],
        torch_oracle(lambda *given: [y.squeeze().flatten() if k else y for k, y in enumerate(group_norm(*given))]),
        over=F32,
        num_groups=3,
    ),
    case(
        ge.GroupNormSilu,
        [(2, 6, 5), (6,), (6,)],
        torch_oracle(lambda *given: (F.silu(group_norm(*given)[0]), *group_norm(*given)[1:])),
        over=F32,
        num_groups=3,
    ),
    case(
        ge.GroupNormSilu,
        [(2, 6, 5), None, None],
        lambda x, *_: group_norm(T(x), None, None),
        over=F32,
        num_groups=3,
        activate_silu=False,
    ),
    case(
        ge.Conv3D,
        [(2, 4, 4, 5, 6), (6, 2, 2, 3, 2), (6,), None],
        lambda x, w, b, _: F.conv3d(F.pad(T(x), (0, 2, 1, 1, 1, 0)), T(w), T(b), (1, 2, 2), 0, (2, 1, 1), 2),
        over=BOTH,
        strides=[1, 1, 1, 2, 2],
        pads=[1, 0, 1, 1, 0, 2],
        dilations=[1, 1, 2, 1, 1],
        groups=2,
        data_format="NCDHW",
    ),
    case(
        ge.Conv3D,
        [(1, 3, 3, 4, 2), (2, 1, 2, 2, 3), None, None],
        lambda x, w, *_: F.conv3d(T(1.0 * x).movedim(4, 1), T(1.0 * w).permute(4, 3, 0, 1, 2)).movedim(1, 4),
        over=(np.float32, np.int8),
        strides=[1] * 5,
        pads=[0] * 6,
    ),
    *(
        case(
            ge.Conv2DTranspose,
            [Fixed(size), (2, 4, 3, 4), (4, 3, 3, 2), (6,), None],
            lambda _, x, w, b, __: F.conv_transpose2d(T(x), T(w), T(b), (2, 3), (1, 0), (1, 2), 2, (1, 2)),
            over=over,
            strides=[1, 1, 2, 3],
            pads=[1, 1, 0, 0],
            dilations=[1, 1, 1, 2],
            groups=2,
            data_format="NCHW",
            output_padding=extra,
        )
        for size, extra, over in (
            ([2, 6, 6, 14], [0, 0, 1, 2], BOTH),
            ([2, 6, 6, 14], [0] * 4, F32),
            ([0] * 4, [0, 0, 1, 2], F32),
        )
    ),
    case(
        ge.Conv2DTranspose,
        [Fixed([1, 6, 4, 3]), (1, 3, 2, 2), (2, 2, 3, 2), None, None],
        lambda _, x, w, *__: F.conv_transpose2d(
            T(1.0 * x).movedim(3, 1), T(1.0 * w).permute(3, 2, 0, 1), stride=2
        ).movedim(1, 3),
        over=(np.float32, np.int8),
        strides=[1, 2, 2, 1],
        pads=[0] * 4,
    ),
    *(
        average(ceil, exclusive, divisor)
        for ceil, exclusive, divisor in (
            (False, True, 0),
            (False, False, 0),
            (True, True, 0),
            (True, False, 0),
            (True, True, 5),
        )
    ),
    case(
        ge.AvgPoolV2,
        [(2, 4, 5, 3)],
        lambda x: x.mean((1, 2), keepdims=True),
        over=F32,
        ksize=[1] * 4,
        strides=[1] * 4,
        global_pooling=True,
        data_format="NHWC",
    ),
    *(
        case(
            ge.AdaptiveAvgPool2d,
            [shape],
            lambda x, size=size: F.adaptive_avg_pool2d(T(x), size),
            over=F32,
            output_size=size,
        )
        for shape, size in (((2, 3, 7, 4), [3, 6]), ((3, 5, 4), [1, 4]))
    ),
    *(
        case(
            ge.MaxPoolWithArgmaxV1,
            [with_ties],
            lambda x, ceil=ceil: F.max_pool2d_with_indices(T(x), (3, 2), (2, 3), (1, 1), (1, 2), ceil),
            over=F32,
            ksize=[1, 3, 2, 1],
            strides=[1, 2, 3, 1],
            pads=[1, 1, 1, 1],
            dilation=[1, 1, 2, 1],
            ceil_mode=ceil,
        )
        for ceil in (False, True)
    ),
    resized(lambda x: F.interpolate(x, (7, 3), mode="nearest"), over=(np.float32, BF16)),
    resized(lambda x: F.interpolate(x, (7, 3), mode="nearest-exact"), half_pixel_centers=True),
    resized(lambda x: x[:, :, [0, 1, 1, 2, 2, 3, 3]][..., [0, 2, 4]], align_corners=True),
)


def test_a_format_tag_moves_the_channels_to_the_end():
    def tagged(x):
        x.set_format(Format.FORMAT_NHWC)
        return ge.PRelu(x, [1.0, 2.0]), ge.ResizeNearestNeighborV2(x, np.int32([3, 1]))

    slopes, image = compute(tagged, -np.ones((1, 2, 1, 2), np.float32))
    assert (slopes.ravel().tolist(), image.shape) == ([-1, -2, -1, -2], (1, 3, 1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ge.AvgPoolV2(x, ksize=[1] * 4, strides=[1, 1, 64, 1]), "limit is 63"),
        (
            lambda x: ge.Conv2DTranspose([0] * 4, x, x, strides=[1, 1, 1, 64], pads=[0] * 4, data_format="NCHW"),
            "limit is 63",
        ),
        (
            lambda x: ge.MaxPoolWithArgmaxV1(
                ge.Cast(x, dst_type=DataType.DT_FLOAT16), ksize=[1] * 4, strides=[1] * 4, pads=[1, 0, 0, 1]
            ),
            "bit mask",
        ),
    ],
)
def test_the_boards_limits_warn(call, message):
    with pytest.warns(PortabilityWarning, match=message):
        graph_of(call, np.zeros((2, 2, 3, 3), np.float32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ge.GEMM(x[0, 0], x[0, 0], [1.0, 2.0], 1.0, 1.0), "does not broadcast"),
        (lambda x: ge.LayerNormV4(x, [2]), "last axes"),
        (lambda x: ge.GroupNormSilu(x, num_groups=3), "don't divide"),
        (lambda x: ge.BNInfer(x, *[[1.0]] * 4, epsilon=0.1), "the channels of x"),
        (
            lambda x: ge.Conv2DTranspose([2, 2, 6, 5], x, x, strides=[1] * 4, pads=[0] * 4, data_format="NCHW"),
            "5 to 5 along H",
        ),
        (lambda x: ge.Conv3D(x, x, strides=[1] * 5, pads=[0] * 6), "5 dimensions"),
        (lambda x: ge.AdaptiveAvgPool2d(x, output_size=[2]), "both above 0"),
        (
            lambda x: ge.MaxPoolWithArgmaxV1(x, ksize=[1, 2, 2, 1], strides=[1] * 4, pads=[1, 2, 0, 1]),
            "half the window",
        ),
    ],
)
def test_mistakes_raise_at_the_call(call, message):
    with pytest.raises(OperatorError, match=message):
        graph_of(call, np.zeros((2, 2, 3, 3), np.float32))
