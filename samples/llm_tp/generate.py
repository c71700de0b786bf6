"""Generate text greedily with a causal language model that is split over the ranks.

ge-builder run -n 2 samples/llm_tp/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt "Hello"
"""

from __future__ import annotations

import argparse
import gc
import io
import json
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from checkpoint import Checkpoint
from huggingface_hub.utils.tqdm import disable_progress_bars
from imported import partitioned, takes_one_token
from models import build
from numpy.typing import NDArray
from settings import ModelError
from text import Text

import ge_builder
from ge_builder.cluster import RankTable, untag_stdout
from ge_builder.error import ShardingError
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType, DumpFormat, Graph
from ge_builder.session import Session

DTYPES = {"float32": DataType.DT_FLOAT, "float16": DataType.DT_FLOAT16, "bfloat16": DataType.DT_BF16}
GRAPHS = ("prefill", "decode")
RANK, TABLE = int(os.environ.get("RANK_ID", "0")), os.environ.get("RANK_TABLE_FILE")
WORLD_SIZE = len(RankTable.load(TABLE)) if TABLE else 1


def say(text: str) -> None:
    if RANK == 0:
        print(text, file=sys.stderr, flush=True)


def graphs_of(
    checkpoint: Checkpoint, ranks: Sequence[int], dtype: DataType, capacity: int, quantize: str | None
) -> Iterator[tuple[str, list[Graph]]]:
    """The name of each of `GRAPHS`, with that graph for each of `ranks`."""
    if checkpoint.why_imported:
        say(f"importing the model from transformers, since {checkpoint.why_imported}")
    imported = partitioned(checkpoint, WORLD_SIZE, dtype, capacity) if checkpoint.why_imported else None
    for index, name in enumerate(GRAPHS):
        graphs = [
            imported[index][rank] if imported else build(checkpoint, name, rank, WORLD_SIZE, dtype, capacity)
            for rank in ranks
        ]
        yield name, ge_builder.quantize(graphs, quantize) if quantize else graphs


