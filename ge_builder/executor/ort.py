"""Run a plan's segments on ONNX Runtime."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder._arrays import Array, aligned, aligned_empty
from ge_builder.compiler.plan import Segment
from ge_builder.error import InvalidValueError
from ge_builder.ir import DataType
from ge_builder.ir.dtypes import from_numpy, to_numpy
from ge_builder.ops.lowering.emitter import ONNX_DTYPES

_sessions: weakref.WeakValueDictionary[tuple[bytes, int, int], Any] = weakref.WeakValueDictionary()


def thread_count(local_ranks: int) -> int:
    """`GE_BUILDER_THREADS`, or else this rank's share of the cores."""
    if text := os.environ.get("GE_BUILDER_THREADS", "").strip():
        if not (text.isdecimal() and 0 < int(text) <= 1024):
            raise InvalidValueError(f"GE_BUILDER_THREADS is {text!r}; set it to a number from 1 to 1024, or unset it")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks)


@functools.cache
def _onnxruntime() -> Any:
    import onnxruntime as ort

    # Sessions that each keep an arena take many times the memory of ones that share it.
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with contextlib.suppress(RuntimeError):  # the program registered one itself
        ort.create_and_register_allocator(memory, None)
    return ort


def _session(model: bytes, threads: int) -> Any:
    key = (model, threads, os.getpid())  # a forked child has none of its parent's threads
    session = _sessions.get(key)
    if session is None:
        ort = _onnxruntime()
        options = ort.SessionOptions()
        # Lowerings are already what should run; rewrites would move roundings and make `fetch` change results.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False
        options.log_severity_level = 4
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = _sessions[key] = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.disable_fallback()
    return session


class SegmentRunner:
    def __init__(self, segment: Segment, threads: int) -> None:
        self._session = _session(segment.model, threads)
        self._inputs = [(name, segment.slots[value]) for name, value in segment.inputs.items()]
        self._names = list(segment.outputs)
        self._slots = [segment.slots[value] for value in segment.outputs.values()]
        self._aligned = segment.needs_alignment
        self._bfloat16 = [name for name, value in segment.inputs.items() if value.type.dtype is DataType.DT_BF16]
        self._gives_bfloat16 = any(value.type.dtype is DataType.DT_BF16 for value in segment.outputs.values())

    def run(self, slots: list[Any]) -> None:
        feeds = {name: slots[slot] for name, slot in self._inputs}
        for name in self._aligned:
            feeds[name] = aligned(feeds[name])
        if self._bfloat16 or self._gives_bfloat16:
            results = self._run_with_bfloat16(feeds)
        else:
            results = self._session.run(self._names, feeds)
        for slot, result in zip(self._slots, results, strict=True):
            slots[slot] = result

    def _run_with_bfloat16(self, feeds: dict[str, Array]) -> list[Array]:
        """ONNX Runtime does not convert bfloat16 to or from NumPy, so its bits are handed over."""
        wrap = _onnxruntime().OrtValue
        arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        values = {
            name: wrap.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), ONNX_DTYPES[DataType.DT_BF16])
            if name in self._bfloat16
            else wrap.ortvalue_from_numpy(array)
            for name, array in arrays.items()
        }
        results = []
        for value in self._session.run_with_ort_values(self._names, values):
            if value.element_type() == ONNX_DTYPES[DataType.DT_BF16]:
                results.append(aligned_empty(tuple(value.shape()), to_numpy(DataType.DT_BF16)))
                if results[-1].size:
                    ctypes.memmove(results[-1].ctypes.data, value.data_ptr(), results[-1].nbytes)
            else:
                results.append(value.numpy().copy())
        return results

    def bind(self, slots: Sequence[Any]) -> Callable[[], None]:
        binding = self._session.io_binding()
        # Only a constant or a variable that nothing has written to can need a copy here.
        arrays = {name: np.asarray(slots[slot], order="C") for name, slot in self._inputs}
        arrays |= {name: aligned(arrays[name]) for name in self._aligned}
        for name, array in arrays.items():
            _bind(binding.bind_input, name, array)
        for name, slot in zip(self._names, self._slots, strict=True):
            _bind(binding.bind_output, name, slots[slot])
        binding.arrays = arrays  # it holds only their addresses
        return functools.partial(self._session.run_with_iobinding, binding)


def _bind(bind: Callable[..., None], name: str, array: Array) -> None:
    bind(name, "cpu", 0, ONNX_DTYPES[from_numpy(array.dtype)], array.shape, array.ctypes.data)
