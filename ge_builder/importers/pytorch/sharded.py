"""DTensors. Each is held as this rank's part, and a call on them is converted as the calls that it makes on those."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ge_builder.graph._weight import Weight
from ge_builder.ir import Array, Origin, WeightSource
from ge_builder.ir.origin import Region

_HOME = "torch.distributed.tensor"


def is_sharded(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get(_HOME), "DTensor", ()))


def local(x: Any) -> Any:
    """This rank's part of a DTensor, and anything else as it is."""
    return x._local_tensor if is_sharded(x) else x


class _SplitVocabulary(torch.overrides.TorchFunctionMode):
    """Spells out a lookup in a table that is split by rows. DTensor hides its mask for that from a trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding and all(map(is_sharded, args[:2])):
            from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

            ids, table = args[:2]
            is_plain = not (kwargs or {}).get("max_norm")
            if is_plain and table.placements == (Shard(0),) and ids.placements == (Replicate(),):
                rows, mesh = table.to_local(), table.device_mesh
                places = ids.to_local() - mesh.get_local_rank() * -(-table.shape[0] // mesh.size())
                outside = (places < 0) | (places >= rows.shape[0])
                found = func(places.masked_fill(outside, 0), rows).masked_fill(outside[..., None], 0)
                return DTensor.from_local(found, mesh, [Partial()], run_check=False)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def exportable(module: torch.nn.Module) -> Iterator[None]:
    """`torch.export` takes a DTensor's layout only while that is registered as a constant."""
    spec = getattr(sys.modules.get(f"{_HOME}._dtensor_spec"), "DTensorSpec", None)
    if spec is None or spec in pytree.SUPPORTED_NODES or not any(map(is_sharded, module.parameters())):
        yield
        return
    pytree.register_constant(spec)
    mode = contextlib.ExitStack()  # it must be entered inside the trace's own modes

    def enter(*_: Any) -> None:
        mode.enter_context(_SplitVocabulary())

    try:
        with (
            module.register_forward_pre_hook(enter),
            module.register_forward_hook(lambda *_: mode.close(), always_call=True),
        ):
            yield
    finally:
        pytree._deregister_pytree_node(spec)


def local_weight(name: str, tensor: Any, share: bool) -> Weight:
    """This rank's part, which knows where it lies in the whole weight if it is one block of that."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    part = Weight.of(local(tensor), share=share)
    if not all(type(placement) in (Replicate, Shard) for placement in tensor.placements):
        return part
    _, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)

    def read(region: Region) -> Array:
        return part[tuple(slice(x.start - at, x.stop - at) for x, at in zip(region, offsets, strict=True))].read()

    whole = Origin.of(WeightSource.new(tensor.shape, part.dtype, name, read if part.has_data else None))
    origin = whole.take([slice(at, at + size) for at, size in zip(offsets, part.shape, strict=True)])
    return Weight._from(origin, part._may_change, part._view)
