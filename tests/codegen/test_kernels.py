"""Generated operators on the CPU: built-in twins, refusals and registered kernels."""

import numpy as np
import pytest

import ge_builder
from ge_builder.error import (
    InvalidValueError,
    OperatorError,
    PortabilityWarning,
    ShapeError,
    ShardingError,
    UnsupportedError,
)
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DumpFormat
from ge_builder.parallel import verify
from tests.support.graphs import compute, graph_of, input_like, run

HEADER = """
REG_OP(Blend).INPUT(x, TensorType({DT_FLOAT})).OPTIONAL_INPUT(bias, "T").DYNAMIC_INPUT(more, "T")
    .OUTPUT(y, "T").DYNAMIC_OUTPUT(rest, "T").REQUIRED_ATTR(gain, Float).ATTR(lambda, ListInt, {10})
    .OP_END_FACTORY_REG(Blend)
REG_OP(Descend).INPUT(var, "T").INPUT(delta, "T").OUTPUT(var, "T").OP_END_FACTORY_REG(Descend)
REG_OP(For).INPUT(limit, "T").DYNAMIC_INPUT(input, "T").DYNAMIC_OUTPUT(output, "T").GRAPH(body).OP_END_FACTORY_REG(For)
REG_OP(RmsNorm).INPUT(gamma, "T").INPUT(x, "T").OPTIONAL_INPUT(extra, "T").OUTPUT(out, "T").OUTPUT(r, "T")
    .ATTR(epsilon, Float, 0.5).ATTR(mode, Int, 0).OP_END_FACTORY_REG(RmsNorm)
REG_OP(IdentityN).DYNAMIC_INPUT(x, "T").DYNAMIC_OUTPUT(out, "T").OP_END_FACTORY_REG(IdentityN)
REG_OP(Relu).INPUT(features, "T").OUTPUT(y, "T").OP_END_FACTORY_REG(Relu)
REG_OP(Swish).INPUT(x, "T").OUTPUT(y, "T").ATTR(scale, ListFloat, {1}).OP_END_FACTORY_REG(Swish)
"""
X = np.float32([[1, -2, 3], [4, 5, -6]])


@pytest.fixture
def ops(generate):
    return generate(HEADER)


def blend(x, bias, more, *, gain, **others):
    assert bias is None
    return x * gain + others["lambda"][0], [item + 1 for item in more]


def blended(ops):
    def function(x):
        y, rest = ops.Blend(x, None, [x, x], 2, gain=2.0)
        return ge.Relu(y @ ge.Transpose(rest[1], [1, 0])), rest[0]

    return graph_of(function, X)


def test_it_is_refused_by_name_until_it_has_a_kernel(ops):
    with pytest.raises(UnsupportedError, match=r'(?s)register_kernel\("Blend".*Blend_0 at test_kernels.py'):
        run(blended(ops), X)


@pytest.mark.parametrize("saved", [None, "air", DumpFormat.kOnnx])
def test_a_kernel_feeds_built_in_operators(ops, saved):
    graph = blended(ops)
    if saved == "air":
        graph.save_to_air("graph.air")
        graph = ge_builder.load("graph.air")
    elif saved:
        graph = ge_builder.load(graph.dump_to_file(saved))
    ge_builder.register_kernel("Blend", blend)
    product, rest = run(graph, X)
    np.testing.assert_array_equal(product, np.maximum((X * 2 + 10) @ (X + 1).T, 0))
    np.testing.assert_array_equal(rest, X + 1)


