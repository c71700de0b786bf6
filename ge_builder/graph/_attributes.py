"""Attribute values between `set_attr` or `get_attr` and the graph."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from ge_builder.error import GeError, InvalidValueError
from ge_builder.graph._arguments import LISTS, expect, expect_dtype, is_dtype
from ge_builder.graph.tensor import Tensor
from ge_builder.ir import TensorData
from ge_builder.ops.inference.attrs import to_float, to_int


def stored_value(key: str, value: Any) -> Any:
    """`value` as a node holds it."""
    expect("the attribute's name", key, str)
    if isinstance(value, Tensor):
        return value._snapshot()
    if is_dtype(value):
        return expect_dtype(key, value)
    if not isinstance(value, LISTS) or (isinstance(value, np.ndarray) and not value.ndim):
        return _scalar(key, value)
    items = [_scalar(key, item) for item in value]
    if len({type(item) for item in items}) != 1:
        raise InvalidValueError(f'attribute "{key}": a list must not be empty, and all its items must have one type')
    return items


def _scalar(key: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    try:
        if isinstance(value, bool):
            return value
        if isinstance(value, str):
            return str(value)
        if isinstance(value, int | float):
            return to_int(value) if isinstance(value, int) else to_float(value)
    except OverflowError:
        raise InvalidValueError(f'attribute "{key}": {value} does not fit in an int64 or a float32') from None
    raise InvalidValueError(
        f'attribute "{key}" can\'t hold {type(value).__name__}; '
        "give a str, float, bool, int, DataType or Tensor, or a flat list of one of the first four"
    )


def read_value(attrs: Mapping[str, Any], key: str, owner: str) -> Any:
    if expect("the attribute's name", key, str) not in attrs:
        raise GeError(f'{owner} has no attribute "{key}"; an optional one at its default is not stored')
    value = attrs[key]
    if isinstance(value, TensorData):
        array = value.read()
        return Tensor() if array is None else Tensor.from_numpy(array, value.format)
    if not _is_plain(value):
        raise GeError(f'attribute "{key}" of {owner} is of a kind that get_attr does not read')
    return copy.deepcopy(value)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, str | int | float)
