"""Apply operators' shape rules to a node or a graph, and say where a failure was written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from ge_builder.error import DTypeError, GeError, OperatorError, UnsupportedError
from ge_builder.ir import UNKNOWN, UNKNOWN_RANK, DataType, Graph, Kind, Node, Port, TensorType, sizes
from ge_builder.ir.graph import input_index
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import as_list, promoted_types
from ge_builder.ops.inference.attrs import check_attrs
from ge_builder.ops.inference.fold import fold
from ge_builder.ops.inference.rules import merge
from ge_builder.ops.registry import op_for

Types = Sequence[TensorType | None]
_UNDEFINED = DataType.DT_UNDEFINED


def input_types(node: Node) -> list[TensorType | None]:
    return [None if value is None else value.type for value in node.inputs]


def infer_call(op: Op, types: Types) -> list[TensorType]:
    """The outputs' types, with their elements where small constants decide them. Errors don't name the node yet."""
    check_attrs(op)
    _check_ports(op, types)
    results = apply_rule(op, types)
    for index, x in enumerate(results):
        if -1 in x.shape:
            results[index] = _named(x, f"{op.node.name}:{index}")
    return fold(op, types, results) if op.kernel is not None and not op.aliases else results


def _named(x: TensorType, owner: str) -> TensorType:
    """`x` with a fresh unknown for each size that has no polynomial."""
    return TensorType(x.dtype, sizes.named(x.shape, owner), x.value, x.partial)


def apply_rule(op: Op, types: Types) -> list[TensorType]:
    if op.promotes:
        types = promoted_types(op, types)
    for x in types:
        if x is not None and (x.dtype is _UNDEFINED or x.shape == UNKNOWN_RANK):
            results = _apply_to_unknown(op, types)
            break
    else:
        results = as_list(op.infer(*op.operands(types)))
    if len(results) != len(op.node.outputs):
        raise OperatorError(f"it gives {len(results)} outputs, but the node has {len(op.node.outputs)}")
    return results if op.knows_values else [result.bare() for result in results]


def _apply_to_unknown(op: Op, types: Types) -> list[TensorType]:
    present = [x for x in types if x is not None]
    ranks_suffice = op.any_rank or all(x.ranked for x in present)
    if ranks_suffice and (op.any_dtype or all(x.typed for x in present)):
        return as_list(op.infer(*op.operands(types)))
    by_port = dict(
        zip((port.name for port in op.node.proto.outputs), op.result_dtypes(*op.operands(types)), strict=True)
    )
    results = [TensorType(by_port[port.name], UNKNOWN_RANK) for port, _ in op.node.output_ports()]
    if not ranks_suffice:
        return results
    guessed = [
        x if x is None or x.typed else TensorType(_plausible_dtype(port, present), x.shape)
        for (port, _), x in zip(op.node.input_ports(), types, strict=False)
    ]
    try:
        shaped = as_list(op.infer(*op.operands(guessed)))
    except (DTypeError, UnsupportedError):
        return results
    return [
        x if op.knows_values and x.dtype is known.dtype else TensorType(known.dtype, x.shape)
        for known, x in zip(results, shaped, strict=True)
    ]


def _plausible_dtype(port: Port, siblings: Sequence[TensorType]) -> DataType:
    usual = (DataType.DT_FLOAT, DataType.DT_BOOL, DataType.DT_FLOAT16, DataType.DT_INT32, DataType.DT_INT64)
    candidates = (*(x.dtype for x in siblings[:1] if x.typed), *usual)
    allowed = port.dtypes or usual
    return next((dtype for dtype in candidates if dtype in allowed), min(allowed))


def _check_ports(op: Op, types: Types) -> None:
    node = op.node
    if op.same_count:
        _check_counts(op)
    for slot, (port, position) in enumerate(node.input_ports()):
        if (slot >= len(types) or types[slot] is None) and port.kind is not Kind.OPTIONAL and op.has_function:
            raise OperatorError(f"its input {port_name(port, position)} is not connected")


def _check_counts(op: Op) -> None:
    node = op.node
    ports = [port for port in (*node.proto.inputs, *op.proto.outputs) if port.kind is Kind.DYNAMIC]
    lengths = dict(zip((port.name for port in ports), (*node.input_counts, *node.output_counts), strict=False))
    counts = {name: lengths[name] if name in lengths else getattr(op, name, None) for name in op.same_count}
    if len(set(counts.values())) > 1:
        stated = (f"{name} has {n} tensors" if name in lengths else f"{name}={n}" for name, n in counts.items())
        raise OperatorError(f"{' but '.join(stated)}; these must agree")


def port_name(port: Port, position: int | None) -> str:
    return port.name if position is None else f"{port.name}[{position}]"


def explained(error: GeError, node: Node, types: Types, *, at_call: bool = False) -> GeError:
    """`error` with the operator's name, each operand's type and origin, and (after the call) the node's own place."""
    text = str(error)
    lines = [f"{node.op_type}: {text}"]
    operands = [
        (port_name(*port), value, x)
        for port, value, x in zip(node.input_ports(), node.inputs, types, strict=False)
        if value is not None and x is not None
    ]
    for name, value, x in operands[:12]:
        described = name if f"{name} {x}" in text else f"{name} {x}"
        lines.append(f"  {described} was made by {value.node.label}")
    if len(operands) > 12:
        lines.append(f"  and {len(operands) - 12} more operands")
    if not at_call:
        lines.append(f"  in {node.label}")
    elif node.scope:
        lines.append(f"  in {node.scope} at {node.source}")
    error.args = ("\n".join(lines),)
    return error


