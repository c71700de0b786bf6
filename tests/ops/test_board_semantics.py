"""Values and limits that were worked out from the prototypes, shape inference and kernels of GE's basic operators."""

import re
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import PortabilityWarning
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph.types import Format
from tests.support.graphs import compute, graph_of
from tests.support.operators import BF16, Fixed, assert_close, case, random, rows

F32 = (np.float32,)
ONES, NO_PADS = [1, 1, 1, 1], [0, 0, 0, 0]
MASK = np.array([[True, False], [False, False]])


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def extremes(rng, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([[high] * 3, [low] * 3, [high, high - 1, 5], [low, low + 1, 3], [low, high, 0], [1, 1, 0]], dtype)


def exact_mean(x, _):
    return np.array([int(Fraction(sum(row), len(row))) for row in x.tolist()], x.dtype)


def conv_padded_with(fill):
    def oracle(x, weights):
        padded = F.pad(torch.from_numpy(x).double(), ONES, value=fill)
        return F.conv2d(padded, torch.from_numpy(weights).double())

    return oracle


test_rows = rows(
    case(ge.Select, [MASK, (2, 2, 2), (2, 2, 2)], lambda c, a, b: np.where(c[..., None], a, b), over=F32),
    case(ge.ReduceMean, [extremes, Fixed([1])], exact_mean, over=(np.int8, np.int32, np.int64, np.uint64)),
    case(ge.Gather, [(3, 2), Fixed([2, 0])], lambda x, i: x[i], over=F32, is_preprocessed=True),
    case(
        ge.Conv2D,
        [(1, 2, 4, 4), (3, 2, 3, 3)],
        conv_padded_with(-7),
        over=[np.int8],
        strides=ONES,
        pads=ONES,
        data_format="NCHW",
        offset_x=-7,
    ),
)


def pool(op, **attrs):
    return lambda x: op(x, **{"ksize": ONES, "strides": ONES, **attrs})


def conv(**attrs):
    return lambda x, w: ge.Conv2D(x, w, **{"strides": ONES, "pads": NO_PADS, **attrs})


IMAGE, FILTER = zeros(1, 16, 16, 1), zeros(1, 1, 1, 1)
WARNINGS = [
    (ge.Select, [MASK, zeros(2, 2), zeros(2)], "must have one shape"),
    (ge.Less, [zeros(2, dtype=np.int32), zeros(2)], "int32 and float32 are promoted to float32"),
    (lambda x: ge.Greater(x, 0.1), [zeros(2, dtype=np.float16)], "float16 and float32 are promoted"),
    (lambda x: ge.ReduceSum(x, [], noop_with_empty_axes=False), [zeros(2)], "an A2 ignores noop_with_empty_axes"),
    (lambda x: ge.TopKV2(x, 1).values, [zeros()], "must have an axis"),
    (ge.Relu, [zeros(*[1] * 9)], "x has 9 axes, and the limit is 8"),
    (ge.AssignAdd, [zeros(2, dtype=np.int64)] * 2, "an int64 ref must have one element"),
    (pool(ge.AvgPool, ksize=[1, 16, 16, 1], padding="VALID"), [IMAGE], "area is 256, and the limit is 255"),
    (pool(ge.MaxPool, strides=[1, 64, 1, 1], padding="SAME"), [IMAGE], "a stride is 64"),
    (pool(ge.MaxPoolV3, padding_mode="VALID", ceil_mode=True), [IMAGE], "ceil_mode needs"),
    (lambda x: pool(ge.MaxPoolV3)(x.set_format(Format.FORMAT_NHWC)), [IMAGE], "x is tagged NHWC"),
    (conv(strides=[1, 1, 64, 1]), [IMAGE, FILTER], "a stride is 64"),
    (conv(pads=[256, 0, 0, 0]), [IMAGE, FILTER], "a pad is 256"),
    (conv(), [zeros(1, 1, 4097, 1), FILTER], "width is 4097"),
    (conv(data_format="NCHW"), [zeros(1, 3, 8, 8), zeros(3, 3, 3, 3)], "fits as NCHW, which is taken, and as HWCN"),
]


@pytest.mark.parametrize(("call", "arrays", "words"), WARNINGS, ids=[words for *_, words in WARNINGS])
def test_a_limit_or_a_guess_gives_one_warning(call, arrays, words):
    with pytest.warns(PortabilityWarning, match=re.escape(words)) as caught:
        graph_of(call, *arrays)
    assert len(caught) == 1


def test_a_python_number_that_the_tensors_dtype_holds_is_no_guess():
    (y,) = compute(lambda x: ge.Greater(x, 0.5), np.float16([0, 1]))
    assert y.tolist() == [False, True]


def test_a_condition_that_fits_only_the_last_axes_runs_with_a_warning(rng):
    x = random(rng, (3, 2, 2), np.float32)
    with pytest.warns(PortabilityWarning, match="must fit the leading axes"):
        np.testing.assert_array_equal(compute(ge.Select, MASK, x, -x)[0], np.where(MASK, x, -x))


def test_half_to_float_leaves_bfloat16_alone():
    assert compute(lambda x: ge.SoftmaxV2(x, half_to_float=True), np.ones(3, BF16))[0].dtype == BF16


def test_the_format_tags_of_a_convolution_come_before_data_format(rng):
    x, weights = random(rng, (1, 2, 4, 5), np.float32), random(rng, (3, 3, 2, 4), np.float32)
    call = conv(strides=[1, 1, 1, 2])
    (y,) = compute(lambda x, w: call(x.set_format(Format.FORMAT_NCHW), w.set_format(Format.FORMAT_HWCN)), x, weights)
    assert_close(y, F.conv2d(torch.from_numpy(x), torch.from_numpy(weights).permute(3, 2, 0, 1), stride=(1, 2)))


def test_a_repeated_index_warns_only_if_its_updates_differ():
    indices = np.array([1, 1])
    assert compute(ge.ScatterUpdate, zeros(2), indices, np.float32([3, 3]))[0].tolist() == [0, 3]
    with pytest.warns(PortabilityWarning, match="another result: indices names one place twice"):
        assert compute(ge.ScatterNdUpdate, zeros(2), indices[:, None], np.float32([3, 4]))[0].tolist() == [0, 4]


def test_half_precision_is_added_to_a_float32_variable(session):
    builder = GraphBuilder()
    total = builder.create_variable(0, "total", value=np.float32([4096]))
    step = builder.create_input(0, data_type=DataType.DT_FLOAT16, shape=[1])
    session.add_graph(0, builder.build_and_reset([ge.AssignAdd(total, step)]))
    np.testing.assert_array_equal(session.run_graph(0, [np.float16([1])])[0].numpy(), np.float32([4097]), strict=True)
