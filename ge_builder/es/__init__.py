"""Eager-style graph building: `GraphBuilder`, `TensorHolder`, and the packages of operator functions."""

from __future__ import annotations

import importlib
from types import ModuleType

from ge_builder.es.graph_builder import GraphBuilder, name_scope
from ge_builder.es.tensor_holder import TensorHolder

__all__ = ["GraphBuilder", "TensorHolder", "get_plugin", "list_plugins", "name_scope"]

_PACKAGES = ("all", "math", "nn")


def list_plugins() -> list[str]:
    """The names of the operator packages."""
    return list(_PACKAGES)


def get_plugin(plugin_name: str) -> ModuleType | None:
    return importlib.import_module(f"{__name__}.{plugin_name}") if plugin_name in _PACKAGES else None


def __getattr__(name: str) -> ModuleType:
    if (package := get_plugin(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return package
