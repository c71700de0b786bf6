import numpy as np

from ge_builder.es import all as ge
from tests.support.operators import FLOATS, INTEGERS, case, rows

test_rows = rows(
    case(ge.Add, [(2, 1, 3), (4, 3)], np.add, over=FLOATS + INTEGERS),
    case(ge.Mul, [(), (0, 3)], np.multiply, over=FLOATS + INTEGERS),
)
