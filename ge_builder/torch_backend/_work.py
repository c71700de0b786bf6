"""Calls that run in the background, and the handles that torch waits on."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ge_builder.error import CommTimeout, UnsupportedError

if TYPE_CHECKING:
    from ge_builder.comm.transfers.transfer import Transfer


class _Work(dist.Work):
    """What the handles of collectives and of transfers share."""

    def __init__(self, what: str, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._what, self._tensors = what, tensors

    def _ends_within(self, seconds: float) -> bool:
        raise NotImplementedError

    def exception(self) -> Any:
        raise NotImplementedError

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else math.inf
        if not self._ends_within(seconds):
            raise CommTimeout(f"{self._what} has not completed within the {seconds:g} s given to wait(), and goes on")
        if (error := self.exception()) is not None:
            raise error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._ends_within(0)

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors


class CollectiveWork(_Work):
    def __init__(self, what: str, tensors: list[torch.Tensor], run: Callable[[], None]) -> None:
        super().__init__(what, tensors)
        self._run: Callable[[], None] | None = run
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._signal: torch.futures.Future[None] | None = None
        self._future: torch.futures.Future[Any] | None = None
        self.is_awaited = False

    def execute(self) -> None:
        assert self._run is not None
        try:
            self._run()
        except BaseException as error:
            self._error = error
        with QUEUE.changed:
            self._run, signal = None, self._signal
        try:
            if signal is not None:
                signal.set_result(None)
        finally:
            self._unfinished.release()

    def exception(self) -> Any:
        return self._error

    def _ends_within(self, seconds: float) -> bool:
        if not self._unfinished.locked() or (self._run is None and QUEUE.is_running_here()):
            return True
        with QUEUE.waiting() if seconds else contextlib.nullcontext():
            has_ended = self._unfinished.acquire(timeout=-1 if seconds == math.inf else seconds)
        if has_ended:
            self._unfinished.release()
        return has_ended

    def get_future(self) -> torch.futures.Future[Any]:
        with QUEUE.changed:
            if self._future is None:
                # An error that is set on a future is only a value to torch's C++ code, unlike one that `then` meets.
                self._signal = torch.futures.Future()
                self._future = self._signal.then(self._outcome)
                if self._run is None:
                    self._signal.set_result(None)
        if torch._C._current_graph_task_id() == -1:
            self.is_awaited = True
        else:
            # DDP waits at the end of the backward pass. Just before that, an error keeps its class and Ctrl-C works.
            torch.autograd.Variable._execution_engine.queue_callback(self.synchronize)
        return self._future

    def _outcome(self, signal: object) -> list[torch.Tensor]:
        if self._error is not None:
            raise self._error
        return self._tensors


class TransferWork(_Work):
    def __init__(self, what: str, tensor: torch.Tensor, transfer: Transfer, finish: Callable[[], None]) -> None:
        super().__init__(what, [tensor])
        self._transfer = transfer
        self._finish: Callable[[], None] | None = finish

    def exception(self) -> Any:
        return self._transfer.error

    def _ends_within(self, seconds: float) -> bool:
        has_ended = self._transfer.wait(seconds)
        if has_ended and self._finish and self._transfer.error is None:
            self._finish()
            self._finish = None
        return has_ended

    def _source_rank(self) -> int:
        self.wait()
        return self._transfer.signature.root

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        raise UnsupportedError(f"{self._what} has no future; call wait() or is_completed()")


class _Queue:
    """A process's collectives, in all of its groups. They run one at a time, in the order in which they were called."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed = threading.Condition()
        self._works: deque[CollectiveWork] = deque()
        """The first one is running."""
        self._runner: int | None = None
        self._thread: threading.Thread | None = None
        self._waiters = 0

    def start(self, work: CollectiveWork, in_background: bool) -> None:
        if self.is_running_here():  # from a future's callback, which may go on to wait for it
            work.execute()
            return
        with self.changed:
            runs_here = not (in_background or self._works)
            work.is_awaited = not in_background
            self._works.append(work)
            if runs_here:
                self._runner = threading.get_ident()
            elif self._thread is None:
                self._thread = threading.Thread(target=self._work, name="ge_builder collectives", daemon=True)
                self._thread.start()
            else:
                self.changed.notify()
        if runs_here:
            self._run_first()

    def is_running_here(self) -> bool:
        return self._runner == threading.get_ident()

    def holds_up_program(self) -> bool:
        with self.changed:
            return self._waiters > 0 or any(work.is_awaited for work in self._works)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        with self.changed:
            self._waiters += 1
        try:
            yield
        finally:
            with self.changed:
                self._waiters -= 1

    def finish(self) -> None:
        """Wait for the calls that nobody has waited for, since other ranks need this one's part in them."""
        with self.changed:
            last = self._works[-1] if self._works else None
        if last is not None and not self.is_running_here():
            last._ends_within(math.inf)

    def finish_at_exit(self) -> None:
        if not hasattr(sys, "last_value"):
            self.finish()

    def _work(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._works and self._runner is None)
                self._runner = threading.get_ident()
            self._run_first()

    def _run_first(self) -> None:
        try:
            self._works[0].execute()
        finally:
            with self.changed:
                self._works.popleft()
                self._runner = None
                if self._works:
                    self.changed.notify()


QUEUE = _Queue()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=QUEUE.reset)
