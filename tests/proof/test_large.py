"""Mistakes in graphs whose activations are too large to compute."""

import numpy as np

import ge_builder
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.parallel import Weight

TOKENS, HIDDEN, WIDTH = 32768, 8192, 28672


def mlps(rank, size, unsummed=None):
    builder, own = GraphBuilder(), slice(rank * WIDTH // size, (rank + 1) * WIDTH // size)
    x = ge.Reshape(builder.create_input(0, data_type=np.float16, shape=[1, TOKENS, HIDDEN]), [TOKENS, HIDDEN])
    for layer in range(3):
        up = builder.create_const(Weight([HIDDEN, WIDTH], np.float16, name=f"up{layer}")[:, own])
        down = builder.create_const(Weight([WIDTH, HIDDEN], np.float16, name=f"down{layer}")[own])
        y = ge.Gelu(x @ up) @ down
        if size > 1 and layer != unsummed:
            y = ge.HcomAllReduce(y, reduction="sum", group="hccl_world_group")
        with ge_builder.name_scope(f"layers.{layer}"):
            x = x + y
    return builder.build_and_reset([x])


def test_a_mistake_is_refuted_with_fewer_tokens():
    assert ge_builder.prove(mlps(0, 1), [mlps(rank, 4) for rank in range(4)])
    proof = ge_builder.prove(mlps(0, 1), [mlps(rank, 4, unsummed=1) for rank in range(4)])
    assert (proof.verdict, proof.kind, proof.node.scope) == ("refuted", "missing reduction", "layers.1")
    assert "cut down to float16[1,3,8192]" in proof.evidence
