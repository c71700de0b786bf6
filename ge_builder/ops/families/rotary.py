"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.inference.rules import broadcasts_to, differ, require_float, require_rank
from ge_builder.ops.lowering.emitter import Emitter, Operand

_HALF, _INTERLEAVE, _QUARTER, _REORDERED = range(4)
_MODES = {"half": _HALF, "interleave": _INTERLEAVE, "quarter": _QUARTER}
_LAYOUTS = {1: "BSND", 2: "SBND", 3: "BNSD"}


def _check(mode: int, name: str, x: TensorType, **tables: TensorType) -> None:
    require_float(name, x)
    parts = 4 if mode == _QUARTER else 2
    if not x.rank or (x.shape[-1] > 0 and x.shape[-1] % parts):
        raise ShapeError(f"the last axis of {name} {x} must be a multiple of {parts}")
    for table_name, table in tables.items():
        if not table.rank or differ(table.shape[-1], x.shape[-1]):
            raise ShapeError(f"{table_name} {table} must be as wide as the whole last axis of {name} {x}")
        if not broadcasts_to(table.shape, x.shape):
            raise ShapeError(f"{table_name} {table} does not broadcast to {name} {x}")


def _rotate(mode: int, x: Array, cos: Array, sin: Array) -> Array:
    if mode == _REORDERED:
        x = np.concatenate([x[..., 0::2], x[..., 1::2]], -1)
    if mode == _INTERLEAVE:
        turned = np.stack([-x[..., 1::2], x[..., 0::2]], -1).reshape(x.shape)
    else:
        parts = np.split(x, 4 if mode == _QUARTER else 2, -1)
        turned = np.concatenate([part for a, b in zip(parts[::2], parts[1::2], strict=True) for part in (-b, a)], -1)
    result: Array = x * cos + turned * sin
    return result


def _lower_rotate(onnx: Emitter, mode: int, x: Operand, cos: Operand, sin: Operand) -> Operand:
    if mode in (_INTERLEAVE, _REORDERED):
        a, b = onnx.multi("Split", 2, onnx.Reshape(x, [0] * (x.rank - 1) + [-1, 2]), axis=-1, num_outputs=2)
        axis, flat = -1 if mode == _INTERLEAVE else -2, [0] * (x.rank - 1) + [-1]
        turned = onnx.Reshape(onnx.Concat(-b, a, axis=axis), flat)
        if mode == _REORDERED:
            x = onnx.Reshape(onnx.Concat(a, b, axis=axis), flat)
    else:
        count = 4 if mode == _QUARTER else 2
        parts = onnx.multi("Split", count, x, axis=-1, num_outputs=count)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        turned = onnx.Concat(*(part for a, b in pairs for part in (-b, a)), axis=-1)
    return x * onnx.cast(cos, x.dtype) + turned * onnx.cast(sin, x.dtype)


class _Rotary(Op):
    def infer(self, x: TensorType, cos: TensorType, sin: TensorType, _: object = None) -> TensorType:
        _check(self.mode, "x", x, **{self.proto.inputs[1].name: cos, self.proto.inputs[2].name: sin})
        return x

    def kernel(self, x: Array, cos: Array, sin: Array, _: object = None) -> Array:
        return _rotate(self.mode, x, cos, sin)

    def lower(self, onnx: Emitter, x: Operand, cos: Operand, sin: Operand, _: object = None) -> Operand:
        return _lower_rotate(onnx, self.mode, x, cos, sin)


class RotaryMul(_Rotary):
    """y = x * r1 + concat(-b, a) * r2, where a and b are the halves of x's last axis.

    r1 is the cosine and r2 the sine. Both are as wide as that whole axis, and broadcast over the others.
    """

    proto = Proto([Input("x", d.FLOATS), Input("r1", d.FLOATS), Input("r2", d.FLOATS)], [Output("y", d.FLOATS)])
    mode = _HALF


class RotaryPositionEmbedding(_Rotary):
    """y = x * cos + rot(x) * sin on the last axis. cos and sin are as wide as that axis, and broadcast over the others.

    By `mode`, rot turns 0: the halves (a, b) into (-b, a); 1: each adjacent pair (a, b) into (-b, a); 2: the quarters
    (a, b, c, d) into (-b, a, -d, c). Mode 3 reorders x to its even positions and then its odd ones, and goes on as
    mode 0; y stays reordered.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("cos", d.FLOATS), Input("sin", d.FLOATS), OptionalInput("rotate", d.FLOATS)],
        [Output("y", d.FLOATS)],
        [Attr("mode", d.Int, 0)],
    )
    choices = {"mode": (_HALF, _INTERLEAVE, _QUARTER, _REORDERED)}
    refuses = {"rotate": "its meaning is not documented"}
    notes = ("Warns of a last axis of 896 or more, which A2 boards refuse.",)

    def limits(self, x: TensorType, *_: object) -> Iterator[str]:
        if x.rank and x.shape[-1] >= 896:
            yield f"the last axis of x is {x.shape[-1]}, and A2 takes less than 896"


class ApplyRotaryPosEmb(Op):
    """Rotate query and key in place: x = x * cos + rot(x) * sin on the last axis.

    `layout` 1 is BSND, 2 SBND and 3 BNSD; cos and sin have N = 1. `rotary_mode` "half", "interleave" and "quarter" are
    modes 0, 1 and 2 of RotaryPositionEmbedding.
    """

    proto = Proto(
        [Input("query", d.FLOATS), Input("key", d.FLOATS), Input("cos", d.FLOATS), Input("sin", d.FLOATS)],
        [Output("query", d.FLOATS), Output("key", d.FLOATS)],
        [Attr("layout", d.Int, 1), Attr("rotary_mode", d.String, "half")],
    )
    choices = {"layout": tuple(_LAYOUTS), "rotary_mode": tuple(_MODES)}
    moves = ("query", "key")
    notes = ("Warns unless layout is 1 and D is 128, the only case that A2 boards take.",)

    def result_dtypes(self, *operands: TensorType) -> list[DataType]:
        return [x.dtype for x in operands[:2]]

    def infer(self, query: TensorType, key: TensorType, cos: TensorType, sin: TensorType) -> tuple[TensorType, ...]:
        layout = _LAYOUTS[self.layout]
        for name, x in (("query", query), ("key", key), ("cos", cos), ("sin", sin)):
            require_rank(name, x, 4)
            if name in ("cos", "sin") and differ(x.shape[layout.index("N")], 1):
                raise ShapeError(f"{name} {x} must have N = 1 in layout {self.layout} ({layout})")
        for name, x in (("query", query), ("key", key)):
            _check(_MODES[self.rotary_mode], name, x, cos=cos, sin=sin)
        return query, key

    def limits(self, query: TensorType, *_: object) -> Iterator[str]:
        if self.layout != 1:
            yield f"layout is {self.layout}, and A2 takes only 1 (BSND)"
        if query.rank and differ(query.shape[-1], 128):
            yield f"D is {query.shape[-1]}, and A2 takes only 128"

    def kernel(self, query: Array, key: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
        # Both are computed before either is written, since they may be one buffer.
        query[...], key[...] = [_rotate(_MODES[self.rotary_mode], widened(x), cos, sin) for x in (query, key)]
        return query, key

    def lower(self, onnx: Emitter, query: Operand, key: Operand, cos: Operand, sin: Operand) -> list[Operand]:
        return [_lower_rotate(onnx, _MODES[self.rotary_mode], onnx.widen(x), cos, sin) for x in (query, key)]
