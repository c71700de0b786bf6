"""Choose the back end. Light to import, because the launcher and `import ge` ask before anything runs."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys

from ge_builder._alias import FOLDER, is_alias
from ge_builder.cluster.hardware import A2, Chip, detect_chips
from ge_builder.error import BackendError

VARIABLE = "GE_BUILDER_BACKEND"
CPU, ASCEND = "cpu", "ascend"
USE_THE_CPU = f"To run on the CPU instead, pass --backend cpu or set {VARIABLE}=cpu"
SOURCE_CANN = (
    "load CANN's environment first: source /usr/local/Ascend/ascend-toolkit/set_env.sh (or your own install's)"
)


def requested_backend() -> str | None:
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name not in ("", CPU, ASCEND):
        raise BackendError(f"{VARIABLE} is {os.environ[VARIABLE]!r}; set it to {CPU} or {ASCEND}, or unset it")
    return name or None


def choose_backend(requested: str | None = None) -> str:
    """The back end: `requested`, else the variable's, else the hardware's. Raises if that can't run here."""
    name = requested or requested_backend() or backend_for(chips())
    if name == ASCEND and cann_folder() is None:
        found = f"this machine has an {chips()[0]}" if chips() else "the ascend back end was asked for"
        raise BackendError(f"{found}, but CANN's Python package `ge` can't be found; {SOURCE_CANN}. {USE_THE_CPU}")
    return name


def backend_for(found: list[Chip]) -> str:
    """The back end that the hardware implies. A machine with an NPU never falls back to the CPU."""
    if other := next((chip for chip in found if chip.pci_id != A2), None):
        raise BackendError(f"this machine has an {other}, and only the A2 ({A2}) is supported. {USE_THE_CPU}")
    return ASCEND if found else CPU


@functools.cache
def chips() -> list[Chip]:
    return detect_chips()


def cann_folder() -> str | None:
    """The folder that holds CANN's package `ge`, told from others of that name by its `ge_global`. Imports nothing."""
    if (loaded := sys.modules.get("ge")) is not None and not is_alias(loaded):
        folders = getattr(loaded, "__path__", None)
    else:
        spec = importlib.machinery.PathFinder.find_spec("ge", [entry for entry in sys.path if entry != FOLDER])
        folders = spec and spec.submodule_search_locations
    ours = (folder for folder in folders or () if importlib.machinery.PathFinder.find_spec("ge_global", [folder]))
    return next(map(os.path.dirname, ours), None)
