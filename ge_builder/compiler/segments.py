"""Gather consecutive pure nodes into one ONNX model."""

from __future__ import annotations

from collections.abc import Callable

from ge_builder.compiler.plan import Segment
from ge_builder.ir import Value
from ge_builder.ops.base import Op
from ge_builder.ops.lowering.emitter import ONNX_DTYPES, Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.nodes import Lowering

_MOST_NODES = 400  # ONNX Runtime's time to create a session grows faster than the model
_MOST_INLINE_BYTES = 256  # larger constants are fed: as initializers they would be held several times
_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Identity", "Flatten"}


class SegmentBuilder:
    def __init__(self) -> None:
        self.onnx = Emitter()
        self.ops: list[Op] = []
        self._lowering = Lowering(self.onnx, self._bring_in)
        self._inputs: dict[str, Value] = {}

    @property
    def full(self) -> bool:
        return len(self.onnx.graph.node) >= _MOST_NODES

    def add(self, op: Op) -> bool:
        """Lower the call into this segment, and say whether that was possible."""
        try:
            self._lowering.add(op)
        except NoOnnxForm:
            return False
        self.ops.append(op)
        return True

    def _bring_in(self, value: Value) -> Operand:
        x = value.type
        if x.value is not None and x.value.nbytes <= _MOST_INLINE_BYTES:
            return self.onnx.constant(x.value)
        name = self.onnx.fresh_name()
        self._inputs[name] = value
        # No shapes are declared, so equal layers share one model and one session.
        self.onnx.graph.input.add(name=name).type.tensor_type.elem_type = ONNX_DTYPES[x.dtype]
        return Operand(self.onnx, name, x.dtype)

    def finish(self, is_needed: Callable[[Value], bool], slot_of: Callable[[Value], int]) -> Segment | None:
        """The finished segment, or None if no later node needs one of its results."""
        graph = self.onnx.graph
        unclaimed = {name for node in graph.node for name in node.output}
        outputs: dict[str, Value] = {}
        for value in (value for op in self.ops for value in op.node.outputs if is_needed(value)):
            operand = self._lowering.stored(value)
            if operand.name not in unclaimed:
                operand = self.onnx.Identity(operand)
            unclaimed.discard(operand.name)
            outputs[operand.name] = value
            graph.output.add(name=operand.name).type.tensor_type.elem_type = ONNX_DTYPES[operand.dtype]
        if not outputs:
            return None
        for guard in self.onnx.guards:
            graph.output.add(name=guard.name).type.tensor_type.elem_type = ONNX_DTYPES[guard.dtype]
        self.onnx.drop_unused()
        inputs = {entry.name: self._inputs[entry.name] for entry in graph.input}
        slots = {value: slot_of(value) for value in (*inputs.values(), *outputs.values())}
        reduced: set[str] = set()
        for node in reversed(graph.node):
            if any(word in node.op_type for word in ("Reduce", "Normalization", "Pool", "Softmax")) or (
                node.op_type in _VIEWS and node.output[0] in reduced
            ):
                reduced.add(node.input[0])
        model = self.onnx.model().SerializeToString()
        return Segment(model, self.ops, inputs, outputs, slots, [name for name in inputs if name in reduced])
