"""What the shape rules of quantised and grouped operators share."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import DataType, Shape, TensorType
from ge_builder.ir.dtypes import dtype_name
from ge_builder.ops.base import Op
from ge_builder.ops.inference.rules import differ, dtype_attr, require_integer, require_rank


def output_dtype(name: str, number: int, allowed: Collection[DataType]) -> DataType:
    dtype = dtype_attr(name, number)
    if dtype not in allowed:
        raise OperatorError(f"{name} is {dtype.name}; use one of {', '.join(x.name for x in sorted(allowed))}")
    return dtype


def unlisted_output(op: Op, dtype: DataType) -> Iterator[str]:
    port = op.proto.outputs[0]
    if port.dtypes and dtype not in port.dtypes:
        listed = ", ".join(map(dtype_name, sorted(port.dtypes)))
        yield f"{port.name} is {dtype_name(dtype)}, and the prototype lists {listed}"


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
