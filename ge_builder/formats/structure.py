"""What makes nodes alike, whatever their names, and an order of a graph's nodes that follows from its edges alone."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ge_builder.ir import Array, Node, TensorData, Value
from ge_builder.ops.inference.attrs import attr_value

_MOST_SETTINGS = 32


def is_operand(node: Node) -> bool:
    """Whether the node is a constant or a variable, which views show as part of the nodes that read it."""
    return (node.is_constant or node.is_variable) and len(node.outputs) == 1 and not node.predecessors()


def setting(node: Node) -> Array | None:
    """The elements of a constant that is a setting and not a weight: one number, or a few integers such as a shape."""
    data = node.attrs.get("value") if node.holds_constant else None
    if not isinstance(data, TensorData) or (array := data.array) is None:
        return None
    return array if array.size == 1 or (array.size <= _MOST_SETTINGS and array.dtype.kind in "biu") else None


def outline(node: Node) -> Hashable:
    """The node's operator, its results' types and its weights' types."""
    operands = tuple(x and (_type(x) if is_operand(x.node) else True) for x in node.inputs)
    return node.op_type, operands, tuple(map(_type, node.outputs))


def settings(node: Node) -> Hashable:
    """The node's attributes, with their defaults, and its operands' kinds and settings."""
    names = () if is_operand(node) else node.proto.attr or [name for name in node.attrs if not name.startswith("_")]
    attrs = tuple((name, _frozen(attr_value(node, name))) for name in sorted(names))
    operands = [x.node for x in node.inputs if x and is_operand(x.node)]
    return attrs, tuple((x.is_variable, _frozen(setting(x))) for x in (node, *operands))


def _type(value: Value) -> Hashable:
    return value.type.dtype, tuple(int(size) for size in value.type.shape)


def _frozen(value: object) -> Hashable:
    if isinstance(value, TensorData):
        small = value.array is not None and value.array.size <= _MOST_SETTINGS
        return value.dtype, value.shape, _frozen(value.array) if small else None
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    if hasattr(value, "tobytes"):
        return bytes(value.tobytes())
    return repr(value)


def flow_order(nodes: Sequence[Node]) -> list[Node]:
    """`nodes`, which are in an order that they can run in, with each as near as it can be to the node that needs it.

    Equal layers then lie one after the other, and in one inner order, however a file has sorted them.
    """
    depth: dict[Node, int] = {}
    before: dict[Node, list[Node]] = {}
    for node in nodes:
        before[node] = sorted((x for x in node.predecessors() if x in depth), key=lambda x: -depth[x])
        depth[node] = 1 + max((depth[x] for x in before[node]), default=0)
    read = {x for sources in before.values() for x in sources}
    place: dict[Node, tuple[int, int]] = {}
    for end in sorted((node for node in nodes if node not in read), key=lambda x: -depth[x]):
        new: dict[Node, None] = {}
        stack = [(end, iter(before[end]))]
        while stack:
            if (source := next((x for x in stack[-1][1] if x not in new and x not in place), None)) is None:
                new[stack.pop()[0]] = None
            else:
                stack.append((source, iter(before[source])))
        # A side branch, such as a write to a cache, follows the last node that it reads.
        anchor = max((place[x][0] for node in new for x in before[node] if x in place), default=None)
        for node in new:
            place[node] = (len(place) if anchor is None else anchor, len(place))
    return sorted(nodes, key=place.__getitem__)
