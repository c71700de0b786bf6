"""`npu`: the boards against the table, their health and network, and a matmul on each. Nothing on them is changed."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ge_builder import _alias
from ge_builder.cluster import Rank, visible_devices
from ge_builder.cluster.devices import VISIBLE_DEVICES
from ge_builder.cluster.hardware import A5, detect_chips
from ge_builder.cluster.sources import hccn, npu_smi
from ge_builder.cluster.tables.fields import parse_address
from ge_builder.cluster.tables.findings import quote, spans
from ge_builder.error import GeError
from ge_builder.executor import choice
from ge_builder.precheck import matmul
from ge_builder.precheck.base import Check, Facts, Note, Result, disagreement, named, python_command
from ge_builder.precheck.job import Job

if TYPE_CHECKING:
    from ge_builder.precheck.peers import Peers

_MOST_TABLE_FAULTS = 5


class Npu(Check):
    name = "npu"

    def on_host(self, job: Job, notes: list[Note]) -> Facts:
        chips = detect_chips()
        npus = _query(notes if chips else [])
        if not chips and npus is None:
            return {"chip": None, "runnable": {}, "tls": {}}
        chip = chips[0].name if chips else "A5" if npus and npus[0].is_a5 else None
        notes += _table_notes(job, chip)
        devices = _devices_of(job, npus, notes)
        if npus is None and len(chips) < len(devices):
            notes.append(Note("warning", f"the PCI bus shows {len(chips)} NPUs for this host's {len(devices)} ranks"))
        faults = [*_hidden_notes(devices), *(() if npus is None else _state_notes(devices, npus))]
        notes += faults
        tls: dict[str, str] = {}
        try:
            _check_network(job, devices, tls, notes)
        except GeError as error:
            notes.append(Note("failed", str(error)))

        spared = {rank for note in faults if note.status == "failed" for rank in note.ranks}
        runnable = _logical_ids({rank: device for rank, device in devices.items() if rank.rank_id not in spared}, npus)
        if chip not in (None, "A2"):
            notes.append(Note("warning", f"the matmul was not run: the ascend back end is for the A2, not the {chip}"))
            runnable = {}
        elif choice.cann_folder() is None:
            notes.append(Note("failed", f"the matmul can't run without CANN's package `ge`; {choice.SOURCE_CANN}"))
            runnable = {}
        return {"chip": chip or (npus[0].name if npus else None), "runnable": runnable, "tls": tls}

    def needs_ranks(self, job: Job, facts: Facts) -> bool:
        return bool(facts["runnable"])

    def on_ranks(self, job: Job, hosts: Mapping[int, Facts], peers: Peers) -> Any:
        device_id = hosts[job.node_rank]["runnable"].get(str(peers.rank))
        return peers.share(None if device_id is None else _run_matmul(device_id, job.timeout))

    def judge(self, job: Job, hosts: Mapping[int, Facts], measured: Any) -> Result:
        chips = {node: facts["chip"] or "no NPU" for node, facts in hosts.items()}
        if not any(facts["chip"] for facts in hosts.values()):
            return Result("no NPU was found", skipped=True)
        notes = []
        if split := disagreement(chips):
            notes.append(Note("failed", f"the chips differ between hosts: {split}"))
        tls = {int(rank): state for facts in hosts.values() for rank, state in facts["tls"].items()}
        if split := disagreement(tls, "rank"):
            notes.append(Note("failed", f"the TLS switch must be the same on every device, and is {split}"))

        def name(rank: int) -> str:
            return f"the NPU of rank {rank}"

        outcomes = {rank: outcome for rank, outcome in enumerate(measured or ()) if outcome is not None}
        speeds = {rank: outcome["gflops"] for rank, outcome in outcomes.items() if outcome.get("correct")}
        for rank, outcome in outcomes.items():
            if rank not in speeds:
                fault = outcome.get("error", "the product is wrong")
                notes.append(Note("failed", f"the matmul failed on {name(rank)}: {fault}", [rank]))
        notes += matmul.slow_notes(speeds, job.slow_ratio, name)
        summary = f"{', '.join(sorted(set(chips.values())))}; {matmul.describe(speeds) if speeds else 'no matmul'}"
        rows = [{"rank_id": rank, "gflops": statistics.median(rounds)} for rank, rounds in speeds.items()]
        return Result(summary, notes, {"ranks": rows})


def _query(notes: list[Note]) -> list[npu_smi.Npu] | None:
    if not npu_smi.is_installed():
        notes.append(Note("warning", "npu-smi is not on PATH, so health and processes were not checked"))
        return None
    try:
        return npu_smi.query()
    except GeError as error:
        notes.append(Note("failed", str(error)))
        return None


def _visible() -> tuple[int, ...] | None:
    try:
        return visible_devices()
    except GeError:  # `env_variable` reports it, and the ranks run without it
        return None


def _devices_of(job: Job, npus: list[npu_smi.Npu] | None, notes: list[Note]) -> dict[Rank, int]:
    """Each local rank's physical id."""
    ranks = job.local_ranks
    present = _visible() or sorted(npu.device_id for npu in npus or ())
    if job.table.path is not None or not present:
        return {rank: rank.device_id for rank in ranks}
    if idle := [rank.rank_id for rank in ranks[len(present) :]]:
        notes.append(Note("failed", f"no NPU is left for {named('rank', idle)}: there are {len(present)}", idle))
    return dict(zip(ranks, present, strict=False))


