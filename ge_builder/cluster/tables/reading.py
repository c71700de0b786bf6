"""Tell a file's dialect by its structure, and read it with every fault recorded."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ge_builder._log import logger
from ge_builder.cluster.tables import legacy, loose_json, rank_list, rules, server_list
from ge_builder.cluster.tables.entry import Entry
from ge_builder.cluster.tables.fields import Fields
from ge_builder.cluster.tables.findings import Finding, Findings, Severity, quote, summary
from ge_builder.cluster.text import Text, read_text
from ge_builder.error import RankTableError

MAX_BYTES = 64 << 20
_PLATFORM_FILES = ("jobstart_hccl.json", "hccl.json")
_STRUCTURE = ("version", "status", "deploy_mode", "para_plane_nic_location")
_LISTS = ("server_list", "server_count", "group_list", "group_count", "rank_list", "rank_count")
_FOREIGN = {
    "server_group_list": ("server-groups", "MindIE's global table, which holds several jobs"),
    "prefill_device_list": ("prefill-decode", "vllm-ascend's table, which has no rank ids"),
    "decode_device_list": ("prefill-decode", "vllm-ascend's table, which has no rank ids"),
}


@dataclass
class Reading:
    """What a file says. `entries` are in rank order, and `dialect` is None if it is no rank table at all."""

    path: Path
    dialect: str | None = None
    version: str | None = None
    entries: list[Entry] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_error]

    def stop_at(self, severity: Severity) -> None:
        if faults := [finding for finding in self.findings if finding.severity >= severity]:
            raise RankTableError(f"{self.path} can't be used as a rank table:{summary(faults)}")


def read(path: str | os.PathLike[str], wait: float = 0.0, *, allow_gaps: bool = False) -> Reading:
    """Read a file, or the table in a platform's folder. A pending table is read again for up to `wait` seconds."""
    file = _locate(Path(path))
    deadline = time.monotonic() + wait
    reading = _read_once(file, allow_gaps)
    if reading.dialect != "pending" or not wait > 0:
        return reading
    logger.warning("%s is still initializing; waiting up to %g s for it", file, wait)
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        try:
            latest = _read_once(file, allow_gaps)
        except RankTableError:  # platforms replace the file, so it may be absent or half written for a moment
            continue
        if latest.dialect not in (None, "pending"):
            return latest
    reading = _read_once(file, allow_gaps)
    if reading.dialect == "pending":
        raise RankTableError(
            f"{file} is still pending (its status is initializing) after {wait:g} s; "
            "check that the platform has placed every pod of the job"
        )
    return reading


def read_content(text: Text, path: Path, allow_gaps: bool = False) -> Reading:
    reading = Reading(path)
    findings = reading.findings
    document = loose_json.parse(text, findings)
    if document is None:
        return reading
    top = Fields(document, "", findings)
    _read_dialect(top, reading)
    if reading.entries:
        rules.check_rank_ids(reading.entries, findings, allow_gaps)
        rules.check_servers(reading.entries, findings)
        reading.entries.sort(key=lambda entry: entry.rank_id or 0)
        reading.extras = top.rest(*_STRUCTURE, *_LISTS)
        if reading.dialect != "v2.0" and path.suffix != ".json" and path.is_file():
            findings.refuse("file name", "HCCL reads only a name that ends in .json", "rename the file")
    return reading


def _locate(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    for name in _PLATFORM_FILES:
        if (path / name).exists():
            return path / name
    raise RankTableError(f"{path} is a folder with no {' or '.join(_PLATFORM_FILES)}; name the table's file")


def _read_once(path: Path, allow_gaps: bool) -> Reading:
    return read_content(read_text(path, MAX_BYTES), path, allow_gaps)


def _read_dialect(top: Fields, reading: Reading) -> None:
    findings = top.findings
    lists = [key for key in ("server_list", "rank_list", "group_list") if top.has(key)]
    foreign = next((key for key in _FOREIGN if top.has(key)), None)
    if foreign and not lists:
        reading.dialect, what = _FOREIGN[foreign]
        fix = "HCCL does not read it: make a table for one job with `ge-builder rank-table generate`"
        findings.give_up(foreign, f"this is the {reading.dialect} dialect, {what}", fix)
        return
    status = top.text("status", Severity.REFUSED if lists and "rank_list" not in lists else None)
    if status is not None and status.lower() == "initializing":
        reading.dialect = "pending"
        problem = 'is "initializing": the table is pending, not yet filled in'
        findings.give_up("status", problem, 'wait for the platform to write "completed"')
        return
    if not lists:
        what = "a version 1.1 table (node_list) is not supported" if top.has("node_list") else "this is no rank table"
        findings.give_up("file", f"{what}: it has no server_list, rank_list or group_list", "check the file")
        return
    if status not in (None, "completed"):
        findings.refuse("status", f"is {quote(status)}, so HCCL would wait for 30 minutes", 'write "completed"')

    label = top.text("version")
    labelled = {None: "group_list", "2.0": "rank_list"}.get(label, "server_list")
    structure = labelled if labelled in lists else lists[0]
    if structure == "server_list":
        has_pods = label != "1.0" and top.has("super_pod_list")
        reading.version = "1.2" if label == "1.2" or has_pods else "1.0"
        reading.entries = server_list.read(top, reading.version)
        reading.dialect = "mindie" if server_list.is_mindie(top) else f"v{reading.version}"
    elif structure == "rank_list":
        reading.dialect, reading.version, reading.entries = "v2.0", "2.0", rank_list.read(top)
    else:
        reading.dialect, reading.entries = legacy.read(top)
    if label != reading.version:
        stated = "is missing" if label is None else f"is {quote(label)}"
        fix = f'write "version": "{reading.version}"' if reading.version else "remove the key"
        findings.refuse("version", f"{stated}, which makes HCCL choose the wrong parser for a {structure} table", fix)
