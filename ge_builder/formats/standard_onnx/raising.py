"""Put back together the operators that exporters write in parts, and then raise what the boards want fused."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from ge_builder.error import UnsupportedError
from ge_builder.formats.standard_onnx.editor import OnnxEditor, ints
from ge_builder.ir import Value, sizes
from ge_builder.ir.dtypes import NARROW_FLOATS
from ge_builder.ops.editing import builder
from ge_builder.ops.editing.patterns import Call, Constant, Match, OneOf, Pattern, Wildcard, rewrite
from ge_builder.ops.raising.activations import raise_activations
from ge_builder.ops.raising.attention import raise_attention
from ge_builder.ops.raising.norms import raise_norms
from ge_builder.ops.raising.parts import FUSED_DTYPES, number
from ge_builder.ops.raising.rotary import raise_rotary


def raise_fused(g: OnnxEditor) -> None:
    _layer_norm(g)
    _gelu(g)
    _softmax(g)
    x = Wildcard()
    rewrite(g, Call("Sigmoid", x) * x, lambda match: g.value("Swish", match[x]))
    g.remove_dead()
    values = [value for node in g.graph.nodes for value in node.outputs]
    if all(value.type.ranked for value in values):
        _raise_as_from_torch(builder.Builder(g.graph), values)


def _raise_as_from_torch(b: builder.Builder, values: list[Value]) -> None:
    for value in values:
        b.note_sizes(value)
    rewrite(b, Call(("Mul", "Add", "Reciprocal", "RealDiv"), ...), lambda match: _respelt(b, *match.outputs))
    passes = [raise_norms, raise_rotary, raise_activations]
    if all(x.type.dtype in NARROW_FLOATS for x in values if x.node.op_type == "BatchMatMul" and x.type.rank == 4):
        passes = [_expand_to_known_sizes, raise_attention, *passes]  # the boards' attention takes no float32
    for raise_some in passes:
        with contextlib.suppress(UnsupportedError):  # a size that no earlier tensor has; the rest stays spelt out
            raise_some(b)
    b.remove_dead()


def _respelt(b: builder.Builder, y: Value) -> Any:
    """y as the shared passes expect it: with Rsqrt, and with Muls and Adds for a number."""
    kind, operands = y.node.op_type, [x for x in y.node.inputs if x is not None]
    numbers = [None if x.type.shape else number(x) for x in operands]
    if y.type.dtype not in FUSED_DTYPES:
        return None
    if kind in ("Reciprocal", "RealDiv"):
        is_inverse = (kind == "Reciprocal" or numbers[0] == 1) and operands[-1].node.op_type == "Sqrt"
        return b.call("Rsqrt", builder.operand(operands[-1])) if is_inverse else None
    for x, value in zip(operands, reversed(numbers), strict=True):
        if value is not None and abs(value) < 3e38:
            return b.call(f"{kind}s", x, value=value)
    return None


def _expand_to_known_sizes(b: builder.Builder) -> None:
    """Repeated key heads are recognised as a BroadcastTo."""
    x = Wildcard()
    repeated = Call("Expand", x, ..., where=lambda y: y.type.rank == 5 and all(map(sizes.is_expressed, y.type.shape)))
    rewrite(b, repeated, lambda match: b.broadcast(match[x], builder.shape_of(match.outputs[0])))


def _if_alike(match: Match, y: Value) -> Value | None:
    """y, unless a constant of the match broadcast the result to a larger shape."""
    return y if y.type.ranked and y.type == match.outputs[0].type else None


def _mean_of_rows(x: Pattern) -> Pattern:
    def is_over_rows(mean: Value) -> bool:
        return ints(mean.node.inputs[1]) in ([-1], [mean.type.rank - 1]) and mean.type.ranked

    return Call("ReduceMean", x, Constant(), where=is_over_rows, keep_dims=True)


def _layer_norm(g: OnnxEditor) -> None:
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


def _gelu(g: OnnxEditor) -> None:
    x = Wildcard()
    twice_phi = Call("Erf", OneOf(x / math.sqrt(2), x * math.sqrt(0.5))) + 1
    inner = (x + OneOf(Call("Pow", x, 3), x * x * x) * 0.044715) * math.sqrt(2 / math.pi)
    for approximate, gate in (("none", twice_phi), ("tanh", Call("Tanh", inner) + 1)):

        def build(match: Match, approximate: str = approximate) -> Value | None:
            return _if_alike(match, g.value("GeluV2", match[x], approximate=approximate))

        rewrite(g, OneOf(x * gate * 0.5, x * 0.5 * gate, x * (gate * 0.5)), build)


def _softmax(g: OnnxEditor) -> None:
    x, over, summed = Wildcard(), Constant(), Constant()
    shifted = x - Call("ReduceMax", x, over, keep_dims=True)
    powers = Call("Exp", shifted)
    total = Call("ReduceSum", powers, summed, keep_dims=True)
    for op_type, pattern in (("SoftmaxV2", powers / total), ("LogSoftmaxV2", shifted - Call("Log", total))):

        def build(match: Match, op_type: str = op_type) -> Value | None:
            axis = match.number(over)
            return g.value(op_type, match[x], axes=[axis]) if axis == match.number(summed) else None

        rewrite(g, pattern, build)
