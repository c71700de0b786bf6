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
        with Path(folder, UNTAGGED).open("a", encoding="ascii") as file:
            file.write(f"{rank}\n")


@contextlib.contextmanager
def new_job_folder() -> Iterator[Path]:
    choices = (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")
    usable = (path for path in choices if len(os.fsencode(path)) <= _LONGEST_TEMP_DIR and os.access(path, os.W_OK))
    if (parent := next(usable, None)) is None:
        raise InvalidValueError(f"set TMPDIR to a writable folder whose path has at most {_LONGEST_TEMP_DIR} bytes")
    folder = tempfile.mkdtemp(prefix="ge-job-", dir=parent)
    try:
        yield Path(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not str(error.filename or folder).startswith(folder):
            raise
        raise GeError(f"can't write in {parent}: {error.strerror}; free some space there, or set TMPDIR") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # the keeper has done it, unless it never ran or was killed
