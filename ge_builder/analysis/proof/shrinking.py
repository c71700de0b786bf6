"""A claim with fewer tokens, for a mistake in graphs that are too large to run.

Every graph keeps each n-th token. Unlike the first few, those are still spread over the ranks as all were.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ge_builder.analysis.cross_rank.checker import check_graphs
from ge_builder.analysis.proof.problem import Claim
from ge_builder.analysis.state import aliased_slots
from ge_builder.error import GeError
from ge_builder.ir import Graph, Node, Shape, TensorType, Value, sizes
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.indexing.factors import Axis, Factoring, Piece, Role, factoring
from ge_builder.ops.inference.infer import infer_node, input_types
from ge_builder.ops.registry import op_for

_FEWEST, _MOST = 3, 64
_MAY_MIX = {"activation", "attention", "collective", "fused_collective", "kv_cache", "matmul", "moe", "shape"}
_MAY_MIX |= {"GatherV2", "ReduceMax", "ReduceSum"}
"""The families and operators that may work across tokens. Others, such as a mean, count them, and the other side may
spell that with a constant, which would stay as it is."""


class _Unfit(Exception):
    """A node can't do the same with fewer tokens."""


class _Cut(NamedTuple):
    """A factor that holds tokens."""

    size: int
    """With fewer of them."""
    unit: int | None
    """How many of its indices each takes; None where they are in no fixed order."""


