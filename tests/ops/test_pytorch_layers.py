"""The operators behind PyTorch's linear, normalisation, convolution and pooling layers."""

import numpy as np
import torch

from ge_builder.es import all as ge
from tests.support.operators import Fixed, case, rows

T = torch.from_numpy
F32 = (np.float32,)
BOTH = (np.float32, np.float16)


def layer_norm(x, shape, gamma, beta):
    return torch.native_layer_norm(T(x), shape.tolist(), *(w if w is None else T(w) for w in (gamma, beta)), 1e-5)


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
)
