"""A graph as a serialised `ModelDef`: the content of an `.air` file, and of a ge_proto dump."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from ge_builder.error import FormatError
from ge_builder.formats import conventions as ge
from ge_builder.formats import wire
from ge_builder.formats.attributes import plain_desc, write_attr, write_attrs
from ge_builder.formats.external import WeightFolder
from ge_builder.formats.literals import encode
from ge_builder.formats.merge import apply_edits
from ge_builder.formats.schema import ATTR_FIELD, DATA_PATH, GRAPH_FIELD, OP_FIELD, GraphDef, Message, ModelDef, OpDef
from ge_builder.formats.tensors import tensor_attrs, to_bytes
from ge_builder.ir import (
    UNKNOWN,
    UNKNOWN_RANK,
    AttrType,
    DataType,
    Desc,
    Format,
    Graph,
    Kind,
    Node,
    TensorData,
    TensorType,
    Value,
)
from ge_builder.ir.graph import INPUT_TYPES

PEER_INDEX = "_src_out_peer_index_for_ge_txt_load"
_COUNTERS = ("memory_size", "p2p_memory_size", "stream_num", "event_num", "label_num", "weight_size")
_ND = Format.FORMAT_ND


class StoredNode(NamedTuple):
    """`Node.stored`: the file's `OpDef` without its weights, and the node and its position as they were read."""

    original: bytes
    node: Node
    position: int


class StoredGraph(NamedTuple):
    """`Graph.stored`: the file's `GraphDef` without operators, ours for what was read, and the root's `ModelDef`."""

    original: bytes
    baseline: bytes
    model: bytes | None


def serialise(root: Graph, *, weights: bool, as_text: bool, beside: WeightFolder | None = None) -> list[wire.Chunk]:
    """The model's bytes, in pieces of which the large ones are views of the weights' arrays."""
    writer = _Writer(weights, as_text, beside)
    chunks: list[wire.Chunk] = []
    try:
        for graph in ge.members(root):
            chunks += wire.framed(GRAPH_FIELD, writer.graph(graph))
    except UnicodeError as error:
        raise FormatError(f"a name in graph {root.name!r} is not valid Unicode: {error}") from None
    return [*chunks, _model_header(root)]


def _model_header(root: Graph) -> bytes:
    stored: StoredGraph | None = root.stored
    if stored and stored.model is not None:
        return stored.model
    model = ModelDef()
    write_attrs(model.attr, dict.fromkeys(_COUNTERS, 0) | {"target_type": "MINI", ge.VERSION: ge.FORMAT_VERSION})
    return _bytes_of(model)


def _bytes_of(message: Message) -> bytes:
    serialised: bytes = message.SerializeToString(deterministic=True)
    return serialised


def graph_header(graph: Graph) -> Message:
    """The `GraphDef` without its operators."""
    inputs = [f"{node.name}:0" for node in graph.nodes if node.is_input]
    header = GraphDef(name=graph.name, input=inputs, output=[value.name for value in graph.outputs])
    write_attrs(header.attr, graph.attrs)
    return header


class _Writer:
    def __init__(self, weights: bool, as_text: bool, beside: WeightFolder | None) -> None:
        self._weights, self._as_text, self._beside = weights, as_text, beside
        self._signatures: dict[Hashable, bytes] = {}

    def graph(self, graph: Graph) -> list[wire.Chunk]:
        header = graph_header(graph)
        if graph.stored:
            fresh, header = header, GraphDef.FromString(graph.stored.original)
            apply_edits(header, GraphDef.FromString(graph.stored.baseline), fresh)
        chunks: list[wire.Chunk] = [_bytes_of(header)]
        readers: Counter[Value | Node] = Counter()
        for position, node in enumerate(graph.nodes):
            op = self._op(node, position)
            if node.stored:
                fresh, op = op, OpDef.FromString(node.stored.original)
                apply_edits(op, self._op(node.stored.node, node.stored.position), fresh)
            if self._as_text:
                _add_peer_indexes(op, node, readers)
            weights = self._place_weights(op, graph, node)
            chunks += wire.framed(OP_FIELD, [_bytes_of(op), *weights])
        return chunks

    def _op(self, node: Node, position: int) -> Message:
        op = OpDef.FromString(self._signature(node))
        op.name, op.id = node.name, position
        op.input.extend(ge.edges_into(node))
        op.subgraph_name.extend([graph.name for graph in node.subgraphs])
        declared = node.proto.attr
        for name, value in ge.written_attrs(node).items():
            if name not in op.attr:
                write_attr(op.attr[name], value, declared[name].type if name in declared else None)
        for value in node.outputs:
            _add_desc(op.output_desc, value.desc, value.type, node.op_type)
        _add_input_descs(op, node)
        return op

    def _signature(self, node: Node) -> bytes:
        """What all calls of one prototype with the same number of slots share."""
        key = (node.proto, *node.input_counts, None, *node.output_counts)
        if key not in self._signatures:
            op = OpDef(type=node.op_type, has_out_attr=True)
            for name, items in ge.signature_attrs(node).items():
                write_attr(op.attr[name], items)
                op.attr[name].list.ClearField("val_type")
            write_attrs(op.attr, ge.count_attrs(node))
            if node.is_net_output:
                op.is_input_const.extend([False] * len(node.inputs))
                write_attr(op.attr["is_input_const"], list(op.is_input_const), AttrType.ListBool)
                write_attr(op.attr["_datadump_original_op_names"], [], AttrType.ListString)
                write_attr(op.attr["true_branch_stream"], 0)
            self._signatures[key] = _bytes_of(op)
        return self._signatures[key]

    def _place_weights(self, op: Message, graph: Graph, node: Node) -> list[wire.Chunk]:
        """Take the tensor attributes that have data out of `op`, and return them as further fields of it."""
        chunks: list[wire.Chunk] = []
        for name, data in tensor_attrs(node):
            is_weight = name == "value" and node.op_type in ge.DECLARING_TYPES
            if is_weight and not self._weights:
                if node.holds_constant:
                    op.attr.pop(name, None)
            elif data.present and is_weight and self._beside:
                location, length = self._beside.write(graph, node, data)
                write_attrs(op.attr, {"location": location, "length": length})
            elif data.present:
                chunks += _tensor_entry(name, op.attr[name].t, data)
                del op.attr[name]
        return chunks


