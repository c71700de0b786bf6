"""The check on what others wrote: torchair's dumps, GE's partitions, and operators that are not built in."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import ge_builder
from ge_builder.analysis.cross_rank.checker import check_sets
from ge_builder.analysis.cross_rank.files import select_files
from ge_builder.compiler.export import export_onnx
from ge_builder.error import FormatError, InvalidValueError
from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as ops
from ge_builder.graph import DumpFormat
from tests.support.environment import shared
from tests.support.graphs import graph_of, input_like
from tests.support.processes import cli

WORLD = "hccl_world_group"
X = np.ones(2, np.float32)


def all_reduce(x, group=WORLD):
    return ops.HcomAllReduce(x, reduction="sum", group=group)


def checked(*paths):
    sets = select_files(list(map(Path, paths))).sets
    return list(zip(sets, check_sets(sets, None), strict=True))


def torchair_op(name, op_type, inputs, attrs="", output=""):
    """As torchair writes an operator: only an input's desc has a type, and an absent optional input is ""."""
    edges = "".join(f'  input: "{edge}"\n' for edge in inputs.values())
    descs = "".join(f'  input_desc {{ name: "{port}" layout: "ND" }}\n' for port in inputs)
    outputs = f'  output_desc {{ name: "y" layout: "ND" {output} }}\n' * (op_type != "NetOutput")
    return f'op {{\n  name: "{name}"\n  type: "{op_type}"\n{edges}{attrs}{descs}{outputs}}}\n'


def torchair_graph(size, name="graph_1"):
    texts = f'attr {{ key: "group" value {{ s: "{WORLD}" }} }} attr {{ key: "reduction" value {{ s: "sum" }} }}\n'
    index, x = 'attr { key: "index" value { i: 0 } }\n', f"dtype: DT_FLOAT shape {{ dim: {size} }}"
    return (
        f'name: "{name}"\n'
        + torchair_op("arg0_1", "Data", {"x": ""}, index, x).replace('  input: ""\n', "")
        + torchair_op("Neg", "Neg", {"x": "arg0_1:0"})
        + torchair_op("HcomAllReduce", "HcomAllReduce", {"x": "Neg:0"}, texts)
        + torchair_op("NetOutput", "NetOutput", {"input0": "HcomAllReduce:0"})
        + 'attr { key: "_executor_type" value { i: 1 } }\n'
    )


def test_a_torchair_dump_loads_and_runs(rng):
    Path("dump.txt").write_bytes(torchair_graph(3).replace("\n", "\r\n").encode("utf-8-sig"))
    feeds = rng.standard_normal((2, 1, 3)).astype(np.float32)
    for (y,) in ge_builder.simulate([ge_builder.load("dump.txt")] * 2, [list(own) for own in feeds]):
        np.testing.assert_array_equal(y.numpy(), -feeds.sum(0)[0])


def test_the_names_of_torchairs_descs_tell_dynamic_inputs_apart():
    slots = dict.fromkeys(("query", "key0", "key1", "value0", "value1"), "arg0_1:0")
    Path("dump.txt").write_text(torchair_graph(3) + torchair_op("attend", "IncreFlashAttention", slots))
    assert ge_builder.load("dump.txt").find_node_by_name("attend")._node.input_counts == (2, 2)


def test_a_folder_of_torchair_dumps_gives_each_graph_from_the_latest_run():
    Path("dumps").mkdir()
    for rank in range(2):
        for run, (first, second) in enumerate([(4 + rank, 4), (4, 6 + rank)]):
            for number, size in ((1, first), (2, second)):
                for stage in ("original", "optimized"):
                    path = Path(f"dumps/dynamo_{stage}_graph_{number}_rank_{rank}_pid_{run}{rank}_ts_2026{run}.txt")
                    path.write_text(torchair_graph(size, f"graph_{number}"))
                    os.utime(path, (run, run))
    for paths in (["dumps"], sorted(Path("dumps").iterdir())):
        assert [(found.name, report.world_size, report.ok) for found, report in checked(*paths)] == [
            ("graph_1", 2, True),
            ("graph_2", 2, False),
        ]


