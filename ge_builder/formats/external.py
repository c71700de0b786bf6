"""Weights that lie in files beside a model, because protobuf stops at 2 GB."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from ge_builder._files import atomic_writer
from ge_builder.error import FormatError
from ge_builder.formats.tensors import byte_size, from_bytes, to_bytes, view_bytes
from ge_builder.ir import Array, Graph, Node, TensorData

_MAPPED_FROM = 16 << 20
"""Each mapping holds a file descriptor, so the many small weights are read instead."""


class WeightFolder:
    """`air_weight/<model's file name>/`. That name keeps apart the ranks' files, whose graphs are named alike."""

    def __init__(self, model_path: Path) -> None:
        self._parent = model_path.parent
        plain = model_path.suffix == ".air" and not model_path.name.startswith(".")
        self._name = model_path.stem if plain else f"{model_path.name}_"
        self._taken: set[str] = set()

    def write(self, graph: Graph, node: Node, data: TensorData) -> tuple[str, int]:
        """The path from the model's folder, and the length."""
        name = stem = _plain(f"{node.op_type}_{graph.name}_{node.name}")
        if name.casefold() in self._taken:
            name = f"{stem}#{len(self._taken)}"
        self._taken.add(name.casefold())
        location = f"air_weight/{self._name}/{name}_file"
        with atomic_writer(self._parent / location, 0o600) as file:
            return location, file.write(to_bytes(data))


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name).encode()[:200].decode(errors="ignore")


def path_inside(folder: str, location: str) -> str:
    """Where a file's weight lies. A graph from elsewhere must not read any file that its user can."""
    path = "" if "\0" in location else os.path.realpath(os.path.join(folder, location))
    if not path or not Path(path).is_relative_to(os.path.realpath(folder)):
        raise FormatError(f"the weight path {location!r} leaves the graph file's folder, {folder}; keep weights there")
    return path


def read_weight(path: str, tensor: TensorData) -> Array:
    needed, size = byte_size(tensor.dtype, tensor.shape), os.path.getsize(path)
    if size != needed:
        raise FormatError(f"{tensor.type} takes {needed} bytes, but its weight file {path} has {size}")
    if size < _MAPPED_FROM:
        return from_bytes(Path(path).read_bytes(), tensor.dtype, tensor.shape)
    return view_bytes(np.asarray(np.memmap(path, np.uint8, "r")), tensor.dtype, tensor.shape)
