"""Run passes on a graph, and name the one that breaks it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from ge_builder import _alias, ir
from ge_builder._source import warn
from ge_builder.error import GeError, GeWarning, InvalidValueError
from ge_builder.formats.stages import Stage
from ge_builder.graph import Graph, Node
from ge_builder.graph._arguments import expect, expect_options, wrong_type
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.inference.attrs import default_of
from ge_builder.ops.inference.infer import ensure_inferred, infer_graph
from ge_builder.passes import bootstrap, registry
from ge_builder.passes._context import PassContext, running
from ge_builder.passes._regions import Region, obstacle
from ge_builder.passes._switches import switches
from ge_builder.passes.base import DecomposePass, FusionBasePass, PassStage, PatternFusionPass
from ge_builder.passes.pattern import PatternMatcherConfig, ensure_pattern

_DUMPS = {
    PassStage.BEFORE_INFER_SHAPE: Stage.PASSES_BEFORE_INFERENCE,
    PassStage.AFTER_INFER_SHAPE: Stage.PASSES_AFTER_INFERENCE,
    PassStage.AFTER_BUILTIN_FUSION_PASS: Stage.PASSES_AFTER_FUSION,
    PassStage.AFTER_ORIGIN_GRAPH_OPTIMIZE: Stage.PASSES_LAST,
}


def apply_pass(
    which: FusionBasePass | type[FusionBasePass] | str, graph: Graph, options: Mapping[str, str] | None = None
) -> Graph:
    """A copy of `graph` after one pass: an instance, a class, or the name of a registered one. Needs no Session.

    It raises a `GeError` that names the pass if that fails, makes a cycle, or changes the type of a result.
    """
    edited = expect("graph", graph, Graph)._graph.copy()
    context = PassContext("", {} if options is None else expect_options("options", options))
    if isinstance(which, str):
        bootstrap.load_pass_plugins()
        if which not in registry.by_name:
            raise InvalidValueError(f'no pass "{which}" is registered; there are {sorted(registry.by_name)}')
        which = registry.by_name[which].cls
    cls = which if isinstance(which, type) else type(which)
    if not issubclass(cls, FusionBasePass):
        raise wrong_type("the pass", "a FusionBasePass, a subclass of it, or a registered name", which)
    descriptor: registry.PassDescriptor | None = vars(cls).get("__ge_pass_descriptor__")
    context.set_pass_name(descriptor.pass_name if descriptor else cls.__name__)
    edited.declare_results()
    _run(which, descriptor, edited, context)
    return Graph._view(edited)


def registered_passes(options: Mapping[str, str]) -> ir.UserPasses | None:
    """What runs the passes that are registered and switched on now; None if there is none."""
    bootstrap.load_pass_plugins()
    states = switches(options) if registry.by_name else {}
    chosen = [x for name, x in sorted(registry.by_name.items()) if states.get(name, states.get("ALL", True))]
    return functools.partial(_run_stages, chosen, dict(options)) if chosen else None


def _run_stages(chosen: list[registry.PassDescriptor], options: Mapping[str, str], graph: ir.Graph) -> Iterator[Stage]:
    """As in GE, the passes of a stage run in the order of their names."""
    for stage, dump in _DUMPS.items():
        if own := [descriptor for descriptor in chosen if descriptor.stage is stage]:
            for descriptor in own:
                _run(descriptor.cls, descriptor, graph, PassContext(descriptor.pass_name, options))
            yield dump


def _run(which: Any, descriptor: registry.PassDescriptor | None, root: ir.Graph, context: PassContext) -> None:
    subject = f'the pass "{context.get_pass_name()}"'
    was_valid = not _fault_of(root)
    before = _Interface(root)
    early = descriptor is not None and descriptor.stage is PassStage.BEFORE_INFER_SHAPE
    token = running.set(context)
    try:
        with contextlib.ExitStack() as stack:
            if descriptor is not None and bootstrap.is_from_plugin(descriptor):
                stack.enter_context(_alias.borrowed())
            if not early:
                stack.enter_context(_defaults_stored(root))
            instance = which() if isinstance(which, type) else which
            _run_on(instance, root, root, context)
            for subgraph in [inner for node in root.all_nodes() for inner in node.subgraphs]:
                _run_on(instance, subgraph, root, context)
    except Exception as error:
        kind = "" if isinstance(error, GeError) else f"{type(error).__name__}: "
        said = f" ({context.get_error_message()})" if context.get_error_message() not in str(error) else ""
        raise GeError(f'{subject} failed on graph "{root.name}": {kind}{error}{said}') from error
    finally:
        running.reset(token)
    try:
        for graph in (root, *root.subgraphs()):
            graph.ordered()
    except GeError as error:
        raise GeError(f"{subject} made a cycle: {error}") from None
    cause = "".join(f"\n  {phrase}" for phrase in context._retyped[:3])
    if (fault := _fault_of(root)) and was_valid:
        raise GeError(f'{subject} left graph "{root.name}" so that it can\'t be computed: {fault}{cause}')
    if change := before.change_in(_Interface(root)):
        raise GeError(f'{subject} changed {change} of graph "{root.name}"{cause}')
    if cause:
        warn(f'{subject} changed a type inside graph "{root.name}":{cause}', GeWarning)


def _fault_of(root: ir.Graph) -> str:
    """Infer the graph's types, and say why that fails, if it does."""
    try:
        infer_graph(root)
    except GeError as error:
        ensure_inferred(root)
        return str(error)
    return ""


