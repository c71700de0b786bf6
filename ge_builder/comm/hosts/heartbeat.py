"""The heartbeat: it carries ranks' states between hosts, through the store that rank 0 keeps.

It is a thread, so that a store which does not answer holds up nothing, and so that a rank which is busy computing
still shows that its host is alive and reports the end of another rank of that host.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Collection
from typing import Any

from ge_builder.cluster import RankTable
from ge_builder.comm.hosts import addresses
from ge_builder.comm.hosts.roster import Roster, entry, key_of
from ge_builder.comm.rendezvous.local import LocalRendezvous
from ge_builder.comm.rendezvous.state import RankState
from ge_builder.comm.timeouts import Timeout
from ge_builder.error import CommError, PeerLost
from ge_builder.exchange.wording import name_ranks

_TICK = 0.2
_QUICK_TICK = 0.02
_SILENT_AFTER = 3.0
_SHUTDOWN_TIMEOUT = 2.0
_NO_ANSWER = "no answer; another program may have that port"
_generations = itertools.count()


class Heartbeat:
    """Posts this rank's state to the store, and fetches the other hosts' while a wait is asking for them."""

    def __init__(self, table: RankTable, rendezvous: LocalRendezvous, timeout: Timeout) -> None:
        self.rank = rendezvous.state.rank
        self.master = addresses.master_of(table)
        self._chosen = self.address = addresses.chosen_address()
        """This host's address for data. By default it is the one from which the master is reached."""
        from ge_builder.comm.hosts import gloo

        self._gloo, self._table, self._rendezvous, self._timeout = gloo, table, rendezvous, timeout
        self.prefix = f"ge_builder/{next(_generations)}"
        has_a_store = isinstance(table, addresses.TableAtStore)
        if has_a_store:  # it may outlive a job, as torchrun's does a restart
            self.prefix = f"ge_builder/{table.fingerprint}"
        self._posted = rendezvous.state.encode()
        self._identity = RankState.decode(self._posted)
        self._states: dict[int, RankState] = {}
        self._statuses: dict[int, str] = {}
        self._beats: dict[int, tuple[int, float]] = {}
        self._fault: CommError | None = None
        self._unreachable = _NO_ANSWER
        """Why the store has not been reached yet; empty once it has."""
        self.store_is_gone = False
        self._asked_at = self._asking_since = self._answered_at = -_SILENT_AFTER
        self._stopping, self._failed = False, False
        self._wake = threading.Event()
        if rendezvous.state.rank == 0:
            if not has_a_store:
                gloo.serve(self.master)
            atexit.register(self._linger, os.getpid())
        self._thread = threading.Thread(target=self._work, name="ge_builder heartbeat", daemon=True)
        self._thread.start()

    def post(self, state: RankState) -> None:
        self._posted = state.encode()
        self._wake.set()

    def states(self) -> dict[int, RankState]:
        """The latest states from other hosts. They are fetched only while somebody keeps asking."""
        now = time.monotonic()
        if now - self._asked_at > 1:
            self._asking_since = now
            self._wake.set()
        self._asked_at = now
        return {rank: state for rank, state in self._states.items() if rank not in self._rendezvous.local_ranks}

    def exit_statuses(self) -> dict[int, str]:
        return self._statuses

    def check(self, ranks: Collection[int]) -> None:
        if self._fault:
            raise self._fault
        if silent := self._silent(ranks, max(self._timeout.seconds, _SILENT_AFTER)):
            raise PeerLost(f"{'; '.join(silent)} ({self._timeout})")

    def remarks(self, ranks: Collection[int]) -> list[str]:
        if self._unreachable:
            return [f"rank 0 can't be reached at {self.master}, from MASTER_ADDR and MASTER_PORT: {self._unreachable}"]
        return self._silent(ranks, 1.0)

    def name_hosts(self, ranks: Collection[int]) -> str:
        servers = dict.fromkeys(self._table.rank(rank).server_id for rank in ranks)
        return " or ".join(f"host {server} ({name_ranks(self._ranks_on(server))})" for server in servers)

    def quietest(self, ranks: Collection[int]) -> Collection[int]:
        """Those of `ranks` that have not been heard from just now, or else all of them."""
        recently = time.monotonic() - 3 * _TICK
        return [rank for rank in ranks if self._beats.get(rank, (0, 0.0))[1] < recently] or ranks

    def _ranks_on(self, server: str) -> list[int]:
        return [rank.rank_id for rank in self._table.ranks_on(server)]

    def stop(self, failed: bool) -> None:
        """Deliver the last state, if the store can be reached soon."""
        self._stopping, self._failed = True, failed
        self._wake.set()
        self._thread.join(_SHUTDOWN_TIMEOUT)

    def _silent(self, ranks: Collection[int], seconds: float) -> list[str]:
        now, own = time.monotonic(), self._rendezvous.state.server
        servers = {self._table.rank(rank).server_id for rank in ranks} - {own}
        if self.store_is_gone or not (servers and self._beats):
            return []
        if now - max(self._asking_since, self._answered_at) >= 1:
            # All news comes through the store, so nothing is known of the hosts behind it.
            heard = {server: [self._answered_at] for server in self._table.servers[:1] if server != own}
        else:
            heard = {server: self._heard_from(server) for server in sorted(servers)}
        return [
            f"{self.name_hosts(self._ranks_on(server))} has been silent for {silence:.1f} s: "
            "it is down or stopped, or the link to it is cut"
            for server, times in heard.items()
            if times and (silence := now - max(self._asking_since, *times)) >= seconds
        ]

    def _heard_from(self, server: str) -> list[float]:
        there = (rank for rank in self._ranks_on(server) if rank in self._beats)
        return [self._beats[rank][1] for rank in there if not self._states[rank].left]

    def _work(self) -> None:
        while not (self._stopping or self.store_is_gone):
            try:
                if (store := self._register()) is not None:
                    self._beat(store)
            except (OSError, RuntimeError) as error:
                # Until rank 0 has been seen, the store may be one that the program made and destroyed.
                if 0 in self._states:
                    self._states[0].vanished = not self._states[0].left
                    self.store_is_gone = True
                else:
                    self._unreachable = self._gloo.first_line(error)
                    time.sleep(_TICK / 2)

    def _register(self) -> Any:
        """Join the roster and give the store; or, if another job has the port, wait for its end and give None."""
        # PyTorch's own retries are slow and loud, so it is asked only once somebody listens.
        with socket.create_connection(self.master, timeout=_SHUTDOWN_TIMEOUT / 2) as probe:
            self.address = self.address or probe.getsockname()[0]
            self._unreachable = _NO_ANSWER
            store = self._gloo.connect(self.master, self.prefix, patient=True)
            self._send(store, 0)
            store.append("roster", entry(self._identity, len(self._table), probe.getpeername()[0]))
            if (other := Roster(store.get("roster"), self._rendezvous.state).other_job) is None:
                self._unreachable = ""
                return store
            self._unreachable = (
                f"a job that has all its ranks holds that port ({other.process}, with {other.table}); "
                "wait for its end, or choose another with --master-port"
            )
            while not self._stopping:
                with contextlib.suppress(TimeoutError):
                    if not probe.recv(1):
                        break
        return None

    def _beat(self, store: Any) -> None:
        for beat in itertools.count(1):
            self._wake.clear()
            stopping, now = self._stopping, time.monotonic()
            self._send(store, beat)
            if stopping:
                return
            if now - self._asked_at < 1 or 0 not in self._states:
                self._fetch(store)
            self._wake.wait(_QUICK_TICK if now - self._asking_since < 1 else _TICK)

    def _send(self, store: Any, beat: int) -> None:
        ended, statuses = [], {}
        with contextlib.suppress(OSError):  # a lack of descriptors here must not pass for the end of the store
            ended = [vars(state) for state in self._rendezvous.states().values() if state.vanished or state.left]
            statuses = self._rendezvous.exit_statuses()
        message = [beat, json.loads(self._posted), ended, list(statuses.items())]
        store.set(key_of(self._rendezvous.state), json.dumps(message))

    def _fetch(self, store: Any) -> None:
        roster = Roster(store.get("roster"), self._rendezvous.state)
        self._fault = roster.fault
        if self.address and not self._chosen:
            self.address = addresses.off_loopback(self.address, roster.master_addresses)
        messages = store.multi_get([key_of(state) for state in roster.members.values()])
        self._answered_at = time.monotonic()
        states, ended, statuses, beats = {}, {}, {}, {}
        for rank, message in zip(roster.members, messages, strict=True):
            beat, own, others, exits = json.loads(message)
            states[rank] = RankState(**own)
            ended.update({other["rank"]: RankState(**other) for other in others})
            statuses.update(exits)
            before = self._beats.get(rank)
            beats[rank] = before if before and before[0] == beat else (beat, time.monotonic())
        self._states, self._statuses, self._beats = self._states | states | ended, statuses, beats

    def _linger(self, pid: int) -> None:
        """Delay rank 0's exit while other ranks may need the store, which ends with its process."""
        if pid != os.getpid() or self._unreachable:
            return
        start = time.monotonic()
        try:
            store = self._gloo.connect(self.master, self.prefix)
            while (waited := time.monotonic() - start) < (_SHUTDOWN_TIMEOUT if self._failed else self._timeout.seconds):
                self._fetch(store)
                if not any(self._may_need_store(rank, waited) for rank in range(1, len(self._table))):
                    return
                time.sleep(_QUICK_TICK)
        except (RuntimeError, KeyboardInterrupt):
            return

    def _may_need_store(self, rank: int, waited: float) -> bool:
        state = self._states.get(rank)
        if state and (state.left or state.vanished):
            return False
        return min(waited, time.monotonic() - self._beats.get(rank, (0, 0.0))[1]) < _SILENT_AFTER
