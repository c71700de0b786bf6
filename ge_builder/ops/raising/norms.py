"""x / sqrt(mean(x * x) + epsilon) * gamma becomes RmsNorm, or with 1 + gamma GemmaRmsNorm."""

from __future__ import annotations

from typing import Any

from ge_builder.ops.editing.builder import Builder, literal, operand, shape_of, unwidened
from ge_builder.ops.editing.patterns import Call, Match, OneOf, Wildcard, maybe, rewrite
from ge_builder.ops.inference.attrs import attr_value
from ge_builder.ops.raising.parts import FUSED_DTYPES


def raise_norms(b: Builder) -> None:
    """Casts to float32 and back go, since the operator computes in float32 anyway."""
    x, source, gamma, axes = Wildcard(), Wildcard(), Wildcard(), Wildcard()
    mean = Call("ReduceMean", OneOf(Call("Square", source), source * source), axes, keep_dims=True)
    shifted = Call("Adds", mean)
    normal = OneOf(x * Call("Rsqrt", shifted), x / Call("Sqrt", shifted))

    def build(match: Match) -> Any:
        whole, weight, (y,) = match[source], match.get(gamma), match.outputs
        listed, size = literal(match[axes]), shape_of(whole)[-1]
        if listed is None or listed.tolist() != [whole.type.rank - 1] or whole.type.dtype not in FUSED_DTYPES:
            return None
        if unwidened(match[x]) is not unwidened(whole) or y.type.dtype not in FUSED_DTYPES or not isinstance(size, int):
            return None
        if weight is not None and shape_of(weight) != [size]:
            return None
        narrow, op_type = unwidened(whole), "RmsNorm"
        if weight is not None and weight.node.op_type == "Adds" and attr_value(weight.node, "value") == 1:
            weight, op_type = operand(weight), "GemmaRmsNorm"
        if weight is None or narrow.type.dtype is y.type.dtype is unwidened(weight).type.dtype:
            whole, weight = narrow if narrow.type.dtype is y.type.dtype else whole, weight and unwidened(weight)
        weight = b.full([size], 1, whole.type.dtype) if weight is None else b.cast(weight, whole.type.dtype)
        normed = b.call(op_type, whole, weight, epsilon=attr_value(match[shifted].node, "value"))[0]
        return b.cast(normed, y.type.dtype)

    weighted = maybe("Cast", normal) * gamma
    narrowed = Call("Cast", weighted)
    for pattern in (narrowed, weighted, normal):
        rewrite(b, pattern, build)
