"""The IR's editor and pattern matcher. Results are held against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ge_builder import ir
from ge_builder.error import ShapeError
from ge_builder.graph import DataType, Graph
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.editing.patterns import Call, Constant, Wildcard, find, maybe, rewrite
from tests.support.graphs import run

X = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)


def started(dtype=DataType.DT_FLOAT):
    editor = Editor(ir.Graph("g"))
    return editor, editor.input(0, ir.TensorType(dtype, X.shape))


def results(editor, x=X):
    assert editor.graph.nodes == editor.graph.ordered()
    fresh = editor.graph.copy()
    for node, twin in zip(editor.graph.nodes, fresh.nodes, strict=True):
        for source, copied in zip((node, *node.outputs), (twin, *twin.outputs), strict=True):
            named = [sorted((n.name, k) for n, k in uses) for uses in (editor.uses(source), fresh.consumers(copied))]
            assert named[0] == named[1]
    return run(Graph._view(editor.graph), x)


def types(editor):
    return [node.op_type for node in editor.graph.nodes if not (node.is_start or node.is_net_output)]


def test_calls_take_literals_lists_and_keywords_and_give_several_outputs():
    editor, x = started(DataType.DT_FLOAT16)
    left, right = editor.call("Split", 1, editor.call("Mul", x, 0.5), num_split=2)
    joined = editor.call("ConcatV2", [right, left, [[1], [2]]], -1)
    product = editor.call("MatMul", joined, np.eye(5, dtype=np.float16), bias=np.ones(5, np.float16))
    editor.set_outputs([product, *editor.call("TopKV2", x, 1)])
    assert str(product.type) == "float16[2,5]"
    got, top, place = results(editor, X.astype(np.float16))
    assert np.array_equal(got, np.hstack([X[:, 2:] / 2, X[:, :2] / 2, [[1], [2]]]) + 1)
    assert (top.tolist(), place.tolist()) == ([[-1], [3]], [[3], [3]])


def test_a_bad_call_is_explained():
    editor, x = started()
    with pytest.raises(ShapeError, match="MatMul"):
        editor.call("MatMul", x, x)
    with pytest.raises(TypeError, match="no attribute or further input called axsi"):
        editor.call("Relu", x, axsi=1)
    assert types(editor) == []


def test_a_node_takes_its_place_among_the_writes():
    editor, x = started()
    v = editor.variable("v", ir.TensorData.of(np.zeros_like(X)))
    write = editor.node("Assign", v, x)
    with editor.before(write):
        old = editor.call("Neg", v)
    with editor.after(write):
        new = editor.call("Neg", v)
    editor.call("Exp", editor.call("Add", x, 1))
    editor.run_after(write, old.node)
    editor.run_after(new.node, write)
    editor.set_outputs([old, new])
    editor.remove_dead()
    assert types(editor) == ["Neg", "Assign", "Neg"]
    assert np.array_equal(results(editor), [np.zeros_like(X), -X])


def test_a_graph_is_inlined_with_its_types_inferred_again():
    body, a = started()
    body.set_outputs([body.call("Add", body.call("Neg", a), 1), a])
    editor, x = started()
    first, same = editor.inline(body.graph, [editor.call("Reshape", x, [8])])
    editor.set_outputs([editor.inline(body.graph, [first])[0], first, same])
    assert first.type.shape == (8,) and len({node.name for node in editor.graph.nodes}) == len(editor.graph.nodes)
    assert np.array_equal(results(editor), [X.ravel(), 1 - X.ravel(), X.ravel()])


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.sampled_from("sxk")), min_size=1, max_size=6))
def test_a_pattern_is_raised_in_either_order_and_only_where_it_holds(layers):
    editor, y = started()
    expected, kept, wanted = X, [], 0
    for swap, cast, kind in layers:
        gated = editor.call("Neg", y) if kind == "x" else y
        gate = editor.call("Sigmoid", editor.call("Mul", *[gated, 2][:: 1 - 2 * swap]))
        kept += [gate] * (kind == "k")
        gate = editor.call("Cast", gate, dst_type=DataType.DT_FLOAT) if cast else gate
        y = editor.call("Mul", *[gate, y][:: 1 - 2 * swap])
        expected = expected / (1 + np.exp((2 if kind == "x" else -2) * expected))
        wanted += kind == "s"
    editor.set_outputs([y, *kept])
    x, scale = Wildcard(), Constant()

    def build(match):
        result = editor.call("Swish", match[x], scale=match.number(scale))
        return result if match.is_closed else None

    assert rewrite(editor, maybe("Cast", Call("Sigmoid", x * scale)) * x, build) == wanted
    assert (types(editor).count("Swish"), types(editor).count("Sigmoid")) == (wanted, len(layers) - wanted)
    np.testing.assert_allclose(results(editor)[0], expected, atol=1e-5)


def test_patterns_see_attributes_numbers_outputs_and_several_roots():
    editor, x = started()
    left, right = editor.call("Split", 1, x, num_split=2)
    sums = [editor.call("Add", right, 1), editor.call("Add", right, 2), editor.call("Add", left, 2)]
    product = editor.call("MatMul", left, left, transpose_x2=True)
    split, any_value = Call("Split", ..., num_split=2), Wildcard()
    assert [m.outputs for m in find(editor, split[1] + 2)] == [[sums[1]]]
    assert [m.outputs for m in find(editor, split[1] + 1, split[0] + Constant())] == [[sums[0], sums[2]]]
    assert [m.outputs for m in find(editor, Call("MatMul", any_value, any_value, transpose_x1=False))] == [[product]]
    assert not list(find(editor, Call("MatMul", any_value, any_value, transpose_x2=False)))


def test_control_edges_pass_to_the_replacement():
    editor, x = started()
    first, old, last = (editor.node(op_type, x) for op_type in ("Abs", "Neg", "Exp"))
    editor.run_after(old, first)
    editor.run_after(last, old)
    editor.set_outputs([*old.outputs, *last.outputs])
    rewrite(editor, Call("Neg", ...), lambda match: editor.call("Sub", 0, x))
    new = editor.graph.outputs[0].node
    assert list(new.control_inputs) == [first] and new in last.control_inputs and old not in editor
    assert np.array_equal(results(editor)[0], -X)
