"""The fused all-to-alls, the barrier and expert parallelism: in `check`, in `simulate` and on real processes."""

import numpy as np
import pytest

import ge_builder
from ge_builder.error import CollectiveMismatch, OperatorError, OutOfRangeError, PortabilityWarning, UnsupportedError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.graph import DataType as DT
from tests.support.collectives import WORLD, assert_identical, simulated
from tests.support.fused_collectives import LOCAL, H, K, cases, layer, layout, tokens_of, whole
from tests.support.graphs import flatten, graph_of, input_like
from tests.support.quantised import dynamic

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


@pytest.mark.parametrize("size", [1, 3])
def test_results_and_inferred_types_are_numpys(size):
    for case in cases(size):
        graphs = [case.graph(rank) for rank in range(size)]
        assert ge_builder.check(graphs).findings == (), case.name
        results = ge_builder.simulate(graphs, case.inputs)
        assert_identical([[y.numpy() for y in own] for own in results], case.expected, case.name)
        for graph, own in zip(graphs, results, strict=True):
            types = [(value.type.dtype, value.type.shape) for value in graph._graph.outputs]
            assert types == [(y.data_type, y.numpy().shape) for y in own], case.name


def test_every_size_may_be_open():
    for case in cases(2):
        graphs = []
        for rank, own in enumerate(case.inputs):
            builder = GraphBuilder()
            inputs = [input_like(builder, index, x, shape=[-1] * x.ndim) for index, x in enumerate(own)]
            graphs.append(builder.build_and_reset(flatten(case.function(rank, *inputs))))
        assert not ge_builder.check(graphs).errors, case.name
        results = ge_builder.simulate(graphs, case.inputs)
        assert_identical([[y.numpy() for y in own] for own in results], case.expected, case.name)


def test_a_named_number_of_tokens_carries_through():
    builder = GraphBuilder()
    declared = (DT.DT_FLOAT16, H), (DT.DT_INT32, K), (DT.DT_FLOAT, K)
    inputs = [builder.create_input(k, data_type=dtype, shape=["tokens", n]) for k, (dtype, n) in enumerate(declared)]
    y, sent = layer(*inputs, np.ones((LOCAL, H, H), np.float16), "V2", layout(0, 4))
    assert [str(x._type) for x in (sent.expand_x, y)] == ["float16[8*tokens,32]", "float16[tokens,32]"]


def test_a_layer_within_an_a2s_limits_gives_no_warning(rng, recwarn):
    inputs = [[*tokens_of(rng, 2, 16), whole(rng, 1, H, H)] for _ in range(16)]
    results = simulated(lambda rank, *xs: layer(*xs, "V2", layout(rank, 16, moe_expert_num=16))[0], inputs)
    x, ids, weights, _ = inputs[5]
    matrices = np.concatenate([own[3] for own in inputs])
    np.testing.assert_array_equal(results[5][0], np.einsum("tk,th,tkhn->tn", weights, x, matrices[ids]))
    assert not recwarn.list
    with pytest.warns(PortabilityWarning, match="group's size is 2, and the boards take 16, 24, ..., 256"):
        graph_of(lambda x, ids: ops.MoeDistributeDispatch(x, ids, **layout(0, 2)), *inputs[0][:2])


def test_a_dispatch_quantises_with_each_experts_smoothing(rng):
    scales = rng.random((2 * LOCAL, H), np.float32)
    inputs = [tokens_of(rng, 5, 2 * LOCAL)[:2] for _ in range(2)]

    def function(rank, x, ids):
        sent = ops.MoeDistributeDispatchV2(x, ids, scales, **layout(rank, 2, quant_mode=2, expert_token_nums_type=0))
        return [sent.expand_x, sent.dynamic_scales, sent.expert_token_nums]

    y, scale, ends = simulated(function, inputs)[1]
    arrived = [np.vstack([x[(ids == e).any(1)] for x, ids in inputs]) * scales[e] for e in range(LOCAL, 2 * LOCAL)]
    assert (y.dtype, ends.tolist()) == (np.int8, np.cumsum([len(rows) for rows in arrived]).tolist())
    for actual, expected in zip((y, scale), dynamic(np.vstack(arrived)), strict=True):
        np.testing.assert_array_equal(actual[: ends[-1]], expected)


def test_the_quantised_matmuls(rng):
    inputs = [[whole(rng, 4, 6), rng.integers(-9, 9, (12, 4), np.int8), rng.random(4, np.float32)] for _ in range(2)]
    common = {"group": WORLD, "world_size": 2, "x2_quant_mode": 2, "y_dtype": DT.DT_FLOAT}

    def function(rank, x, w, s):
        q = ops.Cast(x, dst_type=DT.DT_INT8)
        return [
            ops.AlltoAllMatmul(x, w, x2_scale=s, x1_quant_mode=7, **common).y,
            ops.MatmulAlltoAll(q, w[:6], None, s, s, x1_quant_mode=3, **common),
        ]

    first, second = simulated(function, inputs)[1]
    rows, scale = dynamic(np.hstack([x[2:] for x, *_ in inputs]))
    np.testing.assert_allclose(first, rows @ inputs[1][1] * scale[:, None] * inputs[1][2], 1e-5)
    np.testing.assert_allclose(second, np.vstack([(x @ w[:6] * np.outer(s, s))[:, 2:] for x, w, s in inputs]), 1e-5)


