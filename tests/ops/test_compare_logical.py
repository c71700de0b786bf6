import numpy as np

from ge_builder.es import all as ge
from tests.support.operators import FLOATS, INTEGERS, Fixed, case, rows

PAIR = [(2, 1, 3), (4, 3)]
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1], np.float32)
HUGE = np.array([2**62, 2**62 + 1, -(2**63)])
MAIN = (*FLOATS, np.int8, np.int64, np.bool_)
COMPARISONS = {
    ge.Equal: np.equal,
    ge.NotEqual: np.not_equal,
    ge.Greater: np.greater,
    ge.GreaterEqual: np.greater_equal,
    ge.Less: np.less,
    ge.LessEqual: np.less_equal,
}


def coarse(*shape):
    return lambda rng, dtype: rng.integers(0, 3, shape).astype(dtype)


def mask(*shape):
    return lambda rng, dtype: rng.random(shape) < 0.5


test_comparisons = rows(
    *(case(op, [coarse(5, 1, 3), coarse(4, 3)], f, over=(*MAIN, np.uint64)) for op, f in COMPARISONS.items()),
    *(case(op, [x[:, None], x], f, over=[x.dtype]) for op, f in COMPARISONS.items() for x in (SPECIAL, HUGE)),
    case(ge.Equal, [coarse(9), coarse(9)], np.equal, over=[np.complex64]),
    case(ge.Less, [(9,), Fixed(0.5)], np.less, over=[np.float16, np.int32]),
    case(ge.Less, [(0, 2), ()], np.less, over=[np.float32]),
)

test_logic = rows(
    case(ge.LogicalAnd, PAIR, np.logical_and, over=[np.bool_]),
    case(ge.LogicalOr, [coarse(5, 1), coarse(4)], np.logical_or, over=(*FLOATS, *INTEGERS, np.bool_)),
    case(ge.LogicalNot, [(9,)], np.logical_not, over=[np.bool_]),
    case(ge.LogicalNot, [()], np.logical_not, over=[np.bool_]),
)

test_choices = rows(
    case(ge.SelectV2, [mask(4, 1), (2, 1, 3), ()], np.where, over=(*MAIN, np.uint64, np.complex64)),
    case(ge.SelectV2, [mask(6), SPECIAL, SPECIAL[::-1]], np.where, over=[np.float32]),
    case(ge.SelectV2, [mask(3), (3, 3), Fixed(0)], np.where),
    case(ge.Select, [mask(4, 3), (4, 3), (4, 3)], np.where, over=MAIN),
    case(ge.Select, [mask(), (4, 3), (4, 3)], np.where),
    case(ge.Select, [np.array([True, False, True]), (3, 3), (3, 3)], lambda c, a, b: np.where(c[:, None], a, b)),
    case(ge.MaskedFill, [(2, 4, 3), mask(4, 1), ()], lambda x, m, v: np.where(m, v, x), over=MAIN),
    case(ge.MaskedFill, [(4, 3), mask(4, 3), Fixed(-np.inf)], lambda x, m, v: np.where(m, v, x)),
    case(ge.MaskedFill, [(0, 3), mask(3), Fixed(1)], lambda x, m, v: np.where(m, v, x)),
)
