"""A view of a node whose graph is still being built."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from ge_builder import ir
from ge_builder.graph.node import Node
from ge_builder.graph.tensor_desc import TensorDesc

if TYPE_CHECKING:
    from ge_builder.es._draft import Draft


class DraftNode(Node):
    """On an operator, a TensorDesc's default type, a float32 scalar, is taken for "not declared", as GE takes it."""

    _draft: Draft

    @classmethod
    def _in(cls, draft: Draft, node: ir.Node) -> Self:
        self = cls._view(node, draft.graph, draft.graph)
        self._draft = draft
        return self

    def _declaration(self, tensor_desc: TensorDesc) -> ir.Desc:
        desc = super()._declaration(tensor_desc)
        if not (desc.shape or self._node.is_start):
            desc.shape, desc.origin_shape = ir.UNKNOWN_RANK, None
            desc.dtype = ir.DataType.DT_UNDEFINED if desc.dtype is ir.DataType.DT_FLOAT else desc.dtype
        return desc

    def update_output_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        value = self._output(index)
        value.desc = self._declaration(tensor_desc)
        if self._draft.built:
            self._edited()
        else:
            self._draft.redeclared(value)
