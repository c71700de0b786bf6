"""Decisions that the graphs leave open, such as which of two equal blocks a rank's array is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

from ge_builder.ir import Node

T = TypeVar("T")


class WeightSite(NamedTuple):
    rank: int
    data: Hashable
    """The node's value, which copies of a graph share; its name if it has none."""

    @classmethod
    def of(cls, rank: int, node: Node) -> WeightSite:
        return cls(rank, node.attrs.get("value") or node.name)


class Choices:
    """Each site's options, found only as far as they are needed, and the one that is taken now."""

    def __init__(self, earlier: Choices | None = None) -> None:
        """The options of `earlier` for weights carry over, since no size that varies changes them."""
        self.taken: dict[Hashable, int] = {}
        self.sites: dict[Hashable, tuple[list[Any], Iterator[Any]]] = {}
        if earlier is not None:
            self.sites = {site: x for site, x in earlier.sites.items() if isinstance(site, WeightSite)}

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
