"""The notation that an operator's `index_rule` hook answers in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from ge_builder.ops.base import Op

Axes: TypeAlias = str | Sequence[str]
"""One tensor's axes. For a dynamic port, those of all its tensors, or a list with those of each."""


@dataclass(slots=True)
class IndexRule:
    """The axes of each port, by name, as products of factors, as in einsum.

    | Axis          | Meaning                                                                                  |
    |---------------|------------------------------------------------------------------------------------------|
    | `m`           | The factor m. An operand's axis of size 1 broadcasts along it                            |
    | `(h d)`       | A product, the outermost factor first                                                    |
    | `[q | (h d)]` | Pieces laid end to end                                                                   |
    | `_`, `2`      | A factor of its own that stays whole: of any size, or of that size, as in `(2 f)`        |
    | `...`         | All other axes, which broadcast from the right with the `...` of the other ports         |

    A factor that a result has *passes through*: the call on a range of it gives that range of the result, while
    tensors and pieces without the factor stay as they are. A factor that no result has stays whole, unless it is
    `reduced` or `indexed`. A port that is left out stays whole, and one that is absent from the call is ignored.

        IndexRule({"x1": "... m k", "x2": "... k n", "bias": "n"}, {"y": "... m n"},
                  reduced={"k": "sum"}, linear=["x1", "x2"], added=["bias"], product=True)
    """

    inputs: Mapping[str, Axes]
    outputs: Mapping[str, Axes]
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes of factors that the shapes alone don't determine."""
    whole: str = ""
    """Factors that can't be split although a result has them, such as a norm's axis: `"h"`, or `"..."`."""
    reduced: Mapping[str, str] = field(default_factory=dict)
    """Factors whose parts' results combine by "sum", "max", "min" or "prod"."""
    indexed: Mapping[str, str] = field(default_factory=dict)
    """Factors, each with the port whose every element picks one index of it; a negative one must be an error.

    A part shifts the indices and ignores those outside it. If no result has the factor, as in a gather, the parts'
    results add up. If one has, as in a scatter, each part is written alone.
    """
    linear: Sequence[str] = ()
    """Sets of ports that all results are linear in, over the reals: `["x1", "x2"]` for Mul, `["x1 x2"]` for Add."""
    added: Sequence[str] = ()
    """Ports that add a term of their own, such as a bias. Of the parts of a sum, one gets them and the others zeros."""
    states: Mapping[str, str] = field(default_factory=dict)
    """Attributes and constant inputs that state sizes, each with its entries as axes: `{"num_heads": "(g r)"}`.

    An entry `_` stays as it is, and a number is itself. A part restates the others.
    """
    copies: bool = False
    """Whether each element of a result is the operand's element of the same indices, or 0 where no operand has them.

    A factor that no result has is then dropped, so a part may hold any range of it.
    """
    reshapes: bool = False
    """Whether the result is the first operand's elements in the same row-major order."""
    product: bool = False
    """Whether the result is the product of the `linear` operands, summed over `reduced`, plus the `added` ones."""


def elementwise(op: Op, **properties: Any) -> IndexRule:
    """The rule of an operator that works on each element alone, with broadcasting."""
    inputs, outputs = ({port.name: "..." for port in ports} for ports in (op.proto.inputs, op.proto.outputs))
    return IndexRule(inputs, outputs, **properties)


def axes(rank: int, replaced: Mapping[int, str] | None = None) -> str:
    """`a0 a1 a2`, with the `replaced` axes spelt otherwise; "" drops one. Negative axes count from the end."""
    others = {axis % rank: text for axis, text in (replaced or {}).items()}
    return " ".join(others.get(axis, f"a{axis}") for axis in range(rank))
