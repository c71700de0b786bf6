"""What a rank does between the slices of a long wait: find out whether the wait can still end."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ge_builder.comm.notes import Note, different_tables, double_claim, signature_from
from ge_builder.error import CommError, CommTimeout, Deadlock, PeerLost
from ge_builder.exchange.signature import TRANSFERS, Signature
from ge_builder.exchange.waits import Wait, deadlock, describe_waits, reaches_cycle
from ge_builder.exchange.wording import name_ranks

if TYPE_CHECKING:
    from ge_builder.comm.presence import Presence

Pending = Callable[[], Collection[int]]
"""Gives the ranks whose data the wait still lacks."""

_REPORT_EVERY = 10.0
_SETTLE = 0.7
"""Seconds between seeing a cycle, or the end of a rank that had done its part, and acting on it."""
_STRAYS_AFTER = 5.0


class Watch:
    """Watches over one call among `members`, a set of ranks that notes call `name`."""

    def __init__(self, presence: Presence, name: str, members: Collection[int], call: Signature) -> None:
        self._presence, self._name, self._call = presence, name, call
        self._me = presence.note.rank
        self._index = presence.note.entered[name]
        self._peers = [rank for rank in members if rank != self._me]
        self._first_seen: dict[object, float] = {}
        self._began = self._since = self._last_look = time.monotonic()
        self._reports = 0
        presence.announce_wait(name, members, call)

    def look(self, pending: Pending, since: float) -> None:
        """Raise if the wait that began at `since` can't end, or is overdue."""
        now = time.monotonic()
        if since != self._began:
            self._began, self._since, self._reports = since, since, 0
        elif now - self._last_look > 5:  # this process was stopped itself, which is no fault of the others
            self._since += now - self._last_look
        self._last_look = now
        statuses = self._presence.exit_statuses()
        notes = self._presence.notes()
        # Asked after the notes were read, so that a rank which delivered and then ended is not among them.
        lacking = pending()
        if lacking:
            self._presence.check_hosts(self._peers)
            self._check_peers(notes, statuses, lacking)
            waits = _waits(notes)
            if self._me in waits and reaches_cycle(waits, self._me) and self._has_settled("cycle"):
                raise Deadlock("\n".join([str(deadlock(waits)), *_different_lists(notes, waits)]))
            self._check_time(notes, waits, lacking, now - self._since)

    def _check_peers(self, notes: dict[int, Note], statuses: dict[int, str], lacking: Collection[int]) -> None:
        needed = [notes[rank] for rank in self._peers if rank in notes]
        needed = [note for note in needed if not note.has_finished(self._name, self._index)]
        for note in needed:
            if note.fault:
                raise note.fault_as_error()
        gone = {rank: f"rank {rank} {_ending(statuses[rank])} before it joined" for rank in statuses.keys() - notes}
        for note in needed:
            if note.left or (note.vanished and (note.rank in lacking or self._has_settled(note.rank))):
                how = note.left or _ending(statuses.get(note.rank, ""))
                gone[note.rank] = f"rank {note.rank} ({note.process}) {how}"
        if lost := [rank for rank in self._peers if rank in gone]:
            causes = "; ".join(gone[rank] for rank in lost[:4])
            raise PeerLost(f"{_are(lost)} gone: {causes}. {self._sentence()}")
        for note in needed:
            if note.abandoned > self._presence.note.abandoned:
                raise abandoned(note.rank, note.abandoned_for)

    def _check_time(
        self, notes: dict[int, Note], waits: dict[int, Wait], lacking: Collection[int], waited: float
    ) -> None:
        presence = self._presence
        unborn = [rank for rank in self._peers if rank not in notes]
        if unborn:
            self._check_newcomers(notes, unborn, waited)
        overdue = waited >= (timeout := presence.connect_timeout if unborn else presence.exec_timeout).seconds
        if not overdue and waited < (self._reports + 1) * _REPORT_EVERY:
            return
        absent = [
            rank for rank in self._peers if rank in notes and not notes[rank].has_entered(self._name, self._index)
        ]
        late = [rank for rank in absent if rank in lacking or rank not in presence.seat.local_ranks]
        missing = unborn or late or list(lacking)
        text = f"rank {self._me} has waited {waited:.1f} s for {name_ranks(missing)} in {self._place()} ({timeout})"
        remarks = self._remarks(notes, missing, unborn)
        if overdue:
            others = {rank: wait for rank, wait in waits.items() if rank != self._me}
            chain = [describe_waits(others)] if others.keys() & set(missing) else []
            raise CommTimeout("\n".join([text, *(f"  {remark}" for remark in remarks), *chain]))
        self._reports = int(waited // _REPORT_EVERY)
        with contextlib.suppress(OSError, ValueError):
            print("; ".join([f"ge_builder: {text}", *remarks]), file=sys.stderr, flush=True)

    def _check_newcomers(self, notes: dict[int, Note], unborn: list[int], waited: float) -> None:
        """A rank that has not come may have been started with the wrong rank or the wrong table."""
        seat = self._presence.seat
        if (claim := seat.second_claim()) and claim.rank in notes:
            raise double_claim(notes[claim.rank], claim)
        for _, stray in seat.strays() if waited > 1 else ():
            # It could be of another job, whose other ranks are late too, so only a sibling counts, and not at once.
            if stray.rank in unborn and stray.fingerprint != seat.note.fingerprint and stray.parent == seat.note.parent:
                error = different_tables(seat.note, stray)
                if stray.fault[1:] == [str(error)] or (not stray.left and self._has_settled("stray", _STRAYS_AFTER)):
                    raise error

    def _remarks(self, notes: dict[int, Note], missing: list[int], unborn: list[int]) -> list[str]:
        seat = self._presence.seat
        if self._me not in notes:
            return [
                f"{seat.folder} was removed, so the ranks can't see each other; "
                "point TMPDIR, or GE_BUILDER_JOB_DIR if you set it, at a folder that nothing cleans"
            ]
        remarks = [f"{name_ranks(unborn)} never joined the job"] if unborn else []
        remarks += [
            f"a rank {stray.rank} ({stray.process}) waits with a different rank table, {stray.table}; "
            f"this rank read {seat.note.table}"
            for _, stray in seat.strays()
            if stray.rank in unborn and not stray.left
        ]
        if stopped := [rank for rank in missing if rank in seat.local_ranks and _is_stopped(notes.get(rank))]:
            remarks.append(f"{_are(stopped)} stopped")
        return remarks + self._presence.remarks_on_hosts(self._peers)

    def _has_settled(self, event: object, seconds: float = _SETTLE) -> bool:
        return self._last_look - self._first_seen.setdefault(event, self._last_look) >= seconds

    def _place(self) -> str:
        return f'{self._call.operator} of group "{self._call.group}" at {self._call.source}'

    def _sentence(self) -> str:
        return f"Rank {self._me} was waiting in {self._place()}"


def abandoned(rank: int, reason: str) -> CommError:
    return PeerLost(f"rank {rank} gave up a run that the others went on with: {reason}")


def _waits(notes: dict[int, Note]) -> dict[int, Wait]:
    """No call ends before all of its ranks have begun it, so a cycle here is real even if the notes are old."""
    waits = {}
    for rank, note in notes.items():
        if note.waits_in and not note.vanished:
            index = note.entered[note.waits_in]
            behind = (p for p in note.members if p not in notes or not notes[p].has_entered(note.waits_in, index))
            if awaited := tuple(behind):
                waits[rank] = Wait(signature_from(note.call), awaited)
    return waits


def _different_lists(notes: dict[int, Note], waits: dict[int, Wait]) -> list[str]:
    """Ranks that wait for each other in groups of one name have not given it the same members."""
    groups = {rank: wait.call.group for rank, wait in waits.items() if wait.call.method not in TRANSFERS}
    for rank, group in sorted(groups.items()):
        for peer in waits[rank].awaited:
            if groups.get(peer) == group and notes[peer].members != notes[rank].members:
                sides = " and ".join(f"{name_ranks(notes[end].members)} on rank {end}" for end in (rank, peer))
                return [f'Group "{group}" holds {sides}; give it the same list of ranks everywhere.']
    return []


def _are(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"


def _ending(status: str) -> str:
    if not status:
        return "was killed, or crashed"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-int(status)).name}"
    return f"exited with status {status}"


def _is_stopped(note: Note | None) -> bool:
    try:
        return note is not None and Path(f"/proc/{note.pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt"
    except OSError:
        return False
