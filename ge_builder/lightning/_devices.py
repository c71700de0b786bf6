"""Whether training runs on NPUs, and which of them a program may name.

Programs give logical ids, as `torch.npu` takes them. A rank table and ASCEND_RT_VISIBLE_DEVICES hold physical ones.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ge_builder.cluster import RankTable, logical_device_id, visible_devices
from ge_builder.cluster.devices import VISIBLE_DEVICES
from ge_builder.cluster.hardware import A2, FIRST_910
from ge_builder.cluster.job_folder import JOB_DIR
from ge_builder.cluster.placement import MAX_LOCAL_RANKS, number_in
from ge_builder.comm.timeouts import connect_timeout
from ge_builder.error import ArgumentTypeError, BackendError, InvalidValueError
from ge_builder.executor.choice import ASCEND, CPU, SOURCE_CANN, VARIABLE, chips, requested_backend


def npu() -> Any:
    """`torch.npu`, or None if training runs on the CPU. A machine with an NPU never gets the CPU unasked."""
    requested = requested_backend()
    if requested == CPU:
        return None
    try:
        module = importlib.import_module("torch_npu").npu
    except (ImportError, OSError, RuntimeError) as error:
        problem = f"torch_npu can't be imported ({error}); install the torch-npu of your torch, and {SOURCE_CANN}"
    else:
        if module.is_available():
            return module
        problem = f"torch.npu finds no device; check `npu-smi info` and {VISIBLE_DEVICES}"
    if chips() or requested == ASCEND:
        found = f"this machine has an {chips()[0]}" if chips() else f"{VARIABLE} is {ASCEND}"
        raise BackendError(f"{found}, but {problem}. To train on the CPU instead, set {VARIABLE}={CPU}")
    return None


def torch_device(logical_id: int) -> torch.device:
    return torch.device("npu", logical_id) if npu() else torch.device("cpu")


def is_only_process_of_launcher() -> bool:
    """Whether `ge-builder run` started just this process, with a table of its own making, which binds nobody."""
    folder, table = os.environ.get(JOB_DIR), os.environ.get("RANK_TABLE_FILE", "")
    return bool(folder) and os.environ.get("RANK_SIZE") == "1" and Path(table).parent == Path(folder or "")


class Devices:
    """The devices of this host that a job may use."""

    def __init__(self) -> None:
        self._visible = visible_devices()
        self._count: int | None = module.device_count() if (module := npu()) else None
        self._path = "" if is_only_process_of_launcher() else os.environ.get("RANK_TABLE_FILE", "").strip()
        self._listed = _listed_in(RankTable.load(self._path, connect_timeout().seconds)) if self._path else None

    def usable(self) -> list[int] | None:
        """Their logical ids, in the order of ranks. None if nothing limits them, as on a CPU with no table."""
        if self._listed is not None:
            shown = [device for device in self._listed if self._visible is None or device in self._visible]
            return [logical_device_id(device) for device in shown or self._listed]
        count = self._count or (self._visible and len(self._visible))
        return list(range(count)) if count else None

    def automatic_count(self) -> int:
        started = None if is_only_process_of_launcher() else number_in("LOCAL_WORLD_SIZE", 1, MAX_LOCAL_RANKS)
        return started or len(self.usable() or [0])

    def choose(self, devices: object) -> list[int]:
        """The logical ids that a Trainer's `devices` means."""
        wanted, usable = _parse(devices), self.usable()
        if isinstance(wanted, int):
            count = self.automatic_count() if wanted == -1 else wanted
            if count > (MAX_LOCAL_RANKS if usable is None else len(usable)):
                raise InvalidValueError(f"devices={devices!r} needs {count} devices, but {self._limit()}")
            wanted = list(range(count)) if usable is None else usable[:count]
        for device in wanted:
            self.check(device, f"devices={devices!r}")
        if self._path and "RANK_ID" in os.environ and usable and sorted(wanted) == sorted(usable):
            return usable  # this process is a rank of the table, which says whose device is whose
        return wanted

    def check(self, device: int, argument: str) -> None:
        usable = self.usable()
        if self._count is not None and device >= self._count and (usable is None or device in usable):
            raise InvalidValueError(f"{argument} names device {device}, but torch.npu finds {self._count}")
        if device not in (range(MAX_LOCAL_RANKS) if usable is None else usable):
            advice = ""
            if self._visible and device in self._visible and logical_device_id(device) in (usable or ()):
                advice = f"; ids here are logical: for the physical device {device} write {logical_device_id(device)}"
            raise InvalidValueError(f"{argument} names device {device}, but {self._limit()}{advice}")

    def physical(self, logical_ids: Sequence[int]) -> list[int]:
        return [self._visible[device] if self._visible else device for device in logical_ids]

    def _limit(self) -> str:
        causes = []
        if self._listed is not None:
            causes.append(f"{self._path} gives this host the physical devices {self._listed}")
        if self._visible:
            causes.append(f"{VISIBLE_DEVICES} shows {list(self._visible)}")
        if causes:
            return f"{' and '.join(causes)}, which leaves the ids {self.usable()}"
        return f"torch.npu finds {self._count}" if self._count else f"a host runs at most {MAX_LOCAL_RANKS} ranks"


def hccl_refusal(physical_ids: Sequence[int], hosts: int) -> str | None:
    """Why HCCL would refuse these cards on each host, by its user guide. With no chip in sight, any chip's reason."""
    kinds, count = {chip.pci_id for chip in chips()} or {A2, FIRST_910}, len(physical_ids)
    if A2 in kinds and hosts > 1 and count > 8:
        return f"HCCL takes at most 8 cards on each of several Ascend A2 hosts, not {count}"
    if FIRST_910 in kinds and count not in (1, 2, 4, 8):
        return f"HCCL on the Ascend 910 takes 1, 2, 4 or 8 cards on a host, not {count} (the A2 has no such rule)"
    if FIRST_910 in kinds and hosts == 1 and count < 8 and len({device // 4 for device in physical_ids}) > 1:
        return f"HCCL on the Ascend 910 takes {count} cards from 0-3 or from 4-7, not {list(physical_ids)}"
    return None


def _listed_in(table: RankTable) -> list[int]:
    """The physical ids of this host's ranks."""
    last = len(table.servers) - 1
    if (rank := number_in("RANK_ID", 0, len(table) - 1)) is not None:
        server = table.rank(rank).server_id
    else:
        server = table.servers[last and (number_in("NODE_RANK", 0, last) or number_in("GROUP_RANK", 0, last) or 0)]
    return [rank.device_id for rank in table.ranks_on(server)]


def _parse(devices: Any) -> int | list[int]:
    """A count, -1 for all, or a list of ids. Text is read as Lightning reads it: "2" is a count and "2," an id."""
    forms = 'give a count, a list of ids or "auto"'
    value = devices
    if isinstance(devices, str):
        text = devices.strip().replace("auto", "-1")
        try:
            is_list = "," in text or text.startswith("[")
            value = [int(part) for part in text.strip("[]").split(",") if part.strip()] if is_list else int(text)
        except ValueError:
            raise InvalidValueError(f"devices={devices!r} can't be read; {forms}") from None
    if type(value) is int:
        if value < 1 and value != -1:
            raise InvalidValueError(f"devices={devices!r} is no count of devices; {forms}")
        return value
    if not isinstance(value, Sequence) or any(type(device) is not int for device in value):
        raise ArgumentTypeError(f"devices={devices!r} is of the wrong type; {forms}")
    if not value or min(value) < 0 or len(set(value)) < len(value):
        raise InvalidValueError(f"devices={devices!r} must list at least one id, each 0 or more and each once")
    return list(value)
