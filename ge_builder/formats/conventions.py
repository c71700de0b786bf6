"""What GE's file formats have in common, and the attributes that we add to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ge_builder._source import Source
from ge_builder.error import FormatError
from ge_builder.formats.origins import origin_text
from ge_builder.ir import (
    UNKNOWN,
    UNKNOWN_RANK,
    AttrType,
    DataType,
    Format,
    Graph,
    Kind,
    Node,
    Port,
    Shape,
    TensorData,
    TensorType,
)
from ge_builder.ir.graph import CONST_TYPES, INPUT_TYPES
from ge_builder.ops.inference.infer import ensure_inferred

FORMAT_VERSION = 1
VERSION = "_ge_builder_format"
SOURCE = "_ge_builder_source"
SCOPE = "_ge_builder_scope"
DECLARED = "_ge_builder_declared"
INCOMPLETE = "_ge_builder_incomplete"
ORIGIN = "_ge_builder_origin"

DECLARING_TYPES = INPUT_TYPES | CONST_TYPES | {"Variable"}
"""The operators whose output desc is a declaration. On any other it is GE's default, or was inferred."""
GE_DEFAULT = TensorType(DataType.DT_FLOAT, ())

_LAYOUTS = {layout: layout.name.removeprefix("FORMAT_").removeprefix("HASHTABLE_") for layout in Format} | {
    Format.FORMAT_RESERVED: "FORMAT_RESERVED",
    Format.FORMAT_FRACTAL_DECONV_SP_STRIDE8_TRANS: "DECONV_SP_STRIDE8_TRANS",
}
_FORMATS = {name: layout for layout, name in _LAYOUTS.items()}
_SCALAR_TYPES = (
    (bool, AttrType.Bool),
    (DataType, AttrType.Type),
    (int, AttrType.Int),
    (float, AttrType.Float),
    (str, AttrType.String),
    (TensorData, AttrType.Tensor),
)


class Opaque(NamedTuple):
    """An attribute of a kind that graphs here don't compute with, as a serialised `AttrDef`."""

    serialised: bytes


def attr_type(value: Any, declared: AttrType | None = None) -> AttrType | None:
    """The kind of an attribute's value, or None for an `Opaque`. An empty list is of the `declared` kind."""
    if not isinstance(value, list):
        return next((kind for python_type, kind in _SCALAR_TYPES if isinstance(value, python_type)), None)
    if not value:
        return declared if declared and declared.name.startswith("List") else AttrType.ListInt
    item = attr_type(value[0])
    return item and AttrType[f"List{item.name}"]


def layout_name(layout: Format) -> str:
    return _LAYOUTS[layout]


def layout_named(name: str) -> Format:
    return _FORMATS.get(name, Format.FORMAT_ND)


def members(root: Graph) -> list[Graph]:
    """The root and its subgraphs, with their types inferred, once it is sure that a file can tell their nodes apart."""
    graphs = [root, *root.subgraphs()]
    ensure_inferred(root)
    for graph in graphs:
        for loose in graph.loose_subgraphs:
            ensure_inferred(loose)
        if len({node.name for node in graph.nodes}) < len(graph.nodes):
            [(name, _)] = Counter(node.name for node in graph.nodes).most_common(1)
            raise FormatError(f'graph "{graph.name}" has several nodes named "{name}"; rename one')
    return graphs


def edges_into(node: Node) -> list[str]:
    data = ["" if value is None else value.name for value in node.inputs]
    return data + [f"{before.name}:-1" for before in node.control_inputs]


def slot_names(ports: Sequence[Port], counts: Sequence[int]) -> list[str]:
    lengths = iter(counts)
    return [
        f"{port.name}{suffix}"
        for port in ports
        for suffix in (range(next(lengths, 0)) if port.kind is Kind.DYNAMIC else ("",))
    ]


def ir_attr_names(node: Node) -> list[str]:
    """The names of a node's IR attributes as GE's builder records them: for a Variable, only the index."""
    return ["index"] if node.is_variable else [attr.name for attr in node.proto.attrs]


