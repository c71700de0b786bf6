"""Operations and memory, against PyTorch's counts and against sums worked out here."""

import importlib
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import ge_builder
from benchmarks._decoders import SMALL, decoder
from ge_builder import estimate
from ge_builder.error import GeWarning, InvalidValueError, PortabilityWarning, ShapeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType as DT
from ge_builder.parallel import Weight
from tests.support.collectives import WORLD, branch, loop
from tests.support.environment import ROOT
from tests.support.operators import ROWS, arrays_of, build
from tests.support.paper_graphs import variable, weightless

GIB = 1 << 30
USABLE = 64 * GIB - round(3.37 * GIB)


def counted(function, *arguments, **options):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (ge.BatchMatMul, torch.matmul, [(3, 1, 5, 16), (4, 16, 7)]),
        (lambda a, b: ge.MatMul(a, b, transpose_x1=True), lambda a, b: a.T @ b, [(16, 1), (16, 7)]),
        (
            lambda x, w: ge.Conv2D(x, w, strides=[1, 1, 2, 2], pads=[1] * 4, groups=2, data_format="NCHW"),
            lambda x, w: nn.functional.conv2d(x, w, None, 2, 1, groups=2),
            [(2, 8, 9, 11), (6, 4, 3, 3)],
        ),
        (
            lambda x, w: ge.Conv2DTranspose(
                [2, 4, 12, 12], x, w, strides=[1, 1, 2, 2], pads=[0] * 4, data_format="NCHW"
            ),
            lambda x, w: nn.functional.conv_transpose2d(x, w, None, 2),
            [(2, 8, 6, 6), (8, 4, 2, 2)],
        ),
        (
            lambda q, k: ge.PromptFlashAttention(q, k, k, num_heads=4, num_key_value_heads=2, input_layout="BNSD"),
            lambda q, k: nn.functional.scaled_dot_product_attention(q, k, k, enable_gqa=True),
            [(3, 4, 5, 16), (3, 2, 9, 16)],
        ),
        (
            lambda x, a, b: ge.FFN(x, a, b, activation="relu"),
            lambda x, a, b: (x @ a).relu() @ b,
            [(2, 5, 16), (16, 48), (48, 16)],
        ),
    ],
)
def test_an_operators_products_equal_pytorchs(ours, theirs, shapes):
    expected = counted(theirs, *(torch.empty(shape, device="meta") for shape in shapes))
    assert estimate(weightless(ours, *shapes)).ranks[0].matmul_flops == expected > 0


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_moe"])
@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_a_models_products_are_within_two_percent_of_pytorchs(architecture):
    from tests.support.tiny_models import tiny_model

    model = tiny_model(architecture)
    graphs = ge_builder.from_transformers(model, capacity=64, batch=2)
    model.set_attn_implementation("eager")  # PyTorch does not count its fused attention on a CPU, or grouped products
    model.config._experts_implementation = "eager"
    ids = torch.randint(1, 90, (2, 24))
    prefill = estimate(graphs.prefill, sizes={"tokens": 24})
    assert prefill.ranks[0].matmul_flops == pytest.approx(counted(model, ids, use_cache=False), rel=0.02)
    assert not prefill.not_counted
    weights = sum(parameter.nbytes for parameter in model.parameters())
    mask = 2048 * 2048
    assert estimate(graphs, sizes={"tokens": 24}).ranks[0].weight_bytes % mask == pytest.approx(weights, rel=0.02)
    if architecture != "gemma2":  # its own cache forgets what is outside the window, and the graph's only masks it
        past = model(ids, use_cache=True).past_key_values
        expected = counted(model, ids[:, :1], cache=past)
        assert estimate(graphs.decode, context=25).ranks[0].matmul_flops == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_every_operator_is_counted():
    for path in sorted(ROOT.glob("tests/ops/**/test_*.py")):
        importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    missed = set()
    for row in (row for row in ROWS if row.static):
        with warnings.catch_warnings(action="ignore", category=PortabilityWarning):
            graph, outputs, _ = build(row, arrays_of(row, row.over[0]), lambda x: {})
        found = estimate(graph)
        if found.not_counted and all(-1 not in y.shape for y in outputs):
            missed.add(str(found.not_counted[0]))
        assert 0 <= found.seconds < 1e-3
    assert len(ROWS) > 500 and not missed


