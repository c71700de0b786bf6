import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError, UnsupportedError
from ge_builder.es import all as ge
from ge_builder.graph import DataType as DT
from tests.support.graphs import compute, graph_of
from tests.support.operators import BF16, Fixed, case, rows
from tests.support.quantised import F32, HALVES, ONE, int8, int32, small, wide

T = torch.from_numpy


def distinct(*shape):
    """Scores that stay apart in every dtype, so that no tie decides."""
    return lambda rng, dtype: rng.permuted(np.broadcast_to(np.arange(shape[-1]) / 4 - 2, shape), axis=-1).astype(dtype)


def top_softmax(x, finished=None):
    y, experts = T(x).softmax(-1).topk(2)
    if finished is not None:
        experts[T(finished)] = x.shape[-1]
    n = y.numel() // 2
    return y, experts, np.array([[i, n + i] for i in range(n)]).reshape(y.shape)


def gating(k, k_group=1, group_count=1, group_select_mode=0, norm_type=0, routed_scaling_factor=1.0, eps=1e-20):
    attrs = dict(locals())

    def oracle(x, bias):
        scores = (T(x).sigmoid() if norm_type else T(x).softmax(-1)).numpy()
        experts = []
        for merit in scores + bias:
            groups = np.split(np.arange(len(merit)), group_count)
            groups.sort(key=lambda group: -sum(sorted(merit[group])[::-1][: group_select_mode + 1]))
            experts.append(sorted(np.concatenate(groups[:k_group]), key=lambda expert: -merit[expert])[:k])
        picked = np.take_along_axis(scores, np.array(experts), -1)
        return (
            picked / (picked.sum(-1, keepdims=True) + eps if norm_type else 1) * routed_scaling_factor,
            experts,
            scores,
        )

    return case(ge.MoeGatingTopK, [(9, 16), (16,)], oracle, **attrs)


def init_routing(x, row_idx, expert_idx, active=None):
    pairs = sorted(zip(expert_idx.ravel(), row_idx.ravel(), strict=True), key=lambda pair: pair[0])
    p = [row for _, row in pairs]
    return x[[row % len(x) for row in p[:active]]], [p.index(row) for row in range(len(p))], [e for e, _ in pairs]


def finalize(expanded, x1, x2, bias, scales, row_idx, experts):
    y = x1 + (0 if x2 is None else x2)
    for i, j in np.ndindex(scales.shape):
        y[i] += scales[i, j] * (expanded[row_idx[i + j * len(x1)]] + bias[experts[i, j]])
    return y


def grouped(oracle, x, weight, y_num=1, **others):
    lists = [others.pop(name, []) for name in ("bias", "scale", "offset", "antiquant_scale", "antiquant_offset")]
    inputs = [x, weight, *lists, others.pop("group_list", None), others.pop("per_token_scale", None)]
    return case(
        ge.GroupedMatmul,
        inputs,
        lambda *given: oracle(*(x for x in given if x is not None and len(x))),
        y_num=y_num,
        **others,
    )


def by_row(x, w):
    """Each row of x times its own expert's matrix."""
    return np.einsum("ik,ikn->in", wide(x), wide(np.asarray(w))[EXPERT])


def routed(x, w, scale, _, token, group_list, shared, logit, index, height=4, weight=1.0, offset=0):
    y = np.zeros((height, w.shape[-1]))
    for i, expert in enumerate(EXPERT):
        y[index[i]] += wide(x[i]) @ w[expert] * scale[expert].ravel() * token[i] * logit[i]
    if shared is not None:
        y[offset : offset + len(shared)] += weight * shared
    return y


ROW_IDX = np.arange(10, dtype=np.int32).reshape(2, 5).T.copy()
CHOSEN = np.int32([[2, 0], [1, 2], [0, 3], [2, 1], [0, 2]])
SHUFFLED = np.int32([3, 9, 0, 4, 7, 1, 8, 2, 6, 5])
EXPERT, COUNTS, ENDS = [0, 0, 2, 2, 2, 2], np.int64([2, 0, 4]), np.int64([2, 2, 6])
JOINED = {"split_item": 3, "group_type": 0, "group_list": ENDS}
ACTIVATIONS = [F.relu, lambda x: F.gelu(x, approximate="tanh"), F.gelu, lambda x: x * (1.702 * x).sigmoid(), F.silu]

