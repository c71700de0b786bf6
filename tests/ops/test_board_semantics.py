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
from ge_builder.graph import DataType, Graph
from ge_builder.graph.types import Format
from tests.support.graphs import compute, graph_of, run
from tests.support.operators import BF16, Fixed, assert_close, case, random, rows, torch_oracle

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


def to_fractal_z(groups, shared):
    """For an NCDHW filter, of which `shared` groups lie along the diagonal of one block."""

    def oracle(x):
        outputs, inputs = len(x) // groups, x.shape[1]
        blocks = np.zeros((-(-groups // shared), -(-shared * outputs // 16) * 16, -(-shared * inputs // 16) * 16))
        blocks = np.zeros(blocks.shape + x.shape[2:])
        for group, part in enumerate(np.split(x, groups)):
            k = group % shared
            blocks[group // shared, k * outputs : (k + 1) * outputs, k * inputs : (k + 1) * inputs] = part
        cut = blocks.reshape(len(blocks), blocks.shape[1], -1, 16, *x.shape[2:])
        return cut.transpose(0, 4, 2, 5, 6, 1, 3).reshape(-1, blocks.shape[1] // 16, 16, 16)

    return oracle


def to_ndc1hwc0(x):
    padded = np.pad(x, [(0, 0)] * 4 + [(0, -x.shape[-1] % 16)])
    return np.moveaxis(padded.reshape(*x.shape[:-1], -1, 16), 4, 2)


def to_c04(x):
    rows = np.pad(x.transpose(0, 2, 3, 1), [(0, 16 - len(x)), (0, 0), (0, 0), (0, 4 - x.shape[1])]).reshape(16, -1)
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % 16)]).reshape(1, 16, -1, 16).transpose(2, 0, 1, 3)


def trans_data(shape, source, target, oracle, **attrs):
    return case(ge.TransData, [shape], oracle, over=[np.float16], src_format=source, dst_format=target, **attrs)


test_layouts = rows(
    trans_data((5, 3, 3, 2), "NCHW", "FRACTAL_Z_C04", to_c04),
    trans_data((18, 19, 2, 3), "NCHW", "FRACTAL_Z", lambda x: to_fractal_z(1, 1)(x[:, :, None])),
    trans_data(
        (2, 3, 4, 24), "HWCN", "FRACTAL_Z", lambda x: to_fractal_z(6, 4)(x.transpose(3, 2, 0, 1)[:, :, None]), groups=6
    ),
    trans_data((6, 17, 2, 1, 3), "NCDHW", "FRACTAL_Z_3D", to_fractal_z(2, 2), groups=2),
    trans_data((2, 2, 1, 3, 19), "NDHWC", "NDC1HWC0", to_ndc1hwc0),
    trans_data((3, 1, 16, 2), "FRACTAL_NZ_C0_2", "ND", lambda x: np.hstack(x[:, 0])),
)


@pytest.mark.parametrize(
    ("plain", "packed", "groups"), [("HWCN", "FRACTAL_Z", 3), ("NCDHW", "FRACTAL_Z_3D", 2), ("NCDHW", "NDC1HWC0", 1)]
)
def test_the_way_back_from_a_packed_layout_gives_the_tensor(rng, plain, packed, groups):
    def round_trip(x):
        stored = ge.TransData(x, src_format=plain, dst_format=packed, groups=groups)
        return ge.TransData(stored, src_format=packed, dst_format=plain, groups=groups)

    x = random(rng, (6, 19, 2, 3, 2)[: len(plain)], np.float16)
    np.testing.assert_array_equal(compute(round_trip, x)[0], x, strict=True)


test_rows = rows(
    case(ge.GatherV2, [(), np.int32([0, 0]), Fixed(0)], lambda x, *_: np.stack([x, x]), over=F32),
    case(ge.BroadcastTo, [(3, 1), Fixed([-1, -1, 4])], lambda x, _: np.broadcast_to(x, (1, 3, 4)), over=F32),
    case(ge.BroadcastTo, [(3, 1), np.int32([2, -1, -1])], lambda x, _: np.stack([x, x]), over=F32, static=False),
    case(ge.Pad, [(3, 4), Fixed([[-1, 1], [0, -2]])], torch_oracle(lambda x, _: F.pad(x, (0, -2, -1, 1))), over=F32),
    case(ge.PadV3, [(5,), Fixed([-1, 2])], lambda x, _: x[[1, 2, 3, 4, 3, 2]], over=F32, mode="reflect"),
    case(ge.PadV3, [(5,), np.int32([2, -3])], lambda x, _: x[[0, 0, 0, 1]], over=F32, mode="edge", static=False),
    case(ge.ConcatV2, [[(), (2,), ()], Fixed(0)], lambda x, _: np.hstack(x), over=F32),
    case(ge.Squeeze, [(1, 3)], np.squeeze, over=F32, axis=[0, -2]),
    case(ge.OneHot, [np.int32([1]), Fixed([2, 9]), (2, 2), (3,)], lambda *x: [[[x[3][0], x[2][0, 0]]]], over=F32),
    case(
        ge.Range,
        [*np.int64([-3 * 2**61, 2**62 + 1, 2**62])],
        lambda *_: np.int64([-3, -1, 1]) * 2**61,
        over=F32,
        static=False,
    ),
    case(ge.FloorDiv, [np.float32(1), np.float32(0.1)], lambda *_: 10, over=F32),
    case(ge.MatMulV2, [(2, 3), (3, 2)], np.matmul, over=F32, offset_x=3),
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


def branch(name):
    builder = GraphBuilder(name)
    return builder.build_and_reset([builder.create_input(0)])


def conv(**attrs):
    return lambda x, w: ge.Conv2D(x, w, **{"strides": ONES, "pads": NO_PADS, **attrs})


IMAGE, FILTER = zeros(1, 16, 16, 1), zeros(1, 1, 1, 1)
WARNINGS = [
    (lambda x: ge.SplitV(x, [0, 2], 0), [zeros(2)], "size_splits holds 0"),
    (lambda x: ge.If(0.5, [x], 1, branch("a"), branch("b")), [zeros(2)], "GE's compiler truncates to 0"),
    (ge.RealDiv, [zeros(2, dtype=np.float16), zeros(2)], "float16 and float32 are promoted to float32"),
    (lambda x: ge.ConcatV2([x, [0.5]], 0), [zeros(2, dtype=np.int8)], "int8 and float32 are promoted"),
    (lambda x: ge.Exp(x, base=2), [zeros(2, dtype=np.float64)], "have no effect there"),
    (lambda x: ge.Muls(x, value=0.5), [zeros(2, dtype=np.int64)], "a board may truncate"),
    (lambda x: ge.Cast(x, dst_type=DataType.DT_FLOAT8_E5M2), [zeros(2)], "an A2 has no float8_e5m2"),
    (lambda x: ge.Range(3, 0, x.get_owner_builder().create_const(np.int64(1))), [zeros()], "leads away from the limit"),
    (lambda a, b: ge.Range(a, b, 1), [zeros(dtype=np.int32), zeros(dtype=np.int64)], "give float32 there"),
    (lambda x: ge.OneHot(x, 2, 1.0, 0.0, axis=-2), [zeros(2, dtype=np.int32)], "axis=-2 must be -1 or above"),
    (lambda x: ge.Tile(x, [2]), [zeros(2, 2)], "an element for each axis"),
    (lambda x: ge.PadV3(x, [1, 1], mode="circular"), [zeros(2)], 'an A2 has no mode="circular"'),
    (ge.MatMul, [zeros(2, 2)] * 3, "must be one row"),
    (lambda x: ge.MatMulV2(x, x, offset_x=1), [zeros(2, 2, dtype=np.int8)], "offset_x=1 is taken"),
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


@pytest.mark.parametrize(
    ("call", "fed", "expected"),
    [
        (ge.Abs, np.complex64([3 + 4j]), np.float32([5])),
        (lambda x: ge.Range(0, x, 1), np.float64(2), np.float32([0, 1])),
        (lambda x: ge.Range(0, x, 1), np.int32(2), np.int64([0, 1])),
        (lambda x: ge.ClipByValue(x, 2.0, 1.0), np.float32([0, 3]), np.float32([2, 2])),
        (lambda x: ge.BiasAdd(x.set_format(Format.FORMAT_NCHW), [1.0]), zeros(1, 1, 1, 2), zeros(1, 1, 1, 2) + 1),
    ],
)
def test_a_result_has_the_dtype_and_values_that_ge_gives(call, fed, expected):
    np.testing.assert_array_equal(compute(call, np.asarray(fed))[0], expected, strict=True)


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


def test_a_file_may_leave_n_at_its_default():
    graph = graph_of(lambda x: ge.Pack([x, x]), zeros(3))
    (pack,) = (node for node in graph._graph.nodes if node.op_type == "Pack")
    del pack.attrs["N"]
    graph.save_to_air("packed.air")
    loaded = Graph("loaded")
    loaded.load_from_air("packed.air")
    assert run(loaded, zeros(3))[0].shape == (2, 3)
