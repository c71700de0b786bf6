"""Read a small text file as people save it: any common encoding, any line ending, and never without a limit."""

from __future__ import annotations

import codecs
import os
import select
import time
from typing import NamedTuple

from ge_builder.error import RankTableError

_PIPE_SECONDS = 30.0
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
INVISIBLE = "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060"


class Text(NamedTuple):
    content: str
    encoding: str


def read_text(path: str | os.PathLike[str], limit: int) -> Text:
    """The file's text, with `\\n` for every line ending. `limit` is in bytes."""
    try:
        content, encoding = _decode(_read_bytes(path, limit))
    except OSError as error:
        raise RankTableError(f"{path}: can't be read: {error.strerror or error}") from error
    except UnicodeError as error:
        raise RankTableError(f"{path}: is cut short or damaged ({error}); save it again as UTF-8") from error
    content = content.rstrip("\0\x1a")
    if "\0" in content:
        raise RankTableError(f"{path}: is a binary file, not text")
    return Text(content.replace("\r\n", "\n").replace("\r", "\n"), encoding)


def trim(text: str) -> str:
    """`text` without the spaces and invisible marks that copying from a page leaves around it."""
    return text.strip().strip(INVISIBLE).strip()


def _read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    too_large = RankTableError(
        f"{path}: is larger than the limit of {limit >> 20} MiB; check that it is the right file"
    )
    # Without O_NONBLOCK, opening a named pipe that has no writer would wait for ever.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | _non_blocking())) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise too_large
        deadline = time.monotonic() + _PIPE_SECONDS
        data = bytearray()
        while len(data) <= limit:
            if not file.seekable() and not select.select([file], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise RankTableError(f"{path}: is a pipe that did not end within {_PIPE_SECONDS:g} s")
            if (chunk := file.read(1 << 20)) == b"":
                return bytes(data)
            data += chunk or b""
    raise too_large


def _non_blocking() -> int:
    return getattr(os, "O_NONBLOCK", 0)


def _decode(data: bytes) -> Text:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return Text(data.decode(encoding), encoding)
    if len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
        return Text(data.decode(encoding), encoding)
    # GB2312 comes before Windows-1252, and its superset after: most accented Latin pairs are valid GB18030 too.
    for encoding in ("utf-8", "gb2312", "cp1252", "gb18030"):
        try:
            return Text(data.decode(encoding), encoding)
        except UnicodeDecodeError:
            continue
    return Text(data.decode("latin-1"), "latin-1")
