"""The plan in a screenful: how each weight is split, each collective and its bytes, and what stayed whole and why."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ge_builder._text import printable
from ge_builder.compiler.partition.emit import REASON, Plan
from ge_builder.compiler.partition.job import Job, pinned
from ge_builder.compiler.partition.layouts import Layout, cuts_on, places
from ge_builder.compiler.partition.model import byte_count, item_size
from ge_builder.compiler.partition.rules import factors_of
from ge_builder.formats.folding import pattern, span
from ge_builder.ir import Graph, Node, TensorType, Value, sizes
from ge_builder.ops.registry import op_for


class Section(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]


class Report:
    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number, options = job, number, job.options
        plans = ((job.share(0)[1], options.tensor), (job.data_plan, options.data))
        self.plans = [(plan, size) for plan, size in plans if plan is not None]
        self.stages = [whole := job.all_stages(number, 0)]
        if options.pipeline > 1:
            self.stages = [job.stage(whole, stage * options.tensor) for stage in range(options.pipeline)]

    def headline(self) -> list[str]:
        options, source = self.job.options, self.job.graphs[self.number]
        degrees = [f"{axis} {n}" for axis in ("tensor", "pipeline", "data") if (n := getattr(options, axis)) > 1]
        extras = [name for name in ("sequence", "experts", "fused") if getattr(options, name)]
        kinds = ", ".join([" × ".join(degrees) or "whole", *extras])
        total, own = _held(source), max(map(_held, self.stages))
        count = sum(1 for graph in self.stages for _ in _collectives(graph))
        return [
            f'"{source.name}" on {_count(options.ranks, "rank")}: {kinds}',
            f"{'Rank 0' if len(self.stages) == 1 else 'The first rank of the largest stage'} holds {_bytes(own)} of "
            f"{_bytes(total)} of weights and caches ({own / max(total, 1):.0%}). "
            f"{_count(count, 'collective')} in a run{' through all stages' * (len(self.stages) > 1)}.",
        ]

    def sections(self) -> list[Section]:
        found = [
            Section("Stages", list(self._stages()) if len(self.stages) > 1 else []),
            Section("Split", _folded(self._split())),
            Section("Whole", _folded(self._whole())),
            Section("Collectives", _folded(row for k, x in enumerate(self.stages) for row in self._exchanges(k, x))),
        ]
        return [section for section in found if section.rows]

    def __str__(self) -> str:
        lines = [*map(printable, self.headline())]
        for title, rows in self.sections():
            rows = [tuple(map(printable, row)) for row in rows]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        return "\n".join(lines)

    def _stages(self) -> Iterator[tuple[str, ...]]:
        for stage, graph in enumerate(self.stages):
            names = [node.name for node in _weights(graph) if _is_table(node.outputs[0].type)]
            yield str(stage), _bytes(_held(graph)), " to ".join(dict.fromkeys(names[:1] + names[-1:]))

    def _layouts(self) -> Iterator[tuple[Node, Layout, int]]:
        """Each weight, with how the first plan that splits it does."""
        held = [{x.name: x for x in _weights(plan.model.graphs[self.number])} for plan, _ in self.plans]
        for node in _weights(self.job.graphs[self.number]):
            found = [
                (own[node.name], layout, size)
                for (plan, size), own in zip(self.plans, held, strict=True)
                if node.name in own and (layout := plan.layout(plan.model.value(own[node.name].outputs[0])))
            ]
            yield from found or [(node, (), 1)]

    def _split(self) -> Iterator[tuple[str, ...]]:
        for node, layout, ranks in self._layouts():
            if layout:
                yield node.name, str(node.outputs[0].type), _described(node.outputs[0].type, layout, ranks)

    def _whole(self) -> Iterator[tuple[str, ...]]:
        plan = self.job.share(0)[1]
        if plan is None:
            return
        pins, small = pinned(plan.model, self.job.options.pins), []
        own = {node.name: plan.model.value(node.outputs[0]) for node in _weights(plan.model.graphs[self.number])}
        for node, layout, _ in self._layouts():
            if layout or (x := own.get(node.name)) is None:
                continue
            if x in pins or x in plan.model.matrices or (_is_table(x.type) and node.is_variable):
                yield node.name, str(x.type), *_why_whole(plan, x, x in pins, self.number)
            else:
                small.append(byte_count(x.type))
        if small:
            yield (
                f"{len(small)} more",
                _bytes(sum(small)),
                "norms, biases and other constants that no product splits",
                "",
            )

    def _exchanges(self, stage: int, graph: Graph) -> Iterator[tuple[str, ...]]:
        for node in _collectives(graph):
            tensors = [x.type for x in (*node.inputs[:1], *node.outputs[:1]) if x is not None]
            x = max((x for x in tensors if all(map(sizes.is_expressed, x.shape))), key=byte_count, default=tensors[0])
            if op_for(node).expand is not None:  # a fused product moves what it gathers, or else its result
                x = node.outputs[-1].type
            where = f"stage {stage}: " * (len(self.stages) > 1) + (node.scope or node.name)
            reason = node.attrs.get(REASON) or "partial results"
            yield where, node.op_type.removeprefix("Hcom"), str(x), _size(x), reason, str(node.source or "")


def _why_whole(plan: Plan, x: Value, is_pinned: bool, number: int) -> tuple[str, str]:
    readers = [use for use in plan.model.readers(x) if use[0].graph == number]
    line = str((readers[0][0].node if readers else x.node).source or "")
    if is_pinned:
        return "pinned", line
    for step, slot in readers:
        if step.rule is None or all(map(step.rule.is_whole, factors_of(step.rule.ports[slot]))):
            return f"{step.node.op_type} needs it whole", str(step.node.source or "")
    if x in plan.model.matrices:
        return "small; splitting it would add a collective", line
    return "every rank needs all of it", line


def _described(x: TensorType, layout: Layout, ranks: int) -> str:
    texts = []
    for axis in dict.fromkeys(axis for axis, _ in layout):
        cuts = cuts_on(layout, axis)
        lengths = [place.length(x.shape[axis], cuts) for place in places(ranks)]
        text = f"axis {axis}: {' to '.join(map(str, sorted({min(lengths), max(lengths)})))} each"
        text += f", from {len(cuts[0].stripes)} parts" * (len(cuts[0].stripes) > 1)
        texts.append(text)
    copies = sum(math.prod(place.shape(x.shape, layout)) for place in places(ranks)) > x.size
    return "; ".join(texts) + ", partly copied" * copies


def _folded(rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """One row for those that differ only in the numbers of their first column."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, *rest in rows:
        stage, colon, path = name.rpartition(": ")
        groups.setdefault((pattern(path), *rest), []).append(name if colon and stage else path)
    return [(_spanned(names), f"×{len(names)}" * (len(names) > 1), *key[1:]) for key, names in groups.items()]


def _spanned(names: Sequence[str]) -> str:
    stages, paths = zip(*(name.rpartition(": ")[::2] for name in names), strict=True)
    return f"{span(stages)}: " * any(stages) + span(paths)


def _weights(graph: Graph) -> list[Node]:
    """The variables, and the constants other than masks and those that state a size or an axis."""
    starts = (node for node in graph.nodes if node.is_start and not node.is_input and node.outputs[0].type.static)
    return [
        node
        for node in starts
        if node.is_variable or ((x := node.outputs[0].type).size > 8 and not str(x).startswith("bool"))
    ]


def _is_table(x: TensorType) -> bool:
    return sum(size > 1 for size in x.shape) > 1


def _held(graph: Graph) -> int:
    return sum(byte_count(node.outputs[0].type) for node in _weights(graph))


def _collectives(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if REASON in node.attrs)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _size(x: TensorType) -> str:
    fixed = _bytes(math.prod(size for size in x.shape if size >= 0) * item_size(x.dtype))
    varying = ["?" if str(size) == "-1" else str(size) for size in x.shape if size < 0]
    return " × ".join([fixed, *(text if text.isidentifier() or text == "?" else f"({text})" for text in varying)])
