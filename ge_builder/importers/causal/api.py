"""`from_transformers`. torch and transformers are imported when it is called."""

from __future__ import annotations

from typing import Any, NamedTuple

from ge_builder.error import InvalidValueError
from ge_builder.graph._arguments import expect_int
from ge_builder.graph.graph import Graph
from ge_builder.importers.pytorch.api import require_packages


class GenerationGraphs(NamedTuple):
    """Two graphs that share their weights and their KV cache, as variables.

    Each takes `input_ids`, int64 [batch, tokens], and `start`, int64 [1]: how many tokens come before those. Each
    gives the logits, [batch, tokens, vocabulary]. `prefill` takes any number of tokens, and `decode` takes one.
    """

    prefill: Graph
    decode: Graph


def from_transformers(
    model: Any,
    *,
    capacity: int | None = None,
    batch: int = 1,
    dtype: Any = None,
    weights: bool = True,
    last_logits: bool = False,
    allow_recurrent: bool = False,
) -> GenerationGraphs:
    """The graphs for generation of a causal language model: a model, a configuration, a folder or a name on the hub.

    The cache holds `capacity` tokens for each of `batch` sequences: by default 2048, or the model's limit if that is
    less. `dtype` is by default the model's own. A checkpoint's weights are read from safetensors when a run needs them;
    without `weights` the graphs have none, and `config.json` is enough. With `last_logits`, only the last token's
    logits are computed. With `allow_recurrent`, a model with a recurrent state, such as Mamba, is not refused, and its
    `prefill` too takes one token at a time.
    """
    require_packages("from_transformers", "torch", "transformers", "safetensors")
    for name, count in (("capacity", capacity), ("batch", batch)):
        if count is not None and expect_int(name, count) < 1:
            raise InvalidValueError(f"{name} must be at least 1, not {count}")
    from ge_builder.importers.causal.generation import generation_graphs
    from ge_builder.importers.causal.loading import load

    loaded = load(model, dtype, weights)
    return GenerationGraphs(*generation_graphs(loaded, capacity, batch, last_logits, allow_recurrent))
