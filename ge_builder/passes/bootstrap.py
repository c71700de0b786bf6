"""Load the passes that ASCEND_GE_PY_PASS_PATH lists. While their files load and run, `ge` is ge_builder."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ge_builder import _alias
from ge_builder.compiler.user_passes import PASS_PATH as ENV_PY_PASS_PATH
from ge_builder.error import GeError, InvalidValueError
from ge_builder.passes import registry
from ge_builder.passes.registry import PassDescriptor
from ge_builder.passes.registry import get_registered_pass_dicts as get_registered_passes

__all__ = ["ENV_PY_PASS_PATH", "get_registered_passes", "load_pass_plugins"]


@dataclass
class _Plugin:
    module: ModuleType
    passes: list[PassDescriptor]


_loaded: dict[Path, _Plugin] = {}


def load_pass_plugins() -> list[ModuleType]:
    """Import each listed file, and each file and package in a listed folder whose name does not start with `_`.

    A file is imported once. The passes of files that are no longer listed are dropped.
    """
    entries = filter(None, map(str.strip, os.environ.get(ENV_PY_PASS_PATH, "").split(os.pathsep)))
    files = {file.resolve(): folder for entry in entries for file, folder in _files_of(entry)}
    with registry.lock:
        for file, plugin in list(_loaded.items()):
            if file not in files or not all(registry.by_name.get(x.pass_name) is x for x in plugin.passes):
                _unload(_loaded.pop(file))
        for file, folder in files.items():
            if file not in _loaded:
                _loaded[file] = _imported_by_program(file) or _load(file, folder)
        return [_loaded[file].module for file in files]


def is_from_plugin(descriptor: PassDescriptor) -> bool:
    return any(descriptor in plugin.passes for plugin in _loaded.values())


def _files_of(entry: str) -> Iterator[tuple[Path, Path | None]]:
    """Each file to import, with the listed folder that it was found in."""
    path = Path(entry)
    if path.is_dir():
        for child in sorted(child for child in path.iterdir() if not child.name.startswith(("_", "."))):
            file = child / "__init__.py" if child.is_dir() else child
            if file.suffix == ".py" and file.is_file():
                yield file, path
    elif path.is_file() and path.suffix == ".py":
        yield path, None
    else:
        fault = "is neither a .py file nor a folder" if path.exists() else "does not exist"
        raise InvalidValueError(f"{ENV_PY_PASS_PATH} lists {entry}, which {fault}")


def _imported_by_program(file: Path) -> _Plugin | None:
    for descriptor in registry.get_registered_passes():
        module = sys.modules.get(descriptor.module_name)
        if module and (own := getattr(module, "__file__", None)) and Path(own).resolve() == file:
            return _Plugin(module, [])
    return None


def _load(file: Path, folder: Path | None) -> _Plugin:
    name = f"_ge_py_pass_{file.stem}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    if file.name == "__init__.py" and folder is not None and file.parent.name not in sys.modules:
        name = file.parent.name  # its modules may import it by name
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    plugin, known = _Plugin(importlib.util.module_from_spec(spec), []), set(registry.by_name)
    searched = [] if folder is None else [os.path.abspath(folder)]
    sys.modules[name], sys.path[:0] = plugin.module, searched
    try:
        with _alias.borrowed():
            spec.loader.exec_module(plugin.module)
    except BaseException as error:
        plugin.passes = [x for x in registry.get_registered_passes() if x.pass_name not in known]
        _unload(plugin)
        if not isinstance(error, Exception):
            raise
        raise GeError(f"can't load {file} of {ENV_PY_PASS_PATH}: {type(error).__name__}: {error}") from error
    finally:
        for entry in searched:
            sys.path.remove(entry)
    plugin.passes = [x for x in registry.get_registered_passes() if x.pass_name not in known]
    return plugin


def _unload(plugin: _Plugin) -> None:
    names = {x.module_name for x in plugin.passes}
    if plugin.passes or plugin.module.__name__.startswith("_ge_py_pass_"):
        names.add(plugin.module.__name__)
    for name in names:
        sys.modules.pop(name, None)
    for descriptor in plugin.passes:
        if registry.by_name.get(descriptor.pass_name) is descriptor:
            del registry.by_name[descriptor.pass_name]
