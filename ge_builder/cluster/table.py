"""The one type for a rank table, whatever dialect it came from."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ge_builder._files import write_atomically
from ge_builder._text import first_few
from ge_builder.cluster.tables import reading, writing
from ge_builder.cluster.tables.entry import Entry
from ge_builder.cluster.tables.entry import Rank as Rank
from ge_builder.cluster.tables.findings import Finding, Severity, quote, summary
from ge_builder.error import PortabilityWarning, RankTableError

DEFAULT_SERVER_ID = "node_0"


class RankTable:
    """The ranks 0..N-1 of one job, each on its own device. `path` and `dialect` say where it was read from."""

    def __init__(self, ranks: Iterable[Rank]) -> None:
        self.ranks = tuple(sorted(ranks, key=lambda rank: rank.rank_id))
        self.path: Path | None = None
        self.dialect = "v1.0"
        self._version: str | None = "1.0"
        self._extras: dict[str, Any] = {}
        if not self.ranks:
            raise RankTableError("a rank table needs at least one device")
        self._servers: dict[str, dict[int, Rank]] = {}
        for position, rank in enumerate(self.ranks):
            if rank.rank_id != position:
                raise RankTableError(f"ranks must be 0-{len(self.ranks) - 1}, each once, but one is {rank.rank_id}")
            if isinstance(rank.device_id, bool) or not isinstance(rank.device_id, int) or rank.device_id < 0:
                raise RankTableError(f"a device id is a whole number of 0 or more, not {rank.device_id!r}")
            if self._servers.setdefault(rank.server_id, {}).setdefault(rank.device_id, rank) is not rank:
                raise RankTableError(f"device {rank.device_id} of server {quote(rank.server_id)} appears twice")

    @classmethod
    def load(cls, path: str | os.PathLike[str], wait: float = 0.0, *, warn: bool = True) -> RankTable:
        """Read a file, or the table in a ModelArts folder, waiting up to `wait` seconds while it is `initializing`.

        What HCCL would refuse, though its meaning is plain, gives one `PortabilityWarning` if `warn`.
        """
        found = reading.read(path, wait)
        table = cls._from_reading(found)
        if warn and found.errors:
            message = f"{found.path} was read, but HCCL would refuse it:{summary(found.errors, 3)}"
            warnings.warn(message, PortabilityWarning, stacklevel=2)
        return table

    @classmethod
    def local(cls, device_ids: Iterable[int], server_id: str = DEFAULT_SERVER_ID) -> RankTable:
        """A table of one server, with ranks in the order of `device_ids`."""
        return cls(Rank(rank_id, server_id, device_id) for rank_id, device_id in enumerate(device_ids))

    @staticmethod
    def validate(path: str | os.PathLike[str]) -> list[Finding]:
        """Everything that is wrong with a file. HCCL accepts it if no finding `is_error`."""
        return list(reading.read(path).findings)

    @classmethod
    def _from_reading(cls, found: reading.Reading) -> RankTable:
        found.stop_at(Severity.UNUSABLE)
        table = cls(_ranks_of(found.entries))
        table.path, table.dialect = found.path, found.dialect or table.dialect
        table._version, table._extras = found.version, found.extras
        return table

    @property
    def servers(self) -> tuple[str, ...]:
        """The server ids, in the order of each server's first rank."""
        return tuple(self._servers)

    def ranks_on(self, server_id: str) -> tuple[Rank, ...]:
        if server_id not in self._servers:
            known = first_few(map(quote, self.servers), 8)
            raise RankTableError(f"{self._name} has no server {quote(server_id)}; it has {known}")
        return tuple(self._servers[server_id].values())

    def rank(self, rank_id: int) -> Rank:
        if not 0 <= rank_id < len(self):
            raise RankTableError(f"{self._name} has no rank {rank_id}; its ranks are 0-{len(self) - 1}")
        return self.ranks[rank_id]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tables that put the same ranks on the same devices, whatever their dialect or spelling."""
        places = [(rank.server_id, rank.device_id) for rank in self.ranks]
        return hashlib.sha256(json.dumps(places).encode()).hexdigest()[:16]

    def to_json(self, dialect: str | None = None) -> str:
        """Strict JSON. The default is the dialect that the table was read in."""
        if dialect == "v2.0" and self._version != "2.0":
            raise RankTableError("v2.0 needs each device's ports and EIDs, which only a version 2.0 table has")
        own = self.dialect if self._version is None else f"v{self._version}"
        return writing.to_json(self.ranks, self._extras, dialect or own)

    def save(self, path: str | os.PathLike[str], dialect: str | None = None) -> None:
        write_atomically(path, self.to_json(dialect))

    @property
    def _name(self) -> str:
        return "the rank table" if self.path is None else str(self.path)

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[Rank]:
        return iter(self.ranks)

    def __repr__(self) -> str:
        return f"<RankTable {self.dialect}: {len(self)} ranks on {len(self._servers)} servers>"


def _ranks_of(entries: list[Entry]) -> Iterator[Rank]:
    repeats: Counter[tuple[str, int]] = Counter()
    for rank_id, entry in enumerate(entries):
        assert entry.device_id is not None
        server_id = entry.server_id
        if server_id is None:
            # Version 2.0 names no servers. A layer-0 instance is a server, or a pod in which device ids start again.
            instance = entry.net_instance_id or DEFAULT_SERVER_ID
            repeat = repeats[instance, entry.device_id]
            repeats[instance, entry.device_id] += 1
            server_id = f"{instance}-{repeat}" if repeat else instance
        details = entry.device_ip, entry.pod_name, entry.super_pod_id
        yield Rank(rank_id, server_id, entry.device_id, *details, entry.extras)
