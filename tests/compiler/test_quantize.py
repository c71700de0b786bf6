"""`quantize` against NumPy, which rounds the weights by the definition."""

import ml_dtypes
import numpy as np
import pytest

import ge_builder
from ge_builder.error import GeError, InvalidValueError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.parallel import Weight
from tests.support.graphs import flatten, input_like
from tests.support.quantization import quantized_linear, rounded_weight

MODES = ["int8", "w8a8", "int4"]
in_float32 = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


@pytest.fixture
def normal(rng):
    return lambda *shape: (rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)


def graph_of(model, *arrays, open_axes=(), name="graph"):
    builder = GraphBuilder(name)
    inputs = [input_like(builder, index, array) for index, array in enumerate(arrays)]
    if open_axes:
        inputs[0].set_shape([-1 if axis in open_axes else size for axis, size in enumerate(arrays[0].shape)])
    return builder.build_and_reset(flatten(model(builder, *inputs)))


def run(graph, *arrays):
    return [y.numpy().astype(np.float32) for y in ge_builder.simulate([graph], [arrays])[0]]


def types_in(graph):
    return [node.type for node in graph.get_all_nodes()]


def float_matrices(graph):
    starts = (x for x in graph._graph.all_nodes() if x.is_constant or x.is_variable)
    return [x.name for x in starts if x.outputs[0].type.size > 1023 and "INT" not in x.outputs[0].type.dtype.name]


FORMS = {
    "plain": lambda b, x, w: ge.MatMul(x, b.create_const(w.T.copy())),
    "transposed": lambda b, x, w: ge.MatMulV2(x, b.create_variable(0, "w", value=w), transpose_x2=True),
    "views": lambda b, x, w: ge.BatchMatMul(
        x, ge.Transpose(ge.Cast(ge.Reshape(b.create_const(w.ravel().astype(float)), w.shape), dst_type=0), [1, 0])
    ),
    "on the left": lambda b, x, w: ge.MatMul(b.create_const(w), x, transpose_x2=True).T,
    "x transposed": lambda b, x, w: ge.MatMul(x.T, b.create_const(w), transpose_x1=True, transpose_x2=True),
    "a batch of one": lambda b, x, w: ge.BatchMatMul(x.reshape(1, 5, -1), b.create_const(w[None]), adj_x2=True)[0],
    "gemm": lambda b, x, w: ge.GEMM(x * 2, b.create_const(w), x[:, :1] * 0, [0.5], [3.0], transpose_b=True),
    "joined inputs": lambda b, x, w: x @ b.create_const(Weight.concatenate([w[:, :9].copy(), w[:, 9:].copy()], 1).T),
}


@in_float32
@pytest.mark.parametrize("mode", MODES)
def test_every_form_of_product(normal, mode):
    x, w = normal(5, 75), normal(20, 75)
    graph = graph_of(lambda b, x: [form(b, x, w) for form in FORMS.values()], x)
    before, quantized = types_in(graph), ge_builder.quantize(graph, mode)
    for name, y in zip(FORMS, run(quantized, x), strict=True):
        np.testing.assert_allclose(y, quantized_linear(x, w, mode), atol=1e-5, err_msg=name)
    assert float_matrices(quantized) == []
    assert types_in(graph) == before


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("mode", "group_size"), [("int8", None), ("int8", 64), ("w8a8", None), ("int4", None)])
def test_half_precision_with_open_sizes_and_a_bias_raises_no_warning(normal, dtype, mode, group_size):
    x, w, bias = (array.astype(dtype) for array in (normal(2, 3, 128), normal(24, 128), normal(24)))
    graph = graph_of(lambda b, x: ge.BatchMatMulV2(x, w, bias, adj_x2=True), x, open_axes=(0, 1))
    (y,) = run(ge_builder.quantize(graph, mode, group_size=group_size), x)
    expected = quantized_linear(x, w, mode, group_size) + bias.astype(np.float32)
    np.testing.assert_allclose(y, expected, atol=ml_dtypes.finfo(dtype).eps.item())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("with_bias", [False, True])
