"""`io`: small and large reads and writes in the output folder, and whether the hosts really share it."""

from __future__ import annotations

import contextlib
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ge_builder.precheck.base import Check, Facts, Note, Result, named
from ge_builder.precheck.job import Job

if TYPE_CHECKING:
    from ge_builder.precheck.peers import Peers

_SMALL_BYTES, _SMALL_FILES, _SMALL_SECONDS = 4 << 10, 200, 1.0
_CHUNK_BYTES, _CHUNKS, _LARGE_SECONDS = 4 << 20, 16, 5.0
_SHARING_SECONDS = 3.0
_SLOW_RATIO = 5
_PREFIX = ".precheck-"
_RATES = {
    "small_write_files_per_s": "small writes",
    "small_read_files_per_s": "small reads",
    "large_write_mb_per_s": "large writes",
    "large_read_mb_per_s": "large reads",
}


class Io(Check):
    name = "io"

    def on_host(self, job: Job, notes: list[Note]) -> Facts:
        try:
            job.output.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=job.output) as folder:
                rates = _small_files(Path(folder)) | _large_file(Path(folder, "large"))
            return rates | {"free_bytes": shutil.disk_usage(job.output).free}
        except OSError as error:
            notes.append(Note("failed", f"can't write and read in {job.output}: {error.strerror or error}"))
            return {}

    def on_ranks(self, job: Job, hosts: Mapping[int, Facts], peers: Peers) -> Any:
        """The nodes that expect shared storage and can't see a file that rank 0 has made."""
        with contextlib.ExitStack() as stack:
            name = None
            if peers.rank == 0 and len(hosts) > 1 and hosts[0]:
                with contextlib.suppress(OSError):
                    name = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix=_PREFIX, dir=job.output)).name)
            token = peers.share(name and name.name)[0]
            blind = token is not None and job.shared_storage and not _appears(job.output, token)
            return sorted({node for node in peers.share(job.node_rank if blind else None) if node is not None})

    def judge(self, job: Job, hosts: Mapping[int, Facts], measured: Any) -> Result:
        notes = []
        if measured:
            problem = f"the output folder of {named('node', measured)} is not shared with node 0"
            notes.append(Note("warning", f"{problem}; mount it there, or pass --no-shared-storage"))
        working = {node: facts for node, facts in hosts.items() if facts}
        if not working:
            return Result("nothing could be measured", notes)
        usual = {key: statistics.median_high(facts[key] for facts in working.values()) for key in _RATES}
        for node, facts in working.items():
            if slow := [what for key, what in _RATES.items() if facts[key] * _SLOW_RATIO < usual[key]]:
                message = f"{' and '.join(slow)} are over {_SLOW_RATIO}x slower than the median"
                notes.append(Note("warning", message, node_rank=node))
        summary = "write/read: small files {:,.0f}/{:,.0f} a second, a large one {:,.0f}/{:,.0f} MB/s"
        rows = [{"node_rank": node, **facts} for node, facts in working.items()]
        return Result(summary.format(*usual.values()), notes, {"hosts": rows})


def _small_files(folder: Path) -> Facts:
    data = os.urandom(_SMALL_BYTES)
    paths: list[Path] = []
    start = time.perf_counter()
    while len(paths) < _SMALL_FILES and (not paths or time.perf_counter() - start < _SMALL_SECONDS):
        paths.append(folder / str(len(paths)))
        _write(paths[-1], data, 1)
    middle = time.perf_counter()
    for path in paths:
        _read(path, data, 1)
    return {
        "small_write_files_per_s": len(paths) / (middle - start),
        "small_read_files_per_s": len(paths) / (time.perf_counter() - middle),
    }


def _large_file(path: Path) -> Facts:
    chunk = os.urandom(_CHUNK_BYTES)
    start = time.perf_counter()
    count = _write(path, chunk, _CHUNKS)
    middle = time.perf_counter()
    _read(path, chunk, count)
    megabytes = count * len(chunk) / 1e6
    return {
        "large_write_mb_per_s": megabytes / (middle - start),
        "large_read_mb_per_s": megabytes / (time.perf_counter() - middle),
    }


def _write(path: Path, chunk: bytes, most: int) -> int:
    """Write through to the disk and drop the cached pages, so that reading measures the disk too."""
    deadline, count = time.monotonic() + _LARGE_SECONDS, 0
    with path.open("wb") as file:
        while count < most and (not count or time.monotonic() < deadline):
            file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            count += 1
        with contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return count


def _read(path: Path, chunk: bytes, count: int) -> None:
    with path.open("rb") as file:
        if any(file.read(len(chunk)) != chunk for _ in range(count)):
            raise OSError("a file read back other bytes than were written")


def _appears(folder: Path, name: str) -> bool:
    """A network file system may take a moment to show another host's file."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if name in os.listdir(folder):
                return True
        time.sleep(0.1)
    return False
