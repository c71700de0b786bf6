"""Carry the ranks' output to the launcher's own, as whole lines with the rank in front."""

from __future__ import annotations

import os
import re
import select
import selectors
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

STDOUT, STDERR = 1, 2
_TAIL_BYTES, _TAIL_LINES = 8192, 15
_SHOW_AFTER = 0.05
"""Seconds after which a terminal shows a line that has no end yet."""
_LINE_START = re.compile(rb"(?:\n|\r(?![\r\n]))(?!\Z)")
"""The start of a line. A carriage return starts one too, or a progress bar would draw over its tag."""


def _write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # whoever shares the terminal or pipe may have made it non-blocking
            select.select([], [fd], [])


class Stream:
    """One rank's stdout or stderr. With no tag, its bytes pass as they come."""

    def __init__(self, rank: int, target: int, tagged: bool, log: BinaryIO | None) -> None:
        self.reader, self.writer = os.pipe()
        self.rank = rank
        self.target = target
        self.tag = f"[rank {rank}] ".encode() if tagged else b""
        self.log = log
        self.live = os.isatty(target)
        self.unfinished = bytearray()
        self.unfinished_since = 0.0
        self.tail = b""

    def last_lines(self) -> list[str]:
        """The stream's last lines as a terminal would show them, without blank ones."""
        lines = (line.rstrip().rpartition("\r")[2] for line in self.tail.decode(errors="replace").split("\n"))
        return [line for line in lines if line][-_TAIL_LINES:]

    def tagged(self, text: bytes) -> bytes:
        """Put the tag after each line break in `text`, except one at its end."""
        if b"\r" in text:
            return _LINE_START.sub(lambda start: start[0] + self.tag, text)
        return text[:-1].replace(b"\n", b"\n" + self.tag) + text[-1:]


class Relay(threading.Thread):
    """Copies streams until they end. It is a thread so that a stalled reader of our output can't delay a stop.

    A file or pipe gets only whole lines. A terminal also shows one unfinished line as it grows; when another line
    must be printed, that one gives way and is then drawn again from its start.
    """

    def __init__(self, streams: list[Stream], untagged: Path, on_error: Callable[[], None]) -> None:
        super().__init__(name="ge-builder output", daemon=True)
        self.error: OSError | None = None
        """The first failure to write. Output is dropped from then on, so that no rank blocks."""
        self._streams = streams
        self._on_error = on_error
        self._untagged = untagged.open("rb", buffering=0)  # now, since output may be read after the folder is gone
        self._finishing = False
        self._drawn: Stream | None = None
        self._drawn_bytes = 0

    def finish(self) -> None:
        """Make the thread end as soon as no stream has data, even if a process outside the job still holds a pipe."""
        self._finishing = True

    def run(self) -> None:
        with self._untagged, selectors.DefaultSelector() as selector:
            for stream in self._streams:
                selector.register(stream.reader, selectors.EVENT_READ, stream)
            while selector.get_map():
                finishing = self._finishing
                ready = selector.select(_SHOW_AFTER)
                for key, _ in ready:
                    data = os.read(key.fd, 1 << 16)
                    self._heed_untagged()
                    if data:
                        self._take(key.data, data)
                    else:
                        selector.unregister(key.fd)
                        self._end(key.data)
                if finishing and not ready:
                    break
                self._draw()
        for stream in self._streams:
            self._end(stream)
            os.close(stream.reader)

    def _heed_untagged(self) -> None:
        if self._untagged.closed or not (asked := self._untagged.read().split()):
            return
        self._untagged.close()
        for stream in [stream for stream in self._streams if stream.target == STDOUT]:
            self._give_way(stream)
            if asked[0] == b"%d" % stream.rank:
                self._write(STDOUT, bytes(stream.unfinished))
                stream.unfinished.clear()
                stream.tag = b""
            else:
                stream.target, stream.live = STDERR, os.isatty(STDERR)

    def _write(self, fd: int, data: bytes, file: str | None = None) -> None:
        if self.error is None:
            try:
                _write_all(fd, data)
            except OSError as error:
                self.error, error.filename = error, file
                self._on_error()

    def _take(self, stream: Stream, data: bytes) -> None:
        stream.tail = (stream.tail + data)[-_TAIL_BYTES:]
        if stream.log is not None:
            self._write(stream.log.fileno(), data, stream.log.name)
        if not stream.tag:
            self._give_way(stream)
            self._write(stream.target, data)
            return
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            stream.unfinished += lines + newline
            self._print(stream)
        if not stream.unfinished:
            stream.unfinished_since = time.monotonic()
        stream.unfinished += rest

    def _end(self, stream: Stream) -> None:
        if stream.unfinished:
            stream.unfinished += b"\n"
            self._print(stream)

    def _undrawn(self, stream: Stream) -> bytes:
        if self._drawn is not stream:
            return stream.tag + stream.tagged(bytes(stream.unfinished))
        # The last byte drawn decides whether a tag is due.
        return stream.tagged(bytes(stream.unfinished[self._drawn_bytes - 1 :]))[1:]

    def _print(self, stream: Stream) -> None:
        text = self._undrawn(stream)
        if self._drawn is stream:
            self._drawn = None
        self._give_way(stream)
        self._write(stream.target, text)
        stream.unfinished.clear()

    def _give_way(self, to: Stream) -> None:
        if to.live and (drawn := self._drawn) is not None:
            self._drawn = None
            del drawn.unfinished[: drawn.unfinished.rfind(b"\r", 0, -1) + 1]
            width = len(drawn.tag) + len(drawn.unfinished.decode(errors="replace"))
            self._write(drawn.target, b"\r\x1b[K" if width < _columns(drawn.target) else b"\n")

    def _draw(self) -> None:
        due = time.monotonic() - _SHOW_AFTER
        waiting = (s for s in self._streams if s.live and s.unfinished and s.unfinished_since < due)
        if (stream := self._drawn or next(waiting, None)) is not None:
            self._write(stream.target, self._undrawn(stream))
            self._drawn, self._drawn_bytes = stream, len(stream.unfinished)


def _columns(terminal: int) -> int:
    try:
        return os.get_terminal_size(terminal).columns
    except OSError:
        return 0
