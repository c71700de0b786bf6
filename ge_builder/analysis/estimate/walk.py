"""One rank's graph as a list of steps with their costs, and the memory that its values occupy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ge_builder.analysis.cross_rank.sites import known_branch
from ge_builder.analysis.estimate.costs import UNKNOWN_SIZE, Cost, Costs, Types, bytes_of, group_of, is_known
from ge_builder.analysis.estimate.sizing import Sizing
from ge_builder.analysis.lockstep import live_nodes
from ge_builder.analysis.state import passed_operands
from ge_builder.error import GeError, OperatorError
from ge_builder.ir import DataType, Graph, Node, TensorType, Value
from ge_builder.ir.graph import input_index
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.indexing.work import CacheUse, Load, Routed
from ge_builder.ops.inference.infer import explained, infer_call
from ge_builder.ops.registry import op_for, operators

_INDEX = (DataType.DT_INT32, DataType.DT_INT64)
_MOST_ARGUMENTS = 16
"""An integer constant of no more elements, such as a shape or an axis, is a kernel's argument and no weight."""


@dataclass(slots=True, eq=False)
class Block:
    """The memory of a value and its views."""

    size: int
    node: Node | None = None
    """The constant, variable or RefData input, for memory that outlives the step."""
    first: int = 0
    last: int = 0
    """The steps between which an activation lives."""
    arrives: int = -1
    """The step whose communication fills it."""
    is_read: bool = False
    is_written: bool = False
    is_assigned: bool = False
    cache: CacheUse | None = None


class Held(NamedTuple):
    """What the walk knows of a value."""

    type: TensorType
    block: Block | None
    is_constant: bool = False
    routed: Routed | None = None


class Step(NamedTuple):
    node: Node
    cost: Cost
    stored: float
    """The bytes that it moves of weights, caches and other variables."""
    transient: float
    """The bytes that it moves of activations."""
    needs: Sequence[int]
    """The earlier steps whose communication it waits for."""
    is_folded: bool = False
    """Whether all its operands are constants, so that GE computes it while it compiles."""


@dataclass
class Plan:
    """A graph in running order without its dead nodes, with what is needed of each node again and again."""

    graph: Graph
    nodes: list[tuple[Node, Hashable, str]] = field(default_factory=list)
    """Each node, a key for its operator and attributes, and its group."""
    inner: dict[Graph, Plan] = field(default_factory=dict)
    groups: dict[str, None] = field(default_factory=dict)
    """The groups that it uses, also in its subgraphs."""

    def __post_init__(self) -> None:
        kinds = operators()
        for node in live_nodes(self.graph):
            if node.is_start:
                self.nodes.append((node, None, ""))
            elif not node.is_structural:
                kind = kinds.get(node.proto.name)
                group = group_of(op_for(node)) if kind is not None and issubclass(kind, Collective) else ""
                declared = (
                    repr([x.declared for x in node.outputs]) if kind is None or node.proto is not kind.proto else ""
                )
                key = id(node.proto), repr(node.attrs), tuple(node.input_counts), len(node.outputs), declared
                self.nodes.append((node, key, group))
                if group:
                    self.groups[group] = None
                for graph in node.subgraphs:
                    self.inner[graph] = Plan(graph)
                    self.groups |= self.inner[graph].groups


