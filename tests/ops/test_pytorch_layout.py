"""The operators behind PyTorch's views, slices and indexing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.ir.sizes import evaluated
from tests.support.graphs import compute, graph_of
from tests.support.operators import BF16, Fixed, case, rows

T = torch.from_numpy
F32 = (np.float32,)


def ints(*items):
    return Fixed(np.array(items))


def by_tensors(mask, *indices, over=F32):
    def oracle(x, given):
        given = iter(given)
        return T(x)[tuple(T(next(given)) if bit else slice(None) for bit in mask or [1] * len(indices))]

    return case(ge.IndexByTensor, [(3, 4, 5, 2), list(map(np.array, indices))], oracle, over=over, indices_mask=mask)


def sliced(begin, end, axes, strides, index, **attrs):
    return case(ge.StridedSliceV2, [(4, 5, 6), begin, end, axes, strides], lambda x, *_: x[index], over=F32, **attrs)


def view_copy(dst, *rest):
    return T(dst).as_strided_scatter(T(rest[3]).as_strided((2, 3), (4, 1), 1), (2, 3), (1, 6), 7)


def bag(mode, number, offsets, factors, over=F32, **attrs):
    def oracle(weight, indices, offsets, factors):
        last, padding = attrs.get("include_last_offset", False), attrs.get("padding_idx", -1)
        y, owners, counts, sources = torch.ops.aten._embedding_bag(
            T(weight),
            T(indices),
            T(offsets),
            False,
            number,
            False,
            factors if factors is None else T(factors),
            last,
            padding,
        )
        zeros = np.zeros(len(y))
        return y, owners, zeros if mode == "sum" else counts[: len(y)], sources if mode == "max" else zeros

    inputs = [(6, 3), np.array([1, 3, 5, 1, 0, 3, 2]), np.array(offsets), factors]
    return case(ge.EmbeddingBag, inputs, oracle, over=over, mode=mode, **attrs)


test_rows = rows(
    case(ge.TensorMove, [(3, 4)], lambda x: x, over=(BF16, np.bool_)),
    case(ge.Permute, [(2, 3, 4)], lambda x: T(x).permute(2, 0, 1), over=F32, order=[-1, 0, 1]),
    case(ge.Expand, [(3, 1, 4), ints(2, -1, 5, 1)], lambda x, _: T(x).expand(2, 3, 5, 4), over=(BF16, np.int8)),
    case(ge.Expand, [(3, 1), np.array([-1, 2])], lambda x, _: T(x).expand(3, 2), over=F32, static=False),
    sliced(ints(1, -4), ints(3, 2**62), None, None, np.s_[1:3, -4:]),
    sliced(ints(5, 1), ints(-9, 4), ints(-1, 0), ints(-2, 2), np.s_[1:4:2, :, 5:-9:-2]),
    sliced(Fixed(1), np.array(4), Fixed(1), Fixed(2), np.s_[:, 1:4:2], static=False),
    sliced(ints(2, -1), ints(4, 0), ints(2, 1), None, np.s_[:, -1, :4], begin_mask=4, shrink_axis_mask=2),
    by_tensors([0, 1], [[3, -1], [0, 2]], over=(np.float32, BF16)),
    by_tensors([], [[2], [-3]], [0, 1, 3], over=(np.bool_,)),
    by_tensors([0, 1, 1], [[2], [-3]], [0, 1, 4]),
    by_tensors([0, 1, 0, 1], [[2], [-3]], [0, 1, -1]),
    case(ge.Flatten, [(2, 3, 4)], lambda x: x.reshape(6, 4), over=(np.float32, BF16), axis=-1),
    case(ge.Flatten, [(2, 3)], lambda x: x.reshape(1, 6), over=F32, axis=0),
    case(ge.FlattenV2, [(2, 3, 4, 5)], lambda x: T(x).flatten(1, 2), over=F32, end_axis=-2),
    case(ge.FlattenV2, [()], lambda x: T(x).flatten(), over=F32, axis=0),
    case(ge.ReverseV2, [(2, 3, 4), ints(0, -1)], lambda x, _: T(x).flip(0, -1), over=(BF16, np.bool_)),
    case(
        ge.MirrorPad,
        [(2, 3, 4), ints([0, 0], [2, 1], [0, 3])],
        lambda x, _: F.pad(T(x), (0, 3, 2, 1), "reflect"),
        over=F32,
        mode="REFLECT",
    ),
    case(
        ge.MirrorPad,
        [(2, 3), ints([2, 0], [1, 3])],
        lambda x, pads: np.pad(x, pads, "symmetric"),
        over=F32,
        mode="SYMMETRIC",
    ),
    case(
        ge.AsStrided,
        [(4, 6), ints(3, 2, 4), ints(5, 0, 2), Fixed(3)],
        lambda x, *_: T(x).as_strided((3, 2, 4), (5, 0, 2), 3),
        over=(np.float32, BF16, np.bool_),
    ),
    case(
        ge.ViewCopy,
        [(4, 6), ints(2, 3), ints(1, 6), Fixed(7), (9,), ints(2, 3), ints(4, 1), Fixed(1)],
        view_copy,
        over=(np.float32, np.int8, BF16),
    ),
    case(
        ge.InplaceIndexAdd,
        [(2, 5, 3), np.array([4, 0, 4]), (2, 3, 3), ()],
        lambda var, i, updates, alpha: T(var).index_add(1, T(i), T(updates), alpha=alpha.item()),
        over=(np.float32, np.int32, np.float16),
        axis=-2,
        tolerance=2,
    ),
    case(
        ge.InplaceIndexAdd,
        [(5,), np.array([1, 1]), (2,), None],
        lambda var, i, updates, _: T(var).index_add(0, T(i), T(updates)),
        over=F32,
        axis=0,
    ),
    case(
        ge.Bitcast,
        [(2, 3)],
        lambda x: T(x).view(torch.uint8).reshape(2, 3, 4),
        over=(np.int32,),
        type=DataType.DT_UINT8,
    ),
    case(
        ge.Bitcast, [(2, 8)], lambda x: T(x).view(torch.int64), over=(np.int16,), type=DataType.DT_INT64, keep_dim=True
    ),
    case(ge.Bitcast, [(3, 2)], lambda x: T(x).view(torch.int16)[:, 0], over=(np.int8,), type=DataType.DT_INT16),
    case(ge.Bitcast, [(5,)], lambda x: T(x).view(torch.int8), over=(np.uint8,), type=DataType.DT_INT8),
    case(ge.Bitcast, [(5,)], lambda x: T(x).float().view(torch.int32), over=F32, type=DataType.DT_INT32),
    case(ge.Empty, [Fixed(np.int32([2, 3]))], np.zeros, over=F32, dtype=DataType.DT_FLOAT16, init=True),
    *(
        case(ge.LinSpace, [(), (1,), Fixed(n)], lambda a, b, n: torch.linspace(a.item(), b.item(), int(n)), over=F32)
        for n in (7, 1, 0)
    ),
    case(
        ge.LinSpace,
        [np.int32(-5), np.int32(6), Fixed(5)],
        lambda *_: torch.linspace(-5, 6, 5, dtype=torch.int32),
        over=(np.int32,),
    ),
    bag("sum", 0, [0, 2, 2, 5], (7,), over=(np.float32, np.float16)),
    bag("mean", 1, [0, 2, 2, 5, 7], None, include_last_offset=True, padding_idx=3),
    bag("max", 2, [0, 3, 3, 4], None, padding_idx=1),
    case(
        ge.EmbeddingBag,
        [(6, 3), np.array([[1, 5], [0, 1]]), None, None],
        lambda w, i, *_: F.embedding_bag(T(i), T(w)),
        over=F32,
        output="y",
    ),
)


def test_bitcast_unpacks_int4_with_the_low_bits_first_and_packs_it_again():
    def unpacked_and_packed(x):
        nibbles = ge.Bitcast(x, type=DataType.DT_INT4, keep_dim=True)
        return nibbles, ge.Bitcast(nibbles, type=DataType.DT_INT32, keep_dim=True)

    nibbles, packed = compute(unpacked_and_packed, np.int32([0x7F803210]))
    assert (nibbles.tolist(), packed.tolist()) == ([0, 1, 2, 3, 0, -8, -1, 7], [0x7F803210])


def test_sizes_stay_symbolic_through_a_slice_an_expansion_and_a_count_of_elements():
    x = GraphBuilder().create_input(0, data_type=DataType.DT_FLOAT, shape=[-1, 6])
    half = ge.StridedSliceV2(x, [0, 0], [2**31 - 1, 3])
    wide = ge.Expand(x[:1, :1], ge.Shape(half))
    flat = ge.LinSpace(0.0, 1.0, ge.ReduceProdD(ge.Shape(wide), axes=[0]))
    assert evaluated(flat._type.shape[0], {"input_0.shape[0]": 5}) == 15


def test_a_write_to_a_tensor_move_leaves_its_source():
    def written_and_source(x):
        source = x + 1.0
        return ge.InplaceIndexAdd(ge.TensorMove(source), [0], [5.0], axis=0), source

    np.testing.assert_array_equal(compute(written_and_source, np.float32([1, 2])), [[7, 3], [2, 3]])


def test_a_view_outside_the_storage_is_refused_when_its_strides_are_fed():
    with pytest.raises(OperatorError, match="reaches element 100"):
        compute(lambda x, stride: ge.AsStrided(x, [2], stride, 0), np.zeros(4, np.float32), np.array([100]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ge.Permute(x, order=[0]), "each of the 2 axes"),
        (lambda x: ge.Expand(x, [2, 4]), "does not broadcast"),
        (lambda x: ge.StridedSliceV2(x, [0], [1], [0, 1]), "one axis for each"),
        (lambda x: ge.IndexByTensor(x, [ge.Shape(x, dtype=DataType.DT_INT64)], indices_mask=[0, 0]), "a 1 for each"),
        (lambda x: ge.AsStrided(x, [2, 2], [3, 1], 2), "reaches element 6"),
        (lambda x: ge.AsStrided(x, [2], [-1], 2), "must not be negative"),
        (lambda x: ge.Bitcast(x, type=DataType.DT_DOUBLE), "must have 2 elements"),
        (lambda x: ge.MirrorPad(x, [[0, 0], [1, 1]], mode="reflect"), "'REFLECT'"),
        (lambda x: ge.FlattenV2(x, axis=1, end_axis=0), "must not come after"),
        (lambda x: ge.EmbeddingBag(x, [0, 1], [1]), "must start with 0"),
        (lambda x: ge.InplaceIndexAdd(x, [0, 2], x, axis=0), "out of range"),
    ],
)
def test_mistakes_raise_at_the_call(call, message):
    with pytest.raises(OperatorError, match=message):
        graph_of(call, np.zeros((2, 3), np.float32))
