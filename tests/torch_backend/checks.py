"""The program of each rank. It runs every check over "ge", most of them against gloo, and writes what failed."""

import json
import os
import sys
import time
import traceback
import tracemalloc
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

import ge_builder.torch_backend  # noqa: F401
from ge_builder.comm import world
from ge_builder.error import CollectiveMismatch, CommTimeout, DTypeError, ShapeError, UnsupportedError

dist.init_process_group("ge")
gloo = dist.new_group(backend="gloo")
rank, size = dist.get_rank(), dist.get_world_size()
after, before, last = (rank + 1) % size, (rank - 1) % size, size - 1


def data(*shape, of=rank, dtype=torch.float32):
    """Small whole numbers, so that sums are exact in any order."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(of)).to(dtype)


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def line():
    return f"checks.py:{sys._getframe(1).f_lineno + 1}"


def check_reductions():
    def reduced(group, x, op):
        dist.all_reduce(y := x.clone(), op, group)
        dist.reduce(z := x.clone(), last, op, group)
        return y, z if rank == last else None

    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    for dtypes, ops in [
        ([torch.float32, torch.float64, torch.float16, torch.bfloat16], arithmetic),
        ([torch.int64, torch.uint8, torch.bool], arithmetic[2:] + bitwise),
        ([torch.complex64, torch.int32], arithmetic[:1]),
    ]:
        for x in [data(3, 5, dtype=dtype) for dtype in dtypes]:
            for op in ops:
                same(reduced(None, x, op), reduced(gloo, x, op))
    for x in (data(), data(0, 3), data(300_001)):
        same(reduced(None, x, ReduceOp.SUM), reduced(gloo, x, ReduceOp.SUM))
    same(reduced(None, data(7), ReduceOp.AVG)[0], sum(data(7, of=peer) for peer in range(size)) / size)
    same(reduced(None, torch.tensor([True, rank == 0, False]), ReduceOp.SUM)[0].view(torch.uint8).tolist(), [1, 1, 0])


def check_moving_collectives():
    def moved(group, n, dtype):
        x, many = data(n, dtype=dtype), data(size * n, dtype=dtype)
        lists = [[torch.zeros_like(x) for _ in range(size)] for _ in range(2)]
        outs = [torch.zeros_like(like) for like in (many, many, x, x, x)]
        dist.broadcast(copied := x.clone(), last, group)
        dist.all_gather(lists[0], x, group)
        dist.gather(x, lists[1] if rank == last else None, last, group)
        dist.all_gather_single(outs[0], x, group)
        dist.all_to_all_single(outs[1], many, group=group)
        dist.scatter(outs[2], list(many.view(size, n)) if rank == last else None, last, group)
        dist.reduce_scatter_single(outs[3], many, group=group)
        dist.reduce_scatter(outs[4], [part.clone() for part in many.view(size, n)], group=group)
        return copied, lists, outs

    for n, dtype in [(1, torch.int64), (5, torch.bfloat16), (150_001, torch.float32)]:
        same(moved(None, n, dtype), moved(gloo, n, dtype))
    objects = [None] * size
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["x" * peer for peer in range(size)]


def check_uneven_parts():
    dist.all_gather(parts := [torch.zeros(peer, 2) for peer in range(size)], data(rank, 2))
    same(parts, [data(peer, 2, of=peer) for peer in range(size)])
    expected = [data(peer + 2 * rank, 3, of=peer) for peer in range(size)]
    given = [data(rank + 2 * peer, 3) for peer in range(size)]
    dist.all_to_all(parts := [torch.zeros_like(part) for part in expected], given)
    same(parts, expected)
    rows = [list(map(len, tensors)) for tensors in (expected, given)]
    dist.all_to_all_single(out := torch.zeros(sum(rows[0]), 3), torch.cat(given), *rows)
    same(out, torch.cat(expected))
    dist.reduce_scatter(out := torch.zeros(rank + 1), [data(peer + 1) for peer in range(size)])
    same(out, sum(data(rank + 1, of=peer) for peer in range(size)))


def check_views_overlaps_and_sparse_tensors():
    dist.all_reduce((whole := data(4, 6))[:, ::2])
    expected = data(4, 6)
    expected[:, ::2] = sum(data(4, 6, of=peer) for peer in range(size))[:, ::2]
    same(whole, expected)
    for shift in (0, 1):
        out = data(size, 150_000)
        dist.all_gather_single(out.view(-1), out[(rank + shift) % size])
        same(out, torch.stack([data(size, 150_000, of=peer)[(peer + shift) % size] for peer in range(size)]))
    dist.all_to_all_single(x := data(size, 2), x)
    same(x, torch.stack([data(size, 2, of=peer)[rank] for peer in range(size)]))
    dist.all_reduce(sparse := data(5, 3).relu().to_sparse(1))
    same(sparse.to_dense(), sum(data(5, 3, of=peer).relu() for peer in range(size)))
    x.untyped_storage().resize_(0)


def check_contiguous_tensors_are_not_copied():
    x, parts = torch.ones(1 << 21), [torch.ones(1 << 21) for _ in range(size)]
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        dist.all_reduce(x)
        dist.broadcast(x, 0)
        dist.all_gather(parts, x)
        dist.reduce_scatter(x, parts)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    if "SEVERAL_HOSTS" not in os.environ:
        assert peak + sum(max(0, event.cpu_memory_usage) for event in profile.function_events) < x.nbytes // 2


def check_groups():
    groups = [dist.new_group(ranks) for ranks in ([0, last], [last])]
    if rank in (0, last):
        dist.broadcast(x := data(3), last, groups[0])
        same(x, data(3, of=last))
    if rank == last:
        dist.all_gather(parts := [torch.zeros(3)], data(3), groups[1])
        same(parts, [data(3)])
    dist.destroy_process_group(groups[0])
    assert (world().rank, world().size, world().all_reduce(1)) == (rank, size, size)


def check_asynchronous_work():
    x = data(3)
    if rank:
        dist.barrier(gloo)
    work = dist.all_reduce(x, async_op=True)
    if not rank:
        assert not work.is_completed()
        with pytest.raises(CommTimeout, match=r"all_reduce at checks\.py:\d+ has not completed"):
            work.wait(timedelta(seconds=0.01))
        dist.barrier(gloo)
    twice = work.get_future().then(lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait())
    same(twice.wait(), [size * sum(data(3, of=peer) for peer in range(size))])
    assert work.wait() and work.is_completed()


def check_transfers():
    x, y = data(200_000), torch.zeros(200_000)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, y, before)]):
        work.wait()
    same(y, data(200_000, of=before))
    sends = [dist.isend(data(2, 2) + step, after, tag=tag) for step, tag in enumerate([7, 8, 7])]
    dist.barrier()
    for step, tag in [(1, 8), (0, 7), (2, 7)]:
        dist.recv((y := torch.zeros(2, 2)).T, before, tag=tag)
        same(y.T, data(2, 2, of=before) + step)
    assert all(work.wait() for work in sends)
    if rank:
        dist.send(data(3), 0)
    else:
        got = {dist.recv(y := torch.zeros(3)): y for _ in range(1, size)}
        same(got, {peer: data(3, of=peer) for peer in range(1, size)})


def check_a_call_in_the_background_is_no_deadlock():
    x = torch.zeros(1)
    if rank == 1:
        dist.recv(x, 0)
    work = dist.barrier(async_op=True)
    if rank == 0:
        time.sleep(1.2)
        dist.send(x + 5, 1)
    work.wait()
    assert x == 5 * (rank == 1)


def check_mismatches_are_named():
    with pytest.raises(CollectiveMismatch) as caught:
        where = line()
        dist.all_reduce(torch.ones(1000 if rank == last else 1024))
    assert f"rank {last} " in str(caught.value) and str(caught.value).count(where) == 2
    assert "float32[1000]" in str(caught.value) and "float32[1024]" in str(caught.value)
    where = line()
    work = dist.all_reduce(torch.ones(3), ReduceOp.AVG if rank else ReduceOp.SUM, async_op=True)
    with pytest.raises(CollectiveMismatch, match=f"sum then divided +float32.3. +{where}"):
        work.wait()
    with pytest.raises(RuntimeError, match="differs between ranks"):
        work.get_future().wait()
    if rank < 2:
        with pytest.raises(CollectiveMismatch, match=r"(?s)float32\[3\] +checks\.py.*float32\[4\]"):
            dist.recv(torch.ones(4), 0) if rank else dist.send(torch.ones(3), 1)
    model = DistributedDataParallel(nn.Linear(3, 2))
    with pytest.raises(CollectiveMismatch, match=r"all_reduce +sum +float32\[8\] +checks\.py"):
        dist.barrier() if rank else model(data(1, 3)).sum().backward()


def check_bad_arguments():
    with pytest.raises(ShapeError, match=f"the output is .3., but must have {2 * size} elements"):
        dist.all_gather_single(torch.zeros(3), torch.zeros(2))
    with pytest.raises(ShapeError, match="can't be split into equal parts"):
        dist.all_to_all_single(torch.zeros(7), torch.zeros(7))
    with pytest.raises(DTypeError, match="BOR takes integers"):
        dist.all_reduce(torch.zeros(1), ReduceOp.BOR)
    with pytest.raises(UnsupportedError, match="on meta"):
        dist.all_reduce(torch.zeros(1, device="meta"))
    with pytest.raises(UnsupportedError, match="PREMUL_SUM"):
        dist.all_reduce(torch.zeros(1), dist._make_nccl_premul_sum(2.0))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [getattr(weight, "full_tensor", weight.detach)() for weight in model.parameters()]


def check_ddp_with_forked_loaders():
    def trained(group):
        model = DistributedDataParallel(mlp(), process_group=group, bucket_cap_mb=1e-4, find_unused_parameters=True)
        # Lists, since a worker hands tensors over by a socket, whose path would be too long under pytest's folders.
        loader = torch.utils.data.DataLoader(
            data(12, 6).tolist(), 4, num_workers=1, multiprocessing_context="fork", collate_fn=list
        )
        return train(model, map(torch.tensor, loader))

    torch.testing.assert_close(trained(None), trained(gloo), rtol=0, atol=1e-7 * (size > 2))
    assert not torch.equal(trained(None)[0], mlp()[0].weight)


def check_dtensor_and_fsdp():
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def trained(mesh):
        plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
        resharded = distribute_tensor(data(6, 12), mesh, [Shard(0)]).redistribute(placements=[Shard(1)]).to_local()
        parallel, sharded = parallelize_module(mlp(), mesh, plan), fully_shard(mlp(), mesh=mesh)
        return resharded, train(parallel, data(3, 4, 6)), train(sharded, data(3, 4, 6))

    ours, theirs = trained(init_device_mesh("cpu", (size,))), trained(DeviceMesh.from_group(gloo, "cpu"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


results = {}
for name, check in [item for item in globals().items() if item[0].startswith("check_")]:
    try:
        check()
        results[name] = ""
    except BaseException:
        results[name] = traceback.format_exc()
Path(f"results{rank}.json").write_text(json.dumps(results))
dist.destroy_process_group()
