import numpy as np
import pytest
import torch

from ge_builder.es import all as ge
from ge_builder.graph.types import DataType
from tests.support.graphs import compute
from tests.support.operators import BF16, FLOATS, Fixed, case, rows, torch_oracle

MAIN = (*FLOATS, np.float64, np.int8, np.int32, np.int64)
F32 = (np.float32,)
X = (2, 3, 4)
NONE = Fixed(np.zeros(0, np.int64))
SPECIAL = np.float32([[1, np.nan, np.inf, 2], [-np.inf] * 4, [np.inf, 0, -1, 3], [0, 5, -np.inf, np.nan]])
HUGE = np.array([[2**62 + 1, 2**53 + 1, 3], [2**53 + 3, 2**53 + 2, -(2**62) - 1]])
REDUCTIONS = {ge.ReduceSum: np.sum, ge.ReduceProd: np.prod, ge.ReduceMax: np.max, ge.ReduceMin: np.min}
WITH_MEAN = REDUCTIONS | {ge.ReduceMean: np.mean}


def over_axes(function, **options):
    def oracle(x, axes):
        y = function(x, tuple(np.ravel(axes).tolist()), **options)
        return y.astype(x.dtype) if x.dtype.kind in "iu" else y

    return oracle


def mostly(number):
    return lambda rng, dtype: np.where(rng.random(X) < 0.8, number, 2 - number).astype(dtype)


test_reductions = rows(
    *(
        case(op, [X, Fixed([0, -1])], over_axes(f), over=(*MAIN, np.uint64, np.complex64))
        for op, f in WITH_MEAN.items()
    ),
    *(case(op, [X, Fixed(1)], over_axes(f, keepdims=True), keep_dims=True) for op, f in WITH_MEAN.items()),
    *(case(op, [X, np.int32([2, 0])], over_axes(f), over=F32, static=False) for op, f in WITH_MEAN.items()),
    *(case(op, [X, NONE], lambda x, _: x, over=F32) for op in WITH_MEAN),
    *(case(op, [X, NONE], lambda x, _, f=f: f(x), over=F32, noop_with_empty_axes=False) for op, f in WITH_MEAN.items()),
    *(case(op, [(), Fixed([0])], lambda x, _: x, over=F32) for op in WITH_MEAN),
    *(case(op, [(0, 3), Fixed([1])], over_axes(f), over=F32) for op, f in WITH_MEAN.items()),
    *(case(op, [HUGE, Fixed([1])], over_axes(f), over=[np.int64]) for op, f in REDUCTIONS.items()),
    *(
        case(op, [SPECIAL, Fixed([axis])], torch_oracle(lambda x, axes, f=f: f(x, int(axes))), over=F32)
        for op, f in ((ge.ReduceMax, torch.amax), (ge.ReduceMin, torch.amin), (ge.ReduceSum, torch.sum))
        for axis in (0, 1)
    ),
    *(
        case(op, [(0, 2), Fixed([0])], lambda x, _, of_nothing=of_nothing: np.full(2, of_nothing), over=F32)
        for op, of_nothing in zip(WITH_MEAN, (0, 1, -np.inf, np.inf, np.nan), strict=True)
    ),
    case(ge.ReduceAll, [mostly(2), Fixed([-1])], over_axes(np.all), over=(*FLOATS, np.bool_)),
    case(ge.ReduceAll, [(0, 2), Fixed([0])], over_axes(np.all, keepdims=True), over=[np.bool_], keep_dims=True),
    case(ge.ReduceAny, [mostly(0), Fixed([1])], over_axes(np.any), over=(np.float32, np.bool_)),
    case(ge.ReduceAny, [mostly(0), NONE], lambda x, _: x != 0, over=F32),
)


def top(**options):
    """A stable sort's first k."""

    def oracle(x, k):
        dim = options.get("dim", -1)
        found = torch.sort(x, dim=dim, descending=options.get("largest", True), stable=True)
        return [part.narrow(dim, 0, int(k)) for part in found]

    return torch_oracle(oracle)


argmax = torch_oracle(lambda x, dim: torch.argmax(x, int(dim)))

test_ranking = rows(
    case(ge.ArgMaxV2, [(3, 40), Fixed(-1)], argmax, over=MAIN),
    case(ge.ArgMaxV2, [X, Fixed(0)], argmax, over=F32, dtype=DataType.DT_INT32),
    case(ge.ArgMaxV2, [X, np.int32(1)], argmax, over=F32, static=False),
    case(ge.ArgMaxV2, [SPECIAL, Fixed(1)], argmax, over=F32),
    case(ge.ArgMaxV2, [HUGE, Fixed(1)], argmax, over=[np.int64]),
    case(ge.ArgMaxV2, [(), Fixed(0)], argmax, over=F32),
    case(ge.ArgMaxV2, [(0, 3), Fixed(1)], argmax, over=F32),
    case(ge.TopK, [(3, 40), Fixed(np.int32(5))], top(), over=MAIN),
    case(ge.TopK, [X, Fixed(np.int32(2))], top(dim=1, largest=False), dim=1, largest=False),
    case(ge.TopKV2, [(3, 40), Fixed(40)], top(), over=(*MAIN, np.uint8), indices_dtype=DataType.DT_INT64),
    case(ge.TopKV2, [(40, 3), Fixed(7)], top(dim=0, largest=False), over=MAIN, dim=0, largest=False, sorted=False),
    case(ge.TopKV2, [X, np.int64(2)], top(), over=F32, static=False),
    case(ge.TopKV2, [X, Fixed(0)], top(), over=F32),
    case(ge.TopKV2, [SPECIAL, Fixed(3)], top(), over=F32),
    case(ge.TopKV2, [SPECIAL, Fixed(4)], top(largest=False), over=F32, largest=False),
)


def running(x, axis):
    return np.cumsum(x, int(axis), x.dtype)


def backward(x, axis):
    return np.flip(running(np.flip(x, int(axis)), axis), int(axis))


test_cumsum = rows(
    case(ge.Cumsum, [X, Fixed(-1)], running, over=(*MAIN, np.uint64, np.complex64)),
    case(ge.Cumsum, [X, np.int32(1)], running, over=F32),
    case(ge.Cumsum, [X, Fixed(1)], lambda x, axis: running(x, axis) - x, exclusive=True),
    case(ge.Cumsum, [X, Fixed(1)], backward, reverse=True),
    case(ge.Cumsum, [X, Fixed(0)], lambda x, axis: backward(x, axis) - x, exclusive=True, reverse=True),
    case(ge.Cumsum, [(2, 0), Fixed(1)], running, over=F32, exclusive=True),
    case(ge.Cumsum, [HUGE, Fixed(1)], running, over=[np.int64]),
)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_half_precision_accumulates_in_float32(dtype):
    total, mean, sums = compute(
        lambda x: [ge.ReduceSum(x, [0]), ge.ReduceMean(x, [0]), ge.Cumsum(x, 0)], np.ones((4096, 2), dtype)
    )
    assert total.tolist() == sums[-1].tolist() == [4096, 4096]
    assert mean.tolist() == [1, 1]


def test_index_dtypes_have_their_own_defaults():
    outputs = compute(lambda x: [ge.TopKV2(x, 1).indices, ge.Shape(x), ge.ArgMaxV2(x, 0)], np.ones(3, np.float32))
    assert [y.dtype for y in outputs] == [np.int32, np.int32, np.int64]
