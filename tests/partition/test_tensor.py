"""Tensor parallelism with no hints: the results, the weights that a rank holds, and the number of collectives."""

import numpy as np
import pytest

import ge_builder
from ge_builder import partition
from ge_builder.error import ArgumentTypeError, OutOfRangeError, ShardingError
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.parallel import Weight
from tests.support.partitioned import (
    VOCABULARY,
    Builder,
    assert_like_one_rank,
    collectives,
    decoder,
    ids,
    share,
    variables,
)

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
X = np.random.default_rng(1).normal(size=(5, 32)).astype(np.float32)


def start():
    b = Builder("g")
    return b, b.create_input(0, data_type=DataType.DT_FLOAT, shape=["rows", 32])


@pytest.mark.parametrize(
    ("count", "settings", "per_layer"),
    [
        (4, {}, 2),
        (3, {"fused": True, "bias": True}, 2),
        (2, {"heads": 9, "kv_heads": 3, "fused": True}, 2),
        (4, {"heads": 8, "kv_heads": 1, "fused": True}, 2),
        (4, {"heads": 2, "kv_heads": 2}, 2),
        (4, {"side_by_side": True, "bias": True}, 1),
        (4, {"norm_across": True}, 3),
        (4, {"experts": 4}, 2),
    ],
    ids=str,
)
def test_a_decoder_gets_megatrons_plan(count, settings, per_layer):
    graph = decoder(**settings)
    ranks = partition(graph, count)
    assert_like_one_rank(graph, ranks, [ids()])
    assert collectives(ranks[0]) == {"AllReduce": 2 * per_layer + 1, "AllGatherV": 1}
    assert share(graph, ranks) <= 4 / 3 / count


def test_the_ranks_are_proved_and_hold_whole_heads():
    graph = decoder(layers=1, fused=True, bias=True)
    ranks = partition(graph, 4)
    assert ge_builder.prove(graph, ranks).verdict == "proved"
    one, many = ge_builder.Simulator(1), ge_builder.Simulator(4)
    one.add_graph(0, [graph])
    many.add_graph(0, ranks)
    rows = [*range(24, 32), *range(40, 48), *range(56, 64)]  # the last query head, and the second KV head
    np.testing.assert_array_equal(many.get_variable(3, "layers.0.qkv"), one.get_variable(0, "layers.0.qkv")[rows])


def test_an_id_outside_the_vocabulary_is_still_an_error():
    ranks = partition(decoder(layers=0), 2)
    with pytest.raises(OutOfRangeError):
        ge_builder.simulate(ranks, [[np.array([[VOCABULARY]])]] * 2)


def test_a_rank_reads_only_its_part_and_only_when_it_runs():
    array, regions = np.ones((64, 32), np.float32), []
    b, x = start()
    weight = Weight(array.shape, DataType.DT_FLOAT, lambda region: regions.append(region) or array[region], "w")
    ranks = partition(b.build_and_reset([ge.MatMul(x, b.create_const(weight), transpose_x2=True)]), 4)
    (data,) = [
        node.attrs["value"] for node in ranks[2]._graph.nodes if node.outputs and node.outputs[0].type.size == 512
    ]
    assert str(ranks) and not regions
    data.read()
    assert regions == [(slice(32, 48), slice(0, 32))]


def test_a_chain_takes_the_fewest_collectives():
    b, x = start()
    for k, width in enumerate([48, 256, 48, 32]):  # the widest pair is the wrong one to start with
        x = ge.Relu(b.linear(f"w{k}", x, width))
    graph = b.build_and_reset([x])
    ranks = partition(graph, 4)
    assert_like_one_rank(graph, ranks, [X])
    assert collectives(ranks[0]).total() == 2
    assert share(graph, ranks) == 1 / 4


@pytest.mark.parametrize(("order", "calls"), [([0, 0, 1, 1], 1), ([1, 0, 0, 1], None)])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_kv_heads_that_a_gather_repeats_are_split_and_proved(count, order, calls):
    b, x = start()

    def heads(name, number):
        return ge.Transpose(ge.Reshape(b.linear(name, x, number * 8), [-1, number, 8]), [1, 0, 2])

    q, k, v = heads("q", 4), *(ge.GatherV2(heads(name, 2), order, 0) for name in "kv")
    y = ge.Transpose(ge.SoftmaxV2(ge.BatchMatMul(q, k, adj_x2=True), axes=[-1]) @ v, [1, 0, 2])
    graph = b.build_and_reset([b.linear("o", ge.Reshape(y, [-1, 32]), 32)])
    ranks = partition(graph, count)
    assert_like_one_rank(graph, ranks, [X])
    assert ge_builder.prove(graph, ranks).ok
    assert calls in (None, collectives(ranks[0]).total())


