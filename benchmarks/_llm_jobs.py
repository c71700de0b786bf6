"""The contenders of `benchmarks.llm`. Each is a job that stays loaded, and answers a line with a line of JSON."""

from __future__ import annotations

import contextlib
import ctypes
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks._report import ROOT
from ge_builder import comm
from ge_builder.session import Session

TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war. "
)
PROMPT, CONTEXT, STEPS = 256, 32, 12
QUIET = {"PYTHONWARNINGS": "ignore", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "1"}
Figures = dict[str, Any]
Step = Callable[[list[int], int], int]
"""Takes tokens and how many came before them, and gives the next token."""


@contextlib.contextmanager
def job(ranks: int, *settings: object, threads: int = 1) -> Iterator[Callable[[str], Figures]]:
    """Start a contender, and give the function that asks it for a turn."""
    command = ["-m", "ge_builder", "run", "-n", ranks, "--untagged", 0, "-m", "benchmarks._llm_jobs", *settings]
    variables = os.environ | QUIET | {"GE_BUILDER_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=variables, stderr=log, **pipes) as process,
    ):

        def ask(turn: str) -> Figures:
            assert process.stdin and process.stdout
            process.stdin.write(f"{turn}\n")
            if not (line := process.stdout.readline()):
                log.seek(0)
                sys.exit(f"{log.read()}the job {settings} failed")
            return dict(json.loads(line))

        yield ask


def serve(answer: Callable[[str], Figures]) -> None:
    world = comm.world()
    while turn := world.broadcast(np.frombuffer(_line(world.rank), np.uint8), root=0).tobytes().decode().strip():
        figures = answer(turn)
        if world.rank == 0:
            print(json.dumps(figures), flush=True)


def _line(rank: int) -> bytes:
    return (b"" if rank else sys.stdin.buffer.readline()).ljust(32)


def serve_model(folder: str, step: Step, facts: Callable[[], Figures] = dict) -> None:
    """A turn is "prefill", or after one of those "decode", which goes on from the prompt's first tokens."""
    from tokenizers import Tokenizer

    prompt = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT * 8).ids[:PROMPT]

    def answer(turn: str) -> Figures:
        if turn == "prefill":
            started = time.perf_counter()
            step(prompt, 0)
            return {"speed": PROMPT / (time.perf_counter() - started)} | facts()
        tokens, seconds = [prompt[CONTEXT]], []
        for position in range(CONTEXT, CONTEXT + STEPS):
            started = time.perf_counter()
            tokens.append(step(tokens[-1:], position))
            seconds.append(time.perf_counter() - started)
        return {"speed": 1 / statistics.median(seconds), "tokens": tokens[1:]}

    serve(answer)


def ours(folder: str, width: str, capacity: str) -> None:
    """One rank. Rank 0 reports, since it has the largest shard."""
    sys.path.insert(0, str(ROOT / "samples/llm_tp"))
    import generate
    from checkpoint import Checkpoint

    from ge_builder.ir.dtypes import to_numpy

    generate.say = lambda text: None
    dtype, mode = (width, None) if width in generate.DTYPES else ("float16", width)
    with mock.patch.object(Session, "add_graph", autospec=True, side_effect=Session.add_graph) as added:
        model = generate.Model(Checkpoint(folder), generate.DTYPES[dtype], int(capacity), quantize=mode)
    variables = [
        node for node in added.call_args.args[2].get_all_nodes() if node.type == "Variable" and "weight" in node.name
    ]
    descs = [node.get_output_desc(0) for node in variables]
    shard = sum(math.prod(desc.shape) * to_numpy(desc.data_type).itemsize for desc in descs)
    weights = int(comm.world().all_reduce(np.array(shard)))
    logged: list[str] = []
    logger = logging.getLogger("ge_builder")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: bool(logged.append(record.getMessage())))  # type: ignore[func-returns-value]

    def facts() -> Figures:
        fields = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
        private = sum(int(fields[name].split()[0]) * 1024 for name in ("Private_Clean", "Private_Dirty"))
        compiled = sum(message.startswith("compiled") for message in logged)
        return {"compiled": compiled, "private": private, "shard": shard, "weights": weights}

    serve_model(folder, lambda tokens, start: int(model.logits(tokens, start).argmax()), facts)


def llama_cpp(folder: str, path: str) -> None:
    """With its own defaults, on two threads."""
    import llama_cpp

    llama: Any = llama_cpp
    silence = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(silence, ctypes.c_void_p())
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = PROMPT, 2, 2
    context = llama.llama_init_from_model(model or sys.exit(f"llama.cpp can't load {path}"), settings)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(tokens: list[int], start: int) -> int:
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, start, -1)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
            sys.exit("llama.cpp failed to decode")
        return int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).argmax())

    serve_model(folder, step)


def transformers(folder: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    torch.set_num_threads(2)
    model, cache = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), DynamicCache()

    def step(tokens: list[int], start: int) -> int:
        nonlocal cache
        with torch.inference_mode():
            if not start:
                cache = DynamicCache()
            elif surplus := cache.get_seq_length() - start:
                cache.crop(-surplus)
            return int(model(torch.tensor([tokens]), cache=cache, logits_to_keep=1).logits[0, -1].argmax())

    serve_model(folder, step)


def reader() -> None:
    """A turn is a number of bytes, which the ranks only read. BLAS does that fastest, with long rows and a vector."""
    world, vector = comm.world(), np.ones(4096, np.float32)
    matrix = vector[None]

    def answer(turn: str) -> Figures:
        nonlocal matrix
        if len(matrix) != (rows := int(turn) // world.size // vector.nbytes):
            matrix = np.ones((rows, len(vector)), np.float32)
        seconds = []
        for _ in range(STEPS):
            started = time.perf_counter()
            world.all_reduce((matrix @ vector)[:1])
            seconds.append(time.perf_counter() - started)
        return {"speed": 1 / statistics.median(seconds)}

    serve(answer)


if __name__ == "__main__":
    contenders: list[Callable[..., None]] = [ours, llama_cpp, transformers, reader]
    {contender.__name__: contender for contender in contenders}[sys.argv[1]](*sys.argv[2:])
