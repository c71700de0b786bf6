"""A rank's end of a job. The base class is a job of one rank, which needs no transport."""

from __future__ import annotations

from collections.abc import Callable

from ge_builder._arrays import Array
from ge_builder.cluster import RankTable
from ge_builder.comm.calls import CallReport, Group, PreparedCall, find_fault
from ge_builder.error import CommError
from ge_builder.exchange.routes import complete


class Endpoint:
    """This process's rank, its groups, and the running of its calls. All its communicators share one."""

    def __init__(self, table: RankTable, rank: int) -> None:
        self.table, self.rank = table, rank
        self.waited_ns = 0
        self.abandoned = 0
        """The number of the last run that this rank gave up."""
        self.refusal: Callable[[], CommError] | None = None
        """Set once the rank can no longer communicate: it makes the error that every later call raises."""
        self._groups: dict[tuple[str, tuple[int, ...]], Group] = {}

    def group(self, name: str, ranks: tuple[int, ...]) -> Group:
        return self._groups.setdefault((name, ranks), Group(name, ranks))

    def run(self, call: PreparedCall, data: Array, out: Array) -> bool:
        """Run a call. False if it is a merged one that the other ranks do not make.

        `out` is contiguous and has the result's shape, with zeros in any gaps. It overlaps `data` only as `data` itself
        in an all-reduce, or in a staged call.
        """
        if self.refusal:
            raise self.refusal()
        group = call.group
        if call.signature.method == "all_to_all_v" and (
            fault := find_fault([CallReport(self.rank, call.located(), group.ranks, group.sequence, (), 0, "")])
        ):
            raise fault
        out[...] = complete([call.signature], [data])[0]
        group.sequence += call.advance
        return True

    def interrupted(self, method: str, group: str, error: BaseException) -> None:
        """Handle an interrupt that ended a call on arrays, perhaps before it began. Alone, a rank can go on."""

    def abandon(self, reason: str, run: int) -> None:
        """Give up the run of a graph with this number. Later calls match only those of ranks that did the same."""
        self.abandoned = run
        self.forget_calls()

    def forget_calls(self) -> None:
        for group in self._groups.values():
            group.ready.clear()

    def close(self, exiting: bool = False) -> None:
        self.refusal = lambda: CommError(f"rank {self.rank} has left its job")

    def disown(self) -> None:
        """In a forked child, drop the parent's job without affecting it."""
        self.refusal = lambda: CommError(
            f"this process is a fork of rank {self.rank}, and only the rank itself can communicate"
        )
