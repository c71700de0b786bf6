"""Find a prototype that agrees with a node in a file: ours, the one that the file records, or one made of its slots."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ge_builder.formats.conventions import DECLARING_TYPES, attr_type, slot_names
from ge_builder.ir import Attr, AttrType, Kind, Port, Proto
from ge_builder.ir.graph import NET_OUTPUT
from ge_builder.ops.registry import operators

_RECORDED = re.compile(
    r"_(?:in|out)put_name_(?:key|value)|_ir_(?:in|out)puts_(?:key|value)|_ir_attr_names|_opt_input"
    r"|__dynamic_(?:in|out)put_.*_cnt"
)


class Side(NamedTuple):
    """A node's inputs, or its outputs."""

    ports: tuple[Port, ...]
    counts: tuple[int, ...]

    @property
    def slots(self) -> int:
        return len(self.ports) - len(self.counts) + sum(self.counts)


class NodePorts(NamedTuple):
    proto: Proto
    inputs: Side
    outputs: Side


@functools.lru_cache(maxsize=4096)
def records_signature(attr_name: str) -> bool:
    return _RECORDED.fullmatch(attr_name) is not None


def resolve(op_type: str, recorded: Mapping[str, Any], inputs: int, outputs: int) -> NodePorts:
    """A node's prototype and ports, from the attributes of `records_signature` and the file's numbers of slots."""
    ours = operators()[op_type].proto if op_type in operators() else None
    if op_type == NET_OUTPUT:
        assert ours is not None
        return NodePorts(ours, Side(tuple(ours.inputs), (inputs,)), Side((), ()))
    if op_type in DECLARING_TYPES:  # their ports' names differ between GE's front ends, and mean nothing
        recorded = {}
    ins = _side("input", recorded, inputs, ours.inputs if ours else None)
    outs = _side("output", recorded, outputs, ours.outputs if ours else None)
    if ours is None:
        return NodePorts(Proto(ins.ports, outs.ports, name=op_type), ins, outs)
    same = (ins.ports, outs.ports) == (tuple(ours.inputs), tuple(ours.outputs))
    return NodePorts(ours if same else dataclasses.replace(ours, inputs=ins.ports, outputs=outs.ports), ins, outs)


def with_attrs(proto: Proto, ir_names: Sequence[str], attrs: Mapping[str, Any]) -> Proto:
    """`proto` with those of the file's IR attributes that it lacks and that the node sets."""
    kinds = ((name, attr_type(attrs[name])) for name in ir_names if name in attrs and name not in proto.attr)
    added = tuple((name, kind) for name, kind in kinds if kind is not None)
    return _extended(proto, added) if added else proto


@functools.lru_cache(maxsize=1024)
def _extended(proto: Proto, added: tuple[tuple[str, AttrType], ...]) -> Proto:
    return dataclasses.replace(proto, attrs=[*proto.attrs, *(Attr(name, kind) for name, kind in added)])


def list_of(kind: type, value: object) -> list[Any]:
    return value if isinstance(value, list) and all(type(item) is kind for item in value) else []


def _pairs(recorded: Mapping[str, Any], prefix: str) -> list[tuple[str, int]]:
    keys, values = list_of(str, recorded.get(f"{prefix}_key")), list_of(int, recorded.get(f"{prefix}_value"))
    return list(zip(keys, values, strict=True)) if len(keys) == len(values) == len(set(keys)) else []


def _side(side: str, recorded: Mapping[str, Any], slots: int, ours: Sequence[Port] | None) -> Side:
    kinds = dict(enumerate(Kind if side == "input" else (Kind.REQUIRED, Kind.DYNAMIC)))
    by_name = {port.name: port for port in ours or ()}
    theirs = [
        Port(name, by_name[name].dtypes if name in by_name else None, kinds.get(number, Kind.REQUIRED))
        for name, number in _pairs(recorded, f"_ir_{side}s")
    ]
    by_slot = {slot: name for name, slot in _pairs(recorded, f"_{side}_name")}
    names = [by_slot[slot] for slot in range(slots)] if all(slot in by_slot for slot in range(slots)) else None
    for ports in (theirs or None, ours):
        counts = None if ports is None else _counts(side, ports, recorded, slots, names)
        if ports is not None and counts is not None:
            return Side(tuple(ports), counts)
    if names is None:
        return Side(tuple(Port(f"_{side}_{slot}") for slot in range(slots)), ())
    return _from_names(names, by_name | {port.name: port for port in theirs})


def _counts(
    side: str, ports: Sequence[Port], recorded: Mapping[str, Any], slots: int, names: Sequence[str] | None
) -> tuple[int, ...] | None:
    """The lengths of the dynamic ports, or None if these ports don't fit the slots. Trailing ones may be left out."""
    dynamic = [port.name for port in ports if port.kind is Kind.DYNAMIC]
    spare = max(slots - len(ports) + len(dynamic), 0)
    stated = [recorded.get(f"__dynamic_{side}_{name}_cnt") for name in dynamic]
    candidates = [[n for n in stated if type(n) is int and 0 <= n <= slots]]
    if names is not None:
        candidates.append([sum(_is_element(slot_name, name) for slot_name in names) for name in dynamic])
    elif len(dynamic) == 1 or not spare:
        candidates.append([spare] * len(dynamic))
    for counts in candidates:
        expected = slot_names(ports, counts)
        if len(counts) == len(dynamic) and len(expected) >= slots and names in (None, expected[:slots]):
            return tuple(counts)
    return None


def _is_element(slot_name: str, port_name: str) -> bool:
    return slot_name.startswith(port_name) and slot_name[len(port_name) :].isdigit()


def _from_names(names: Sequence[str], known: Mapping[str, Port]) -> Side:
    """Ports in the order of the slots, for a file that does not keep them in IR order."""
    ports: list[Port] = []
    counts: list[int] = []
    for name in names:
        first_of = known.get(name.removesuffix("0"))
        if ports and ports[-1].kind is Kind.DYNAMIC and name == f"{ports[-1].name}{counts[-1]}":
            counts[-1] += 1
        elif first_of and first_of.kind is Kind.DYNAMIC:
            ports.append(first_of)
            counts.append(1)
        else:
            ports.append(known[name] if name in known and known[name].kind is not Kind.DYNAMIC else Port(name))
    return Side(tuple(ports), tuple(counts))