def test_terms_that_are_joined_count_as_one_collective():
    b, x = start()
    up, down = b.weight("up", 3, 32, 64), b.weight("down", 3, 64, 32)
    rows = ge.ConcatV2([x @ up[k] for k in range(3)], 0)
    parts = ge.Split(0, ge.Relu(rows), num_split=3)
    graph = b.build_and_reset([ge.ConcatV2([parts[k] @ down[k] for k in range(3)], 0)])
    ranks = partition(graph, 4)
    assert_like_one_rank(graph, ranks, [X])
    assert (collectives(ranks[0]), share(graph, ranks)) == ({"AllReduce": 1}, 1 / 4)


@pytest.mark.parametrize("options", [{}, {"pipeline": 2}], ids=str)
def test_sums_that_dont_wait_for_each_other_share_an_all_reduce(options):
    b, x = start()
    for k in range(2):
        first, second = (b.linear(f"down{k}{j}", ge.Relu(b.linear(f"up{k}{j}", x, 2 + 62 * j)), 32) for j in range(2))
        x = ge.Tanh(first) * ge.Sigmoid(second)
    graph, count = b.build_and_reset([x]), 3 * options.get("pipeline", 1)
    ranks = partition(graph, count, pins={"up*": 0}, **options)
    assert_like_one_rank(graph, ranks, [X])
    assert sum(collectives(rank)["AllReduce"] for rank in ranks) == 2 * 3
    assert ge_builder.prove(graph, ranks).verdict == "proved"


def test_a_write_is_not_moved_past_a_read_to_share_an_all_reduce():
    b, x = start()
    first, total = b.linear("down", ge.Relu(b.linear("up", x, 64)), 32), b.weight("total", 32)
    ge.AssignAdd(total, ge.ReduceSum(ge.Tanh(first), [0]))
    graph = b.build_and_reset([b.linear("down2", ge.Relu(b.linear("up2", x + total, 64)), 32)])
    ranks = partition(graph, 2)
    assert_like_one_rank(graph, ranks, [X], [X])
    assert collectives(ranks[0]) == {"AllReduce": 2}


@pytest.mark.parametrize(("positions", "found"), [(8, {"AllReduce": 1}), (64, {"AllReduce": 1, "AllGather": 1})])
def test_a_table_of_positions_is_split_only_if_it_is_large(positions, found):
    b, x = start()
    x = x + ge.GatherV2(b.weight("positions", positions, 32), ge.Range(0, ge.Shape(x)[0], 1), 0)
    graph = b.build_and_reset([b.linear("down", ge.Relu(b.linear("up", x, 128)), 32)])
    ranks = partition(graph, 4)
    assert_like_one_rank(graph, ranks, [X])
    assert collectives(ranks[0]) == found
    assert ge_builder.prove(graph, ranks).ok  # also for more rows than positions, where the graph fails


def test_an_operator_that_needs_its_operand_whole_is_named_in_the_plan():
    b, x = start()
    y = ge.Cumsum(b.linear("up", x, 64), -1)
    graph = b.build_and_reset([b.linear("down", y, 32)])
    ranks = partition(graph, 4)
    assert_like_one_rank(graph, ranks, [X])
    assert share(graph, ranks) == 1 / 4
    (line,) = [line for line in str(ranks).splitlines() if "Cumsum needs it whole" in line]
    assert "256 B × rows" in line
    assert "test_tensor.py:" in line


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_quantised_weights_take_their_scales_along(scheme):
    b, x = start()
    hidden = ge.Relu(ge.MatMul(x, b.weight("up", 128, 32), transpose_x2=True))
    graph = ge_builder.quantize(
        b.build_and_reset([ge.MatMul(hidden, b.weight("down", 32, 128), transpose_x2=True)]), scheme
    )
    ranks = partition(graph, 2)
    assert_like_one_rank(graph, ranks, [X])
    assert collectives(ranks[0]) == {"AllReduce": 1}
    assert share(graph, ranks) < 0.51


