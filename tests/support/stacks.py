"""A weightless stack of tensor-parallel MLP layers, for the tests of what shows large graphs."""

import contextlib

import numpy as np

from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as op
from ge_builder.parallel import Weight

HIDDEN, WIDTH, ROWS = 16, 64, 4


def stack(layers=30, *, rank=0, size=1, scoped=True, gelu=(), scale=lambda layer: 0.5, unsummed=(), name="layers"):
    """Each layer has a shared table, a cache and an MLP, whose all-reduce is left out in the layers `unsummed`."""
    builder = GraphBuilder("stack")
    part = slice(rank * WIDTH // size, (rank + 1) * WIDTH // size)

    def scope(label):
        return name_scope(label) if scoped else contextlib.nullcontext()

    def weight(label, *shape):
        return Weight(shape, np.float16, name=label)

    x = builder.create_input(0, name="x", data_type=np.float16, shape=[ROWS, HIDDEN])
    at = builder.create_input(1, name="at", data_type=np.int64, shape=[ROWS])
    table = op.GatherV2(builder.create_variable(0, "table", value=weight("table", 128, HIDDEN)), at, 0)
    for k in range(layers):
        with scope(f"{name}.{k}"):
            h = op.Muls(x * table, value=scale(k))
            cache = builder.create_variable(0, f"{k}.cache", data_type=np.float16, shape=[ROWS, HIDDEN])
            op.AssignAdd(cache, h)
            with scope("mlp"):
                up = builder.create_variable(0, f"{k}.up", value=weight(f"{k}.up", HIDDEN, WIDTH)[:, part])
                down = builder.create_variable(0, f"{k}.down", value=weight(f"{k}.down", WIDTH, HIDDEN)[part])
                h = op.MatMul((op.Gelu if k in gelu else op.Relu)(op.MatMul(h, up)), down)
                if size > 1 and k not in unsummed:
                    h = op.HcomAllReduce(h, reduction="sum", group="hccl_world_group")
            x = x + h
    return builder.build_and_reset([x])


def saved(path, *arguments, **options):
    stack(*arguments, **options).save_to_air(str(path))
    return path
