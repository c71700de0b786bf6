"""Versions 1.0 and 1.2, and MindIE's form of them: servers, each with its devices."""

from __future__ import annotations

import os
from collections import Counter, defaultdict

from ge_builder.cluster.tables import rules
from ge_builder.cluster.tables.entry import Entry, Extras
from ge_builder.cluster.tables.fields import Address, Fields, Unique
from ge_builder.cluster.tables.findings import Findings, Severity, quote, spans


def read(top: Fields, version: str) -> list[Entry]:
    findings = top.findings
    servers = top.objects("server_list")
    top.count("server_count", len(servers), "servers in server_list", None)
    names = Unique(findings, "give each server its own id")
    hosts: list[tuple[str, Address]] = []
    entries: list[Entry] = []
    for server in servers:
        server_id = rules.read_server_id(server)
        names.add(server_id, server.at("server_id"))
        hosts += [(server.at("host_ip"), address) for address in server.addresses("host_ip", several=False)]
        entries += _read_devices(server, server_id, version)
    if version == "1.2":
        _read_super_pods(top, entries)
    elif top.has("super_pod_list"):
        findings.warn("super_pod_list", "version 1.0 has no super pods", 'on an A3, write "version": "1.2"')
    if len(servers) > 1:
        rules.one_family(hosts, findings)
    _require_addresses(entries, len(servers), findings)
    _require_equal_address_counts(entries, findings)
    _require_host_addresses(servers, entries, findings)
    if is_mindie(top):
        _check_mindie(servers, entries, findings)
    return entries


def is_mindie(top: Fields) -> bool:
    servers = top.values.get("server_list")
    return isinstance(servers, list) and any(isinstance(s, dict) and "container_ip" in s for s in servers)


def _read_devices(server: Fields, server_id: str | None, version: str) -> list[Entry]:
    findings = server.findings
    device_ids = Unique(findings, "list each device once on a server", Severity.UNREADABLE)
    host_ports = Unique(findings, "give each device of a server its own host_port")
    devices = server.objects("device")
    server_extras = server.rest("server_id", "device", "pod_name")
    entries = []
    for device in devices:
        rank_id = device.number("rank_id", Severity.UNREADABLE)
        device_id = device.number("device_id", Severity.UNREADABLE)
        device_ids.add(device_id, device.at("device_id"))
        addresses = device.addresses("device_ip")
        device.port("device_port")
        device.port("device_vnic_port")
        device.text("net_position", free=True)
        device.text("net_protocol", free=True)
        host_ports.add(device.port("host_port"), device.at("host_port"))
        if version == "1.2":
            device.number("super_device_id")
            device.addresses("backup_device_ip")
            device.port("backup_device_port")
        pod_name = device.values.get("pod_name", server.values.get("pod_name"))
        entries.append(
            Entry(
                device.place,
                device.at("rank_id"),
                rank_id,
                server_id,
                device_id,
                Extras(device.rest("rank_id", "device_id", "device_ip", "pod_name"), server_extras),
                device_ip=rules.address_text(device),
                addresses=addresses,
                pod_name=None if pod_name is None else str(pod_name),
            )
        )
    if version == "1.2":
        _check_backups(entries, findings)
    return entries


def _check_backups(entries: list[Entry], findings: Findings) -> None:
    main_ports = {entry.device_ip: str(entry.extras.device.get("device_port") or "16666") for entry in entries}
    backups = Unique(findings, "a device is the backup of one other: the second die of its NPU")
    for entry in entries:
        address, port = (entry.extras.device.get(key) for key in ("backup_device_ip", "backup_device_port"))
        if address and isinstance(address, str):
            backups.add(address, place := f"{entry.place}.backup_device_ip")
            if address == entry.device_ip:
                findings.refuse(place, "is the device's own address", "write that of its NPU's other die")
        if address and isinstance(address, str) and port and main_ports.get(address) == port:
            problem = f"{port} is also the main port of the device at {quote(address)}"
            findings.refuse(f"{entry.place}.backup_device_port", problem, "choose another port")


