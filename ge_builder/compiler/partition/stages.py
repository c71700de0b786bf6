"""Pipeline parallelism: where a graph is cut into stages, and one stage with its sends and receives."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ge_builder.compiler.partition.emit import REASON
from ge_builder.compiler.partition.model import Model, Nature, Step, byte_count
from ge_builder.compiler.partition.moves import RankEditor, keep_formats, typed
from ge_builder.compiler.partition.prepare import STAGE
from ge_builder.error import ShardingError
from ge_builder.ir import DataType, Graph, Node, TensorType, Value, sizes
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ops.registry import op_for

_TOLERANCE = 1.25
"""Stages may be this much larger than the best balance allows, if fewer tensors then pass between them."""
_MOST_CUTS = 1000


def assign_stages(model: Model, count: int) -> None:
    """Give each step that is not computed wherever it is needed the attribute `STAGE`."""
    homes: dict[Value, set[int]] = {}
    for number, graph in enumerate(model.graphs):
        steps = _compact(model, [step for step in model.steps if step.graph == number and _is_placed(model, step)])
        if written := next((x for x in model.state if x.node.is_input and x.node in graph.inputs), None):
            raise ShardingError(f"only one stage could write to the input {written.node.label}; make it a variable")
        read = [[x for x in _reads(model, step) if x.node.is_variable] for step in steps]
        if any(x in homes for variables in read for x in variables):
            firsts = ([min(homes[x]) for x in variables if len(homes.get(x, ())) == 1] for variables in read)
            stages = list(itertools.accumulate((max(found, default=0) for found in firsts), max))
        else:
            cuts = _cuts(model, steps, count, graph.name)
            stages = [bisect.bisect_right(cuts, k) for k in range(len(steps))]
        for step, variables, stage in zip(steps, read, stages, strict=True):
            step.node.attrs[STAGE] = stage
            for x in variables:
                homes.setdefault(x, set()).add(stage)
                if x in model.state and len(homes[x]) > 1:
                    raise ShardingError(
                        f'the graphs use the variable "{x.node.name}" in different stages, and it is written; make '
                        "them use their variables in the same order, or use pipeline=1"
                    )
    for y in (y for graph in model.graphs for y in graph.outputs if y.node.is_variable):
        if model.value(y) in model.state:
            y.node.attrs[STAGE] = min(homes[model.value(y)])


def _is_placed(model: Model, step: Step) -> bool:
    """Only the stage that writes a variable has its present value."""
    is_stateful = step.nature is Nature.FIXED and model.reads_state(step)
    return (step.nature is Nature.HEAVY or is_stateful) and not step.node.is_net_output


def _compact(model: Model, steps: Sequence[Step]) -> list[Step]:
    """The steps with each write as early as it can be, and what only prepares a state for use as late.

    No cut may part the uses of a written variable, and a graph may read all its states first and write them last.
    """
    times: dict[Step, int] = {}
    earlier: dict[Step, list[Step]] = {}
    users: dict[Value, list[Step]] = defaultdict(list)
    preparing: set[Step] = set()
    for k, step in enumerate(steps):
        earlier[step] = [model.step_of[node] for node in step.node.predecessors() if model.step_of.get(node) in times]
        if preparing.issuperset(earlier[step]) and not (step.matrices or step.written or step.node.subgraphs):
            preparing.add(step)
        for x in model.state.keys() & _reads(model, step):
            earlier[step] += users[x][-1:]
            users[x].append(step)
        times[step] = max(map(times.__getitem__, earlier[step]), default=k) if step.written else k
    needed: dict[Step, int] = {}
    for step in reversed(steps):
        if step in preparing:
            times[step] = needed.get(step, times[step])
        for before in earlier[step]:
            needed[before] = min(needed.get(before, len(steps)), times[step])
    return sorted(steps, key=times.__getitem__)


def _reads(model: Model, step: Step) -> list[Value]:
    """The weights and the variables that a step depends on directly."""
    inner = [x for graph in step.node.subgraphs for x in graph.all_nodes() if x.is_variable]
    found = [model.variables.setdefault(x.name, x.outputs[0]) for x in inner]
    for x in filter(None, step.operands):
        found += [x] if x.node.is_start else [model.state[x]] if x in model.state else model.weights_in.get(x, ())
    return [x for x in found if not x.node.is_input]


def _cuts(model: Model, steps: Sequence[Step], count: int, name: str) -> list[int]:
    """The positions in `steps` at which the stages after the first begin."""
    crossing = np.zeros(len(steps) + 1, np.int64)
    barred = np.zeros(len(steps) + 1, bool)
    position = {step: k for k, step in enumerate(steps)}
    first_use: dict[Value, int] = {}
    for k, step in enumerate(steps):
        for y in step.node.outputs:
            crossing[k + 1 : max((position.get(x, k) for x, _ in model.uses.get(y, ())), default=k) + 1] += 1
        for x in _reads(model, step):
            if x in model.state or x in model.locked:
                barred[first_use.get(x, k) + 1 : k + 1] = True
                first_use[x] = k
    loads = [sum(byte_count(weight.type) for weight, _ in step.matrices) for step in steps]
    before = np.cumsum([0, *(loads if any(loads) else [1] * len(steps))])
    # Of the places between two matrices, the first with the fewest tensors across it.
    best: dict[int, int] = {}
    for k in range(1, len(steps)):
        if not barred[k] and 0 < (load := int(before[k])) < before[-1]:
            best[load] = min(best.get(load, k), k, key=lambda place: int(crossing[place]))
    if len(best) < count - 1:
        raise ShardingError(
            f'graph "{name}" can be cut into at most {len(best) + 1} stages that each hold a weight, not {count}; use '
            f"pipeline={'1' if not best else f'1 to {len(best) + 1}'}"
        )
    widths = sorted(Counter(int(crossing[k]) for k in best.values()))
    tiers = ([k for k in best.values() if crossing[k] <= width] for width in (*widths[:2], widths[-1]))
    options = [_balanced(tier, before, count) for tier in tiers if len(tier) >= count - 1]
    least = min(load for load, _ in options[:2])
    return next(cuts for load, cuts in options if load <= least * _TOLERANCE)


def _balanced(places: Sequence[int], before: np.ndarray, count: int) -> tuple[float, list[int]]:
    """The largest stage's load and the cuts, for the least sum of squares of the loads."""
    ends = np.array([0, *places[:: max(1, len(places) // max(_MOST_CUTS, count))], len(before) - 1])
    loads = (before[ends][None, :] - before[ends][:, None]) / before[-1]
    squares = np.where(loads > 0, loads**2, np.inf)
    total, choices = squares[0], []
    for _ in range(count - 1):
        choices.append((joined := total[:, None] + squares).argmin(0))
        total = joined.min(0)
    path = [len(ends) - 1]
    for choice in reversed(choices):
        path.insert(0, int(choice[path[0]]))
    return max(loads[a, b] for a, b in itertools.pairwise([0, *path])), [int(ends[k]) for k in path[:-1]]


class _Hop(NamedTuple):
    """A tensor's way from one stage to the next."""

    x: Value
    sender: int
    tag: int


class _Cutting:
    """What each stage of a graph runs and passes on. It is worked out once, so a stage costs only its own nodes."""

    def __init__(self, whole: Graph) -> None:
        self.stages: dict[Node, int] = {}
        """The stage of each node that has one. The others are copied to every stage that needs them."""
        self.hops: dict[Node, list[_Hop]] = {}
        """The transfers that come just before a node."""
        self._positions = {node: k for k, node in enumerate(whole.ordered())}
        self._involved: dict[int, set[Node]] = defaultdict(set)
        self._everywhere = [*whole.inputs, *(whole.net_output.predecessors() if whole.net_output else whole.nodes)]
        reach: dict[Value, int] = {}
        tags = itertools.count()
        for node in (node for node in self._positions if not node.is_net_output):
            earlier = [self.stages[before] for before in node.predecessors() if before in self.stages]
            if STAGE in node.attrs or earlier or (not node.is_start and op_for(node).has_effect):
                stage = self.stages[node] = max([node.attrs.get(STAGE, 0), *earlier])
                self._involved[stage].add(node)
                for x in (x for x in node.inputs if x is not None and x.node in self.stages):
                    for sender in range(reach.get(x, self.stages[x.node]), stage):
                        reach[x] = sender + 1
                        self.hops.setdefault(node, []).append(_Hop(x, sender, next(tags)))
                        self._involved[sender].add(node)
            elif not node.is_start and op_for(node).aliases:
                self._everywhere.append(node)

    def nodes(self, stage: int) -> list[Node]:
        """In running order: the stage's nodes, those without a stage that it needs, and those that it sends for."""
        found = set(self._involved[stage])
        pending = [*self._everywhere, *(x for node in found if self.stages[node] == stage for x in node.predecessors())]
        for node in pending:
            if node not in found and node not in self.stages:
                found.add(node)
                pending += node.predecessors()
        return sorted(found, key=self._positions.__getitem__)


_cuttings: WeakKeyDictionary[Graph, _Cutting] = WeakKeyDictionary()


class StageBuilder:
    """Takes one stage out of a rank's graph of all stages.

    All stages walk that graph in the same order, so their transfers pair up. A tensor passes from each stage to the
    next. HcomReceive needs fixed sizes, so where they vary it is broadcast in `links[k]`, the group of stages k
    and k + 1.
    """

    def __init__(self, whole: Graph, stage: int, count: int, group: str, links: Sequence[str]) -> None:
        self.whole, self.stage, self.count, self.group, self.links = whole, stage, count, group, links
        self.editor = RankEditor(whole, f"stage{stage}")
        if whole not in _cuttings:
            _cuttings[whole] = _Cutting(whole)
        self._cutting = _cuttings[whole]
        self._stages = self._cutting.stages
        self._own: dict[Value, Value] = {}
        self._twins: dict[Node, Node] = {}
        self._transfers: list[Node] = []

    def graph(self) -> Graph:
        editor, end = self.editor, self.whole.net_output
        for node in self._cutting.nodes(self.stage):
            editor.source, editor.scope = node.source, node.scope
            for x, sender, tag in self._cutting.hops.get(node, ()):
                if self.stage == sender:
                    self._pass(self._own[x], x, sender, tag)
                elif self.stage == sender + 1:
                    self._own[x] = self._pass(None, x, sender, tag)
            if self._stages.get(node, self.stage) == self.stage:
                self._copy(node)
        if end is not None:
            outputs = {x: self._published(x) for x in dict.fromkeys(self.whole.outputs)}
            editor.set_outputs([outputs[x] for x in self.whole.outputs])
            for before in (*filter(None, map(self._twins.get, end.control_inputs)), *self._transfers[-1:]):
                editor.run_after(editor.graph.nodes[-1], before)
        editor.remove_dead()
        for node in [
            x for x in editor.graph.nodes if x.is_variable and not (editor.uses(x.outputs[0]) or editor.uses(x))
        ]:
            editor.remove(node)
        return editor.graph

    def _copy(self, node: Node) -> None:
        twin = self._twins[node] = node.copy()
        twin.inputs, twin.control_inputs = [x and self._own[x] for x in node.inputs], ()
        twin.attrs.pop(STAGE, None)
        if not node.is_start:
            keep_formats(twin, node)
        self.editor.insert(twin)
        for before in filter(None, map(self._twins.get, node.control_inputs)):
            self.editor.run_after(twin, before)
        self._own.update(zip(node.outputs, twin.outputs, strict=True))
        if node.is_input:
            self.editor.sizer.notice(twin.outputs[0])

    def _pass(self, own: Value | None, x: Value, sender: int, tag: int) -> Value:
        """Send `own` to the next stage, or with None receive it."""
        if not x.type.static or 0 in x.type.shape:
            return self._broadcast(own, x, self.links[sender], 0, "passes to the next stage")
        route = {"group": self.group, "sr_tag": tag}
        if own is not None:
            self._transfer("passes to the next stage", "HcomSend", self._movable(own), dest_rank=sender + 1, **route)
            return own
        shape, dtype = list(x.type.shape), _movable(x.type.dtype)
        node = self._transfer(
            "comes from the stage before", "HcomReceive", src_rank=sender, shape=shape, dtype=dtype, **route
        )
        return self._restored(node.outputs[0], x.type)

    def _published(self, x: Value) -> Value:
        if (stage := self._stages.get(x.node)) is None:
            return self._own[x]
        self.editor.source, self.editor.scope = x.node.source, x.node.scope
        return self._broadcast(self._own[x] if stage == self.stage else None, x, self.group, stage, "an output")

    def _broadcast(self, own: Value | None, x: Value, group: str, root: int, reason: str) -> Value:
        editor, shape, route = self.editor, x.type.shape, {"group": group, "root_rank": root}
        if not (x.type.ranked and x.type.typed):
            raise ShardingError(f"the result of {x.node.label} would pass between stages, but its type is {x.type}")
        if all(map(sizes.is_expressed, shape)):
            dims = editor.sizer.vector(shape)
        else:
            dims = (
                editor.call("Shape", own, dtype=int(DataType.DT_INT64))
                if own
                else editor.sizer.vector([0] * len(shape))
            )
            dims = self._transfer("the shape of what follows", "HcomBroadcast", [dims], **route).outputs[0]
        given = self._movable(own) if own else editor.call("Fill", dims, np.zeros((), to_numpy(_movable(x.type.dtype))))
        return self._restored(self._transfer(reason, "HcomBroadcast", [given], **route).outputs[0], x.type)

    def _transfer(self, reason: str, op_type: str, *inputs: object, **attrs: object) -> Node:
        """Control edges keep the order on a board too, and keep a send from being pruned."""
        node = self.editor.node(op_type, *inputs, **attrs, **{REASON: reason})
        for before in self._transfers[-1:]:
            self.editor.run_after(node, before)
        self._transfers.append(node)
        return node

    def _movable(self, x: Value) -> Value:
        return (
            self._restored(x, TensorType(_movable(x.type.dtype), x.type.shape))
            if x.type.dtype is DataType.DT_BOOL
            else x
        )

    def _restored(self, x: Value, like: TensorType) -> Value:
        if x.type.dtype is not like.dtype:
            x = self.editor.call("Cast", x, dst_type=int(like.dtype))
        return typed(x, like.shape)


def _movable(dtype: DataType) -> DataType:
    return DataType.DT_INT8 if dtype is DataType.DT_BOOL else dtype
