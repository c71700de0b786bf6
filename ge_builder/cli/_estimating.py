"""The options that `estimate` and `partition` share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
STEP_OPTIONS = {"sizes": None, "context": None, "servers": None, "rank_table": None, "imbalance": 1.0}
"""The names and defaults of those that `step_options` adds."""


def _sizes(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> dict[str, int | list[int]]:
    sizes: dict[str, int | list[int]] = {}
    for text in given:
        name, _, value = text.rpartition("=")
        try:
            numbers = [int(item) for item in value.strip("[]() ").split(",")]
        except ValueError:
            numbers = []
        if not (name and numbers):
            raise click.BadParameter(f"{text!r} is neither NAME=N, as in tokens=128, nor INPUT=SHAPE, as in ids=1,128")
        sizes[name.strip()] = numbers if len(numbers) > 1 else numbers[0]
    return sizes


def step_options(command: F) -> F:
    """Add the options that describe a step, under the names of `estimate`'s arguments."""
    for option in reversed(
        [
            click.option(
                "--size", "sizes", multiple=True, metavar="NAME=N", callback=_sizes, help="A size that varies."
            ),
            click.option("--context", type=click.IntRange(1), metavar="N", help="The tokens in a sequence's cache."),
            click.option("--servers", type=click.IntRange(1), metavar="N", help="Spread the ranks over N servers."),
            click.option("--rank-table", type=click.Path(exists=True, path_type=Path), help="Place the ranks by it."),
            click.option("--imbalance", type=float, default=1.0, help="A rank's experts' tokens, over an even share."),
        ]
    ):
        command = option(command)
    return command
