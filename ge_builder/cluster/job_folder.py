"""The private folder through which a job's ranks and their launcher talk. It lives as long as the job.

exited.<rank>   written by the launcher when the rank's process ends; holds its status, negative for a signal
victim.<rank>   written by a rank that fails because it lost a peer
untagged        its first line names the rank that has stdout to itself
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ge_builder.error import GeError, InvalidValueError

JOB_DIR = "GE_BUILDER_JOB_DIR"
UNTAGGED = "untagged"
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_SPARE_DESCRIPTORS = 2
"""Held while a job's folder exists, so that there are enough to remove it."""
_LONGEST_TEMP_DIR = 32
"""Ranks keep sockets in the folder, and a socket's path stops at 107 bytes."""


def untag_stdout() -> None:
    """From now on, `ge-builder run` gives its stdout to this rank alone, untagged and as it is written.

    The other ranks' stdout goes to stderr, still tagged. The first rank of a host to ask wins, unless `--untagged`
    named one. Without the launcher this does nothing.
    """
    folder, rank = os.environ.get(JOB_DIR), os.environ.get("RANK")
    if folder and rank:
        sys.stdout.flush()
        try:
            with Path(folder, UNTAGGED).open("a", encoding="ascii") as file:
                file.write(f"{rank}\n")
        except OSError as error:
            if text := shortage(error, folder):
                raise GeError(text) from None
            raise


@contextlib.contextmanager
def new_job_folder() -> Iterator[Path]:
    """A folder that is removed after the block. A lack of space or descriptors there is raised as a `GeError`."""
    choices = (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")
    usable = (path for path in choices if len(os.fsencode(path)) <= _LONGEST_TEMP_DIR and os.access(path, os.W_OK))
    if (parent := next(usable, None)) is None:
        raise InvalidValueError(f"set TMPDIR to a writable folder whose path has at most {_LONGEST_TEMP_DIR} bytes")
    folder = parent
    try:
        with contextlib.ExitStack() as cleanup:
            folder = tempfile.mkdtemp(prefix="ge-job-", dir=parent)
            cleanup.callback(_remove, folder)
            for _ in range(_SPARE_DESCRIPTORS):
                cleanup.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            yield Path(folder)
    except OSError as error:
        is_elsewhere = error.errno in NO_SPACE and not str(error.filename or folder).startswith(folder)
        if is_elsewhere or not (text := shortage(error, parent)):
            raise
        raise GeError(text) from None


def shortage(error: OSError, folder: str | Path) -> str:
    """What to tell the user if `error` is a lack of descriptors, or of space in `folder`; otherwise nothing."""
    if error.errno in NO_SPACE:
        return f"can't write in {folder}: {error.strerror}; free some space there, or set TMPDIR"
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return f"too many open files, of which a process may have {os.sysconf('SC_OPEN_MAX')}; raise `ulimit -n`"
    return ""


def _remove(folder: str) -> None:
    """The keeper has done this, unless it never ran or was killed."""
    with contextlib.suppress(OSError):
        os.rmdir(folder)  # this needs no descriptor
    shutil.rmtree(folder, ignore_errors=True)
