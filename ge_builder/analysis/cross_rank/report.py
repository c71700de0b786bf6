"""What the cross-rank check found."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ge_builder import _html
from ge_builder.error import CollectiveMismatch, Deadlock
from ge_builder.exchange.wording import name_ranks

Kind: TypeAlias = Literal[
    "mismatch", "unmatched", "deadlock", "misfit", "invalid", "source", "order", "size", "sum", "not_compared"
]
Severity: TypeAlias = Literal["error", "warning", "note"]
_MILD: dict[Kind, Severity] = {
    "source": "warning",
    "order": "warning",
    "size": "warning",
    "sum": "warning",
    "not_compared": "note",
}
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    ranks: tuple[int, ...]
    """The world ranks that it concerns."""
    group: str | None = None

    @property
    def severity(self) -> Severity:
        return _MILD.get(self.kind, "error")

    def __str__(self) -> str:
        return f"{'could not compare' if self.severity == 'note' else self.severity}: {self.message}"


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a check, which is true when it has no error. Its text lists the findings and a summary."""

    findings: tuple[Finding, ...]
    world_size: int
    matched: int
    """How many collectives and transfers met their partners and showed no difference."""

    @property
    def errors(self) -> list[Finding]:
        return self._of("error")

    @property
    def warnings(self) -> list[Finding]:
        return self._of("warning")

    @property
    def not_compared(self) -> list[Finding]:
        return self._of("note")

    @property
    def ok(self) -> bool:
        return not self.errors

    def _of(self, severity: Severity) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == severity]

    def raise_for_errors(self) -> None:
        """Raise `Deadlock` if ranks only wait for each other, and `CollectiveMismatch` for any other error."""
        if errors := self.errors:
            kind = Deadlock if all(error.kind == "deadlock" for error in errors) else CollectiveMismatch
            raise kind("\n".join(error.message for error in errors[:_MOST_SHOWN]))

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        findings = [
            {"severity": x.severity, "kind": x.kind, "group": x.group, "ranks": list(x.ranks), "message": x.message}
            for x in self.findings
        ]
        return {"ok": self.ok, "world_size": self.world_size, "matched": self.matched, "findings": findings}

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines: list[str] = []
        for findings in (self.errors, self.warnings, self.not_compared):
            lines += map(str, findings[:_MOST_SHOWN])
            if len(findings) > _MOST_SHOWN:
                lines.append(f"... and {len(findings) - _MOST_SHOWN} more")
        return "\n".join([*lines, self._summary()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows: list[tuple[str, str, str]] = []
        for findings in (self.errors, self.warnings, self.not_compared):
            rows += [(x.severity, x.kind.replace("_", " "), x.message) for x in findings[:_MOST_SHOWN]]
            if len(findings) > _MOST_SHOWN:
                rows.append(("", "", f"... and {len(findings) - _MOST_SHOWN} more"))
        colour = _html.BAD if self.errors else _html.UNSURE if self.findings else _html.GOOD
        return _html.page(_html.heading(self._summary(), colour=colour), _html.table((), rows))

    def _summary(self) -> str:
        summary = [_some(len(self.errors), "error") if self.errors else "no errors"]
        if self.warnings:
            summary.append(_some(len(self.warnings), "warning"))
        if self.not_compared:
            summary.append("not everything could be compared")
        heading = f"{_some(self.world_size, 'rank')}, {_some(self.matched, 'call')} matched"
        return f"{heading}: {', '.join(summary)}"


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


class Findings:
    """Collects findings. What several ranks say in the same words becomes one."""

    def __init__(self) -> None:
        self._ranks: dict[tuple[Kind, str, str | None, bool], set[int]] = {}

    def add(self, kind: Kind, message: str, ranks: Iterable[int], group: str | None = None) -> None:
        """Add a finding whose `message` names its ranks."""
        self._ranks.setdefault((kind, message, group, False), set()).update(ranks)

    def add_on(self, rank: int, kind: Kind, message: str, group: str | None = None) -> None:
        """Add a finding for one rank. Its text will start with all the ranks that have the same `message`."""
        self._ranks.setdefault((kind, message, group, True), set()).add(rank)

    def all(self) -> tuple[Finding, ...]:
        return tuple(
            Finding(kind, f"{name_ranks(ranks)}: {message}" if after_ranks else message, tuple(sorted(ranks)), group)
            for (kind, message, group, after_ranks), ranks in self._ranks.items()
        )
