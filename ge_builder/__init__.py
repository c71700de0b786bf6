"""Build, check, view and run Ascend Graph Engine graphs, with or without an NPU.

GE's own API is in the subpackages of the same names: `es`, `graph`, `session`, `ge_global`, `error` and `utils`.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ge_builder._needs_cann import Refusal as _Refusal

if TYPE_CHECKING:
    from ge_builder._alias.switch import install_as_ge
    from ge_builder.error import GeError, PortabilityWarning
    from ge_builder.es.graph_builder import name_scope
    from ge_builder.exchange.layout import Groups
    from ge_builder.graph.graph import load
    from ge_builder.importers.causal.api import from_transformers
    from ge_builder.importers.pytorch.api import from_torch, register_converter
    from ge_builder.ops.registry import register_kernel
    from ge_builder.session._check import check
    from ge_builder.session._estimate import estimate
    from ge_builder.session._partition import Partition, partition
    from ge_builder.session._prove import prove
    from ge_builder.session._quantize import quantize
    from ge_builder.session._simulator import Simulator, simulate

__version__ = "0.1.0"
__all__ = [
    "GeError",
    "Groups",
    "Partition",
    "PortabilityWarning",
    "Simulator",
    "check",
    "estimate",
    "from_torch",
    "from_transformers",
    "install_as_ge",
    "load",
    "name_scope",
    "partition",
    "prove",
    "quantize",
    "register_converter",
    "register_kernel",
    "simulate",
]

_HOMES = {
    "GeError": "error",
    "Groups": "exchange.layout",
    "Partition": "session._partition",
    "PortabilityWarning": "error",
    "Simulator": "session._simulator",
    "check": "session._check",
    "estimate": "session._estimate",
    "from_torch": "importers.pytorch.api",
    "from_transformers": "importers.causal.api",
    "install_as_ge": "_alias.switch",
    "load": "graph.graph",
    "name_scope": "es.graph_builder",
    "quantize": "session._quantize",
    "register_converter": "importers.pytorch.api",
    "partition": "session._partition",
    "prove": "session._prove",
    "register_kernel": "ops.registry",
    "simulate": "session._simulator",
}
_SUBPACKAGES = {"allocator", "comm", "error", "es", "ge_global", "graph", "parallel", "passes", "session", "utils"}

sys.meta_path.append(_Refusal)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBPACKAGES, "__version__"})