test_rows = rows(
    case(ge.MoeGatingTopKSoftmax, [distinct(5, 8)], top_softmax, k=2),
    case(ge.MoeGatingTopKSoftmax, [distinct(2, 2, 8), np.array([[True, False], [False, False]])], top_softmax, k=2),
    case(
        ge.MoeGatingTopKSoftmax,
        [np.ones((2, 8), F32)],
        lambda x: ([[1 / 8] * 2] * 2, [[0, 1]] * 2, [[0, 2], [1, 3]]),
        over=ONE,
        k=2,
    ),
    case(ge.MoeGatingTopKSoftmax, [(0, 8)], top_softmax, over=ONE, k=2),
    gating(3),
    gating(2, norm_type=1, routed_scaling_factor=1.5),
    case(
        ge.MoeGatingTopK,
        [np.log(F32([[0.1, 0.2, 0.3, 0.4]]))],
        lambda _: [[[0.8, 0.6]]],
        over=ONE,
        output="y",
        k=2,
        routed_scaling_factor=2.0,
    ),
    gating(3, k_group=2, group_count=4, norm_type=1, routed_scaling_factor=2.5),
    gating(4, k_group=2, group_count=4, group_select_mode=1, norm_type=1, eps=0.5),
    case(ge.MoeInitRouting, [(5, 6), ROW_IDX, CHOSEN], init_routing, active_num=5),
    case(
        ge.MoeInitRouting,
        [(5, 6), SHUFFLED.reshape(5, 2), CHOSEN],
        lambda *x: init_routing(*x, 6),
        over=ONE,
        active_num=3,
    ),
    case(ge.MoeInitRouting, [(5, 6), ROW_IDX, CHOSEN], lambda *x: init_routing(*x, 0), over=ONE, active_num=0),
    case(ge.MoeInitRouting, [(0, 6), ROW_IDX[:0], CHOSEN[:0]], init_routing, over=ONE, active_num=0),
    case(
        ge.MoeComputeExpertTokens,
        [np.int32([0, 0, 2, 2, 2, 3, 5])],
        lambda _: np.array([2, 2, 5, 6, 6]),
        over=ONE,
        num_experts=5,
    ),
    case(ge.MoeFinalizeRouting, [(10, 6), (5, 6), (5, 6), (4, 6), (5, 2), SHUFFLED, CHOSEN], finalize),
    case(ge.MoeFinalizeRouting, [(10, 6), (5, 6), None, (4, 6), (5, 2), SHUFFLED, CHOSEN], finalize, over=ONE),
    grouped(
        lambda x, w, b: [x[g] @ w[g] + b[g] for g in range(2)],
        [(2, 3, 4), (5, 6)],
        [(4, 7), (6, 2)],
        2,
        bias=[(7,), (2,)],
    ),
    grouped(
        lambda x, w: np.vstack([x[0].T @ w[0], x[1].T @ w[1]]),
        [(4, 3), (6, 5)],
        [(4, 7), (6, 7)],
        over=ONE,
        split_item=2,
        transpose_x=True,
    ),
    grouped(lambda x, w, b, _: by_row(x[0], w[0]) + b[0][EXPERT], [(6, 4)], [(3, 4, 5)], bias=[(3, 5)], **JOINED),
    grouped(
        lambda x, w, _: np.vstack([by_row(x[0][:6], [m.T for m in w]), np.zeros((2, 5))]),
        [(8, 4)],
        [(5, 4)] * 3,
        over=ONE,
        **JOINED | {"group_list": COUNTS},
        group_list_type=1,
        transpose_weight=True,
    ),
    grouped(
        lambda x, w, _: np.split(by_row(x[0], w[0]), [2, 2]),
        [(6, 4)],
        [(3, 4, 5)],
        3,
        over=ONE,
        group_type=0,
        group_list=Fixed(ENDS),
    ),
    grouped(
        lambda x, w, _: np.stack([x[0][a:b].T @ w[0][a:b] for a, b in ((0, 2), (2, 2), (2, 6))]),
        [(6, 4)],
        [(6, 5)],
        over=ONE,
        **JOINED | {"group_type": 2},
        transpose_x=True,
    ),
    *(
        grouped(
            lambda x, w, _, act=act: act(T(by_row(x[0], w[0]))),
            [(6, 4)],
            [(3, 4, 5)],
            over=ONE,
            **JOINED,
            act_type=number,
        )
        for number, act in enumerate(ACTIVATIONS, 1)
    ),
    grouped(
        lambda x, w, b, s, _, token: (by_row(x[0], w[0]) + b[0][EXPERT]) * s[0][EXPERT] * token[:, None],
        [int8(6, 24)],
        [int8(3, 24, 5)],
        bias=[int32(3, 5)],
        scale=[small(3, 5)],
        per_token_scale=small(6, dtype=F32),
        over=(F32, BF16),
        **JOINED,
        dtype=0,
    ),
    grouped(
        lambda x, w, s, o, _: by_row(x[0], (w[0] + o[0][:, None]) * s[0][:, None]),
        [(6, 24)],
        [int8(3, 24, 5)],
        antiquant_scale=[small(3, 5)],
        antiquant_offset=[(3, 5)],
        over=HALVES,
        **JOINED,
    ),
    case(
        ge.GroupedMatmulFinalizeRouting,
        [
            int8(7, 24),
            int8(3, 24, 5),
            small(3, 5),
            None,
            small(7),
            COUNTS,
            None,
            (7,),
            np.int64([3, 0, 3, 1, 3, 0, 99]),
        ],
        routed,
        over=ONE,
        output_bs=4,
    ),
    case(
        ge.GroupedMatmulFinalizeRouting,
        [
            int8(24, 6),
            int8(3, 5, 24),
            small(3, 1, 5),
            None,
            small(6),
            ENDS,
            lambda rng, _: rng.normal(size=(2, 5)).astype(BF16),
            (6,),
            np.int32([5, 0, 3, 1, 3, 0]),
        ],
        lambda x, w, *rest: routed(x.T, w.swapaxes(1, 2), *rest, height=6, weight=0.5, offset=3),
        over=ONE,
        group_list_type=0,
        transpose_x=True,
        transpose_w=True,
        shared_input_weight=0.5,
        shared_input_offset=3,
    ),
    case(ge.GroupedMatmulFinalizeRouting, [int8(3, 24), int8(1, 24, 5)], lambda x, w: wide(x) @ w[0], over=ONE),
)

