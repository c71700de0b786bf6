"""Run a `Plan` as a generator that yields each communication request and is sent its result."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ge_builder.compiler import plan
from ge_builder.error import GeError, OperatorError, VariableError
from ge_builder.exchange.request import Request
from ge_builder.executor.calls import CommunicationRunner, KernelRunner, Verdict
from ge_builder.executor.numerics import require_finite
from ge_builder.executor.ort import BoundSegmentRunner, SegmentRunner
from ge_builder.executor.trace import COMPUTE, PREPARE, TRANSFER, Recorder
from ge_builder.executor.variables import Variables
from ge_builder.ir import Array, TensorType, Value
from ge_builder.ops.evaluate import evaluate
from ge_builder.ops.families.collective.base import PlaceIn
from ge_builder.ops.infer import explained
from ge_builder.ops.rules import integer_scalar

T = TypeVar("T")
Running: TypeAlias = Generator[Request, Any, T]


@dataclass
class Rank:
    """What all the plans of one session on one rank share."""

    number: int
    threads: int
    place_in: PlaceIn
    variables: Variables
    recorder: Recorder | None


class Interpreter:
    """One plan on one rank."""

    def __init__(self, compiled: plan.Plan, rank: Rank, checks: bool) -> None:
        """With `checks`, each step's results must be finite."""
        self._plan, self._rank, self._checks = compiled, rank, checks
        self._segments: dict[plan.Step, SegmentRunner | BoundSegmentRunner] = {}
        self._communications: dict[plan.Step, CommunicationRunner] = {}
        self._kernels: dict[plan.Step, KernelRunner] = {}
        verdicts: dict[Hashable, Verdict] = {}
        resident = {*compiled.variables.values(), *(k for k, x in enumerate(compiled.initial) if x is not None)}
        once_a_run, reused = set(compiled.steps), set[int]()
        for step in _all_steps(compiled.steps):
            if isinstance(step, plan.Segment) and step in once_a_run and BoundSegmentRunner.suits(step, resident):
                self._segments[step] = BoundSegmentRunner(step, rank.threads, resident)
                reused.update(step.slots[value] for value in step.outputs.values())
            elif isinstance(step, plan.Segment):
                self._segments[step] = SegmentRunner(step, rank.threads)
            elif isinstance(step, plan.Communicate):
                self._communications[step] = CommunicationRunner(step, rank.place_in)
            elif isinstance(step, plan.Call):
                self._kernels[step] = KernelRunner(step, verdicts)
        self._outputs = [(k, copy or k in reused) for k, copy in zip(compiled.outputs, compiled.copied, strict=True)]

    def run(self, feeds: Sequence[Array], empty: frozenset[str]) -> Running[list[Array]]:
        """`empty` names the nodes that meet an empty tensor; several ONNX Runtime kernels are wrong on those."""
        compiled, recorder = self._plan, self._rank.recorder
        start = recorder.start() if recorder else (0, 0)
        slots: list[Any] = compiled.initial.copy()
        for slot, feed in zip(compiled.feeds, feeds, strict=True):
            slots[slot] = feed
        for name, slot in compiled.variables.items():
            slots[slot] = self._rank.variables.array(name, name in compiled.written)
        if recorder:
            recorder.record(PREPARE, "load variables", start)
        yield from self._run_steps(compiled.steps, slots, empty)
        return [slots[slot].copy() if copy else slots[slot] for slot, copy in self._outputs]

    def _run_steps(self, steps: Sequence[plan.Step], slots: list[Any], empty: frozenset[str]) -> Running[None]:
        recorder = self._rank.recorder
        for step in steps:
            start = recorder.start() if recorder else (0, 0)
            if isinstance(step, plan.Segment):
                self._run_segment(step, slots, empty)
                if recorder:
                    recorder.record(COMPUTE, [op.node for op in step.ops], start)
            elif isinstance(step, plan.Call):
                operands: list[Any] = [None if slot is None else slots[slot] for slot in step.inputs]
                if isinstance(step, plan.Communicate):
                    results = yield from self._communications[step].run(operands)
                elif isinstance(step, plan.Store) and operands[0] is None:
                    results = [self._rank.variables.write(step.variable, operands[1], step.op.node.label)]
                else:
                    results = self._kernels[step].run(operands)
                for slot, result in zip(step.outputs, results, strict=True):
                    slots[slot] = result
                if recorder:
                    recorder.record(TRANSFER if isinstance(step, plan.Communicate) else COMPUTE, [step.op.node], start)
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
            _run_with_kernels(segment, slots)
        else:
            failure = None
            try:
                self._segments[segment].run(slots)
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                failure = error
            # The kernels find the node at fault and word the error; they succeed where an empty tensor was the cause.
            if failure is not None and not _run_with_kernels(segment, slots):
                first, last = segment.ops[0].node, segment.ops[-1].node
                raise GeError(f"the nodes from {first.label} to {last.label} could not be computed") from failure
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


def _run_with_kernels(segment: plan.Segment, slots: list[Any]) -> bool:
    """Compute a segment node by node; return whether any tensor in it was empty."""
    arrays: dict[Value, Array] = {value: slots[segment.slots[value]] for value in segment.inputs.values()}
    for op in segment.ops:
        operands = [None if value is None else arrays.get(value, value.type.value) for value in op.node.inputs]
        arrays.update(zip(op.node.outputs, evaluate(op, operands), strict=True))
    for value in segment.outputs.values():
        slots[segment.slots[value]] = arrays[value]
    return any(not array.size for array in arrays.values())


def _is_true(condition: Array) -> bool:
    return bool(condition if condition.ndim == 0 else condition.size)


def _choose(step: plan.Branch, slots: list[Any]) -> int:
    if step.selector is None:
        return 0
    selector: Array = slots[step.selector]
    if step.node.op_type == "If":
        return 0 if _is_true(selector) else 1
    x = TensorType.of(np.asarray(selector))
    try:
        index = integer_scalar("branch_index", x)
    except OperatorError as error:
        raise explained(error, step.node, [x]) from None
    return index if index is not None and 0 <= index < len(step.blocks) else -1
