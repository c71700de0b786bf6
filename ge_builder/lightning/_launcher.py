"""Starts this host's other ranks from its first one, and sees that they end together."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ge_builder.lightning._packages import accept_as, in_each

_PARENT = "GE_BUILDER_PARENT_PID"
_TICK = 0.1
_GRACE = 3.0
"""Seconds that the other ranks get to print their own error after one has failed."""
_ScriptLauncher: Any = in_each("strategies.launchers._SubprocessScriptLauncher")[0]


class Launcher(_ScriptLauncher):  # type: ignore[misc]
    """Lightning's launcher, which runs the script again for each rank. The first rank's exit status is the job's."""

    _children: _Children | None = None

    def kill(self, signum: int) -> None:
        if self._children:
            self._children.are_signalled = True
        super().kill(signum)

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Any = None, **options: Any) -> Any:
        environment = self.cluster_environment
        environment.validate_settings(self.num_processes, self.num_nodes)
        if not environment.creates_processes_externally:
            environment.prepare_to_start_ranks(self.num_nodes)
            os.environ[_PARENT] = str(os.getpid())
            try:
                self._call_children_scripts()
            finally:
                del os.environ[_PARENT]
                self._children = _Children(self.procs, environment.global_rank() + 1)
        if "OMP_NUM_THREADS" not in os.environ:
            in_each("strategies.launchers.subprocess_script._set_num_threads_if_needed")[0](self.num_processes)
        return function(*arguments, **options)


accept_as("strategies.launchers._SubprocessScriptLauncher", Launcher)


class _Children:
    """Ends the job when one of these processes fails, and keeps this one until they have ended."""

    def __init__(self, processes: list[subprocess.Popen[bytes]], first_rank: int) -> None:
        self._processes, self._first_rank, self._pid = processes, first_rank, os.getpid()
        self.are_signalled = False
        self._exiting = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="ge_builder ranks", daemon=True)
        self._watcher.start()
        atexit.register(self._at_exit)

    def _is_ending_the_job(self) -> bool:
        """Whether this process has failed or been told to stop, so that the others' ends are no news."""
        return self.are_signalled or hasattr(sys, "last_value")

    def _watch(self) -> None:
        while None in (statuses := [process.poll() for process in self._processes]) and not any(statuses):
            time.sleep(_TICK)
        for rank, status in enumerate(statuses, self._first_rank):
            if status and not self._is_ending_the_job():
                deadline = time.monotonic() + _GRACE
                self._exiting.wait(_GRACE)
                self._end_all(deadline)
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                with contextlib.suppress(OSError, ValueError):
                    print(f"ge_builder: rank {rank} {how}, so the job ends", file=sys.stderr, flush=True)
                    sys.stdout.flush()
                os._exit(128 - status if status < 0 else status)

    def _end_all(self, deadline: float) -> None:
        while time.monotonic() < deadline and any(process.poll() is None for process in self._processes):
            time.sleep(_TICK)
        for process in self._processes:
            process.kill()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._exiting.set()
            if self._is_ending_the_job():
                self._end_all(time.monotonic() + _GRACE)
            self._watcher.join()


@functools.cache
def end_with_parent() -> None:
    """In a rank that `Launcher` started: end soon after the rank that started it, whatever this one is doing."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(5 * _TICK)
        time.sleep(_GRACE)
        os._exit(1)

    if parent := os.environ.pop(_PARENT, ""):
        threading.Thread(target=watch, args=[int(parent)], name="ge_builder parent", daemon=True).start()
