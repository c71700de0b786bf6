"""Rotary position embedding with given cosines and sines."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ir.sizes import product, same, same_shape
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.rotary.rotation import (
    HALF,
    INTERLEAVE,
    QUARTER,
    REORDERED,
    check_rotation,
    lower_rotate,
    rotate,
    spell_rotate,
)
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import differ, may_equal, require_rank, require_shape, with_size
from ge_builder.ops.lowering.emitter import Emitter, Operand

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion

_MODES = {"half": HALF, "interleave": INTERLEAVE, "quarter": QUARTER}
_LAYOUTS = {1: "BSND", 2: "SBND", 3: "BNSD", 4: "TND"}


def _unlike_tables(x: TensorType, cos: TensorType, sin: TensorType) -> Iterator[str]:
    if not may_equal(cos.shape, sin.shape):
        yield "the cosines and the sines differ in shape"
    if not x.dtype is cos.dtype is sin.dtype:
        yield "the cosines or the sines have not the dtype of what they rotate"


class _Rotary(Op):
    def _tables(self) -> list[str]:
        return [port.name for port in self.proto.inputs[1:3]]

    def infer(self, x: TensorType, cos: TensorType, sin: TensorType, matrix: TensorType | None = None) -> TensorType:
        check_rotation(self.mode, "x", x, **dict(zip(self._tables(), (cos, sin), strict=True)))
        if matrix is not None:
            require_shape("rotate", matrix, x.shape[-1:] * 2, f"square, and as wide as the last axis of x {x}")
        return x

    def index_rule(self, *_: object) -> IndexRule:
        tables = self._tables()
        inputs = dict.fromkeys(("x", *tables), "... d")
        return IndexRule(inputs, {"y": "... d"}, whole="d", linear=["x", " ".join(tables)])

    def decompose(self, parts: Expansion, x: Value, cos: Value, sin: Value, matrix: object = None) -> Value | None:
        return spell_rotate(parts, self.mode, x, cos, sin) if matrix is None else None

    def kernel(self, x: Array, cos: Array, sin: Array, matrix: Array | None = None) -> Array:
        return rotate(self.mode, x, cos, sin) if matrix is None else x * cos + x @ matrix * sin

    def lower(self, onnx: Emitter, x: Operand, cos: Operand, sin: Operand, matrix: Operand | None = None) -> Operand:
        if matrix is None:
            return lower_rotate(onnx, self.mode, x, cos, sin)
        return x * onnx.cast(cos, x.dtype) + onnx.MatMul(x, onnx.cast(matrix, x.dtype)) * onnx.cast(sin, x.dtype)


class RotaryMul(_Rotary):
    """y = x * r1 + concat(-b, a) * r2, where a and b are the halves of x's last axis.

    r1 is the cosine and r2 the sine. Both are as wide as that whole axis, and broadcast over the others.
    """

    proto = Proto([Input("x", d.FLOATS), Input("r1", d.FLOATS), Input("r2", d.FLOATS)], [Output("y", d.FLOATS)])
    mode = HALF


class RotaryPositionEmbedding(_Rotary):
    """y = x * cos + rot(x) * sin on the last axis. cos and sin are as wide as that axis, and broadcast over the others.

    By `mode`, rot turns 0: the halves (a, b) into (-b, a); 1: each adjacent pair (a, b) into (-b, a); 2: the quarters
    (a, b, c, d) into (-b, a, -d, c). Mode 3 reorders x to its even positions and then its odd ones, and goes on as
    mode 0; y stays reordered. With the square matrix `rotate`, rot(x) is x @ rotate in every mode.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("cos", d.FLOATS), Input("sin", d.FLOATS), OptionalInput("rotate", d.FLOATS)],
        [Output("y", d.FLOATS)],
        [Attr("mode", d.Int, 0)],
    )
    choices = {"mode": (HALF, INTERLEAVE, QUARTER, REORDERED)}
    notes = (
        "Warns of what A2 boards refuse: a last axis of 896 or more, modes 2 and 3, tables that differ from each other "
        "or from x's dtype, and in mode 1 tables that vary along more than one other axis, or B * N of 1000 or more.",
    )

    def limits(self, x: TensorType, cos: TensorType, sin: TensorType, matrix: TensorType | None) -> Iterator[str]:
        if x.rank and x.shape[-1] >= 896:
            yield f"the last axis of x is {x.shape[-1]}, and A2 takes less than 896"
        if self.mode > INTERLEAVE:
            yield f"mode is {self.mode}, and A2 takes only 0 and 1"
        yield from _unlike_tables(x, cos, sin)
        if self.mode == INTERLEAVE and matrix is None and cos.rank == x.rank:
            repeated = [size for size, own in zip(x.shape, cos.shape, strict=True) if own == 1]
            if sum(size > 1 for size in cos.shape[:-1]) > 1:
                yield "in mode 1, A2 takes only tables that are the same for every batch and head"
            elif len(repeated) == 2 and product(repeated) >= 1000:
                yield f"B * N is {product(repeated)}, and in mode 1 A2 takes less than 1000"


class InterleaveRope(_Rotary):
    """RotaryPositionEmbedding's mode 3, as DeepSeek uses it: x is [B, N, S, D], and cos and sin [B, 1, S or 1, D]."""

    proto = Proto([Input("x", d.HALVES), Input("cos", d.HALVES), Input("sin", d.HALVES)], [Output("y", d.HALVES)])
    mode = REORDERED
    notes = ("Warns unless D is 64 and the operands have those shapes.",)

    def limits(self, x: TensorType, cos: TensorType, sin: TensorType) -> Iterator[str]:
        if differ(x.shape[-1], 64):
            yield f"D is {x.shape[-1]}, and a board takes only 64"
        if x.rank != 4 or not may_equal(cos.shape, (x.shape[0], 1, -1, -1)):
            yield "a board takes only an x of [B, N, S, D] with tables of [B, 1, S or 1, D]"
        yield from _unlike_tables(x, cos, sin)


