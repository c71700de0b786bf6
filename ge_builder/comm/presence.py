"""A rank as the others see it, and the others as it sees them, on this host and beyond."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from ge_builder.cluster import RankTable
from ge_builder.comm.notes import Note
from ge_builder.comm.seat import Seat
from ge_builder.comm.timeouts import connect_timeout, exec_timeout
from ge_builder.error import CommError, PeerLost
from ge_builder.exchange.signature import Signature

if TYPE_CHECKING:
    from ge_builder.comm.hosts.courier import Courier


class Presence:
    def __init__(self, table: RankTable, rank: int) -> None:
        self.connect_timeout, self.exec_timeout = connect_timeout(), exec_timeout()
        self.note = Note.of_this_process(table, rank)
        self.seat = Seat(table, self.note)
        self.courier: Courier | None = None
        if len(table.servers) > 1:
            try:
                from ge_builder.comm.hosts import courier

                self.courier = courier.Courier(table, self.seat, self.connect_timeout)
            except BaseException as error:
                self.note.fault = [CommError.__name__, f"rank {rank} could not join: {error}"]
                self.leave()
                raise

    def notes(self) -> dict[int, Note]:
        local = self.seat.notes()
        return self.courier.notes() | local if self.courier else local

    def exit_statuses(self) -> dict[int, str]:
        local = self.seat.exit_statuses()
        return self.courier.exit_statuses() | local if self.courier else local

    def check_hosts(self, ranks: Collection[int]) -> None:
        if self.courier:
            self.courier.check(ranks)

    def remarks_on_hosts(self, ranks: Collection[int]) -> list[str]:
        return self.courier.remarks(ranks) if self.courier else []

    def announce_wait(self, name: str, members: Collection[int], call: Signature) -> None:
        self.note.waits_in, self.note.members, self.note.call = name, list(members), list(call)
        self._publish()

    def end_wait(self) -> None:
        self.note.waits_in, self.note.members, self.note.call = "", [], []
        self._publish()

    def announce_fault(self, name: str, members: Collection[int], call: Signature, error: BaseException) -> None:
        if not isinstance(error, CommError):
            place = f"in {call.operator} at {call.source}"
            error = PeerLost(f"rank {self.note.rank} is gone: it was stopped by {_summary(error)} {place}")
        elif isinstance(error, PeerLost):
            self.seat.report_as_victim()
        self.note.fault = [type(error).__name__, str(error)]
        with contextlib.suppress(OSError):
            self.announce_wait(name, members, call)

    def announce_abandonment(self, reason: str, run: int) -> None:
        self.note.abandoned, self.note.abandoned_for = run, reason
        self._publish()

    def leave(self, exiting: bool = False) -> None:
        error = sys.exception() or (getattr(sys, "last_value", None) if exiting else None)
        if error is not None and not isinstance(error, SystemExit):
            self.note.left = f"raised {_summary(error)}"
        else:
            self.note.left = "exited" if exiting or error else "finalised, or closed its communicator"
        with contextlib.suppress(OSError):
            self._publish()
        if self.courier:
            self.courier.stop(failed=bool(self.note.fault or error))
        self.seat.leave()

    def _publish(self) -> None:
        self.seat.publish()
        if self.courier:
            self.courier.post(self.note)


def _summary(error: BaseException) -> str:
    text = str(error).partition("\n")[0][:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
