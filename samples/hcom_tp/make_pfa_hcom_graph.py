"""One tensor-parallel attention block: each rank owns some heads, and their rows of the output projection.

ge-builder run -n 2 samples/hcom_tp/make_pfa_hcom_graph.py
"""

import os
import sys

import numpy as np
from numpy.typing import NDArray

from ge_builder.cluster import RankTable
from ge_builder.es import GraphBuilder
from ge_builder.es.all import AddRmsNorm, BatchMatMul, HcomAllReduce, PromptFlashAttention, Reshape
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType, DumpFormat, Graph
from ge_builder.session import Session

BATCH, SEQUENCE, HIDDEN, HEADS = 2, 128, 512, 8
HEAD_SIZE = HIDDEN // HEADS
FUTURE = np.triu(np.ones((SEQUENCE, SEQUENCE), bool), 1)  # the causal mask: True hides
Arrays = dict[str, NDArray[np.float16]]


def build_graph(world_size: int) -> Graph:
    builder = GraphBuilder("MakePfaHcomGraph")
    width = HIDDEN // world_size
    local, full = [BATCH, SEQUENCE, width], [BATCH, SEQUENCE, HIDDEN]
    shapes = {
        "query": local,
        "key": local,
        "value": local,
        "projection": [width, HIDDEN],
        "residual": full,
        "gamma": [HIDDEN],
    }
    query, key, value, projection, residual, gamma = (
        builder.create_input(index, name=name, data_type=DataType.DT_FLOAT16, shape=shape)
        for index, (name, shape) in enumerate(shapes.items())
    )
    mask = builder.create_const(FUTURE)
    heads = PromptFlashAttention(
        query, key, value, atten_mask=mask, num_heads=HEADS // world_size, scale_value=HEAD_SIZE**-0.5
    )
    partial = BatchMatMul(Reshape(heads, local), projection)
    total = HcomAllReduce(partial, reduction="sum", group="hccl_world_group")
    return builder.build_and_reset([AddRmsNorm(residual, total, gamma).y])


def make_data() -> Arrays:
    """The whole block's data, the same on every rank."""
    normal = np.random.default_rng(0).standard_normal
    data = {name: normal((BATCH, SEQUENCE, HIDDEN)) for name in ("query", "key", "value", "residual")}
    data |= {"projection": normal((HIDDEN, HIDDEN)) / HIDDEN**0.5, "gamma": 1 + 0.1 * normal(HIDDEN)}
    return {name: array.astype(np.float16) for name, array in data.items()}


def shard(data: Arrays, rank: int, world_size: int) -> Arrays:
    mine = slice(rank * HIDDEN // world_size, (rank + 1) * HIDDEN // world_size)
    heads = {name: data[name][..., mine].copy() for name in ("query", "key", "value")}
    return data | heads | {"projection": data["projection"][mine]}


def unsharded(data: Arrays) -> NDArray[np.float64]:
    full = {name: array.astype(np.float64) for name, array in data.items()}
    q, k, v = (full[name].reshape(BATCH, SEQUENCE, HEADS, -1).swapaxes(1, 2) for name in ("query", "key", "value"))
    weights = np.exp(np.where(FUTURE, -np.inf, q @ k.swapaxes(2, 3) / HEAD_SIZE**0.5))
    heads = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(BATCH, SEQUENCE, HIDDEN)
    x = full["residual"] + heads @ full["projection"]
    return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * full["gamma"])


def main() -> int:
    rank = int(os.environ.get("RANK_ID", "0"))
    options = {"ge.exec.deviceId": os.environ.get("DEVICE_ID", "0"), "ge.graphRunMode": "0"}
    world_size = 1
    if table := os.environ.get("RANK_TABLE_FILE"):
        options |= {"ge.exec.rankTableFile": table, "ge.exec.rankId": str(rank)}
        world_size = len(RankTable.load(table))
    if HEADS % world_size:
        sys.exit(f"{HEADS} heads can't be split evenly over {world_size} ranks; use 1, 2, 4 or 8")

    graph = build_graph(world_size)
    print("dumped", graph.dump_to_file(format=DumpFormat.kOnnx, suffix="make_pfa_hcom_graph"))
    data = make_data()
    GeApi.ge_initialize(options)
    with Session() as session:
        session.add_graph(1, graph)
        (result,) = session.run_graph(1, shard(data, rank, world_size))
    GeApi.ge_finalize()

    error = np.abs(result.numpy() - unsharded(data)).max()
    print(f"rank {rank} of {world_size}: the largest error against unsharded NumPy is {error:.1e}")
    return 0 if error < 2e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
