"""A serialised `ModelDef` as a graph. What GE's loader accepts in silence and then gets wrong is an error here."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ge_builder.error import FormatError, GeError
from ge_builder.formats import conventions as ge
from ge_builder.formats import wire
from ge_builder.formats.attributes import can_hold, read_attr, read_attrs, read_desc, read_tensor, write_attrs
from ge_builder.formats.external import path_inside, read_weight
from ge_builder.formats.literals import decode
from ge_builder.formats.model_writer import PEER_INDEX, StoredGraph, StoredNode, graph_header
from ge_builder.formats.origins import restore_origin
from ge_builder.formats.schema import ATTR_FIELD, DATA_PATH, GRAPH_FIELD, OP_FIELD, GraphDef, Message, ModelDef, OpDef
from ge_builder.formats.signatures import NodePorts, list_of, records_signature, resolve, with_attrs
from ge_builder.formats.tensors import byte_size
from ge_builder.ir import UNKNOWN, UNKNOWN_RANK, Desc, Format, Graph, Kind, Node, TensorData, TensorType, Value
from ge_builder.ir.dtypes import COMPUTABLE
from ge_builder.ir.graph import NET_OUTPUT
from ge_builder.ops.inference.infer import infer_graph
from ge_builder.ops.registry import operators

_DEEPEST = 32
_LARGE = 1 << 16
_NET_OUTPUT_BOOKKEEPING = {"is_input_const", "true_branch_stream", "_datadump_original_op_names"}
_NOT_DUMPED = "was not dumped. Use save_to_air, or DUMP_GE_GRAPH=1, to keep the weights"
_NOT_GIVEN = "has no elements: the graph was built without weights, or this is a text dump that left them out"
_PLAIN = Desc()
_ABSENT = Desc(format=Format.FORMAT_RESERVED)


class _Op(NamedTuple):
    """A node, with what can be resolved only when all are read."""

    node: Node
    edges: Sequence[str]
    subgraph_names: Sequence[str]
    original: bytes


def read_model(data: wire.Chunk, folder: str, *, keep: bool = True) -> Graph:
    """The graph of a serialised `ModelDef`, whose weights lie in `folder`. With `keep`, saving gives it back whole."""
    graph_messages, header = wire.split(data, GRAPH_FIELD)
    model = ModelDef.FromString(header)
    if ge.VERSION in model.attr:
        require_version(model.attr[ge.VERSION].i)
    if not graph_messages:
        raise FormatError("it holds no graph, so it is truncated or not a GE graph file")
    reader = _Reader(folder)
    graphs = [reader.graph(message) for message in graph_messages]
    root = graphs[0]
    _nest(graphs, reader.ops)
    root.cannot_run = str(root.attrs.get(ge.INCOMPLETE, "")) or reader.cannot_run
    _infer(root, reader.hints)
    if keep:
        for graph, twin in zip((root, *root.subgraphs()), _with_subgraphs(root.copy()), strict=True):
            baseline = graph_header(graph).SerializeToString()
            graph.stored = StoredGraph(reader.headers[graph], baseline, header if graph is root else None)
            for position, op in enumerate(reader.ops[graph]):
                op.node.stored = StoredNode(op.original, twin.nodes[position], position)
    return root


def _with_subgraphs(root: Graph) -> list[Graph]:
    return [root, *root.subgraphs()]


def require_version(version: int) -> None:
    if version > ge.FORMAT_VERSION:
        raise FormatError(
            f"a later ge_builder wrote it in format {version}, and this one reads up to {ge.FORMAT_VERSION}; upgrade"
        )


class _Reader:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.ops: dict[Graph, list[_Op]] = {}
        self.headers: dict[Graph, bytes] = {}
        self.hints: dict[Value, TensorType] = {}
        """What the file says of operators' outputs."""
        self.cannot_run = ""
        self._signatures: dict[Hashable, tuple[NodePorts, list[str]]] = {}
        self._descs: dict[bytes, tuple[TensorType, str, Desc]] = {}

    def graph(self, data: wire.Chunk) -> Graph:
        op_messages, serialised = wire.split(data, OP_FIELD)
        header = GraphDef.FromString(serialised)
        if not op_messages and not header.name:
            raise FormatError("its graph has no name and no operator, so it is not a GE graph file")
        graph = Graph(header.name)
        graph.folder, graph.attrs = self.folder, read_attrs(header.attr)
        self.headers[graph] = serialised
        ops = self.ops[graph] = [self._op(message) for message in op_messages]
        graph.nodes = [op.node for op in ops]
        _connect(graph, ops, header)
        try:
            graph.ordered()
        except GeError as error:
            raise FormatError(str(error)) from None
        return graph

    def _op(self, data: wire.Chunk) -> _Op:
        data, large = _without_weights(data) if len(data) >= _LARGE else (data, {})
        op = OpDef.FromString(bytes(data))
        if not op.name or not op.type:
            raise FormatError(f'an operator has no {"type" if op.name else "name"}: "{op.name or op.type}"')
        op.attr.pop(PEER_INDEX, None)
        try:
            node = self._node(op, large)
        except FormatError as error:
            raise FormatError(f"{op.name}: {error}") from None
        return _Op(node, list(op.input), list(op.subgraph_name), op.SerializeToString())

    def _node(self, op: Message, large: Mapping[str, wire.Chunk]) -> Node:
        _record_slot_names(op)
        names = sorted(op.attr)
        signature, ir_names = self._signature(op, [name for name in names if records_signature(name)])
        skipped = _NET_OUTPUT_BOOKKEEPING if op.type == NET_OUTPUT else ()
        attrs = {
            name: _read_with_data(op.attr[name], large.get(name))
            for name in names
            if not records_signature(name) and name not in skipped
        }
        source, scope = ge.parse_source(attrs.pop(ge.SOURCE, "")), str(attrs.pop(ge.SCOPE, ""))
        proto = with_attrs(signature.proto, ir_names, attrs)
        node = Node(op.name, proto, [None] * signature.inputs.slots, attrs, signature.outputs.slots, source, scope)
        node.input_counts, node.output_counts = signature.inputs.counts, signature.outputs.counts
        self._read_descs(op, node)
        if op.type in ge.DECLARING_TYPES:
            self._read_weight(op, node)
            if ge.ORIGIN in attrs:
                restore_origin(node, attrs.pop(ge.ORIGIN))
        return node

    def _signature(self, op: Message, recorded: Sequence[str]) -> tuple[NodePorts, list[str]]:
        data_edges = [slot for slot, edge in enumerate(op.input) if edge and not edge.endswith(":-1")]
        inputs = max(len(op.input_desc), data_edges[-1] + 1 if data_edges else 0)
        key = (op.type, inputs, len(op.output_desc), *recorded, *[op.attr[x].SerializeToString() for x in recorded])
        if key not in self._signatures:
            attrs = {name: read_attr(op.attr[name]) for name in recorded}
            ir_names = [] if op.type in ge.DECLARING_TYPES else list_of(str, attrs.get("_ir_attr_names"))
            self._signatures[key] = resolve(op.type, attrs, inputs, len(op.output_desc)), ir_names
        return self._signatures[key]

    def _desc(self, message: Message) -> tuple[TensorType, str, Desc]:
        key = message.SerializeToString(deterministic=True)
        if key not in self._descs:
            self._descs[key] = read_desc(message)
        return self._descs[key]

    def _read_descs(self, op: Message, node: Node) -> None:
        for value, message in zip(node.outputs, op.output_desc, strict=False):
            written, mark, rest = self._desc(message)
            said = ge.meaning(written, op.type)
            if node.holds_constant and isinstance(data := node.attrs.get("value"), TensorData):
                said = data.type  # GE's operator function leaves the desc at its default
            if mark or op.type in ge.DECLARING_TYPES:
                value.desc = _declaring(rest, ge.marked_part(written, mark) if mark else said)
            elif (rest := _undeclared(rest, written)) != _PLAIN:
                value.desc = rest.copy()
            if said != UNKNOWN and op.type not in ge.DECLARING_TYPES:
                self.hints[value] = said
        for slot, message in enumerate(op.input_desc):
            written, mark, rest = self._desc(message)
            mirrors_output = node.is_input and op.output_desc and rest == self._desc(op.output_desc[0])[2]
            if mark or not (mirrors_output or _undeclared(rest, written) in (_PLAIN, _ABSENT)):
                node.input_descs = node.input_descs or {}
                node.input_descs[slot] = _declaring(rest, ge.marked_part(written, mark))

    def _read_weight(self, op: Message, node: Node) -> None:
        """Fetch a weight that lies beside the file, and note the first that is missing."""
        tensor, location = node.attrs.get("value"), node.attrs.get("location")
        path = path_inside(self.folder, location) if isinstance(location, str) and location else None
        if not isinstance(tensor, TensorData):
            if node.holds_constant:
                self._lacks(node, _NOT_GIVEN if ge.ORIGIN in node.attrs else _NOT_DUMPED)
        elif tensor.present or (node.is_variable and tensor.blank and not path):
            return
        elif tensor.dtype not in COMPUTABLE or not tensor.type.static:
            self._lacks(node, f"is {tensor.type.bare()}, which the CPU has no array for")
        elif path and not os.path.isfile(path):
            self._lacks(node, f"lies in {path}, which is missing; copy the air_weight folder with the file")
        elif path and can_hold(tensor, byte_size(tensor.dtype, tensor.shape)):
            tensor.array = read_weight(path, tensor)
            for name in ("location", "length"):
                node.attrs.pop(name, None)
                op.attr.pop(name, None)
        elif size := len(op.attr["value"].t.data):
            self._lacks(node, f"has {size} bytes, but {tensor.type} takes {byte_size(tensor.dtype, tensor.shape)}")
        else:
            self._lacks(node, _NOT_DUMPED)

    def _lacks(self, node: Node, fault: str) -> None:
        self.cannot_run = self.cannot_run or f"the weight of {node.label} {fault}"


