"""Packages that `ge-builder gen` wrote. One that is importable as `es_NAME` is also `ge_builder.es.NAME`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ge_builder.ir import Proto
from ge_builder.ops.compute.foreign import prototype_sources
from ge_builder.ops.registry import operators

MARK = "# Written by ge-builder gen, which replaces this file.\n"
"""The first line of each generated module."""
_PREFIX, _PARENT = "es_", __name__.rpartition(".")[0]


def is_generated(path: str | os.PathLike[str]) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(MARK) - 1) == MARK.strip().encode()
    except OSError:
        return False


def exists(name: str) -> bool:
    """Whether we generated the package `es_NAME`. CANN's own don't count: they call its native library."""
    try:
        spec = importlib.util.find_spec(_PREFIX + name) if name.isidentifier() else None
    except ValueError:  # something without a spec has that name
        return False
    return spec is not None and spec.origin is not None and is_generated(spec.origin)


def names() -> list[str]:
    import pkgutil

    found = (module.name.removeprefix(_PREFIX) for module in pkgutil.iter_modules() if module.name.startswith(_PREFIX))
    return sorted(filter(exists, found))


def load_lazily(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a generated package."""
    namespace = vars(sys.modules[package])
    homes: dict[str, tuple[str, str]] = namespace["_HOMES"]

    def module_of(name: str) -> ModuleType:
        return importlib.import_module(f"{package}.{homes[name][0]}")

    def get(name: str) -> Any:
        if name not in homes:
            raise _absent(package, name, homes)
        return namespace.setdefault(name, getattr(module_of(name), homes[name][1]))

    def prototype(name: str) -> Proto | None:
        return module_of(name)._PROTOTYPES.get(name) if name in homes else None

    prototype_sources[package] = prototype
    return get, lambda: sorted({*namespace, *homes})


def extend(package: str) -> Callable[[str], Any]:
    """The `__getattr__` of a built-in package, which adds the operators of a generated package of its name."""
    name, exported = package.rpartition(".")[2], sys.modules[package].__all__
    namesake = importlib.import_module(_PREFIX + name) if exists(name) else None
    gained = set() if namesake is None else set(namesake.__all__) - set(exported)
    exported += sorted(gained)

    def get(attribute: str) -> Any:
        if attribute not in gained:
            raise _absent(package, attribute, exported)
        return getattr(namesake, attribute)

    return get


def _absent(package: str, name: str, known: Collection[str]) -> Exception:
    """The error for a name that a package of operators lacks, with the names that may have been meant."""
    if name.startswith("_"):
        return AttributeError(f"module {package!r} has no attribute {name!r}")
    import difflib
    import dis

    if name in operators() and operators()[name].has_function:
        hint = f"; it is in {_PARENT}.all"
    else:
        by_key = {other.lower(): other for other in known if not other.endswith("Output")}
        key = name.lower().replace("_", "")
        versions = [other for other in by_key if re.fullmatch(rf"{re.escape(key)}(v\d+)?", other)]
        close = [by_key[other] for other in versions or difflib.get_close_matches(key, by_key, cutoff=0.7)]
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
    caller = sys._getframe(2)
    if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:  # which would drop an AttributeError's text
        return ImportError(f"cannot import name {name!r} from {package!r}{hint}", name=package)
    return AttributeError(f"module {package!r} has no attribute {name!r}{hint}")


class Finder:
    """Finder and loader of `ge_builder.es.NAME`. It stands last, so the built-in modules win."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, package = name.rpartition(".")
        return ModuleSpec(name, cls) if parent == _PARENT and exists(package) else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_PREFIX + module.__name__.rpartition(".")[2])
