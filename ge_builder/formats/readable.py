"""GE's readable dump: one line for each node. Nothing reads it back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ge_builder.formats.conventions import Opaque, ir_attr_names, subgraph_roles
from ge_builder.ir import Array, DataType, Graph, Node, TensorData, Value


def readable_text(root: Graph) -> Iterator[str]:
    yield from _graph_lines(root)
    for graph in root.subgraphs():
        yield "\n"
        yield from _graph_lines(graph)


def _graph_lines(graph: Graph) -> Iterator[str]:
    readers = Counter(value for node in graph.nodes for value in node.inputs)
    elements = [value for node in graph.nodes if len(node.outputs) > 1 for value in node.outputs]
    names = {value: value.node.name for node in graph.nodes for value in node.outputs}
    names |= {value: f"ret_{count}" if count else "ret" for count, value in enumerate(elements)}
    yield f'graph("{graph.name}"):\n'
    for node in graph.nodes:
        if not node.is_net_output:
            yield f"  %{node.name} : [#users={len(node.outputs)}] = Node[type={node.op_type}] ({_call(node, names)})\n"
        for value in node.outputs if len(node.outputs) > 1 else ():
            yield f"  %{names[value]} : [#users={readers[value]}] = get_element[node=%{node.name}]({value.index})\n"
    outputs = [f"%{names[value]}" for value in graph.outputs]
    if len(outputs) > 1:
        outputs = [f"output_{index}={name}" for index, name in enumerate(outputs)]
    if outputs:
        yield f"\n  return ({', '.join(outputs)})\n"


def _call(node: Node, names: Mapping[Value, str]) -> str:
    first = int(node.op_type == "For")
    inputs = [
        f"{port.name if position is None else f'{port.name}_{position + first}'}=%{names[value]}"
        for (port, position), value in zip(node.input_ports(), node.inputs, strict=False)
        if value is not None
    ]
    attrs = [f"{role}: %{graph.name}" for role, graph in zip(subgraph_roles(node), node.subgraphs, strict=True)]
    stored = ((name, node.attrs.get(name, "")) for name in ir_attr_names(node))
    attrs += [f"{name}: {value_text(value)}" for name, value in stored if value not in ("", [])]
    parts = [f"inputs = ({', '.join(inputs)})"] * bool(inputs) + [f"attrs = {{{', '.join(attrs)}}}"] * bool(attrs)
    return ", ".join(parts)


def value_text(value: Any) -> str:
    if isinstance(value, TensorData):
        return _tensor_text(value)
    if isinstance(value, Opaque):
        return "<not_supported>"
    if isinstance(value, list):
        return f"{{{', '.join(map(value_text, value))}}}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, DataType):
        return value.name
    if isinstance(value, float):
        return f"{value:.6f}"
    return f'"{value}"' if isinstance(value, str) else str(value)


def _tensor_text(data: TensorData) -> str:
    array = data.array
    if array is None or not array.size:
        return "<empty>"
    if array.dtype.kind not in "biuf" or array.dtype.isbuiltin == 2:  # 2: bfloat16 and the like
        return "<not_supported>"
    return elements_text(array)


def elements_text(array: Array) -> str:
    ends = [array.flat[:]] if array.size <= 6 else [array.flat[:3], array.flat[array.size - 3 :]]
    return f"[{' ... '.join(' '.join(map(value_text, end.tolist())) for end in ends)}]"