def _record_slot_names(op: Message) -> None:
    """Note the slots' names as GE does. In torchair's dumps only the descs' names tell dynamic inputs apart."""
    if "_input_name_key" not in op.attr and "_ir_inputs_key" not in op.attr and op.type in operators():
        names = [desc.name for desc in op.input_desc]
        if all(names) and sum(port.kind is Kind.DYNAMIC for port in operators()[op.type].proto.inputs) > 1:
            write_attrs(op.attr, {"_input_name_key": names, "_input_name_value": list(range(len(names)))})


def _undeclared(rest: Desc, written: TensorType) -> Desc:
    """Drop an origin shape that only repeats the inferred shape, so that it follows later edits."""
    repeats = rest.origin_shape == written.shape and rest.format is rest.origin_format
    return dataclasses.replace(rest, origin_shape=None) if repeats else rest


def _declaring(rest: Desc, declared: TensorType) -> Desc:
    desc = rest.copy()
    desc.dtype, desc.shape = declared.dtype, declared.shape
    if not declared.ranked and desc.origin_shape != UNKNOWN_RANK:
        desc.origin_shape = None
    return desc


def _without_weights(op: wire.Chunk) -> tuple[bytes, dict[str, wire.Chunk]]:
    """An `OpDef` without the data of its large tensors, and that data by attribute, so protobuf does not copy it."""
    entries, rest = wire.split(op, ATTR_FIELD)
    pieces, large = [rest], {}
    for entry in entries:
        data, remainder = wire.take(entry, DATA_PATH) if len(entry) >= _LARGE else (None, entry)
        if data is not None:
            large[decode(b"".join(wire.split(remainder, 1)[0]))] = data
        pieces.append(wire.field(ATTR_FIELD, wire.DELIMITED, bytes(remainder)))
    return b"".join(pieces), large


