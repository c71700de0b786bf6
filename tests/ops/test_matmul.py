import ml_dtypes
import numpy as np
import pytest

from ge_builder.error import DTypeError, PortabilityWarning, ShapeError, UnsupportedError
from ge_builder.es import all as ge
from tests.support.graphs import compute, graph_of, run
from tests.support.operators import FLOATS, case, random, rows

NUMBERS = (*FLOATS, np.float64, np.int32)


def full_range(*shape):
    return lambda rng, _: rng.integers(-128, 128, shape).astype(np.int8)


test_rows = rows(
    case(ge.MatMul, [(3, 5), (5, 4)], np.matmul, over=(*NUMBERS, np.complex64)),
    case(ge.MatMul, [(5, 3), (5, 4), (4,)], lambda a, b, c: a.T @ b + c, over=NUMBERS, transpose_x1=True),
    case(ge.MatMul, [(1, 5), (4, 5)], lambda a, b: a @ b.T, over=NUMBERS, transpose_x2=True),
    case(ge.MatMul, [(3, 0), (0, 4), (4,)], lambda a, b, c: a @ b + c),
    case(ge.MatMul, [(1, 4096), (4096, 2)], np.matmul, over=(np.float16,)),
    case(ge.MatMulV2, [(5, 3), (4, 5), (4,)], lambda a, b, c: a.T @ b.T + c, transpose_x1=True, transpose_x2=True),
    case(
        ge.MatMulV2,
        [full_range(3, 2000), full_range(2000, 4), (4,)],
        lambda a, b, c: a.astype(np.int64) @ b + c,
        over=(np.int32,),
    ),
    case(
        ge.MatMulV2,
        [np.full((2, 3), -8, ml_dtypes.int4), np.full((3, 2), 7, ml_dtypes.int4)],
        lambda a, b: a.astype(int) @ b.astype(int),
        over=(np.int32,),
    ),
    case(ge.BatchMatMul, [(2, 1, 3, 5), (4, 5, 2)], np.matmul, over=NUMBERS),
    case(ge.BatchMatMul, [(2, 3, 5), (4, 5)], lambda a, b: a @ b.T, over=NUMBERS, adj_x2=True),
    case(ge.BatchMatMul, [(5, 3), (2, 4, 5)], lambda a, b: a.T @ b.mT, adj_x1=True, adj_x2=True),
    case(ge.BatchMatMul, [(0, 3, 5), (1, 5, 2)], np.matmul),
    case(ge.BatchMatMul, [lambda rng, _: random(rng, (2, 3, 5), np.int8), (2, 5, 4)], np.matmul),
    case(ge.BatchMatMulV2, [(2, 5, 3), (2, 5, 4), (4,)], lambda a, b, c: a.mT @ b + c, over=NUMBERS, adj_x1=True),
    case(
        ge.BatchMatMulV2,
        [full_range(2, 3, 9), full_range(2, 4, 9)],
        lambda a, b: a.astype(np.int64) @ b.mT,
        over=(np.int32,),
        adj_x2=True,
    ),
)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (ge.MatMul, [(8, 64), (32, 16)], r"disagree on the inner axis \(64 and 32\)"),
        (ge.MatMul, [(2, 3, 4), (4, 5)], "use BatchMatMul"),
        (ge.MatMul, [(3, 4), (4, 5), (3,)], "one element for each column"),
        (ge.BatchMatMul, [(4,), (4, 5)], "at least 2 dimensions"),
        (ge.BatchMatMul, [(2, 3, 4), (3, 4, 5)], "don't broadcast"),
    ],
)
def test_wrong_shapes_raise_at_the_call(op, shapes, message):
    with pytest.raises(ShapeError, match=message):
        graph_of(op, *(np.zeros(shape, np.float32) for shape in shapes))


def test_an_integer_product_takes_no_float_bias():
    x = np.zeros((2, 2), np.int8)
    with pytest.raises(DTypeError, match="bias float32"):
        graph_of(ge.MatMulV2, x, x, np.zeros(2, np.float32))


def test_int8_times_float16_is_float16_with_one_warning():
    with pytest.warns(PortabilityWarning, match="x1 is int8") as caught:
        (y,) = compute(ge.BatchMatMul, np.ones((1, 2, 3), np.int8), np.ones((1, 3, 2), np.float16))
    assert (len(caught), y.dtype) == (1, np.float16)


def test_offset_w_builds_but_does_not_run():
    x, offset = np.ones((4, 4), np.float32), np.ones(4, np.int8)
    graph = graph_of(lambda x, offset: ge.MatMulV2(x, x, None, offset), x, offset)
    with pytest.raises(UnsupportedError, match="offset_w"):
        run(graph, x, offset)
