"""`env_variable`: values that CANN refuses or misreads, ports that it will need, and hosts that disagree."""

from __future__ import annotations

import errno
import itertools
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ge_builder.cluster import logical_device_id, visible_devices
from ge_builder.cluster.devices import VISIBLE_DEVICES
from ge_builder.cluster.tables.findings import spans
from ge_builder.comm.hosts.addresses import chosen_address
from ge_builder.error import GeError
from ge_builder.precheck.base import Check, Facts, Note, Result, disagreement
from ge_builder.precheck.job import Job

_Rule = tuple[Callable[[str], bool], str]
_INT32 = 2**31 - 1
_BASE_PORT, _PORT_COUNT = 60000, 32
_MUST_MATCH = re.compile(r"(HCCL|ASCEND|DUMP_G|GE_BUILDER_).*")
_SHOULD_MATCH = re.compile(r"(ACL|ATB|MS|PYTORCH_NPU)_.*|OMP_NUM_THREADS|TASK_QUEUE_ENABLE|SOC_VERSION")
# Each host's own, or possibly secret: these are neither compared nor sent.
_PRIVATE = re.compile(
    r"HCCL_IF_IP|HCCL_SOCKET_IFNAME|VISIBLE_DEVICES|DEVICE_ID|NODE_ID|WORKER_IP"
    r"|PATH|HOME|_DIR|FILE|KEY|TOKEN|SECRET|PASSW|CREDENTIAL"
)


def _is_within(text: str, least: int, most: int) -> bool:
    return bool(re.fullmatch("[0-9]{1,10}", text)) and least <= int(text) <= most


def _whole(least: int, most: int = _INT32) -> _Rule:
    wanted = f"a whole number from {least} to {most}" if most < _INT32 else f"a whole number of {least} or more"
    return lambda text: _is_within(text, least, most), wanted


def _one_of(*choices: str) -> _Rule:
    return lambda text: text.lower() in choices, " or ".join(choices)


def _is_exec_timeout(text: str) -> bool:
    if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV":
        text = re.sub(r"\.[0-9]+$", "", text)
    return _is_within(text, 0, _INT32)


def _is_port_list(text: str) -> bool:
    ranges = [part.split("-") for part in text.split(",")]
    if not all(len(ends) <= 2 and all(_is_within(end, 1, 65535) for end in ends) for ends in ranges):
        return text == "auto"
    pairs = sorted((int(ends[0]), int(ends[-1])) for ends in ranges)
    return all(first <= last for first, last in pairs) and all(a[1] < b[0] for a, b in itertools.pairwise(pairs))


_PORTS: _Rule = (_is_port_list, "auto, or ports such as 60000-60031,60100 that don't overlap")
_RULES: dict[str, _Rule] = {
    "HCCL_CONNECT_TIMEOUT": _whole(120, 7200),
    "HCCL_EXEC_TIMEOUT": (_is_exec_timeout, f"a whole number of seconds from 0 to {_INT32}"),
    "HCCL_IF_BASE_PORT": _whole(1024, 65520),
    "HCCL_HOST_SOCKET_PORT_RANGE": _PORTS,
    "HCCL_NPU_SOCKET_PORT_RANGE": _PORTS,
    "HCCL_BUFFSIZE": _whole(1),
    "HCCL_DETERMINISTIC": _one_of("false", "true", "strict"),
    "HCCL_INTRA_ROCE_ENABLE": _one_of("0", "1"),
    "HCCL_INTER_HCCS_DISABLE": _one_of("false", "true"),
    "ASCEND_GLOBAL_LOG_LEVEL": _whole(0, 4),
    "ASCEND_GLOBAL_EVENT_ENABLE": _one_of("0", "1"),
    "ASCEND_SLOG_PRINT_TO_STDOUT": _one_of("0", "1"),
    "ASCEND_LOG_PRINT_TO_STDOUT": _one_of("0", "1"),
    "DUMP_GE_GRAPH": _whole(0, 3),
    "DUMP_GRAPH_LEVEL": (lambda text: not text.lstrip("-").isdigit() or _is_within(text, 1, 4), "1 to 4, or names"),
    "DUMP_GRAPH_FORMAT": (
        lambda text: {part.strip() for part in text.lower().split("|")} <= {"onnx", "ge_proto", "readable"},
        "onnx, ge_proto or readable, joined by |",
    ),
    "MASTER_PORT": _whole(1, 65535),
}


def bad_values() -> dict[str, str]:
    """The variables whose values can't be used, each with what is wrong."""
    faults = {
        name: _out_of_range(name, wanted)
        for name, (valid, wanted) in _RULES.items()
        if (text := os.environ.get(name)) and not valid(text)
    }
    try:
        chosen_address()
    except GeError as error:
        faults["HCCL_IF_IP" if os.environ.get("HCCL_IF_IP", "").strip() else "HCCL_SOCKET_IFNAME"] = str(error)
    return faults


class EnvVariable(Check):
    name = "env_variable"

    def on_host(self, job: Job, notes: list[Note]) -> Facts:
        notes += [Note("failed", fault) for fault in (*bad_values().values(), *_device_faults(job), *_job_faults(job))]
        notes += [Note("failed", job.port_fault)] if job.port_fault else []
        notes += _port_notes()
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


def _out_of_range(name: str, wanted: str) -> str:
    return f"{name}={os.environ[name]!r} is out of range; set it to {wanted}"


def _device_faults(job: Job) -> Iterator[str]:
    try:
        visible = visible_devices()
        for rank in job.local_ranks if job.table.path else ():
            logical_device_id(rank.device_id)
    except GeError as error:
        yield str(error)
        return
    if visible is not None and len(visible) < (count := len(job.local_ranks)):
        yield f"{VISIBLE_DEVICES}={os.environ[VISIBLE_DEVICES]} shows too few devices for this host's {count} ranks"
    last = 63 if visible is None else len(visible) - 1
    for name in ("DEVICE_ID", "ASCEND_DEVICE_ID"):
        if (text := os.environ.get(name)) and not _is_within(text, 0, last):
            yield _out_of_range(name, f"a logical id from 0 to {last}: visible devices are counted from 0")


def _job_faults(job: Job) -> Iterator[str]:
    size = len(job.table)
    if (text := os.environ.get("RANK_SIZE")) and not _is_within(text, size, size):
        yield f"RANK_SIZE={text!r}, but the whole job has {size} ranks; set it to {size}"
    if (text := os.environ.get("RANK_ID")) and not _is_within(text, 0, size - 1):
        yield _out_of_range("RANK_ID", f"a rank from 0 to {size - 1}")
    if (text := os.environ.get("RANK_TABLE_FILE")) and not os.path.exists(text):
        yield f"RANK_TABLE_FILE={text!r} does not exist; correct it or unset it"
    table_free = [name for name in sorted(os.environ) if name.startswith(("CM_CHIEF_", "CM_WORKER_"))]
    with_table = [name for name in ("RANK_TABLE_FILE", "RANK_ID", "RANK_SIZE") if os.environ.get(name)]
    if table_free and with_table:
        yield f"{', '.join(table_free)} must not be mixed with {', '.join(with_table)}; unset one kind"


def _port_notes() -> Iterator[Note]:
    text = os.environ.get("HCCL_IF_BASE_PORT", "")
    if os.environ.get("HCCL_HOST_SOCKET_PORT_RANGE") or (text and not _is_within(text, 1024, 65520)):
        return  # HCCL takes the range instead; and a bad value is already reported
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
