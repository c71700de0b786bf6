"""Imported transformers models give transformers' logits on several ranks, and are proved."""

import numpy as np
import pytest
import torch
import transformers

import ge_builder
from tests.support.imported import Generator, assert_same, folder_of
from tests.support.partitioned import assert_like_one_rank, collectives, share, variables
from tests.support.tiny_models import NAMED, VOCABULARY, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")]
IDS = np.random.default_rng(0).integers(0, VOCABULARY, (2, 8))
OTHERS = [
    "bloom", "mpt", "falcon", "gptj", "gpt_neo", "gpt_neox", "opt", "phi", "gemma3_text", "olmo2", "cohere2",
    "gpt_bigcode", "codegen", "granitemoe", "qwen2_moe", "phimoe", "gpt_oss", "glm4", "llama4_text", "deepseek_v2",
    "lfm2", "minicpm3",
]  # fmt: skip


def assert_generates(model, graphs, count, batch=1, **options):
    with torch.no_grad():
        expected = model(torch.from_numpy(IDS[:batch])).logits.numpy()
    results, simulator = ge_builder.partition(graphs, count, **options), ge_builder.Simulator(count)
    for number, (ranks, tokens) in enumerate(zip(results, (slice(0, 7), slice(7, 8)), strict=True)):
        simulator.add_graph(number, ranks)
        for (logits,) in simulator.run_graph(number, [[IDS[:batch, tokens], np.array([tokens.start])]] * count):
            np.testing.assert_allclose(logits.numpy(), expected[:, tokens], rtol=1e-4, atol=1e-4)
    return results


def assert_proved(graphs, results):
    for graph, ranks in zip(graphs, results, strict=True):
        ge_builder.prove(graph, ranks).raise_for_errors()


@pytest.mark.parametrize("architecture", NAMED)
def test_each_architecture_on_2_3_and_4_ranks(architecture):
    model = tiny_model(architecture)
    graphs = ge_builder.from_transformers(model, capacity=16)
    for count in (2, 3, 4):
        results = assert_generates(model, graphs, count)
        assert [collectives(ranks[0]).total() for ranks in results] == [6, 6]
    assert_proved(graphs, results)
    assert share(graphs.prefill, results[0]) <= 1 / 3


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*((name, {}) for name in OTHERS), ("falcon", {"new_decoder_architecture": True})],
    ids=[*OTHERS, "falcon_40b"],
)
def test_other_architectures_on_1_and_4_ranks(architecture, settings):
    model = tiny_model(architecture, **settings)
    graphs = ge_builder.from_transformers(model)
    generator, text = Generator(graphs), torch.randint(1, VOCABULARY, (1, 13), generator=torch.manual_seed(0))
    for ids in (text, text.flip(1)):  # the second text finds the first one's state
        with torch.no_grad():
            assert_same(generator.logits(ids), model(ids, use_cache=False).logits)
    results, per_layer = assert_generates(model, graphs, 4), 3 if architecture == "olmo2" else 2
    assert_proved(graphs, results)
    assert share(graphs.prefill, results[0]) <= 1 / 3
    assert max(collectives(ranks[0]).total() for ranks in results) <= 2 * per_layer + 3


@pytest.mark.parametrize("architecture", ["mamba", "bamba", "qwen3_next"])
def test_recurrent_models_take_a_token_at_a_time_and_split_their_states(architecture):
    model = tiny_model(architecture)
    graphs = ge_builder.from_transformers(model, capacity=16, allow_recurrent=True)
    results, simulator = ge_builder.partition(graphs, 4), ge_builder.Simulator(4)
    for number, ranks in enumerate(results):
        simulator.add_graph(number, ranks)
    for text in IDS[:, None]:  # the second text finds the first one's states
        steps = [simulator.run_graph(k % 2, [[text[:, k : k + 1], np.array([k])]] * 4) for k in range(text.size)]
        with torch.no_grad():
            expected = model(torch.from_numpy(text), use_cache=False).logits
        assert_same(np.concatenate([outputs[-1][0].numpy() for outputs in steps], 1), expected)
    assert_proved(graphs, results)
    assert share(graphs.decode, results[1]) <= 1 / 3 and collectives(results[1][0]).total() <= 7
    whole, own = (np.prod(variables(graph)["cache.0.recurrent.0"]) for graph in (graphs.decode, results[1][0]))
    assert whole == 4 * own


def test_each_option_and_their_mix_with_caches():
    model = tiny_model("deepseek_v3")
    graphs = ge_builder.from_transformers(model, capacity=16, batch=2)
    alone = {"data": 2, "pipeline": 2, "sequence": True, "experts": True, "fused": True}
    for count, options in [*((2, dict([item])) for item in alone.items()), (8, alone)]:
        assert_proved(graphs, assert_generates(model, graphs, count, batch=2, **options))


def test_data_restates_shapes_that_depend_on_the_caches_length():
    model = tiny_model("opt")
    graphs = ge_builder.from_transformers(model, capacity=16, batch=2)
    assert_proved(graphs, assert_generates(model, graphs, 2, batch=2, data=2))


def test_quantised_weights_and_experts():
    sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 160, "num_local_experts": 4}
    graph = ge_builder.from_transformers(tiny_model("mixtral", num_hidden_layers=1, **sizes), capacity=16).prefill
    for mode, per_layer in (("int8", 2), ("int4", 2), ("w8a8", 4)):  # a token's scale is a maximum over the ranks
        ranks = ge_builder.partition(quantised := ge_builder.quantize(graph, mode), 4)
        assert_like_one_rank(quantised, ranks, [IDS[:1], np.array([0])])
        assert_proved([quantised], [ranks])
        assert collectives(ranks[0]).total() == per_layer + 2
        assert share(quantised, ranks) < 0.4


def test_deepseek_v3s_heads_are_split_at_its_real_widths():
    config = transformers.DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=1, dtype="bfloat16")
    graphs = ge_builder.from_transformers(config)
    for count in (8, 64):
        for ranks in ge_builder.partition(graphs, count):
            shapes, heads = variables(ranks[-1]), 128 // count
            found = [shapes[f"model.layers.1.self_attn.{name}_proj.weight"] for name in ("q_b", "kv_b", "o")]
            assert found == [(heads * 192, 1536), (heads * 256, 512), (7168, heads * 128)]
            assert collectives(ranks[-1]).total() == 6


def test_smollm2_writes_transformers_tokens_on_2_and_3_ranks():
    folder = folder_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("The sea is").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0].tolist()
    graphs = ge_builder.from_transformers(folder, capacity=32, dtype="float32")
    for count in (2, 3):
        simulator, tokens, start = ge_builder.Simulator(count), list(prompt), 0
        for number, ranks in enumerate(ge_builder.partition(graphs, count)):
            simulator.add_graph(number, ranks)
        while len(tokens) < len(expected):
            outputs = simulator.run_graph(int(start > 0), [[np.array([tokens[start:]]), np.array([start])]] * count)
            start = len(tokens)
            tokens.append(int(outputs[-1][0].numpy()[0, -1].argmax()))
        assert tokens == expected
