"""Graphs to and from GE's files (`.air`, ge_proto, ge_onnx and the readable dump), and from standard ONNX. Internal.

protobuf and onnx are imported only by the formats that need them.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path

from ge_builder._files import atomic_writer
from ge_builder._source import warn
from ge_builder.error import FormatError, GeWarning
from ge_builder.formats import tensors
from ge_builder.formats.literals import encode
from ge_builder.formats.naming import MOST_BYTES, MOST_FILES, air_path, dump_path, limits, next_index, set_identity
from ge_builder.formats.onnx_writer import Detail, onnx_text
from ge_builder.formats.readable import readable_text
from ge_builder.ir import Graph

__all__ = [
    "Detail",
    "TextFormat",
    "air_path",
    "dump",
    "dump_text",
    "load",
    "save_air",
    "save_text",
    "set_identity",
    "weights_fit",
]


class TextFormat(Enum):
    """Each value is the start of its files' names."""

    ONNX = "ge_onnx"
    PROTO = "ge_proto"
    READABLE = "ge_readable"

    @property
    def extension(self) -> str:
        return ".pbtxt" if self is TextFormat.ONNX else ".txt"


def load(path: str | os.PathLike[str], *, only_air: bool = False) -> Graph:
    """The graph of an `.air`, ge_proto, ge_onnx or ONNX file, with its types inferred. Any fault is a `FormatError`."""
    from ge_builder.formats.loading import read_file

    return read_file(os.fspath(path), only_air=only_air)


def save_air(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write exactly `path`. If the model would pass protobuf's 2 GB, its weights go to `air_weight/` beside it."""
    from ge_builder.formats.external import WeightFolder
    from ge_builder.formats.model_writer import serialise

    def chunks(beside: WeightFolder) -> Iterator[bytes | memoryview]:
        fits = weights_fit(graph)
        whole = serialise(graph, weights=True, as_text=False) if fits else []
        if not fits or sum(map(len, whole)) > tensors.PROTOBUF_LIMIT:
            whole = serialise(graph, weights=True, as_text=False, beside=beside)
        yield from whole
        beside.publish()

    with _reporting(path), WeightFolder(Path(path)) as beside:
        _write(path, chunks(beside), 0o600)


def dump_text(graph: Graph, text_format: TextFormat, detail: Detail, producer: str = "") -> Iterator[str]:
    """A dump's text, in pieces. `producer` is the ge_onnx header's, by default the graph's name."""
    if text_format is TextFormat.READABLE:
        return readable_text(graph)
    if detail is Detail.WEIGHTS and not weights_fit(graph):
        raise FormatError(f'the weights of graph "{graph.name}" pass 2 GB, which only an .air file can hold')
    if text_format is TextFormat.ONNX:
        return onnx_text(graph, detail, producer or graph.name)
    from ge_builder.formats import model_writer, schema, text

    chunks = model_writer.serialise(graph, weights=detail is Detail.WEIGHTS, as_text=True)
    return iter(text.render(b"".join(chunks), schema.ModelDef.DESCRIPTOR))


def weights_fit(graph: Graph) -> bool:
    """Whether one protobuf message can hold them."""
    return tensors.weight_bytes(graph) <= tensors.PROTOBUF_LIMIT


def save_text(
    graph: Graph, path: str | os.PathLike[str], text_format: TextFormat, detail: Detail, producer: str = ""
) -> None:
    pieces = dump_text(graph, text_format, detail, producer)
    _write(path, map(encode, pieces), 0o666 if text_format is TextFormat.READABLE else 0o600)


def dump(
    graph: Graph,
    text_format: TextFormat,
    suffix: str,
    detail: Detail = Detail.SMALL_TENSORS,
    *,
    producer: str = "",
    rank: int | None = None,
) -> Path:
    """Write a dump under GE's name for it, in the folder that the dump variables give.

    Past a limit that the options set, it warns, and the path has no file.
    """
    index = next_index(text_format.value)
    path = dump_path(text_format.value, index, graph.id, suffix, text_format.extension, rank)
    if 0 < limits.get(MOST_FILES, 0) < index:
        warn(f'dumps with an index above {limits[MOST_FILES]} are not written, as "{MOST_FILES}" asks', GeWarning)
        return path
    save_text(graph, path, text_format, detail, producer)
    if 0 < limits.get(MOST_BYTES, 0) < path.stat().st_size:
        path.unlink()
        warn(f'dumps of more than {limits[MOST_BYTES]} bytes are not kept, as "{MOST_BYTES}" asks', GeWarning)
    return path


def _write(path: str | os.PathLike[str], chunks: Iterable[bytes | memoryview], mode: int) -> None:
    with _reporting(path), atomic_writer(path, mode) as file:
        file.writelines(chunks)


@contextlib.contextmanager
def _reporting(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        culprit = f": {error.filename}" if error.filename not in (None, path, os.fspath(path)) else ""
        raise FormatError(f"can't write {os.fspath(path)}: {error.strerror or error}{culprit}") from error
