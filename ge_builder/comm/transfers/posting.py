"""The sends and receives that a rank has posted, each assigned to the lane of its peer."""

from __future__ import annotations

import threading
from collections.abc import Collection

from ge_builder._arrays import Array
from ge_builder.comm.calls import Caller, PreparedCall
from ge_builder.comm.timeouts import SLICE
from ge_builder.comm.transfers.lane import Lane
from ge_builder.comm.transfers.transfer import Owner, Transfer
from ge_builder.exchange.signature import Signature


class Transfers:
    """A rank's lanes, and its receives that have no peer yet."""

    def __init__(self, connection: Owner) -> None:
        self._connection = connection
        self.changed = threading.Condition()
        """Guards what the lanes share with the program's threads."""
        self._lanes: dict[int, Lane] = {}
        self._from_any: list[Transfer] = []

    def post(self, calls: dict[int, PreparedCall], array: Array, caller: Caller) -> Transfer:
        connection, transfer = self._connection, Transfer(self._connection, calls, array, caller)
        with self.changed:
            for peer in calls.keys() - self._lanes.keys():
                self._lanes[peer] = Lane(self, connection.table, connection.monitor, peer)
            if len(calls) == 1:
                self._assign(transfer, *calls)
            else:
                self._count(transfer, f"any rank to {connection.rank}")
                self._from_any.append(transfer)
            self.changed.notify_all()
        return transfer

    def listens_to(self, peer: int) -> bool:
        return any(peer in transfer.calls for transfer in self._from_any)

    def claim(self, peer: int, send: Signature) -> None:
        """Make the first receive from any rank that fits this send a receive from `peer`."""
        for transfer in self._from_any:
            if peer in transfer.calls and (transfer.signature.group, transfer.signature.tag) == (send.group, send.tag):
                self._from_any.remove(transfer)
                self._assign(transfer, peer)
                self._connection.monitor.publish()
                return

    def check_open(self) -> None:
        if refusal := self._connection.refusal:
            raise refusal()

    def close(self) -> None:
        """Wait for the lanes to see that the connection is closed."""
        with self.changed:
            self.changed.notify_all()
        for lane in self._lanes.values():
            lane.thread.join(10 * SLICE)

    def disown(self) -> None:
        for lane in self._lanes.values():
            if lane.transport:
                lane.transport.disown()

    def _assign(self, transfer: Transfer, peer: int) -> None:
        call, lane = transfer.calls[peer], self._lanes[peer]
        self._count(transfer, _name(call.order, call.signature))
        transfer.calls = {peer: call}
        if lane.failure:
            transfer.finish(lane.failure)
        else:
            lane.posted.append(transfer)

    def _count(self, transfer: Transfer, name: str) -> None:
        entered = self._connection.monitor.state.entered
        entered[name] = entered.get(name, 0) + 1
        transfer.name, transfer.index = name, entered[name]


def _name(ends: Collection[int], call: Signature) -> str:
    return f"{' to '.join(map(str, ends))} in {call.group} tag {call.tag}"
