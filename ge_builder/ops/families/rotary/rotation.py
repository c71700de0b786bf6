"""The rotation of pairs of elements on a tensor's last axis, for each hook of the operators that do it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, TensorType, Value
from ge_builder.ops.families.norm.parts import are_known
from ge_builder.ops.inference.rules import broadcasts_to, differ, require_float
from ge_builder.ops.lowering.emitter import Emitter, Operand

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion

HALF, INTERLEAVE, QUARTER, REORDERED = range(4)
"""The modes of RotaryPositionEmbedding."""


def check_rotation(mode: int, name: str, x: TensorType, **tables: TensorType) -> None:
    """Check that `x` can be rotated by the cosines and sines `tables`."""
    require_float(name, x)
    parts = 4 if mode == QUARTER else 2
    if not x.rank or (x.shape[-1] > 0 and x.shape[-1] % parts):
        raise ShapeError(f"the last axis of {name} {x} must be a multiple of {parts}")
    for table_name, table in tables.items():
        if not table.rank or differ(table.shape[-1], x.shape[-1]):
            raise ShapeError(f"{table_name} {table} must be as wide as the whole last axis of {name} {x}")
        if not broadcasts_to(table.shape, x.shape):
            raise ShapeError(f"{table_name} {table} does not broadcast to {name} {x}")


def rotate(mode: int, x: Array, cos: Array, sin: Array) -> Array:
    """`x` rotated; any elements past the width of `cos` stay as they are."""
    if (width := cos.shape[-1]) < x.shape[-1]:
        return np.concatenate([rotate(mode, x[..., :width], cos, sin), x[..., width:]], -1)
    if mode == REORDERED:
        x = np.concatenate([x[..., 0::2], x[..., 1::2]], -1)
    if mode == INTERLEAVE:
        turned = np.stack([-x[..., 1::2], x[..., 0::2]], -1).reshape(x.shape)
    else:
        parts = np.split(x, 4 if mode == QUARTER else 2, -1)
        turned = np.concatenate([part for a, b in zip(parts[::2], parts[1::2], strict=True) for part in (-b, a)], -1)
    result: Array = x * cos + turned * sin
    return result


def lower_rotate(onnx: Emitter, mode: int, x: Operand, cos: Operand, sin: Operand) -> Operand:
    if mode in (INTERLEAVE, REORDERED):
        a, b = onnx.multi("Split", 2, onnx.Reshape(x, [0] * (x.rank - 1) + [-1, 2]), axis=-1, num_outputs=2)
        axis, flat = -1 if mode == INTERLEAVE else -2, [0] * (x.rank - 1) + [-1]
        turned = onnx.Reshape(onnx.Concat(-b, a, axis=axis), flat)
        if mode == REORDERED:
            x = onnx.Reshape(onnx.Concat(a, b, axis=axis), flat)
    else:
        count = 4 if mode == QUARTER else 2
        parts = onnx.multi("Split", count, x, axis=-1, num_outputs=count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        turned = onnx.Concat(*(part for a, b in pairs for part in (-b, a)), axis=-1)
    return x * onnx.cast(cos, x.dtype) + turned * onnx.cast(sin, x.dtype)


def spell_rotate(parts: Expansion, mode: int, x: Value, cos: Value, sin: Value) -> Value | None:
    """The rotation in simpler operators, or None where the sizes don't allow that."""
    if not are_known(x, cos, sin) or 0 in x.type.shape or (width := x.type.shape[-1]) < 0:
        return None
    if mode in (INTERLEAVE, REORDERED):
        leading = [max(int(size), 0) for size in x.type.shape[:-1]]
        a, b = parts.call("Split", -1, parts.call("Reshape", x, [*leading, width // 2, 2]), num_split=2)

        def joined(first: Value, second: Value) -> Value:
            pairs = parts.call("ConcatV2", [first, second], -1 if mode == INTERLEAVE else -2)
            flat: Value = parts.call("Reshape", pairs, [*leading, width])
            return flat

        x, turned = x if mode == INTERLEAVE else joined(a, b), joined(parts.call("Neg", b), a)
    else:
        pieces = parts.call("Split", -1, x, num_split=4 if mode == QUARTER else 2)
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        turned = parts.call("ConcatV2", [piece for a, b in pairs for piece in (parts.call("Neg", b), a)], -1)
    cos, sin = (parts.cast(table, x.type.dtype) for table in (cos, sin))
    rotated: Value = parts.call("Add", parts.call("Mul", x, cos), parts.call("Mul", turned, sin))
    return rotated
