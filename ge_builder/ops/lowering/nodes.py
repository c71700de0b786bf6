"""Lower nodes into one ONNX graph. The one place where narrow dtypes are widened and results are rounded."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from ge_builder.ir import TensorType, Value
from ge_builder.ir.dtypes import NARROW_FLOATS, dtype_name
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import as_list, common_dtype, slots_of
from ge_builder.ops.lowering.emitter import ONNX_DTYPES, Emitter, NoOnnxForm, Operand


class Lowering:
    """Tracks each value's two forms in the ONNX graph: in its own dtype, and widened for computing."""

    def __init__(self, onnx: Emitter, bring_in: Callable[[Value], Operand]) -> None:
        """`bring_in` gives the operand for a value that no lowered node made: an input of the graph, or a constant."""
        self.onnx = onnx
        self._bring_in = bring_in
        self._stored: dict[Value, Operand] = {}
        self._wide: dict[Value, Operand] = {}
        self._rounded: set[Value] = set()

    def stored(self, value: Value) -> Operand:
        if value not in self._stored:
            self.define(value, self._bring_in(value))
        return self._stored[value]

    def define(self, value: Value, operand: Operand) -> None:
        self._stored[value] = self._described(operand, value.type)

    def wide(self, value: Value) -> Operand:
        if value not in self._wide:
            self._wide[value] = self.onnx.widen(self.stored(value))
        return self._wide[value]

    def add(self, op: Op) -> None:
        """Lower one call; or raise `NoOnnxForm` and leave the graph as it was."""
        if op.lower is None:
            raise NoOnnxForm("ONNX has no such operator")
        for value in (*op.node.inputs, *op.node.outputs):
            if value is not None and not (value.type.ranked and value.type.typed):
                raise NoOnnxForm(f"the rank or dtype of {value.name} is known only at run time")
            if value is not None and value.type.dtype not in ONNX_DTYPES:
                raise NoOnnxForm(f"ONNX Runtime does not compute {dtype_name(value.type.dtype)}")
        if not self.onnx.exporting and op.touches_empty():
            raise NoOnnxForm("several of ONNX Runtime's kernels are wrong on empty tensors")
        take_back = self.onnx.checkpoint()
        sizes = [(forms, len(forms)) for forms in (self._stored, self._wide)]
        try:
            op.results = [value.type for value in op.node.outputs]
            operands = self._operands(op)
            results = as_list(op.lower(self.onnx, *op.operands(operands)))
        except NoOnnxForm:
            take_back()
            for forms, size in sizes:
                while len(forms) > size:
                    forms.popitem()
            raise
        arrived = {operand.dtype for operand in operands if operand is not None}
        for value, result in zip(op.node.outputs, results, strict=True):
            self.define(value, self.onnx.cast(result, value.type.dtype))
            if value.type.dtype in NARROW_FLOATS and not (result.dtype is value.type.dtype and result.dtype in arrived):
                self._rounded.add(value)

    def _operands(self, op: Op) -> Sequence[Operand | None]:
        inputs = op.node.inputs
        moved = slots_of(op, op.moves)
        promoted, dtype = common_dtype(op, [value and value.type for value in inputs])
        # ONNX Runtime drops a rounding to float16 when only a float16 operator stands before the next widening.
        if any(inputs[slot] in self._rounded for slot in moved) or any(
            value and slot in promoted and value.type.dtype is not dtype for slot, value in enumerate(inputs)
        ):
            moved = []
        operands: list[Operand | None] = []
        for slot, value in enumerate(inputs):
            if value is None:
                operands.append(None)
            elif slot in promoted and value.type.dtype is not dtype:
                converted = dataclasses.replace(self.onnx.cast(self.wide(value), dtype), ge_dtype=dtype)
                operands.append(self.onnx.widen(converted))
            else:
                operands.append(self.stored(value) if slot in moved else self.wide(value))
        return operands

    def _described(self, operand: Operand, x: TensorType) -> Operand:
        return Operand(self.onnx, operand.name, operand.dtype, x.shape, x.value, x.dtype)
