"""A model's files, from the Hugging Face hub or a folder: its configuration and weights."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants, hf_hub_download, snapshot_download
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from settings import ModelError, NotDefined, understood

from ge_builder.error import UnsupportedError
from ge_builder.graph import DataType
from ge_builder.parallel import Linear, Weight

_FILES = ["*config.json", "model*.safetensors", "model.safetensors.index.json"]
_FILES += ["tokenizer.json", "special_tokens_map.json", "chat_template.jinja"]

if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:  # or a download would tell the hub about this machine's software
    constants.HF_HUB_DISABLE_TELEMETRY = True


class Checkpoint:
    def __init__(self, model: str, with_weights: bool = True, imported: bool = False) -> None:
        self.folder = _find(model, whole=False)
        if not (self.folder / "config.json").exists():
            raise ModelError(f"{self.folder} has no config.json")
        written, self.has_weights = self.json("config.json"), with_weights
        self.why_imported = "--import was given" if imported else None
        """None if the sample's own definition is used."""
        try:
            self.config = understood(written)
        except NotDefined as error:
            self.config, self.why_imported = written | (written.get("text_config") or {}), str(error)
        if with_weights and self.config.get("quantization_config"):
            raise ModelError("config.json has a quantization_config; use a float checkpoint, with --quantize")
        if self.why_imported and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise ModelError(f"{self.why_imported}, and importing a model needs: pip install 'ge-builder[torch]'")
        if with_weights:  # only now, so that a model that is refused is not downloaded
            self.folder = _find(model, whole=True)
        self.on_read: Callable[[float], None] = lambda share: None
        """Told the share of the weights that loading has reached."""
        self._files = self._index() if with_weights else None
        self._weights: dict[str, Weight] = {}
        self._reached: set[str] = set()

    def json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return content

    def _index(self) -> dict[str, Path]:
        listed = set(self.json("model.safetensors.index.json").get("weight_map", {}).values())
        paths = [self.folder / Path(name).name for name in listed] or list(self.folder.glob("*.safetensors"))
        if not paths:
            raise ModelError(f"{self.folder} has no .safetensors file; --no-weights builds from config.json alone")
        files = {}
        for path in paths:
            try:
                with safe_open(path, "numpy") as file:
                    files.update(dict.fromkeys(file.keys(), path))
            except (SafetensorError, OSError) as error:
                raise ModelError(f"can't read {path}: {error}") from None
        return files

    def size(self, key: str, default: int | None = None) -> int:
        size = default if self.config.get(key) is None else self.config[key]
        if not isinstance(size, int) or size < 1:
            raise ModelError(f'{self.folder / "config.json"} must give "{key}" as a positive integer, not {size!r}')
        return size

    def number(self, key: str) -> float:
        if not isinstance(number := self.config[key], int | float):
            raise ModelError(f'{self.folder / "config.json"} must give "{key}" as a number, not {number!r}')
        return number

    def positions(self, default: int) -> int:
        return self.size("n_positions" if "n_positions" in self.config else "max_position_embeddings", default)

    def weight(self, name: str, *shape: int) -> Weight:
        """The weight `name`, which the configuration says has this shape. Nothing is read yet."""
        if name not in self._weights:
            weightless = Weight(shape, DataType.DT_FLOAT, name=name)
            self._weights[name] = weightless if self._files is None else self._open(name, shape)
        return self._weights[name]

    def tables(self, embedding: str, *shape: int) -> tuple[Weight, Weight]:
        """The embedding's table and the output head's: one object if they are tied."""
        names = [embedding, "lm_head.weight"]
        if self.config["tie_word_embeddings"]:
            names = [name for name in names if self._key(name)] or names[:1]
            # As in transformers, a file with two different tables overrules the configuration.
            if len(names) == 2 and _equal(*(self._stored(name, shape) for name in names)):
                names.pop()
        return self.weight(names[0], *shape), self.weight(names[-1], *shape)

    def _key(self, name: str) -> str | None:
        return next((key for key in (name, f"model.{name}", f"transformer.{name}") if key in (self._files or ())), None)

    def _stored(self, name: str, shape: tuple[int, ...]) -> Weight:
        if self._files is None or (key := self._key(name)) is None:
            raise ModelError(f'the checkpoint in {self.folder} has no weight "{name}"')
        try:
            stored = Weight.from_safetensors(self._files[key], key)
        except UnsupportedError as error:
            raise ModelError(error) from None
        if stored.shape != shape:
            raise ModelError(f'"{key}" has shape {list(stored.shape)}, but config.json makes it {list(shape)}')
        return stored

    def _open(self, name: str, shape: tuple[int, ...]) -> Weight:
        stored = self._stored(name, shape)

        def read(region: tuple[slice, ...]) -> NDArray[Any]:
            self._reached.add(name)
            self.on_read(len(self._reached) / len(self._weights))
            return stored[region].read()

        return Weight(shape, stored.dtype, read, name)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        return Linear(
            self.weight(f"{name}.weight", outputs, inputs), self.weight(f"{name}.bias", outputs) if bias else None
        )

    def end_tokens(self) -> set[int]:
        ends = self.json("generation_config.json").get("eos_token_id", self.config.get("eos_token_id"))
        return set() if ends is None else set(ends) if isinstance(ends, list) else {ends}


def _equal(a: Weight, b: Weight) -> bool:
    blocks = (slice(start, start + 1024) for start in range(0, a.shape[0], 1024))
    return all(np.array_equal(a[rows].read(), b[rows].read()) for rows in blocks)


def _find(model: str, *, whole: bool) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists():
        raise ModelError(f"{model} is a file; give --model the folder that has config.json")
    try:
        if not whole:
            return Path(hf_hub_download(model, "config.json")).parent
        return Path(snapshot_download(model, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's errors share no narrower base
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f'"{model}" is not a folder, and the Hugging Face hub did not give it: {reason}') from None
