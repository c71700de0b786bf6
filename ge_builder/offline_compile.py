"""GE's `ge.offline_compile`: CANN compiles graphs into `.om` models. It needs CANN, and no NPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ge_builder._needs_cann import refusal
from ge_builder.error import GeError, InvalidValueError
from ge_builder.executor.ascend import offline
from ge_builder.graph._arguments import ApiCall, NotCopyable, PathLike, expect, expect_list, expect_options, expect_path
from ge_builder.graph.graph import Graph
from ge_builder.session._snapshot import snapshot_of

__all__ = [
    "GraphWithOptions",
    "ModelBuffer",
    "build_finalize",
    "build_initialize",
    "build_model",
    "bundle_build_model",
    "bundle_save_model",
    "save_model",
]

if not offline.is_available():
    raise refusal(__name__)


def _options(name: str, options: Mapping[str, str] | None) -> dict[str, str]:
    return {} if options is None else expect_options(name, options)


@dataclass
class GraphWithOptions:
    """One graph of a bundle, with its build options."""

    graph: Graph
    build_options: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        expect("graph", self.graph, Graph)
        self.build_options = _options("build_options", self.build_options)


class ModelBuffer(NotCopyable):
    """A compiled model in memory, from `build_model` or `bundle_build_model`."""

    _model: Any

    def __init__(self) -> None:
        raise GeError("a ModelBuffer comes from build_model or bundle_build_model, and can't be made directly")

    @classmethod
    def _around(cls, model: Any) -> Self:
        self = cls.__new__(cls)
        self._model = model
        return self

    def get_length(self) -> int:
        """The model's size in bytes."""
        return int(self._model.get_length())

    length = property(get_length)


def build_initialize(global_options: Mapping[str, str] | None = None) -> None:
    """Start CANN's compiler. On a host with no NPU, the option `ge.socVersion` names the chip."""
    with ApiCall("BuildInitialize"):
        offline.invoke("build_initialize", _options("global_options", global_options))


def build_finalize() -> None:
    """Release what `build_initialize` took."""
    with ApiCall("BuildFinalize"):
        offline.invoke("build_finalize")


def build_model(graph: Graph, build_options: Mapping[str, str] | None = None) -> ModelBuffer:
    """Compile one graph. Its options stand before those of `build_initialize`."""
    graph, options = expect("graph", graph, Graph), _options("build_options", build_options)
    with ApiCall("BuildModel"):
        return ModelBuffer._around(offline.build([(snapshot_of(graph, 0, options), options)]))


def bundle_build_model(graph_with_options: Sequence[GraphWithOptions]) -> ModelBuffer:
    """Compile two or more graphs into one model, in which they share their variables."""
    items = expect_list("graph_with_options", graph_with_options, GraphWithOptions)
    if len(items) < 2:
        raise InvalidValueError(f"a bundle takes two or more graphs, not {len(items)}; use build_model for one")
    with ApiCall("BundleBuildModel", graph_count=len(items)):
        jobs = [(snapshot_of(item.graph, 0, item.build_options), item.build_options) for item in items]
        return ModelBuffer._around(offline.build(jobs))


def save_model(output_file: PathLike, model: ModelBuffer) -> None:
    """Write a model from `build_model`. CANN adds `.om` to the name."""
    path = expect_path("output_file", output_file)
    with ApiCall("SaveModel", output_file=path):
        offline.invoke("save_model", path, expect("model", model, ModelBuffer)._model)


def bundle_save_model(output_file: PathLike, model: ModelBuffer) -> None:
    """Write a model from `bundle_build_model`. CANN adds `.om` to the name."""
    path = expect_path("output_file", output_file)
    with ApiCall("BundleSaveModel", output_file=path):
        offline.invoke("bundle_save_model", path, expect("model", model, ModelBuffer)._model)
