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


@dataclass
class Loaded:
    board_id: int
    form: BoardGraph
    formats: list[Format]
    cann_graph: Any
    """Kept alive, since CANN compiles it only at the first run."""


class Board:
    """A user's graph may be loaded in several forms: for other input types, or with values to fetch.

    The first has the user's id, which CANN's logs and dumps show. The owner None stands for our own graphs.
    """

    def __init__(self, cann: Cann, options: Mapping[str, str]) -> None:
        self._cann = cann
        self._session = cann.session(options)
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
        board_id = self._free_id(owner)
        air = self._folder / str(board_id) / "graph.air"
        try:
            save_air(form.graph, air)
            cann_graph = self._cann.graph(form.graph.name, air)
            call("add_graph", self._session.add_graph, board_id, cann_graph, dict(options) or None)
        except BaseException:
            shutil.rmtree(air.parent, ignore_errors=True)
            raise
        air.unlink()  # the weights that a huge model has beside it stay until the graph goes
        logger.info('handed graph "%s" to CANN with id %d', form.graph.name, board_id)
        descs = (node.outputs[0].declare() for node in form.graph.inputs)
        forms[key] = Loaded(board_id, form, [desc.format for desc in descs], cann_graph)
        return forms[key]

    def _free_id(self, wanted: int | None) -> int:
        """CANN silently keeps the old graph when an id is used again."""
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
        """The outputs; none without `read`, which spares their slow way back through lists."""
        tensors = self._cann.tensors(feeds, loaded.formats, self._folder / "feed.bin")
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
