"""Hand graphs to CANN's offline compiler."""

from __future__ import annotations

import importlib.machinery
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ge_builder.compiler.user_passes import Rewritten
from ge_builder.error import UnsupportedError
from ge_builder.executor.ascend import graphs
from ge_builder.executor.ascend.cann import Cann, call, import_cann
from ge_builder.executor.choice import cann_folder
from ge_builder.executor.feeds import checked_inputs, require_complete
from ge_builder.executor.variables import Variables
from ge_builder.formats import save_air
from ge_builder.ir import Graph

_MODULE = "offline_compile"


def is_available() -> bool:
    """Whether CANN's `ge` is here and has the offline compiler. Imports nothing."""
    folder = cann_folder()
    return bool(folder and importlib.machinery.PathFinder.find_spec(_MODULE, [os.path.join(folder, "ge")]))


def invoke(name: str, *arguments: Any) -> Any:
    return call(name, getattr(import_cann(_MODULE), name), *arguments)


def build(jobs: Sequence[tuple[Graph, Mapping[str, str]]]) -> Any:
    """CANN's model of one graph, or its bundle of several."""
    variables = Variables()
    for number, (graph, _) in enumerate(jobs):
        require_complete(graph)
        variables.declare(number, graph)
    cann, loaded = Cann(), []
    with tempfile.TemporaryDirectory(prefix="ge-air-") as folder:  # a huge model's weights lie there until it is built
        for number, (graph, options) in enumerate(jobs):
            air = Path(folder, str(number), "graph.air")
            save_air(_for_compiler(graph, variables, "input_shape" in options), air)
            loaded.append((cann.graph(graph.name, air), dict(options)))
        if len(loaded) == 1:
            return invoke("build_model", *loaded[0])
        return invoke("bundle_build_model", [invoke("GraphWithOptions", *job) for job in loaded])


def _for_compiler(graph: Graph, variables: Variables, shapes_in_options: bool) -> Graph:
    inputs = checked_inputs(graph)
    for node in inputs:
        if not ((x := node.outputs[0].declared).ranked or shapes_in_options):
            raise UnsupportedError(
                f"input {node.label} is {x}, which GE would compile as a scalar; "
                "pass shape= to create_input, or the build option input_shape"
            )
    nodes = [node for node in graph.all_nodes() if node.is_variable]
    for node in nodes:
        if (initial := node.attrs.get("value")) is not None and initial.present:
            raise UnsupportedError(
                f"variable {node.label} has an initial value, which an .om model does not hold; "
                "make it a constant, or assign it in another graph of a bundle"
            )
    types = {node.name: variables.type_of(node.name) for node in nodes}
    formats = {node.name: node.outputs[0].desc.format for node in nodes if node.outputs[0].desc}
    feeds = [node.outputs[0].declared for node in inputs]
    graph = Rewritten(graph).for_types(feeds, types)
    return graphs.for_board(graph, feeds, types, formats, (), warns=True, returns_inputs=False).graph
