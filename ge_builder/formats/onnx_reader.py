"""A ge_onnx dump, ours or GE's, as a graph. It is turned into a `ModelDef` first, which has the one reader."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx

from ge_builder.error import FormatError
from ge_builder.formats import conventions as ge
from ge_builder.formats import text
from ge_builder.formats.attributes import write_attr
from ge_builder.formats.literals import decode, encode
from ge_builder.formats.model_reader import read_model, require_version
from ge_builder.formats.onnx_writer import GRAPH_ATTR, OPAQUE, SUBGRAPHS
from ge_builder.formats.schema import NUMBER_OF_DTYPE, AttrDef, Message, ModelDef
from ge_builder.formats.signatures import list_of, records_signature
from ge_builder.ir import UNKNOWN_RANK, AttrType, DataType, Graph
from ge_builder.ir.graph import INPUT_TYPES
from ge_builder.ops.inference.attrs import BAD_VALUE, CONVERTERS
from ge_builder.ops.registry import operators

_DESC_PART = re.compile(r"(input|output)_desc_(.+):([0-9]{1,5})((?:_desc_[a-z_]+|_data)?)", re.DOTALL)
_WHOLE_DESC = re.compile(r"(input|output)_desc_([0-9]{1,5})")
_MOST_OUTPUTS = 1 << 16
_OP_FIELDS = {
    *("id", "stream_id", "input_name", "src_name", "dst_name", "src_index", "dst_index", "input_i", "output_i"),
    *("workspace", "workspace_bytes", "is_input_const", "send_event_id_list", "recv_event_id_list", "attr_groups"),
}
"""Fields of an `OpDef` that GE writes as attributes."""
_DTYPES = {**DataType.__members__, "DT_BFLOAT16": DataType.DT_BF16}
_ADVICE = "Use save_to_air, or the ge_proto dump of DUMP_GE_GRAPH=1"


def read_onnx(content: bytes, folder: str) -> Graph:
    source = onnx.ModelProto.FromString(text.parse(content, onnx.ModelProto.DESCRIPTOR))
    versions = [entry.value for entry in source.metadata_props if entry.key == ge.VERSION]
    require_version(max((int(x) for x in versions if x[:9].isdecimal() and len(x) < 10), default=0))
    if not source.HasField("graph"):
        raise FormatError("it holds no graph, so it is truncated or not a GE graph file")
    if not versions and source.graph.node and not any(_name(x.op_type).startswith("ge:") for x in source.graph.node):
        from ge_builder.formats.standard_onnx.model import convert_model

        return convert_model(source, folder)
    subgraphs = [x.g for node in source.graph.node if node.op_type == "subgraph" for x in node.attribute[:1]]
    converter = _Converter(by_ge=not versions)
    for graph in (source.graph, *subgraphs):
        converter.add_graph(graph)
    if reason := converter.what_is_missing():
        converter.model.graph[0].attr[ge.INCOMPLETE].s = encode(f"{reason}. {_ADVICE}")
    return read_model(converter.model.SerializeToString(), folder, keep=False)


def _name(value: str | bytes) -> str:
    if isinstance(value, bytes):  # how protobuf hands over a string field that is not UTF-8
        raise FormatError(f"the name {value!r:.80} is not UTF-8")
    return value


class _Converter:
    def __init__(self, *, by_ge: bool) -> None:
        self.model = ModelDef()
        self._by_ge = by_ge
        self._has_attrs = self._has_strings = False

    def add_graph(self, source: Message) -> None:
        graph = self.model.graph.add(name=_name(source.name))
        index = 0
        for node in source.node:
            if node.op_type == "subgraph":
                continue
            if not _name(node.op_type).startswith("ge:"):
                raise FormatError(f'it mixes a GE dump with standard ONNX: its operator "{node.op_type}" lacks "ge:"')
            op = graph.op.add(name=_name(node.name), type=node.op_type[3:], input=map(_name, node.input))
            try:
                self._fill(op, node, graph)
            except (KeyError, ValueError, RecursionError, *BAD_VALUE) as error:
                raise FormatError(f"{op.name} has a malformed attribute: {error}") from None
            if op.type in INPUT_TYPES:
                if "index" not in op.attr:
                    op.attr["index"].i = index
                index += 1

    def _fill(self, op: Message, node: Message, graph: Message) -> None:
        self._has_attrs |= bool(node.attribute)
        attrs = {_name(attribute.name): _value(attribute) for attribute in node.attribute}
        _add_descs(op, node, attrs)
        op.subgraph_name.extend(list_of(str, attrs.pop(SUBGRAPHS, None)))
        graph_attrs = {name: attrs.pop(name) for name in list(attrs) if name.startswith(GRAPH_ATTR)}
        _write_all(graph.attr, {name.removeprefix(GRAPH_ATTR): value for name, value in graph_attrs.items()})
        if self._by_ge:
            attrs = {name: value for name, value in attrs.items() if name not in _OP_FIELDS}
            self._has_strings |= any(map(_only_at_level_1, attrs.items()))
            _restore_kinds(op.type, attrs)
        _write_all(op.attr, attrs)

    def what_is_missing(self) -> str:
        """Which attributes this dump may have left out. Running with their defaults would give wrong numbers."""
        ops = [op for graph in self.model.graph for op in graph.op]
        if not self._has_attrs:
            return "its ge_onnx dump has nodes and edges, but no attributes" if ops else ""
        dropped = {AttrType.Type, AttrType.ListType}
        if not self._has_strings:
            dropped |= {AttrType.String, AttrType.ListString}
        for op in ops if self._by_ge else ():
            if op.type in operators() and op.type not in ge.DECLARING_TYPES:
                proto = operators()[op.type].proto
                if lost := [attr.name for attr in proto.attrs if attr.type in dropped]:
                    return f"GE's ge_onnx dump leaves out attributes such as {lost[0]} of {op.name}"
                if proto.subgraphs:
                    return f"GE's ge_onnx dump does not say which subgraphs {op.name} calls"
        return ""


def _only_at_level_1(attr: tuple[str, Any]) -> bool:
    name, value = attr
    is_text = ge.attr_type(value) in (AttrType.String, AttrType.ListString)
    return is_text and not records_signature(name) and "_desc_" not in name


def _value(attribute: Message) -> Any:
    kinds, note = onnx.AttributeProto, attribute.doc_string
    if note == OPAQUE:
        serialised = text.parse(attribute.s, AttrDef.DESCRIPTOR)
        return ge.Opaque(AttrDef.FromString(serialised).SerializeToString(deterministic=True))
    if note == AttrType.ListListInt.name:
        return CONVERTERS[AttrType.ListListInt](json.loads(attribute.s))
    if attribute.type == kinds.INT:
        return bool(attribute.i) if note == AttrType.Bool.name else attribute.i
    if attribute.type == kinds.INTS:
        return list(map(bool if note == AttrType.ListBool.name else int, attribute.ints))
    if attribute.type in (kinds.FLOAT, kinds.FLOATS):
        return attribute.f if attribute.type == kinds.FLOAT else list(attribute.floats)
    if attribute.type == kinds.STRING:
        return DataType[decode(attribute.s)] if note == AttrType.Type.name else decode(attribute.s)
    if attribute.type == kinds.STRINGS:
        strings = list(map(decode, attribute.strings))
        return [DataType[name] for name in strings] if note == AttrType.ListType.name else strings
    raise ValueError(f'"{attribute.name}" is of a type that GE does not write')


def _restore_kinds(op_type: str, attrs: dict[str, Any]) -> None:
    """Give attributes their kinds back: GE writes a bool as an int, and a list of lists row by row."""
    for attr in operators()[op_type].proto.attrs if op_type in operators() else ():
        if attr.type in (AttrType.Bool, AttrType.ListBool) and attr.name in attrs:
            attrs[attr.name] = CONVERTERS[attr.type](attrs[attr.name])
        elif attr.type is AttrType.ListListInt:
            row_name = re.compile(rf"{attr.name}_([0-9]{{1,4}})")
            rows = {int(match[1]): attrs.pop(name) for name in list(attrs) if (match := row_name.fullmatch(name))}
            if rows:
                attrs[attr.name] = [list_of(int, rows.get(row)) for row in range(max(rows) + 1)]


def _write_all(target: Message, attrs: dict[str, Any]) -> None:
    """Fill an `attr` map. A tensor `x` is spread over `x_desc_dtype`, `x_desc_shape`, `x_data` and so on."""
    for name in [name.removesuffix("_desc_dtype") for name in attrs if name.endswith("_desc_dtype")]:
        parts = ("dtype", "shape", "layout", "device_type")
        found = {part: attrs.pop(key) for part in parts if (key := f"{name}_desc_{part}") in attrs}
        _write_desc(target[name].t.desc, {"shape": []} | found)
        target[name].t.data = encode(str(attrs.pop(f"{name}_data", "")))
    for name, value in attrs.items():
        write_attr(target[name], value)


def _add_descs(op: Message, node: Message, attrs: dict[str, Any]) -> None:
    """Move the attributes that describe slots from `attrs` into `op`."""
    parts: dict[str, dict[int, dict[str, Any]]] = {"input": defaultdict(dict), "output": defaultdict(dict)}
    for name in list(attrs):
        if match := _DESC_PART.fullmatch(name):
            parts[match[1]][int(match[3])][match[2] + match[4]] = attrs.pop(name)
        elif match := _WHOLE_DESC.fullmatch(name):
            parts[match[1]][int(match[2])] = _from_json(attrs.pop(name))
    indexes = (_name(edge).rpartition(":")[2] for edge in node.output)
    counts = {
        "input": sum(not edge.endswith(":-1") for edge in op.input),
        "output": max((int(index[:9]) + 1 for index in indexes if index.isdecimal()), default=0),
    }
    for side, descs in (("input", op.input_desc), ("output", op.output_desc)):
        count = max(counts[side], attrs.pop(f"{side}_desc_nums", 0), max(parts[side], default=-1) + 1)
        if count > max(_MOST_OUTPUTS, len(op.input)):
            raise ValueError(f"it claims {count} {side}s")
        for slot in range(count):
            _write_desc(descs.add(), parts[side].get(slot, {}))


def _from_json(document: str) -> dict[str, Any]:
    """Read descs that are JSON objects, as GE writes them for a node of 20 slots or more."""
    parts = dict(json.loads(document))
    for name in ("shape", "origin_shape"):
        if isinstance(parts.get(name), str):
            parts[name] = [int(size) for size in re.findall(r"-?[0-9]+", parts[name])]
    return {name: value for name, value in parts.items() if not str(name).startswith("attr_")}


def _write_desc(desc: Message, parts: Mapping[str, Any]) -> None:
    desc.dtype = NUMBER_OF_DTYPE.get(_DTYPES.get(parts.get("dtype", ""), DataType.DT_UNDEFINED), 0)
    desc.shape.dim.extend(parts.get("shape", UNKNOWN_RANK))
    desc.layout = parts.get("layout", "ND")
    attrs = {name.removeprefix("attr_"): value for name, value in parts.items() if name.startswith("attr_")}
    if "origin_layout" in parts:
        attrs["origin_format"] = parts["origin_layout"]
    if parts.get("origin_shape"):
        attrs |= {"origin_shape": list_of(int, parts["origin_shape"]), "origin_shape_initialized": True}
    _write_all(desc.attr, attrs)