def infer_node(op: Op, types: Types, *, at_call: bool = False) -> list[TensorType]:
    """`infer_call` with errors explained. What is only refused on the CPU still builds, with unknown types."""
    if at_call and op.node.subgraphs:
        op.infer_subgraph = infer_graph
    try:
        return infer_call(op, types)
    except UnsupportedError:
        return [value.declared for value in op.node.outputs]
    except OperatorError as error:
        raise explained(error, op.node, types, at_call=at_call) from None


def infer_graph(
    graph: Graph,
    feeds: Sequence[TensorType] = (),
    variables: Mapping[str, TensorType] | None = None,
    *,
    strict: bool = True,
    strict_branches: bool = True,
) -> list[TensorType]:
    """Set the type of every value, and return those of the graph's results.

    `feeds`, by input index, and `variables`, by name, stand before what the nodes declare. Unless `strict`, a node
    that can't be computed gets the types that its file declared, or unknown ones, and nothing is raised. Unless
    `strict_branches`, the same holds inside subgraphs.
    """
    graph.inferred = False
    infer: Callable[[Op, Types], list[TensorType]] = infer_node if strict else infer_leniently
    for node in graph.ordered() if strict else _any_order(graph):
        if node.is_input and node.outputs:
            index, value = input_index(node), node.outputs[0]
            value.type = value.declared
            if 0 <= index < len(feeds):
                declared = TensorType(value.type.dtype, sizes.plain(value.type.shape))
                value.type = _named(feeds[index].filled_from(declared), f"{graph.name}/{node.name}")
            continue
        op = op_for(node)
        if node.subgraphs:
            op.infer_subgraph = functools.partial(infer_graph, variables=variables, strict=strict and strict_branches)
        for value, result in zip(node.outputs, infer(op, input_types(node)), strict=True):
            value.type = result
        if variables and node.is_variable and node.name in variables:
            node.outputs[0].type = variables[node.name]
    graph.inferred = not feeds and not variables
    return [value.type for value in graph.results()]


def ensure_inferred(graph: Graph) -> None:
    """Bring the types up to date for showing them; never raises."""
    if not graph.inferred:
        infer_graph(graph, strict=False)


def _any_order(graph: Graph) -> list[Node]:
    try:
        return graph.ordered()
    except GeError:
        for node in graph.nodes:
            for value in node.outputs:
                value.type = UNKNOWN
        return graph.nodes


def infer_leniently(op: Op, types: Types) -> list[TensorType]:
    declared = [value.declared for value in op.node.outputs]
    try:
        results = infer_call(op, types)
    except GeError:
        return declared
    return [_completed(result, stated) for result, stated in zip(results, declared, strict=True)]


def _completed(result: TensorType, stated: TensorType) -> TensorType:
    """A dump without its constants still states the sizes that they decided."""
    if result.static or not (result.ranked and stated.ranked and result.admits(stated)):
        return result.filled_from(stated)
    return TensorType(result.dtype, merge(result.shape, stated.shape)).filled_from(stated)
