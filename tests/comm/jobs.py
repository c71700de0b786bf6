"""Start ranks by hand, as separate processes, and collect what they say."""

import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from ge_builder.cluster import RankTable
from tests.support.processes import environment

PRELUDE = """\
import os, signal, sys, time
from pathlib import Path
import numpy as np
from ge_builder.comm import world
from ge_builder.error import *
from tests.comm.signals import await_mark, graph_world, mark, timed
rank = int(os.environ.get("RANK_ID", 0))
"""
FIRST_LINE = PRELUDE.count("\n") + 1


class Rank:
    def __init__(self, command, variables):
        self._log = Path(tempfile.mkstemp(".log", dir=".")[1])
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text()

    def ends(self, status=0, timeout=90):
        """The output, once the process has ended with this status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        assert self.process.returncode == status, self.output
        return self.output

    def fails(self, kind, *words):
        """The text of the error that ended the process, which is of this class and has these words."""
        output = self.ends(1)
        assert f"\nge_builder.error.{kind}: " in output, output
        text = output.rpartition(f"\nge_builder.error.{kind}: ")[2]
        assert [word for word in words if word not in text] == [], output
        return text

    @property
    def failed_at(self):
        """When the block under `timed()` raised."""
        return float(Path(f"failed-{self.pid}").read_text())


class Jobs:
    """Every process that it starts is ended with the test."""

    def __init__(self):
        self.temporary = Path("tmp").resolve()
        self.temporary.mkdir()
        self._started = []

    def program(self, text):
        path = Path(f"job{len(list(Path().glob('job*.py'))) or ''}.py")
        path.write_text(PRELUDE + textwrap.dedent(text).lstrip("\n"))
        return path

    def table(self, devices, name="table.json"):
        RankTable.local(range(devices) if isinstance(devices, int) else devices).save(name)
        return name

    def start(self, program, rank, table="table.json", prefix=(), **variables):
        defaults = {"TMPDIR": self.temporary, "PYTHONUNBUFFERED": 1, "OPENBLAS_NUM_THREADS": 1}
        variables = environment(RANK_ID=rank, RANK_TABLE_FILE=table, **defaults | variables)
        self._started.append(Rank([*prefix, sys.executable, str(program)], variables))
        return self._started[-1]

    def command(self, prefix, arguments):
        """Start `ge-builder`."""
        command = [*prefix, sys.executable, "-m", "ge_builder", *map(str, arguments)]
        self._started.append(Rank(command, environment(TMPDIR=self.temporary)))
        return self._started[-1]

    def run(self, text, size, **variables):
        program, table = self.program(text), self.table(size)
        return [self.start(program, rank, table, **variables) for rank in range(size)]

    def leftovers(self):
        return [path for root in self.temporary.glob("ge_builder-*") for path in root.iterdir()]

    def end_all(self):
        for rank in self._started:
            if rank.process.poll() is None:
                os.killpg(rank.pid, 9)
                rank.process.wait()
