"""Attribute values: convert what callers pass, and check what nodes hold."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ge_builder.error import OperatorError
from ge_builder.ir import Attr, AttrType, DataType, Node, TensorData
from ge_builder.ops.base import Op

_FLOAT32 = struct.Struct("<f")  # the native form gives infinity for a number too large, not an error


def to_int(value: Any) -> int:
    number = int(value) if isinstance(value, np.bool_) else int(operator.index(value))
    if not -(2**63) <= number < 2**63:
        raise OverflowError(f"{number} does not fit in 64 bits")
    return number


def to_float(value: Any) -> float:
    """Rounded to float32, as GE stores it."""
    if isinstance(value, str | bytes):
        raise TypeError
    rounded: float = _FLOAT32.unpack(_FLOAT32.pack(value))[0]
    return rounded


def _to_bool(value: Any) -> bool:
    return bool(value if isinstance(value, np.bool_) else operator.index(value))


def _only(kind: type) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError
        return str(value) if kind is str else value

    return convert


def _list_of(convert: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    def convert_all(values: Any) -> list[Any]:
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError
        return [convert(value) for value in values]

    return convert_all


CONVERTERS: dict[AttrType, Callable[[Any], Any]] = {
    AttrType.Int: to_int,
    AttrType.Float: to_float,
    AttrType.String: _only(str),
    AttrType.Bool: _to_bool,
    AttrType.Type: _only(DataType),
    AttrType.Tensor: _only(TensorData),
    AttrType.ListInt: _list_of(to_int),
    AttrType.ListFloat: _list_of(to_float),
    AttrType.ListString: _list_of(_only(str)),
    AttrType.ListBool: _list_of(_to_bool),
    AttrType.ListType: _list_of(_only(DataType)),
    AttrType.ListListInt: _list_of(_list_of(to_int)),
}
"""Each gives the value as a node stores it, or raises one of `BAD_VALUE`."""
BAD_VALUE = (TypeError, OverflowError, struct.error)


def default_of(attr: Attr) -> Any:
    """The default as a node would store it; None if there is none."""
    return to_float(attr.default) if attr.type is AttrType.Float and attr.default is not None else attr.default


def is_default(attr: Attr, stored: Any) -> bool:
    return bool(stored == default_of(attr))


def attr_value(node: Node, name: str) -> Any:
    """An attribute's stored value, or else its default, or else None."""
    if name in node.attrs or name not in node.proto.attr:
        return node.attrs.get(name)
    return default_of(node.proto.attr[name])


def attr_equals(node: Node, name: str, wanted: Any) -> bool:
    return bool(attr_value(node, name) == (to_float(wanted) if isinstance(wanted, float) else wanted))


def check_attrs(op: Op) -> None:
    """Raise for an attribute that is missing, of the wrong type (after an edit, or from a file) or invalid."""
    proto, attrs = op.proto, op.node.attrs
    if not proto.attrs:
        return
    for name in proto.required_attrs:
        if name not in attrs and name not in op.__dict__:
            raise OperatorError(f"its required attribute {name} is missing")
    for name, value in attrs.items():
        if name in proto.attr:
            kind = proto.attr[name].type
            try:
                CONVERTERS[kind](value)
            except BAD_VALUE:
                raise OperatorError(f"its attribute {name} must be of type {kind.value}, not {value!r:.80}") from None
    for name, valid in op.choices.items():
        if (value := getattr(op, name)) not in valid:
            raise OperatorError(f"{name}={value!r} is not valid; use one of {', '.join(map(repr, valid))}")
    op.check_attrs()


def refusal_of(op: Op) -> str:
    """Why the CPU refuses an input or attribute that this call gives, or an empty string."""
    node = op.node
    if not op.refuses and node.proto is op.proto:
        return ""
    given = [port.name for (port, _), value in zip(node.input_ports(), node.inputs, strict=False) if value is not None]
    for attr in node.proto.attrs:
        default = op.proto.attr.get(attr.name, attr).default
        usual = (default, to_float(default)) if attr.type is AttrType.Float and default is not None else (default,)
        if attr.name in node.attrs and node.attrs[attr.name] not in usual:
            given.append(attr.name)
    known = {port.name for port in op.proto.inputs} | set(op.proto.attr)
    for name in given:
        if name in op.refuses or name not in known:
            reason = op.refuses.get(name, "the prototype that the CPU follows has no such input or attribute")
            return f"{name} can't run on the CPU: {reason}"
    return ""
