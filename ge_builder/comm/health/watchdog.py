"""The watchdog of a long wait: between its slices it looks for dead peers, deadlocks and timeouts."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path

from ge_builder.comm.calls import Caller
from ge_builder.comm.health.monitor import HealthMonitor
from ge_builder.comm.rendezvous.state import RankState, different_tables, double_claim
from ge_builder.comm.timeouts import Pending
from ge_builder.error import CommError, CommTimeout, Deadlock, PeerLost
from ge_builder.exchange.signature import TRANSFERS, Signature
from ge_builder.exchange.waits import Wait, deadlock, describe_waits, reaches_cycle
from ge_builder.exchange.wording import name_ranks

_REPORT_EVERY = 10.0
_SETTLE = 0.7
"""Seconds between seeing a cycle, or the end of a rank that had done its part, and acting on it."""
_STRAYS_AFTER = 5.0


class Watchdog:
    """The watchdog of one call among `members`, the set of ranks called `name`: number `index`, or the last."""

    def __init__(
        self,
        monitor: HealthMonitor,
        name: str,
        members: Collection[int],
        call: Signature,
        caller: Caller | None = None,
        index: int = 0,
    ) -> None:
        self._monitor, self._name, self._call = monitor, name, call
        self._me = monitor.state.rank
        self._index = index or monitor.state.entered[name]
        self._members, self._caller = members, caller
        self._exec_timeout = (caller and caller.timeout) or monitor.exec_timeout
        self._peers = [rank for rank in members if rank != self._me]
        self._first_seen: dict[object, float] = {}
        self._began = self._since = self._last_poll = time.monotonic()
        self._reports = 0
        self.is_announced = False

    def announce(self) -> None:
        """Let the other ranks know of this wait, for as long as it holds up the program."""
        is_blocked = self._caller is None or self._caller.is_blocked()
        if is_blocked and not self.is_announced:
            self._monitor.announce_wait(self._name, self._members, self._call, self._index)
        elif self.is_announced and not is_blocked:
            self._monitor.end_wait()
        self.is_announced = is_blocked

    def poll(self, pending: Pending, since: float) -> None:
        """Raise if the wait that began at `since` can't end, or is overdue."""
        self.announce()
        now = time.monotonic()
        if since != self._began:
            self._began, self._since, self._reports = since, since, 0
        elif now - self._last_poll > 5:  # this process was stopped itself, which is no fault of the others
            self._since += now - self._last_poll
        self._last_poll = now
        statuses = self._monitor.exit_statuses()
        states = self._monitor.states()
        # Asked after the states were read, so that a rank which delivered and then ended is not among them.
        lacking = pending()
        if lacking:
            self._monitor.check_hosts(self._peers)
            self._check_peers(states, statuses, lacking)
            waits = _waits(states)
            if self._me in waits and reaches_cycle(waits, self._me) and self._has_settled("cycle"):
                raise Deadlock("\n".join([str(deadlock(waits)), *_different_lists(states, waits)]))
            self._check_time(states, waits, lacking, now - self._since)

    def _needed(self, states: dict[int, RankState]) -> list[RankState]:
        """The states of the peers that this call still depends on."""
        peers = (states[rank] for rank in self._peers if rank in states)
        return [state for state in peers if not state.has_finished(self._name, self._index)]

    def _check_peers(self, states: dict[int, RankState], statuses: dict[int, str], lacking: Collection[int]) -> None:
        needed = self._needed(states)
        for state in needed:
            if state.fault:
                raise state.fault_as_error()
        gone = {rank: f"rank {rank} {_ending(statuses[rank])} before it joined" for rank in statuses.keys() - states}
        for state in needed:
            if state.left or (state.vanished and (state.rank in lacking or self._has_settled(state.rank))):
                how = state.left or _ending(statuses.get(state.rank, ""))
                gone[state.rank] = f"rank {state.rank} ({state.process}) {how}"
        if lost := [rank for rank in self._peers if rank in gone]:
            causes = "; ".join(gone[rank] for rank in lost[:4])
            raise PeerLost(f"{_are(lost)} gone: {causes}. {self._sentence()}")
        for state in needed:
            if state.abandoned > self._monitor.state.abandoned:
                raise abandoned(state.rank, state.abandoned_for)

    def _check_time(
        self, states: dict[int, RankState], waits: dict[int, Wait], lacking: Collection[int], waited: float
    ) -> None:
        monitor = self._monitor
        unjoined = [rank for rank in self._peers if rank not in states]
        if unjoined:
            self._check_unjoined(states, unjoined, waited)
        overdue = waited >= (timeout := monitor.connect_timeout if unjoined else self._exec_timeout).seconds
        if not overdue and waited < (self._reports + 1) * _REPORT_EVERY:
            return
        absent = [
            rank for rank in self._peers if rank in states and not states[rank].has_entered(self._name, self._index)
        ]
        late = [rank for rank in absent if rank in lacking or rank not in monitor.rendezvous.local_ranks]
        missing = unjoined or late or list(lacking)
        text = f"rank {self._me} has waited {waited:.1f} s for {name_ranks(missing)} in {self._place()} ({timeout})"
        remarks = self._remarks(states, missing, unjoined)
        if overdue:
            others = {rank: wait for rank, wait in waits.items() if rank != self._me}
            chain = [describe_waits(others)] if others.keys() & set(missing) else []
            raise CommTimeout("\n".join([text, *(f"  {remark}" for remark in remarks), *chain]))
        self._reports = int(waited // _REPORT_EVERY)
        with contextlib.suppress(OSError, ValueError):
            print("; ".join([f"ge_builder: {text}", *remarks]), file=sys.stderr, flush=True)

    def _check_unjoined(self, states: dict[int, RankState], unjoined: list[int], waited: float) -> None:
        """Raise if a rank has not joined because it was started with the wrong rank or the wrong table."""
        rendezvous = self._monitor.rendezvous
        if (claim := rendezvous.second_claim()) and claim.rank in states:
            raise double_claim(states[claim.rank], claim)
        for _, stray in rendezvous.strays() if waited > 1 else ():
            # It could be of another job, whose other ranks are late too, so only a sibling counts, and not at once.
            if (
                stray.rank in unjoined
                and stray.fingerprint != rendezvous.state.fingerprint
                and stray.parent == rendezvous.state.parent
            ):
                error = different_tables(rendezvous.state, stray)
                if stray.fault[1:] == [str(error)] or (not stray.left and self._has_settled("stray", _STRAYS_AFTER)):
                    raise error

    def _remarks(self, states: dict[int, RankState], missing: list[int], unjoined: list[int]) -> list[str]:
        rendezvous = self._monitor.rendezvous
        if self._me not in states:
            return [
                f"{rendezvous.folder} was removed, so the ranks can't see each other; "
                "point TMPDIR, or GE_BUILDER_JOB_DIR if you set it, at a folder that nothing cleans"
            ]
        remarks = [f"{name_ranks(unjoined)} never joined the job"] if unjoined else []
        remarks += [
            f"a rank {stray.rank} ({stray.process}) waits with a different rank table, {stray.table}; "
            f"this rank read {rendezvous.state.table}"
            for _, stray in rendezvous.strays()
            if stray.rank in unjoined and not stray.left
        ]
        if stopped := [rank for rank in missing if rank in rendezvous.local_ranks and _is_stopped(states.get(rank))]:
            remarks.append(f"{_are(stopped)} stopped")
        return remarks + self._monitor.remarks_on_hosts(self._peers)

    def _has_settled(self, event: object, seconds: float = _SETTLE) -> bool:
        return self._last_poll - self._first_seen.setdefault(event, self._last_poll) >= seconds

    def _place(self) -> str:
        return f'{self._call.operator} of group "{self._call.group}" at {self._call.source}'

    def _sentence(self) -> str:
        return f"Rank {self._me} was waiting in {self._place()}"


def abandoned(rank: int, reason: str) -> CommError:
    """The error for ranks that go on with a run of a graph which `rank` gave up."""
    return PeerLost(f"rank {rank} gave up a run that the others went on with: {reason}")


def _waits(states: dict[int, RankState]) -> dict[int, Wait]:
    """Who waits for whom. No call ends before all its ranks begin it, so even in old states a cycle is real."""
    waits = {}
    for rank, state in states.items():
        if state.waits_in and not state.vanished:
            index = state.waits_for or state.entered[state.waits_in]
            behind = (p for p in state.members if p not in states or not states[p].has_entered(state.waits_in, index))
            if awaited := tuple(behind):
                waits[rank] = Wait(Signature.from_json(state.call), awaited)
    return waits


def _different_lists(states: dict[int, RankState], waits: dict[int, Wait]) -> list[str]:
    """A hint for a deadlock in which ranks wait in groups of one name that have different members."""
    groups = {rank: wait.call.group for rank, wait in waits.items() if wait.call.method not in TRANSFERS}
    for rank, group in sorted(groups.items()):
        for peer in waits[rank].awaited:
            if groups.get(peer) == group and states[peer].members != states[rank].members:
                sides = " and ".join(f"{name_ranks(states[end].members)} on rank {end}" for end in (rank, peer))
                return [f'Group "{group}" holds {sides}; give it the same list of ranks everywhere.']
    return []


def _are(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"


def _ending(status: str) -> str:
    if not status:
        return "was killed, or crashed"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-int(status)).name}"
    return f"exited with status {status}"


def _is_stopped(state: RankState | None) -> bool:
    try:
        return state is not None and Path(f"/proc/{state.pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"Tt"
    except OSError:
        return False
