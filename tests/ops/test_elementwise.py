import contextlib

import numpy as np
import pytest
import torch

from ge_builder.error import PortabilityWarning
from ge_builder.es import all as ge
from ge_builder.graph.types import DataType
from tests.support.graphs import compute
from tests.support.operators import BF16, FLOATS, INTEGERS, Fixed, case, random, rows, torch_oracle

REALS = (*FLOATS, np.float64)
COMPLEX = (np.complex64, np.complex128)
INDEX = (np.int32, np.int64)
PAIR = [(2, 1, 3), (4, 3)]
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.1, -2.5, 7], np.float32)
SPECIAL_PAIR = [SPECIAL[:, None], SPECIAL]
F32 = (np.float32,)


def nonzero(rng, dtype):
    x = random(rng, (4, 3), dtype)
    return np.where(x == 0, 3, x).astype(dtype)


def positive(rng, dtype):
    return rng.uniform(0.1, 9, (4, 3)).astype(dtype)


def wrapped(function):
    """Integer arithmetic in Python's integers, then wrapped to the operands' dtype."""

    def oracle(*operands):
        exact = function(*(x.astype(object) for x in operands))
        return (exact % 2**64).astype(np.uint64).astype(operands[0].dtype)

    return oracle


def limits(rng, dtype):
    info = np.iinfo(dtype)
    return np.array([info.min, info.min + 1, info.max, info.max - 1, 7], dtype)[:, None]


def small(*numbers):
    return lambda rng, dtype: np.array(numbers).astype(dtype)


def clipped(x, low, high):
    return np.where(low > high, low, np.clip(x, low, high))


def divided(rounding_mode):
    return torch_oracle(lambda a, b: torch.div(a, b, rounding_mode=rounding_mode))


test_binary = rows(
    case(ge.Add, PAIR, np.add, over=REALS + INTEGERS + COMPLEX + (np.bool_, np.uint64)),
    case(ge.Add, [limits, small(1, -1, 100)], wrapped(np.add), over=INTEGERS),
    case(ge.Sub, PAIR, np.subtract, over=REALS + INTEGERS + COMPLEX + (np.uint16,)),
    case(ge.Sub, PAIR, np.not_equal, over=[np.bool_]),
    case(ge.Mul, PAIR, np.multiply, over=REALS + INTEGERS + COMPLEX + (np.bool_,)),
    case(ge.Mul, [(), (0, 3)], np.multiply),
    case(ge.Mul, [(), ()], np.multiply),
    case(ge.Div, [(2, 1, 3), nonzero], np.divide, over=REALS + COMPLEX),
    case(ge.Div, [(2, 1, 3), nonzero], divided("floor"), over=INTEGERS),
    case(ge.Div, [limits, small(-1, 2, -3)], wrapped(np.floor_divide), over=INTEGERS),
    case(ge.Div, [limits, Fixed(np.int32([-1, 2]))], wrapped(np.floor_divide), over=[np.int32]),
    case(ge.Div, SPECIAL_PAIR, torch_oracle(torch.div), over=F32),
    case(ge.RealDiv, [(2, 1, 3), nonzero], np.divide, over=REALS + COMPLEX),
    case(ge.RealDiv, [(2, 1, 3), nonzero], divided("trunc"), over=INTEGERS),
    case(ge.RealDiv, PAIR, torch_oracle(torch.div), over=[np.bool_]),
    case(ge.FloorDiv, [(2, 1, 3), nonzero], divided("floor"), over=REALS + INTEGERS),
    case(ge.FloorDiv, SPECIAL_PAIR, torch_oracle(lambda a, b: torch.floor(a.float() / b.float())), over=F32),
    case(ge.FloorMod, [(2, 1, 3), nonzero], torch_oracle(torch.remainder), over=REALS + INDEX),
    case(ge.FloorMod, [limits, small(-1, 2, -3)], wrapped(np.remainder), over=INDEX),
    case(ge.FloorMod, SPECIAL_PAIR, torch_oracle(torch.remainder), over=F32),
    case(ge.Pow, [positive, (3,)], np.power, over=REALS + COMPLEX),
    case(
        ge.Pow,
        [lambda rng, dtype: np.arange(-3, 4, dtype=dtype)[:, None], small(-3, -2, 0, 3)],
        torch_oracle(torch.pow),
        over=INDEX,
    ),
    case(ge.Pow, [np.int64([3, -7]), np.int64([39, 21])], wrapped(np.power), over=[np.int64]),
    case(ge.Pow, [(5,), Fixed(3)], np.power, over=[np.int64]),
    case(ge.Pow, SPECIAL_PAIR, torch_oracle(torch.pow), over=F32),
    case(ge.Maximum, PAIR, np.maximum, over=REALS + INTEGERS),
    case(ge.Maximum, SPECIAL_PAIR, torch_oracle(torch.maximum), over=F32),
    case(ge.Minimum, PAIR, np.minimum, over=REALS + INTEGERS),
    case(ge.Minimum, SPECIAL_PAIR, torch_oracle(torch.minimum), over=F32),
    case(ge.ClipByValue, [(4, 3), (), (3,)], clipped, over=REALS + INTEGERS),
    case(ge.ClipByValue, [(4, 3), (), (3,)], clipped, over=[np.complex64]),
    case(ge.ClipByValue, [SPECIAL, Fixed(-1), Fixed(2.0)], np.clip, over=F32),
    case(ge.BiasAdd, [(2, 3, 4), (4,)], np.add, over=FLOATS + INDEX),
    case(ge.BiasAdd, [(2, 3, 4, 3), (3,)], lambda x, b: x + b[:, None, None], data_format="NCHW"),
)

