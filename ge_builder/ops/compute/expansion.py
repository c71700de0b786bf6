"""The nodes that an operator's `expand` hook makes in its own place."""

from __future__ import annotations

from typing import Any

from ge_builder.ir import Node, TensorType, Value
from ge_builder.ops.base import EXPANDED_FROM
from ge_builder.ops.inference.infer import infer_call, input_types
from ge_builder.ops.registry import op_for, prototype


class Expansion:
    def __init__(self, whole: Node) -> None:
        self.nodes: list[Node] = []
        self._whole = whole

    def call(self, op_type: str, *inputs: Value | None, **attrs: Any) -> Value:
        """Add an operator that has one output, and infer its type."""
        whole, proto = self._whole, prototype(op_type)
        slots = [*inputs, *[None] * (len(proto.inputs) - len(inputs))]
        attrs[EXPANDED_FROM] = whole.op_type
        node = Node(f"{whole.name}_{op_type}_{len(self.nodes)}", proto, slots, attrs, 1, whole.source, whole.scope)
        node.control_inputs, node.vetted = whole.control_inputs, True
        (node.outputs[0].type,) = infer_call(op_for(node), input_types(node))
        self.nodes.append(node)
        return node.outputs[0]

    def stand_in(self, x: TensorType | None) -> Value | None:
        """An operand of which there is only a type."""
        if x is None:
            return None
        value = Value(self._whole, 0)
        value.type = x
        return value

    def hand_over(self, output: Value, result: Value) -> None:
        """Make the whole's `output`, which its consumers hold, come from the part that made `result`."""
        output.node, output.index = result.node, result.index
        result.node.outputs[result.index] = output
        for node in self.nodes:
            node.inputs = [output if value is result else value for value in node.inputs]
