"""Calls that are prepared once and run many times, and the full comparison of calls whose digests differ."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ge_builder._source import user_source
from ge_builder.comm.timeouts import Timeout
from ge_builder.error import CollectiveMismatch, CommError
from ge_builder.exchange.matching import are_paired, find_mismatch, find_transfer_mismatch, terms
from ge_builder.exchange.request import Request
from ge_builder.exchange.routes import route
from ge_builder.exchange.signature import TRANSFERS, Signature, signature_of
from ge_builder.exchange.waits import Wait, deadlock
from ge_builder.exchange.wording import name_ranks

if TYPE_CHECKING:
    from ge_builder.comm.shm.channel import Algorithm, Channel


class Group:
    """One rank's record of a group, which all its communicators for that group share."""

    def __init__(self, name: str, ranks: tuple[int, ...]) -> None:
        self.name, self.ranks = name, ranks
        self.sequence = 0
        """How many collectives have been matched, or found to differ."""
        self.ready: dict[Hashable, PreparedCall] = {}
        """The cache of prepared calls."""


class Caller(NamedTuple):
    """What a framework says of a call that may run on another thread than the program's."""

    source: str
    """The program's line."""
    is_blocked: Callable[[], bool]
    """Whether the program waits for the call now. Until it does, it may still make the call that a peer waits for."""
    timeout: Timeout | None
    """Replaces HCCL_EXEC_TIMEOUT."""


class PreparedCall:
    """Everything about a call that does not depend on the values in its data."""

    def __init__(self, request: Request, group: Group, world_rank: int, abandoned: int) -> None:
        rank, size = group.ranks.index(world_rank), len(group.ranks)
        self.group, self.parts = group, request.parts
        self.signature = signature = signature_of(request, rank, size)
        self.dtype = np.dtype(request.options.get("dtype", np.uint8)) if request.data is None else request.data.dtype
        self.order = group.ranks
        """The world ranks that take part."""
        self.advance = len(request.parts) or 1
        """How many of the group's collectives this call is."""
        if signature.method in TRANSFERS:
            ends = world_rank, group.ranks[signature.root]
            self.order, self.advance = ends if signature.method == "send" else ends[::-1], 0
        self.route = route(signature, self.order.index(world_rank), len(self.order))
        self.shape = self.route.shape
        self.members = tuple(sorted(self.order))
        self.name = _digest(self.members).hex()
        """The name of the set of ranks that take part, as the states and the rendezvous know it."""
        self.digest = _digest((terms(signature), self.order, group.ranks, self.parts, abandoned))
        self.is_uniform = signature.method not in TRANSFERS and not signature.method.endswith("_v")
        """Whether equal digests tell this rank every other rank's route."""
        self.channel: Channel | None = None
        self.algorithm: Algorithm
        """Set, with `channel`, by the first run of a call within one host."""
        self.is_staged = False
        """Whether `algorithm` allows the data to overlap the result, of which it writes every element."""
        self.is_in_pieces = False
        """Whether some rank's data or result is several arrays, which are only sliced like one."""
        self.caller: Caller | None = None

    @property
    def is_from_graph(self) -> bool:
        return bool(self.signature.source)

    def located(self) -> Signature:
        """The signature with its source line. For a call on arrays that is looked up only here, as it is slow."""
        if self.is_from_graph:
            return self.signature
        return self.signature._replace(source=self.caller.source if self.caller else str(user_source()))


class CallReport(NamedTuple):
    """What a rank sends the others about its call when the calls are compared in full."""

    rank: int
    call: Signature
    ranks: tuple[int, ...]
    sequence: int
    parts: tuple[int, ...]
    abandoned: int
    abandoned_for: str

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> CallReport:
        rank, call, ranks, sequence, parts, *rest = json.loads(data)
        return cls(rank, Signature.from_json(call), tuple(ranks), sequence, tuple(parts), *rest)


def find_fault(reports: Sequence[CallReport]) -> CommError | None:
    """The fault, if any, in calls that wait for each other. `reports` are in the order of world ranks."""
    first = reports[0]
    transfers = [report.call.method in TRANSFERS for report in reports]
    if any(report.call.group != first.call.group for report in reports) or len(set(transfers)) > 1:
        return _crossed(reports)
    if any(report.ranks != first.ranks for report in reports):
        lists: dict[tuple[int, ...], list[int]] = {}
        for report in reports:
            lists.setdefault(report.ranks, []).append(report.rank)
        lines = "\n".join(f"  {name_ranks(holders)}   {list(ranks)}" for ranks, holders in lists.items())
        return CollectiveMismatch(f'the list of ranks of group "{first.call.group}" differs between ranks\n{lines}')
    if transfers[0]:
        send, receive = sorted(reports, key=lambda report: report.call.method != "send")
        if not are_paired(send.call, first.ranks.index(send.rank), receive.call, first.ranks.index(receive.rank)):
            return _crossed(reports)
        return find_transfer_mismatch(send.call, send.rank, receive.call, receive.rank)
    calls = {report.rank: report.call for report in reports}
    return find_mismatch([calls[rank] for rank in first.ranks], first.ranks, first.sequence + 1)


def _crossed(reports: Sequence[CallReport]) -> CommError:
    def place(report: CallReport) -> object:
        return report.rank if report.call.method in TRANSFERS else report.call.group

    @functools.cache
    def elsewhere(here: object) -> tuple[int, ...]:
        return tuple(other.rank for other in reports if place(other) != here)

    return deadlock({report.rank: Wait(report.call, elsewhere(place(report))) for report in reports})


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
