"""Whole models against ONNX Runtime or PyTorch, and what their graphs look like."""

import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import ge_builder
from ge_builder.cli import _group
from ge_builder.ir import sizes
from tests.support.environment import require
from tests.support.graphs import run


def saved(text, opset=18, functions=""):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} {text} {functions}"), "model.onnx")
    return "model.onnx"


def assert_as_onnx_runtime(path, *feeds, atol=1e-5):
    session, graph = ort.InferenceSession(path), ge_builder.load(path)
    expected = session.run(None, {x.name: feed for x, feed in zip(session.get_inputs(), feeds, strict=True)})
    for output, wanted in zip(run(graph, *feeds), expected, strict=True):
        np.testing.assert_allclose(output, wanted, atol=atol, strict=True)
    return graph._graph


def counts(graph):
    return Counter(node.op_type for node in graph.nodes)


def exported(module, example, axes, opset):
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": axes}, "opset_version": opset, "dynamo": False}
        torch.onnx.export(module.eval(), (example,), "model.onnx", **options)
    return "model.onnx"


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gamma = nn.Embedding(11, 32), nn.Parameter(torch.rand(32))
        self.qkv, self.gate, self.up = nn.Linear(32, 64), nn.Linear(32, 8, bias=False), nn.Linear(32, 8, bias=False)
        self.head = nn.Sequential(nn.LayerNorm(8), nn.GELU())

    def forward(self, ids):
        x = self.embed(ids)
        x = self.gamma * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        batch, length, _ = x.shape
        q, k, v = (part.view(batch, length, -1, 16).transpose(1, 2) for part in self.qkv(x).split([32, 16, 16], -1))
        x = ((q @ k.transpose(2, 3) / 4).softmax(-1) @ v).transpose(1, 2).reshape(batch, length, 32)
        return self.head(nn.functional.silu(self.gate(x)) * self.up(x))


def test_a_decoder_has_named_sizes_whole_weights_scopes_and_fused_operators(rng):
    torch.manual_seed(0)
    path = exported(Decoder(), torch.zeros(2, 5, dtype=torch.long), {0: "batch", 1: "tokens"}, 14)
    graph = assert_as_onnx_runtime(path, rng.integers(-11, 11, (3, 7)), atol=1e-4)
    assert str(graph.outputs[0].type) == "float32[batch,tokens,8]"
    assert all(sizes.is_expressed(n) for node in graph.nodes for y in node.outputs for n in y.type.shape)
    assert [counts(graph)[name] for name in ("RmsNorm", "SwiGlu", "LayerNormV4", "GeluV2", "Shape")] == [1] * 5
    lookup = next(node for node in graph.nodes if node.name == "/embed/Gather")
    table = lookup.inputs[0].node
    (piece,) = table.attrs["value"].origin.pieces
    assert (table.name, piece.source.name, piece.shape) == ("embed.weight", "embed.weight", (11, 32))
    assert "negative_index_support" not in lookup.attrs
    assert {"embed", "qkv", "head.0", "head.1"} <= {node.scope for node in graph.nodes}


def test_a_cnn_takes_images_of_another_size(rng):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU6(), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1), nn.PReLU(4)]
    layers += [nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.GroupNorm(2, 4)]
    layers += [nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AvgPool2d(2), nn.Flatten(2), nn.Conv1d(4, 2, 3)]
    path = exported(nn.Sequential(*layers), torch.zeros(1, 3, 16, 16), {0: "n", 2: "h", 3: "w"}, 17)
    assert_as_onnx_runtime(path, rng.standard_normal((2, 3, 21, 12), np.float32))


def test_half_precision_attention_is_fused(rng):
    path = saved("""g (float16[1,2,n,16] q, float16[1,2,n,16] k, float16[1,2,n,16] v) => (float16[1,2,n,16] y) {
        t = Transpose<perm = [0,1,3,2]>(k) s = MatMul(q, t) w = Softmax(s) y = MatMul(w, v) }""")
    graph = assert_as_onnx_runtime(path, *rng.standard_normal((3, 1, 2, 5, 16)).astype(np.float16), atol=1e-2)
    assert counts(graph)["PromptFlashAttention"] == 1


