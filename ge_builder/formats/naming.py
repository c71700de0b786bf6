"""The names and folders of dumps."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ge_builder._source import warn
from ge_builder.error import FormatError, GeWarning

_LONGEST_NAME = 254
_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_identity: dict[str, int | None] = {}

MOST_FILES, MOST_BYTES = "ge.maxDumpFileNum", "ge.maxDumpFileSize"
limits: dict[str, int] = {}
"""The values of those two options in this process; 0 is no limit."""


def set_identity(rank: int | None, device_id: int | None) -> None:
    """Say which rank and device this process is. For None, the variables RANK_ID and DEVICE_ID count."""
    _identity.update(RANK_ID=rank, DEVICE_ID=device_id)


def _identified(variable: str) -> int:
    if (given := _identity.get(variable)) is not None:
        return given
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() and len(value) < 10 else 0


def dump_folder() -> Path:
    """Where the dump variables say that dumps go. It may not exist yet."""
    pid, device = os.getpid(), _identified("DEVICE_ID")
    if base := os.environ.get("NPU_COLLECT_PATH"):
        return Path(base, "extra-info", "graph", f"{pid}_{device}")
    if base := os.environ.get("DUMP_GRAPH_PATH"):
        return Path(base, f"pid_{pid}_deviceid_{device}")
    return Path(os.environ.get("ASCEND_WORK_PATH", ""))


def next_index(prefix: str) -> int:
    """Each format counts its own dumps."""
    return next(_counters[prefix])


def dump_path(prefix: str, index: int, graph_id: int, suffix: str, extension: str, rank: int | None = None) -> Path:
    """GE's name for a dump, with the rank added so that no rank overwrites another's."""
    folder = dump_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        warn(f"can't make the dump folder {folder} ({error.strerror}); dumping to the current one", GeWarning)
        folder = Path()
    rank = rank or _identified("RANK_ID")
    ending = (f"_rank{rank}" if rank else "") + extension
    stem = re.sub(r'[/\\:*?"<>|\0]', "_", f"{prefix}_{index:08d}_graph_{graph_id}_{suffix}")
    cut = stem.encode(errors="replace")[: _LONGEST_NAME - len(ending)].decode(errors="ignore")
    return folder.absolute() / (cut + ending)


def air_path(path: str) -> Path:
    """Where `save_to_air` writes. As in GE, a bare file name goes under ASCEND_WORK_PATH."""
    return Path(path) if os.path.dirname(path) else Path(os.environ.get("ASCEND_WORK_PATH", ""), path)


def newest_dump() -> Path:
    """The last graph file written to the current folder, or to where the dump variables point."""
    places = [(Path(), ""), (Path(), "pid_*/")]
    below = {"NPU_COLLECT_PATH": "extra-info/graph/*/", "DUMP_GRAPH_PATH": "pid_*/", "ASCEND_WORK_PATH": ""}
    places += [(Path(os.environ[name]), folders) for name, folders in below.items() if os.environ.get(name)]
    patterns = ("ge_onnx_*.pbtxt", "ge_proto_*.txt", "*.air")
    files = [file for base, folders in places for x in patterns for file in base.glob(folders + x) if file.is_file()]
    if not files:
        raise FormatError(f"{Path.cwd()} has no {', '.join(patterns)}; name a file, or run with DUMP_GE_GRAPH=2 first")
    return max(files, key=lambda file: (file.stat().st_mtime_ns, file.name))