def _read_with_data(attr: Message, large: wire.Chunk | None) -> Any:
    """An attribute's value. Data that became an array leaves `attr`; any other stays there, to be saved back."""
    if not attr.HasField("t"):
        return read_attr(attr)
    data = attr.t.data if large is None else large
    tensor = read_tensor(attr.t.desc, data)
    attr.t.data = b"" if tensor.present else bytes(data)
    return tensor


def _connect(graph: Graph, ops: Sequence[_Op], header: Message) -> None:
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        if nodes.setdefault(node.name, node) is not node:
            raise FormatError(f'graph "{graph.name}" has several nodes named "{node.name}"')
    for node, edges, _, _ in ops:
        before: dict[Node, None] = {}
        for slot, edge in enumerate(edges):
            if edge.endswith(":-1"):
                before[_source(nodes, edge, node.name)[0]] = None
            elif edge and before:
                raise FormatError(f'{node.name} lists the input "{edge}" after a control edge')
            elif edge:
                node.inputs[slot] = _value(nodes, edge, node.name)
        node.control_inputs = list(before) or ()
    for edge in header.input:
        _source(nodes, edge, f'the input list of graph "{graph.name}"')
    output_list = f'the output list of graph "{graph.name}"'
    for edge in header.output:
        _source(nodes, edge, output_list)
    if header.output and graph.net_output is None:
        graph.set_outputs([_value(nodes, edge, output_list) for edge in header.output])
        while graph.nodes[-1].name in nodes:
            graph.nodes[-1].name += "_"


