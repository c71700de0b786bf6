"""Operators that have only a prototype here, and the NumPy functions that users give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder.error import GeError, OperatorError, ShapeError
from ge_builder.ir import Array, Node, TensorData, TensorType
from ge_builder.ir.dtypes import from_numpy
from ge_builder.ops.base import Op

user_kernels: dict[str, Callable[..., Any]] = {}


class Foreign(Op):
    """An operator with no shape rule: its outputs have the types that were declared for them, if any."""

    any_rank = any_dtype = True

    def __init__(self, node: Node) -> None:
        self.node = node
        self.__dict__["proto"] = node.proto
        self.function = user_kernels.get(node.op_type)

    def infer(self, *operands: Any) -> list[TensorType]:
        return [value.declared for value in self.node.outputs]

    @property
    def has_effect(self) -> bool:
        return not self.node.outputs

    def run(self, arrays: Sequence[Array | None]) -> list[Array]:
        """Call the user's function, and hold its results against the declared types."""
        assert self.function is not None
        grouped = self.node.by_input_port([None if x is None else _read_only(x) for x in arrays])
        attrs = {attr.name: self.node.attrs.get(attr.name, attr.default) for attr in self.proto.attrs}
        attrs = {name: value.read() if isinstance(value, TensorData) else value for name, value in attrs.items()}
        try:
            returned = self.function(*(list(x) if isinstance(x, tuple) else x for x in grouped), **attrs)
        except GeError:
            raise
        except Exception as error:
            raise OperatorError(f"its registered kernel raised {type(error).__name__}: {error}") from error
        results = [np.array(result) for result in _flatten(returned)]
        if len(results) != len(self.node.outputs):
            raise OperatorError(f"its registered kernel returned {len(results)} arrays, not {len(self.node.outputs)}")
        for value, result in zip(self.node.outputs, results, strict=True):
            actual = TensorType(from_numpy(result.dtype), result.shape)
            if not value.declared.admits(actual):
                raise ShapeError(f"its registered kernel returned {actual} for an output declared {value.declared}")
        return results


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _flatten(returned: Any) -> list[Any]:
    if isinstance(returned, list | tuple):
        return [item for part in returned for item in _flatten(part)]
    return [] if returned is None else [returned]
