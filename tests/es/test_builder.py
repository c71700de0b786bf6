import copy
import ctypes
import inspect
import threading
import warnings

import numpy as np
import pytest

from ge_builder.error import PortabilityWarning, ShapeError
from ge_builder.es import GraphBuilder, TensorHolder, get_plugin, list_plugins, name_scope
from ge_builder.es import all as ge
from ge_builder.es.graph_builder import InputType, attr_scope, control_dependency_scope
from ge_builder.es.tensor_like import convert_to_tensor_holder, resolve_builder
from ge_builder.graph import DataType, Format, Tensor
from tests.support.graphs import compute, run

FLOAT, INT64 = DataType.DT_FLOAT, DataType.DT_INT64


@pytest.fixture
def b():
    return GraphBuilder("g")


@pytest.fixture
def x(b):
    return b.create_input(0, name="x", data_type=FLOAT, shape=[2, 3])


def names(graph):
    return [node.name for node in graph.get_direct_nodes()]


def sources(node):
    return [node.get_in_data_nodes_and_port_indexes(k)[0].name for k in range(node.get_inputs_size())]


def test_nodes_are_named_and_ordered_as_in_ge(b, x):
    b.create_variable(0, "v")
    graph = b.build_and_reset([ge.Relu(ge.Reshape(x, [3, 2]))])
    assert names(graph) == ["x", "v", "Const_0", "Reshape_1", "Relu_2", "NetOutput_g"]
    assert GraphBuilder().name == GraphBuilder("").name == "graph"


def test_reflected_operators_order_their_operands_as_in_ge(b, x):
    graph = b.build_and_reset([2 + x, 2 * x, 2 - x, 2 / x])
    found = {node.type: sources(node) for node in graph.get_direct_nodes()[1:]}
    assert [found[op] for op in ("Add", "Mul", "Sub", "Div")] == [
        ["x", "Const_0"],
        ["x", "Const_2"],
        ["Const_4", "x"],
        ["Const_6", "x"],
    ]


def test_python_operators_compute_what_numpy_does(rng):
    p, q = rng.standard_normal((2, 2, 3, 3), np.float32)

    def formulas(p, q):
        return [-p @ q, p[0] @ q[1], (1 - p) / 4 * q, np.ones(3, np.float32) + p, p[::-1, None, ..., 1]]

    for actual, expected in zip(compute(formulas, p, q), formulas(p, q), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("literal", "dtype", "shape"),
    [
        (1, INT64, []),
        (True, INT64, []),
        (1.5, FLOAT, []),
        ([[1, 2], [3, True]], INT64, [2, 2]),
        ([1, 2.0], FLOAT, [2]),
        ([], INT64, [0]),
        ((1, 2), INT64, [2]),
        (np.ones(2), FLOAT, [2]),
        (np.ones((1, 2), np.float16), DataType.DT_FLOAT16, [1, 2]),
    ],
)
def test_promotion(b, literal, dtype, shape):
    holder = convert_to_tensor_holder(literal, b)
    assert (holder.dtype, holder.shape) == (dtype, shape)


MISUSE = [
    (TypeError, lambda b, x: GraphBuilder(1)),
    (RuntimeError, lambda b, x: copy.copy(b)),
    (RuntimeError, lambda b, x: TensorHolder()),
    (TypeError, lambda b, x: b.create_input("1")),
    (TypeError, lambda b, x: b.create_input(1, shape=[1.0])),
    (RuntimeError, lambda b, x: b.create_input(-1)),
    (RuntimeError, lambda b, x: b.create_input(0)),
    (RuntimeError, lambda b, x: b.create_input(1, name="x")),
    (AttributeError, lambda b, x: b.create_input(1, data_type=0)),
    (AttributeError, lambda b, x: b.create_input(1, type_str="Data")),
    (TypeError, lambda b, x: b.create_inputs(0)),
    (RuntimeError, lambda b, x: b.create_inputs(2)),
    (TypeError, lambda b, x: b.create_const_int64([1.5])),
    (TypeError, lambda b, x: b.create_const_float([[1.0]])),
    (ValueError, lambda b, x: b.create_const_float([1.0], shape=[2])),
    (ValueError, lambda b, x: b.create_const_int32(2**31)),
    (ValueError, lambda b, x: b.create_const_float(10**400)),
    (ValueError, lambda b, x: b.create_variable(2**63, "v")),
    (ValueError, lambda b, x: b.create_const_int64([1, 2**63])),
    (ValueError, lambda b, x: b.create_scalar_uint64(-1)),
    (ValueError, lambda b, x: b.create_scalar_uint32(2**32)),
    (TypeError, lambda b, x: b.create_scalar_float("1")),
    (TypeError, lambda b, x: b.create_vector_int64(1)),
    (TypeError, lambda b, x: b.create_variable(0, 1)),
    (ValueError, lambda b, x: b.create_variable(0, "v", shape=[3], value=np.ones(2))),
    (TypeError, lambda b, x: b.set_graph_output(1, 0)),
    (RuntimeError, lambda b, x: b.set_graph_output(x, -1)),
    (TypeError, lambda b, x: b.set_node_attr_bool(x, "a", 1)),
    (TypeError, lambda b, x: b.add_control_dependency(x, x)),
    (RuntimeError, lambda b, x: b.add_control_dependency(x, [GraphBuilder().create_input(0)])),
    (TypeError, lambda b, x: b.build_and_reset(x)),
    (TypeError, lambda b, x: x.set_data_type(1)),
    (TypeError, lambda b, x: x + "1"),
    (TypeError, lambda b, x: x + None),
    (TypeError, lambda b, x: x + [[]]),  # noqa: RUF005
    (TypeError, lambda b, x: x + [x]),  # noqa: RUF005
    (TypeError, lambda b, x: x + Tensor([1.0])),
    (TypeError, lambda b, x: x[[0]]),
    (TypeError, lambda b, x: list(x)),
    (ValueError, lambda b, x: x + [[1], [1, 2]]),  # noqa: RUF005
    (ValueError, lambda b, x: x + GraphBuilder().create_input(0)),
    (ValueError, lambda b, x: ge.Add(1, 2)),
    (ValueError, lambda b, x: resolve_builder(1)),
    (AttributeError, lambda b, x: ge.Relu(1.0)),
    (IndexError, lambda b, x: ge.Pack([])),
    (ctypes.ArgumentError, lambda b, x: ge.Cast(x, dst_type="float")),
    (AttributeError, lambda b, x: ge.ArgMaxV2(x, 0, dtype=3)),
    (ShapeError, lambda b, x: x @ [[1.0, 2.0]]),
    (ValueError, lambda b, x: ge.ConcatV2([x, x], 0, N=1)),
    (ValueError, lambda b, x: attr_scope({"a": []}).__enter__()),
]


