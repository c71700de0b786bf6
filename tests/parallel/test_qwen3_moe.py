"""A Qwen3 with experts, written with the layers and served from a paged cache, against transformers."""

import functools

import numpy as np
import pytest
import torch

import ge_builder
from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as ge
from ge_builder.parallel import PagedKvCache, TensorParallel, Weight
from tests.support.tiny_models import tiny_model

MOST_BLOCKS = 3


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_moe", norm_topk_prob=True)


def qwen3_moe(model, dtype, block_size, shape, rank, world_size):
    config, builder = model.config, GraphBuilder()
    weights = {name.removeprefix("model."): Weight.of(x, name) for name, x in model.state_dict().items()}
    tp = TensorParallel(builder, rank, world_size, dtype=dtype)
    ids, at = (builder.create_input(k, data_type=np.int64, shape=shape) for k in (0, 1))
    table = builder.create_input(2, data_type=np.int32, shape=[shape[0], MOST_BLOCKS])
    cache = PagedKvCache(8, block_size, table, at[:, 0])
    angles = np.tile(np.outer(np.arange(32), model.model.rotary_emb.inv_freq), 2)
    rotary = [
        ge.Unsqueeze(ge.GatherV2(tp.replicated(f.__name__, f(angles)), at, 0), axes=[1]) for f in (np.cos, np.sin)
    ]

    def norm(x, name):
        gamma = tp.replicated(name, weights[f"{name}.weight"])
        return ge.RmsNorm(x, gamma, epsilon=config.rms_norm_eps).y

    x = tp.embedding("embed", ids, weights["embed_tokens.weight"])
    for index in range(config.num_hidden_layers):
        with name_scope(f"layers.{index}") as layer:
            x += tp.attention(
                "attn",
                norm(x, f"{layer}.input_layernorm"),
                *(weights[f"{layer}.self_attn.{name}_proj.weight"] for name in "qkvo"),
                heads=config.num_attention_heads,
                kv_heads=config.num_key_value_heads,
                query_norm=weights[f"{layer}.self_attn.q_norm.weight"],
                key_norm=weights[f"{layer}.self_attn.k_norm.weight"],
                norm_epsilon=config.rms_norm_eps,
                rotary=rotary,
                cache=cache,
            )
            both, width = weights[f"{layer}.mlp.experts.gate_up_proj"], config.moe_intermediate_size
            experts = both[:, :width], both[:, width:], weights[f"{layer}.mlp.experts.down_proj"]
            h = norm(x, f"{layer}.post_attention_layernorm")
            x += tp.moe("moe", h, weights[f"{layer}.mlp.gate.weight"], *experts, top_k=config.num_experts_per_tok)
    return builder.build_and_reset([tp.output_head("head", norm(x, "norm"), weights["lm_head.weight"])])


PREFILL, DECODE = SHAPES = [1, -1], [-1, 1]


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_new_request_is_prefilled_into_a_running_batch(model, rng, world_size):
    texts, tables = rng.integers(0, 97, (3, 10)), np.array([[5, 0, 3], [7, 2, -1], [0, 5, -1]], np.int32)
    with torch.no_grad():
        expected = model(torch.from_numpy(texts)).logits.numpy()
    simulator = ge_builder.Simulator(world_size)
    for graph_id, shape in enumerate(SHAPES):
        simulator.add_graph(graph_id, functools.partial(qwen3_moe, model, np.float32, 4, shape))
    for shape, requests, positions in [
        (PREFILL, [0], [range(5)]),
        (DECODE, [0], [[5]]),
        (PREFILL, [1], [range(2)]),
        (DECODE, [0], [[6]]),
        (PREFILL, [1], [range(2, 5)]),
        (DECODE, [0, 1], [[7], [5]]),
        (DECODE, [1, 0], [[6], [8]]),
        (PREFILL, [2], [range(6)]),  # in the blocks of request 0, which has ended
        (DECODE, [2, 1], [[6], [7]]),
    ]:
        rows, at = np.array(requests)[:, None], np.array(positions)
        feeds = [texts[rows, at], at, tables[requests]]
        for (logits,) in simulator.run_graph(SHAPES.index(shape), [feeds] * world_size):
            np.testing.assert_allclose(logits.numpy(), expected[rows, at], atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_is_proved_and_raises_no_warning_in_float16(model, shape):
    build = functools.partial(qwen3_moe, model, np.float16, 128, shape)
    proof = ge_builder.prove(build(0, 1), [build(rank, 3) for rank in range(3)])
    assert proof.ok, str(proof)


def test_quantising_it_leaves_only_the_routers_and_the_untied_table_in_floats(model):
    graph = ge_builder.quantize(qwen3_moe(model, np.float16, 128, DECODE, 0, 2), "w8a8", min_elements=0)
    variables = [
        (node.name, node.get_output_desc(0).shape) for node in graph.get_all_nodes() if node.type == "Variable"
    ]
    assert [name for name, shape in variables if name.endswith(".weight") and len(shape) > 1] == [
        "embed.weight",
        "layers.0.moe.router.weight",
        "layers.1.moe.router.weight",
    ]
