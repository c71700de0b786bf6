"""The one place that imports ONNX Runtime, with its telemetry off, and that sets its sessions' options."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from typing import Any

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_threaded: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def onnxruntime() -> Any:
    """The module. Unless told not to, it would report to its makers and leave a device id in the home folder."""
    is_our_choice, was_imported = not os.environ.get(_NO_TELEMETRY), "onnxruntime" in sys.modules
    if is_our_choice:
        os.environ[_NO_TELEMETRY] = "1"
    import onnxruntime as ort

    if is_our_choice and was_imported:  # the variable is read on import, so this is all that can still be done
        ort.disable_telemetry_events()
    # Sessions that each keep an arena take many times the memory of ones that share it.
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with contextlib.suppress(RuntimeError):  # the program registered one itself
        ort.create_and_register_allocator(memory, None)
    return ort


def new_session(model: bytes, threads: int = 1) -> Any:
    """A session on the CPU that runs `model` as it is written. With several `threads` it has a pool of its own."""
    ort = onnxruntime()
    options = ort.SessionOptions()
    # Lowerings are already what should run; rewrites would move roundings and make `fetch` change results.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    if threads > 1:
        _threaded.add(session)
    return session


def _keep_inherited_sessions() -> None:
    """A forked child has none of its parent's threads, and destroying a session would wait for them for ever."""
    for session in _threaded:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    _threaded.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)
