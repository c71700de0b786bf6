"""Publish this rank's state and read the other ranks', on this host and on the others."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING

from ge_builder.cluster import RankTable
from ge_builder.comm.rendezvous.local import LocalRendezvous
from ge_builder.comm.rendezvous.state import RankState
from ge_builder.comm.timeouts import connect_timeout, exec_timeout
from ge_builder.error import CommError, PeerLost
from ge_builder.exchange.signature import Signature

if TYPE_CHECKING:
    from ge_builder.comm.hosts.heartbeat import Heartbeat


class HealthMonitor:
    """Joins the local rendezvous and, in a job of several hosts, starts the heartbeat. It reads and writes both."""

    def __init__(self, table: RankTable, rank: int) -> None:
        self.connect_timeout, self.exec_timeout = connect_timeout(), exec_timeout()
        self.state = RankState.of_this_process(table, rank)
        self.rendezvous = LocalRendezvous(table, self.state)
        self.heartbeat: Heartbeat | None = None
        self._publishing = threading.RLock()
        if len(table.servers) > 1:
            try:
                from ge_builder.comm.hosts import heartbeat

                self.heartbeat = heartbeat.Heartbeat(table, self.rendezvous, self.connect_timeout)
            except BaseException as error:
                self.state.fault = [CommError.__name__, f"rank {rank} could not join: {error}"]
                self.leave()
                raise

    def states(self) -> dict[int, RankState]:
        local = self.rendezvous.states()
        return self.heartbeat.states() | local if self.heartbeat else local

    def exit_statuses(self) -> dict[int, str]:
        local = self.rendezvous.exit_statuses()
        return self.heartbeat.exit_statuses() | local if self.heartbeat else local

    def check_hosts(self, ranks: Collection[int]) -> None:
        if self.heartbeat:
            self.heartbeat.check(ranks)

    def remarks_on_hosts(self, ranks: Collection[int]) -> list[str]:
        return self.heartbeat.remarks(ranks) if self.heartbeat else []

    def announce_wait(self, name: str, members: Collection[int], call: Signature, index: int = 0) -> None:
        with self._publishing:
            self.state.waits_for = index
            self.state.waits_in, self.state.members, self.state.call = name, list(members), list(call)
        self.publish()

    def end_wait(self) -> None:
        self.state.waits_in, self.state.members, self.state.call = "", [], []
        self.publish()

    def announce_fault(self, name: str, members: Collection[int], call: Signature, error: BaseException) -> None:
        """Publish the error that ended a call, for the ranks that need this one to raise."""
        if not isinstance(error, CommError):
            place = f"in {call.operator} at {call.source}"
            error = PeerLost(f"rank {self.state.rank} is gone: it was stopped by {_summary(error)} {place}")
        elif isinstance(error, PeerLost):
            self.rendezvous.report_as_victim()
        self.state.fault = [type(error).__name__, str(error)]
        with contextlib.suppress(OSError):
            self.announce_wait(name, members, call)

    def announce_abandonment(self, reason: str, run: int) -> None:
        self.state.abandoned, self.state.abandoned_for = run, reason
        with contextlib.suppress(OSError):  # then the others learn of it from this rank's next call
            self.publish()

    def leave(self, exiting: bool = False) -> None:
        error = sys.exception() or (getattr(sys, "last_value", None) if exiting else None)
        if error is not None and not isinstance(error, SystemExit):
            self.state.left = f"raised {_summary(error)}"
        else:
            self.state.left = "exited" if exiting or error else "finalised, or closed its communicator"
        with contextlib.suppress(OSError):
            self.publish()
        if self.heartbeat:
            self.heartbeat.stop(failed=bool(self.state.fault or error))
        self.rendezvous.leave()

    def publish(self) -> None:
        with self._publishing:
            if self.heartbeat:
                self.heartbeat.post(self.state)
            self.rendezvous.publish()


def _summary(error: BaseException) -> str:
    text = str(error).partition("\n")[0][:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