@pytest.mark.parametrize("past", [0, 3])
def test_nothing_is_folded_that_an_empty_cache_would_change(past):
    path = saved("""g (float[b,past,2] cache, float[b,1,2] x) => (float[] y, float[] z) {
        n = Shape<start = 1, end = 2>(cache) zero = Constant<value_ints = [0]>() none = Equal(n, zero)
        y = If(none) <then_branch = a () => (float[] p) { p = Neg(x) },
                      else_branch = b () => (float[] q) { q = Concat<axis = 1>(cache, x) }>
        shape = Constant<value_ints = [0, 0, 1, 2]>() z = Reshape(cache, shape) }""")
    assert_as_onnx_runtime(path, np.ones((2, past, 2), np.float32), np.full((2, 1, 2), 5, np.float32))


def test_functions_are_inlined_with_their_attributes_and_unsorted_nodes_are_sorted():
    functions = """<domain: "my", opset_import: ["": 18]> Leaky <slope: float = 0.5> (x) => (y) {
        y = LeakyRelu<alpha: float = @slope>(x) }"""
    path = saved("g (float[2] x) => (float[2] y) { y = my.Leaky(t) t = my.Leaky<slope = 0.25>(x) }", 18, functions)
    np.testing.assert_array_equal(run(ge_builder.load(path), np.float32([-8, 3])), [[-1, 3]])


def test_a_loop_reads_outer_tensors_and_stacks_its_passes():
    path = saved("""g (int64 n, float[2] x, float[2] step) => (float[2] y, float[?,2] all) {
        y, all = Loop(n, "", x) <body = b (int64 i, bool on, float[2] v) => (bool still, float[2] w, float[2] row) {
            still = Identity(on) w = Add(v, step) row = Neg(w) }> }""")
    assert_as_onnx_runtime(path, np.array(3), np.float32([1, 2]), np.float32([10, 20]))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "t = Slice<starts = [1], ends = [9], axes = [2]>(x) u = Clip<min = 0.0>(t) y = Softmax(u)"),
        (11, "t = ReduceSum<axes = [1], keepdims = 0>(x) y = Unsqueeze<axes = [-1]>(t)"),
        (13, "a = Constant<value_ints = [-9]>() b = Constant<value_ints = [-1]>() y = Slice(x, a, a, b, b)"),
    ],
)
def test_older_opsets_keep_their_meanings(opset, body, rng):
    path = saved(f"g (float[2,3,4] x) => (float[] y) {{ {body} }}", opset)
    assert_as_onnx_runtime(path, rng.standard_normal((2, 3, 4), np.float32))


def test_an_opset_that_broadcasts_by_attributes_is_upgraded():
    text = "g (float[3,3] x, float[3] b) => (float[3,3] y) { y = Add<broadcast = 1, axis = 0>(x, b) }"
    x, b = np.zeros((3, 3), np.float32), np.float32([1, 2, 3])
    np.testing.assert_array_equal(run(ge_builder.load(saved(text, 6)), x, b), [x + b[:, None]])


def test_the_commands_and_the_text_form():
    path = saved("g (float[n,2] x) => (float[n,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }")
    assert "float32[n,2]" in CliRunner().invoke(_group, ["show", path]).output
    onnx.save(onnx.load(path), "model.textproto")
    for arguments in (["check", path, path], ["convert", "model.textproto", "model.air"]):
        assert CliRunner().invoke(_group, arguments).exit_code == 0
    np.testing.assert_array_equal(run(ge_builder.load("model.air"), np.float32([[1, 1]])), [[[4, 6]]])


@pytest.mark.slow
def test_minilm_matches_onnx_runtime(rng):
    from huggingface_hub import hf_hub_download

    name = "Xenova/all-MiniLM-L6-v2"
    try:
        path = hf_hub_download(name, "onnx/model.onnx")
    except Exception as error:
        require(False, f"{name} can't be downloaded: {error}")
    mask = (np.arange(13) < [[13], [6]]).astype(np.int64)
    graph = assert_as_onnx_runtime(path, rng.integers(0, 30000, (2, 13)), mask, np.zeros_like(mask), atol=5e-5)
    assert str(graph.outputs[0].type) == "float32[batch_size,sequence_length,384]"