def shrunken(claim: Claim) -> Iterator[Claim]:
    """The claim with the longest leading axis of the first input cut down, in each way that all graphs allow."""
    inputs = [node.outputs[0].type for node in claim.reference.inputs[:1]]
    long = max((size for x in inputs for size in x.shape[: -1 if x.dtype in FLOATING else None]), default=0)
    ranks = len(claim.ranks)
    shared_out = (long // count for count in range(2 * ranks, max(_MOST, 2 * ranks) + 1, ranks) if not long % count)
    for step in dict.fromkeys([-(-long // _FEWEST), next(shared_out, 0)]):
        try:
            if step > 1:
                reference, *own = (_Shrinking(claim, x, long, step).graph for x in (claim.reference, *claim.ranks))
                if not check_graphs(own, claim.groups).errors:
                    yield replace(claim, reference=reference, ranks=own)
        except (GeError, _Unfit):
            continue


class _Shrinking:
    """Follows the tokens through a copy of a graph, by the nodes' index rules."""

    def __init__(self, claim: Claim, graph: Graph, long: int, step: int) -> None:
        self.graph, self._long, self._step = graph.copy(), long, step
        self._shares = {long // count for count in range(1, len(claim.ranks) + 1) if not long % count}
        self._whole_shapes = {node.outputs[0].type.shape for node in claim.reference.inputs}
        self._editor = Editor(self.graph)
        self._editor.sort()
        self._before = {x: x.type for node in self.graph.nodes for x in node.outputs}
        self._units: dict[tuple[Value | None, int], int] = {}
        """For an axis that holds the tokens in order, how many of its indices each takes."""
        for node in list(self.graph.nodes):
            if node.is_input or node.op_type == "HcomReceive":
                self._enter(node)
            elif any(x and x.type.shape != self._before[x].shape for x in node.inputs) and not node.is_net_output:
                self._follow(node)
        self.graph.edited()

    def _short(self, size: int) -> int:
        """Only a share of the tokens that begins and ends at one that is kept has the same ones in every graph."""
        short, rest = divmod(size * -(-self._long // self._step), self._long)
        if rest or (self._long % self._step and size % self._long):
            raise _Unfit
        return short

    def _enter(self, node: Node) -> None:
        """A tensor from outside has all the tokens, or a rank's share of them."""
        x = node.outputs[0]
        shape, wanted = list(x.type.shape), {self._long} if x.type.shape in self._whole_shapes else self._shares
        axes = [k for k in range(len(shape) - (x.type.dtype in FLOATING)) if shape[k] in wanted]
        if (at := max(axes, key=shape.__getitem__, default=None)) is not None:
            shape[at], self._units[x, at] = self._short(shape[at]), 1
            x.type = TensorType(x.type.dtype, tuple(shape))
            if node.is_input:
                x.declare().shape = sizes.plain(x.type.shape)
            else:
                node.attrs["shape"] = shape

    def _follow(self, node: Node) -> None:
        op = op_for(node)
        found = factoring(op, [x and self._before[x] for x in node.inputs], [self._before[y] for y in node.outputs])
        cuts = {} if found is None else self._fit(node, found)
        mixes = found is None or any(found.roles[factor] is not Role.PASSES for factor in cuts)
        if op.gives_shape or (mixes and _MAY_MIX.isdisjoint((op.family, node.op_type))):
            raise _Unfit
        results = infer_node(op_for(node), input_types(node))
        for slot, (y, result) in enumerate(zip(node.outputs, results, strict=True)):
            y.type = result
            for k, (old, new) in enumerate(zip(self._before[y].shape, result.shape, strict=True)):
                if new == old:
                    continue
                if new != self._short(old):
                    raise _Unfit
                unit = _unit_in(found, found.results[slot][k], cuts) if found else self._units.get((node.inputs[0], k))
                if unit is not None:
                    self._units[y, k] = unit

    def _fit(self, node: Node, found: Factoring) -> dict[str, _Cut]:
        """Cut the other operands down to those that have fewer tokens, and restate the sizes that the node names."""
        operands = [(slot, x, axes) for slot, x in enumerate(node.inputs) if x and (axes := found.operands[slot])]
        cuts: dict[str, _Cut] = {}
        for _, x, axes in operands:
            for k, axis in enumerate(axes):
                if (old := self._before[x].shape[k]) != x.type.shape[k]:
                    for factor, cut in self._cuts(found, axis, old, self._units.get((x, k))):
                        if cuts.setdefault(factor, cut) != cut:
                            raise _Unfit
        part = {factor: cut.size for factor, cut in cuts.items()}
        with self._editor.before(node):
            for slot, x, axes in operands:
                if (shape := tuple(found.size(axis, part) for axis in axes)) != x.type.shape:
                    others = (axis for axis, a, b in zip(axes, x.type.shape, shape, strict=True) if a != b)
                    is_written = slot in aliased_slots(op_for(node)).values()
                    if is_written or any(_unit_in(found, axis, cuts) != 1 for axis in others):
                        raise _Unfit
                    self._editor.set_input(node, slot, self._sampled(x, shape))
            self._restate(node, found, part)
        return cuts

    def _cuts(self, found: Factoring, axis: Axis, size: int, unit: int | None) -> Iterator[tuple[str, _Cut]]:
        """The factors of an operand's axis that the tokens are in."""
        lengths = [found.size((piece,)) for piece in axis]
        picks_an_end = len(axis) > 1 and unit == 1 and size - 1 in lengths
        for piece, length in zip(axis, lengths, strict=True):
            if len(piece) > 1 and unit is not None:
                yield self._cut_of_product(found, piece, unit)
            elif len(piece) > 1 or (len(axis) > 1 and length % ((unit or 0) * self._step or size) and not picks_an_end):
                raise _Unfit
            elif piece and length > picks_an_end:
                yield piece[0], _Cut(self._short(size) - 1 if picks_an_end else self._short(length), unit)

    def _cut_of_product(self, found: Factoring, piece: Piece, unit: int) -> tuple[str, _Cut]:
        for factor in reversed(piece):
            if (size := found.sizes[factor]) <= 0:
                break
            if not size % (unit * self._step) or size == unit * self._long:
                return factor, _Cut(self._short(size), unit)
            if unit % size:
                break
            unit //= size
        raise _Unfit

    def _sampled(self, x: Value, shape: Shape) -> Value:
        strides = [1 if a == b else self._step for a, b in zip(x.type.shape, shape, strict=True)]
        all_axes, zeros = (1 << len(shape)) - 1, [0] * len(shape)
        y: Value = self._editor.call("StridedSlice", x, zeros, zeros, strides, begin_mask=all_axes, end_mask=all_axes)
        if y.type.shape != shape:
            raise _Unfit
        return y

    def _restate(self, node: Node, found: Factoring, part: dict[str, int]) -> None:
        ports, before = [port.name for port, _ in node.input_ports()], found.stated({})
        for name, entries in found.stated(part).items():
            if entries == before[name]:
                continue
            vector = node.inputs[ports.index(name)] if name in ports else None
            if vector is not None and vector.type.value is None:
                raise _Unfit
            old = np.asarray(getattr(op_for(node), name) if vector is None else vector.type.value)
            triples = zip(old.ravel().tolist(), before[name], entries, strict=True)
            new = np.array([given if a == b else b for given, a, b in triples], old.dtype).reshape(old.shape)
            if vector is None:
                node.attrs[name] = new.tolist()
            else:
                self._editor.set_input(node, ports.index(name), self._editor.const(new))


def _unit_in(found: Factoring, axis: Axis, cuts: Mapping[str, _Cut]) -> int | None:
    """How many indices of an axis a token takes, if that is one number."""
    units = {
        (cuts[factor].unit or 0) * found.size((piece[k + 1 :],))
        for piece in axis
        for k, factor in enumerate(piece)
        if factor in cuts
    }
    return (units.pop() or None) if len(units) == 1 else None
