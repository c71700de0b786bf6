"""What is wrong with a table: where, how badly, and how to mend it."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ge_builder._text import first_few, printable


class Severity(enum.IntEnum):
    WARNING = 0  # HCCL accepts it, and the job may still suffer
    REFUSED = 1  # HCCL refuses it, but the meaning is plain
    UNUSABLE = 2  # the ranks can be listed, but not started
    UNREADABLE = 3  # not even the ranks are certain


@dataclass(frozen=True)
class Finding:
    severity: Severity
    place: str
    problem: str
    fix: str

    @property
    def is_error(self) -> bool:
        """Whether HCCL refuses the table for this."""
        return self.severity > Severity.WARNING

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}; {self.fix}"


class Findings(list[Finding]):
    def warn(self, place: str, problem: str, fix: str) -> None:
        self.append(Finding(Severity.WARNING, place, problem, fix))

    def refuse(self, place: str, problem: str, fix: str, severity: Severity = Severity.REFUSED) -> None:
        self.append(Finding(severity, place, problem, fix))

    def give_up(self, place: str, problem: str, fix: str) -> None:
        self.append(Finding(Severity.UNREADABLE, place, problem, fix))


def summary(findings: Sequence[Finding], most: int = 5) -> str:
    lines = [f"\n  {finding}" for finding in findings[:most]]
    if len(findings) > most:
        lines.append(f"\n  and {len(findings) - most} more, which `ge-builder rank-table validate` lists")
    return "".join(lines)


def quote(value: object) -> str:
    """A value as the file spells it, cut short and safe to print on a terminal."""
    text = json.dumps(value, ensure_ascii=False)
    return printable(text if len(text) <= 80 else f"{text[:77]}...")


def spans(numbers: Iterable[int], most: int = 12) -> str:
    """Numbers as ranges: `0-3, 7` for 0, 1, 2, 3 and 7."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return first_few((first if first == last else f"{first}-{last}" for first, last in runs), most)