@pytest.mark.parametrize(("error", "misuse"), MISUSE)
def test_misuse_raises_what_ge_raises_and_leaves_the_builder_as_it_was(b, x, error, misuse):
    with pytest.raises(error):
        misuse(b, x)
    assert names(b.build_and_reset([ge.Relu(x)])) == ["x", "Relu_0", "NetOutput_g"]


def test_large_integers_are_exact(b):
    outputs = run(b.build_and_reset([b.create_const_uint64([1, 2**64 - 1]), b.create_scalar_int64(2**63 - 1)]))
    assert [output.tolist() for output in outputs] == [[1, 2**64 - 1], 2**63 - 1]


def test_a_builder_is_used_once(b, x):
    b.build_and_reset([x])
    for use in (lambda: x + 1, lambda: x.set_shape([1]), lambda: b.create_input(1), b.build_and_reset):
        with pytest.raises(RuntimeError, match="already built"):
            use()


def test_indexes_must_have_no_gaps_and_a_failed_build_can_be_mended(b, x):
    b.set_graph_output(x, 1)
    with pytest.raises(RuntimeError, match=r"outputs .* \[1\]"):
        b.build_and_reset()
    assert len(run(b.build_and_reset([x]), np.ones((2, 3), np.float32))) == 2


def test_an_error_names_the_operands_and_where_they_were_made(b, x):
    with name_scope("layers.7"), name_scope("mlp"):
        turned, line = ge.Transpose(x, [1, 0]), inspect.currentframe().f_lineno
    with pytest.raises(ShapeError) as error:
        ge.MatMul(turned, turned)
    assert str(error.value).startswith("MatMul: x1 float32[3,2] and x2 float32[3,2]")
    assert f"x2 was made by Transpose_1 (layers.7.mlp) at test_builder.py:{line}" in str(error.value)


def test_a_dtype_outside_the_prototype_is_one_warning_at_the_users_line(b):
    x = b.create_input(0, data_type=DataType.DT_DOUBLE, shape=[2, 2])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y, line = ge.MatMul(x, x), inspect.currentframe().f_lineno
        run(b.build_and_reset([y]), np.eye(2))
    assert [(w.category, w.filename, w.lineno) for w in caught] == [(PortabilityWarning, __file__, line)]


def test_an_undeclared_input_is_vetted_when_it_is_fed(b):
    x = b.create_input(0)
    graph, line = b.build_and_reset([ge.MatMul(x, x)]), inspect.currentframe().f_lineno
    assert (x.shape, x.dtype) == (None, None)
    with pytest.warns(PortabilityWarning, match="float64") as caught:
        run(graph, np.eye(2))
    assert [w.lineno for w in caught] == [line]


def test_a_later_declaration_reaches_the_nodes_made_before_it(b):
    x = b.create_input(0)
    y = ge.Relu(x)
    assert x.set_shape((4, -1)).set_data_type(FLOAT).set_format(Format.FORMAT_NCHW) is x
    assert (y.shape, y.dtype) == ([4, -1], FLOAT)
    assert "float32[4,-1] from Relu_0 at test_builder.py" in repr(y)


