"""Run a list of launches in one call of machine code, on a rank's threads.

The caller offers a shared launch's parts, and takes them itself like any worker. So it waits only for parts that have
begun, and a worker that sleeps or has no core delays nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ge_builder._arrays import Array, aligned_empty
from ge_builder.kernels.code import INDEX, INT, Cell, Code, Term
from ge_builder.kernels.launch import Launch
from ge_builder.kernels.machine import address_of
from ge_builder.kernels.numbers import Pointer

_SCRATCH, _STRIDE, _OFFERED, _UNCLAIMED, _UNFINISHED, _DECLINED = range(6)
"""The words that the threads share."""
_KERNEL, _PARTS, _LENGTH, _WORDS = range(4)
"""The words of a launch in a program."""
_PATIENCE = 2000
"""How many times an idle worker yields its core before it goes to sleep: about a millisecond."""


class Workspace:
    """One rank's scratch memory and worker threads. It runs one program at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._shared = aligned_empty((8,), np.int64)
        self._shared[:] = 0
        self.address = self._shared.ctypes.data
        self._scratch = np.empty((threads, 0), np.float32)
        self._pool: ThreadPoolExecutor | None = None
        self._workers: list[Future[Any]] = []

    def reserve(self, count: int) -> None:
        if count > self._scratch.shape[1]:
            self._scratch = aligned_empty((self.threads, -(-count // 1024) * 1024), np.float32)
            self._shared[[_SCRATCH, _STRIDE]] = self._scratch.ctypes.data, self._scratch.strides[0]

    def wake(self) -> None:
        self._workers = [worker for worker in self._workers if not worker.done()]
        self._pool = self._pool or ThreadPoolExecutor(self.threads - 1, "ge_builder kernels")
        with contextlib.suppress(RuntimeError):  # no thread can be started, so the caller takes every part
            while len(self._workers) < self.threads - 1:
                self._workers.append(self._pool.submit(self._work, _function(_write_worker, 1)))

    def _work(self, worker: Callable[[int], int]) -> None:
        worker(self.address)


class Program:
    """Launches that are bound to their arrays."""

    def __init__(self, calls: Sequence[tuple[Launch, Sequence[Any]]], workspace: Workspace) -> None:
        self._calls, self._workspace = calls, workspace  # the words hold only their addresses
        words: list[int] = []
        starts = []
        for launch, arrays in calls:
            workspace.reserve(launch.scratch)
            starts.append(start := len(words))
            parts = workspace.threads if launch.is_shared else 1
            words += [address_of(launch.signature, launch.write), parts, _WORDS + len(launch.words), *launch.words]
            for place, slot in launch.buffers:
                words[start + _WORDS + place] = arrays[slot].ctypes.data
        self._words: Array = np.array(words, np.int64)
        address = self._words.ctypes.data
        self._starts = [address + 8 * start for start in (*starts, len(words))]
        self._is_shared = workspace.threads > 1 and any(launch.is_shared for launch, _ in calls)
        self._run = _function(_write_caller, 3)

    def run(self, first: int = 0) -> int | None:
        """Run from the launch `first` on. Give the number of the first one that declines, or None if none does."""
        if self._is_shared:
            self._workspace.wake()
        declined = self._run(self._workspace.address, self._starts[first], self._starts[-1])
        return self._starts.index(declined) if declined else None


@functools.cache
def _function(write: Callable[[], Code], parameters: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + parameters))(address_of(write.__name__, write))


def _write_caller() -> Code:
    """Run the launches between two addresses, and return that of one that declines."""
    code = Code(3)
    address, start, stop = code.parameters
    shared, at = Pointer.to(address, "int64"), Cell(start)
    with code.repeat(lambda: at.value < stop):
        launch = Pointer.to(at.value, "int64")
        parts = (launch + _PARTS).raw()
        (shared + _OFFERED).store(at.value)
        (shared + _DECLINED).store(code.constant(0))
        with code.when(parts.equals(1)):
            (shared + _DECLINED).store(_run_part(code, shared, code.constant(0)))
        with code.when(parts > 1):
            _change(shared + _UNFINISHED, "xchg", parts)
            _change(shared + _UNCLAIMED, "xchg", parts)
            _take_parts(code, shared)
            with code.repeat(lambda: _seen(shared + _UNFINISHED) > 0):
                code.call("sched_yield", INT)
        with code.when((shared + _DECLINED).raw() > 0):
            code.leave(at.value)
        at.value = at.value + (launch + _LENGTH).raw() * 8
    return code


def _write_worker() -> Code:
    code = Code(1)
    shared, idle = Pointer.to(code.parameters[0], "int64"), Cell(code.constant(0))
    with code.repeat(lambda: idle.value < _PATIENCE):
        with code.when(_seen(shared + _UNCLAIMED) > 0):
            _take_parts(code, shared)
            idle.value = code.constant(0)
        code.call("sched_yield", INT)
        idle.value = idle.value + 1
    return code


def _take_parts(code: Code, shared: Pointer) -> None:
    left = Cell(code.constant(1))
    with code.repeat(lambda: left.value > 0):
        left.value = _change(shared + _UNCLAIMED, "sub", code.constant(1))
        with code.when(left.value > 0):
            _change(shared + _DECLINED, "or", _run_part(code, shared, left.value - 1))
            _change(shared + _UNFINISHED, "sub", code.constant(1))


def _run_part(code: Code, shared: Pointer, part: Term) -> Term:
    address = (shared + _OFFERED).raw()
    launch = Pointer.to(address, "int64")
    scratch = (shared + _SCRATCH).raw() + part * (shared + _STRIDE).raw()
    kernel, parts = (launch + _KERNEL).raw().to("ptr", "inttoptr"), (launch + _PARTS).raw()
    return code.term(INDEX, 1, f"call i64 {kernel.name}({address + 8 * _WORDS}, {scratch}, {part}, {parts})")


def _seen(word: Pointer) -> Term:
    return word.address.code.term(INDEX, 1, f"load atomic i64, {word.address} acquire, align 8")


def _change(word: Pointer, operation: str, operand: Term) -> Term:
    """Change a word atomically, and give what it held."""
    return operand.code.term(INDEX, 1, f"atomicrmw {operation} {word.address}, {operand} acq_rel, align 8")
