"""Put back together the operators that exporters write in parts, where an opset lacks them."""

from __future__ import annotations

import math

from ge_builder.formats.standard_onnx.builder import Builder, ints
from ge_builder.ir import Value
from ge_builder.ops.editing.patterns import Call, Constant, Match, OneOf, Pattern, Wildcard, rewrite


def raise_fused(g: Builder) -> None:
    _layer_norm(g)
    _gelu(g)
    _softmax(g)
    x = Wildcard()
    rewrite(g, Call("Sigmoid", x) * x, lambda match: g.value("Swish", match[x]))
    g.remove_dead()


def _if_alike(match: Match, y: Value) -> Value | None:
    """y, unless a constant of the match broadcast the result to a larger shape."""
    return y if y.type.ranked and y.type == match.outputs[0].type else None


def _mean_of_rows(x: Pattern) -> Pattern:
    def is_over_rows(mean: Value) -> bool:
        return ints(mean.node.inputs[1]) in ([-1], [mean.type.rank - 1]) and mean.type.ranked

    return Call("ReduceMean", x, Constant(), where=is_over_rows, keep_dims=True)


def _layer_norm(g: Builder) -> None:
    x, gamma, beta, epsilon = Wildcard(), Wildcard(), Wildcard(), Constant()
    centred = x - _mean_of_rows(x)
    variance = _mean_of_rows(OneOf(Call("Square", centred), centred * centred))

    def build(match: Match) -> Value | None:
        row = match[x].type.shape[-1:]
        if -1 in row or not match[gamma].type.shape == match[beta].type.shape == row or not match.is_closed:
            return None
        y = g.value("LayerNormV4", match[x], list(row), match[gamma], match[beta], epsilon=match.number(epsilon))
        return _if_alike(match, y)

    rewrite(g, centred / Call("Sqrt", variance + epsilon) * gamma + beta, build)


def _gelu(g: Builder) -> None:
    x = Wildcard()
    twice_phi = Call("Erf", OneOf(x / math.sqrt(2), x * math.sqrt(0.5))) + 1
    inner = (x + OneOf(Call("Pow", x, 3), x * x * x) * 0.044715) * math.sqrt(2 / math.pi)
    for approximate, gate in (("none", twice_phi), ("tanh", Call("Tanh", inner) + 1)):

        def build(match: Match, approximate: str = approximate) -> Value | None:
            return _if_alike(match, g.value("GeluV2", match[x], approximate=approximate))

        rewrite(g, OneOf(x * gate * 0.5, x * 0.5 * gate, x * (gate * 0.5)), build)


def _softmax(g: Builder) -> None:
    x, over, summed = Wildcard(), Constant(), Constant()
    shifted = x - Call("ReduceMax", x, over, keep_dims=True)
    powers = Call("Exp", shifted)
    total = Call("ReduceSum", powers, summed, keep_dims=True)
    for op_type, pattern in (("SoftmaxV2", powers / total), ("LogSoftmaxV2", shifted - Call("Log", total))):

        def build(match: Match, op_type: str = op_type) -> Value | None:
            axis = match.number(over)
            return g.value(op_type, match[x], axes=[axis]) if axis == match.number(summed) else None

        rewrite(g, pattern, build)
