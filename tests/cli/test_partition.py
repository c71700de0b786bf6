"""`ge-builder partition`."""

import functools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ge_builder
from ge_builder.cli import _group
from ge_builder.cluster import RankTable
from ge_builder.compiler.collectives import Collectives
from ge_builder.exchange.layout import parse_group_list
from tests.support.partitioned import decoder, ids

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


def run(*arguments):
    decoder(layers=1, tokens=7).save_to_air("model.air")
    return CliRunner().invoke(_group, ["partition", *arguments])


def test_it_proves_prints_and_writes_files_that_run():
    result = run("model.air", "-n", "4", "--pipeline", "2", "--pin", "head=whole", "-o", "out")
    assert result.exit_code == 0, result.output
    assert all(text in result.output for text in ("tensor 2 × pipeline 2", "pinned", "proved: "))
    assert len(RankTable.load("out/rank_table.json")) == 4
    groups = parse_group_list(Path("out/groups.json").read_text(), "groups.json")
    found = ge_builder.simulate([ge_builder.load(f"out/rank_{k}.air") for k in range(4)], [[ids()]] * 4, groups=groups)
    (expected,) = ge_builder.simulate([ge_builder.load("model.air")], [[ids()]])[0]
    np.testing.assert_allclose(found[0][0].numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)
    assert "from a run with more than 2 ranks" in run("model.air", "-n", "2", "-o", "out").output


def said(*arguments):
    result = CliRunner().invoke(_group, arguments)
    assert result.exit_code == 0, result.output
    return result.output


def test_an_onnx_file_is_split_and_its_folder_proved_and_checked():
    nodes = "rows = Gather(table, ids)  wide = MatMul(rows, up)  hidden = Relu(wide)  y = MatMul(hidden, down)"
    header = '<ir_version: 10, opset_import: ["": 18]> g (int64[batch, 5] ids) => (float[batch, 5, 8] y)'
    model, rng = onnx.parser.parse_model(f"{header} {{ {nodes} }}"), np.random.default_rng(0)
    for name, shape in {"table": (53, 8), "up": (8, 32), "down": (32, 8)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, np.float32), name))
    onnx.save(model, "model.onnx")
    assert "axis 0: 26 to 27 each" in said("partition", "model.onnx", "-n", "4", "--data", "2", "-o", "out")
    assert said("prove", "model.onnx", "out").startswith("proved: ")
    assert "no errors" in said("check", "out")
    Path("out/groups.json").write_text("[]")
    assert CliRunner().invoke(_group, ["check", "out"]).exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("llama", ["--data", "2", "--capacity", "16"]),
        ("llama", ["--no-weights", "--dtype", "float16"]),
        ("mamba", ["--no-weights", "--dtype", "float16", "--data", "2", "--board", "910B3"]),
    ],
    ids=str,
)
def test_a_transformers_folder_is_split_and_then_proved_with_no_flags(architecture, flags):
    from tests.support.tiny_models import tiny_model

    tiny_model(architecture, num_hidden_layers=1).save_pretrained("model")
    if "--no-weights" in flags:
        Path("model/model.safetensors").unlink()
    assert said("partition", "model", "-n", "4", "-o", "out", *flags).count("proved: ") == 2
    assert said("check", "out").count("no errors") == 2
    assert said("prove", "model", "out").count("proved: ") == 2


@pytest.mark.slow
def test_a_name_on_the_hub_is_split(monkeypatch):
    import transformers

    from tests.support.imported import folder_of

    folder_of(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    read = transformers.AutoConfig.from_pretrained  # tracing all 30 layers would take half a minute
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", functools.partial(read, num_hidden_layers=1))
    assert "bfloat16[1536,576]" in said("partition", name, "-n", "3", "-o", "out")
    assert said("check", "out").count("no errors") == 2
    proofs = json.loads(CliRunner().invoke(_group, ["prove", name, "out", "--json"]).stdout)
    assert [proofs[step]["verdict"] for step in ("prefill", "decode")] == ["proved"] * 2


def test_a_refutation_fails_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(Collectives, "all_reduce", lambda self, x: x)
    result = run("model.air", "-n", "2", "-o", "out")
    assert (result.exit_code, "refuted: " in result.output, Path("out").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.air", "-n", "2"], "absent.air"),
        (["model.air", "-n", "3", "--data", "2"], "use 2 or 4 ranks"),
        (["model.air", "-n", "2", "--pin", "head"], "PATTERN=AXIS"),
        (["model.air", "-n", "2", "--batch", "2"], "for a transformers folder"),
    ],
)
def test_bad_input_is_named(arguments, message):
    result = run(*arguments)
    assert result.exit_code in (1, 2)
    assert message in result.output
