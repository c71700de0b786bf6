"""Pieces that shape rules share: broadcasting, axes, dtype promotion and checks of operands."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator
from itertools import zip_longest

import numpy as np

from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, DataType, Shape, Size, TensorType, sizes
from ge_builder.ir.dtypes import COMPLEX, FLOATING, INTEGRAL, dtype_name, from_numpy, to_numpy
from ge_builder.ir.sizes import product as product
from ge_builder.ops.declare import FLOAT4S, FLOAT8S

_AFTER_A2 = FLOAT8S | FLOAT4S | {DataType.DT_FLOAT8_E8M0}
_WIDE_UNSIGNED = {DataType.DT_UINT16, DataType.DT_UINT32, DataType.DT_UINT64}


def differ(a: int, b: int) -> bool:
    """Whether two sizes are known to differ."""
    return a != b and a >= 0 and b >= 0


def may_equal(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and not any(map(differ, a, b)))


def merge(a: Shape, b: Shape) -> Shape:
    """What is known of a shape that is both `a` and `b`."""
    return tuple(map(sizes.agreed, a, b))


def broadcast(**operands: TensorType) -> Shape:
    """The shape that the named operands broadcast to."""
    result: Shape | None = None
    for operand in operands.values():
        if result is None or sizes.same_shape(result, operand.shape):
            result = operand.shape
        elif (result := broadcast_shapes(result, operand.shape)) is None:
            raise ShapeError(" and ".join(f"{name} {x}" for name, x in operands.items()) + " don't broadcast together")
    return result or ()


def broadcast_shapes(a: Shape, b: Shape) -> Shape | None:
    """None if they don't broadcast."""
    if UNKNOWN_RANK in (a, b):
        return UNKNOWN_RANK
    found = []
    for x, y in zip_longest(reversed(a), reversed(b), fillvalue=1):
        if x != 1 and y != 1 and differ(x, y):
            return None
        found.append(y if x == 1 else x if y == 1 else max(x, y) if max(x, y) >= 0 else sizes.broadcast_size(x, y))
    return tuple(reversed(found))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or not differ(size, full) for size, full in pairs)


def axis_of(axis: int, rank: int, name: str = "axis") -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        valid = f"; use {-rank} to {rank - 1}" if rank else ""
        raise ShapeError(f"{name} {axis} is out of range for {rank} dimensions{valid}")
    return axis % rank


def distinct_axes(axes: Iterable[int], rank: int, name: str) -> tuple[int, ...]:
    """`axes` counted from the front; none may repeat."""
    given = list(axes)
    found = tuple(axis_of(axis, rank, f"{name}: axis") for axis in given)
    if len(set(found)) < len(found):
        raise ShapeError(f"{name} {given} names an axis twice")
    return found


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


def require_one_element(name: str, x: TensorType) -> None:
    if differ(x.size, 1):
        raise ShapeError(f"{name} {x} must hold exactly one element")


def require_rank(name: str, x: TensorType, *ranks: int) -> None:
    if x.ranked and x.rank not in ranks:
        raise ShapeError(f"{name} {x} must have {' or '.join(map(str, ranks))} dimensions")


def require_shape(name: str, x: TensorType, shape: Shape, meaning: str = "") -> None:
    if x.ranked and not may_equal(x.shape, shape):
        raise ShapeError(f"{name} {x} must have shape {list(shape)}" + (f" ({meaning})" if meaning else ""))


def require_dtype(name: str, x: TensorType, allowed: Collection[DataType], kind: str) -> None:
    """`kind` words the allowed dtypes: "an integer"."""
    if x.typed and x.dtype not in allowed:
        raise DTypeError(f"{name} {x} must be {kind} tensor; convert it with Cast")


def require_float(name: str, x: TensorType) -> None:
    require_dtype(name, x, FLOATING, "a floating-point")


def require_real(name: str, x: TensorType) -> None:
    if x.dtype in COMPLEX:
        raise DTypeError(f"{name} {x} must be a real tensor; convert it with Cast")


def require_integer(name: str, x: TensorType) -> None:
    require_dtype(name, x, INTEGRAL, "an integer")


