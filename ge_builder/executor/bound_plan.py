"""A bound plan: a plan without branches, on small tensors of fixed types, whose steps are bound to buffers once.

Decoding a token takes hundreds of short steps, and its weights sweep everything else out of the processor's caches.
Looking up each step's operands and handing them over would then take a fifth of the time. Consecutive compiled kernels
make one call.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ge_builder._arrays import aligned_empty
from ge_builder.compiler import plan
from ge_builder.exchange.request import Request
from ge_builder.executor.compiled import CompiledRunner
from ge_builder.executor.replay import replay, unexplained
from ge_builder.executor.trace import COMPUTE, TRANSFER, Recorder
from ge_builder.ir import Array, Node, TensorType
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.lowering.emitter import ONNX_DTYPES

_MOST_BYTES = 2 << 20
"""The limit on a bound plan's buffers, which are kept between runs. Feeds and outputs are copied to and from them."""
_MOST_BYTES_BESIDE_WEIGHTS = 32 << 20
"""The same for a plan with compiled kernels, whose weights are large."""


class Runner(Protocol):
    """The runner of one step, as a bound plan needs it."""

    def bind(self, slots: Sequence[Any]) -> Callable[[], Any]:
        """The step as a function that reads and writes the arrays now in `slots`.

        A communication's returns None when it is done, or else a generator of requests for the driver to answer.
        """


def lay_out(compiled: plan.Plan) -> dict[int, Array] | None:
    """A buffer for each slot but the constants and variables, reused once free. None if the plan can't be bound."""
    if not all(_suits(step, compiled.feeds) for step in compiled.steps):
        return None
    lasting = {*compiled.variables.values(), *(k for k, x in enumerate(compiled.initial) if x is not None)}
    uses = [dict(_types(step)) for step in compiled.steps]
    types = {slot: x for use in uses for slot, x in use.items() if slot not in lasting}
    if not all(slot in types or slot in lasting for slot in compiled.outputs):
        return None
    buffers: dict[int, Array] = {}
    spare: dict[TensorType, list[Array]] = {x: [] for x in types.values()}
    has_kernels = any(isinstance(step, plan.Compiled) for step in compiled.steps)
    size, most = 0, _MOST_BYTES_BESIDE_WEIGHTS if has_kernels else _MOST_BYTES
    for needed, freed in zip([compiled.feeds, *uses], [[], *(step.frees for step in compiled.steps)], strict=True):
        for slot in needed:
            if slot in buffers or (x := types.get(slot)) is None:
                continue
            if not spare[x] and (size := size + x.size * to_numpy(x.dtype).itemsize) > most:
                return None
            buffers[slot] = spare[x].pop() if spare[x] else aligned_empty(x.shape, to_numpy(x.dtype))
        for slot in freed:
            spare[types[slot]].append(buffers[slot])
    return buffers


def _suits(step: plan.Step, feeds: Sequence[int]) -> bool:
    if not isinstance(step, plan.Segment | plan.NodeStep):
        return isinstance(step, plan.RequireWritten)
    # A user's kernel may keep its operands, and a write to a feed must reach the user's array.
    if isinstance(step, plan.NodeStep) and (
        isinstance(step.op, Foreign) or any(slot in feeds for slot in step.outputs)
    ):
        return False
    if isinstance(step, plan.Compiled):
        return step.is_static
    values = (value for node in step.nodes for value in (*node.inputs, *node.outputs) if value is not None)
    return all(value.type.static and value.type.dtype in ONNX_DTYPES for value in values)


def _types(step: plan.Step) -> Iterator[tuple[int, TensorType]]:
    if isinstance(step, plan.Segment):
        yield from ((slot, value.type.bare()) for value, slot in step.slots.items())
    elif isinstance(step, plan.NodeStep):
        node = step.op.node
        for slot, value in zip((*step.inputs, *step.outputs), (*node.inputs, *node.outputs), strict=True):
            if slot is not None and value is not None:
                yield slot, value.type.bare()


class BoundPlan:
    """A plan as a list of functions that take no operands."""

    def __init__(
        self, compiled: plan.Plan, runners: Mapping[plan.Step, Runner], kernels: CompiledRunner, slots: list[Any]
    ) -> None:
        """`slots` has the constants, every variable's value and what `lay_out` gave. None of them may be replaced."""
        self._slots = slots
        self._feeds = [slots[slot] for slot in compiled.feeds]
        self._outputs: list[Array] = [slots[slot] for slot in compiled.outputs]
        self._calls: list[tuple[Callable[[], Any], bool, plan.Step, Sequence[Node]]] = []
        steps = [step for step in compiled.steps if isinstance(step, plan.Segment | plan.NodeStep)]
        for _, members in itertools.groupby(steps, type):
            alike = list(members)
            if run := [step for step in alike if isinstance(step, plan.Compiled)]:
                self._calls.append((kernels.bind(run, slots), False, run[0], [step.op.node for step in run]))
            else:
                self._calls += [(runners[x].bind(slots), isinstance(x, plan.Communicate), x, x.nodes) for x in alike]

    def run(self, feeds: Sequence[Array], recorder: Recorder | None) -> Generator[Request, Any, list[Array]]:
        for buffer, feed in zip(self._feeds, feeds, strict=True):
            if buffer is not None:
                buffer[...] = feed
        try:
            for call, communicates, step, nodes in self._calls:  # noqa: B007
                start = recorder.start() if recorder else (0, 0)
                if (requests := call()) is not None and communicates:
                    yield from requests
                if recorder:
                    recorder.record(TRANSFER if communicates else COMPUTE, nodes, start)
            return [output.copy() for output in self._outputs]
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if not isinstance(step, plan.Segment):
                raise
            failure = error
        replay(step, self._slots.copy())
        raise unexplained(step) from failure
