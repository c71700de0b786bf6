"""Convert the nodes of a graph, a subgraph or a function one by one, and note each that is refused."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from ge_builder.error import FormatError, GeError
from ge_builder.formats.standard_onnx import structure
from ge_builder.formats.standard_onnx.control import CONTROL_FLOW, Captures
from ge_builder.formats.standard_onnx.converters import CONVERTERS
from ge_builder.formats.standard_onnx.editor import Names, OnnxEditor
from ge_builder.formats.standard_onnx.node import OnnxNode, Results
from ge_builder.formats.standard_onnx.problems import Problems, Refusal, Unknown, damaged, printable, quoted
from ge_builder.formats.standard_onnx.tensors import read_tensor, type_proto
from ge_builder.ir import UNKNOWN, Value

Values = Sequence[Value | None]
Attrs = Mapping[str, onnx.AttributeProto]
_BAD_OPERANDS = (GeError, ArithmeticError, LookupError, TypeError, ValueError)
"""What a converter may raise for operands or attributes that break ONNX's rules."""
_NODES_PER_DEFINITION = 200


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else printable(name)


@functools.lru_cache(maxsize=1024)
def _schema(op_type: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


class Conversion:
    """What all the frames of one model share."""

    def __init__(self, model: onnx.ModelProto, folder: str) -> None:
        self.folder, self.names, self.problems = folder, Names(), Problems()
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.nodes_left = structure.inlined_size(model.graph, self.functions) * _NODES_PER_DEFINITION + 10_000


@dataclass
class Frame:
    """The tensors of one graph or one call of a function, by name. None stands for one that was refused."""

    conversion: Conversion
    g: OnnxEditor
    opsets: Mapping[str, int]
    values: dict[str, Value | None] = field(default_factory=dict)
    attrs: Attrs = field(default_factory=dict)
    """Those of the function's call, which its nodes refer to."""
    outer: Frame | None = None
    captures: Captures | None = None
    absent: frozenset[str] = frozenset()
    """The function's inputs that its call leaves out."""
    caller: tuple[str, str] | None = None
    """Inside ONNX's definition of an operator: that operator and its node's name, which take the blame."""
    depth: int = 0

    def inner(self, g: OnnxEditor | None = None, captures: Captures | None = None) -> Frame:
        """The frame of a subgraph, which sees this one's tensors. With no builder of its own it is inlined."""
        return replace(self, g=g or self.g, values={}, outer=self, captures=captures, depth=self.depth + 1)

    def find(self, name: str) -> Value | None:
        if name not in self.values:
            if self.outer is None:
                raise damaged(f"it reads the tensor {quoted(name)}, which nothing gives")
            found = self.outer.find(name)
            self.values[name] = self.captures.bring(self.g, found) if found and self.captures else found
        return self.values[name]

    def run_graph(self, graph: onnx.GraphProto) -> list[Value | None]:
        for sparse in graph.sparse_initializer:
            self.conversion.problems.add(f"initializer {quoted(sparse.values.name)}", "it is sparse")
            self.values[sparse.values.name] = None
        for tensor in graph.initializer:
            given = printable(tensor.name) or "weight"
            name = self.conversion.names.claim(given)
            try:
                data = read_tensor(tensor, self.conversion.folder, name if name == given else "")
                self.values[tensor.name] = self.g.weight(name, data)
            except Refusal as refusal:
                self.conversion.problems.add(f"initializer {quoted(tensor.name)}", str(refusal))
                self.values[tensor.name] = None
        return self._run(graph.node, [y.name for y in graph.output])

    def _run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Value | None]:
        if self.depth > structure.MOST_DEPTH:
            raise FormatError(structure.TOO_DEEP)
        scope = self.g.scope
        for node in structure.needed(nodes, outputs):
            self.conversion.nodes_left -= 1
            if self.conversion.nodes_left < 0:
                raise FormatError("its functions and loops nest into too many nodes")
            own = "" if self.caller else structure.scope_of(node)
            self.g.scope = own if not scope or f"{own}.".startswith(f"{scope}.") else f"{scope}.{own}".rstrip(".")
            self._convert(node)
        self.g.scope = scope
        return [self.find(name) for name in outputs]

    def _convert(self, node: onnx.NodeProto) -> None:
        op_type = ".".join(filter(None, (_domain(node.domain), printable(node.op_type))))
        name = printable(node.name) or printable(next(filter(None, node.output)))
        given = [x if x not in self.absent else "" for x in node.input]
        inputs = [self.find(x) if x else None for x in given]
        # After a refusal the walk goes on with stand-ins, to find the other refusals.
        is_blind = any(x and value is None for x, value in zip(given, inputs, strict=True))
        if is_blind:
            inputs = [
                value or (self.g.input(0, UNKNOWN) if x else None) for x, value in zip(given, inputs, strict=True)
            ]
        first = len(self.g.added)
        results: Values = ()
        try:
            results = self._results(node, inputs, (op_type, name))
        except FormatError:
            raise
        except (Refusal, *_BAD_OPERANDS) as error:
            if type(error) is Refusal or all(x is None or x.type.typed for x in inputs):
                self._refuse(op_type, name, error)
        if results and results[0] and not self.caller:
            made = results[0].node
            if not made.is_start and made in self.g.added[first:]:
                self.g.rename(made, self.conversion.names.claim(name))
        for index, output in enumerate(node.output):
            self.values[output] = results[index] if index < len(results) and not is_blind else None

    def _refuse(self, op_type: str, name: str, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, Refusal | GeError):
            reason = f"its operands or attributes break ONNX's rules ({type(error).__name__}: {error})"
        if self.caller:
            reason, (op_type, name) = f"in its definition, {op_type}: {reason}", self.caller
        self.conversion.problems.add(op_type, reason, name)

    def _results(self, node: onnx.NodeProto, inputs: Values, label: tuple[str, str]) -> Values:
        attrs = {
            attr.name: self.attrs[attr.ref_attr_name] if attr.ref_attr_name else attr
            for attr in node.attribute
            if not attr.ref_attr_name or attr.ref_attr_name in self.attrs
        }
        if not self.caller and (function := self.conversion.functions.get(structure.callee(node))):
            return self._inline(function, node, inputs, attrs, None)
        domain = _domain(node.domain)
        if (schema := _schema(printable(node.op_type), self.opsets.get(domain, 0), domain)) is None:
            raise Refusal("it is no operator of the model's opset" if not domain else "it has no converter")
        call = OnnxNode(schema, inputs, attrs, list(node.output), self.conversion.folder)
        results: Results = None
        if not domain and schema.name in CONTROL_FLOW:
            return CONTROL_FLOW[schema.name](self, call)
        if not domain and schema.name in CONVERTERS:
            results = CONVERTERS[schema.name](self.g, call)
        if results is None:
            function = _definition(schema, self.opsets[domain], node, inputs, attrs)
            defaults = {key: x.default_value for key, x in schema.attributes.items() if x.default_value.type}
            return self._inline(function, node, inputs, defaults | attrs, self.caller or label)
        call.require_all_asked()
        found = [results] if isinstance(results, Value) else results
        for index in range(len(node.output)):
            if call.wants(index) and (index >= len(found) or found[index] is None):
                raise Refusal(f"its output {index} is not converted")
        return found

    def _inline(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Values,
        attrs: Attrs,
        caller: tuple[str, str] | None,
    ) -> Values:
        if len(inputs) > len(function.input) or any(node.output[len(function.output) :]):
            raise Refusal("it has more inputs or outputs than its function")
        given = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        frame = Frame(
            self.conversion,
            self.g,
            {**self.opsets, **opsets_of(function)},
            {name: x if x.type.typed else None for name, x in given.items()},
            {**{attr.name: attr for attr in function.attribute_proto}, **attrs},
            absent=frozenset(function.input) - given.keys(),
            caller=caller,
            depth=self.depth + 1,
        )
        wanted = [name for name, output in zip(function.output, node.output, strict=False) if output]
        results = iter(frame._run(function.node, wanted))
        return [next(results) if output else None for output in node.output]


