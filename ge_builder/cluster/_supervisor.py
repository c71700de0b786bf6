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
"""The same while only victims have ended: the rank that failed first is still on its way out."""
_TICK = 0.05


class Supervisor:
    def __init__(self, folder: Path, ranks: Sequence[RankProcess]) -> None:
        self.signal: int | None = None
        """The signal that interrupted the launcher."""
        self.survivors: int | None = None
        """How many processes could not be ended; None if the keeper itself was killed."""
        self._folder = folder
        self._ranks = {process.rank: process for process in ranks}
        self._streams = [s for process in ranks for s in (process.stdout, process.stderr) if s is not None]
        self._stopping = False
        self._socket, self._keepers_socket = socket.socketpair()
        self.relay = Relay(self._streams, folder / UNTAGGED, on_error=self._stop)

    def run(self, commands: Mapping[int, Sequence[str]], environments: Mapping[int, Mapping[str, str]]) -> None:
        self._write_orders(commands, environments)
        with self._handling_signals(), self._socket:
            keeper = self._start_keeper()
            self.relay.start()
            try:
                self._watch()
            finally:
                self._socket.shutdown(socket.SHUT_WR)
                keeper.wait()  # it has a deadline of its own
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

    def _watch(self) -> None:
        unread = b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while True:
                if selector.select(_TICK):
                    if not (received := self._receive()):
                        return
                    *lines, unread = (unread + received).split(b"\n")
                    for event, rank, number in map(bytes.split, lines):
                        self._note(event, int(rank), int(number))
                elif not self._stopping and time.monotonic() > self._deadline():
                    self._stop()

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(1 << 16)
        except ConnectionError:
            return b""

    def _note(self, event: bytes, rank: int, number: int) -> None:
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
        """Wait for whoever reads our output, as any program does, until we are told to end."""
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
        os.kill(os.getpid(), signal.SIGSTOP)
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
