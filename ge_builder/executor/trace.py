"""Record when each step of a rank ran, for `ge-builder run --trace`, which merges the ranks' files."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Sequence

from ge_builder.ir import Node

FOLDER_VARIABLE = "GE_BUILDER_TRACE_DIR"
COMPUTE, TRANSFER, WAITING, PREPARE = "compute", "transfer", "waiting", "prepare"
now = time.monotonic_ns  # one clock for all the processes of a host


class Recorder(threading.local):
    """Records spans in a file per thread, one line of JSON per run, so a killed rank keeps its finished runs."""

    def __init__(self, folder: str, rank: int, waited_ns: Callable[[], int]) -> None:
        """`waited_ns` is the running total of this process's waits for other ranks."""
        self._path = os.path.join(folder, f"{rank}.{threading.get_native_id()}.{now()}.jsonl")
        self._waited_ns = waited_ns
        self._events: list[tuple[str, int, int, int]] = []
        self._labels: dict[object, int] = {}
        self._new_labels: list[tuple[str, list[str]]] = []

    @classmethod
    def if_asked(cls, rank: int, waited_ns: Callable[[], int]) -> Recorder | None:
        folder, launched_as = os.environ.get(FOLDER_VARIABLE), os.environ.get("RANK_ID", "")
        # Every process that initialises with no rank table takes itself for rank 0.
        return cls(folder, int(launched_as) if launched_as.isdecimal() else rank, waited_ns) if folder else None

    def start(self) -> tuple[int, int]:
        return now(), self._waited_ns()

    def record(self, kind: str, what: str | Sequence[Node], start: tuple[int, int]) -> None:
        """Record a span from `start` until now. Its waiting time is drawn first, since the waits are only summed."""
        ended, waited = now(), self._waited_ns() - start[1] if kind == TRANSFER else 0
        key = what if isinstance(what, str) else what[0]
        if key not in self._labels:
            self._labels[key] = len(self._labels)
            self._new_labels.append((what, []) if isinstance(what, str) else _label(what))
        middle = min(start[0] + waited, ended)
        if waited:
            self._events.append((WAITING, self._labels[key], start[0], middle))
        self._events.append((kind, self._labels[key], middle, ended))

    def flush(self) -> None:
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"labels": self._new_labels, "events": self._events}) + "\n")
        self._new_labels, self._events = [], []


def _label(nodes: Sequence[Node]) -> tuple[str, list[str]]:
    last = nodes[-1]
    name = last.name if len(nodes) == 1 else f"{nodes[0].name} to {last.name}"
    return name + (f" ({last.scope})" if last.scope else ""), [node.label for node in nodes]
