"""`PassContext`: what a running pass can ask and report."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar

from ge_builder.error import GeError
from ge_builder.graph._arguments import expect


class PassContext:
    """Given to a pass's `run`, and to the hooks that take a `context`."""

    def __init__(self, name: str = "", options: Mapping[str, str] | None = None) -> None:
        self._name, self._options, self._error = name, options or {}, ""
        self._retyped: list[str] = []
        """A phrase for each replacement that gave a value another type."""

    def get_pass_name(self) -> str:
        return self._name

    def set_pass_name(self, name: str) -> None:
        self._name = expect("name", name, str)

    def get_error_message(self) -> str:
        return self._error

    def set_error_message(self, message: str) -> None:
        """Say why the pass fails. The error that the user sees has this text."""
        self._error = expect("message", message, str)

    def get_option_value(self, key: str) -> str:
        """An option of the graph, or else of its Session, or else of `ge_initialize`."""
        if expect("key", key, str) not in self._options:
            raise GeError(f'the option "{key}" is not set')
        return self._options[key]


running: ContextVar[PassContext | None] = ContextVar("running", default=None)
"""The context of the pass that is running in this thread."""
