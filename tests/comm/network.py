"""Two hosts on one machine: network namespaces joined by a cable of their own, or else loopback."""

import contextlib
import socket
import subprocess


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Network:
    def __init__(self):
        self._holders = []
        self.is_real, self.addresses, self.interface = True, ["10.77.0.1", "10.77.0.2"], "cable"
        try:
            self._build()
        except (OSError, subprocess.SubprocessError):
            self.close()
            self.is_real, self.addresses, self.interface = False, ["127.0.0.1"] * 2, "lo"
        self.variables = {"MASTER_ADDR": self.addresses[0], "MASTER_PORT": free_port()}

    def _build(self):
        self._hold(["unshare", "--user", "--map-root-user", "--net"])
        self._hold([*self.prefix(0), "unshare", "--net"])
        self._ip(0, f"link add cable type veth peer name cable netns {self._holders[1].pid}")
        for host, address in enumerate(self.addresses):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                self._ip(host, command)

    def _hold(self, command):
        """A namespace lasts while a process is in it, and `cat` ends with its input, so none outlives the tests."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._holders.append(subprocess.Popen([*command, "sh", "-c", "echo ready; exec cat"], **pipes))
        if not self._holders[-1].stdout.readline():
            raise OSError("no namespace")

    def _ip(self, host, command):
        subprocess.run([*self.prefix(host), "ip", *command.split()], check=True, capture_output=True, timeout=30)

    def prefix(self, host):
        """What to put before a command to run it on a host."""
        if not self.is_real:
            return []
        return ["nsenter", f"--target={self._holders[host].pid}", "--user", "--net", "--preserve-credentials"]

    def cut(self):
        self._ip(1, "link set cable down")

    def close(self):
        for holder in self._holders:
            with contextlib.suppress(OSError):
                holder.communicate(timeout=30)
