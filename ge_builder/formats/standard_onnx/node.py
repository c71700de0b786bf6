"""One ONNX node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx

from ge_builder.formats.standard_onnx.editor import INT64, OnnxEditor
from ge_builder.formats.standard_onnx.problems import Refusal, printable
from ge_builder.formats.standard_onnx.tensors import read_tensor
from ge_builder.ir import Value

Results: TypeAlias = Value | Sequence[Value | None] | None
Converter: TypeAlias = Callable[[OnnxEditor, "OnnxNode"], Results]
"""Gives the node's outputs, or None to have the function that ONNX defines for it inlined."""

CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


class OnnxNode:
    """A node's operands and attributes. One that the converter never asks for must have its default."""

    def __init__(
        self,
        schema: onnx.defs.OpSchema,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, onnx.AttributeProto],
        outputs: Sequence[str],
        folder: str,
    ) -> None:
        self.op_type, self.version, self.outputs = schema.name, schema.since_version, outputs
        self._declared, self._inputs, self._attrs, self._folder = schema.attributes, inputs, attrs, folder
        self._asked: set[str] = set()
        if not (schema.min_input <= len(inputs) <= schema.max_input and len(outputs) <= schema.max_output):
            raise Refusal(f"ONNX does not define it with {len(inputs)} inputs and {len(outputs)} outputs")
        for name, attr in attrs.items():
            declared: Any = self._declared.get(name)
            if declared is None or attr.type != int(declared.type):
                raise Refusal(f"ONNX defines no attribute {printable(name)} of that type for it")
        if missing := [name for name, attr in self._declared.items() if attr.required and name not in attrs]:
            raise Refusal(f"it lacks the attribute {missing[0]}")

    def __getitem__(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise Refusal(f"it lacks input {index}")
        return value

    def optional(self, index: int) -> Value | None:
        return self._inputs[index] if index < len(self._inputs) else None

    @property
    def inputs(self) -> list[Value]:
        return [self[index] for index in range(len(self._inputs))]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def attr(self, name: str, default: Any = None) -> Any:
        """The attribute's value, or else ONNX's default, or else `default`."""
        self._asked.add(name)
        attr = self._attrs.get(name, self._declared[name].default_value if name in self._declared else None)
        if attr is None or not attr.type:
            return default
        value = onnx.helper.get_attribute_value(attr)
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self._folder)
        return printable(value) if isinstance(value, bytes) else value

    def choice(self, name: str, among: Mapping[Any, Any], default: Any = None) -> Any:
        if (value := self.attr(name, default)) not in among:
            raise Refusal(f"{name}={value!r} is not converted")
        return among[value]

    def ignore(self, *names: str) -> None:
        """Pass over attributes that can't change this call's result."""
        self._asked.update(names)

    def listed(self, g: OnnxEditor, index: int, name: str) -> Value | None:
        """Integers that are an input, and were an attribute in older opsets."""
        given = self.attr(name)
        return self.optional(index) if given is None else g.const(given, INT64)

    def require_all_asked(self) -> None:
        for name in sorted(self._attrs.keys() - self._asked):
            default, value = self._declared[name].default_value, onnx.helper.get_attribute_value(self._attrs[name])
            if not default.type or value != onnx.helper.get_attribute_value(default):
                shown = f"={self.attr(name)!r}" if isinstance(value, int | float | bytes | list) else ""
                raise Refusal(f"the attribute {name}{shown} is not converted")
