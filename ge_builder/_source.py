"""Find the line of the user's program that called into the package."""

from __future__ import annotations

import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
GENERATED_MARK = "__ge_builder_generated__"
"""A module with this global holds generated operator functions, and counts as part of the package."""
_STARTERS = frozenset({"runpy", "threading", "concurrent.futures.thread"})
"""Where a program or a thread begins: a call straight from there has no line of the user's."""


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "an unknown line"


NO_SOURCE = Source("", 0)


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(2), 2
    while frame.f_back and (frame.f_code.co_filename.startswith(_PACKAGE) or GENERATED_MARK in frame.f_globals):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_source() -> Source:
    """The first frame outside the package, or `NO_SOURCE` if no code of the user's made the call."""
    frame = _user_frame()[0]
    if frame.f_globals.get("__name__") in _STARTERS or frame.f_code.co_filename.startswith(_PACKAGE):
        return NO_SOURCE
    return Source(frame.f_code.co_filename, frame.f_lineno)


def warn(message: str, category: type[Warning], at: Source | None = None) -> None:
    """Warn at the line `at`, or else at the first frame outside the package."""
    if at is None:
        warnings.warn(message, category, stacklevel=_user_frame()[1])
    else:
        warnings.warn_explicit(message, category, at.file, at.line)
