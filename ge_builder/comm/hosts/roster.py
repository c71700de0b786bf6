"""Who is in a job of several hosts. Each process adds one line to a list in the store, so all read the same order."""

from __future__ import annotations

import json

from ge_builder.comm.notes import Note, different_tables, double_claim
from ge_builder.error import CommError


def entry(note: Note, world_size: int, master_address: str) -> bytes:
    return json.dumps([world_size, master_address, vars(note)]).encode() + b"\n"


def key_of(note: Note) -> str:
    """Where a process posts its news: not by rank alone, which a process of another job may have too."""
    return f"note/{note.rank}/{note.joined_at}"


class Roster:
    """The list as `me` reads it. A job is closed once all its ranks have come, and later lines don't concern it."""

    def __init__(self, lines: bytes, me: Note) -> None:
        entries = [json.loads(line) for line in lines.splitlines()]
        size, everyone = entries[0][0], (Note(**fields) for *_, fields in entries)
        notes = list({key_of(note): note for note in everyone}.values())
        self.master_addresses = list(dict.fromkeys(address for _, address, _ in entries))
        """Where the processes reached the store."""
        if len({note.rank for note in notes[:size] if note.fingerprint == notes[0].fingerprint}) == size:
            del notes[size:]
        is_mine = key_of(me) in map(key_of, notes)
        self.other_job = None if is_mine else next(note for note in notes if note.rank == 0)
        """Rank 0 of the job that was closed before `me` came, if one was."""
        self.members: dict[int, Note] = {}
        self.fault: CommError | None = None
        for note in notes:
            if note.fingerprint != me.fingerprint:
                self.fault = different_tables(note, me)
            elif self.members.setdefault(note.rank, note) is not note:
                claim = double_claim(self.members[note.rank], note)
                self.fault = CommError(f"{claim} Under a launcher, give each host its own --node-rank.")
