"""Watch a launcher while it runs."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

from tests.support.processes import environment


@contextlib.contextmanager
def launched(*arguments, variables=None, **streams):
    """`ge-builder run` in the background, in a session of its own; it is killed if the block leaves it running."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command = [sys.executable, "-m", "ge_builder", "run", *map(str, arguments)]
    with subprocess.Popen(command, env=environment(**variables or {}), start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


def state_of(pid):
    """The letter that `ps` shows, or None for a process that has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return None if state == "Z" else state
    return None
