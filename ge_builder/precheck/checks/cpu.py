"""`cpu`: one matmul on each rank. A host's ranks take turns, so that they don't slow each other."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder.precheck import matmul
from ge_builder.precheck.base import Check, Facts, Note, Result
from ge_builder.precheck.job import Job
from ge_builder.precheck.speed import FIRST_ROUNDS, MOST_ROUNDS, laggards

if TYPE_CHECKING:
    from ge_builder.precheck.peers import Peers


class Cpu(Check):
    name = "cpu"

    def needs_ranks(self, job: Job, facts: Facts) -> bool:
        return True

    def on_ranks(self, job: Job, hosts: Mapping[int, Facts], peers: Peers) -> Any:
        left, right = matmul.operands(np.float32)
        correct = peers.share(matmul.is_product(np.matmul(left, right), left, right))
        own_turn = [rank.rank_id for rank in job.local_ranks].index(peers.rank)
        turns = max(len(job.ranks_of(node)) for node in hosts)
        rounds: list[float] = []
        while True:
            for turn in range(turns):
                peers.world.barrier()
                if turn == own_turn:
                    rounds.append(matmul.gflops(lambda: np.matmul(left, right)))
            speeds = peers.share(rounds)
            suspects = laggards(dict(enumerate(speeds)), job.slow_ratio)
            if len(rounds) >= (MOST_ROUNDS if suspects else FIRST_ROUNDS):
                return {"gflops": speeds, "correct": correct}

    def judge(self, job: Job, hosts: Mapping[int, Facts], measured: Any) -> Result:
        speeds = dict(enumerate(measured["gflops"]))
        notes = matmul.slow_notes(speeds, job.slow_ratio, lambda rank: f"rank {rank}")
        notes += [
            Note("failed", f"rank {rank} computed a wrong product; check its NumPy and its memory", [rank])
            for rank, correct in enumerate(measured["correct"])
            if not correct
        ]
        rows = [{"rank_id": rank, "gflops": statistics.median(rounds)} for rank, rounds in speeds.items()]
        return Result(matmul.describe(speeds), notes, {"ranks": rows})
