"""An estimate's step as a Chrome trace, with the events of `ge-builder run --trace`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ge_builder._files import atomic_writer
from ge_builder.analysis.estimate.timeline import Track
from ge_builder.ir import Node

if TYPE_CHECKING:
    from ge_builder.analysis.estimate.result import Estimate

_MOST_RANKS = 16
"""In a larger job, only the first of the ranks that are alike is written."""


def write_trace(estimate: Estimate, path: str | os.PathLike[str]) -> None:
    with atomic_writer(path) as file:
        file.write(b'{"displayTimeUnit": "ms", "traceEvents": [')
        for position, event in enumerate(_events(estimate)):
            file.write((",\n" if position else "\n").encode() + json.dumps(event).encode())
        file.write(b"\n]}\n")


def _events(estimate: Estimate) -> Iterator[dict[str, Any]]:
    offset, named = 0.0, set()
    for step in estimate.steps.values():
        for track in step._tracks:
            ranks = track.ranks if len(estimate.ranks) <= _MOST_RANKS else track.ranks[:1]
            more = f" and {len(track.ranks) - 1} alike" * (len(ranks) < len(track.ranks))
            for rank in ranks:
                if rank not in named:
                    named.add(rank)
                    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}{more}"}, "pid": rank}
                for kind, node, started, seconds, more_args in _spans(track):
                    title = node.name + f" ({node.scope})" * bool(node.scope)
                    yield {
                        "ph": "X",
                        "cat": kind,
                        "name": f"waiting: {title}" if kind == "waiting" else title,
                        "ts": (offset + started) * 1e6,
                        "dur": seconds * 1e6,
                        "args": {"nodes": [node.label], **more_args},
                        "pid": rank,
                        "tid": int(kind != "compute"),
                    }
        offset += step.seconds


def _spans(track: Track) -> Iterator[tuple[str, Node, float, float, dict[str, str]]]:
    steps, times = track.program.walk.steps, track.program.times
    for run, started in track.runs:
        for index in run:
            seconds, bound = times[index]
            if seconds:
                yield "compute", steps[index].node, started, seconds, {"bound by": bound}
            started += seconds
    for index, arrived, started, ended in track.exchanges:
        if started > arrived:
            yield "waiting", steps[index].node, arrived, started - arrived, {}
        yield "transfer", steps[index].node, started, ended - started, {}
