"""Causal language models against transformers, at lengths that the import never saw."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ge_builder
from ge_builder.error import ArgumentTypeError, InvalidValueError, OutOfRangeError, UnsupportedError
from ge_builder.graph import _weight
from tests.support.imported import Generator, assert_same, operators_of, run
from tests.support.tiny_models import NAMED, VOCABULARY, tiny_config, tiny_model

slow = pytest.mark.slow
in_float32 = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
IDS = torch.randint(1, VOCABULARY, (1, 13), generator=torch.Generator().manual_seed(0))


def expected_logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids, use_cache=False).logits


def saved_and_loaded(graph):
    graph.save_to_air(f"{graph.name}.air")
    return ge_builder.load(f"{graph.name}.air")


def variables_of(graph):
    return {node.name: node.attrs["value"] for node in graph._graph.nodes if node.is_variable}


@in_float32
@pytest.mark.parametrize("architecture", [pytest.param(x, marks=[slow] * (x != "gemma2")) for x in NAMED])
def test_logits(architecture):
    """The partitioner's tests hold twenty more architectures to the same, on the import that they need anyway."""
    model = tiny_model(architecture)
    graphs = ge_builder.from_transformers(model)
    generator = Generator(graphs)
    for ids in (IDS, IDS.flip(1)):  # the second text finds the first one's state
        assert_same(generator.logits(ids), expected_logits(model, ids))
    assert_same(Generator(map(saved_and_loaded, graphs)).logits(IDS), expected_logits(model))


@slow
@in_float32
@pytest.mark.parametrize("architecture", NAMED)
def test_logits_from_torch(architecture):
    model, varying = tiny_model(architecture), torch.export.Dim.DYNAMIC
    graph = ge_builder.from_torch(model, (IDS[:, :6].view(2, 3),), dynamic_shapes=({0: varying, 1: varying},))
    ids = torch.cat([IDS, IDS.flip(1), IDS.roll(1)])
    assert_same(run(saved_and_loaded(graph), ids)[0], expected_logits(model, ids))
    assert model.config.use_cache
    modes = [node.get_attr("sparse_mode") for node in graph.get_all_nodes() if node.type == "PromptFlashAttention"]
    assert modes == {"gemma2": [], "mistral": [4, 4]}.get(architecture, [3, 3])


@slow
@in_float32
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 8.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.5] * 6, "long_factor": [3.0] * 6},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rotary_scalings_from_a_folder(scaling):
    model = tiny_model("llama", rope_parameters={"rope_theta": 1e4, "original_max_position_embeddings": 8, **scaling})
    model.save_pretrained("model")
    generator = Generator(ge_builder.from_transformers("model"))
    for ids in (IDS, IDS[:, :7]):
        assert_same(generator.logits(ids), expected_logits(model, ids))
    if scaling["rope_type"] == "dynamic":
        with pytest.raises(InvalidValueError, match="dynamic rotary scaling changes past 64 tokens"):
            ge_builder.from_transformers("model", capacity=65)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=slow)])
def test_a_half_precision_llama_is_fused_and_portable(dtype):
    model = tiny_model("llama", num_hidden_layers=1, attention_dropout=0.5, tie_word_embeddings=True).train()
    graphs = ge_builder.from_transformers(model, dtype=dtype, batch=2, capacity=7, last_logits=True)
    assert model.training and model.dtype is torch.float32
    for graph, attention in zip(graphs, ("PromptFlashAttention", "IncreFlashAttention"), strict=True):
        counts = operators_of(graph)
        assert [counts[name] for name in (attention, "RmsNorm", "RotaryMul", "SwiGlu", "Scatter")] == [1, 3, 2, 1, 2]
        assert (counts["MatMul"], counts["BroadcastTo"], counts["Slice"]) == (8, 1, 0)
        names = {name for name, _ in model.named_parameters()} | {"cache.0.key", "cache.0.value"}
        assert variables_of(graph).keys() == names
    assert all(value.type.size > 0 for node in graphs.decode._graph.nodes for value in node.outputs)
    generator, ids = Generator(graphs), IDS[:, :12].view(2, 6)
    generator.step(ids[:, :5], 0)
    np.testing.assert_allclose(
        generator.step(ids[:, 5:], 5).astype(float), expected_logits(model.eval(), ids)[:, -1:], atol=0.1
    )
    with pytest.raises(OutOfRangeError):
        generator.step(ids[:, :2], 6)