def count_attrs(node: Node) -> dict[str, Any]:
    """The attributes that give the length of each dynamic port."""
    attrs: dict[str, Any] = {}
    for side, ports, counts in _sides(node):
        dynamic = (port for port in ports if port.kind is Kind.DYNAMIC)
        attrs |= {f"__dynamic_{side}_{port.name}_cnt": count for port, count in zip(dynamic, counts, strict=False)}
    return attrs


def signature_attrs(node: Node) -> dict[str, list[Any]]:
    """The attributes that give the prototype and the names of the slots."""
    attrs: dict[str, list[Any]] = {"_ir_attr_names": ir_attr_names(node)}
    attrs["_opt_input"] = sorted(port.name for port in node.proto.inputs if port.kind is Kind.OPTIONAL)
    for side, ports, counts in _sides(node):
        slots = sorted((name, slot) for slot, name in enumerate(slot_names(ports, counts)))
        attrs[f"_{side}_name_key"] = [name for name, _ in slots]
        attrs[f"_{side}_name_value"] = [slot for _, slot in slots]
        attrs[f"_ir_{side}s_key"] = [port.name for port in ports]
        attrs[f"_ir_{side}s_value"] = [
            int(port.kind if side == "input" else port.kind is Kind.DYNAMIC) for port in ports
        ]
    return {name: items for name, items in attrs.items() if items}


def _sides(node: Node) -> list[tuple[str, Sequence[Port], Sequence[int]]]:
    return [("input", node.proto.inputs, node.input_counts), ("output", node.proto.outputs, node.output_counts)]


def subgraph_roles(node: Node) -> list[str]:
    """The IR name of each of the node's subgraphs."""
    names: list[str] = []
    for role in node.proto.subgraphs:
        count = len(node.subgraphs) - len(node.proto.subgraphs) + 1
        names += [f"{role.name}{k}" for k in range(count)] if role.dynamic else [role.name]
    return names if len(names) == len(node.subgraphs) else [f"_graph_{k}" for k in range(len(node.subgraphs))]


def written_attrs(node: Node) -> dict[str, Any]:
    """The node's attributes, with those that keep its line, its scope and its weight's origin."""
    attrs = dict(node.attrs)
    if node.source:
        attrs[SOURCE] = f"{node.source.file}:{node.source.line}"
    if node.scope:
        attrs[SCOPE] = node.scope
    if isinstance(weight := attrs.get("value"), TensorData) and weight.origin is not None:
        attrs[ORIGIN] = origin_text(weight.origin)
        if not weight.present:
            del attrs["value"]
    return attrs


def parse_source(text: object) -> Source | None:
    file, _, line = str(text).rpartition(":")
    return Source(file, int(line)) if file and line.isdecimal() and len(line) < 10 else None


def storable(shape: Shape) -> Shape:
    """A shape rule can multiply sizes past what a file's int64 holds."""
    return tuple(size if size < 2**63 else -1 for size in shape)


def meaning(written: TensorType, op_type: str) -> TensorType:
    """What a desc with no mark says. GE writes no shape as `[]`, and no dtype as float32."""
    if written.shape or op_type in CONST_TYPES:
        return written
    return UNKNOWN if written == GE_DEFAULT else TensorType(written.dtype, UNKNOWN_RANK)


def declaration_mark(declared: TensorType, written: TensorType, op_type: str) -> str:
    """The value of `DECLARED` for a desc, or "" where a reader needs none. `op_type` is "" for an input."""
    if declared == (meaning(written, op_type) if op_type in DECLARING_TYPES else UNKNOWN):
        return ""
    return ",".join(["dtype"] * declared.typed + ["shape"] * declared.ranked) or "nothing"


def marked_part(written: TensorType, mark: str) -> TensorType:
    return TensorType(
        written.dtype if "dtype" in mark else DataType.DT_UNDEFINED, written.shape if "shape" in mark else UNKNOWN_RANK
    )
