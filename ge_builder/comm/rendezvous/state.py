"""The state that a rank publishes about itself. It is written only on joining, leaving, failing and long waits."""

from __future__ import annotations

import json
import os
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from ge_builder import error
from ge_builder.cluster import RankTable


@dataclass
class RankState:
    """Who a rank is, how far it has got, and how it failed or left."""

    rank: int
    server: str
    pid: int
    parent: int
    program: str
    table: str
    fingerprint: str
    joined_at: float
    cores: int = 0
    """The bit mask of the cores that the process may run on."""
    entered: dict[str, int] = field(default_factory=dict)
    """For each set of ranks, how many calls among them this rank has begun."""
    waits_in: str = ""
    """The name of the set of ranks whose call this rank is blocked in, or failed in."""
    waits_for: int = 0
    """Which of the calls among that set it waits for, if not the last that it has begun."""
    running: str = ""
    """The set of ranks of the collective that it was in when another of its threads wrote this state."""
    members: list[int] = field(default_factory=list)
    call: list[Any] = field(default_factory=list)
    fault: list[str] = field(default_factory=list)
    """The class and the text of the error that ranks which need this one are to raise."""
    abandoned: int = 0
    """The number of the last run of a graph that it gave up, for the reason in `abandoned_for`."""
    abandoned_for: str = ""
    left: str = ""
    """How the rank left the job, if it did so in good order."""
    vanished: bool = False
    """Set by the reader: the process has ended without leaving."""

    @classmethod
    def of_this_process(cls, table: RankTable, rank: int) -> RankState:
        program = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] else "python"
        path = "a table in memory" if table.path is None else os.path.realpath(table.path)
        server = table.rank(rank).server_id
        cores = sum(1 << core for core in os.sched_getaffinity(0))
        return cls(rank, server, os.getpid(), os.getppid(), program, path, table.fingerprint, time.time(), cores)

    @classmethod
    def decode(cls, data: bytes) -> RankState:
        return cls(**json.loads(data))

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @property
    def process(self) -> str:
        return f"pid {self.pid}, {self.program}"

    def has_entered(self, members: str, index: int) -> bool:
        return self.entered.get(members, 0) >= index

    def has_finished(self, members: str, index: int) -> bool:
        return self.has_entered(members, index + (members in (self.waits_in, self.running)))

    def fault_as_error(self) -> error.CommError:
        kind, text = self.fault
        relayed = (error.CollectiveMismatch, error.CommTimeout, error.Deadlock, error.PeerLost)
        return next((cls for cls in relayed if cls.__name__ == kind), error.CommError)(text)


def double_claim(first: RankState, second: RankState) -> error.CommError:
    claims = "\n".join(f"  {state.process}, on {state.server}, with {state.table}" for state in (first, second))
    return error.CommError(
        f"two processes claim rank {first.rank}\n{claims}\n"
        "Give each process its own RANK_ID, or end the one that is left over from an earlier job."
    )


def different_tables(*states: RankState) -> error.CommError:
    readers = "\n".join(
        f"  rank {state.rank} ({state.process}) read {state.table}, with fingerprint {state.fingerprint}"
        for state in sorted(states, key=lambda state: state.rank)
    )
    return error.CommError(f"ranks read different rank tables\n{readers}\nGive every rank of a job the same table.")
