"""Our files beside those that the real GE library wrote for the same calls."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import ge_builder
from ge_builder.error import GeError, PortabilityWarning
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.formats.schema import ModelDef, TensorDescriptor
from ge_builder.graph import DataType, DumpFormat, Graph
from tests.support import ge_graphs
from tests.support.environment import shared
from tests.support.graphs import run
from tests.support.processes import cli, script

ALL = list(ge_graphs.BUILDERS)
DUMPED = [name for name in ALL if not name.startswith(("variable", "swapped"))]
LEVEL_1 = "allreduce/DUMP_GE_GRAPH_1/ge_%s_00000000_graph_0_PreRunBegin.%s"


def fixture(relative):
    return shared(f"fixtures/ge/{relative}")


def dump_of(name, prefix):
    (path,) = fixture(name.partition("/")[0]).glob(f"{prefix}_*")
    return path


def parsed(path):
    return ModelDef.FromString(Path(path).read_bytes())


def without_additions(model):
    """Take away exactly what docs/files.md lists."""
    del model.attr["_ge_builder_format"]
    for node in (node for graph in model.graph for node in graph.op):
        node.attr.pop("_ge_builder_source", None)
        for desc in (*node.input_desc, *node.output_desc):
            desc.attr.pop("_ge_builder_declared", None)
            if node.type not in ("Data", "Const", "Variable") and desc.dtype:
                shape = list(desc.shape.dim)
                desc.MergeFrom(TensorDescriptor(dtype="DT_FLOAT"))
                desc.shape.ClearField("dim")
                if desc.attr["origin_shape_initialized"].b and "origin_format_is_set" not in desc.attr:
                    assert list(desc.attr["origin_shape"].list.i) == shape
                    del desc.attr["origin_shape"]
                    desc.attr["origin_shape_initialized"].b = False
    return model


@pytest.mark.parametrize("name", ALL)
def test_our_air_is_ge_s_with_the_documented_additions(name):
    ge_graphs.build(name).save_to_air("ours.air")
    assert without_additions(parsed("ours.air")) == parsed(fixture(f"{name}.air"))


@pytest.mark.parametrize("name", DUMPED)
def test_our_ge_proto_is_ge_s_with_the_documented_additions(name):
    ours = text_format.Parse(ge_graphs.build(name).dump_to_stream(DumpFormat.kTxt), ModelDef())
    assert without_additions(ours) == text_format.Parse(dump_of(name, "ge_proto").read_text(), ModelDef())


@pytest.mark.parametrize("name", DUMPED)
def test_our_readable_dump_is_ge_s(name):
    assert str(ge_graphs.build(name)) == dump_of(name, "ge_readable").read_text()


def structure(graph):
    inner = [structure(node.attribute[0].g) for node in graph.node if node.op_type == "subgraph"]
    return graph.name, [(x.name, x.op_type, list(x.input), list(x.output)) for x in graph.node], inner


@pytest.mark.parametrize("name", DUMPED)
def test_our_ge_onnx_has_ge_s_nodes_and_edges(name):
    ours, theirs = onnx.load(ge_graphs.build(name).dump_to_file(DumpFormat.kOnnx)), onnx.load(dump_of(name, "ge_onnx"))
    assert structure(ours.graph) == structure(theirs.graph)
    assert (ours.ir_version, ours.producer_name) == (theirs.ir_version, theirs.producer_name)


def test_our_ge_onnx_adds_attributes_types_and_source_lines():
    graph = onnx.load(ge_graphs.allreduce().dump_to_file(DumpFormat.kOnnx)).graph
    attrs = {x.name: onnx.helper.get_attribute_value(x) for x in graph.node[3].attribute}
    assert (attrs["reduction"], attrs["group"]) == (b"sum", b"hccl_world_group")
    file, line = attrs["_ge_builder_source"].decode().rsplit(":", 1)
    assert "HcomAllReduce" in Path(file).read_text().splitlines()[int(line) - 1]
    shapes = {"x:0": [2, 4], "Const_0:0": [4, 4], "MatMul_1:0": [2, 4], "HcomAllReduce_2:0": [2, 4]}
    typed = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    assert (list(graph.value_info), list(graph.output)) == (typed, typed[-1:])


@pytest.mark.parametrize("name", ALL)
def test_ge_s_air_is_saved_back_as_it_was(name):
    graph = Graph()
    graph.load_from_air(fixture(f"{name}.air"))
    graph.save_to_air("again.air")
    assert parsed("again.air") == parsed(fixture(f"{name}.air"))
    assert str(graph) == str(ge_graphs.build(name))


def test_every_text_fixture_loads_and_ge_proto_is_dumped_back_byte_for_byte():
    protos, onnxes = (sorted(fixture("").rglob(f"ge_{kind}_*")) for kind in ("proto", "onnx"))
    assert (len(protos), len(onnxes)) == (12, 8)
    for path in protos:
        if "DUMP_GE_GRAPH_1" not in str(path):  # dump_to_stream leaves its weight out
            assert ge_builder.load(path).dump_to_stream(DumpFormat.kTxt) == path.read_text()
    for path in onnxes:
        again = onnx.load(ge_builder.load(path).dump_to_file(DumpFormat.kOnnx))
        assert structure(again.graph) == structure(onnx.load(path).graph)


def test_loading_infers_the_types_that_ge_left_out():
    graph = ge_builder.load(fixture("hcom_tp/hcom_tp.air"))
    desc = graph.find_node_by_name("PromptFlashAttention_9").get_output_desc(0)
    assert (desc.get_data_type(), list(desc.get_shape())) == (DataType.DT_INT8, [2, 128, 512])


@pytest.mark.parametrize("file", ["allreduce/allreduce.air", LEVEL_1 % ("proto", "txt"), LEVEL_1 % ("onnx", "pbtxt")])
def test_a_file_with_its_weights_runs(file, rng):
    x = rng.standard_normal((2, 4), np.float32)
    np.testing.assert_allclose(run(ge_builder.load(fixture(file)), x)[0], x @ np.arange(16.0).reshape(4, 4), atol=1e-5)


@pytest.mark.parametrize("file", ["add.air", "ge_proto_00000000_graph_0_add.txt"])
def test_add_runs(file, rng):
    x, y = rng.standard_normal((2, 2, 3), np.float32)
    np.testing.assert_array_equal(run(ge_builder.load(fixture(f"add/{file}")), x, y)[0], x + y)


@pytest.mark.parametrize(("cond", "expected"), [(True, [5, 6]), (False, [6, 8])])
def test_if_runs(cond, expected):
    (y,) = run(ge_builder.load(fixture("if/if.air")), np.array(cond), np.float32([3, 4]))
    assert y.tolist() == expected


@pytest.mark.parametrize("pattern", ["%s.air", "ge_proto_%s.txt"])
def test_two_files_share_their_variable(pattern, session):
    for graph_id, name in enumerate(("init", "step")):
        session.add_graph(graph_id, ge_builder.load(fixture("variable/" + pattern % name)))
    session.run_graph(0, [np.float32([1, 2])])
    totals = [session.run_graph(1, [np.float32([10, 20])])[0].numpy().tolist() for _ in range(2)]
    assert totals == [[11, 22], [21, 42]]


def test_ge_s_sample_runs_from_its_air():
    graph = ge_builder.load(fixture("hcom_tp/hcom_tp.air"))
    inputs = [node for node in graph.get_direct_nodes() if node.type == "Data"]
    zeros = ("atten_mask", "quant_offset2")
    feeds = [np.full(list(x.get_output_desc(0).get_shape()), x.name not in zeros, np.float32) for x in inputs]
    with pytest.warns(PortabilityWarning):
        ranks = ge_builder.simulate([graph, graph], [feeds, feeds])
    assert [np.unique(y.numpy()).tolist() for y in ranks[1]] == [[512], [1024], [1]]


def test_ge_s_air_runs_on_two_real_ranks():
    program = script(
        """
        import os, sys
        import numpy as np
        import ge_builder
        from ge_builder.ge_global import GeApi
        from ge_builder.session import Session

        rank = os.environ["RANK_ID"]
        GeApi.ge_initialize({"ge.exec.rankId": rank, "ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"]})
        xs = np.random.default_rng(0).standard_normal((2, 2, 4), np.float32)
        with Session() as session:
            session.add_graph(3, ge_builder.load(sys.argv[1]))
            (y,) = session.run_graph(3, [xs[int(rank)]])
        np.testing.assert_allclose(y.numpy(), xs.sum(0) @ np.arange(16.0).reshape(4, 4), atol=1e-4)
        """
    )
    variables = {"DUMP_GE_GRAPH": 2, "DUMP_GRAPH_LEVEL": 3, "DUMP_GRAPH_FORMAT": "onnx"}
    cli("run", "-n", 2, program, fixture("allreduce/allreduce.air"), **variables)
    dumps = sorted(path.name for path in Path().glob("ge_*"))
    assert dumps == ["ge_onnx_00000000_graph_3_Build.pbtxt", "ge_onnx_00000000_graph_3_Build_rank1.pbtxt"]


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("ge_proto_00000000_graph_0_allreduce.txt", "weight of Const_0 was not dumped"),
        ("ge_onnx_00000000_graph_0_allreduce.pbtxt", "no attributes"),
        ("DUMP_GE_GRAPH_2/ge_onnx_00000000_graph_0_PreRunBegin.pbtxt", "reduction of HcomAllReduce_2"),
    ],
)
@pytest.mark.parametrize("resaved", [False, True])
def test_a_partial_dump_says_why_it_can_t_run(file, reason, resaved):
    graph = ge_builder.load(fixture(f"allreduce/{file}"))
    if resaved:
        graph.save_to_air("partial.air")
        graph = ge_builder.load("partial.air")
    with pytest.raises(GeError, match=f"can be viewed and checked.*{reason}"):
        run(graph, np.ones((2, 4), np.float32))


def as_ge_saves_it(graph):
    graph.save_to_air("model.air")
    Path("model.air").write_bytes(without_additions(parsed("model.air")).SerializeToString())
    return ge_builder.load("model.air")


def test_a_model_of_several_graphs_with_undeclared_variables_and_open_sizes_runs_on_two_ranks(rng):
    def init(rank, _):
        b = GraphBuilder("init")
        values = {"w": weights[rank], "seen": np.int64(0)}
        writes = [
            op.Assign(b.create_variable(k, name), b.create_const(x)) for k, (name, x) in enumerate(values.items())
        ]
        return as_ge_saves_it(b.build_and_reset(writes))

    def step(*_):
        b = GraphBuilder("step")
        x, count = b.create_input(0, data_type=DataType.DT_FLOAT, shape=[-1, 4]), b.create_input(1)
        y = op.HcomAllReduce(op.MatMul(x, b.create_variable(0, "w")), reduction="sum", group=ge_graphs.WORLD)
        return as_ge_saves_it(b.build_and_reset([y, op.AssignAdd(b.create_variable(1, "seen"), count)]))

    weights = rng.standard_normal((2, 4, 3), np.float32)
    simulator = ge_builder.Simulator(2)
    simulator.add_graph(0, init)
    simulator.add_graph(1, step)
    simulator.run_graph(0, [[], []])
    for rows, total in ((5, 5), (1, 6)):
        xs = rng.standard_normal((2, rows, 4), np.float32)
        y, seen = simulator.run_graph(1, [[x, np.array(rows, np.int64)] for x in xs])[1]
        np.testing.assert_allclose(y.numpy(), (xs @ weights).sum(0), atol=1e-5)
        assert seen.numpy() == total
