"""Shardings in the styles of many authors, right and wrong. They are written as those of `shardings` are."""

from tests.support.styles import attention, blocks, causes, layouts, products, statistics, whole  # noqa: F401
from tests.support.styles.registry import STYLES, graphs

__all__ = ["STYLES", "graphs"]
