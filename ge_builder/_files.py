"""Write files so that a reader sees the old content or the new, never a part."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_writer(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends well. Missing folders are made; the umask applies."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # a pipe or a device must not be replaced; a folder raises
        with open(path, "wb") as file:
            yield file
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(scratch, target)
    except OSError as error:
        if error.filename == os.fspath(scratch):
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_atomically(path: str | os.PathLike[str], content: str | bytes, mode: int = 0o666) -> None:
    with atomic_writer(path, mode) as file:
        file.write(content.encode() if isinstance(content, str) else content)
