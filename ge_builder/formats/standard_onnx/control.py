"""If and Loop as GE's If and While, whose subgraphs get the outer tensors that they read as inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx

from ge_builder.formats.standard_onnx.editor import INT64, OnnxEditor
from ge_builder.formats.standard_onnx.node import OnnxNode
from ge_builder.formats.standard_onnx.problems import Refusal, Unknown, printable
from ge_builder.ir import Graph, TensorType, Value, sizes
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ops.editing.nodes import make_node
from ge_builder.ops.families.control import either
from ge_builder.ops.inference.infer import infer_node, input_types
from ge_builder.ops.registry import op_for, prototype

if TYPE_CHECKING:
    from ge_builder.formats.standard_onnx.walk import Frame


class Captures:
    """The outer tensors that a node's subgraphs read, each with its index among their inputs."""

    def __init__(self, first: int = 0) -> None:
        self.indexes: dict[Value, int] = {}
        self._first = first
        self._inside: dict[tuple[OnnxEditor, Value], Value] = {}

    def bring(self, g: OnnxEditor, outer: Value) -> Value:
        if outer.node.holds_constant and outer.type.value is not None and outer.type.size <= 64:
            return g.const(outer.type.value)
        if (g, outer) not in self._inside:
            index = self.indexes.setdefault(outer, self._first + len(self.indexes))
            self._inside[g, outer] = _parameter(g, index, outer.type)
        return self._inside[g, outer]


def _parameter(g: OnnxEditor, index: int, x: TensorType) -> Value:
    name = g.names.claim(f"{g.graph.name}_input_{index}")
    value = g.input(index, TensorType(x.dtype, sizes.plain(x.shape)), name)
    value.type = TensorType(x.dtype, sizes.named(x.shape, name))
    return value


def _subgraph(g: OnnxEditor, name: str | bytes) -> OnnxEditor:
    inner = OnnxEditor(g.names.claim(printable(name) or "subgraph", numbered=True), g.names)
    inner.scope = g.scope
    return inner


def _finished(g: OnnxEditor, results: Sequence[Value]) -> Graph:
    g.set_outputs(results)
    g.remove_dead()
    g.graph.edited()
    return g.graph


def _add(g: OnnxEditor, op_type: str, operands: Sequence[object], graphs: list[Graph]) -> list[Value]:
    name = g.names.claim(op_type, numbered=True)
    node = make_node(name, prototype(op_type), operands, {}, [len(graphs[-1].outputs)], None, g.scope)
    node.subgraphs = graphs
    for value, x in zip(node.outputs, infer_node(op_for(node), input_types(node), at_call=True), strict=True):
        value.type = x
    g.insert(node)
    return list(node.outputs)


def _if(frame: Frame, n: OnnxNode) -> Sequence[Value | None]:
    branches: list[onnx.GraphProto] = [n.attr("then_branch"), n.attr("else_branch")]
    if any(len(branch.output) != len(n.outputs) for branch in branches):
        raise Refusal("its branches must have as many outputs as it has")
    cond = frame.g.scalar(n[0])
    if cond.type.value is not None:
        return frame.inner().run_graph(branches[not cond.type.value])
    captures, graphs = Captures(), []
    for branch in branches:
        g = _subgraph(frame.g, branch.name)
        results = frame.inner(g, captures).run_graph(branch)
        if None not in results:
            graphs.append(_finished(g, list(filter(None, results))))
    return _add(frame.g, "If", [cond, list(captures.indexes)], graphs) if len(graphs) == 2 else ()


def _loop(frame: Frame, n: OnnxNode) -> Sequence[Value | None]:
    """While carries the pass's number, the condition, the limit, ONNX's values, the captures and the stacks."""
    g, body = frame.g, n.attr("body")
    limit, cond, held = n.optional(0), n.optional(1), len(body.input) - 2
    if held < 0 or len(body.output) <= held or n.optional(held + 2):
        raise Refusal("its body's inputs and outputs don't fit its own")
    start = [g.const(0, INT64), g.scalar(cond) if cond else g.const(True)]
    start += [g.scalar(limit) if limit else g.const(2**63 - 1, INT64), *(n[k + 2] for k in range(held))]
    types = [x.type.bare() for x in start]
    while True:  # a size that the body changes must not be folded into it; each round only forgets sizes
        inner, captures = _subgraph(g, body.name), Captures(len(start))
        given = [_parameter(inner, index, x) for index, x in enumerate(types)]
        local = frame.inner(inner, captures)
        local.values.update(zip((x.name for x in body.input), (*given[:2], *given[3:]), strict=True))
        found = local.run_graph(body)
        if None in found:
            return ()
        go_on, *results = filter(None, found)
        general = [either(x, y.type) for x, y in zip(types[3:], results, strict=False)]
        if all(_numbers(x) == _numbers(y) for x, y in zip(general, types[3:], strict=True)):
            break
        types[3:] = general
    following = [inner.value("Add", given[0], 1), inner.scalar(go_on) if cond else given[1], given[2], *results[:held]]
    following += [captures.bring(inner, x) for x in captures.indexes]
    start += captures.indexes
    for row in results[held:]:
        if not row.type.static:
            raise Unknown("the shape of an output that it stacks is known only at run time")
        stack = _parameter(inner, len(start), TensorType(row.type.dtype, (-1, *row.type.shape)))
        following.append(inner.value("ConcatV2", [stack, inner.value("Unsqueeze", row, axes=[0])], 0))
        start.append(g.const(np.zeros((0, *row.type.shape), to_numpy(row.type.dtype))))
    test = _subgraph(g, "cond")
    number, is_on, most = (_parameter(test, index, x) for index, x in enumerate(types[:3]))
    graphs = [_finished(test, [test.value("LogicalAnd", test.value("Less", number, most), is_on)])]
    outputs = _add(g, "While", [start], [*graphs, _finished(inner, following)])
    return outputs[3 : 3 + held] + outputs[3 + held + len(captures.indexes) :]


def _numbers(x: TensorType) -> list[object]:
    return list(map(sizes.number_of, x.shape))


CONTROL_FLOW: dict[str, Callable[[Frame, OnnxNode], Sequence[Value | None]]] = {"If": _if, "Loop": _loop}
