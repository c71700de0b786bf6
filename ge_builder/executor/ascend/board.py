"""One of CANN's sessions, with the graphs that were loaded into it and their temporary files."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ge_builder._log import logger
from ge_builder.cluster.job_folder import JOB_DIR
from ge_builder.error import GeError
from ge_builder.executor.ascend.cann import Cann, call
from ge_builder.executor.ascend.graphs import BoardGraph
from ge_builder.formats import save_air
from ge_builder.ir import Array, Format

_MOST_FORMS = 32
"""Of one graph; the board holds a compiled model for each."""
_HIGHEST_ID = 2**31 - 1
_VARIABLE_ACCELERATION = "ge.exec.variable_acc"
"""Unless "False", compiling one graph may change a variable's layout, and GE then refuses the others that have it."""
_STALE = "remove it from GE first"
"""From GE's message for such a graph. Its Python API has no other way to tell."""


@dataclass
class Loaded:
    """One form of a graph that CANN holds."""

    board_id: int
    form: BoardGraph
    formats: list[Format]
    options: dict[str, str]
    cann_graph: Any = None
    """Kept alive, since CANN compiles it only at the first run."""


class Board:
    """A session of CANN. It may hold a user's graph in several forms: for other input types, or with values to fetch.

    The first has the user's id, which CANN's logs and dumps show. The owner None stands for our own graphs.
    """

    def __init__(self, cann: Cann, options: Mapping[str, str]) -> None:
        self._cann = cann
        self._session = cann.session(options)
        self._options = {**cann.options, **options}
        self._loaded: dict[int | None, dict[Hashable, Loaded]] = {}
        # The launcher removes the job's folder even when this process is killed.
        job_dir = os.environ.get(JOB_DIR, "")
        parent = job_dir if os.path.isdir(job_dir) and not os.environ.get("TMPDIR") else None
        self._folder = Path(tempfile.mkdtemp(prefix="ge-air-", dir=parent)).absolute()
        self._remove_files = weakref.finalize(self, _remove_folder, self._folder, os.getpid())

    def close(self) -> None:
        self._loaded.clear()
        self._session = None
        self._remove_files()

    def find(self, owner: int | None, key: Hashable) -> Loaded | None:
        return self._loaded.get(owner, {}).get(key)

    def load(self, owner: int | None, key: Hashable, form: BoardGraph, options: Mapping[str, str]) -> Loaded:
        forms = self._loaded.setdefault(owner, {})
        if len(forms) >= _MOST_FORMS:
            self._remove(forms, next(iter(forms)))
        formats = [node.outputs[0].declare().format for node in form.graph.inputs]
        loaded = Loaded(self._free_id(owner), form, formats, dict(options))
        has_variables = any(node.is_variable for node in form.graph.all_nodes())
        if has_variables and _VARIABLE_ACCELERATION not in self._options:
            loaded.options.setdefault(_VARIABLE_ACCELERATION, "False")
        self._add(loaded)
        forms[key] = loaded
        return loaded

    def _add(self, loaded: Loaded) -> None:
        graph, air = loaded.form.graph, self._folder / str(loaded.board_id) / "graph.air"
        try:
            save_air(graph, air)
            loaded.cann_graph = self._cann.graph(graph.name, air)
            call("add_graph", self._session.add_graph, loaded.board_id, loaded.cann_graph, loaded.options or None)
        except BaseException:
            shutil.rmtree(air.parent, ignore_errors=True)
            raise
        air.unlink()  # the weights that a huge model has beside it stay until the graph goes
        logger.info('handed graph "%s" to CANN with id %d', graph.name, loaded.board_id)

    def _free_id(self, wanted: int | None) -> int:
        """An id that no loaded graph has: CANN silently keeps the old graph when one is used again."""
        taken = {loaded.board_id for forms in self._loaded.values() for loaded in forms.values()}
        if wanted is not None and wanted not in taken:
            return wanted
        return next(number for number in itertools.count(_HIGHEST_ID, -1) if number not in taken)

    def unload(self, owner: int) -> None:
        forms = self._loaded.get(owner, {})
        for key in list(forms):
            self._remove(forms, key)

    def _remove(self, forms: dict[Hashable, Loaded], key: Hashable) -> None:
        call("remove_graph", self._session.remove_graph, forms[key].board_id)
        shutil.rmtree(self._folder / str(forms.pop(key).board_id), ignore_errors=True)

    def run(self, loaded: Loaded, feeds: Sequence[Array], *, read: bool = True) -> list[Array]:
        """Run a graph and return its outputs. Without `read` they stay with CANN, since fetching them is slow."""
        tensors = self._cann.tensors(feeds, loaded.formats, self._folder / "feed.bin")
        try:
            outputs = call("run_graph", self._session.run_graph, loaded.board_id, tensors)
        except GeError as error:
            if _STALE not in str(error):
                raise
            call("remove_graph", self._session.remove_graph, loaded.board_id)  # GE refused it before any node ran
            self._add(loaded)
            outputs = call("run_graph", self._session.run_graph, loaded.board_id, tensors)
        graph = loaded.form.graph
        if not (read and graph.outputs):
            return []
        if len(outputs) != len(graph.outputs):
            raise GeError(f'CANN returned {len(outputs)} outputs, but graph "{graph.name}" has {len(graph.outputs)}')
        return [self._cann.array(f'output {k} of graph "{graph.name}"', tensor) for k, tensor in enumerate(outputs)]


def _remove_folder(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child that exits must leave its parent's files
        shutil.rmtree(folder, ignore_errors=True)
