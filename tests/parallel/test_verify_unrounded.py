"""`verify` compares without rounding, and names the first wrong node."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ge_builder.error import ShardingError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.es.graph_builder import InputType
from ge_builder.parallel import verify
from tests.support import shardings
from tests.support.shardings import F, H, Rank, T

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
BF16 = ml_dtypes.bfloat16
X = np.random.default_rng(0).standard_normal((T, F))


def builder_of(body, dtype=np.float32, mistake=""):
    def build(rank, size):
        p = Rank(rank, size, mistake, dtype)
        return p.b.build_and_reset([body(p)])

    return build


def partial(p, factor=1):
    return p.input(T, F)[:, p.span(F)] @ (p.w("w", F, H)[p.span(F)] * factor).astype(p.dtype)


def subgraph(body, count=1, name="inner"):
    builder = GraphBuilder(name)
    return builder.build_and_reset(body(*(builder.create_input(index) for index in range(count))))


def behind_a_branch(x):
    """The proof does not follow control flow, so this leaves `verify` with the numbers alone."""
    return ge.PartitionedCall([x], 1, subgraph(lambda x: [ge.Identity(x)]))[0]


@pytest.mark.parametrize("last", [ge.Identity, behind_a_branch])
@pytest.mark.parametrize("scale", [1, 0.3])
def test_a_small_doubled_bias_fails_in_bfloat16(scale, last):
    def body(p):
        y, bias = partial(p) * p.k(scale), np.full(H, 0.02, BF16)
        return last(p.sum(y + bias) if p.m else p.sum(y) + bias)

    assert verify(builder_of(body, BF16), [X.astype(BF16)], 2) < 1e-12
    with pytest.raises(ShardingError, match=r"Add_\d+ at test_verify_unrounded.py(?s:.*)counted on every rank"):
        verify(builder_of(body, BF16, "bias"), [X.astype(BF16)], 2)


@pytest.mark.parametrize("last", [ge.Identity, behind_a_branch])
@pytest.mark.parametrize(
    "body",
    [
        lambda p: p.sum(partial(p) + (p.w("b", H) / p.n).astype(BF16)),
        lambda p: partial(p) * p.k(0.3) if p.one else p.sum(partial(p, 0.3)),
        lambda p: p.sum(p.sum(partial(p)) * p.k(1 / p.n)),
    ],
    ids=["a divided bias", "a folded factor", "a third"],
)
def test_constants_that_were_rounded_differently_pass(body, last):
    assert 1e-5 < verify(builder_of(lambda p: last(body(p)), BF16), [X.astype(BF16)], 3) < 0.01


@pytest.mark.parametrize("last", [ge.Identity, behind_a_branch])
@pytest.mark.parametrize("mistake", ["missing", "twice", "max", "bias", "residual", "early", "rows", "up_bias"])
def test_the_first_wrong_line_is_named_without_scopes(mistake, last):
    function, kinds, *_ = shardings.SHARDINGS["mlp"]
    with pytest.raises(ShardingError, match=f"Mistake: {kinds[mistake]}") as caught:
        verify(builder_of(lambda p: last(function(p)), BF16, mistake), [X[:, :H].astype(BF16)], 3)
    line = int(re.search(r"layers.py:(\d+)", str(caught.value))[1])
    assert (
        mistake in Path(shardings.layers.__file__).read_text().splitlines()[line - 1].partition("# blame:")[2].split()
    )


@pytest.mark.parametrize("seed", range(10))
def test_ranks_that_quantise_their_own_activations_pass(seed):
    x = np.random.default_rng(seed).standard_normal((T, F)).astype(np.float32)
    assert verify(builder_of(shardings.layers.own_activation_scales), [x], 2 + seed % 3) < 1e-12


@pytest.mark.slow
def test_ranks_that_quantise_their_own_weights_pass():
    def body(p):
        w = p.w("w", F, H)[p.span(F)].astype(np.float32)
        scales = np.abs(w).max(0) / 127
        codes = np.round(w / scales).astype(np.int8)
        return p.sum(ge.WeightQuantBatchMatmulV2(p.input(T, F)[:, p.span(F)], codes, scales.astype(BF16)))

    assert 1e-3 < verify(builder_of(body, BF16), [X.astype(BF16)], 2) < 0.04


def test_an_overflow_on_the_ranks_alone_fails():
    def body(p):
        return p.sum(p.input(1)) / p.k(p.n)

    with pytest.raises(ShardingError, match="overflows its dtype"):
        verify(builder_of(body, np.float16), [np.float16([60000])], 2)


@pytest.mark.parametrize("as_input", [False, True])
def test_a_write_in_a_loop_counts(as_input):
    def body(p):
        y = partial(p)
        if as_input:
            total = p.b.create_input(1, type_str=InputType.REF_DATA, data_type=np.float32, shape=[T, H])
        else:
            total = p.b.create_variable(0, "total", value=np.zeros((T, H), np.float32))
        again = subgraph(lambda count, *_: [count < 3], 3, "again")
        step = subgraph(lambda count, total, y: [count + 1, ge.AssignAdd(total, y), y], 3)
        count, *_ = ge.While([p.b.create_const(np.int64(0)), total, y if p.m else p.sum(y)], 3, again, step)
        after = ge.Identity(total)
        p.b.add_control_dependency(after, [count])
        return after

    feeds = [X.astype(np.float32), np.zeros((T, H), np.float32)][: 1 + as_input]
    assert verify(builder_of(body), feeds, 2) < 1e-12
    with pytest.raises(ShardingError, match="departs"):
        verify(builder_of(body, mistake="missing"), feeds, 2)
    assert not any(feed.any() for feed in feeds[1:])


def test_a_variable_without_a_value_and_inputs_by_name():
    def build(rank, size):
        builder = GraphBuilder()
        total = ge.HcomAllReduce(builder.create_input(0, name="x"), reduction="sum", group="hccl_world_group")
        return builder.build_and_reset([ge.Assign(builder.create_variable(0, "total"), total)])

    assert verify(build, lambda _, size: {"x": (X / size).astype(BF16)}, 3) < 0.01
    with pytest.raises(ShardingError, match="surplus reduction"):
        verify(build, {"x": X.astype(BF16)}, 3)
