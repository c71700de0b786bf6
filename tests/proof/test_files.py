"""Proofs of graphs that were saved and loaded again, and `ge-builder prove`."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import ge_builder
from ge_builder.cli import _group
from ge_builder.graph import DumpFormat
from tests.support.processes import cli
from tests.support.shardings import GRID, graphs
from tests.support.weightless import GPT2, sample_graphs

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


def save(graph, ranks, *_):
    Path("ranks").mkdir()
    graph.save_to_air("one.air")
    for rank, own in enumerate(ranks):
        own._graph.name = graph.name
        own.save_to_air(f"ranks/model_rank{rank}.air")
    return [f"ranks/model_rank{rank}.air" for rank in range(len(ranks))]


def prove(*arguments, status):
    result = CliRunner().invoke(_group, ["prove", "one.air", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def dumped(graph, name, kind=DumpFormat.kOnnx):
    graph.dump_to_file(kind, name)
    (path,) = Path().glob(f"*_{name}.*")
    return ge_builder.load(path)


@pytest.mark.parametrize("name", ["mlp", "vocabulary", "cache", "tokens_that_vary"])
def test_air_files_are_proved(name):
    files = save(*graphs(name, 3))
    proof = ge_builder.prove(ge_builder.load("one.air"), [ge_builder.load(file) for file in files])
    assert proof.ok, proof


@pytest.mark.slow
@pytest.mark.parametrize(("unreduced", "verdict"), [(None, "proved"), ("h.0.mlp.down", "refuted")])
def test_weightless_dumps_keep_their_verdict(unreduced, verdict):
    graph, ranks = sample_graphs(GPT2, 2, unreduced=unreduced)
    proof = ge_builder.prove(dumped(graph, "one"), [dumped(x, f"part{k}") for k, x in enumerate(ranks)])
    assert proof.verdict == verdict, proof


def test_dumps_without_any_constant_are_undecided():
    graph, ranks, _ = graphs("mlp", 2)
    graph, *ranks = (dumped(x, f"part{k}", DumpFormat.kTxt) for k, x in enumerate([graph, *ranks]))
    assert ge_builder.prove(graph, ranks).verdict == "undecided"


def test_the_command_takes_files_or_a_folder():
    files = save(*graphs("mlp", 2))
    assert prove(*files, status=0).startswith("proved")
    assert json.loads(prove("ranks", "--json", status=0))["ok"]
    assert json.loads(prove(".", "--json", status=0))["world_size"] == 2


def test_the_command_names_the_line_of_a_mistake():
    graph, ranks, _ = graphs("mlp", 2, "twice")
    save(graph, ranks)
    line = ge_builder.prove(graph, ranks).node.line
    assert f"layers.py:{line} sums a value" in cli("prove", "one.air", "ranks", status=1).stdout
    assert json.loads(prove("ranks", "--json", status=1))["kind"] == "surplus reduction"


def test_the_command_takes_groups_and_sharded_outputs():
    save(*graphs("sub_groups", 4))
    groups = json.dumps([{"group_name": name, "group_rank_list": ranks} for name, ranks in GRID.items()])
    prove("ranks", "--groups", groups, "--sharded", "0:0", status=0)
    assert "sharded" in prove("ranks", "--groups", groups, status=1)
    assert "INDEX:AXIS" in prove("ranks", "--sharded", "rows", status=2)
    Path("ranks/groups.json").write_text(groups)
    prove("ranks", "--sharded", "0:0", status=0)


def test_the_command_tells_undecided_by_its_status():
    save(graphs("bias_on_one_rank", 2)[0], graphs("two_sums_at_once", 2)[1])
    assert prove("ranks", status=3).startswith("undecided")


def test_a_missing_rank_is_named():
    Path(save(*graphs("mlp", 3))[1]).unlink()
    assert "rank 1" in cli("prove", "one.air", "ranks", status=1).stderr