class Live(TorchDispatchMode):
    """The peak of the bytes of the storages that PyTorch makes, as its reference counting frees them."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.storages.add(result.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


@pytest.mark.parametrize("seed", range(20))
def test_the_activation_peak_equals_what_pytorch_holds(seed):
    """A random network of products, sums, views and joins; each value is dropped after its last use."""
    rng = np.random.default_rng(seed)
    widths, steps = [8], []
    for made in range(1, 14):
        kind, a = rng.choice(["product", "sum", "view", "join"]), made - 1
        b = rng.choice([k for k in range(made) if kind != "sum" or widths[k] == widths[a]])
        widths.append({"product": 4 * int(rng.integers(1, 9)), "join": widths[a] + widths[b]}.get(kind, widths[a]))
        steps.append((kind, a, b if kind in ("sum", "join") else a))

    def network(x, product, view, join):
        values = {0: x}
        for made, (kind, a, b) in enumerate(steps, 1):
            ways = {"product": product, "view": view, "join": join, "sum": lambda x, y, made: x + y}
            values[made] = ways[kind](values[a], values[b], made)
            values = {k: y for k, y in values.items() if k == made or any(k in step[1:] for step in steps[made:])}
        return values[len(steps)]

    graph = weightless(
        lambda x: network(
            x,
            lambda x, _, made: x @ variable(x, f"w{made}", x.shape[1], widths[made]),
            lambda x, *_: x.reshape(-1).reshape(x.shape),
            lambda x, y, _: ge.ConcatV2([x, y], 1),
        ),
        [6, 8],
    )
    weights = {k: torch.zeros(widths[k - 1], widths[k], dtype=torch.half) for k in range(1, len(widths))}
    with Live() as live:
        x = torch.zeros(6, 8, dtype=torch.half)
        network(
            x,
            lambda x, _, made: x @ weights[made],
            lambda x, *_: x.view(-1).view(x.shape),
            lambda x, y, _: torch.cat([x, y], 1),
        )
    assert estimate(graph).ranks[0].activation_bytes == live.peak


def test_graphs_share_their_variables_and_a_tied_table_counts_once():
    tied = SMALL._replace(tied=True)
    graphs = {"prefill": decoder(tied, tokens="tokens", name="prefill"), "decode": decoder(tied)}
    found = estimate(graphs, sizes={"tokens": 100})
    layer = 256 * (256 + 128 + 128 + 256 + 3 * 512 + 2)
    assert found.ranks[0].weight_bytes == 2 * (2 * layer + 256 + 1000 * 256) + 2048 * 2048  # and the causal mask
    assert found.ranks[0].cache_bytes == 2 * 2 * 2 * 128 * 64 * 2
    assert [(name, step.context) for name, step in found.steps.items()] == [("prefill", 100), ("decode", 128)]
    alone = estimate(graphs["prefill"], sizes={"ids": [1, 100]})
    assert found.ranks[0].activation_bytes == alone.ranks[0].activation_bytes
    assert found.seconds == pytest.approx(alone.seconds + estimate(graphs["decode"]).seconds)


def test_variables_are_told_apart_by_their_origin_and_their_use():
    table = Weight([64, 32], DT.DT_FLOAT16, name="table")

    def step(x):
        create = x.get_owner_builder().create_variable
        parts = [create(0, f"v{k}", value=w) for k, w in enumerate([table, table.T, table[:32], table[32:]])]
        ge.AssignAdd(variable(x, "total", 4, 32), x)
        variable(x, "unused", 1000) * 2
        return [x @ parts[0].T, *(x @ part for part in parts[1:]), x @ variable(x, "assigned", 32, 8)]

    initialiser = weightless(lambda w: ge.Assign(variable(w, "assigned", 32, 8), w), [32, 8])
    found = estimate({"init": initialiser, "step": weightless(step, [4, 32])})
    assert (found.ranks[0].weight_bytes, found.ranks[0].variable_bytes) == (2 * (2 * 64 * 32 + 32 * 8), 2 * 4 * 32)
    assert found.assumptions == ["Tied weights are held once; a copy in each of their variables adds 4.00 KiB."]


@pytest.mark.parametrize(("scheme", "share", "speed"), [("int8", 1 / 2, 1), ("w8a8", 1 / 2, 2), ("int4", 9 / 32, 1)])
def test_quantised_weights_are_smaller_and_only_integer_products_are_faster(scheme, share, speed):
    graph = weightless(lambda x: x @ variable(x, "w", 8192, 8192), [4096, 8192])
    plain, narrow = estimate(graph), estimate(ge_builder.quantize(graph, scheme))
    assert narrow.ranks[0].weight_bytes == pytest.approx(plain.ranks[0].weight_bytes * share, rel=0.01)
    assert narrow.ranks[0].matmul_flops == 2 * 4096 * 8192**2
    assert narrow.seconds == pytest.approx(plain.seconds / speed, rel=0.05)


def test_attention_reads_the_context_and_skips_what_its_band_hides():
    model = SMALL._replace(layers=1)
    graph = decoder(model, capacity=1 << 20)
    short, long = (estimate(graph, context=context) for context in (1 << 18, 1 << 19))
    assert long.ranks[0].matmul_flops - short.ranks[0].matmul_flops == 2 * 4 * (64 + 64) * (1 << 18)
    assert long.seconds - short.seconds == pytest.approx(2 * 2 * 64 * 2 * (1 << 18) / 1759.2e9)
    with pytest.raises(InvalidValueError, match="context=2000000 is more than the 1048576 tokens"):
        estimate(graph, context=2_000_000)

    def attention(**band):
        mask = {"atten_mask": np.triu(np.ones((2048, 2048), bool), 1)} if band else {}
        options = {"num_heads": 8, "input_layout": "BNSD", **mask, **band}
        return estimate(weightless(lambda x: ge.PromptFlashAttention(x, x, x, **options), [1, 8, 8192, 128]))

    full, causal, window = attention(), attention(sparse_mode=3), attention(sparse_mode=4, pre_tokens=1023)
    assert full.ranks[0].matmul_flops == causal.ranks[0].matmul_flops
    rows, columns = np.indices((8192, 8192), sparse=True)
    assert causal.seconds / full.seconds == pytest.approx((columns <= rows).mean())
    assert window.seconds / full.seconds == pytest.approx(((columns <= rows) & (columns > rows - 1024)).mean())


def experts(tokens, held, routing):
    """`held` of 64 experts, of which each token takes 4."""

    def layer(x):
        ids = x.get_owner_builder().create_input(1, data_type=DT.DT_INT32, shape=[tokens, 4])
        rows, counts = routing(x, ids)
        options = {"split_item": 3, "group_type": 0, "group_list_type": 1, "y_num": 1}
        return ge.GroupedMatmul(
            [rows], [variable(x, "w", held, 2048, 4096)], [], [], [], [], [], counts, None, **options
        )[0]

    with warnings.catch_warnings(action="ignore", category=PortabilityWarning):
        return weightless(layer, [tokens, 2048])


def test_experts_count_only_their_rows_and_read_only_the_weights_in_use():
    def routed(end):
        options = {"expert_num": 64, "active_expert_range": [0, end], "expert_tokens_num_type": 1, "quant_mode": -1}
        return lambda x, ids: ge.MoeInitRoutingV3(x, ids, expert_tokens_num_flag=True, **options)[::2]

    per_row = 2 * 2048 * 4096
    one = estimate(experts(1, 64, routed(64)))
    assert one.ranks[0].matmul_flops == 4 * per_row
    assert one.seconds == pytest.approx(4 * per_row / 1759.2e9, rel=0.01)
    part = experts(256, 16, routed(16))
    assert estimate(part).ranks[0].matmul_flops == 256 * per_row
    assert estimate(part, imbalance=1.5).ranks[0].matmul_flops == 384 * per_row
    assert estimate(part, imbalance=9).ranks[0].matmul_flops == 1024 * per_row

    def dispatched(x, ids):
        outputs = ge.MoeDistributeDispatchV2(x, ids, group_ep=WORLD, ep_world_size=16, ep_rank_id=0, moe_expert_num=64)
        return outputs[0], outputs[3]

    rank = estimate([experts(32, 4, dispatched)] * 16).ranks[0]
    assert rank.matmul_flops == 32 * 4 * per_row
    assert rank.sent_bytes == {"HCCS": 32 * 4 * 4096 * 7 // 16, "RoCE": 32 * 4 * 4096 * 8 // 16}


def test_the_longest_context_and_the_largest_batch_are_the_last_that_fit():
    found = estimate(decoder(SMALL, batch=3, capacity=4096))
    context, batch = found.longest_context, found.largest_batch
    assert [estimate(decoder(SMALL, batch=3, capacity=context + more)).fits for more in (0, 1)] == [True, False]
    assert [estimate(decoder(SMALL, batch=batch + more, capacity=4096)).fits for more in (0, 1)] == [True, False]
    too_long = estimate(decoder(SMALL, batch=3, capacity=2 * context))
    assert too_long.margin_bytes < 0 and too_long.longest_context == context and "does not fit" in str(too_long)


def test_the_largest_value_of_a_named_size():
    graph = weightless(lambda x: ge.BatchMatMul(x, x, adj_x2=True), ["batch", "tokens", 64])
    found = estimate(graph, sizes={"batch": 2, "tokens": 1000})
    assert found.largest_batch == USABLE // (2 * 1000 * 1064)
    tokens = found.longest_context
    assert 4 * tokens * (tokens + 64) <= USABLE < 4 * (tokens + 1) * (tokens + 65)
    assert estimate(graph, sizes={"batch": 2, "tokens": 10**7}).largest("tokens") == tokens
    assert estimate(graph, sizes={"batch": 2, "tokens": 10**7}).largest_batch == 0
    with pytest.raises(InvalidValueError, match="'rows' is none of"):
        found.largest("rows")


def test_sizes_must_be_given_and_be_valid():
    graph = weightless(lambda x, y: x.reshape(-1, 6) + y, ["rows", 4], [-1])
    with pytest.raises(InvalidValueError, match=r"sizes=\{'rows': 128, 'input_1.shape\[0\]': 128\}"):
        estimate(graph)
    with pytest.raises(ShapeError, match="Reshape"):
        estimate(graph, sizes={"rows": 4, "input_1": 6})
    with pytest.raises(InvalidValueError, match="from 1 to"):
        estimate(graph, sizes={"rows": 0})
    with pytest.raises(InvalidValueError, match=r"the shape \[3, 5\], but it is"):
        estimate(graph, sizes={"input_0": [3, 5]})
    with pytest.warns(GeWarning, match="'row', which varies in no graph"):
        assert estimate(graph, sizes={"rows": 3, "input_1.shape[0]": 6, "row": 1}).ranks[0].other_ops == 12


def test_a_size_that_depends_on_the_data_is_not_counted_until_it_is_given():
    builder = GraphBuilder()
    shape = builder.create_input(0, data_type=DT.DT_INT64, shape=[2])
    graph = builder.build_and_reset([ge.Exp(ge.Fill(shape, np.float32(1)))])
    found = estimate(graph)
    assert [item.operator for item in found.not_counted] == ["Fill", "Exp"] and "as far as it was counted" in str(found)
    names = found.open_sizes
    assert len(names) == 2 and names[0] in str(found)
    given = estimate(graph, sizes=dict(zip(names, (30, 40), strict=True)))
    assert not given.not_counted and given.ranks[0].activation_bytes == 16 + 2 * 4 * 1200


def test_a_branch_takes_its_least_work_and_its_most_memory_and_a_loop_one_pass():
    def function(x, flag):
        chosen = branch(ge.ReduceMax(flag, [0]), x, lambda x: x @ x @ x, lambda x: x @ x)
        return loop(np.int32(3), chosen, lambda x: x @ x)

    found = estimate(weightless(function, [64, 64], [1], dtype=DT.DT_FLOAT))
    assert found.ranks[0].matmul_flops == 2 * 2 * 64**3
    assert found.ranks[0].activation_bytes // (4 * 64 * 64) == 3
    assert [text.split()[-2:] for text in found.assumptions] == [["least", "work."], ["one", "pass."]]
