"""Write a graph as a standard ONNX model, made of the same lowerings that run it here."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ge_builder._source import warn
from ge_builder._text import first_few
from ge_builder.analysis.state import State, passed_operands
from ge_builder.compiler.export_files import runtime_complaint, write_model
from ge_builder.compiler.passes.fold_constants import fold_constants
from ge_builder.compiler.passes.prune import prune
from ge_builder.error import GeError, GeWarning, UnsupportedError
from ge_builder.formats.constants import constant_array
from ge_builder.ir import Array, DataType, Graph, Node, TensorData, TensorType, Value
from ge_builder.ir.dtypes import dtype_name, to_numpy
from ge_builder.ir.graph import input_index
from ge_builder.ops.base import Op
from ge_builder.ops.compute.evaluate import evaluate
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.declare import INDEX
from ge_builder.ops.inference.infer import infer_graph, input_types
from ge_builder.ops.inference.vet import require_runnable
from ge_builder.ops.lowering.emitter import ONNX_DTYPES, Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.nodes import Lowering
from ge_builder.ops.registry import op_for, operators

if TYPE_CHECKING:
    from onnx import GraphProto, ValueInfoProto

_MOST_NAMED = 5
_ONLY_MOVING = {"graph", "shape", "creation", "kv_cache"}


def export_onnx(source: Graph, path: str | os.PathLike[str]) -> None:
    """Write the graph as ONNX, with its inputs' names. A node that ONNX lacks is refused before anything is written."""
    _refuse_collectives(source)
    if source.cannot_run:
        raise GeError(f'graph "{source.name}" can be viewed and checked, but not exported: {source.cannot_run}')
    graph = source.copy()
    graph.loose_subgraphs = []
    members = [graph, *graph.subgraphs()]
    graph.declare_results()
    if source.stored is not None:
        _declare_scalars(graph)
    variables = _initial_values(graph)
    infer_graph(graph, variables={name: data.type.bare() for name, data in variables.items()})
    for member in members:
        fold_constants(member)
    state = State(graph)
    for member in members:
        prune(member, state)
    for node, buffers in state.writes.items():
        if not node.subgraphs:
            raise _refusal(node, f"it writes to {min(buffers)}, and ONNX has no state")
    exporter = _Exporter(graph, variables)
    model = exporter.main_graph().model()
    if complaint := runtime_complaint(model, exporter.weights):
        named = [node for node in graph.all_nodes() if f"{node.name}/{exporter.prefix}" in complaint]
        if not named:
            raise UnsupportedError(f'ONNX Runtime refuses the ONNX form of graph "{graph.name}": {complaint}')
        node = max(named, key=lambda node: len(node.name))
        raise _refusal(
            node, f"ONNX Runtime has no kernel for it on {', '.join(map(str, filter(None, input_types(node))))}"
        )
    write_model(model, exporter.weights, Path(path))


