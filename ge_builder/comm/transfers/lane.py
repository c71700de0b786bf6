"""The background transfers between this rank and one other.

The two ends meet in rounds, on a transport of their own. In a round each tells the other which transfers it has posted
since the last one. Both pair sends with receives by the same rule, and then move the data of each new pair. An end
comes to rounds for as long as it has a transfer open, so no lane waits for another, or for a collective.
"""

from __future__ import annotations

import json
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ge_builder._arrays import Array
from ge_builder.comm.health.monitor import HealthMonitor
from ge_builder.comm.shm.channel import Channel, DigestMismatch
from ge_builder.comm.shm.collectives import LocalCollectives
from ge_builder.comm.timeouts import SLICE, Pending, Waiter
from ge_builder.comm.transfers.transfer import Transfer
from ge_builder.exchange.matching import find_transfer_mismatch
from ge_builder.exchange.routes import route
from ge_builder.exchange.signature import Signature

if TYPE_CHECKING:
    from ge_builder.cluster import RankTable
    from ge_builder.comm.hosts.hierarchy import Hierarchy

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02
"""Seconds between rounds in which neither end has anything new."""


class _Lanes(Protocol):
    """What a lane needs of the `Transfers` that it belongs to."""

    changed: threading.Condition

    def listens_to(self, peer: int) -> bool: ...
    def claim(self, peer: int, send: Signature) -> None: ...
    def check_open(self) -> None: ...


class _Offer(NamedTuple):
    rank: int
    call: Signature
    transfer: Transfer | None
    """None if the offer is the other end's."""


class _LocalTransport:
    """Shared memory, behind the two methods of a `Hierarchy`."""

    def __init__(self, monitor: HealthMonitor, waiter: Waiter, name: str, members: tuple[int, ...]) -> None:
        channel, self._rank = Channel(monitor.rendezvous, name, members, waiter), monitor.state.rank
        self.share = channel.share
        self._directions = {order: LocalCollectives(channel, order, self._rank) for order in (members, members[::-1])}

    def run(self, order: tuple[int, ...], calls: Sequence[Signature], data: Array, out: Array) -> None:
        end = order.index(self._rank)
        self._directions[order].algorithm(calls[end], route(calls[end], end, 2), data.dtype)(data, out)

    def disown(self) -> None:
        pass


class Lane:
    """A thread that serves one peer. Its waits end only with the job: whoever waits for a transfer keeps the watch."""

    def __init__(self, owner: _Lanes, table: RankTable, monitor: HealthMonitor, peer: int) -> None:
        self._owner, self._table, self._monitor = owner, table, monitor
        self._rank, self.peer = monitor.state.rank, peer
        self._members = tuple(sorted((self._rank, peer)))
        self._name = "lane {} {}".format(*self._members)
        self.waited_ns = 0
        self.posted: list[Transfer] = []
        """The transfers that the peer has not been told of."""
        self.failure: BaseException | None = None
        self._open: set[Transfer] = set()
        self._unpaired: dict[tuple[object, ...], deque[_Offer]] = defaultdict(deque)
        """By sender, group and tag. A queue holds sends or receives, never both."""
        self.transport: _LocalTransport | Hierarchy | None = None
        monitor.state.entered[self._name] = 1
        monitor.publish()
        self.thread = threading.Thread(target=self._work, name=f"ge_builder {self._name}", daemon=True)
        self.thread.start()

    def poll(self, pending: Pending, since: float) -> None:
        self._owner.check_open()

    def _work(self) -> None:
        try:
            self.transport = self._connect()
            pause = 0.0
            while True:
                had_news = self._meet(self._next_offers(pause))
                pause = 0.0 if had_news else min(max(2 * pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        except DigestMismatch:
            return  # the peer has left in the middle of a round; a wait for a transfer finds out why
        except Exception as error:
            with self._owner.changed:
                self.failure = error
                for transfer in (*self._open, *self.posted):
                    transfer.finish(error)

    def _connect(self) -> _LocalTransport | Hierarchy:
        rendezvous, heartbeat = self._monitor.rendezvous, self._monitor.heartbeat
        if heartbeat is None or self.peer in rendezvous.local_ranks:
            return _LocalTransport(self._monitor, self, self._name, self._members)
        from ge_builder.comm.hosts import hierarchy

        return hierarchy.Hierarchy(self._table, rendezvous, heartbeat, self, self._name, self._members)

    def _next_offers(self, pause: float) -> list[Transfer]:
        """Wait until this end has reason to come to a round."""
        with self._owner.changed:
            if pause and not self.posted:
                self._owner.changed.wait(pause)
            while not (self.posted or self._open or self._owner.listens_to(self.peer)):
                self._owner.check_open()
                self._owner.changed.wait(10 * SLICE)
            self._owner.check_open()
            if not self.posted:
                for offers in self._unpaired.values():
                    if offers[0].transfer is None and offers[0].call.method == "send":
                        self._owner.claim(self.peer, offers[0].call)
            posted, self.posted = self.posted, []
            self._open.update(posted)
            return posted

    def _meet(self, posted: list[Transfer]) -> bool:
        """One round. False if neither end had anything new."""
        assert self.transport is not None
        mine = [_Offer(self._rank, transfer.signature, transfer) for transfer in posted]
        messages = self.transport.share(json.dumps([offer.call for offer in mine]).encode())
        news = json.loads(messages[self._members.index(self.peer)])
        theirs = [_Offer(self.peer, Signature.from_json(call), None) for call in news]
        for offer in mine + theirs if self._rank < self.peer else theirs + mine:
            key = (offer.rank == self._rank) == (offer.call.method == "send"), offer.call.group, offer.call.tag
            waiting = self._unpaired[key]
            if waiting and waiting[0].rank != offer.rank:
                self._move(*sorted((waiting.popleft(), offer), key=lambda end: end.call.method != "send"))
            else:
                waiting.append(offer)
            if not waiting:
                del self._unpaired[key]
        return bool(mine or theirs)

    def _move(self, send: _Offer, receive: _Offer) -> None:
        transfer = send.transfer or receive.transfer
        assert transfer is not None and self.transport is not None
        fault = find_transfer_mismatch(send.call, send.rank, receive.call, receive.rank)
        if fault is None:
            array = transfer.array
            data, out = (array, array[:0]) if send.transfer else (array[:0], array)
            self.transport.run((send.rank, receive.rank), (send.call, receive.call), data, out)
        self._open.remove(transfer)
        transfer.finish(fault)
