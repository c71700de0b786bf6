"""An exported program as a graph: its inputs, weights, state and outputs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind

from ge_builder._source import user_source, warn
from ge_builder.error import PortabilityWarning, UnsupportedError
from ge_builder.graph._torch import torch_array
from ge_builder.graph._weight import Weight
from ge_builder.graph.graph import Graph
from ge_builder.importers.pytorch.aliasing import Tensor
from ge_builder.importers.pytorch.interpreter import Interpreter
from ge_builder.importers.pytorch.sharded import is_sharded, local, local_weight
from ge_builder.importers.pytorch.table import Conversion, dtype_of, refuse_unless
from ge_builder.ir import TensorType, Value
from ge_builder.ops.editing.builder import INT64, literal
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.inference.vet import warn_if_unportable
from ge_builder.ops.raising import raise_operators
from ge_builder.ops.registry import op_for

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)
_LARGEST_LITERAL = 64
"""A tensor of this many elements that is neither a parameter nor a buffer is taken for numbers, not for a weight."""


class ProgramImport:
    """Converts an exported program. A subclass may supply other inputs and weights."""

    prefix = ""
    """The path of the model in a module that only wraps it. Names and scopes leave it out."""

    def __init__(self, program: torch.export.ExportedProgram, progress: Callable[[], object] = lambda: None) -> None:
        self.program, self._progress = program, progress
        placeholders = program.graph.find_nodes(op="placeholder")
        self.examples = {node.name: node.meta.get("val") for node in placeholders}
        self.fake_mode: Any = detect_fake_mode(list(map(local, self.examples.values()))) or FakeTensorMode()
        self._written: set[str] = set()

    def graph(self, name: str) -> Graph:
        known = set(self._written)
        b = self._converted(name)
        if self._written != known:  # they were taken for constants
            b = self._converted(name)
        b.remove_dead()
        raise_operators(b)
        unused = [node for node in b.graph.nodes if node.is_variable and not b.uses(node.outputs[0])]
        for node in unused:
            b.remove(node)
        for index, node in enumerate(node for node in b.graph.nodes if node.is_variable):
            node.attrs["index"] = index
        b.graph.inferred = False
        _vet(b)
        return Graph._view(b.graph)

    def _converted(self, name: str) -> Conversion:
        b, signature = self.conversion(name), self.program.graph_signature
        b.source = caller = user_source()
        given = self.inputs(b, [x.arg.name for x in signature.input_specs if x.kind is InputKind.USER_INPUT])
        names = {spec.arg.name: spec.arg.name for spec in signature.input_specs} | self._weights(b, given)
        state = {names[key]: x for key, x in given.items() if isinstance(x, Tensor)}
        holders = {name: x.read() for name, x in state.items()}
        for name in sorted(self._written):
            state[name].write(b, b.call("TensorMove", holders[name]))
        first = {name: x.read() for name, x in state.items()}

        interpreter = Interpreter(b, self.fake_mode, self.prefix, self._progress)
        results = interpreter.run(self.program.graph_module, [given[key] for key in self.examples])
        if interpreter.refusals:
            raise UnsupportedError(_refusal(name=b.graph.name, refusals=interpreter.refusals))
        b.source, b.scope, outputs = caller, "", []
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind in _MUTATIONS:
                state[str(spec.target).removeprefix(self.prefix)].write(b, result.read())
            elif spec.kind is OutputKind.USER_OUTPUT and result is not None:
                outputs.append(_output(b, result))
        b.set_outputs(outputs)
        for name, x in state.items():
            if x.read() is not first[name]:
                if name in self._written:
                    b.assign(holders[name], x.read(), first[name].node)
                self._written.add(name)
        for write in b.writes:
            b.run_after(b.graph.nodes[-1], write)
        return b

    def conversion(self, name: str) -> Conversion:
        return Conversion(name)

    def inputs(self, b: Conversion, names: list[str]) -> dict[str, Any]:
        """Add the graph's inputs, and give what each of the program's stands for."""
        given = {name: self.examples[name] for name in names}
        varying = [name for name in names if isinstance(given[name], torch.Tensor | torch.SymInt)]
        size_names = _size_names(self.fake_mode.shape_env)
        for index, name in enumerate(varying):
            example = local(given[name])
            if isinstance(example, torch.SymInt):
                value = self.input(b, index, name, TensorType(INT64, ()))
            else:
                refuse_unless(not example.is_complex(), f"the input {name} is complex; pass its view_as_real")
                shape = [_plain(size) for size in example.shape]
                labels = [_label(size, size_names) for size in example.shape]
                value = self.input(b, index, name, TensorType(dtype_of(example.dtype), tuple(shape)), labels)
                given[name] = Tensor(value, given[name])
            b.symbols.bind_result(example, value)
        return given

    def input(self, b: Conversion, index: int, name: str, x: TensorType, size_names: Collection[str] = ()) -> Value:
        value = b.input(index, x, name, "RefData" if name in self._written else "Data")
        value.declare().set_shape(x.shape, list(size_names))
        value.type = value.declared
        b.note_sizes(value)
        return value

    def _weights(self, b: Conversion, given: dict[str, Any]) -> dict[str, str]:
        """Add parameters, buffers and constants to `given`, and give the name of each. Tied ones share the first."""
        program, names, seen = self.program, dict[str, str](), dict[Any, str]()
        for spec in program.graph_signature.input_specs:
            key, target = spec.arg.name, str(spec.target)
            if spec.kind in (InputKind.USER_INPUT, InputKind.TOKEN):
                given.setdefault(key, None)
                continue
            tensor = program.state_dict.get(target, program.constants.get(target))
            if not isinstance(tensor, torch.Tensor):
                raise UnsupportedError(f'"{target}" is a {type(tensor).__name__}, and a graph holds only tensors')
            name = target.removeprefix(self.prefix)
            if (twin := seen.setdefault(_identity(local(tensor)), key)) != key:
                given[key], names[key] = given[twin], names[twin]
                continue
            b.scope = name.rpartition(".")[0]
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            is_literal = (
                spec.kind is InputKind.CONSTANT_TENSOR and tensor.numel() <= _LARGEST_LITERAL and not tensor.is_meta
            )
            if name in self._written:
                value = b.variable(name, self.weight(name, tensor, share=False)._data())
            elif is_literal:
                value = b.const(torch_array(tensor).copy())
            else:
                value = self.hold(b, name, self.weight(name, tensor), target in program.state_dict)
            given[key], names[key] = Tensor(value, self.examples[key]), name
        b.scope = ""
        return names

    def weight(self, name: str, tensor: torch.Tensor, *, share: bool = True) -> Weight:
        if is_sharded(tensor):
            return local_weight(name, tensor, share)
        return Weight.of(tensor, None if self._is_sharded_by_hand else name, share=share)

    @functools.cached_property
    def _is_sharded_by_hand(self) -> bool:
        """Weights of one name count as one weight, which is wrong where each rank holds its own part under that."""
        communicates = any("c10d" in getattr(node.target, "namespace", "") for node in self.program.graph.nodes)
        return communicates and not any(map(is_sharded, self.program.state_dict.values()))

    def hold(self, b: Conversion, name: str, weight: Weight, is_stored: bool) -> Value:
        """The node for a weight that nothing writes to. `is_stored` says whether the state dict has it."""
        value = b.const(weight._data())
        b.rename(value.node, name)
        return value


def _identity(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _plain(size: Any) -> int:
    return int(size) if isinstance(size, int) or size.node.expr.is_number else -1


def _size_names(shape_env: Any) -> dict[Any, str]:
    """The names that the user's `Dim`s gave to symbols."""
    if shape_env is None:
        return {}
    chosen = shape_env.source_name_to_debug_name
    pairs = ((symbol, source.name) for symbol, sources in shape_env.var_to_sources.items() for source in sources)
    return {symbol: chosen[name] for symbol, name in pairs if chosen.get(name, "").isidentifier()}


