"""The copy of a graph that a session keeps."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from ge_builder import ir
from ge_builder.compiler.user_passes import PASS_PATH
from ge_builder.graph import Graph


def snapshot_of(graph: Graph, graph_id: int, options: Mapping[str, str]) -> ir.Graph:
    """A copy that later edits don't reach, with the passes that are registered now."""
    snapshot = graph._graph.copy()
    snapshot.id = graph_id
    if os.environ.get(PASS_PATH) or "ge_builder.passes" in sys.modules:
        from ge_builder.passes._running import registered_passes

        snapshot.user_passes = registered_passes(options)
    return snapshot
