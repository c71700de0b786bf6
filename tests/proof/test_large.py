"""Mistakes in graphs that are too wide or too deep to run as they are."""

import numpy as np
import pytest

import ge_builder
from ge_builder.analysis.proof import prover
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.parallel import Weight

HIDDEN, WIDTH, HEADS, DEPTH = 8192, 28672, 64, 128
WORLD = "hccl_world_group"


class Model:
    """Weightless layers of the 70B's width. `mistake` is made in the layer `at`."""

    def __init__(self, rank, size, tokens, mistake=None, at=None, sequence=False, fused=False):
        self.rank, self.size, self.tokens, self.mistake, self.at = rank, size, tokens, mistake, at
        self.sequence, self.fused = sequence and size > 1, fused
        self.builder, self.layer = GraphBuilder(), None

    def makes(self, mistake):
        return self.size > 1 and (mistake, self.layer) == (self.mistake, self.at)

    def part(self, size, rank=None):
        rank = self.rank if rank is None else rank
        return slice(rank * size // self.size, (rank + 1) * size // self.size)

    def weight(self, name, shape, region=slice(None)):
        return self.builder.create_const(Weight(shape, np.float16, name=f"{self.layer}.{name}")[region])

    def gathered(self, x):
        return ge.HcomAllGather(x, rank_size=self.size, group=WORLD) if self.sequence else x

    def summed(self, y):
        reduction = "max" if self.makes("wrong reduction") else "sum"
        if self.sequence:
            return ge.HcomReduceScatter(y, reduction=reduction, rank_size=self.size, group=WORLD)
        is_left = self.size == 1 or self.makes("missing reduction")
        return y if is_left else ge.HcomAllReduce(y, reduction=reduction, group=WORLD)

    def attention(self, h, positions):
        own, heads = self.part(HIDDEN), HEADS // self.size
        keys = self.part(HIDDEN, 0) if self.makes("wrong offset") else own
        q, k, v = (
            ge.Transpose(
                ge.Reshape(h @ self.weight(name, [HIDDEN] * 2, np.s_[:, part]), [1, -1, heads, DEPTH]), [0, 2, 1, 3]
            )
            for name, part in zip("qkv", (own, keys, own), strict=True)
        )
        turns = self.builder.create_const(Weight([self.tokens, DEPTH], np.float16, name="turns"))
        q, scale = q * turns, (DEPTH / self.size if self.makes("wrong scale") else DEPTH) ** -0.5
        if self.fused:
            y = ge.PromptFlashAttention(q, k, v, num_heads=heads, scale_value=scale, input_layout="BNSD")
        else:
            later = ge.Greater(ge.Reshape(positions, [1, self.tokens]), ge.Reshape(positions, [self.tokens, 1]))
            scores = ge.Muls(ge.BatchMatMul(q, k, adj_x2=True), value=scale) - ge.Cast(later, dst_type=np.float16) * 100
            y = ge.BatchMatMul(ge.SoftmaxV2(scores, axes=[-1]), v)
        y = ge.Reshape(ge.Transpose(y, [0, 2, 1, 3]), [self.tokens, heads * DEPTH])
        return self.summed(y @ self.weight("o", [HIDDEN] * 2, own))

    def mlp(self, h):
        own = self.part(WIDTH)
        h = ge.Gelu(h @ self.weight("up", [HIDDEN, WIDTH], np.s_[:, own]))
        return self.summed(h @ self.weight("down", [WIDTH, HIDDEN], own))

    def build(self, layers):
        x = self.builder.create_input(0, data_type=np.float16, shape=[1, self.tokens, HIDDEN])
        positions = self.builder.create_input(1, data_type=np.int32, shape=[self.tokens])
        x = ge.Reshape(x, [self.tokens, HIDDEN])
        x = x[self.part(self.tokens)] if self.sequence else x
        for self.layer in range(layers):
            with ge_builder.name_scope(f"layers.{self.layer}"):
                y = self.attention(self.gathered(ge.RmsNorm(x, self.weight("first", [HIDDEN]))[0]), positions)
                if self.fused:
                    h, _, x = ge.AddRmsNorm(x, y, self.weight("second", [HIDDEN]))
                else:
                    h = ge.RmsNorm(x := x + y, self.weight("second", [HIDDEN]))[0]
                x = x + self.mlp(self.gathered(h))
        self.layer = "head"
        return self.builder.build_and_reset([self.gathered(x)[-1:] @ self.weight("scores", [HIDDEN, 100])])


def proof_of(layers, size, tokens, *mistake, **style):
    places = [(0, 1), *((rank, size) for rank in range(size))]
    whole, *ranks = (Model(*place, tokens, *mistake, **style).build(layers) for place in places)
    return ge_builder.prove(whole, ranks)


@pytest.mark.parametrize(
    ("tokens", "kind", "style", "left"),
    [
        (32768, "missing reduction", {}, 3),
        (DEPTH * 8, "wrong scale", {"fused": True}, 3),
        (HIDDEN, "wrong offset", {}, 3),
        (4099, "missing reduction", {"fused": True}, 3),
        (32768, "wrong reduction", {"sequence": True}, 4),
    ],
)
def test_a_mistake_is_refuted_with_fewer_tokens(tokens, kind, style, left):
    assert proof_of(1, 2, tokens, **style)
    proof = proof_of(1, 2, tokens, kind, 0, **style)
    assert (proof.verdict, proof.kind, proof.node.scope) == ("refuted", kind, "layers.0")
    assert f"cut down to float16[1,{left},8192]" in proof.evidence


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "at", "style"),
    [("missing reduction", 0, {}), ("wrong offset", 9, {"fused": True}), ("wrong reduction", 15, {"sequence": True})],
)
def test_a_mistake_is_refuted_with_fewer_layers(kind, at, style):
    proof = proof_of(16, 2, 2048, kind, at, **style)
    assert (proof.verdict, proof.kind, proof.node.scope) == ("refuted", kind, f"layers.{at}")
    assert "distant layers at 0" in proof.evidence
    assert len(proof.splits(1)) > 16 * 20


