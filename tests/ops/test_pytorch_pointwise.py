"""The operators behind PyTorch's functions of each element."""

import numpy as np
import torch
import torch.nn.functional as F

from ge_builder.es import all as ge
from tests.support.operators import case, rows, torch_oracle

F32 = (np.float32,)

test_rows = rows(
    case(
        ge.LeakyRelu,
        [(3, 9)],
        torch_oracle(lambda x: F.leaky_relu(x, 0.25)),
        over=(np.float32, np.float64),
        negative_slope=0.25,
    ),
    case(ge.ClipByValueV2, [(3, 9), (9,), ()], torch_oracle(torch.clamp), over=(np.float16, np.int32)),
)