@pytest.mark.parametrize(
    "kernel", [lambda var, delta: var - delta.astype(float), lambda var, delta: np.subtract(var, delta, out=var)]
)
def test_an_output_named_like_an_input_writes_to_a_variable_and_spares_a_feed(ops, session, kernel):
    ge_builder.register_kernel("Descend")(kernel)
    builder = GraphBuilder()
    x = input_like(builder, 0, X)
    step = ops.Descend(builder.create_variable(0, "w", value=np.zeros_like(X)), x)
    assert step.shape == X.shape
    session.add_graph(0, builder.build_and_reset([step, ops.Descend(x, x)]))
    fed = X.copy()
    first, zeros = session.run_graph(0, [fed])
    session.run_graph(0, [fed])
    for actual, expected in ((first, -X), (zeros, 0 * X), (session.get_variable("w"), -2 * X), (fed, X)):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("kernel", "error", "words"),
    [
        (lambda var, delta: 1 / 0, OperatorError, "ZeroDivisionError"),
        (lambda var, delta: delta.fill(0), OperatorError, "read-only"),
        (lambda var, delta: (var, var), OperatorError, "2 arrays, not 1"),
        (lambda var, delta: var[0], ShapeError, r"returned float32\[3\]"),
    ],
)
def test_a_faulty_kernel_is_named_with_its_node(ops, kernel, error, words):
    ge_builder.register_kernel("Descend", kernel)
    with pytest.raises(error, match=rf"(?s){words}.*Descend_0 at test_kernels.py"):
        compute(lambda x: ops.Descend(x, x), X)


def test_a_dtype_outside_the_prototype_warns(ops):
    with pytest.warns(PortabilityWarning, match="x is int32") as caught:
        graph_of(lambda x: ops.Blend(x, None, [], 0, gain=1.0), X.astype(np.int32))
    assert caught[0].filename == __file__


def test_another_releases_prototype_keeps_the_implementation_by_port_name(ops):
    gamma = np.float32([1, 2, 3])
    y, same = compute(lambda x, gamma: (ops.RmsNorm(gamma, x).out, ops.IdentityN([x], 1)), X, gamma)
    np.testing.assert_allclose(y, X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.5) * gamma, rtol=1e-6)
    np.testing.assert_array_equal(same, X)
    for name, call in (("extra", lambda x: ops.RmsNorm(x, x, x)), ("mode", lambda x: ops.RmsNorm(x, x, mode=1))):
        with pytest.raises(UnsupportedError, match=f"{name} can't run on the CPU"):
            compute(call, X)


@pytest.mark.parametrize("name", ["Relu", "Swish"])
def test_a_prototype_too_unlike_the_built_in_one_builds_and_is_refused(ops, name):
    graph = graph_of(getattr(ops, name), X)
    with pytest.raises(UnsupportedError, match="differs from the built-in one"):
        run(graph, X)


def test_subgraphs_of_an_unknown_operator_are_saved_and_never_run(ops):
    ge_builder.register_kernel("For", lambda limit, input: input)
    body = graph_of(lambda index, x: x, np.int32(0), X, name="body")
    graph = graph_of(lambda x: ops.For(3, [x], 1, body), X)
    graph.save_to_air("loop.air")
    for twin in (graph, ge_builder.load("loop.air")):
        with pytest.raises(UnsupportedError, match="subgraphs can't be run"):
            run(twin, X)


def test_the_executors_own_operators_take_no_kernel():
    with pytest.raises(InvalidValueError, match="takes no kernel"):
        ge_builder.register_kernel("HcomAllReduce", lambda x: x)


def test_verify_runs_a_kernel_in_its_own_dtype(ops):
    def descend(var, delta):
        assert var.dtype == delta.dtype == np.float16
        return var - delta

    def build(rank, world_size, reduction="sum"):
        builder, share = GraphBuilder(), np.float16(1 / world_size)
        var = builder.create_variable(0, "var", value=np.zeros(X.shape, np.float16))
        own = ops.Descend(var, input_like(builder, 0, x) * share)
        return builder.build_and_reset([ge.HcomAllReduce(own, reduction=reduction, group="hccl_world_group")])

    x = (X / 7).astype(np.float16)
    ge_builder.register_kernel("Descend", descend)
    assert 0 < verify(build, [x], 3) < 2e-3
    with pytest.raises(ShardingError, match="departs"):
        verify(lambda *place: build(*place, "max"), [x], 3)
