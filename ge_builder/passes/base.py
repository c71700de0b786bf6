"""The classes that a pass derives from, and the stages at which passes run."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, ClassVar

from ge_builder import ir
from ge_builder.error import ArgumentTypeError, GeError
from ge_builder.graph import Graph, Node
from ge_builder.graph._arguments import expect, wrong_type
from ge_builder.ops.inference.infer import ensure_inferred, infer_graph
from ge_builder.passes import _hooks
from ge_builder.passes._context import PassContext
from ge_builder.passes._regions import Region
from ge_builder.passes._rewriting import SubgraphBoundary, SubgraphInput, SubgraphOutput, SubgraphRewriter
from ge_builder.passes.pattern import MARK, MatchResult, Pattern, PatternMatcherConfig, PatternMatcherConfigBuilder

__all__ = [
    "DecomposePass",
    "FusionBasePass",
    "MatchResult",
    "PassContext",
    "PassStage",
    "PatternFusionPass",
    "PatternMatcherConfig",
    "PatternMatcherConfigBuilder",
    "SubgraphBoundary",
    "SubgraphInput",
    "SubgraphOutput",
    "SubgraphRewriter",
    "infer_shape",
]


class PassStage(StrEnum):
    """When a pass runs, in this order."""

    BEFORE_INFER_SHAPE = "BeforeInferShape"
    AFTER_INFER_SHAPE = "AfterInferShape"
    AFTER_BUILTIN_FUSION_PASS = "AfterBuiltinFusionPass"
    AFTER_ORIGIN_GRAPH_OPTIMIZE = "AfterOriginGraphOptimize"


class FusionBasePass:
    """A pass that edits a whole graph in `run`, which is called for the main graph and then for each subgraph."""

    def run(self, graph: Graph, context: PassContext) -> bool | int | None:
        """Edit the graph. True, 0 and None mean success."""
        raise NotImplementedError(f"{type(self).__name__} must define run")


def _refuse_run(cls: type, hooks: str) -> None:
    if "run" in vars(cls):
        raise ArgumentTypeError(f"{cls.__name__} overrides run, which is never called for its kind; define {hooks}")


class PatternFusionPass(FusionBasePass):
    """A pass that replaces each match of its patterns.

    The patterns are the methods that are marked with `@pattern`, or else the graphs that `patterns` gives.
    `meet_requirements` and `replacement` take the `match_result`, and may take the `context` after it. A `replacement`
    whose first parameter is called `inputs` is written like a `@pattern` method.
    """

    _matcher_config: PatternMatcherConfig | None = None

    def __init__(self, matcher_config: PatternMatcherConfig | None = None) -> None:
        self._matcher_config = matcher_config

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _refuse_run(cls, "patterns and replacement")
        own, hooks = vars(cls), {}
        if marked := [method for method in own.values() if getattr(method, MARK, False)]:
            if "patterns" in own:
                raise ArgumentTypeError(f"{cls.__name__} has both @pattern methods and patterns(); keep one of them")
            hooks["patterns"] = _hooks.patterns_hook(marked)
        if "meet_requirements" in own:
            hooks["meet_requirements"] = _hooks.with_context(own["meet_requirements"], "match_result")
        if "replacement" in own:
            hooks["replacement"] = _hooks.replacement_hook(own["replacement"])
        for name, hook in hooks.items():
            setattr(cls, name, hook)

    @property
    def matcher_config(self) -> PatternMatcherConfig | None:
        return self._matcher_config

    def patterns(self) -> Iterable[Pattern | Graph] | None:
        raise NotImplementedError(f"{type(self).__name__} must define patterns, or mark a method with @pattern")

    def meet_requirements(self, match_result: MatchResult, context: PassContext | None = None) -> bool:
        return True

    def replacement(self, match_result: MatchResult, context: PassContext | None = None) -> Graph:
        raise NotImplementedError(f"{type(self).__name__} must define replacement")


class DecomposePass(FusionBasePass):
    """A pass that replaces each node of the types in `op_types`. Its hooks may take the `context` after the node."""

    op_types: ClassVar[list[str] | None] = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _refuse_run(cls, "replacement")
        for name in ("meet_requirements", "replacement"):
            if name in vars(cls):
                setattr(cls, name, _hooks.with_context(vars(cls)[name], "node"))

    def meet_requirements(self, node: Node, context: PassContext | None = None) -> bool:
        return True

    def replacement(self, node: Node, context: PassContext | None = None) -> Graph:
        raise NotImplementedError(f"{type(self).__name__} must define replacement")


def infer_shape(replacement: Graph, source: MatchResult | Node | SubgraphBoundary) -> None:
    """Give a replacement's inputs the types and formats of the values that enter `source`, and infer the rest."""
    graph = expect("replacement", replacement, Graph)._graph
    if isinstance(source, Node):
        region = Region.of_node(source._graph, source._root, source._node, len(graph.inputs))
    elif isinstance(source, MatchResult | SubgraphBoundary):
        region = source._region if isinstance(source, MatchResult) else source._region()
    else:
        raise wrong_type("source", "a MatchResult, a Node or a SubgraphBoundary", source)
    if not graph.nodes:
        raise GeError(f'the replacement "{graph.name}" is empty')
    region.require_fit(graph, outputs=False)
    ensure_inferred(region.root)
    for node, value in zip(graph.inputs, region.inputs, strict=True):
        tags = value.desc or ir.Desc()
        node.outputs[0].desc = ir.Desc(format=tags.format, origin_format=tags.origin_format)
        node.outputs[0].declare_as(value.type)
    infer_graph(graph, [value.type for value in region.inputs])
    graph.inferred = True  # with the elements of constants, which the declarations lack
