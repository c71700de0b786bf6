"""What goes into a file comes out of it: what we built, and what we did not understand."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from google.protobuf import descriptor_pb2, text_format
from hypothesis import given, settings
from hypothesis import strategies as st

import ge_builder
from ge_builder import formats, ir
from ge_builder.error import GeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.es.graph_builder import attr_scope, name_scope
from ge_builder.formats import Detail, TextFormat, schema
from ge_builder.formats.schema import ModelDef
from ge_builder.graph import DataType, DumpFormat, Format, Tensor
from ge_builder.ops.inference.infer import ensure_inferred
from ge_builder.utils import GeUtils
from tests.support import ge_graphs
from tests.support.graphs import graph_of, run

FORMATS = ["air", TextFormat.PROTO, TextFormat.ONNX]
NAMES = st.text("ab0 \"'\\:/-{}#\n层模型", min_size=1, max_size=6)
SCALARS = [st.integers(-(2**63), 2**63 - 1), st.floats(width=32, allow_nan=False), st.booleans(), NAMES]
TENSORS = st.lists(st.integers(0, 255), max_size=3).map(lambda items: Tensor.from_numpy(np.uint8(items)))
VALUES = st.one_of(
    *SCALARS, *(st.lists(x, min_size=1, max_size=3) for x in SCALARS), st.sampled_from(DataType), TENSORS
)
ATTRS = st.dictionaries(NAMES.map("_{}".format), VALUES, max_size=2)


def through(graph, file_format):
    if file_format == "air":
        graph.save_to_air("file")
    else:
        formats.save_text(graph._graph, "file", file_format, Detail.WEIGHTS)
    return ge_builder.load("file")


def comparable(x):
    """Everything that a graph holds, as plain values with their Python types."""
    if isinstance(x, ir.Graph):
        return x.name, comparable(x.attrs), comparable(x.nodes), comparable(x.loose_subgraphs)
    if isinstance(x, ir.Node):
        edges = [value and value.name for value in x.inputs], [node.name for node in x.control_inputs]
        outputs = [(value.type, comparable(value.desc or ir.Desc())) for value in x.outputs]
        counts = list(x.input_counts), list(x.output_counts)
        return x.name, x.proto, x.source, x.scope, edges, outputs, counts, comparable([x.attrs, *x.subgraphs])
    if isinstance(x, ir.Desc):
        return x.dtype, x.shape, x.format, x.origin_format, comparable(x.attrs)
    if isinstance(x, ir.TensorData):
        return x.dtype, x.shape, x.read().tobytes()
    if isinstance(x, dict):
        return {key: comparable(value) for key, value in x.items()}
    return [comparable(item) for item in x] if isinstance(x, list) else (type(x), x)


@st.composite
def graphs(draw, name="", depth=0):
    builder = GraphBuilder(name + draw(NAMES))
    first, second = draw(st.lists(NAMES, min_size=2, max_size=2, unique=True))
    shape = draw(st.sampled_from([[2, 4], [-1, 4], None]))
    dtype = draw(st.sampled_from([DataType.DT_FLOAT, None]))
    layout = draw(st.sampled_from([Format.FORMAT_ND, Format.FORMAT_NHWC]))
    values = [builder.create_input(0, name=first, data_type=dtype, shape=shape, format=layout)]
    values.append(builder.create_variable(0, second, value=np.full((2, 4), depth, np.float32)))
    calls = [
        lambda x, y: op.Add(x, y),
        lambda x, y: x * draw(st.floats(width=32, allow_nan=False)),
        lambda x, y: op.MatMul(x, np.eye(4, dtype=np.float32), transpose_x2=True),
        lambda x, y: op.ConcatV2(op.Split(1, x, 2, num_split=2)[::-1], 1, N=2),
        lambda x, y: op.HcomAllReduce(x, reduction="max", group=draw(NAMES)),
        lambda x, y: op.If(True, [x], 1, *(draw(graphs(f"{builder.name}.{len(values)}{k}", 1)) for k in "te"))[0],
    ]
    for call in draw(st.lists(st.sampled_from(calls[: 6 - depth]), min_size=1, max_size=4)):
        earlier = st.sampled_from(values)
        with name_scope(draw(NAMES)), attr_scope(draw(ATTRS)):
            y = call(draw(earlier), draw(earlier))
        builder.add_control_dependency(y, draw(st.lists(earlier, max_size=2)))
        builder.set_tensor_attr_string(y, draw(NAMES), draw(NAMES))
        values.append(y)
    graph = builder.build_and_reset([values[-1], *draw(st.lists(st.sampled_from(values), max_size=2 * (1 - depth)))])
    for key, value in draw(ATTRS).items():
        graph.set_attr(key, value)
    return graph


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
@settings(max_examples=20)
@given(graphs())
def test_random_graphs_survive_every_format(graph):
    ensure_inferred(graph._graph)
    for file_format in FORMATS:
        loaded = through(graph, file_format)
        assert comparable(loaded._graph) == comparable(graph._graph)
        assert comparable(through(loaded, "air")._graph) == comparable(graph._graph)
    text = graph.dump_to_stream(DumpFormat.kTxt)
    assert text_format.MessageToString(text_format.Parse(text, ModelDef())).count("\n") == text.count("\n")


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float64, np.uint64, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_weights_keep_their_bits(dtype, file_format, rng):
    arrays = [rng.uniform(0, 7, shape).astype(dtype) for shape in [(), (0, 2), (3,), (5, 7)]]
    builder = GraphBuilder()
    loaded = through(builder.build_and_reset([builder.create_const(x.T) for x in arrays]), file_format)
    for node, array in zip(loaded.get_direct_nodes(), arrays, strict=False):
        np.testing.assert_array_equal(node.get_attr("value").numpy(), array.T, strict=True)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("dtype", [None, DataType.DT_FLOAT, DataType.DT_INT32])
@pytest.mark.parametrize("shape", [None, [], [-2], [-1, 0]])
def test_a_true_scalar_is_told_from_no_declaration(shape, dtype, file_format):
    builder = GraphBuilder()
    x, v = builder.create_input(0, data_type=dtype, shape=shape), builder.create_variable(0, "v", shape=shape)
    graph = builder.build_and_reset([x, v])
    assert comparable(through(graph, file_format)._graph) == comparable(graph._graph)


@pytest.mark.parametrize("file_format", FORMATS)
def test_inferred_descs_are_not_declarations(file_format):
    graph = through(graph_of(lambda x: x + x, np.ones(2, np.float32)), file_format)
    GeUtils.infer_shape(graph, [[7]])
    assert list(graph.find_node_by_name("Add_0").get_output_desc(0).get_shape()) == [7]
    graph.save_to_air("edited.air")
    assert ModelDef.FromString(Path("edited.air").read_bytes()).graph[0].op[1].output_desc[0].shape.dim == [7]


@pytest.mark.parametrize("text", [TextFormat.PROTO, TextFormat.ONNX])
def test_a_dump_without_constants_keeps_the_shapes_that_they_decided(text):
    graph = graph_of(lambda x: op.Reshape(x, [3, 2]) * 2.0, np.ones(6, np.float32))
    loaded = ge_builder.load(formats.dump(graph._graph, text, "", Detail.ATTRIBUTES))
    assert list(loaded.find_node_by_name("Mul_3").get_output_desc(0).get_shape()) == [3, 2]


def model_of(graph):
    graph.save_to_air("model.air")
    return ModelDef.FromString(Path("model.air").read_bytes())


def loaded_from(model):
    Path("model.air").write_bytes(model.SerializeToString())
    return ge_builder.load("model.air")


STRANGE = r"""
    type: "FromTheFuture" stream_id: 3 workspace_bytes: 512
    attr { key: "blob" value { bt: "\377\000" } }
    attr { key: "named" value { func { name: "n" attr { key: "k" value { list_list_float { list_list_f {} } } } } } }
    attr { key: "strings" value { t { desc { dtype: DT_STRING shape { dim: 1 } } data: "\001abc" } } }
    attr { key: "none" value { list { val_type: VT_LIST_GRAPH } } }
    attr { key: "new_dtype" value { dt: 77 } }
    attr { key: "latin" value { s: "\351" } }
    attr_groups { attr_group_def { tensor_attr_group { origin_symbol_shape: "s0" } } }
