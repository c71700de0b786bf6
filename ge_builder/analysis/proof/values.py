"""What a rank holds in one value, and how it came by it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import final

from ge_builder.analysis.proof.calls import Operation
from ge_builder.analysis.proof.segments import Sorted, Unfollowed
from ge_builder.analysis.proof.tensors import Tensor
from ge_builder.analysis.proof.terms import Unsupported
from ge_builder.ir import Array, Node, TensorType

_ORDER = itertools.count()


@final
class Held:
    """One output of one call on one rank. Rank -1 is the one-rank graph."""

    __slots__ = (
        "array",
        "at",
        "call",
        "formula",
        "group",
        "operands",
        "order",
        "rank",
        "site",
        "slot",
        "sorted",
        "type",
    )

    def __init__(
        self,
        rank: int,
        at: Node,
        x: TensorType,
        formula: Tensor | Callable[[], Tensor],
        operands: Sequence[Held | None] = (),
        call: Operation | None = None,
        slot: int = 0,
    ) -> None:
        self.rank, self.at, self.type = rank, at, x
        """`at` is the user's node, of which the call may be a part."""
        self.formula = formula
        """The tensor, or a function that gives it once it is needed."""
        self.operands, self.call, self.slot = operands, call, slot
        self.order = next(_ORDER)
        self.array: Array | None = None
        """The elements of an integer or bool constant."""
        self.sorted: Sorted | None = None
        """What stands in place of a formula for rows that are sorted by expert, and for the indices that sort them."""
        self.site: Hashable = None
        """For a constant, an input or a variable: where `Choices` decides which part it is."""
        self.group: tuple[str, str, int] | None = None
        """For the result of a collective: its reduction or "", its group, and that group's size."""

    @classmethod
    def routed(
        cls, rank: int, at: Node, x: TensorType, value: Tensor | Sorted | None, operands: Sequence[Held | None]
    ) -> Held:
        """A result of the laws of routed rows."""
        if isinstance(value, Tensor):
            return cls(rank, at, x, value, operands)

        def refuse() -> Tensor:
            raise Unsupported(f"it reads {at.label}, whose order depends on the routing")

        held = cls(rank, at, x, refuse, operands)
        held.sorted = Unfollowed() if value is None else value
        return held

    @property
    def tensor(self) -> Tensor:
        if not isinstance(self.formula, Tensor):
            self.formula = self.formula()
        return self.formula

    @property
    def sources(self) -> list[Held]:
        """The operands whose formulas went into it."""
        return [x for x in self.operands if x is not None and isinstance(x.formula, Tensor)]

    @property
    def is_plain(self) -> bool:
        """Whether its formula was needed, and is not that of rows that are sorted by expert."""
        return isinstance(self.formula, Tensor) and self.sorted is None

    @property
    def sums_ranks(self) -> bool:
        return self.group is not None and self.group[0] == "sum"
