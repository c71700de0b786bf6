"""Turn an inferred, pruned graph into a `Plan`, in the order that its nodes run."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

from ge_builder.analysis.state import Buffer, State, aliased_slots, passed_operands
from ge_builder.compiler import plan
from ge_builder.compiler.launches.choice import form_of, has_kernel
from ge_builder.compiler.segments import SegmentBuilder
from ge_builder.formats.constants import constant_array
from ge_builder.ir import Array, Graph, Node, Value
from ge_builder.ir.graph import input_index
from ge_builder.ops.base import Op
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.inference.vet import require_runnable
from ge_builder.ops.registry import op_for


def schedule(graph: Graph, unwritten: Collection[str], node_by_node: bool, uses_kernels: bool = False) -> plan.Plan:
    """The graph's plan. `unwritten` names the variables with no value yet; `node_by_node` gives each node a step."""
    slots = _Slots(State(graph), graph.folder, unwritten, node_by_node, uses_kernels)
    feeds = [slots.of(node.outputs[0]) for node in graph.inputs]
    block = _Block(slots, graph, feeds)
    outputs = [slots.of(value) for value in graph.outputs]
    first = {slot: position for position, slot in reversed(list(enumerate(outputs)))}
    return plan.Plan(
        block.steps,
        slots.initial,
        feeds,
        {buffer.name: slot for buffer, slot in slots.buffers.items() if buffer.is_variable},
        frozenset(buffer.name for buffers in slots.state.writes.values() for buffer in buffers if buffer.is_variable),
        outputs,
        [slot not in block.fresh or first[slot] != position for position, slot in enumerate(outputs)],
    )


class _Slots:
    """The slot of each value, in a graph and its subgraphs. All aliases of a buffer share one slot."""

    def __init__(
        self, state: State, folder: str, unwritten: Collection[str], node_by_node: bool, uses_kernels: bool
    ) -> None:
        self.state, self.folder, self.unwritten, self.node_by_node = state, folder, unwritten, node_by_node
        self.uses_kernels = uses_kernels
        self.has_kernel: dict[Hashable, bool] = {}
        """By the form of a call."""
        self.initial: list[Array | None] = []
        self.values: dict[Value, int] = {}
        self.buffers: dict[Buffer, int] = {}

    def of(self, value: Value) -> int:
        buffer = self.state.buffer.get(value)
        slot = self.values.get(value) if buffer is None else self.buffers.get(buffer)
        if slot is None:
            slot = len(self.initial)
            self.initial.append(None)
            if buffer is None:
                self.values[value] = slot
            else:
                self.buffers[buffer] = slot
        return slot

    def move(self, sources: Sequence[Value], targets: Sequence[Value]) -> plan.Move:
        pairs = [(a, b) for a, b in zip(sources, targets, strict=False) if self.of(a) != self.of(b)]
        copied = [source in self.state.buffer for source, _ in pairs]
        return plan.Move([self.of(a) for a, _ in pairs], [self.of(b) for _, b in pairs], copied)


