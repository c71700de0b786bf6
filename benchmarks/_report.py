"""What the benchmarks share: starting ranks, timing a call, and printing a ratio beside its target."""

from __future__ import annotations

import gc
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def launch(ranks: int, module: str, *arguments: object, **variables: str) -> Any:
    """Run `python -m module` on several ranks, and return the JSON that one of them prints last."""
    command = [sys.executable, "-m", "ge_builder", "run", "-n", str(ranks), "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    line = done.stdout.splitlines()[-1]
    return json.loads(line[line.index("{") :])


def timed(function: Callable[..., object], *arguments: object) -> float:
    gc.collect()
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def report(what: str, ratio: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    met = (at_least is None or ratio >= at_least) and (at_most is None or ratio <= at_most)
    target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"{what}: {ratio:.2f}x (target {target}: {'met' if met else 'MISSED'})")
