"""Graphs on which a verdict could be false. What they compute is held against a simulation or NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import ge_builder
from ge_builder.error import ShardingError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.parallel import Weight, verify

FLOAT, BF16 = DataType.DT_FLOAT, DataType.DT_BF16
X = np.random.default_rng(0).standard_normal((4, 8))
W = np.random.default_rng(1).standard_normal((8, 8))
WORLD = {"group": "hccl_world_group"}


def graph_of(compute, dtype=FLOAT):
    b = GraphBuilder("g")
    return b.build_and_reset([compute(b, b.create_input(0, data_type=dtype, shape=[4, 8]))])


def verdict_of(whole, own, dtype=FLOAT):
    return ge_builder.prove(graph_of(whole, dtype), [graph_of(own, dtype)]).verdict


def differ(whole, own):
    a, b = (ge_builder.simulate([graph_of(f)], [[X.astype(np.float32)]])[0][0] for f in (whole, own))
    return not np.allclose(a, b, rtol=0.1, atol=0.1)


def padded(value):
    return lambda b, x: ge.SoftmaxV2(ge.PadV3(x, [0, 0, 0, 4], np.float32(value)), axes=[-1])


@pytest.mark.parametrize(("right", "wrong"), [(0, -np.inf), (-np.inf, 0), (0, 5)])
def test_the_number_that_pads_counts(right, wrong):
    assert differ(padded(right), padded(wrong))
    assert verdict_of(padded(right), padded(wrong)) == "refuted"
    assert verdict_of(padded(right), padded(right)) == "proved"


def quantised(low, high):
    def compute(b, x):
        codes = ge.ClipByValue(ge.Round(x * 32.0), np.float32(low), np.float32(high))
        return ge.Cast(ge.Cast(codes, dst_type=DataType.DT_INT8), dst_type=FLOAT) / 32.0

    return compute


def test_a_clamp_narrower_than_the_dtype_is_no_rounding():
    assert differ(quantised(-128, 127), quantised(0, 255))
    assert verdict_of(quantised(-128, 127), quantised(0, 255)) == "refuted"
    assert verdict_of(quantised(-128, 127), quantised(0, 127)) == "refuted"
    assert verdict_of(quantised(-128, 127), quantised(-8, 7)) == "refuted"
    assert verdict_of(quantised(-8, 7), quantised(-8, 7)) == "proved"
    assert verdict_of(quantised(-128, 127), quantised(-127, 127)) == "proved"


def masked(padding):
    """A softmax over 8 columns and 4 of padding, which `padding` hides."""
    is_padding = np.arange(12) >= 8
    return lambda b, x: ge.SoftmaxV2(padding(b, ge.Pad(x, [[0, 0], [0, 4]]), is_padding), axes=[-1])[:, :8]


def test_zero_times_infinity_is_not_zero():
    def by_select(b, x, where):
        return x + ge.SelectV2(b.create_const(where), np.float32(-np.inf), np.float32(0))

    def by_product(b, x, where):
        return x + ge.Cast(b.create_const(where), dst_type=FLOAT) * -np.inf

    assert differ(masked(by_select), masked(by_product))
    assert verdict_of(masked(by_select), masked(by_product)) == "refuted"


def test_a_weight_scaled_by_a_hundredth_more_is_another_in_bfloat16():
    def product(w):
        return lambda b, x: x @ b.create_const(w.astype(bfloat16))

    assert verdict_of(product(W), product(W * 1.01), BF16) != "proved"
    assert verdict_of(product(W), lambda b, x: product(W / 3)(b, x) * 3.0, BF16) == "proved"


@pytest.mark.parametrize("factor", [7 / 8, 1.01])
def test_the_rounding_of_constants_does_not_pile_up(factor):
    def layers(last):
        def compute(b, x):
            x = x * bfloat16(1.7)
            for k in range(6):
                x = x + x @ b.create_const((W + k).astype(bfloat16))
                x = x * ge.Rsqrt(ge.ReduceSum(x * x, [1], keep_dims=True) * bfloat16(0.13) + bfloat16(1e-5))
            return x * bfloat16(last)

        return compute

    assert verdict_of(layers(1.0), layers(factor), BF16) != "proved"
    assert verdict_of(layers(1.0), layers(1.0), BF16) == "proved"


def test_variables_that_are_paired_by_a_guess_refute_nothing():
    def gated(*names):
        def compute(b, x):
            own = {name[0]: b.create_variable(k, name, data_type=FLOAT, shape=[8, 8]) for k, name in enumerate(names)}
            return ge.Relu(x @ own["g"]) * (x @ own["u"])

        return compute

    assert verdict_of(gated("gate", "up"), gated("u0", "g0")) != "refuted"
    assert verdict_of(gated("gate", "up"), gated("up_0", "gate_0")) == "proved"


def test_a_sum_over_what_a_reduce_leaves_unspecified_is_not_proved():
    def twice(b, x):
        return ge.HcomAllReduce(ge.HcomReduce(x, root_rank=0, reduction="sum", **WORLD), reduction="sum", **WORLD)

    assert not ge_builder.prove(graph_of(lambda b, x: x * 4.0), [graph_of(twice), graph_of(twice)])


@pytest.mark.parametrize(("scale", "verdict"), [(64.0, "undecided"), (60.0, "refuted")])
def test_a_quantisation_with_a_collective_within_it_is_refuted_only_by_a_mistake(scale, verdict):
    def codes(y):
        y = ge.ClipByValue(ge.Round(y), np.float32(-128), np.float32(127))
        return ge.Cast(ge.Cast(y, dst_type=DataType.DT_INT8), dst_type=FLOAT)

    def own(rank):
        return lambda b, x: codes(ge.HcomAllGather(x[2 * rank : 2 * rank + 2] * scale, rank_size=2, **WORLD))

    proof = ge_builder.prove(graph_of(lambda b, x: codes(x * 64.0)), [graph_of(own(0)), graph_of(own(1))])
    assert proof.verdict == verdict
    if verdict != "refuted":
        whole = graph_of(lambda b, x: codes(x * 64.0))
        assert verify(lambda rank, size: graph_of(own(rank)) if size > 1 else whole, [X.astype(np.float32)], 2) == 0


def test_codes_that_one_side_keeps_as_floats_are_not_refuted():
    def fused(b, x):
        return ge.Cast(ge.AscendQuant(x, scale=20.0, offset=0.0), dst_type=FLOAT)

    def spelt(b, x):
        return ge.ClipByValue(ge.Round(x * 20.0), np.float32(-128), np.float32(127))

    assert not differ(fused, spelt)
    assert verdict_of(fused, spelt) != "refuted"


def test_a_quotient_of_two_rounded_numbers_is_not_refuted():
    def whole(b, x):
        return -ge.Tanh(-x * bfloat16(3) / bfloat16(7))

    assert verdict_of(whole, lambda b, x: ge.Tanh(x * bfloat16(0.3) / bfloat16(0.7)), BF16) != "refuted"


def test_a_factor_past_float64_is_undecided():
    assert verdict_of(*[lambda b, x: ge.Pow(x * 1e30, np.float32(20))] * 2) == "undecided"


def pipeline(factor):
    """The first stage declares no outputs, and leaves its norm's statistics unused."""

    def build(rank, size):
        b, link = GraphBuilder("g"), {"sr_tag": 0, **WORLD}
        x = b.create_input(0, data_type=FLOAT, shape=[4, 8])
        if rank == 0:
            y = ge.RmsNorm(x, W[0].astype(np.float32))[0]
        else:
            y = ge.HcomReceive(b, src_rank=0, shape=[4, 8], dtype=FLOAT, **link) * factor
        if rank < size - 1:
            ge.HcomSend(y, dest_rank=1, **link)
            return b.build_and_reset([])
        return b.build_and_reset([ge.Tanh(y)])

    return build


