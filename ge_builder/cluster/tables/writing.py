"""Write a table in a dialect that HCCL reads, keeping every rank and every key."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ge_builder.cluster.tables.entry import Rank
from ge_builder.cluster.tables.findings import quote
from ge_builder.cluster.tables.legacy import CLOUD_DEVICE_IDS, LAB_DEVICE_COUNTS
from ge_builder.error import RankTableError

DIALECTS = ("v1.0", "v1.2", "legacy-lab", "legacy-cloud")
_V2_NUMBERS = ("local_id", "device_port", "host_port")
_Object = dict[str, Any]


def to_json(ranks: Sequence[Rank], extras: Mapping[str, Any], dialect: str) -> str:
    if dialect == "v2.0":
        document = _rank_list(ranks)
    elif dialect not in DIALECTS:
        raise RankTableError(f"can't write the dialect {dialect!r}; choose one of {', '.join(DIALECTS)}")
    elif dialect.startswith("v"):
        document = _server_list(ranks, dialect[1:])
    else:
        document = _lab(ranks) if dialect == "legacy-lab" else _cloud(ranks)
    text = json.dumps(_with(document, extras), indent=2, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate goes back to its JSON escape


def _with(own: _Object, extras: Mapping[str, Any]) -> _Object:
    return own | {key: value for key, value in extras.items() if key not in own}


def _grouped(ranks: Iterable[Rank], key: Callable[[Rank], Any]) -> dict[Any, list[Rank]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return groups


def _holder_keys(rank: Rank) -> _Object:
    return rank._extras.server | ({} if rank.pod_name is None else {"pod_name": rank.pod_name})


def _split(ranks: Sequence[Rank]) -> tuple[_Object, list[_Object]]:
    """The keys that these ranks' servers or instances share, and what is then left for each device to carry."""
    holders = [_holder_keys(rank) for rank in ranks]
    shared = {key: value for key, value in holders[0].items() if all(key in h and h[key] == value for h in holders)}
    own = [{key: value for key, value in holder.items() if key not in shared} for holder in holders]
    return shared, [_with(rank._extras.device, keys) for rank, keys in zip(ranks, own, strict=True)]


def _server_list(ranks: Sequence[Rank], version: str) -> _Object:
    servers = []
    for server_id, members in _grouped(ranks, lambda rank: rank.server_id).items():
        shared, extras = _split(members)
        devices = []
        for rank, extra in zip(members, extras, strict=True):
            address = {} if rank.device_ip is None else {"device_ip": rank.device_ip}
            devices.append(_with({"device_id": str(rank.device_id), **address, "rank_id": str(rank.rank_id)}, extra))
        servers.append(_with({"server_id": server_id, "device": devices}, shared))
    document = {"version": version, "status": "completed", "server_count": str(len(servers)), "server_list": servers}
    for members in _groups(ranks).values():
        document = _with(document, members[0]._extras.group)
    document.pop("group_name", None)
    return document


def _rank_list(ranks: Sequence[Rank]) -> _Object:
    entries = []
    for rank in ranks:
        extras = rank._extras.device
        numbers = {key: int(extras[key]) for key in _V2_NUMBERS if str(extras.get(key)).isdecimal()}
        entries.append(_with({"rank_id": rank.rank_id, "device_id": rank.device_id, **numbers}, extras))
    return {"version": "2.0", "status": "completed", "rank_count": len(entries), "rank_list": entries}


def _groups(ranks: Sequence[Rank]) -> dict[str, list[Rank]]:
    return _grouped(ranks, lambda rank: str(rank._extras.group.get("group_name", "")))


def _legacy_device(rank: Rank, extras: _Object) -> _Object:
    return _with({"device_id": str(rank.device_id), "device_ip": rank.device_ip or ""}, extras)


def _legacy_group(name: str, members: list[Rank], instances: list[_Object], **counts: int) -> _Object:
    numbers = {key: str(count) for key, count in {**counts, "instance_count": len(instances)}.items()}
    return _with({"group_name": name, **numbers, "instance_list": instances}, members[0]._extras.group)


def _lab(ranks: Sequence[Rank]) -> _Object:
    for server_id, count in Counter(rank.server_id for rank in ranks).items():
        if count not in LAB_DEVICE_COUNTS:
            raise RankTableError(
                f"legacy-lab can't hold this table: server {quote(server_id)} has {count} devices, "
                "and that form takes 1, 2, 4, 8 or 16; use v1.0"
            )
    groups = []
    for name, members in _groups(ranks).items():
        instances = []
        for rank in members:
            devices = [_legacy_device(rank, rank._extras.device)]
            own = {"rank_id": str(rank.rank_id), "server_id": rank.server_id, "devices": devices}
            instances.append(_with(own, _holder_keys(rank)))
        servers = len({rank.server_id for rank in members})
        groups.append(_legacy_group(name, members, instances, device_num=len(members), server_num=servers))
    head = {"status": "completed", "deploy_mode": "lab", "para_plane_nic_location": "device"}
    return {**head, "group_count": str(len(groups)), "group_list": groups}


def _cloud(ranks: Sequence[Rank]) -> _Object:
    _check_cloud(ranks)
    taken = {rank.pod_name for rank in ranks}
    fresh_names = (name for number in range(2 * len(ranks)) if (name := f"worker-{number}") not in taken)
    used = set()
    groups = []
    for name, members in _groups(ranks).items():
        instances = []
        for (server_id, pod_name), pod in _grouped(members, lambda rank: (rank.server_id, rank.pod_name)).items():
            shared, extras = _split(pod)
            unique_name = next(fresh_names) if pod_name is None or pod_name in used else pod_name
            used.add(unique_name)
            devices = [_legacy_device(rank, extra) for rank, extra in zip(pod, extras, strict=True)]
            instances.append(_with({"pod_name": unique_name, "server_id": server_id, "devices": devices}, shared))
        groups.append(_legacy_group(name, members, instances, device_count=len(members)))
    return {"status": "completed", "group_count": str(len(groups)), "group_list": groups}


def _check_cloud(ranks: Sequence[Rank]) -> None:
    for implied, rank in enumerate(sorted(ranks, key=lambda rank: (rank.server_id, rank.device_id))):
        device = f"device {rank.device_id} of server {quote(rank.server_id)}"
        if rank.rank_id != implied:
            raise RankTableError(
                "legacy-cloud can't keep the ranks: it has no rank_id, and HCCL puts its devices in order by server_id "
                f"as text, then by device_id, so {device} would change from rank {rank.rank_id} to rank {implied}; "
                "use legacy-lab or v1.0, or accept that order with --sort"
            )
        if rank.device_id not in CLOUD_DEVICE_IDS:
            raise RankTableError(f"legacy-cloud can't hold {device}: that form takes device ids 0-7; use v1.0")
