"""The NPUs' own network: `hccn_tool` says what is set now, and `hccn.conf` what is set at boot."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ge_builder.cluster.sources._common import read_settings, real_address, run_tool
from ge_builder.error import GeWarning

DEFAULT_CONF = Path("/etc/hccn.conf")
_DRIVER_TOOLS = "/usr/local/Ascend/driver/tools"


def read_conf(path: str | os.PathLike[str]) -> dict[int, str | None]:
    """Every device that the file mentions, in order, with its address if it has one. IPv4 wins over IPv6."""
    found: dict[int, dict[str, str | None]] = {}
    for setting in read_settings(Path(path), r"(?:address|ipv6address|netmask|netdetect|gateway)_\d{1,4}"):
        kind, _, device_id = setting.key.partition("_")
        addresses = found.setdefault(int(device_id), {})
        if kind.endswith("address"):
            addresses[kind] = real_address(setting.value, setting.place)
    return {device: found[device].get("address") or found[device].get("ipv6address") for device in sorted(found)}


@dataclass(frozen=True)
class HccnTool:
    """Each query gives None where the tool has no answer."""

    program: str

    @classmethod
    def find(cls) -> HccnTool | None:
        program = shutil.which("hccn_tool") or shutil.which("hccn_tool", path=_DRIVER_TOOLS)
        return None if program is None else cls(program)

    def address(self, device_id: int, *, quiet: bool = False) -> str | None:
        asked = f"`hccn_tool -i {device_id} -ip -g`"
        output = run_tool(self.program, "-i", str(device_id), "-ip", "-g")
        if address := real_address(_value(output.text, "ipaddr") or "", asked):
            return address
        ipv6 = self._ask(device_id, "ipaddr", "-ip", "-inet6") or ""
        if ":" in ipv6 and not ipv6.lower().startswith("fe80"):
            return real_address(ipv6, asked)
        if output.status and not quiet:
            warnings.warn(f"{asked} failed with status {output.status}: {output.last_line}", GeWarning, stacklevel=2)
        return None

    def refusal(self, device_ids: Iterable[int]) -> str | None:
        """The tool's last words if it fails at everything, as without root, and not only for want of an address."""
        words = None
        for device_id, subject in itertools.product(device_ids, ("-link", "-ip")):
            if not (output := run_tool(self.program, "-i", str(device_id), subject, "-g")).status:
                return None
            words = output.last_line
        return words

    def link(self, device_id: int) -> str | None:
        return self._ask(device_id, "link status", "-link")

    def net_health(self, device_id: int) -> str | None:
        return self._ask(device_id, "net health status", "-net_health")

    def tls(self, device_id: int) -> bool | None:
        match = re.search(r"tls switch\[(\d)\]", run_tool(self.program, "-i", str(device_id), "-tls", "-g").text)
        return None if match is None else match[1] == "1"

    def _ask(self, device_id: int, label: str, *options: str) -> str | None:
        return _value(run_tool(self.program, "-i", str(device_id), *options, "-g").text, label)


def _value(text: str, label: str) -> str | None:
    match = re.search(rf"^[ \t]*{label}[ \t]*:(.*)$", text, re.MULTILINE | re.IGNORECASE)
    return None if match is None else match[1].strip()
