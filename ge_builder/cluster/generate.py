"""Make a rank table for this server, or for the workers of a platform's job."""

from __future__ import annotations

import os
import re
import socket
import warnings
from collections.abc import Iterable
from pathlib import Path

from ge_builder.cluster.combine import renumbered
from ge_builder.cluster.devices import visible_devices
from ge_builder.cluster.hardware import A5, detect_chips
from ge_builder.cluster.sources import hccn, npu_info, npu_smi
from ge_builder.cluster.table import Rank, RankTable
from ge_builder.cluster.tables.findings import quote, spans
from ge_builder.cluster.tables.rules import MAX_SERVER_ID
from ge_builder.error import GeWarning, RankTableError

_MOST_DEVICES = 16


def parse_device_list(text: str) -> list[int]:
    """`4,5` or `0-3,8` as ids in ascending order."""
    ids: list[int] = []
    for part in re.split(r"[,，\s]+", text.strip(", ")):
        match = re.fullmatch("([0-9]{1,3})(?:-([0-9]{1,3}))?", part)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise RankTableError(f"can't read {quote(part)} as a device id or range; write a list such as 4,5 or 0-7")
        ids += range(int(match[1]), int(match[2] or match[1]) + 1)
    return sorted(ids)


def for_this_server(
    device_ids: Iterable[int] | None = None,
    *,
    server_id: str | None = None,
    conf: Path | None = None,
    tool: hccn.HccnTool | None = None,
) -> RankTable:
    """Addresses come from `tool`, then from `conf`. With neither given, this machine's own are used if it has them."""
    server_id = socket.gethostname() if server_id is None else server_id.strip()
    if not 1 <= len(server_id) <= MAX_SERVER_ID:
        raise RankTableError(f"a server id has 1-{MAX_SERVER_ID} characters, and {quote(server_id)} does not")
    only_conf = conf is not None and tool is None
    if not only_conf and (any(chip.pci_id == A5 for chip in detect_chips()) or npu_smi.lists_an_a5()):
        message = (
            "this machine's chip is an A5, which needs a version 2.0 table with each device's EIDs and ports; this "
            "table has neither, so it serves only the CPU back end"
        )
        warnings.warn(message, GeWarning, stacklevel=2)
    if conf is None and tool is None:
        tool, conf = hccn.HccnTool.find(), hccn.DEFAULT_CONF if hccn.DEFAULT_CONF.is_file() else None
    configured = {} if conf is None else hccn.read_conf(conf)
    if device_ids is None:
        device_ids = configured if only_conf else _discover(configured, tool)
    ids = sorted(device_ids)
    if not ids:
        where = f"{conf} lists no device (no address_N= line)" if only_conf else "found no NPU on this machine"
        raise RankTableError(f"{where}; name the devices, as in --devices 0,1")

    ranks = []
    for device_id in ids:
        live, stored = tool.address(device_id) if tool else None, configured.get(device_id)
        if tool and stored and live != stored:
            message = f"device {device_id}: hccn_tool gives {live or 'no address'} and {conf} gives {stored}"
            warnings.warn(f"{message}; using {live or stored}", GeWarning, stacklevel=2)
        ranks.append(Rank(0, server_id, device_id, live or stored))
    if (tool or conf) and (bare := [rank.device_id for rank in ranks if rank.device_ip is None]):
        message = f"no address for device {spans(bare)}: without device_ip the table serves one server only"
        warnings.warn(message, GeWarning, stacklevel=2)
    return renumbered(ranks)


def for_workers(folder: Path, workers: int | None = None, timeout: float = 0.0) -> RankTable:
    """Ranks follow the workers' numbers, then the device ids. Workers on one host make one server."""
    found = npu_info.read_workers(folder, workers, timeout)
    job = os.environ.get("DLWS_JOB_ID") or folder.resolve().name
    only_pod = os.environ.get("POD_NAME") if len(found) == 1 else None
    table = renumbered(
        Rank(0, worker.host, device_id, address, only_pod or f"{job}-worker-{number}")
        for number, worker in enumerate(found)
        for device_id, address in worker.devices.items()
    )
    if len(table.servers) > 1:
        missing = [
            f"\n  server {server}: device {', '.join(bare)}"
            for server in table.servers
            if (bare := [str(rank.device_id) for rank in table.ranks_on(server) if rank.device_ip is None])
        ]
        if missing:
            raise RankTableError(
                "a table of several servers needs every device_ip; set these missing addresses with "
                f"`hccn_tool -i DEVICE -ip -s address ADDRESS netmask MASK`:{''.join(missing)}"
            )
    return table


def _discover(configured: Iterable[int], tool: hccn.HccnTool | None) -> Iterable[int]:
    if (visible := visible_devices()) is not None:
        return visible
    if npu_smi.is_installed():
        return npu_smi.device_ids()
    nodes = [int(number) for path in Path("/dev").glob("davinci*") if (number := path.name[7:]).isdecimal()]
    if nodes or configured or tool is None:
        return nodes or configured
    return [device_id for device_id in range(_MOST_DEVICES) if tool.address(device_id, quiet=True)]
