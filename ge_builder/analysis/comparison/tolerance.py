"""How far right ranks may be from the one-rank graph when only their constants are rounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ge_builder.analysis.comparison.runs import Run
from ge_builder.analysis.lockstep import QUANTISED
from ge_builder.analysis.proof.witness import departure
from ge_builder.analysis.unrounded import rounds, wide
from ge_builder.error import GeError
from ge_builder.ir import Array, DataType, Node, Value
from ge_builder.ops.registry import op_for

NOISE = 1e-12
"""What float64 itself leaves of sums that are taken in another order."""
_ATTRIBUTES = 1e-5
"""What the rounding of attributes, which are float32, may come to."""
_MOST = {DataType.DT_DOUBLE: 1e-10, DataType.DT_FLOAT: 1e-4, DataType.DT_FLOAT16: 5e-3, DataType.DT_BF16: 4e-2}
_ROUNDING = {DataType.DT_FLOAT: 2.0**-24, DataType.DT_FLOAT16: 2.0**-11, DataType.DT_BF16: 2.0**-8}
_MARGIN, _TRIALS = 3, 3


def by_coarsest_dtype(*runs: Run) -> tuple[float, float]:
    """The error that always passes, and the one that no rounded constant excuses."""
    dtypes = {x.type.dtype for run in runs for graph in run.graphs for node in graph.all_nodes() for x in node.outputs}
    most = max((_MOST.get(dtype, 0.0) for dtype in dtypes), default=0.0) or _MOST[DataType.DT_FLOAT]
    return min(most, _ATTRIBUTES), most


def of_constants(whole: Run, parts: Run) -> float:
    """The error that comes of moving, by their rounding, the constants and inputs that the other side lacks."""
    theirs, own = (list(_elements(run)) for run in (whole, parts))
    most = 2 * len(parts.graphs)
    alone = {x.node for x in own if not any(y.size <= most * x.size and _holds(y, x) for y in theirs)}
    held = np.unique(np.concatenate([x.values for x in own] or [np.empty(0)]))
    alone |= {x.node for x in theirs if not np.isin(x.values, held).all()}
    alone |= {x.node for x in theirs if x.size == 1 and not any(y.size == 1 and _holds(y, x) for y in own)}
    nodes = (node for run in (whole, parts) for graph in run.graphs for node in graph.all_nodes())
    kernels = [_ROUNDING.get(x.type.dtype, 0) for node in nodes if rounds(op_for(node)) for x in node.outputs]
    moved = [_moved(run, alone, seed) for run in (whole, parts) for seed in range(_TRIALS if alone else 0)]
    return _MARGIN * max([*moved, *kernels], default=0.0)


class _Elements(NamedTuple):
    node: Node
    size: int
    values: Array
    """Those that may have been rounded, each once and in ascending order."""
    counts: Array


def _elements(run: Run) -> Iterator[_Elements]:
    for node, array in run.starts():
        if node.outputs[0].type.dtype in _ROUNDING:
            values = wide(array).ravel()
            values = values[np.isfinite(values) & (values != 0)]
            is_plain = array.size == 1 and (values * 16 % 1 == 0).all() and (np.abs(values) <= 16).all()
            if values.size and not is_plain:
                yield _Elements(node, array.size, *np.unique(values, return_counts=True))


def _holds(whole: _Elements, part: _Elements) -> bool:
    places = np.minimum(np.searchsorted(whole.values, part.values), len(whole.values) - 1)
    return bool((whole.values[places] == part.values).all() and (whole.counts[places] >= part.counts).all())


def _moved(run: Run, nodes: set[Node], seed: int) -> float:
    rng = np.random.default_rng(seed)
    requantised = {
        codes for graph in run.graphs for node in graph.nodes for codes in _codes_scaled_by(node.inputs, nodes)
    }

    def change(node: Node, array: Array) -> Array:
        if node in requantised:
            return np.asarray(array.astype(np.float64) + rng.uniform(-0.5, 0.5, array.shape))
        if node not in nodes:
            return array
        signs = rng.choice([-1, 1], array.shape) if seed else 1
        return np.asarray(wide(array) * (1 + _ROUNDING[node.outputs[0].type.dtype] * signs))

    try:
        pairs = zip(run.again(change).outputs, run.outputs, strict=True)
    except GeError:
        return 0.0
    errors = (departure(x, y) for moved, kept in pairs for x, y in zip(moved, kept, strict=True))
    return max((error for error in errors if np.isfinite(error)), default=0.0)


def _codes_scaled_by(operands: Sequence[Value | None], scales: set[Node]) -> list[Node]:
    """Weights that one side quantised with scales of its own were rounded differently too."""
    nodes = [x.node for x in operands if x is not None]
    if scales.isdisjoint(nodes):
        return []
    return [node for node in nodes if node.is_start and node.outputs[0].type.dtype in QUANTISED]