@pytest.mark.filterwarnings("ignore:HcomSend.*reaches no output")
def test_verify_takes_a_pipeline():
    assert verify(pipeline(1.0), [X.astype(np.float32)], 2) < 1e-6
    with pytest.raises(ShardingError, match=r"(?s)output 0 of rank 1 departs.*Mul"):
        verify(pipeline(2.0), [X.astype(np.float32)], 2)


@pytest.mark.parametrize("declared", [False, True])
def test_a_partial_sum_that_a_stage_leaves_unused_reaches_no_output(declared):
    w = Weight([16, 8], FLOAT, name="w")

    def build(rank):
        b = GraphBuilder("g")
        x = b.create_input(0, data_type=FLOAT, shape=[4, 8])
        y = x @ b.create_const(w[8 * rank : 8 * rank + 8])
        return b.build_and_reset([ge.Relu(x)] if rank else [y] * declared)

    assert ("reaches an output" in str(ge_builder.check([build(0), build(1)]))) == declared


@pytest.mark.parametrize(
    "detour",
    [
        lambda x: ge.Square(ge.Sqrt(x)),
        lambda x: ge.Sqrt(x) * ge.Sqrt(x),
        lambda x: ge.Reciprocal(ge.Square(ge.Rsqrt(x))),
        lambda x: ge.Exp(ge.Log(x)),
        lambda x: x + np.float32(np.inf) - np.float32(np.inf),
    ],
)
def test_a_nan_that_only_the_ranks_make_does_not_cancel(detour):
    assert np.isnan(ge_builder.simulate([graph_of(lambda b, x: detour(x))], [[X.astype(np.float32)]])[0][0]).any()
    assert verdict_of(lambda b, x: ge.Identity(x), lambda b, x: detour(x)) == "refuted"


@pytest.mark.parametrize("positive", [lambda x: ge.Square(x) + 1.0, ge.Exp, ge.Abs])
def test_the_root_of_what_is_never_negative_cancels(positive):
    whole, own = (lambda b, x: x * positive(x)), (lambda b, x: x * ge.Square(ge.Sqrt(positive(x))))
    assert verdict_of(whole, own) == "proved"


@pytest.mark.parametrize(("factor", "verdict"), [(2.0, "proved"), (3.0, "refuted")])
def test_a_reshape_to_a_fixed_shape_settles_a_size_that_varies(factor, verdict):
    def build(compute):
        b = GraphBuilder("g")
        return b.build_and_reset([compute(ge.Reshape(b.create_input(0, data_type=FLOAT, shape=[-1, 8]), [5, 2, 4]))])

    assert ge_builder.prove(build(lambda x: x + x), [build(lambda x: x * factor)]).verdict == verdict
