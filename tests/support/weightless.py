"""The LLM sample's graphs, built from a configuration alone."""

import importlib
import json
import sys
import tempfile
from pathlib import Path

import pytest

from ge_builder.graph import DataType
from ge_builder.parallel import TensorParallel
from tests.support.environment import ROOT

SAMPLE = ROOT / "samples/llm_tp"
LLAMA = {
    "model_type": "llama",
    "vocab_size": 53,
    "hidden_size": 64,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "attention_bias": True,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 53, "n_embd": 80, "n_head": 5, "n_layer": 2, "n_positions": 64}
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def sample_graphs(config, size, name="decode", unreduced=None):
    """The one-rank graph and the ranks' graphs. `unreduced` is the scope of a layer that is to lose its all-reduce."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.syspath_prepend(SAMPLE)
        checkpoint, models = map(importlib.import_module, ("checkpoint", "models"))
        for path in SAMPLE.glob("*.py"):
            sys.modules.pop(path.stem, None)
        Path(folder, "config.json").write_text(json.dumps(config))
        model, reduce = checkpoint.Checkpoint(folder, with_weights=False), TensorParallel._sum
        patch.setattr(
            TensorParallel,
            "_sum",
            lambda tp, x: x if x._value.node.scope.startswith(unreduced or "?") else reduce(tp, x),
        )
        places = [(0, 1), *((rank, size) for rank in range(size))]
        whole, *ranks = (models.build(model, name, rank, n, DataType.DT_FLOAT16, 64) for rank, n in places)
    return whole, ranks