_FUNCTIONS = {ge.Sqrt: torch.sqrt, ge.Rsqrt: torch.rsqrt, ge.Log: torch.log, ge.Reciprocal: torch.reciprocal}
_FUNCTIONS |= {ge.Exp: torch.exp, ge.Sin: torch.sin, ge.Cos: torch.cos, ge.Neg: torch.neg, ge.Square: torch.square}
_REAL_FUNCTIONS = {ge.Abs: torch.abs, ge.Erf: torch.erf, ge.Floor: torch.floor, ge.Round: torch.round}

test_unary = rows(
    *(case(op, [positive], torch_oracle(f), over=REALS) for op, f in _FUNCTIONS.items()),
    *(case(op, [(4, 3)], torch_oracle(f), over=[np.complex64]) for op, f in _FUNCTIONS.items()),
    *(case(op, [(4, 3)], torch_oracle(f), over=REALS) for op, f in _REAL_FUNCTIONS.items()),
    *(
        case(op, [x], torch_oracle(f), over=F32)
        for op, f in (_FUNCTIONS | _REAL_FUNCTIONS).items()
        for x in (SPECIAL, (), (2, 0))
    ),
    case(ge.Neg, [limits], wrapped(np.negative), over=INTEGERS),
    case(ge.Abs, [(9,)], np.abs, over=(*INTEGERS, np.bool_, np.complex64)),
    case(ge.Square, [limits], wrapped(lambda x: x * x), over=INDEX),
    case(ge.Exp, [(9,)], lambda x: 2 ** (0.5 * x - 1), base=2, scale=0.5, shift=-1),
    case(ge.Log, [positive], lambda x: np.log10(2 * x + 1), base=10, scale=2, shift=1),
    case(ge.Log, [(9,)], torch_oracle(torch.log), over=(*INTEGERS, np.bool_)),
    case(ge.Round, [small(0.5, 1.5, 2.5, -0.5, -1.5)], lambda x: np.array([0, 2, 2, 0, -2])),
    case(ge.Round, [(9,)], lambda x: np.round(x, 2), over=(np.float32, np.float64), decimals=2),
    case(ge.Round, [small(25, 35, -149, 4)], lambda x: np.array([20, 40, -150, 0]), over=F32 + INDEX, decimals=-1),
    case(ge.Muls, [(9,)], lambda x: x * 1.5, over=(*FLOATS, np.complex64), value=1.5),
    case(ge.Muls, [(9,)], lambda x: np.trunc(x * 1.5), over=(np.int16, np.int32), value=1.5),
    case(ge.Muls, [small(1, -1, 3, 4)], lambda x: np.array([2, -2, 5, 6]), over=[np.int64], value=1.5),
    case(ge.Muls, [small(10, -10)], lambda x: np.array([7, -7]), over=INDEX, value=0.7),
    case(ge.Muls, [small(2**24 + 1, 5)], lambda x: np.array([3 * 2**24, 15]), over=INDEX, value=3),
    case(ge.Muls, [small(2**30, -(2**30))], lambda x: np.array([2**31 - 1, -(2**31)]), over=[np.int32], value=3),
)