def test_stacked_experts(normal, mode, with_bias):
    x, w, bias = (array.astype(np.float16) for array in (normal(6, 64), normal(3, 16, 64), normal(3, 16)))
    ends, experts = np.array([2, 2, 6]), [0, 0, 2, 2, 2, 2]

    def model(b, x, ends):
        lists = [x], [b.create_const(w.swapaxes(1, 2).copy())], [b.create_const(bias)] * with_bias, [], [], [], []
        return ge.GroupedMatmul(*lists, ends, None, 1, split_item=3, group_type=0)

    graph = ge_builder.quantize(graph_of(model, x, ends), mode)
    mode = "int8" if with_bias and mode == "w8a8" else mode
    expected = [quantized_linear(row, w[k], mode) + bias[k] * with_bias for row, k in zip(x, experts, strict=True)]
    np.testing.assert_allclose(run(graph, x, ends)[0], expected, atol=1e-3)
    assert float_matrices(graph) == []


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_tied_table_is_held_once(normal, mode, by_columns):
    table, ids = normal(50, 72).astype(np.float16), np.array([[3, 49, 0], [7, 7, 1]])

    def model(b, ids):
        held = b.create_variable(0, "table", value=table.T if by_columns else table)
        rows = ge.Transpose(ge.GatherV2(held, ids, 1), [1, 2, 0]) if by_columns else ge.Gather(held, ids)
        return rows, ge.BatchMatMul(rows, held, adj_x2=not by_columns)

    graph = ge_builder.quantize(graph_of(model, ids, open_axes=(0, 1)), mode)
    rows, logits = run(graph, ids)
    np.testing.assert_array_equal(rows, rounded_weight(table, mode)[ids].astype(np.float16))
    np.testing.assert_allclose(logits, quantized_linear(rows, table, mode), atol=2e-3)
    assert types_in(graph).count("Variable") == 2


@in_float32
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_parts_get_the_codes_of_the_whole_weight_and_read_nothing_until_they_run(normal, mode):
    x, w, reads = normal(2, 100), normal(30, 100), []
    whole = Weight(w.shape, w.dtype, lambda region: reads.append(region) or w[region], "w")
    graphs = [
        ge_builder.quantize(graph_of(lambda b, x, p=part: x[:, p] @ b.create_const(whole[3:9, p].T), x), mode)
        for part in (slice(0, 45), slice(45, 100))
    ]
    assert reads == []
    np.testing.assert_allclose(sum(run(g, x)[0] for g in graphs), quantized_linear(x, w, mode)[:, 3:9], atol=1e-5)
    assert {(rows.start, rows.stop) for rows, _ in reads} == {(3, 9)}
    origins = [node.attrs["value"].origin for g in graphs for node in g._graph.nodes if ".codes" in node.name]
    assert origins[0].sources == origins[1].sources
    assert origins[0].sources[0].name == "w.codes"


@in_float32
@pytest.mark.parametrize("mode", MODES)
def test_before_and_after_saving(normal, mode):
    x, w = normal(2, 64), normal(40, 64)
    graph = graph_of(lambda b, x: x @ b.create_const(Weight.of(w, "w").T), x)
    graph.save_to_air("float.air")
    ge_builder.quantize(graph, mode).save_to_air("quantized.air")
    for loaded in (ge_builder.quantize(ge_builder.load("float.air"), mode), ge_builder.load("quantized.air")):
        np.testing.assert_allclose(run(loaded, x)[0], quantized_linear(x, w, mode), atol=1e-5)


@in_float32
def test_a_file_constant_and_a_weight_in_a_branch(normal):
    x, w = normal(2, 64), normal(40, 64)
    w.tofile("w.bin")

    def model(b, x):
        stored = ge.FileConstant(b, file_path="w.bin", shape=w.shape, dtype=DataType.DT_FLOAT)
        branches = [
            graph_of(lambda b, x, k=k: x @ b.create_const(w.T * k), normal(2, 64), name=f"by_{k}") for k in (1, 2)
        ]
        return ge.MatMul(x, stored, transpose_x2=True), *ge.If(ge.ReduceSum(x * x, [0, 1]) > 0, [x], 1, *branches)

    graph = ge_builder.quantize(graph_of(model, x))
    for y in run(graph, x):
        np.testing.assert_allclose(y, quantized_linear(x, w, "int8"), atol=1e-5)
    assert types_in(graph).count("WeightQuantBatchMatmulV2") == 3


