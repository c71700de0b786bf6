"""Every exception and warning that ge_builder raises. `GeError` catches all of the errors."""

from __future__ import annotations

import ctypes
from typing import Any, NoReturn

__all__ = [
    "ArgumentTypeError",
    "BackendError",
    "CollectiveMismatch",
    "CommError",
    "CommTimeout",
    "DTypeError",
    "Deadlock",
    "FeedWarning",
    "FormatError",
    "GeError",
    "GeWarning",
    "InvalidValueError",
    "NumericsError",
    "OperatorError",
    "OutOfRangeError",
    "PeerLost",
    "PortabilityWarning",
    "RankTableError",
    "ShapeError",
    "ShardingError",
    "UnsupportedError",
    "VariableError",
    "get_ge_error_msg",
    "raise_ge_error",
]

_last_message = ""


class GeError(RuntimeError):
    """A failure in building, checking or running a graph."""

    def __init__(
        self,
        message: str,
        error_message: str | None = None,
        api_name: str | None = None,
        context: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.error_message = error_message
        self.api_name = api_name
        self.context = context or {}

    def _attribute_to(self, api_name: str, context: dict[str, Any]) -> None:
        """Record which call of GE's API failed, and put GE's `<api> failed; k=v;` before the text."""
        global _last_message
        if self.api_name is None:
            _last_message = str(self)
            self.error_message, self.api_name, self.context = _last_message, api_name, context
            if not isinstance(self, CommError):  # these describe the job, and read the same on every rank
                self.args = (_failure_text(api_name, context, _last_message),)


class InvalidValueError(GeError, ValueError):
    """An argument has the right type and a value that can't be used."""


class ArgumentTypeError(TypeError, AttributeError, ctypes.ArgumentError):
    """An argument has the wrong type. GE raises any of the three bases for that, depending on the call."""


class OperatorError(InvalidValueError):
    """An operator can't be computed on these operands with these attributes."""


class ShapeError(OperatorError):
    """The operands' shapes don't fit the operator."""


class DTypeError(OperatorError, TypeError):
    """The operands' dtypes don't fit the operator."""


class OutOfRangeError(OperatorError, IndexError):
    """An index, length or count lies outside what it refers to."""


class UnsupportedError(GeError, NotImplementedError):
    """Something that may be valid on a board can't be done here."""


class VariableError(GeError):
    """A variable is read before any write, or two graphs disagree on it."""


class NumericsError(GeError, FloatingPointError):
    """`GE_BUILDER_CHECK_NUMERICS=1` found a NaN or an infinity."""


class FormatError(InvalidValueError):
    """A graph file can't be read or written."""


class RankTableError(InvalidValueError):
    """A rank table, or a file that one is made from, can't be used."""


class BackendError(GeError):
    """The chosen back end is not available on this machine."""


class ShardingError(InvalidValueError):
    """A layer can't be split over these ranks, or the split changes its result."""


class CommError(GeError):
    """Communication between ranks failed."""


class CollectiveMismatch(CommError):
    """Ranks disagree on a collective."""


class Deadlock(CommError):
    """Ranks wait for each other in a cycle."""


class PeerLost(CommError):
    """A rank that others wait for is gone."""


class CommTimeout(CommError, TimeoutError):
    """A rank did not arrive before the deadline."""


class GeWarning(UserWarning):
    """The base of ge_builder's warnings."""


class PortabilityWarning(GeWarning):
    """This runs on the CPU, but lies outside the operator's prototype or a board's known limits."""


class FeedWarning(PortabilityWarning):
    """An input was fed with another shape or dtype than it declares; the graph runs as fed."""


def _failure_text(api_name: str, context: dict[str, Any], detail: str) -> str:
    parts = (f"{api_name} failed", ", ".join(f"{key}={value}" for key, value in context.items()), detail)
    return "; ".join(part for part in parts if part)


def get_ge_error_msg() -> str:
    """The text of the last failure in `GeApi` or a `Session`, or an empty string."""
    return _last_message


def raise_ge_error(api_name: str, status: int | None = None, **context: Any) -> NoReturn:
    """Raise a `GeError` for `api_name` with the last failure's text. As in GE, `status` is not shown."""
    raise GeError(_failure_text(api_name, context, _last_message), _last_message, api_name, context)
