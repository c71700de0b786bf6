from dataclasses import dataclass
from pathlib import Path

from ge import _passes, _state
from ge.error import GeError
from ge.graph import Graph, expect


@dataclass
class GraphWithOptions:
    graph: Graph
    build_options: dict


class ModelBuffer:
    """Its content is the names of the operators that are left after the passes."""

    def __init__(self, graphs):
        if not _state.compiler_started:
            raise GeError("BuildModel failed; the compiler is not initialised")
        compiled = [_passes.compiled(expect(graph, Graph)) for graph in graphs]
        self._content = "\n".join(" ".join(node.op_type for node in graph.nodes) for graph in compiled)

    def get_length(self):
        return len(self._content)


def build_initialize(global_options=None):
    _state.calls.append(("build_initialize", expect(global_options, dict)))
    _state.compiler_started = True


def build_finalize():
    _state.compiler_started = False


def build_model(graph, build_options=None):
    _state.calls.append(("build_model", graph._model, expect(build_options, dict)))
    return ModelBuffer([graph])


def bundle_build_model(graph_with_options):
    return ModelBuffer([expect(item, GraphWithOptions).graph for item in expect(graph_with_options, list)])


def save_model(output_file, model):
    Path(expect(output_file, str) + ".om").write_text(expect(model, ModelBuffer)._content)


bundle_save_model = save_model
