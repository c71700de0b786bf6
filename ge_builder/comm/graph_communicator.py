"""The executor's interface to `comm`: a communicator that also answers the requests of running graphs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable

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
        key = (request.origin, request.parts, *request.options.items())
        result = self._call(request.method, request.data, key, None, request)
        return None if result is NO_DATA or request.method == "send" else result

    def bind(self, request: Request, out: Array) -> Callable[[], None]:
        """A function that runs `request` into `out`, for a call that is repeated with new elements in the same data.

        `out` is contiguous, has the result's shape and dtype, and does not overlap the data.
        """
        data, ready, lease, endpoint = request.data, self._group.ready, self._lease, self._endpoint
        assert data is not None
        key = sys.intern(repr((request.method, request.origin, request.options, data.dtype, data.shape)))

        def run() -> None:
            if self._is_shut or lease.released:
                raise self._closed_error(request.method)
            call = ready.get(key) or self._prepare(request, key)
            if call.route.has_gaps:
                out.fill(0)
            endpoint.run(call, data, out)

        return run

    def abandon(self, reason: str, run: int) -> None:
        """Announce that this rank skips the rest of its run number `run`, from 1. The job goes on only if all do."""
        self._endpoint.abandon(reason, self._lease.earlier_runs + run)