def test_torchairs_picture_is_refused_with_the_way_out():
    Path("dump.pbtxt").write_text('node {\n  name: "arg0_1"\n  op: "Data"\n}\n')
    with pytest.raises(FormatError, match=r'dump\.pbtxt: .* torchair .* "txt"'):
        ge_builder.load("dump.pbtxt")


def test_the_rank_of_ges_partitions_is_no_device():
    ((found, report),) = checked(shared("cases/cluster/ge_partition_dumps"))
    assert [file.path.parent.name for file in found.files] == ["pid_100_deviceid_0", "pid_101_deviceid_1"]
    assert report.ok and not report.findings


def test_collectives_from_different_scopes_warn():
    def build(scopes):
        builder = GraphBuilder()
        x = own = input_like(builder, 0, X)
        for scope in scopes:
            with name_scope(scope):
                x = all_reduce(x * own)
        return builder.build_and_reset([x])

    assert not ge_builder.check([build(["attn", "mlp"])] * 2).findings
    report = ge_builder.check([build(["attn", "mlp"]), build(["mlp", "attn"])])
    assert report.ok and len(report.warnings) == 2
    assert all(words in report.warnings[0].message for words in ("different scopes", "(attn)", "(mlp)"))


HEADER = """REG_OP(Shuffle).INPUT(x, TensorType({DT_FLOAT})).OUTPUT(y, TensorType({DT_FLOAT}))
    .ATTR(group_tp, String, "hccl_world_group").OP_END_FACTORY_REG(Shuffle)"""


def test_an_unknown_operator_with_a_group_must_be_called_alike(monkeypatch):
    Path("shuffle.h").write_text(HEADER)
    cli("gen", "shuffle.h", "-o", "es_shuffle")
    monkeypatch.syspath_prepend(".")
    shuffle = __import__("es_shuffle").Shuffle
    del sys.modules["es_shuffle"]

    def within(group):
        return lambda x: shuffle(x, group_tp=group)

    def errors(*functions, groups=None):
        return " ".join(map(str, ge_builder.check([graph_of(f, X) for f in functions], groups=groups).errors))

    assert errors(shuffle, shuffle) == errors(*map(within, "aabb")) == ""
    assert errors(within("a"), within("a"), ops.Neg, groups={"a": [0, 1]}) == ""
    assert all(words in errors(shuffle, ops.Neg) for words in (f'in group "{WORLD}"', "Shuffle", "rank 1", "(no call)"))
    assert "give the groups" in errors(within("a"), ops.Neg)
    assert "(no call)" in errors(within("a"), within("b"), groups={"a": [0, 1], "b": [0, 1]})
    assert "(no call)" in errors(shuffle, lambda x: shuffle(shuffle(x)))
    assert "after 1 known collective" in errors(
        lambda x: [all_reduce(x), shuffle(x)], lambda x: [shuffle(x), all_reduce(x)]
    )


@pytest.mark.parametrize("index", [2, -1])
def test_inputs_with_a_gap_are_named_by_the_export(index):
    graph = graph_of(ops.Add, X, X)
    graph.find_node_by_name("input_1").set_attr("index", index)
    with pytest.raises(InvalidValueError, match=f"input_1 .* has the index {index}, .* number them from 0"):
        export_onnx(graph._graph, "graph.onnx")


def test_names_stand_in_ge_onnx_as_utf8_and_come_back():
    from google.protobuf import text_format
    from onnx import ModelProto

    name, builder = '输入 "é"\u2028😀', GraphBuilder("模型")
    path = builder.build_and_reset([ops.Neg(input_like(builder, 0, X, name=name))]).dump_to_file(DumpFormat.kOnnx)
    text = Path(path).read_text(encoding="utf-8")
    assert 'name: "模型"' in text and 'name: "输入 \\"é\\"\\342\\200\\250😀"' in text
    assert text_format.Parse(text, ModelProto()).graph.node[0].name == name
    assert ge_builder.load(path).get_direct_nodes()[0].name == name
