"""One posted send or receive, and the wait for it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection
from typing import Protocol

from ge_builder._arrays import Array
from ge_builder.cluster import RankTable
from ge_builder.comm.calls import Caller, PreparedCall
from ge_builder.comm.health.monitor import HealthMonitor
from ge_builder.comm.health.watchdog import Watchdog
from ge_builder.comm.rendezvous.state import RankState
from ge_builder.comm.timeouts import SLICE
from ge_builder.error import CollectiveMismatch, CommError
from ge_builder.exchange.signature import Signature


class Owner(Protocol):
    """What transfers need of the rank's connection."""

    rank: int
    table: RankTable
    monitor: HealthMonitor
    refusal: Callable[[], CommError] | None

    def fail(self, name: str, members: Collection[int], call: Signature, error: BaseException) -> None: ...


class Transfer:
    """One end of a transfer. It is complete when the other end has been posted too, and the data has moved."""

    def __init__(self, connection: Owner, calls: dict[int, PreparedCall], array: Array, caller: Caller) -> None:
        self._connection, self._caller = connection, caller
        self.calls = calls
        """For each world rank that may be the other end, the call with that rank."""
        self.array = array
        self.name, self.index = "", 0
        """What states call the transfers with these ends, group and tag, and which of them this is, from 1."""
        self.error: BaseException | None = None
        self._done = threading.Event()
        self._since = time.monotonic()
        self._watchdog: Watchdog | None = None
        self._watched: tuple[int, ...] = ()
        self._is_awaited = False

    @property
    def signature(self) -> Signature:
        call = next(iter(self.calls.values())).signature
        operator = call.operator if len(self.calls) == 1 else "receive from any rank"
        return call._replace(operator=operator, source=self._caller.source)

    def finish(self, error: BaseException | None) -> None:
        if not self._done.is_set():
            self.error = error
            self._done.set()

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether the transfer ended within this time. `error` then says how. With 0 the rank counts as running."""
        start = time.monotonic()
        if seconds:
            self._since, self._is_awaited = start, True
        try:
            while not self._done.wait(min(SLICE, max(0, start + seconds - time.monotonic()))):
                if time.monotonic() - self._since >= SLICE / 2:
                    self._watch()
                if time.monotonic() >= start + seconds:
                    break
        except BaseException as error:
            self.finish(error)
            self._fail(error)
            if not isinstance(error, Exception):
                raise
        else:
            if self.error and not isinstance(self.error, CollectiveMismatch):
                self._fail(self.error)
        self._is_awaited = False
        if self._watchdog and not self._connection.refusal:
            self._watchdog.announce()
        return self._done.is_set()

    def _watch(self) -> None:
        connection = self._connection
        if connection.refusal:
            raise connection.refusal()
        peers = tuple(self.calls)
        if self._watchdog is None or peers != self._watched:
            # No one rank is awaited by a receive from any, so that is no part of a cycle.
            caller = self._caller._replace(is_blocked=lambda: self._is_awaited and len(peers) == 1)
            members = (connection.rank, *peers)
            self._watchdog = _TransferWatchdog(
                connection.monitor, self.name, members, self.signature, caller, self.index
            )
            self._watched = peers
        self._watchdog.poll(lambda: () if self._done.is_set() else peers, self._since)

    def _fail(self, error: BaseException) -> None:
        self._connection.fail(self.name, (self._connection.rank, *self.calls), self.signature, error)


class _TransferWatchdog(Watchdog):
    def _needed(self, states: dict[int, RankState]) -> list[RankState]:
        """A peer that has posted its end may still fail to complete it, and a receive from any needs just one peer."""
        gone = [states[rank] for rank in self._peers if rank in states and _has_ended(states[rank])]
        return gone if len(gone) == len(self._peers) and self._has_settled("gone") else []


def _has_ended(state: RankState) -> bool:
    return bool(state.fault or state.left or state.vanished)
