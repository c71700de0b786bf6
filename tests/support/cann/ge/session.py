import warnings

from ge import _passes, _state
from ge.error import GeError
from ge.graph import Graph, Tensor, expect
from ge_builder import error

_ACCELERATE = "ge.exec.variable_acc"


class Session:
    def __init__(self, options=None):
        _state.calls.append(("Session", None if options is None else expect(options, dict)))
        self._engine = None
        self._options = options or {}
        self._graphs, self._compiled, self._stale, self._converted = {}, {}, set(), set()

    def __del__(self):
        _state.calls.append(("~Session",))

    def _device(self):
        if _state.job is None:
            raise GeError("GE is not initialised")
        self._engine = self._engine or _state.job.open_session({})
        return self._engine

    def add_graph(self, graph_id, add_graph, options=None):
        self._device()
        expect(graph_id, int), expect(add_graph, Graph), options is None or expect(options, dict)
        _state.calls.append(("add_graph", graph_id, add_graph._model, options))
        if "add_graph" in _state.statuses:
            return _state.statuses["add_graph"]
        if add_graph._added:
            raise GeError(f"AddGraph failed; graph_id={graph_id}")
        add_graph._added, add_graph._options = True, options or {}
        self._graphs.setdefault(graph_id, add_graph)
        return 0

    def remove_graph(self, graph_id):
        _state.calls.append(("remove_graph", expect(graph_id, int)))
        if self._graphs.pop(graph_id, None) is None:
            raise GeError(f"RemoveGraph failed; graph_id={graph_id}")
        if graph_id in self._compiled:
            del self._compiled[graph_id]
            self._stale.discard(graph_id)
            self._device().remove_graph(graph_id)

    def run_graph(self, graph_id, inputs):
        feeds = [expect(tensor, Tensor)._to_device() for tensor in expect(inputs, list)]
        _state.calls.append(("run_graph", expect(graph_id, int), inputs))
        if graph_id in self._stale:
            raise GeError(f"RunGraph failed; E10062: graph {graph_id}: remove it from GE first, then AddGraph again")
        try:
            with warnings.catch_warnings(action="ignore"):
                if graph_id not in self._compiled:
                    self._compile(graph_id)
                arrays = self._device().run_graph(graph_id, feeds, ())
        except (error.GeError, KeyError, OSError) as cause:
            raise GeError(f"RunGraph failed; graph_id={graph_id}; {cause}", api_name="RunGraph") from None
        return [Tensor._from_device(array) for array in arrays[: self._compiled[graph_id][0]]]

    def _compile(self, graph_id):
        graph = _passes.compiled(self._graphs[graph_id])
        if (_state.options | self._options | self._graphs[graph_id]._options).get(_ACCELERATE) != "False":
            changed = _passes.changes_format_of(graph) - self._converted
            self._converted |= changed
            self._stale |= {other for other, (_, names) in self._compiled.items() if names & changed}
        variables = {node.name for node in graph.all_nodes() if node.op_type == "Variable"}
        self._device().add_graph(graph_id, graph, {})
        self._compiled[graph_id] = len(graph.outputs), variables
