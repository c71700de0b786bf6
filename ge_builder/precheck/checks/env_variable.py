"""`env_variable`: values that CANN refuses or misreads, ports that it will need, and hosts that disagree."""

from __future__ import annotations

import errno
import itertools
import os
import re
import socket
from collections.abc import Iterator, Mapping
from typing import Any

from ge_builder.cluster import visible_devices
from ge_builder.cluster.devices import VISIBLE_DEVICES, require_visible
from ge_builder.cluster.tables.findings import spans
from ge_builder.comm.hosts.addresses import chosen_address
from ge_builder.error import GeError
from ge_builder.precheck.base import Check, Facts, Note, Result, disagreement
from ge_builder.precheck.job import Job
from ge_builder.precheck.settings import (
    ignored_values,
    is_within,
    out_of_range,
    port_ranges,
    refused_combinations,
    refused_values,
)

_BASE_PORT, _PORT_COUNT = 60000, 32
_MUST_MATCH = re.compile(r"(HCCL|HCOMM|ASCEND|DUMP_G|GE_BUILDER_).*")
_SHOULD_MATCH = re.compile(r"(ACL|ATB|MS|PYTORCH_NPU)_.*|OMP_NUM_THREADS|TASK_QUEUE_ENABLE|SOC_VERSION")
# Each host's own, or possibly secret: these are neither compared nor sent.
_PRIVATE = re.compile(
    r"HCCL_IF_IP|HCCL_SOCKET_IFNAME|SUPERPOD_ID|VISIBLE_DEVICES|DEVICE_ID|NODE_ID|WORKER_IP"
    r"|PATH|HOME|_DIR|FILE|KEY|TOKEN|SECRET|PASSW|CREDENTIAL"
)


def bad_values() -> dict[str, str]:
    """The variables whose values can't be used, each with what is wrong."""
    faults = refused_values()
    try:
        chosen_address()
    except GeError as error:
        faults["HCCL_IF_IP" if os.environ.get("HCCL_IF_IP", "").strip() else "HCCL_SOCKET_IFNAME"] = str(error)
    return faults


class EnvVariable(Check):
    name = "env_variable"

    def on_host(self, job: Job, notes: list[Note]) -> Facts:
        faults = (*bad_values().values(), *refused_combinations(), *_device_faults(job), *_job_faults(job))
        notes += [Note("failed", fault) for fault in faults]
        notes += [Note("warning", text) for text in ignored_values()]
        notes += [Note("failed", job.port_fault)] if job.port_fault else []
        notes += _port_notes(len(job.local_ranks))
        return {
            name: value
            for name, value in sorted(os.environ.items())
            if (_MUST_MATCH.fullmatch(name) or _SHOULD_MATCH.fullmatch(name)) and not _PRIVATE.search(name) and value
        }

    def judge(self, job: Job, hosts: Mapping[int, Facts], measured: Any) -> Result:
        notes = []
        if fault := job.parallelism.fault(len(job.table)):
            notes.append(Note("failed", f"{fault}; change a size or the number of ranks"))
        names = sorted({name for variables in hosts.values() for name in variables})
        for name in names:
            values = {node: repr(found[name]) if name in found else "unset" for node, found in hosts.items()}
            if split := disagreement(values):
                message = f"{name} differs between hosts: {split}"
                notes.append(Note("failed" if _MUST_MATCH.fullmatch(name) else "warning", message))
        compared = f"; variables compared between hosts: {len(names)}" if len(hosts) > 1 else ""
        rows = [{"node_rank": node, "variables": variables} for node, variables in hosts.items()]
        return Result(f"values, visible devices, ports and parallel sizes{compared}", notes, {"hosts": rows})


def _device_faults(job: Job) -> Iterator[str]:
    try:
        visible = visible_devices()
        require_visible(job.table, job.local_ranks if job.table.path else ())
    except GeError as error:
        yield str(error)
        return
    if visible is not None and len(visible) < (count := len(job.local_ranks)):
        yield f"{VISIBLE_DEVICES}={os.environ[VISIBLE_DEVICES]} shows too few devices for this host's {count} ranks"
    last = 63 if visible is None else len(visible) - 1
    for name in ("DEVICE_ID", "ASCEND_DEVICE_ID"):
        if (text := os.environ.get(name)) and not is_within(text, 0, last):
            yield out_of_range(name, f"a logical id from 0 to {last}: visible devices are counted from 0")


def _job_faults(job: Job) -> Iterator[str]:
    size = len(job.table)
    if (text := os.environ.get("RANK_SIZE")) and not is_within(text, size, size):
        yield f"RANK_SIZE={text!r}, but the whole job has {size} ranks; set it to {size}"
    if (text := os.environ.get("RANK_ID")) and not is_within(text, 0, size - 1):
        yield out_of_range("RANK_ID", f"a rank from 0 to {size - 1}")
    if (text := os.environ.get("RANK_TABLE_FILE")) and not os.path.exists(text):
        yield f"RANK_TABLE_FILE={text!r} does not exist; correct it or unset it"
    table_free = [name for name in sorted(os.environ) if name.startswith(("CM_CHIEF_", "CM_WORKER_"))]
    with_table = [name for name in ("RANK_TABLE_FILE", "RANK_ID", "RANK_SIZE") if os.environ.get(name)]
    if table_free and with_table:
        yield f"{', '.join(table_free)} must not be mixed with {', '.join(with_table)}; unset one kind"


def _port_notes(local_ranks: int) -> Iterator[Note]:
    """Notes on busy ports. HCCL takes its ports from the range if there is one, and else from the base port on."""
    if (listed := os.environ.get("HCCL_HOST_SOCKET_PORT_RANGE", "")).strip(" "):
        if ranges := port_ranges(listed):
            unused = itertools.filterfalse(_is_busy, itertools.chain(*ranges))
            if (free := len(list(itertools.islice(unused, local_ranks)))) < local_ranks:
                message = (
                    f"HCCL_HOST_SOCKET_PORT_RANGE={listed} has {free or 'no'} free port{'s' * (free > 1)} for this "
                    f"host's {local_ranks} rank{'s' * (local_ranks > 1)}; widen it, or end what holds the busy ones "
                    "(`ss -ltnp` names it)"
                )
                yield Note("warning" if free else "failed", message)
        return
    text = os.environ.get("HCCL_IF_BASE_PORT", "")
    if text and not is_within(text, 1024, 65520):
        return  # already reported
    base = int(text or _BASE_PORT)
    ports = range(base, min(base + _PORT_COUNT, 65536))
    if busy := [port for port in ports if _is_busy(port)]:
        setting = f"HCCL_IF_BASE_PORT={base}" if text else f"the default HCCL_IF_BASE_PORT, {base},"
        message = (
            f"{setting} needs ports {base}-{ports[-1]}, and port {spans(busy)} is busy; "
            "end what holds it (`ss -ltnp` names it) or choose another base"
        )
        yield Note("failed" if text else "warning", message)


def _is_busy(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
