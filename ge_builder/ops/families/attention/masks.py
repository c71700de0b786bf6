"""Facts about a constant mask. Every layer of a model asks about the same array, which is scanned only once."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec

import numpy as np

from ge_builder.ir import Array
from ge_builder.ir.dtypes import FLOATING, from_numpy

P = ParamSpec("P")
_answers: dict[int, dict[Hashable, bool]] = {}
"""By the `id` of each array that is still alive."""


def _remembered(scan: Callable[Concatenate[Array, P], Any]) -> Callable[Concatenate[Array, P], bool]:
    """`scan`, run once for each read-only array and arguments."""

    @functools.wraps(scan)
    def answer(mask: Array, /, *args: P.args, **kwargs: P.kwargs) -> bool:
        if mask.flags.writeable:
            return bool(scan(mask, *args, **kwargs))
        if (known := _answers.get(id(mask))) is None:
            known = _answers[id(mask)] = {}
            weakref.finalize(mask, _answers.pop, id(mask), None)
        if (key := (scan, *args, *kwargs.items())) not in known:
            known[key] = bool(scan(mask, *args, **kwargs))
        return known[key]

    return answer


def _hidden(mask: Array) -> Array:
    return mask >= 1 if from_numpy(mask.dtype) in FLOATING else mask.astype(bool, copy=False)


@_remembered
def is_causal(mask: Array) -> Any:
    """Whether the mask hides what lies strictly above the diagonal, and nothing else."""
    rows, columns = mask.shape[-2:]
    steps = np.arange(1 - rows, columns) > 0
    return (mask.astype(bool, copy=False) == np.lib.stride_tricks.sliding_window_view(steps, columns)[::-1]).all()


@_remembered
def hides_below_diagonal(mask: Array) -> Any:
    """Whether the mask hides anything on or below the diagonal."""
    return np.tril(mask).any()


@_remembered
def is_additive(mask: Array) -> Any:
    """Whether the mask has negative values, as a bias of PyTorch's does."""
    return from_numpy(mask.dtype) in FLOATING and (mask < 0).any()


@_remembered
def shows_outside(mask: Array, rows: int, columns: int, before: int | None, after: int | None) -> Any:
    """Whether the first rows and columns of the mask leave a key visible outside the band."""
    visible = ~_hidden(mask[..., :rows, :columns])
    is_ahead = after is not None and np.triu(visible, after + 1).any()
    return is_ahead or (before is not None and np.tril(visible, -before - 1).any())


@_remembered
def hides_a_row(mask: Array, rows: int, columns: int) -> Any:
    """Whether one of the first rows of the mask hides all of its first columns."""
    return columns and _hidden(mask[..., :rows, :columns]).all(-1).any()
