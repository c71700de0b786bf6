"""A claim with fewer tokens, for a mistake in graphs that are too large to run."""

from __future__ import annotations

from dataclasses import replace

from ge_builder.analysis.proof.problem import Claim
from ge_builder.error import GeError
from ge_builder.ir import Graph, TensorData, sizes
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops.inference.infer import infer_graph


def shrunken(claim: Claim) -> Claim | None:
    """The claim with the longest leading axis of the first input cut down, if all graphs still fit together."""
    inputs = [node.outputs[0].type for node in claim.reference.inputs[:1]]
    long = max((size for x in inputs for size in x.shape[: -1 if x.dtype in FLOATING else None]), default=0)
    ranks = len(claim.ranks)
    for short in (size for size in (3, ranks) if size < long):
        scaled = {long: short} | ({long // ranks: 1} if short == ranks and not long % ranks else {})
        try:
            return replace(
                claim, reference=_with(claim.reference, scaled), ranks=[_with(graph, scaled) for graph in claim.ranks]
            )
        except GeError:
            continue
    return None


def _with(graph: Graph, scaled: dict[int, int]) -> Graph:
    """A copy in which the first such size of each input, and of each Reshape's shape, is replaced."""

    def changed(shape: tuple[int, ...]) -> tuple[int, ...]:
        at = next((axis for axis, size in enumerate(shape) if size in scaled), None)
        return shape if at is None else (*shape[:at], scaled[shape[at]], *shape[at + 1 :])

    graph = graph.copy()
    for node in graph.inputs:
        desc = node.outputs[0].declare()
        desc.shape = changed(sizes.plain(desc.shape))
    for value in {node.inputs[1] for node in graph.nodes if node.op_type == "Reshape"}:
        if value is not None and value.node.holds_constant and (shape := value.type.value) is not None and shape.ndim:
            shape = shape.copy()
            shape[...] = changed(tuple(shape.tolist()))
            value.node.attrs["value"] = TensorData.of(shape)
    infer_graph(graph)
    return graph
