"""silu(gate) * up becomes SwiGlu, and GELU's tanh formula becomes Gelu."""

from __future__ import annotations

import math
from typing import Any

from ge_builder.ops.editing.builder import Builder, shape_of, unviewed
from ge_builder.ops.editing.patterns import Call, Match, Pattern, Wildcard, rewrite
from ge_builder.ops.inference.attrs import attr_value
from ge_builder.ops.raising.parts import FUSED_DTYPES, halved


def _by(op_type: str, x: Pattern, number: float) -> Pattern:
    return Call(op_type, x, where=lambda y: math.isclose(attr_value(y.node, "value"), number, rel_tol=1e-6))


def raise_activations(b: Builder) -> None:
    x, up = Wildcard(), Wildcard()
    inner = _by("Muls", x + _by("Muls", Call("Pow", x, 3), 0.044715), math.sqrt(2 / math.pi))
    rewrite(b, _by("Muls", x, 0.5) * _by("Adds", Call("Tanh", inner), 1), lambda match: b.call("Gelu", match[x]))

    def swiglu(match: Match) -> Any:
        halves, shape = [match[x], match[up]], shape_of(match[x])
        if not shape or shape != shape_of(match[up]) or halves[0].type.dtype not in FUSED_DTYPES:
            return None
        if (whole := halved(*halves)) is not None:
            return b.call("SwiGlu", whole)
        flat = [unviewed(half) for half in halves]
        if shape_of(flat[0]) == shape_of(flat[1]) and shape_of(flat[0])[-1:] == shape[-1:]:
            halves = flat
        return b.reshape(b.call("SwiGlu", b.concat(halves, -1)), shape)

    rewrite(b, Call("Swish", x, scale=1.0) * up, swiglu)
