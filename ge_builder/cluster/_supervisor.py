"""Watch a job's processes on this host, from their start to the end of their last descendant."""

from __future__ import annotations

import contextlib
import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ge_builder.cluster import _keeper
from ge_builder.cluster._output import STDERR, STDOUT, Relay
from ge_builder.cluster._summary import RankProcess
from ge_builder.cluster.job_folder import UNTAGGED

_GRACE = 2.0
"""Seconds that the other ranks get after a failure, to print their own error."""
_VICTIM_GRACE = 6.0
"""The same while only ranks that lost a peer have ended, since the rank that failed first has yet to exit."""
_KEEPER_TIME = _keeper.KILL_AFTER + _keeper.GIVE_UP_AFTER + _GRACE
"""Seconds in which a keeper that runs has ended a job."""
_TICK = 0.05


class Supervisor:
    """The launcher's side of a job: it starts the keeper, relays output, and decides when to stop the ranks."""

    def __init__(self, folder: Path, ranks: Sequence[RankProcess]) -> None:
        self.signal: int | None = None
        """The signal that interrupted the launcher."""
        self.survivors: int | None = None
        """How many processes could not be ended; None if the keeper itself was killed."""
        self._folder = folder
        self._ranks = {process.rank: process for process in ranks}
        self._streams = [s for process in ranks for s in (process.stdout, process.stderr) if s is not None]
        self._stopping = False
        self._keeper_due = float("inf")
        self._socket, self._keepers_socket = socket.socketpair()
        self.relay = Relay(self._streams, folder / UNTAGGED, on_error=self._stop)

    def run(self, commands: Mapping[int, Sequence[str]], environments: Mapping[int, Mapping[str, str]]) -> None:
        self._write_orders(commands, environments)
        with self._handling_signals(), self._socket:
            keeper = self._start_keeper()
            self.relay.start()
            try:
                self._watch(keeper)
            finally:
                self._socket.shutdown(socket.SHUT_WR)
                self._await(keeper)
            if self.survivors is None:
                self._kill_process_groups()
            self._drain()

    def _write_orders(
        self, commands: Mapping[int, Sequence[str]], environments: Mapping[int, Mapping[str, str]]
    ) -> None:
        orders = []
        for rank, process in self._ranks.items():
            streams = [
                0 if rank == 0 else subprocess.DEVNULL,
                STDOUT if process.stdout is None else process.stdout.writer,
                STDERR if process.stderr is None else process.stderr.writer,
            ]
            environment = {os.fsencode(name): os.fsencode(value) for name, value in environments[rank].items()}
            orders.append((rank, list(map(os.fsencode, commands[rank])), environment, streams))
        (self._folder / _keeper.ORDERS).write_bytes(marshal.dumps(orders))

    def _start_keeper(self) -> subprocess.Popen[bytes]:
        writers = [stream.writer for stream in self._streams]
        try:
            return subprocess.Popen(
                [sys.executable, "-I", "-S", _keeper.__file__, self._folder, str(self._keepers_socket.fileno())],
                pass_fds=[self._keepers_socket.fileno(), *writers, *_inherited_descriptors()],
                start_new_session=True,
            )
        finally:
            self._keepers_socket.close()
            for writer in writers:
                os.close(writer)

    def _watch(self, keeper: subprocess.Popen[bytes]) -> None:
        unread = b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while True:
                if selector.select(_TICK):
                    if not (received := self._receive()):
                        return
                    *lines, unread = (unread + received).split(b"\n")
                    for event, rank, number in map(bytes.split, lines):
                        self._record(event, int(rank), int(number))
                    continue
                if not self._stopping and time.monotonic() > self._deadline():
                    self._stop()
                if not self._tend(keeper):
                    return

    def _await(self, keeper: subprocess.Popen[bytes]) -> None:
        self._keeper_due = min(self._keeper_due, time.monotonic() + _KEEPER_TIME)
        while keeper.returncode is None and self._tend(keeper):
            with contextlib.suppress(subprocess.TimeoutExpired):
                keeper.wait(_TICK)

    def _tend(self, keeper: subprocess.Popen[bytes]) -> bool:
        """Wake the keeper if it was stopped. If it is overdue even so, as under a debugger, kill all and give False."""
        if time.monotonic() < self._keeper_due:
            with contextlib.suppress(ChildProcessError):
                if os.waitid(os.P_PID, keeper.pid, os.WSTOPPED | os.WNOHANG):
                    keeper.send_signal(signal.SIGCONT)
            return True
        for pid in _keeper.descendants(keeper.pid) if keeper.poll() is None else ():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        keeper.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            keeper.wait(_GRACE / 2)
        return False

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(1 << 16)
        except ConnectionError:
            return b""

    def _record(self, event: bytes, rank: int, number: int) -> None:
        if event == b"done":
            self.survivors = number
        elif event == b"started":
            self._ranks[rank].pid = number
        else:
            process = self._ranks[rank]
            process.lost_a_peer = (self._folder / f"victim.{rank}").exists()
            process.status, process.ended_at = number, time.monotonic()

    def _deadline(self) -> float:
        failures = (process for process in self._ranks.values() if process.failed)
        return min((p.ended_at + (_VICTIM_GRACE if p.victim else _GRACE) for p in failures), default=float("inf"))

    def _stop(self, number: int = signal.SIGTERM) -> None:
        self._stopping = True
        allowed = _GRACE if number == signal.SIGKILL else _KEEPER_TIME
        self._keeper_due = min(self._keeper_due, time.monotonic() + allowed)
        for process in self._ranks.values():
            process.stopped = process.stopped or process.status is None
        self._signal_all(number)

    def _signal_all(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(bytes([number]), socket.MSG_NOSIGNAL)

    def _kill_process_groups(self) -> None:
        for process in self._ranks.values():
            if process.pid is not None and process.status is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _drain(self) -> None:
        """Wait until the output has been written, however slow its reader is, unless a signal ends the launcher."""
        self.relay.finish()
        while self.relay.is_alive() and self.signal is None:
            self.relay.join(_TICK)
        self.relay.join(_GRACE)

    def _interrupt(self, number: int, frame: object) -> None:
        impatient = self.signal == number == signal.SIGINT
        self.signal = self.signal or number
        self._stop(signal.SIGKILL if impatient else number)

    def _suspend(self, number: int, frame: object) -> None:
        # The ranks have sessions of their own, so the terminal's Ctrl-Z reaches only the launcher.
        self._signal_all(signal.SIGSTOP)
        suspended_at = time.monotonic()
        os.kill(os.getpid(), signal.SIGSTOP)
        self._keeper_due += time.monotonic() - suspended_at
        self._signal_all(signal.SIGCONT)

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        handlers = {signal.SIGINT: self._interrupt, signal.SIGTERM: self._interrupt, signal.SIGTSTP: self._suspend}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            handlers[signal.SIGHUP] = self._interrupt
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number, handler in handlers.items():
                    restore.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
            yield


def _inherited_descriptors() -> list[int]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # one of them was the listing's own
            if fd > STDERR and os.get_inheritable(fd):
                found.append(fd)
    return found
