"""A cache for tracing.

A write of keys or values is one operator of ours, which converts to a variable and a Scatter. The states of causal
convolutions and of recurrences are inputs of the trace, which the model changes in place.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from transformers import cache_utils

from ge_builder.error import UnsupportedError

_KNOWN = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)


@torch.library.custom_op("ge_builder::cached", mutates_args=())
def cached(new: torch.Tensor, past: int, name: str) -> torch.Tensor:
    """The first `past` positions of the cache `name`, followed by `new`, which the cache keeps."""
    raise NotImplementedError("this operator is only traced")


@cached.register_fake
def _(new: torch.Tensor, past: int, name: str) -> torch.Tensor:
    return new.new_empty(*new.shape[:-2], past + new.shape[-2], new.shape[-1])


class _Keys:
    """Stands in for the methods of one layer of a cache. It keeps every token, so a sliding window is only a mask."""

    def __init__(self, layer: Any, name: str, past: Any) -> None:
        self._layer, self._name, self._past, self._length = layer, name, past, past
        layer.update, layer.get_seq_length, layer.get_mask_sizes = self.update, self.length, self.mask_sizes
        layer.is_initialized = True

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        if layer.keys is not None:
            raise NotImplementedError(f"the model writes {self._name} twice in one step")
        layer.keys = cached(keys, self._past, f"{self._name}.key")
        layer.values = cached(values, self._past, f"{self._name}.value")
        self._length = self._past + keys.shape[-2]
        return layer.keys, layer.values

    def length(self) -> Any:
        return self._length

    def mask_sizes(self, tokens: Any) -> tuple[Any, int]:
        return self._length + tokens, 0


class RecurrenceError(UnsupportedError):
    """The model keeps a recurrent state, so it can be traced only for one token."""


def empty_cache(model: Any, recurrent: bool) -> Any:
    cache = cache_utils.DynamicCache(config=model.config)
    if others := {type(layer).__name__ for layer in cache.layers if type(layer) not in _KNOWN}:
        raise UnsupportedError(
            f"{type(model).__name__} keeps a cache of a kind that is not converted ({', '.join(sorted(others))}); "
            "try from_torch, which leaves the cache out"
        )
    if not recurrent:
        cache.get_recurrent_state = cache.update_recurrent_state = _no_recurrence  # type: ignore[method-assign]
    return cache


def _no_recurrence(*args: Any, **kwargs: Any) -> NoReturn:
    raise RecurrenceError(
        "the model keeps a recurrent state, and scans its tokens in a loop that a trace can't leave open; "
        "pass allow_recurrent=True for graphs that take one token at a time"
    )


def has_states(cache: Any) -> bool:
    return any(isinstance(layer, cache_utils.LinearAttentionLayer) for layer in cache.layers)


def states_in(cache: Any, recurrent: bool) -> dict[str, torch.Tensor]:
    """The states of convolutions and recurrences, under names such as "cache.3.conv.0"."""
    states = {
        f"cache.{index}.{kind}.{number}": state
        for index, layer in enumerate(cache.layers)
        for kind in ("conv", "recurrent")
        for number, state in getattr(layer, f"{kind}_states", {}).items()
        if state is not None
    }
    if not recurrent and any(".recurrent." in name for name in states):
        _no_recurrence()
    return states


def traced_cache(model: Any, past: Any, states: Mapping[str, torch.Tensor], recurrent: bool) -> Any:
    """A cache that holds `past` tokens. If that is 0 the states are cleared, so that a new text begins."""
    cache = empty_cache(model, recurrent)
    for index, layer in enumerate(cache.layers):
        _Keys(layer, f"cache.{index}", past)
    for name, state in states.items():
        _, place, kind, slot = name.split(".")
        layer, number = cache.layers[int(place)], int(slot)
        is_new = torch.full((), past, device=state.device) == 0
        getattr(layer, f"{kind}_states")[number] = state.masked_fill_(is_new, 0)
        getattr(layer, f"is_{kind}_states_initialized")[number] = layer.has_previous_state[number] = True
        if kind == "conv":
            layer.conv_kernel_size[number] = state.shape[-1]
    return cache