@in_float32
def test_a_checkpoint_of_single_experts_is_read_lazily_and_in_parts(monkeypatch):
    model = tiny_model("mixtral", num_hidden_layers=1)
    model.save_pretrained("model", max_shard_size="100KB")
    reads, read = [], _weight._read_safetensors
    monkeypatch.setattr(_weight, "_read_safetensors", lambda *args: reads.append(args[1:]) or read(*args))
    graphs = ge_builder.from_transformers(Path("model"))
    assert reads == []
    fused = ("MoeGatingTopKSoftmax", "MoeInitRoutingV2", "GroupedMatmul", "MoeFinalizeRoutingV2", "Sort")
    assert [[operators_of(graph)[name] for name in fused] for graph in graphs] == [[1, 1, 2, 1, 0]] * 2

    name = "model.layers.0.mlp.experts.gate_up_proj"
    part = variables_of(graphs.decode)[name].origin.take([slice(5, 6), slice(80, 90), slice(None)])
    assert_same(part.read(), model.get_parameter(name)[5:6, 80:90])
    assert reads == [("model.layers.0.block_sparse_moe.experts.5.w3.weight", (slice(8, 18), slice(0, 48)))]
    assert_same(Generator(graphs).logits(IDS), expected_logits(model))


@slow
def test_a_configuration_of_any_size_is_enough():
    transformers.DeepseekV3Config(num_hidden_layers=4, dtype="bfloat16").save_pretrained("model")
    graphs = ge_builder.from_transformers("model", weights=False)
    weights = variables_of(graphs.decode)
    assert weights["model.layers.3.mlp.experts.down_proj"].shape == (256, 7168, 2048)
    assert not any(data.present for data in weights.values())
    assert ge_builder.check([saved_and_loaded(graphs.prefill)]).ok


@slow
@in_float32
def test_the_capacity_stays_within_the_models_tables():
    config = tiny_config("mpt", n_layers=1, max_seq_len=40)
    assert variables_of(ge_builder.from_transformers(config).decode)["cache.0.key"].shape == (1, 4, 40, 12)
    with pytest.raises(InvalidValueError, match="capacity of 40 at most, not 41"):
        ge_builder.from_transformers(config, capacity=41)


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_own_code():
    Path("model/own.py").write_text("open('ran', 'w')")
    edit_config(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})


def with_index(file):
    Path("model/model.safetensors").rename("outside.safetensors")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": file}}))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tiny_model("llama").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.mark.parametrize(
    ("damage", "kind", "words"),
    [
        (with_own_code, UnsupportedError, "own code is never run"),
        (lambda: Path("model/model.safetensors").rename("model/pytorch_model.bin"), InvalidValueError, "pickled"),
        (lambda: Path("model/model.safetensors").write_bytes(b"cut"), InvalidValueError, "can't read .*safetensors"),
        (lambda: Path("model/config.json").write_text("{"), InvalidValueError, "can't read .*config.json"),
        (lambda: Path("model/config.json").unlink(), InvalidValueError, "has no config.json"),
        (lambda: with_index("../outside.safetensors"), InvalidValueError, "outside its folder"),
        (lambda: with_index("absent.safetensors"), InvalidValueError, "can't read .*absent"),
        (lambda: edit_config(num_hidden_layers=3), InvalidValueError, "lacks model.layers.2.self_attn.q_proj.weight"),
        (lambda: edit_config(vocab_size=99), InvalidValueError, r"\[97, 48\] in model, but config.json implies \[99"),
        (lambda: edit_config(quantization_config={"bits": 4}), UnsupportedError, "quantised"),
        (lambda: edit_config(model_type="vit"), UnsupportedError, 'no causal language model of the type "vit"'),
    ],
)
def test_a_bad_checkpoint_is_refused(checkpoint, damage, kind, words):
    shutil.copytree(checkpoint, "model")
    damage()
    with pytest.raises(kind, match=words):
        ge_builder.from_transformers("model")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ge_builder.from_transformers(3), ArgumentTypeError, "a folder or a name, not int"),
        (lambda: ge_builder.from_transformers("./absent"), InvalidValueError, "neither a folder"),
        (lambda: ge_builder.from_transformers("x", capacity=0), InvalidValueError, "capacity must be at least 1"),
        (lambda: ge_builder.from_transformers("x", dtype=torch.int8), InvalidValueError, "dtype must be one of"),
        (lambda: ge_builder.from_transformers(tiny_model("llama").model), UnsupportedError, "LlamaModel is no causal"),
        (lambda: ge_builder.from_transformers(tiny_config("mamba")), UnsupportedError, "recurrent state"),
        (lambda: ge_builder.from_transformers(tiny_config("roformer")), UnsupportedError, "is_decoder=True"),
        pytest.param(
            lambda: ge_builder.from_transformers(tiny_config("xlm")), UnsupportedError, "only the new", marks=slow
        ),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
