"""The job that is being checked, as this host was told of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path

from ge_builder.cluster import Finding, Rank, RankTable
from ge_builder.exchange.groups import groups_along


@dataclass(frozen=True)
class Parallelism:
    """The parallel sizes, in Megatron's layout: tensor ranks are adjacent, then come context, data and pipeline."""

    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1

    def fault(self, world_size: int) -> str | None:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline, "context": self.context}
        if world_size % (product := math.prod(sizes.values())):
            terms = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
            return f"the parallel sizes ({terms}) need a multiple of {product} ranks: they don't divide {world_size}"
        if (replicas := world_size // (self.tensor * self.pipeline)) % self.expert:
            return (
                f"the expert parallel size {self.expert} does not divide {replicas}, "
                f"the world size {world_size} over the tensor and pipeline sizes"
            )
        return None

    def groups(self, world_size: int) -> dict[str, list[list[int]]]:
        """The groups of each kind that has more than one rank in them."""
        data = world_size // (self.tensor * self.context * self.pipeline)
        axes = {
            "tensor": (self.tensor, 1),
            "context": (self.context, self.tensor),
            "expert": (self.expert, self.tensor),
            "data": (data, self.tensor * self.context),
            "pipeline": (self.pipeline, world_size // self.pipeline),
        }
        return {
            kind: [list(group) for group in groups_along(world_size, size, stride)]
            for kind, (size, stride) in axes.items()
            if size > 1
        }


@dataclass(frozen=True)
class Job:
    table: RankTable
    """Made up from the counts if its `path` is None: then its device ids count each host's visible devices."""
    node_rank: int
    checks: tuple[str, ...]
    output: Path
    hccn_conf: Path
    timeout: float
    slow_ratio: float
    min_bandwidth: float
    parallelism: Parallelism = field(default_factory=Parallelism)
    shared_storage: bool = True
    requirements: Path | None = None
    table_faults: tuple[Finding, ...] = ()
    port_fault: str | None = None
    """Why the master port of a job of one host can't be had. The precheck's own ranks then do without it."""

    @property
    def local_ranks(self) -> tuple[Rank, ...]:
        return self.ranks_of(self.node_rank)

    def ranks_of(self, node_rank: int) -> tuple[Rank, ...]:
        return self.table.ranks_on(self.table.servers[node_rank])

    def agreed_settings(self) -> dict[str, str]:
        """What decides the order of the ranks' calls, and so must be the same on every host."""
        sizes = ", ".join(f"{name} {size}" for name, size in vars(self.parallelism).items())
        return {
            "--check-type": "|".join(self.checks),
            "the parallel sizes": sizes,
            "--slow-ratio": f"{self.slow_ratio:g}",
            "--min-bandwidth": f"{self.min_bandwidth:g}",
        }