def _logical_ids(devices: dict[Rank, int], npus: list[npu_smi.Npu] | None) -> dict[str, int]:
    """A container that is given only some devices counts them from 0, as the visible list does."""
    order = _visible() or sorted(npu.device_id for npu in npus or ())
    return {
        str(rank.rank_id): order.index(device) if order else device
        for rank, device in devices.items()
        if device in order or not order
    }


def _table_notes(job: Job, chip: str | None) -> Iterator[Note]:
    table = job.table
    if table.path is None:
        if chip == "A5":
            yield Note("warning", f"the chip is an A5 ({A5}), which needs a version 2.0 table; give it as --rank-table")
        return
    for fault in job.table_faults[:_MOST_TABLE_FAULTS]:
        yield Note("failed", f"HCCL would refuse the table {table.path}: {fault}")
    if len(job.table_faults) > _MOST_TABLE_FAULTS:
        yield Note("failed", f"`ge-builder rank-table validate` lists all {len(job.table_faults)} faults of the table")
    version = f"version {table._version}" if table._version else table.dialect
    if chip == "A5" and table._version != "2.0":
        yield Note("failed", f"the chip is an A5 ({A5}), which needs a version 2.0 table, and this one is {version}")
    elif chip not in (None, "A5") and table._version == "2.0":
        yield Note("failed", f"a version 2.0 table is for the A5, and the chip is an Ascend {chip}; use version 1.0")
    elif chip not in (None, "A3") and table._version == "1.2":
        yield Note("warning", f"a version 1.2 table is for the A3, and the chip is an Ascend {chip}; use version 1.0")
    if chip in ("A2", "A3") and (high := [rank for rank in job.local_ranks if rank.device_id > 15]):
        ranks = [rank.rank_id for rank in high]
        yield Note("failed", f"{table.path} gives {named('rank', ranks)} a device above 15, which HCCL refuses", ranks)
    counts = Counter(rank.server_id for rank in table)
    if chip in ("910", "310P", "310") and len(set(counts.values())) > 1:
        yield Note("failed", f"an Ascend {chip} needs the same number of devices on every server")
    if chip == "910" and len(job.local_ranks) not in (1, 2, 4, 8):
        yield Note("warning", f"an Ascend 910 server supports 1, 2, 4 or 8 devices, not {len(job.local_ranks)}")


def _hidden_notes(devices: dict[Rank, int]) -> Iterator[Note]:
    visible = _visible()
    if hidden := {rank.rank_id: device for rank, device in devices.items() if visible and device not in visible}:
        message = f"{VISIBLE_DEVICES} hides {named('device', hidden.values())} from {named('rank', hidden)}"
        yield Note("failed", f"{message}; a table holds physical ids, so list those there", list(hidden))