class Model:
    """This rank's part of the model, in a Session, with room for `capacity` tokens."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: DataType, capacity: int, dump: bool = False, quantize: str | None = None
    ) -> None:
        options = {"ge.exec.deviceId": os.environ.get("DEVICE_ID", "0"), "ge.graphRunMode": "0"}
        GeApi.ge_initialize(options | ({"ge.exec.rankTableFile": TABLE, "ge.exec.rankId": str(RANK)} if TABLE else {}))
        self.session = Session()
        self._takes_positions, self._is_recurrent = not checkpoint.why_imported, False
        for graph_id, (name, (graph,)) in enumerate(graphs_of(checkpoint, [RANK], dtype, capacity, quantize)):
            self.session.add_graph(graph_id, graph)
            if checkpoint.why_imported and name == "prefill" and takes_one_token(graph):
                say("the model keeps a recurrent state, so the prompt goes in one token at a time")
                self._is_recurrent = True
            if dump:
                say(f"dumped {graph.dump_to_file(DumpFormat.kOnnx, name)}")
        self._reported = 0
        checkpoint.on_read = self._show_progress
        for graph_id in range(len(GRAPHS)):  # the first runs load the weights and compile
            self.session.run_graph(graph_id, [np.zeros((1, 1), np.int64), np.zeros(1, np.int64)])
        gc.freeze()  # a full collection over what torch and the trace left would stall a token for a second

    def _show_progress(self, share: float) -> None:
        if int(share * 5) > self._reported:
            self._reported = int(share * 5)
            say(f"loading weights: {self._reported * 20}%")

    def logits(self, tokens: Sequence[int], start: int) -> NDArray[np.float32]:
        """The logits of what follows `tokens`, which come after the `start` tokens in the cache."""
        if self._is_recurrent and len(tokens) > 1:
            for position, token in enumerate(tokens[:-1], start):
                self.logits([token], position)
            return self.logits(tokens[-1:], start + len(tokens) - 1)
        end = start + (len(tokens) if self._takes_positions else 1)
        feeds = [np.array([tokens], np.int64), np.arange(start, end, dtype=np.int64)]
        graph_id = GRAPHS.index("decode" if start and len(tokens) == 1 else "prefill")
        return np.asarray(self.session.run_graph(graph_id, feeds)[0], np.float32).ravel()


def generate(args: argparse.Namespace) -> dict[str, Any]:
    checkpoint = Checkpoint(args.model, imported=args.imported)
    text, ends = Text(checkpoint), checkpoint.end_tokens()
    prompt = text.encode(args.prompt, args.chat)
    capacity = len(prompt) + args.max_new_tokens - 1  # the last token is not fed back
    if capacity > (limit := checkpoint.positions(capacity)):
        raise ModelError(
            f"{len(prompt)} prompt tokens and {args.max_new_tokens} new ones pass the model's {limit} positions; "
            "shorten the prompt or lower --max-new-tokens"
        )
    model = Model(checkpoint, DTYPES[args.dtype], capacity, args.dump, args.quantize)

    new: list[int] = []
    seconds: list[float] = []
    done = False
    while not done:
        started = time.perf_counter()
        logits = model.logits(new[-1:], len(prompt) + len(new) - 1) if new else model.logits(prompt, 0)
        if not np.isfinite(logits).all():
            raise ModelError(f"the logits are not finite in {args.dtype}; GE_BUILDER_CHECK_NUMERICS=1 finds the node")
        new.append(int(logits.argmax()))  # every rank has the same logits, so they all pick the same token
        seconds.append(time.perf_counter() - started)
        done = len(new) == args.max_new_tokens or new[-1] in ends
        if RANK == 0:
            print(text.step(new[-1], done), end="\n" if done else "", flush=True)
    GeApi.ge_finalize()

    prefill, decode = len(prompt) / seconds[0], (len(new) - 1) / sum(seconds[1:]) if len(new) > 1 else 0.0
    where = "the boards" if os.environ.get("GE_BUILDER_BACKEND") == "ascend" else "the CPU"
    speeds = f"prefill {prefill:.1f} tokens/s" + (f", decode {decode:.1f} tokens/s" if decode else "")
    form = args.dtype + (f" with {args.quantize}" if args.quantize else "")
    say(f"{WORLD_SIZE} rank{'s' * (WORLD_SIZE > 1)} on {where}, {form}: {speeds}")
    return {"token_ids": new, "prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}


def check_without_weights(args: argparse.Namespace) -> dict[str, Any]:
    """Each rank dumps its own graphs, and rank 0 checks those of all ranks against each other."""
    checkpoint = Checkpoint(args.model, with_weights=False, imported=args.imported)
    capacity = min(2048, checkpoint.positions(2048))
    ranks = range(WORLD_SIZE) if RANK == 0 else [RANK]
    for name, graphs in graphs_of(checkpoint, ranks, DTYPES[args.dtype], capacity, args.quantize):
        say(f"dumped {graphs[0].dump_to_file(DumpFormat.kOnnx, name)}")
        if RANK == 0:
            report = ge_builder.check(graphs)
            print(f"{name}: {report}")
            if not report.ok:
                raise ModelError(f"the ranks' {name} graphs don't agree")
    return {"token_ids": [], "prefill_tokens_per_s": 0.0, "decode_tokens_per_s": 0.0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="Tensor parallelism is")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--quantize", choices=("int8", "w8a8", "int4"), help="round the weights as they are loaded")
    parser.add_argument("--import", dest="imported", action="store_true", help="import even a Llama or a GPT-2")
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    parser.add_argument("--dump", action="store_true", help="write each rank's graphs as ge_onnx_*.pbtxt")
    parser.add_argument("--no-weights", action="store_true", help="build, check and dump from config.json alone")
    parser.add_argument("--json", action="store_true", help="end with the new token ids and the speeds as JSON")
    args = parser.parse_args()
    if args.max_new_tokens < 1:
        parser.error("--max-new-tokens must be 1 or more")
    if RANK == 0:
        untag_stdout()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # the model can write characters that the locale lacks
    else:
        disable_progress_bars()
        warnings.filterwarnings("ignore", ".*float32", ge_builder.PortabilityWarning)  # rank 0 tells of these
    try:
        result = check_without_weights(args) if args.no_weights else generate(args)
    except (ModelError, ShardingError) as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os._exit(141)
    if args.json and RANK == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
