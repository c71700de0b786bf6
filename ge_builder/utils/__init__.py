"""Utilities on graphs."""

from ge_builder.utils.ge_utils import GeUtils

__all__ = ["GeUtils"]
