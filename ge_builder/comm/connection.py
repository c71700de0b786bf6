"""A rank's connection to the other ranks of its job: it owns the transports, and runs one call at a time."""

from __future__ import annotations

import contextlib
import enum
import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ge_builder._arrays import Array
from ge_builder._source import user_source
from ge_builder.cluster import RankTable
from ge_builder.comm.calls import CallReport, PreparedCall, find_fault
from ge_builder.comm.endpoint import Endpoint
from ge_builder.comm.health.monitor import HealthMonitor
from ge_builder.comm.health.watchdog import Watchdog, abandoned
from ge_builder.comm.rendezvous.folders import forget_locks
from ge_builder.comm.shm.channel import Channel, DigestMismatch
from ge_builder.comm.shm.collectives import LocalCollectives
from ge_builder.comm.timeouts import SLICE, Pending
from ge_builder.comm.transfers.posting import Transfers
from ge_builder.error import CollectiveMismatch, CommError
from ge_builder.exchange.request import Origin
from ge_builder.exchange.signature import Signature

if TYPE_CHECKING:
    from ge_builder.comm.hosts.hierarchy import Hierarchy

os.register_at_fork(after_in_child=forget_locks)


class _Outcome(enum.Enum):
    """How one attempt at a call ended. Every rank of the call learns that in the same step."""

    DONE = enum.auto()
    DECLINED = enum.auto()
    """This rank's call merged several collectives, and the other ranks did not make the same one."""
    RETRY = enum.auto()
    """Other ranks' merged calls were declined. They come back with the first collective alone, to meet this call."""
    MISMATCH = enum.auto()
    """The calls differ. The error is in `_Comparison.fault`."""


class _Comparison(NamedTuple):
    """The result of comparing the ranks' calls in full."""

    outcome: _Outcome
    signatures: Sequence[Signature] = ()
    """Every rank's signature, in the call's order, if they match."""
    fault: CommError | None = None


_DONE = _Comparison(_Outcome.DONE)
_DIGEST_MARK = b"#"


