"""A rank's place among the ranks of its host. Taking it waits for nobody."""

from __future__ import annotations

import array
import atexit
import contextlib
import hashlib
import os
import select
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from ge_builder.cluster import RankTable
from ge_builder.comm.notes import Note, different_tables, double_claim
from ge_builder.comm.rooms import Room, exclusively, job_folder, private_root
from ge_builder.comm.timeouts import SLICE
from ge_builder.error import CommTimeout

_KEPT_FOR = 30.0
"""Seconds for which an empty room is kept for ranks that were still starting when the others ended."""
_CLAIM = "claim"


class Seat:
    def __init__(self, table: RankTable, note: Note) -> None:
        self.note = note
        self.local_ranks = frozenset(rank.rank_id for rank in table.ranks_on(note.server))
        self._job = job_folder()
        self._root = private_root()
        self._received: dict[str, int] = {}
        job = "" if self._job else table.fingerprint if table.path is None else note.table
        host = note.server if len(table.servers) > 1 else ""
        with exclusively(self._root):
            self._enter(self._choose_room(hashlib.sha256(repr((job, host)).encode()).hexdigest()[:12]))

    def _choose_room(self, key: str) -> Room:
        """The earliest meeting of this job that this rank has not been to."""
        rooms, deserted = Room.all_in(self._root), []
        for room in (room for room in rooms if room.key == key):
            notes = room.notes()
            holder = notes.get(self.note.rank)
            if not room.is_held():
                if holder is None and _overlaps_this_process(notes):
                    deserted.append(room)
                else:
                    room.remove()
            elif holder is None:
                return room
            elif not (holder.left or holder.vanished):
                room.write(_CLAIM, self.note)
                raise double_claim(holder, self.note)
        for room in rooms:
            if room.key != key and not room.is_held() and not _is_recent(room.notes()):
                room.remove()
        return deserted[0] if deserted else Room.make(self._root, key, rooms[-1].number + 1 if rooms else 0)

    def _enter(self, room: Room) -> None:
        self._room = room
        for other in room.notes().values():
            if other.fingerprint != self.note.fingerprint:
                error = different_tables(other, self.note)
                self.note.fault, self.note.left = [type(error).__name__, str(error)], "could not join"
                self.publish()
                raise error
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket_path(self.note.rank).unlink(missing_ok=True)
        with self._address(self.note.rank) as address:
            self._socket.bind(address)
        room.hold(self.note.rank)
        self.publish()

    @property
    def folder(self) -> Path:
        return self._room.path

    def publish(self) -> None:
        self._room.write(self.note.rank, self.note)

    def notes(self) -> dict[int, Note]:
        return self._room.notes()

    def second_claim(self) -> Note | None:
        """The note of a process that was turned away because its rank was taken."""
        return self._room.read(_CLAIM)

    def exit_statuses(self) -> dict[int, str]:
        """What the launcher says of the ranks whose processes have ended."""
        statuses = {}
        for path in self._job.glob("exited.[0-9]*") if self._job else ():
            with contextlib.suppress(OSError, ValueError):
                statuses[int(path.suffix[1:])] = path.read_text().strip()
        return statuses

    def report_as_victim(self) -> None:
        """Tell the launcher that this rank fails because another one did."""
        if self._job:
            with contextlib.suppress(OSError):
                (self._job / f"victim.{self.note.rank}").touch()

    def strays(self) -> Iterator[tuple[Room, Note]]:
        """Living ranks that wait for this one's number in the rooms of other table files."""
        for room in [] if self._job else Room.all_in(self._root):
            if room.key != self._room.key and self.note.rank not in (notes := room.notes()):
                for note in notes.values():
                    if note.rank in self.local_ranks and self.note.rank in note.members and not note.vanished:
                        yield room, note

    def move_to(self, rank: int) -> None:
        """Go over to the room of `rank`, if that waits for this one with a copy of the same table."""
        with exclusively(self._root):
            for room, note in self.strays():
                if (note.rank, note.fingerprint) == (rank, self.note.fingerprint) and not note.left:
                    old = self._room
                    self.close_socket()
                    self._socket_path(self.note.rank).unlink(missing_ok=True)
                    (old.path / f"{self.note.rank}.note").unlink(missing_ok=True)
                    old.release()
                    if not old.is_held():
                        old.remove()
                    self._enter(room)
                    return

    def hand_over(self, rank: int, name: str, descriptor: int) -> bool:
        """Queue a descriptor at the socket of `rank`. False if that is not there, or is full."""
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
        try:
            with self._address(rank) as address:
                self._socket.sendmsg([name.encode()], [rights], 0, address)
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            return False
        return True

    def take(self, name: str) -> int | None:
        """The descriptor that was handed over under `name`, if it comes within a slice."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while name not in self._received and poller.poll(SLICE * 1000):
            data, rights, _, _ = self._socket.recvmsg(256, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
            if not rights:
                raise OSError("too many open files to receive shared memory; raise `ulimit -n`")
            self._received[data.decode()] = array.array("i", rights[0][2])[0]
        return self._received.pop(name, None)

    def close_socket(self) -> None:
        self._socket.close()
        while self._received:
            os.close(self._received.popitem()[1])

    def leave(self) -> None:
        self.close_socket()
        self._socket_path(self.note.rank).unlink(missing_ok=True)
        if self.note.fault or self._all_came():
            self._release()
        else:
            # Those yet to come must find this meeting before any later one of the same process.
            atexit.register(self._release)

    def _release(self) -> None:
        if self.note.pid != os.getpid():
            return
        with contextlib.suppress(OSError, CommTimeout), exclusively(self._root):
            self._room.release()
            nobody_comes = self._all_came() or self.note.fault[:1] == [CommTimeout.__name__]
            if nobody_comes and not self._room.is_held():
                self._room.remove()
        self._room.release()

    def _all_came(self) -> bool:
        return self.local_ranks <= self.notes().keys()

    def _socket_path(self, rank: int) -> Path:
        return self._room.path / f"{rank}.socket"

    @contextlib.contextmanager
    def _address(self, rank: int) -> Iterator[str]:
        """A name for a rank's socket that fits the limit of 107 bytes, however long the folder's is."""
        folder = os.open(self._room.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self._socket_path(rank).name}"
        finally:
            os.close(folder)


def _is_recent(notes: dict[int, Note]) -> bool:
    return any(0 <= time.time() - note.joined_at < _KEPT_FOR for note in notes.values())


def _overlaps_this_process(notes: dict[int, Note]) -> bool:
    """Whether ranks that have ended were started along with this process, and not by an earlier job."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 2) / os.sysconf("SC_CLK_TCK")
    return _is_recent(notes) and all(note.joined_at > time.time() - age for note in notes.values())
