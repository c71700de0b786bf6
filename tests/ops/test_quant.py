import numpy as np
import pytest

from ge_builder.error import (
    DTypeError,
    OperatorError,
    OutOfRangeError,
    PortabilityWarning,
    ShapeError,
    UnsupportedError,
)
from ge_builder.es import all as ge
from ge_builder.graph import DataType as DT
from tests.support.graphs import compute, graph_of, run
from tests.support.operators import BF16, Fixed, case, rows
from tests.support.quantised import F32, HALVES, ONE, clipped, dynamic, int4, int8, int32, small, wide


def T(x):
    return x.swapaxes(-1, -2)


TIES = np.array([0.25, 0.75, 1.25, -0.25, -0.75, 100, -100, np.inf], F32)
ENDS = np.array([2, 2, 6], np.int32)

test_rows = rows(
    case(ge.DynamicQuant, [(2, 5, 33)], dynamic),
    case(ge.DynamicQuant, [(4, 16), (16,)], lambda x, s: dynamic(x * s), over=HALVES),
    case(ge.DynamicQuant, [(2, 3, 16), (3, 16), ENDS], lambda x, s, _: dynamic(x * s[[[0, 0, 2], [2, 2, 2]]])),
    case(ge.DynamicQuant, [(4, 16)], lambda x: dynamic(x, 7), over=HALVES, dst_type=DT.DT_INT4),
    case(
        ge.DynamicQuant,
        [np.array([[0, 0], [1, -2]], np.float16)],
        lambda x: ([[0, 0], [64, -127]], [0, 2 / 127]),
        over=ONE,
    ),
    case(ge.DynamicQuant, [(0, 8)], dynamic, over=ONE),
    case(ge.DynamicQuant, [(3, 0)], dynamic, over=ONE),
    case(ge.AscendQuant, [(4, 16)], lambda x: clipped(x * 64 + 3), scale=64.0, offset=3.0),
    case(ge.AscendQuant, [()], lambda x: clipped(x * 64 - 1), over=ONE, scale=8.0, offset=-1.0, sqrt_mode=True),
    case(ge.AscendQuant, [TIES], lambda x: np.array([0, 2, 2, 0, -2, 127, -128, 127]), over=ONE, scale=2.0, offset=0.0),
    *(
        case(
            ge.AscendQuant,
            [(40,)],
            lambda x, how=how: clipped(x * 8, how),
            over=ONE,
            scale=8.0,
            offset=0.0,
            round_mode=mode,
        )
        for mode, how in (("Floor", np.floor), ("Ceil", np.ceil), ("Trunc", np.trunc))
    ),
    case(
        ge.AscendQuant,
        [(40,)],
        lambda x: clipped(x * 8, low=-8, high=7),
        over=ONE,
        scale=8.0,
        offset=0.0,
        dst_type=DT.DT_INT4,
    ),
    case(ge.AscendQuantV2, [(3, 16), (16,), (16,)], lambda x, s, o: clipped(x * s + o)),
    case(
        ge.AscendQuantV2, [(3, 4, 5), (4,)], lambda x, s: clipped(x * s[:, None] ** 2), over=ONE, axis=1, sqrt_mode=True
    ),
    case(
        ge.AscendQuantV2,
        [(3, 4), np.array([90], F32)],
        lambda x, s: clipped(x * s, np.floor),
        over=ONE,
        round_mode="floor",
    ),
    case(ge.AscendQuantV2, [(), np.array([90], F32)], lambda x, s: clipped(x * s[0]), over=ONE),
    case(ge.AscendAntiQuant, [int8(3, 9)], lambda x: (wide(x) + 3) * 0.5, over=ONE, scale=0.5, offset=3.0),
    case(
        ge.AscendAntiQuant,
        [int8(9)],
        lambda x: (wide(x) - 1) / 4,
        over=ONE,
        scale=0.5,
        offset=-1.0,
        sqrt_mode=True,
        dtype=DT.DT_FLOAT16,
    ),
    case(ge.AscendDequant, [int32(3, 8), small(8)], lambda x, s: x * s, over=(np.float16,)),
    case(
        ge.AscendDequant,
        [int32(3, 8), small(1)],
        lambda x, s: np.maximum(x * s * s, 0),
        over=(np.float16,),
        sqrt_mode=True,
        relu_flag=True,
        dtype=DT.DT_FLOAT16,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int8(5, 24), int8(24, 7), small(7)],
        lambda a, b, s: wide(a) @ b * s,
        over=(F32, BF16),
        dtype=DT.DT_BF16,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int8(2, 1, 24, 5), int8(3, 7, 24), small(1), (7,), int32(7), small(5)],
        lambda a, b, s, offset, bias, token: (wide(T(a)) @ T(b) + bias) * s * token[:, None] + offset,
        over=ONE,
        dtype=DT.DT_FLOAT,
        transpose_x1=True,
        transpose_x2=True,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int8(2, 5, 24), int8(24, 7), small(7), None, (2, 1, 7), small(5)],
        lambda a, b, s, _, bias, token: wide(a) @ b * s * token[:, None] + bias,
        over=ONE,
        dtype=DT.DT_FLOAT16,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int8(5, 24), int8(24, 7), small(7), (7,)],
        lambda a, b, s, o: clipped(clipped(wide(a) @ b * s, low=-256, high=255) + np.rint(o)),
        over=ONE,
        dtype=DT.DT_INT8,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int4(5, 24), int4(24, 8), small(8)],
        lambda a, b, s: wide(a) @ wide(b) * s,
        over=ONE,
        dtype=DT.DT_FLOAT,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [np.full((2, 2501), 127, np.int8), np.full((2501, 3), -127, np.int8), Fixed(np.ones(1, F32)), None, int32(3)],
        lambda a, b, s, _, bias: a.astype(np.int64) @ b + bias,
        over=ONE,
        dtype=DT.DT_INT32,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int8(2, 0), int8(0, 3), small(3)],
        lambda *_: np.zeros((2, 3)),
        over=ONE,
        dtype=DT.DT_FLOAT,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(5, 24), int8(24, 7), small(7), (1, 7), None, None, (7,)],
        lambda x, w, s, o, _, __, bias: x @ ((w + o) * s) + bias,
        over=HALVES,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(24, 5), int8(7, 24), small(7, 1)],
        lambda x, w, s: x.T @ (w * s).T,
        over=HALVES,
        transpose_x=True,
        transpose_weight=True,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(5, 20), int8(7, 20), small(7, 3), (7, 3)],
        lambda x, w, s, o: x @ ((w + o.repeat(8, 1)[:, :20]) * s.repeat(8, 1)[:, :20]).T,
        over=HALVES,
        antiquant_group_size=8,
        transpose_weight=True,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(5, 24), int4(24, 8), small(1)],
        lambda x, w, s: x @ (wide(w) * s),
        over=HALVES,
        dtype=DT.DT_FLOAT16,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(5, 24), int8(24, 7), small(7), None, np.array([30], F32), np.array([2], F32)],
        lambda x, w, s, _, scale, offset: clipped(np.rint(x @ (w * s) * scale) + offset),
        over=HALVES,
    ),
)

