"""One device of a rank table: as a file lists it, and as a rank of a valid table."""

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


@dataclass(frozen=True)
class Rank:
    """One process of a job. `device_id` is physical: the N of /dev/davinciN."""

    rank_id: int
    server_id: str
    device_id: int
    device_ip: str | None = None
    pod_name: str | None = None
    super_pod_id: str | None = None
    _extras: Extras = field(default_factory=Extras, compare=False, repr=False)


@dataclass
class Entry:
    """One device as a file lists it, before the table as a whole is known to make sense."""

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