class _Interface:
    """What a pass must leave as it is: a graph's inputs, the types of its results, and that it has no new variable."""

    def __init__(self, root: ir.Graph) -> None:
        self._inputs = [node.name for node in root.inputs]
        self._results = [value.type for value in root.outputs]
        self._variables = {node.name for node in root.all_nodes() if node.is_variable}

    def change_in(self, after: _Interface) -> str:
        if after._inputs != self._inputs:
            return f"the inputs, from {self._inputs} to {after._inputs},"
        if len(after._results) != len(self._results):
            return f"the number of results, from {len(self._results)} to {len(after._results)},"
        for index, (old, new) in enumerate(zip(self._results, after._results, strict=True)):
            if not old.admits(new):
                return f"the type of result {index}, from {old} to {new},"
        if added := sorted(after._variables - self._variables):
            return f'the variables, by adding "{added[0]}",'
        return ""


@contextlib.contextmanager
def _defaults_stored(root: ir.Graph) -> Iterator[None]:
    """Once GE has inferred shapes, `get_attr` also gives the attributes that are at their defaults."""
    absent = [
        (node, attr)
        for node in root.all_nodes()
        for attr in node.proto.attrs
        if attr.default is not None and attr.name not in node.attrs and not node.is_variable
    ]
    for node, attr in absent:
        node.attrs[attr.name] = copy.copy(default_of(attr))
    yield
    for node, attr in absent:
        if node.attrs.get(attr.name) == default_of(attr):
            del node.attrs[attr.name]


def _run_on(instance: FusionBasePass, graph: ir.Graph, root: ir.Graph, context: PassContext) -> None:
    if isinstance(instance, PatternFusionPass):
        _run_patterns(instance, graph, root, context)
    elif isinstance(instance, DecomposePass):
        _run_decomposition(instance, graph, root, context)
    else:
        status = instance.run(Graph._view(graph, root), context)
        if not isinstance(status, int | None):
            raise wrong_type("what run returns", "None, a bool or a status", status)
        if status is False or (status is not True and status not in (None, 0)):
            raise GeError(f"run returned {status}")


def _run_patterns(instance: PatternFusionPass, graph: ir.Graph, root: ir.Graph, context: PassContext) -> None:
    config = expect("matcher_config", instance.matcher_config or PatternMatcherConfig(), PatternMatcherConfig)
    for pattern in [ensure_pattern(item) for item in instance.patterns() or ()]:
        for match in pattern._matches(graph, root, config):
            if instance.meet_requirements(match, context) and not obstacle(graph, match._region.nodes):
                match._region.replace_by(_graph_of(instance.replacement(match, context)), context.get_pass_name())


def _run_decomposition(instance: DecomposePass, graph: ir.Graph, root: ir.Graph, context: PassContext) -> None:
    if not (op_types := instance.op_types):
        raise InvalidValueError("it has no op_types; set them on the class, or use register_decompose_pass")
    for node in [node for node in graph.nodes if node.op_type in op_types]:
        view = Node._view(node, graph, root)
        if node in Editor.of(graph) and instance.meet_requirements(view, context):
            replacement = _graph_of(instance.replacement(view, context))
            Region.of_node(graph, root, node, len(replacement.inputs)).replace_by(replacement, context.get_pass_name())


def _graph_of(replacement: object) -> ir.Graph:
    return expect("what replacement returns", replacement, Graph)._graph
