"""A claim with fewer layers, for a mistake in graphs that are too deep to run.

Weights may be any numbers. With those far from the mistake at 0, their layers add nothing to the residual stream, and
can be left out. What remains is one case of the whole claim, so whatever refutes it refutes the whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from ge_builder.analysis.lockstep import Walker, groups_named, is_transfer
from ge_builder.analysis.proof.attempt import Attempt
from ge_builder.analysis.proof.landmarks import ancestors
from ge_builder.analysis.proof.problem import Claim
from ge_builder.analysis.proof.values import Held
from ge_builder.analysis.state import Buffer, State
from ge_builder.ir import Graph, Node, sizes
from ge_builder.ir.dtypes import STRUCTURE
from ge_builder.ir.origin import WeightSource
from ge_builder.ops.editing.editor import Editor

_NEAR = 12
"""This many weights before the mistake keep their values, and as many after it."""


def thinned(attempt: Attempt, wrong: Held, unknown: Collection[Hashable]) -> Claim | None:
    """None unless it saves half the nodes. Only the `unknown` sources may be set to 0."""
    walkers, problem = [attempt.reference, *attempt.ranks], attempt.problem
    starts = (node for nodes in problem.live.values() for node in nodes if node.is_start and node not in problem.state)
    weights = {node: own for node in starts if (own := _sources(node)) and all(x in unknown for x in own)}
    read = (x for node in problem.live[attempt.reference.label] for x in (*node.predecessors(), node))
    order = list(dict.fromkeys(source for node in read for source in weights.get(node, ())))
    before = {source for held in ancestors([wrong]) for source in weights.get(held.at, ())}
    at = max((k + 1 for k, source in enumerate(order) if source in before), default=0)
    kept = set(order[max(at - _NEAR, 0) : at + _NEAR])
    values = ancestors(held for walker in walkers for held in walker.values.values())
    while True:  # a weight that what remains still reads, such as the head's, keeps its value too
        zeros = _zeros(values, {node for node, own in weights.items() if kept.isdisjoint(own)})
        rests = [_Rest(walker, problem.live[walker.label], zeros) for walker in walkers]
        if not (more := {source for rest in rests for node in rest.nodes for source in weights.get(node, ())} - kept):
            break
        kept |= more
    if 2 * len(rests[0].nodes) > len(problem.reference.nodes) or not _calls_still_pair(rests[1:]):
        return None
    reference, *ranks = (rest.graph() for rest in rests)
    return replace(problem.claim, reference=reference, ranks=ranks)


def _sources(node: Node) -> Sequence[WeightSource]:
    origin = None if node.outputs[0].type.dtype in STRUCTURE else getattr(node.attrs.get("value"), "origin", None)
    return [source for source in origin.sources if not source.zeros] if origin else ()


def _zeros(values: Sequence[Held], weights: Collection[Node]) -> set[Held]:
    """The values that are 0 if these weights are."""
    zeros: set[Held] = set()
    for held in values:
        own = [x in zeros for x in held.operands]
        if held.group is not None:
            is_zero = bool(own) and all(own)
        elif held.call is not None and (found := held.call.found) is not None:
            is_zero = any(all(own[slot] for slot in (*slots, *found.added)) for slots in found.linear)
        else:
            is_zero = held.at in weights
        if is_zero:
            zeros.add(held)
    return zeros


class _Rest:
    """What remains of one graph."""

    def __init__(self, walker: Walker[Held], live: Sequence[Node], zeros: Collection[Held]) -> None:
        self._walker, self.live, self._zeros, self._state = walker, live, zeros, State(walker.graph)
        self._terms: dict[Node, int] = {}
        """For each node that adds a 0 to another operand, the slot of the 0."""
        writers: dict[Buffer | None, list[Node]] = defaultdict(list)
        for node, buffers in self._state.writes.items():
            for buffer in buffers:
                writers[buffer].append(node)
        self.nodes: set[Node] = set()
        pending = [*(x.node for x in walker.graph.results()), *filter(is_transfer, live)]
        while pending:
            if (node := pending.pop()) not in self.nodes:
                self.nodes.add(node)
                if (slot := self._idle_term(node)) is not None:
                    self._terms[node] = slot
                pending += [x.node for k, x in enumerate(node.inputs) if x is not None and k != slot]
                pending += [writer for x in node.outputs for writer in writers.get(self._state.buffer.get(x), ())]

    def _idle_term(self, node: Node) -> int | None:
        """Of two that are 0, it is the later one: the earlier is the residual stream, which must carry something."""
        if not _adds(node):
            return None
        held = [self._walker.values.get(x) for x in node.inputs[:2]]  # type: ignore[arg-type]
        zeros = [(x.order, slot) for slot, x in enumerate(held) if x is not None and x in self._zeros]
        return max(zeros)[1] if zeros else None

    def graph(self) -> Graph:
        graph = self._walker.graph.copy()
        twins, editor = dict(zip(self._walker.graph.nodes, graph.nodes, strict=True)), Editor(graph)
        editor.sort()
        if self._walker.graph.outputs or not any(map(is_transfer, self.live)):
            editor.set_outputs(graph.results())
        gone = [twin for node, twin in twins.items() if node not in self.nodes and twin in editor and not node.is_input]
        for node, slot in self._terms.items():
            twin, other = twins[node], twins[node].inputs[1 - slot]
            assert other is not None
            if node.op_type == "Add" and node.inputs[1 - slot] not in self._state.buffer:
                editor.replace_uses(twin.outputs[0], other)
                gone.append(twin)
            else:
                with editor.before(twin):
                    editor.set_input(twin, slot, editor.call("ZerosLike", other))
        for twin in gone:
            if not twin.is_net_output:
                editor.remove(twin)
        graph.edited()
        return graph


def _adds(node: Node) -> bool:
    """Whether it begins by adding its first two operands, which are of one type: an Add, also one fused with a norm."""
    if node.op_type != "Add" and not node.op_type.startswith(("AddRmsNorm", "InplaceAddRmsNorm")):
        return False
    a, b = node.inputs[:2]
    return bool(a and b and a.type.dtype is b.type.dtype and sizes.same_shape(a.type.shape, b.type.shape))


def _calls_still_pair(rests: Sequence[_Rest]) -> bool:
    """Whether the ranks of each group keep the same of its calls."""
    kept: dict[str, list[bool]] = {}
    for rest in rests:
        own: dict[str, list[bool]] = defaultdict(list)
        for node in rest.live:
            for group in () if is_transfer(node) else groups_named(node):
                own[group].append(node in rest.nodes)
        if any(kept.setdefault(group, calls) != calls for group, calls in own.items()):
            return False
    return True
