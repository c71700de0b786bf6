"""Weights that lie in files beside a model, because protobuf stops at 2 GB."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Self

import numpy as np

from ge_builder._files import atomic_writer
from ge_builder.error import FormatError
from ge_builder.formats.tensors import byte_size, from_bytes, to_bytes, view_bytes
from ge_builder.ir import Array, Graph, Node, TensorData

_MAPPED_FROM = 16 << 20
"""Each mapping holds a file descriptor, so the many small weights are read instead."""
_STAGING = ".saving-"


class WeightFolder:
    """One save's use of `air_weight/<model's file name>/`, which keeps apart the weights of the ranks' files.

    No weight of an earlier save is overwritten, so the old model stays whole until the new one replaces it. When the
    block ends, the weights of whichever of the two is not at the model's path are deleted.
    """

    def __init__(self, model_path: Path) -> None:
        plain = model_path.suffix == ".air" and not model_path.name.startswith(".")
        self._model = model_path
        self._prefix = f"air_weight/{model_path.stem if plain else f'{model_path.name}_'}/"
        self._folder = model_path.parent / self._prefix
        self._taken: set[str] = set()
        self._written: list[str] = []
        self._staging: Path | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._remove_abandoned()
        self._earlier = self._named_in_model()
        self._tag = f".{os.urandom(4).hex()}" if any(self._folder.glob("*_file")) else ""
        return self

    def write(self, graph: Graph, node: Node, data: TensorData) -> tuple[str, int]:
        """The path from the model's folder, and the length. The file gets there with `publish`."""
        name = stem = _plain(f"{node.op_type}_{graph.name}_{node.name}")
        if name.casefold() in self._taken:
            name = f"{stem}#{len(self._taken)}"
        self._taken.add(name.casefold())
        self._written.append(file_name := f"{name}{self._tag}_file")
        self._staging = self._staging or self._new_staging()
        with atomic_writer(self._staging / file_name, 0o600) as file:
            return self._prefix + file_name, file.write(to_bytes(data))

    def publish(self) -> None:
        """Move the weights into place, right before the model."""
        if self._staging is not None:
            for name in self._written:
                os.replace(self._staging / name, self._folder / name)

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()
        if not (self._earlier or self._written):
            return
        with contextlib.suppress(OSError):
            if self._model.is_file() or error[0] is not None:  # a pipe took the model, and can't be asked
                for name in (self._earlier | set(self._written)) - self._named_in_model():
                    (self._folder / name).unlink(missing_ok=True)
            self._folder.rmdir()

    def _new_staging(self) -> Path:
        """A folder that is locked while this process lives, so that a later save can tell if it was abandoned."""
        self._folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=self._folder))
        self._cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
        with contextlib.suppress(OSError):  # where files can't be locked, no later save removes it either
            _lock(self._cleanup.enter_context((staging / "lock").open("wb")).fileno(), wait=True)
        return staging

    def _remove_abandoned(self) -> None:
        for staging in self._folder.glob(f"{_STAGING}*"):
            with contextlib.suppress(OSError), (staging / "lock").open("r+b") as lock:
                _lock(lock.fileno(), wait=False)
                shutil.rmtree(staging)

    def _named_in_model(self) -> set[str]:
        """The weight files of the folder that the file at the model's path names. Others belong to other models."""
        present = {os.fsencode(path.name) for path in self._folder.glob("*_file")}
        if not (present and self._model.is_file() and self._model.stat().st_size):
            return set()
        with self._model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            tails = re.findall(re.escape(os.fsencode(self._prefix)) + rb"(?=([^/]{1,255}))", content)
        named = {tail[: end.end()] for tail in tails for end in re.finditer(b"_file", tail)}
        return set(map(os.fsdecode, named & present))


def _lock(descriptor: int, *, wait: bool) -> None:
    try:
        import fcntl
    except ImportError:
        raise OSError("this system has no file locks") from None
    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name).encode()[:200].decode(errors="ignore")


def path_inside(folder: str, location: str) -> str:
    """Where a file's weight lies. A graph from elsewhere must not read any file that its user can."""
    path = "" if "\0" in location else os.path.realpath(os.path.join(folder, location))
    # At a loop of links `realpath` gives up, and leaves the links after it in the path.
    if path and any(os.path.islink(part) for part in (Path(path), *Path(path).parents)):
        raise FormatError(f"the weight path {location!r} runs into a loop of links in {folder}")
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
