"""The results as one table for people, and as JSON for programs."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import Mapping
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from ge_builder import __version__
from ge_builder._files import write_atomically
from ge_builder._text import printable_lines
from ge_builder.precheck.base import Note, Result, Status
from ge_builder.precheck.job import Job

VERSION = 1
"""Of the report's format. It changes only when a key goes away or changes its meaning."""
_MOST_NOTES = 20
_COLOURS = {"passed": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def overall(results: Mapping[str, Result]) -> Status:
    statuses = {result.status for result in results.values()}
    worst_first: tuple[Status, ...] = ("failed", "warning", "passed", "skipped")
    return next(status for status in worst_first if status in statuses)


def write(job: Job, results: Mapping[str, Result]) -> Path:
    """Each host writes a file of its own name, so none replaces another's in a shared folder."""
    document = {
        "version": VERSION,
        "ge_builder": __version__,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "status": overall(results),
        "node_rank": job.node_rank,
        "world_size": len(job.table),
        "servers": job.table.servers,
        "rank_table": job.table.path and str(job.table.path.absolute()),
        "parallel_sizes": dataclasses.asdict(job.parallelism),
        "checks": [
            {
                "name": name,
                "status": result.status,
                "summary": result.summary,
                "findings": [dataclasses.asdict(note) for note in result.notes],
                "measurements": result.measurements,
            }
            for name, result in results.items()
        ],
    }
    path = job.output / f"precheck_report{f'_node{job.node_rank}' if job.node_rank else ''}.json"
    write_atomically(path, json.dumps(document, indent=2) + "\n")
    return path


def table(job: Job, results: Mapping[str, Result]) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    grid.add_column("check", no_wrap=True)
    grid.add_column("status", no_wrap=True)
    grid.add_column("details", overflow="fold")
    for name, result in results.items():
        notes = sorted(result.notes, key=lambda note: note.status != "failed")
        lines = [Text(printable_lines(result.summary)), *(_line(job, note) for note in notes[:_MOST_NOTES])]
        if len(notes) > _MOST_NOTES:
            lines.append(Text(f"and {len(notes) - _MOST_NOTES} more in the report"))
        grid.add_row(name, Text(result.status, _COLOURS[result.status]), Text("\n").join(lines))
    return grid


def _line(job: Job, note: Note) -> Text:
    host = f"node {note.node_rank}: " if note.node_rank is not None and len(job.table.servers) > 1 else ""
    message = printable_lines(note.message)
    return Text(f"- {host}{message}", _COLOURS[note.status])
