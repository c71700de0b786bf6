"""Version 2.0, for the A5: a flat list of ranks, each with its place in every layer of the network."""

from __future__ import annotations

import re

from ge_builder.cluster.tables.entry import Entry, Extras
from ge_builder.cluster.tables.fields import Fields, parse_address
from ge_builder.cluster.tables.findings import Severity, quote

_DEVICE_IDS = range(65)
_REQUIRED = Severity.REFUSED


def read(top: Fields) -> list[Entry]:
    ranks = top.objects("rank_list")
    top.count("rank_count", len(ranks), "ranks in rank_list", _REQUIRED, quoted=False)
    return [_read_rank(rank) for rank in ranks]


def _read_rank(rank: Fields) -> Entry:
    rank_id = rank.number("rank_id", Severity.UNREADABLE, quoted=False)
    device_id = rank.number("device_id", Severity.UNUSABLE, _DEVICE_IDS, quoted=False)
    rank.number("local_id", _REQUIRED, _DEVICE_IDS, quoted=False)
    rank.port("device_port", quoted=False)
    rank.port("host_port", quoted=False)
    instance_id = None
    previous = -1
    for index, level in enumerate(_at_most(rank, "level_list", 8)):
        layer = level.number("net_layer", _REQUIRED, range(8), quoted=False)
        if layer is not None:
            if layer <= previous or (index == 0 and layer != 0):
                rank.findings.refuse(level.at("net_layer"), f"{layer} is out of order", "layers ascend from 0")
            previous = level.values["net_layer"] = layer
        name = _sized_text(level, "net_instance_id", range(1025))
        if layer == 0:
            instance_id = name
        if level.has("net_type"):
            _choice(level, "net_type", ("TOPO_FILE_DESC",) if layer == 0 else ("TOPO_FILE_DESC", "CLOS"))
        for address in _at_most(level, "rank_addr_list", 24, may_be_empty=True):
            _check_address(address)
    extras = Extras(rank.rest("rank_id", "device_id"))
    return Entry(rank.place, rank.at("rank_id"), rank_id, None, device_id, extras, net_instance_id=instance_id)


def _check_address(address: Fields) -> None:
    kind = _choice(address, "addr_type", ("EID", "IPV4", "IPV6"))
    text = _sized_text(address, "addr", range(1, 257))
    if kind and text:
        parsed = parse_address(text)
        if kind == "EID" and not re.fullmatch("[0-9a-fA-F]{32}", text):
            address.findings.refuse(address.at("addr"), f"{quote(text)} is not an EID", "write 32 hex digits")
        elif kind != "EID" and (parsed is None or kind != f"IPV{parsed.version}"):
            address.findings.refuse(address.at("addr"), f"{quote(text)} is not an {kind} address", "write the real one")
    ports = address.get("ports", _REQUIRED)
    if ports is not None and not (
        isinstance(ports, list) and len(ports) <= 16 and all(isinstance(port, str) for port in ports)
    ):
        address.findings.refuse(address.at("ports"), f"is {quote(ports)}", 'list up to 16 strings such as "0/4"')
    address.text("plane_id", free=True)


def _at_most(parent: Fields, key: str, most: int, *, may_be_empty: bool = False) -> list[Fields]:
    children = parent.objects(key, _REQUIRED, may_be_empty=may_be_empty)
    if len(children) > most:
        parent.findings.refuse(parent.at(key), f"has {len(children)} entries", f"list at most {most}")
    return children


def _sized_text(parent: Fields, key: str, lengths: range) -> str | None:
    text = parent.text(key, _REQUIRED, free=key != "addr")
    if text is not None and len(text) not in lengths:
        parent.findings.refuse(parent.at(key), f"has {len(text)} characters", f"use {lengths[0]}-{lengths[-1]}")
    return text


def _choice(parent: Fields, key: str, choices: tuple[str, ...]) -> str | None:
    text = parent.text(key, _REQUIRED)
    if text is not None and text not in choices:
        parent.findings.refuse(parent.at(key), f"is {quote(text)}", f"write {' or '.join(choices)}")
        return None
    return text
