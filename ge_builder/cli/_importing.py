"""A transformers folder or name as a command's model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ge_builder.ir import Graph

_GRAPH_SUFFIXES = (".air", ".onnx", ".pbtxt", ".txt", ".pb")


def is_transformers_model(argument: str) -> bool:
    path = Path(argument)
    return path.is_dir() or path.name == "config.json" or not (path.is_file() or path.suffix in _GRAPH_SUFFIXES)


def import_arguments(ranks: Sequence[Graph]) -> dict[str, Any]:
    """The arguments of `from_transformers` that these ranks stem from, as far as their graphs show them.

    The first input has the batch. A KV cache, which is a variable that is scattered into, has the capacity and the
    dtype; in a model without one, the largest weight has the dtype.
    """
    from ge_builder.ir.dtypes import dtype_name

    found: dict[str, Any] = {"allow_recurrent": True}
    for ids in (node.outputs[0].declared for graph in ranks for node in graph.inputs[:1]):
        if ids.rank == 2 and ids.shape[0] > 0:
            found["batch"] = ids.shape[0]
    reads = [(node, x) for graph in ranks for node in graph.nodes for x in node.inputs if x and x.node.is_variable]
    caches = [x for node, x in reads if node.op_type == "Scatter" and x.declared.static and x.declared.rank > 1]
    states = {x for node, x in reads if node.op_type == "Assign"}
    if caches:
        found["capacity"] = caches[0].declared.shape[-2]
    if x := max(caches or [x for _, x in reads if x not in states], key=lambda x: x.declared.size, default=None):
        data = x.node.attrs.get("value")
        found |= {"dtype": dtype_name(x.declared.dtype), "weights": bool(data and data.present)}
    return found
