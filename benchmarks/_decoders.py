"""Weightless decoders of the Llama family at their published sizes, split by hand. Rotary embedding, biases and
the norms of heads are left out: they hold under 0.01% of the weights.
"""

from typing import NamedTuple

from ge_builder.es import GraphBuilder, TensorHolder, name_scope
from ge_builder.es.all import RmsNorm
from ge_builder.graph import DataType, Graph
from ge_builder.parallel import KvCache, Linear, TensorParallel, Weight


class Sizes(NamedTuple):
    layers: int
    hidden: int
    width: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = False
    depth: int = 128


SMALL = Sizes(2, 256, 512, 4, 2, 1000, depth=64)
QWEN2_7B = Sizes(28, 3584, 18944, 28, 4, 152064)
QWEN2_32B = Sizes(64, 5120, 27648, 40, 8, 152064)
QWEN3_06B = Sizes(28, 1024, 3072, 16, 8, 151936, tied=True)
QWEN3_8B = Sizes(36, 4096, 12288, 32, 8, 151936)
QWEN3_32B = Sizes(64, 5120, 25600, 64, 8, 151936)
LLAMA_405B = Sizes(126, 16384, 53248, 128, 8, 128256)


def decoder(
    model: Sizes,
    rank: int = 0,
    ranks: int = 1,
    *,
    batch: int = 1,
    tokens: int | str = 1,
    capacity: int = 128,
    name: str = "decode",
) -> Graph:
    """One rank's graph in bfloat16, from ids [batch, tokens] to the last token's logits."""

    def weight(name: str | None, *shape: int) -> Weight:
        return Weight(shape, DataType.DT_BF16, name=name)

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return Linear(weight(name, outputs, inputs))

    def norm(name: str, x: TensorHolder) -> TensorHolder:
        return RmsNorm(x, tp.replicated(name, weight(None, hidden))).y

    builder, hidden = GraphBuilder(name), model.hidden
    ids = builder.create_input(0, name="ids", data_type=DataType.DT_INT64, shape=[batch, tokens])
    cache = KvCache(capacity, builder.create_input(1, name="start", data_type=DataType.DT_INT64, shape=[batch]))
    tp = TensorParallel(builder, rank, ranks)
    table = weight("table", model.vocabulary, hidden)
    x = tp.embedding("embed", ids, table)
    for index in range(model.layers):
        with name_scope(f"layers.{index}") as layer:
            wide, narrow = model.heads * model.depth, model.kv_heads * model.depth
            q, k, v = (
                linear(f"{layer}.{n}", size, hidden) for n, size in zip("qkv", (wide, narrow, narrow), strict=True)
            )
            h, output = norm("norm1", x), linear(f"{layer}.o", hidden, wide)
            x += tp.attention("attn", h, q, k, v, output, heads=model.heads, kv_heads=model.kv_heads, cache=cache)
            gate, up = (linear(f"{layer}.{n}", model.width, hidden) for n in ("gate", "up"))
            x += tp.gated_mlp("mlp", norm("norm2", x), gate, up, linear(f"{layer}.down", hidden, model.width))
    head = table if model.tied else weight("head", model.vocabulary, hidden)
    return builder.build_and_reset([tp.output_head("head", norm("norm", x[:, -1]), head)])
