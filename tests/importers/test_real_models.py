"""Published models with their real weights, against PyTorch."""

import numpy as np
import pytest
import torch
import transformers

import ge_builder
from tests.support.imported import Generator, assert_same, folder_of, operators_of, run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")]
VARYING = torch.export.Dim.DYNAMIC


def check(model, examples, inputs, sizes=None):
    graph = ge_builder.from_torch(model, (), examples, dynamic_shapes=sizes)
    with torch.no_grad():
        for actual, expected in zip(run(graph, *inputs.values()), model(**inputs).values(), strict=True):
            assert_same(actual, expected, tolerance=1e-3)
    return operators_of(graph)


def test_smollm2_generates_the_same_tokens():
    folder = folder_of(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    turn, tokenizer = [{"role": "user", "content": "Tell me about the sea."}], transformers.AutoTokenizer
    prompt = tokenizer.from_pretrained(folder).apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0].tolist()
    generator, tokens, start = Generator(ge_builder.from_transformers(name, dtype="float32")), list(prompt), 0
    while len(tokens) < len(expected):
        logits, start = generator.step(np.array([tokens[start:]]), start), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    assert tokens == expected


def test_bert_with_padding():
    def batch(*lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return {"input_ids": torch.randint(1000, 9000, mask.shape) * mask, "attention_mask": mask}

    model = transformers.AutoModel.from_pretrained(folder_of("google-bert/bert-base-uncased"))
    sizes = {name: {0: VARYING, 1: VARYING} for name in batch(1)}
    assert check(model, batch(5, 4), batch(3, 11, 8), sizes)["PromptFlashAttention"] == 12


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_image_classifiers(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(folder_of(name))
    examples, inputs = ({"pixel_values": torch.randn(count, 3, 224, 224)} for count in (2, 1))
    convolutions = sum(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    assert check(model, examples, inputs, {"pixel_values": {0: VARYING}})["Conv2D"] == convolutions


def test_the_encoder_of_whisper():
    encoder = transformers.AutoModel.from_pretrained(folder_of("openai/whisper-tiny")).encoder
    examples, inputs = ({"input_features": torch.randn(1, 80, 3000) / 2} for _ in range(2))
    assert check(encoder, examples, inputs)["PromptFlashAttention"] == 4
