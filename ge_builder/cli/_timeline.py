"""Merge what the ranks recorded into one Chrome trace, and sum up each rank's time."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ge_builder._files import atomic_writer
from ge_builder.executor.trace import COMPUTE, FOLDER_VARIABLE, TRANSFER, WAITING


@contextlib.contextmanager
def tracing(path: Path | None, say: Callable[[str], None]) -> Iterator[dict[str, str]]:
    """Yield the variables that make ranks record, and afterwards write the trace, also of a job that failed."""
    if path is None:
        yield {}
        return
    # The file is opened first, so that a path that can't be written fails before the job runs.
    with atomic_writer(path) as file, tempfile.TemporaryDirectory(prefix="ge-trace-") as folder:
        yield {FOLDER_VARIABLE: folder}
        totals: dict[int, Counter[str]] = defaultdict(Counter)
        file.write(b'{"displayTimeUnit": "ms", "traceEvents": [')
        for position, event in enumerate(_events(Path(folder))):
            file.write((",\n" if position else "\n").encode() + json.dumps(event).encode())
            if "dur" in event:
                totals[event["pid"]][event["cat"]] += event["dur"]
        file.write(b"\n]}\n")
    for rank, spent in sorted(totals.items()):
        whole = sum(spent[kind] for kind in (COMPUTE, TRANSFER, WAITING))
        shares = ", ".join(f"{kind} {spent[kind] / (whole or 1):.1%}" for kind in (COMPUTE, TRANSFER, WAITING))
        say(f"rank {rank}: {shares} of {whole / 1e3:,.1f} ms")
    say(f"wrote {path}; open it in Perfetto" if totals else f"wrote {path}, which is empty: no graph ran on the CPU")


def _events(folder: Path) -> Iterator[dict[str, Any]]:
    for name in sorted(os.listdir(folder)):
        rank, process = map(int, name.split(".")[:2])
        place = {"pid": rank, "tid": process}
        yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}, **place}
        labels: list[tuple[str, list[str]]] = []
        with open(folder / name, encoding="utf-8") as lines:
            for run in (
                json.loads(line) for line in lines if line.endswith("\n")
            ):  # a killed rank may leave half a line
                labels += run["labels"]
                for kind, label, started, ended in run["events"]:
                    title, nodes = labels[label]
                    yield {
                        "ph": "X",
                        "cat": kind,
                        "name": f"waiting: {title}" if kind == WAITING else title,
                        "ts": started / 1e3,
                        "dur": (ended - started) / 1e3,
                        "args": {"nodes": nodes},
                        **place,
                    }
