import ml_dtypes
import numpy as np
import pytest

import ge_builder
from ge_builder.error import CollectiveMismatch, OperatorError, PortabilityWarning, UnsupportedError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.graph import DataType
from tests.support.collectives import WORLD, after, all_reduce, loop, simulated
from tests.support.graphs import compute, graph_of

SIZE, K = 3, 256
pytestmark = pytest.mark.filterwarnings("ignore:.*the group's size is")


def draw(rng, dtype, *shapes):
    """For each rank, one array per shape."""
    return [[(rng.standard_normal(shape) / 4).astype(dtype) for shape in shapes] for _ in range(SIZE)]


def exact(inputs):
    return [[x.astype(np.float64) for x in own] for own in inputs]


def assert_close(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    tolerance = 3 * float(ml_dtypes.finfo(dtype).eps) * np.abs(expected).max()
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_rank_adds_its_bias_and_x3_before_the_sum(rng, dtype):
    inputs = draw(rng, dtype, (2, 4, K), (5, K), (5,), (2, 4, 5))
    results = simulated(lambda rank, *xs: ops.MatmulAllReduce(*xs, group=WORLD, is_trans_b=True), inputs)
    for (y,) in results:
        assert_close(y, sum(a @ b.T + bias + x3 for a, b, bias, x3 in exact(inputs)), dtype)


def test_the_int8_form(rng):
    inputs = [
        [
            *(rng.integers(-128, 128, shape, np.int8) for shape in ((4, K), (K, 5))),
            rng.integers(-9999, 9999, 5, np.int32),
            rng.standard_normal((4, 5)).astype(np.float16),
            *(rng.random(n, np.float32) / 100 for n in (5, 4)),
        ]
        for _ in range(SIZE)
    ]

    def function(rank, a, b, bias, x3, scale, per_token):
        return ops.MatmulAllReduce(a, b, bias, x3, None, None, scale, per_token, group=WORLD)

    expected = sum((a @ b + bias) * scale * rows[:, None] + x3 for a, b, bias, x3, scale, rows in exact(inputs))
    assert_close(simulated(function, inputs)[1][0], expected, np.float16)


@pytest.mark.parametrize("rows", [0, 64])
def test_the_weight_only_form(rng, rows):
    scales = (K // rows, 5) if rows else (5,)
    inputs = [[*own, rng.integers(-8, 8, (K, 5), np.int8)] for own in draw(rng, np.float16, (4, K), scales, scales)]

    def function(rank, x, scale, offset, weight):
        return ops.MatmulAllReduce(x, weight, None, None, scale, offset, group=WORLD, antiquant_group_size=rows)

    def spread(x):
        return x.repeat(rows, axis=0) if rows else x

    expected = sum(x @ ((weight + spread(offset)) * spread(scale)) for x, scale, offset, weight in exact(inputs))
    assert_close(simulated(function, inputs)[0][0], expected, np.float16)


@pytest.mark.parametrize("rank_size", [0, SIZE])
def test_gather_then_scatter_as_in_sequence_parallelism(rng, rank_size):
    def function(rank, x, up, down):
        hidden = ops.AllGatherMatmul(x, up, group=WORLD, rank_size=rank_size)
        assert list(hidden.y.shape) == [2 * rank_size or -1, K]
        return [ops.MatmulReduceScatter(hidden.y, down, group=WORLD, rank_size=rank_size), hidden.gather_out]

    inputs = draw(rng, np.float16, (2, K), (K, K), (K, 5))
    whole = np.concatenate([own[0] for own in inputs])
    total = sum(whole @ up @ down for _, up, down in exact(inputs))
    for rank, (y, gathered) in enumerate(simulated(function, inputs)):
        np.testing.assert_array_equal(gathered, whole)
        assert_close(y, np.split(total, SIZE)[rank], np.float16)
    report = ge_builder.check([graph_of(lambda *xs: function(0, *xs), *inputs[0])] * SIZE)
    assert (report.matched, report.findings) == (2, ())


A, B = np.ones((4, K), np.float16), np.ones((K, 2), np.float16)


def test_without_gather_out_and_behind_a_control_edge():
    def function(a, b):
        result = ops.AllGatherMatmul(a, b, group=WORLD, is_gather_out=False)
        return [result.y, result.gather_out, after(b, result.y)]

    y, gathered, _ = compute(function, A, B)
    assert (y.tolist(), gathered.shape) == ([[K, K]] * 4, (0,))


def test_a_size_of_group_that_an_a2_lacks_warns_at_the_call_or_else_in_the_run():
    with pytest.warns(PortabilityWarning, match="group's size is 3, and the boards take 2, 4, 8"):
        graph_of(lambda a, b: ops.AllGatherMatmul(a, b, group=WORLD, rank_size=3), A, B)
    with pytest.warns(PortabilityWarning, match="MatmulAllReduce .* size is 3, and the boards take 1, 2, 4, 8"):
        simulated(lambda rank, a, b: ops.MatmulAllReduce(a, b, group=WORLD), [[A, B]] * 3)


def test_the_scale_and_not_x3_sets_the_dtype_of_the_int8_form():
    def function(a, x3):
        return ops.MatmulAllReduce(a, a, None, x3, None, None, np.float32([1]), np.float32([1]), group=WORLD)

    with pytest.warns(PortabilityWarning, match="x3 .* must have the dtype"):
        (y,) = compute(function, np.int8([[2]]), np.ones((1, 1), ml_dtypes.bfloat16))
    assert (y.dtype, y.tolist()) == (np.float16, [[5]])


def test_a_quantised_transfer_of_batched_tokens(rng):
    tokens, first, second = np.float32([1, 2, 0.5, 1, 4, 2]), np.float16([1, 2]), np.float16([4, 1])
    inputs = [[rng.integers(-9, 9, shape, np.int8) for shape in ((2, 3, 8), (8, 2))] for _ in range(2)]

    def function(rank, a, b):
        return ops.MatmulAllReduce(a, b, None, None, None, None, np.float32([0.5]), tokens, first, second, group=WORLD)

    terms = [np.rint(a @ b / 2 * tokens.reshape(2, 3, 1) / first).clip(-128, 127) for a, b in exact(inputs)]
    expected = np.rint(sum(terms) * first / second).clip(-128, 127) * second
    np.testing.assert_array_equal(simulated(function, inputs)[0][0], expected)


@pytest.mark.parametrize("rows", [(2, 3), (6,)])
def test_the_residual_is_added_once_and_then_normalised(rng, rows):
    inputs = draw(rng, np.float16, (*rows, K), (K, 5), (5,), (2, 3, 5), (5,))

    def function(rank, *operands):
        return ops.MatmulAllReduceAddRmsNorm(*operands, group=WORLD, epsilon=0.01)

    total = sum(a @ b + bias for a, b, bias, *_ in exact(inputs)).reshape(2, 3, 5)
    for (y, norm), (*_, residual, gamma) in zip(simulated(function, inputs), exact(inputs), strict=True):
        assert_close(y, t := total + residual, np.float16)
        assert_close(norm, t / np.sqrt((t * t).mean(-1, keepdims=True) + 0.01) * gamma, np.float16)
    report = ge_builder.check([graph_of(lambda *xs: function(0, *xs), *inputs[0])] * SIZE)
    assert (report.matched, report.findings) == (1, ())


def test_y_dtype_sets_the_result():
    (y,) = compute(lambda a, b: ops.MatmulAllReduce(a, b, group=WORLD, y_dtype=DataType.DT_FLOAT), A, B)
    assert (y.dtype, y[0, 0]) == (np.float32, K)


def test_a_mismatch_names_the_operator_that_was_called():
    with pytest.raises(CollectiveMismatch, match=r"rank 1 +MatmulAllReduce +sum +float16\[3,2\] +test_fused"):
        simulated(lambda rank, a, b: ops.MatmulAllReduce(a, b, group=WORLD), [[A, B], [A[:3], B]])


def test_check_and_a_run_tell_the_fused_operator_from_the_plain_one():
    fused = graph_of(lambda a, b: ops.MatmulAllReduce(a, b, group=WORLD), A, B)
    plain = graph_of(lambda a, b: all_reduce(ops.MatMul(a, b)), A, B)
    assert [error.kind for error in ge_builder.check([fused, plain]).errors] == ["mismatch"]
    with pytest.raises(CollectiveMismatch, match=r"rank 0 +MatmulAllReduce .*\n +rank 1 +HcomAllReduce"):
        ge_builder.simulate([fused, plain], [[A, B]] * 2)


def test_check_finds_rows_that_do_not_divide_among_a_group_whose_size_was_left_open():
    graph = graph_of(lambda a, b: ops.MatmulReduceScatter(a[:4], b, group=WORLD), A, B)
    assert ge_builder.check([graph] * 2).findings == ()
    (error,) = ge_builder.check([graph] * 3).errors
    assert error.kind == "misfit" and "4 rows of x1 float16[4,256] don't divide among 3 ranks" in error.message


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: ops.MatmulAllReduce(a, a, group=WORLD), "MatmulAllReduce: .* disagree on the inner axis"),
        (lambda a, b: ops.MatmulAllReduce(a, b, None, a, group=WORLD), "x3 .* must have the shape of the product"),
        (lambda a, b: ops.MatmulAllReduce(a, b, group=WORLD, reduce_op="max"), "reduce_op='max' is not valid"),
        (lambda a, b: ops.MatmulAllReduce(a, ops.Cast(b, dst_type=DataType.DT_INT8), group=WORLD), "antiquant_scale"),
        (lambda a, b: ops.MatmulAllReduce(a, b, pertoken_scale=b, group=WORLD), "needs dequant_scale"),
        (lambda a, b: ops.AllGatherMatmul(a, b, group=WORLD, gather_index=1), "gather_index=1 is not valid"),
        (lambda a, b: ops.MatmulReduceScatter(a, b, group=WORLD, rank_size=3), "4 rows .* among 3 ranks"),
    ],
)
def test_a_wrong_call_raises_at_once(function, message):
    with pytest.raises(OperatorError, match=message):
        graph_of(function, A, B)


