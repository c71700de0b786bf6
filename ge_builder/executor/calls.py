"""Run a plan's single calls: NumPy kernels and communications.

Between two large matrix products the processor's caches are cold, and a shape rule then costs as much as a small
kernel. So a call whose types are all fixed is checked again only when its indices or counts change.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

from ge_builder.compiler import plan
from ge_builder.error import OperatorError, UnsupportedError
from ge_builder.exchange.request import Request
from ge_builder.ir import Array, TensorType
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops.base import Op
from ge_builder.ops.compute.evaluate import checked_types, evaluate
from ge_builder.ops.compute.operands import as_list, slots_of
from ge_builder.ops.families.collective.base import Collective, Exchange, PlaceIn
from ge_builder.ops.families.collective.merged import Merged
from ge_builder.ops.inference.infer import explained, input_types

BindRequest = Callable[[Request, Array], Callable[[], None]]
"""Turns a request and an output buffer into a function that communicates at once, as only a real rank can."""
_MOST_INDICES = 256


@dataclasses.dataclass
class Verdict:
    """The integer operands that last passed a shape rule. Equal calls, one in each layer of a model, share it."""

    passed: list[bytes] | None = None


def _watched_slots(op: Op) -> list[int] | None:
    """The operands whose values decide whether the call is valid; None if it must be checked every time."""
    types = input_types(op.node)
    if not all(x is None or (x.typed and x.static) for x in (*types, *(value.type for value in op.node.outputs))):
        return None
    moved = slots_of(op, op.moves)
    integers = {slot: x.size for slot, x in enumerate(types) if x and x.dtype in INTEGRAL and slot not in moved}
    return list(integers) if sum(integers.values()) <= _MOST_INDICES else None


class KernelRunner:
    """Runs one node by its NumPy kernel."""

    def __init__(self, step: plan.NodeStep, verdicts: dict[Hashable, Verdict]) -> None:
        op = self._op = step.op
        self._step = step
        self._copies = step.copies if isinstance(step, plan.Kernel) else ()
        self._watched = _watched_slots(op) if _only_moves_in_place(op) else None
        if self._watched is not None:
            attrs = repr([getattr(op, name) for name in op.proto.attr])
            self._verdict = verdicts.setdefault((op.node.proto, attrs, *input_types(op.node)), Verdict())
            op.results = [value.type for value in op.node.outputs]

    def run(self, operands: list[Any]) -> list[Array]:
        op = self._op
        for slot in self._copies:
            operands[slot] = operands[slot].copy()
        if self._watched is None:
            return evaluate(op, operands)
        indices = [operands[slot].tobytes() for slot in self._watched]
        if indices != self._verdict.passed:
            checked_types(op, operands)
            self._verdict.passed = indices
        assert op.kernel is not None
        return as_list(op.kernel(*op.operands(operands)))

    def bind(self, slots: Sequence[Any]) -> Callable[[], None]:
        operands, outputs = arrays_of(self._step, slots)
        if self._watched is None or self._copies or self._op.kernel is None:
            return lambda: fill(outputs, self.run(operands.copy()))
        kernel, verdict = functools.partial(self._op.kernel, *self._op.operands(operands)), self._verdict
        watched = [operands[slot] for slot in self._watched]

        def write_in_place() -> None:
            if [array.tobytes() for array in watched] == verdict.passed:
                kernel()
            else:
                self.run(operands)

        return write_in_place


def arrays_of(step: plan.NodeStep, slots: Sequence[Any]) -> tuple[list[Any], list[Array]]:
    return [None if slot is None else slots[slot] for slot in step.inputs], [slots[slot] for slot in step.outputs]


def fill(outputs: Sequence[Array], results: Sequence[Array]) -> None:
    for output, result in zip(outputs, results, strict=True):
        if result is not output:
            output[...] = result


def _only_moves_in_place(op: Op) -> bool:
    """Whether the kernel takes its operands as they are, and gives nothing but the ones that it wrote to."""
    if op.promotes or not op.aliases or len(op.aliases) != len(op.node.outputs):
        return False
    moved = slots_of(op, op.moves)
    return all(x is None or slot in moved or x.dtype in INTEGRAL for slot, x in enumerate(input_types(op.node)))


class CommunicationRunner:
    """Runs one node that communicates, as a generator of its requests."""

    def __init__(self, step: plan.Communicate, place_in: PlaceIn, bind_request: BindRequest | None) -> None:
        assert isinstance(step.op, Collective)
        self._step, self._op, self._place_in = step, step.op, place_in
        self._bind_request = bind_request
        self._watched, self._verdict = _watched_slots(step.op), Verdict()
        self._repeated: Request | None = None
        """The node's request, if only its data changes from run to run."""

    def run(self, operands: list[Any]) -> Generator[Request, Any, list[Array]]:
        op = self._op
        if (known := self._repeated) is not None:
            return [(yield Request(known.method, known.group, known.origin, operands[0], known.options))]
        counts = None if self._watched is None else [operands[slot].tobytes() for slot in self._watched]
        is_new = counts is None or counts != self._verdict.passed
        if is_new:
            types, op.results = checked_types(op, operands)
        try:
            if is_new:
                op.place = self._place_in(op.group)
                op.require_fit(op.place, *op.operands(types))
                op.warn_in_place(types)
                self._verdict.passed = counts
                if counts == [] and _is_one_plain_call(op):
                    self._repeated = op.request(None, op.options(*types))
            return as_list((yield from op.communicate(*op.operands(operands))))
        except (OperatorError, UnsupportedError) as error:
            raise explained(error, op.node, [None if x is None else TensorType.of(x) for x in operands]) from None

    def bind(self, slots: Sequence[Any]) -> Callable[[], Generator[Request, Any, None] | None]:
        operands, outputs = arrays_of(self._step, slots)
        direct: Callable[[], None] | None = None
        merged: Callable[[], Exchange] | None = None

        def through_driver() -> Generator[Request, Any, None]:
            nonlocal direct, merged
            if merged is not None:
                fill(outputs, (yield from merged()))
                return
            # The first run makes the checks, and shows whether a shorter way will do from now on.
            fill(outputs, (yield from self.run(operands)))
            if self._repeated and self._bind_request and operands[0] is not outputs[0]:
                direct = self._bind_request(dataclasses.replace(self._repeated, data=operands[0]), outputs[0])
            elif isinstance(self._op, Merged) and self._watched == []:
                merged = self._op.bind(operands)

        return lambda: direct() if direct else through_driver()


def _is_one_plain_call(op: Collective) -> bool:
    is_usual = type(op).communicate is Collective.communicate and type(op).requests is Collective.requests
    return is_usual and len(op.node.inputs) == len(op.node.outputs) == 1
