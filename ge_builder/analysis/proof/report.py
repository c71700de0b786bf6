"""What the proof found."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from ge_builder import _html
from ge_builder.error import ShardingError
from ge_builder.ir import Node

Verdict: TypeAlias = Literal["proved", "refuted", "undecided"]


class Operand(NamedTuple):
    port: str
    type: str
    holds: str


@dataclass(frozen=True)
class Culprit:
    """The first wrong node of a refutation, or the node at which an undecided proof ends."""

    name: str
    op_type: str
    scope: str
    file: str
    line: int
    """0 where the graph's file has no lines."""
    rank: int | None
    """None for a node of the one-rank graph."""
    operands: tuple[Operand, ...] = ()

    @classmethod
    def of(cls, node: Node, rank: int, operands: tuple[Operand, ...] = ()) -> Culprit:
        file, line = node.source or ("", 0)
        return cls(node.name, node.op_type, node.scope, file, line, None if rank < 0 else rank, operands)


@dataclass(frozen=True, repr=False)
class Proof:
    """True when the verdict is "proved". Its text says what was found."""

    verdict: Verdict
    world_size: int
    reason: str
    node: Culprit | None = None
    kind: str | None = None
    """For a refutation, the kind of mistake, such as "missing reduction"."""
    evidence: str = ""
    """For a refutation, how an output was seen to differ."""
    notes: tuple[str, ...] = ()
    _splits: Callable[[int], Mapping[str, str]] | None = field(default=None, compare=False)
    _is_final: bool = field(default=False, compare=False)
    """For an undecided proof of some layers, whether that of all the layers could decide no more."""

    @property
    def ok(self) -> bool:
        return self.verdict == "proved"

    def splits(self, rank: int = 0) -> Mapping[str, str]:
        """How a rank holds each value, by its name, such as "MatMul_3:0": "whole", "partial sum" or which part."""
        return {} if self._splits is None else self._splits(rank)

    def raise_for_errors(self) -> None:
        """Raise `ShardingError` unless the verdict is "proved"."""
        if not self.ok:
            raise ShardingError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """The proof in JSON's types."""
        node = self.node and vars(self.node) | {"operands": [x._asdict() for x in self.node.operands]}
        return {
            "verdict": self.verdict,
            "ok": self.ok,
            "world_size": self.world_size,
            "kind": self.kind,
            "node": node,
            "reason": self.reason,
            "evidence": self.evidence,
            "notes": list(self.notes),
        }

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        operands = self.node.operands if self.node else ()
        widths = [max((len(x[column]) for x in operands), default=0) for column in (0, 1)]
        lines = [f"  {x.port:{widths[0]}}  {x.type:{widths[1]}}  {x.holds}" for x in operands]
        lines += [f"  Mistake: {self.kind}."] * bool(self.kind) + [f"  Seen {self.evidence}."] * bool(self.evidence)
        lines += [f"note: {note}" for note in self.notes]
        return "\n".join([f"{self.verdict}: {textwrap.indent(self.reason, '  ').lstrip()}", *lines])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        colour = {"proved": _html.GOOD, "refuted": _html.BAD, "undecided": _html.UNSURE}[self.verdict]
        facts = [("mistake", self.kind), ("seen", self.evidence), *(("note", note) for note in self.notes)]
        return _html.page(
            _html.heading(f"{self.verdict}:", self.reason, colour),
            _html.table(("operand", "type", "holds"), self.node.operands if self.node else ()),
            _html.table((), [(name, text) for name, text in facts if text]),
        )
