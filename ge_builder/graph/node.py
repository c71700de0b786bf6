"""`Node`: inspect and edit one node of a built graph."""

from __future__ import annotations

from typing import Any, Self

from ge_builder import ir
from ge_builder.error import GeError
from ge_builder.graph._arguments import NotCopyable, expect, expect_int
from ge_builder.graph._attributes import read_value, stored_value
from ge_builder.graph.tensor_desc import TensorDesc
from ge_builder.graph.types import DataType, Format
from ge_builder.ops.inference.infer import ensure_inferred

__all__ = ["Node"]


class Node(NotCopyable):
    """A view of one node, from a `Graph`'s queries. Two views of one node are equal."""

    _node: ir.Node
    _graph: ir.Graph
    _root: ir.Graph

    def __init__(self) -> None:
        raise GeError("a Node can't be made directly; get one from a Graph, as with find_node_by_name")

    @classmethod
    def _view(cls, node: ir.Node, graph: ir.Graph, root: ir.Graph) -> Self:
        self = cls.__new__(cls)
        self._node, self._graph, self._root = node, graph, root
        return self

    def _sibling(self, node: ir.Node) -> Node:
        return Node._view(node, self._graph, self._root)

    def _edited(self) -> None:
        self._node.vetted = False
        self._graph.inferred = self._root.inferred = False

    def _slot(self, index: int) -> int:
        return self._port(index, len(self._node.inputs), "input")

    def _output(self, index: int) -> ir.Value:
        return self._node.outputs[self._port(index, len(self._node.outputs), "output")]

    def _port(self, index: int, count: int, side: str) -> int:
        if not 0 <= expect_int(f"the {side}'s index", index) < count:
            raise GeError(f"{self._node.label} has {count} {side}s, so none of index {index}")
        return int(index)

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def type(self) -> str:
        return self._node.op_type

    @property
    def scope(self) -> str:
        """The `name_scope` that the node was made in, or an empty string."""
        return self._node.scope

    @property
    def source(self) -> str:
        """Where the node was made, such as "model.py:17"; empty if its file did not record that."""
        return str(self._node.source or "")

    def get_attr(self, key: str) -> Any:
        return read_value(self._node.attrs, key, self._node.label)

    def set_attr(self, key: str, value: Any) -> None:
        self._node.attrs[key] = stored_value(key, value)
        self._edited()

    def has_attr(self, attr_name: str) -> bool:
        return expect("attr_name", attr_name, str) in self._node.attrs

    def get_input_attr(self, attr_name: str, input_index: int) -> Any:
        desc = (self._node.input_descs or {}).get(self._slot(input_index))
        return read_value(desc.attrs if desc else {}, attr_name, f"input {input_index} of {self._node.label}")

    def set_input_attr(self, attr_name: str, input_index: int, value: Any) -> None:
        self._node.declare_input(self._slot(input_index)).attrs[attr_name] = stored_value(attr_name, value)

    def get_output_attr(self, attr_name: str, output_index: int) -> Any:
        desc = self._output(output_index).desc
        return read_value(desc.attrs if desc else {}, attr_name, f"output {output_index} of {self._node.label}")

    def set_output_attr(self, attr_name: str, output_index: int, value: Any) -> None:
        self._output(output_index).declare().attrs[attr_name] = stored_value(attr_name, value)

    def get_inputs_size(self) -> int:
        """Optional inputs that are not connected don't count, though they keep their index."""
        return len(self._node.inputs) - len(self._absent_slots())

    def _absent_slots(self) -> list[int]:
        slots = enumerate(zip(self._node.input_ports(), self._node.inputs, strict=False))
        return [slot for slot, ((port, _), value) in slots if value is None and port.kind is ir.Kind.OPTIONAL]

    def get_outputs_size(self) -> int:
        return len(self._node.outputs)

    def get_in_control_nodes(self) -> list[Node]:
        return [self._sibling(node) for node in self._node.control_inputs]

    def get_out_control_nodes(self) -> list[Node]:
        return [self._sibling(node) for node, _ in self._readers(self._node)]

    def get_in_data_nodes_and_port_indexes(self, in_index: int) -> tuple[Node, int]:
        value = self._node.inputs[self._slot(in_index)]
        if value is None:
            raise GeError(f"input {in_index} of {self._node.label} is not connected")
        return self._sibling(value.node), value.index

    def get_out_data_nodes_and_port_indexes(self, out_index: int) -> list[tuple[Node, int]]:
        return [(self._sibling(node), slot) for node, slot in self._readers(self._output(out_index))]

    def _readers(self, of: ir.Value | ir.Node) -> list[tuple[ir.Node, int]]:
        """In the graph's order, whatever the order of the edits that made the edges."""
        readers, editor = self._graph.consumers(of), self._graph.editor
        return readers if editor is None else sorted(readers, key=lambda use: (editor.position(use[0]), use[1]))

    def get_input_desc(self, index: int) -> TensorDesc:
        """A copy of what was declared for the input, filled in with the inferred type."""
        slot = self._slot(index)
        desc = (self._node.input_descs or {}).get(slot)
        if desc is None and slot in self._absent_slots():
            return TensorDesc(None, Format.FORMAT_RESERVED, DataType.DT_UNDEFINED)
        value = self._node.outputs[0] if self._node.is_input else self._node.inputs[slot]
        ensure_inferred(self._root)
        declared = ir.UNKNOWN if desc is None else desc.type
        return TensorDesc._describing(
            desc or (value.desc if value else None), declared.filled_from(value.type if value else ir.UNKNOWN)
        )

    def get_output_desc(self, index: int) -> TensorDesc:
        """A copy of what was declared for the output, filled in with the inferred type."""
        value = self._output(index)
        ensure_inferred(self._root)
        return TensorDesc._describing(value.desc, value.declared.filled_from(value.type))

    def _declaration(self, tensor_desc: TensorDesc) -> ir.Desc:
        return expect("tensor_desc", tensor_desc, TensorDesc)._declaration()

    def update_input_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        declaration, slot = self._declaration(tensor_desc), self._slot(index)
        self._node.input_descs = {**(self._node.input_descs or {}), slot: declaration}

    def update_output_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        self._output(index).desc = self._declaration(tensor_desc)
        self._edited()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and other._node is self._node

    def __hash__(self) -> int:
        return hash(self._node)

    def __repr__(self) -> str:
        return f"<Node {self.type} {self._node.label}>"
