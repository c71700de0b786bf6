"""Two hosts on one machine: network namespaces joined by a cable of their own, or else loopback."""

from __future__ import annotations

import socket
import subprocess
from typing import Self


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Network:
    def __init__(self) -> None:
        self._holders: list[subprocess.Popen[bytes]] = []
        self.is_real, self.addresses, self.interface = True, ["10.77.0.1", "10.77.0.2"], "cable"
        try:
            self._build()
        except (OSError, subprocess.SubprocessError):
            self.is_real, self.addresses, self.interface = False, ["127.0.0.1"] * 2, "lo"
        self.variables = {"MASTER_ADDR": self.addresses[0], "MASTER_PORT": str(free_port())}

    def prefix(self, host: int) -> list[str]:
        """What to put before a command to run it on a host."""
        if not self.is_real:
            return []
        return ["nsenter", f"--target={self._holders[host].pid}", "--user", "--net", "--preserve-credentials"]

    def cut(self) -> None:
        self._run(1, "ip link set cable down")

    def limit(self, rate: str) -> None:
        for host in (0, 1):
            self._run(host, f"tc qdisc add dev cable root tbf rate {rate} burst 128kb latency 50ms")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for holder in self._holders:
            holder.communicate(timeout=30)

    def _build(self) -> None:
        self._hold(["unshare", "--user", "--map-root-user", "--net"])
        self._hold([*self.prefix(0), "unshare", "--net"])
        self._run(0, f"ip link add cable type veth peer name cable netns {self._holders[1].pid}")
        for host, address in enumerate(self.addresses):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                self._run(host, f"ip {command}")

    def _hold(self, command: list[str]) -> None:
        """A namespace lasts while a process is in it, and `cat` ends with its input, so none outlives this process."""
        holder = subprocess.Popen(
            [*command, "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._holders.append(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise OSError("no namespace")

    def _run(self, host: int, command: str) -> None:
        if not self.is_real:
            raise OSError("the hosts have no cable, because network namespaces can't be made here")
        subprocess.run([*self.prefix(host), *command.split()], check=True, capture_output=True, timeout=30)