def _label(size: Any, names: dict[Any, str]) -> str:
    return "" if _plain(size) >= 0 or not size.node.expr.is_Symbol else names.get(size.node.expr, str(size.node.expr))


def _output(b: Conversion, result: Any) -> Value:
    if isinstance(result, Tensor):
        value = result.read()
        refuse_unless(not result.example.is_complex(), "an output is complex; return its view_as_real")
    elif isinstance(result, torch.SymInt):
        value = b.scalar(b.symbols.of(result))
    else:
        value = x if isinstance(x := b.symbols.of(result), Value) else b.const(x)
    return b.node("Identity", value).outputs[0] if value.node.is_start and literal(value) is None else value


def _refusal(name: str, refusals: dict[tuple[str, str], list[str]]) -> str:
    lines = [f"{name} can't be converted:"]
    for (op, reason), places in refusals.items():
        first_of_line = list({place.partition(" (")[0]: place for place in reversed(places)}.values())[::-1]
        lines.append(f"  {op} at {', '.join(first_of_line)}: {reason}")
    return "\n".join([*lines, "Give an operator a converter with ge_builder.register_converter, or avoid it."])


def _vet(b: Conversion) -> None:
    """Give one `PortabilityWarning` for each thing that a board may refuse, however many layers repeat it."""
    seen = set()
    for node in b.graph.nodes:
        if node.inputs and (op := op_for(node)).has_function:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                warn_if_unportable(op, input_types(node))
            for message in (str(warning.message) for warning in caught):
                if message not in seen:
                    seen.add(message)
                    warn(message, PortabilityWarning, node.source if node.source and node.source.file else None)
