"""A graph for the terminal: what it holds and what it sends, then each node with its types."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ge_builder.formats.conventions import members, subgraph_roles
from ge_builder.formats.folding import Item, Repeat, Scope, fold, is_large, pattern, scopes_of, select, span, walk
from ge_builder.formats.readable import elements_text, value_text
from ge_builder.formats.structure import is_operand, setting
from ge_builder.formats.summary import Bytes, Collective, Summary, bytes_of
from ge_builder.ir import Graph, Node, TensorData, Value


def listing(root: Graph, scope: str | None = None, flat: bool = False, only_summary: bool = False) -> Iterator[str]:
    """The graph, or one scope of it, as `ge-builder show` prints it, line by line."""
    parts = _parts(root, scope)
    is_folded = is_large(root) and not flat
    summary = Summary(node for nodes in parts.values() for node in nodes)
    yield f"operators: {len(summary.nodes)}"
    yield from _table([(op_type, str(count)) for op_type, count in summary.operators.most_common()])
    yield from (f"{kind}: {text}" for kind, text in held_rows(summary))
    yield f"collectives: {len(summary.collectives)}"
    yield from _table(collective_rows(summary, is_folded))
    if root.cannot_run:
        yield f"can be viewed and checked, but not run: {root.cannot_run}"
    for graph, nodes in () if only_summary else parts.items():
        yield ""
        yield f'graph "{graph.name}"' + ("" if scope is None else f', scope "{scope}"')
        if is_folded:
            yield from (line for item in fold(graph, nodes).items for line in item_lines(item, "  "))
        else:
            yield from (f"  {node_line(node)}" for node in nodes if not node.is_net_output)
        if scope is None:
            yield f"  {return_line(graph)}"


def description(root: Graph, scope: str | None = None, only_summary: bool = False) -> dict[str, Any]:
    """What `listing` prints, in JSON's types and with every node."""
    parts = _parts(root, scope)
    summary = Summary(node for nodes in parts.values() for node in nodes)
    head = {"graph": root.name, "scope": scope, "cannot_run": root.cannot_run or None, "summary": summary.to_dict()}
    return head if only_summary else head | {"graphs": [_graph_dict(graph, nodes) for graph, nodes in parts.items()]}


def _parts(root: Graph, scope: str | None) -> Mapping[Graph, Sequence[Node]]:
    graphs = members(root)
    return {graph: graph.nodes for graph in graphs} if scope is None else select(graphs, scope)


def _graph_dict(graph: Graph, nodes: Sequence[Node]) -> dict[str, Any]:
    scopes = scopes_of(graph)
    repeats = [item for item in walk(fold(graph, nodes)) if isinstance(item, Repeat)]
    return {
        "name": graph.name,
        "nodes": [_node_dict(node, scopes[node]) for node in nodes if not node.is_net_output],
        "outputs": [value.name for value in graph.results()],
        "repeats": [{"name": x.name, "scopes": [y.name for y in x.scopes], "exact": x.is_exact} for x in repeats],
    }


def _node_dict(node: Node, scope: str) -> dict[str, Any]:
    return {
        "name": node.name,
        "op_type": node.op_type,
        "scope": scope,
        "source": str(node.source) if node.source else None,
        "inputs": {port: value.name for port, value in named_inputs(node)},
        "after": [before.name for before in node.control_inputs],
        "attrs": {name: _json(node.attrs[name]) for name in node.proto.attr if name in node.attrs},
        "subgraphs": [graph.name for graph in node.subgraphs],
        "outputs": [str(value.type) for value in node.outputs],
    }


def _json(value: object) -> object:
    if isinstance(value, list):
        return list(map(_json, value))
    is_plain = type(value) in (str, int, bool) or (isinstance(value, float) and abs(value) < float("inf"))
    return value if is_plain else _attr_text(value)


def item_lines(item: Item, indent: str) -> Iterator[str]:
    """The item's nodes, with the first scope of each repeat standing for all."""
    if isinstance(item, Node):
        yield indent + node_line(item, inline=True)
    elif isinstance(item, Scope):
        yield from (line for inner in item.items for line in item_lines(inner, indent))
    else:
        yield f"{indent}{repeat_line(item)}"
        yield from item_lines(item.scopes[0], indent + "  ")


def repeat_line(repeat: Repeat) -> str:
    but = "" if repeat.is_exact else ", but with other attributes or constants"
    return f"{repeat.name}: {len(repeat.scopes)} times like {repeat.scopes[0].name}{but}"


def return_line(graph: Graph) -> str:
    return f"return {', '.join(f'{reference(value)}: {value.type}' for value in graph.results())}".rstrip()


def reference(value: Value) -> str:
    return value.node.name if len(value.node.outputs) == 1 else value.name


def named_inputs(node: Node) -> Iterator[tuple[str, Value]]:
    for (port, position), value in zip(node.input_ports(), node.inputs, strict=False):
        if value is not None:
            yield f"{port.name}{'' if position is None else position}", value


def operand_text(value: Value) -> str:
    """A setting's elements, a weight's name and type, or else the value's name."""
    if not is_operand(value.node):
        return reference(value)
    if (array := setting(value.node)) is None:
        return f"{value.node.name}: {value.type}"
    text = " ".join(map(_attr_text, array.ravel().tolist()))
    return f"[{text}]" if array.ndim else text


def node_line(node: Node, inline: bool = False) -> str:
    """With `inline`, the line also stands for the constants and variables that the node reads."""
    arguments = [f"{port}={operand_text(x) if inline else reference(x)}" for port, x in named_inputs(node)]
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


def held_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    yield "weights", f"{bytes_of(summary.weights)} in {_holders(summary.weights) or '0 constants'}"
    if summary.caches:
        yield "caches", f"{bytes_of(summary.caches)} in {_holders(summary.caches)}"
    if summary.variables:
        yield "variables", f"{bytes_of(summary.variables)} in {len(summary.variables)}"


def _holders(nodes: Sequence[Node]) -> str:
    kinds = ["constant" if node.is_constant else "variable" if node.is_variable else "input" for node in nodes]
    counts = {kind: kinds.count(kind) for kind in ("variable", "constant", "input")}
    return " and ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in counts.items() if count)


def collective_rows(summary: Summary, is_folded: bool) -> list[tuple[str, ...]]:
    """A row for each collective or, if `is_folded`, for all those that differ only in their layer."""
    if not is_folded:
        return [(x.node.name, *_cells(x)) for x in summary.collectives]
    groups: dict[tuple[str, ...], list[Node]] = {}
    for x in summary.collectives:
        groups.setdefault((pattern(x.node.scope), *_cells(x)), []).append(x.node)
    return [
        (f"{len(nodes)} times" if nodes[1:] else nodes[0].name, *cells[1:], span(node.scope for node in nodes))
        for cells, nodes in groups.items()
    ]


def _cells(x: Collective) -> tuple[str, ...]:
    group = "group not dumped" if x.group is None else f'group "{x.group}"'
    operator = f"{x.node.op_type} {x.reduction}".rstrip()
    return operator, group, " ".join(map(str, x.types)), str(Bytes.of(x.types)), str(x.node.source or "")


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield ("  " + "  ".join(map(str.ljust, row, widths))).rstrip()
