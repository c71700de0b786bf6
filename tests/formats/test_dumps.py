"""The names and folders of dumps, and the dumps of the compiler's stages."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import ge_builder
from ge_builder.error import FormatError, GeWarning
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.formats import naming
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType, DumpFormat
from tests.support import ge_graphs
from tests.support.graphs import run
from tests.support.processes import execute

X = np.float32([1, 2, 3])
USUAL = ["PreRunBegin", "AfterInfershape", "PreRunAfterPrepare", "PreRunAfterOptimizeOriginalGraph", "Build"]


@pytest.fixture(autouse=True)
def _counters_from_zero():
    naming._counters.clear()


def test_each_format_counts_by_itself_and_the_suffix_stays_a_name():
    graph = ge_graphs.add()
    paths = [graph.dump_to_file(), graph.dump_to_file(DumpFormat.kOnnx, '../a\\:*?"<>|层')]
    paths += [graph.dump_to_file(DumpFormat.kOnnx, "b"), graph.dump_to_file(format=DumpFormat.kTxt, suffix="b")]
    assert [str(path.relative_to(Path.cwd())) for path in paths] == [
        "ge_readable_00000000_graph_0_.txt",
        "ge_onnx_00000000_graph_0_.._a________层.pbtxt",
        "ge_onnx_00000001_graph_0_b.pbtxt",
        "ge_proto_00000000_graph_0_b.txt",
    ]
    assert [path.stat().st_mode & 0o777 for path in paths[1:]] == [0o600] * 3
    assert paths[3].read_text() == graph.dump_to_stream(DumpFormat.kTxt)


def test_a_long_name_is_cut_before_the_rank(monkeypatch):
    assert len(ge_graphs.add().dump_to_file(DumpFormat.kOnnx, "a" * 300).name) == 254
    monkeypatch.setenv("RANK_ID", "3")
    assert ge_graphs.add().dump_to_file(DumpFormat.kOnnx, "层" * 300).name.endswith("层_rank3.pbtxt")


def test_the_first_folder_variable_wins(monkeypatch):
    monkeypatch.setenv("DEVICE_ID", "4")
    pid = os.getpid()
    for variable, folder in [
        ("ASCEND_WORK_PATH", ""),
        ("DUMP_GRAPH_PATH", f"pid_{pid}_deviceid_4"),
        ("NPU_COLLECT_PATH", f"extra-info/graph/{pid}_4"),
    ]:
        monkeypatch.setenv(variable, variable)
        assert ge_graphs.add().dump_to_file().parent == Path(variable, folder).absolute()
    GeApi.ge_initialize({"ge.exec.deviceId": "6"})
    assert ge_graphs.add().dump_to_file().parent.name == f"{pid}_6"


def test_a_folder_that_can_t_be_made_gives_way_to_the_current_one(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("DUMP_GRAPH_PATH", "file")
    with pytest.warns(GeWarning, match="dump folder"):
        assert ge_graphs.add().dump_to_file().parent == Path.cwd()


def test_save_to_air_makes_folders_overwrites_and_honours_the_work_path(monkeypatch):
    monkeypatch.setenv("ASCEND_WORK_PATH", "work")
    for path in ("bare", "bare", "./here", "a/b/deep"):
        ge_graphs.add().save_to_air(path)
    assert sorted(str(path) for path in Path().rglob("*") if path.is_file()) == ["a/b/deep", "here", "work/bare"]
    with pytest.raises(FormatError, match="can't write a/b: Is a directory"):
        ge_graphs.add().save_to_air("a/b")


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("dump_to_file", [0]), ("dump_to_file", [DumpFormat.kTxt, 1]), ("dump_to_stream", ["kTxt"]), ("save_to_air", [1])],
)
def test_a_wrong_argument_is_a_type_error(method, arguments):
    with pytest.raises(TypeError):
        getattr(ge_graphs.add(), method)(*arguments)


def test_the_first_dump_imports_neither_protobuf_nor_onnx():
    program = (
        "import sys; from tests.support import ge_graphs; from ge_builder.graph import DumpFormat\n"
        "ge_graphs.build('hcom_tp/hcom_tp').dump_to_file(DumpFormat.kOnnx)\n"
        "print([name for name in ('onnx', 'onnxruntime', 'google.protobuf') if name in sys.modules])"
    )
    assert execute(sys.executable, "-c", program).stdout == "[]\n"


def test_a_chain_far_deeper_than_python_s_stack_is_dumped_and_loaded():
    length = 3 * sys.getrecursionlimit()
    builder = GraphBuilder()
    x = builder.create_input(0, data_type=DataType.DT_FLOAT, shape=[2])
    for _ in range(length):
        x = op.Relu(x)
    graph = builder.build_and_reset([x])
    assert all(f"Relu_{length - 1}" in graph.dump_to_stream(dump_format) for dump_format in DumpFormat)
    graph.save_to_air("chain.air")
    assert len(ge_builder.load("chain.air").get_direct_nodes()) == length + 2


def compile_with(monkeypatch, **variables):
    """Run a graph with work for each pass, and return the dumps by format and stage."""
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    builder = GraphBuilder("staged")
    x = builder.create_input(0, name="x")
    op.Relu(x)
    scaled = x * (builder.create_const(np.float32([1, 2, 3])) + 1.0)
    run(builder.build_and_reset([op.HcomAllReduce(y, reduction="sum", group=ge_graphs.WORLD) for y in (x, scaled)]), X)
    found = {}
    for path in sorted(Path().rglob("ge_*")):
        prefix, stage = re.fullmatch(r"ge_(\w+?)_\d{8}_graph_0_(\w+)", path.stem).groups()
        found.setdefault(prefix, {})[stage] = path
    return found


@pytest.mark.parametrize("prefix", ["onnx", "proto"])
def test_the_stages_show_what_the_compiler_did(prefix, monkeypatch):
    paths = compile_with(monkeypatch, DUMP_GE_GRAPH=2)[prefix]
    assert list(paths) == USUAL
    begin, inferred, pruned, fused, build = (ge_builder.load(path) for path in paths.values())
    types = [" ".join(node.type for node in graph.get_direct_nodes()[1:-1]) for graph in (begin, pruned, fused)]
    assert types == [
        "Relu Const Const Add Mul HcomAllReduce HcomAllReduce",
        "Const Mul HcomAllReduce HcomAllReduce",
        "Const Mul HcomAllReduce",
    ]
    shapes = [list(graph.find_node_by_name("Relu_0").get_output_desc(0).get_shape()) for graph in (begin, inferred)]
    assert shapes[0] != shapes[1] == [3]
    mul, reduce = build.get_direct_nodes()[2:4]
    assert (mul.get_attr("_ge_builder_step"), reduce.get_attr("group")) == ("0: ONNX Runtime", ge_graphs.WORLD)


@pytest.mark.parametrize("prefix", ["onnx", "proto"])
def test_only_level_1_has_the_weights(prefix, monkeypatch):
    build = ge_builder.load(compile_with(monkeypatch, DUMP_GE_GRAPH=1)[prefix]["Build"])
    assert [y.tolist() for y in run(build, X)] == [[1, 2, 3], [2, 6, 12]]
    assert not re.search(r'data[:"]', compile_with(monkeypatch, DUMP_GE_GRAPH=2)[prefix]["Build"].read_text())


def test_level_3_has_only_nodes_and_edges(monkeypatch):
    text = compile_with(monkeypatch, DUMP_GE_GRAPH=3)["onnx"]["Build"].read_text()
    assert 'producer_name: "GE"' in text and "ge:Mul" in text and "attribute" not in text


@pytest.mark.parametrize(
    ("level", "stages"),
    [
        (1, [*USUAL[:2], "AfterExpansion", "AfterConstantFolding", *USUAL[2:]]),
        (3, ["Build"]),
        (4, ["PreRunBegin"]),
        (5, []),
        ("Infer|Build", ["AfterInfershape", "Build"]),
    ],
)
def test_dump_graph_level_and_format_choose_the_files(level, stages, monkeypatch):
    found = compile_with(monkeypatch, DUMP_GE_GRAPH=2, DUMP_GRAPH_LEVEL=level, DUMP_GRAPH_FORMAT="Readable|ONNX")
    assert {prefix: list(x) for prefix, x in found.items()} == dict.fromkeys(
        ["onnx", "readable"][: 2 * len(stages)], stages
    )


@pytest.mark.parametrize("value", ["", "0", "4", "yes"])
def test_other_values_of_dump_ge_graph_dump_nothing(value, monkeypatch):
    assert compile_with(monkeypatch, DUMP_GE_GRAPH=value) == {}


@pytest.mark.parametrize("variable", ["DUMP_GRAPH_FORMAT", "DUMP_GRAPH_LEVEL"])
def test_a_misspelt_variable_warns(variable, monkeypatch):
    with pytest.warns(GeWarning, match=f"{variable}.*oops"):
        compile_with(monkeypatch, DUMP_GE_GRAPH=2, **{variable: "oops"})


def test_options_limit_the_number_of_dumps_until_finalize(monkeypatch):
    monkeypatch.setenv("DUMP_GE_GRAPH", "2")
    GeApi.ge_initialize({"ge.maxDumpFileNum": "1"})
    with ge_builder.session.Session() as session, pytest.warns(GeWarning, match="index above 1 are not written"):
        session.add_graph(0, ge_graphs.add())
        session.run_graph(0, [np.ones((2, 3), np.float32)] * 2)
    assert sorted(path.name[:17].rstrip("_") for path in Path().iterdir()) == [
        f"ge_{kind}_0000000{index}" for kind in ("onnx", "proto") for index in (0, 1)
    ]
    GeApi.ge_finalize()
    assert ge_graphs.add().dump_to_file(DumpFormat.kOnnx).exists()


def test_options_limit_the_size_of_dumps():
    graph = ge_graphs.add()
    GeApi.ge_initialize({"ge.maxDumpFileNum": "0", "ge.maxDumpFileSize": str(len(graph.dump_to_stream()))})
    kept = graph.dump_to_file()
    with pytest.warns(GeWarning, match="ge.maxDumpFileSize"):
        graph.dump_to_file(DumpFormat.kTxt)
    assert list(Path.cwd().iterdir()) == [kept]
    with pytest.raises(ge_builder.error.InvalidValueError, match="give a whole number"):
        ge_builder.session.Session({"ge.maxDumpFileSize": "1MB"}).add_graph(0, graph)
