"""Run the checks: first on this host alone, then on every rank together, then judge what all hosts found."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ge_builder.cluster import visible_devices
from ge_builder.cluster.devices import VISIBLE_DEVICES
from ge_builder.cluster.job_folder import new_job_folder
from ge_builder.cluster.launcher import launch
from ge_builder.cluster.placement import Placement
from ge_builder.error import CommError, GeError, GeWarning
from ge_builder.precheck.base import Facts, Note, Result, python_command
from ge_builder.precheck.checks import CHECKS, env_variable
from ge_builder.precheck.job import Job

ORDERS, STATE, CAUSE, CONSEQUENCE = "orders", "state.json", "cause", "consequence"
LAUNCH = "launch"
"""The row that says why the ranks did not finish."""
Progress = Callable[[str], None]


def run(job: Job, placed: Placement | CommError, progress: Progress) -> dict[str, Result]:
    """Each check's result. `placed` is the error itself if the master port can't be had, which is then reported."""
    view = {}
    for name in job.checks:
        progress(f"{name} on this host")
        view[name] = _look_at_host(name, job)
    several = len(job.table.servers) > 1
    with_ranks = [name for name in job.checks if several or CHECKS[name].needs_ranks(job, view[name]["facts"])]
    state: Facts = {}
    fault = None
    if with_ranks and isinstance(placed, CommError):
        fault = str(placed)
    elif with_ranks and isinstance(placed, Placement):
        state, fault = _run_ranks(job, placed, view, progress)

    views = dict(enumerate(state["views"])) if state else {job.node_rank: view}
    measured = state.get("measured", {})
    results = {}
    for name in job.checks:
        if name in with_ranks and name not in measured:
            result = Result("not finished, because the ranks could not run", skipped=True)
        else:
            facts = {node: found[name]["facts"] for node, found in views.items()}
            result = CHECKS[name].judge(job, facts, measured.get(name))
        result.notes[:0] = [Note(**note) for found in views.values() for note in found[name]["notes"]]
        results[name] = result
    if fault is not None:
        results[LAUNCH] = Result("the ranks could not run", [Note("failed", fault, node_rank=job.node_rank)])
    return results


def _look_at_host(name: str, job: Job) -> Facts:
    notes: list[Note] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GeWarning)
        facts = CHECKS[name].on_host(job, notes)
    notes += [Note("warning", str(warning.message)) for warning in caught if issubclass(warning.category, GeWarning)]
    return {"facts": facts, "notes": [dataclasses.asdict(note) | {"node_rank": job.node_rank} for note in notes]}


def _run_ranks(job: Job, placement: Placement, view: Facts, progress: Progress) -> tuple[Facts, str | None]:
    environment = {
        "HCCL_CONNECT_TIMEOUT": str(job.timeout),
        "HCCL_EXEC_TIMEOUT": str(job.timeout + 30),  # longer than the wait for an NPU, which names its own fault
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
        "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR"),  # else each rank warns of reverse DNS
    }
    with contextlib.suppress(GeError):
        if visible_devices() is not None:
            environment[VISIBLE_DEVICES] = os.environ[VISIBLE_DEVICES]
    with new_job_folder() as folder:
        (folder / ORDERS).write_bytes(pickle.dumps((job, view)))
        progress(f"starting {len(job.local_ranks)} of {len(job.table)} ranks")
        # Bad values are already reported, and must not keep the other checks from running.
        with without(VISIBLE_DEVICES, *env_variable.bad_values()), _following(job, folder, progress):
            try:
                outcome = launch(python_command(f"{__package__}.rank", str(folder)), placement, environment=environment)
            except GeError as error:
                return {}, str(error)
        if outcome.interrupted:
            raise SystemExit(outcome.status)
        errors = (path.read_text("utf-8") for path in (folder / CAUSE, folder / CONSEQUENCE) if path.exists())
        return _state(folder), next(errors, outcome.summary) if outcome.status else None


def _state(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / STATE).read_bytes())) if (folder / STATE).exists() else {}


@contextlib.contextmanager
def without(*names: str) -> Iterator[None]:
    saved: Mapping[str, str] = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved)


@contextlib.contextmanager
def _following(job: Job, folder: Path, progress: Progress) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        seen, shown = None, None
        while not ended.wait(0.1):
            with contextlib.suppress(FileNotFoundError):
                if seen != (seen := (folder / STATE).stat().st_mtime_ns):
                    running = job.checks[len(_state(folder)["measured"]) :][:1]
                    if running and shown != (shown := running):
                        progress(f"{running[0]} on every rank")

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(1)