@pytest.mark.parametrize("mode", MODES)
def test_before_and_after_partition(normal, mode):
    x, up, down = (array.astype(np.float16) for array in (normal(3, 64), normal(192, 64), normal(64, 192)))
    held = [Weight.of(weight, name, share=True).T for name, weight in (("up", up), ("down", down))]
    graph = graph_of(lambda b, x: ge.Relu(x @ b.create_const(held[0])) @ b.create_const(held[1]), x)
    quantized = ge_builder.quantize(graph, mode)
    expected = quantized_linear(np.maximum(quantized_linear(x, up, mode), 0), down, mode)
    for ranks in (
        before := ge_builder.partition(quantized, 3),
        ge_builder.quantize(ge_builder.partition(graph, 3), mode),
    ):
        for (y,) in ge_builder.simulate(ranks, [[x]] * 3):
            np.testing.assert_allclose(y.numpy(), expected, atol=5e-3 if mode == "w8a8" else 5e-4)
        assert isinstance(ranks, ge_builder.Partition) and float_matrices(ranks[2]) == []
        codes = [node.outputs[0].type.size for node in ranks[2]._graph.nodes if ".codes" in node.name]
        assert codes == [64 * 64 // (8 if mode == "int4" else 1)] * 2
        if mode != "w8a8" or ranks is before:  # after the split, each rank rounds by its own scale
            assert ge_builder.prove(quantized, ranks).ok


def test_a_weightless_graph():
    x, weight = np.zeros((1, 8192), np.float16), Weight([8192, 28672], np.float16, name="up")
    graph = ge_builder.quantize(graph_of(lambda b, x: x @ b.create_variable(0, "up", value=weight), x), "int4")
    held = [node.get_output_desc(0).shape for node in graph.get_all_nodes() if node.type == "Variable"]
    assert held == [[28672, 1024], [28672, 256]]
    assert ge_builder.check([graph]).ok
    with pytest.raises(GeError, match="up"):
        run(graph, x)


@in_float32
def test_graphs_that_share_variables(normal, session):
    x, w, trained = normal(2, 64), normal(64, 64), normal(64, 64)

    def first(b, x):
        return x @ b.create_variable(0, "w", value=w), x @ b.create_variable(1, "trained", value=trained)

    def second(b, x):
        shared, other = (b.create_variable(0, name, shape=[64, 64], data_type=np.float32) for name in ("w", "trained"))
        return x @ shared, ge.MatMul(x, shared, transpose_x2=True), ge.Assign(other, other * 2)

    for index, graph in enumerate(ge_builder.quantize((graph_of(first, x), graph_of(second, x)))):
        session.add_graph(index, graph)
    results = [*session.run_graph(1, [x])[:2], *session.run_graph(0, [x])]
    expected = [*(quantized_linear(x, weight, "int8") for weight in (w.T, w, w.T)), x @ trained * 2]
    np.testing.assert_allclose([y.numpy() for y in results], expected, atol=1e-5)


def test_small_and_skipped_weights_stay(normal):
    def model(b, x):
        return [x @ b.create_variable(0, name, value=normal(64, n)) for name, n in (("a", 64), ("head", 64), ("c", 8))]

    graph = graph_of(model, normal(2, 64))
    with pytest.warns(ge_builder.PortabilityWarning, match="float32"):
        quantized = ge_builder.quantize(graph, skip="h*")
    assert [x.name for x in quantized.get_all_nodes() if x.type == "Variable"] == [
        *("a.T.int8.codes", "a.T.int8.scales", "head", "c")
    ]
    with pytest.warns(UserWarning, match="nothing was quantised"):
        ge_builder.quantize(graph, min_elements=5000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "int3"}, "one of int8, w8a8, int4, not 'int3'"),
        ({"mode": "int4", "group_size": 20}, "multiple of 32"),
        ({"mode": "w8a8", "group_size": 32}, "leave group_size out"),
        ({"skip": ["absent"]}, r"skip has \['absent'\]"),
        ({}, "bad.*holds inf or NaN"),
    ],
)
@in_float32
def test_a_slip_is_named(normal, options, message):
    x, w = normal(2, 64), normal(64, 64)
    w[5, 5] = np.nan
    with pytest.raises(InvalidValueError, match=message):
        run(ge_builder.quantize(graph_of(lambda b, x: x @ b.create_const(Weight.of(w, "bad")), x), **options), x)
