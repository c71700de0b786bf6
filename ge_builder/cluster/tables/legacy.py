"""Tables with `group_list`: the lab form states each rank, and the cloud form implies them."""

from __future__ import annotations

from collections import Counter

from ge_builder.cluster.tables import rules
from ge_builder.cluster.tables.entry import Entry, Extras
from ge_builder.cluster.tables.fields import Fields, Unique
from ge_builder.cluster.tables.findings import Findings, Severity, quote

LAB_DEVICE_COUNTS = (1, 2, 4, 8, 16)
CLOUD_DEVICE_IDS = range(8)
_NAME_LENGTHS = range(rules.MAX_NAME + 1)
_GROUP_KEYS = ("instance_list", "instance_count", "device_num", "server_num", "device_count")


def read(top: Fields) -> tuple[str, list[Entry]]:
    findings = top.findings
    groups = [(group, group.objects("instance_list")) for group in top.objects("group_list")]
    top.count("group_count", len(groups), "groups in group_list", Severity.REFUSED)
    every_instance = [instance for _, instances in groups for instance in instances]
    lab = _is_lab(top, every_instance)
    group_names = Unique(findings, "give each group its own name")
    pod_names = Unique(findings, "give each instance its own pod_name")
    entries: list[Entry] = []
    for group, instances in groups:
        group_names.add(group.name("group_name", Severity.REFUSED, _NAME_LENGTHS), group.at("group_name"))
        group.count("instance_count", len(instances), "instances in instance_list", Severity.REFUSED)
        members = [e for i in instances for e in _read_instance(i, group, lab, len(every_instance) == 1, pod_names)]
        group.count("device_num" if lab else "device_count", len(members), "devices in the group", Severity.REFUSED)
        if lab:
            group.count("server_num", len({e.server_id for e in members}), "servers in the group", Severity.REFUSED)
        entries += members
    if lab:
        _check_lab(top, entries)
    else:
        _imply_ranks(entries, findings)
    return "legacy-lab" if lab else "legacy-cloud", entries


def _is_lab(top: Fields, instances: list[Fields]) -> bool:
    if top.has("deploy_mode"):
        top.get("deploy_mode", Severity.REFUSED)
        return True
    if instances and all(instance.has("rank_id") and not instance.has("pod_name") for instance in instances):
        problem = "is missing, so HCCL takes this lab-form table for the cloud form"
        top.findings.refuse("deploy_mode", problem, 'add "deploy_mode": "lab"')
        return True
    return False


def _read_instance(instance: Fields, group: Fields, lab: bool, alone: bool, pod_names: Unique) -> list[Entry]:
    server_id = rules.read_server_id(instance)
    rank_id = instance.number("rank_id", Severity.UNREADABLE) if lab else None
    if lab:
        pod_name = str(instance.values["pod_name"]) if "pod_name" in instance.values else None
    else:
        pod_name = instance.name("pod_name", Severity.REFUSED, _NAME_LENGTHS)
        pod_names.add(pod_name, instance.at("pod_name"))
    devices = instance.objects("devices")
    if lab and len(devices) > 1:
        problem = f"lists {len(devices)} devices for one rank"
        instance.findings.give_up(instance.at("devices"), problem, "write one instance for each device")
    server_extras = instance.rest("server_id", "rank_id", "pod_name", "devices")
    group_extras = group.rest(*_GROUP_KEYS)
    entries = []
    for device in devices[: 1 if lab else None]:
        device_id = device.number("device_id", Severity.UNREADABLE, None if lab else CLOUD_DEVICE_IDS)
        # HCCL never reads the addresses of a cloud table's only instance.
        addresses = [] if alone and not lab else device.addresses("device_ip", Severity.REFUSED)
        if len(addresses) > 1:
            device.findings.refuse(device.at("device_ip"), "lists several addresses", "this form takes one")
        entries.append(
            Entry(
                device.place,
                instance.at("rank_id"),
                rank_id,
                server_id,
                device_id,
                Extras(device.rest("device_id", "device_ip"), server_extras, group_extras),
                device_ip=rules.address_text(device),
                addresses=addresses,
                pod_name=pod_name,
            )
        )
    return entries


def _check_lab(top: Fields, entries: list[Entry]) -> None:
    location = top.text("para_plane_nic_location", Severity.REFUSED)
    if location not in (None, "device"):
        top.findings.refuse("para_plane_nic_location", f"is {quote(location)}", 'write "device"')
    for server_id, count in Counter(entry.server_id for entry in entries).items():
        if count not in LAB_DEVICE_COUNTS:
            fix = "the lab form takes 1, 2, 4, 8 or 16: use `ge-builder rank-table convert --to v1.0`"
            top.findings.refuse(f"server {quote(server_id)}", f"has {count} devices", fix)


def _imply_ranks(entries: list[Entry], findings: Findings) -> None:
    ordered = sorted(entries, key=lambda entry: (entry.server_id or "", entry.device_id or 0))
    for rank_id, entry in enumerate(ordered):
        entry.rank_id = rank_id
    if [entry.rank_id for entry in entries] != list(range(len(entries))):
        problem = "HCCL numbers these ranks by server_id as text, then by device_id, which is not the file's order"
        findings.warn("group_list", problem, "take RANK_ID from `ge-builder rank-table show`")
