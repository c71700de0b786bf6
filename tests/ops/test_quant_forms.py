"""Packed scales, blocks, 8-bit floats, and the quantising operators for serving."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError, PortabilityWarning, ShapeError
from ge_builder.es import all as ge
from ge_builder.graph import DataType as DT
from tests.support.graphs import compute, graph_of
from tests.support.operators import BF16, case, rows
from tests.support.quantised import F32, HALVES, ONE, clipped, dynamic, int4, int8, int32, packed, small, steps, wide

T, E4M3 = torch.from_numpy, ml_dtypes.float8_e4m3fn
SCALE, OFFSET = steps(8), np.arange(-4, 4) * 9
NIBBLES = np.random.default_rng(0).integers(-8, 8, (16, 16))
WORDS = (NIBBLES.reshape(16, 2, 8) % 16 * 16 ** np.arange(8)).sum(-1).astype(np.uint32).view(np.int32)


def float8(*shape):
    return lambda rng, _: rng.standard_normal(shape).astype(E4M3)


def asymmetric(t, axis, span=255, peak=127):
    t = t.astype(F32)
    scale = (t.max(axis, keepdims=True) - t.min(axis, keepdims=True)) / F32(span)
    offset = peak - t.max(axis, keepdims=True) / scale
    return np.rint(t / scale + offset), *(x.squeeze(axis) if axis else x.reshape(1) for x in (scale, offset))


def oss(gate, value, limit=7.0, alpha=1.702, bias=1.0):
    gate, value = T(gate).clamp(max=limit), T(value).clamp(-limit, limit)
    return (gate * torch.sigmoid(alpha * gate) * (value + bias)).numpy()


def silu(x):
    return F.silu(T(x)).numpy()


def torch_quantised(low, high, axis):
    def oracle(x, scales, zero_points):
        scales = T(scales).float()
        real = torch.fake_quantize_per_channel_affine(T(x).float(), scales, T(zero_points), axis, low, high)
        return ((real.movedim(axis, -1) / scales).round() + T(zero_points)).movedim(-1, axis).numpy()

    return oracle


def large(*shape):
    return lambda rng, dtype: (6 * rng.standard_normal(shape)).astype(dtype)


def grouped_swiglu(x, weight_scale, activation_scale, _, smooth, __, ___, groups=(0, 0, 2, 2, 2)):
    t = x[:5] * weight_scale[list(groups)] * activation_scale[:5]
    return dynamic(np.pad(silu(t[:, :4]) * t[:, 4:] * smooth[list(groups)], ((0, 1), (0, 0))))


test_rows = rows(
    case(
        ge.TransQuantParamV2,
        [F32([0.5, -2, 1 + 2**-11]), F32([1.5, -300, -1])],
        lambda *_: np.uint64([0x4040_3F00_0000, 0x6000_C000_0000, 0x7FE0_3F80_0000]),
        over=ONE,
    ),
    case(
        ge.TransQuantParamV2,
        [F32([[1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-20, 2 - 2**-12, 1e-40]])],
        lambda *_: packed([[1, 1 + 2**-9, 1 + 2**-10, 2, 0]]),
        over=ONE,
        round_mode=1,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int8(5, 24), int8(24, 8), packed(SCALE) + np.uint64(0x1FFF), None, int32(8)],
        lambda a, b, _, __, bias: (wide(a) @ b + bias) * SCALE,
        over=ONE,
        dtype=DT.DT_FLOAT16,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int8(5, 24), int8(24, 8), packed(SCALE, OFFSET).astype(np.int64)],
        lambda a, b, _: clipped(clipped(wide(a) @ b * SCALE, low=-256, high=255) + OFFSET),
        over=ONE,
        dtype=DT.DT_INT8,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [int8(5, 24), int8(24, 8), small(8), None, int32(8)],
        lambda a, b, _, __, bias: a.astype(np.int64) @ b + bias,
        over=ONE,
        dtype=DT.DT_INT32,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [float8(4, 6), float8(6, 8), packed(SCALE * 256), None, (8,)],
        lambda a, b, _, __, bias: (a @ b + bias) * SCALE * 256,
        over=ONE,
        dtype=DT.DT_FLOAT,
    ),
    case(
        ge.QuantBatchMatmulV3,
        [float8(3, 10), float8(6, 10), (2, 3), None, None, (3, 3)],
        lambda a, b, s, _, __, t: (a * t.repeat(4, 1)[:, :10]) @ (b * np.kron(s, np.ones((4, 4)))[:6, :10]).T,
        over=ONE,
        dtype=DT.DT_FLOAT,
        transpose_x2=True,
        group_size=1 << 32 | 4 << 16 | 4,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(5, 16), WORDS, small(2, 16), (0,), None, None, (16,)],
        lambda x, _, s, *rest: x @ (NIBBLES * s.repeat(8, 0)) + rest[-1],
        over=HALVES,
        antiquant_group_size=8,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(5, 16), WORDS, small(16), (16,)],
        lambda x, _, s, o: x @ ((NIBBLES.T + o) * s),
        over=HALVES[:1],
        transpose_weight=True,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(5, 16), int8(16, 8), small(4, 8), (4, 8)],
        lambda x, w, s, o: x @ ((w + o.repeat(4, 0)) * s.repeat(4, 0)),
        over=HALVES[:1],
        antiquant_group_size=4,
    ),
    case(
        ge.WeightQuantBatchMatmulV2,
        [(5, 24), int8(8, 24), packed(SCALE), OFFSET.astype(np.int32), packed([4], [-3])],
        lambda x, w, *_: clipped(np.rint(x @ (w.T + OFFSET) * SCALE * 4) - 3),
        over=HALVES[:1],
        transpose_weight=True,
    ),
    case(ge.AscendDequant, [int32(3, 8), packed(SCALE)], lambda x, _: x * SCALE, over=ONE),
    case(ge.AscendAntiQuantV2, [int8(3, 8), small(8), (8,)], lambda x, s, o: (x + o) * s, over=(F32, BF16)),
    case(ge.AscendAntiQuantV2, [int4(4, 8), (4,)], lambda x, s: wide(x) * s[:, None] ** 2, over=ONE, sqrt_mode=True),
    case(ge.AscendAntiQuantV2, [int8(2, 3, 4), (1, 3, 1)], lambda x, s: x * s, over=ONE, dst_type=DT.DT_BF16),
    case(
        ge.Quantize,
        [(3, 8, 2), SCALE.astype(F32), OFFSET.astype(np.int32)],
        torch_quantised(-128, 127, 1),
        over=ONE,
        dtype="torch.qint8",
    ),
    case(
        ge.Quantize,
        [(8, 3), SCALE.astype(F32) * 8, abs(OFFSET).astype(np.int32)],
        torch_quantised(0, 255, 0),
        over=ONE,
        dtype="torch.quint8",
        axis=0,
    ),
    case(
        ge.Quantize,
        [F32([1.25, -0.75, np.inf, np.nan]), F32([0.5])],
        lambda *_: np.array([2, -2, 2**31 - 1, 0]),
        over=ONE,
        dtype="torch.qint32",
    ),
    case(ge.DynamicQuantV2, [(2, 3, 16), (16,)], lambda x, s: asymmetric(x * s, -1), over=HALVES),
    case(
        ge.DynamicQuantV2,
        [(2, 6, 4), (6,)],
        lambda x, s: asymmetric(x * s[:, None], -2),
        over=HALVES[:1],
        quant_mode="perchannel",
    ),
    case(
        ge.DynamicQuantV2,
        [(6, 4)],
        lambda x: asymmetric(x, None, 15, 7),
        over=HALVES[:1],
        quant_mode="pertensor",
        dst_type=DT.DT_INT4,
    ),
    case(ge.DynamicQuantV2, [(6, 4)], dynamic, over=HALVES[:1], output=("y", "scale"), is_symmetrical=True),
    case(ge.ClippedSwiglu, [large(3, 8)], lambda x: oss(x[:, ::2], x[:, 1::2])),
    case(
        ge.ClippedSwiglu,
        [large(2, 4, 3)],
        lambda x: oss(x[:, :2], x[:, 2:], 2.0, 1.0, 0.5),
        over=ONE,
        dim=1,
        interleaved=False,
        limit=2.0,
        alpha=1.0,
        bias=0.5,
    ),
    case(ge.ClippedSwiglu, [large(4, 2)], lambda x: oss(x[:, :1], x[:, 1:]).reshape(2, 2), over=ONE, dim=0),
    case(
        ge.ClippedSwiglu,
        [large(4, 8), np.int64([1, 2])],
        lambda x, _: np.minimum(silu(x[:, ::2]), 7) * x[:, 1::2].clip(-7, 7) * [[1], [1], [1], [0]],
        over=ONE,
        clamp_mode=1,
    ),
    case(
        ge.DequantSwigluQuant,
        [int32(6, 8), small(1, 8), small(6, 1), int32(8), (1, 4)],
        lambda x, w, a, b, s: dynamic(silu(((x + b) * w * a)[:, 4:]) * ((x + b) * w * a)[:, :4] * s),
        over=ONE,
        quant_mode="dynamic",
    ),
    case(
        ge.DequantSwigluQuant,
        [int32(6, 8), small(8), None, (8,), F32([0.5]), F32([3])],
        lambda x, w, _, b, s, o: [clipped(oss((x * w + b)[:, ::2], (x * w + b)[:, 1::2]) / s + o)],
        over=ONE,
        output="y",
        swiglu_mode=1,
    ),
    case(
        ge.DequantSwigluQuant,
        [large(2, 3, 8)],
        lambda x: dynamic(oss(x[..., :4], x[..., 4:])),
        over=HALVES,
        quant_mode="dynamic",
        swiglu_mode=2,
        activate_left=True,
    ),
    *(
        case(
            ge.DequantSwigluQuant,
            [int32(6, 8), small(3, 8), small(6, 1), None, (3, 4), None, group_index],
            grouped_swiglu,
            over=ONE,
            quant_mode="dynamic",
            activate_left=True,
        )
        for group_index in (np.int64([2, 0, 3]), np.int64([[0, 2], [2, 3]]))
    ),
    case(
        ge.TransposeBatchMatMul,
        [(4, 2, 6), (2, 6, 3)],
        lambda a, b: np.einsum("mbk,bkn->mbn", a, b),
        perm_x1=[1, 0, 2],
        perm_x2=[0, 1, 2],
        perm_y=[1, 0, 2],
    ),
    case(
        ge.TransposeBatchMatMul,
        [(4, 5, 6), (4, 3, 6), (3,)],
        lambda a, b, bias: np.stack([np.hstack(half) for half in np.split(a @ b.swapaxes(1, 2) + bias, 2)]),
        over=ONE,
        perm_x2=[0, 2, 1],
        batch_split_factor=2,
    ),
    case(
        ge.TransposeBatchMatMul,
        [(2, 5, 6), (2, 6, 4), None, packed(SCALE * 2048)],
        lambda a, b, *_: clipped(np.hstack(a @ b) * SCALE * 2048)[:, None],
        over=HALVES[:1],
    ),
)

X, Q = np.ones((4, 64), np.float16), np.ones((64, 64), np.int8)


@pytest.mark.parametrize(("dtype", "peak"), [(DT.DT_FLOAT8_E4M3FN, 448), (DT.DT_FLOAT8_E5M2, 57344)])
def test_a_dynamic_8_bit_float_spans_its_dtype(dtype, peak):
    with pytest.warns(PortabilityWarning, match="an A2 has no float8"):
        y, scale = compute(lambda x: ge.DynamicQuant(x, dst_type=dtype), np.float16([[7, -1.75], [0, 0]]))
    assert (y.astype(F32).tolist(), scale.tolist()) == ([[peak, -peak / 4], [0, 0]], [7 / peak, 0])


def test_the_forms_that_an_a2_takes_run_without_a_warning():
    def function(x, q, scale):
        words = ge.TransQuantParamV2(scale)
        return [ge.QuantBatchMatmulV3(q, q, words, dtype=DT.DT_FLOAT16), ge.WeightQuantBatchMatmulV2(x, q, x[0])]

    assert [y[0, 0] for y in compute(function, X, Q, F32([0.25]))] == [16, 64]


@pytest.mark.parametrize(
    ("call", "arrays", "words"),
    [
        (lambda *x: ge.QuantBatchMatmulV3(*x, dtype=1), [Q, Q, F32([1])], "the nearest has scale uint64 or int64"),
        (lambda *x: ge.QuantBatchMatmulV3(*x, dtype=1), [Q, Q, packed([1]), F32([1])], "has offset absent"),
        (lambda q: ge.QuantBatchMatmulV3(q, q, packed([1]), F32([2]), dtype=2), [Q], "offset is not read"),
        (lambda *x: ge.QuantBatchMatmulV3(*x, dtype=1), [Q[:0], Q, packed([1])], "no empty matrix"),
        (lambda *x: ge.WeightQuantBatchMatmulV2(*x, antiquant_group_size=16), [X, Q, X], "multiple of 32"),
        (ge.WeightQuantBatchMatmulV2, [X, Q, packed([1])], "needs a transposed weight"),
        (lambda x: ge.DynamicQuant(x, dst_type=DT.DT_INT4), [X[:, :3]], "must be even"),
        (lambda x: ge.ClippedSwiglu(x, clamp_mode=1), [X], "as clamp_mode=0"),
        (ge.TransposeBatchMatMul, [X[None], X.T[None]], "needs perm_x1"),
    ],
)
def test_what_an_a2_refuses_warns(call, arrays, words):
    with pytest.warns(PortabilityWarning, match=words):
        graph_of(call, *arrays)


@pytest.mark.parametrize(
    ("call", "arrays", "error", "words"),
    [
        (ge.ClippedSwiglu, [X[:, :3]], ShapeError, "must be even"),
        (lambda *x: ge.Quantize(*x, dtype="int8"), [X, F32([1])], OperatorError, "'torch.qint8'"),
        (ge.AscendAntiQuantV2, [Q, F32([1, 2])], ShapeError, r"scale float32\[2\] must hold one number"),
        (ge.DequantSwigluQuant, [Q.astype(np.int32), F32([1, 2])], ShapeError, "one number or 64"),
        (lambda *x: ge.TransposeBatchMatMul(*x, batch_split_factor=2), [X[None], X.T[None]], ShapeError, "divides"),
    ],
)
def test_mistakes_raise_at_the_call(call, arrays, error, words):
    with pytest.raises(error, match=words):
        graph_of(call, *arrays)
