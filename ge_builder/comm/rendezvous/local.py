"""A rank's part in the rendezvous of its host. Joining does not wait for the other ranks."""

from __future__ import annotations

import array
import atexit
import contextlib
import errno
import hashlib
import os
import select
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from ge_builder.cluster import RankTable
from ge_builder.cluster.job_folder import shortage
from ge_builder.comm.rendezvous.folders import RendezvousFolder, exclusively, job_folder, private_root
from ge_builder.comm.rendezvous.state import RankState, different_tables, double_claim
from ge_builder.comm.timeouts import SLICE
from ge_builder.error import CommError, CommTimeout

_KEPT_FOR = 30.0
"""Seconds for which an empty folder is kept for ranks that were still starting when the others ended."""
_CLAIM = "claim"


class LocalRendezvous:
    """Publishes this rank's state, reads those of its host's other ranks, and passes descriptors between them."""

    def __init__(self, table: RankTable, state: RankState) -> None:
        self.state = state
        self.local_ranks = frozenset(rank.rank_id for rank in table.ranks_on(state.server))
        self._job = job_folder()
        self._root = private_root()
        self._received: dict[str, int] = {}
        job = "" if self._job else table.fingerprint if table.path is None else state.table
        host = state.server if len(table.servers) > 1 else ""
        try:
            with exclusively(self._root):
                self._enter(self._choose_folder(hashlib.sha256(repr((job, host)).encode()).hexdigest()[:12]))
        except OSError as error:
            raise self.explained(error) from None

    def explained(self, error: BaseException) -> BaseException:
        """`error`, or a `CommError` with advice if it is a lack of space in the folder or of descriptors."""
        text = shortage(error, self._root) if isinstance(error, OSError) else ""
        return CommError(f"rank {self.state.rank} can't communicate: {text}") if text else error

    def _choose_folder(self, key: str) -> RendezvousFolder:
        """The folder of this job's first rendezvous that this rank has not joined yet, which may be a new one."""
        folders, deserted = RendezvousFolder.all_in(self._root), []
        for folder in (folder for folder in folders if folder.key == key):
            states = folder.states()
            holder = states.get(self.state.rank)
            if not folder.is_held():
                if holder is None and _overlaps_this_process(states):
                    deserted.append(folder)
                else:
                    folder.remove()
            elif holder is None:
                return folder
            elif not (holder.left or holder.vanished):
                folder.write(_CLAIM, self.state)
                raise double_claim(holder, self.state)
        for folder in folders:
            if folder.key != key and not folder.is_held() and not _is_recent(folder.states()):
                folder.remove()
        if deserted:
            return deserted[0]
        return RendezvousFolder.make(self._root, key, folders[-1].number + 1 if folders else 0)

    def _enter(self, folder: RendezvousFolder) -> None:
        self._folder = folder
        for other in folder.states().values():
            if other.fingerprint != self.state.fingerprint:
                error = different_tables(other, self.state)
                self.state.fault, self.state.left = [type(error).__name__, str(error)], "could not join"
                self.publish()
                raise error
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket_path(self.state.rank).unlink(missing_ok=True)
        with self._address(self.state.rank) as address:
            self._socket.bind(address)
        folder.hold(self.state.rank)
        self.publish()

    @property
    def folder(self) -> Path:
        return self._folder.path

    def publish(self) -> None:
        self._folder.write(self.state.rank, self.state)

    def states(self) -> dict[int, RankState]:
        return self._folder.states()

    def has_own_core(self) -> bool:
        """Whether there is a core for each rank of this host, or this rank is pinned apart from those that joined."""
        others = [state.cores for rank, state in self.states().items() if rank != self.state.rank]
        is_pinned = bool(others) and not any(cores & self.state.cores for cores in others)
        return is_pinned or len(self.local_ranks) <= self.state.cores.bit_count()

    def second_claim(self) -> RankState | None:
        """The state of a process that was turned away because its rank was taken."""
        return self._folder.read(_CLAIM)

    def exit_statuses(self) -> dict[int, str]:
        """The exit status, as the launcher recorded it, of each rank whose process has ended."""
        statuses = {}
        for path in self._job.glob("exited.[0-9]*") if self._job else ():
            with contextlib.suppress(OSError, ValueError):
                statuses[int(path.suffix[1:])] = path.read_text().strip()
        return statuses

    def report_as_victim(self) -> None:
        """Tell the launcher that this rank fails because another one did."""
        if self._job:
            with contextlib.suppress(OSError):
                (self._job / f"victim.{self.state.rank}").touch()

    def strays(self) -> Iterator[tuple[RendezvousFolder, RankState]]:
        """Living ranks that joined through another table file and wait there for a rank of this one's number."""
        for folder in [] if self._job else RendezvousFolder.all_in(self._root):
            if folder.key != self._folder.key and self.state.rank not in (states := folder.states()):
                for state in states.values():
                    if state.rank in self.local_ranks and self.state.rank in state.members and not state.vanished:
                        yield folder, state

    def move_to(self, rank: int) -> None:
        """Move to the folder of `rank`, if that rank waits for this one with a copy of the same table."""
        with exclusively(self._root):
            for folder, state in self.strays():
                if (state.rank, state.fingerprint) == (rank, self.state.fingerprint) and not state.left:
                    old = self._folder
                    self.close_socket()
                    self._socket_path(self.state.rank).unlink(missing_ok=True)
                    (old.path / f"{self.state.rank}.state").unlink(missing_ok=True)
                    old.release()
                    if not old.is_held():
                        old.remove()
                    self._enter(folder)
                    return

    def send_descriptor(self, rank: int, name: str, descriptor: int) -> bool:
        """Queue a descriptor at the socket of `rank`. False if that is not there, or is full."""
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
        try:
            with self._address(rank) as address:
                self._socket.sendmsg([name.encode()], [rights], 0, address)
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            return False
        return True

    def receive_descriptor(self, name: str) -> int | None:
        """The descriptor that was sent under `name`, or None if it does not come within a slice."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while name not in self._received and poller.poll(SLICE * 1000):
            try:
                data, rights, _, _ = self._socket.recvmsg(256, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:  # another thread has taken it
                continue
            if not rights:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self._received[data.decode()] = array.array("i", rights[0][2])[0]
        return self._received.pop(name, None)

    def close_socket(self) -> None:
        self._socket.close()
        while self._received:
            os.close(self._received.popitem()[1])

    def leave(self) -> None:
        self.close_socket()
        self._socket_path(self.state.rank).unlink(missing_ok=True)
        is_over = False
        with contextlib.suppress(OSError):
            is_over = bool(self.state.fault) or self._all_joined()
        if is_over:
            self._release()
        else:
            # Ranks that have yet to join must find this rendezvous before any later one of the same process.
            atexit.register(self._release)

    def _release(self) -> None:
        if self.state.pid != os.getpid():
            return
        with contextlib.suppress(OSError, CommTimeout), exclusively(self._root):
            self._folder.release()
            nobody_comes = self._all_joined() or self.state.fault[:1] == [CommTimeout.__name__]
            if nobody_comes and not self._folder.is_held():
                self._folder.remove()
        self._folder.release()

    def _all_joined(self) -> bool:
        return self.local_ranks <= self.states().keys()

    def _socket_path(self, rank: int) -> Path:
        return self._folder.path / f"{rank}.socket"

    @contextlib.contextmanager
    def _address(self, rank: int) -> Iterator[str]:
        """A name for a rank's socket that fits the limit of 107 bytes, however long the folder's is."""
        folder = os.open(self._folder.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self._socket_path(rank).name}"
        finally:
            os.close(folder)


def _is_recent(states: dict[int, RankState]) -> bool:
    return any(0 <= time.time() - state.joined_at < _KEPT_FOR for state in states.values())


def _overlaps_this_process(states: dict[int, RankState]) -> bool:
    """Whether ranks that have ended were started along with this process, and not by an earlier job."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 2) / os.sysconf("SC_CLK_TCK")
    return _is_recent(states) and all(state.joined_at > time.time() - age for state in states.values())
