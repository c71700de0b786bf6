"""Run the command line and scripts as real processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.environment import ROOT


def environment(**variables):
    """This process's environment, with the checkout importable and this Python's programs first on the path."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in variables.items()}}


def execute(*command, status=0, timeout=120, cwd=None, **variables):
    """Run a command and check its exit status, unless `status` is None."""
    done = subprocess.run(
        list(map(str, command)),
        env=environment(**variables),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert status in (None, done.returncode), f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli(*arguments, **options):
    return execute(sys.executable, "-m", "ge_builder", *arguments, **options)


def script(text, name="script.py"):
    """Write a script into the test's folder."""
    path = Path(name).resolve()
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path