class _Block:
    """The steps of one graph or subgraph, whose inputs lie in the slots `passed`."""

    def __init__(self, slots: _Slots, graph: Graph, passed: Sequence[int]) -> None:
        self.steps: list[plan.Step] = []
        self.fresh: set[int] = set()
        """Slots whose array a step of this block makes, and nothing else holds."""
        self._slots = slots
        self._segment: SegmentBuilder | None = None
        self._checked: set[str] = set()
        self._last_step: dict[int, plan.Step] = {}
        order = sorted(graph.ordered(), key=lambda node: node.is_net_output)
        self._last_use = {value: position for position, node in enumerate(order) for value in node.inputs}
        for self._position, node in enumerate(order):
            if node.is_input:
                slots.values[node.outputs[0]] = passed[input_index(node)]
            else:
                self._add(node)
        self._close_segment()
        returned = {slots.of(value) for value in graph.outputs}
        for slot in self.fresh - returned:
            self._last_step[slot].frees.append(slot)

    def _add(self, node: Node) -> None:
        op = op_for(node)
        require_runnable(op, input_types(node))
        slots = self._slots
        if node.is_constant:
            slots.initial[slots.of(node.outputs[0])] = constant_array(node, slots.folder)
            return
        self._require_written(node)
        if node.is_structural:
            return
        if node.subgraphs:
            self._close_segment()
            self._add_control_flow(node)
        elif (form := self._compiled_form(op)) or op.aliases or op.communicate is not None or not self._lower(op):
            self._close_segment()
            self._add_call(op, form)

    def _compiled_form(self, op: Op) -> Hashable:
        """The form of a call that a compiled kernel computes; None for any other."""
        slots = self._slots
        if not slots.uses_kernels or any(op.node.outputs[k] not in slots.state.buffer for k in aliased_slots(op)):
            return None
        if (form := form_of(op)) and form not in slots.has_kernel:
            slots.has_kernel[form] = has_kernel(op)
        return form if slots.has_kernel.get(form) else None

    def _require_written(self, node: Node) -> None:
        # A subgraph checks for itself, since it may be the one that writes first.
        handed_on = len(passed_operands(node)) if node.subgraphs else 0
        for slot, value in enumerate(node.inputs):
            buffer = self._slots.state.buffer.get(value) if value else None
            if not (value and buffer and buffer.is_variable and buffer.name in self._slots.unwritten):
                continue
            if slot >= len(node.inputs) - handed_on and (
                not node.is_loop or node.outputs[slot] in self._slots.state.buffer
            ):
                continue
            if buffer.name not in self._checked and not (node.is_assignment and slot == 0):
                self._close_segment()
                self.steps.append(plan.RequireWritten(buffer.name, self._slots.of(value), node))
                self._checked.add(buffer.name)

    def _lower(self, op: Op) -> bool:
        if op.lower is None:
            return False
        if self._segment is not None and (self._segment.full or self._slots.node_by_node):
            self._close_segment()
        self._segment = self._segment or SegmentBuilder()
        return self._segment.add(op)

    def _close_segment(self) -> None:
        builder, self._segment = self._segment, None
        if builder is None:
            return
        segment = builder.finish(lambda value: self._last_use.get(value, -1) >= self._position, self._slots.of)
        if segment is not None:
            self._append(segment, list(segment.inputs.values()), list(segment.outputs.values()))

    def _add_call(self, op: Op, form: Hashable) -> None:
        node, slots = op.node, self._slots
        inputs = [None if value is None else slots.of(value) for value in node.inputs]
        outputs = [slots.of(value) for value in node.outputs]
        buffer = slots.state.buffer.get(node.outputs[0]) if node.is_assignment else None
        step: plan.Step
        if op.communicate is not None:
            step = plan.Communicate(op, inputs, outputs)
        elif form:
            is_static = all(value is None or value.type.static for value in (*node.inputs, *node.outputs))
            step = plan.Compiled(op, inputs, outputs, form, is_static)
        elif buffer is not None and buffer.is_variable:
            step = plan.Store(op, inputs, outputs, buffer.name)
            self._checked.add(buffer.name)
        else:
            copies = [slot for k, slot in aliased_slots(op).items() if node.outputs[k] not in slots.state.buffer]
            step = plan.Kernel(op, inputs, outputs, copies)
        self._append(step, node.inputs, [value for value in node.outputs if value not in slots.state.buffer])

    def _add_control_flow(self, node: Node) -> None:
        slots, operands = self._slots, passed_operands(node)
        step: plan.Step
        if node.is_loop:
            cond, body = node.subgraphs
            carried = [slots.of(value) for value in node.outputs]
            self.steps.append(slots.move(operands, node.outputs))
            test = _Block(slots, cond, carried).steps
            steps = [*_Block(slots, body, carried).steps, slots.move(body.outputs, node.outputs)]
            step = plan.Loop(node, test, slots.of(cond.outputs[0]), steps)
        else:
            # A value that is handed in keeps its slot; a buffer is found through `State`.
            passed = [slots.of(value) for value in operands]
            blocks = [
                [*_Block(slots, graph, passed).steps, slots.move(graph.outputs, node.outputs)]
                for graph in node.subgraphs
            ]
            selector = node.inputs[0] if len(node.inputs) > len(operands) else None
            step = plan.Branch(node, None if selector is None else slots.of(selector), blocks)
        self._append(step, node.inputs, ())

    def _append(self, step: plan.Step, reads: Sequence[Value | None], makes: Sequence[Value]) -> None:
        self.steps.append(step)
        self.fresh.update(map(self._slots.of, makes))
        for value in (*reads, *makes):
            if value is not None:
                self._last_step[self._slots.of(value)] = step
