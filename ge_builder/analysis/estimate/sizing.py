"""Fix the sizes of a graph: those that the caller gives, and those that only the data would show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ge_builder.error import GeError, InvalidValueError
from ge_builder.ir import Graph, Node, TensorType, polynomial, sizes
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops.base import Op
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.indexing.factors import factoring
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for, operators

Given: TypeAlias = Mapping[str, int | tuple[int, ...]]
"""A value for a size by its name, or a whole shape for an input by its name."""


class Sizing:
    """The values of one graph's unknowns."""

    def __init__(self, graph: Graph, given: Given, context: int | None) -> None:
        self._given = given
        self.values = {name: size for name, size in given.items() if isinstance(size, int)}
        self.used: set[str] = set()
        """The names in `given` that the graph has."""
        self.assumed: dict[str, None] = {}
        self.open: dict[str, None] = {}
        """The names of the sizes that depend on the data, and for which nothing could be assumed."""
        missing: dict[str, str] = {}
        self.inputs = {node: self._fed(node, missing) for node in graph.inputs if node.outputs}
        if missing:
            example = ", ".join(f"{name!r}: {value}" for name, value in missing.items())
            flags = " ".join(f"--size '{name}={value.strip('[]').replace(' ', '')}'" for name, value in missing.items())
            raise InvalidValueError(
                f'graph "{graph.name}" has sizes that vary; give each a value, as in sizes={{{example}}} or {flags}'
            )
        self.context, self.capacity = self._cached_tokens(graph, context)

    def _fed(self, node: Node, missing: dict[str, str]) -> TensorType:
        x = node.outputs[0].type
        shape = None if x.static else self._given.get(node.name)
        if isinstance(shape, int) and not (x.ranked and node.name in map(_name_of, x.shape)):
            shape = (shape,)
        if isinstance(shape, tuple):
            self.used.add(node.name)
            if not x.admits(TensorType(x.dtype, shape)):
                raise InvalidValueError(f"sizes gives input {node.name} the shape {list(shape)}, but it is {x}")
        elif not x.ranked:
            if x.typed:  # without a dtype, a shape would not help
                missing[node.name] = "[1, 128]"
            return x
        for axis, size in enumerate(x.shape if x.ranked else ()):
            if name := _name_of(size):
                spelt = f"{node.name}.shape[{axis}]"
                self.used |= {name, spelt}
                value = shape[axis] if isinstance(shape, tuple) else self.values.get(spelt, self.values.get(name))
                if value is None:
                    missing[spelt if name.startswith("input_") else name] = "128"
                elif self.values.setdefault(name, value) != value:
                    raise InvalidValueError(f"sizes gives {name} both {self.values[name]} and {value}; keep one")
        return TensorType(x.dtype, shape if isinstance(shape, tuple) else self.shape(x.shape))

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizes.evaluated(size, self.values) for size in shape)

    def _cached_tokens(self, graph: Graph, context: int | None) -> tuple[int | None, int]:
        """The context, and the largest capacity. By default a prompt starts a cache, and one token ends it."""
        kinds, seen = operators(), set()
        capacity = tokens = 0
        for node in graph.all_nodes():
            if (kind := kinds.get(node.op_type)) is not None and kind.cache_use is not None:
                op, types = op_for(node), input_types(node)
                key = node.op_type, *types
                if key in seen or op.cache_use is None or not all(x is None or x.ranked for x in types):
                    continue
                seen.add(key)
                try:
                    use = op.cache_use(*op.operands(types))
                except (GeError, AttributeError, LookupError, ValueError):  # the walk reports the node
                    continue
                if use is not None:
                    capacity = max(capacity, sizes.evaluated(use.capacity, self.values))
                    tokens = max(tokens, sizes.evaluated(use.tokens, self.values))
        if not capacity:
            return None, 0
        return max(context or (tokens if tokens > 1 else capacity), tokens), capacity

    def settled(
        self, node: Node, types: Sequence[TensorType | None], slot: int, y: TensorType, ranks: int
    ) -> TensorType:
        """A result with values for the sizes that its shape rule left open, where they follow or can be assumed."""
        symbolic = node.outputs[slot].type
        y = y.filled_from(symbolic)
        if not y.ranked:
            return y
        stated = symbolic.shape if symbolic.ranked and symbolic.rank == y.rank else (-1,) * y.rank
        shape = [own if own >= 0 else size for own, size in zip(y.shape, self.shape(stated), strict=True)]
        for axis, size in enumerate(stated):
            if shape[axis] < 0:
                shape[axis] = self._assumed(op_for(node), types, shape, axis, ranks)
            if (name := _name_of(size)) and shape[axis] >= 0:
                self.used.add(name)
                self.values.setdefault(name, shape[axis])
            elif name:
                self.open[name] = None
        return TensorType(y.dtype, tuple(shape))

    def _assumed(self, op: Op, types: Sequence[TensorType | None], shape: list[int], axis: int, ranks: int) -> int:
        x = types[0] if types else None
        if x is None or not all(t is None or t.static for t in types) or isinstance(op, Foreign):
            return -1
        others = sizes.product(shape[:axis] + shape[axis + 1 :])
        if isinstance(op, Collective):
            self.assumed["Where counts depend on the data, every rank sends and receives equal blocks."] = None
            total = x.size * ranks if "gather" in op.method else x.size // ranks if "scatter" in op.method else x.size
            return total // others if others > 0 else -1
        if self.context and all(t is None or (t.size == 1 and t.dtype in INTEGRAL) for t in types):
            return min(self.context, self.capacity)  # a range over the positions so far
        rule = factoring(op, input_types(op.node), [value.type for value in op.node.outputs])
        if rule is not None and rule.rule.reshapes and others > 0:
            return x.size // others
        if op.reads_part_of and x.rank == len(shape):
            self.assumed[f"A {op.proto.name} whose length depends on the data takes all of its axis."] = None
            return x.shape[axis]
        return -1


def _name_of(size: int) -> str:
    """The name of a size that is one unknown, and else ""."""
    if type(size) is not sizes.Size:
        return ""
    symbol = next(polynomial.symbols(size.polynomial))
    return symbol.name if symbol.function is None and size.polynomial == polynomial.Polynomial.of(symbol) else ""
