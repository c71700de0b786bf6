"""Write a Llama checkpoint as a GGUF file for llama.cpp, without its tokenizer."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._report import ROOT
from ge_builder.parallel import Weight

_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def gguf_file(checkpoint: Path, name: str, kind: str) -> Path:
    """The file of a model with tied tables, whose matrices are of `kind`, such as F16 or Q8_0. It is written once."""
    path = ROOT / "build/gguf" / f"{name}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(checkpoint, path.with_suffix(".part"), kind)
        path.with_suffix(".part").replace(path)
    return path


def _write(checkpoint: Path, path: Path, kind: str) -> None:
    import gguf

    config = json.loads((checkpoint / "config.json").read_bytes())
    depth = config["hidden_size"] // config["num_attention_heads"]
    writer: Any = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(depth)
    names = {"token_embd": "embed_tokens", "output_norm": "norm"}
    for layer in range(config["num_hidden_layers"]):
        names |= {f"blk.{layer}.{theirs}": f"layers.{layer}.{ours}" for theirs, ours in _LAYER.items()}
    for theirs, ours in names.items():
        weight = Weight.from_safetensors(checkpoint / "model.safetensors", f"model.{ours}.weight").read()
        if theirs.endswith(("attn_q", "attn_k")):  # llama.cpp rotates adjacent pairs, not halves
            weight = weight.reshape(-1, 2, depth // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        writer.add_tensor(f"{theirs}.weight", gguf.quantize(weight.astype(np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
