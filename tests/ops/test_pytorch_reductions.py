"""The operators behind PyTorch's sorting, statistics and norms."""

import numpy as np
import pytest
import torch

from ge_builder.error import OperatorError
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.graphs import graph_of
from tests.support.operators import BF16, Fixed, case, rows

T = torch.from_numpy
F32 = (np.float32,)
MIXED = (np.float32, np.float16, np.int64)
ODD = np.array([[1, np.nan, np.inf, np.nan, 1], [2, 0, 2, -np.inf, 0]], np.float32)


test_rows = rows(
    case(ge.Sort, [(3, 40)], lambda x: T(x).sort(stable=True), over=MIXED),
    case(
        ge.Sort,
        [(30, 2)],
        lambda x: T(x).sort(stable=True, dim=0, descending=True),
        over=(np.int8,),
        axis=0,
        descending=True,
        y2_dtype=DataType.DT_INT64,
    ),
    *(case(ge.Sort, [x], lambda x: T(x).sort(stable=True), over=F32) for x in (ODD, (), (2, 0))),
    case(ge.ArgMaxWithValue, [(3, 30, 2)], lambda x: T(x).max(1)[::-1], over=MIXED, dimension=1),
    case(ge.ArgMinWithValue, [(3, 30)], lambda x: T(x).min(-1, True)[::-1], over=MIXED, dimension=-1, keep_dims=True),
    *(case(ge.ArgMaxWithValue, [x], lambda x: T(x).max(-1)[::-1], over=F32, dimension=-1) for x in (ODD, ())),
    case(ge.ArgMinWithValue, [ODD], lambda x: T(x).min(1)[::-1], over=F32, dimension=1),
    case(ge.ArgMin, [(3, 30), Fixed(-1)], lambda x, _: T(x).argmin(-1), over=MIXED),
    case(ge.ArgMin, [ODD, Fixed(1)], lambda x, _: T(x).argmin(1), over=F32),
    case(
        ge.SearchSorted,
        [lambda rng, dtype: np.array([1, 3, 3, 7], dtype), (2, 9), None],
        lambda a, b, _: torch.searchsorted(T(a), T(b)),
        over=(np.float32, np.int32),
    ),
    case(
        ge.SearchSorted,
        [np.int8([[3, 1, 3], [9, 0, 4]]), (2, 19), np.array([[1, 0, 2], [1, 2, 0]])],
        lambda a, b, order: torch.searchsorted(T(a), T(b), right=True, sorter=T(order)),
        over=(np.int8,),
        right=True,
        dtype=DataType.DT_INT32,
    ),
    case(
        ge.ReduceLogSumExp,
        [(3, 4, 5), Fixed([0, -1])],
        lambda x, _: T(x).logsumexp((0, 2), True),
        over=(np.float32, np.float16),
        keep_dims=True,
    ),
    case(
        ge.ReduceLogSumExp,
        [np.float32([[1e4, 1e4], [-np.inf, -np.inf], [np.inf, 0], [1, np.nan]]), Fixed([1])],
        lambda x, _: T(x).logsumexp(1),
        over=F32,
    ),
    case(
        ge.ReduceMeanWithCast,
        [(3, 7), Fixed([1])],
        lambda x, _: x.mean(1),
        over=(np.int32, np.float16, np.bool_),
        dtype=DataType.DT_FLOAT,
    ),
    case(ge.ReduceMeanWithCast, [(3, 7), Fixed([0])], lambda x, _: x.mean(0, keepdims=True), over=F32, keep_dims=True),
    case(ge.ReduceProdD, [(3, 4)], lambda x: x.prod(1), over=(np.float32, np.int32), axes=[1]),
    case(
        ge.SquareSumV1,
        [(3, 4, 5)],
        lambda x: (x * x).sum(1, keepdims=True),
        over=(np.float32, BF16),
        axis=[1],
        keep_dims=True,
    ),
    case(ge.SquareSumV1, [(3, 4)], lambda x: (x * x).sum(), over=F32, axis=[]),
    *(
        case(
            ge.LpNormV2,
            [(3, 4, 5)],
            lambda x, p=p: torch.linalg.vector_norm(T(x), p, (0, 2)),
            over=F32,
            p=p,
            axes=[0, -1],
        )
        for p in (2.0, 0.0, 1.0, -1.5, np.inf, -np.inf)
    ),
    case(ge.LpNormV2, [(3, 4)], lambda x: np.linalg.norm(x, keepdims=True), over=(np.float16,), keepdim=True),
    case(ge.LpNormV2, [(30, 2)], lambda x: np.linalg.norm(x, axis=1).clip(1), over=F32, axes=[1], epsilon=1.0),
    case(ge.ReduceStdV2, [(3, 4, 5)], lambda x: torch.std_mean(T(x)), over=(np.float32, np.float16)),
    case(
        ge.ReduceStdV2,
        [(3, 4, 5)],
        lambda x: torch.std_mean(T(x), 1, correction=2, keepdim=True),
        over=F32,
        dim=[1],
        correction=2,
        keepdim=True,
    ),
    case(
        ge.ReduceStdWithMean, [(3, 5), (3, 5)], lambda x, mean: np.sqrt(((x - mean) ** 2).sum(1) / 4), over=F32, dim=[1]
    ),
    case(
        ge.ReduceStdWithMean,
        [(3, 5), (5,)],
        lambda x, mean: (((x - mean) ** 2).mean(0) + 0.5) ** -0.5,
        over=F32,
        dim=[0],
        unbiased=False,
        invert=True,
        epsilon=0.5,
    ),
)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ge.Sort(x, axis=2), "out of range"),
        (lambda x: ge.ArgMinWithValue(x[:, :0], dimension=1), "no element"),
        (lambda x: ge.SearchSorted(x, x[:1]), "every axis but the last"),
        (lambda x: ge.LpNormV2(x, axes=[1, -1]), "twice"),
        (lambda x: ge.ReduceStdWithMean(x, [1.0, 2.0]), "does not broadcast"),
    ],
)
def test_mistakes_raise_at_the_call(call, message):
    with pytest.raises(OperatorError, match=message):
        graph_of(call, np.zeros((2, 3), np.float32))
