"""Version 2.0, for the A5: a flat list of ranks, each with its place in every layer of the network."""

from __future__ import annotations

import re
from collections import defaultdict

from ge_builder.cluster.tables.entry import Entry, Extras
from ge_builder.cluster.tables.fields import Fields, Unique, parse_address
from ge_builder.cluster.tables.findings import Findings, Severity, quote

_SPARE = 64
"""The `local_id` of the spare NPU, which stands in for the one that `replaced_local_id` names."""
_DEVICE_IDS = range(_SPARE + 1)
_REQUIRED = Severity.REFUSED
_MOST_PORTS = _MOST_BACKUPS = 16


def read(top: Fields) -> list[Entry]:
    ranks = top.objects("rank_list")
    top.count("rank_count", len(ranks), "ranks in rank_list", _REQUIRED, quoted=False)
    if (detour := top.get("detour")) not in (None, "", "true", "false"):
        top.findings.refuse("detour", f"is {quote(detour)}", 'write "true" or "false"')
    reader = _Reader(top.findings)
    entries = [reader.rank(rank) for rank in ranks]
    reader.check_spare()
    return entries


class _Reader:
    """Reads the ranks, and holds each against those before it."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._local_ids: dict[str | None, Unique] = defaultdict(
            lambda: Unique(findings, "give each rank of a layer-0 net_instance_id its own NPU")
        )
        self._address_counts: dict[tuple[int | None, str | None], tuple[int, str]] = {}
        self._in_use: set[int | None] = set()
        self._spares: list[tuple[Fields, int | None]] = []

    def rank(self, rank: Fields) -> Entry:
        rank_id = rank.number("rank_id", Severity.UNREADABLE, quoted=False)
        device_id = rank.number("device_id", Severity.UNUSABLE, _DEVICE_IDS, quoted=False)
        local_id = rank.number("local_id", _REQUIRED, _DEVICE_IDS, quoted=False)
        self._in_use.add(local_id)
        if local_id == _SPARE:
            self._spares.append((rank, rank.number("replaced_local_id", _REQUIRED, range(_SPARE), quoted=False)))
            _keep_as_number(rank, "replaced_local_id")
        rank.port("device_port", quoted=False)
        rank.port("host_port", quoted=False)
        instance_id = self._levels(rank)
        self._local_ids[instance_id].add(local_id, rank.at("local_id"))
        if not isinstance(control := rank.get("control_plane"), dict | None):
            self._findings.refuse(rank.at("control_plane"), f"is {quote(control)}", "write one object")
        elif control is not None:
            plane = Fields(dict(control), rank.at("control_plane"), self._findings)
            _check_address(plane)
            plane.number("listen_port", _REQUIRED, range(1, 65537), quoted=False)
        extras = Extras(rank.rest("rank_id", "device_id"))
        return Entry(rank.place, rank.at("rank_id"), rank_id, None, device_id, extras, net_instance_id=instance_id)

    def _levels(self, rank: Fields) -> str | None:
        """Check a rank's layers, and return its instance in layer 0."""
        instance_id, previous = None, -1
        for index, level in enumerate(_at_most(rank, "level_list", 8)):
            layer = level.number("net_layer", _REQUIRED, range(8), quoted=False)
            if layer is not None:
                if layer <= previous or (index == 0 and layer != 0):
                    self._findings.refuse(level.at("net_layer"), f"{layer} is out of order", "layers ascend from 0")
                previous = level.values["net_layer"] = layer
            name = level.name("net_instance_id", _REQUIRED, range(1, 1025))
            if layer == 0:
                instance_id = name
            if level.has("net_type"):
                _choice(level, "net_type", ("TOPO_FILE_DESC",) if layer == 0 else ("TOPO_FILE_DESC", "CLOS"))
            level.text("net_attr", free=True)
            addresses, place = _at_most(level, "rank_addr_list", 24, may_be_empty=True), level.at("rank_addr_list")
            count, first = self._address_counts.setdefault((layer, name), (len(addresses), place))
            if count != len(addresses):
                problem = f"has {len(addresses)} entries, and {first} of the same instance has {count}"
                self._findings.refuse(place, problem, "give every rank of a net_instance_id the same number")
            ports = Unique(self._findings, "within a layer, a port belongs to one address")
            for address in addresses:
                _check_backups(address, _check_address(address))
                _check_ports(address, ports)
                address.name("plane_id", None, range(1025))
        return instance_id

    def check_spare(self) -> None:
        for index, (rank, replaced) in enumerate(self._spares):
            if index:
                problem = f"{_SPARE} is a second spare NPU, after {self._spares[0][0].place}"
                self._findings.refuse(rank.at("local_id"), problem, "a table has at most one")
            elif replaced is not None and replaced in self._in_use:
                problem = f"{replaced} is still the local_id of a rank"
                self._findings.refuse(rank.at("replaced_local_id"), problem, "name the NPU that was taken out")


def _keep_as_number(parent: Fields, key: str) -> None:
    if str(parent.values.get(key)).isdecimal():
        parent.values[key] = int(parent.values[key])


def _check_address(address: Fields) -> str | None:
    """Check `addr` against `addr_type`, and return that type."""
    kind = _choice(address, "addr_type", ("EID", "IPV4", "IPV6"))
    text = address.text("addr", _REQUIRED)
    if kind == "EID" and text is not None and not re.fullmatch("[0-9a-fA-F]{32}", text):
        address.findings.refuse(address.at("addr"), f"{quote(text)} is not an EID", "write 32 hex digits")
    elif kind not in (None, "EID") and text is not None and not _is_ip(text, kind):
        address.findings.refuse(address.at("addr"), f"{quote(text)} is not an {kind} address", "write the real one")
    return kind


def _is_ip(text: object, kind: str | None) -> bool:
    parsed = parse_address(text) if isinstance(text, str) else None
    return parsed is not None and kind == f"IPV{parsed.version}"


def _check_backups(address: Fields, kind: str | None) -> None:
    backups = address.get("backup_addr")
    if backups is not None and not (
        isinstance(backups, list) and len(backups) <= _MOST_BACKUPS and all(_is_ip(text, kind) for text in backups)
    ):
        fix = "remove it: an EID has no backup" if kind == "EID" else f"list up to {_MOST_BACKUPS} {kind} addresses"
        address.findings.refuse(address.at("backup_addr"), f"is {quote(backups)}", fix)


def _check_ports(address: Fields, seen: Unique) -> None:
    if (ports := address.get("ports", _REQUIRED)) is None:
        return
    are_names = isinstance(ports, list) and all(isinstance(port, str) and 1 <= len(port) <= 32 for port in ports)
    if not (are_names and 1 <= len(set(ports)) <= _MOST_PORTS):
        fix = f'list 1-{_MOST_PORTS} strings such as "0/4", of 1-32 characters each'
        address.findings.refuse(address.at("ports"), f"is {quote(ports)}", fix)
        return
    for port in ports:
        seen.add(port, address.at("ports"))


def _at_most(parent: Fields, key: str, most: int, *, may_be_empty: bool = False) -> list[Fields]:
    children = parent.objects(key, _REQUIRED, may_be_empty=may_be_empty)
    if len(children) > most:
        parent.findings.refuse(parent.at(key), f"has {len(children)} entries", f"list at most {most}")
    return children


def _choice(parent: Fields, key: str, choices: tuple[str, ...]) -> str | None:
    text = parent.text(key, _REQUIRED)
    if text is not None and text not in choices:
        parent.findings.refuse(parent.at(key), f"is {quote(text)}", f"write {' or '.join(choices)}")
        return None
    return text
