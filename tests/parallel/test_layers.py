import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.numpy import save_file

import ge_builder
from ge_builder.error import GeError, InvalidValueError, OperatorError, OutOfRangeError, ShardingError, VariableError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.parallel import KvCache, Linear, TensorParallel, Weight, shard
from tests.support.layers import assert_all_close, builder_of, on_ranks

T = torch.from_numpy
HIDDEN = 10


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("shape", [(5, HIDDEN), (2, 5, HIDDEN)])
@pytest.mark.parametrize("options", [{}, {"sequence_parallel": True}, {"sequence_parallel": True, "open_axis": -2}])
def test_column_then_row_adds_each_bias_once(normal, world_size, shape, options):
    x, up, down = normal(*shape), Linear(normal(7, HIDDEN), normal(7)), Linear(normal(4, 7), normal(4))
    if "open_axis" in options:
        options = options | {"open_axis": len(shape) - 2}

    def layer(tp, x):
        hidden = ge.Relu(tp.column_linear("up", tp.split_tokens(x), up))
        return tp.gather_tokens(tp.row_linear("down", hidden, down))

    expected = F.linear(F.relu(F.linear(T(x), *map(T, up))), *map(T, down))
    assert_all_close(on_ranks(world_size, layer, x, **options), expected)


def test_sequence_parallelism_has_no_all_reduce(normal):
    def layer(tp, x):
        return tp.gated_mlp("mlp", tp.split_tokens(x), normal(8, HIDDEN), normal(8, HIDDEN), normal(HIDDEN, 8))

    graph = builder_of(layer, normal(4, HIDDEN), sequence_parallel=True)(0, 2)
    assert [n.type for n in graph.get_all_nodes() if "Hcom" in n.type] == ["HcomAllGather", "HcomReduceScatter"]


@pytest.mark.parametrize("outputs", [6, 7])
def test_a_gathered_column_layer(normal, outputs):
    x, weight = normal(2, 3, HIDDEN), normal(outputs, HIDDEN)
    assert_all_close(on_ranks(3, lambda tp, x: tp.column_linear("c", x, weight, gather=True), x), x @ weight.T)


@pytest.mark.parametrize(("activation", "oracle"), [(None, F.silu), (ge.GeluV2, F.gelu)])
def test_gated_mlp(normal, activation, oracle):
    x, gate, up, down = normal(3, HIDDEN), Linear(normal(7, HIDDEN), normal(7)), normal(7, HIDDEN), normal(HIDDEN, 7)
    results = on_ranks(3, lambda tp, x: tp.gated_mlp("mlp", x, gate, up, down, activation=activation), x)
    assert_all_close(results, F.linear(oracle(F.linear(T(x), *map(T, gate))) * F.linear(T(x), T(up)), T(down)))


def test_a_tied_vocabulary_of_50257_on_four_ranks(normal):
    table, ids = normal(50257, 4), np.array([[0, 12564, 12565, 37692, 37693, 50256]])

    def layer(tp, ids):
        return tp.output_head("head", tp.embedding("embed", ids, table), table)

    assert_all_close(on_ranks(4, layer, ids), table[ids] @ table.T)
    variables = [n for n in builder_of(layer, ids)(3, 4).get_all_nodes() if n.type == "Variable"]
    assert [(n.name, n.get_output_desc(0).shape) for n in variables] == [("embed.weight", [4, 12564])]
    for outside in (-1, 50257):
        with pytest.raises(OutOfRangeError):
            on_ranks(4, layer, np.array([[outside]]))


def torch_attention(x, weights, heads, kv_heads, rotary=None, causal=True):
    q, k, v = (
        F.linear(T(x), T(w)).unflatten(-1, (n, -1)).transpose(1, 2)
        for w, n in zip(weights, (heads, kv_heads, kv_heads), strict=False)
    )
    if rotary is not None:
        cos, sin = map(T, rotary)
        q, k = (t * cos + torch.cat([-t[..., 2:], t[..., :2]], -1) * sin for t in (q, k))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return F.linear(y.transpose(1, 2).flatten(2), T(weights[3])).numpy()


