"""The memory layout that an operand is tagged with."""

from __future__ import annotations

from collections.abc import Collection

from ge_builder.ir import Node


def tagged_format(node: Node, slot: int, among: Collection[str]) -> str | None:
    """The name of an input's format, such as "NCHW", if it is one of `among`.

    As in GE, the node's own input descriptor comes before its producer's, and the origin format before the stored one.
    """
    source = node.inputs[slot] if slot < len(node.inputs) else None
    for desc in ((node.input_descs or {}).get(slot), source.desc if source else None):
        for tag in (desc.origin_format, desc.format) if desc else ():
            if (name := tag.name.removeprefix("FORMAT_")) in among:
                return name
    return None


def channel_axis(node: Node, slot: int, rank: int) -> int:
    """The last axis if the input's format says so, and otherwise axis 1, as in PyTorch."""
    tag = tagged_format(node, slot, ("NCHW", "NCDHW", "NHWC", "NDHWC")) or "NCHW"
    return rank - 1 if tag.endswith("C") else min(1, rank - 1)
