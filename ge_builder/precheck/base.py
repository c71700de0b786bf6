"""What a check is: a look at each host, a measurement on every rank, and a verdict from both."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ge_builder.cluster.tables.findings import spans
from ge_builder.precheck.job import Job

if TYPE_CHECKING:
    from ge_builder.precheck.peers import Peers

Status = Literal["passed", "warning", "failed", "skipped"]
Facts = dict[str, Any]
"""Plain JSON, since it travels between hosts."""


@dataclass
class Note:
    status: Literal["warning", "failed"]
    message: str
    ranks: Sequence[int] = ()
    node_rank: int | None = None


@dataclass
class Result:
    summary: str
    notes: list[Note] = field(default_factory=list)
    measurements: Facts = field(default_factory=dict)
    skipped: bool = False

    @property
    def status(self) -> Status:
        statuses = {note.status for note in self.notes}
        if "failed" in statuses:
            return "failed"
        return "skipped" if self.skipped else "warning" if statuses else "passed"


class Check:
    name: ClassVar[str]

    def on_host(self, job: Job, notes: list[Note]) -> Facts:
        """Look at this host before any rank starts, so that a fault which stops ranks from meeting is still named."""
        return {}

    def needs_ranks(self, job: Job, facts: Facts) -> bool:
        """Whether a job of one host has to start its ranks for this check."""
        return False

    def on_ranks(self, job: Job, hosts: Mapping[int, Facts], peers: Peers) -> Any:
        """Run on every rank, with each host's facts. Returns the same JSON on all of them."""
        return None

    def judge(self, job: Job, hosts: Mapping[int, Facts], measured: Any) -> Result:
        raise NotImplementedError


def python_command(module: str, *arguments: str) -> list[str]:
    """A `python -m` command that keeps the working folder, which may hold a user's `random.py`, off the path."""
    safe = [] if Path(__file__).resolve().parents[2] == Path.cwd() else ["-P"]
    return [sys.executable, *safe, "-m", module, *arguments]


def named(noun: str, numbers: Iterable[int]) -> str:
    """Numbers with their noun: `rank 3`, or `ranks 0-2, 5`."""
    unique = set(numbers)
    return f"{noun}{'s' * (len(unique) > 1)} {spans(unique)}"


def disagreement(values: Mapping[int, str], noun: str = "node") -> str | None:
    """Who has which value, or None if all have the same."""
    holders = defaultdict(list)
    for holder, value in values.items():
        holders[value].append(holder)
    if len(holders) < 2:
        return None
    return "; ".join(f"{value} on {named(noun, numbers)}" for value, numbers in holders.items())
