"""The master's address, where the hosts rendezvous, and the address of this host that carries the data."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ge_builder.cluster import RankTable
from ge_builder.cluster.placement import DEFAULT_MASTER_PORT
from ge_builder.error import InvalidValueError

_SIOCGIFADDR = 0x8915


class Master(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class TableAtStore(RankTable):
    """A table that ranks have made through the program's own store, where their hosts can meet as well."""

    master: Master


def master_of(table: RankTable) -> Master:
    if isinstance(table, TableAtStore):
        return table.master
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if not host:
        raise InvalidValueError(
            f"the rank table has {len(table.servers)} servers, and no address is contacted because a table lists it. "
            f"Say where the others reach {table.servers[0]!r}, in MASTER_ADDR or with `ge-builder run --master-addr`"
        )
    if port and not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise InvalidValueError(f"MASTER_PORT is {port!r}; set it to a number from 1 to 65535")
    return Master(host.strip("[]"), int(port or DEFAULT_MASTER_PORT))


def chosen_address() -> str | None:
    """The address that HCCL_IF_IP or else HCCL_SOCKET_IFNAME picks, if either is set."""
    if text := os.environ.get("HCCL_IF_IP", "").strip():
        if not _is_own(text):
            raise InvalidValueError(f"HCCL_IF_IP is {text!r}, not an address of this host; {_listing()}")
        return text
    if text := os.environ.get("HCCL_SOCKET_IFNAME", "").strip():
        available = interfaces()
        matching = [name for name in available if _matches(name, text)]
        if not matching:
            raise InvalidValueError(f"HCCL_SOCKET_IFNAME is {text!r}, which picks no interface; {_listing()}")
        return available[min(matching, key=lambda name: (name == "lo", name.startswith("docker"), name))]
    return None


def off_loopback(own: str, master_addresses: Iterable[str]) -> str:
    """`own`, unless that is loopback and the others reach the master at another address of this host.

    Debian and Ubuntu resolve a host's own name to 127.0.1.1, so that is where node 0 finds a master given by name.
    """
    outward = (text for text in master_addresses if not ipaddress.ip_address(text).is_loopback and _is_own(text))
    return next(outward, own) if ipaddress.ip_address(own).is_loopback else own


def _is_own(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
            probe.bind((text, 0))
    except (ValueError, OSError):
        return False
    return not address.is_unspecified


def interfaces() -> dict[str, str]:
    """Each interface's IPv4 address, or else one of IPv6 that is not link-local."""
    found = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            if not (address := ipaddress.IPv6Address(int(digits, 16))).is_link_local:
                found[name] = str(address)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found


def _matches(name: str, rule: str) -> bool:
    """A rule is a list of prefixes, or of whole names after "="; a leading "^" turns it round."""
    words = rule.removeprefix("^")
    listed = [word.strip() for word in words.removeprefix("=").split(",") if word.strip()]
    is_listed = name in listed if words.startswith("=") else name.startswith(tuple(listed))
    return is_listed != rule.startswith("^")


def _listing() -> str:
    return "this host has " + (", ".join(f"{name} ({address})" for name, address in interfaces().items()) or "none")
