"""What may stand for a tensor in a call, and its promotion to a Const."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from ge_builder.error import InvalidValueError
from ge_builder.es._literals import literal_data
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.graph._arguments import expect
from ge_builder.ir import Array

__all__ = ["Number", "TensorLike", "convert_to_tensor_holder", "resolve_builder"]

Number: TypeAlias = int | float
TensorLike: TypeAlias = TensorHolder | Number | Sequence[Any] | Array | np.generic


@overload
def convert_to_tensor_holder(value: None, owner_builder: GraphBuilder) -> None: ...
@overload
def convert_to_tensor_holder(value: TensorLike, owner_builder: GraphBuilder) -> TensorHolder: ...
def convert_to_tensor_holder(value: TensorLike | None, owner_builder: GraphBuilder) -> TensorHolder | None:
    """A TensorHolder or None as it is; anything else as a new Const: int64 for integers, float32 for floats."""
    if value is None or isinstance(value, TensorHolder):
        return value
    return expect("owner_builder", owner_builder, GraphBuilder)._add_const(literal_data("value", value))


def resolve_builder(*values: object) -> GraphBuilder:
    """The builder of the first TensorHolder or GraphBuilder among `values`."""
    for value in values:
        if isinstance(value, TensorHolder | GraphBuilder):
            return value._builder if isinstance(value, TensorHolder) else value
    raise InvalidValueError(
        "at least one argument must be a TensorHolder or a GraphBuilder, to tell which graph is meant"
    )
