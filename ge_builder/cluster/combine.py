"""Join tables, and number ranks anew."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from ge_builder.cluster.table import Rank, RankTable
from ge_builder.cluster.tables import reading
from ge_builder.cluster.tables.fields import parse_address
from ge_builder.cluster.tables.findings import quote
from ge_builder.error import GeWarning, RankTableError

_SERVER_SETS = {"super_pod_list": "super_pod_id", "cluster_list": "cluster_id"}


def renumbered(ranks: Iterable[Rank]) -> RankTable:
    """Number the devices in the order given, keeping each server's ranks together as HCCL wants."""
    servers: dict[str, list[Rank]] = {}
    owners: dict[object, Rank] = {}
    for rank in ranks:
        servers.setdefault(rank.server_id, []).append(rank)
        address = parse_address(rank.device_ip or "")
        if address is not None and _name(first := owners.setdefault(address, rank)) != _name(rank):
            raise RankTableError(
                f"the address {address} appears twice, for {_name(first)} and for {_name(rank)}; "
                "list each device once, with its own address"
            )
    return _numbered(rank for members in servers.values() for rank in members)


def in_cloud_order(table: RankTable) -> RankTable:
    """The table with the ranks that HCCL gives a legacy-cloud one: by server id as text, then by device id."""
    result = _numbered(sorted(table, key=lambda rank: (rank.server_id, rank.device_id)))
    result.dialect, result._version, result._extras = table.dialect, table._version, table._extras
    return result


def merge(paths: Sequence[str | os.PathLike[str]]) -> RankTable:
    """One table of every file's devices, in the order of the files. A file's own ranks need not start at 0."""
    tables = [RankTable._from_reading(reading.read(path, allow_gaps=True)) for path in paths]
    versions = {table._version for table in tables}
    if "2.0" in versions and len(versions) > 1:
        raise RankTableError("a version 2.0 table is for the A5, and can't be merged with one for other chips")
    homes: dict[tuple[str, int], RankTable] = {}
    for table in tables:
        for rank in table:
            if (first := homes.setdefault((rank.server_id, rank.device_id), table)) is not table:
                raise RankTableError(
                    f"{_name(rank)} appears twice, in {first.path} and in {table.path}; "
                    "if these are different servers, give each its own server_id"
                )
    merged = renumbered(rank for table in tables for rank in table)
    merged._version = max(version or "1.0" for version in versions)
    merged.dialect = f"v{merged._version}"
    for table in tables:
        for key, value in table._extras.items():
            if key in _SERVER_SETS and _is_server_sets(value) and _is_server_sets(merged._extras.get(key, [])):
                merged._extras[key] = _join_server_sets([*merged._extras.get(key, []), *value], _SERVER_SETS[key])
            elif merged._extras.setdefault(key, value) != value:
                message = f"{table.path}: {quote(key)} differs from an earlier table's, which is the one kept"
                warnings.warn(message, GeWarning, stacklevel=2)
    return merged


def _numbered(ranks: Iterable[Rank]) -> RankTable:
    return RankTable(dataclasses.replace(rank, rank_id=rank_id) for rank_id, rank in enumerate(ranks))


def _name(rank: Rank) -> str:
    return f"device {rank.device_id} of server {quote(rank.server_id)}"


def _is_server_sets(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and isinstance(item.get("server_list"), list) for item in value
    )


def _join_server_sets(sets: list[dict[str, Any]], id_key: str) -> list[dict[str, Any]]:
    joined: dict[str, dict[str, Any]] = {}
    for item in sets:
        earlier = joined.get(str(item.get(id_key)), {"server_list": []})
        servers = {repr(server): server for server in (*earlier["server_list"], *item["server_list"])}
        joined[str(item.get(id_key))] = item | earlier | {"server_list": list(servers.values())}
    return list(joined.values())
