"""The three kinds of pass, each applied to one graph. Results are held against NumPy and PyTorch."""

import numpy as np
import pytest
import torch

from ge_builder import passes
from ge_builder.error import GeError, GeWarning
from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as op
from ge_builder.es.graph_builder import attr_scope
from ge_builder.graph import DataType, Format, TensorDesc
from ge_builder.passes import (
    DecomposePass,
    FusionBasePass,
    PatternFusionPass,
    PatternMatcherConfigBuilder,
    SubgraphBoundary,
    SubgraphInput,
    SubgraphOutput,
    SubgraphRewriter,
    apply_pass,
    pattern,
)
from tests.support.graphs import graph_of, run

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
X = np.float32([[1, -2], [3, 4]])


def kinds(graph):
    return [node.type for node in graph.get_all_nodes() if node.type not in ("Data", "Const", "Variable", "NetOutput")]


def swapping(before, after, config=None):
    """A pass that replaces the expression `before` by `after`."""

    class Swap(PatternFusionPass):
        @pattern
        def wanted(self, inputs):
            return before(*inputs[: before.__code__.co_argcount])

        def replacement(self, inputs):
            return after(*inputs[: after.__code__.co_argcount])

    return Swap(config)


def editing(function):
    return type("Edit", (FusionBasePass,), {"run": lambda self, graph, context: function(graph, context)})


TO_GEMM = swapping(lambda a, b, c: op.MatMul(a, b) + c, lambda a, b, c: op.GEMM(a, b, c, 1.0, 1.0))
NO_ZERO = swapping(lambda x: x + 0.0, lambda x: x, PatternMatcherConfigBuilder().enable_const_value_match().build())


def test_every_match_is_replaced_in_a_copy_and_marked():
    def model(x):
        with name_scope("layer"), attr_scope({"_user_stream_label": "s"}):
            y = x @ x + x
        return y @ x + y

    graph = graph_of(model, X)
    fused = apply_pass(TO_GEMM, graph)
    assert (kinds(graph), kinds(fused)) == (["MatMul", "Add"] * 2, ["GEMM"] * 2)
    assert np.array_equal(run(fused, X)[0], (X @ X + X) @ X + (X @ X + X))
    first = fused.find_node_by_name("GEMM_Add_1")
    marks = [first.get_attr(name) for name in ("pass_name", "_datadump_original_op_names", "_user_stream_label")]
    assert (first.scope, marks) == ("layer", [["Swap"], ["MatMul_0", "Add_1"], "s"])


def test_a_match_whose_inner_value_is_read_elsewhere_is_left():
    graph = graph_of(lambda x: [(y := x @ x) + x, y], X)
    assert kinds(apply_pass(TO_GEMM, graph)) == ["MatMul", "Add"]


def test_constants_and_attributes_count_only_when_asked():
    graph = graph_of(lambda x: op.MatMul(x + 0.0 + 1.0 + 0.0, x, transpose_x2=True) @ x, X)
    assert kinds(apply_pass(NO_ZERO, graph)) == ["Add", "MatMul", "MatMul"]
    assert kinds(apply_pass(swapping(lambda x: x + 0, lambda x: x), graph)) == ["MatMul", "MatMul"]
    exact = PatternMatcherConfigBuilder().enable_ir_attr_match().build()
    for config, left in ((None, 0), (exact, 1)):
        swapped = apply_pass(swapping(lambda a, b: op.MatMul(a, b), lambda a, b: a * b, config), graph)
        assert kinds(swapped).count("MatMul") == left


