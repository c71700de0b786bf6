import numpy as np
import pytest

from ge_builder.error import OperatorError, ShapeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType, Format, Graph, Node, Tensor, TensorDesc
from ge_builder.utils import GeUtils
from tests.support.graphs import graph_of, run

X = np.array([[1, -2], [-3, 4]], np.float32)


@pytest.fixture
def graph():
    return graph_of(lambda x: ge.MatMul(ge.Relu(x), x), X)


def nodes(graph, *names):
    return [graph.find_node_by_name(name) for name in names]


def test_inspection(graph):
    x, relu, matmul = nodes(graph, "input_0", "Relu_0", "MatMul_1")
    assert x.get_out_data_nodes_and_port_indexes(0) == [(relu, 0), (matmul, 1)]
    assert (matmul.get_inputs_size(), matmul.get_outputs_size(), x.get_inputs_size()) == (2, 1, 1)
    assert (matmul.get_output_desc(0).shape, matmul.get_input_desc(1).shape) == ([2, 2], [2, 2])
    absent = matmul.get_input_desc(2)
    assert (absent.data_type, absent.format) == (DataType.DT_UNDEFINED, Format.FORMAT_RESERVED)
    for query in (
        lambda: matmul.get_in_data_nodes_and_port_indexes(2),
        lambda: matmul.get_output_desc(1),
        lambda: matmul.get_attr("transpose_x1"),
        lambda: graph.find_node_by_name("absent"),
        Node,
    ):
        with pytest.raises(RuntimeError):
            query()


@pytest.mark.parametrize("value", ["文", 0.5, True, 7, DataType.DT_INT8, [0.5], [True, False], [1, 2], ["a"]])
def test_attributes_come_back_with_their_type(graph, value):
    (node,) = nodes(graph, "Relu_0")
    graph.set_attr("a", value)
    node.set_attr("a", value)
    node.set_input_attr("a", 0, value)
    node.set_output_attr("a", 0, value)
    found = [graph.get_attr("a"), node.get_attr("a"), node.get_input_attr("a", 0), node.get_output_attr("a", 0)]
    assert list(map(repr, found)) == [repr(value)] * 4


def test_attributes_that_ge_converts_or_refuses(graph):
    graph.set_attr("types", [DataType.DT_INT32])
    graph.set_attr("float", 0.1)
    graph.set_attr("tensor", Tensor([1.0, 2.0]))
    assert repr(graph.get_attr("types")) == "[3]"
    assert (graph.get_attr("float"), graph.get_attr("tensor").data) == (float(np.float32(0.1)), [1.0, 2.0])
    for value in ([], [1, 2.0], [[1]], None, {}, 2**64):
        with pytest.raises(ValueError, match="attribute"):
            graph.set_attr("a", value)


def test_an_edited_graph_computes_the_new_thing(graph):
    x, relu, matmul = nodes(graph, "input_0", "Relu_0", "MatMul_1")
    with pytest.raises(RuntimeError, match="already reads"):
        graph.add_data_edge(x, 0, matmul, 0)
    graph.remove_node(relu)
    with pytest.raises(OperatorError, match="x1 is not connected"):
        run(graph, X)
    graph.add_data_edge(x, 0, matmul, 0)
    matmul.set_attr("transpose_x2", True)
    np.testing.assert_array_equal(run(graph, X)[0], X @ X.T)
    with pytest.raises(RuntimeError, match="not a node"):
        graph.add_control_edge(relu, matmul)


def test_control_edges(graph):
    x, matmul = nodes(graph, "input_0", "MatMul_1")
    graph.add_control_edge(x, matmul)
    assert (x.get_out_control_nodes(), matmul.get_in_control_nodes()) == ([matmul], [x])
    graph.remove_edge(x, -1, matmul, -1)
    assert x.get_out_control_nodes() == []
    with pytest.raises(RuntimeError, match="no edge"):
        graph.remove_edge(x, -1, matmul, -1)


def test_an_edit_never_raises_for_types_and_the_run_does(graph):
    x, relu, matmul = nodes(graph, "input_0", "Relu_0", "MatMul_1")
    x.update_output_desc(0, TensorDesc([2, 3]))
    assert relu.get_output_desc(0).shape == [2, 3]
    with pytest.raises(ShapeError, match=r"in MatMul_1 at test_editing.py:\d+"):
        run(graph, np.ones((2, 3), np.float32))
    matmul.set_attr("transpose_x1", "yes")
    with pytest.raises(OperatorError, match="transpose_x1 must be of type Bool"):
        run(graph, np.ones((2, 3), np.float32))


def test_subgraphs():
    def branches(cond, x):
        return ge.If(cond, [x], 1, graph_of(ge.Relu, X, name="yes"), graph_of(ge.Neg, X, name="no"))

    graph = graph_of(branches, True, X)
    assert (len(graph.get_direct_nodes()), len(graph.get_all_nodes())) == (4, 10)
    graph.add_subgraph(Graph("spare"))
    with pytest.raises(RuntimeError, match="already holds"):
        graph.add_subgraph(Graph("yes"))
    assert [subgraph.name for subgraph in graph.get_all_subgraphs()] == ["yes", "no", "spare"]
    for name in ("unknown", "yes"):
        graph.remove_subgraph(name)
    assert graph.get_subgraph("yes") is None
    with pytest.raises(OperatorError, match="needs 2 subgraphs"):
        run(graph, np.array(True), X)


def test_infer_shape_fills_descs_and_restores_defaults():
    builder = GraphBuilder()
    graph = builder.build_and_reset([ge.MatMul(*builder.create_inputs(2))])
    (matmul,) = nodes(graph, "MatMul_0")
    with pytest.raises(RuntimeError):
        GeUtils.infer_shape(graph, [[2, 3], [4, 5]])
    assert matmul.get_output_desc(0).shape != [2, 5]
    GeUtils.infer_shape(graph, [[2, 3], (3, 5)])
    assert (matmul.get_output_desc(0).shape, matmul.get_attr("transpose_x1")) == ([2, 5], False)
    with pytest.raises(RuntimeError, match="device"):
        GeUtils.check_node_support_on_aicore(matmul)


def test_infer_shape_takes_an_array_of_shapes():
    builder = GraphBuilder()
    graph = builder.build_and_reset([ge.MatMul(*builder.create_inputs(2))])
    GeUtils.infer_shape(graph, np.array([[2, 3], [3, 5]]))
    assert graph.find_node_by_name("MatMul_0").get_output_desc(0).shape == [2, 5]


@pytest.mark.parametrize("edit", ["add_data_edge", "remove_edge"])
@pytest.mark.parametrize("ports", [("0", 0), (0, "0"), (9, 0.0), (None, 9)])
def test_a_port_of_the_wrong_type_is_a_type_error_whatever_else_is_wrong(edit, ports):
    builder = GraphBuilder()
    graph = builder.build_and_reset([builder.create_input(0)])
    first, last = graph.get_direct_nodes()
    for target, source in ((graph, first), (graph, last), (Graph(), first)):
        with pytest.raises(TypeError, match="_port_index must be an int"):
            getattr(target, edit)(source, ports[0], last, ports[1])
