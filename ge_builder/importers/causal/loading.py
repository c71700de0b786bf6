"""A model to trace, and its weights, from whatever `from_transformers` was given."""

from __future__ import annotations

import copy
import mmap
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from ge_builder.error import ArgumentTypeError, InvalidValueError, UnsupportedError
from ge_builder.graph._arguments import expect_dtype
from ge_builder.graph._weight import Weight
from ge_builder.importers.causal.checkpoint import checkpoint_weights
from ge_builder.importers.pytorch.table import dtype_of
from ge_builder.ir.dtypes import dtype_name

_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Loaded(NamedTuple):
    model: Any
    weights: dict[str, Weight]
    """What stands for the model's own tensors, by their names in the state dict."""
    has_weights: bool


def load(source: Any, dtype: Any, weights: bool) -> Loaded:
    loaded = _load(source, dtype, weights)
    config = loaded.model.config
    if not getattr(config, "is_decoder", True) and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise UnsupportedError(
            f"{type(loaded.model).__name__} attends in both directions, so it has no cache to generate from; set "
            "is_decoder=True in its configuration, or use from_torch"
        )
    return loaded


def _load(source: Any, dtype: Any, weights: bool) -> Loaded:
    if dtype is not None:
        name = dtype if dtype in _DTYPES else dtype_name(expect_dtype("dtype", dtype))
        if name not in _DTYPES:
            raise InvalidValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {name}")
        dtype = getattr(torch, name)
    if isinstance(source, transformers.PreTrainedModel):
        return _from_model(source, dtype, weights)
    if isinstance(source, transformers.PreTrainedConfig):
        return _weightless(_hollow(source, dtype))
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(
            f"from_transformers takes a model, a configuration, a folder or a name, not {type(source).__name__}"
        )
    folder = _folder(os.fspath(source), weights)
    config = _config(folder)
    if weights and getattr(config, "quantization_config", None):
        raise UnsupportedError(f"the weights in {folder} are quantised; pass weights=False, or a plain checkpoint")
    model = _hollow(config, dtype)
    return Loaded(model, checkpoint_weights(model, folder), True) if weights else _weightless(model)


def _from_model(model: Any, dtype: torch.dtype | None, weights: bool) -> Loaded:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise UnsupportedError(
            f"{type(model).__name__} is no causal language model; load it with AutoModelForCausalLM, or use from_torch"
        )
    if model.device.type == "meta":
        return _weightless(_hollow(model.config, dtype or model.dtype, type(model)))
    if dtype in (None, model.dtype):
        return Loaded(model, {}, True) if weights else _weightless(model)
    twin = _hollow(model.config, dtype, type(model))
    if not weights:
        return _weightless(twin)
    wanted = {name: dtype_of(tensor.dtype) for name, tensor in twin.state_dict().items()}
    return Loaded(twin, {k: Weight.of(x, k, share=True).astype(wanted[k]) for k, x in model.state_dict().items()}, True)


def _weightless(model: Any) -> Loaded:
    return Loaded(model, {k: Weight(x.shape, x.dtype, name=k) for k, x in model.state_dict().items()}, False)


def _folder(source: str, weights: bool) -> Path:
    path = Path(source).expanduser()
    if path.name == "config.json" and path.is_file():
        return path.parent
    if path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise InvalidValueError(f'"{source}" is neither a folder with a config.json nor a name on the hub')
    from huggingface_hub import snapshot_download

    patterns = ["config.json", *(["model*.safetensors", "model.safetensors.index.json"] if weights else [])]
    try:
        return Path(snapshot_download(source, allow_patterns=patterns))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InvalidValueError(f'"{source}" is no folder, and can\'t be fetched from the hub: {reason}') from error


def _config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        raise InvalidValueError(f"{folder} has no config.json")
    try:
        stated, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if (kind := stated.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"transformers {transformers.__version__} has no model of the type {kind!r}, which {folder} names, "
                "and a checkpoint's own code is never run"
            )
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except UnsupportedError:
        raise
    except Exception as error:
        raise InvalidValueError(f"can't read {folder / 'config.json'}: {error}") from error


def _hollow(config: Any, dtype: torch.dtype | None, kind: Any = None) -> Any:
    """The model with no memory behind its stored tensors, and with the buffers that it computes itself.

    It is on the CPU, and not on `meta`, so that constants which its `forward` makes keep their values.
    """
    config, options = copy.deepcopy(config), {} if dtype is None else {"dtype": dtype}
    if kind is None and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f'transformers has no causal language model of the type "{config.model_type}"')
    with torch.device("meta"):
        if kind is None:
            automatic: Any = transformers.AutoModelForCausalLM
            model = automatic.from_config(config, trust_remote_code=False, **options)
        else:
            model = kind._from_config(config, **options)
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if module._buffers.get(name) is not None:
                module._buffers[name] = torch.empty_like(module._buffers[name], device="cpu")
        module._is_hf_initialized = not module._non_persistent_buffers_set
    model.initialize_weights()
    kept_wide = model._get_dtype_plan(model.dtype)
    twins: dict[int, torch.Tensor] = {}
    for name, tensor in (stored := model.state_dict(keep_vars=True)).items():
        if id(tensor) not in twins:
            wide = next((x for pattern, x in kept_wide.items() if re.search(pattern.replace("*", ".*"), name)), None)
            twin = _untouched(tensor.shape, wide or tensor.dtype)
            twins[id(tensor)] = torch.nn.Parameter(twin, False) if isinstance(tensor, torch.nn.Parameter) else twin
    for name, tensor in stored.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, twins[id(tensor)])
    return model.eval()


def _untouched(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Zeros on read-only pages, which take addresses but no memory."""
    if not shape.numel():
        return torch.zeros(shape, dtype=dtype)
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):  # that the buffer is not writable
        return torch.frombuffer(pages, dtype=dtype).view(shape)
