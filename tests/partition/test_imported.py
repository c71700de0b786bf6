"""Imported transformers models give transformers' logits on several ranks, and are proved."""

import numpy as np
import pytest
import torch
import transformers

import ge_builder
from tests.support.imported import folder_of
from tests.support.partitioned import collectives, share
from tests.support.tiny_models import NAMED, VOCABULARY, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")]
IDS = np.random.default_rng(0).integers(0, VOCABULARY, (2, 8))


def assert_generates(model, graphs, count, batch=1, **options):
    with torch.no_grad():
        expected = model(torch.from_numpy(IDS[:batch])).logits.numpy()
    results, simulator = ge_builder.partition(graphs, count, **options), ge_builder.Simulator(count)
    for number, (ranks, tokens) in enumerate(zip(results, (slice(0, 7), slice(7, 8)), strict=True)):
        simulator.add_graph(number, ranks)
        for (logits,) in simulator.run_graph(number, [[IDS[:batch, tokens], np.array([tokens.start])]] * count):
            np.testing.assert_allclose(logits.numpy(), expected[:, tokens], rtol=1e-4, atol=1e-4)
    return results


@pytest.mark.parametrize("architecture", NAMED)
def test_each_architecture_on_2_3_and_4_ranks(architecture):
    model = tiny_model(architecture)
    graphs = ge_builder.from_transformers(model, capacity=16)
    for count in (2, 3, 4):
        results = assert_generates(model, graphs, count)
        assert [collectives(ranks[0]).total() for ranks in results] == [6, 6]
    for graph, ranks in zip(graphs, results, strict=True):
        assert ge_builder.prove(graph, ranks).verdict == "proved"
    assert share(graphs.prefill, results[0]) <= 1 / 3


def test_a_mix_of_all_with_caches():
    model = tiny_model("deepseek_v3")
    graphs = ge_builder.from_transformers(model, capacity=16, batch=2)
    assert_generates(model, graphs, 8, batch=2, pipeline=2, data=2, sequence=True, experts=True)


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
