"""Arithmetic that cuts tensors into groups and joins them again, on NumPy arrays and on ONNX operands."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ge_builder.ir import Array
from ge_builder.ops import declare as d
from ge_builder.ops.families.activation import gelu, sigmoid
from ge_builder.ops.families.quant.arithmetic import Formula, NumPyArithmetic, OnnxArithmetic, Tensor
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import only_for_export

RELU, GELU_TANH, GELU_ERF, FAST_GELU, SILU = range(1, 6)
_GELUS = {GELU_TANH: "tanh", GELU_ERF: "none"}
_SWISHES = {FAST_GELU: 1.702, SILU: 1.0}


class NumPyGroups(NumPyArithmetic):
    def ends(self, group_list: Array, groups: int, counts: bool) -> list[int]:
        ends: list[int] = (np.cumsum(group_list) if counts else group_list).tolist()
        return ends

    def size(self, x: Array, axis: int) -> int:
        return int(x.shape[axis])

    def item(self, x: Array, index: int) -> Array:
        return x[index, ...]

    def part(self, x: Array, start: int, end: int, axis: int = 0) -> Array:
        return x[:, start:end] if axis else x[start:end]

    def needed(self, x: Array, weight: Array) -> tuple[Array, Array]:
        """`x` and `weight`, both emptied if x has no rows, so that an idle expert's weight is never read."""
        return (x, weight) if x.shape[-2] else (x[..., :0], weight[:0])

    def rows(self, x: Array) -> Array:
        return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

    def like_rows(self, y: Array, x: Array) -> Array:
        """The matrix `y` with the leading axes of `x`."""
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def ranked(self, y: Array, x: Array) -> Array:
        return y

    def halves(self, x: Array) -> list[Array]:
        return np.split(x, 2, -1)

    def stacked(self, parts: Sequence[Array]) -> Array:
        return np.stack(parts)

    def joined(self, parts: Sequence[Array], rows: int | None = None) -> Array:
        """The parts joined on axis 0, and padded with zeros to `rows` rows."""
        missing = 0 if rows is None else rows - sum(map(len, parts))
        return np.concatenate([*parts, np.zeros((missing, parts[0].shape[1]), parts[0].dtype)])

    def summed_into(self, rows: int, index: Array, updates: Array) -> Array:
        total = np.zeros((rows, updates.shape[1]), updates.dtype)
        for row, update in zip(index.tolist(), updates, strict=True):  # np.add.at is slower on whole rows
            total[row] += update
        return total

    def count(self, start: int, length: int) -> Array:
        return np.arange(start, start + length)

    def activated(self, x: Array, kind: int) -> Array:
        if kind in _GELUS:
            return self.real(gelu(x, _GELUS[kind]))
        return x * sigmoid(_SWISHES[kind] * x) if kind in _SWISHES else self.relu(x) if kind == RELU else x


class OnnxGroups(OnnxArithmetic):
    """A size or a bound is a Python integer, or an int64 vector of one element."""

    def _vector(self, size: int | Operand) -> Operand:
        return size if isinstance(size, Operand) else self.onnx.constant([size])

    def ends(self, group_list: Operand, groups: int, counts: bool) -> list[Operand]:
        listed = self.onnx.cast(group_list, d.INT64)
        ends = self.onnx.CumSum(listed, 0) if counts else listed
        return [self.onnx.Gather(ends, [group]) for group in range(groups)]

    def size(self, x: Operand, axis: int) -> Operand:
        return self.onnx.dim(x, axis)

    def item(self, x: Operand, index: int) -> Operand:
        return dataclasses.replace(self.onnx.Gather(x, np.int64(index)), shape=x.shape[1:], ge_dtype=x.ge_dtype)

    def part(self, x: Operand, start: int | Operand, end: int | Operand, axis: int = 0) -> Operand:
        sliced = self.onnx.Slice(x, self._vector(start), self._vector(end), [axis])
        return dataclasses.replace(sliced, shape=(*x.shape[:axis], -1, *x.shape[axis + 1 :]), ge_dtype=x.ge_dtype)

    def needed(self, x: Operand, weight: Operand) -> tuple[Operand, Operand]:
        return x, weight

    def rows(self, x: Operand) -> Operand:
        return dataclasses.replace(self.onnx.Flatten(x, axis=-1), shape=(-1, x.shape[-1]), ge_dtype=x.ge_dtype)

    def like_rows(self, y: Operand, x: Operand) -> Operand:
        return self.onnx.Reshape(y, self.onnx.Concat(self.onnx.Shape(x, end=-1), self.size(y, 1), axis=0), allowzero=1)

    def ranked(self, y: Operand, x: Operand) -> Operand:
        """A computed operand, declared to have the leading axes of `x`."""
        return dataclasses.replace(y, shape=(*x.shape[:-1], -1), ge_dtype=y.dtype)

    def halves(self, x: Operand) -> list[Operand]:
        return self.onnx.multi("Split", 2, x, axis=-1, num_outputs=2)

    def stacked(self, parts: Sequence[Operand]) -> Operand:
        return self.joined([self.onnx.Unsqueeze(part, [0]) for part in parts])

    def joined(self, parts: Sequence[Operand], rows: Operand | None = None) -> Operand:
        whole = self.onnx.Concat(*parts, axis=0)
        if rows is None:
            return whole
        return self.onnx.Pad(whole, self.onnx.Concat([0, 0], rows - self.size(whole, 0), [0], axis=0))

    def summed_into(self, rows: int | Operand, index: Operand, updates: Operand) -> Operand:
        onnx = self.onnx
        shape = onnx.Concat(self._vector(rows), self.size(updates, 1), axis=0)
        zeros = onnx.Expand(onnx.constant(0, updates.dtype), shape)
        index = onnx.Expand(self.column(onnx.cast(index, d.INT64)), onnx.Shape(updates))
        return onnx.ScatterElements(zeros, index, updates, reduction="add")

    def count(self, start: int, length: Operand) -> Operand:
        return self.onnx.Range(start, self.onnx.Squeeze(length) + start, 1)

    def activated(self, x: Operand, kind: int) -> Operand:
        if kind in _GELUS:
            if x.dtype is d.DOUBLE:
                raise NoOnnxForm("ONNX Runtime has no float64 Gelu")
            return self.onnx.Gelu(x, approximate=_GELUS[kind])
        return x / (self.onnx.Exp(x * -_SWISHES[kind]) + 1) if kind in _SWISHES else self.relu(x) if kind == RELU else x


def member(on: Any, tensors: Sequence[Tensor], group: int, stacked: bool) -> Tensor | None:
    """A group's tensor, from a list with one for each group or a `stacked` one for all."""
    if not tensors:
        return None
    return on.item(tensors[0], group) if stacked else tensors[group]


class GroupedFormula(Formula):
    """A `Formula` whose arithmetic also cuts and joins groups."""

    def kernel(self, *operands: Any) -> Any:
        return self.compute(NumPyGroups(self.real_dtype), *operands)

    def lower(self, onnx: Emitter, *operands: Any) -> Any:
        only_for_export(onnx, "the kernel is faster: it touches only the weights of experts that have rows")
        return self.compute(OnnxGroups(onnx, self.real_dtype), *operands)

    def countable(self, groups: int) -> int:
        if groups < 0:
            raise NoOnnxForm("the number of groups is known only at run time")
        return groups
