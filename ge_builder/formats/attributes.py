"""Attribute values and tensor descs, to and from `AttrDef` and `TensorDescriptor`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ge_builder.error import FormatError
from ge_builder.formats.conventions import DECLARED, Opaque, attr_type, layout_name, layout_named, storable
from ge_builder.formats.literals import decode, encode
from ge_builder.formats.schema import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE, Message, TensorDescriptor
from ge_builder.formats.tensors import byte_size, from_bytes, to_bytes
from ge_builder.ir import UNKNOWN_RANK, AttrType, DataType, Desc, Format, Shape, TensorData, TensorType
from ge_builder.ir.dtypes import COMPUTABLE

_FIELDS = {AttrType.Int: "i", AttrType.Float: "f", AttrType.String: "s", AttrType.Bool: "b", AttrType.Type: "dt"}
_LISTS = {
    AttrType.ListString: ("s", "VT_LIST_STRING"),
    AttrType.ListInt: ("i", "VT_LIST_INT"),
    AttrType.ListFloat: ("f", "VT_LIST_FLOAT"),
    AttrType.ListBool: ("b", "VT_LIST_BOOL"),
    AttrType.ListType: ("dt", "VT_LIST_DATA_TYPE"),
}
_READERS: dict[str, Callable[[Any], Any]] = {"i": int, "f": float, "s": decode, "b": bool, "dt": DataType}
_DESC_BOOKKEEPING = {
    DECLARED,
    "format_for_int",
    "origin_data_type",
    "origin_format",
    "origin_format_for_int",
    "origin_format_is_set",
    "origin_shape",
    "origin_shape_initialized",
    "placement",
    "shape_range",
}
_MOST_AXES = 64


def write_attr(target: Message, value: Any, declared: AttrType | None = None) -> None:
    """Fill an `AttrDef` with a value. A tensor gets only its desc here; `write_attrs` adds its data."""
    kind = attr_type(value, declared)
    if kind is None:
        target.MergeFromString(value.serialised)
    elif kind in _FIELDS:
        setattr(target, _FIELDS[kind], encode(value) if kind is AttrType.String else value)
    elif kind in _LISTS:
        name, target.list.val_type = _LISTS[kind]
        getattr(target.list, name).extend(map(encode, value) if kind is AttrType.ListString else value)
    elif kind is AttrType.ListListInt:
        target.list_list_int.SetInParent()
        for row in value:
            target.list_list_int.list_list_i.add(list_i=row)
    else:
        target.t.desc.CopyFrom(plain_desc(value.dtype, value.shape, value.format, value.format, value.shape, True))
        target.t.desc.real_dim_cnt = len(value.shape)


def write_attrs(target: Message, attrs: Mapping[str, Any]) -> None:
    """Fill the map of a graph or a desc, with the tensors' data."""
    for name, value in attrs.items():
        target[name].Clear()
        write_attr(target[name], value)
        if isinstance(value, TensorData) and value.present:
            target[name].t.data = bytes(to_bytes(value))


def read_attr(source: Message) -> Any:
    kind = source.WhichOneof("value")
    if kind == "t":
        return read_tensor(source.t.desc, source.t.data)
    if kind == "list_list_int":
        return [list(row.list_i) for row in source.list_list_int.list_list_i]
    try:
        if kind in _READERS:
            return _READERS[kind](getattr(source, kind))
        if kind == "list":
            filled = [(field.name, items) for field, items in source.list.ListFields() if field.name != "val_type"]
            if not filled:
                return []
            if len(filled) == 1 and filled[0][0] in _READERS:
                return list(map(_READERS[filled[0][0]], filled[0][1]))
    except ValueError:  # a dtype of a later release
        pass
    return Opaque(source.SerializeToString(deterministic=True))


def read_attrs(source: Message, skipped: Collection[str] = ()) -> dict[str, Any]:
    return {name: read_attr(source[name]) for name in sorted(source) if name not in skipped}


def read_tensor(desc: Message, data: bytes | memoryview) -> TensorData:
    """The result has no array unless `data` is what the desc calls for."""
    x = written_type(desc)
    tensor = TensorData(x.dtype, x.shape, format=_read_layout(desc, "format_for_int", desc.layout))
    if can_hold(tensor, len(data)):
        tensor.array = from_bytes(data, x.dtype, x.shape)
    return tensor


def can_hold(tensor: TensorData, size: int) -> bool:
    """Whether `size` bytes make an array of the tensor's type."""
    if tensor.dtype not in COMPUTABLE or not tensor.type.static:
        return False
    addressable = byte_size(tensor.dtype, tuple(max(n, 1) for n in tensor.shape)) < 2**61
    return addressable and size == byte_size(tensor.dtype, tensor.shape)


@functools.lru_cache(maxsize=1024)
def plain_desc(
    dtype: DataType, shape: Shape, layout: Format, origin_layout: Format, origin_shape: Shape | None, placed: bool
) -> Message:
    """A desc as GE's builder writes it, which callers copy. It is `placed` once it has passed through GE's API."""
    desc = TensorDescriptor(dtype=NUMBER_OF_DTYPE.get(dtype, 0), layout=layout_name(layout), device_type="NPU")
    desc.shape.SetInParent()
    desc.shape.dim.extend(storable(shape))
    attrs: dict[str, Any] = {
        "format_for_int": int(layout),
        "origin_format": layout_name(origin_layout),
        "origin_format_for_int": int(origin_layout),
        "origin_shape_initialized": origin_shape is not None,
    }
    if origin_shape is not None:
        attrs["origin_shape"] = list(storable(origin_shape))
    if placed:
        attrs["placement"] = 0
        desc.attr["shape_range"].list_list_int.SetInParent()
    write_attrs(desc.attr, attrs)
    return desc


def written_type(desc: Message) -> TensorType:
    shape = tuple(desc.shape.dim)
    if min(shape, default=0) < -2 or len(shape) > _MOST_AXES:
        raise FormatError(f"{list(shape)!s:.80} is not a shape")
    return TensorType(DTYPE_OF_NUMBER.get(desc.dtype, DataType.DT_UNDEFINED), UNKNOWN_RANK if -2 in shape else shape)


def _read_layout(desc: Message, number_attr: str, name: str) -> Format:
    if number_attr not in desc.attr:
        return layout_named(name)
    number = desc.attr[number_attr].i & 0xFF  # the higher bits hold block sizes
    return Format(number) if number < Format.FORMAT_END else Format.FORMAT_ND


def read_desc(source: Message) -> tuple[TensorType, str, Desc]:
    """The type as written, the `DECLARED` mark, and the rest as a `Desc` that declares no type."""
    attrs = source.attr
    desc = Desc(format=_read_layout(source, "format_for_int", source.layout))
    origin_layout = decode(attrs["origin_format"].s) if "origin_format" in attrs else ""
    desc.origin_format = _read_layout(source, "origin_format_for_int", origin_layout)
    if "origin_shape" in attrs and "origin_shape_initialized" in attrs and attrs["origin_shape_initialized"].b:
        desc.origin_shape = tuple(attrs["origin_shape"].list.i)
    desc.attrs = read_attrs(attrs, _DESC_BOOKKEEPING)
    return written_type(source), decode(attrs[DECLARED].s) if DECLARED in attrs else "", desc