def require_in_range(name: str, indices: TensorType, low: int, size: int, of: str) -> None:
    """Check that known `indices` lie in [low, size); `of` words what they refer to."""
    if indices.value is not None and size >= 0 and indices.value.size:
        least, greatest = int(indices.value.min()), int(indices.value.max())
        if least < low or greatest >= size:
            valid = f"valid are {low} to {size - 1}" if size else "it is empty"
            raise OutOfRangeError(f"{name} holds {least if least < low else greatest}, out of range for {of} ({valid})")


def integer_scalar(name: str, x: TensorType) -> int | None:
    """The one integer that `x` must hold, if it is known."""
    require_integer(name, x)
    if differ(x.size, 1):
        raise ShapeError(f"{name} {x} must hold exactly one integer")
    return None if x.value is None else int(x.value.item())


def integer_vector(name: str, x: TensorType) -> tuple[int | None, ...] | None:
    """The integers that the vector or scalar `x` must hold, as `TensorType.ints` gives them."""
    require_integer(name, x)
    if x.rank > 1:
        raise ShapeError(f"{name} {x} must be a vector")
    return x.ints


def sizes_in(name: str, x: TensorType) -> Shape:
    """The shape that the vector `x` holds, with a `Size` or -1 for each size that is known only at run time."""
    given = integer_vector(name, x)
    if given is None:
        return UNKNOWN_RANK
    if (least := min((size or 0 for size in given), default=0)) < 0:
        raise ShapeError(f"{name} holds {least}, and must not be negative")
    return tuple(-1 if size is None else size for size in x.elements or ())


def size_in(x: TensorType) -> int:
    """The size that the first element of `x` states: a number, a `Size`, or -1 if it is known only at run time."""
    first = (x.elements or (None,))[0]
    return -1 if first is None else first


def is_known(element: int | None) -> bool:
    """Whether an item of `TensorType.elements` is a plain number."""
    return element is not None and type(element) is not Size


def beyond_an_a2(*dtypes: DataType) -> Iterator[str]:
    """A phrase for `Op.limits` on each of `dtypes` that only later chips compute in."""
    for dtype in dict.fromkeys(dtypes):
        if dtype in _AFTER_A2:
            yield f"an A2 has no {dtype_name(dtype)}"


def index_dtype(name: str, number: int) -> DataType:
    if number not in (DataType.DT_INT32, DataType.DT_INT64):
        raise OperatorError(f"{name}={number!r} is not valid; use DataType.DT_INT32 or DataType.DT_INT64")
    return DataType(number)


def dtype_attr(name: str, number: int) -> DataType:
    """The dtype that an Int or Type attribute stands for."""
    if number not in DataType._value2member_map_ or number in (DataType.DT_UNDEFINED, DataType.DT_MAX):
        raise OperatorError(f"{name}={number} is not a data type; pass a DataType member such as DataType.DT_FLOAT16")
    return DataType(number)


@functools.cache
def promote(a: DataType, b: DataType) -> DataType:
    """The common dtype as GE finds it: by dtype alone, and any float beats any integer."""
    if a is b:
        return a
    if DataType.DT_UNDEFINED in (a, b):
        return DataType.DT_UNDEFINED
    pair = {a, b}
    if pair & _WIDE_UNSIGNED or not pair <= FLOATING | INTEGRAL | COMPLEX | {DataType.DT_BOOL}:
        raise DTypeError(f"{dtype_name(a)} and {dtype_name(b)} have no common dtype; convert one with Cast")
    if pair & COMPLEX:
        return DataType.DT_COMPLEX128 if pair & {DataType.DT_COMPLEX128, DataType.DT_DOUBLE} else DataType.DT_COMPLEX64
    if pair <= FLOATING:
        return DataType.DT_DOUBLE if DataType.DT_DOUBLE in pair else DataType.DT_FLOAT
    if pair & FLOATING:
        return a if a in FLOATING else b
    return from_numpy(np.promote_types(*(to_numpy(DataType.DT_INT8 if x is DataType.DT_INT4 else x) for x in pair)))