def test_limits_warn_and_dynamically_quantised_transfers_are_refused():
    with pytest.warns(PortabilityWarning, match="inner axis has 8 elements"):
        graph_of(lambda a, b: ops.MatmulReduceScatter(a, b, group=WORLD), A[:, :8], B[:8])
    with pytest.raises(UnsupportedError, match="comm_quant_mode can't run on the CPU"):
        compute(lambda a, b: ops.MatmulAllReduce(a, b, comm_quant_mode=1, group=WORLD), A, B)


@pytest.mark.parametrize("shape", [(0, K), (2, 0)])
def test_empty_operands_behind_open_sizes(shape):
    builder = GraphBuilder()
    a, b = (builder.create_input(index, data_type=DataType.DT_FLOAT16, shape=[-1, -1]) for index in range(2))
    outputs = [
        ops.MatmulAllReduce(a, b, group=WORLD),
        ops.AllGatherMatmul(a, b, group=WORLD).y,
        ops.MatmulReduceScatter(a, b, group=WORLD),
    ]
    feeds = [np.ones(shape, np.float16), np.ones((shape[1], 3), np.float16)]
    results = ge_builder.simulate([builder.build_and_reset(outputs)] * 2, [feeds] * 2)[0]
    for y, rows in zip(results, (shape[0], shape[0] * 2, shape[0] // 2), strict=True):
        np.testing.assert_array_equal(y.numpy(), np.zeros((rows, 3), np.float16), strict=True)


def test_check_accepts_undeclared_operands_and_what_only_a_board_runs():
    builder = GraphBuilder()
    a, b = builder.create_inputs(2)
    quantised = [builder.create_const(x.astype(np.int8)) for x in (A, B)]
    outputs = [
        ops.AllGatherMatmul(a, b, group=WORLD, is_gather_out=False).y,
        ops.MatmulReduceScatter(a, b, group=WORLD),
        ops.MatmulAllReduce(*quantised, dequant_scale=np.ones(2, np.uint64), group=WORLD),
    ]
    report = ge_builder.check([builder.build_and_reset(outputs)] * 2)
    assert report and report.matched == 3


def test_inside_a_loop():
    def square(x):
        half = ops.Cast(x, dst_type=DataType.DT_FLOAT16)
        return ops.MatmulAllReduce(half, half, group=WORLD, y_dtype=DataType.DT_FLOAT)

    inputs = [[np.eye(2, dtype=np.float32), np.int32(2)]] * 2
    assert simulated(lambda rank, x, passes: loop(passes, x, square), inputs)[0][0].tolist() == [[8, 0], [0, 8]]
