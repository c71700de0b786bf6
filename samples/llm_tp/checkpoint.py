"""A model's files, from the Hugging Face hub or a folder: its configuration, weights and tokenizer."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from ge_builder.graph import DataType
from ge_builder.parallel import Linear, Weight

_FILES = ["*config.json", "model*.safetensors", "model.safetensors.index.json", "tokenizer.json", "chat_template.jinja"]


class ModelError(Exception):
    """The model or the request can't be used; the text says why."""


class Checkpoint:
    def __init__(self, model: str, with_weights: bool = True) -> None:
        self.folder = _find(model, _FILES if with_weights else ["config.json"])
        self.config = self._json("config.json")
        if not self.config:
            raise ModelError(f"{self.folder} has no config.json")
        self.on_read: Callable[[float], None] = lambda share: None
        """Told the share of the weights that loading has reached."""
        self._files = self._index() if with_weights else None
        self._weights: dict[str, Weight] = {}
        self._reached: set[str] = set()

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return content

    def _index(self) -> dict[str, Path]:
        listed = set(self._json("model.safetensors.index.json").get("weight_map", {}).values())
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

    def setting(self, key: str) -> Any:
        if self.config.get(key) is None:
            raise ModelError(f'{self.folder / "config.json"} does not give "{key}"')
        return self.config[key]

    def weight(self, name: str, *shape: int) -> Weight:
        """The weight `name`, which the configuration says has this shape. Nothing is read yet."""
        if name not in self._weights:
            self._weights[name] = Weight(shape, DataType.DT_FLOAT) if self._files is None else self._open(name, shape)
        return self._weights[name]

    def _open(self, name: str, shape: tuple[int, ...]) -> Weight:
        assert self._files is not None
        key = next((key for key in (name, f"model.{name}", f"transformer.{name}") if key in self._files), None)
        if key is None:
            raise ModelError(f'the checkpoint in {self.folder} has no weight "{name}"')
        stored = Weight.from_safetensors(self._files[key], key)
        if stored.shape != shape:
            raise ModelError(f'"{key}" has shape {list(stored.shape)}, but config.json makes it {list(shape)}')

        def read(region: tuple[slice, ...]) -> NDArray[Any]:
            self._reached.add(name)
            self.on_read(len(self._reached) / len(self._weights))
            return stored[region].read()

        return Weight(shape, stored.dtype, read)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        return Linear(
            self.weight(f"{name}.weight", outputs, inputs), self.weight(f"{name}.bias", outputs) if bias else None
        )

    def end_tokens(self) -> set[int]:
        ends = self._json("generation_config.json").get("eos_token_id", self.config.get("eos_token_id"))
        return set() if ends is None else set(ends) if isinstance(ends, list) else {ends}

    def tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"can't read {self.folder / 'tokenizer.json'}: {error}") from None

    def chat_prompt(self, text: str) -> str:
        """`text` as a user's turn, in the model's own template."""
        settings, path = self._json("tokenizer_config.json"), self.folder / "chat_template.jinja"
        template = path.read_text(encoding="utf-8") if path.exists() else settings.get("chat_template")
        if not isinstance(template, str):
            raise ModelError("--chat needs a chat template, and this model has none; leave the option out")
        tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return jinja.from_string(template).render(
            messages=[{"role": "user", "content": text}],
            add_generation_prompt=True,
            raise_exception=_refuse,
            strftime_now=datetime.datetime.now().strftime,
            **tokens,
        )


def _refuse(message: str) -> NoReturn:
    raise ModelError(f"the chat template refuses the prompt: {message}")


def _find(model: str, files: list[str]) -> Path:
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=files, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's errors share no narrower base
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f'"{model}" is not a folder, and the Hugging Face hub did not give it: {reason}') from None
