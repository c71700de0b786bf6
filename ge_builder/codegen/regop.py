"""Write a prototype as a REG_OP declaration."""

from __future__ import annotations

import json
from typing import Any

from ge_builder.ir import Attr, AttrType, DataType, Kind, Port, Proto
from ge_builder.ops.declare import NAMED_SETS

_PREFIXES = {Kind.REQUIRED: "", Kind.OPTIONAL: "OPTIONAL_", Kind.DYNAMIC: "DYNAMIC_"}
_LONG_SETS = {dtypes: name for name, dtypes in NAMED_SETS.items() if len(dtypes) > 4}


def declaration_of(proto: Proto) -> str:
    clauses = [
        *(_port("INPUT", port) for port in proto.inputs),
        *(_port("OUTPUT", port) for port in proto.outputs),
        *map(_attr, proto.attrs),
        *(f"{'DYNAMIC_' * subgraph.dynamic}GRAPH({subgraph.name})" for subgraph in proto.subgraphs),
        f"OP_END_FACTORY_REG({proto.name})",
    ]
    return "\n    .".join([f"REG_OP({proto.name})", *clauses])


def _port(side: str, port: Port) -> str:
    if port.dtypes is None or port.dtypes in _LONG_SETS:
        types = f"TensorType::{'ALL' if port.dtypes is None else _LONG_SETS[port.dtypes]}()"
    else:
        types = f"TensorType({_value(sorted(port.dtypes))})"
    return f"{_PREFIXES[port.kind]}{side}({port.name}, {types})"


def _attr(attr: Attr) -> str:
    if attr.required:
        return f"REQUIRED_ATTR({attr.name}, {attr.type.value})"
    default = "Tensor()" if attr.type is AttrType.Tensor else _value(attr.default)
    return f"ATTR({attr.name}, {attr.type.value}, {default})"


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"{{{', '.join(map(_value, value))}}}"
    return value.name if isinstance(value, DataType) else json.dumps(value, ensure_ascii=False)
