"""The operators behind PyTorch's views, slices and indexing."""

import numpy as np
import torch

from ge_builder.es import all as ge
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
)
