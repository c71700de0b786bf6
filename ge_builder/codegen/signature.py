"""The Python signature that GE's generator gives a prototype. Only here are IR names renamed."""

from __future__ import annotations

import keyword
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ge_builder.ir import Attr, AttrType, DataType, Kind, Port, Proto

_ANNOTATIONS = {
    AttrType.Int: "int",
    AttrType.Float: "float",
    AttrType.String: "str",
    AttrType.Bool: "bool",
    AttrType.Type: "DataType",
    AttrType.Tensor: "Tensor",
    AttrType.ListInt: "_Ints",
    AttrType.ListFloat: "_Sequence[float]",
    AttrType.ListString: "_Sequence[str]",
    AttrType.ListBool: "_Sequence[bool]",
    AttrType.ListType: "_Sequence[DataType]",
    AttrType.ListListInt: "_Sequence[_Ints]",
}
_USED_IN_BODIES = {"TensorHolder", "_call", "_cast", "_Holders", "_prototype", "_PROTOTYPES", "__debug__"}
RESERVED = frozenset(
    {
        *_USED_IN_BODIES,
        *("DataType", "Graph", "GraphBuilder", "Tensor", "TensorLike", "bool", "float", "int", "list", "str"),
        *("_Derived", "_Ints", "_NamedTuple", "_Sequence", "_dtypes", "_ir"),
    }
)
"""The names that a generated module needs for itself."""


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: str
    default: str | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.annotation}" + ("" if self.default is None else f" = {self.default}")


def literal(value: Any) -> str:
    """Python source for an attribute's value."""
    if isinstance(value, DataType):
        return f"DataType.{value.name}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value and "'" not in value else text


def unused(name: str, taken: Collection[str]) -> str:
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def _renamed(name: str, for_keyword: str, for_clash: str = "", inputs: Collection[str] = ()) -> str:
    if name in inputs:
        return f"{for_clash}_in_{name}" if keyword.iskeyword(name) else f"{for_clash}_{name}"
    return f"{for_keyword}_{name}" if keyword.iskeyword(name) else name


class _Names:
    """Hands out each name once. GE's own rules come first; a trailing underscore settles what they leave clashing."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)

    def claim(self, name: str) -> str:
        self._taken.add(name := unused(name, self._taken))
        return name


class FunctionSpec:
    """An operator's Python function. `derived` names the counts and dynamic outputs that a caller may leave out.

    `name` and `result_name` are those of the function and of its result's class, where the usual ones are taken.
    """

    def __init__(self, proto: Proto, derived: Collection[str] = (), name: str = "", result_name: str = "") -> None:
        self.proto, self.name = proto, name or proto.name
        self._result_name = result_name or f"{proto.name}Output"
        claim = _Names(*_USED_IN_BODIES, self._result_name).claim
        names = [port.name for port in proto.inputs]
        all_optional = all(port.kind is Kind.OPTIONAL for port in proto.inputs)
        # A default can't stand before a parameter that has none.
        trailing = not proto.has_dynamic_output and not proto.subgraphs
        last_needed = max((k for k, port in enumerate(proto.inputs) if port.kind is not Kind.OPTIONAL), default=-1)
        tensor = "TensorLike" if len(names) > 1 or all_optional else "TensorHolder"
        self.inputs = [
            Parameter(
                claim(_renamed(port.name, "in")),
                _annotation(port, tensor),
                "None" if trailing and k > last_needed else None,
            )
            for k, port in enumerate(proto.inputs)
        ]
        self.builder: Parameter | None = None
        if not names:
            self.builder = Parameter(claim("owner_graph_builder"), "GraphBuilder")
        elif all_optional:
            self.builder = Parameter(claim("owner_builder"), "GraphBuilder | None", "None" if trailing else None)
        self.counts = [
            Parameter(claim(f"{port.name}_num"), "int | None", "None")
            if port.name in derived and not proto.subgraphs
            else Parameter(claim(f"{port.name}_num"), "int")
            for port in proto.outputs
            if port.kind is Kind.DYNAMIC
        ]
        self.subgraphs = [
            Parameter(claim(_renamed(subgraph.name, "subgraph")), "_Sequence[Graph]" if subgraph.dynamic else "Graph")
            for subgraph in proto.subgraphs
        ]
        self.attrs = {
            attr.name: _attr_parameter(attr, claim(_renamed(attr.name, "attr", "attr", names)), attr.name in derived)
            for attr in sorted(proto.attrs, key=lambda attr: not attr.required)
        }
        claim = _Names("TensorHolder").claim
        fields = (_renamed(port.name, "out", "ref", names) for port in proto.outputs)
        self.fields = [
            # A named tuple's fields can't start with an underscore.
            Parameter(claim(f"out{field}" if field.startswith("_") else field), _result_annotation(port))
            for field, port in zip(fields, proto.outputs, strict=True)
        ]

    @property
    def returns(self) -> str:
        if len(self.fields) > 1:
            return self._result_name
        return self.fields[0].annotation if self.fields else "TensorHolder"

    @property
    def parameters(self) -> list[str]:
        positional = (*self.inputs, *([self.builder] if self.builder else []), *self.counts, *self.subgraphs)
        return [*map(str, positional), *(["*"] if self.attrs else []), *map(str, self.attrs.values())]


def _annotation(port: Port, tensor: str) -> str:
    return {Kind.REQUIRED: tensor, Kind.OPTIONAL: f"{tensor} | None", Kind.DYNAMIC: f"_Sequence[{tensor}]"}[port.kind]


def _result_annotation(port: Port) -> str:
    return "list[TensorHolder]" if port.kind is Kind.DYNAMIC else "TensorHolder"


def _attr_parameter(attr: Attr, name: str, derived: bool) -> Parameter:
    annotation = _ANNOTATIONS[attr.type]
    if derived:
        return (
            Parameter(name, "int | None", "None")
            if attr.required
            else Parameter(name, "int", f"_Derived({attr.default})")
        )
    if attr.type is AttrType.Tensor:
        return Parameter(name, annotation, "Tensor()")
    return Parameter(name, annotation, None if attr.required else literal(attr.default))
