from pathlib import Path

import pytest

from ge_builder.cluster.hardware import Chip, detect_chips
from tests.support.boards import lspci_printing, machine_with

NO_SYSFS = Path("absent")


def test_chips_are_told_from_other_devices(monkeypatch):
    monkeypatch.setenv("PATH", machine_with("d802", "d806", "d500", "d8ff"))
    assert list(map(str, detect_chips(NO_SYSFS))) == [
        "Ascend A2 (d802)",
        "Ascend A5 (d806)",
        "Ascend 310P (d500)",
        "Ascend chip of an unknown kind (d8ff)",
    ]


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("c1:00.0 Processing accelerators: Huawei Technologies Co., Ltd. Device d802 (rev 20)", True),
        ("c1:00.0 1200: 19e5:d802 (rev 20)", True),
        ("c1:00.0 Processing accelerators [1200]: Huawei Technologies Co., Ltd. Ascend 910B [19e5:d802]", True),
        ("c1:00.0 Ethernet controller: Intel Corporation Device d802", False),
        ("c1:00.0 PCI bridge [0604]: Huawei Technologies Co., Ltd. Device [19e5:d8ff]", False),
    ],
)
def test_each_form_of_listing_is_read(monkeypatch, line, found):
    monkeypatch.setenv("PATH", lspci_printing([line]))
    assert detect_chips(NO_SYSFS) == [Chip("c1:00.0", "d802")] * found


def test_sysfs_serves_where_lspci_is_missing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    devices = {"a": "0x19e5 0xa250 0x120000", "b": "0x19e5 0xd802 0x120000", "c": "0x8086 0xd802 0x020000", "d": ""}
    for address, numbers in devices.items():
        Path(address).mkdir()
        for name, number in zip(("vendor", "device", "class"), numbers.split(), strict=False):
            Path(address, name).write_text(f"{number}\n")
    assert detect_chips(Path()) == [Chip("b", "d802")]
