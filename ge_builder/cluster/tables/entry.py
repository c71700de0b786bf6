"""One device as a file lists it, before the table as a whole is known to make sense."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ge_builder.cluster.tables.fields import Address


@dataclass(frozen=True)
class Extras:
    """The keys around a device that we don't model, kept so that converting and merging lose nothing."""

    device: dict[str, Any] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)
    group: dict[str, Any] = field(default_factory=dict)


@dataclass
class Entry:
    place: str
    rank_place: str
    rank_id: int | None
    server_id: str | None
    device_id: int | None
    extras: Extras
    device_ip: str | None = None
    addresses: list[Address] = field(default_factory=list)
    pod_name: str | None = None
    super_pod_id: str | None = None
    net_instance_id: str | None = None