def test_graphs_that_share_a_variable_split_it_alike():
    b, x = start()
    stored = ge.AssignAdd(b.weight("w", 64, 32), ge.MatMul(ge.Relu(b.linear("p", x, 64)), x, transpose_x1=True))
    update = b.build_and_reset([])
    b, x = start()
    read = b.build_and_reset([b.linear("w", x, 64)])
    one, many = ge_builder.Simulator(1), ge_builder.Simulator(2)
    for k, (graph, ranks) in enumerate(zip((update, read), partition([update, read], 2), strict=True)):
        assert variables(ranks[1])["w"] != tuple(stored.shape)
        one.add_graph(k, [graph])
        many.add_graph(k, ranks)
        (expected,), found = one.run_graph(k, [[X]]), many.run_graph(k, [[X]] * 2)
        np.testing.assert_allclose(found[1][0].numpy(), expected[0].numpy(), rtol=1e-4, atol=1e-4)


def test_pins_fix_an_axis_or_keep_a_weight_whole():
    graph = decoder(layers=1)
    ranks = partition(graph, 2, pins={"embedding": 1, "head": None, "*.gate_up": -1})
    assert_like_one_rank(graph, ranks, [ids()])
    shapes = variables(ranks[0])
    assert (shapes["embedding"], shapes["head"], shapes["layers.0.gate_up"]) == ((53, 16), (53, 32), (140, 16))
    assert "pinned" in str(ranks)


def test_a_pin_passes_over_a_bias_that_lacks_its_axis():
    shapes = variables(partition(decoder(layers=1, bias=True), 2, pins={"*.down*": 1})[0])
    assert (shapes["layers.0.down"], shapes["layers.0.down_bias"]) == ((32, 35), (32,))


def test_the_plan_folds_layers_and_says_what_stayed_whole():
    lines = str(partition(decoder(layers=12, experts=4), 4)).splitlines()
    assert len(lines) < 30
    assert any(line.split()[:2] == ["layers.0-11.q", "×12"] and "axis 0: 8 each" in line for line in lines)
    assert any("layers.0-11.router" in line and "small" in line and "partitioned.py:" in line for line in lines)
    assert "26 collectives" in lines[1]


def test_the_users_graph_is_left_alone_and_the_plan_repeats():
    graph = decoder(layers=1, norm_across=True)
    before = [(node.name, dict(node.attrs)) for node in graph._graph.nodes]
    first, second = (partition(graph, 4, pipeline=2) for _ in range(2))
    assert [node.name for node in first[3]._graph.nodes] == [node.name for node in second[-1]._graph.nodes]
    assert before == [(node.name, node.attrs) for node in graph._graph.nodes]


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (0, {}, "ranks is 0"),
        (8, {"pipeline": 3}, "use 6 or 9 ranks, or make pipeline × data one of 1, 2, 4, 8"),
        (2, {"data": 2}, "has a batch of 1; use data=1"),
        (32, {"pipeline": 32}, r"at most \d+ stages"),
        (2, {"pipeline": 2, "sequence": True}, "use 4 ranks"),
        (4, {"sequence": True}, "can't share 2 tokens out among 4 ranks"),
        (8, {"experts": True}, "has 4 experts.*use 2 to 4 ranks"),
        (2, {"pins": {"heda": 0}}, 'the pin "heda" matches no weight.*head'),
        (2, {"pins": {"head": 2}}, r"names axis 2, but \"head\" is float32\[53,32\]"),
        (2, {"pins": {"*.up": 0}}, "can't be split on axis 0.*pin it to 1 or 2 or None"),
    ],
)
def test_what_cant_be_done_is_refused_with_what_would_work(count, options, message):
    with pytest.raises(ShardingError, match=message):
        partition(decoder(layers=1, tokens=2, experts=4), count, **options)


def test_bad_arguments_are_named():
    graph = decoder(layers=0)
    with pytest.raises(ArgumentTypeError, match="graph must be a Graph"):
        partition("model.air", 2)
    with pytest.raises(ShardingError, match="no mixture of experts"):
        partition(graph, 2, experts=True)
    with pytest.raises(ShardingError, match="already communicates"):
        partition(partition(graph, 2)[0], 2)
    with pytest.raises(IndexError, match="the ranks are 0 to 1"):
        partition(graph, 2)[2]
