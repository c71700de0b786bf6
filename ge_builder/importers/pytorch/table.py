"""The table of converters, and what a converter is given."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ge_builder.error import UnsupportedError
from ge_builder.graph._torch import from_torch_dtype
from ge_builder.importers.pytorch.symbols import Symbols
from ge_builder.ir import DataType, Node, Value
from ge_builder.ir.polynomial import Number
from ge_builder.ops.editing.builder import Builder

Converter: TypeAlias = Callable[..., Any]
"""Takes a `Conversion`, then the operator's arguments, and gives a value or a list of them.

A tensor is a `Value`, and a symbolic integer a polynomial. Positional arguments are all there, with their defaults;
those about dtypes and devices that only a keyword can give are left out. Results are cast to torch's dtypes afterwards.
`NotImplemented` leaves the call to torch's decomposition.
"""
CONVERTERS: dict[str, Converter] = {}
"""By "aten.add" for all overloads of an operator, or "aten.add.Tensor" for one. They serve `add_` too."""
REGISTERED: dict[str, Converter] = {}
"""The users' converters, which come first."""


class Conversion(Builder):
    """A builder that knows what torch gives for the call at hand."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.symbols = Symbols(self)
        self.example: Any = None
        """The call's result, as fake tensors."""
        self.writes: list[Node] = []
        """The assignments, which the graph's end must wait for."""

    def assign(self, holder: Value, value: Value, reader: Node) -> None:
        """Write a variable or a RefData, once `reader` has read its old value."""
        self.writes.append(self.node("Assign", holder, value))
        self.run_after(self.writes[-1], reader)

    @property
    def examples(self) -> list[Any]:
        return list(self.example) if isinstance(self.example, list | tuple) else [self.example]

    @property
    def dtype(self) -> DataType:
        """The dtype of the first result."""
        return dtype_of(self.examples[0].dtype)

    @property
    def shape(self) -> list[Number]:
        """The shape of the first result."""
        return [self.symbols.of(size) for size in self.examples[0].shape]


@functools.cache
def dtype_of(dtype: torch.dtype) -> DataType:
    """For a complex dtype, that of its parts."""
    return from_torch_dtype(dtype.to_real())


def converts(names: str) -> Callable[[Converter], Converter]:
    """Enter a converter for these operators, which are aten's unless a name has a `namespace::`."""

    def enter(converter: Converter) -> Converter:
        for name in names.split():
            CONVERTERS[name.replace("::", ".") if "::" in name else f"aten.{name}"] = converter
        return converter

    return enter


@functools.cache
def names_of(op: Any) -> list[str]:
    """The names that an overload's converter may have, the most exact first."""
    namespace, name, overload = str(op).split(".")
    pure = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    return [f"{namespace}.{x}{end}" for x in dict.fromkeys([name, pure]) for end in (f".{overload}", "")]


def mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    """Nested arguments, with `function` applied to each item."""
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(mapped(item, function) for item in x)
    return {key: mapped(item, function) for key, item in x.items()} if isinstance(x, dict) else function(x)


def refuse_unless(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)
