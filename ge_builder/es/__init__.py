"""Eager-style graph building: `GraphBuilder`, `TensorHolder`, and the packages of operator functions."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from ge_builder.es import _packages
from ge_builder.es.graph_builder import GraphBuilder, name_scope
from ge_builder.es.tensor_holder import TensorHolder

__all__ = ["GraphBuilder", "TensorHolder", "get_plugin", "list_plugins", "name_scope"]

_PACKAGES = ("all", "math", "nn")
sys.meta_path.append(_packages.Finder)


def list_plugins() -> list[str]:
    """The names of the operator packages: the built-in ones, and each generated `es_NAME` that is importable."""
    return list(dict.fromkeys([*_PACKAGES, *_packages.names()]))


def get_plugin(plugin_name: str) -> ModuleType | None:
    exists = plugin_name in _PACKAGES or (isinstance(plugin_name, str) and _packages.exists(plugin_name))
    return importlib.import_module(f"{__name__}.{plugin_name}") if exists else None


def __getattr__(name: str) -> ModuleType:
    if (package := get_plugin(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return package
