"""What `config.json` means: its defaults and spellings, and the settings that the sample's own models lack."""

from __future__ import annotations

import json
from typing import Any, NoReturn


class ModelError(Exception):
    """The model or the request can't be used; the text says why."""


class NotDefined(ModelError):
    """The sample's own definitions don't cover the model."""


_LLAMA = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _LLAMA | {"num_key_value_heads": 32, "sliding_window": 4096},
    "gpt2": {"layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", "tie_word_embeddings": True},
}
"""What a key that is left out stands for, where that is not null."""
_HONOURED: dict[str, tuple[Any, ...]] = {
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "quantization_config": (),
    "is_causal": (True,),
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu", "relu"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
"""The settings that change the maths, each with the values besides null that the graphs follow."""
_PLAIN_ROTARY = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}


def understood(written: dict[str, Any]) -> dict[str, Any]:
    """The configuration with its defaults filled in, and with `rope_theta` at the top level."""
    kind = written.get("model_type")
    if kind not in tuple(_DEFAULTS):
        _refuse("model_type", kind)
    config = _DEFAULTS[kind] | written
    if kind == "qwen2" and not config.get("use_sliding_window"):
        config["sliding_window"] = None
    if kind != "llama":
        config["attention_bias"] = config["mlp_bias"] = False
    for key, honoured in _HONOURED.items():
        if config.get(key) is not None and config[key] not in honoured:
            _refuse(key, config[key])
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        _refuse("layer_types", config["layer_types"])
    for key in ("rope_parameters", "rope_scaling"):  # the new spelling and the old, which wins
        rotary = dict(config.get(key) or {})
        config["rope_theta"] = rotary.pop("rope_theta", config.get("rope_theta"))
        if not rotary.items() <= _PLAIN_ROTARY.items():
            _refuse(key, config[key])
    return config


def _refuse(key: str, value: Any) -> NoReturn:
    raise NotDefined(f"config.json has {key} = {json.dumps(value)}, which the sample's own definitions lack")
