"""The forms in which a pass may write its hooks, brought to one: `hook(self, subject, context=None)`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ge_builder.error import ArgumentTypeError
from ge_builder.es import GraphBuilder, TensorHolder
from ge_builder.graph import Graph
from ge_builder.graph._arguments import wrong_type
from ge_builder.passes.pattern import Pattern, PatternInputs, ensure_pattern

Hook: TypeAlias = Callable[..., Any]


def _parameters(method: Hook, most: int, forms: str) -> list[str]:
    """The names of the positional parameters after `self`."""
    parameters = inspect.signature(method).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)][1:]
    if not 1 <= len(names) <= most or any(x.kind is x.KEYWORD_ONLY and x.default is x.empty for x in parameters):
        raise ArgumentTypeError(f"{method.__qualname__} must take {forms}")
    return names


def with_context(method: Hook, subject: str) -> Hook:
    count = len(_parameters(method, 2, f"(self, {subject}) or (self, {subject}, context)"))

    @functools.wraps(method)
    def hook(self: object, given: object, context: object = None) -> Any:
        return method(self, *(given, context)[:count])

    return hook


def replacement_hook(method: Hook) -> Hook:
    """A hook whose first parameter is called `inputs` returns tensors, and is given a builder's inputs."""
    forms = "(self, match_result) or (self, inputs), then perhaps match_result after inputs, and perhaps context"
    first, *others = _parameters(method, 3, forms)
    if first != "inputs":
        return with_context(method, "match_result")
    if len(others) == 2 and others[1] != "context":
        raise ArgumentTypeError(f"{method.__qualname__} must take {forms}")

    @functools.wraps(method)
    def hook(self: object, match_result: object, context: object = None) -> Graph:
        builder = GraphBuilder(f"{type(self).__name__}_replacement")
        inputs = PatternInputs(builder)
        result = method(
            self, inputs, *((context,) if others == ["context"] else (match_result, context)[: len(others)])
        )
        if isinstance(result, Graph):
            return result
        if (region := getattr(match_result, "_region", None)) is not None:
            inputs[: len(region.inputs)]  # the last ones may go unused
        return builder.build_and_reset(_tensors(method, result))

    return hook


def patterns_hook(methods: Sequence[Hook]) -> Hook:
    """`patterns` for a class whose methods are marked with `@pattern`."""
    for method in methods:
        _parameters(method, 1, "(self, inputs)")
    return lambda self: [_pattern_of(self, method) for method in methods]


def _pattern_of(owner: object, method: Hook) -> Pattern:
    builder = GraphBuilder(f"{type(owner).__name__}_{method.__name__}_pattern")
    inputs = PatternInputs(builder)
    if isinstance(result := method(owner, inputs), Pattern | Graph):
        return ensure_pattern(result)
    outputs = _tensors(method, result)
    pattern = Pattern(builder.build_and_reset(outputs))
    for tensor in (*inputs.created(), *outputs):
        pattern.capture_tensor(tensor)
    return pattern


def _tensors(method: Hook, result: Any) -> list[TensorHolder]:
    tensors = list(result) if isinstance(result, list | tuple) else [result]
    if not (tensors and all(isinstance(tensor, TensorHolder) for tensor in tensors)):
        raise wrong_type(f"what {method.__qualname__} returns", "a TensorHolder or a list of them", result)
    return tensors
