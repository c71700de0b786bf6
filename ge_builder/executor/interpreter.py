"""Run a `Plan` as a generator that yields each communication request and is sent its result."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ge_builder.compiler import plan
from ge_builder.error import OperatorError, VariableError
from ge_builder.exchange.request import Request
from ge_builder.executor.bound_plan import BoundPlan, Runner, lay_out
from ge_builder.executor.calls import BindRequest, CommunicationRunner, KernelRunner, Verdict
from ge_builder.executor.compiled import CompiledRunner
from ge_builder.executor.numerics import require_finite
from ge_builder.executor.ort import SegmentRunner
from ge_builder.executor.replay import replay, unexplained
from ge_builder.executor.trace import COMPUTE, PREPARE, TRANSFER, Recorder
from ge_builder.executor.variables import Variables
from ge_builder.ir import Array, TensorType
from ge_builder.kernels.program import Workspace
from ge_builder.ops.families.collective.base import PlaceIn
from ge_builder.ops.inference.infer import explained
from ge_builder.ops.inference.rules import integer_scalar

T = TypeVar("T")
Running: TypeAlias = Generator[Request, Any, T]


@dataclass
class Rank:
    """The state that all plans of one session share on one rank."""

    number: int
    threads: int
    place_in: PlaceIn
    variables: Variables
    recorder: Recorder | None
    bind_request: BindRequest | None = None

    @functools.cached_property
    def workspace(self) -> Workspace:
        return Workspace(self.threads)


class Interpreter:
    """Runs one plan on one rank, step by step or as a bound plan."""

    def __init__(self, compiled: plan.Plan, rank: Rank, checks: bool) -> None:
        """With `checks`, each step's results must be finite."""
        self._plan, self._rank, self._checks = compiled, rank, checks
        self._segments: dict[plan.Step, SegmentRunner] = {}
        self._communications: dict[plan.Step, CommunicationRunner] = {}
        self._kernels: dict[plan.Step, KernelRunner] = {}
        self._compiled = CompiledRunner(rank.workspace)
        verdicts: dict[Hashable, Verdict] = {}
        repeats = Counter(step.model for step in _all_steps(compiled.steps) if isinstance(step, plan.Segment))
        for step in _all_steps(compiled.steps):
            if isinstance(step, plan.Segment):
                self._segments[step] = SegmentRunner(step, rank.threads, repeats[step.model])
            elif isinstance(step, plan.Communicate):
                self._communications[step] = CommunicationRunner(step, rank.place_in, rank.bind_request)
            elif isinstance(step, plan.Kernel | plan.Store):
                self._kernels[step] = KernelRunner(step, verdicts)
        self._buffers = None if checks else lay_out(compiled)
        self._bound: BoundPlan | None = None
        self._bound_at = -1

    @property
    def constants(self) -> Sequence[Array | None]:
        return self._plan.initial

    def run(self, feeds: Sequence[Array], empty: frozenset[str]) -> Running[list[Array]]:
        """`empty` names the nodes that meet an empty tensor; several ONNX Runtime kernels are wrong on those."""
        compiled, recorder = self._plan, self._rank.recorder
        if not empty and (bound := self._current_bound_plan()):
            return (yield from bound.run(feeds, recorder))
        slots = self._load()
        for slot, feed in zip(compiled.feeds, feeds, strict=True):
            slots[slot] = feed
        yield from self._run_steps(compiled.steps, slots, empty)
        return [
            slots[k].copy() if copy else slots[k] for k, copy in zip(compiled.outputs, compiled.copied, strict=True)
        ]

    def _load(self) -> list[Any]:
        """The slots, with the constants and the variables in place."""
        compiled, recorder = self._plan, self._rank.recorder
        start = recorder.start() if recorder else (0, 0)
        slots: list[Any] = compiled.initial.copy()
        for name, slot in compiled.variables.items():
            slots[slot] = self._rank.variables.array(name, name in compiled.written)
        if recorder:
            recorder.record(PREPARE, "load variables", start)
        return slots

    def _current_bound_plan(self) -> BoundPlan | None:
        variables = self._rank.variables
        if self._buffers is not None and self._bound_at != variables.replacements:
            slots, self._bound = self._load(), None
            if all(slots[slot] is not None for slot in self._plan.variables.values()):
                slots = [self._buffers.get(slot, array) for slot, array in enumerate(slots)]
                runners: dict[plan.Step, Runner] = {**self._segments, **self._communications, **self._kernels}
                self._bound = BoundPlan(self._plan, runners, self._compiled, slots)
            self._bound_at = variables.replacements
        return self._bound

    def _run_steps(self, steps: Sequence[plan.Step], slots: list[Any], empty: frozenset[str]) -> Running[None]:
        recorder = self._rank.recorder
        for step in steps:
            start = recorder.start() if recorder else (0, 0)
            if isinstance(step, plan.Segment):
                self._run_segment(step, slots, empty)
                if recorder:
                    recorder.record(COMPUTE, step.nodes, start)
            elif isinstance(step, plan.NodeStep):
                operands: list[Any] = [None if slot is None else slots[slot] for slot in step.inputs]
                if isinstance(step, plan.Communicate):
                    results = yield from self._communications[step].run(operands)
                elif isinstance(step, plan.Compiled):
                    results = self._compiled.run(step, operands)
                elif isinstance(step, plan.Store) and operands[0] is None:
                    results = [self._rank.variables.write(step.variable, operands[1], step.op.node.label)]
                else:
                    results = self._kernels[step].run(operands)
                for slot, result in zip(step.outputs, results, strict=True):
                    slots[slot] = result
                if recorder:
                    recorder.record(TRANSFER if isinstance(step, plan.Communicate) else COMPUTE, step.nodes, start)
                if self._checks:
                    require_finite(step.op.node, results, self._rank.number)
            elif isinstance(step, plan.Branch):
                yield from self._run_steps(step.blocks[_choose(step, slots)], slots, empty)
            elif isinstance(step, plan.Loop):
                yield from self._run_steps(step.test, slots, empty)
                while _is_true(slots[step.condition]):
                    yield from self._run_steps(step.body, slots, empty)
                    yield from self._run_steps(step.test, slots, empty)
            elif isinstance(step, plan.Move):
                moved = [
                    slots[s].copy() if copy else slots[s] for s, copy in zip(step.sources, step.copied, strict=True)
                ]
                for slot, array in zip(step.targets, moved, strict=True):
                    slots[slot] = array
            elif isinstance(step, plan.RequireWritten) and slots[step.slot] is None:
                raise VariableError(
                    f'variable "{step.variable}" is read by {step.reader.label} before any write. Give it value= in '
                    "create_variable, run a graph that assigns it, or call Session.set_variable"
                )
            for slot in step.frees:
                slots[slot] = None

    def _run_segment(self, segment: plan.Segment, slots: list[Any], empty: frozenset[str]) -> None:
        if empty and any(op.node.name in empty for op in segment.ops):
            replay(segment, slots)
        else:
            failure = None
            try:
                self._segments[segment].run(slots)
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                failure = error
            if failure is not None and not replay(segment, slots):  # an empty tensor can be the only cause
                raise unexplained(segment) from failure
        if self._checks:
            require_finite(
                segment.ops[0].node, [slots[segment.slots[v]] for v in segment.outputs.values()], self._rank.number
            )


def _all_steps(steps: Sequence[plan.Step]) -> Iterator[plan.Step]:
    for step in steps:
        yield step
        if isinstance(step, plan.Branch | plan.Loop):
            for block in step.blocks if isinstance(step, plan.Branch) else (step.test, step.body):
                yield from _all_steps(block)


def _is_true(condition: Array) -> bool:
    return bool(condition if condition.ndim == 0 else condition.size)


def _choose(step: plan.Branch, slots: list[Any]) -> int:
    if step.selector is None:
        return 0
    selector: Array = slots[step.selector]
    if step.node.is_if:
        return 0 if _is_true(selector) else 1
    x = TensorType.of(np.asarray(selector))
    try:
        index = integer_scalar("branch_index", x)
    except OperatorError as error:
        raise explained(error, step.node, [x]) from None
    return index if index is not None and 0 <= index < len(step.blocks) else -1