_EVERY = (*REALS, *INTEGERS, np.uint16, np.uint32, np.uint64, np.bool_)


def cast(x, dtype, expected, over):
    return case(ge.Cast, [x], expected, over=over, dst_type=dtype)


test_cast = rows(
    cast((9,), DataType.DT_FLOAT, lambda x: x.astype(float), _EVERY),
    cast((9,), DataType.DT_BF16, lambda x: x.astype(float), _EVERY),
    cast((9,), DataType.DT_BOOL, lambda x: x != 0, _EVERY + COMPLEX),
    cast((9,), DataType.DT_COMPLEX64, lambda x: x, (np.float16, np.int8, np.complex128)),
    cast((9,), DataType.DT_DOUBLE, np.real, COMPLEX),
    cast(small(1.9, -1.9, 0.5, 100), DataType.DT_INT8, np.trunc, REALS),
    cast(limits, DataType.DT_UINT8, lambda x: x.astype(object) % 256, (np.int8, np.int32, np.int64, np.uint64)),
    cast(SPECIAL, DataType.DT_BOOL, lambda x: x != 0, F32),
    cast(
        small(np.nan, np.inf, -np.inf, 2.0**31),
        DataType.DT_INT32,
        lambda x: np.array([0, 2**31 - 1, -(2**31), 2**31 - 1]),
        REALS[::2],
    ),
    cast(small(1e19, -1e19), DataType.DT_INT64, lambda x: np.array([2**63 - 1, -(2**63)]), F32),
    cast(small(300, -129), DataType.DT_INT8, lambda x: np.array([44, 127]), [np.float16]),
    cast(small(np.inf, -np.inf), DataType.DT_INT16, lambda x: np.array([32767, -32768]), [np.float16]),
)


@pytest.mark.parametrize(
    ("narrow", "dtype"), [(torch.float16, DataType.DT_FLOAT16), (torch.bfloat16, DataType.DT_BF16)]
)
@pytest.mark.parametrize(
    "between",
    [
        lambda x: x,
        lambda x: ge.Reshape(x, [-1, 8]),
        lambda x: ge.Identity(ge.Transpose(ge.Reshape(x, [1, -1]), [1, 0])),
        lambda x: ge.Tile(x, [1]),
        lambda x: ge.Pad(x, [[0, 0]]),
        lambda x: ge.ConcatV2(ge.SplitV(x, [3, -1], 0, num_split=2), 0),
        lambda x: ge.SelectV2(ge.Equal(x, x), x, x),
        lambda x: -(-x),  # noqa: B002
    ],
)
def test_a_cast_to_half_precision_rounds_whatever_follows(rng, narrow, dtype, between):
    x = random(rng, (64,), np.float32)
    (y,) = compute(lambda x: ge.Cast(between(ge.Cast(x, dst_type=dtype)), dst_type=DataType.DT_FLOAT), x)
    np.testing.assert_array_equal(y.ravel(), torch.from_numpy(x).to(narrow).float())


@pytest.mark.parametrize(("dtype", "narrow"), [(np.float16, torch.float16), (BF16, torch.bfloat16)])
def test_each_operator_rounds_its_half_precision_result(rng, dtype, narrow):
    x = random(rng, (256,), dtype)
    (y,) = compute(lambda x: (x * x + x) * x - x, x)
    t = torch.from_numpy(x.astype(np.float32)).to(narrow)
    np.testing.assert_array_equal(y.astype(np.float32), ((t * t + t) * t - t).float())


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        (np.float32, np.int64, np.float32),
        (np.float16, np.int64, np.float16),
        (np.float16, BF16, np.float32),
        (np.int8, np.uint8, np.int16),
        (np.float16, np.float32, np.float32),
        (np.bool_, np.int32, np.int32),
        (np.float64, np.complex64, np.complex128),
    ],
)
def test_mixed_dtypes_promote_by_dtype_alone(first, second, common):
    (y,) = compute(ge.Add, np.ones(2, first), np.array(3, second))
    assert y.dtype == common
    assert y.tolist() == [4, 4]
    with pytest.warns(PortabilityWarning, match="are promoted") if common != first else contextlib.nullcontext():
        (y,) = compute(ge.Sub, np.ones(2, first), np.array(3, second))
    assert y.dtype == common
    assert y.tolist() == [-2, -2]
