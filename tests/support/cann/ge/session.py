import os
import tempfile

from ge import _state
from ge.error import GeError
from ge.graph import Graph, Tensor, expect
from ge_builder import error, formats
from ge_builder.ir.graph import with_ancestors


class Session:
    def __init__(self, options=None):
        _state.calls.append(("Session", None if options is None else expect(options, dict)))
        self._engine = None
        self._graphs, self._compiled = {}, set()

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
        add_graph._added = True
        self._graphs.setdefault(graph_id, add_graph)
        return 0

    def remove_graph(self, graph_id):
        _state.calls.append(("remove_graph", expect(graph_id, int)))
        if self._graphs.pop(graph_id, None) is None:
            raise GeError(f"RemoveGraph failed; graph_id={graph_id}")
        if graph_id in self._compiled:
            self._compiled.remove(graph_id)
            self._device().remove_graph(graph_id)

    def run_graph(self, graph_id, inputs):
        feeds = [expect(tensor, Tensor)._to_device() for tensor in expect(inputs, list)]
        _state.calls.append(("run_graph", expect(graph_id, int), inputs))
        try:
            if graph_id not in self._compiled:
                self._device().add_graph(graph_id, _compile(self._graphs[graph_id]), {})
                self._compiled.add(graph_id)
            return [Tensor._from_device(array) for array in self._device().run_graph(graph_id, feeds, ())]
        except (error.GeError, KeyError, OSError) as cause:
            raise GeError(f"RunGraph failed; graph_id={graph_id}; {cause}", api_name="RunGraph") from None


def _compile(graph):
    model = type(graph._model)()
    model.CopyFrom(graph._model)
    for op in (op for member in model.graph for op in member.op):
        if op.type == "Variable":
            op.attr.pop("value", None)  # GE initialises no variable from it
        if "location" in op.attr and op.type == "FileConstant":
            op.attr["file_path"].s = op.attr["location"].s
            del op.attr["location"]
    with tempfile.TemporaryDirectory() as folder:
        if (graph._folder / "air_weight").exists():
            folder = graph._folder
        path = os.path.join(folder, "parsed.air")
        with open(path, "wb") as file:
            file.write(model.SerializeToString())
        parsed = formats.load(path)
    parsed.folder = os.sep  # GE reads a weight from anywhere, and knows nothing of our working directory
    if parsed.outputs:
        live = with_ancestors([parsed.net_output, *parsed.inputs])
        parsed.nodes = [node for node in parsed.nodes if node in live]
        parsed.edited()
    return parsed
