"""What every operator function does: promote literals, store attributes, infer, and only then add the nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ge_builder._source import Source, user_source
from ge_builder.error import ArgumentTypeError, GeError, InvalidValueError, OperatorError, OutOfRangeError, ShapeError
from ge_builder.es._draft import Draft
from ge_builder.es._literals import literal_data
from ge_builder.es._placeholders import infer_without_placeholders
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.graph import Graph, Tensor
from ge_builder.graph._arguments import expect, expect_dtype, expect_list, is_dtype, wrong_type
from ge_builder.ir import AttrType, DataType, Kind, Node, Port, Proto, Value
from ge_builder.ops.editing.nodes import Derived, describe_constant, settle_counts
from ge_builder.ops.inference.attrs import BAD_VALUE, CONVERTERS, is_default
from ge_builder.ops.inference.infer import infer_node, input_types
from ge_builder.ops.inference.vet import warn_if_unportable
from ge_builder.ops.registry import op_for

if TYPE_CHECKING:
    from ge_builder.es.graph_builder import GraphBuilder

__all__ = ["Derived", "call"]


class _NoTensor(InvalidValueError, AttributeError):
    """GE raises ValueError for a call with no tensor, or AttributeError if the operator has one input."""


class _NotOneTensor(ArgumentTypeError, InvalidValueError):
    """GE raises ValueError where this leaves the call with no tensor, and TypeError elsewhere."""


def call(
    proto: Proto,
    inputs: Sequence[Any],
    attrs: dict[str, Any],
    builder: Any = None,
    counts: Sequence[Any] = (),
    subgraphs: Sequence[Any] = (),
    is_syntax: bool = False,
) -> Any:
    """Add one node. `inputs`, `counts` and `subgraphs` have an item per port, dynamic output and subgraph.

    Returns a TensorHolder or a list of them for one output port, and a list of such items for several.
    `is_syntax` marks `@`, slicing and the like: no program for GE needs its leniency there.
    """
    if proto.has_dynamic_input:
        inputs = _with_lists(proto, inputs)
    owner = _find_builder(proto, inputs, builder)
    draft = owner._draft
    draft.require_open()
    draft.refresh()
    source = user_source()
    staged: list[Node] = []
    operands = [x._value for x in inputs if type(x) is TensorHolder and x._builder is owner and x._value.index >= 0]
    if len(operands) < len(inputs):
        operands = _operands(proto, inputs, draft, staged, source)
    if proto.has_dynamic_input or proto.has_dynamic_output:
        counts = settle_counts(proto, operands, attrs, counts)
    handed: list[Tensor | Graph] = []
    node = draft.stage(staged, proto, operands, _stored_attrs(proto, attrs, handed) if attrs else {}, counts, source)
    if subgraphs:
        node.subgraphs = _subgraphs(proto, subgraphs, handed)

    op, types = op_for(node), input_types(node)
    try:
        results = infer_node(op, types, at_call=True)
    except (ShapeError, OutOfRangeError) as error:
        if is_syntax:
            raise
        results, types = infer_without_placeholders(draft, node, error), input_types(node)
    for value, result in zip(node.outputs, results, strict=True):
        value.type = result
    warn_if_unportable(op, types)
    if op.knows_values and not operands and (data := node.attrs.get("value")):
        describe_constant(node, data)

    draft.add(staged)
    for item in handed:
        item._handed_over = True
        if isinstance(item, Graph):
            item._root = draft.graph
    return _holders(owner, node)


def _holders(builder: GraphBuilder, node: Node) -> Any:
    ports = node.proto.outputs
    if len(ports) == 1 and not node.output_counts:
        return TensorHolder._of(builder, node.outputs[0])
    if not ports:
        return TensorHolder._of(builder, Value(node, -1))
    grouped = node.by_output_port([TensorHolder._of(builder, value) for value in node.outputs])
    results = [list(item) if isinstance(item, tuple) else item for item in grouped]
    return results[0] if len(ports) == 1 else results


def _with_lists(proto: Proto, inputs: Sequence[Any]) -> list[Any]:
    listed = list(inputs)
    for position, (port, x) in enumerate(zip(proto.inputs, inputs, strict=True)):
        if port.kind is Kind.DYNAMIC:
            if x is not None and not isinstance(x, list | tuple):
                raise wrong_type(f"{proto.name}: {port.name}", "a list of tensors", x)
            listed[position] = list(x or ())
    return listed


def _find_builder(proto: Proto, inputs: Sequence[Any], builder: Any) -> GraphBuilder:
    if builder is not None or not proto.inputs:
        from ge_builder.es.graph_builder import GraphBuilder

        return expect(f"{proto.name}: the owner builder", builder, GraphBuilder)
    for x in inputs:
        if isinstance(x, TensorHolder):
            return x._builder
    for x in inputs:
        for item in x if isinstance(x, list) else ():
            if isinstance(item, TensorHolder):
                return item._builder
    for port, x in zip(proto.inputs, inputs, strict=True):
        for item in x if port.kind is Kind.DYNAMIC else (x,):
            if isinstance(item, list | tuple) and any(isinstance(part, TensorHolder) for part in item):
                raise _not_one_tensor(f"{proto.name}: {port.name}", item)
    if len(inputs) == 1 and proto.has_dynamic_input and not inputs[0]:
        raise OutOfRangeError(f"{proto.name}: {proto.inputs[0].name} must hold at least one tensor")
    raise _NoTensor(f"{proto.name}: no input is a TensorHolder, so no graph is known; use builder.create_const")


def _not_one_tensor(name: str, given: Sequence[Any]) -> Exception:
    use_one = getattr(type(given), "_use_one", None)
    remedy = use_one(given) if use_one else "it is a list; take one item, such as [0], or join them with Pack"
    return _NotOneTensor(f"{name} must be one tensor, but {remedy}")


def _operands(proto: Proto, inputs: Sequence[Any], draft: Draft, staged: list[Node], source: Source) -> list[Any]:
    """A Value or None for each port, and a list for a dynamic one. Literals are staged as constants."""

    def operand(port: Port, x: Any) -> Value | None:
        if isinstance(x, TensorHolder):
            if x._builder._draft is not draft:
                draft.require_own(x._value, x._builder._draft, f"{proto.name}: its input {port.name}")
            if x._value.index < 0:
                raise OperatorError(f"{proto.name}: {x._value.node.label} has no output to pass as {port.name}")
            return x._value
        if x is None and port.kind is Kind.OPTIONAL:
            return None
        if isinstance(x, list | tuple) and any(isinstance(part, TensorHolder) for part in x):
            raise _not_one_tensor(f"{proto.name}: {port.name}", x)
        doubles = any(isinstance(y, TensorHolder) and y.dtype is DataType.DT_DOUBLE for y in inputs)
        return draft.stage_const(staged, literal_data(f"{proto.name}: {port.name}", x, doubles), source)

    if not proto.has_dynamic_input:
        return list(map(operand, proto.inputs, inputs))
    return [
        [operand(port, x) for x in given] if port.kind is Kind.DYNAMIC else operand(port, given)
        for port, given in zip(proto.inputs, inputs, strict=True)
    ]


def _stored_attrs(proto: Proto, attrs: Mapping[str, Any], handed: list[Tensor | Graph]) -> dict[str, Any]:
    stored = {}
    for name, value in attrs.items():
        attr = proto.attr[name]
        if attr.type is AttrType.Tensor:
            tensor = expect(f"{proto.name}: {name}", value, Tensor)
            if tensor._array is not None:  # the empty default is shared by every call
                _hand_over(tensor, f"{proto.name}: the Tensor {name}", handed)
            stored[name] = tensor._snapshot()
            continue
        default = attr.default
        if type(value) is type(default) and value == default and value is not None:
            continue
        if name.endswith(("type", "types")) or attr.type in (AttrType.Type, AttrType.ListType):
            value = _with_data_types(f"{proto.name}: {name}", value)
        try:
            value = CONVERTERS[attr.type](value)
        except OverflowError:
            raise OperatorError(f"{proto.name}: {name}={value} is too large for an attribute") from None
        except BAD_VALUE:
            raise wrong_type(f"{proto.name}: {name}", f"of type {attr.type.value}", value) from None
        if not is_default(attr, value):
            stored[name] = value
    return stored


def _with_data_types(name: str, value: Any) -> Any:
    """`value` with NumPy's and torch's dtypes as DataTypes."""
    if isinstance(value, list | tuple):
        return [_with_data_types(name, item) for item in value]
    return expect_dtype(name, value) if is_dtype(value) else value


def _subgraphs(proto: Proto, given: Sequence[Any], handed: list[Tensor | Graph]) -> list[Any]:
    graphs: list[Graph] = []
    for subgraph, x in zip(proto.subgraphs, given, strict=True):
        name = f"{proto.name}: {subgraph.name}"
        for graph in expect_list(name, x, Graph) if subgraph.dynamic else [expect(name, x, Graph)]:
            _hand_over(graph, f'{name}: the graph "{graph.name}"', handed)
            graphs.append(graph)
    return [graph._graph for graph in graphs]


def _hand_over(item: Tensor | Graph, what: str, handed: list[Tensor | Graph]) -> None:
    if item._handed_over or item in handed or (isinstance(item, Graph) and item._root is not item._graph):
        raise GeError(f"{what} already belongs to a node; make another one")
    handed.append(item)
