"""Llama and GPT-2 as tensor-parallel graphs: from token ids [1, tokens] to the next token's logits [1, vocabulary]."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from checkpoint import Checkpoint
from settings import ModelError

from ge_builder.es import GraphBuilder, TensorHolder, name_scope
from ge_builder.es.all import AddRmsNorm, GatherV2, Gelu, GeluV2, LayerNorm, Relu, RmsNorm
from ge_builder.graph import DataType, Graph
from ge_builder.parallel import KvCache, Linear, TensorParallel


def llama(tp: TensorParallel, model: Checkpoint, ids: TensorHolder, at: TensorHolder, cache: KvCache) -> TensorHolder:
    config = model.config
    vocabulary, hidden, width = map(model.size, ("vocab_size", "hidden_size", "intermediate_size"))
    heads = model.size("num_attention_heads")
    kv_heads, size = model.size("num_key_value_heads", heads), model.size("head_dim", hidden // heads)
    epsilon, theta = model.number("rms_norm_eps"), model.number("rope_theta")
    output_bias, mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
    qkv_bias = output_bias or config["model_type"] == "qwen2"

    def gamma(name: str) -> TensorHolder:
        return tp.replicated(name.rpartition(".")[2], model.weight(f"{name}.weight", hidden))

    angles = np.outer(np.arange(cache.capacity), theta ** (-np.arange(0, size, 2) / size))
    angles = np.tile(angles, 2)[None, None]
    rotary = [GatherV2(tp.replicated(f"rotary.{f.__name__}", f(angles)), at, 2) for f in (np.cos, np.sin)]

    table, head = model.tables("embed_tokens.weight", vocabulary, hidden)
    x, update = tp.embedding("embed", ids, table), None
    for index in range(model.size("num_hidden_layers")):
        with name_scope(f"layers.{index}") as layer:
            scale = gamma(f"{layer}.input_layernorm")
            if update is None:
                h = RmsNorm(x, scale, epsilon=epsilon).y
            else:
                h, _, x = AddRmsNorm(x, update, scale, epsilon=epsilon)
            query = model.linear(f"{layer}.self_attn.q_proj", heads * size, hidden, qkv_bias)
            key = model.linear(f"{layer}.self_attn.k_proj", kv_heads * size, hidden, qkv_bias)
            value = model.linear(f"{layer}.self_attn.v_proj", kv_heads * size, hidden, qkv_bias)
            output = model.linear(f"{layer}.self_attn.o_proj", hidden, heads * size, output_bias)
            update = tp.attention(
                "attn", h, query, key, value, output, heads=heads, kv_heads=kv_heads, rotary=rotary, cache=cache
            )

            h, _, x = AddRmsNorm(x, update, gamma(f"{layer}.post_attention_layernorm"), epsilon=epsilon)
            gate = model.linear(f"{layer}.mlp.gate_proj", width, hidden, mlp_bias)
            up = model.linear(f"{layer}.mlp.up_proj", width, hidden, mlp_bias)
            down = model.linear(f"{layer}.mlp.down_proj", hidden, width, mlp_bias)
            update = tp.gated_mlp("mlp", h, gate, up, down)

    last = RmsNorm((x if update is None else x + update)[:, -1], gamma("norm"), epsilon=epsilon).y
    return tp.output_head("head", last, head)


_GPT2_ACTIVATIONS: dict[str, Callable[[TensorHolder], TensorHolder]] = {
    "gelu_new": Gelu,
    "gelu_pytorch_tanh": Gelu,
    "gelu": GeluV2,
    "relu": Relu,
}


def gpt2(tp: TensorParallel, model: Checkpoint, ids: TensorHolder, at: TensorHolder, cache: KvCache) -> TensorHolder:
    vocabulary, hidden, heads = map(model.size, ("vocab_size", "n_embd", "n_head"))
    width, epsilon = model.size("n_inner", 4 * hidden), model.number("layer_norm_epsilon")
    activation = _GPT2_ACTIVATIONS[model.config["activation_function"]]

    def norm(x: TensorHolder, name: str) -> TensorHolder:
        with name_scope(name.rpartition(".")[2]):
            gamma, beta = (tp.replicated(part, model.weight(f"{name}.{part}", hidden)) for part in ("weight", "bias"))
            return LayerNorm(x, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=epsilon).y

    def linear(name: str, inputs: int, outputs: int) -> Linear:  # GPT-2 stores [inputs, outputs]
        return Linear(model.weight(f"{name}.weight", inputs, outputs).T, model.weight(f"{name}.bias", outputs))

    table, head = model.tables("wte.weight", vocabulary, hidden)
    places = tp.replicated("wpe", model.weight("wpe.weight", model.size("n_positions"), hidden))
    x = tp.embedding("wte", ids, table) + GatherV2(places, at, 0)
    for index in range(model.size("n_layer")):
        with name_scope(f"h.{index}") as layer:
            weight, bias = linear(f"{layer}.attn.c_attn", hidden, 3 * hidden)
            thirds = [slice(start, start + hidden) for start in (0, hidden, 2 * hidden)]
            query, key, value = (Linear(weight[third], bias[third]) for third in thirds)
            output = linear(f"{layer}.attn.c_proj", hidden, hidden)
            x += tp.attention("attn", norm(x, f"{layer}.ln_1"), query, key, value, output, heads=heads, cache=cache)

            h = tp.column_linear("mlp.up", norm(x, f"{layer}.ln_2"), linear(f"{layer}.mlp.c_fc", hidden, width))
            x += tp.row_linear("mlp.down", activation(h), linear(f"{layer}.mlp.c_proj", width, hidden))

    return tp.output_head("head", norm(x[:, -1], "ln_f"), head)


MODELS = {"llama": llama, "mistral": llama, "qwen2": llama, "gpt2": gpt2}


def build(model: Checkpoint, name: str, rank: int, world_size: int, dtype: DataType, capacity: int) -> Graph:
    """The graph "prefill" takes any number of tokens, and "decode" one. They share every variable."""
    if model.why_imported:
        raise ModelError(model.why_imported)
    builder = GraphBuilder(name)
    tokens = 1 if name == "decode" else -1
    ids = builder.create_input(0, name="ids", data_type=DataType.DT_INT64, shape=[1, tokens])
    at = builder.create_input(1, name="positions", data_type=DataType.DT_INT64, shape=[tokens])
    tp = TensorParallel(builder, rank, world_size, dtype=dtype)
    return builder.build_and_reset([MODELS[model.config["model_type"]](tp, model, ids, at, KvCache(capacity, at[:1]))])
