"""Start and end a process's use of GE."""

from ge_builder.ge_global.geapi import GeApi

__all__ = ["GeApi"]
