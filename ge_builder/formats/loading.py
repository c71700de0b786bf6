"""Recognise a graph file by its content, and read it."""

from __future__ import annotations

import codecs
import itertools
import mmap
import os
import re
import stat

from google.protobuf.message import DecodeError

from ge_builder.error import FormatError
from ge_builder.formats import text, wire
from ge_builder.formats.model_reader import read_model
from ge_builder.formats.schema import GRAPH_FIELD, GraphDef, ModelDef
from ge_builder.ir import Graph

_HEAD = 4096
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_BARE_OP = re.compile(rb"^op:? ?\{", re.MULTILINE)
"""torchair dumps a `GraphDef` by itself, so its operators stand at the top level."""
_FOREIGN = {
    b"IMOD": "a compiled .om model",
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}


def read_file(path: str, *, only_air: bool) -> Graph:
    try:
        return _read(_content(path), os.path.dirname(os.path.abspath(path)), only_air)
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename not in (None, path) else f"{error.strerror}"
    except (DecodeError, UnicodeError):
        cause = "it does not fit GE's schema, so it is damaged or not a GE graph file"
    except FormatError as error:
        cause = str(error)
    raise FormatError(f"can't load {path}: {cause}")


def _content(path: str) -> memoryview:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISCHR(status.st_mode):
            raise FormatError("it is a device, not a file")
        if stat.S_ISREG(status.st_mode) and status.st_size > 1 << 20:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return memoryview(file.read())


def _read(content: memoryview, folder: str, only_air: bool) -> Graph:
    if bytes(content[:2]) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        content = memoryview(str(content, "utf-16").encode())
    if bytes(content[:3]) == codecs.BOM_UTF8:
        content = content[3:]
    head = bytes(content[:_HEAD])
    if not head.strip() and len(content) <= _HEAD:
        raise FormatError("it is empty")
    if head.startswith(b"\x08"):  # the tag of `ModelProto.ir_version`
        if only_air:
            raise FormatError("it is standard ONNX, and load_from_air reads only .air; use ge_builder.load")
        from ge_builder.formats.standard_onnx.model import read_standard_onnx

        return read_standard_onnx(content, folder)
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise FormatError(f"it is not a GE graph file, but {what}")
    if _CONTROL.search(head) or head.startswith(b":"):  # the colon is the tag of `ModelDef.graph`
        return read_model(content, folder)
    if head.lstrip().startswith(b'graph("'):
        raise FormatError("it is a readable dump, which is write-only; load the .air, ge_proto or ge_onnx file")
    source = bytes(content).rstrip(b"\x1a")
    source = source if b"\n" in head else source.replace(b"\r", b"\n")
    names = list(itertools.islice(text.field_names(source), 1 << 10))
    is_bare_graph = bool(_BARE_OP.search(source, 0, 1 << 20)) and b"graph" not in names and b"type" in names
    if b"graph" not in names and not is_bare_graph:
        if names[:3] == [b"node", b"name", b"op"]:
            what = "TensorFlow text, such as torchair writes for viewing"
            raise FormatError(f'it is not a GE graph file, but {what}; there, dump the type "txt"')
        raise FormatError("it is not a GE graph file: neither .air, ge_proto nor ge_onnx")
    if only_air:
        raise FormatError("it is text, and load_from_air reads only what save_to_air wrote; use ge_builder.load")
    if is_bare_graph:
        chunks = wire.framed(GRAPH_FIELD, [text.parse(source, GraphDef.DESCRIPTOR)])
        return read_model(memoryview(b"".join(chunks)), folder)
    if next((name for name in names if name in (b"ir_version", b"node", b"op")), b"op") == b"op":
        return read_model(memoryview(text.parse(source, ModelDef.DESCRIPTOR)), folder)
    from ge_builder.formats.onnx_reader import read_onnx

    return read_onnx(source, folder)
