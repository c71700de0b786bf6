"""The roster of a job of several hosts: a list in the store, to which each process appends one line."""

from __future__ import annotations

import json

from ge_builder.comm.rendezvous.state import RankState, different_tables, double_claim
from ge_builder.error import CommError


def entry(state: RankState, world_size: int, master_address: str) -> bytes:
    return json.dumps([world_size, master_address, vars(state)]).encode() + b"\n"


def key_of(state: RankState) -> str:
    """The store's key for a process's state. The rank alone would not do, as another job's process may have it."""
    return f"state/{state.rank}/{state.joined_at}"


class Roster:
    """The roster as the process `me` reads it. Once all ranks of a job have joined, later lines are ignored."""

    def __init__(self, lines: bytes, me: RankState) -> None:
        entries = [json.loads(line) for line in lines.splitlines()]
        size, everyone = entries[0][0], (RankState(**fields) for *_, fields in entries)
        states = list({key_of(state): state for state in everyone}.values())
        self.master_addresses = list(dict.fromkeys(address for _, address, _ in entries))
        """Where the processes reached the store."""
        if len({state.rank for state in states[:size] if state.fingerprint == states[0].fingerprint}) == size:
            del states[size:]
        is_mine = key_of(me) in map(key_of, states)
        self.other_job = None if is_mine else next(state for state in states if state.rank == 0)
        """Rank 0 of the job that was closed before `me` came, if one was."""
        self.members: dict[int, RankState] = {}
        self.fault: CommError | None = None
        for state in states:
            if state.fingerprint != me.fingerprint:
                self.fault = different_tables(state, me)
            elif self.members.setdefault(state.rank, state) is not state:
                claim = double_claim(self.members[state.rank], state)
                self.fault = CommError(f"{claim} Under a launcher, give each host its own --node-rank.")
