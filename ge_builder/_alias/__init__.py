"""Let `import ge...` give ge_builder's own modules, without ever installing a top-level `ge`.

A child process finds `path/ge.py` through PYTHONPATH, and that installs the finder there. So nothing runs in a process
that never imports `ge`, and `sitecustomize` stays the user's.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

from ge_builder._needs_cann import refuse_if_device_only

FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")
LIGHTNING_FOLDER = os.path.join(os.path.dirname(FOLDER), "lightning_path")
"""Holds the placeholder of `lightning_npu`, which is wanted with either back end."""
_MODULES = frozenset(
    {"allocator", "error", "es", "ge_global", "graph", "offline_compile", "passes", "session", "utils"}
)


class _Finder:
    """Finder and loader of `ge` and its modules."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if top != "ge":
            return None
        refuse_if_device_only(name)
        if rest and not (rest.partition(".")[0] in _MODULES and importlib.util.find_spec(f"ge_builder.{rest}")):
            return None
        return ModuleSpec(name, cls, is_package=not rest)  # type: ignore[arg-type]  # importlib.abc is slow to import

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        # The importer returns what `sys.modules` holds afterwards, so our module keeps its own name and spec.
        if module.__name__ != "ge":
            sys.modules[module.__name__] = importlib.import_module("ge_builder" + module.__name__.removeprefix("ge"))


def is_alias(module: ModuleType) -> bool:
    """Whether this `ge` is ours and not CANN's."""
    return getattr(module, "__loader__", None) is _Finder


def python_path(environment: Mapping[str, str], alias: bool) -> str:
    """The PYTHONPATH for a child in which `ge` is ours, or is not, and in which `lightning_npu` resolves."""
    given = environment.get("PYTHONPATH")
    entries = [entry for entry in given.split(os.pathsep) if entry not in (FOLDER, LIGHTNING_FOLDER)] if given else []
    return os.pathsep.join([*[FOLDER] * alias, *entries, LIGHTNING_FOLDER])


def step_aside() -> None:
    """Leave the name `ge` to CANN in this process."""
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _Finder]
    if (loaded := sys.modules.get("ge")) is not None and is_alias(loaded):
        _take_modules()


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Let `ge` be ours inside the block, and afterwards whatever it was."""
    if _Finder in sys.meta_path:
        yield
        return
    set_aside = _take_modules()
    sys.meta_path.insert(0, _Finder)
    try:
        yield
    finally:
        sys.meta_path.remove(_Finder)
        _take_modules()
        sys.modules.update(set_aside)


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "ge"}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if FOLDER not in sys.path:  # multiprocessing gives its children this list in place of their own
        sys.path.insert(1, FOLDER)
    if LIGHTNING_FOLDER not in sys.path:
        sys.path.append(LIGHTNING_FOLDER)
    os.environ["PYTHONPATH"] = python_path(os.environ, alias=True)
