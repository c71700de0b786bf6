"""The later routing operators, the quantised forms of the grouped products, and what a board leaves unspecified."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError, OutOfRangeError, PortabilityWarning, ShapeError
from ge_builder.es import all as ge
from ge_builder.graph import DataType as DT
from tests.ops.test_moe import CHOSEN, COUNTS, ENDS, EXPERT, JOINED, SHUFFLED, by_row, distinct, grouped, matmul
from tests.support.graphs import compute, graph_of
from tests.support.operators import BF16, case, rows
from tests.support.quantised import F32, HALVES, ONE, clipped, dynamic, int4, int8, int32, packed, small, steps

T, EMPTY = torch.from_numpy, np.zeros(0)
SORTED = [1, 4, 8, 2, 7, 0, 3, 6, 9, 5]  # the copies of CHOSEN, by expert
TOKENS, PLACES = [copy // 2 for copy in SORTED], [SORTED.index(copy) for copy in range(10)]
SCALES, BLOCKS = steps(3, 8), steps(3, 2, 8)
NIBBLES = np.random.default_rng(0).integers(-8, 8, (3, 12, 8))
WEIGHT4, REAL4 = NIBBLES.astype(int4(1)(np.random.default_rng(), None).dtype), NIBBLES * BLOCKS.repeat(6, 1)
ASSIST = (8 * REAL4.sum(1)).astype(F32)
V3 = {"expert_num": 4, "expert_tokens_num_flag": True}
ACTIVATIONS = {"relu": F.relu, "gelu": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu}
ACTIVATIONS |= {"fastgelu": lambda x: x * (1.702 * x).sigmoid()}
ACTIVATIONS |= {"swiglu": lambda x: x[..., :3] * F.silu(x[..., 3:]), "reglu": lambda x: x[..., :3] * x[..., 3:].relu()}


def padded(x, rows):
    return np.concatenate([x, np.zeros((rows - len(x), *np.shape(x)[1:]))])


def top_k(x, finished=None, renorm=False):
    y, experts = (T(x) if renorm else T(x).softmax(-1)).topk(2)
    if finished is not None:
        experts[T(finished)] = x.shape[-1]
    return (y.softmax(-1), experts, EMPTY) if renorm else (y, experts, T(x).softmax(-1))


def with_capacity(x):
    """CHOSEN with room for two copies at each of four experts."""
    return np.stack([x[[0, 2]], x[[1, 3]], x[[0, 1]], padded(x[[2]], 2)]), [4, 0, 2, 5, 1, 6, -1, 3, -1, -1]


def finalised(expanded, index, x1=None, x2=None, bias=None, scales=None, experts=None, *, mode):
    table = expanded.reshape(-1, expanded.shape[-1])
    scales = np.ones((len(index), 1)) if scales is None else scales
    y = np.zeros((len(scales), table.shape[1])) + sum(x for x in (x1, x2) if x is not None)
    for i, j in np.ndindex(scales.shape):
        row = index[i * scales.shape[1] + j if mode > 1 else j * len(scales) + i]
        y[i] += scales[i, j] * (table[row] * (row >= 0) + (0 if bias is None else bias[experts[i, j]]))
    return y


def finalize(mode, *inputs, **options):
    return case(
        ge.MoeFinalizeRoutingV2, list(inputs), lambda *x: finalised(*x, mode=mode), drop_pad_mode=mode, **options
    )


def smoothed(x, _, scale):
    y, scales = dynamic(x[TOKENS[3:9]].astype(F32) * scale[[0, 0, 1, 1, 1, 1]].astype(F32))
    return padded(y, 10), [*SORTED[3:9], *[-1] * 4], [[1, 2], [2, 4], [0, 0], [0, 0]], padded(scales, 10)


def swiglu_quant(t):
    return dynamic((F.silu(T(t[:, :4])) * T(t[:, 4:])).numpy())


def quantised_ffn(x, w1, w2, _, b1, b2, scale, offset, *others):
    hidden = np.maximum((by_row(x, w1) + b1[EXPERT]) * SCALES[EXPERT], 0)
    return (by_row(clipped(hidden * scale[EXPERT] + offset[EXPERT, None]), w2) + b2[EXPERT]) * SCALES[EXPERT]


test_rows = rows(
    case(ge.MoeGatingTopKSoftmaxV2, [distinct(5, 8)], top_k, k=2, output_softmax_result_flag=True),
    case(
        ge.MoeGatingTopKSoftmaxV2, [distinct(2, 2, 8), np.eye(2, dtype=bool)], lambda *x: top_k(*x, True), k=2, renorm=1
    ),
    case(
        ge.MoeInitRoutingV2,
        [(5, 6), CHOSEN],
        lambda x, _: (x[TOKENS], PLACES, [3, 5, 9, 10], EMPTY),
        expert_num=4,
        expert_tokens_count_or_cumsum_flag=1,
    ),
    case(
        ge.MoeInitRoutingV2,
        [(5, 6), CHOSEN],
        lambda x, _: (x[TOKENS[:7]], PLACES, EMPTY, EMPTY),
        over=ONE,
        active_num=7,
    ),
    case(
        ge.MoeInitRoutingV2,
        [(5, 6), CHOSEN],
        lambda x, _: (*with_capacity(x), EMPTY, [3, 2, 4, 1]),
        over=ONE,
        expert_num=4,
        expert_capacity=2,
        drop_pad_mode=1,
        expert_tokens_before_capacity_flag=True,
    ),
    case(
        ge.MoeInitRoutingV3,
        [(5, 6), CHOSEN, small(5, dtype=F32)],
        lambda x, _, s: (x[TOKENS], PLACES, [3, 2, 4, 1], s[TOKENS]),
        **V3,
        expert_tokens_num_type=1,
    ),
    case(
        ge.MoeInitRoutingV3,
        [(5, 6), CHOSEN],
        lambda x, _: (padded(x[TOKENS[5:]], 10), [max(p - 5, -1) for p in PLACES], [4, 5], np.zeros(10)),
        over=ONE,
        **V3,
        active_expert_range=[2, 4],
    ),
    case(
        ge.MoeInitRoutingV3,
        [(5, 6), CHOSEN, small(2, 6, dtype=F32)],
        smoothed,
        over=HALVES,
        **V3,
        active_expert_range=[1, 3],
        expert_tokens_num_type=2,
        quant_mode=1,
        row_idx_type=1,
    ),
    case(
        ge.MoeInitRoutingV3,
        [(5, 6), CHOSEN, F32([32]), F32([2])],
        lambda x, *_: with_capacity(clipped(x * 32 + 2)),
        over=ONE,
        output=("expanded_x", "expanded_row_idx"),
        **V3,
        quant_mode=0,
        drop_pad_mode=1,
        expert_capacity=2,
    ),
    case(ge.MoeInitRoutingV3, [(0, 6), CHOSEN[:0]], lambda x, _: (x, [], [0] * 4, []), over=ONE, **V3),
    case(ge.MoeTokenPermute, [(5, 6), CHOSEN], lambda x, _: (x[TOKENS], PLACES)),
    case(
        ge.MoeTokenPermute, [(3, 6), np.int64([7, 1, 4])], lambda x, _: (x[1:], [2, 0, 1]), over=ONE, num_out_tokens=-1
    ),
    case(ge.MoeTokenPermute, [(5, 6), CHOSEN], lambda x, _: (x[TOKENS[:4]], PLACES), over=ONE, num_out_tokens=4),
    case(
        ge.MoeTokenUnpermute,
        [(7, 6), SHUFFLED, (5, 2)],
        lambda x, i, p: np.einsum("tk,tkh->th", p, padded(x, 10)[i.reshape(5, 2)]),
    ),
    case(ge.MoeTokenUnpermute, [(10, 6), SHUFFLED], lambda x, i: x[i], over=ONE),
    case(
        ge.MoeReRouting,
        [(6, 4), np.int32([[1, 0, 2], [2, 1, 0]]), small(6, dtype=F32)],
        lambda x, _, s: (x[order := [0, 3, 4, 5, 1, 2]], s[order], order, [3, 1, 2]),
        over=(np.float16, np.int8),
    ),
    case(
        ge.MoeReRouting,
        [(6, 4), np.int64([[1, 0, 2], [2, 1, 0]])],
        lambda x, _: ([0, 4, 5, 1, 2, 3], [3, 4, 6]),
        over=(BF16,),
        output=("permute_token_idx", "expert_token_num"),
        idx_type=1,
        expert_token_num_type=0,
    ),
    finalize(0, (10, 6), SHUFFLED, (5, 6), (5, 6), (4, 6), (5, 2), CHOSEN),
    finalize(2, (10, 6), SHUFFLED, None, None, None, (5, 2), over=ONE),
    finalize(3, (3, 3, 6), SHUFFLED - 1, None, (5, 6), (4, 6), (5, 2), CHOSEN, over=ONE),
    finalize(1, (3, 3, 6), SHUFFLED - 1, over=ONE),
    grouped(
        lambda x, w, b, _: by_row(x[0], w[0]) + b[0][EXPERT],
        [int8(6, 24)],
        [int8(3, 24, 5)],
        bias=[int32(3, 5)],
        over=ONE,
        **JOINED,
        dtype=2,
    ),
    grouped(
        lambda x, w, *_: clipped(clipped(by_row(x[0], w[0]) * SCALES[EXPERT], low=-256, high=255) - 5),
        [int8(6, 24)],
        [int8(3, 24, 8)],
        scale=[packed(SCALES, -5)],
        over=ONE,
        **JOINED,
        dtype=-1,
    ),
    grouped(
        lambda x, w, *_: by_row(x[0], w[0]),
        [(6, 4)],
        [(3, 4, 5)],
        **{name: [(0,)] for name in ("bias", "scale", "offset", "antiquant_scale", "antiquant_offset")},
        over=HALVES,
        **JOINED,
        dtype=-1,
    ),
    grouped(
        lambda x, w, b, _: (by_row(x[0][[4, 5, 0, 1, 2, 3]], w[0]) + b[0][EXPERT])[[2, 3, 4, 5, 0, 1]],
        [(6, 4)],
        [(3, 4, 5)],
        bias=[(3, 5)],
        over=ONE,
        **JOINED | {"group_list": np.int64([[2, 4], [0, 2], [0, 0]])},
        group_list_type=2,
    ),
    grouped(
        lambda x, w: [x[0][:2].T @ w[0], x[0][2:6].T @ w[1]],
        [(6, 4)],
        [(2, 5), (4, 3)],
        2,
        over=ONE,
        group_type=2,
        transpose_x=True,
    ),
    grouped(
        lambda x, *_: by_row(x[0], REAL4),
        [(6, 12)],
        [WEIGHT4],
        antiquant_scale=[BLOCKS.astype(np.float16)],
        over=HALVES[:1],
        **JOINED,
    ),
    grouped(
        lambda x, *others: by_row(x[0], REAL4 + SCALES[:, None]) * others[-1][:, None],
        [int8(6, 12)],
        [WEIGHT4],
        bias=[ASSIST],
        scale=[packed(BLOCKS)],
        offset=[SCALES[:, None].astype(F32)],
        per_token_scale=(6,),
        over=ONE,
        **JOINED,
    ),
    grouped(lambda x, *_: by_row(x[0], REAL4), [int4(6, 12)], [WEIGHT4], scale=[packed(BLOCKS)], over=ONE, **JOINED),
    case(
        ge.GroupedMatmulFinalizeRouting,
        [
            int8(6, 12),
            WEIGHT4,
            packed(BLOCKS).astype(np.int64),
            ASSIST,
            None,
            COUNTS,
            None,
            (6,),
            np.int64([0, 1] * 3),
            SCALES[:, None].astype(F32),
        ],
        lambda x, *others: (by_row(x, REAL4 + SCALES[:, None]) * others[6][:, None]).reshape(3, 2, 8).sum(0),
        over=ONE,
        output_bs=2,
    ),
    case(
        ge.GroupedMatmulSwigluQuantV2,
        [int8(7, 12), small(7), ENDS, [int8(3, 12, 8)], [small(3, 8)], []],
        lambda x, t, _, w, s, __: swiglu_quant(padded(by_row(x[:6], w[0]) * s[0][EXPERT] * t[:6, None], 7)),
        over=ONE,
    ),
    case(
        ge.GroupedMatmulSwigluQuantV2,
        [int8(6, 12), small(6), COUNTS, list(WEIGHT4), list(BLOCKS.astype(F32)), list(ASSIST)],
        lambda x, t, *_: swiglu_quant(by_row(x, REAL4) * t[:, None]),
        over=ONE,
        group_list_type=1,
        dequant_mode=1,
    ),
    *(
        case(
            ge.FFN,
            [(2, 3, 4), (4, 6), (3 if "glu" in name else 6, 4), None, (6,), (4,)],
            lambda x, w1, w2, _, b1, b2, act=act: act(T(x @ w1 + b1)).numpy() @ w2 + b2,
            over=ONE,
            activation=name,
        )
        for name, act in ACTIVATIONS.items()
    ),
    case(
        ge.FFN,
        [
            (2, 3, 12),
            WEIGHT4,
            int8(3, 8, 12),
            ENDS,
            *[None] * 6,
            BLOCKS.astype(np.float16),
            small(3, 12),
            None,
            (3, 12),
        ],
        lambda x, _, w, *f: by_row(
            np.maximum(by_row(x.reshape(6, 12), REAL4), 0), (w + f[-1][:, None]) * f[-3][:, None]
        ).reshape(x.shape),
        over=HALVES[:1],
        activation="relu",
        tokens_index_flag=True,
    ),
    case(
        ge.FFN,
        [
            int8(6, 8),
            int8(3, 8, 8),
            int8(3, 8, 8),
            COUNTS,
            int32(3, 8),
            int32(3, 8),
            (SCALES * 128).astype(F32),
            F32([1, 2, -3]),
            *[packed(SCALES)] * 2,
        ],
        quantised_ffn,
        over=ONE,
        activation="relu",
    ),
)

X, W = np.ones((6, 4), F32), np.ones((3, 4, 5), F32)
Q, QW, SHORT = X.astype(np.int8), W.astype(np.int8), np.int64([1, 2, 4])


def quantised(x, w, scale=(), **attrs):
    return ge.GroupedMatmul([x], [w], [], list(scale), [], [], [], ENDS, None, 1, split_item=3, group_type=0, **attrs)


def test_the_dtype_of_a_grouped_product_is_a_code_and_a_float_keeps_its_own():
    def function(q, w, x):
        scales = [packed(np.ones((3, 5)))], [np.ones((3, 5), F32)], [np.ones((3, 5), BF16)], []
        results = [quantised(q, w, scale, dtype=code) for code, scale in enumerate(scales, -1)]
        return [*results, quantised(x, W.astype(np.float16), dtype=-1)]

    results = compute(function, Q, QW, X.astype(np.float16))
    assert [(y.dtype, y[0, 0]) for y in results] == [(t, 4) for t in (np.int8, np.float16, BF16, np.int32, np.float16)]
    with pytest.warns(PortabilityWarning, match="dtype=27 is read as a DataType"):
        assert compute(lambda *x: quantised(*x, dtype=DT.DT_BF16), Q, QW)[0].dtype == BF16


@pytest.mark.parametrize("is_fed", [False, True])
def test_rows_past_the_last_group_warn_only_where_a_result_depends_on_them(is_fed):
    def run(use, groups=SHORT):
        return compute(lambda x, w, g: use(matmul(x, w, g if is_fed else groups, group_type=0)[0] * 2.0), X, W, groups)

    with pytest.warns(PortabilityWarning, match="test_moe.py.* depends on the rows from 4 on") as seen:
        assert run(lambda y: y)[0][:, 0].tolist() == [8, 8, 8, 8, 0, 0]
    assert len(seen) == 1
    with warnings.catch_warnings(action="error", category=PortabilityWarning):
        run(lambda y: y, ENDS)
        run(lambda y: y[:4])
        run(lambda y: ge.MoeTokenUnpermute(y, np.int32([3, 0])))


def test_the_later_routing_there_and_back_is_a_mixture_of_experts(rng):
    x, logits, w = (rng.standard_normal(shape).astype(F32) for shape in ((6, 4), (6, 3), (3, 4, 4)))

    def layer(x, logits, w):
        gate = ge.MoeGatingTopKSoftmaxV2(logits, k=2, renorm=1)
        routing = {"expert_num": 3, "active_expert_range": [0, 3], "expert_tokens_num_type": 2}
        sent = ge.MoeInitRoutingV3(x, gate.expert_idx, expert_tokens_num_flag=True, **routing)
        (y,) = matmul(sent.expanded_x, w, sent.expert_tokens_count_or_cumsum, group_type=0, group_list_type=2)
        return ge.MoeFinalizeRoutingV2(y, sent.expanded_row_idx, scales=gate.y, drop_pad_mode=2)

    weights, experts = T(logits).topk(2)
    expected = np.einsum("ij,ik,ijkn->in", weights.softmax(-1), x, w[experts])
    np.testing.assert_allclose(compute(layer, x, logits, w)[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "arrays", "words"),
    [
        (lambda *x: quantised(*x, [np.ones((3, 5), F32)], act_type=3), [Q, QW], "lack act_type=3"),
        (lambda *x: quantised(*x, act_type=1), [X, W], "only to int8 operands"),
        (lambda *x: quantised(*x, [np.ones((3, 5), F32)], dtype=1), [Q, QW], "the nearest has scale bfloat16"),
        (lambda x: ge.MoeGatingTopK(x, k=1), [np.ones((1, 2049), F32)], "at most 2048"),
        (lambda x: ge.MoeComputeExpertTokens(x, num_experts=2049), [SHUFFLED], "at most 2048"),
        (lambda *x: ge.MoeInitRouting(*x, active_num=0), [X[:5], SHUFFLED.reshape(5, 2), CHOSEN], "leaves no rows"),
        (lambda *x: ge.MoeInitRoutingV3(*x, **V3), [X[:5], CHOSEN], "lacks expert_tokens_num_type=0"),
        (lambda x: ge.FFN(x, x, x[:2], activation="geglu"), [X[:4].astype(np.float16)], "inner_precise=1"),
        (lambda *x: ge.GroupedMatmulFinalizeRouting(*x, group_list=COUNTS), [Q, QW], "needs output_bs"),
    ],
)
def test_what_an_a2_refuses_warns(call, arrays, words):
    with pytest.warns(PortabilityWarning, match=words):
        graph_of(call, *arrays)


@pytest.mark.parametrize(
    ("call", "arrays", "error", "words"),
    [
        (lambda *x: quantised(*x, dtype=4), [Q, QW], OperatorError, "dtype=4 is not valid"),
        (lambda *x: quantised(*x, [np.ones((3, 3, 5), F32)]), [Q, QW], ShapeError, "3 blocks .* inner axis of 4"),
        (ge.MoeInitRoutingV3, [X[:5], CHOSEN], OperatorError, "expert_num=-1"),
        (lambda x: ge.MoeInitRoutingV2(x, CHOSEN, expert_num=2), [X[:5]], OutOfRangeError, "expert_idx holds 3"),
        (lambda x: ge.MoeReRouting(x, np.int32([[1, 2]])), [X], OutOfRangeError, "must add up"),
        (lambda x: ge.MoeFinalizeRoutingV2(x, SHUFFLED), [X], OutOfRangeError, "holds 9"),
        (lambda x: ge.FFN(x, x, x, activation="swiglu"), [X[:4]], ShapeError, "two columns"),
    ],
)
def test_mistakes_raise_at_the_call(call, arrays, error, words):
    with pytest.raises(error, match=words):
        graph_of(call, *arrays)
