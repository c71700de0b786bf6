"""Let a product read its weight as it is held, where a transposition or an exact widening stands between them.

The product transposes its operand itself, and promotes it. No weight that the graph writes to is read this way.
"""

from __future__ import annotations

from ge_builder.analysis.state import State
from ge_builder.ir import Graph, Node, Value
from ge_builder.ops import declare as d
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.families.matmul import Product
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for

_SMALLEST = 1 << 13


def read_weights_in_place(graph: Graph, state: State) -> None:
    written = {buffer for buffers in state.writes.values() for buffer in buffers}
    editor = None
    for node in list(graph.nodes):
        if len(node.inputs) < 2 or node.inputs[0] is None or node.inputs[1] is None:
            continue
        if node.inputs[1].type.size < _SMALLEST or not isinstance(op := op_for(node), Product):
            continue
        weight, is_flipped = _held(node.inputs[1], node.inputs[0].type.dtype is d.FLOAT)
        is_held = weight.node.holds_constant or weight.node.is_variable or weight.node.is_input
        if weight is not node.inputs[1] and is_held and state.buffer.get(weight) not in written:
            editor = editor or Editor(graph)
            editor.set_input(node, 1, weight)
            node.attrs["adj_x2" if op.batched else "transpose_x2"] = op.transposes[1] != is_flipped


def _held(value: Value, may_widen: bool) -> tuple[Value, bool]:
    """What `value` was made from, and whether its last two axes were swapped."""
    is_flipped = False
    while value.node.inputs and (source := value.node.inputs[0]) is not None and not value.node.control_inputs:
        if value.node.subgraphs or (swaps := _swaps(value.node, may_widen)) is None:
            break
        value, is_flipped = source, is_flipped != swaps
    return value, is_flipped


def _swaps(node: Node, may_widen: bool) -> bool | None:
    """Whether the node swaps the last two axes or keeps them; None if it does anything else."""
    op, types, y = op_for(node), input_types(node), node.outputs[0].type
    if (
        op.index_rule is None
        or op.aliases
        or len(node.outputs) > 1
        or not all(x and x.typed and x.ranked for x in (*types, y))
    ):
        return None
    x, op.results = types[0], [y]
    rule = op.index_rule(*op.operands(types))
    assert x is not None
    if rule is None or not rule.copies or x.rank != y.rank or not x.static:
        return None
    if x.dtype is not y.dtype and not (may_widen and y.dtype is d.FLOAT and x.dtype in d.HALVES | {d.INT8}):
        return None
    before, after = (str(next(iter(ports.values()))).split() for ports in (rule.inputs, rule.outputs))
    if before == after == ["..."] and x.shape == y.shape:
        return False
    is_swap = len(before) == x.rank and before[-1] != before[-2] and after == [*before[:-2], before[-1], before[-2]]
    return True if is_swap else None
