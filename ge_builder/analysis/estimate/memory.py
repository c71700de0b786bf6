"""What one rank holds for all its graphs together: weights, caches and other variables."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ge_builder.analysis.estimate.walk import Block, Walk
from ge_builder.ir import Node, TensorData


@dataclass
class Memory:
    """Bytes by their use."""

    weights: int = 0
    cache: int = 0
    variables: int = 0
    activations: int = 0
    tied: int = 0
    """What the weights that were counted once would add if each of their variables held a copy."""
    capacity: int = 0
    """The tokens of one sequence that the longest caches hold."""
    longest: int = 0
    """The bytes of those caches."""
    batch: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.variables + self.activations


def memory_of(walks: Sequence[Walk]) -> Memory:
    """Graphs share variables by name, and run one at a time."""
    shared: dict[Hashable, list[Block]] = {}
    for block in (block for walk in walks for block in walk.stored):
        assert block.node is not None
        key = _contents(block.node) if block.node.is_constant else (block.node.op_type, block.node.name)
        shared.setdefault(key, []).append(block)
    memory = Memory(activations=max(walk.peak for walk in walks))
    weights: set[Hashable] = set()
    caches = []
    for blocks in shared.values():
        size, node = max(block.size for block in blocks), blocks[0].node
        assert node is not None
        # A graph that only assigns a variable is its initialiser.
        changes = any(block.is_written or (block.is_assigned and block.is_read) for block in blocks)
        if not node.is_constant and (use := next((block.cache for block in blocks if block.cache), None)):
            caches.append((use, size))
        elif node.is_written_input or changes or not (node.is_constant or any(block.is_read for block in blocks)):
            memory.variables += size
        elif (key := _contents(node)) in weights:
            memory.tied += size
        else:
            weights.add(key)
            memory.weights += size
    if caches:
        memory.cache = sum(size for _, size in caches)
        memory.capacity, memory.batch = max((use.capacity, use.batch) for use, _ in caches)
        memory.longest = sum(size for use, size in caches if use.capacity == memory.capacity)
    return memory


def _contents(node: Node) -> Hashable:
    """A key that is equal for weights of the same elements, in whatever order."""
    if node.is_file_constant:
        return repr([node.attrs.get(name) for name in ("location", "offset", "file_path", "file_id", "shape", "dtype")])
    data = node.attrs.get("value")
    if not isinstance(data, TensorData):
        return node
    if data.origin is None or any(piece.source.zeros for piece in data.origin.pieces):
        return node if node.is_variable else id(data if data.array is None else data.array)
    parts = (
        (piece.source, tuple((part.start, part.stop) for part in piece.region), math.prod(piece.shape))
        for piece in data.origin.pieces
    )
    return data.dtype, math.prod(data.shape), frozenset(parts)
