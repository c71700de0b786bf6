"""The operator that merges attention over parts of the keys."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import DynamicInput, Output
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import require_float, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand


class AttentionUpdate(Op):
    """Merge `sp` attentions over parts of the keys: output = sum(go[i] * exp(lse[i] - lse_m)).

    There lse_m = log(sum(exp(lse[i]))), which a board returns only if `update_type` is 1. Each lse is [T] and each go
    [T, D]. An lse of inf marks a part with no key, as FusedInferAttentionScore writes it, and counts as -inf. A row
    that no part has a key for gives NaN, as the formula does.
    """

    proto = Proto(
        [DynamicInput("lse", {d.FLOAT}), DynamicInput("go", d.FLOATS)],
        [Output("output", d.FLOATS), Output("lse_m", {d.FLOAT})],
        [Attr("update_type", d.Int), Attr("sp", d.Int)],
    )
    choices = {"update_type": (0, 1)}
    same_count = ("lse", "go", "sp")
    notes = ("Warns of more than 16 parts, of a D that is no multiple of 8 up to 512, and of a go without two axes.",)

    def check_attrs(self) -> None:
        if self.sp < 1:
            raise OperatorError(f"sp={self.sp} must be at least 1")

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [operands[1][0].dtype, d.FLOAT]

    def infer(self, lse: Sequence[TensorType], go: Sequence[TensorType]) -> list[TensorType]:
        for k, (weights, part) in enumerate(zip(lse, go, strict=True)):
            require_float(f"lse[{k}]", weights)
            require_float(f"go[{k}]", part)
            require_shape(f"go[{k}]", part, go[0].shape or (-1,), "as go[0] has")
            require_shape(f"lse[{k}]", weights, part.shape[:-1], f"one number for each row of go[{k}] {part}")
        return [go[0], TensorType(d.FLOAT, lse[0].shape)]

    def limits(self, _: object, go: Sequence[TensorType]) -> Iterator[str]:
        if self.sp > 16:
            yield f"sp is {self.sp}, and a board takes at most 16"
        if go[0].rank != 2 or (depth := go[0].shape[1]) > 512 or (depth > 0 and depth % 8):
            yield "a board takes only a go of [T, D], with D a multiple of 8 up to 512"

    def unspecified(self, *_: object) -> dict[int, str]:
        return {} if self.update_type else {1: "lse_m with update_type 0"}

    def index_rule(self, *_: object) -> IndexRule:
        return IndexRule({"lse": "...", "go": "... d"}, {"output": "... d", "lse_m": "..."})

    def kernel(self, lse: Sequence[Array], go: Sequence[Array]) -> tuple[Array, Array]:
        parts = np.where(np.isposinf(lse), -np.inf, lse)
        weights = np.exp(parts - (peak := parts.max(0)))
        total = weights.sum(0)
        return ((weights / total)[..., None] * np.stack(go)).sum(0), peak + np.log(total)

    def lower(self, onnx: Emitter, lse: Sequence[Operand], go: Sequence[Operand]) -> tuple[Operand, Operand]:
        parts = [onnx.Where(onnx.Equal(x, np.inf), -np.inf, x) for x in (onnx.cast(x, go[0].dtype) for x in lse)]
        peak = onnx.Max(*parts)
        weights = [onnx.Exp(x - peak) for x in parts]
        total = functools.reduce(onnx.Add, weights)
        terms = [onnx.Unsqueeze(w / total, [-1]) * onnx.cast(x, w.dtype) for w, x in zip(weights, go, strict=True)]
        return functools.reduce(onnx.Add, terms), peak + onnx.Log(total)
