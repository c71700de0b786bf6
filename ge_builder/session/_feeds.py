"""What callers feed and fetch, as arrays and values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ge_builder.error import InvalidValueError
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.graph._arguments import expect, wrong_type
from ge_builder.graph.tensor import Tensor, native
from ge_builder.ir import Array, Value

Feed: TypeAlias = Tensor | Array | np.generic
Fetch: TypeAlias = TensorHolder | str


def feed_array(name: str, feed: Any) -> Array:
    if isinstance(feed, Tensor):
        return feed.numpy()
    if not isinstance(feed, np.ndarray | np.generic):
        raise wrong_type(name, "a Tensor or a NumPy array", feed)
    return native(feed)


def feed_arrays(inputs: Any) -> list[Array] | dict[str, Array]:
    if isinstance(inputs, list | tuple):
        return [
            feed if type(feed) is np.ndarray and feed.dtype.isnative else feed_array(f"inputs[{index}]", feed)
            for index, feed in enumerate(inputs)
        ]
    if isinstance(inputs, Mapping):
        return {expect("an input's name", key, str): feed_array(f"inputs[{key!r}]", x) for key, x in inputs.items()}
    raise wrong_type("inputs", "a list of Tensors or arrays, or a dict of them by input name", inputs)


def fetch_targets(fetch: Any) -> list[str | Value]:
    if fetch is None:
        return []
    if not isinstance(fetch, list | tuple) or not all(isinstance(item, TensorHolder | str) for item in fetch):
        raise wrong_type("fetch", "a list of TensorHolders and names", fetch)
    for item in fetch:
        if isinstance(item, TensorHolder) and item._value.index < 0:
            raise InvalidValueError(f"can't fetch {item._value.node.label}: it has no output")
    return [item if isinstance(item, str) else item._value for item in fetch]
