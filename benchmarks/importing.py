"""Importing models: `python -m benchmarks.importing`.

It sets the conversion of a Llama of 70B's shape on `meta` beside its `torch.export`, in a new process whose peak memory
is reported.
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import time
import warnings

import ge_builder
from benchmarks._report import ROOT, report

LLAMA_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def convert_here() -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model("llama", use_cache=False, **LLAMA_70B)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        ids = torch.zeros(1, 8, dtype=torch.int64)
    started = time.process_time()
    program = torch.export.export(model.eval(), (ids,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    exported = time.process_time()
    graph = ge_builder.from_torch(program)
    figures = {"export": exported - started, "convert": time.process_time() - exported}
    figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps(figures | {"nodes": len(graph.get_all_nodes())}))


def converting() -> None:
    command = [sys.executable, "-m", "benchmarks.importing", "convert_here"]
    figures = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=900).stdout)
    print("70B Llama: torch.export {export:.1f} s, converting {convert:.1f} s, {nodes} nodes".format(**figures))
    report("converting against torch.export", figures["convert"] / figures["export"], at_most=1)
    report("peak memory of both, against 1 GB", figures["peak"], at_most=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ge_builder.PortabilityWarning)
    convert_here() if sys.argv[1:] == ["convert_here"] else converting()
