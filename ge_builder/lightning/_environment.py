"""Which rank of which job this process is, from the variables that its launcher or its user has set."""

from __future__ import annotations

import os
from typing import Any

from ge_builder.cluster.placement import DEFAULT_MASTER_PORT, MAX_LOCAL_RANKS, free_port, number_in
from ge_builder.error import InvalidValueError
from ge_builder.lightning._devices import is_only_process_of_launcher
from ge_builder.lightning._packages import in_each

_MOST_RANKS = 10**8
_OF_ONE_RANK = (
    *("RANK_TABLE_FILE", "RANK_ID", "RANK_SIZE", "DEVICE_ID", "ASCEND_DEVICE_ID"),
    *("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)
_LightningEnvironment: Any = in_each("plugins.environments.LightningEnvironment")[0]


class Environment(_LightningEnvironment):  # type: ignore[misc]
    """The job of `ge-builder run` or `torchrun` if one started this process, or else one that starts its own ranks."""

    @property
    def creates_processes_externally(self) -> bool:
        return "LOCAL_RANK" in os.environ and not is_only_process_of_launcher()

    @property
    def is_joining(self) -> bool:
        """Whether a launcher has numbered the ranks of all hosts."""
        return self.creates_processes_externally and "RANK" in os.environ and "WORLD_SIZE" in os.environ

    def global_rank(self) -> int:
        return number_in("RANK", 0, self.world_size() - 1) or 0 if self.is_joining else int(self._global_rank)

    def world_size(self) -> int:
        return number_in("WORLD_SIZE", 1, _MOST_RANKS) or 1 if self.is_joining else int(self._world_size)

    def node_rank(self) -> int:
        names = ("GROUP_RANK", "NODE_RANK") if self.is_joining else ("NODE_RANK", "GROUP_RANK")
        return next((rank for name in names if (rank := number_in(name, 0, _MOST_RANKS)) is not None), 0)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if self.is_joining:
            self._check_against_launcher(num_devices, num_nodes)
            return
        if num_nodes > 1 and is_only_process_of_launcher():
            raise InvalidValueError(
                f"num_nodes={num_nodes}, but `ge-builder run` started one process on one host; "
                "give it a --rank-table of all the hosts, or start the script with `python`"
            )
        needed = ("MASTER_ADDR", "GROUP_RANK" if "GROUP_RANK" in os.environ else "NODE_RANK")
        if num_nodes > 1 and (missing := [name for name in needed if not os.environ.get(name, "").strip()]):
            raise InvalidValueError(
                f"num_nodes={num_nodes} needs {' and '.join(missing)}: on each host, set MASTER_ADDR to where the "
                f"others reach node 0, and NODE_RANK to a number from 0 to {num_nodes - 1}"
            )
        if self.node_rank() >= num_nodes:
            raise InvalidValueError(
                f"NODE_RANK is {self.node_rank()}, but num_nodes={num_nodes}; pass the number of hosts as num_nodes"
            )
        size = None if is_only_process_of_launcher() else number_in("WORLD_SIZE", 1, _MOST_RANKS)
        if size not in (None, num_nodes, num_nodes * num_devices):
            raise InvalidValueError(
                f"WORLD_SIZE is {size}, which counts neither the hosts (num_nodes={num_nodes}) nor the ranks "
                f"({num_nodes * num_devices}); correct num_nodes or devices, or unset it"
            )

    def _check_against_launcher(self, num_devices: int, num_nodes: int) -> None:
        size = self.world_size()
        local = number_in("LOCAL_WORLD_SIZE", 1, MAX_LOCAL_RANKS) or size // num_nodes
        if local != num_devices:
            raise InvalidValueError(
                f"the launcher started {local} rank(s) on this host, but `devices` names {num_devices}; "
                f'pass devices="auto", or start {num_devices} ranks'
            )
        if num_nodes > 1 + size - local:
            raise InvalidValueError(
                f"num_nodes={num_nodes}, but the launcher's job has {size} rank(s), and {local} of them on this host"
            )

    def prepare_to_start_ranks(self, num_nodes: int) -> None:
        """Leave in `os.environ` only what holds for every rank of this host, and choose the master's port."""
        for name in ("RANK", *(_OF_ONE_RANK if is_only_process_of_launcher() else ())):
            os.environ.pop(name, None)
        port = number_in("MASTER_PORT", 1, 65535) or (DEFAULT_MASTER_PORT if num_nodes > 1 else 0)
        self._main_port = free_port(port) if self.node_rank() == 0 else port

    def teardown(self) -> None:
        """Nothing: a later run in this process belongs to the same job."""