def _definition(
    schema: onnx.defs.OpSchema, opset: int, node: onnx.NodeProto, inputs: Values, attrs: Attrs
) -> onnx.FunctionProto:
    """The function that ONNX defines an operator by, for these operands."""
    is_fixed = schema.has_function  # type: ignore[attr-defined]
    versions = getattr(schema, "function_opset_versions" if is_fixed else "context_dependent_function_opset_versions")
    if not versions:
        raise Refusal("it has no converter" if schema.name not in CONVERTERS else "this form of it is not converted")
    version = max((number for number in versions if number <= opset), default=min(versions))
    if is_fixed:
        content = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    elif any(x is not None and not x.type.typed for x in inputs):
        raise Unknown("the dtype of an operand is known only at run time")
    else:
        names = [f"x{k}" if x else "" for k, x in enumerate(inputs)]
        resolved = onnx.NodeProto(op_type=schema.name, domain=schema.domain, input=names, output=node.output)
        for name, attr in attrs.items():
            resolved.attribute.append(attr)
            resolved.attribute[-1].name = name
        types = [(type_proto(x.type) if x else onnx.TypeProto()).SerializeToString() for x in inputs]
        define = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        try:
            content = define(version, resolved.SerializeToString(), types)
        except Exception as error:  # its C++ raises errors of many classes
            raise Refusal(f"ONNX gives no definition of it for these operands: {error}") from None
    function = onnx.FunctionProto.FromString(content)
    if not function.output:
        raise Refusal("ONNX gives no definition of it for these operands")
    return function
