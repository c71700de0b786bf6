"""The LLM sample against transformers: tiny random models, and one real model."""

import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ge_builder
from ge_builder.graph import DataType
from tests.support.environment import ROOT, require
from tests.support.processes import cli, script
from tests.support.quantization import rounded_weight

SAMPLE = ROOT / "samples/llm_tp"
GENERATE = SAMPLE / "generate.py"
LLAMA = {
    "vocab_size": 53,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
}
TINY = {
    "llama": lambda: transformers.LlamaConfig(**LLAMA, head_dim=16, attention_bias=True, mlp_bias=True),
    "qwen2": lambda: transformers.Qwen2Config(**LLAMA, tie_word_embeddings=True),
    "mistral": lambda: transformers.MistralConfig(**LLAMA, head_dim=16, sliding_window=3),
    "mamba": lambda: transformers.MambaConfig(
        vocab_size=53, hidden_size=36, num_hidden_layers=2, tie_word_embeddings=False, eos_token_id=None
    ),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=53,
        n_embd=48,
        n_head=3,
        n_layer=2,
        n_positions=32,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=None,
    ),
}
PROMPT, PROMPT_IDS = "w3 w52 w0 w17 w9", [3, 52, 0, 17, 9]
STEPS = f"""
    import json, sys
    import numpy as np
    sys.path.insert(0, {str(SAMPLE)!r})
    import generate
    from checkpoint import Checkpoint

    ids, steps = json.loads(sys.argv[2]), int(sys.argv[3])
    model = generate.Model(Checkpoint(sys.argv[1]), generate.DTYPES["float32"], len(ids) + steps)
    logits = [model.logits(ids, 0)]
    for step in range(steps - 1):
        logits.append(model.logits([int(logits[-1].argmax())], len(ids) + step))
    np.save(f"logits{{generate.RANK}}.npy", logits)
"""