def _state_notes(devices: dict[Rank, int], npus: list[npu_smi.Npu]) -> Iterator[Note]:
    by_id = {npu.device_id: npu for npu in npus}
    for rank, device_id in devices.items():
        device, ranks = f"device {device_id} (rank {rank.rank_id})", [rank.rank_id]
        if (npu := by_id.get(device_id)) is None:
            yield Note("failed", f"{device} is missing: npu-smi lists devices {spans(by_id)}", ranks)
            continue
        if npu.health.upper() != "OK":
            message = f"{device} has the health {npu.health}; `npu-smi info -t health` says why"
            yield Note("warning" if npu.health.lower() == "warning" else "failed", message, ranks)
        for pid, program in npu.processes:
            message = f"{device} is held by process {pid} ({program}), which was left alone; end it if it is left over"
            yield Note("failed", message, ranks)


def _working_tool(devices: dict[Rank, int], notes: list[Note]) -> hccn.HccnTool | None:
    tool = hccn.HccnTool.find()
    if tool is not None and (words := tool.refusal(devices.values())):
        notes.append(Note("warning", f"hccn_tool fails on every device, so it checked nothing: {words}"))
        return None
    return tool


def _stored_addresses(conf: Path, notes: list[Note]) -> dict[int, str | None]:
    try:
        return hccn.read_conf(conf) if conf.exists() else {}
    except GeError as error:
        notes.append(Note("failed", str(error)))
        return {}


def _check_network(job: Job, devices: dict[Rank, int], tls: dict[str, str], notes: list[Note]) -> None:
    tool = _working_tool(devices, notes)
    stored = _stored_addresses(job.hccn_conf, notes)
    several = len(job.table.servers) > 1
    if tool is None and not stored and any(rank.device_ip for rank in devices):
        notes.append(
            Note("warning", f"no working hccn_tool and no address in {job.hccn_conf}: device_ip was not checked")
        )
    for rank, device_id in devices.items():
        device, ranks = f"device {device_id} (rank {rank.rank_id})", [rank.rank_id]
        known = {str(job.hccn_conf): stored.get(device_id)} if stored else {}
        if tool is not None:
            known["hccn_tool"] = tool.address(device_id, quiet=True)
        listed = [parse_address(part.strip()) for part in (rank.device_ip or "").split(",")]
        for source, address in known.items():
            if rank.device_ip and (address is None or parse_address(address) not in listed):
                message = f"{device} is {quote(rank.device_ip)} in the table, but {source} gives {address or 'none'}"
                notes.append(Note("failed", f"{message}; generate the table again, or set the address", ranks))
        if not rank.device_ip and len(set(known.values())) > 1:
            values = " and ".join(f"{address or 'none'} by {source}" for source, address in known.items())
            notes.append(Note("warning", f"the address of {device} is {values}", ranks))
        if tool is None:
            continue
        if (state := tool.tls(device_id)) is not None:
            tls[str(rank.rank_id)] = "on" if state else "off"
        if not (several or rank.device_ip):
            continue
        if (link := tool.link(device_id)) and link.upper() != "UP":
            notes.append(Note("failed" if several else "warning", f"the link of {device} is {link}", ranks))
        elif several and (health := tool.net_health(device_id)) and health.lower() != "success":
            notes.append(Note("warning", f"the network health of {device} is {health}", ranks))


def _run_matmul(device_id: int, timeout: float) -> Facts:
    """Run the matmul in a process of its own, since CANN may hang or crash on a sick device."""
    variables = {choice.VARIABLE: choice.ASCEND, "PYTHONPATH": _alias.python_path(os.environ, alias=False)}
    variables |= dict.fromkeys(("DEVICE_ID", "ASCEND_DEVICE_ID"), str(device_id))
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        result = Path(folder, "result.json")
        command = python_command(matmul.__name__, str(device_id), str(result))
        try:
            done = subprocess.run(command, env=os.environ | variables, stdout=log, stderr=log, timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"error": f"it did not end within {timeout:g} s (--timeout)"}
        if result.exists():
            return dict(json.loads(result.read_bytes()))
        log.seek(0)
        last_line = log.read().strip().rpartition("\n")[2]
        return {"error": f"its process ended with status {done.returncode}: {last_line[:300]}"}
