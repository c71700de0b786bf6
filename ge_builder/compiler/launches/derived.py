"""Launches that follow from an operator's own hooks: for whatever only moves elements, or works on each alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ge_builder.compiler.launches.layers import row_starts
from ge_builder.compiler.launches.tensors import NoKernel, Tensor, require
from ge_builder.ir import DataType, TensorType, Value
from ge_builder.ir.dtypes import to_numpy
from ge_builder.kernels import rows
from ge_builder.kernels.launch import Fixed, Launch
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import as_list, slots_of
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.lowering.emitter import ONNX_DTYPES, Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.nodes import Lowering

_MOST_MOVED, _MOST_RUNS, _MOST_TENSORS = 1 << 18, 1 << 10, 16


def moved(op: Op, rule: IndexRule, types: Sequence[TensorType | None], results: Sequence[TensorType]) -> Launch:
    """Run the operator's kernel on the elements' numbers, to see which runs of them it copies where."""
    slots = slots_of(op, op.moves)
    require((rule.copies or rule.reshapes) and slots)
    sources = [Tensor(slot, x) for slot, x in enumerate(types) if x and slot in slots]
    tensors = [*sources, *(Tensor(slot, y) for slot, y in enumerate(results, len(types)))]
    require(all(x is None or slot in slots or x.value is not None for slot, x in enumerate(input_types(op.node))))
    require(all(x.dtype is results[0].dtype and x.dtype in ONNX_DTYPES and x.size for x in tensors))
    buffers, size = [x.as_bytes() for x in tensors], to_numpy(results[0].dtype).itemsize
    if rule.reshapes:
        return Launch(rows.copy_all, x=buffers[0], y=buffers[1], size=results[0].size * size)
    require(all(value is None or value.type.static for value in (*op.node.inputs, *op.node.outputs)))
    require(len(tensors) <= _MOST_TENSORS and all(x.size <= _MOST_MOVED for x in tensors))
    operands = [None if x is None else x.value for x in types]
    for number, x in enumerate(sources):  # a gap parts one source's numbers from the next one's, and 0 is nobody's
        operands[x.slot] = np.arange(x.size, dtype=np.int64).reshape(x.shape) + (number + 1) * 2 * _MOST_MOVED
    assert op.kernel is not None
    runs = []
    for target, numbers in enumerate(map(np.ravel, as_list(op.kernel(*op.operands(operands)))), len(sources)):
        require(numbers.dtype == np.int64 and numbers.all())
        places = np.flatnonzero(np.diff(numbers, prepend=-1) != 1)
        source, start = np.divmod(numbers[places], 2 * _MOST_MOVED)
        fields = source - 1, start * size, np.full_like(places, target), places * size
        runs.append(np.stack([*fields, np.diff(places, append=numbers.size) * size], 1))
    table = np.concatenate(runs, dtype=np.int64)
    require(len(table) <= _MOST_RUNS)
    return Launch(rows.copy_runs, buffers=buffers, runs=table, count=len(table))


def elementwise(op: Op, rule: IndexRule, types: Sequence[TensorType | None], results: Sequence[TensorType]) -> Launch:
    require(len(results) == 1 and all(axes == "..." for axes in (*rule.inputs.values(), *rule.outputs.values())))
    operands, y = [Tensor(slot, x) for slot, x in enumerate(types) if x], Tensor(len(types), results[0])
    require(operands and all(x.dtype in d.FLOATS and x.size for x in (*operands, y)))
    # A row spans as many last axes as each operand either has in full, or has one element for.
    axes = max(k for k in range(len(y.shape) + 1) if all(_last(x, k) in (1, _last(y, k)) for x in operands))
    width = _last(y, axes)
    return Launch(
        rows.elementwise,
        formula=Fixed(_formula(op)),
        operands=[x.buffer(is_uniform=_last(x, axes) < width) for x in operands],
        starts=[row_starts(x.shape, y.shape, axes) for x in operands],
        y=y.buffer(),
        rows=y.size // width,
        width=width,
    )


def _last(x: Tensor, axes: int) -> int:
    return math.prod(x.shape[::-1][:axes])


def _formula(op: Op) -> rows.Formula:
    """The operator's ONNX form, if it only widens its operands, computes in float32 and rounds its result."""
    from onnx import numpy_helper

    onnx, values = Emitter(exporting=True), [value for value in op.node.inputs if value is not None]

    def bring_in(value: Value) -> Operand:
        return Operand(onnx, f"x{values.index(value)}", value.type.dtype)

    lowering = Lowering(onnx, bring_in)
    try:
        lowering.add(op)
    except NoOnnxForm:
        raise NoKernel from None
    numbers = {f"x{k}": k for k in range(len(values))}
    formula: list[float | tuple[str, tuple[int, ...]]] = []
    for constant in onnx.graph.initializer:
        require(constant.data_type == ONNX_DTYPES[d.FLOAT] and not constant.dims)
        numbers[constant.name] = len(values) + len(formula)
        formula.append(float(numpy_helper.to_array(constant)))
    result, conditions = lowering.stored(op.node.outputs[0]).name, set()
    for node in onnx.graph.node:
        name = node.op_type
        if name == "Cast":
            is_exact = node.attribute[0].i == ONNX_DTYPES[DataType.DT_FLOAT] or node.output[0] == result
            require(is_exact and node.input[0] not in conditions)
            name = "Identity"
        else:
            require(name in rows.FUNCTIONS and not node.attribute)
        if name in ("Less", "Greater"):
            conditions.add(node.output[0])
        numbers[node.output[0]] = len(values) + len(formula)
        formula.append((name, tuple(numbers[operand] for operand in node.input)))
    return (*formula, ("Identity", (numbers[result],)))
