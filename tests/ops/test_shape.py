import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as strategies

from ge_builder.error import UnsupportedError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph.types import DataType
from tests.support.graphs import compute, input_like, run
from tests.support.operators import FLOATS, Fixed, case, random, rows, torch_oracle

MOVED = (*FLOATS, np.int8, np.uint16, np.int64, np.uint64, np.bool_, np.complex64)
F32 = (np.float32,)
X = (2, 3, 4)


def reshaped(*shape):
    return lambda x, *_: x.reshape(shape)


def ints(*numbers):
    return np.array(numbers, np.int64)


test_views = rows(
    case(ge.Shape, [X], lambda x: np.array(x.shape), over=MOVED),
    case(ge.Shape, [(0, 2)], lambda x: np.array(x.shape), over=F32, dtype=DataType.DT_INT64),
    case(ge.Shape, [()], lambda x: ints(), over=F32),
    case(ge.Reshape, [X, Fixed([4, -1])], reshaped(4, 6), over=MOVED),
    case(ge.Reshape, [X, np.int32([0, -1, 2])], reshaped(2, 6, 2), static=False),
    case(ge.Reshape, [X, Fixed([0, 0, 2, 2])], reshaped(2, 3, 2, 2), over=F32),
    case(ge.Reshape, [(3, 0), Fixed([0, 5, 0])], reshaped(0, 5, 0), over=F32),
    case(ge.Reshape, [(0, 2, 3), Fixed([0, -1])], reshaped(0, 6), over=F32),
    case(ge.Reshape, [(0, 6), Fixed([-1, 2])], reshaped(0, 2), over=F32),
    case(ge.Reshape, [(1, 1), Fixed([])], reshaped(), over=F32),
    case(ge.Reshape, [(), Fixed([1, -1])], reshaped(1, 1), over=F32),
    case(ge.Reshape, [X, Fixed([-1])], reshaped(2, 12), over=F32, axis=1),
    case(ge.Reshape, [X, Fixed([0, 1])], reshaped(2, 3, 1, 4), over=F32, axis=1, num_axes=1),
    case(ge.Reshape, [X, Fixed([1])], reshaped(2, 3, 4, 1), over=F32, axis=-1, num_axes=0),
    case(ge.Squeeze, [(1, 3, 1)], np.squeeze),
    case(ge.Squeeze, [(1, 3, 1)], reshaped(1, 3), axis=[-1]),
    case(ge.Unsqueeze, [(2, 3)], reshaped(1, 2, 3, 1), axes=[-1, 0]),
    case(ge.Unsqueeze, [()], reshaped(), over=F32),
    case(ge.ExpandDims, [(2, 3), Fixed(-2)], reshaped(2, 1, 3)),
    case(ge.ExpandDims, [(2, 3), np.int32(2)], reshaped(2, 3, 1), over=F32, static=False),
    case(ge.Transpose, [X, Fixed([2, 0, -2])], np.transpose, over=MOVED),
    case(ge.Transpose, [X, np.int32([1, 2, 0])], np.transpose, over=F32, static=False),
    case(ge.Transpose, [(), Fixed([])], reshaped(), over=F32),
)


def strided(index, begin, end, strides, over=F32, **masks):
    return [
        *case(
            ge.StridedSlice, [X, Fixed(begin), Fixed(end), Fixed(strides)], lambda x, *_: x[index], over=over, **masks
        ),
        *case(
            ge.StridedSlice,
            [X, ints(*begin), ints(*end), Fixed(strides)],
            lambda x, *_: x[index],
            over=F32,
            static=False,
            **masks,
        ),
    ]


test_slices = rows(
    case(ge.Slice, [X, Fixed([1, 0, 1]), Fixed([1, -1, 2])], lambda x, *_: x[1:, :, 1:3], over=MOVED),
    case(ge.Slice, [X, ints(0, 1, 1), ints(2, -1, 2)], lambda x, *_: x[:, 1:, 1:3], static=False),
    case(ge.Slice, [X, Fixed([0, 3, 0]), Fixed([2, 0, 4])], lambda x, *_: x[:, 3:], over=F32),
    strided(np.s_[1:9, -1:0:-2], [1, -1], [9, 0], [1, -2], over=MOVED),
    strided(np.s_[:1, 1:], [1, 1], [1, 0], [1, 1], begin_mask=1, end_mask=2),
    strided(np.s_[..., -1], [5, -1], [5, 0], [1, 1], ellipsis_mask=1, shrink_axis_mask=2),
    strided(np.s_[None, 1, :2], [7, 1, 0], [0, 0, 2], [1, 1, 1], new_axis_mask=1, shrink_axis_mask=3),
    strided(np.s_[:, -9::-1], [0, -9], [2, 0], [1, -1], end_mask=2),
    case(ge.StridedSlice, [X, ints(1), ints(-9), ints(-1)], lambda x, *_: x[::-1], over=F32, static=False),
)