def attention_weights(normal, heads, kv_heads):
    return [
        normal(heads * 4, HIDDEN),
        normal(kv_heads * 4, HIDDEN),
        normal(kv_heads * 4, HIDDEN),
        normal(HIDDEN, heads * 4),
    ]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "world_size"), [(9, 3, 1), (9, 3, 2), (9, 3, 4), (9, 3, 9), (4, 1, 3), (5, 5, 2)]
)
@pytest.mark.parametrize("causal", [True, False])
def test_attention_in_float16_raises_no_warning(normal, heads, kv_heads, world_size, causal):
    x, weights = normal(2, 5, HIDDEN) * 4, attention_weights(normal, heads, kv_heads)

    def layer(tp, x):
        return tp.attention("attn", x, *weights, heads=heads, kv_heads=kv_heads, causal=causal)

    results = on_ranks(world_size, layer, x.astype(np.float16), dtype=DataType.DT_FLOAT16)
    assert_all_close(results, torch_attention(x, weights, heads, kv_heads, causal=causal), 5e-3)


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_prefill_and_decode_share_weights_and_cache(normal):
    x, weights, reads = normal(2, 7, HIDDEN) * 4, attention_weights(normal, 9, 3), []
    rotary = [normal(1, 1, 7, 4), normal(1, 1, 7, 4)]
    counted = [Weight(w.shape, w.dtype, lambda region, w=w: reads.append(w[region].size) or w[region]) for w in weights]

    def build(tokens, rank, world_size):
        builder = GraphBuilder()
        shapes = [[2, tokens, HIDDEN], [1, 1, tokens, 4], [1, 1, tokens, 4]]
        x, *tables = (builder.create_input(k, data_type=DataType.DT_FLOAT, shape=s) for k, s in enumerate(shapes))
        cache = KvCache(16, builder.create_input(3, data_type=DataType.DT_INT64, shape=[2]))
        tp = TensorParallel(builder, rank, world_size)
        return builder.build_and_reset(
            [tp.attention("attn", x, *counted, heads=9, kv_heads=3, rotary=tables, cache=cache)]
        )

    simulator = ge_builder.Simulator(2)
    simulator.add_graph(0, lambda *place: build(-1, *place))
    simulator.add_graph(1, lambda *place: build(1, *place))
    assert reads == []
    expected = torch_attention(x, weights, 9, 3, rotary)
    for graph_id, start, end in ((0, 0, 3), (0, 3, 5), (1, 5, 6), (1, 6, 7)):
        feeds = [x[:, start:end], *(table[:, :, start:end] for table in rotary), np.array([start, start])]
        results = simulator.run_graph(graph_id, [feeds] * 2)
        assert_all_close([outputs[0].numpy() for outputs in results], expected[:, start:end])
    assert sum(reads) == sum(w.size for w in weights)


def test_what_cannot_be_split_is_refused_with_the_sizes_that_can(normal):
    x = normal(2, HIDDEN)
    with pytest.raises(ShardingError, match="attn: 2 attention heads can't be split over 3 ranks; use 1 to 2"):
        on_ranks(3, lambda tp, x: tp.attention("attn", x, *attention_weights(normal, 2, 2), heads=2), x)
    with pytest.raises(ShardingError, match=r"2 outputs .* use 1 to 2"):
        on_ranks(3, lambda tp, x: tp.column_linear("c", x, normal(2, HIDDEN)), x)
    with pytest.raises(ShardingError, match="takes its 5 of the weight's 10 inputs, but x has 10"):
        on_ranks(2, lambda tp, x: tp.row_linear("r", x, normal(2, HIDDEN)), x)
    with pytest.raises(ShardingError, match="need 8 features in key, which has 4"):
        on_ranks(1, lambda tp, x: tp.attention("attn", x, *attention_weights(normal, 2, 1), heads=2), x)


def test_a_weight_with_no_data_builds_and_says_why_it_cannot_run(normal):
    with pytest.raises(VariableError, match=r"huge\.weight"):
        on_ranks(2, lambda tp, x: tp.column_linear("huge", x, Weight([10**11, HIDDEN], np.float32)), normal(1, HIDDEN))


def test_a_graph_keeps_a_copy_of_its_part_and_not_the_array(normal):
    x, weight = normal(2, HIDDEN), normal(6, HIDDEN)
    expected, alive = x @ weight.T, weakref.ref(weight)
    graphs = [builder_of(lambda tp, x, w=weight: tp.column_linear("c", x, w), x)(rank, 2) for rank in range(2)]
    weight[:] = 0
    del weight
    assert alive() is None
    assert_all_close([np.concatenate([y for (y,) in ge_builder.simulate(graphs, [[x]] * 2)], -1)], expected)


