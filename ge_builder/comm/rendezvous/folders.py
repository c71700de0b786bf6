"""Rendezvous folders: the private folders through which the ranks of one host find each other.

A folder holds a state file and a socket for each rank, and one lock file. A rank holds a POSIX lock on its own byte of
that file: the kernel drops it when the process ends in any way, and a forked child does not inherit it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ge_builder._files import write_atomically
from ge_builder.cluster.job_folder import JOB_DIR, NO_SPACE
from ge_builder.comm.rendezvous.state import RankState
from ge_builder.comm.timeouts import connect_timeout
from ge_builder.error import CommError, CommTimeout

_FLOCK = struct.Struct("hhqqi4x")
_held: dict[Path, int] = {}
"""The lock files in which this process holds a lock. Closing any other descriptor of one would drop the lock."""


def job_folder() -> Path | None:
    """The folder that the launcher, or the user, set aside for this job."""
    text = os.environ.get(JOB_DIR, "")
    return Path(text).absolute() if text else None


def private_root() -> Path:
    """The parent of the rendezvous folders: in the launcher's job folder, or else one for all of this user's jobs."""
    job = job_folder()
    root = job / "ranks" if job else Path(tempfile.gettempdir(), f"ge_builder-{os.geteuid()}")
    advice = f"set {JOB_DIR} to a folder of your own, the same for every rank on this host"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        status = root.lstat()
    except OSError as error:
        raise CommError(f"ranks can't meet in {root}: {error.strerror}; {advice}") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise CommError(f"ranks can't meet in {root}, which is not a folder private to you; remove it, or {advice}")
    return root


@contextlib.contextmanager
def exclusively(root: Path) -> Iterator[None]:
    """Lock `root`, so that only one process at a time chooses, makes or removes a rendezvous folder."""
    timeout, start = connect_timeout(), time.monotonic()
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() - start > timeout.seconds:
                raise CommTimeout(f"a process, perhaps a stopped one, keeps {root} locked ({timeout})")
            time.sleep(0.002)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


class RendezvousFolder:
    """The folder of one rendezvous. Its name is the job's key and a number that rises each time the ranks join."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.key, _, number = path.name.rpartition("-")
        self.number = int(number)

    @classmethod
    def all_in(cls, root: Path) -> list[RendezvousFolder]:
        return sorted((cls(path) for path in root.glob("*-" + "[0-9]" * 8)), key=lambda folder: folder.number)

    @classmethod
    def make(cls, root: Path, key: str, number: int) -> RendezvousFolder:
        folder = cls(root / f"{key}-{number:08}")
        folder.path.mkdir(0o700)
        return folder

    def hold(self, rank: int) -> None:
        """Take the lock that shows `rank` to be alive."""
        descriptor = os.open(self.path / "alive", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        _held[self.path] = descriptor

    def release(self) -> None:
        if self.path in _held:
            os.close(_held.pop(self.path))

    def is_held(self, rank: int | None = None) -> bool:
        """Whether another process holds the lock of `rank`; with no rank, whether any process holds any lock."""
        if rank is None and self.path in _held:
            return True
        with contextlib.ExitStack() as stack:
            descriptor = _held.get(self.path)
            if descriptor is None:
                try:
                    descriptor = stack.enter_context(open(self.path / "alive", "rb")).fileno()
                except FileNotFoundError:
                    return False
            query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, rank or 0, rank is not None, 0)
            return bool(_FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, query))[0] != fcntl.F_UNLCK)

    def write(self, name: int | str, state: RankState) -> None:
        """Publish a state under a rank's number, or another name."""
        if not self.path.is_dir():  # the launcher may have removed the job's folder, which must not come back
            return
        path = self.path / f"{name}.state"
        try:
            write_atomically(path, state.encode(), 0o600)
        except OSError as error:
            if error.errno not in NO_SPACE or not path.exists():
                raise
            # On a full disk the old file's block can still be written. JSON may end in spaces.
            with path.open("r+b", buffering=0) as file:
                content = state.encode().ljust(os.fstat(file.fileno()).st_size)
                if file.write(content) < len(content):
                    raise

    def read(self, name: int | str) -> RankState | None:
        try:
            return RankState.decode((self.path / f"{name}.state").read_bytes())
        except (FileNotFoundError, ValueError, TypeError):  # a power cut or another release can leave any content
            return None

    def states(self) -> dict[int, RankState]:
        """The state of each rank that has joined, marked `vanished` if its process ended without leaving."""
        found = {}
        for path in self.path.glob("[0-9]*.state"):
            state = self.read(path.stem)
            if state and state.pid != os.getpid() and not state.left and not self.is_held(state.rank):
                # It may have left in good order since the first reading.
                state = self.read(path.stem)
                if state:
                    state.vanished = not state.left
            if state:
                found[state.rank] = state
        return found

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def forget_locks() -> None:
    """Close the lock files in a forked child, which has its parent's descriptors and none of its locks."""
    while _held:
        os.close(_held.popitem()[1])