test_joins = rows(
    case(ge.Concat, [Fixed(1), [(2, 1), (2, 3)]], lambda axis, x: np.concatenate(x, 1), over=MOVED),
    case(ge.ConcatV2, [[(2, 3), (2, 0), (2, 1)], Fixed(-1)], lambda x, axis: np.concatenate(x, 1), N=3),
    case(ge.ConcatV2, [[(2, 3), (1, 3)], np.int32(0)], lambda x, axis: np.concatenate(x), static=False),
    case(
        ge.ConcatV2, [[(2,), Fixed([1, 2])], Fixed(0)], lambda x, axis: np.concatenate(x), over=(np.float16, np.int32)
    ),
    case(ge.Pack, [[(2, 3)] * 4], lambda x: np.stack(x, -2), over=MOVED, axis=-2),
    case(ge.Pack, [[(), ()]], np.stack),
    case(ge.Split, [Fixed(-1), X], lambda axis, x: np.split(x, 2, -1), over=MOVED, num_split=2),
    case(ge.Split, [np.int32(1), X], lambda axis, x: np.split(x, 3, 1), over=F32, static=False, num_split=3),
    case(ge.Split, [Fixed(0), (0, 2)], lambda axis, x: [x, x], over=F32, num_split=2),
    case(ge.SplitV, [X, Fixed([1, -1, 1]), Fixed(2)], lambda x, *_: np.split(x, [1, 3], 2), over=MOVED, num_split=3),
    case(ge.SplitV, [X, Fixed([0, 3]), Fixed(1)], lambda x, *_: np.split(x, [0], 1), over=F32, num_split=2),
    case(ge.SplitV, [X, ints(-1, 1), Fixed(1)], lambda x, *_: np.split(x, [2], 1), static=False, num_split=2),
    case(ge.Unpack, [X], lambda x: list(x.swapaxes(0, 1)), over=MOVED, num=3, axis=1),
    case(ge.Unpack, [(2,)], list, num=2),
)

PADDINGS = [[0, 1], [2, 0], [1, 3]]
MODES = {"reflect": "reflect", "symmetric": "symmetric", "edge": "edge", "circular": "wrap"}

test_growing = rows(
    case(ge.BroadcastTo, [(3, 1), Fixed([2, 3, 4])], np.broadcast_to, over=MOVED),
    case(ge.BroadcastTo, [(), np.int32([2, 3])], np.broadcast_to, static=False),
    case(ge.BroadcastTo, [(1,), Fixed([2, 0])], np.broadcast_to, over=F32),
    case(ge.Tile, [(2, 3), Fixed([2, 3])], np.tile, over=MOVED),
    case(ge.Tile, [(2, 3), Fixed([2])], np.tile, over=F32),
    case(ge.Tile, [(3,), np.int32([2, 2])], np.tile, over=F32, static=False),
    case(ge.Tile, [(2, 3), Fixed([0, 1])], np.tile, over=F32),
    case(ge.Pad, [X, Fixed(PADDINGS)], np.pad, over=MOVED),
    case(ge.Pad, [X, np.int32(PADDINGS)], np.pad, over=F32, static=False),
    case(ge.Pad, [(0, 2), Fixed([[1, 1], [0, 1]])], np.pad, over=F32),
    case(ge.PadV3, [X, Fixed(PADDINGS), ()], lambda x, p, v: np.pad(x, p, constant_values=v), over=MOVED),
    case(ge.PadV3, [X, Fixed([0, 2, 1, 1, 0, 3])], lambda x, _: np.pad(x, PADDINGS), paddings_contiguous=False),
    case(
        ge.PadV3,
        [(3, 4), Fixed([1, -2, -1, 2]), Fixed(0.5)],
        torch_oracle(lambda x, *_: F.pad(x, (-1, 2, 1, -2), value=0.5)),
    ),
    *(
        case(ge.PadV3, [X, Fixed(np.ravel(PADDINGS))], lambda x, _, like=like: np.pad(x, PADDINGS, like), mode=mode)
        for mode, like in MODES.items()
    ),
)