"""
UNKNOWN_FIELDS = b"\xa0\x06\x05" + b"\xaa\x06\x02hi" + b"\xb5\x06abcd" + b"\xb9\x06abcdefgh"


@pytest.fixture
def strange():
    model = model_of(ge_graphs.add())
    node = model.graph[0].op[2]
    text_format.Merge(STRANGE, node)
    node.output_desc[0].dtype, node.output_desc[0].size = 99, 24
    for message in (model, model.graph[0], node, node.input_desc[0], node.attr["latin"], model.graph[0].op[0]):
        message.MergeFromString(UNKNOWN_FIELDS)
    return model


def test_what_we_don_t_know_is_saved_back(strange):
    assert model_of(loaded_from(strange)) == strange
    assert model_of(through(loaded_from(strange), TextFormat.PROTO)) == strange


def test_an_edit_changes_only_what_it_touches(strange):
    graph = loaded_from(strange)
    node = graph.find_node_by_name("Add_0")
    node.set_attr("_new", 1)
    node.set_input_attr("_tag", 0, "t")
    graph.add_control_edge(graph.find_node_by_name("x"), node)
    expected = strange.graph[0].op[2]
    expected.attr["_new"].i, expected.input_desc[0].attr["_tag"].s = 1, b"t"
    expected.input.append("x:-1")
    assert model_of(graph) == strange


def test_text_fields_that_we_don_t_know_are_saved_back():
    additions = ['colour: "red }"', "shape_env { symbol { name: 's0' } }", "sizes: [1, 2]"]
    text = ge_graphs.add().dump_to_stream(DumpFormat.kTxt).replace("id: 2", " ".join(["id: 2", *additions]))
    Path("future.txt").write_text(text.replace("dtype: DT_FLOAT", "dtype: DT_FLOAT3", 1))
    again = through(ge_builder.load("future.txt"), "air").dump_to_stream(DumpFormat.kTxt)
    assert [again.count(x) for x in (*additions, "dtype: DT_FLOAT3")] == [1, 1, 1, 1]


@pytest.mark.parametrize("file_format", FORMATS)
def test_an_unknown_operator_keeps_its_ports_and_is_refused_by_name(strange, file_format):
    graph = through(loaded_from(strange), file_format)
    assert "Node[type=FromTheFuture] (inputs = (x1=%x, x2=%y))" in str(graph)
    assert graph.find_node_by_name("Add_0").has_attr("named")
    with pytest.raises(GeError, match="FromTheFuture"):
        run(graph, *np.ones((2, 2, 3), np.float32))


def test_another_release_s_prototype_runs_unless_it_uses_what_we_lack(rng):
    x, w = rng.standard_normal((2, 2, 2), np.float32)
    model = model_of(graph_of(op.MatMul, x, w))
    node = model.graph[0].op[2]
    node.attr["_ir_attr_names"].list.s.append(b"clip")
    node.attr["_ir_inputs_key"].list.s[2] = node.attr["_input_name_key"].list.s[0] = b"addend"
    np.testing.assert_allclose(run(loaded_from(model), x, w)[0], x @ w, atol=1e-6)
    node.attr["clip"].f = 1
    with pytest.raises(GeError, match="clip"):
        run(loaded_from(model), x, w)


def test_ports_are_found_by_name_when_the_slots_are_in_another_order():
    model = model_of(graph_of(op.Sub, np.float32([0]), np.float32([0])))
    model.graph[0].op[2].attr["_input_name_value"].list.i[:] = [1, 0]
    assert run(loaded_from(model), np.float32([5]), np.float32([3]))[0].tolist() == [-2]


def test_a_file_with_only_what_ge_s_loader_needs_runs():
    axis, x = np.int32(0), np.float32([0, 0])
    model = model_of(graph_of(lambda x: op.ConcatV2(op.Split(axis, x, 2, num_split=2)[::-1], axis), x))
    graph = model.graph[0]
    nodes = [node for node in reversed(graph.op) if node.type != "NetOutput"]
    for node in nodes:
        for name in [name for name in node.attr if name.startswith("_")]:
            del node.attr[name]
    bare = ModelDef(graph=[{"name": "bare", "output": graph.output, "op": nodes}])
    assert run(loaded_from(bare), np.float32([1, 2]))[0].tolist() == [2, 1]


def test_the_descriptor_is_that_of_the_proto_file():
    folder = Path(schema.__file__).parent
    command = ["-m", "grpc_tools.protoc", f"-I{folder}", "--descriptor_set_out=fresh.desc", "ge_ir.proto"]
    subprocess.run([sys.executable, *command], check=True)
    fresh, kept = (
        descriptor_pb2.FileDescriptorSet.FromString(x.read_bytes()) for x in (Path("fresh.desc"), folder / "ge_ir.desc")
    )
    assert fresh == kept, "regenerate it as the top of ge_ir.proto says"


COMPILED = """
graph {
  name: "g"
  op { name: "x" type: "Data" output_desc { dtype: DT_FLOAT16 shape { dim: [16, 32] } } }
  op {
    name: "to_nz" type: "NewLayout" input: "x:0" input_desc {}
    output_desc { dtype: DT_FLOAT16 shape { dim: [2, 1, 16, 16] } layout: "FRACTAL_NZ" }
  }
  op { name: "relu" type: "Relu" input: "to_nz:0" input_desc {} output_desc {} }
  op { name: "Node_Output" type: "NetOutput" input: "relu:0" input_desc {} output_desc { dtype: DT_FLOAT16 } }
}
"""


def test_types_flow_through_the_operators_that_ge_s_compiler_adds():
    Path("build.txt").write_text(COMPILED)
    graph = ge_builder.load("build.txt")
    assert "Node[type=NewLayout] (inputs = (_input_0=%x))" in str(graph)
    assert graph.find_node_by_name("to_nz").get_output_desc(0).get_format() is Format.FORMAT_FRACTAL_NZ
    assert list(graph.find_node_by_name("relu").get_output_desc(0).get_shape()) == [2, 1, 16, 16]
    assert model_of(graph) == text_format.Parse(COMPILED, ModelDef())


def test_ge_onnx_descs_are_also_read_from_json():
    desc = {"dtype": "DT_BFLOAT16", "shape": [3, 5], "layout": "ND", "size": 0}
    node = onnx.helper.make_node("ge:Data", [""], ["x:0"], "x", output_desc_nums=1, output_desc_0=json.dumps(desc))
    Path("g.pbtxt").write_text(str(onnx.ModelProto(ir_version=6, graph=onnx.GraphProto(name="g", node=[node]))))
    read = ge_builder.load("g.pbtxt").find_node_by_name("x").get_output_desc(0)
    assert (read.get_data_type(), list(read.get_shape())) == (DataType.DT_BF16, [3, 5])
