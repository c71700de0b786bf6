"""The arrays behind Const and FileConstant nodes."""

from __future__ import annotations

import os
import weakref

import numpy as np

from ge_builder._source import warn
from ge_builder.error import FormatError, GeError, PortabilityWarning
from ge_builder.formats.external import path_inside
from ge_builder.formats.tensors import byte_size, view_bytes
from ge_builder.ir import Array, Node, TensorData
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ops.base import MAY_DIFFER

_loaded: weakref.WeakKeyDictionary[TensorData, weakref.ref[Array]] = weakref.WeakKeyDictionary()


def constant_array(node: Node, folder: str) -> Array:
    """`folder` is that of the graph's file, which a weight's path must not leave; empty for a graph built here."""
    if node.is_file_constant:
        return _map_file(node, folder)
    data: TensorData | None = node.attrs.get("value")
    array = None if data is None else _shared(data)
    if array is None and data is not None and data.origin is not None:
        raise GeError(
            f"{node.label} has no data, so the graph can be viewed and checked but not run. It was made from a Weight "
            "with no read function, or from a tensor on torch's meta device; build the graph with the real weights"
        )
    if array is None:
        raise GeError(
            f"{node.label} has no data, so the graph can be viewed and checked but not run. Give it value=. A text "
            "dump leaves the weights out: use save_to_air, or DUMP_GE_GRAPH=1"
        )
    return array


def _shared(data: TensorData) -> Array | None:
    """A lazy weight is read once for all the plans that hold it at one time."""
    if data.array is not None:
        return data.array
    if (array := _loaded[data]() if data in _loaded else None) is None and (array := data.read()) is not None:
        array.flags.writeable = False
        _loaded[data] = weakref.ref(array)
    return array


def _map_file(node: Node, folder: str) -> Array:
    x = node.outputs[0].type
    name = node.attrs.get("location") or node.attrs.get("file_path")
    offset, needed = node.attrs.get("offset", 0), byte_size(x.dtype, x.shape)
    if not name and (file_id := node.attrs.get("file_id")):
        raise GeError(f'{node.label}: the option "ge.exec.value_bins" lists no file for its file_id {file_id!r}')
    if not isinstance(name, str) or "\0" in name or not isinstance(offset, int) or offset < 0:
        raise GeError(f"{node.label} names no file; give it file_path, and any offset as a number of bytes from 0")
    if offset and not node.attrs.get("location"):
        warn(f"{node.label} {MAY_DIFFER}: GE takes offset only beside location", PortabilityWarning, node.source)
    if node.attrs.get("length") not in (None, 0, needed):
        raise GeError(f"{node.label}: length is {node.attrs['length']} bytes, but {x} takes {needed}")
    try:
        path = path_inside(folder, name) if folder else name
        if (size := os.path.getsize(path)) < offset + needed:
            raise GeError(f"{node.label}: {x} takes {needed} bytes from offset {offset}, but {path} has only {size}")
        if not needed:
            return np.empty(x.shape, to_numpy(x.dtype))
        return view_bytes(np.asarray(np.memmap(path, np.uint8, "r", offset, (needed,))), x.dtype, x.shape)
    except FormatError as error:
        raise FormatError(f"{node.label}: {error}") from None
    except OSError as error:
        raise GeError(f"{node.label}: can't read {path}: {error.strerror}") from None
