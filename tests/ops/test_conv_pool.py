import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError
from ge_builder.es import all as ge
from ge_builder.graph.types import Format
from tests.support.graphs import compute, graph_of
from tests.support.operators import FLOATS, assert_close, case, random, rows

F32 = (np.float32,)
ONES, NO_PADS = [1, 1, 1, 1], [0, 0, 0, 0]


def T(x):
    return None if x is None else torch.from_numpy(x.astype(np.float64))


def in_nhwc(function):
    return lambda x, *others: function(x.transpose(0, 3, 1, 2), *others).permute(0, 2, 3, 1)


def conv(x, weights, bias=None, pads=NO_PADS, **options):
    return F.conv2d(F.pad(T(x), [*pads[2:], *pads[:2]]), T(weights), T(bias), **options)


def nhwc_conv(**options):
    return in_nhwc(lambda x, weights, bias=None: conv(x, weights.transpose(3, 2, 0, 1), bias, **options))


def int8(*shape):
    return lambda rng, _: rng.integers(-128, 128, shape).astype(np.int8)


def with_specials(rng, dtype):
    x = random(rng, (1, 2, 4, 6), dtype)
    x[0, 0, :2], x[0, 1, 1, 3] = -np.inf, np.nan
    return x


def same_average(x):
    """A 3 x 2 window with strides of 2 on a 6 x 5 image: one row and one column of padding, both at the end."""
    total, count = (F.avg_pool2d(F.pad(T(image), [0, 1, 0, 1]), (3, 2), 2) for image in (x, np.ones_like(x)))
    return total / count


test_convolution = rows(
    case(
        ge.Conv2D,
        [(2, 7, 6, 3), (3, 2, 3, 4), (4,)],
        nhwc_conv(pads=[1, 2, 0, 1], stride=(2, 1)),
        over=(*FLOATS, np.float64),
        strides=[1, 2, 1, 1],
        pads=[1, 2, 0, 1],
    ),
    case(
        ge.Conv2D,
        [(2, 4, 7, 8), (6, 2, 2, 3)],
        lambda x, weights: conv(x, weights, dilation=(3, 2), groups=2),
        strides=ONES,
        pads=NO_PADS,
        dilations=[1, 1, 3, 2],
        groups=2,
        data_format="NCHW",
    ),
    case(
        ge.Conv2D,
        [int8(1, 5, 5, 8), int8(3, 3, 4, 6), (6,)],
        nhwc_conv(pads=ONES, groups=2),
        over=(np.int32,),
        strides=ONES,
        pads=ONES,
        groups=2,
    ),
    case(ge.Conv2D, [(0, 4, 4, 2), (2, 2, 2, 3)], nhwc_conv(), over=F32, strides=ONES, pads=NO_PADS),
)

NHWC_WINDOW = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 2, 1]}
NCHW_WINDOW = {"ksize": [1, 1, 3, 2], "strides": [1, 1, 2, 2]}
test_pooling = rows(
    case(
        ge.MaxPool,
        [(2, 6, 5, 3)],
        in_nhwc(lambda x: F.max_pool2d(T(x), (3, 2), 2)),
        over=(*FLOATS, np.float64, np.int8, np.uint16, np.int64),
        padding="VALID",
        **NHWC_WINDOW,
    ),
    case(
        ge.MaxPool,
        [(2, 3, 7, 5)],
        lambda x: F.max_pool2d(F.pad(T(x), [0, 1, 1, 1], value=-np.inf), (3, 2), 2),
        over=(np.float32, np.int32),
        padding="SAME",
        data_format="NCHW",
        **NCHW_WINDOW,
    ),
    case(ge.MaxPoolV3, [(2, 3, 6, 5)], lambda x: F.max_pool2d(T(x), (3, 2), 2, 1), pads=ONES, **NCHW_WINDOW),
    *(
        case(
            ge.MaxPoolV3,
            [(1, 2, 6, 5)],
            lambda x, pad=pad: F.max_pool2d(T(x), (3, 2), 2, pad, ceil_mode=True),
            over=F32,
            ceil_mode=True,
            pads=[pad] * 4,
            **NCHW_WINDOW,
        )
        for pad in (0, 1)
    ),
    case(
        ge.MaxPoolV3,
        [with_specials],
        lambda x: F.max_pool2d(T(x), 2, 2),
        over=F32,
        padding_mode="VALID",
        pads=ONES,
        ksize=[1, 1, 2, 2],
        strides=[1, 1, 2, 2],
    ),
    case(ge.MaxPoolV3, [with_specials], lambda x: x.max((2, 3), keepdims=True), global_pooling=True, **NCHW_WINDOW),
    case(
        ge.MaxPoolV3,
        [(2, 4, 5, 3)],
        lambda x: x.max((1, 2), keepdims=True),
        over=(np.int16,),
        global_pooling=True,
        data_format="NHWC",
        **NHWC_WINDOW,
    ),
    case(ge.AvgPool, [(2, 6, 5, 3)], in_nhwc(same_average), over=(*FLOATS, np.float64), padding="SAME", **NHWC_WINDOW),
    *(
        case(
            ge.AvgPool, [x], lambda x: F.avg_pool2d(T(x), (3, 2), 2), padding="VALID", data_format="NCHW", **NCHW_WINDOW
        )
        for x in ((2, 3, 6, 5), (0, 3, 6, 5))
    ),
)


def test_a_filter_is_read_in_the_format_that_it_is_tagged_with():
    rng = np.random.default_rng(0)
    x, weights = random(rng, (1, 4, 4, 2), np.float32), random(rng, (2, 2, 2, 2), np.float32)
    (y,) = compute(lambda x, w: ge.Conv2D(x, w.set_format(Format.FORMAT_NCHW), strides=ONES, pads=NO_PADS), x, weights)
    assert_close(y, in_nhwc(conv)(x, weights))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ge.Conv2D(x, w, strides=[1, 1], pads=NO_PADS), "4 positive numbers in NHWC order"),
        (lambda x, w: ge.Conv2D(x, w, strides=ONES, pads=[1, 1]), "top, bottom, left, right"),
        (lambda x, w: ge.Conv2D(x, w, strides=ONES, pads=NO_PADS, groups=2), r"has 2 channels, but .*\(HWCN\)"),
        (lambda x, w: ge.Conv2D(x, w, strides=ONES, pads=NO_PADS, dilations=[1, 2, 1, 1]), "spans 5 along H"),
        (lambda x, w: ge.MaxPool(x, ksize=[1, 1, 2, 2], strides=ONES, padding="SAME"), "1 for N and C"),
        (lambda x, w: ge.MaxPoolV3(x, ksize=ONES, strides=ONES, pads=ONES), "smaller than the window"),
        (lambda x, w: ge.AvgPool(x, ksize=ONES, strides=ONES, padding="same"), "'SAME', 'VALID'"),
    ],
)
def test_mistakes_raise_at_the_call(call, message):
    with pytest.raises(OperatorError, match=message):
        graph_of(call, np.zeros((1, 4, 4, 2), np.float32), np.zeros((3, 3, 2, 4), np.float32))
