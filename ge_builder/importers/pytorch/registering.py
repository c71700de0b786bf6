"""Users' converters, which are written with ES calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ge_builder.error import ArgumentTypeError
from ge_builder.es import GraphBuilder, TensorHolder
from ge_builder.importers.pytorch.table import REGISTERED, Conversion, mapped
from ge_builder.ir import Value, sizes
from ge_builder.ir.polynomial import Polynomial


def name_of(op: Any) -> str:
    op = getattr(op, "_opoverload", op)  # what `torch.library.custom_op` gives
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise ArgumentTypeError(f"register_converter takes an operator such as torch.ops.aten.add, not {op!r}")
    return str(op)


def register(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function):
        raise ArgumentTypeError(f"the converter of {name} must be a function, not {type(function).__name__}")
    REGISTERED[name] = functools.partial(_convert, name, function)
    return function


def _convert(name: str, function: Callable[..., Any], b: Conversion, /, *args: Any, **kwargs: Any) -> list[Value]:
    """Let the function build a graph of its own, and copy that in."""
    builder, operands = GraphBuilder(name), list[Value]()

    def held(x: Any) -> Any:
        if not isinstance(x := b.scalar(x) if isinstance(x, Polynomial) else x, Value):
            return x
        operands.append(x)
        return builder.create_input(len(operands) - 1, data_type=x.type.dtype, shape=sizes.plain(x.type.shape))

    made = function(*mapped(args, held), **mapped(kwargs, held))
    results = list(made) if isinstance(made, list | tuple) else [made]
    if not all(isinstance(x, TensorHolder) for x in results):
        raise ArgumentTypeError(f"the converter of {name} must give a TensorHolder for each result, not {made!r}")
    count = len(b.added)
    values = b.inline(builder.build_and_reset(results)._graph, operands)
    for node in b.added[count:]:
        node.source, node.scope = b.source, b.scope
        for value in node.outputs:
            b.note_sizes(value)
    return values
