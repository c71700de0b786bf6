"""Runs an FX graph with values of ours in place of tensors, one converter for each call."""

from __future__ import annotations

import functools
import operator
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ge_builder._source import Source
from ge_builder.error import GeError, UnsupportedError
from ge_builder.graph._torch import torch_array
from ge_builder.importers.pytorch import converters  # noqa: F401  fills the table
from ge_builder.importers.pytorch.aliasing import Tensor, Uncomputed
from ge_builder.importers.pytorch.complex import Complex, convert_complex
from ge_builder.importers.pytorch.decomposing import decomposition_of, on_fakes, record
from ge_builder.importers.pytorch.sharded import is_sharded, local
from ge_builder.importers.pytorch.symbols import SYMBOLIC
from ge_builder.importers.pytorch.table import (
    CONVERTERS,
    REGISTERED,
    Conversion,
    dtype_of,
    mapped,
    names_of,
    refuse_unless,
)
from ge_builder.ir import TensorType, Value

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_THE_MODEL = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")
_PLACEMENT = frozenset({"dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking", "requires_grad"})
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""Calls that only set a mode for a subgraph, with the position of that among their arguments."""
_NUMBERS = (*SYMBOLIC, int, float)
_DEEPEST = 16


class Interpreter:
    """`refusals` collects what can't be converted, each with its places; stand-ins keep the walk going."""

    def __init__(self, b: Conversion, fake_mode: Any, prefix: str, progress: Callable[[], object]) -> None:
        self.b, self._fake_mode, self._prefix, self._progress = b, fake_mode, prefix, progress
        self._caller = b.source
        self._depth = 0
        self.refusals: dict[tuple[str, str], list[str]] = {}

    def run(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """The module's results. Tensors, among these and the arguments, are `Tensor`s."""
        given, held = iter(arguments), dict[torch.fx.Node, Any]()
        for node in module.graph.nodes:
            if node.op == "placeholder":
                held[node] = next(given)
            elif node.op == "get_attr":
                held[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                return list(torch.fx.map_arg(node.args[0], held.__getitem__))
            else:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), held.__getitem__)
                held[node] = self._step(node, args, kwargs)
                self._progress()
        return []

    def _step(self, node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
        op, example = node.target, node.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        name = getattr(op, "__name__", str(op))
        if name in _REGIONS and not (name == "wrap_with_autocast" and args[2]):
            return self.run(args[_REGIONS[name]], args[_REGIONS[name] + 1 :])
        if name == "access_subclass_inner_tensor.default" and is_sharded(args[0].example):
            return _same_memory(args[0], example) if isinstance(example, torch.Tensor) else example
        if name == "flat_apply" and is_sharded(example):  # DTensor's constructor
            return _same_memory(next(x for x in args if isinstance(x, Tensor)), example)
        is_operator = isinstance(op, torch._ops.OperatorBase)
        if not is_operator and not _tensors_in(example):
            return example  # arithmetic on sizes, whose expression says it all
        self._locate(node)
        try:
            if not isinstance(op, torch._ops.OpOverload):
                raise UnsupportedError("autocast is on" if name in _REGIONS else "it has no converter")
            return self._apply(op, args, kwargs, example)
        except GeError as error:
            reason = str(error).partition("\n")[0]
            if not (self.refusals and "so far" in reason):
                place = f"{self.b.source} ({self.b.scope})" if self.b.scope else str(self.b.source)
                self.refusals.setdefault((str(op), reason), []).append(place)
            return mapped(example, self._stand_in)

    def _locate(self, node: torch.fx.Node) -> None:
        paths, classes = zip(("", ""), *node.meta.get("nn_module_stack", {}).values(), strict=True)
        self.b.source = _line_in(node.meta.get("stack_trace") or "", classes) or self._caller
        self.b.scope = f"{paths[-1]}.".removeprefix(self._prefix).removesuffix(".")

    def _stand_in(self, example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return example
        value = self.b.input(len(self.b.graph.nodes), _type_of(local(example)))
        value.type = value.declared
        self.b.note_sizes(value)
        self.b.symbols.bind_result(local(example), value)
        return Tensor(value, example)

    def _apply(self, op: Any, args: Any, kwargs: Any, example: Any) -> Any:
        """One call of an overload, which may write to its first argument or give views of it."""
        writes, views = _aliasing(op)
        if isinstance(example, _NUMBERS) and not _converter_of(op):
            return example
        if example is None and not op._schema.is_mutable and not _converter_of(op):
            return None  # an assertion
        if any(map(is_sharded, _tensors_in(example))):
            return self._decompose(op, op, args, kwargs)
        values = self._convert(op, args, kwargs, example) if writes is not None else NotImplemented
        if values is NotImplemented:
            return self._decompose(op, decomposition_of(op), args, kwargs)
        if isinstance(example, _NUMBERS):
            return example
        if writes:
            args[0].write(self.b, values[0])
            return args[0]
        is_list = isinstance(example, list | tuple)
        results = [
            Tensor(x, y) if x else Uncomputed(op)
            for x, y in zip(values, example if is_list else [example], strict=True)
        ]
        if views:
            shares = functools.cache(functools.partial(self._shares, op, args, kwargs))
            for k, result in enumerate(results):
                result.may_view(args[0], functools.partial(self._view_again, op, args, kwargs, example, k), shares)
        return results if is_list else results[0]

    def _convert(self, op: Any, args: Any, kwargs: Any, example: Any, *, keep_dtype: bool = False) -> Any:
        """The values that the operator's converter gives, in torch's dtypes."""
        b, converter = self.b, _converter_of(op)
        examples = [*_tensors_in(example), *(x.example for x in args[:2] if isinstance(x, Tensor))]
        if any(x is not None and x.is_complex() for x in examples):
            converter = functools.partial(convert_complex, op.overloadpacket.__name__.removesuffix("_"))
        if converter is None:
            return NotImplemented
        positional, named = mapped(_bound(op, args, kwargs), self._operand)
        b.example = example
        if (made := converter(b, *positional, **named)) is NotImplemented:
            return made
        values = list(made) if isinstance(made, list | tuple) else [made]
        if len(values) != len(b.examples):
            raise UnsupportedError(f"its converter gives {len(values)} results, and torch {len(b.examples)}")
        for k, (value, expected) in enumerate(zip(values, b.examples, strict=True)):
            if value is None:
                continue
            if isinstance(expected, torch.Tensor):
                _check_shape(value, expected)
                values[k] = value if keep_dtype else b.cast(value, dtype_of(expected.dtype))
            b.symbols.bind_result(expected, value)
        return values

    def _operand(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return self.b.symbols.of(x)
        return Complex(value) if (value := x.read()) and x.example.is_complex() else value

    def _view_again(self, op: Any, args: Any, kwargs: Any, example: Any, index: int, base: Value) -> Value:
        outer = self.b.example
        values: list[Value] = self._convert(
            op, [Tensor(base, args[0].example), *args[1:]], kwargs, example, keep_dtype=True
        )
        self.b.example = outer
        return values[index]

    def _shares(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Whether a call such as `reshape` or `to` gave a view, and not a copy."""
        if op._schema.is_mutable:
            return True
        examples = mapped((args, kwargs), lambda x: x.example if isinstance(x, Tensor) else x)
        result = _tensors_in(on_fakes(self._fake_mode, op, *examples))[0]
        return bool(result.untyped_storage()._cdata == args[0].example.untyped_storage()._cdata)

    def _decompose(self, op: Any, function: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        """Convert the calls that `function` makes in place of the operator."""
        if function is None or self._depth > _DEEPEST:
            raise UnsupportedError(f"it needs {op}, which has no converter" if self._depth else "it has no converter")
        held: dict[int, Tensor] = {}

        def fake(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            twin = on_fakes(self._fake_mode, x.example.detach, (), {})
            held[id(local(twin))] = _same_memory(x, local(twin))
            return twin

        def ours(x: Any) -> Any:
            if is_sharded(x):
                return _same_memory(ours(local(x)), x)
            if isinstance(x, torch.Tensor) and id(x) not in held:
                constant = getattr(x, "constant", x)
                refuse_unless(constant is not None, "torch's decomposition uses a tensor of unknown origin")
                held[id(x)] = Tensor(self.b.const(torch_array(constant)), x)
            return held[id(x)] if isinstance(x, torch.Tensor) else x

        fakes = mapped((args, kwargs), fake)
        calls, result = record(self._fake_mode, function, *fakes)
        self._depth += 1
        try:
            for call in calls:
                made = self._apply(call.op, mapped(call.args, ours), mapped(call.kwargs, ours), call.result)
                pairs = zip(_listed(call.result), _listed(made), strict=True)
                held.update((id(x), y) for x, y in pairs if isinstance(x, torch.Tensor))
        finally:
            self._depth -= 1
        return mapped(result, ours)


def _same_memory(x: Tensor, example: Any) -> Tensor:
    twin = Tensor(x.read(), example)
    twin.may_view(x, lambda value: value, lambda: True)
    return twin


def _converter_of(op: Any) -> Any:
    return next((table[name] for table in (REGISTERED, CONVERTERS) for name in names_of(op) if name in table), None)


@functools.cache
def _aliasing(op: Any) -> tuple[bool | None, bool]:
    """Whether the operator writes to its first argument, or None if to another; and whether it may give views of it."""
    schema = op._schema
    written = [k for k, x in enumerate(schema.arguments) if x.alias_info and x.alias_info.is_write]
    if written and torch.Tag.inplace_view not in op.tags:  # later calls read such a call's result
        return (True if written == [0] else None), False
    return False, bool(schema.arguments and schema.arguments[0].alias_info)


@functools.cache
def _parameters(op: Any) -> list[tuple[str, Any]]:
    return [(x.name, x.default_value) for x in op._schema.arguments if not x.kwarg_only]


def _bound(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    named = dict(kwargs)
    positional = [*args, *(named.pop(name, default) for name, default in _parameters(op)[len(args) :])]
    return positional, {name: x for name, x in named.items() if name not in _PLACEMENT}


def _listed(x: Any) -> Sequence[Any]:
    return x if isinstance(x, list | tuple) else [x]


def _tensors_in(x: Any) -> list[torch.Tensor]:
    return [y for y in _listed(x) if isinstance(y, torch.Tensor)]


def _type_of(example: torch.Tensor) -> TensorType:
    shape = [size if isinstance(size, int) else -1 for size in example.shape]
    return TensorType(dtype_of(example.dtype), (*shape, 2) if example.is_complex() else tuple(shape))


def _check_shape(value: Value, expected: torch.Tensor) -> None:
    if not (value.type.ranked and value.type.admits(TensorType(value.type.dtype, _type_of(expected).shape))):
        raise UnsupportedError(f"its converter gives {value.type}, and torch the shape {list(expected.shape)}")


@functools.lru_cache(maxsize=1024)
def _line_in(stack_trace: str, classes: tuple[Any, ...]) -> Source | None:
    """The innermost line of the model's own code: in a file that defines one of these modules, if any is."""
    frames = [Source(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    frames = [frame for frame in reversed(frames) if not frame.file.startswith(_NOT_THE_MODEL)]
    homes = {getattr(sys.modules.get(str(name).rpartition(".")[0]), "__file__", None) for name in classes}
    return next(iter([frame for frame in frames if frame.file in homes] or frames), None)
