"""Standard ONNX, judged by `onnx.checker` and by ONNX Runtime with its default options."""

import ctypes
import importlib
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ge_builder
from ge_builder.compiler import export_files
from ge_builder.compiler.export import export_onnx
from ge_builder.error import GeWarning, PortabilityWarning, UnsupportedError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType as DT
from ge_builder.ops.registry import operators
from tests.support.collectives import all_reduce
from tests.support.environment import ROOT, shared
from tests.support.graphs import graph_of, input_like
from tests.support.operators import BF16, ROWS, _for_oracle, arrays_of, assert_close, build

for _path in sorted(ROOT.glob("tests/ops/**/test_*.py")):
    importlib.import_module(".".join(_path.relative_to(ROOT).with_suffix("").parts))

X = np.float32([[1, -2, 3], [4, 5, -6]])


def exported(graph):
    export_onnx(graph._graph, "model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession("model.onnx", options, providers=["CPUExecutionProvider"])

    def run(*feeds):
        feeds = [np.array(feed, order="C") for feed in feeds]
        values = {entry.name: to_ort(feed) for entry, feed in zip(session.get_inputs(), feeds, strict=True)}
        return [from_ort(value) for value in session.run_with_ort_values(None, values)]

    return run


def to_ort(array):
    if array.dtype == BF16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx.TensorProto.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def from_ort(value):
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy().copy()
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if all(value.shape()) else b""
    return np.frombuffer(content, BF16).reshape(value.shape())


@pytest.mark.parametrize("name", sorted({row.op.__name__ for row in ROWS}))
def test_each_row_gives_its_oracles_result_or_is_refused_by_name(name):
    successes = 0
    for row in (row for row in ROWS if row.op.__name__ == name):
        for dtype, declare in ((row.over[0], lambda x: {}), (row.over[-1], lambda x: {"shape": [-1] * x.ndim})):
            arrays = arrays_of(row, dtype)
            with warnings.catch_warnings(action="ignore", category=PortabilityWarning):
                graph, _, feeds = build(row, arrays, declare)
            if declare(X) and not all(feed.size for feed in feeds):
                continue  # a size that turns out to be 0 is in ONNX Runtime's hands
            try:
                run = exported(graph)
            except UnsupportedError as error:
                assert "has no form in standard ONNX" in str(error)
                continue
            expected = row.oracle(*_for_oracle(arrays))
            for output, wanted in zip(
                run(*feeds), expected if isinstance(expected, list | tuple) else [expected], strict=True
            ):
                assert_close(output, wanted, row.tolerance)
            successes += 1
    assert successes or operators()[name].lower is None


def test_inputs_keep_their_names_and_open_sizes_become_symbols():
    builder = GraphBuilder("名字")
    x = builder.create_input(0, name="_1t1", data_type=DT.DT_FLOAT, shape=[-1, 3])
    builder.create_input(1, name="未用: a/b", data_type=DT.DT_INT32, shape=[])
    y = ge.Relu(x)
    run = exported(builder.build_and_reset([y, y, x]))
    model = onnx.load("model.onnx")
    assert [entry.name for entry in model.graph.input] == ["_1t1", "未用: a/b"]
    assert [dim.dim_param or dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim] == ["_1t1_0", 3]
    for rows in (X, X[:1]):
        np.testing.assert_array_equal(run(rows, np.int32(0)), [np.maximum(rows, 0)] * 2 + [rows])


def test_if_reads_a_scalar_by_value_and_any_other_by_size():
    def choose(cond, x):
        return ge.If(cond, [x], 1, graph_of(lambda x: x * 2.0, X, name="yes"), graph_of(lambda x: x, X, name="no"))

    run = exported(graph_of(choose, np.float32(0), X))
    np.testing.assert_array_equal([*run(np.float32(0.5), X), *run(np.float32(0), X)], [2 * X, X])
    np.testing.assert_array_equal(exported(graph_of(choose, np.float16([0]), X))(np.float16([0]), X), [2 * X])


def test_a_scalar_input_of_ges_own_file_is_exported_as_one():
    (path,) = shared("fixtures/ge/if").glob("*.air")
    with pytest.warns(GeWarning, match='"cond" has no shape in the file'):
        run = exported(ge_builder.load(path))
    x = np.float32([1, 3])
    np.testing.assert_array_equal([*run(True, x), *run(False, x)], [x + 2, x * 2])


def test_case_takes_the_last_of_many_branches_when_out_of_range():
    branches = [graph_of(lambda x, k=k: x + float(k), X, name=f"branch{k}") for k in range(41)]
    run = exported(graph_of(lambda index, x: ge.Case(index, [x], 1, branches), np.int32(0), X))
    for index, taken in ((0, 0), (17, 17), (40, 40), (41, 40), (-1, 40)):
        np.testing.assert_array_equal(run(np.int32(index), X), [X + taken])


def test_a_loop_that_grows_its_value_and_calls_a_subgraph_with_a_weight(rng):
    weight, x, n = rng.standard_normal((10, 10)).astype(np.float32), np.ones((1, 10), np.float32), np.int64(0)
    layer = graph_of(lambda x: x @ weight, x, name="layer")
    cond = graph_of(lambda n, x: ge.Greater(n, 0), n, x, name="cond")
    body = graph_of(
        lambda n, x: (n - 1, ge.ConcatV2([x, *ge.PartitionedCall([x[-1:]], 1, layer)], 0)), n, x, name="body"
    )
    with warnings.catch_warnings(action="ignore", category=PortabilityWarning):
        run = exported(graph_of(lambda n, x: ge.While([n, x], 2, cond, body)[1], n, x))
    for passes in (0, 3):
        expected = np.vstack([x @ np.linalg.matrix_power(weight, k) for k in range(passes + 1)])
        np.testing.assert_allclose(run(np.int64(passes), x)[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("beside", [False, True])
def test_constants_variables_and_files_become_initializers(rng, monkeypatch, beside):
    if beside:
        monkeypatch.setattr(export_files, "_MOST_BYTES", 1000)
    a, b, c = rng.standard_normal((3, 3, 50)).astype(np.float32)
    c.tofile("c.bin")
    builder = GraphBuilder()
    in_file = ge.FileConstant(builder, file_path="c.bin", shape=c.shape, dtype=DT.DT_FLOAT)
    weight = builder.create_variable(0, "w", value=a) + np.asfortranarray(b) + in_file
    graph = builder.build_and_reset([input_like(builder, 0, X) @ weight])
    np.testing.assert_allclose(exported(graph)(X)[0], X @ (a + b + c), rtol=1e-5, atol=1e-5)
    assert Path("model.onnx.data").exists() == beside
    assert "w" in [tensor.name for tensor in onnx.load("model.onnx").graph.initializer]


def variable(x, **declared):
    return x.get_owner_builder().create_variable(0, "v", **declared)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (all_reduce, "no collectives.*HcomAllReduce_0"),
        (
            lambda x: ge.PartitionedCall([x], 1, graph_of(all_reduce, X, name="inner")),
            "no collectives.*HcomAllReduce_0",
        ),
        (lambda x: ge.AssignAdd(variable(x, value=X), x), 'AssignAdd_0.*writes to variable "v"'),
        (lambda x: x + variable(x, shape=[3], data_type=DT.DT_FLOAT), "v at .*no initial value"),
        (lambda x: x + x.get_owner_builder().create_input(1, name="loose"), "loose at .*not declared"),
        (lambda x: ge.Erf(ge.Cast(x, dst_type=DT.DT_DOUBLE)), "Erf_1.*ONNX Runtime has no"),
        (lambda x: ge.Cast(x, dst_type=DT.DT_COMPLEX64), "Cast_0.*complex64"),
    ],
)
def test_what_onnx_lacks_is_refused_by_node_name_and_the_old_file_stays(function, words):
    Path("model.onnx").write_text("old")
    with pytest.raises(UnsupportedError, match=words):
        export_onnx(graph_of(function, X)._graph, "model.onnx")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
