"""Decisions that the graphs leave open, such as which of two equal blocks a rank's array is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class Choices:
    """Each site's options, found only as far as they are needed, and the one that is taken now."""

    def __init__(self) -> None:
        self.taken: dict[Hashable, int] = {}
        self.sites: dict[Hashable, tuple[list[Any], Iterator[Any]]] = {}

    def pick(self, site: Hashable, options: Callable[[], Iterator[T]]) -> T | None:
        if site not in self.sites:
            self.sites[site] = [], options()
        return self.option(site, self.taken.get(site, 0))  # type: ignore[no-any-return]

    def option(self, site: Hashable, number: int) -> Any:
        """None if the site has no more."""
        found, others = self.sites[site]
        while len(found) <= number and (option := next(others, None)) is not None:
            found += [option] * (option not in found)
        return found[number] if number < len(found) else None
