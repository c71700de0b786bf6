"""A graph as an ONNX model that is only for Netron to draw.

It departs from the ge_onnx dump where that draws better: inputs and variables are boxes with their names, the outputs
stand in place of NetOutput, and a subgraph opens from the node that calls it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from onnx import helper

from ge_builder.formats.conventions import Opaque, members, storable, subgraph_roles
from ge_builder.formats.literals import encode
from ge_builder.formats.onnx_writer import ELEMENT_TYPES, opaque_text
from ge_builder.formats.readable import value_text
from ge_builder.ir import DataType, Graph, Node, TensorData, TensorType, Value


def drawing(root: Graph) -> bytes:
    members(root)
    return serialised(_graph(root, ""))


def serialised(graph: onnx.GraphProto) -> bytes:
    model = helper.make_model(graph, producer_name="ge_builder", opset_imports=[helper.make_opsetid("ge", 1)])
    content: bytes = model.SerializeToString()
    return content


def _graph(graph: Graph, prefix: str) -> onnx.GraphProto:
    """Netron joins edges of one name across graphs, so a subgraph's names have a `prefix`."""
    boxes = [node for node in graph.nodes if (node.is_input or node.is_variable) and len(node.outputs) == 1]
    names: dict[Value | Node, str] = {node: f"{prefix}{node.name}:-1" for node in graph.nodes}
    names |= {value: prefix + value.name for node in graph.nodes for value in node.outputs}
    for node in boxes:
        names[node] = names[node.outputs[0]] = prefix + node.name
    hidden = set(boxes)
    drawn = [node for node in graph.nodes if node not in hidden and (not node.is_net_output or node.control_inputs)]
    awaited = {before for node in drawn for before in node.control_inputs}
    result = onnx.GraphProto(name=graph.name)
    result.node.extend(_node(node, names, node in awaited) for node in drawn)
    result.input.extend(typed(names[node], node.outputs[0].type, f"{node.op_type} {node.label}") for node in boxes)
    result.output.extend(typed(names[value], value.type) for value in dict.fromkeys(graph.results()))
    result.value_info.extend(typed(names[value], value.type) for node in drawn for value in node.outputs)
    if graph.loose_subgraphs:  # GE's ge_onnx does not say who calls them
        callers = [twin for node, twin in zip(drawn, result.node, strict=True) if node.proto.subgraphs]
        host = callers[0] if len(callers) == 1 else result.node.add(op_type="subgraphs", domain="ge", name="subgraphs")
        host.attribute.extend(_subgraph(loose.name, loose) for loose in graph.loose_subgraphs)
    return result


def _node(node: Node, names: Mapping[Value | Node, str], awaited: bool) -> onnx.NodeProto:
    result = onnx.NodeProto(name=node.name, op_type=node.op_type, domain="ge")
    result.input.extend(names[source] for source in (*node.inputs, *node.control_inputs) if source is not None)
    result.output.extend([names[value] for value in node.outputs] + [names[node]] * awaited)
    result.attribute.extend(attribute(name, value) for name, value in shown_attrs(node))
    result.attribute.extend(map(_subgraph, subgraph_roles(node), node.subgraphs))
    return result


def shown_attrs(node: Node) -> Iterator[tuple[str, Any]]:
    yield from node.attrs.items()
    if node.source:
        yield "source", str(node.source)
    if node.scope:
        yield "scope", node.scope


def attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, TensorData):
        value = f"{value.type} {value_text(value) if value.present else '(not dumped)'}"
    elif isinstance(value, Opaque):
        value = opaque_text(value)
    elif isinstance(value, list | bool | DataType):
        value = value_text(value)
    return helper.make_attribute(name, _printable(value) if isinstance(value, str) else value)


def _printable(text: str) -> str:
    return encode(text).decode(errors="replace")


def _subgraph(name: str, graph: Graph) -> onnx.AttributeProto:
    return helper.make_attribute(name, _graph(graph, f"{graph.name}/"))


def typed(name: str, x: TensorType, description: str = "") -> onnx.ValueInfoProto:
    shape = [size if size >= 0 else "?" for size in storable(x.shape)] if x.ranked else None
    return helper.make_tensor_value_info(name, ELEMENT_TYPES.get(x.dtype, 0), shape, _printable(description))
