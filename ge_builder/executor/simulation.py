"""Run all ranks in one thread: each runs until it communicates, and goes on when its partners have come."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ge_builder.error import GeError, OperatorError
from ge_builder.exchange.layout import Members, absence_from
from ge_builder.exchange.matcher import Matcher, MatchKey
from ge_builder.exchange.request import Request
from ge_builder.exchange.routes import complete
from ge_builder.exchange.signature import signature_of
from ge_builder.executor.interpreter import Running
from ge_builder.executor.ort import thread_count
from ge_builder.executor.runtime import Runtime
from ge_builder.ir import Array
from ge_builder.ops.families.collective.base import Place


class Simulation:
    """One runtime per rank, each with the threads that it would have as a process on this host."""

    def __init__(self, world_size: int, groups: Members) -> None:
        self.groups: dict[str, tuple[int, ...]] = {}
        self._places: dict[tuple[str, int], Place] = {}
        self.add_groups(groups)
        # Not a method, or the runtimes would hold this object in a cycle, and their weights with it.
        self.place = functools.partial(_place, self._places, self.groups)
        threads = thread_count(world_size)
        self.runtimes = [Runtime(rank, threads, functools.partial(self.place, rank)) for rank in range(world_size)]

    def add_groups(self, groups: Members) -> None:
        self.groups.update(groups)
        for name, ranks in groups.items():
            self._places.update(((name, rank), Place(position, len(ranks))) for position, rank in enumerate(ranks))

    def run(self, programs: Sequence[Running[list[Array]]]) -> list[list[Array]]:
        """Each rank's result."""
        try:
            return _Run(self, programs).finish()
        finally:
            for program in programs:
                program.close()


def _place(places: Mapping[tuple[str, int], Place], groups: Members, rank: int, group: str) -> Place:
    if (group, rank) not in places:
        raise OperatorError(absence_from(group, rank, groups, "pass it in groups="))
    return places[group, rank]


def blame(error: Exception, rank: int) -> None:
    """Make an error say which rank raised it."""
    if not isinstance(error, GeError):
        error.add_note(f"raised on rank {rank}")
    elif not str(error).startswith(f"rank {rank}: "):
        error.args = (f"rank {rank}: {error}",)


class _Run:
    """One run of all ranks' programs."""

    def __init__(self, simulation: Simulation, programs: Sequence[Running[list[Array]]]) -> None:
        self._simulation, self._programs = simulation, programs
        self._matcher = Matcher(simulation.groups)
        self._ready: deque[tuple[int, Any]] = deque((rank, None) for rank in range(len(programs)))
        self._requests: dict[int, Request] = {}
        self._outputs: dict[int, list[Array]] = {}

    def finish(self) -> list[list[Array]]:
        while self._ready:
            self._advance(*self._ready.popleft())
        for key in self._matcher.waiting:
            if ended := [rank for rank in self._matcher.awaited(key) if rank in self._outputs]:
                raise self._matcher.never_joined(key, dict.fromkeys(ended))
        if self._matcher.waiting:
            raise self._matcher.deadlock()
        return [self._outputs[rank] for rank in range(len(self._programs))]

    def _advance(self, rank: int, answer: Any) -> None:
        try:
            request = self._requests[rank] = self._programs[rank].send(answer)
            call = signature_of(request, *self._simulation.place(rank, request.group))
        except StopIteration as done:
            self._outputs[rank] = done.value
            return
        except Exception as error:
            blame(error, rank)
            raise
        key = self._matcher.key_of(rank, call)
        if self._matcher.arrive(rank, key, call):
            self._answer(key)

    def _answer(self, key: MatchKey) -> None:
        matcher = self._matcher
        requests = {rank: self._requests[rank] for rank in matcher.participants(key)}
        mismatch, parts = matcher.mismatch(key), {request.parts for request in requests.values()}
        if any(parts) and (mismatch or len(parts) > 1):
            self._decline(key, requests)
            return
        if mismatch:
            raise mismatch
        calls = matcher.calls(key)
        arrays = [request.data for request in requests.values() if request.data is not None]
        results = [None, arrays[0].reshape(calls[1].shape or ()).copy()] if key.ends else complete(calls, arrays)
        matcher.release(key, len(parts.pop()) or 1)
        self._ready.extend(zip(requests, results, strict=True))
        for rank in requests:
            del self._requests[rank]

    def _decline(self, key: MatchKey, requests: Mapping[int, Request]) -> None:
        """Answer merged calls with None, so that their ranks send the members one by one."""
        for rank, request in requests.items():
            if request.parts:
                del self._matcher.waiting[key][rank]
                self._ready.append((rank, None))