X, Q = np.ones((4, 8), np.float16), np.ones((4, 4), np.int8)


def test_a_nan_shows_in_its_rows_scale():
    x = X.copy()
    x[1, 3] = np.nan
    _, scale = compute(ge.DynamicQuant, x)
    assert np.isnan(scale).tolist() == [False, True, False, False]


def test_an_8_bit_float_is_the_nearest_one_in_range():
    x = np.array([0.3, 1000, -17.2], F32)
    with pytest.warns(PortabilityWarning, match="an A2 has no float8_e4m3fn"):
        (y,) = compute(lambda x: ge.AscendQuant(x, scale=1.0, offset=0.0, dst_type=DT.DT_FLOAT8_E4M3FN), x)
    assert y.astype(F32).tolist() == [0.3125, 448, -18]


@pytest.mark.parametrize(
    ("call", "arrays", "error", "words"),
    [
        (ge.DynamicQuant, [X, X[0, :3]], ShapeError, r"smooth_scales float16\[3\]"),
        (ge.DynamicQuant, [Q], DTypeError, "floating-point"),
        (lambda x: ge.DynamicQuant(x, dst_type=DT.DT_FLOAT), [X], OperatorError, "dst_type is DT_FLOAT"),
        (lambda x, s: ge.DynamicQuant(x, s, np.int32([1, 3])), [X, X[:2]], OutOfRangeError, "cover 3 rows"),
        (lambda x: ge.AscendQuant(x, scale=1, offset=0, round_mode="Up"), [X], OperatorError, "'Floor'"),
        (ge.AscendQuantV2, [X, X[0, :4]], ShapeError, "along axis -1"),
        (lambda *x: ge.QuantBatchMatmulV3(*x, dtype=1), [Q, Q[:3], F32([1])], ShapeError, r"\(4 and 3\)"),
        (lambda *x: ge.QuantBatchMatmulV3(*x, dtype=1), [Q, Q, F32([1, 2])], ShapeError, "4 columns"),
        (lambda *x: ge.WeightQuantBatchMatmulV2(*x, dtype=2), [X.T, Q, X[0, :1]], OperatorError, "quant_scale"),
    ],
)
def test_mistakes_raise_at_the_call(call, arrays, error, words):
    with pytest.raises(error, match=words):
        graph_of(call, *arrays)


def test_fed_groups_are_checked_when_the_graph_runs():
    with pytest.raises(OutOfRangeError, match=r"(?s)must not decrease.*DynamicQuant_0 at test_quant.py"):
        compute(lambda *x: ge.DynamicQuant(*x), X, X[:3], np.int32([3, 2, 4]))


@pytest.mark.parametrize(
    ("call", "arrays", "words"),
    [
        (lambda *x: ge.QuantBatchMatmulV3(*x, dtype=1, group_size=32), [Q, Q, np.uint64([2])], "group_size"),
        (lambda x: ge.DequantSwigluQuant(ge.ConcatV2([x, x], -1), round_mode="floor").y, [X], "round_mode"),
    ],
)
def test_what_the_source_leaves_out_builds_with_its_shape_and_is_refused_by_name(call, arrays, words):
    graph = graph_of(call, *arrays)
    assert graph._graph.outputs[0].type.shape == arrays[0].shape
    with pytest.raises(UnsupportedError, match=rf"(?s){words}.*_\d at test_quant.py"):
        run(graph, *arrays)


def test_the_other_operators_spelling_of_a_mode_warns():
    with pytest.warns(PortabilityWarning, match="is spelt 'Round'"):
        graph_of(lambda x: ge.AscendQuant(x, scale=1, offset=0, round_mode="round"), X)
