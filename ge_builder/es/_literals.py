"""Python numbers, lists and arrays as the data of a Const."""

from __future__ import annotations

from typing import Any

import numpy as np

from ge_builder._arrays import frozen
from ge_builder.error import InvalidValueError
from ge_builder.graph._arguments import LISTS, to_array, wrong_type
from ge_builder.graph._torch import is_torch_tensor
from ge_builder.graph._weight import Weight
from ge_builder.graph.tensor import native
from ge_builder.ir import Array, DataType, TensorData
from ge_builder.ir.dtypes import COMPUTABLE, FLOATING

_WANTED = "a TensorHolder, a number, a list of numbers or an array"


def literal_data(name: str, literal: Any, keep_double: bool = False) -> TensorData:
    """Integers and bools become int64 and floats float32, as in GE, whatever the other operands are.

    An array keeps its dtype, but float64, NumPy's default, becomes float32 as Python's floats do, unless `keep_double`.
    """
    if isinstance(literal, np.ndarray | np.generic):
        array = native(literal)
        if array.dtype == np.float64 and not keep_double:
            return sealed_data(to_array(name, array, DataType.DT_FLOAT))
        return TensorData.of(frozen(array))
    if isinstance(literal, Weight) or is_torch_tensor(literal):
        return Weight.of(literal)._data()
    if hasattr(type(literal), "_use_one"):
        raise wrong_type(name, "one tensor", literal)
    has_float = _has_float(name, literal, nested=False)
    return sealed_data(to_array(name, literal, DataType.DT_FLOAT if has_float else DataType.DT_INT64))


def like(dtype: DataType | None, literal: Any) -> Any:
    """Python numbers as an array of `dtype` where that can hold them, as NumPy reads them; anything else as it is."""
    if dtype not in COMPUTABLE or dtype is None or type(literal) not in (bool, int, float, list, tuple):
        return literal
    if _has_float("the other operand", literal, nested=False) and dtype not in FLOATING:
        return literal
    try:
        return to_array("the other operand", literal, dtype)
    except InvalidValueError:
        return literal


def sealed_data(array: Array) -> TensorData:
    """The data of a new array that nothing else holds."""
    array.flags.writeable = False
    return TensorData.of(array)


def _has_float(name: str, literal: Any, nested: bool) -> bool:
    if isinstance(literal, int | float | np.integer | np.floating | np.bool_):
        return isinstance(literal, float | np.floating)
    if not isinstance(literal, LISTS) or (nested and not len(literal)):
        raise wrong_type(f"an item of {name}" if nested else name, "a number" if nested else _WANTED, literal)
    found = [_has_float(name, item, nested=True) for item in literal]
    return any(found)
