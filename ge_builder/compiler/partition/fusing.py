"""The boards' fused matmul collectives, in place of a matrix product and the collective next to it."""

from __future__ import annotations

from ge_builder.compiler.partition.emit import REASON
from ge_builder.compiler.partition.moves import RankEditor
from ge_builder.compiler.partition.prepare import STAGE
from ge_builder.ir import Node, Value, sizes
from ge_builder.ops.indexing.factors import Factoring, factoring
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for


def fuse_matmuls(editor: RankEditor, group: str) -> None:
    """Fuse where the product has two plain matrices, and a scatter or a gather has equal shares."""
    for node in [node for node in editor.graph.nodes if node.attrs.get("group") == group]:
        if node.op_type == "HcomAllGather":
            _fuse_gather(editor, node)
        elif node.op_type in ("HcomAllReduce", "HcomReduceScatter") and node.attrs["reduction"] == "sum":
            _fuse_sum(editor, node)
    editor.sort()
    editor.remove_dead()


def _product(node: Node) -> tuple[Value, Value, Value | None, dict[str, object]] | None:
    """The operands, the bias and the attributes for a fused operator, if the node multiplies rows by a weight."""
    found = _factoring(node)
    if found is None or not found.rule.product or found.linear != [[0], [1]] or found.added not in ([], [2]):
        return None
    x, weight, bias, *others = *node.inputs, None
    if not (x and weight and weight.node.is_start) or any(others) or x.type.dtype is not node.outputs[0].type.dtype:
        return None
    rows, matrix, result = found.operands[0] or (), found.operands[1], found.results[0]
    if len(rows) < 2 or rows[:-1] != result[:-1] or matrix not in ((rows[-1], result[-1]), (result[-1], rows[-1])):
        return None
    stage = {name: value for name, value in node.attrs.items() if name == STAGE}
    return x, weight, bias, {"is_trans_b": matrix == (result[-1], rows[-1]), **stage}


def _factoring(node: Node) -> Factoring | None:
    return factoring(op_for(node), input_types(node), [y.type for y in node.outputs])


def _keeps_order(node: Node) -> bool:
    """Whether a node only gives its operand another shape, with the same last axis."""
    x, y = node.inputs[0] if node.inputs else None, node.outputs[0] if len(node.outputs) == 1 else None
    if not (x and y and x.type.static and y.type.static and x.type.shape[-1:] == y.type.shape[-1:]):
        return False
    found = _factoring(node)
    if found is None or not found.rule.copies:
        return False
    before, after = ([a for a in axes or () if found.size(a) != 1] for axes in (found.operands[0], found.results[0]))
    return found.rule.reshapes or before == after


def _rows(editor: RankEditor, x: Value) -> Value:
    return x if x.type.rank == 2 else editor.reshaped(x, [sizes.product(x.type.shape[:-1]), x.type.shape[-1]])


def _fuse_sum(editor: RankEditor, node: Node) -> None:
    """A rank that repeats another's work adds zeros. It fuses as that one does, so that their calls match."""
    old, term = [node], node.inputs[0]
    while term and len(editor.uses(term)) == 1:
        old.append(term.node)
        if not (_keeps_order(term.node) or term.node.op_type == "ZerosLike"):
            break
        term = term.node.inputs[0]
    if (found := _product(old[-1])) is None or found[2] is not None:
        return
    x, weight, _, attrs = found
    attrs |= {"group": node.attrs["group"], REASON: node.attrs.get(REASON, "")}
    with editor.before(node) as added:
        if any(step.op_type == "ZerosLike" for step in old):
            x = editor.call("ZerosLike", x)
        if node.op_type == "HcomAllReduce":
            y = editor.call("MatmulAllReduce", x if x.type.rank == 3 else _rows(editor, x), weight, **attrs)
        else:
            y = editor.call("MatmulReduceScatter", _rows(editor, x), weight, rank_size=node.attrs["rank_size"], **attrs)
        y = editor.shaped(y, node.outputs[0].type.shape)
    editor.replace(old, [(node.outputs[0], y)], added)


def _fuse_gather(editor: RankEditor, node: Node) -> None:
    views, own = [node.outputs[0]], node.inputs[0]
    if own is None or own.type.rank < 2:
        return
    for view in views:
        for reader, slot in editor.uses(view):
            if slot == 0 and _keeps_order(reader):
                views.append(reader.outputs[0])
            elif slot == 0 and (found := _product(reader)) and not reader.control_inputs:
                _, weight, bias, attrs = found
                attrs.pop(STAGE, None)
                attrs |= {name: node.attrs[name] for name in ("group", "rank_size", REASON) if name in node.attrs}
                with editor.before(node) as added:
                    y, whole = editor.call("AllGatherMatmul", _rows(editor, own), weight, **attrs)
                    y = editor.shaped(y, reader.outputs[0].type.shape)
                    whole = editor.shaped(whole, node.outputs[0].type.shape)
                    y = editor.call("Add", y, bias) if bias else y  # the boards take only a bias of zeros
                editor.replace([node, reader], [(node.outputs[0], whole), (reader.outputs[0], y)], added)
                return
