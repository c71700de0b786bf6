"""Run a plan's calls on compiled kernels. What a kernel declines, the operator's NumPy kernel computes or refuses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ge_builder._arrays import aligned_empty
from ge_builder.compiler import plan
from ge_builder.compiler.launches.choice import launch_for
from ge_builder.executor.calls import arrays_of, fill
from ge_builder.ir import Array, TensorType
from ge_builder.ir.dtypes import to_numpy
from ge_builder.kernels.launch import Launch
from ge_builder.kernels.program import Program, Workspace
from ge_builder.kernels.rows import copy_all
from ge_builder.ops.compute.evaluate import checked_types, evaluate
from ge_builder.ops.inference.infer import input_types

_MOST_LAUNCHES = 256


class CompiledRunner:
    """Runs all the compiled steps of one plan."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._launches: dict[Hashable, tuple[Launch | None, Sequence[TensorType]]] = {}

    def _launch(self, step: plan.Compiled, operands: Sequence[Any]) -> tuple[Launch | None, Sequence[TensorType]]:
        key = (step.form, *[None if x is None else x.shape for x in operands])
        if key not in self._launches:
            if len(self._launches) >= _MOST_LAUNCHES:
                del self._launches[next(iter(self._launches))]
            if step.is_static:
                types, results = input_types(step.op.node), [value.type for value in step.op.node.outputs]
            else:
                types, results = checked_types(step.op, operands)
            self._launches[key] = launch_for(step.op, types, results), results
        return self._launches[key]

    def run(self, step: plan.Compiled, operands: list[Any]) -> list[Array]:
        launch, results = self._launch(step, operands)
        if launch is not None and launch.kernel is copy_all and step.inputs[0] in step.frees:
            return [operands[0].reshape(results[0].shape)]  # nothing else will read the operand
        if launch is not None:
            aliases = step.op.aliases
            outputs = [
                operands[aliases[k]] if k in aliases else aligned_empty(y.shape, to_numpy(y.dtype))
                for k, y in enumerate(results)
            ]
            if Program([(launch, _contiguous(launch, [*operands, *outputs]))], self._workspace).run() is None:
                return outputs
        return evaluate(step.op, operands)

    def bind(self, steps: Sequence[plan.Compiled], slots: Sequence[Any]) -> Callable[[], None]:
        """Consecutive steps of fixed types, as one function of the arrays now in `slots`."""
        bound, calls = [arrays_of(step, slots) for step in steps], []
        for step, (operands, outputs) in zip(steps, bound, strict=True):
            launch, _ = self._launch(step, operands)
            assert launch is not None
            calls.append((launch, _contiguous(launch, [*operands, *outputs])))
        program = Program(calls, self._workspace)

        def run() -> None:
            declined = program.run()
            while declined is not None:
                operands, outputs = bound[declined]
                fill(outputs, evaluate(steps[declined].op, operands))
                declined = program.run(declined + 1)

        return run


def _contiguous(launch: Launch, arrays: list[Any]) -> list[Any]:
    """Only a feed or a constant can need a copy here: whatever a step writes to is contiguous."""
    for _, slot in launch.buffers:
        arrays[slot] = np.asarray(arrays[slot], order="C")
    return arrays
