"""Run graphs."""

from ge_builder.error import GeError
from ge_builder.session.session import Session

__all__ = ["GeError", "Session"]
