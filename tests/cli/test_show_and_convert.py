import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import ge_builder
from ge_builder.cli import _group
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.graph import DataType
from tests.support import ge_graphs
from tests.support.environment import shared
from tests.support.graphs import graph_of, run


def invoke(*arguments, status=0):
    result = CliRunner().invoke(_group, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return re.sub(" +", " ", result.output)


def test_show_prints_shapes_and_a_summary():
    output = invoke("show", shared("fixtures/ge/allreduce/allreduce.air"))
    assert "MatMul_1: float32[2,4] = MatMul(x1=x, x2=Const_0)" in output
    assert "\n HcomAllReduce 1\nweights: 64 bytes in 1 constant\n" in output
    assert 'HcomAllReduce_2 HcomAllReduce sum group "hccl_world_group" float32[2,4] 32 bytes' in output


def test_show_prints_the_elements_that_a_readable_dump_does_not():
    builder = GraphBuilder()
    builder.build_and_reset([builder.create_const(np.float32([1.5, -2]), DataType.DT_BF16)]).save_to_air("g.air")
    assert "value=[1.500000 -2.000000]" in invoke("show", "g.air")


def test_show_says_what_a_dump_left_out():
    output = invoke("show", shared("fixtures/ge/allreduce/ge_onnx_00000000_graph_0_allreduce.pbtxt"))
    assert "group not dumped ?[...] ? bytes" in output and "not run: its ge_onnx dump" in output


def test_show_counts_what_fused_and_receiving_operators_move_and_escapes_names():
    builder = GraphBuilder("\x1b[2J")
    x = builder.create_input(0, data_type=DataType.DT_FLOAT16, shape=[8, 256])
    w = builder.create_variable(0, "w", data_type=DataType.DT_FLOAT16, shape=[256, 32])
    received = op.HcomReceive(builder, group="pp", sr_tag=0, src_rank=1, shape=[5], dtype=DataType.DT_INT32)
    builder.build_and_reset([op.MatmulAllReduce(x, w, group="tp"), received]).save_to_air("g.air")
    output = invoke("show", "g.air")
    assert 'graph "\\x1b[2J"' in output and "variables: 16384 bytes (16.0 KiB)" in output
    assert 'group "tp" float16[8,32] 512 bytes' in output and 'group "pp" int32[5] 20 bytes' in output


def test_show_copes_with_a_fused_operator_that_lacks_an_input():
    half = np.ones((256, 256), np.float16)
    graph = graph_of(lambda x, w: op.MatmulAllReduce(x, w, group="tp"), half, half)
    graph.remove_node(graph.find_node_by_name("input_0"))
    graph.save_to_air("g.air")
    assert 'MatmulAllReduce group "tp" ?[...] ? bytes' in invoke("show", "g.air")


def test_an_export_s_warning_is_one_line():
    output = invoke("convert", shared("fixtures/ge/if/if.air"), "if.onnx")
    assert re.fullmatch(r"warning: .*cond.*\nwrote if.onnx \(onnx\)\n", output)


@pytest.fixture
def layer(rng):
    x, w = rng.standard_normal((2, 16, 16), np.float32)
    graph_of(lambda x: op.Relu(x @ w), x).save_to_air("layer.air")
    return x, np.maximum(x @ w, 0)


def test_a_graph_still_runs_after_every_conversion(layer):
    invoke("convert", "layer.air", "a.pbtxt")
    invoke("convert", "a.pbtxt", "new/b.txt")
    invoke("convert", "new/b.txt", "c", "--to", "air")
    np.testing.assert_allclose(run(ge_builder.load("c"), layer[0])[0], layer[1], atol=1e-5)
    invoke("convert", "c", "ge_readable_d.txt")
    assert Path("ge_readable_d.txt").read_text() == str(ge_builder.load("layer.air"))


def test_standard_onnx_passes_the_checker_and_gives_our_results(layer):
    invoke("convert", "layer.air", "layer.onnx")
    onnx.checker.check_model("layer.onnx", full_check=True)
    session = onnxruntime.InferenceSession("layer.onnx")
    np.testing.assert_allclose(session.run(None, {"input_0": layer[0]})[0], layer[1], atol=1e-5)


def test_a_graph_without_its_weights_converts_with_a_note_but_not_to_onnx(layer):
    invoke("convert", "layer.air", "light.txt", "--no-weights")
    assert "was not dumped" in invoke("convert", "light.txt", "light.air")
    assert "was not dumped" in invoke("convert", "light.txt", "light.onnx", status=1)


def test_a_collective_is_refused_by_name_and_nothing_is_written():
    ge_graphs.allreduce().save_to_air("g.air")
    assert "HcomAllReduce_2" in invoke("convert", "g.air", "g.onnx", status=1)
    assert "--to" in invoke("convert", "g.air", "g.json", status=2)
    assert [path.name for path in Path().iterdir()] == ["g.air"]


@pytest.mark.parametrize("arguments", [["show"], ["view"], ["convert", "out.air"]])
def test_a_bad_file_is_one_line(arguments):
    Path("bad.air").touch()
    assert invoke(arguments[0], "bad.air", *arguments[1:], status=1) == "Error: can't load bad.air: it is empty\n"


def test_view_with_nothing_to_open_says_how_to_get_a_dump():
    assert "DUMP_GE_GRAPH" in invoke("view", status=1)
