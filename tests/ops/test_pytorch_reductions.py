"""The operators behind PyTorch's sorting, statistics and norms."""

import numpy as np
import torch

from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.operators import case, rows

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
)
