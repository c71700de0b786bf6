from pathlib import Path

import numpy as np
import pytest

from ge_builder.error import GeError, PortabilityWarning, VariableError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.es.graph_builder import InputType, control_dependency_scope
from ge_builder.graph import DataType, Tensor
from ge_builder.session import Session
from tests.support.graphs import compute, run

X = np.array([1.0, 2.0], np.float32)
DECLARED = {"shape": [2], "data_type": DataType.DT_FLOAT}


def stateful(function, **variable):
    builder = GraphBuilder()
    outputs = function(builder.create_variable(0, "total", **variable), builder.create_input(0))
    return builder.build_and_reset(outputs if isinstance(outputs, list) else [outputs])


def values(tensors):
    return [tensor.data for tensor in tensors]


@pytest.mark.parametrize("declaration", [DECLARED, {}])
def test_variables_are_shared_within_a_session_alone(session, declaration):
    other = Session()
    for holder in (session, other):
        holder.add_graph(0, stateful(ge.Assign, **declaration))
        holder.add_graph(1, stateful(ge.AssignAdd, **declaration))
    first = session.run_graph(0, [X])
    assert [session.run_graph(1, [X])[0].data for _ in range(2)] == [[2, 4], [3, 6]]
    assert (first[0].data, X.tolist()) == ([1, 2], [1, 2])
    with pytest.raises(VariableError, match=r'"total" is read by AssignAdd_0 at test_state.py:\d+ before any write'):
        other.run_graph(1, [X])


def test_get_and_set_copy(session):
    initial = X.copy()
    session.add_graph(0, stateful(ge.AssignAdd, value=initial))
    session.get_variable("total")[:] = initial[:] = 0
    assert session.run_graph(0, [X])[0].data == [2, 4]
    session.set_variable("total", initial)
    session.run_graph(0, [X])
    assert (session.get_variable("total").tolist(), initial.tolist()) == ([1, 2], [0, 0])
    with pytest.raises(VariableError, match=r"float32\[2\] in graph .* writes float64\[2\]"):
        session.set_variable("total", np.ones(2))
    with pytest.raises(VariableError, match='did you mean "total"'):
        session.get_variable("totl")


def test_a_function_gives_the_value_once_and_late(session):
    calls = []
    for graph_id, function in enumerate((ge.Add, ge.AssignAdd)):
        session.add_graph(graph_id, stateful(function, value=lambda: calls.append(1) or X, **DECLARED))
    assert calls == []
    assert [session.run_graph(graph_id, [X])[0].data for graph_id in (0, 1, 0)] == [[2, 4], [2, 4], [3, 6]]
    assert (calls, X.tolist()) == ([1], [1, 2])


@pytest.mark.parametrize("other", [{"shape": [3]}, {"data_type": DataType.DT_INT32}, {"value": X + 1}])
def test_graphs_that_disagree_on_a_variable(session, other):
    session.add_graph(0, stateful(ge.Add, value=X))
    with pytest.raises(VariableError, match='variable "total"'):
        session.add_graph(1, stateful(ge.Add, **other))
    assert session.add_graph(1, stateful(ge.Add, value=X)) == 0


def test_edges_order_reads_and_writes():
    def ordered(v, x):
        before = ge.Identity(v)
        with control_dependency_scope([before]):
            written = ge.AssignAdd(v, x)
        return [before, written * 1]

    with pytest.warns(PortabilityWarning, match="GE deletes the node"):
        assert [y.tolist() for y in run(stateful(ordered, value=X), X)] == [[1, 2], [2, 4]]

    def moved(v, x):
        read = ge.Identity(v)
        v.get_owner_builder().add_control_dependency(read, [ge.AssignAdd(v, x)])
        return read

    assert run(stateful(moved, value=X), X)[0].tolist() == [2, 4]


def test_an_unordered_read_runs_in_creation_order_with_a_warning():
    with pytest.warns(PortabilityWarning, match="no edge orders it") as caught:
        outputs = run(stateful(lambda v, x: [-v, ge.AssignAdd(v, x), -v], value=X), X)
    assert ([y.tolist() for y in outputs], len(caught)) == ([[-1, -2], [2, 4], [-2, -4]], 1)


def test_a_write_that_reaches_no_output_still_runs(session):
    session.add_graph(0, stateful(lambda v, x: [ge.AssignAdd(v, x), -x][1], value=X))
    with pytest.warns(PortabilityWarning, match="AssignAdd_0 .* reaches no output"):
        session.run_graph(0, [X])
    assert session.get_variable("total").tolist() == [2, 4]


