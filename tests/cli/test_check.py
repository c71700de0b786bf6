import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import ge_builder
from ge_builder.cli import _group
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.graph import DumpFormat
from tests.support import ge_graphs
from tests.support.collectives import WORLD, after, all_reduce, receive, send
from tests.support.environment import shared
from tests.support.graphs import graph_of
from tests.support.processes import cli

X = np.ones(4, np.float32)


def check(*arguments, status):
    result = CliRunner().invoke(_group, ["check", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def used(*arguments, status=0):
    """The files of each graph, by its name."""
    return {
        graph["graph"]: graph["files"] for graph in json.loads(check(*arguments, "--json", status=status))["graphs"]
    }


def save(path, function=all_reduce, name="g"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    graph_of(function, X, name=name).save_to_air(path)
    return path


def test_ges_swapped_pair():
    folder = shared("fixtures/ge/swapped")
    text = cli("check", folder, status=1).stdout
    assert f"rank 1: {folder / 'rank1.air'}" in text
    assert "rank 0   HcomAllReduce  sum  float16[8,32]" in text and "rank 1   HcomAllGather" in text
    result = json.loads(check(folder / "ge_proto_rank1.txt", folder / "ge_proto_rank0.txt", "--json", status=1))
    (graph,) = result["graphs"]
    assert not result["ok"] and graph["files"][0].endswith("rank0.txt")
    assert [(x["severity"], x["kind"], x["group"], x["ranks"]) for x in graph["findings"]] == [
        ("error", "mismatch", WORLD, [0, 1])
    ]
    assert len(used(*folder.iterdir(), status=1)["step"]) == 2
    assert "2 calls matched: no errors" in check(folder / "rank0.air", folder / "ge_proto_rank0.txt", status=0)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_swapped_graphs_build_as_ge_built_them(rank):
    def described(graph):
        return [
            (node.name, node.op_type, node.attrs, [x and x.name for x in node.inputs], [y.type for y in node.outputs])
            for node in graph._graph.nodes
        ]

    theirs = ge_builder.load(shared(f"fixtures/ge/swapped/rank{rank}.air"))
    assert described(ge_graphs.BUILDERS[f"swapped/rank{rank}"]()) == described(theirs)


@pytest.mark.parametrize("folder", ["hcom_tp", "allreduce/DUMP_GE_GRAPH_2", "allreduce/DUMP_GE_GRAPH_3"])
def test_ges_dumps_without_attributes_can_not_be_compared(folder):
    (path,) = shared(f"fixtures/ge/{folder}").glob("ge_onnx*")
    assert "could not compare: ranks 0, 1: HcomAllReduce" in check(path, path, status=0)


def test_without_attributes_the_order_of_operators_is_still_compared():
    (path,) = shared("fixtures/ge/allreduce").glob("ge_onnx*")
    Path("other.pbtxt").write_text(path.read_text().replace("HcomAllReduce", "HcomAllToAll"))
    assert "warning: the ranks' collective 1 differs" in check(path, "other.pbtxt", status=0)


def test_ges_folders_by_device_and_only_the_latest_run():
    swapped = shared("fixtures/ge/swapped")
    for age, (folder, rank) in enumerate([("pid_9_deviceid_4", 0), ("pid_8_deviceid_10", 0), ("pid_7_deviceid_4", 1)]):
        Path(folder).mkdir()
        for stage in ("00000000_graph_1_PreRunBegin", "00000009_graph_1_Build"):
            path = shutil.copyfile(swapped / f"ge_proto_rank{rank}.txt", f"{folder}/ge_proto_{stage}.txt")
            os.utime(path, (1000 - age, 1000 - age))
    name = "ge_proto_00000000_graph_1_PreRunBegin.txt"
    expected = {"step": [f"pid_9_deviceid_4/{name}", f"pid_8_deviceid_10/{name}"]}
    assert used(".") == expected == used(*sorted(Path().iterdir()))


def test_our_stage_dumps_of_several_graphs(monkeypatch):
    monkeypatch.setenv("DUMP_GE_GRAPH", "2")
    simulator = ge_builder.Simulator(3)
    simulator.add_graph(1, lambda rank, size: graph_of(all_reduce, X, name="prefill"))
    simulator.add_graph(
        2, lambda rank, size: graph_of(lambda x: all_reduce(x, "max" if rank else "sum"), X, name="decode")
    )
    simulator.run_graph(1, [[X]] * 3)
    with pytest.raises(ge_builder.GeError):
        simulator.run_graph(2, [[X]] * 3)
    graphs = json.loads(check(".", "--json", status=1))["graphs"]
    assert [(graph["graph"], graph["ok"], graph["world_size"]) for graph in graphs] == [
        ("decode", False, 3),
        ("prefill", True, 3),
    ]
    assert all("AfterInfershape" in path for graph in graphs for path in graph["files"])


def test_ranks_come_from_names_then_from_folders_then_from_the_order():
    names = [save(f"job/step_rank{rank}.air", name=f"step_rank{rank}") for rank in range(11)]
    assert list(used(*sorted(names)).values()) == list(used("job").values()) == [names]
    folders = [save(f"hosts/{host}/g.air") for host in ("a2", "a10")]
    assert used("hosts") == used(*folders) == {"g": folders}
    assert used("hosts/a10", "hosts/a2") == {"g": folders[::-1]}
    plain = [save(f"plain/model_{k}.air") for k in (0, 1)]
    assert used("plain") == {"g": plain}


def test_pipeline_stages_with_their_own_names_and_groups():
    save("rank0.air", lambda x: after(x, send(x, 0, group="pp")), "first")
    save("rank1.air", lambda x: receive(x, 1, group="pp"), "second")
    text = ge_builder.Groups({"pp": [1, 0]}).options()["ge.exec.hcomGrouplist"]
    Path("groups.json").write_text(text, encoding="utf-8-sig")
    for given in (text, "groups.json"):
        assert "1 call matched: no errors\n" in check(".", "--groups", given, status=0)


def test_a_missing_or_damaged_file_is_no_success():
    for rank in (0, 2):
        save(f"rank{rank}.air")
    assert "no file of this graph was found for rank 1" in check(".", status=1)
    Path("rank1.air").write_bytes(Path("rank0.air").read_bytes()[:50])
    assert "skipped: can't load rank1.air" in check(".", status=1)
    assert "Error: can't load rank1.air" in check("rank0.air", "rank1.air", status=1)
    assert "only one file" in check("rank0.air", status=0)
    Path("empty").mkdir()
    assert "no .air, ge_proto or ge_onnx file" in check("empty", status=1)
    assert "does not exist" in check("absent", status=2)


@pytest.mark.parametrize(
    ("pattern", "text_format"), [("rank{}.txt", DumpFormat.kTxt), ("卡 {}.pbtxt", DumpFormat.kOnnx)]
)
def test_renamed_dumps_in_a_folder_are_found_by_their_content(pattern, text_format):
    names = [pattern.format(rank) for rank in (0, 1)]
    for name, x in zip(names, (X, X[:3]), strict=True):
        graph_of(all_reduce, x, name="g").dump_to_file(text_format).rename(name)
    Path("notes.txt").write_text("the graph { hung }\n")
    result = json.loads(check(".", "--json", status=1))
    assert result["skipped"] == [] and result["graphs"][0]["files"] == names
    assert result["graphs"][0]["findings"][0]["kind"] == "mismatch"


def test_a_name_can_not_act_on_the_terminal_and_a_missing_file_is_named_plainly():
    path = save("a.air", name="\x1b]0;title\x07")
    assert 'graph "\\x1b]0;title\\x07"' in check(path, path, status=0)
    assert check(path, "--groups", "absent.json", status=1) == "Error: absent.json: No such file or directory\n"


@pytest.mark.parametrize("name", ["graph", "{step}_{rank}"])
def test_a_models_graphs_are_paired_by_file_where_their_names_do_not_tell(name):
    for step in ("decode", "prefill"):
        for rank in (0, 1):
            odd = (step, rank) == ("prefill", 1)
            function = (lambda x: all_reduce(x[:2])) if odd else all_reduce
            save(f"{step}_rank{rank}.air", function, name.format(step=step, rank=rank))
    graphs = json.loads(check(".", "--json", status=1))["graphs"]
    assert [(graph["files"], graph["ok"]) for graph in graphs] == [
        (["decode_rank0.air", "decode_rank1.air"], True),
        (["prefill_rank0.air", "prefill_rank1.air"], False),
    ]


def save_model(rank, dtype):
    """As with GE's `create_variable`, only what the init graph assigns shows the variables' types."""
    Path(f"rank{rank}").mkdir()
    builder = GraphBuilder("init")
    first, second = builder.create_variable(0, "first"), builder.create_variable(1, "second")
    written = ops.Assign(first, np.ones((3, 5), dtype))
    copy = ops.Transpose(first, [1, 0])
    builder.add_control_dependency(copy, [written])
    builder.build_and_reset([ops.Assign(second, copy)]).save_to_air(f"rank{rank}/init.air")
    builder = GraphBuilder("decode")
    builder.build_and_reset([all_reduce(builder.create_variable(0, "second"))]).save_to_air(f"rank{rank}/decode.air")


def test_variables_have_the_types_that_the_ranks_init_graph_assigns():
    save_model(0, np.float32)
    save_model(1, np.float16)
    text = check(".", status=1)
    assert "rank 0   HcomAllReduce  sum  float32[5,3]" in text and "rank 1   HcomAllReduce  sum  float16[5,3]" in text
    assert 'no file gives the type of variable "second"' in check(*Path().glob("*/decode.air"), status=0)
    assert "variables: 60 bytes in 2" in CliRunner().invoke(_group, ["show", "rank1/init.air"]).output


def test_graphs_that_disagree_on_a_variable_lend_it_no_type():
    save_model(0, np.float32)
    save_model(1, np.float32)
    builder = GraphBuilder("another_model")
    builder.build_and_reset([builder.create_variable(0, "second", value=X)]).save_to_air("rank1/another_model.air")
    assert 'rank 1: no file gives the type of variable "second"' in check(".", status=0)


def test_a_pattern_that_matches_several_graphs_of_each_rank():
    paths = [save(f"rank{rank}/{name}.air", name=name) for rank in (0, 1) for name in ("decode", "prefill")]
    assert used(*paths) == {"decode": paths[::2], "prefill": paths[1::2]}
    calls = {"init": ops.Relu, "decode": all_reduce}
    paths = [save(f"{name}_{rank}.air", function, name) for name, function in calls.items() for rank in (0, 1)]
    assert "each file was taken for one rank" in check(*paths, status=1)
