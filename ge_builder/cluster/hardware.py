"""Find this machine's Ascend chips by their PCI vendor and device ids."""

from __future__ import annotations

import contextlib
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

__all__ = ["A2", "A5", "FIRST_910", "Chip", "detect_chips"]

FIRST_910, A2, A5 = "d801", "d802", "d806"
_NAMES = {"d100": "310", "d107": "310", "d500": "310P", FIRST_910: "910", A2: "A2", "d803": "A3", A5: "A5"}
_HUAWEI = "19e5"
_ACCELERATOR_CLASS = "1200"
_SYSFS = Path("/sys/bus/pci/devices")
_LSPCI_TIMEOUT = 10
_LSPCI_IDS = re.compile(rf"[\[ ]{_HUAWEI}:([0-9a-f]{{4}})\b|Huawei Technologies.* Device ([0-9a-f]{{4}})\b")
_LSPCI_ACCELERATOR = re.compile(rf"Processing accelerators|[\[ ]{_ACCELERATOR_CLASS}\]?:")


@dataclass(frozen=True)
class Chip:
    """One Ascend chip on the PCI bus."""

    address: str
    pci_id: str
    """The PCI device id, such as `d802`."""

    @property
    def name(self) -> str:
        return _NAMES.get(self.pci_id, "chip of an unknown kind")

    def __str__(self) -> str:
        return f"Ascend {self.name} ({self.pci_id})"


def detect_chips(sysfs: Path = _SYSFS) -> list[Chip]:
    """The chips that `lspci` lists or, where it is missing or lists none, those in sysfs. Empty with no NPU."""
    return _from_lspci() or _from_sysfs(sysfs)


def _is_ascend(pci_id: str, accelerator: bool) -> bool:
    # Kunpeng hosts have Huawei accelerators of their own (compression, crypto), with ids that start with "a".
    return pci_id in _NAMES or (accelerator and pci_id.startswith("d"))


def _from_lspci() -> list[Chip]:
    try:
        listing = subprocess.run(
            ["lspci", "-nn"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_LSPCI_TIMEOUT
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    chips = []
    for line in listing.decode(errors="replace").splitlines():
        if (ids := _LSPCI_IDS.search(line)) and _is_ascend(ids[1] or ids[2], bool(_LSPCI_ACCELERATOR.search(line))):
            chips.append(Chip(line.split()[0], ids[1] or ids[2]))
    return chips


def _from_sysfs(sysfs: Path) -> list[Chip]:
    chips = []
    for device in sorted(sysfs.glob("*")):
        if _sysfs_number(device / "vendor") == _HUAWEI:
            pci_id = _sysfs_number(device / "device")
            if _is_ascend(pci_id, _sysfs_number(device / "class").startswith(_ACCELERATOR_CLASS)):
                chips.append(Chip(device.name, pci_id))
    return chips


def _sysfs_number(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(encoding="ascii").strip().removeprefix("0x")
    return ""
