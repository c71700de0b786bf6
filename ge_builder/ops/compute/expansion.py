"""The nodes that an operator's `expand` or `decompose` hook makes in its own place."""

from __future__ import annotations

from ge_builder.ir import DataType, Node, TensorType, Value
from ge_builder.ir.dtypes import NARROW_FLOATS
from ge_builder.ops.base import EXPANDED_FROM
from ge_builder.ops.editing.nodes import NodeMaker
from ge_builder.ops.inference.infer import infer_call, input_types
from ge_builder.ops.registry import op_for


class Expansion(NodeMaker):
    """The parts of one node, in `nodes`, which belong to no graph. `NodeMaker.call` adds one."""

    def __init__(self, whole: Node) -> None:
        self.nodes: list[Node] = []
        self.source, self.scope = whole.source, whole.scope
        self._whole = whole

    def _name_for(self, op_type: str) -> str:
        return f"{self._whole.name}_{op_type}_{len(self.nodes)}"

    def _keep(self, node: Node) -> None:
        node.attrs[EXPANDED_FROM], node.vetted = self._whole.op_type, True
        for value, result in zip(node.outputs, infer_call(op_for(node), input_types(node)), strict=True):
            value.type = result
        self.nodes.append(node)

    def cast(self, x: Value, dtype: DataType) -> Value:
        return x if x.type.dtype is dtype else self.node("Cast", x, dst_type=int(dtype)).outputs[0]

    def widened(self, x: Value) -> Value:
        """`x` as a kernel gets it: in float32 if it is a narrower float."""
        return self.cast(x, DataType.DT_FLOAT) if x.type.dtype in NARROW_FLOATS else x

    def stand_in(self, x: TensorType | None) -> Value | None:
        """An operand of which there is only a type."""
        if x is None:
            return None
        value = Value(self._whole, 0)
        value.type = x
        return value
