"""The executor's interface to `comm`: a communicator that also answers the requests of running graphs."""

from __future__ import annotations

from collections.abc import Iterable

from ge_builder._arrays import Array
from ge_builder.comm.communicator import NO_DATA, Communicator
from ge_builder.exchange.request import Request


class GraphCommunicator(Communicator):
    """A `Communicator` with the methods that the executor needs beyond the public collectives."""

    def group(self, name: str, ranks: Iterable[int]) -> GraphCommunicator:
        communicator = super().group(name, ranks)
        assert isinstance(communicator, GraphCommunicator)
        return communicator

    @property
    def waited_ns(self) -> int:
        """How long this process has waited for other ranks to reach its calls, in any group."""
        return self._endpoint.waited_ns

    def ranks_of(self, name: str) -> tuple[int, ...] | None:
        """The world ranks of the open group of this name, whether a graph or the program made it."""
        known = self._open_group(name)
        return known.ranks if known else None

    def answer(self, request: Request) -> Array | None:
        """Run a graph's request. The result is None for a send, and for a merged call that the others declined."""
        if request.repeat and request.data is not None and not (self._is_shut or self._lease.released):
            name, out = request.repeat
            call = self._group.ready.get(name) or self._prepare(request, name)
            if call.route.has_gaps:
                out.fill(0)
            self._endpoint.run(call, request.data.ravel(), out.ravel())
            return out
        key = (request.origin, request.parts, *request.options)
        result = self._call(request.method, request.data, request.options, None, request, key)
        return None if result is NO_DATA or request.method == "send" else result

    def abandon(self, reason: str, run: int) -> None:
        """Announce that this rank skips the rest of its run number `run`, from 1. The job goes on only if all do."""
        self._endpoint.abandon(reason, self._lease.earlier_runs + run)
