# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `compare_logical`."""

from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es._outputs import several_outputs as _several_outputs
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype

__ge_builder_generated__ = True
_Holders = list[TensorHolder]


def Equal(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 == x2, with broadcasting.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Equal"), (x1, x2), {}))


def Greater(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 > x2, with broadcasting.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Greater"), (x1, x2), {}))


def GreaterEqual(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 >= x2, with broadcasting.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("GreaterEqual"), (x1, x2), {}))


def Less(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 < x2, with broadcasting.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Less"), (x1, x2), {}))


def LessEqual(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 <= x2, with broadcasting.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("LessEqual"), (x1, x2), {}))


def LogicalAnd(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 and x2, with broadcasting. A number is true unless it is zero."""
    return _cast(TensorHolder, _call(_prototype("LogicalAnd"), (x1, x2), {}))


def LogicalNot(x: TensorHolder) -> TensorHolder:
    """y = not x"""
    return _cast(TensorHolder, _call(_prototype("LogicalNot"), (x,), {}))


def LogicalOr(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 or x2, with broadcasting. A number is true unless it is zero."""
    return _cast(TensorHolder, _call(_prototype("LogicalOr"), (x1, x2), {}))


def MaskedFill(x: TensorLike, mask: TensorLike, value: TensorLike) -> TensorHolder:
    """y = value where mask holds, and x elsewhere; all three broadcast. `value` is converted to x's dtype."""
    return _cast(TensorHolder, _call(_prototype("MaskedFill"), (x, mask, value), {}))


def NotEqual(x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 != x2, with broadcasting.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("NotEqual"), (x1, x2), {}))


def Select(condition: TensorLike, x1: TensorLike, x2: TensorLike) -> TensorHolder:
    """y = x1 where condition holds, and x2 elsewhere.

    `condition` lines up with the leading axes, so a vector chooses whole rows. SelectV2 lines up the last axes.

    - Warns when x1 and x2 differ in shape or `condition` is larger; they broadcast here.
    - Warns when a `condition` of several axes fits only the last ones; it is lined up with those here.
    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("Select"), (condition, x1, x2), {}))


def SelectV2(condition: TensorLike, then: TensorLike, in_else: TensorLike) -> TensorHolder:
    """result = then where condition holds, and else elsewhere; all three broadcast.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("SelectV2"), (condition, then, in_else), {}))