def _refusal(node: Node, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{node.label} ({node.op_type}) has no form in standard ONNX: {reason}")


def _refuse_collectives(graph: Graph) -> None:
    types = {name for name, op in operators().items() if "collective" in op.family}
    if labels := [node.label for node in graph.all_nodes() if node.op_type in types]:
        named = first_few(labels, _MOST_NAMED, counted=True)
        raise UnsupportedError(
            f'standard ONNX has no collectives, and graph "{graph.name}" has {named}; '
            "export the graph that one rank would run alone"
        )


def _declare_scalars(graph: Graph) -> None:
    """Declare shapeless inputs as scalars if any input has a dtype, since GE's files write the two alike."""
    inputs = [node.outputs[0] for node in graph.inputs]
    if any(value.declared.typed for value in inputs):
        for value in (value for value in inputs if not value.declared.ranked):
            desc = value.declare()
            desc.shape, desc.dtype = (), desc.dtype if value.declared.typed else DataType.DT_FLOAT
            warn(f'input "{value.node.name}" has no shape in the file, and is exported as a scalar', GeWarning)


def _initial_values(graph: Graph) -> dict[str, TensorData]:
    nodes = (node for node in graph.all_nodes() if node.is_variable)
    return {
        node.name: data for node in nodes if isinstance(data := node.attrs.get("value"), TensorData) and data.present
    }


def _require_dtype(value: Value) -> int:
    if value.type.dtype not in ONNX_DTYPES:
        known = f"ONNX Runtime does not compute {dtype_name(value.type.dtype)}"
        raise _refusal(value.node, known if value.type.typed else "its dtype is not declared")
    return ONNX_DTYPES[value.type.dtype]


def _describe(entry: ValueInfoProto, value: Value) -> None:
    """Give a model's input or output its type, with a symbol for each size of -1."""
    tensor = entry.type.tensor_type
    tensor.elem_type = _require_dtype(value)
    if not value.type.ranked:
        raise _refusal(
            value.node, "a model's inputs and outputs need a known rank; declare shapes, with -1 for any size"
        )
    tensor.shape.SetInParent()
    for axis, size in enumerate(value.type.shape):
        if size < 0:
            tensor.shape.dim.add(dim_param=f"{entry.name}_{axis}")
        else:
            tensor.shape.dim.add(dim_value=size)


class _Exporter:
    def __init__(self, graph: Graph, variables: dict[str, TensorData]) -> None:
        self.weights: dict[str, Array] = {}
        """The main graph's initializers, which subgraphs see too. They are not copied until they are written."""
        self._graph, self._variables = graph, variables
        self._weight_names: dict[Node | str, str] = {}
        self._taken: set[str] = set()
        self._emitters = 0
        self.prefix = "_"
        while any(node.name.startswith(self.prefix) for node in graph.all_nodes()):
            self.prefix += "_"

    def main_graph(self) -> Emitter:
        graph, onnx = self._graph, self._emitter()
        onnx.graph.name = graph.name or "graph"
        fed = {}
        for node in graph.inputs:
            entry = onnx.graph.input.add(name=self._claim(node.name))
            _describe(entry, node.outputs[0])
            fed[node] = Operand(onnx, entry.name, node.outputs[0].type.dtype)
        if not graph.outputs:
            raise UnsupportedError(f'graph "{graph.name}" has no output, and an ONNX model needs one')
        for value, result in zip(graph.outputs, self._lower(onnx, graph, fed.__getitem__), strict=True):
            name = self._claim(value.name if len(value.node.outputs) > 1 else value.node.name)
            onnx.graph.node.add(op_type="Identity", input=[result.name], output=[name])
            _describe(onnx.graph.output.add(name=name), value)
        used = onnx.drop_unused()
        self.weights = {name: array for name, array in self.weights.items() if name in used}
        return onnx

    def _emitter(self) -> Emitter:
        self._emitters += 1
        return Emitter(exporting=True, prefix=f"{self.prefix}{self._emitters}")

    def _claim(self, wanted: str) -> str:
        name, count = wanted or "unnamed", 0
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name

    def _lower(self, onnx: Emitter, graph: Graph, fed: Callable[[Node], Operand]) -> list[Operand]:
        """Emit the nodes of `graph` in place, and return its outputs."""

        def bring_in(value: Value) -> Operand:
            return fed(value.node) if value.node.is_input else self._weight(onnx, value)

        lowering = Lowering(onnx, bring_in)
        for node in graph.ordered():
            op = op_for(node)
            if isinstance(op, Foreign):
                raise _refusal(node, "only a built-in operator can be exported")
            require_runnable(op, input_types(node))
            first = len(onnx.graph.node)
            if node.subgraphs:
                for value, result in zip(node.outputs, self._control_flow(lowering, node), strict=True):
                    lowering.define(value, result)
            elif not node.is_structural:
                try:
                    _add(lowering, op)
                except NoOnnxForm as reason:
                    raise _refusal(node, str(reason)) from None
            for emitted in onnx.graph.node[first:]:
                emitted.name = emitted.name or f"{node.name}/{emitted.output[0]}"
        return [lowering.stored(value) for value in graph.outputs]

    def _weight(self, onnx: Emitter, value: Value) -> Operand:
        node = value.node
        key = node.name if node.is_variable else node
        if key not in self._weight_names:
            if not node.is_variable:
                array = constant_array(node, self._graph.folder)
            elif node.name not in self._variables or (initial := self._variables[node.name].read()) is None:
                raise _refusal(node, "it has no initial value, and ONNX has no session to hold one; give it value=")
            else:
                array = initial
            _require_dtype(value)
            if array.size <= 64:  # ONNX's shape inference sees only the constants of the graph that it is in
                return onnx.constant(array)
            self._weight_names[key] = self._claim(node.name)
            self.weights[self._weight_names[key]] = array
        return Operand(onnx, self._weight_names[key], value.type.dtype)

    def _call(self, onnx: Emitter, graph: Graph, passed: Sequence[Operand]) -> list[Operand]:
        return self._lower(onnx, graph, lambda node: passed[input_index(node)])

    def _control_flow(self, lowering: Lowering, node: Node) -> list[Operand]:
        onnx, passed = lowering.onnx, [lowering.stored(value) for value in passed_operands(node)]
        for value in node.outputs:
            _require_dtype(value)
        if node.op_type == "PartitionedCall":
            return self._call(onnx, node.subgraphs[0], passed)
        if node.is_loop:
            return self._loop(onnx, node, passed)
        selector = node.inputs[0]
        assert selector is not None
        if node.is_if:
            index = onnx.cast(onnx.Not(_truth(onnx, lowering.stored(selector), selector.type, node)), DataType.DT_INT64)
        else:
            given = onnx.Reshape(onnx.cast(lowering.stored(selector), DataType.DT_INT64), [], allowzero=1)
            index = onnx.Where(onnx.Less(given, 0), len(node.subgraphs), given)
        return self._branch(onnx, node, index, range(len(node.subgraphs)), passed)

    def _branch(
        self, onnx: Emitter, node: Node, index: Operand, among: range, passed: Sequence[Operand]
    ) -> list[Operand]:
        """Emit a Case as a balanced tree of Ifs, since protobuf can't read a chain that is more than about 30 deep."""
        if len(among) == 1:
            return self._call(onnx, node.subgraphs[among[0]], passed)
        middle, halves = len(among) // 2, []
        for half in (among[:middle], among[middle:]):
            inner = self._emitter()
            halves.append(_closed(inner, node, self._branch(inner, node, index, half, passed)))
        dtypes = [value.type.dtype for value in node.outputs]
        return onnx.multi("If", dtypes, onnx.Less(index, among[middle]), then_branch=halves[0], else_branch=halves[1])

    def _loop(self, onnx: Emitter, node: Node, passed: Sequence[Operand]) -> list[Operand]:
        cond, body = node.subgraphs

        def test(within: Emitter, values: Sequence[Operand]) -> Operand:
            return _truth(within, self._call(within, cond, values)[0], cond.outputs[0].type, node)

        inner, dtypes = self._emitter(), [x.dtype for x in passed]
        inputs = [Operand(inner, inner.fresh_name(), dtype) for dtype in (DataType.DT_INT64, DataType.DT_BOOL, *dtypes)]
        for position, x in enumerate(inputs):
            tensor = inner.graph.input.add(name=x.name).type.tensor_type
            tensor.elem_type = ONNX_DTYPES[x.dtype]
            if position < 2:  # the pass's number and the condition, both scalars
                tensor.shape.SetInParent()
        results = self._call(inner, body, inputs[2:])
        once = _closed(inner, node, [test(inner, results), *results])
        return onnx.multi("Loop", dtypes, None, test(onnx, passed), *passed, body=once)


def _add(lowering: Lowering, op: Op) -> None:
    """Emit a call on empty tensors as constants if possible, since several ONNX Runtime kernels get those wrong."""
    node = op.node
    types, results = input_types(node), [value.type for value in node.outputs]
    empty = [x for x in types if x is not None and not x.size and (x.value is None or x.dtype not in INDEX)]
    if not all(x.dtype in ONNX_DTYPES for x in results) or not (empty or any(not x.size for x in results)):
        return lowering.add(op)
    if all(x.static and not x.size for x in results):
        arrays = [_elements(x) for x in results]
    elif all(x is None or x.value is not None or (x.static and not x.size) for x in types):
        arrays = evaluate(op, [None if x is None else _elements(x) for x in types])
    elif op.family in _ONLY_MOVING or (op.has_unused_outputs and not empty):
        return lowering.add(op)
    else:
        raise NoOnnxForm("ONNX Runtime may be wrong on its empty tensors")
    for value, array in zip(node.outputs, arrays, strict=True):
        lowering.define(value, lowering.onnx.constant(array))
    return None


def _elements(x: TensorType) -> Array:
    return np.empty(x.shape, to_numpy(x.dtype)) if x.value is None else x.value.copy()


def _truth(onnx: Emitter, condition: Operand, x: TensorType, node: Node) -> Operand:
    if not x.ranked:
        raise _refusal(node, "the rank of its condition is known only at run time")
    # ONNX Runtime's Size takes no half-precision tensor.
    number = onnx.ReduceProd(onnx.Shape(condition), keepdims=0) if x.rank else condition
    return onnx.cast(number, DataType.DT_BOOL)


def _closed(inner: Emitter, node: Node, results: Sequence[Operand]) -> GraphProto:
    """The subgraph that gives `results`. Each of its outputs must be made inside it."""
    inner.graph.name = node.name + inner.fresh_name()
    for result in results:
        inner.graph.output.add(name=inner.Identity(result).name).type.tensor_type.elem_type = ONNX_DTYPES[result.dtype]
    inner.drop_unused()
    return inner.graph
