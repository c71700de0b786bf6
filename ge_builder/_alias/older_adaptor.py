"""The modules of `lightning_npu`, an older adaptor of Lightning, as names for the classes of `ge_builder.lightning`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec

from ge_builder._alias import LIGHTNING_FOLDER

_PACKAGE = "lightning_npu"
_CLASSES = {
    "accelerators.npu": "NPUAccelerator",
    "strategies.npu": "SingleNPUStrategy",
    "strategies.npu_parallel": "NPUParallelStrategy",
    "plugins.npu": "NpuMixedPrecisionPlugin",
}


def replace_placeholder() -> None:
    """Put the installed package into `sys.modules`, or else modules of its names, each with the classes below it."""
    del sys.modules[_PACKAGE]
    whole_path = sys.path.copy()
    sys.path[:] = [entry for entry in whole_path if entry != LIGHTNING_FOLDER]
    try:
        installed = importlib.util.find_spec(_PACKAGE)
        if installed is not None:
            importlib.import_module(_PACKAGE)
            return
    finally:
        if LIGHTNING_FOLDER in whole_path:  # multiprocessing gives its children this list in place of their own
            sys.path.append(LIGHTNING_FOLDER)
    adaptor = importlib.import_module("ge_builder.lightning")
    for path, class_name in _CLASSES.items():
        folder, name = path.split(".")
        modules = [_module(_PACKAGE), _module(f"{_PACKAGE}.{folder}"), _module(f"{_PACKAGE}.{path}")]
        setattr(modules[0], folder, modules[1])
        setattr(modules[1], name, modules[2])
        for module in modules:
            setattr(module, class_name, getattr(adaptor, class_name))


def _module(name: str) -> object:
    spec = ModuleSpec(name, None, is_package=name.count(".") < 2)
    return sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
