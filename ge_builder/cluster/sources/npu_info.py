"""The folder of `npu_N.info` files in which each worker of a DLWS job says which devices it has."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from pathlib import Path

from ge_builder.cluster.sources._common import MAX_BYTES, Setting, read_settings, real_address
from ge_builder.cluster.tables.findings import quote, spans
from ge_builder.cluster.tables.rules import MAX_SERVER_ID
from ge_builder.cluster.text import read_text
from ge_builder.error import RankTableError

_NAME = re.compile(r"npu_(\d{1,5})\.info", re.IGNORECASE)
_PAIR = re.compile(r"(\d{1,4})(?::(.*))?")
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Worker:
    host: str
    devices: dict[int, str | None]


def read_workers(folder: Path, count: int | None, timeout: float) -> list[Worker]:
    """Workers 0..count-1, waiting up to `timeout` seconds for them. With no `count`, the files that are there now."""
    if count is not None:
        _wait_for(folder, count, timeout)
    files = _files_in(folder)
    if not files:
        raise RankTableError(f"{folder} is not a folder with npu_N.info files; pass --workers N to wait for them")
    numbers = range(max(files) + 1 if count is None else count)
    if absent := set(numbers) - set(files):
        raise RankTableError(f"{folder} lacks {_names(absent)}; pass --workers N to wait for every worker")
    return [read_worker(files[number]) for number in numbers]


def read_worker(path: Path) -> Worker:
    settings = {setting.key: setting for setting in read_settings(path, "ip|host")}
    for key, example in (("ip", "0:ADDRESS,1:ADDRESS"), ("host", "ADDRESS")):
        if key not in settings or not settings[key].value:
            raise RankTableError(f"{path} has no {key}= value; it needs the line {key}={example}")
    host = settings["host"]
    if not re.fullmatch(rf"[\w.:=-]{{1,{MAX_SERVER_ID}}}", host.value):
        raise RankTableError(f"{host.place}: {quote(host.value)} is not a host's address or name; write the real one")
    return Worker(host.value, _devices(settings["ip"]))


def _devices(setting: Setting) -> dict[int, str | None]:
    # The platform escapes its commas for the shell, and the backslashes can reach the file.
    pairs = re.split("[,;]", setting.value.replace("\\", ""))
    devices: dict[int, str | None] = {}
    for pair in (word for part in pairs for word in ":".join(map(str.strip, part.split(":"))).split()):
        match = _PAIR.fullmatch(pair)
        if match is None:
            raise RankTableError(f"{setting.place}: can't read {quote(pair)}; write DEVICE:ADDRESS, as in 0:192.0.2.10")
        if int(match[1]) in devices:
            raise RankTableError(f"{setting.place}: device {int(match[1])} appears twice; list it once")
        devices[int(match[1])] = real_address(match[2] or "", setting.place)
    if not devices:
        raise RankTableError(f"{setting.place}: lists no device; write ip=0:ADDRESS,1:ADDRESS")
    return dict(sorted(devices.items()))


def _files_in(folder: Path) -> dict[int, Path]:
    files: dict[int, Path] = {}
    for path in sorted(folder.glob("*")):
        if (match := _NAME.fullmatch(path.name)) and files.setdefault(int(match[1]), path) != path:
            raise RankTableError(f"{path} and {files[int(match[1])]} describe the same worker; remove one")
    return files


def _wait_for(folder: Path, count: int, timeout: float) -> None:
    """Wait for the workers' files. They are not written atomically, so each must be whole and no longer change."""
    deadline = time.monotonic() + timeout
    previous: dict[int, str] = {}
    while True:
        files = _files_in(folder)
        texts = {number: read_text(path, MAX_BYTES).content for number, path in files.items() if number < count}
        if texts == previous and len(texts) == count and all(map(_is_whole, texts.values())):
            return
        if time.monotonic() >= deadline:
            if absent := set(range(count)) - set(texts):
                raise RankTableError(
                    f"timed out after {timeout:g} s: {folder} still lacks {_names(absent)} of {count} workers; "
                    "check that they started and share this folder"
                )
            return  # reading the unfinished file names what it lacks
        previous = texts
        time.sleep(_POLL_SECONDS)


def _is_whole(text: str) -> bool:
    return all(re.search(rf"\b{key}\W++\w", text, re.IGNORECASE) for key in ("ip", "host"))


def _names(numbers: set[int]) -> str:
    if len(numbers) > 8:
        return f"npu_N.info for N = {spans(numbers)}"
    return ", ".join(f"npu_{number}.info" for number in sorted(numbers))
