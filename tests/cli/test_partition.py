"""`ge-builder partition`."""

from pathlib import Path

import numpy as np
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
