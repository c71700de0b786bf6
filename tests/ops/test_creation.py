import numpy as np

from ge_builder.es import all as ge
from tests.support.operators import FLOATS, Fixed, case, rows

EVERY = (*FLOATS, np.float64, np.int8, np.int32, np.uint64, np.bool_, np.complex128)
F32 = (np.float32,)
INDEX = (np.int32, np.int64)
CLASSES = np.int32([[0, 3, -1], [2, 4, 1]])


def fed(*numbers):
    return [lambda rng, dtype, number=number: np.array(number, dtype) for number in numbers]


def one_hot(axis):
    return lambda x, depth, on, off: np.stack([np.where(x == k, on, off) for k in range(depth)], axis)


test_rows = rows(
    case(ge.Range, fed(2, 9, 3), np.arange, over=FLOATS + INDEX, static=False),
    case(ge.Range, fed(2, -4, -2), lambda *_: np.array([2, 0, -2, -4]), over=F32 + INDEX, static=False, is_closed=True),
    case(ge.Range, fed(0.5, 900, 0.1), np.arange, over=(np.float32, np.float64), static=False, tolerance=2),
    case(ge.Range, fed(2**60, 2**60 + 3, 1), np.arange, over=[np.int64], static=False),
    case(ge.Range, fed(3, 3, 1), np.arange, over=F32 + INDEX, static=False),
    case(ge.Range, fed(3, 0, 1), np.arange, over=F32 + INDEX, static=False),
    case(ge.Range, [Fixed(0), Fixed(100), Fixed(0.5)], np.arange, over=F32),
    case(ge.Fill, [Fixed([2, 3]), ()], np.full, over=EVERY),
    case(ge.Fill, [np.int32([2, 3]), (1,)], np.full, static=False),
    case(ge.Fill, [Fixed([0, 3]), ()], np.full, over=F32),
    case(ge.Fill, [Fixed([]), ()], lambda _, value: value, over=F32),
    case(ge.OneHot, [CLASSES, Fixed(4), (), ()], one_hot(-1), over=EVERY),
    case(ge.OneHot, [CLASSES, np.int32(5), Fixed(1.0), Fixed(0)], one_hot(1), over=F32, static=False, axis=1),
    case(ge.OneHot, [np.uint8(2), Fixed(3), (), ()], one_hot(0), over=F32, axis=0),
    case(ge.ZerosLike, [(2, 3)], np.zeros_like, over=EVERY),
    case(ge.ZerosLike, [np.float32([np.nan, np.inf])], np.zeros_like, over=F32),
    case(ge.OnesLike, [(2, 3)], np.ones_like, over=EVERY),
    case(ge.OnesLike, [()], np.ones_like, over=F32),
    case(ge.OnesLike, [(0, 2)], np.ones_like, over=F32),
    case(ge.Tril, [(2, 3, 4)], np.tril, over=EVERY),
    case(ge.Tril, [(3, 4)], lambda x: np.tril(x, -1), diagonal=-1),
    case(ge.Triu, [(2, 3, 4)], lambda x: np.triu(x, 2), over=EVERY, diagonal=2),
    case(ge.Triu, [np.full((2, 2), -np.inf, np.float32)], np.triu, over=F32),
    case(ge.Triu, [(0, 3)], np.triu, over=F32),
)
