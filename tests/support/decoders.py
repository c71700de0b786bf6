"""Weightless decoders of the Llama family at their published sizes, split by hand."""

from typing import NamedTuple

from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es.all import RmsNorm
from ge_builder.graph import DataType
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


def decoder(model, rank=0, ranks=1, *, batch=1, tokens=1, capacity=128, name="decode", group="hccl_world_group"):
    """One rank's graph in bfloat16, from ids [batch, tokens] to the last token's logits."""

    def weight(name, *shape):
        return Weight(shape, DataType.DT_BF16, name=name)

    def linear(name, outputs, inputs):
        return Linear(weight(name, outputs, inputs))

    def norm(name, x):
        return RmsNorm(x, tp.replicated(name, weight(None, hidden))).y

    builder, hidden = GraphBuilder(name), model.hidden
    ids = builder.create_input(0, name="ids", data_type=DataType.DT_INT64, shape=[batch, tokens])
    cache = KvCache(capacity, builder.create_input(1, name="start", data_type=DataType.DT_INT64, shape=[batch]))
    tp = TensorParallel(builder, rank, ranks, group=group)
    table = weight("table", model.vocabulary, hidden)
    x = tp.embedding("embed", ids, table)
    for index in range(model.layers):
        with name_scope(f"layers.{index}") as layer:
            wide, narrow = model.heads * model.depth, model.kv_heads * model.depth
            q, k, v = (
                linear(f"{layer}.{n}", size, hidden) for n, size in zip("qkv", (wide, narrow, narrow), strict=True)
            )
            output, heads = linear(f"{layer}.o", hidden, wide), {"heads": model.heads, "kv_heads": model.kv_heads}
            x += tp.attention("attn", norm("norm1", x), q, k, v, output, cache=cache, **heads)
            gate, up = (linear(f"{layer}.{n}", model.width, hidden) for n in ("gate", "up"))
            x += tp.gated_mlp("mlp", norm("norm2", x), gate, up, linear(f"{layer}.down", hidden, model.width))
    head = table if model.tied else weight("head", model.vocabulary, hidden)
    return builder.build_and_reset([tp.output_head("head", norm("norm", x[:, -1]), head)])


def weightless(function, *shapes, dtype=DataType.DT_FLOAT16, name="g"):
    """The graph of `function(*inputs)`, which returns one tensor or a list, for inputs of these shapes."""
    builder = GraphBuilder(name)
    inputs = [builder.create_input(index, data_type=dtype, shape=shape) for index, shape in enumerate(shapes)]
    results = function(*inputs)
    return builder.build_and_reset(results if isinstance(results, list) else [results])


def variable(like, name, *shape, dtype=DataType.DT_FLOAT16):
    return like.get_owner_builder().create_variable(0, name, value=Weight(shape, dtype, name=name))
