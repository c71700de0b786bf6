"""Models that can't be converted, damaged files, and external data."""

import contextlib
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import ge_builder
from ge_builder.error import FormatError, GeError
from tests.formats.standard_onnx.test_models import saved
from tests.support.graphs import run

WEIGHT = np.arange(600, dtype=np.float32).reshape(2, 300)


def test_one_error_lists_every_operator_and_none_that_only_follows_one():
    path = saved("""g (float[1,1,4,4] x, bool c, float[4] s) => (float[] y) {
        a = Det(x) b = Det(a) t = Transpose(b) u = my.Secret(t) r = Resize<antialias = 1>(u, "", s)
        y = If(c) <then_branch = p () => (float[] v) { v = Unique(r) }, else_branch = q () => (float[] w) {
            w = Bernoulli(x) }> }""")
    with pytest.raises(FormatError) as caught:
        ge_builder.load(path)
    listed = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:-1]]
    assert listed == ["Det", "my.Secret", "Resize", "Unique", "Bernoulli"]
    assert '(node "a" and 1 more)' in str(caught.value)


@pytest.mark.parametrize(
    ("body", "opset", "cause"),
    [
        ("y = Relu(t)", 18, 'reads the tensor "t", which nothing gives'),
        ("t = Relu(y) y = Relu(t)", 18, "cycle"),
        ("y = Relu(x) y = Abs(x)", 18, 'two nodes give the tensor "y"'),
        ("y = Relu<slope = 1>(x)", 18, "Relu: ONNX defines no attribute slope"),
        ("y = Add(x)", 18, "Add: ONNX does not define it with 1 inputs"),
        ("y = Concat<axis = 5>(x, x)", 18, "Concat: .*5"),
        ("y = Cast<to = 8>(x)", 18, "Cast: tensors of the type STRING"),
        ("y = Relu(x)", 999, "opset 999"),
    ],
)
def test_a_bad_model_is_told_why(body, opset, cause):
    with pytest.raises(FormatError, match=rf"(?s)model\.onnx: .*{cause}"):
        ge_builder.load(saved(f"g (float[2] x) => (float[] y) {{ {body} }}", opset))


@pytest.mark.parametrize(("last", "cause"), [("my.F0", "call themselves"), ("Relu", "more than 200000 nodes")])
def test_functions_that_never_end_are_refused_before_inlining(last, cause):
    callees = [*(f"my.F{k}" for k in range(1, 25)), last]
    header = '<domain: "my", opset_import: ["": 18, "my": 1]>'
    functions = " ".join(f"{header} F{k} (x) => (y) {{ t = {f}(x) y = {f}(t) }}" for k, f in enumerate(callees))
    with pytest.raises(FormatError, match=cause):
        ge_builder.load(saved("g (float[2] x) => (float[2] y) { y = my.F0(x) }", 18, functions))


def test_a_size_that_is_squared_again_and_again_is_left_to_the_run():
    squares = " ".join(f"u{k} = Mul(t{k}, t{k}) t{k + 1} = Sub(u{k}, t0)" for k in range(40))
    path = saved(f"g (float[n] x) => (int64[1] t40) {{ t0 = Shape(x) {squares} }}")
    np.testing.assert_array_equal(run(ge_builder.load(path), np.ones(2, np.float32)), [[2]])


def test_a_damaged_file_loads_or_gives_a_ge_error(rng):
    path = saved("""g (float[n,1,3,3] x, bool c) => (float[] y)
        <float[1,1,2,2] w = {1, 2, 3, 4}, int64[2] s = {0, -1}> {
        a = Conv<pads = [1, 1, 1, 1], auto_pad = "NOTSET">(x, w) b = Reshape(a, s) d = Softsign(b)
        y = If(c) <then_branch = p () => (float[] v) { v = Einsum<equation = "ij,kj">(d, d) },
                   else_branch = q () => (float[] u) { u = Softmax<axis = 1>(b) }> }""")
    content = Path(path).read_bytes()
    for length in range(1, len(content) - 12, 7):
        Path(path).write_bytes(content[:length])
        with pytest.raises(FormatError):
            ge_builder.load(path)
    for _ in range(150):
        changed = bytearray(content)
        changed[rng.integers(1, len(content))] = rng.integers(256)
        Path(path).write_bytes(changed)
        with contextlib.suppress(GeError):
            ge_builder.load(path)


def with_external_weight(**entries):
    Path("inside").mkdir()
    Path("inside/w.bin").write_bytes(b"pad" + WEIGHT.tobytes())
    model = onnx.load(saved("g (float[1,2] x) => (float[1,300] y) { y = MatMul(x, w) }"))
    tensor = model.graph.initializer.add(name="w", dims=WEIGHT.shape, data_type=1, data_location=1)
    for key, value in ({"location": "w.bin", "offset": "3"} | entries).items():
        tensor.external_data.add(key=key, value=value)
    Path("inside/model.onnx").write_bytes(model.SerializeToString())
    return "inside/model.onnx"


def test_external_data_is_read_when_it_is_needed():
    graph = ge_builder.load(with_external_weight())
    Path("inside/w.bin").write_bytes(b"pad" + (WEIGHT * 2).tobytes())
    np.testing.assert_array_equal(run(graph, np.float32([[0, 1]])), [WEIGHT[1:] * 2])


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../model.onnx"}, "leaves the graph file's folder"),
        ({"location": "link"}, "leaves the graph file's folder"),
        ({"location": "absent"}, "No such file"),
        ({"location": "pipe"}, "no file that long"),
        ({"offset": "4"}, "no file that long"),
        ({"offset": "-1"}, "no valid location and offset"),
        ({"length": "8"}, "takes 2400 bytes"),
    ],
)
def test_external_data_must_lie_whole_in_the_models_folder(entries, cause):
    path = with_external_weight(**entries)
    Path("inside/link").symlink_to("../model.onnx")
    os.mkfifo("inside/pipe")
    with pytest.raises(FormatError, match=cause):
        ge_builder.load(path)
