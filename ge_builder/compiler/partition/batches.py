"""Data parallelism and sequence parallelism, which split activations and no weight."""

from __future__ import annotations

from collections.abc import Mapping

from ge_builder.compiler.partition.layouts import Layout, Stripe, along
from ge_builder.compiler.partition.model import Model, Nature, Step
from ge_builder.compiler.partition.regions import Reached, Seed, Ways, flood, misplaced_write, ways_of
from ge_builder.compiler.partition.rules import Found, Way
from ge_builder.compiler.partition.sums import Sums
from ge_builder.error import ShardingError
from ge_builder.ir import Graph, Value, sizes


def split_batch(model: Model, ranks: int) -> Ways:
    """The steps that run on a share of the batch, which is axis 0 of the first input that has enough rows."""
    ways: Ways = {}

    def admits(step: Step, _: Found) -> bool:
        return step.nature is not Nature.FIXED or model.reads_state(step)

    for number, graph in enumerate(model.graphs):
        batch = _batch(graph, ranks)
        size = batch.type.shape[0]
        ends = [batch, *(y for y in graph.outputs if y.type.rank and sizes.same(size, y.type.shape[0]))]
        seeds = [Seed(model.value(x), 0, Stripe(0, 1)) for x in ends]
        reached = flood(model, seeds, sizes.number_of(size), admits, False)
        assert isinstance(reached, dict)
        own = {step: factors for step, factors in reached.items() if step.graph == number}
        if not (found := ways_of(own, (sizes.number_of(size),))):
            raise ShardingError(
                f"data={ranks} splits axis 0 of {batch.node.label}, but every operator that reads it needs that axis "
                "whole; use data=1"
            )
        ways |= found
    if step := misplaced_write(model, ways):
        raise ShardingError(
            f"data={ranks} would split the batch of what {step.node.label} writes to, which another node or the caller "
            "needs whole; use data=1, or give the graphs that share it the same batch"
        )
    return ways


def _batch(graph: Graph, ranks: int) -> Value:
    inputs = [node.outputs[0] for node in graph.inputs if node.outputs[0].type.ranked and node.outputs[0].type.rank]
    if found := next((x for x in inputs if not 0 <= x.type.shape[0] < ranks), None):
        return found
    most = max((x.type.shape[0] for x in inputs), default=1)
    raise ShardingError(
        f'data={ranks} splits axis 0 of an input, but graph "{graph.name}" has a batch of {most}; use '
        f"data={'1' if most < 2 else f'1 to {most}'}, or build it with a batch of {ranks} or more"
    )


def split_tokens(model: Model, ways: Ways, sums: Sums, ranks: int, *, past_matrices: bool) -> dict[Value, Layout]:
    """The layout that each sum is scattered to. The steps that can go on with a share of the tokens join `ways`."""
    scattered = {y: along(axis, y.type.shape[axis]) for y in sums.totals if (axis := _tokens(y, ranks)) is not None
                 if not _is_statistic(y)}  # fmt: skip
    layouts, partial = dict(scattered), {model.step_of[y.node] for y in (*sums.terms, *sums.totals)}

    def way_of(step: Step, slot: int, layout: Layout) -> Way | None:
        if step in ways or step in partial or step.written or (step.matrices and not past_matrices):
            return None
        return _following(step, slot, layout)

    def is_gathered(x: Value) -> bool:
        return not all(use in sums.late or way_of(*use, layouts[x]) for use in model.uses[x])

    gathered: dict[Value, bool] = {}
    found: Ways = {}
    for step in model.steps:
        for slot, x in enumerate(step.operands):
            if x is None or x not in layouts or step.op.gives_shape:
                continue
            if x not in gathered:
                gathered[x] = is_gathered(x)
            if not gathered[x] and (way := way_of(step, slot, layouts[x])):
                found[step] = way
                layouts.update((y, own) for y, own in zip(step.node.outputs, way.results, strict=True) if own)
                break
    ways.update(found)
    return scattered


def _tokens(y: Value, ranks: int) -> int | None:
    """The last axis before the features that is long enough to share out."""
    long = (k for k, size in enumerate(y.type.shape[:-1]) if size >= ranks or (size < 0 and sizes.is_expressed(size)))
    return max(long, default=None)


def _is_statistic(y: Value) -> bool:
    return y.type.shape[-1] == 1


def _following(step: Step, slot: int, layout: Layout) -> Way | None:
    """The way of a step that takes an operand as it is laid out, and needs no collective."""
    if step.rule is None:
        return None
    ((axis, cut),) = layout
    reached: Reached = {step: {}}
    for stripe in cut.stripes:
        if not isinstance(found := step.rule.locate(slot, axis, stripe, cut.units), Found):
            return None
        if found.factor in step.rule.normalised:
            return None
        reached[step].setdefault(found.factor, set()).add(found.stripe)
    ways: Mapping[Step, Way] = ways_of(reached, cut.levels)
    way = ways.get(step)
    return way if way and not way.reduction and way.operands[slot] == layout else None