def dispatch(x, ids, rank, size=2, **attrs):
    return ops.MoeDistributeDispatchV2(x, ids, **layout(rank, size, **attrs)).expert_token_nums


X, IDS = np.ones((4, H), np.float16), np.tile(np.int32([0, 1]), (4, 1))


@pytest.mark.parametrize(
    ("function", "error", "checked", "ran"),
    [
        (lambda r, *xs: dispatch(*xs, 0), OperatorError, "ep_rank_id=0, but this is rank 1", "the rank 0, but this is"),
        (lambda r, *xs: dispatch(*xs, r, 4), OperatorError, "ep_world_size=4, but", "states the size 4, but"),
        (lambda r, *xs: dispatch(*xs, r, moe_expert_num=2 + 2 * r), CollectiveMismatch, "differs", "DispatchV2"),
        (lambda r, x, ids: dispatch(x[:, r:], ids, r), CollectiveMismatch, "differs", "DispatchV2"),
        (lambda r, x, _: ops.DistributeBarrier(x, group=WORLD, world_size=3), OperatorError, "world_size=3", "size 3"),
        (lambda r, x, _: ops.MatmulAlltoAll(x, X.T, group=WORLD, world_size=4), OperatorError, "size=4", "size 4"),
        (
            lambda r, x, _: (
                ops.GroupedMatMulAlltoAllv(
                    x, X.T[None], group=WORLD, ep_world_size=2, send_counts=[1, 3], recv_counts=[1 + 2 * r, 3]
                ).y
            ),
            CollectiveMismatch,
            "GroupedMatMulAlltoAllv",
            "GroupedMatMulAlltoAllv",
        ),
    ],
)
def test_ranks_that_disagree_are_named_by_check_and_by_the_run(function, error, checked, ran):
    graphs = [graph_of(lambda *xs, rank=rank: function(rank, *xs), X, IDS) for rank in range(2)]
    assert checked in str(ge_builder.check(graphs, groups={}).errors[0])
    with pytest.raises(error, match=ran):
        ge_builder.simulate(graphs, [[X, IDS]] * 2)


def test_different_numbers_of_tokens_need_global_bs():
    graphs = [graph_of(lambda *xs, r=r: dispatch(*xs, r), X[r:], IDS[r:]) for r in range(2)]
    assert [error.kind for error in ge_builder.check(graphs).errors] == ["mismatch"]
    with pytest.raises(CollectiveMismatch, match="DispatchV2"):
        ge_builder.simulate(graphs, [[X[r:], IDS[r:]] for r in range(2)])


def test_a_barrier_that_one_rank_misses_is_found():
    graphs = [graph_of(f, X) for f in (lambda x: ops.DistributeBarrier(x, group=WORLD, world_size=2), ops.Identity)]
    assert "DistributeBarrier" in str(ge_builder.check(graphs).errors[0])


@pytest.mark.parametrize("wrong", [-1, 2 * LOCAL])
def test_an_expert_that_does_not_exist_is_an_error(wrong):
    with pytest.raises(OutOfRangeError, match=f"(?s)holds {wrong}.*MoeDistributeDispatchV2"):
        simulated(lambda rank, *xs: dispatch(*xs, rank), [[X, IDS], [X, IDS * wrong]])


def test_a_tensor_parallel_group_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="tp_world_size"):
        simulated(lambda rank, *xs: dispatch(*xs, rank, tp_world_size=2), [[X, IDS]] * 2)


def test_ranks_for_shared_experts(rng):
    """Ranks 0 and 1 hold the first shared expert, 2 and 3 the second, and the other two the routed ones."""
    shared, routed = whole(rng, 2, 1, H, H), whole(rng, 2, LOCAL, H, H)
    mask, smooth = np.array([True, True, False]), rng.random((2 + 2 * LOCAL, H), np.float32)
    inputs = [[*tokens_of(rng, 3, 2 * LOCAL), w] for w in (*shared.repeat(2, 0), *routed)]

    def function(rank, x, ids, *others):
        attrs = layout(rank, 6, moe_expert_num=2 * LOCAL, shared_expert_num=2, shared_expert_rank_num=4)
        y, sent = layer(x, ids, *others, "V2", attrs, mask)
        return [y, sent.expand_x, ops.MoeDistributeDispatchV2(x, ids, smooth, quant_mode=2, **attrs).dynamic_scales]

    results = simulated(function, inputs)
    for (y, *_), (x, ids, weights, _) in zip(results, inputs, strict=True):
        total = np.einsum("tk,th,tkhn->tn", weights, x, np.concatenate(routed)[ids]) + x @ shared.sum((0, 1))
        np.testing.assert_array_equal(y, total * mask[:, None])
    arrived = [x for x, *_ in inputs[1::2]]
    np.testing.assert_array_equal(results[3][1], np.vstack([*(x[:2] for x in arrived), np.zeros((3, H))]))
    np.testing.assert_array_equal(results[3][2], dynamic(np.vstack(arrived) * smooth[1])[1])
    graphs = [graph_of(lambda *xs, r=r: function(r, *xs)[0], *own) for r, own in enumerate(inputs)]
    assert ge_builder.check(graphs).findings == ()
