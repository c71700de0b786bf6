"""Passes that raise spelt-out formulas to the fused operators that boards want."""

from __future__ import annotations

from ge_builder.ops.editing.builder import VIEWS, Builder, operand, shape_of, unwidened
from ge_builder.ops.raising.activations import raise_activations
from ge_builder.ops.raising.attention import raise_attention
from ge_builder.ops.raising.experts import raise_experts
from ge_builder.ops.raising.norms import raise_norms
from ge_builder.ops.raising.rotary import raise_rotary


def raise_operators(b: Builder) -> None:
    for raise_some in (raise_attention, raise_norms, raise_rotary, raise_activations, raise_experts):
        raise_some(b)
    _tidy(b)
    b.remove_dead()


def _tidy(b: Builder) -> None:
    """The passes leave views of views and casts of casts, where one or none will do."""
    for node in list(b.graph.nodes):
        if node.op_type in VIEWS and operand(y := node.outputs[0]).node.op_type in VIEWS:
            with b.before(node):
                b.replace_uses(y, b.reshape(operand(y), shape_of(y)))
        elif node.op_type == "Cast" and unwidened(x := operand(y := node.outputs[0])) is not x:
            with b.before(node):
                b.replace_uses(y, b.cast(x, y.type.dtype))
