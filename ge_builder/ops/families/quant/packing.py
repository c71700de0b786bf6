"""The boards' packed formats: a scale and an offset in 64 bits, and eight 4-bit numbers in an int32."""

from __future__ import annotations

import numpy as np

from ge_builder.ir import Array
from ge_builder.ops import declare as d
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import only_for_export

PACKED = frozenset({d.INT64, d.UINT64})
"""The dtypes of a packed scale."""
NINE_BITS = (-256, 255)
NIBBLES = 8
_SCALE_BITS, _OFFSET_AT, _MARK = 0xFFFFE000, 37, 1 << 46


def nine_bits(x: Array) -> Array:
    return np.asarray(np.clip(np.rint(x), *NINE_BITS))


def packed(scales: Array, offsets: Array, *, rounds: bool) -> Array:
    bits = scales.astype(np.float32).view(np.uint32).astype(np.int64)
    if rounds:  # to the nearest even; a subnormal number becomes zero
        bits = np.where(bits & 0x7F800000, bits + 0xFFF + (bits >> 13 & 1), bits & 0x80000000)
    words = bits & _SCALE_BITS | (nine_bits(offsets).astype(np.int64) & 0x1FF) << _OFFSET_AT | _MARK
    return np.asarray(words).astype(np.uint64)


def lower_packed(onnx: Emitter, scales: Operand, offsets: Operand | None, *, rounds: bool) -> Operand:
    """`packed` for finite scales. ONNX can't read a float's bits, so the exponent is found in a table of powers."""
    only_for_export(onnx, "the kernel reads the bits directly")
    size, powers = onnx.Abs(onnx.cast(scales, d.DOUBLE)), 2.0 ** np.arange(-126, 128)
    reached = onnx.GreaterOrEqual(onnx.Unsqueeze(size, [-1]), powers[1:])
    exponent = onnx.ReduceSum(onnx.cast(reached, d.INT64), [-1], keepdims=0)
    steps = size / onnx.Gather(onnx.constant(powers / 1024), exponent)
    steps = onnx.Where(onnx.Less(size, powers[0]), 0, onnx.Round(steps)) if rounds else onnx.Floor(steps)
    sign = onnx.cast(onnx.Less(1 / scales, 0), d.INT64)
    words: Operand = (sign * 2**18 + exponent * 1024 + onnx.cast(steps, d.INT64)) * 2**13 + _MARK
    if offsets is None:
        return words
    field = onnx.cast(onnx.Clip(onnx.Round(onnx.Reshape(offsets, [-1])), *NINE_BITS), d.INT64)
    return onnx.Add(words, onnx.Mod(field, 512) * 2**_OFFSET_AT)


def scales_in(words: Array) -> Array:
    return np.asarray(words.astype(np.uint32) & np.uint32(_SCALE_BITS)).view(np.float32)


def offsets_in(words: Array) -> Array:
    field = words.astype(np.int64) >> _OFFSET_AT & 0x1FF
    return np.asarray((field ^ 0x100) - 0x100)


def nibbles_in(words: Array) -> Array:
    """The int8 values of the 4-bit numbers along the last axis; each word's lowest bits come first."""
    fields = (words[..., None] >> np.arange(0, 32, 4, dtype=np.int32)).astype(np.int8) & 0xF
    return np.asarray((fields ^ 8) - 8).reshape(*words.shape[:-1], words.shape[-1] * NIBBLES)
