"""The process group that torch calls."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ge_builder._source import Source
from ge_builder.comm.calls import Caller
from ge_builder.comm.framework_communicator import FrameworkCommunicator
from ge_builder.comm.timeouts import Timeout
from ge_builder.error import InvalidValueError
from ge_builder.torch_backend._collectives import Collectives, Step
from ge_builder.torch_backend._memory import Buffer
from ge_builder.torch_backend._work import QUEUE, CollectiveWork, TransferWork

NAME = "ge"
"""The back end's name, for `init_process_group` and `new_group`."""

Tensors = list[torch.Tensor]

_LIBRARIES = frozenset(
    {"ge_builder", "torch", "torchmetrics", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
    | {"contextlib", "runpy", "threading"}
)
"""The packages whose lines are not the program's."""
_Base: Any = dist.ProcessGroup


class ProcessGroup(_Base):  # type: ignore[misc]
    """A group of ranks over `comm`. It holds `world`, and with that the job, until torch shuts it down."""

    def __init__(
        self, world: FrameworkCommunicator, comm: FrameworkCommunicator, store: Any, timeout: Timeout | None
    ) -> None:
        super().__init__(comm.rank, comm.size)
        self._world, self._comm, self._store, self._timeout = world, comm, store, timeout
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return NAME

    # torch keeps these on a group's back ends for each device, which a group written in Python lacks.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def shutdown(self) -> None:
        if sys.exception() is None:
            QUEUE.finish()
        self.abort()

    def abort(self) -> None:
        self._world.close()

    def barrier(self, opts: Any = None) -> CollectiveWork:
        return self._start("barrier", [], opts, lambda c: [c.barrier()])

    def broadcast(self, tensors: Tensors, opts: Any) -> CollectiveWork:
        return self._start("broadcast", tensors, opts, lambda c: [c.broadcast(_only(tensors), opts.rootRank)])

    def allreduce(self, tensors: Tensors, opts: Any = None) -> CollectiveWork:
        return self._start("all_reduce", tensors, opts, lambda c: [c.all_reduce(_only(tensors), _op(opts))])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> CollectiveWork:
        return self._start("all_reduce", tensors, opts, lambda c: [c.all_reduce(x, _op(opts)) for x in tensors])

    def reduce(self, tensors: Tensors, opts: Any) -> CollectiveWork:
        return self._start("reduce", tensors, opts, lambda c: [c.reduce(_only(tensors), opts.rootRank, _op(opts))])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> CollectiveWork:
        return self._start("all_gather", outputs[0], opts, lambda c: [c.all_gather(_only(outputs), _only(inputs))])

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> CollectiveWork:
        """`outputs[rank][i]` gets that rank's `inputs[i]`."""
        pairs = list(zip(zip(*outputs, strict=True), inputs, strict=True))
        results = [tensor for tensors in outputs for tensor in tensors]
        return self._start("all_gather", results, opts, lambda c: [c.all_gather(*pair) for pair in pairs])

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> CollectiveWork:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> CollectiveWork:
        pairs = zip(outputs, inputs, strict=True)
        return self._start("all_gather", outputs, opts, lambda c: [c.all_gather_single(*pair) for pair in pairs])

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> CollectiveWork:
        results = outputs[0] if outputs else []
        return self._start("gather", results, opts, lambda c: [c.gather(results, _only(inputs), opts.rootRank)])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> CollectiveWork:
        parts = inputs[0] if inputs else []
        return self._start("scatter", outputs, opts, lambda c: [c.scatter(_only(outputs), parts, opts.rootRank)])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> CollectiveWork:
        pair = _only(outputs), _only(inputs)
        return self._start("reduce_scatter", outputs, opts, lambda c: [c.reduce_scatter(*pair, _op(opts))])

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> CollectiveWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> CollectiveWork:
        pairs, op = zip(outputs, inputs, strict=True), _op(opts)
        return self._start("reduce_scatter", outputs, opts, lambda c: [c.reduce_scatter_single(*p, op) for p in pairs])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> CollectiveWork:
        return self._start("all_to_all", outputs, opts, lambda c: [c.all_to_all(outputs, inputs)])

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> CollectiveWork:
        arguments = output, tensor, output_rows, input_rows
        return self._start("all_to_all", [output], opts, lambda c: [c.all_to_all_single(*arguments)])

    # The names under which earlier releases of torch make these calls.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, dest: int, tag: int) -> TransferWork:
        return self._post("send", _only(tensors), dest, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> TransferWork:
        return self._post("receive", _only(tensors), source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> TransferWork:
        return self._post("receive", _only(tensors), None, tag)

    def _start(
        self, operator: str, results: Tensors, opts: Any, plan: Callable[[Collectives], list[Step]]
    ) -> CollectiveWork:
        caller = Caller(_program_line(), QUEUE.holds_up_program, self._timeout)
        steps = plan(Collectives(self._comm, operator, caller))

        def run() -> None:
            for step in steps:
                step()

        work = CollectiveWork(f"{operator} at {caller.source}", list(results), run)
        QUEUE.start(work, in_background=getattr(opts, "asyncOp", True))
        return work

    def _post(self, method: str, tensor: torch.Tensor, peer: int | None, tag: int) -> TransferWork:
        buffer, caller = Buffer(method, tensor), Caller(_program_line(), lambda: False, self._timeout)
        transfer = self._comm.post(method, buffer.array.reshape(buffer.shape), peer, tag, caller)
        finish = buffer.write_back if method == "receive" else lambda: None
        return TransferWork(f"{method} at {caller.source}", tensor, transfer, finish)


def _only(items: Sequence[Any]) -> Any:
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise InvalidValueError(f'the back end "{NAME}" takes one tensor for each process, not {len(items)}')
    return items[0]


def _op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _program_line() -> str:
    """The innermost line that is not in torch, Lightning or this package."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return str(Source(frame.f_code.co_filename, frame.f_lineno) if frame else Source("", 0))
