"""SwiGLU with clipping, alone and between a dequantisation and a quantisation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.activation import sigmoid
from ge_builder.ops.families.quant import steps
from ge_builder.ops.families.quant.arithmetic import NumPyArithmetic, OnnxArithmetic
from ge_builder.ops.families.quant.checks import group_ends, output_dtype, rows_past, second_column
from ge_builder.ops.families.quant.dynamic import lower_quantised_rows, quantised_rows
from ge_builder.ops.families.quant.limits import above, quantised_output
from ge_builder.ops.indexing.rule import IndexRule, axes
from ge_builder.ops.inference.rules import axis_of, differ, require_float, with_size
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import only_for_export

_PLAIN, _INTERLEAVED, _CLIPPED, _CLIPPED_LATE = range(4)
_TARGETS = d.FLOAT8S | d.FLOAT4S | {d.INT8}


def halved(x: TensorType, axis: int, name: str) -> TensorType:
    size = x.shape[axis_of(axis, x.rank, name)]
    if size > 0 and size % 2:
        raise ShapeError(f"axis {axis} of x {x} must be even: it holds a gate and a value for each result")
    return TensorType(x.dtype, with_size(x.shape, axis, sizes.quotient(size, 2)))


def _clipped(gate: Array, value: Array, limit: float, alpha: float, bias: float) -> Array:
    gate = np.minimum(gate, limit)
    return np.asarray(gate * sigmoid(alpha * gate) * (np.clip(value, -limit, limit) + bias))


def _clipped_late(gate: Array, value: Array, limit: float) -> Array:
    return np.asarray(np.minimum(gate * sigmoid(gate), limit) * np.clip(value, -limit, limit))


class ClippedSwiglu(Op):
    """y = a * sigmoid(alpha * a) * (b + bias), where a is at most `limit` and b lies within ±`limit`, as in GPT-OSS.

    The axes from `dim` on count as one row. a and b are its even and odd elements with `interleaved`, or else its
    halves. With `clamp_mode` 1, y = min(silu(a), limit) * b. Only the first sum(group_index) rows are computed.
    """

    family = "activation"
    proto = Proto(
        [Input("x", d.FLOATS), OptionalInput("group_index", {d.INT64})],
        [Output("y", d.FLOATS)],
        [
            Attr("dim", d.Int, -1),
            Attr("alpha", d.Float, 1.702),
            Attr("limit", d.Float, 7.0),
            Attr("bias", d.Float, 1.0),
            Attr("interleaved", d.Bool, True),
            Attr("clamp_mode", d.Int, 0),
        ],
    )
    choices = {"clamp_mode": (0, 1)}
    notes = ("An A2 ignores `clamp_mode`, and takes at most 8192 groups.",)

    def check_attrs(self) -> None:
        if not self.limit > 0:
            raise OperatorError(f"limit={self.limit} must be above 0")

    def limits(self, x: TensorType, group_index: TensorType | None) -> Iterator[str]:
        if self.clamp_mode:
            yield "an A2 computes clamp_mode=1 as clamp_mode=0"
        if group_index is not None:
            yield from above("the number of groups", group_index.size, 8192)

    def unspecified(self, x: TensorType, group_index: TensorType | None) -> Mapping[int, str]:
        return {0: rows_past("group_index", group_index, sizes.product(x.shape[: self.dim]), counts=True)}

    def infer(self, x: TensorType, group_index: TensorType | None) -> TensorType:
        require_float("x", x)
        if group_index is not None:
            group_ends("group_index", group_index, -1, counts=True)
        return halved(x, self.dim, "dim")

    def index_rule(self, x: TensorType, group_index: TensorType | None) -> IndexRule | None:
        axis = self.dim % x.rank
        if self.interleaved and axis < x.rank - 1:
            return None
        rows = " ".join(f"a{k}" for k in range(axis)) if group_index is not None else ""
        pairs = "(f 2)" if self.interleaved else "(2 f)"
        return IndexRule({"x": axes(x.rank, {axis: pairs})}, {"y": axes(x.rank, {axis: "f"})}, whole=rows)

    def kernel(self, x: Array, group_index: Array | None) -> Array:
        rows = x.reshape(sizes.product(x.shape[: self.dim]), sizes.product(x.shape[self.dim :]))
        a, b = (rows[:, ::2], rows[:, 1::2]) if self.interleaved else np.split(rows, 2, 1)
        y = _clipped_late(a, b, self.limit) if self.clamp_mode else _clipped(a, b, self.limit, self.alpha, self.bias)
        if group_index is not None:
            y[int(group_index.sum()) :] = 0
        return y.reshape(self.results[0].shape)

    def lower(self, onnx: Emitter, x: Operand, group_index: Operand | None) -> Operand:
        axis = self.dim % x.rank
        if group_index is not None or self.clamp_mode or (self.interleaved and axis != x.rank - 1):
            raise NoOnnxForm("only the form without groups that GPT-OSS uses is written in ONNX")
        if x.shape[axis] < 0:
            onnx.require(onnx.Equal(onnx.Mod(onnx.dim(x, axis), 2), 0))
        if self.interleaved:
            a, b = (onnx.Slice(x, [start], [2**62], [axis], [2]) for start in (0, 1))
        else:
            a, b = onnx.multi("Split", 2, x, axis=axis, num_outputs=2)
        a = onnx.Min(a, self.limit)
        return onnx.Mul(a / (onnx.Exp(a * -self.alpha) + 1), onnx.Clip(b, -self.limit, self.limit) + self.bias)


class DequantSwigluQuant(Op):
    """y, scale = quantise(swiglu((x + bias) * weight_scale * activation_scale)); a floating-point bias is added last.

    The gate is the second half along `activate_dim`, or the first with `activate_left`. `swiglu_mode` 2 clips as
    `ClippedSwiglu` does, 1 also takes the even elements as the gate, and 3 clips after the SiLU. `quant_mode` "dynamic"
    is `DynamicQuant` with `quant_scale` as its smoothing; "static" gives round(t / quant_scale + quant_offset).
    `group_index` holds each group's number of rows, or (group, number) pairs; the factors then have a row per group.
    """

    proto = Proto(
        [
            Input("x", d.HALVES | {d.INT32}),
            OptionalInput("weight_scale", {d.FLOAT}),
            OptionalInput("activation_scale", {d.FLOAT}),
            OptionalInput("bias", d.FLOATS | {d.INT32}),
            OptionalInput("quant_scale", d.FLOATS),
            OptionalInput("quant_offset", d.FLOATS),
            OptionalInput("group_index", d.INDEX),
        ],
        [Output("y", _TARGETS), Output("scale", {d.FLOAT})],
        [
            Attr("activate_left", d.Bool, False),
            Attr("quant_mode", d.String, "static"),
            Attr("dst_type", d.Int, int(d.INT8)),
            Attr("round_mode", d.String, "rint"),
            Attr("activate_dim", d.Int, -1),
            Attr("swiglu_mode", d.Int, 0),
            Attr("clamp_limit", d.Float, 7.0),
            Attr("glu_alpha", d.Float, 1.702),
            Attr("glu_bias", d.Float, 1.0),
        ],
    )
    choices = {"quant_mode": ("static", "dynamic"), "swiglu_mode": range(4)}
    refuses = {"round_mode": "the other modes serve only 4-bit floats and hifloat8"}
    notes = ("An A2 gives only int8, splits only the last axis, and dequantises an int32 x and no other.",)

    def check_attrs(self) -> None:
        output_dtype("dst_type", self.dst_type, _TARGETS)

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return DataType(self.dst_type), d.FLOAT

    def limits(self, x: TensorType, *factors: TensorType | None) -> Iterator[str]:
        yield from quantised_output(self, DataType(self.dst_type), x)
        if x.rank < 2 or self.activate_dim % x.rank != x.rank - 1:
            yield "an A2 splits only the last of at least 2 axes"
        if x.dtype is d.INT32 and factors[0] is None:
            yield "an int32 x needs weight_scale"
        if x.dtype is not d.INT32 and any(factor is not None for factor in factors[:3]):
            yield "weight_scale, activation_scale and bias go only with an int32 x"

    def unspecified(self, x: TensorType, *others: TensorType | None) -> Mapping[int, str]:
        past = rows_past("group_index", others[-1], sizes.product(x.shape[:-1]), counts=True)
        return {0: past, 1: "the scales of a static quantisation" if self.quant_mode == "static" else past}

    def infer(self, x: TensorType, *others: Any) -> list[TensorType]:
        weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index = others
        y = halved(x, self.activate_dim, "activate_dim")
        rows, groups = sizes.product(x.shape[:-1]), 1
        if group_index is not None:
            if self.activate_dim % x.rank != x.rank - 1:
                raise OperatorError("group_index needs activate_dim to be the last axis")
            groups = group_index.shape[0] if group_index.rank == 1 else -1
            if group_index.rank == 2:
                tables = [t.shape[0] for t in (weight_scale, bias, quant_scale) if t is not None and t.rank == 2]
                group_index = second_column("group_index", group_index, min((n for n in tables if n > 1), default=-1))
            group_ends("group_index", group_index, rows, counts=True)
        if activation_scale is not None and differ(activation_scale.size, rows):
            raise ShapeError(f"activation_scale {activation_scale} must hold a number for each row of x {x}")
        if quant_offset is not None and self.quant_mode == "dynamic":
            raise UnsupportedError('quant_offset has no meaning with quant_mode="dynamic"; leave it out')
        for name, table in (("weight_scale", weight_scale), ("bias", bias)):
            _require_table(name, table, groups, x.shape[-1])
        for name, table in (("quant_scale", quant_scale), ("quant_offset", quant_offset)):
            _require_table(name, table, groups, y.shape[-1])
        return [TensorType(DataType(self.dst_type), y.shape), TensorType(d.FLOAT, y.shape[:-1])]

    def index_rule(self, x: TensorType, *others: Any) -> IndexRule | None:
        if others[-1] is not None or self.activate_dim % x.rank != x.rank - 1:
            return None
        pairs = "(f 2)" if self.swiglu_mode == _INTERLEAVED else "(2 f)"
        inputs, whole = {"x": f"... {pairs}"}, "f" * (self.quant_mode == "dynamic")
        for port, factor in zip(self.proto.inputs[1:], others, strict=True):
            if factor is not None and port.name == "activation_scale":
                if sizes.same_shape(factor.shape[: x.rank - 1], x.shape[:-1]):
                    inputs[port.name] = "... " + "1 " * (factor.rank - x.rank + 1)
                else:
                    whole += " ..."
            elif factor is not None and factor.size != 1:
                inputs[port.name] = "1 " * (factor.rank - 1) + ("f" if port.name.startswith("quant") else pairs)
        return IndexRule(inputs, {"y": "... f", "scale": "..."}, whole=whole)

    def decompose(self, parts: Expansion, x: Value, *others: Any) -> Any:
        weight_scale, activation_scale, bias, quant_scale, _, group_index = others
        if not self._is_plain(x.type.rank, group_index):
            return None
        early, late = (bias, None) if bias and bias.type.dtype is d.INT32 else (None, bias)
        t = steps.apply(parts, "Add", steps.cast(parts, x), early and steps.shaped(parts, early, -1))
        t = steps.apply(parts, "Mul", t, weight_scale and steps.shaped(parts, weight_scale, -1))
        t = steps.apply(parts, "Mul", t, activation_scale and steps.shaped(parts, activation_scale, -1, 1))
        t = steps.apply(parts, "Add", t, late and steps.shaped(parts, late, -1))
        gate, value = parts.call("Split", -1, t, num_split=2)[:: 1 if self.activate_left else -1]
        t = parts.call("Mul", parts.call("Swish", gate), value)
        t = steps.apply(parts, "Mul", t, quant_scale and steps.shaped(parts, quant_scale, -1))
        return parts.call("DynamicQuant", t, dst_type=self.dst_type)

    def kernel(self, x: Array, *others: Any) -> list[Array]:
        weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index = others
        on, shape = NumPyArithmetic(d.FLOAT), self.results[0].shape
        groups, used = _groups_of_rows(group_index, x.shape[:-1])

        def per_row(table: Array, width: int) -> Array:
            is_column = table.ndim == 1 and table.size != width
            table = table.reshape(-1, 1 if is_column else table.shape[-1] if table.ndim else 1)
            return table[0] if len(table) == 1 else table[groups]

        exact = bias is not None and bias.dtype.kind == "i"
        t = on.real(
            on.biased(x.astype(np.int64) if x.dtype.kind == "i" else x, per_row(bias, x.shape[-1])) if exact else x
        )
        if weight_scale is not None:
            t = t * per_row(weight_scale, x.shape[-1])
        if activation_scale is not None:
            t = t * activation_scale.reshape(*x.shape[:-1], 1)
        t = self._activated(t if bias is None or exact else t + per_row(bias, x.shape[-1]))
        factor = 1 if quant_scale is None else per_row(quant_scale, shape[-1])
        if self.quant_mode == "dynamic":
            y, scale = quantised_rows(t * factor, self.results[0].dtype)
        else:
            t = t / factor + (0 if quant_offset is None else per_row(quant_offset, shape[-1]))
            y, scale = on.quantised(t, self.results[0].dtype), np.zeros(shape[:-1], np.float32)
        return [y, scale] if used is None else [np.where(used[..., None], y, 0), np.where(used, scale, 0)]

    def lower(self, onnx: Emitter, x: Operand, *others: Any) -> list[Operand]:
        only_for_export(onnx, "the kernel checks the factors' sizes")
        if not self._is_plain(x.rank, others[-1]):
            raise NoOnnxForm("only the dynamic form of a plain SwiGLU on a matrix is written in ONNX")
        on, is_early = OnnxArithmetic(onnx, d.FLOAT), others[2] and others[2].dtype is d.INT32
        weight_scale, activation_scale, bias, smooth = (t and onnx.Reshape(on.real(t), [-1]) for t in others[:4])
        t = on.real(x) + bias if is_early else on.real(x)
        for factor in filter(None, (weight_scale, activation_scale and on.column(activation_scale))):
            t = t * factor
        halves = onnx.multi("Split", 2, t + bias if bias and not is_early else t, axis=1, num_outputs=2)
        gate, value = halves[:: 1 if self.activate_left else -1]
        t = gate / (onnx.Exp(-gate) + 1) * value
        return lower_quantised_rows(onnx, t * smooth if smooth else t, self.results[0].dtype)

    def _is_plain(self, rank: int, group_index: object) -> bool:
        is_matrix = rank == 2 and self.activate_dim in (-1, 1)
        return is_matrix and group_index is None and self.swiglu_mode == _PLAIN and self.quant_mode == "dynamic"

    def _activated(self, t: Array) -> Array:
        axis = self.activate_dim
        if self.swiglu_mode == _INTERLEAVED:
            gate, value = (t.take(range(start, t.shape[axis], 2), axis) for start in (0, 1))
        else:
            gate, value = np.split(t, 2, axis)[:: 1 if self.activate_left else -1]
        if self.swiglu_mode == _PLAIN:
            return np.asarray(gate * sigmoid(gate) * value)
        if self.swiglu_mode == _CLIPPED_LATE:
            return _clipped_late(gate, value, self.clamp_limit)
        return _clipped(gate, value, self.clamp_limit, self.glu_alpha, self.glu_bias)


def _require_table(name: str, table: TensorType | None, groups: int, width: int) -> None:
    """Check a factor that has one row or one per group, and one column or `width`."""
    if table is None or not table.static or table.size == 1:
        return
    rows, columns = sizes.product(table.shape[:-1]), table.shape[-1]
    fits = (columns == 1 or not differ(columns, width)) and (rows == 1 or not differ(rows, groups))
    if not fits and not (table.rank == 1 and not differ(columns, groups)):
        raise ShapeError(f"{name} {table} must hold one number or {width}, once or for each group")


def _groups_of_rows(group_index: Array | None, shape: tuple[int, ...]) -> tuple[Array | int, Array | None]:
    """Each row's group, and whether it lies in one at all."""
    if group_index is None:
        return 0, None
    names, counts = group_index.T if group_index.ndim == 2 else (np.arange(len(group_index)), group_index)
    listed, rows = np.repeat(names, counts), sizes.product(shape)
    return np.pad(listed, (0, rows - len(listed))).reshape(shape), (np.arange(rows) < len(listed)).reshape(shape)
