"""Match what a caller feeds and fetches with a graph's nodes."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence

from ge_builder._source import warn
from ge_builder.error import FeedWarning, GeError, InvalidValueError, ShapeError
from ge_builder.ir import Array, Graph, Node, TensorType, Value
from ge_builder.ir.graph import input_index


def require_complete(graph: Graph) -> None:
    if reason := graph.cannot_run:
        raise GeError(f'graph "{graph.name}" can be viewed and checked, but not run: {reason}')


def require_writable(ref_data: Node, feed: Array) -> None:
    if not feed.flags.writeable:
        raise InvalidValueError(f"RefData input {ref_data.label} needs a writable array")


def checked_inputs(graph: Graph) -> list[Node]:
    inputs = graph.inputs
    indexes = [input_index(node) for node in inputs]
    if indexes != list(range(len(inputs))):
        raise InvalidValueError(f'the inputs of graph "{graph.name}" have the indexes {indexes}; number them from 0')
    return inputs


def in_input_order(
    graph_name: str, inputs: Sequence[Node], feeds: Sequence[Array] | Mapping[str, Array]
) -> list[Array]:
    if isinstance(feeds, Mapping):
        names = [node.name for node in inputs]
        if feeds.keys() != set(names):
            faults = [f'"{name}" is missing' for name in names if name not in feeds]
            faults += [f'"{name}" is not one of them' for name in feeds if name not in names]
            raise InvalidValueError(f'graph "{graph_name}" has the inputs {names}: {", ".join(faults)}')
        return [feeds[name] for name in names]
    if len(feeds) != len(inputs):
        names = [node.name for node in inputs]
        raise InvalidValueError(f'graph "{graph_name}" takes {len(inputs)} inputs {names}, but {len(feeds)} were fed')
    return list(feeds)


def compiled_type(node: Node, fed: TensorType) -> TensorType:
    """The type that a plan is made for: as fed, but with the sizes that are declared -1 left open."""
    declared = node.outputs[0].declared
    if not declared.admits(fed):
        warn(
            f"input {node.label} is declared {declared} and was fed {fed}. It runs as fed here, but a board compiles "
            "for the declared type: feed that, or declare -1 for a size that varies",
            FeedWarning,
        )
    if not declared.ranked or declared.rank != fed.rank:
        return fed
    return TensorType(fed.dtype, tuple(-1 if d == -1 else n for d, n in zip(declared.shape, fed.shape, strict=True)))


def require_named_sizes_agree(inputs: Sequence[Node], fed: Sequence[TensorType]) -> None:
    first: dict[str, tuple[int, str]] = {}
    for node, x in zip(inputs, fed, strict=True):
        declared = node.outputs[0].declared
        for axis, size in enumerate(declared.shape if declared.rank == x.rank else ()):
            if size == -1 and (name := str(size)) != "-1":
                here = f"axis {axis} of input {node.label}"
                other, there = first.setdefault(name, (x.shape[axis], here))
                if other != x.shape[axis]:
                    raise ShapeError(
                        f'the size "{name}" was fed as {other} on {there}, and as {x.shape[axis]} on {here}; '
                        "feed them equal, or give them different names"
                    )


def locate(graph: Graph, wanted: str | Value) -> tuple[int, int]:
    """The position of a node and the index of an output.

    A name is a node's (`MatMul_3`), an output's (`Split_2:1`), either of them after its scope
    (`layers.7.attn/MatMul_3`), or a scope's, which stands for the last value made in it.
    """
    gone = ", or a pass replaced it" * (graph.user_passes is not None)
    if isinstance(wanted, Value):
        for position, node in enumerate(graph.nodes):
            if (node.name, node.op_type, node.source) == (wanted.node.name, wanted.node.op_type, wanted.node.source):
                return position, wanted.index
        raise InvalidValueError(
            f'can\'t fetch {wanted.node.label}: it is not a node of graph "{graph.name}" itself{gone}'
        )
    places: dict[str, tuple[int, int]] = {}
    for position, node in enumerate(graph.nodes):
        scope = node.scope if node.outputs else ""
        while scope:
            places[scope] = (position, 0)
            scope = scope.rpartition(".")[0]
    for position, node in enumerate(graph.nodes):
        for name in (node.name, f"{node.scope}/{node.name}") if node.scope else (node.name,):
            places.update({f"{name}:{index}": (position, index) for index in range(len(node.outputs))})
            if node.outputs:
                places[name] = (position, 0)
    if wanted not in places:
        close = difflib.get_close_matches(wanted, places, n=1)
        hint = f'did you mean "{close[0]}"?' if close else "a value inside a subgraph can't be fetched"
        raise InvalidValueError(
            f'can\'t fetch "{wanted}": graph "{graph.name}" has no such value or scope{gone}; {hint}'
        )
    return places[wanted]
