"""Merge what the ranks recorded into one Chrome trace, and sum up each rank's time."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ge_builder._files import atomic_writer
from ge_builder.executor.trace import COMPUTE, FOLDER_VARIABLE, PREPARE, TRANSFER, WAITING

_BRIEF_NS = 1_000_000  # every run has a moment of preparation, to find its plan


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
    say(f"wrote {path}; open it in Perfetto" if totals else f"wrote {path}, which is empty: no Session ran on the CPU")


class _Span(NamedTuple):
    rank: int
    thread: int
    kind: str
    title: str
    nodes: list[str]
    started: int
    ended: int


def _spans(folder: Path) -> Iterator[_Span]:
    for name in sorted(os.listdir(folder)):
        rank, thread = map(int, name.split(".")[:2])
        labels: list[tuple[str, list[str]]] = []
        with open(folder / name, encoding="utf-8") as lines:
            whole = (line for line in lines if line.endswith("\n"))  # a killed rank may leave half a line
            for run in map(json.loads, whole):
                labels += run["labels"]
                for kind, label, started, ended in run["events"]:
                    title, nodes = labels[label]
                    yield _Span(rank, thread, kind, title, nodes, started, ended)


def _long_preparations(folder: Path) -> list[int]:
    """The times at which the host starts and stops having a rank that compiles or loads, by turns."""
    edges: list[int] = []
    for started, ended in sorted((span.started, span.ended) for span in _spans(folder) if span.kind == PREPARE):
        if ended - started < _BRIEF_NS:
            continue
        if edges and started <= edges[-1]:
            edges[-1] = max(edges[-1], ended)
        else:
            edges += [started, ended]
    return edges


def _pieces(span: _Span, edges: list[int]) -> Iterator[_Span]:
    """Waiting for a rank that is being prepared counts as preparation, or it would swamp the shares."""
    if span.kind != WAITING:
        yield span
        return
    first, last = bisect.bisect_right(edges, span.started), bisect.bisect_left(edges, span.ended)
    for index, (started, ended) in enumerate(itertools.pairwise([span.started, *edges[first:last], span.ended]), first):
        kind, prefix = (PREPARE, "waiting for a rank to prepare") if index % 2 else (WAITING, "waiting")
        yield span._replace(kind=kind, title=f"{prefix}: {span.title}", started=started, ended=ended)


def _events(folder: Path) -> Iterator[dict[str, Any]]:
    edges = _long_preparations(folder)
    for rank, spans in itertools.groupby(_spans(folder), lambda span: span.rank):
        yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}, "pid": rank}
        for span in (piece for whole in spans for piece in _pieces(whole, edges)):
            yield {
                "ph": "X",
                "cat": span.kind,
                "name": span.title,
                "ts": span.started / 1e3,
                "dur": (span.ended - span.started) / 1e3,
                "args": {"nodes": span.nodes},
                "pid": rank,
                "tid": span.thread,
            }
