"""A KV cache for tracing: each write is one operator of ours, which converts to a variable and a Scatter."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer


@torch.library.custom_op("ge_builder::cached", mutates_args=())
def cached(new: torch.Tensor, past: int, name: str) -> torch.Tensor:
    """The first `past` positions of the cache `name`, followed by `new`, which the cache keeps."""
    raise NotImplementedError("this operator is only traced")


@cached.register_fake
def _(new: torch.Tensor, past: int, name: str) -> torch.Tensor:
    return new.new_empty(*new.shape[:-2], past + new.shape[-2], new.shape[-1])


class _Layer(DynamicLayer):
    """Keeps every token. A sliding window is then only a mask, which the model's own code makes."""

    def __init__(self, index: int, past: Any, is_sliding: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._name, self._past, self._length = f"cache.{index}", past, past
        self.is_sliding, self.is_initialized = is_sliding, True

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        if self.keys is not None:
            raise NotImplementedError(f"the model writes {self._name} twice in one step")
        self.keys = cached(key_states, self._past, f"{self._name}.key")
        self.values = cached(value_states, self._past, f"{self._name}.value")
        self._length = self._past + key_states.shape[-2]
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._length


def traced_cache(sliding: list[bool], past: Any) -> Cache:
    return Cache(layers=[_Layer(index, past, is_sliding) for index, is_sliding in enumerate(sliding)])
