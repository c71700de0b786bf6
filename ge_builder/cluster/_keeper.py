"""The keeper: the parent process of a job's ranks on one host. It makes sure that no descendant outlives the job.

It is a program of its own, in its own session, so that it survives the launcher's death. As a subreaper it inherits
every orphan, so a process can't escape by `setsid` or a double fork. It imports only the standard library, to start
quickly.

Its arguments are the job's folder and a socket to the launcher. Each byte that it reads there is a signal for all
descendants, and the end of the stream means SIGTERM. It writes lines: `started RANK PID`, `exited RANK STATUS`, and
last `done 0 SURVIVORS`. A status is negative for a signal.
"""

from __future__ import annotations

import contextlib
import ctypes
import marshal
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time

ORDERS = "orders"
"""A file in the job's folder: the marshalled list of `(rank, argv, environment, [stdin, stdout, stderr])`."""
KILL_AFTER = 3.0
"""Seconds between a polite signal and SIGKILL."""
GIVE_UP_AFTER = 20.0
"""Seconds after which a process that even SIGKILL has not ended, as one stuck in a driver, is reported and left."""
_LINGER = 0.5
"""Seconds that the ranks' helpers, such as a `tee`, get to end by themselves after the last rank."""
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_NEVER = float("inf")


def descendants(root: int) -> list[int]:
    """The pids of a process's children, their children, and so on."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


class _Keeper:
    def __init__(self, folder: str, launcher: socket.socket) -> None:
        self._folder = folder
        self._launcher = launcher
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._kill_at = _NEVER

    def start(self, rank: int, argv: list[bytes], environment: dict[bytes, bytes], streams: list[int]) -> None:
        stdin, stdout, stderr = streams
        try:
            process = subprocess.Popen(
                argv,
                env=environment,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                close_fds=False,  # what the launcher inherited, as from `<(command)`, is meant for the ranks
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except OSError as error:
            os.write(stderr, b"can't start %s: %s\n" % (argv[0], str(error.strerror).encode()))
            self._record_exit(rank, 127 if isinstance(error, FileNotFoundError) else 126)
        else:
            self._running[process.pid] = rank, process
            self.tell("started", rank, process.pid)

    def tell(self, event: str, rank: int, number: int) -> None:
        with contextlib.suppress(OSError):
            self._launcher.sendall(f"{event} {rank} {number}\n".encode())

    def _record_exit(self, rank: int, status: int) -> None:
        self.tell("exited", rank, status)
        scratch = os.path.join(self._folder, f".exited.{rank}")
        with contextlib.suppress(OSError):  # a full disk must not stop the clean-up
            with open(scratch, "w", encoding="ascii") as file:
                file.write(f"{status}\n")
            os.replace(scratch, os.path.join(self._folder, f"exited.{rank}"))

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid in self._running:
                rank, process = self._running.pop(pid)
                process.returncode = os.waitstatus_to_exitcode(wait_status)
                self._record_exit(rank, process.returncode)

    def _signal_all(self, number: int) -> None:
        pauses = number in (signal.SIGSTOP, signal.SIGCONT)
        for pid in descendants(os.getpid()):
            with contextlib.suppress(OSError):
                os.kill(pid, number)
                if not pauses:
                    os.kill(pid, signal.SIGCONT)
        if not pauses:
            self._kill_at = min(self._kill_at, time.monotonic() + (0 if number == signal.SIGKILL else KILL_AFTER))

    def watch(self, wakeup: int) -> None:
        """Return when no descendant is left."""
        sources = [wakeup, self._launcher.fileno()]
        last_rank_seen = time.monotonic()
        while self._reap() and (now := time.monotonic()) < self._kill_at + GIVE_UP_AFTER:
            if now >= self._kill_at:
                self._signal_all(signal.SIGKILL)
            elif not self._running and self._kill_at == _NEVER and now > last_rank_seen + _LINGER:
                self._signal_all(signal.SIGTERM)
            idle = self._running and self._kill_at == _NEVER
            poller = select.poll()
            for source in sources:
                poller.register(source, select.POLLIN)
            for source, _ in poller.poll(None if idle else 50):
                if not (numbers := _read(source)):
                    sources.remove(source)
                for number in numbers or [signal.SIGTERM]:
                    if number != signal.SIGCHLD:
                        self._signal_all(number)
            if self._running:
                last_rank_seen = time.monotonic()


def _read(source: int) -> bytes:
    try:
        return os.read(source, 4096)
    except ConnectionError:
        return b""


def _main(folder: str, launcher: socket.socket) -> None:
    keeper = _Keeper(folder, launcher)
    launcher.set_inheritable(False)
    try:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)  # were it stopped when the launcher died, nobody would wake it
        wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)  # the handler only makes the number appear in `wakeup`
        with open(os.path.join(folder, ORDERS), "rb") as orders:
            ranks = marshal.load(orders)
        os.remove(orders.name)
        pipes = {fd for *_, streams in ranks for fd in streams if fd > 2}
        for fd in pipes:
            os.set_inheritable(fd, False)
        for rank in ranks:
            keeper.start(*rank)
        for fd in pipes:
            os.close(fd)
        keeper.watch(wakeup)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    keeper.tell("done", 0, len(descendants(os.getpid())))


if __name__ == "__main__":
    _main(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
