"""Run a plan's segments on ONNX Runtime."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder._arrays import Array, aligned, aligned_empty
from ge_builder._onnxruntime import onnxruntime
from ge_builder.compiler.plan import Segment
from ge_builder.error import InvalidValueError
from ge_builder.executor.ort_sessions import CombinedPart, session_for
from ge_builder.ir import DataType
from ge_builder.ir.dtypes import from_numpy, to_numpy
from ge_builder.ops.lowering.emitter import ONNX_DTYPES

_SMALL = 16384
"""The elements of a tensor up to which waking other threads costs more than they save."""


def thread_count(local_ranks: int) -> int:
    """`GE_BUILDER_THREADS`, or else this rank's share of the cores."""
    if text := os.environ.get("GE_BUILDER_THREADS", "").strip():
        if not (text.isdecimal() and 0 < int(text) <= 1024):
            raise InvalidValueError(f"GE_BUILDER_THREADS is {text!r}; set it to a number from 1 to 1024, or unset it")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_ranks)


class SegmentRunner:
    """Runs one segment: on the rank's threads if its tensors are large, and else on the calling thread."""

    def __init__(self, segment: Segment, threads: int, repeats: int) -> None:
        """`repeats` is the number of the plan's segments that have this one's model."""
        values = (value for node in segment.nodes for value in (*node.inputs, *node.outputs) if value is not None)
        types = [value.type for value in values] if threads > 1 else []
        is_large, is_static = any(x.static and x.size > _SMALL for x in types), all(x.static for x in types)
        self._model, self._threads = segment.model, threads
        self._session = session_for(segment.model, threads if is_large else 1, is_hot=is_static and repeats > 2)
        self._may_grow = threads > 1 and not is_large and not is_static
        self._inputs = [(name, segment.slots[value]) for name, value in segment.inputs.items()]
        self._names = list(segment.outputs)
        self._slots = [segment.slots[value] for value in segment.outputs.values()]
        self._aligned = segment.needs_alignment
        self._bfloat16 = [name for name, value in segment.inputs.items() if value.type.dtype is DataType.DT_BF16]
        self._gives_bfloat16 = any(value.type.dtype is DataType.DT_BF16 for value in segment.outputs.values())

    def run(self, slots: list[Any] | dict[int, Any]) -> None:
        feeds = {name: slots[slot] for name, slot in self._inputs}
        for name in self._aligned:
            feeds[name] = aligned(feeds[name])
        session = self._session
        if self._may_grow and any(array.size > _SMALL for array in feeds.values()):
            session = self._threaded_session
        if self._bfloat16 or self._gives_bfloat16:
            results = self._run_with_bfloat16(session, feeds)
        else:
            results = session.run(self._names, feeds)
        for slot, result in zip(self._slots, results, strict=True):
            slots[slot] = result

    @functools.cached_property
    def _threaded_session(self) -> Any:
        return session_for(self._model, self._threads)

    def _run_with_bfloat16(self, session: Any, feeds: dict[str, Array]) -> list[Array]:
        """ONNX Runtime does not convert bfloat16 to or from NumPy, so its bits are handed over."""
        wrap = onnxruntime().OrtValue
        arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        values = {
            name: wrap.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), ONNX_DTYPES[DataType.DT_BF16])
            if name in self._bfloat16
            else wrap.ortvalue_from_numpy(array)
            for name, array in arrays.items()
        }
        results = []
        for value in session.run_with_ort_values(self._names, values):
            if value.element_type() == ONNX_DTYPES[DataType.DT_BF16]:
                results.append(aligned_empty(tuple(value.shape()), to_numpy(DataType.DT_BF16)))
                if results[-1].size:
                    ctypes.memmove(results[-1].ctypes.data, value.data_ptr(), results[-1].nbytes)
            else:
                results.append(value.numpy().copy())
        return results

    def bind(self, slots: Sequence[Any]) -> Callable[[], None]:
        if isinstance(self._session, CombinedPart):
            return functools.partial(self._run_into, slots)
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

    def _run_into(self, slots: Sequence[Any]) -> None:
        results = {slot: slots[slot] for _, slot in self._inputs}
        self.run(results)
        for slot in self._slots:
            slots[slot][...] = results[slot]


def _bind(bind: Callable[..., None], name: str, array: Array) -> None:
    bind(name, "cpu", 0, ONNX_DTYPES[from_numpy(array.dtype)], array.shape, array.ctypes.data)
