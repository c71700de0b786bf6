"""`Session`: graphs by id, and the variables that they share."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeVar, cast

from ge_builder import ir
from ge_builder.allocator import Allocator
from ge_builder.error import CommError, GeError, InvalidValueError, UnsupportedError
from ge_builder.executor import backend
from ge_builder.graph import Graph, Tensor
from ge_builder.graph._arguments import ApiCall, NotCopyable, expect, expect_int, expect_options, wrong_type
from ge_builder.graph.tensor import native
from ge_builder.ir import Array
from ge_builder.session._feeds import Feed, Fetch, feed_array, feed_arrays, fetch_targets
from ge_builder.session._snapshot import snapshot_of

__all__ = ["GeError", "Session"]

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _telling_peers(run: _Method) -> _Method:
    """Wrap `run_graph` so that the other ranks learn of any run that it does not finish.

    An interrupt can come at any instruction, even before a function's first, so no `try` inside the method would do.
    """

    @functools.wraps(run)
    def guarded(self: Session, *arguments: Any, **options: Any) -> Any:
        number = backend.next_run()
        try:
            return run(self, *arguments, **options)
        except CommError:  # the other ranks have it too
            raise
        except BaseException as error:
            if self._communicates(arguments[0] if arguments else options.get("graph_id")):
                with contextlib.suppress(GeError):  # without a job there is nobody to tell
                    backend.current_job().skip_run(number, error)
            raise

    return cast(_Method, guarded)


class Session(NotCopyable):
    """Holds graphs and variables from its first use until `close` or `ge_finalize`. Also a context manager."""

    def __init__(self, options: Mapping[str, str] | None = None) -> None:
        self._options = {} if options is None else expect_options("options", options)
        self._opened: tuple[backend.Job, backend.Engine] | None = None
        self._closed = False
        self._graphs: dict[int, weakref.ref[ir.Graph]] = {}
        self._changing = threading.RLock()

    def _engine(self, graph_id: int | None = None) -> backend.Engine:
        if self._closed:
            raise GeError("this Session is closed; make a new one")
        job = backend.current_job()
        if self._opened is None:
            with self._changing:
                self._opened = self._opened or (job, job.open_session(self._options))
        if self._opened[0] is not job:
            raise GeError("this Session ended with ge_finalize; make a new one")
        if graph_id is not None and graph_id not in self._graphs:
            raise GeError(f"this Session has no graph {graph_id}; its ids are {sorted(self._graphs)}")
        return self._opened[1]

    def add_graph(self, graph_id: int, add_graph: Graph, options: Mapping[str, str] | None = None) -> int:
        """Take a snapshot of the graph under a new id; later edits don't reach it. Returns 0, as GE does."""
        graph_id, graph = expect_int("graph_id", graph_id), expect("add_graph", add_graph, Graph)
        options = {} if options is None else expect_options("options", options)
        with ApiCall("AddGraph", graph_id=graph_id), self._changing:
            engine = self._engine()
            if not 0 <= graph_id < 2**32:
                raise InvalidValueError("a graph's id must be from 0 to 4294967295")
            if graph_id in self._graphs:
                raise GeError("this id is in use; call remove_graph first, or choose another")
            if ids := [other for other, added in self._graphs.items() if added() is graph._graph]:
                raise GeError(f'graph "{graph.name}" was already added with id {ids[0]}; run that one')
            if not graph._graph.nodes:
                raise GeError(f'graph "{graph.name}" has no nodes; make graphs with a GraphBuilder or load_from_air')
            snapshot = snapshot_of(graph, graph_id, backend.job_options() | self._options | options)
            engine.add_graph(graph_id, snapshot, options)
            graph._graph.id = graph_id
            self._graphs[graph_id] = weakref.ref(graph._graph)
        return 0

    def remove_graph(self, graph_id: int) -> None:
        """The variables keep their values."""
        graph_id = expect_int("graph_id", graph_id)
        with ApiCall("RemoveGraph", graph_id=graph_id), self._changing:
            self._engine(graph_id).remove_graph(graph_id)
            del self._graphs[graph_id]

    @_telling_peers
    def run_graph(
        self, graph_id: int, inputs: Sequence[Feed] | Mapping[str, Feed], *, fetch: Sequence[Fetch] | None = None
    ) -> list[Tensor]:
        """Run the graph on tensors or arrays, listed by input index or keyed by input name. The first run compiles.

        Returns the outputs in order, then one tensor for each item of `fetch`: a TensorHolder, a node's name
        ("MatMul_3", "Split_2:1"), or a `name_scope`, which stands for the last value made in it.
        """
        number = expect_int("graph_id", graph_id)
        feeds, targets = feed_arrays(inputs), fetch_targets(fetch)
        with ApiCall("RunGraph", graph_id=number):
            outputs = self._engine(number).run_graph(number, feeds, targets)
        return [Tensor._around(native(output)) for output in outputs]

    def _communicates(self, graph_id: Any) -> bool:
        try:
            return self._engine().communicates(expect_int("graph_id", graph_id))
        except GeError:
            return True

    def get_variable(self, name: str) -> Array:
        """A copy of the variable's value."""
        return self._engine().get_variable(expect("name", name, str))

    def set_variable(self, name: str, value: Feed) -> None:
        """Copy `value` into the variable; its dtype and shape must be the declared ones."""
        self._engine().set_variable(expect("name", name, str), feed_array("value", value))

    def close(self) -> None:
        """Free the graphs and the variables."""
        self._opened, self._closed = None, True
        self._graphs.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def run_graph_with_stream_async(self, graph_id: int, stream: int, inputs: Sequence[Feed]) -> NoReturn:
        """Refused: streams need a device."""
        feed_arrays(inputs)
        _refuse_stream("RunGraphWithStreamAsync", stream, graph_id=expect_int("graph_id", graph_id))

    def register_external_allocator(self, stream: int, allocator: Allocator) -> NoReturn:
        """Refused: device memory needs a device."""
        if not isinstance(allocator, Allocator):
            raise wrong_type("allocator", "an Allocator", allocator)
        _refuse_stream("RegisterExternalAllocator", stream)

    def unregister_external_allocator(self, stream: int) -> NoReturn:
        """Refused: device memory needs a device."""
        _refuse_stream("UnregisterExternalAllocator", stream)


def _refuse_stream(api_name: str, stream: int, **context: Any) -> NoReturn:
    with ApiCall(api_name, **context, stream=hex(expect_int("stream", stream))):
        raise UnsupportedError("streams and allocators need an NPU device and CANN's own ge package; use run_graph")