class ApplyRotaryPosEmb(Op):
    """Rotate query and key in place: x = x * cos + rot(x) * sin on the last axis.

    `layout` 1 is BSND, 2 SBND, 3 BNSD and 4 TND; cos and sin have N = 1. If they are narrower than a head, only its
    first elements are rotated. `rotary_mode` "half", "interleave" and "quarter" are modes 0, 1 and 2 of
    RotaryPositionEmbedding.
    """

    proto = Proto(
        [Input("query", d.FLOATS), Input("key", d.FLOATS), Input("cos", d.FLOATS), Input("sin", d.FLOATS)],
        [Output("query", d.FLOATS), Output("key", d.FLOATS)],
        [Attr("layout", d.Int, 1), Attr("rotary_mode", d.String, "half")],
    )
    choices = {"layout": tuple(_LAYOUTS), "rotary_mode": tuple(_MODES)}
    moves = ("query", "key")
    notes = (
        'Warns of what A2 boards refuse: layouts 2 and 3, a D other than 64 or 128, a mode other than "half", mixed '
        "dtypes, and tables that broadcast over the batch or the tokens.",
    )

    def result_dtypes(self, *operands: TensorType) -> list[DataType]:
        return [x.dtype for x in operands[:2]]

    def infer(self, query: TensorType, key: TensorType, cos: TensorType, sin: TensorType) -> tuple[TensorType, ...]:
        layout = _LAYOUTS[self.layout]
        for name, x in (("query", query), ("key", key), ("cos", cos), ("sin", sin)):
            require_rank(name, x, len(layout))
            if name in ("cos", "sin") and differ(x.shape[layout.index("N")], 1):
                raise ShapeError(f"{name} {x} must have N = 1 in layout {self.layout} ({layout})")
        for name, x in (("query", query), ("key", key)):
            width = x.shape[-1] if 0 <= x.shape[-1] < cos.shape[-1] else cos.shape[-1]
            rotated = TensorType(x.dtype, with_size(x.shape, -1, width))
            check_rotation(_MODES[self.rotary_mode], name, rotated, cos=cos, sin=sin)
        return query, key

    def limits(self, query: TensorType, key: TensorType, cos: TensorType, sin: TensorType) -> Iterator[str]:
        if self.layout not in (1, 4):
            yield f"layout is {self.layout}, and A2 takes only 1 (BSND) and 4 (TND)"
        elif not may_equal(cos.shape[:-2], query.shape[:-2]):
            yield "cos and sin broadcast over the batch or the tokens, and A2 takes a row for each"
        if query.shape[-1] not in (-1, 64, 128):
            yield f"D is {query.shape[-1]}, and A2 takes only 128 and 64"
        if self.rotary_mode != "half":
            yield f'rotary_mode is "{self.rotary_mode}", and A2 takes only "half"'
        yield from dict.fromkeys(phrase for x in (query, key) for phrase in _unlike_tables(x, cos, sin))

    def index_rule(self, query: TensorType, key: TensorType, cos: TensorType, sin: TensorType) -> IndexRule:
        layout = _LAYOUTS[self.layout]
        kv_heads, heads = (x.shape[layout.index("N")] for x in (key, query))
        is_grouped = min(heads, kv_heads) > 0 and heads % kv_heads == 0
        # An axis of size 1 in only one of the two does not broadcast, so the call can't be split along it.
        sizes = zip(layout.lower(), query.shape, key.shape, strict=True)
        apart = {axis for axis, a, b in sizes if axis not in "nd" and differ(a, b)}

        def axes(n: str) -> str:
            return " ".join({"n": n, "d": "_"}.get(axis, "_" if axis in apart else axis) for axis in layout.lower())

        rotated = {"query": axes("(g r)" if is_grouped else "n"), "key": axes("g")}
        return IndexRule(rotated | dict.fromkeys(("cos", "sin"), axes("1")), rotated, linear=["query key"])

    def decompose(self, parts: Expansion, query: Value, key: Value, cos: Value, sin: Value) -> list[Any] | None:
        if any(not (x.type.ranked and same_shape(x.type.shape[-1:], cos.type.shape[-1:])) for x in (query, key)):
            return None
        rotated = [spell_rotate(parts, _MODES[self.rotary_mode], x, cos, sin) for x in (query, key)]
        return None if None in rotated else rotated

    def kernel(self, query: Array, key: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
        # Both are computed before either is written, since they may be one buffer.
        query[...], key[...] = [rotate(_MODES[self.rotary_mode], widened(x), cos, sin) for x in (query, key)]
        return query, key

    def lower(self, onnx: Emitter, query: Operand, key: Operand, cos: Operand, sin: Operand) -> list[Operand]:
        def rotated(x: Operand) -> Operand:
            if same(x.shape[-1], cos.shape[-1]):
                return lower_rotate(onnx, _MODES[self.rotary_mode], x, cos, sin)
            width = onnx.dim(cos, -1)
            first = dataclasses.replace(onnx.Slice(x, [0], width, [-1]), shape=with_size(x.shape, -1, cos.shape[-1]))
            rest = onnx.Slice(x, width, onnx.dim(x, -1), [-1])
            return onnx.Concat(lower_rotate(onnx, _MODES[self.rotary_mode], first, cos, sin), rest, axis=-1)

        return [rotated(onnx.widen(x)) for x in (query, key)]