def test_lazy_slices_of_files(normal):
    x, weight = normal(2, HIDDEN), normal(7, HIDDEN)
    save_file({"w": weight, "turned": np.pad(weight, [(2, 1), (0, 0)]).T.copy()}, "w.safetensors")
    np.save("w.npy", weight)
    for lazy in (
        np.load("w.npy", mmap_mode="r"),
        torch.nn.Parameter(T(weight)),
        safe_open("w.safetensors", "numpy").get_slice("w"),
        Weight.from_safetensors("w.safetensors", "turned").T[2:-1],
    ):
        results = on_ranks(2, lambda tp, x, lazy=lazy: tp.column_linear("c", x, lazy), x)
        assert_all_close([np.concatenate(results, -1)], x @ weight.T)


def test_shard_splits_as_numpy_does():
    for size, world_size in ((7, 3), (2, 4), (8, 4)):
        parts = [list(range(size))[shard(size, rank, world_size)] for rank in range(world_size)]
        assert parts == [part.tolist() for part in np.array_split(np.arange(size), world_size)]


@pytest.mark.parametrize(("open_axis", "error"), [(None, ShardingError), (0, OperatorError)])
def test_an_earlier_longer_sequence_is_refused_and_not_cut_short(normal, open_axis, error):
    def layer(tp, longer, shorter):
        first, _ = tp.split_tokens(longer), tp.split_tokens(shorter)
        return tp.gather_tokens(first)

    build = builder_of(layer, *(arrays := [normal(7, 2), normal(5, 2)]), open_axis=open_axis, sequence_parallel=True)
    with pytest.raises(error, match=r"has 4 tokens.*own TensorParallel|send_count is 4"):
        ge_builder.simulate([build(rank, 2) for rank in range(2)], [arrays] * 2)


def test_an_output_head_takes_a_bias_and_an_embedding_refuses_one(normal):
    head, ids = Linear(normal(7, 4), normal(7)), np.array([6, 0, 3])
    results = on_ranks(3, lambda tp, ids: tp.output_head("head", tp.embedding("embed", ids, head.weight), head), ids)
    assert_all_close(results, F.linear(T(head.weight[ids]), *map(T, head)))
    with pytest.raises(InvalidValueError, match="embed: an embedding has no bias"):
        on_ranks(1, lambda tp, ids: tp.embedding("embed", ids, head), ids)


def test_dtype_leaves_integers_alone(normal):
    (result,) = on_ranks(1, lambda tp, _: tp.replicated("n", np.array([4097])), normal(1), dtype=DataType.DT_FLOAT16)
    assert result.tolist() == [4097]


def test_an_array_packed_behind_a_lazy_weight_is_still_copied_at_the_call(normal):
    x, gate, up, down = normal(2, HIDDEN), normal(4, HIDDEN), normal(4, HIDDEN), normal(HIDDEN, 4)
    expected = F.linear(F.silu(T(x @ gate.T)) * T(x @ up.T), T(down))
    gate.flags.writeable = False
    graph = builder_of(lambda tp, x: tp.gated_mlp("mlp", x, gate, up, down), x)(0, 1)
    up[:] = 0
    assert_all_close(ge_builder.simulate([graph], [[x]])[0], expected)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda tp, x, w: tp.column_linear("c", x, w.T), "c: x has 10 features, but the weight takes 4"),
        (lambda tp, x, w: tp.output_head("h", x, w.T), "h: x has 10 features, but the weight takes 4"),
        (lambda tp, x, w: tp.column_linear("c", x, w.tolist()), "a torch tensor or a Weight, not list"),
        (lambda tp, x, w: tp.gated_mlp("m", x, w.astype(np.float16), w, w.T), "parts are DT_FLOAT16, DT_FLOAT"),
        (lambda tp, x, w: tp.split_tokens(x[0]), "has no axis -2"),
        (lambda tp, x, w: TensorParallel(tp.builder, "0", "2"), "must be integers, not '0' and '2'"),
    ],
)
def test_a_slip_is_named(normal, layer, message):
    with pytest.raises((GeError, TypeError), match=message):
        on_ranks(2, lambda tp, x: layer(tp, x, normal(4, HIDDEN)), normal(2, HIDDEN), sequence_parallel=True)
