"""The CPU back end: this process as one rank of a job."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

from ge_builder import _log
from ge_builder.executor.options import vet_options
from ge_builder.executor.ort import thread_count
from ge_builder.executor.runtime import Runtime
from ge_builder.ir import Array, Graph, Value


class CpuJob:
    def __init__(self, options: Mapping[str, str]) -> None:
        vet_options(options)
        self.rank = 0
        self.threads = thread_count(1)
        _log.configure(self.rank)
        _log.logger.info("initialised on the CPU with %d threads; nothing runs on an NPU", self.threads)

    def open_session(self, options: Mapping[str, str]) -> CpuEngine:
        vet_options(options)
        return CpuEngine(self)

    def close(self) -> None:
        _log.logger.info("finalised")


class CpuEngine:
    def __init__(self, job: CpuJob) -> None:
        self._job = job
        self._runtime = Runtime(job.rank, job.threads)
        self._lock = threading.RLock()

    def add_graph(self, graph_id: int, graph: Graph, options: Mapping[str, str]) -> None:
        vet_options(options)
        with self._lock:
            self._runtime.add_graph(graph_id, graph)

    def remove_graph(self, graph_id: int) -> None:
        with self._lock:
            self._runtime.remove_graph(graph_id)

    def run_graph(
        self, graph_id: int, feeds: Sequence[Array] | Mapping[str, Array], fetch: Sequence[str | Value]
    ) -> list[Array]:
        with self._lock:
            try:
                next(self._runtime.run_graph(graph_id, feeds, fetch))
            except StopIteration as done:
                outputs: list[Array] = done.value
                return outputs
        raise AssertionError("no operator communicates")

    def get_variable(self, name: str) -> Array:
        with self._lock:
            return self._runtime.variables.read(name)

    def set_variable(self, name: str, value: Array) -> None:
        with self._lock:
            self._runtime.variables.write(name, value, "set_variable")
