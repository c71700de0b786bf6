"""Hand-built models for the partitioner, and holding its ranks against one rank."""

import warnings
from collections import Counter

import numpy as np

import ge_builder
from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as ge
from ge_builder.graph import DataType

VOCABULARY, HIDDEN, DEPTH = 53, 32, 8


class Builder(GraphBuilder):
    """Makes seeded weights, as variables under the present scope."""

    def __init__(self, name, seed=0):
        super().__init__(name)
        self.rng, self.count = np.random.default_rng(seed), 0

    def weight(self, name, *shape):
        self.count += 1
        array = (self.rng.normal(size=shape) / shape[-1] ** 0.5).astype(np.float32)
        with name_scope(name) as path:
            return self.create_variable(self.count, path, value=array)

    def linear(self, name, x, outputs, bias=False):
        weight = self.weight(name, outputs, x.shape[-1])
        return ge.BatchMatMulV2(x, weight, self.weight(f"{name}_bias", outputs) if bias else None, adj_x2=True)

    def norm(self, name, x):
        return ge.RmsNorm(x, self.weight(name, x.shape[-1]))[0]


def attention(b, x, heads, kv_heads, fused, bias, norm_across):
    widths = [heads * DEPTH, kv_heads * DEPTH, kv_heads * DEPTH]
    if fused:
        q, k, v = ge.SplitV(b.linear("qkv", x, sum(widths), bias), widths, -1, num_split=3)
    else:
        q, k, v = (b.linear(name, x, width, bias) for name, width in zip("qkv", widths, strict=True))
    if norm_across:
        q, k = b.norm("q_norm", q), b.norm("k_norm", k)
    y = ge.PromptFlashAttention(q, k, v, num_heads=heads, num_key_value_heads=kv_heads, scale_value=DEPTH**-0.5)
    return b.linear("o", y, HIDDEN, bias)


def mixture(b, x, experts):
    rows = ge.Reshape(x, [-1, HIDDEN])
    scales, chosen, _ = ge.MoeGatingTopKSoftmax(b.linear("router", rows, experts), k=2)
    rows, order, ends, _ = ge.MoeInitRoutingV2(rows, chosen, expert_num=experts, expert_tokens_count_or_cumsum_flag=1)
    grouped = {"group_list": ge.Cast(ends, dst_type=DataType.DT_INT64), "split_item": 3, "group_type": 0, "y_num": 1}
    grouped["per_token_scale"] = None
    (rows,) = ge.GroupedMatmul([rows], [b.weight("up", experts, HIDDEN, 48)], [], [], [], [], [], **grouped)
    (rows,) = ge.GroupedMatmul(
        [ge.SwiGlu(rows)], [b.weight("down", experts, 24, HIDDEN)], [], [], [], [], [], **grouped
    )
    return ge.Reshape(ge.MoeFinalizeRoutingV2(rows, order, scales=scales, drop_pad_mode=2), ge.Shape(x))


def decoder(
    *,
    batch=1,
    tokens="tokens",
    layers=2,
    heads=4,
    kv_heads=2,
    experts=0,
    fused=False,
    bias=False,
    norm_across=False,
    side_by_side=False,
):
    with warnings.catch_warnings(action="ignore", category=ge_builder.PortabilityWarning):  # float32 attention
        b = Builder("decoder")
        ids = b.create_input(0, name="ids", data_type=DataType.DT_INT64, shape=[batch, tokens])
        x = ge.GatherV2(b.weight("embedding", VOCABULARY, HIDDEN), ids, 0)
        for layer in range(layers):
            with name_scope(f"layers.{layer}"):
                normed = b.norm("norm", x)
                x = x + attention(b, normed, heads, kv_heads, fused, bias, norm_across)
                normed = normed if side_by_side else b.norm("second_norm", x)
                if experts:
                    x = x + mixture(b, normed, experts)
                else:
                    x = x + b.linear("down", ge.SwiGlu(b.linear("gate_up", normed, 140, bias)), HIDDEN, bias)
        return b.build_and_reset([b.linear("head", b.norm("norm", x), VOCABULARY)])


def ids(batch=1, tokens=7):
    return np.random.default_rng(tokens).integers(0, VOCABULARY, (batch, tokens))


def assert_like_one_rank(graph, ranks, *feeds):
    """Each rank gives the whole outputs, for each list of inputs."""
    ge_builder.check(ranks).raise_for_errors()
    one, many = ge_builder.Simulator(1), ge_builder.Simulator(len(ranks))
    one.add_graph(0, [graph])
    many.add_graph(0, ranks)
    for inputs in feeds:
        (expected,) = one.run_graph(0, [inputs])
        for outputs in many.run_graph(0, [inputs] * len(ranks)):
            for found, wanted in zip(outputs, expected, strict=True):
                assert found.numpy().shape == wanted.numpy().shape
                scale = np.abs(wanted.numpy().astype(float)).max(initial=1)
                np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-4 * scale)


def collectives(graph):
    nodes = graph._graph.nodes
    return Counter(node.op_type.removeprefix("Hcom") for node in nodes if "group" in node.attrs)


def variables(graph):
    return {node.name: node.outputs[0].type.shape for node in graph._graph.nodes if node.is_variable}


def share(graph, ranks):
    """The largest part of the weights that a rank holds."""

    def held(graph):
        return sum(np.prod(shape) for name, shape in variables(graph).items() if not name.startswith("cache"))

    return max(map(held, ranks)) / held(graph)
