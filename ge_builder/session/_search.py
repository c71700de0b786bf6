"""Try each mix of tensor, pipeline, data and expert parallelism on a number of boards, and rank those that fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ge_builder.analysis.estimate.report import Part, in_bytes, in_seconds
from ge_builder.analysis.estimate.result import Estimate
from ge_builder.error import ShardingError
from ge_builder.graph import Graph
from ge_builder.session._estimate import estimate
from ge_builder.session._partition import partition


class Mix(NamedTuple):
    tensor: int
    pipeline: int
    data: int
    experts: bool

    def __str__(self) -> str:
        degrees = (f"{axis} {n}" for axis, n in zip(self._fields, self[:3], strict=False) if n > 1)
        return (" x ".join(degrees) or "one rank") + ", experts" * self.experts

    @property
    def flags(self) -> list[str]:
        degrees = [f"--{axis} {n}" for axis, n in (("pipeline", self.pipeline), ("data", self.data)) if n > 1]
        return degrees + ["--experts"] * self.experts


class Trial(NamedTuple):
    """A mix with its estimate if it fits, and else with the reason."""

    mix: Mix
    estimate: Estimate | None
    reason: str = ""


def trials(
    graphs: Mapping[str, Graph], ranks: int, board: Any, step: Mapping[str, Any], options: Mapping[str, Any]
) -> Iterator[Trial]:
    """`step` has arguments of `estimate`, and `options` those of `partition` that all mixes share."""
    whole = estimate(graphs, board, sizes=step["sizes"], context=step["context"])
    weights, usable = whole.ranks[0].weight_bytes, whole.board.usable_bytes
    for mix in _mixes(ranks, whole.routes_tokens):
        holders = ranks if mix.experts and mix.tensor == 1 else mix.tensor * mix.pipeline
        if (share := weights // holders) > usable:
            yield Trial(mix, None, f"a rank's weights alone are at least {in_bytes(share)}, of {in_bytes(usable)}")
            continue
        own = {**options, "sequence": options.get("sequence", False) and mix.tensor > 1}
        try:
            parts = partition(
                list(graphs.values()), ranks, pipeline=mix.pipeline, data=mix.data, experts=mix.experts, **own
            )
            found = estimate(dict(zip(graphs, parts, strict=True)), board, **step)
        except ShardingError as error:
            yield Trial(mix, None, str(error).partition("\n")[0].partition("; ")[0])
        else:
            yield Trial(mix, found) if found.fits else Trial(mix, None, _excess(found))


def _mixes(ranks: int, has_experts: bool) -> Iterator[Mix]:
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for tensor in reversed(divisors):
        for pipeline in (n for n in reversed(divisors) if ranks // tensor % n == 0):
            yield (mix := Mix(tensor, pipeline, ranks // tensor // pipeline, False))
            if has_experts and pipeline < ranks:
                yield mix._replace(experts=True)


def _excess(found: Estimate) -> str:
    rank = min(found.ranks, key=lambda rank: rank.margin_bytes)
    parts = {"weights": rank.weight_bytes, "cache": rank.cache_bytes, "activations": rank.activation_bytes}
    listed = ", ".join(f"{name} {in_bytes(size)}" for name, size in parts.items() if size)
    return f"rank {rank.rank} needs {in_bytes(-rank.margin_bytes)} more than it has ({listed})"


def ranking(tried: Sequence[Trial]) -> Iterator[Part]:
    """The mixes that fit, fastest first, and then the others."""
    fitting = sorted(((x.mix, x.estimate) for x in tried if x.estimate is not None), key=lambda x: x[1].seconds)
    yield f"{len(fitting)} of {len(tried)} mixes fit" + ", by the floor of a step:" * bool(fitting)
    if fitting:
        mix, best = fitting[0]
        table = [["mix", *best.steps, "busiest rank", "memory", "longest context"]]
        for own, found in fitting:
            steps, context = found.steps.values(), found.longest_context
            times = [*(step.seconds for step in steps), sum(step.busy_seconds for step in steps)]
            memory = in_bytes(max(rank.total_bytes for rank in found.ranks))
            table.append([str(own), *map(in_seconds, times), memory, "" if context is None else f"{context:,}"])
        yield table
        yield "The busiest rank's time bounds the rate of steps when a pipeline is kept full."
        yield from (f"not counted: {item}" for item in best.not_counted)
        yield f"For the first, run this again with {' '.join(mix.flags) or 'no flag'} in place of --search."
    if others := [trial for trial in tried if trial.estimate is None]:
        yield ""
        yield "The others:"
        yield from (f"  {trial.mix}: {trial.reason}" for trial in others)