X, W = np.ones((6, 4), F32), np.ones((3, 4, 5), F32)
Q, QW = X.astype(np.int8), W.astype(np.int8)


def matmul(x, w, group_list=None, y_num=1, **attrs):
    return ge.GroupedMatmul([x], [w], [], [], [], [], [], group_list, None, y_num, **{"split_item": 3} | attrs)


def test_routing_there_and_back_is_a_mixture_of_experts(rng):
    x, logits, w = (rng.standard_normal(shape).astype(F32) for shape in ((6, 4), (6, 3), (3, 4, 4)))

    def layer(x, logits, w):
        gate = ge.MoeGatingTopKSoftmax(logits, k=2)
        sent = ge.MoeInitRouting(x, gate.row_idx, gate.expert_idx, active_num=6)
        ends = ge.MoeComputeExpertTokens(sent.expanded_expert_idx, num_experts=3)
        (y,) = matmul(sent.expanded_x, w, ge.Cast(ends, dst_type=DT.DT_INT64), group_type=0)
        return ge.MoeFinalizeRouting(y, x, None, np.zeros((3, 4), F32), gate.y, sent.expanded_row_idx, gate.expert_idx)

    weights, experts = T(logits).softmax(-1).topk(2)
    expected = x + np.einsum("ij,ik,ijkn->in", weights, x, w[experts])
    np.testing.assert_allclose(compute(layer, x, logits, w)[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "arrays", "error", "words"),
    [
        (lambda x: ge.MoeGatingTopKSoftmax(x, k=5), [X], ShapeError, "at least k=5"),
        (lambda x: ge.MoeGatingTopK(x, k=1, group_count=3), [X], ShapeError, "equal groups"),
        (lambda x: ge.MoeGatingTopK(x, k=3, group_count=2), [X], ShapeError, "more than the experts"),
        (matmul, [X, W, ENDS], ShapeError, "pass group_list and group_type=0"),
        (lambda *x: matmul(*x, group_type=0), [X, W, ENDS[:2]], ShapeError, "2 groups, but weight has 3"),
        (lambda *x: matmul(*x, group_type=0, split_item=0), [X, W, ENDS], OperatorError, "y_num=3"),
        (lambda *x: matmul(*x, COUNTS, group_type=0), [X, W], OutOfRangeError, "cumulative ends"),
        (lambda *x: matmul(*x, group_type=0), [X[:, :3], W, ENDS], ShapeError, r"\(3 and 4\)"),
        (ge.GroupedMatmulFinalizeRouting, [Q, QW], OperatorError, "each of the 3 experts"),
        (lambda *x: ge.GroupedMatmulFinalizeRouting(*x, group_list=ENDS), [Q, QW], OutOfRangeError, "cover 10 rows"),
    ],
)
def test_mistakes_raise_at_the_call(call, arrays, error, words):
    with pytest.raises(error, match=words):
        graph_of(call, *arrays)


@pytest.mark.parametrize(
    ("call", "arrays", "error", "words"),
    [
        (
            lambda *x: ge.MoeInitRouting(*x, active_num=5),
            [X[:5], ROW_IDX // 2, CHOSEN],
            OutOfRangeError,
            "each expanded row once",
        ),
        (lambda x: ge.MoeComputeExpertTokens(x, num_experts=4), [CHOSEN[:, 0]], OperatorError, "must not decrease"),
        (
            lambda *x: ge.MoeFinalizeRouting(*x),
            [X, X[:5], X[:5], X, X[:5, :2], SHUFFLED % 6 - 1, CHOSEN],
            OutOfRangeError,
            "holds -1",
        ),
        (
            lambda x, w, i: ge.GroupedMatmulFinalizeRouting(x, w, group_list=COUNTS, row_index=i, output_bs=5),
            [Q, QW, np.arange(6)],
            OutOfRangeError,
            "row_index holds 5",
        ),
        (lambda x: ge.MoeGatingTopK(x, k=1, renorm=1), [X], UnsupportedError, "renorm"),
    ],
)
@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_a_failure_at_run_time_names_the_node(call, arrays, error, words):
    with pytest.raises(error, match=rf"(?s){words}.*_\d at test_moe.py"):
        compute(call, *arrays)
