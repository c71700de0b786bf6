"""torch's own decomposition of one call, as the list of the calls that it makes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ge_builder.error import UnsupportedError
from ge_builder.importers.pytorch.sharded import is_sharded, local


class AtenCall(NamedTuple):
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[AtenCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_sharded, tree_leaves((args, kwargs)))):
            return NotImplemented  # DTensor goes first, and its calls on the local parts come back here
        result = func(*args, **(kwargs or {}))
        self.calls.append(AtenCall(func, args, kwargs or {}, result))
        return result


@functools.cache
def _core() -> Any:
    return core_aten_decompositions()


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    if op._can_decompose():
        return op.decompose  # type: ignore[no-any-return]
    return _core().get(op) or decomposition_table.get(op)


def on_fakes(mode: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with mode, enable_python_dispatcher(), torch.no_grad():
        return function(*args, **kwargs)


def record(mode: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[AtenCall], Any]:
    """The calls that `function` makes on fake tensors, and its result."""
    guards = mode.shape_env.guards if mode.shape_env else []
    count = len(guards)
    try:
        with mode, enable_python_dispatcher(), torch.no_grad(), _Recorder() as recorder:
            result = function(*args, **kwargs)
    except Exception as error:
        raise UnsupportedError(f"torch's decomposition fails: {str(error).partition(chr(10))[0]}") from error
    if result is NotImplemented:
        raise UnsupportedError("it has no converter, and torch does not decompose this call")
    if len(guards) > count:
        raise UnsupportedError(f"torch's decomposition holds only for sizes with {guards[count].expr}")
    return _needed(recorder.calls, result), result


def _needed(calls: list[AtenCall], result: Any) -> list[AtenCall]:
    """The calls without those that only probe, as DTensor's do for the shape of a whole result."""
    wanted, kept = {id(local(x)) for x in tree_leaves(result)}, []
    for call in reversed(calls):
        made = [x for x in tree_leaves(call.result) if isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat)]
        is_number = bool(made) and not isinstance(made[0], torch.Tensor) and call.op.namespace == "aten"
        if call.op._schema.is_mutable or is_number or any(id(x) in wanted for x in made):
            kept.append(call)
            wanted.update(map(id, tree_leaves((call.args, call.kwargs))))
    return kept[::-1]
