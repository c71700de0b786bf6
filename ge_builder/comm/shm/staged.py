"""Small collectives in one step: each rank stages all its data in shared memory, and makes its result from there.

Their cost is the number of NumPy calls, so every view is made once, in the shape of the data or of the result. As
nothing is read from the data after the step, it may have any strides, and may overlap the result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ge_builder._arrays import Array
from ge_builder.comm.shm.channel import SLOT, Algorithm, Channel
from ge_builder.exchange.reduction import reducer
from ge_builder.exchange.routes import Route
from ge_builder.exchange.signature import Signature

MOST_BYTES = 32 * 1024
"""Above this, staging the rank's own block too, and doing all the additions on every rank, costs more than it saves."""
_MOST_GATHERED = SLOT // 4

_Finish = Callable[[Array], object]
"""Fills the result from one turn's slots."""


class StagedCollectives:
    """Makes the one-step algorithms for the rank at position `me` of a group that has the ranks of `channel`."""

    def __init__(self, channel: Channel, me: int) -> None:
        self._channel, self._me = channel, me
        self._scratch = np.empty(MOST_BYTES, np.uint8)

    def algorithm(self, call: Signature, route: Route, dtype: np.dtype[Any]) -> Algorithm | None:
        """The algorithm for this call, or None if the call is too large or of another kind."""
        step, size = self._channel.step, (call.count or 0) * dtype.itemsize
        if call.method == "barrier":
            return lambda data, out: step()
        if call.method == "all_gather" and size <= _MOST_GATHERED:
            bind = self._gather
        elif call.method in ("all_reduce", "reduce_scatter") and size <= MOST_BYTES:
            bind = self._reduce
        elif call.method == "all_to_all" and size <= MOST_BYTES:
            bind = self._transpose
        else:
            return None
        channel, turns = self._channel, []
        for turn in (0, 1):
            # A gather's blocks lie end to end, as in its result. Otherwise no two ranks write to one cache line.
            rows = channel.rows(turn, dtype, call.count or 0, packed=call.method == "all_gather")
            turns.append((rows[self._me].reshape(call.shape or ()), bind(call, route, rows)))

        def run(data: Array, out: Array) -> None:
            own, finish = turns[channel.turn]
            own[...] = data
            step()
            finish(out)

        return run

    def _gather(self, call: Signature, route: Route, rows: Array) -> _Finish:
        joined = rows.reshape(route.shape)

        def finish(out: Array) -> None:
            out[...] = joined

        return finish

    def _reduce(self, call: Signature, route: Route, rows: Array) -> _Finish:
        parts = [row[slice(*route.sends[self._me])].reshape(route.shape) for row in rows]
        return reducer(parts, call.reduction, self._scratch.view(rows.dtype)[: parts[0].size].reshape(route.shape))

    def _transpose(self, call: Signature, route: Route, rows: Array) -> _Finish:
        blocks = rows[:, slice(*route.sends[self._me])]
        shape = blocks.shape

        def finish(out: Array) -> None:
            out.reshape(shape)[...] = blocks

        return finish