def to_nz(x):
    x = np.atleast_2d(x)
    c0 = 32 if x.dtype.itemsize == 1 else 16
    y = np.zeros((*x.shape[:-2], -(-x.shape[-1] // c0), -(-x.shape[-2] // 16), 16, c0), x.dtype)
    for m, n in np.ndindex(x.shape[-2:]):
        y[..., n // c0, m // 16, m % 16, n % c0] = x[..., m, n]
    return y


def to_nc1hwc0(x):
    y = np.zeros((x.shape[0], -(-x.shape[1] // 16), *x.shape[2:], 16))
    for c in range(x.shape[1]):
        y[:, c // 16, :, :, c % 16] = x[:, c]
    return y


def formats(source, target):
    return {"src_format": source, "dst_format": target}


PACK, UNPACK = formats("ND", "FRACTAL_NZ"), formats("FRACTAL_NZ", "ND")

test_trans_data = rows(
    case(ge.TransData, [(2, 18, 35)], to_nz, over=(*FLOATS, np.int8, np.int32), **PACK),
    case(ge.TransData, [(20,)], to_nz, **PACK),
    case(ge.TransData, [(3, 2, 16, 16)], lambda x: np.hstack(x.reshape(3, 32, 16)), **UNPACK),
    case(ge.TransData, [(3, 5)], lambda x: x, over=F32, **UNPACK),
    case(ge.TransData, [(2, 3, 4, 5)], lambda x: x.transpose(0, 2, 3, 1), **formats("NCHW", "NHWC")),
    case(ge.TransData, [(2, 19, 2, 3)], to_nc1hwc0, **formats("NCHW", "NC1HWC0")),
    case(ge.TransData, [(2, 2, 3, 19)], lambda x: to_nc1hwc0(x.transpose(0, 3, 1, 2)), **formats("NHWC", "NC1HWC0")),
)


@pytest.mark.parametrize("shape", [(2, 18, 35), (20,), (16, 32)])
def test_the_way_back_from_nz_drops_the_padding(rng, shape):
    x = random(rng, shape, np.float16)
    (seen_through,) = compute(lambda x: ge.TransData(-ge.TransData(x, **PACK), **UNPACK), x)
    (declared,) = compute(lambda nz: ge.TransData(nz, **UNPACK).set_shape(shape), to_nz(x))
    np.testing.assert_array_equal(seen_through, -x, strict=True)
    np.testing.assert_array_equal(declared, x, strict=True)


def test_the_way_back_from_nz_takes_an_open_batch_but_refuses_open_rows(rng):
    x = random(rng, (2, 18, 35), np.float16)

    def round_trip(shape):
        builder = GraphBuilder()
        packed = ge.TransData(input_like(builder, 0, x, shape=shape), **PACK)
        return run(builder.build_and_reset([ge.TransData(packed, **UNPACK)]), x)[0]

    np.testing.assert_array_equal(round_trip([-1, 18, 35]), x, strict=True)
    with pytest.raises(UnsupportedError, match="the padding to drop is known only at run time"):
        round_trip([2, -1, 35])


def test_the_way_back_from_nc1hwc0_drops_the_padding(rng):
    x = random(rng, (2, 19, 2, 3), np.float32)
    (y,) = compute(
        lambda x: ge.TransData(ge.TransData(x, **formats("NCHW", "NC1HWC0")), **formats("NC1HWC0", "NHWC")), x
    )
    np.testing.assert_array_equal(y, x.transpose(0, 2, 3, 1), strict=True)


def test_another_layout_builds_and_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="NCHW to C1HWNCoC0"):
        compute(lambda x: ge.TransData(x, **formats("NCHW", "C1HWNCoC0")), np.ones((1, 1, 1, 1), np.float32))


def test_a_zero_is_literal_for_a_tensor_that_its_data_makes_empty():
    x, size = np.ones((3, 2), np.float16), np.array([3, 0])
    (y,) = compute(lambda x, size: ge.Reshape(ge.Slice(x, [0, 0], size), [0, 0]), x, size)
    assert y.shape == (0, 0)


def test_allowzero_makes_a_zero_literal():
    builder = GraphBuilder()
    y = ge.Reshape(builder.create_input(0), [0, -1])
    builder.set_node_attr_int64(y, "allowzero", 1)
    with pytest.raises(ValueError, match="don't fill shape"):
        run(builder.build_and_reset([y]), np.ones((2, 3), np.float32))


_BOUNDS = st.none() | st.integers(-7, 7)
_ITEMS = st.builds(slice, _BOUNDS, _BOUNDS, st.sampled_from([None, 1, 2, 5, -1, -2])) | st.integers(-4, 3)


@settings(max_examples=250)
@given(
    strategies.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4),
    st.lists(_ITEMS | st.sampled_from([None, ...]), max_size=4).map(tuple),
    st.booleans(),
)
def test_indexing_a_tensor_is_numpy_s(shape, index, open_sizes):
    x, builder = np.arange(np.prod(shape), dtype=np.float32).reshape(shape), GraphBuilder()
    holder = input_like(builder, 0, x, shape=[-1] * x.ndim if open_sizes else shape)
    try:
        expected = x[index]
    except IndexError:
        with pytest.raises(ValueError, match="StridedSlice"):
            run(builder.build_and_reset([holder[index]]), x)
        return
    y = holder[index]
    np.testing.assert_array_equal(run(builder.build_and_reset([y]), x)[0], expected, strict=True)
    assert open_sizes or y.shape == expected.shape
