"""Steps that the decompositions of quantised operators share. They compute in float32, as the kernels do."""

from __future__ import annotations

from ge_builder.ir import DataType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.families.quant.arithmetic import RANGES


def cast(parts: Expansion, x: Value, dtype: DataType = d.FLOAT) -> Value:
    return parts.cast(x, dtype)


def shaped(parts: Expansion, x: Value, *shape: int) -> Value:
    """`x` in float32 and in this shape."""
    same = len(shape) == x.type.rank == 1
    result: Value = cast(parts, x) if same else parts.call("Reshape", cast(parts, x), list(shape))
    return result


def apply(parts: Expansion, op_type: str, x: Value, factor: Value | float | None) -> Value:
    """A binary operator in float32, or `x` itself without a `factor`."""
    if factor is None:
        return x
    result: Value = parts.call(op_type, x, cast(parts, factor) if isinstance(factor, Value) else float(factor))
    return result


def quantised(parts: Expansion, x: Value, dtype: DataType, mode: str = "round") -> Value:
    rounded = x if dtype in d.FLOAT8S else parts.call(mode.title(), x)
    return cast(parts, parts.call("ClipByValue", rounded, *map(float, RANGES[dtype])), dtype)