def late_sum(rank, size, layers=60):
    """The first branch is summed over the ranks only at the very end, by a law that the proof lacks."""
    model = Model(rank, size, 2048)
    x, model.layer = model.builder.create_input(0, data_type=np.float16, shape=[2048, HIDDEN]), "first"
    own = model.part(HIDDEN)
    aside = x[:, own] @ model.weight("aside", [HIDDEN] * 2, own)
    aside = aside if size == 1 else ge.Sinh(ge.Asinh(aside))
    for model.layer in range(layers):
        x = x + model.mlp(x)
    return model.builder.build_and_reset([x + model.summed(aside)])


@pytest.mark.slow
def test_fewer_layers_and_tokens_refute_nothing_that_is_right():
    assert ge_builder.prove(late_sum(0, 1), [late_sum(rank, 2) for rank in range(2)]).verdict == "undecided"


def experts(rank, size, summed=True):
    """Stacked weights of 4 GB each, with a bias for each expert."""
    model, count, options = Model(rank, size, 16), 64, {"group_type": 0, "split_item": 3}
    x = model.builder.create_input(0, data_type=np.float16, shape=[count, HIDDEN])
    ends, own = np.arange(1, count + 1), model.part(4096)
    up = model.weight("up", [count, HIDDEN, 4096], np.s_[:, :, own])
    bias = model.weight("bias", [count, 4096], np.s_[:, own])
    down = model.weight("down", [count, 4096, HIDDEN], np.s_[:, own])
    h = ge.Relu(ge.GroupedMatmul([x], [up], [bias], [], [], [], [], ends, None, 1, **options)[0])
    y = ge.GroupedMatmul([h], [down], [], [], [], [], [], ends, None, 1, **options)[0]
    return model.builder.build_and_reset([model.summed(y) if summed else y])


def test_a_mistake_after_stacked_experts_is_refuted():
    assert ge_builder.prove(experts(0, 1), [experts(rank, 2) for rank in range(2)])
    proof = ge_builder.prove(experts(0, 1), [experts(rank, 2, summed=False) for rank in range(2)])
    assert (proof.verdict, proof.kind) == ("refuted", "missing reduction")


def padded_tokens(rank, size, tokens=32767):
    """Right by a law that the proof lacks. Each n-th of the second rank's tokens is not each n-th of all."""
    model = Model(rank, size, tokens)
    x = model.builder.create_input(0, data_type=np.float16, shape=[tokens, HIDDEN])
    table = model.weight("table", [tokens, 1])
    if size == 1:
        return model.builder.build_and_reset([x + table])
    own, extra = model.part(tokens + 1), [[0, 1], [0, 0]]
    y = ge.Pad(ge.Sinh(ge.Asinh(x)), extra)[own] + ge.Pad(table, extra)[own]
    return model.builder.build_and_reset([ge.HcomAllGather(y, rank_size=size, group=WORLD)[:tokens]])


def test_tokens_are_not_cut_down_where_the_ranks_would_keep_others():
    assert ge_builder.prove(padded_tokens(0, 1), [padded_tokens(rank, 2) for rank in range(2)]).verdict == "undecided"


def test_tokens_are_not_cut_down_where_a_collective_would_then_mismatch(monkeypatch):
    monkeypatch.setattr(prover, "is_too_large", lambda _: True)

    def build(rank, size):
        builder, shape = GraphBuilder(), [12, 8]
        x = builder.create_input(0, data_type=np.float16, shape=shape)
        if size > 1:
            own = ge.Fill(shape, builder.create_const(np.float16(0))) if rank else ge.Sinh(ge.Asinh(x))
            (x,) = ge.HcomBroadcast([own], root_rank=0, group=WORLD)
        return builder.build_and_reset([x if size > 1 else ge.Identity(x)])

    assert ge_builder.prove(build(0, 1), [build(rank, 2) for rank in range(2)]).verdict == "undecided"
