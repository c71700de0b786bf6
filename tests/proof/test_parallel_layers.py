"""Everything that `ge_builder.parallel` builds is proved."""

import numpy as np
import pytest

import ge_builder
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.parallel import KvCache, Linear, TensorParallel, Weight
from tests.support.weightless import GPT2, LLAMA, LLAMA_70B, sample_graphs

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
HALF, HIDDEN, SIZE = DataType.DT_FLOAT16, 10, 4
SIZES = [pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]


def weights(kind):
    """A function that gives each name one weight, for every rank."""
    rng, made = np.random.default_rng(0), {}

    def weight(name, *shape):
        if name not in made:
            made[name] = rng.standard_normal(shape).astype(np.float16) if kind == "arrays" else Weight(shape, HALF)
        return made[name]

    return weight


def linear(w, name, outputs, inputs):
    return Linear(w(name, outputs, inputs), w(f"{name}.bias", outputs))


def column_and_row(tp, w, x, _):
    hidden = ge.Relu(tp.column_linear("up", x, linear(w, "up", 7, HIDDEN)))
    return tp.row_linear("down", hidden, linear(w, "down", HIDDEN, 7))


def gated_mlp(tp, w, x, _):
    gate, up, down = linear(w, "gate", 9, HIDDEN), linear(w, "up", 9, HIDDEN), linear(w, "down", HIDDEN, 9)
    return x + tp.gated_mlp("mlp", ge.RmsNorm(x, tp.replicated("norm", w("gamma", HIDDEN))).y, gate, up, down)


def attention(heads, kv_heads, cached=False):
    def layer(tp, w, x, builder):
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        parts = [linear(w, name, count * SIZE, HIDDEN) for name, count in counts.items()]
        cache = KvCache(16, builder.create_input(1, data_type=DataType.DT_INT64, shape=[1])) if cached else None
        output = linear(w, "o", HIDDEN, heads * SIZE)
        return tp.attention("attn", x, *parts, output, heads=heads, kv_heads=kv_heads, cache=cache)

    return layer


LAYERS = {
    "column and row": column_and_row,
    "gated MLP": gated_mlp,
    "uneven heads": attention(5, 5),
    "uneven KV heads": attention(10, 5),
    "replicated KV heads": attention(8, 2),
    "one KV head, cached": attention(5, 1, cached=True),
    "uneven KV heads, cached": attention(10, 5, cached=True),
}


def proof_of(body, size, kind, shape, dtype=HALF, sequence_parallel=False, **options):
    w = weights(kind)

    def build(rank, size):
        builder = GraphBuilder()
        tp = TensorParallel(builder, rank, size, sequence_parallel=sequence_parallel)
        x = builder.create_input(0, data_type=dtype, shape=shape)
        return builder.build_and_reset([body(tp, w, x, builder)])

    ranks = [build(rank, size) for rank in range(size)]
    assert not ge_builder.check(ranks).warnings
    return ge_builder.prove(build(0, 1), ranks, **options)


def layer_cases():
    """Each layer in each form. The sizes take turns, so that every form meets 2, 3 and 4 ranks."""
    forms = [("arrays", 5, True), ("weightless", "tokens", False), ("arrays", 1, False), ("weightless", 12, True)]
    for k, name in enumerate(LAYERS):
        for j, form in enumerate([*forms, ("weightless", -1, True)]):
            yield pytest.param(name, *form, 2 + (j + k) % 3, marks=[pytest.mark.slow] * (j > 1))


@pytest.mark.parametrize(("name", "kind", "tokens", "sequence_parallel", "size"), list(layer_cases()))
def test_a_layer_is_proved(name, kind, tokens, sequence_parallel, size):
    def body(tp, w, x, builder):
        return tp.gather_tokens(LAYERS[name](tp, w, tp.split_tokens(x), builder))

    proof = proof_of(body, size, kind, [1, tokens, HIDDEN], sequence_parallel=sequence_parallel)
    assert proof.ok, proof


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("kind", "tokens"), [("arrays", 5), ("weightless", -1)])
@pytest.mark.parametrize(("gather", "sequence_parallel"), [(True, False), (False, True)])
def test_a_tied_vocabulary_is_proved(gather, sequence_parallel, kind, tokens, size):
    def body(tp, w, ids, _):
        table = w("table", 11, HIDDEN)
        return tp.output_head("head", ge.Tanh(tp.embedding("embed", ids, table)), table, gather=gather)

    sharded = None if gather else {0: -1}
    proof = proof_of(body, size, kind, [2, tokens], DataType.DT_INT32, sequence_parallel, sharded=sharded)
    assert proof.ok, proof


@pytest.mark.parametrize("size", SIZES)
def test_gathered_columns_are_proved(size):
    def body(tp, w, x, _):
        return tp.column_linear("up", x, linear(w, "up", 7, HIDDEN), gather=True)

    assert proof_of(body, size, "arrays", [-1, HIDDEN]).ok


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prefill", "decode"])
@pytest.mark.parametrize(("config", "size"), [(LLAMA, 2), (LLAMA, 3), (LLAMA, 4), (GPT2, 3)])
def test_the_sample_is_proved(config, name, size):
    graph, ranks = sample_graphs(config, size, name)
    proof = ge_builder.prove(graph, ranks)
    assert proof.ok, proof
    assert not ge_builder.check(ranks).findings


@pytest.mark.slow
def test_a_weightless_70b_that_lacks_one_all_reduce_is_warned_of_and_refuted():
    graph, ranks = sample_graphs(LLAMA_70B, 8, unreduced="layers.40.attn")
    (warning,) = ge_builder.check(ranks).warnings
    assert warning.kind == "sum" and "(layers.40.attn" in warning.message and "models.py:50" in warning.message
    proof = ge_builder.prove(graph, ranks)
    assert (proof.verdict, proof.node.scope, proof.node.line) == ("refuted", "layers.40", 50)