class Walk:
    """The steps and the memory of one graph, for one choice of sizes."""

    def __init__(
        self,
        plan: Plan,
        costs: Costs,
        sizing: Sizing,
        group_sizes: Mapping[str, int],
        imbalance: float,
        arriving: Sequence[float] = (),
    ) -> None:
        """`arriving` has the rows that reach this rank for each of `offered`; by default as many as it offers."""
        self._arriving = iter(arriving)
        self.offered: list[tuple[str, float]] = []
        """For each exchange of the experts' counts, its group and the rows that this rank sends out."""
        self.plan, self.sizing = plan, sizing
        self._costs, self._group_sizes, self._imbalance = costs, group_sizes, imbalance
        self.steps: list[Step] = []
        self.stored: list[Block] = []
        self.left_out: list[tuple[Node, str]] = []
        self._activations: list[Block] = []
        self._variables: dict[str, Block] = {}
        fed = {node: self._fed(node, x) for node, x in sizing.inputs.items()}
        for held in (*fed.values(), *self._walk(plan, fed)):  # the caller holds the inputs and the outputs
            if held.block is not None:
                held.block.last = len(self.steps)
        changes = [0] * (len(self.steps) + 2)
        for block in self._activations:
            changes[block.first] += block.size
            changes[block.last + 1] -= block.size
        self.live = list(itertools.accumulate(changes[:-1]))
        """The bytes of activations during each step, and after the last."""
        self.peak = max(self.live)

    def _activation(self, x: TensorType) -> Block:
        self._activations.append(block := Block(bytes_of(x), None, len(self.steps), len(self.steps)))
        return block

    def _fed(self, node: Node, x: TensorType) -> Held:
        x = self._costs.interned(x)
        if not (is_known(x) or node.is_written_input):
            self.left_out.append((node, UNKNOWN_SIZE))
        return Held(x, self._stored(node, x) if node.is_written_input else self._activation(x))

    def _start(self, node: Node) -> Held:
        x = self._costs.interned(node.outputs[0].type)
        is_argument = node.is_constant and x.rank <= 2 and 0 <= x.size <= _MOST_ARGUMENTS and x.dtype in _INDEX
        return Held(x, None if is_argument else self._stored(node, x), node.is_constant)

    def _stored(self, node: Node, x: TensorType) -> Block:
        if node.is_variable and node.name in self._variables:
            return self._variables[node.name]
        self.stored.append(block := Block(bytes_of(x), node))
        if node.is_variable:
            self._variables[node.name] = block
        if not is_known(x):
            self.left_out.append((node, UNKNOWN_SIZE))
        return block

    def _walk(self, plan: Plan, fed: Mapping[Node, Held]) -> list[Held]:
        held: dict[Value, Held] = {}
        for node, key, group in plan.nodes:
            if key is None:
                held[node.outputs[0]] = fed.get(node) or self._start(node)
                continue
            operands = [value and held[value] for value in node.inputs]
            if node.subgraphs and not isinstance(op_for(node), Foreign):
                results = self._enter(plan, node, operands, [held[value] for value in passed_operands(node)])
            else:
                results = self._step(node, key, self._group_sizes.get(group, 1), operands, plan.graph)
            held.update(zip(node.outputs, results, strict=False))
        return [held[value] for value in plan.graph.results()]

    def _enter(self, plan: Plan, node: Node, operands: Sequence[Held | None], passed: Sequence[Held]) -> list[Held]:
        """A loop makes one pass. Of open branches, all count for memory and the one of least work for the rest."""

        def call(graph: Graph) -> list[Held]:
            fed = {x: passed[input_index(x)] for x in graph.inputs if 0 <= input_index(x) < len(passed)}
            return self._walk(plan.inner[graph], fed)

        if node.is_loop:
            self.sizing.assumed[f"{node.label} makes one pass."] = None
            return [call(graph) for graph in node.subgraphs][-1]
        if (taken := known_branch(node)) is not None or len(node.subgraphs) == 1:
            return call(node.subgraphs[taken or 0])
        self.sizing.assumed[f"{node.label} takes its branch of least work."] = None
        branches = []
        for graph in node.subgraphs:
            first, results = len(self.steps), call(graph)
            branches.append((range(first, len(self.steps)), results))
        least = min(branches, key=lambda branch: sum(_amount(self.steps[index]) for index in branch[0]))
        for index in (index for branch in branches if branch is not least for index in branch[0]):
            self.steps[index] = Step(self.steps[index].node, Cost(), 0, 0, ())
        return least[1]

    def _results(self, node: Node, key: Hashable, ranks: int, types: Types, graph: Graph) -> Sequence[TensorType]:
        costs = self._costs
        if (results := costs.results.get(key)) is None:
            try:
                found = infer_call(op_for(node), types)
            except GeError as error:
                is_resized = any(x and not x.type.static for x in node.inputs) and all(map(is_known, types))
                if isinstance(error, OperatorError) and is_resized and not (graph.cannot_run or self.sizing.assumed):
                    raise explained(error, node, types) from None
                return [self._settled(node, types, slot, x.type.bare(), ranks) for slot, x in enumerate(node.outputs)]
            results = costs.results[key] = [costs.interned(y) for y in found]
        if all(map(is_known, results)):
            return results
        return [y if is_known(y) else self._settled(node, types, slot, y, ranks) for slot, y in enumerate(results)]

    def _settled(self, node: Node, types: Types, slot: int, y: TensorType, ranks: int) -> TensorType:
        return self._costs.interned(self.sizing.settled(node, types, slot, y, ranks))

    def _step(self, node: Node, key: Hashable, ranks: int, operands: Sequence[Held | None], graph: Graph) -> list[Held]:
        types = [x and x.type for x in operands]
        present = [x for x in operands if x is not None]
        called = node
        if ranks > 1 and "rank_size" in node.proto.attr and not node.attrs.get("rank_size"):
            called = node.copy()
            called.attrs["rank_size"] = ranks
        key = key, ranks, *map(id, types)
        if ranks > 1 and (rows := _received_rows(node, operands)) is not None:
            results: Sequence[TensorType] = [self._costs.interned(rows)]
        else:
            results = self._results(called, key, ranks, types, graph)
        routed = max((x.routed for x in present if x.routed is not None), default=None)
        key = key, self.sizing.context, routed, *map(id, results)
        if (cost := self._costs.known.get(key)) is None:
            load = Load(self.sizing.context, routed, self._imbalance)
            cost = self._costs.known[key] = self._costs.of(called, types, results, load, ranks)
        if cost.left_out:
            self.left_out.append((node, cost.left_out))
        routed = cost.routes or (routed and _passed_on(routed, node, present[0], results))
        if routed and present[0].routed and cost.calls and cost.calls[0].method.startswith("all_to_all"):
            self.offered.append((cost.calls[0].group, routed.rows))
            routed = routed._replace(rows=next(self._arriving, routed.rows))
        is_constant = bool(present) and not cost.calls and all(x.is_constant for x in present)
        source = present[0].block if present else None
        if cost.rearranges and source is not None and source.node is not None and not source.is_written:
            blocks: Sequence[Block | None] = [source]  # a kernel takes a weight in either order
        elif cost.is_view:
            blocks = [x.block for x in present]
        else:
            blocks = self._run(node, cost, operands, results, is_constant)
        return [
            Held(y, block, is_constant, routed if y.dtype in _INDEX else None)
            for y, block in zip(results, blocks, strict=False)
        ]

    def _run(
        self, node: Node, cost: Cost, operands: Sequence[Held | None], results: Sequence[TensorType], is_folded: bool
    ) -> list[Block | None]:
        if not (cost.reads or cost.writes or cost.left_out):
            return [None] * len(results)
        now, moved, needs = len(self.steps), [0.0, 0.0], []
        for slot, (x, size) in enumerate(itertools.zip_longest(operands, cost.reads, fillvalue=None)):
            if x is not None and (block := x.block) is not None:
                block.last = now
                block.is_read |= not (slot == 0 and node.is_assignment)
                moved[block.node is None] += size or 0
                if block.arrives >= 0:
                    needs.append(block.arrives)
                if slot in cost.cache_slots:
                    block.cache = block.cache or cost.cache
        blocks: list[Block | None] = []
        for slot, y in enumerate(results):
            target = operands[cost.aliases[slot]] if slot in cost.aliases else None
            if target is None or (block := target.block) is None or target.is_constant:
                block = self._activation(y)
                block.arrives = now if cost.calls else -1
            elif node.is_assignment:
                block.is_assigned, block.size = True, max(block.size, bytes_of(y))
            else:
                block.is_written = True
            moved[block.node is None] += cost.writes[slot] if cost.writes else 0
            blocks.append(block)
        self.steps.append(Step(node, cost, moved[0], moved[1], needs, is_folded))
        return blocks


def _amount(step: Step) -> float:
    return step.cost.matmul_flops + step.cost.other_ops + step.stored + step.transient


def _received_rows(node: Node, operands: Sequence[Held | None]) -> TensorType | None:
    """The result of an all-to-all of rows whose counts come from routing."""
    named = {port.name: x for (port, _), x in zip(node.input_ports(), operands, strict=False)}
    x, counts = named.get("send_data"), named.get("recv_counts")
    if x is None or counts is None or counts.routed is None or not (x.type.static and x.type.rank > 1):
        return None
    return TensorType(x.type.dtype, (math.ceil(counts.routed.rows) * math.prod(x.type.shape[1:]),))


def _passed_on(routed: Routed, node: Node, first: Held, results: Sequence[TensorType]) -> Routed:
    """A slice of the experts' counts describes only their part of the rows."""
    x, kind = first.type, operators().get(node.op_type)
    is_cut = kind is not None and kind.reads_part_of and not issubclass(kind, Collective) and first.routed is not None
    if is_cut and x.size > 0 and len(results) == 1 and 0 <= results[0].size < x.size:
        return routed._replace(rows=routed.rows * results[0].size / x.size)
    return routed
