"""An operator's prototype: what a REG_OP declaration says, in IR order and with IR names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cached_property
from typing import Any

from ge_builder.ir.dtypes import DataType


class Kind(IntEnum):
    REQUIRED = 0
    OPTIONAL = 1
    DYNAMIC = 2


class AttrType(Enum):
    """Named as in REG_OP."""

    Int = "Int"
    Float = "Float"
    String = "String"
    Bool = "Bool"
    Type = "Type"
    Tensor = "Tensor"
    ListInt = "ListInt"
    ListFloat = "ListFloat"
    ListString = "ListString"
    ListBool = "ListBool"
    ListType = "ListType"
    ListListInt = "ListListInt"


@dataclass(frozen=True)
class Port:
    name: str
    dtypes: frozenset[DataType] | None = None
    """None where the prototype does not restrict them."""
    kind: Kind = Kind.REQUIRED


@dataclass(frozen=True)
class Attr:
    name: str
    type: AttrType
    default: Any = None
    """None for a required attribute. A Tensor attribute has no default value, and is never required."""

    @property
    def required(self) -> bool:
        return self.default is None and self.type is not AttrType.Tensor


@dataclass(frozen=True)
class Subgraph:
    name: str
    dynamic: bool = False


@dataclass(frozen=True, eq=False)
class Proto:
    inputs: Sequence[Port] = ()
    outputs: Sequence[Port] = ()
    attrs: Sequence[Attr] = ()
    subgraphs: Sequence[Subgraph] = ()
    name: str = ""

    @cached_property
    def attr(self) -> dict[str, Attr]:
        return {attr.name: attr for attr in self.attrs}

    @cached_property
    def required_attrs(self) -> tuple[str, ...]:
        return tuple(attr.name for attr in self.attrs if attr.required)

    @cached_property
    def plain_input_slots(self) -> Sequence[tuple[Port, None]]:
        return [(port, None) for port in self.inputs]

    @cached_property
    def has_dynamic_input(self) -> bool:
        return any(port.kind is Kind.DYNAMIC for port in self.inputs)

    @cached_property
    def has_dynamic_output(self) -> bool:
        return any(port.kind is Kind.DYNAMIC for port in self.outputs)