def test_graph_patterns_capture_tensors_and_hooks_get_the_context():
    seen = []

    class Capturing(PatternFusionPass):
        def patterns(self):
            builder = GraphBuilder("p")
            (x,) = builder.create_inputs(1)
            top = op.TopKV2(x, 1)
            wanted = passes.create_pattern(builder.build_and_reset([top.values, top.indices]))
            return [wanted.capture_tensor(top.indices).capture_tensor(x)]

        def meet_requirements(self, match, context):
            captured = [(io.node.name, io.index) for io in map(match.get_captured_tensor, (0, 1))]
            seen.extend([captured, [node.type for node in match.get_matched_nodes()], context.get_option_value("k")])
            return False

    apply_pass(Capturing, graph_of(lambda x: op.TopKV2(op.Split(0, x, 2)[1], 2), X), {"k": "v"})
    assert seen == [[("TopKV2_3", 1), ("Split_1", 1)], ["Const", "TopKV2"], "v"]


def test_a_pattern_of_two_outputs_is_fused_unless_that_makes_a_cycle():
    both = swapping(lambda x, y: [-x, x * y], lambda x, y: op.IdentityN([0.0 - x, y * x]))
    graph = graph_of(lambda x: [op.Abs(-x), x * op.Relu(x)], X)
    fused = apply_pass(both, graph)
    assert "Neg" not in kinds(fused)
    assert np.array_equal(run(fused, X), [abs(X), X * np.maximum(X, 0)])
    looped = graph_of(lambda x: x * op.Abs(-x), X)
    assert kinds(apply_pass(both, looped)) == kinds(looped)
    assert "cycle" in passes.can_fuse([looped.find_node_by_name(name) for name in ("Neg_0", "Mul_2")]).reason


def test_no_read_moves_past_a_write():
    def model(x):
        v = x.get_owner_builder().create_variable(0, "v", value=np.eye(2, dtype=np.float32))
        product, snapshot = v @ x, v + 0.0
        op.Assign(v, x)
        return [product + x, -snapshot]

    graph = apply_pass(NO_ZERO, apply_pass(TO_GEMM, graph_of(model, X)))
    assert kinds(graph) == ["MatMul", "Identity", "Assign", "Add", "Neg"]
    assert np.array_equal(run(graph, X), [2 * X, -np.eye(2)])


def test_subgraphs_are_rewritten_too():
    def model(x):
        return op.If(True, [x], 1, graph_of(lambda y: y @ y + y, X, name="a"), graph_of(op.Neg, X, name="b"))

    fused = apply_pass(TO_GEMM, graph_of(model, X))
    assert kinds(fused) == ["If", "GEMM", "Neg"] and np.array_equal(run(fused, X)[0], X @ X + X)


def test_a_grouped_convolution_is_decomposed(rng):
    class Ungroup(DecomposePass):
        op_types = ("Conv2D",)

        def meet_requirements(self, node):
            return node.get_attr("groups") > 1

        def replacement(self, node):
            builder, groups = GraphBuilder(), node.get_attr("groups")
            x, w = builder.create_inputs(2)
            attrs = {name: node.get_attr(name) for name in ("strides", "pads", "dilations", "data_format")}
            pairs = zip(op.Split(1, x, groups), op.Split(0, w, groups), strict=True)
            parts = [op.Conv2D(*pair, **attrs) for pair in pairs]
            for part in parts:
                desc = TensorDesc([], Format.FORMAT_NCHW).set_origin_format(Format.FORMAT_NCHW)
                part._get_node_snapshot().update_input_desc(1, desc)
                part._get_node_snapshot().update_output_desc(0, desc)
            graph = builder.build_and_reset([joined := op.Concat(1, parts)])
            passes.infer_shape(graph, node)
            assert graph.find_node_by_name(joined.name).get_output_desc(0).shape == [1, 6, 3, 3]
            return graph

    def model(x, w):
        w.set_format(Format.FORMAT_NCHW)
        return op.Conv2D(x, w, strides=[1] * 4, pads=[0] * 4, groups=3, data_format="NCHW")

    arrays = rng.standard_normal((1, 6, 5, 5), np.float32), rng.standard_normal((6, 2, 3, 3), np.float32)
    graph = apply_pass(Ungroup, graph_of(model, *arrays))
    assert kinds(graph).count("Conv2D") == 3
    expected = torch.nn.functional.conv2d(*map(torch.from_numpy, arrays), groups=3)
    np.testing.assert_allclose(run(graph, *arrays)[0], expected, atol=1e-5)