class Connection(Endpoint):
    """The endpoint of a rank that has peers. It makes transports as calls need them, and is their `Waiter`."""

    def __init__(self, table: RankTable, rank: int) -> None:
        super().__init__(table, rank)
        self.monitor = HealthMonitor(table, rank)
        self._state, self._entered = self.monitor.state, self.monitor.state.entered
        self._lock = threading.RLock()
        self._channels: dict[tuple[int, ...], Channel] = {}
        self._collectives: dict[tuple[int, ...], LocalCollectives] = {}
        self._hierarchies: dict[tuple[int, ...], Hierarchy] = {}
        self._current: PreparedCall | None = None
        self._watchdog: Watchdog | None = None
        self.transfers = Transfers(self)

    def run(self, call: PreparedCall, data: Array, out: Array) -> bool:
        with self._lock:
            if self.refusal or self._current:
                raise self.refusal() if self.refusal else CommError("a collective was called inside another one")
            if (channel := call.channel) is None and len(call.members) == 1:
                return self._run_alone(call, data, out)
            try:
                self._current, self._state.running = call, call.name
                self._entered[call.name] = self._entered.get(call.name, 0) + 1
                if channel is None and (channel := self._attach(call)) is None:
                    comparison = self._run_across_hosts(call, data, out)
                else:
                    channel.digest, channel.arriving, comparison = call.digest, True, _DONE
                    try:
                        call.algorithm(data, out)
                    except DigestMismatch:
                        comparison = self._explain_mismatch(call, channel)
                self._state.running = ""
                if self._watchdog and self._watchdog.is_announced:
                    self.monitor.end_wait()
            except BaseException as error:
                self._fail(call, fault := self.monitor.rendezvous.explained(error))
                if fault is not error:
                    raise fault from None
                if isinstance(error, CommError):
                    error.with_traceback(None)  # where in the wait it was found says nothing, on every rank
                raise
            finally:
                self._current = self._watchdog = None
            if comparison is _DONE:
                call.group.sequence += call.advance
                return True
            if comparison.outcome is _Outcome.RETRY:
                # The declined ranks count their next call as a new one, and the states' counts must stay equal.
                return self.run(call, data, out)
            if comparison.fault:
                self._raise_mismatch(call, comparison.fault)
            return False

    def _run_alone(self, call: PreparedCall, data: Array, out: Array) -> bool:
        try:
            return super().run(call, data, out)
        except CollectiveMismatch as error:
            self._entered.setdefault(call.name, 1)
            self._raise_mismatch(call, error)

    def _raise_mismatch(self, call: PreparedCall, fault: CommError) -> NoReturn:
        """Raise a fault that every rank of the call has found in the same step, so that they can go on afterwards.

        A graph's call among only some ranks ends the job instead: those ranks skip the rest of the run, and a rank
        outside the call would pair its run with their next one.
        """
        if isinstance(fault, CollectiveMismatch) and len(call.members) > 1:
            call.group.sequence += call.advance
        if call.is_from_graph and len(call.members) < len(self.table):
            self._fail(call, fault)
        raise fault

    def _explain_mismatch(self, call: PreparedCall, channel: Channel) -> _Comparison:
        comparison = self._compare(call, channel.share(self._report(call)))
        if comparison.outcome is _Outcome.DONE:
            raise CommError("equal calls have different digests; run the same release of ge_builder on every rank")
        return comparison

    def _run_across_hosts(self, call: PreparedCall, data: Array, out: Array) -> _Comparison:
        hierarchy = self._hierarchies.get(call.members) or self._connect_hosts(call)
        # A rank whose route follows from any peer's signature needs to send only its digest.
        messages = hierarchy.share(_DIGEST_MARK + call.digest.hex().encode() if call.is_uniform else self._report(call))
        if call.is_uniform and len(set(messages)) == 1:
            signatures: Sequence[Signature] = [call.signature] * len(call.order)
        else:
            if any(message.startswith(_DIGEST_MARK) for message in messages):
                messages = hierarchy.share(self._report(call))
            if (comparison := self._compare(call, messages)).outcome is not _Outcome.DONE:
                return comparison
            signatures = comparison.signatures
        hierarchy.run(call.order, signatures, data.ravel(), out.ravel())
        return _DONE

    def _connect_hosts(self, call: PreparedCall) -> Hierarchy:
        from ge_builder.comm.hosts.hierarchy import Hierarchy

        rendezvous, heartbeat = self.monitor.rendezvous, self.monitor.heartbeat
        assert heartbeat is not None
        with self._connecting():
            hierarchy = Hierarchy(self.table, rendezvous, heartbeat, self, call.name, call.members)
        return self._hierarchies.setdefault(call.members, hierarchy)

    def _attach(self, call: PreparedCall) -> Channel | None:
        """Give the call its channel and its algorithm. None if its ranks are on several hosts."""
        if not self.monitor.rendezvous.local_ranks.issuperset(call.members):
            return None
        if call.members not in self._channels:
            with self._connecting():
                self._channels[call.members] = Channel(self.monitor.rendezvous, call.name, call.members, self)
        channel = self._channels[call.members]
        if call.order not in self._collectives:
            self._collectives[call.order] = LocalCollectives(channel, call.order, self.rank)
        collectives = self._collectives[call.order]
        if call.is_in_pieces:
            sliced = LocalCollectives(channel, call.order, self.rank, by_address=False)
            call.algorithm = sliced.algorithm(call.signature, call.route, call.dtype)
        elif staged := collectives.staged.algorithm(call.signature, call.route, call.dtype):
            call.algorithm, call.is_staged = staged, True
        else:
            flat = collectives.algorithm(call.signature, call.route, call.dtype)
            call.algorithm = lambda data, out: flat(data.ravel(), out.ravel())
        call.channel = channel
        return channel

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[None]:
        start = time.perf_counter_ns()
        yield
        self.waited_ns += time.perf_counter_ns() - start

    def _report(self, call: PreparedCall) -> bytes:
        group, reason = call.group, self.monitor.state.abandoned_for
        located = call.located()
        return CallReport(self.rank, located, group.ranks, group.sequence, call.parts, self.abandoned, reason).encode()

    def _compare(self, call: PreparedCall, messages: Sequence[bytes]) -> _Comparison:
        """Compare the ranks' calls in full, from the report of each."""
        reports = [CallReport.decode(message) for message in messages]
        ahead = max(reports, key=lambda report: report.abandoned)
        if any(report.abandoned != ahead.abandoned for report in reports):
            raise abandoned(ahead.rank, ahead.abandoned_for)
        fault, merges = find_fault(reports), {report.parts for report in reports}
        if any(merges) and (fault or len(merges) > 1):
            return _Comparison(_Outcome.DECLINED if call.parts else _Outcome.RETRY)
        if fault:
            return _Comparison(_Outcome.MISMATCH, fault=fault)
        by_rank = {report.rank: report.call for report in reports}
        return _Comparison(_Outcome.DONE, [by_rank[rank] for rank in call.order])

    def poll(self, pending: Pending, since: float) -> None:
        call = self._current
        assert call is not None
        if self.refusal:
            raise self.refusal()
        if self._watchdog is None:
            self._watchdog = Watchdog(self.monitor, call.name, call.members, call.located(), call.caller)
        self._watchdog.poll(pending, since)

    def interrupted(self, method: str, group: str, error: BaseException) -> None:
        self.fail("", (), Signature(method, group, *Origin(method, str(user_source()))), error)

    def _fail(self, call: PreparedCall, error: BaseException) -> None:
        self.fail(call.name, call.members, call.located(), error)

    def fail(self, name: str, members: Collection[int], call: Signature, error: BaseException) -> None:
        """Tell the other ranks of the first error after which this one is out of step, and refuse further calls."""
        if self.refusal is None:
            kind, state = type(error) if isinstance(error, CommError) else CommError, self.monitor.state
            # Set first, in case a second interrupt ends the announcement.
            self.refusal = lambda: kind(
                f"rank {state.rank} can't communicate after an earlier failure: {''.join(state.fault[1:])}"
            )
            self.monitor.announce_fault(name, members, call, error)

    def abandon(self, reason: str, run: int) -> None:
        if self.refusal is None:
            super().abandon(reason, run)
            self.monitor.announce_abandonment(reason, run)

    def close(self, exiting: bool = False) -> None:
        super().close(exiting)
        # A thread that is inside gloo when the interpreter ends aborts the process.
        self.transfers.close()
        if self._lock.acquire(timeout=10 * SLICE):
            self._lock.release()
        self.monitor.leave(exiting)
        self._drop_memory()

    def disown(self) -> None:
        super().disown()
        self._lock = threading.RLock()
        self.monitor.rendezvous.close_socket()
        self.transfers.disown()
        for hierarchy in self._hierarchies.values():
            hierarchy.disown()
        self._drop_memory()

    def _drop_memory(self) -> None:
        """Drop all views of shared memory. It is unmapped with the last one, so a call in another thread is safe."""
        self.forget_calls()
        self._channels, self._collectives, self._hierarchies = {}, {}, {}
