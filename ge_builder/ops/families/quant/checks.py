"""Checks that the shape rules of quantised and grouped operators share."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import DataType, Shape, TensorType
from ge_builder.ops.inference.rules import (
    differ,
    dtype_attr,
    require_in_range,
    require_integer,
    require_rank,
    require_shape,
)


def output_dtype(name: str, number: int, allowed: Collection[DataType]) -> DataType:
    dtype = dtype_attr(name, number)
    if dtype not in allowed:
        raise OperatorError(f"{name} is {dtype.name}; use one of {', '.join(x.name for x in sorted(allowed))}")
    return dtype


def matrix_shape(name: str, x: TensorType, transposed: bool) -> Shape:
    """The shape of `x` as the product sees it."""
    if x.rank < 2:
        raise ShapeError(f"{name} {x} must have at least 2 dimensions")
    return (*x.shape[:-2], x.shape[-1], x.shape[-2]) if transposed else x.shape


def require_inner(left: str, right: str, a: int, b: int) -> None:
    """`left` and `right` word the operands of a product, whose inner sizes are `a` and `b`."""
    if differ(a, b):
        raise ShapeError(f"{left} and {right} disagree on the inner axis ({a} and {b})")


def require_one_or(name: str, x: TensorType | None, count: int, each: str) -> None:
    """Check that `x` is a vector, whatever axes of size 1 it has, with one element or `count`."""
    if x is not None and (sum(size not in (1, -1) for size in x.shape) > 1 or (x.size != 1 and differ(x.size, count))):
        raise ShapeError(f"{name} {x} must hold one number, or one for each of the {count} {each}")


def group_ends(name: str, listed: TensorType, size: int, *, counts: bool, cover: bool = False) -> list[int] | None:
    """Where each group of `size` rows ends, if that is known. With `cover`, every row must be in a group."""
    require_integer(name, listed)
    require_rank(name, listed, 1)
    if listed.value is None:
        return None
    numbers = listed.value.astype(object)
    ends: list[int] = (np.cumsum(numbers) if counts else numbers).tolist()
    meaning = "the groups' sizes" if counts else "the groups' cumulative ends"
    shown = f"{name} holds {np.array2string(listed.value, threshold=16, separator=', ')}, read as {meaning}"
    if any(end < start for start, end in zip([0, *ends], ends, strict=False)):
        raise OutOfRangeError(f"{shown}, which must not {'be negative' if counts else 'decrease or be negative'}")
    last = ends[-1] if ends else 0
    if size >= 0 and (last > size or (cover and last < size)):
        raise OutOfRangeError(f"{shown}: they cover {last} rows, but there are {size}")
    return ends


def second_column(name: str, pairs: TensorType, groups: int) -> TensorType:
    """The counts in a list of (group, count) pairs, whose groups must be below `groups`."""
    require_shape(name, pairs, (-1, 2), "pairs of a group and its number of rows")
    if pairs.value is None:
        return TensorType(pairs.dtype, pairs.shape[:1])
    require_in_range(name, TensorType.of(pairs.value[:, 0]), 0, groups, "the groups")
    return TensorType.of(pairs.value[:, 1])


def rows_past(name: str, listed: TensorType | None, rows: int, *, counts: bool) -> str:
    """Words the rows that a known list of groups leaves out; empty if there are none."""
    if listed is None or listed.value is None:
        return ""
    numbers = listed.value[:, 1] if listed.rank == 2 else listed.value
    covered = int(numbers.sum() if counts else numbers.max(initial=0))
    return f"the rows from {covered} on (past the last group of {name})" if covered < rows else ""
