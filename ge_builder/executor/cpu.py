"""The CPU back end: this process as one rank of a job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence

from ge_builder import _log
from ge_builder.cluster import RankTable
from ge_builder.comm.graph_communicator import GraphCommunicator
from ge_builder.comm.joining import join
from ge_builder.comm.timeouts import connect_timeout
from ge_builder.error import CommError, InvalidValueError, OperatorError
from ge_builder.exchange.layout import GROUP_LIST, absence_from, members_of, parse_group_list
from ge_builder.exchange.request import Request
from ge_builder.executor.file_ids import resolve_file_ids
from ge_builder.executor.identity import device_of, rank_in, sign_of_other_ranks
from ge_builder.executor.interpreter import Running
from ge_builder.executor.options import RANK_ID, RANK_TABLE_FILE, dump_limits, vet_options
from ge_builder.executor.ort import thread_count
from ge_builder.executor.runtime import Runtime
from ge_builder.executor.trace import Recorder
from ge_builder.formats.naming import limits, set_identity
from ge_builder.ir import Array, Graph, Value
from ge_builder.ops.families.collective.base import Collective, Place
from ge_builder.ops.registry import operators


class CpuJob:
    """The CPU back end's `Job`: this rank's identity, its groups, and the driver that answers plans' requests."""

    def __init__(self, options: Mapping[str, str]) -> None:
        vet_options(options)
        self.options = dict(options)
        asked_limits = dump_limits(options)
        has_table = RANK_TABLE_FILE in options
        if has_table:
            table = RankTable.load(options[RANK_TABLE_FILE], connect_timeout().seconds)
            own, self._others = rank_in(table, options), ""
        else:
            table = RankTable.local([0])
            own, self._others = table.rank(0), sign_of_other_ranks(options)
        self.rank, self.size = own.rank_id, len(table)
        self.threads = thread_count(len(table.ranks_on(own.server_id)))
        self._members = dict(members_of(None, self.size))
        self._groups: dict[str, tuple[GraphCommunicator, Place]] = {}
        self.runs = self._skipped = 0
        self._add_groups(options)
        self._world = join(table, self.rank)
        self.recorder = Recorder.if_asked(self.rank, lambda: self._world.waited_ns)
        known_rank = self.rank if has_table else None
        set_identity(known_rank, device_of(options))
        limits.update(asked_limits)
        _log.configure(known_rank)
        _log.logger.info(
            "initialised on the CPU as rank %d of %d, with %d threads; nothing runs on an NPU",
            self.rank,
            self.size,
            self.threads,
        )

    def add_options(self, options: Mapping[str, str]) -> None:
        """Take in a session's or a graph's options; GE reads groups and the dumps' limits from those too."""
        vet_options(options)
        self._add_groups(options)
        limits.update(dump_limits(options))

    def _add_groups(self, options: Mapping[str, str]) -> None:
        if GROUP_LIST not in options:
            return
        listed = parse_group_list(options[GROUP_LIST], f'the option "{GROUP_LIST}"')
        if self._others:
            return
        groups = members_of(listed, self.size)
        for name, ranks in groups.items():
            if self._members.get(name, ranks) != ranks:
                raise InvalidValueError(
                    f'group "{name}" has ranks {list(self._members[name])} already, not {list(ranks)}'
                )
        self._members.update(groups)

    def open_session(self, options: Mapping[str, str]) -> CpuEngine:
        self.add_options(options)
        return CpuEngine(self, options)

    def place_in(self, group: str) -> Place:
        if group not in self._groups:
            communicator = self._world.group(group, self._ranks_of(group))
            self._groups[group] = communicator, Place(communicator.rank, communicator.size)
        return self._groups[group][1]

    def _ranks_of(self, group: str) -> Sequence[int]:
        if self._others:
            raise OperatorError(
                f"this process is one of several ranks ({self._others}), but GE was initialised without its rank; "
                f'pass "{RANK_TABLE_FILE}" and "{RANK_ID}" to ge_initialize, from RANK_TABLE_FILE and RANK_ID'
            )
        if group not in self._members and (ranks := self._world.ranks_of(group)):
            self._members[group] = ranks
        if self.rank not in self._members.get(group, ()):
            remedy = f'list it in the option "{GROUP_LIST}", as ge_builder.Groups(...).options() does'
            raise OperatorError(absence_from(group, self.rank, self._members, remedy))
        return self._members[group]

    def bind_request(self, request: Request, out: Array) -> Callable[[], None]:
        return self._groups[request.group][0].bind(request, out)

    def run_with_peers(self, program: Running[list[Array]]) -> list[Array]:
        """Run a graph that communicates. If it fails, the ranks that count on the rest of it are told."""
        number = self.runs = self.runs + 1
        try:
            return self.run(program)
        except CommError:
            raise
        except BaseException as error:
            self.skip_run(number, error)
            raise

    def skip_run(self, number: int, error: BaseException) -> None:
        """A run that never began is counted too, or this rank's next one would pair with the one the others are in."""
        self.runs = max(self.runs, number)
        if self._skipped < number:
            self._world.abandon(f"{type(error).__name__}: {error}".removesuffix(": "), number)
            self._skipped = number

    def run(self, program: Running[list[Array]]) -> list[Array]:
        try:
            request = next(program)
            while True:
                request = program.send(self._groups[request.group][0].answer(request))
        except StopIteration as done:
            outputs: list[Array] = done.value
            return outputs

    def close(self) -> None:
        self._world.close()
        _log.logger.info("finalised")
        set_identity(None, None)
        limits.clear()


class CpuEngine:
    """The CPU back end's `Engine`: a `Runtime` behind a lock."""

    def __init__(self, job: CpuJob, options: Mapping[str, str]) -> None:
        self._job = job
        self._options = job.options | dict(options)
        self._runtime = Runtime(job.rank, job.threads, job.place_in, job.recorder, job.bind_request)
        self._lock = threading.RLock()
        self._communicates: dict[int, bool] = {}

    def add_graph(self, graph_id: int, graph: Graph, options: Mapping[str, str]) -> None:
        self._job.add_options(options)
        resolve_file_ids(graph, self._options | dict(options))
        collectives = {name for name, kind in operators().items() if issubclass(kind, Collective)}
        with self._lock:
            self._runtime.add_graph(graph_id, graph)
            self._communicates[graph_id] = any(node.op_type in collectives for node in graph.all_nodes())

    def remove_graph(self, graph_id: int) -> None:
        with self._lock:
            self._runtime.remove_graph(graph_id)
            del self._communicates[graph_id]

    def run_graph(
        self, graph_id: int, feeds: Sequence[Array] | Mapping[str, Array], fetch: Sequence[str | Value]
    ) -> list[Array]:
        with self._lock:
            run = self._job.run_with_peers if self._communicates[graph_id] else self._job.run
            return run(self._runtime.run_graph(graph_id, feeds, fetch))

    def communicates(self, graph_id: int) -> bool:
        return self._communicates.get(graph_id, True)

    def get_variable(self, name: str) -> Array:
        with self._lock:
            return self._runtime.variables.read(name)

    def set_variable(self, name: str, value: Array) -> None:
        with self._lock:
            self._runtime.variables.write(name, value, "set_variable")
