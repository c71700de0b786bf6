"""Find this process's rank and device from the options of `ge_initialize`."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ge_builder._source import warn
from ge_builder._text import first_few
from ge_builder.cluster import Rank, RankTable, logical_device_id, visible_devices
from ge_builder.cluster.devices import require_visible
from ge_builder.error import GeError, InvalidValueError, PortabilityWarning, RankTableError
from ge_builder.executor.options import DEVICE_ID, POD_NAME, RANK_ID, RANK_TABLE_FILE, integer_option

_MOST = 2**31 - 1
_SIZE_VARIABLES = ("RANK_SIZE", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def device_of(options: Mapping[str, str]) -> int | None:
    """The logical device, unless the choice is left to GE."""
    device = integer_option(options, DEVICE_ID, -1, _MOST)
    return None if device == -1 else device


def rank_in(table: RankTable, options: Mapping[str, str]) -> Rank:
    device = device_of(options)
    if (rank_id := integer_option(options, RANK_ID, 0, _MOST)) is not None:
        rank = table.rank(rank_id)
    elif POD_NAME in options:
        rank = _rank_in_pod(table, options[POD_NAME], device)
    else:
        raise InvalidValueError(
            f'"{RANK_TABLE_FILE}" is given, but not which of its {len(table)} ranks this process is; '
            f'also pass "{RANK_ID}": os.environ["RANK_ID"]'
        )
    if device is not None:
        _warn_of_another_device(table, rank, device)
    return rank


def _rank_in_pod(table: RankTable, pod: str, device: int | None) -> Rank:
    ranks = [rank for rank in table if rank.pod_name == pod]
    if not ranks:
        pods = list(dict.fromkeys(rank.pod_name for rank in table if rank.pod_name))
        has = f"its pods are {first_few(pods, 8)}" if pods else "it names no pods"
        raise RankTableError(f'"{POD_NAME}" is "{pod}", which {table.path} lacks: {has}; or pass "{RANK_ID}"')
    if len(ranks) == 1:
        return ranks[0]
    visible = visible_devices()
    physical = device if visible is None else dict(enumerate(visible)).get(-1 if device is None else device)
    for rank in ranks:
        if rank.device_id == physical:
            return rank
    raise RankTableError(
        f'pod "{pod}" of {table.path} has the devices {[rank.device_id for rank in ranks]}, and "{DEVICE_ID}" '
        f"{'is not given' if device is None else f'({device}) opens none of them'}"
    )


def _warn_of_another_device(table: RankTable, rank: Rank, device: int) -> None:
    try:
        require_visible(table, [rank])
        expected = logical_device_id(rank.device_id)
    except GeError as error:
        warn(f"rank {rank.rank_id} runs on the CPU, but could not open its device: {error}", PortabilityWarning)
        return
    if device != expected:
        seen_as = "" if expected == rank.device_id else f", which ASCEND_RT_VISIBLE_DEVICES makes device {expected}"
        warn(
            f'"{DEVICE_ID}" is {device}, but {table.path} puts rank {rank.rank_id} on device {rank.device_id}'
            f"{seen_as}. The CPU does not mind; on boards HCCL would not connect",
            PortabilityWarning,
        )


def sign_of_other_ranks(options: Mapping[str, str]) -> str:
    """The evidence that a process without a rank table is one of several ranks, or an empty string."""
    if integer_option(options, RANK_ID, 0, _MOST):
        return f'"{RANK_ID}" is {options[RANK_ID]}'
    for key in (POD_NAME, "ge.exec.rankTable"):
        if options.get(key):
            return f'"{key}" is given'
    for name, alone in (("RANK_ID", 0), *((name, 1) for name in _SIZE_VARIABLES)):
        text = os.environ.get(name, "").strip()
        if text.isdecimal() and text.lstrip("0") not in ("", str(alone)):
            return f"{name} is {text}"
    if path := os.environ.get("RANK_TABLE_FILE"):
        try:
            ranks = len(RankTable.load(path, warn=False))
        except (GeError, OSError):
            return f"RANK_TABLE_FILE is set (to {path}, which can't be used)"
        if ranks > 1:
            return f"RANK_TABLE_FILE lists {ranks} ranks"
    return ""
