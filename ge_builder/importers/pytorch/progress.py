"""A progress bar for imports that take long."""

from __future__ import annotations

import sys
import time
from typing import Any, Self

_QUIET_SECONDS = 3.0


class Progress:
    """Shows on stderr, once the work has lasted some seconds: a bar on a terminal, and elsewhere a line per stage."""

    def __init__(self, subject: str) -> None:
        self._subject, self._due = subject, time.monotonic() + _QUIET_SECONDS
        self._stage, self._done, self._total = "", 0, 0
        self._shown = ""
        self._bar: Any = None

    def stage(self, name: str, total: int) -> None:
        self._stage, self._done, self._total = f"{self._subject}: {name}", 0, total

    def advance(self, *_: object) -> None:
        self._done += 1
        if time.monotonic() < self._due:
            return
        if self._bar is None and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
            from rich.progress import Progress as Bar

            columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
            self._bar = Bar(*columns, console=Console(stderr=True), transient=True)
            self._task = self._bar.add_task(self._stage)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._task, description=self._stage, completed=self._done, total=self._total)
        elif self._shown != self._stage:
            self._shown = self._stage
            print(f"{self._stage} ...", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()
