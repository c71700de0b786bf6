"""Refuse, by name, the modules of GE's Python package that concern only its compiler or the hardware."""

from __future__ import annotations

_OFFLINE_COMPILE = "offline_compile"
_DEVICE_ONLY = {
    "custom_op": "device kernels",
    "onnx_plugin": "plug-ins for GE's ONNX parser",
    "pyatc": "the ATC model converter",
    "runtime": "the types of device kernels",
}


def refusal(name: str) -> ImportError:
    """The error for importing `ge.runtime`, `ge_builder.pyatc` and the like."""
    module = name.partition(".")[2]
    if module == _OFFLINE_COMPILE:
        text = (
            f"{name} (compiling .om models) needs CANN and an NPU device to run them on, and CANN's ge.{module} can't "
            "be found; source CANN's set_env.sh first"
        )
    else:
        text = (
            f"{name} ({_DEVICE_ONLY[module]}) needs CANN and an NPU device, and ge_builder has no counterpart; "
            f"on a board, use CANN's own ge.{module} under the ascend back end"
        )
    return ImportError(text, name=name)  # `from ge import x` would swallow a ModuleNotFoundError, and its text with it


def refuse_if_device_only(name: str) -> None:
    top, _, module = name.partition(".")
    if top in ("ge", "ge_builder") and module in _DEVICE_ONLY:
        raise refusal(name)


class Refusal:
    """An import finder that stands last, so it is asked only for modules that don't exist."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("ge_builder."):
            refuse_if_device_only(name)