def _tensor_entry(name: str, tensor: Message, data: TensorData) -> list[wire.Chunk]:
    value_field, tensor_field, data_field = DATA_PATH
    tensor.ClearField("data")
    raw = to_bytes(data)
    value = wire.framed(tensor_field, [_bytes_of(tensor), *(wire.framed(data_field, [raw]) if len(raw) else ())])
    return wire.framed(ATTR_FIELD, [wire.field(1, wire.DELIMITED, encode(name)), *wire.framed(value_field, value)])


def _add_peer_indexes(op: Message, node: Node, readers: Counter[Value | Node]) -> None:
    """For each edge, how many nodes read its source before."""
    indexes = op.attr[PEER_INDEX]
    for source in (*node.inputs, *node.control_inputs)[: len(op.input)]:
        indexes.list.i.append(-1 if source is None else readers[source])
        if source is not None:
            readers[source] += 1


def _add_input_descs(op: Message, node: Node) -> None:
    descs = node.input_descs or {}
    for slot, ((port, _), value) in enumerate(zip(node.input_ports(), node.inputs, strict=False)):
        desc, optional = descs.get(slot), port.kind is Kind.OPTIONAL
        if node.is_input and op.output_desc and not (desc and desc.type != UNKNOWN):
            op.input_desc.append(op.output_desc[0])
            op.input_desc[slot].attr.pop(ge.DECLARED, None)
            write_attrs(op.input_desc[slot].attr, desc.attrs if desc else {})
        elif value is None and optional:
            op.input_desc.append(plain_desc(DataType.DT_UNDEFINED, (), Format.FORMAT_RESERVED, _ND, None, False))
            write_attrs(op.input_desc[slot].attr, desc.attrs if desc else {})
        else:
            _add_desc(op.input_desc, desc, UNKNOWN if value is None else value.type, "", placed=optional)


def _add_desc(descs: Message, desc: Desc | None, inferred: TensorType, op_type: str, *, placed: bool = False) -> None:
    """Append the desc of one port. `op_type` is the node's for an output, and "" for an input."""
    known = declared = desc.type if desc else UNKNOWN
    if inferred.typed and op_type not in ge.DECLARING_TYPES:
        known = declared.filled_from(inferred)
    written = known.filled_from(ge.GE_DEFAULT)
    # GE's shape inference reads the origin shape, and takes an absent one for a scalar's.
    inferred_shape = written.shape if known.ranked else None
    if desc is None:
        descs.append(plain_desc(written.dtype, written.shape, _ND, _ND, inferred_shape, placed))
        return
    if desc.origin_shape == UNKNOWN_RANK and not known.ranked:
        written = TensorType(written.dtype, UNKNOWN_RANK)
    origin_shape = written.shape if desc.origin_shape is None and op_type in INPUT_TYPES else desc.origin_shape
    was_set = declared != UNKNOWN or origin_shape is not None or desc.format is not _ND
    if origin_shape is None and not declared.ranked and desc.format is desc.origin_format:
        origin_shape = inferred_shape
    descs.append(
        plain_desc(written.dtype, written.shape, desc.format, desc.origin_format, origin_shape, placed or was_set)
    )
    attrs: dict[str, Any] = desc.attrs | {"origin_format_is_set": True} if was_set else desc.attrs
    mark = ge.declaration_mark(declared, written, op_type)
    write_attrs(descs[-1].attr, attrs | {ge.DECLARED: mark} if mark else attrs)
