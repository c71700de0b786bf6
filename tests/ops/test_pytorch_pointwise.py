"""The operators behind PyTorch's functions of each element."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError
from ge_builder.es import all as ge
from tests.support.graphs import compute, graph_of
from tests.support.operators import BF16, case, rows, torch_oracle

F32 = (np.float32,)

WIDE = (np.float32, np.float64)


def spread(rng, dtype):
    special = [0, 1, -1, 0.9999, 1e-4, 30, -30, np.inf, -np.inf, np.nan]
    return np.concatenate([rng.uniform(-1, 1, 20), rng.standard_normal(20) * 3, special]).astype(dtype)


def nonzero(rng, dtype):
    return rng.choice([-3, -1, 2, 5], 9).astype(dtype)


def extremes(rng, dtype):
    return np.array([np.iinfo(dtype).min, np.iinfo(dtype).min + 5, 0, 77, np.iinfo(dtype).max], dtype)


def unary(op, oracle, over=F32, **attrs):
    return case(op, [spread], torch_oracle(oracle), over=over, **attrs)


def gated(a, b, approximate):
    return a * F.gelu(b, approximate=approximate), F.gelu(b, approximate=approximate)


test_rows = rows(
    case(
        ge.LeakyRelu,
        [(3, 9)],
        torch_oracle(lambda x: F.leaky_relu(x, 0.25)),
        over=(np.float32, np.float64),
        negative_slope=0.25,
    ),
    case(ge.ClipByValueV2, [(3, 9), (9,), ()], torch_oracle(torch.clamp), over=(np.float16, np.int32)),
    *(
        unary(getattr(ge, name), getattr(torch, name.lower()))
        for name in (
            "Acos",
            "Acosh",
            "Asin",
            "Asinh",
            "Atan",
            "Atanh",
            "Cosh",
            "Sinh",
            "Tan",
            "Ceil",
            "Trunc",
            "Sign",
            "IsInf",
        )
    ),
    *(unary(getattr(ge, name), getattr(torch, name.lower()), WIDE) for name in ("Expm1", "Log1p", "Erfinv")),
    case(ge.Asin, [(5,)], torch_oracle(torch.asin), over=(np.float64, np.complex64)),
    case(ge.Sign, [(20,)], torch_oracle(torch.sgn), over=(np.int8, np.uint8, np.complex64)),
    unary(ge.NanToNum, lambda x: x.nan_to_num(1, 2, -3), nan=1.0, posinf=2.0, neginf=-3.0),
    unary(ge.Elu, F.elu, WIDE),
    unary(ge.Elu, lambda x: torch.ops.aten.elu(x, 1.5, 2, 0.25), alpha=1.5, scale=2.0, input_scale=0.25),
    unary(ge.HardSigmoid, F.hardsigmoid),
    case(ge.HardSigmoid, [(20,)], lambda x: x >= 2, over=(np.int32,), alpha=0.25),
    unary(ge.HardSwish, F.hardswish),
    unary(ge.LogSigmoid, F.logsigmoid),
    unary(ge.Mish, F.mish),
    case(ge.PRelu, [(2, 3, 3), (3,)], torch_oracle(F.prelu), over=(np.float32, np.float16)),
    case(ge.PRelu, [(5,), (1,)], torch_oracle(F.prelu), over=F32),
    case(ge.PRelu, [(2, 3, 4), (1, 3, 1)], torch_oracle(lambda x, w: F.prelu(x, w.ravel())), over=F32),
    case(
        ge.ThresholdV2,
        [(20,), (1,), (1,)],
        torch_oracle(lambda x, a, b: F.threshold(x, a.item(), b.item())),
        over=(np.float16, np.int8),
    ),
    case(ge.ThresholdV2, [(20,), (), None], lambda x, threshold, _: x * (x > threshold), over=F32),
    case(ge.GLU, [(3, 4, 2)], torch_oracle(lambda x: F.glu(x, 1)), over=(np.float32, BF16), dim=1),
    case(ge.GeGluV2, [(3, 8)], torch_oracle(lambda x: gated(*x.chunk(2, -1), "tanh")), over=(np.float32, BF16)),
    case(
        ge.GeGluV2,
        [(4, 3)],
        torch_oracle(lambda x: gated(*x.chunk(2)[::-1], "none")),
        over=F32,
        dim=0,
        approximate=0,
        activate_left=True,
    ),
    case(ge.Mod, [(4, 9), nonzero], torch_oracle(torch.fmod), over=(np.float32, np.int8, np.int64)),
    *(
        case(getattr(ge, f"Bitwise{word}"), [(4, 9), (9,)], oracle, over=(np.int16, np.uint32))
        for word, oracle in (("And", np.bitwise_and), ("Or", np.bitwise_or), ("Xor", np.bitwise_xor))
    ),
    case(ge.Invert, [(9,)], np.invert, over=(np.int64, np.uint8, np.bool_)),
    case(
        ge.RightShift,
        [extremes, lambda rng, dtype: np.array([[0], [1], [7], [99]], dtype)],
        lambda x, y: [np.array([[int(a) >> min(int(b), 8 * x.itemsize - 1) for a in x] for b in y.ravel()])],
        over=(np.int64, np.int8, np.uint32),
    ),
    case(ge.Adds, [(9,)], lambda x: x + 3, over=(BF16, np.int16), value=3.0),
    case(ge.Adds, [np.array([2**60 + 1])], lambda x: x - 2, over=(np.int64,), value=-2.0),
    case(ge.Adds, [(20,)], lambda x: np.trunc(x + 0.5), over=(np.int32,), value=0.5),
    case(ge.Axpy, [(3, 4), (4,)], lambda a, b: a - 0.5 * b, over=(np.float32, np.float16), alpha=-0.5),
    case(ge.Axpy, [(3, 4), (4,)], lambda a, b: np.trunc(a + 1.5 * b), over=(np.int32,), alpha=1.5),
    case(ge.AxpyV2, [(3, 4), (4,), (1,)], lambda a, b, alpha: a + alpha * b, over=(np.float32, np.int8, np.bool_)),
    case(
        ge.Addcmul,
        [(3, 4), (4,), (3, 1), (1,)],
        torch_oracle(lambda a, b, c, v: a.addcmul(b, c, value=v.item())),
        over=(np.float32, BF16, np.int8),
    ),
    case(
        ge.Addcdiv,
        [(3, 9), (3, 1), nonzero, ()],
        torch_oracle(lambda a, b, c, v: a.addcdiv(b, c, value=v.item())),
        over=(np.float32, np.float16),
    ),
    case(ge.Lerp, [(3, 4), (4,), (3, 1)], torch_oracle(torch.lerp), over=(np.float32, BF16)),
)


@pytest.mark.parametrize(
    ("op", "oracle"), [(ge.Expm1, torch.expm1), (ge.Log1p, torch.log1p), (ge.Erfinv, torch.erfinv), (ge.Elu, F.elu)]
)
def test_small_results_keep_their_digits(op, oracle):
    x = -np.logspace(-30, -1, 60, dtype=np.float32)
    np.testing.assert_allclose(compute(op, x)[0], oracle(torch.from_numpy(x).double()), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (ge.GLU, "size 3 is odd"),
        (ge.Invert, "must be an integer"),
        (lambda x: ge.BitwiseOr(x, x), "must be an integer"),
        (lambda x: ge.PRelu(x, [1.0, 2.0]), "one for each channel"),
        (lambda x: ge.Addcmul(x, x, x, x), "exactly one element"),
        (lambda x: ge.Mod(ge.Shape(x), 0), "divided by zero"),
    ],
)
def test_mistakes_raise_at_the_call(call, message):
    with pytest.raises(OperatorError, match=message):
        graph_of(call, np.zeros((2, 3), np.float32))