def boundary_of(first, last, inputs):
    boundary = SubgraphBoundary()
    for index in range(inputs):
        boundary.add_input(index, SubgraphInput([(first, index)]))
    boundary.add_output(0, SubgraphOutput(last, 0))
    return boundary


def test_a_boundary_is_replaced_and_a_failure_changes_nothing():
    def move_relu(graph, context):
        concat, relu = (node for node in graph.get_direct_nodes() if node.type in ("ConcatV2", "Relu"))
        before = str(graph)
        for inputs, function, message in [
            (1, op.Relu, "boundary is open"),
            (2, lambda a, b: op.Reshape(-a, [3]), "does not fit ConcatV2_2"),
            (2, lambda a, b: [a, b], "has 2 outputs"),
        ]:
            builder = GraphBuilder()
            results = function(*builder.create_inputs(inputs))
            with pytest.raises(GeError, match=message):
                replacement = builder.build_and_reset(results if isinstance(results, list) else [results])
                SubgraphRewriter.replace(boundary_of(concat, relu, inputs), replacement)
        assert str(graph) == before
        replacement = graph_of(lambda a, b: op.ConcatV2([op.Relu(a), op.Relu(b)], 0), X, X)
        SubgraphRewriter.replace(boundary_of(concat, relu, 2), replacement, context=context)

    graph = apply_pass(editing(move_relu), graph_of(lambda x: op.Relu(op.ConcatV2([x, -x], 0)), X))
    assert kinds(graph) == ["Neg", "Relu", "Relu", "ConcatV2"]
    assert np.array_equal(run(graph, X)[0], np.maximum(np.vstack([X, -X]), 0))


def loop_back(graph, context):
    graph.add_control_edge(graph.find_node_by_name("Abs_1"), graph.find_node_by_name("Neg_0"))


def give_up(graph, context):
    context.set_error_message("no luck")
    return False


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            swapping(lambda x: -x, lambda x: op.Cast(x, dst_type=DataType.DT_FLOAT16)),
            r'"Swap" changed the type of result 0, from float32\[2,2\] to float16\[2,2\].*\n  Neg_0 at test_passes',
        ),
        (editing(loop_back), '"Edit" made a cycle: .*Neg_0.*Abs_1'),
        (editing(lambda graph, _: graph.remove_node(graph.find_node_by_name("Neg_0"))), '"Edit" left .* not connected'),
        (editing(give_up), r'"Edit" failed on graph "g": run returned False \(no luck\)'),
        (editing(lambda graph, _: 1 / 0), '"Edit" failed .*ZeroDivisionError'),
        (editing(lambda graph, _: "done"), "what run returns must be"),
        (swapping(lambda x: -x, lambda x, y: x + y), "has 2 inputs, but Neg_0 .* has 1"),
        (swapping(lambda x, y: -y, lambda x: x), "does not use its input input_0"),
        (swapping(lambda x: -x, lambda x: None), "replacement returns must be a TensorHolder"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(bad, message):
    with pytest.raises(GeError, match=message):
        apply_pass(bad, graph_of(lambda x: op.Abs(-x), X))


def test_a_type_that_changes_only_inside_is_a_warning():
    with pytest.warns(GeWarning, match=r'"Swap" changed a type inside.*\n  Neg_0 .* gives float32\[1,2\]'):
        apply_pass(swapping(lambda x: -x, lambda x: x[:1]), graph_of(lambda x: -x + x, X))


@pytest.mark.parametrize(
    "members",
    [
        {"run": lambda self, graph, context: None},
        {"meet_requirements": lambda self: True},
        {"replacement": lambda self, inputs, match, other: None},
        {"one": pattern(lambda self, inputs: None), "patterns": lambda self: []},
    ],
)
def test_a_hook_that_would_never_work_is_refused_with_its_class(members):
    with pytest.raises(TypeError):
        type("Bad", (PatternFusionPass,), members)
