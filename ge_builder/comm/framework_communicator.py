"""A framework's interface to `comm`: calls on the framework's own memory, and transfers that do not block."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.calls import Caller, PreparedCall
from ge_builder.comm.communicator import Communicator
from ge_builder.error import CommError, InvalidValueError
from ge_builder.exchange.request import Origin, Request

if TYPE_CHECKING:
    from ge_builder.comm.transfers.transfer import Transfer


class FrameworkCommunicator(Communicator):
    """A `Communicator` with the methods that a back end of `torch.distributed` needs beyond the public collectives."""

    def group(self, name: str, ranks: Iterable[int]) -> FrameworkCommunicator:
        communicator = super().group(name, ranks)
        assert isinstance(communicator, FrameworkCommunicator)
        return communicator

    def prepare(
        self,
        method: str,
        operator: str,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        in_pieces: bool = False,
        **options: Any,
    ) -> PreparedCall:
        """Validate a call of `method` on data of this type. Messages name it `operator`. Options are hashable.

        With `in_pieces` on all ranks, the data and the result need only be sliced like flat arrays, block by block.
        """
        if self._closed:
            raise CommError(f'{operator}: group "{self.name}" is closed')
        if self._endpoint.refusal:
            raise self._endpoint.refusal()
        key = (method, operator, dtype, shape, in_pieces, *options.values())
        if call := self._group.ready.get(key):
            return call
        data = None if method == "barrier" else np.broadcast_to(np.empty((), dtype), shape)
        call = self._prepare(Request(method, self.name, Origin(operator, ""), data, options), key)
        call.is_in_pieces = in_pieces and self.size > 1
        return call

    def run(self, call: PreparedCall, data: Any, out: Any, caller: Caller) -> None:
        """Fill `out` where the call's route says, and nowhere else. Both are flat, and empty if unused."""
        call.caller = caller
        if not call.is_in_pieces and call.signature.method != "barrier":
            data = data.reshape(call.signature.shape)
            out = out.reshape(call.shape) if out.size == math.prod(call.shape) else out
        self._endpoint.run(call, data, out)

    def post(self, method: str, array: Array, peer: int | None, tag: int, caller: Caller) -> Transfer:
        """Start a "send" or a "receive" of a contiguous array. A receive from the peer None takes any rank's send."""
        if self.size == 1:
            raise InvalidValueError(f'{method}: group "{self.name}" has no other rank')
        from ge_builder.comm.connection import Connection

        def prepare(peer: int) -> PreparedCall:
            end: dict[str, Any] = {"dest" if method == "send" else "source": peer}
            return self.prepare(method, method, array.dtype, array.shape, **end, tag=tag)

        peers = [peer] if peer is not None else [other for other in range(self.size) if other != self.rank]
        calls = {self.ranks[peer]: prepare(peer) for peer in peers}
        assert isinstance(self._endpoint, Connection)
        return self._endpoint.transfers.post(calls, array.reshape(-1), caller)
