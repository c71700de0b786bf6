"""The ge_onnx dump: GE's nodes and edges as ONNX text, with every attribute, type and source line.

The text is written directly, so the first dump of a program imports neither onnx nor protobuf.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from ge_builder.formats import conventions as ge
from ge_builder.formats.literals import float_text, quote, quote_name
from ge_builder.formats.tensors import byte_size, to_bytes
from ge_builder.ir import UNKNOWN, AttrType, DataType, Desc, Format, Graph, Node, Shape, TensorData, TensorType
from ge_builder.ops.registry import operators

SUBGRAPHS = "_ge_builder_subgraphs"
GRAPH_ATTR = "_ge_builder_graph_attr_"
OPAQUE = "AttrDef"
ELEMENT_TYPES = {
    DataType[f"DT_{name}"]: number
    for number, name in [
        *enumerate(["UNDEFINED", "FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "STRING", "BOOL"]),
        *enumerate(["FLOAT16", "DOUBLE", "UINT32", "UINT64", "COMPLEX64", "COMPLEX128", "BF16", "FLOAT8_E4M3FN"], 10),
        (19, "FLOAT8_E5M2"),
        (22, "INT4"),
    ]
}
_SMALL_TENSOR = 256
_ENCODINGS: dict[AttrType, tuple[str, str, Callable[[Any], str]]] = {
    AttrType.Int: ("i", "INT", str),
    AttrType.Bool: ("i", "INT", lambda value: str(int(value))),
    AttrType.Float: ("f", "FLOAT", float_text),
    AttrType.String: ("s", "STRING", quote),
    AttrType.Type: ("s", "STRING", lambda value: quote(value.name)),
}
_LIST_FIELDS = {"i": "ints", "f": "floats", "s": "strings"}
_TOLD_APART = {AttrType.Bool, AttrType.Type, AttrType.ListBool, AttrType.ListType, AttrType.ListListInt}
"""The kinds that ONNX lacks. The attribute's `doc_string` names them."""


class Detail(Enum):
    WEIGHTS = "attributes, types and all tensors"
    SMALL_TENSORS = "attributes, types, and the tensors that are small enough to be shapes and axes"
    ATTRIBUTES = "attributes and types"
    EDGES = "nodes and edges"


def onnx_text(root: Graph, detail: Detail, producer: str) -> Iterator[str]:
    graphs = ge.members(root)
    # Netron refuses a file whose producer's name is not plain ASCII.
    plain = re.fullmatch(r"[\w .:/-]+", producer, re.ASCII)
    yield f"ir_version: 6\nproducer_name: {quote(producer if plain else 'GE')}\ngraph {{\n"
    yield from _nodes(root, detail, "  ")
    for graph in graphs[1:]:
        yield f'  node {{\n    name: {quote_name(graph.name)}\n    op_type: "subgraph"\n'
        yield '    attribute {\n      name: "graph"\n      g {\n'
        yield from _nodes(graph, detail, " " * 8)
        yield from _interface(graph, detail, " " * 8, [node for node in graph.nodes if node.is_input])
        yield "      }\n      type: GRAPH\n    }\n  }\n"
    yield from _interface(root, detail, "  ", [])
    yield f'}}\nmetadata_props {{\n  key: "{ge.VERSION}"\n  value: "{ge.FORMAT_VERSION}"\n}}\n'


def _nodes(graph: Graph, detail: Detail, indent: str) -> Iterator[str]:
    read = {source for node in graph.nodes for source in (*node.inputs, *node.control_inputs)}
    inner = indent + "  "
    for node in graph.nodes:
        outputs = [value.name for value in node.outputs if value in read] + [f"{node.name}:-1"] * (node in read)
        lines = [f"{indent}node {{\n"]
        lines += [f"{inner}input: {quote_name(edge)}\n" for edge in ge.edges_into(node)]
        lines += [f"{inner}output: {quote_name(edge)}\n" for edge in outputs]
        lines.append(f"{inner}name: {quote_name(node.name)}\n{inner}op_type: {quote_name('ge:' + node.op_type)}\n")
        if detail is not Detail.EDGES:
            attrs = _attrs_of(node)
            if node is graph.nodes[-1]:  # an ONNX graph has no attributes of its own
                attrs |= {GRAPH_ATTR + name: value for name, value in graph.attrs.items()}
            lines += _attributes(attrs, node, detail, inner)
        yield "".join([*lines, f"{indent}}}\n"])


def _attrs_of(node: Node) -> dict[str, Any]:
    attrs = ge.written_attrs(node)
    if node.input_counts or node.output_counts:
        attrs |= ge.count_attrs(node)
    if node.op_type not in operators() or node.proto is not operators()[node.op_type].proto:
        attrs |= ge.signature_attrs(node)
    if node.subgraphs:
        attrs[SUBGRAPHS] = [graph.name for graph in node.subgraphs]
    for slot, source in enumerate(node.inputs):
        desc = (node.input_descs or {}).get(slot)
        if source or desc:
            attrs |= _desc_attrs("input", slot, desc, source.type if source else UNKNOWN, "")
    for value in node.outputs:
        inferred = UNKNOWN if node.op_type in ge.DECLARING_TYPES else value.type
        attrs |= _desc_attrs("output", value.index, value.desc, inferred, node.op_type)
    return attrs


