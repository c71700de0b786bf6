"""Stand-ins for a machine with boards: `lspci`, and CANN's `ge` package."""

import os
import shlex
from pathlib import Path

from tests.support.environment import ROOT
from tests.support.processes import environment

CANN = ROOT / "tests" / "support" / "cann"
WITH_CANN = os.pathsep.join([str(ROOT), str(CANN)])
"""A PYTHONPATH such as `set_env.sh` leaves."""

_OTHER_DEVICES = [
    "00:00.0 PCI bridge [0604]: Huawei Technologies Co., Ltd. HiSilicon PCIe Root Port with Gen4 [19e5:a120] (rev 21)",
    "75:00.0 Processing accelerators [1200]: Huawei Technologies Co., Ltd. HiSilicon ZIP Engine [19e5:a250] (rev 21)",
    "d8:02.0 Ethernet controller [0200]: Intel Corporation Device [8086:d802]",
]


def program(name, body):
    """Write a shell script into the test's folder of stand-in programs."""
    path = Path("stand-ins", name).resolve()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def lspci_printing(lines):
    """Write an `lspci` into the test's folder, and return a PATH that finds it first."""
    lspci = program("lspci", f"printf '%s\\n' {shlex.join(lines)}")
    return os.pathsep.join([str(lspci.parent), environment()["PATH"]])


def machine_with(*pci_ids):
    """The PATH of a Kunpeng host with these Ascend chips."""
    chips = [
        f"c{slot}:00.0 Processing accelerators [1200]: Huawei Technologies Co., Ltd. Device [19e5:{pci_id}] (rev 20)"
        for slot, pci_id in enumerate(pci_ids, 1)
    ]
    return lspci_printing([*_OTHER_DEVICES, *chips])