def later(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def tiny_model(kind, **saving):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(TINY[kind]()).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start as zeros, which would hide one added twice
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained("model", **saving)
    tokenizer = Tokenizer(models.WordLevel({f"w{k}": k for k in range(53)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("model/tokenizer.json")
    return model


def greedy(model, ids, steps):
    """The logits of each step, and the tokens."""
    done = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids)),
        max_new_tokens=steps,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(done.logits).numpy(), done.sequences[0, len(ids) :].tolist()


def assert_same_as_transformers(folder, model, ids, steps, world_size):
    cli("run", "-n", world_size, script(STEPS), folder, json.dumps(ids), steps, timeout=280)
    logits, tokens = greedy(model, ids, steps)
    for rank in range(world_size):
        ours = np.load(f"logits{rank}.npy")
        np.testing.assert_allclose(ours, logits, rtol=0, atol=1e-3)
        assert ours.argmax(-1).tolist() == tokens


def generate(*arguments, ranks=2, **options):
    return cli("run", "-n", ranks, GENERATE, "--model", "model", "--prompt", PROMPT, *arguments, **options)


@pytest.mark.parametrize(("kind", "world_size"), [later("llama", 1), ("llama", 2), later("qwen2", 4), ("gpt2", 3)])
def test_tiny_models_in_several_files(kind, world_size):
    assert_same_as_transformers("model", tiny_model(kind, max_shard_size="30KB"), PROMPT_IDS, 8, world_size)


REAL, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "Tell me about the sea."


@pytest.fixture(scope="module")
def real():
    """The real model's folder, the model, and the question's ids."""
    try:
        folder = snapshot_download(REAL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    except Exception as error:
        require(False, f"{REAL} can't be downloaded: {error}")
    turn, tokenizer = [{"role": "user", "content": QUESTION}], transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    return folder, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids


@pytest.mark.slow
def test_the_real_model(real):
    folder, model, ids = real
    assert_same_as_transformers(folder, model, ids, 32, 2)
    done = cli(
        "run", "-n", 3, GENERATE, "--model", REAL, "--chat", "--prompt", QUESTION, "--max-new-tokens", 8, "--json"
    )
    assert json.loads(done.stdout.splitlines()[-1])["token_ids"] == greedy(model, ids, 8)[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_the_real_model_imported_and_partitioned(real):
    """The ranks are simulated, so that the model is traced once and not by each of them."""
    folder, model, ids = real
    graphs = ge_builder.from_transformers(folder, capacity=len(ids) + 16, dtype="float32", last_logits=True)
    logits, tokens = greedy(model, ids, 16)
    for world_size in (2, 3):
        simulator, written = ge_builder.Simulator(world_size), list(ids)
        for graph_id, ranks in enumerate(ge_builder.partition(graphs, world_size)):
            simulator.add_graph(graph_id, ranks)
        for step, expected in enumerate(logits):
            start = len(written) - 1 if step else 0
            feeds = [np.array([written[start:]]), np.array([start])]
            for (ours,) in simulator.run_graph(min(step, 1), [feeds] * world_size):
                np.testing.assert_allclose(ours.numpy().ravel(), expected, rtol=0, atol=1e-3)
            written.append(int(ours.numpy().argmax()))
        assert written[len(ids) :] == tokens


def test_it_streams_stops_at_the_end_token_and_needs_no_torch():
    tokens = greedy(tiny_model("llama"), PROMPT_IDS, 8)[1]
    end = next(token for token in tokens[:-1] if token != tokens[0])
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    expected = tokens[: tokens.index(end) + 1]
    Path("no_torch").mkdir()
    Path("no_torch/torch.py").write_text("raise SystemExit('torch was imported')")
    done = generate("--json", "--dump", PYTHONPATH=os.pathsep.join([os.path.abspath("no_torch"), str(ROOT)]))
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["token_ids"] == expected
    assert min(result["prefill_tokens_per_s"], result["decode_tokens_per_s"]) > 0
    assert " ".join(f"w{token}" for token in expected) in done.stdout
    assert "loading weights: 100%" in done.stderr
    assert len(list(Path().glob("ge_onnx_*.pbtxt"))) == 4


@pytest.mark.slow
def test_a_recurrent_model_reads_its_prompt_token_by_token():
    assert_same_as_transformers("model", tiny_model("mamba"), PROMPT_IDS, 4, 2)


@pytest.mark.slow
def test_a_model_with_no_definition_is_imported_and_takes_every_flag():
    tokens = greedy(tiny_model("mistral"), PROMPT_IDS, 6)[1]
    done = generate("--json", "--dump", "--max-new-tokens", 6, timeout=280)
    assert json.loads(done.stdout.splitlines()[-1])["token_ids"] == tokens
    assert "importing the model from transformers, since config.json has sliding_window = 3" in done.stderr
    assert len(list(Path().glob("ge_onnx_*.pbtxt"))) == 4
    Path("model/model.safetensors").unlink()
    generate("--no-weights", "--dtype", "float16", "--quantize", "int8", timeout=280)
    assert sum("WeightQuantBatchMatmulV2" in path.read_text() for path in Path().glob("ge_onnx_*.pbtxt")) == 4


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", "float16"), later("gpt2", "float16"), later("llama", "bfloat16")]
)
def test_half_precision_raises_no_warning(kind, dtype):
    logits = greedy(tiny_model(kind), PROMPT_IDS, 1)[0][0]
    done = generate("--dtype", dtype, "--max-new-tokens", 3, "--json")
    first = json.loads(done.stdout.splitlines()[-1])["token_ids"][0]
    assert logits[first] > logits.max() - 0.1
    assert "Warning" not in done.stderr


@pytest.mark.slow
def test_a_refusal_has_no_traceback():
    write_config(rope_scaling={"rope_type": "llama3"})
    errors = generate("--no-weights", ranks=1, status=1).stderr
    assert "rope_scaling" in errors
    assert "Traceback" not in errors


@pytest.mark.slow
def test_a_70b_model_is_built_checked_and_dumped_from_its_configuration():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    Path("model").mkdir()
    Path("model/config.json").write_text(
        json.dumps({"model_type": "llama", "num_attention_heads": 64, "num_key_value_heads": 8, **sizes})
    )
    generate("--no-weights", "--dtype", "float16", ranks=8, timeout=280)
    dumps = sorted(Path().glob("ge_onnx_*decode*.pbtxt"))
    assert len(dumps) == 8
    assert dumps[-1].read_text().count('op_type: "ge:HcomAllReduce"') == 2 * 80 + 1


@pytest.fixture
def sample(monkeypatch):
    """The script as a module of this process, which is quicker than a job."""
    monkeypatch.syspath_prepend(SAMPLE)
    yield importlib.import_module("generate")
    for path in SAMPLE.glob("*.py"):
        del sys.modules[path.stem]


@pytest.mark.slow
def test_the_flag_imports_a_model_that_has_a_definition(sample, monkeypatch, capsys):
    write_config()
    monkeypatch.setattr(sys, "argv", ["", "--model", "model", "--no-weights", "--dtype", "float16", "--import"])
    sample.main()
    assert "since --import was given" in capsys.readouterr().err
    assert ["self_attn.q_proj" in path.read_text() for path in Path().glob("ge_onnx_*.pbtxt")] == [True, True]


def test_importing_without_torch_says_what_to_install(sample, monkeypatch):
    write_config(model_type="gemma")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(sample.ModelError, match=r'model_type = "gemma".*pip install .ge-builder\[torch\]'):
        sample.Checkpoint("model", with_weights=False)


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
@pytest.mark.parametrize("mode", ["int8", "w8a8", "int4"])
def test_quantising_rounds_every_matrix_and_the_tied_table(sample, monkeypatch, mode):
    monkeypatch.setitem(LLAMA, "hidden_size", 144)
    model = tiny_model("qwen2")
    for layer in (x for x in model.modules() if isinstance(x, torch.nn.Linear)):
        layer.weight.data = torch.from_numpy(rounded_weight(layer.weight.detach().numpy(), mode))
        if mode == "w8a8":
            layer.register_forward_pre_hook(lambda _, x: torch.from_numpy(rounded_weight(x[0].numpy(), mode)))
    ((_, graphs), _) = sample.graphs_of(sample.Checkpoint("model"), [0], sample.DTYPES["float32"], 5, mode)
    ((logits,),) = ge_builder.simulate(graphs, [[np.array([PROMPT_IDS]), np.arange(5)]])
    np.testing.assert_allclose(logits, greedy(model, PROMPT_IDS, 1)[0], rtol=0, atol=0.1 if mode == "w8a8" else 1e-3)


def write_config(**settings):
    Path("model").mkdir(exist_ok=True)
    path = Path("model/config.json")
    before = json.loads(path.read_text()) if path.exists() else {"model_type": "llama", **LLAMA}
    path.write_text(json.dumps(before | settings))


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
@pytest.mark.parametrize("world_size", [2, 3])
def test_the_prefill_graphs_compare_completely(sample, world_size):
    write_config()
    model = sys.modules["checkpoint"].Checkpoint("model", with_weights=False)
    build = sys.modules["models"].build
    graphs = [build(model, "prefill", rank, world_size, DataType.DT_FLOAT16, 64) for rank in range(world_size)]
    report = ge_builder.check(graphs)
    assert report.matched and report.findings == ()


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
@pytest.mark.parametrize(
    ("kind", "settings", "copies", "tables"),
    [
        ("llama", {"tie_word_embeddings": True}, [], 2),
        ("qwen2", {}, ["lm_head.weight"], 1),
        ("qwen2", {}, ["lm_head.weight", "model.embed_tokens.weight"], 1),
        ("qwen2", {"attention_bias": True, "rope_scaling": {"rope_type": "default", "rope_theta": 50.0}}, [], 1),
    ],
)
def test_an_unusual_checkpoint_means_what_it_does_to_transformers(sample, kind, settings, copies, tables):
    tiny_model(kind)
    write_config(**settings)
    if copies:
        weights = {name: weight.clone() for name, weight in load_file("model/model.safetensors").items()}
        table = weights.pop("model.embed_tokens.weight")
        save_file(weights | {name: table.clone() for name in copies}, "model/model.safetensors")
    expected = greedy(transformers.AutoModelForCausalLM.from_pretrained("model"), PROMPT_IDS, 1)[0]
    graph = sample.build(sample.Checkpoint("model"), "prefill", 0, 1, sample.DTYPES["float32"], 5)
    ((logits,),) = ge_builder.simulate([graph], [[np.array([PROMPT_IDS]), np.arange(5)]])
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert sum(node.name in ("embed.weight", "head.weight") for node in graph.get_all_nodes()) == tables


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rope_parameters": {"type": "linear", "factor": 4}}, "rope_parameters.*linear"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"model_type": "mistral", "sliding_window": 8}, "sliding_window = 8"),
        ({"model_type": "gemma"}, "gemma"),
        ({"is_causal": False}, "is_causal = false"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding_window = 4096"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"hidden_size": "36"}, '"hidden_size" as a positive integer'),
        ({"rms_norm_eps": None}, '"rms_norm_eps" as a number'),
    ],
)
def test_a_setting_is_refused_by_name(sample, settings, named):
    write_config(**settings)
    with pytest.raises(sample.ModelError, match=named):
        sample.build(sample.Checkpoint("model", with_weights=False), "decode", 0, 1, sample.DTYPES["float16"], 5)


@pytest.fixture
def byte_tokenizer():
    """As Llama 2's, it spells what it has no token for in bytes."""
    write_config(vocab_size=257)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def text_of(sample, tokenizer):
    tokenizer.save("model/tokenizer.json")
    return sample.Text(sample.Checkpoint("model", with_weights=False))


def test_streaming_joins_bytes_and_outlives_a_bad_one(sample, byte_tokenizer):
    text, ids = text_of(sample, byte_tokenizer), [256, *"😀你".encode(), 0xE4, 256, 256, 0xE4]
    pieces = [text.step(token, last=count == len(ids)) for count, token in enumerate(ids, 1)]
    assert list(filter(None, pieces)) == ["a", "😀", "你", "\ufffd a", " a", "\ufffd"]


def test_the_prompt_is_neither_cut_nor_padded_and_a_bad_one_is_refused(sample, byte_tokenizer):
    byte_tokenizer.enable_truncation(2)
    byte_tokenizer.enable_padding(length=9)
    byte_tokenizer.add_tokens(["extra"])
    text = text_of(sample, byte_tokenizer)
    assert text.encode("你好", chat=False) == list("你好".encode())
    for prompt, message in (("extra", "'extra' has id 257, but the model has 257"), ("\udcff", "UTF-8")):
        with pytest.raises(sample.ModelError, match=message):
            text.encode(prompt, chat=False)


def test_older_and_richer_chat_templates(sample, byte_tokenizer):
    template = "{{ bos_token }}{% if tools is not none %}T{% endif %}"
    template += "{%- generation %}{{ messages[0].content }}{% endgeneration -%}"
    named = [{"name": "tool_use", "template": "?"}, {"name": "default", "template": template}]
    Path("model/tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    Path("model/special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "^"}}))
    text = text_of(sample, byte_tokenizer)
    assert text.encode("hi", chat=True) == list(b"^hi")
    Path("model/chat_template.jinja").write_text("{{ messages }")
    with pytest.raises(sample.ModelError, match="chat template fails"):
        text.encode("hi", chat=True)