def _desc_attrs(side: str, slot: int, desc: Desc | None, inferred: TensorType, op_type: str) -> dict[str, Any]:
    declared = desc.type if desc else UNKNOWN
    written = declared.filled_from(inferred)
    dtype = "DT_BFLOAT16" if written.dtype is DataType.DT_BF16 else written.dtype.name
    parts: dict[str, Any] = {"dtype": dtype, "shape": list(ge.storable(written.shape))}
    if desc is not None:
        if (desc.format, desc.origin_format) != (Format.FORMAT_ND, Format.FORMAT_ND):
            parts |= {"layout": ge.layout_name(desc.format), "origin_layout": ge.layout_name(desc.origin_format)}
        if desc.origin_shape not in (None, written.shape):
            parts["origin_shape"] = list(desc.origin_shape or ())
        parts |= {f"attr_{name}": value for name, value in desc.attrs.items()}
        if mark := ge.declaration_mark(declared, written, op_type):
            parts[f"attr_{ge.DECLARED}"] = mark
    return {f"{side}_desc_{name}:{slot}": value for name, value in parts.items()}


def _attributes(attrs: Mapping[str, Any], node: Node, detail: Detail, indent: str) -> list[str]:
    flat: dict[str, Any] = {}
    for name, value in attrs.items():
        flat |= _tensor_attrs(name, value, detail) if isinstance(value, TensorData) else {name: value}
    declared = node.proto.attr
    return [
        _attribute(name, flat[name], declared[name].type if name in declared else None, indent) for name in sorted(flat)
    ]


def _tensor_attrs(name: str, data: TensorData, detail: Detail) -> dict[str, Any]:
    parts: dict[str, Any] = {"desc_dtype": data.dtype.name, "desc_layout": ge.layout_name(data.format)}
    if data.shape:
        parts["desc_shape"] = list(data.shape)
    small = data.array is not None and byte_size(data.dtype, data.shape) <= _SMALL_TENSOR
    if (detail is Detail.WEIGHTS and data.present) or (detail is Detail.SMALL_TENSORS and small):
        parts["data"] = to_bytes(data)
    return {f"{name}_{part}": value for part, value in parts.items()}


def _attribute(name: str, value: Any, declared: AttrType | None, indent: str) -> str:
    kind = ge.attr_type(value, declared)
    note = kind.name if kind and kind in _TOLD_APART else ""
    if isinstance(value, ge.Opaque):
        value, note = opaque_text(value), OPAQUE
    elif kind is AttrType.ListListInt:
        value = json.dumps(value)
    if kind is None or kind is AttrType.ListListInt:
        kind = AttrType.String
    field, onnx_type, spell = _ENCODINGS[AttrType[kind.name.removeprefix("List")]]
    if isinstance(value, list):
        lines, onnx_type = [f"{_LIST_FIELDS[field]}: {spell(item)}" for item in value], f"{onnx_type}S"
    else:
        lines = [f"{field}: {spell(value)}"]
    lines = [f"name: {quote_name(name)}", *lines, *[f'doc_string: "{note}"'] * bool(note), f"type: {onnx_type}"]
    return f"{indent}attribute {{\n{indent}  " + f"\n{indent}  ".join(lines) + f"\n{indent}}}\n"


def opaque_text(value: ge.Opaque) -> str:
    from ge_builder.formats import schema, text

    return "".join(text.render(value.serialised, schema.AttrDef.DESCRIPTOR))


def _interface(graph: Graph, detail: Detail, indent: str, inputs: Sequence[Node]) -> Iterator[str]:
    yield f"{indent}name: {quote_name(graph.name)}\n"
    entries = [("input", node.name, node.outputs[0].type) for node in inputs]
    # GE names an output after its node, which matches no edge, so Netron leaves it dangling.
    entries += [("output", value.name, value.type) for value in dict.fromkeys(graph.outputs)]
    if detail is not Detail.EDGES:
        read = {value: None for node in graph.nodes for value in node.inputs if value is not None}
        entries += [("value_info", value.name, value.type) for value in read]
    for field, name, x in entries:
        inner = indent + "  "
        yield f"{indent}{field} {{\n{inner}name: {quote_name(name)}\n{_type(x.dtype, x.shape, inner)}{indent}}}\n"


@functools.lru_cache(maxsize=1024)
def _type(dtype: DataType, shape: Shape, indent: str) -> str:
    lines = [f"    elem_type: {ELEMENT_TYPES.get(dtype, 0)}"]
    if TensorType(dtype, shape).ranked:
        lines.append("    shape {")
        for size in ge.storable(shape):
            lines += ["      dim {", '        dim_param: "?"' if size < 0 else f"        dim_value: {size}", "      }"]
        lines.append("    }")
    return "".join(f"{indent}{line}\n" for line in ("type {", "  tensor_type {", *lines, "  }", "}"))