def test_a_writes_output_is_the_variable_itself():
    def twice(v, x):
        first = ge.AssignAdd(v, x)
        return [first, ge.AssignAdd(first, x)]

    with pytest.warns(PortabilityWarning, match="keep the earlier value with Identity"):
        assert [y.tolist() for y in run(stateful(twice, value=X), X)] == [[3, 6], [3, 6]]


def test_only_ref_data_is_written_through(session):
    fed = X.copy()
    with pytest.warns(PortabilityWarning, match="GE shows that reader the write"):
        assert [y.tolist() for y in compute(lambda x: [ge.AssignAdd(x, x), x], fed)] == [[2, 4], [1, 2]]
    builder = GraphBuilder()
    ref, x = builder.create_input(0, type_str=InputType.REF_DATA), builder.create_input(1)
    session.add_graph(0, builder.build_and_reset([ge.AssignAdd(ref, x) + x]))
    tensor, strided = Tensor([1.0, 2.0]), np.ones(4, np.float32)
    assert values(session.run_graph(0, [tensor, tensor])) == [[3, 6]]
    session.run_graph(0, [strided[::2], X])
    assert (fed.tolist(), tensor.data, strided.tolist()) == ([1, 2], [2, 4], [2, 1, 3, 1])


def test_a_file_constant_is_opened_when_it_runs(session):
    builder = GraphBuilder()
    weight = ge.FileConstant(builder, shape=[2], dtype=DataType.DT_FLOAT, file_path="w.bin")
    builder.set_node_attr_int64(weight, "offset", 4)
    session.add_graph(0, builder.build_and_reset([weight * 2, weight]))
    with pytest.raises(GeError, match=r"FileConstant_0 .*w\.bin"), pytest.warns(PortabilityWarning, match="offset"):
        session.run_graph(0, [])
    Path("w.bin").write_bytes(np.arange(3, dtype=np.float32).tobytes())
    with pytest.warns(PortabilityWarning, match="GE takes offset only beside location"):
        assert values(session.run_graph(0, [])) == [[2, 4], [1, 2]]


def test_a_file_constant_takes_location_then_file_path_then_file_id(session):
    def reading(location="", **attrs):
        builder = GraphBuilder()
        weight = ge.FileConstant(builder, shape=[1], dtype=DataType.DT_FLOAT, file_id="w", **attrs)
        builder.set_node_attr_string(weight, "location", location)
        return builder.build_and_reset([weight])

    for number in range(3):
        np.float32([number]).tofile(f"{number}.bin")
    options = {"ge.exec.value_bins": '{"value_bins": [{"value_bin_id": "w", "value_bin_file": "2.bin"}]}'}
    for number, graph in enumerate([reading("0.bin", file_path="1.bin"), reading(file_path="1.bin"), reading()]):
        session.add_graph(number, graph, options)
        assert values(session.run_graph(number, [])) == [[number]]
    session.add_graph(3, reading())
    with pytest.raises(GeError, match="lists no file for its file_id 'w'"):
        session.run_graph(3, [])
    with pytest.raises(ValueError, match="must be JSON such as"):
        session.add_graph(4, reading(), {"ge.exec.value_bins": '{"w": "2.bin"}'})


def test_an_order_that_passes_through_a_folded_node_is_kept():
    builder = GraphBuilder()
    v = builder.create_variable(0, "v", value=X)
    read, written = ge.Identity(v), ge.AssignAdd(v, builder.create_input(0))
    builder.add_control_dependency(read, [ge.Shape(written)])
    graph = builder.build_and_reset([read, written])
    assert run(graph, X)[0].tolist() == [2, 4]


def test_a_variables_value_attribute_must_be_a_tensor(session):
    graph = stateful(ge.Add)
    graph.find_node_by_name("total").set_attr("value", 1)
    with pytest.raises(VariableError, match="must be a Tensor, not 1"):
        session.add_graph(0, graph)


def test_an_unordered_read_inside_a_subgraph_is_warned_of():
    inner = GraphBuilder("inner")
    reading = inner.build_and_reset([inner.create_variable(0, "total") + inner.create_input(0)])
    graph = stateful(lambda v, x: [*ge.PartitionedCall([x], 1, reading), ge.AssignAdd(v, x)], value=X)
    with pytest.warns(PortabilityWarning, match='PartitionedCall_0 .* uses variable "total", and no edge orders it'):
        assert [y.tolist() for y in run(graph, X)] == [[2, 4], [2, 4]]
