"""Stand-ins for the driver's `npu-smi` and `hccn_tool`, and rank tables written as plain JSON."""

import json
import shlex
from pathlib import Path

from tests.support.boards import machine_with, program

_RULE = "+===========================+===============+====================================================+"


def npu_smi_text(health, processes=None):
    lines = [
        "| npu-smi 24.1.0                   Version: 24.1.0                                               |",
        "| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|",
        "| Chip                      | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |",
    ]
    for device, state in health.items():
        lines += [
            _RULE,
            f"| {device}  910B3 | {state} | 91.5  41  0 / 0 |",
            "| 0 | 0000:C1:00.0 | 0  0 / 0  3/ 65536 |",
        ]
    lines += [_RULE, "| NPU     Chip              | Process id    | Process name             | Process memory(MB) |"]
    for device in health:
        held = (processes or {}).get(device)
        lines.append(
            f"| {device}  0 | {held} | python3 | 37850 |" if held else f"| No running processes found in NPU {device} |"
        )
    return "\n".join(lines)


def hccn_tool(addresses, down=(), tls_on=()):
    answers = {}
    for device, address in addresses.items():
        answers[f"-i {device} -ip -g"] = f"ipaddr:{address}\nnetmask:255.255.255.0"
        answers[f"-i {device} -link -g"] = f"link status: {'DOWN' if device in down else 'UP'}"
        answers[f"-i {device} -tls -g"] = f"dev_id:{device}, tls switch[{int(device in tls_on)}](0:disable, 1:enable)"
    cases = "".join(f"{shlex.quote(asked)}) echo {shlex.quote(answer)};;\n" for asked, answer in answers.items())
    return program("hccn_tool", f'case "$*" in\n{cases}*) echo "no ip was preset"; exit 1;;\nesac')


def server_with(health, addresses, *, chip="d802", processes=None, **network):
    """The PATH of a server whose tools report these devices."""
    program("npu-smi", f"echo {shlex.quote(npu_smi_text(health, processes))}")
    hccn_tool(addresses, **network)
    return machine_with(*[chip] * len(health))


def v1_document(servers, version="1.0"):
    """`servers` maps each id to its `{device_id: address or None}`. Ranks follow that order."""
    ranks = iter(range(10**6))
    server_list = [
        {
            "server_id": server_id,
            "device": [
                {"device_id": str(device), "rank_id": str(next(ranks))} | ({"device_ip": address} if address else {})
                for device, address in devices.items()
            ],
        }
        for server_id, devices in servers.items()
    ]
    return {"version": version, "status": "completed", "server_count": str(len(servers)), "server_list": server_list}


def saved(document, name="table.json"):
    Path(name).write_text(json.dumps(document, indent=2))
    return Path(name)