def _source(nodes: Mapping[str, Node], edge: str, reader: str) -> tuple[Node, int]:
    name, _, index = edge.rpartition(":")
    if not name or not (index == "-1" or (index.isdecimal() and len(index) < 10)):
        raise FormatError(f'{reader} reads "{edge}", which lacks the output\'s index, as in "{edge}:0"')
    if name not in nodes:
        raise FormatError(f'{reader} reads "{edge}", but there is no node "{name}"')
    return nodes[name], int(index)


def _value(nodes: Mapping[str, Node], edge: str, reader: str) -> Value:
    node, index = _source(nodes, edge, reader)
    if not 0 <= index < len(node.outputs):
        raise FormatError(f'{reader} reads "{edge}", but {node.name} has {len(node.outputs)} outputs')
    return node.outputs[index]


def _nest(graphs: Sequence[Graph], ops: Mapping[Graph, Sequence[_Op]]) -> None:
    """Hand each subgraph to the node that calls it, or else to the root."""
    by_name: dict[str, Graph] = {}
    for graph in graphs:
        if by_name.setdefault(graph.name, graph) is not graph:
            raise FormatError(f'it holds several graphs named "{graph.name}"')
    parents: dict[Graph, Graph] = {}
    for graph in graphs:
        for node, _, names, _ in ops[graph]:
            for name in filter(None, names):
                if name not in by_name:
                    raise FormatError(f'{node.name} calls the subgraph "{name}", which the file does not hold')
                if by_name[name] is graphs[0] or by_name[name] in parents:
                    raise FormatError(f'{node.name} calls the graph "{name}", which is called twice or in a cycle')
                parents[by_name[name]] = graph
                node.subgraphs = [*node.subgraphs, by_name[name]]
    for graph in graphs:
        ancestor, depth = graph, 0
        while ancestor in parents:
            ancestor, depth = parents[ancestor], depth + 1
            if depth > _DEEPEST:
                raise FormatError(f'subgraph "{graph.name}" is in a cycle of calls, or more than {_DEEPEST} deep')
    graphs[0].loose_subgraphs = [graph for graph in graphs[1:] if graph not in parents]


def _infer(root: Graph, hints: Mapping[Value, TensorType]) -> None:
    """A desc on an operator's output becomes a declaration only where it says more than the shape rules can."""
    graphs = _with_subgraphs(root)[::-1]  # no rule reaches a subgraph that is loose, or an unknown operator's
    for graph in graphs:
        infer_graph(graph, strict=False)
    better = [(value, said) for value, said in hints.items() if _says_more(said, value.type)]
    for value, said in better:
        known, desc = value.declared.filled_from(said), value.declare()
        desc.dtype, desc.shape = known.dtype, known.shape
    for graph in graphs if better else ():
        infer_graph(graph, strict=False)


def _says_more(said: TensorType, inferred: TensorType) -> bool:
    if (said.typed and not inferred.typed) or (said.ranked and not inferred.ranked):
        return True
    return said.ranked and said.admits(inferred) and said.shape.count(-1) < inferred.shape.count(-1)
