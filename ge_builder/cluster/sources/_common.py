"""What the sources share: `key=value` files, the driver's programs, and telling an address from a placeholder."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ge_builder.cluster.tables.fields import parse_address
from ge_builder.cluster.tables.findings import quote
from ge_builder.cluster.text import INVISIBLE, read_text
from ge_builder.error import GeWarning, RankTableError

MAX_BYTES = 1 << 20
TOOL_SECONDS = 20.0
_SETTING = re.compile(r"(?:export\s++)?(\w++)\s*+[=:](.*)")
_COMMENT = re.compile(r"(?:^|\s)(?:#|//)|^;|\s;\s*+[^\d\s]")


class Setting(NamedTuple):
    key: str
    value: str
    place: str


class Output(NamedTuple):
    status: int
    text: str

    @property
    def last_line(self) -> str:
        return quote(self.text.strip().rpartition("\n")[2])


def read_settings(path: Path, wanted: str) -> Iterator[Setting]:
    """The settings whose lower-case key matches the pattern `wanted`. A line that garbles one is an error."""
    content = unicodedata.normalize("NFKC", read_text(path, MAX_BYTES).content)
    content = content.translate(dict.fromkeys(map(ord, INVISIBLE)))
    seen: dict[str, Setting] = {}
    for number, raw in enumerate(content.split("\n"), 1):
        line = _COMMENT.split(raw.strip(), maxsplit=1)[0].strip()
        place = f"{path}, line {number}"
        match = _SETTING.fullmatch(line)
        if match and re.fullmatch(wanted, match[1].lower()):
            setting = Setting(match[1].lower(), match[2].strip("\"'“”‘’;, \t"), place)
            first = seen.setdefault(setting.key, setting)
            if first.value != setting.value:
                raise RankTableError(
                    f"{place}: {setting.key} is {quote(setting.value)} here and {quote(first.value)} at "
                    f"{first.place}; keep one"
                )
            if first is setting:
                yield setting
        elif match is None and re.match(rf"\W*+(?:{wanted})\b", line.lower()):
            raise RankTableError(f"{place}: can't read {quote(line)}; write key=value")


def real_address(text: str, place: str) -> str | None:
    """`text` as an address, or None if it is empty or a placeholder."""
    address = parse_address(text.partition("/")[0].strip())
    if address is not None and not (address.is_unspecified or address.is_loopback):
        return str(address)
    if text and (address is None or address.is_loopback):
        warnings.warn(f"{place}: {quote(text)} is not an NPU's address, so it is left out", GeWarning, stacklevel=2)
    return None


def run_tool(*command: str) -> Output:
    """Run one of the driver's programs, which can hang on a sick device."""
    # A file, not a pipe: a child of the tool could hold a pipe open past the deadline.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT, process_group=0
            )
        except OSError as error:
            raise RankTableError(f"can't run {command[0]}: {error.strerror}") from error
        try:
            status = process.wait(TOOL_SECONDS)
        except subprocess.TimeoutExpired:
            raise RankTableError(
                f"`{' '.join(command)}` did not answer within {TOOL_SECONDS:g} s; check the driver and the device"
            ) from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(1)
        output.seek(0)
        return Output(status, output.read(MAX_BYTES).decode(errors="replace"))