def test_only_attributes_that_differ_from_their_default_are_stored(b, x):
    gamma = b.create_const(np.ones(3, np.float32))
    graph = b.build_and_reset([ge.RmsNorm(x, gamma, epsilon=value).y for value in (1e-6, 1e-12)])
    assert not graph.find_node_by_name("RmsNorm_1").has_attr("epsilon")
    assert graph.find_node_by_name("RmsNorm_2").get_attr("epsilon") == float(np.float32(1e-12))


def test_counts_are_derived_and_results_unpack(b, x):
    values, indices = ge.TopKV2(ge.ConcatV2(ge.SplitV(x, [1, 2], 1, 2)[::-1], 1), 2)
    graph = b.build_and_reset([values, indices, *ge.Unpack(x, num=2), *ge.IdentityN([x])])
    stored = {node.type: node for node in graph.get_direct_nodes()}
    assert (stored["ConcatV2"].get_attr("N"), stored["SplitV"].get_attr("num_split")) == (2, 2)
    assert len(run(graph, np.ones((2, 3), np.float32))) == 5


def test_scopes_nest_reach_promoted_constants_and_stay_in_their_thread(b, x):
    first = ge.Relu(x)
    with attr_scope({"a": 1, "b": 1}), control_dependency_scope([x]):
        with attr_scope({"b": 2}), control_dependency_scope([first]):
            x + 1
        thread = threading.Thread(target=ge.Relu, args=[x])
        thread.start()
        thread.join()
        graph = b.build_and_reset()
    for name in ("Const_1", "Add_2"):
        node = graph.find_node_by_name(name)
        assert (node.get_attr("a"), node.get_attr("b")) == (1, 2)
        assert [before.name for before in node.get_in_control_nodes()] == ["x", "Relu_0"]
    assert not any(graph.find_node_by_name(name).has_attr("a") for name in ("Relu_3", "NetOutput_g"))


def test_a_cycle_of_control_edges_is_named(b, x):
    y = ge.Relu(x)
    b.add_control_dependency(y, [ge.Neg(y)])
    with pytest.raises(RuntimeError, match=r"cycle: Relu_0 .* -> Neg_1"):
        b.build_and_reset([y])


def test_a_const_keeps_the_value_that_it_was_made_with(b):
    array, tensor = np.ones(100, np.float32), Tensor([1.0, 2.0])
    graph = b.build_and_reset([b.create_const(array), ge.Const(b, value=tensor)])
    array[:] = 0
    assert [output.sum() for output in run(graph)] == [100, 3]
    with pytest.raises(RuntimeError, match="already belongs"):
        ge.Const(GraphBuilder(), value=tensor)


@pytest.mark.parametrize("kind", InputType)
def test_each_kind_of_input_is_fed(b, kind):
    graph = b.build_and_reset([-b.create_input(0, type_str=kind)])
    assert graph.find_node_by_name("input_0").type == kind.value
    assert run(graph, np.array([2.0], np.float32))[0] == [-2]


def test_a_star_import_brings_what_ges_does():
    found = {}
    exec("from ge_builder.es.all import *", found)
    assert {"GraphBuilder", "TensorLike", "Format", "Tensor", "List", "os", "ctypes", "TopKV2Output"} <= set(found)
    assert {"all", "math", "nn"} <= set(list_plugins())
    assert (get_plugin("math").Add, get_plugin("nn").Relu, get_plugin("none")) == (ge.Add, ge.Relu, None)


def test_a_float_scalar_declaration_gives_way_as_in_ge(b, x):
    w = b.create_input(1, name="w", data_type=FLOAT, shape=[])
    negated = -w
    with pytest.warns(PortabilityWarning, match=r"MatMul: .* the shape \[\] of w at .* not declared") as caught:
        y = ge.MatMul(x, negated)
    assert ([warning.filename for warning in caught], w.shape) == ([__file__], None)
    p, q = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    np.testing.assert_array_equal(run(b.build_and_reset([y]), p, q.T)[0], p @ -q.T)


def test_a_scalar_stays_one_where_giving_way_is_no_help_or_is_forbidden(b, x):
    w, count = b.create_input(1, data_type=FLOAT, shape=[]), b.create_input(2, data_type=INT64, shape=[])
    with pytest.raises(ShapeError):
        ge.Transpose(count, [1, 0])
    with pytest.raises(ShapeError):
        ge.MatMul(x, x + w)
    with pytest.raises(ShapeError):
        ge.SelectV2(ge.Greater(x, 0), w, x[:, :2])
    with warnings.catch_warnings(action="error"), pytest.raises(PortabilityWarning):
        ge.MatMul(x, w)
    assert (w.shape, count.shape) == ([], [])


def test_several_scalar_declarations_give_way_to_different_ranks(b):
    inputs = [b.create_input(index, data_type=FLOAT, shape=[]) for index in range(5)]
    with pytest.warns(PortabilityWarning, match="not declared"):
        y = ge.BatchNorm(*inputs, epsilon=0.0, is_training=False).y
    x, two = np.float32([[[[4, 6]]]]), np.float32([2, 2])
    assert run(b.build_and_reset([y]), x, two, two, two, two * 2)[0].tolist() == [[[[4, 6]]]]
