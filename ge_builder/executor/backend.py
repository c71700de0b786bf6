"""The interface of a back end to `GeApi` and `Session`, and the job that is initialised in this process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from ge_builder.error import GeError
from ge_builder.executor.choice import ASCEND, choose_backend
from ge_builder.ir import Array, Graph, Value


class Engine(Protocol):
    """A back end's side of one session. The caller checks the graph ids, and hands over a snapshot of each graph."""

    def add_graph(self, graph_id: int, graph: Graph, options: Mapping[str, str]) -> None: ...
    def remove_graph(self, graph_id: int) -> None: ...
    def run_graph(
        self, graph_id: int, feeds: Sequence[Array] | Mapping[str, Array], fetch: Sequence[str | Value]
    ) -> list[Array]: ...
    def communicates(self, graph_id: int) -> bool:
        """Whether the other ranks may count on a run under this id. They may if it is unknown here."""

    def get_variable(self, name: str) -> Array: ...
    def set_variable(self, name: str, value: Array) -> None: ...


class Job(Protocol):
    """A back end's state from `ge_initialize` to `ge_finalize`."""

    runs: int
    """How many runs of graphs that communicate this rank has begun or skipped."""

    def open_session(self, options: Mapping[str, str]) -> Engine: ...
    def skip_run(self, number: int, error: BaseException) -> None:
        """Tell the other ranks that `error` ended run `number`, at whatever point. Telling it again does nothing."""

    def close(self) -> None: ...


_job: Job | None = None
_options: dict[str, str] = {}


def initialize(options: Mapping[str, str]) -> None:
    global _job, _options
    if _job is not None:
        if options != _options:
            raise GeError(f"GE is already initialised with other options ({_options}); call ge_finalize() first")
        return
    _job, _options = _start(options), dict(options)


def _start(options: Mapping[str, str]) -> Job:
    if choose_backend() == ASCEND:
        from ge_builder.executor.ascend.engine import AscendJob

        return AscendJob(options)
    from ge_builder.executor.cpu import CpuJob

    return CpuJob(options)


def finalize() -> None:
    global _job
    job, _job = _job, None
    if job is not None:
        job.close()


def next_run() -> int:
    """The number that the next run of a graph that communicates will have."""
    return 1 if _job is None else _job.runs + 1


def job_options() -> dict[str, str]:
    return dict(_options)


def current_job() -> Job:
    if _job is None:
        raise GeError('GE is not initialised; first call GeApi().ge_initialize({"ge.exec.deviceId": "0"})')
    return _job
