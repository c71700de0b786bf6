"""Operators that have only a prototype here, and the NumPy functions that users give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder.error import DTypeError, GeError, OperatorError, ShapeError
from ge_builder.ir import Array, Node, Proto, TensorData, TensorType, Value
from ge_builder.ir.dtypes import from_numpy
from ge_builder.ops.base import DECLARED, Op

user_kernels: dict[str, Callable[..., Any]] = {}
prototype_sources: dict[str, Callable[[str], Proto | None]] = {}
"""For each generated package that was imported, a look-up of its prototypes by name."""


class Foreign(Op):
    """An operator with no shape rule: its outputs have the types that were declared for them, if any.

    An output with the name of an input is that input, written in place. Its `aliases` and `operands` go by slot.
    """

    any_rank = any_dtype = True

    def __init__(self, node: Node) -> None:
        self.node = node
        self.function = user_kernels.get(node.op_type)
        self.__dict__.update(proto=node.proto, aliases=_aliases(node))

    def operands(self, slots: Sequence[Any]) -> Sequence[Any]:
        return slots

    def infer(self, *operands: TensorType) -> list[TensorType]:
        types = [value.declared for value in self.node.outputs]
        for output, slot in self.aliases.items():
            types[output] = operands[slot].filled_from(types[output])
        return types

    @property
    def has_effect(self) -> bool:
        return not self.node.outputs

    def run(self, arrays: Sequence[Any]) -> list[Array]:
        """Call the user's function, and hold its results against the declared types."""
        assert self.function is not None
        written = self.aliases.values()
        views = [x if x is None or slot in written else _read_only(x) for slot, x in enumerate(arrays)]
        inputs = [list(x) if isinstance(x, tuple) else x for x in self.node.by_input_port(views)]
        try:
            results = [np.array(result) for result in _flatten(self.function(*inputs, **self._attrs()))]
        except GeError:
            raise
        except Exception as error:
            raise OperatorError(f"its registered kernel raised {type(error).__name__}: {error}") from error
        if len(results) != len(self.node.outputs):
            raise OperatorError(f"its registered kernel returned {len(results)} arrays, not {len(self.node.outputs)}")
        for value, result in zip(self.node.outputs, results, strict=True):
            _check_result(value, result, arrays[self.aliases[value.index]] if value.index in self.aliases else None)
        for output, slot in self.aliases.items():
            arrays[slot][...] = results[output]
            results[output] = arrays[slot]
        return results

    def _attrs(self) -> dict[str, Any]:
        node, declared = self.node, list(self.proto.attrs)
        generated = [proto for find in prototype_sources.values() if (proto := find(node.op_type))]
        is_built_in = node.op_type in DECLARED and node.proto is DECLARED[node.op_type].proto
        if generated and node.proto not in generated and not is_built_in:  # from a file, which holds no defaults
            declared += [attr for attr in generated[0].attrs if not attr.required and attr.name not in self.proto.attr]
        return {attr.name: _plain(node.attrs.get(attr.name, attr.default)) for attr in declared}


def _aliases(node: Node) -> dict[int, int]:
    if {port.name for port in node.proto.inputs}.isdisjoint(port.name for port in node.proto.outputs):
        return {}
    inputs = enumerate(zip(node.input_ports(), node.inputs, strict=False))
    slots = {(port.name, position): slot for slot, ((port, position), value) in inputs if value is not None}
    outputs = ((port.name, position) for port, position in node.output_ports())
    return {output: slots[key] for output, key in enumerate(outputs) if key in slots}


def _check_result(value: Value, result: Array, target: Array | None) -> None:
    actual = TensorType(from_numpy(result.dtype), result.shape)
    if target is None:
        if not value.declared.admits(actual):
            raise ShapeError(f"its registered kernel returned {actual} for an output declared {value.declared}")
        return
    mismatch = f"its registered kernel returned {actual} for an output that overwrites {TensorType.of(target)}"
    if result.shape != target.shape:
        raise ShapeError(mismatch)
    if target.dtype.kind in "biu" and not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DTypeError(mismatch)


def _plain(value: Any) -> Any:
    """An attribute as the user's function gets it: nothing that it does to it reaches the graph."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.read() if isinstance(value, TensorData) else value


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _flatten(returned: Any) -> list[Any]:
    if isinstance(returned, list | tuple):
        return [item for part in returned for item in _flatten(part)]
    return [] if returned is None else [returned]
