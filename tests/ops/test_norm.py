import torch
import torch.nn.functional as F

from ge_builder.es import all as ge
from tests.support.operators import case, rows

T = torch.from_numpy

test_rows = rows(
    case(ge.RmsNorm, [(2, 5, 64), (64,)], lambda x, g: F.rms_norm(T(x), g.shape, T(g), 1e-6), output="y"),
)
