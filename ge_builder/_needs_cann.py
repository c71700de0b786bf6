"""Refuse, by name, the modules of GE's Python package that concern only its compiler or the hardware."""

from __future__ import annotations

_DEVICE_ONLY = {
    "custom_op": "device kernels",
    "offline_compile": "compiling .om models",
    "onnx_plugin": "plug-ins for GE's ONNX parser",
    "passes": "passes of GE's compiler",
    "pyatc": "the ATC model converter",
    "runtime": "the types of device kernels",
}


def refuse_if_device_only(name: str) -> None:
    """Raise an ImportError for `ge.passes`, `ge_builder.passes` and the like."""
    top, _, module = name.partition(".")
    if top in ("ge", "ge_builder") and module in _DEVICE_ONLY:
        # `from ge import passes` would swallow a ModuleNotFoundError, and its text with it.
        raise ImportError(
            f"{name} ({_DEVICE_ONLY[module]}) needs CANN and an NPU device, and ge_builder has no counterpart; "
            f"on a board, use CANN's own ge.{module} under the ascend back end",
            name=name,
        )


class Refusal:
    """An import finder that stands last, so it is asked only for modules that don't exist."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("ge_builder."):
            refuse_if_device_only(name)
