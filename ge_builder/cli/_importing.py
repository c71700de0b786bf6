"""A transformers folder or name as a command's model."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ge_builder.ir import Graph

_GRAPH_SUFFIXES = (".air", ".onnx", ".pbtxt", ".txt", ".pb")


def is_transformers_model(argument: str) -> bool:
    path = Path(argument)
    return path.is_dir() or path.name == "config.json" or not (path.is_file() or path.suffix in _GRAPH_SUFFIXES)


def import_arguments(ranks: Iterable[Graph]) -> dict[str, Any]:
    """The arguments of `from_transformers` that these ranks stem from, as far as their inputs and caches show them."""
    from ge_builder.ir.dtypes import dtype_name

    found: dict[str, Any] = {}
    for node in (node for graph in ranks for node in graph.nodes if node.is_input or node.is_variable):
        x, data = node.outputs[0].declared, node.attrs.get("value")
        if node.name == "input_ids" and x.rank == 2 and x.shape[0] > 0:
            found["batch"] = x.shape[0]
        elif node.name.startswith("cache.") and node.name.endswith(".key") and x.static and x.rank > 1:
            found |= {"capacity": x.shape[-2], "dtype": dtype_name(x.dtype), "weights": bool(data and data.present)}
    return found
