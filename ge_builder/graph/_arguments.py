"""The checks of arguments that all of GE's API shares."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from ge_builder.error import ArgumentTypeError, GeError, InvalidValueError
from ge_builder.graph._torch import from_torch_dtype, is_torch_dtype
from ge_builder.ir import UNKNOWN_RANK, Array, DataType, Shape
from ge_builder.ir.dtypes import BY_NAME, INTEGRAL, dtype_name, from_numpy, to_numpy

T = TypeVar("T")
Ints: TypeAlias = Sequence[int] | Array
AnyDType: TypeAlias = DataType | np.dtype[Any] | type | str
PathLike: TypeAlias = str | os.PathLike[str]
LISTS = (list, tuple, np.ndarray, range)


class _NotNumbersError(ArgumentTypeError, ValueError):
    """Data is not numeric. GE raises a ValueError for text, and a TypeError for other objects."""


class NotCopyable:
    def __copy__(self) -> NoReturn:
        raise GeError(f"a {type(self).__name__} can't be copied")

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__copy__()


def wrong_type(name: str, wanted: str, value: object) -> ArgumentTypeError:
    if hint := getattr(type(value), "_use_one", None):
        return ArgumentTypeError(f"{name} must be {wanted}, but {hint(value)}")
    shown = f" ({value!r:.60})" if isinstance(value, str | int | float | list | tuple) else ""
    return ArgumentTypeError(f"{name} must be {wanted}, not {type(value).__name__}{shown}")


def expect(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise wrong_type(name, f"a {kind.__name__}", value)
    return value


def expect_int(name: str, value: Any) -> int:
    try:
        return int(operator.index(value))
    except TypeError:
        raise wrong_type(name, "an int", value) from None


def expect_list(name: str, values: Any, kind: type[T]) -> list[T]:
    if not isinstance(values, list | tuple):
        raise wrong_type(name, f"a list of {kind.__name__}", values)
    return [expect(f"{name}[{index}]", value, kind) for index, value in enumerate(values)]


def expect_ints(name: str, values: Any) -> tuple[int, ...]:
    try:
        if isinstance(values, LISTS):
            return tuple([int(operator.index(value)) for value in values])
    except TypeError:
        pass
    raise wrong_type(name, "a list of int", values)


def expect_axes(name: str, given: tuple[Any, ...]) -> tuple[int, ...]:
    """The arguments of `f(2, 3)` or of `f([2, 3])`."""
    return expect_ints(name, given[0] if len(given) == 1 and isinstance(given[0], LISTS) else given)


def expect_shape(name: str, values: Any) -> Shape:
    shape = expect_ints(name, values)
    if shape != UNKNOWN_RANK and not all(-1 <= size < 2**63 for size in shape):
        raise InvalidValueError(f"{name} is {list(shape)}; a size is 0 or more, or -1 if unknown ([-2]: unknown rank)")
    return shape


def is_dtype(value: object) -> bool:
    """Whether it is a DataType, or a dtype of NumPy's or torch's, such as `np.float16`."""
    is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
    return is_scalar_type or isinstance(value, DataType | np.dtype) or is_torch_dtype(value)


def expect_dtype(name: str, value: Any) -> DataType:
    """A DataType, or NumPy's or torch's dtype of the same meaning, also by its name."""
    if isinstance(value, DataType):
        return value
    if is_torch_dtype(value):
        return from_torch_dtype(value)
    if isinstance(value, str) and value in BY_NAME:
        return BY_NAME[value]
    try:
        if isinstance(value, np.dtype | type | str) and (dtype := np.dtype(value)).kind != "O":
            return from_numpy(dtype)
    except (TypeError, SyntaxError):
        pass
    raise wrong_type(name, "a DataType or a NumPy dtype", value)


def expect_named_shape(name: str, values: Any) -> tuple[Shape, list[str]]:
    """A shape in which a str stands for a -1 of that name, and each axis's name or ""."""
    if not (isinstance(values, list | tuple) and any(isinstance(value, str) for value in values)):
        return expect_shape(name, values), []
    names = [value if isinstance(value, str) else "" for value in values]
    for text in (value for value in values if isinstance(value, str)):
        if not text.isprintable() or not any(letter.isalpha() for letter in text):
            raise InvalidValueError(f'{name} holds {text!r}; a size is an int, or a name such as "tokens"')
    return expect_shape(name, [-1 if text else value for text, value in zip(names, values, strict=True)]), names


def expect_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, "a str or a path", value)
    return os.fsdecode(value)


def expect_options(name: str, options: Any) -> dict[str, str]:
    if not isinstance(options, Mapping):
        raise wrong_type(name, "a dict of str to str", options)
    return {
        expect(f"a key of {name}", key, str): expect(f"{name}[{key!r}]", value, str) for key, value in options.items()
    }


def to_array(name: str, values: Any, dtype: DataType) -> Array:
    """A new array of numbers or nested lists. Floats are truncated for an integer dtype; nothing wraps."""
    target = to_numpy(dtype)
    try:
        source = np.asarray(values)
        if dtype in INTEGRAL and source.dtype.kind in "fO" and not isinstance(values, np.ndarray):
            source = np.array(values, object)  # NumPy reads large integers as floats
    except ValueError:
        raise InvalidValueError(f"{name} is ragged: its lists differ in length") from None
    if source.dtype.kind in "US" or (
        source.dtype.kind == "O" and not all(isinstance(item, int | float | np.number) for item in source.flat)
    ):
        raise _NotNumbersError(*wrong_type(name, "numbers", values).args)
    if source.dtype.kind == "c" and target.kind != "c":
        raise wrong_type(name, "real numbers", values)
    if dtype is DataType.DT_BOOL and not np.isin(source, (0, 1)).all():
        raise InvalidValueError(f"{name} must hold only True and False for DT_BOOL")
    if dtype in INTEGRAL and source.size:
        low, high = (-8, 7) if dtype is DataType.DT_INT4 else (np.iinfo(target).min, np.iinfo(target).max)
        extremes = source.flat if source.dtype.kind == "O" else (source.min().item(), source.max().item())
        for extreme in extremes:
            if not low - 1 < extreme < high + 1:
                raise InvalidValueError(f"{name} holds {extreme}, outside {dtype_name(dtype)}'s {low} to {high}")
    try:
        with np.errstate(over="ignore"):
            return source.astype(target)
    except OverflowError:
        raise InvalidValueError(f"{name} holds an integer that is too large for {dtype_name(dtype)}") from None


class ApiCall:
    """Marks a `GeError` that leaves the block with the API's name and the context, as GE does."""

    def __init__(self, api_name: str, **context: Any) -> None:
        self._api_name, self._context = api_name, context

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GeError):
            error._attribute_to(self._api_name, self._context)
