"""A graph for the terminal: each node with its types, then what the graph holds and what it sends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ge_builder.error import GeError
from ge_builder.formats.conventions import members, subgraph_roles
from ge_builder.formats.readable import elements_text, value_text
from ge_builder.formats.tensors import byte_size
from ge_builder.ir import UNKNOWN, Graph, Node, TensorData, TensorType, Value
from ge_builder.ir.dtypes import COMPUTABLE
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.inference.infer import infer_call, input_types
from ge_builder.ops.registry import op_for


def listing(root: Graph) -> Iterator[str]:
    """The graph as `ge-builder show` prints it, line by line."""
    for graph in members(root):
        yield f'graph "{graph.name}"'
        yield from (f"  {_node_line(node)}" for node in graph.nodes if not node.is_net_output)
        yield f"  return {', '.join(f'{_reference(value)}: {value.type}' for value in graph.results())}".rstrip()
        yield ""
    yield from _summary(root)


def _reference(value: Value) -> str:
    return value.node.name if len(value.node.outputs) == 1 else value.name


def _node_line(node: Node) -> str:
    arguments = [
        f"{port.name}{'' if position is None else position}={_reference(value)}"
        for (port, position), value in zip(node.input_ports(), node.inputs, strict=False)
        if value is not None
    ]
    arguments += [f'{role}="{graph.name}"' for role, graph in zip(subgraph_roles(node), node.subgraphs, strict=True)]
    arguments += [f"{name}={_attr_text(node.attrs[name])}" for name in node.proto.attr if name in node.attrs]
    types = ", ".join(str(value.type) for value in node.outputs) or "()"
    after = f" after {', '.join(before.name for before in node.control_inputs)}" if node.control_inputs else ""
    origin = " ".join(str(part) for part in (node.scope, node.source) if part)
    return f"{node.name}: {types} = {node.op_type}({', '.join(arguments)}){after}" + (f"  # {origin}" if origin else "")


def _attr_text(value: object) -> str:
    if isinstance(value, TensorData) and not value.present:
        return "<not dumped>"
    if isinstance(value, TensorData) and value.array is not None:
        return elements_text(value.array)
    return f"{value:g}" if isinstance(value, float) else value_text(value)


def _summary(root: Graph) -> Iterator[str]:
    nodes = [node for node in root.all_nodes() if not node.is_net_output]
    yield f"operators: {len(nodes)}"
    counts = Counter(node.op_type for node in nodes)
    yield from _table([(op_type, str(count)) for op_type, count in counts.most_common()])
    weights = [node.outputs[0].type for node in nodes if node.is_constant]
    yield f"weights: {_size_text(weights)} in {len(weights)} constant{'s' * (len(weights) != 1)}"
    if variables := {node.name: node.outputs[0].type for node in nodes if node.is_variable}:
        yield f"variables: {_size_text(variables.values())} in {len(variables)}"
    rows = [_collective_row(node, part) for node in nodes for part in _communicating_parts(node)]
    yield f"collectives: {len(rows)}"
    yield from _table(rows)
    if root.cannot_run:
        yield f"can be viewed and checked, but not run: {root.cannot_run}"


def _communicating_parts(node: Node) -> list[Node]:
    """The node itself if it is a collective, or the collectives that a fused operator is made of."""
    op = op_for(node)
    if op.expand is None:
        return [node] if op.communicate is not None or node.op_type.startswith("Hcom") else []
    parts = Expansion(node)
    try:
        infer_call(op, input_types(node))  # `expand` relies on its checks
        op.expand(parts, *op.operands(node.inputs))
    except GeError:
        return [node] if "group" in node.proto.attr else []
    return [part for part in parts.nodes if op_for(part).communicate is not None]


def _collective_row(node: Node, part: Node) -> tuple[str, ...]:
    """The tensor is the one that this rank gives, or else the one that it receives."""
    first = part.by_input_port(part.inputs)[:1] or [tuple(part.outputs)]
    values = first[0] if isinstance(first[0], tuple) else first
    types = [UNKNOWN if value is None or op_for(part).expand else value.type for value in values]
    operator = " ".join(str(x) for x in (node.op_type, part.attrs.get("reduction")) if x)
    group = f'group "{part.attrs["group"]}"' if "group" in part.attrs else "group not dumped"
    return node.name, operator, group, " ".join(map(str, types)), _size_text(types), str(node.source or "")


def _size_text(types: Iterable[TensorType]) -> str:
    sizes = [byte_size(x.dtype, x.shape) if x.static and x.dtype in COMPUTABLE else None for x in types]
    total = sum(filter(None, sizes))
    if None in sizes:
        return f"at least {total} bytes" if total else "? bytes"
    units = ((power, unit) for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")) if 0 < total >> power < 2**64)
    return f"{total} bytes" + next((f" ({total / 2**power:.1f} {unit})" for power, unit in units), "")


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield ("  " + "  ".join(map(str.ljust, row, widths))).rstrip()
