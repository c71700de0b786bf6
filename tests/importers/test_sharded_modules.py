"""Modules that communicate: each rank's graph is imported under a fake process group, and all run together."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.distributed as distributed
import torch.distributed._functional_collectives as functional
import torch.distributed.tensor.debug
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import ge_builder
from tests.support.imported import assert_same, operators_of
from tests.support.tiny_models import tiny_model


@contextlib.contextmanager
def as_rank(rank, world_size):
    distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        distributed.destroy_process_group()
        torch.distributed.tensor.debug._clear_sharding_prop_cache()


def sharded_graphs(module, plan, args, **options):
    graphs = []
    for rank in range(2):
        with as_rank(rank, 2):
            part = parallelize_module(copy.deepcopy(module), init_device_mesh("cpu", (2,)), plan, src_data_rank=None)
            graphs.append(ge_builder.from_torch(part, args, **options))
    return graphs


def test_a_module_that_dtensor_sharded():
    torch.manual_seed(0)
    layers = torch.nn.Embedding(10, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 8), torch.nn.ReLU()
    module, ids = torch.nn.Sequential(*layers, torch.nn.Linear(8, 4)), torch.tensor([[1, 9, 4, 5, 0, 7]])
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1)),
        "4": RowwiseParallel(),
    }
    graphs = sharded_graphs(module, plan, (ids,))
    assert [operators_of(graphs[1])[f"Hcom{name}"] for name in ("ReduceScatter", "AllGather", "AllReduce")] == [1, 1, 1]
    for (y,) in ge_builder.simulate(graphs, [[ids.numpy()]] * 2):
        assert_same(y.numpy(), module(ids))
    (piece,) = graphs[1].find_node_by_name("4.weight")._node.attrs["value"].origin.pieces
    assert (piece.source.name, piece.source.shape, piece.start) == ("4.weight", (4, 8), (0, 4))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_a_sharded_llama_at_another_length():
    model, ids = tiny_model("llama", use_cache=False), torch.randint(97, (1, 9))
    plan = {f"model.layers.*.{x}_proj": ColwiseParallel() for x in ("self_attn.[qkv]", "mlp.gate", "mlp.up")}
    plan |= {f"model.layers.*.{x}_proj": RowwiseParallel() for x in ("self_attn.o", "mlp.down")}
    graphs = sharded_graphs(model, plan, (ids[:, :5].clone(),), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    assert (operators_of(graphs[0])["HcomAllReduce"], operators_of(graphs[0])["PromptFlashAttention"]) == (4, 2)
    for (logits,) in ge_builder.simulate(graphs, [[ids.numpy()]] * 2):
        assert_same(logits.numpy(), model(ids).logits)


class Collectives(torch.nn.Module):
    def __init__(self, pair):
        super().__init__()
        self.pair = pair

    def forward(self, x):
        world = distributed.group.WORLD
        return (
            functional.all_reduce(x, "avg", world),
            functional.all_reduce(x, "max", self.pair),
            functional.all_gather_single(x, 1, self.pair),
            functional.reduce_scatter_single(x, "sum", 0, world),
            functional.all_to_all_single(x, None, None, world),
            functional.broadcast(x, 1, self.pair),
        )


def test_functional_collectives_in_the_world_and_in_groups(rng):
    graphs, pairs, x = [], [[0, 2], [1, 3]], rng.normal(size=(4, 4, 3)).astype(np.float32)
    for rank in range(4):
        with as_rank(rank, 4):
            groups = [distributed.new_group(pair) for pair in pairs]
            graphs.append(ge_builder.from_torch(Collectives(groups[rank % 2]), (torch.zeros(4, 3),)))
    results = ge_builder.simulate(graphs, [[part] for part in x], groups={"ranks_0_2": [0, 2], "ranks_1_3": [1, 3]})
    for rank, outputs in enumerate(results):
        pair = x[pairs[rank % 2]]
        expected = x.mean(0), pair.max(0), np.hstack(pair), x.sum(0)[rank : rank + 1], x[:, rank], pair[1]
        for y, wanted in zip(outputs, expected, strict=True):
            assert_same(y.numpy(), wanted)
