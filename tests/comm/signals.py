"""How the processes of a test tell each other, through files, that something has happened and when."""

import contextlib
import os
import time
from pathlib import Path

from ge_builder.cluster import RankTable
from ge_builder.comm.joining import join


def mark(name):
    Path(f"{name}.{os.getpid()}.part").write_text(repr(time.monotonic()))
    os.replace(f"{name}.{os.getpid()}.part", name)


def await_mark(name, timeout=90):
    deadline = time.monotonic() + timeout
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never happened"
        time.sleep(0.01)
    return float(Path(name).read_text())


@contextlib.contextmanager
def timed():
    try:
        yield
    except BaseException:
        mark(f"failed-{os.getpid()}")
        raise


def graph_world():
    """The communicator that the executor would get in this process."""
    return join(RankTable.load(os.environ["RANK_TABLE_FILE"]), int(os.environ["RANK_ID"]))
