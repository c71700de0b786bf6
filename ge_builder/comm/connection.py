"""One process's part in a job of several ranks: its channels, and the running of one call at a time."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ge_builder._arrays import Array
from ge_builder.cluster import RankTable
from ge_builder.comm.calls import Call, Statement, judge
from ge_builder.comm.channel import Channel, Disagreement
from ge_builder.comm.membership import Membership
from ge_builder.comm.presence import Presence
from ge_builder.comm.rooms import forget_locks
from ge_builder.comm.team import Team
from ge_builder.comm.watch import Pending, Watch, abandoned
from ge_builder.error import CollectiveMismatch, CommError
from ge_builder.exchange.signature import Signature

if TYPE_CHECKING:
    from ge_builder.comm.hosts.bridge import Bridge

os.register_at_fork(after_in_child=forget_locks)


class Connection(Membership):
    def __init__(self, table: RankTable, rank: int) -> None:
        super().__init__(table, rank)
        self.presence = Presence(table, rank)
        self._entered = self.presence.note.entered
        self._lock = threading.RLock()
        self._channels: dict[tuple[int, ...], Channel] = {}
        self._teams: dict[tuple[int, ...], Team] = {}
        self._bridges: dict[tuple[int, ...], Bridge] = {}
        self._current: Call | None = None
        self._watch: Watch | None = None

    def run(self, call: Call, data: Array, out: Array) -> bool:
        with self._lock:
            if self.refusal or self._current:
                raise self.refusal() if self.refusal else CommError("a collective was called inside another one")
            if len(call.members) == 1:
                return self._run_alone(call, data, out)
            try:
                self._current = call
                self._entered[call.name] = self._entered.get(call.name, 0) + 1
                outcome = self._run(call, data, out)
                if self._watch:
                    self.presence.end_wait()
            except BaseException as error:
                self._fail(call, error)
                if isinstance(error, CommError):
                    error.with_traceback(None)  # where in the wait it was found says nothing, on every rank
                raise
            finally:
                self._current = self._watch = None
            if outcome is True or isinstance(outcome, CollectiveMismatch):
                call.group.sequence += call.advance
            if isinstance(outcome, bool):
                return outcome
            if outcome is None:
                # The ranks that withdrew count their next call as a new one, and the notes' counts must stay equal.
                return self.run(call, data, out)
            self._settle(call, outcome)
            raise outcome

    def _run_alone(self, call: Call, data: Array, out: Array) -> bool:
        try:
            return super().run(call, data, out)
        except CollectiveMismatch as error:
            self._entered.setdefault(call.name, 1)
            self._settle(call, error)
            raise

    def _settle(self, call: Call, verdict: CommError) -> None:
        """Every rank of the call has come to this verdict in the same step, so they can go on if they wish.

        Not so in a graph: they skip the rest of the run, and a rank outside the call would pair it with their next.
        """
        if call.is_from_graph and len(call.members) < len(self.table):
            self._fail(call, verdict)

    def _run(self, call: Call, data: Array, out: Array) -> bool | CommError | None:
        if call.channel is None:
            if not self.presence.seat.local_ranks.issuperset(call.members):
                return self._run_across_hosts(call, data, out)
            self._attach(call)
        channel = call.channel
        assert channel is not None and call.algorithm is not None
        channel.digest, channel.arriving = call.digest, True
        try:
            call.algorithm(data, out)
            return True
        except Disagreement:
            pass
        verdict = self._confer(call, channel.share)
        if isinstance(verdict, list):
            raise CommError("equal calls have different digests; run the same release of ge_builder on every rank")
        return verdict

    def _run_across_hosts(self, call: Call, data: Array, out: Array) -> bool | CommError | None:
        if call.members not in self._bridges:
            from ge_builder.comm.hosts.bridge import Bridge

            with self._meeting():
                self._bridges[call.members] = Bridge(self, call.name, call.members)
        bridge = self._bridges[call.members]
        verdict = self._confer(call, bridge.share)
        if isinstance(verdict, list):
            bridge.run(call.order, verdict, data, out)
            return True
        return verdict

    def _attach(self, call: Call) -> None:
        if call.members not in self._channels:
            with self._meeting():
                self._channels[call.members] = Channel(self.presence.seat, call.name, call.members, self)
        call.channel = self._channels[call.members]
        if call.order not in self._teams:
            self._teams[call.order] = Team(call.channel, call.order, self.rank)
        call.algorithm = self._teams[call.order].algorithm(call.signature, call.route, call.dtype)

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[None]:
        start = time.perf_counter_ns()
        yield
        self.waited_ns += time.perf_counter_ns() - start

    def _confer(self, call: Call, share: Callable[[bytes], list[bytes]]) -> list[Signature] | CommError | bool | None:
        """Compare the calls in full. Gives them in `call.order` if they match, and None if the call is to be repeated.

        Ranks that merged collectives differently withdraw theirs, which gives False.
        """
        group, reason = call.group, self.presence.note.abandoned_for
        mine = Statement(self.rank, call.located(), group.ranks, group.sequence, call.parts, self.abandoned, reason)
        statements = [Statement.decode(message) for message in share(mine.encode())]
        ahead = max(statements, key=lambda statement: statement.abandoned)
        if any(statement.abandoned != ahead.abandoned for statement in statements):
            raise abandoned(ahead.rank, ahead.abandoned_for)
        fault, merges = judge(statements), {statement.parts for statement in statements}
        if any(merges) and (fault or len(merges) > 1):
            return False if call.parts else None
        if fault:
            return fault
        by_rank = {statement.rank: statement.call for statement in statements}
        return [by_rank[rank] for rank in call.order]

    def look(self, pending: Pending, since: float) -> None:
        call = self._current
        assert call is not None
        if self.refusal:
            raise self.refusal()
        if self._watch is None:
            self._watch = Watch(self.presence, call.name, call.members, call.located())
        self._watch.look(pending, since)

    def _fail(self, call: Call, error: BaseException) -> None:
        if self.refusal is None:
            self.presence.announce_fault(call.name, call.members, call.located(), error)
            kind = type(error) if isinstance(error, CommError) else CommError
            text = f"rank {self.rank} can't communicate after an earlier failure: {self.presence.note.fault[1]}"
            self.refusal = lambda: kind(text)

    def abandon(self, reason: str, run: int) -> None:
        if self.refusal is None:
            super().abandon(reason, run)
            self.presence.announce_abandonment(reason, run)

    def close(self, exiting: bool = False) -> None:
        super().close(exiting)
        self.presence.leave(exiting)
        self._drop_memory()

    def disown(self) -> None:
        super().disown()
        self._lock = threading.RLock()
        self.presence.seat.close_socket()
        for bridge in self._bridges.values():
            bridge.disown()
        self._drop_memory()

    def _drop_memory(self) -> None:
        """A mapping goes with its last view, so another thread that is still in a call can't be left without it."""
        self.forget_calls()
        self._channels, self._teams, self._bridges = {}, {}, {}