def _read_super_pods(top: Fields, entries: list[Entry]) -> None:
    findings = top.findings
    pods = top.objects("super_pod_list", None, may_be_empty=True)
    if not pods:
        return
    known = dict.fromkeys(entry.server_id for entry in entries if entry.server_id is not None)
    pod_ids = Unique(findings, "give each super pod its own id")
    members = Unique(findings, "put each server in exactly one super pod")
    pod_of: dict[str | None, str | None] = {}
    for pod in pods:
        pod_id = pod.name("super_pod_id", Severity.REFUSED, range(1, rules.MAX_NAME + 1))
        pod_ids.add(pod_id, pod.at("super_pod_id"))
        for server in pod.objects("server_list", Severity.REFUSED):
            server_id = server.text("server_id", Severity.REFUSED, free=True)
            members.add(server_id, server.at("server_id"))
            pod_of.setdefault(server_id, pod_id)
            if server_id is not None and server_id not in known:
                findings.refuse(server.at("server_id"), f"{quote(server_id)} is not in server_list", "add or remove it")
    for server_id in known:
        if server_id not in pod_of:
            findings.refuse("super_pod_list", f"server {quote(server_id)} is in no super pod", "add it to one")

    sdids: dict[str | None, Unique] = defaultdict(lambda: Unique(findings, "each is unique within its super pod"))
    for entry in entries:
        entry.super_pod_id = pod_of.get(entry.server_id)
        place, sdid = f"{entry.place}.super_device_id", entry.extras.device.get("super_device_id")
        if sdid is None:
            findings.refuse(place, "is missing, and super pods need it", "take the SDID of `npu-smi info -t spod-info`")
        else:
            sdids[entry.super_pod_id].add(str(sdid), place)
    rules.contiguous(entries, "super_pod_id", "super pod", findings)


def _require_addresses(entries: list[Entry], server_count: int, findings: Findings) -> None:
    pods = {entry.super_pod_id for entry in entries}
    in_one_pod = len(pods) == 1 and None not in pods
    if os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "1" and len(entries) > 1:
        reason = "HCCL_INTRA_ROCE_ENABLE=1 needs it"
    elif server_count > 1 and not in_one_pod:
        reason = "a table of several servers needs it"
    elif server_count > 1 and os.environ.get("HCCL_INTER_HCCS_DISABLE", "").upper() == "TRUE":
        reason = "HCCL_INTER_HCCS_DISABLE=TRUE needs it"
    else:
        return
    for entry in entries:
        if entry.device_ip is None:
            fix = f"add the address that `hccn_tool -i {entry.device_id} -ip -g` prints on that server"
            findings.refuse(f"{entry.place}.device_ip", f"is missing, and {reason}", fix)


def _require_equal_address_counts(entries: list[Entry], findings: Findings) -> None:
    """Refuse devices with unequal numbers of addresses. HCCL counts a missing address as one."""
    counts = [len((entry.device_ip or "").removesuffix(",").split(",")) for entry in entries]
    if len(set(counts)) > 1:
        usual = Counter(counts).most_common(1)[0][0]
        for entry, count in zip(entries, counts, strict=True):
            if count != usual:
                problem = f"has {count} address{'es' * (count > 1)}, and most devices have {usual}"
                findings.refuse(f"{entry.place}.device_ip", problem, "give every device the same number")


def _require_host_addresses(servers: list[Fields], entries: list[Entry], findings: Findings) -> None:
    """Where HCCL takes the hosts' network cards for the devices', every server needs `host_ip`."""
    first = next((entry for entry in entries if entry.rank_id == 0), None)
    if any(entry.extras.device.get("net_position") == "host" for entry in entries):
        reason = '"net_position": "host" needs it'
    elif first is not None and first.device_ip is None and first.extras.server.get("host_ip"):
        reason = "rank 0 has a host_ip and no device_ip, so HCCL uses every host's own network card"
    else:
        return
    for server in servers:
        if not server.has("host_ip"):
            findings.refuse(server.at("host_ip"), f"is missing, and {reason}", "add it")


def _check_mindie(servers: list[Fields], entries: list[Entry], findings: Findings) -> None:
    """MindIE's own limits, which HCCL does not share."""
    for server in servers:
        if not server.has("container_ip"):
            findings.warn(server.at("container_ip"), "is missing, and MindIE finds its server by it", "add it")
    if not 2 <= len(servers) <= 60:
        findings.warn("server_list", f"MindIE takes 2-60 servers, not {len(servers)}", "only MindIE minds this")
    if high := [entry.rank_id for entry in entries if entry.rank_id is not None and entry.rank_id > 511]:
        findings.warn("rank_id", f"MindIE takes ranks 0-511, not {spans(high)}", "only MindIE minds this")
