"""Tiny random models of transformers' causal architectures, by their `model_type`."""

import copy

import torch
import transformers

NAMED = ["llama", "qwen2", "qwen3", "mistral", "gpt2", "phi3", "gemma2", "mixtral", "qwen3_moe", "deepseek_v3"]
VOCABULARY = 97

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    48: "hidden_size n_embd d_model word_embed_proj_dim embedding_size emb_dim",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_key_value_heads num_kv_heads "
    "num_experts_per_tok moe_topk moe_k top_k_experts n_group",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads rotary_dim "
    "qk_rope_head_dim sliding_window window_size attention_chunk_size",
    12: "head_dim v_head_dim kv_channels",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_nope_head_dim hidden_size_per_layer_input",
    72: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim dff intermediate_size_mlp",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank kv_lora_rank",
    1: "topk_group n_shared_experts first_k_dense_replace",
    64: "max_position_embeddings n_positions max_seq_len max_target_positions original_max_position_embeddings",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "bamba": {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]},
    "stablelm": {"partial_rotary_factor": 0.5},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 48, "ffn_hidden_size": 24, "moe_num_experts": 4, "moe_top_k": 2},
    },
}


def tiny_config(architecture, **settings):
    """A configuration with 2 layers, 4 heads of 12 (2 for keys), 8 experts and windows of 4, where those apply."""
    kind = transformers.CONFIG_MAPPING[architecture]
    usual = kind().to_dict()
    small = {name: size for name, size in _SETTINGS.items() if name in usual}
    if "kv_lora_rank" in small:
        small |= {"num_key_value_heads": 4}
        small.pop("head_dim", None)
    if usual.get("sliding_window") is None:
        small.pop("sliding_window", None)
    if kinds := usual.get("layer_types"):
        small["layer_types"] = [kinds[0], next((other for other in kinds if other != kinds[0]), kinds[0])]
    return kind(**(small | _SPECIAL.get(architecture, {}) | settings))


def tiny_model(architecture, dtype=torch.float32, seed=0, **settings):
    """The model in evaluation mode. Biases and norms are random too, so that leaving one out shows."""
    torch.manual_seed(seed)
    config = copy.deepcopy(tiny_config(architecture, **settings))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape) * 0.1)
    return model
