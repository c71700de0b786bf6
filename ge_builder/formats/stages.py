"""Dumps of the compiler's stages, as DUMP_GE_GRAPH, DUMP_GRAPH_LEVEL and DUMP_GRAPH_FORMAT ask."""

from __future__ import annotations

import os
from collections.abc import Mapping
from enum import StrEnum

from ge_builder import formats
from ge_builder._log import logger
from ge_builder._source import warn
from ge_builder.error import FormatError, GeWarning
from ge_builder.formats import Detail, TextFormat
from ge_builder.formats.conventions import DECLARING_TYPES
from ge_builder.ir import Graph, Node

_STEP = "_ge_builder_step"
_DETAILS = {"1": Detail.WEIGHTS, "2": Detail.ATTRIBUTES, "3": Detail.EDGES}
_FORMATS = {"ge_proto": TextFormat.PROTO, "onnx": TextFormat.ONNX, "readable": TextFormat.READABLE}


class Stage(StrEnum):
    """The stages, in the compiler's order. A stage has GE's name if GE has one like it."""

    BEGIN = "PreRunBegin"
    PASSES_BEFORE_INFERENCE = "RunCustomPassBeforeInfershape"
    PASSES_AFTER_INFERENCE = "RunCustomPass_AfterInferShape"
    PASSES_AFTER_FUSION = "RunCustomPassAfterBuiltinFusionPass"
    PASSES_LAST = "RunCustomPassAfterOriginGraphOptimize"
    INFERRED = "AfterInfershape"
    EXPANDED = "AfterExpansion"
    FOLDED = "AfterConstantFolding"
    PRUNED = "PreRunAfterPrepare"
    FUSED = "PreRunAfterOptimizeOriginalGraph"
    BUILD = "Build"


_LEVELS = {1: set(Stage), 2: set(Stage) - {Stage.EXPANDED, Stage.FOLDED}, 3: {Stage.BUILD}, 4: {Stage.BEGIN}}


class StageDumps:
    """The dumps of one compilation. One that can't be written is a warning, and the run goes on."""

    def __init__(self, rank: int | None = None) -> None:
        self._rank = rank
        self._detail = _DETAILS.get(os.environ.get("DUMP_GE_GRAPH", "").strip())
        self.stages = _wanted_stages() if self._detail else set()
        self._formats = _wanted_formats() if self._detail else []

    def write(self, stage: Stage, graph: Graph, steps: Mapping[Node, str] | None = None) -> None:
        """Dump one stage, if it is wanted. `steps` says where each node runs."""
        if self._detail is None or stage not in self.stages:
            return
        if self._detail is Detail.WEIGHTS and not formats.weights_fit(graph):
            warn(f'the weights of graph "{graph.name}" pass 2 GB, so its dumps leave them out', GeWarning)
            self._detail = Detail.ATTRIBUTES
        snapshot = graph.copy()
        snapshot.inferred = False
        for node, twin in zip(graph.all_nodes(), snapshot.all_nodes(), strict=True):
            if stage is not Stage.BEGIN and node.op_type in DECLARING_TYPES:
                _declare_as_compiled(twin)
            if steps and node in steps:
                twin.attrs[_STEP] = steps[node]
        for text_format in self._formats:
            try:
                path = formats.dump(snapshot, text_format, stage, self._detail, producer="GE", rank=self._rank)
            except FormatError as error:
                warn(f"the stage {stage} was not dumped: {error}", GeWarning)
            else:
                if path.exists():
                    logger.info("dumped %s", path)


def _declare_as_compiled(node: Node) -> None:
    """An input has the type that it was fed, which a reader of the dump could not infer."""
    value = node.outputs[0]
    desc = value.declare()
    desc.dtype, desc.shape = value.type.dtype, value.type.shape
    desc.origin_shape = value.type.shape if value.type.ranked else None


def _wanted_stages() -> set[Stage]:
    level = os.environ.get("DUMP_GRAPH_LEVEL", "").strip() or "2"
    if level.removeprefix("-").isdecimal():
        return _LEVELS.get(int(level[:9]), set())
    parts = [part.strip() for part in level.split("|") if part.strip()]
    stages = {stage for stage in Stage if any(part in stage for part in parts)}
    if not stages:
        warn(f'DUMP_GRAPH_LEVEL="{level}" matches no stage; they are {", ".join(Stage)}', GeWarning)
    return stages


def _wanted_formats() -> list[TextFormat]:
    names = {name.strip().lower() for name in os.environ.get("DUMP_GRAPH_FORMAT", "").split("|")} - {""}
    if unknown := sorted(names - set(_FORMATS)):
        warn(f'DUMP_GRAPH_FORMAT names "{unknown[0]}"; the formats are {", ".join(_FORMATS)}', GeWarning)
    return [x for name, x in _FORMATS.items() if name in names] or [TextFormat.PROTO, TextFormat.ONNX]
