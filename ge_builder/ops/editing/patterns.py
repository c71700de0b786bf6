"""Patterns over a graph's values, and rewriting what they match.

    x, scale = Wildcard(), Constant()
    pattern = Call("Sigmoid", x * scale) * x
    rewrite(editor, pattern, lambda match: editor.call("Swish", match[x], scale=match.number(scale)))

A pattern object that appears twice matches the same value both times. `+` and `*` match their operands in either
order. A number among the inputs is a `Constant` of that value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from ge_builder.ir import Node, Value
from ge_builder.ir.dtypes import NARROW_FLOATS
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.inference.attrs import attr_equals

Bindings: TypeAlias = "dict[Pattern, Value]"
Operand: TypeAlias = "Pattern | float | EllipsisType | None"
Test: TypeAlias = Callable[[Value], object]
_MOST_ELEMENTS = 64


class Pattern:
    """Matches a value for which `where`, if given, is true."""

    parts: Sequence[Pattern | None] = ()
    op_types: frozenset[str] | None = None
    """The operators that can make a value that matches; None for any."""

    def __init__(self, where: Test | None = None) -> None:
        self._where = where

    def matches(self, value: Value, bound: Bindings) -> Iterator[Bindings]:
        """Each way to extend `bound` so that the value matches."""
        if self in bound:
            if bound[self] is value:
                yield bound
        elif (self.op_types is None or value.node.op_type in self.op_types) and (not self._where or self._where(value)):
            yield from self._match_parts(value, {**bound, self: value})

    def _match_parts(self, value: Value, bound: Bindings) -> Iterator[Bindings]:
        yield bound

    def __add__(self, other: Operand) -> Call:
        return Call("Add", self, other, commutes=True)

    def __mul__(self, other: Operand) -> Call:
        return Call("Mul", self, other, commutes=True)

    def __sub__(self, other: Operand) -> Call:
        return Call("Sub", self, other)

    def __truediv__(self, other: Operand) -> Call:
        return Call(("RealDiv", "Div"), self, other)


class Wildcard(Pattern):
    """Any value. It is an input of the match: its node is not among the matched ones."""


class Constant(Pattern):
    """A small tensor whose elements are known and all equal: to `number` within its dtype's rounding, if given."""

    def __init__(self, number: float | None = None) -> None:
        super().__init__(lambda value: _is_near(value, number))


def number_in(value: Value) -> Any:
    """The one number that fills a small constant, or None."""
    array = value.type.value
    if array is None or not 0 < array.size <= _MOST_ELEMENTS:
        return None
    first, *others = array.ravel().tolist()
    return first if all(other == first for other in others) else None


def _is_near(value: Value, wanted: float | None) -> bool:
    if (found := number_in(value)) is None or wanted is None or isinstance(found, complex):
        return found is not None and wanted is None
    return math.isclose(found, wanted, rel_tol=2**-8 if value.type.dtype in NARROW_FLOATS else 2**-23)


class Call(Pattern):
    """The first output of an operator of one of these types, whose attributes have these values.

    `inputs` has one item per slot, and slots that are left out or None must be absent; a final `...` lets the rest
    be anything. With `commutes`, the first two may be swapped. `call[k]` is the same node's output k.
    """

    def __init__(
        self,
        op_types: str | Collection[str],
        /,
        *inputs: Operand,
        where: Test | None = None,
        commutes: bool = False,
        **attrs: Any,
    ) -> None:
        super().__init__(lambda value: value.index <= 0 and (where is None or where(value)))
        self.op_types = frozenset([op_types] if isinstance(op_types, str) else op_types)
        self.parts = [Constant(x) if isinstance(x, int | float) else x for x in inputs if x is not ...]
        self._open, self._commutes, self._attrs = ... in inputs, commutes, attrs

    def _match_parts(self, value: Value, bound: Bindings) -> Iterator[Bindings]:
        node, count = value.node, len(self.parts)
        if not all(attr_equals(node, name, wanted) for name, wanted in self._attrs.items()):
            return
        if not self._open and any(x is not None for x in node.inputs[count:]):
            return
        operands = [*node.inputs[:count], *[None] * (count - len(node.inputs))]
        yield from _match_all(self.parts, operands, bound)
        if self._commutes and operands[0] is not operands[1]:
            yield from _match_all(self.parts, [operands[1], operands[0], *operands[2:]], bound)

    def __getitem__(self, index: int) -> Pattern:
        return _Output(self, index) if index else self


class _Output(Pattern):
    def __init__(self, call: Call, index: int) -> None:
        super().__init__(lambda value: value.index == index)
        self.parts, self.op_types, self._call = [call], call.op_types, call

    def _match_parts(self, value: Value, bound: Bindings) -> Iterator[Bindings]:
        return self._call.matches(value.node.outputs[0], bound)


class OneOf(Pattern):
    """Any of the choices, tried in order."""

    def __init__(self, *choices: Pattern) -> None:
        super().__init__()
        self.parts = self._choices = choices
        kinds = [choice.op_types for choice in choices]
        self.op_types = None if None in kinds else frozenset().union(*filter(None, kinds))

    def _match_parts(self, value: Value, bound: Bindings) -> Iterator[Bindings]:
        for choice in self._choices:
            yield from choice.matches(value, bound)


def maybe(op_types: str | Collection[str], inner: Pattern) -> Pattern:
    """`inner`, alone or as the first input of one of these operators, such as a Cast or a Reshape."""
    return OneOf(Call(op_types, inner, ...), inner)


def _match_all(parts: Sequence[Pattern | None], values: Sequence[Value | None], bound: Bindings) -> Iterator[Bindings]:
    if not parts:
        yield bound
    elif parts[0] is None or values[0] is None:
        if parts[0] is None and values[0] is None:
            yield from _match_all(parts[1:], values[1:], bound)
    else:
        for extended in parts[0].matches(values[0], bound):
            yield from _match_all(parts[1:], values[1:], extended)


class Match:
    """One place where patterns matched. `match[pattern]` is the value of any of their parts."""

    def __init__(self, editor: Editor, roots: Sequence[Pattern], bound: Bindings) -> None:
        self._editor, self._bound = editor, bound
        self.outputs = [bound[root] for root in roots]
        self.nodes = sorted({x.node for part, x in bound.items() if isinstance(part, Call)}, key=editor.position)
        """The nodes that the `Call`s matched, in the graph's order."""

    def __getitem__(self, pattern: Pattern) -> Value:
        return self._bound[pattern]

    def get(self, pattern: Pattern) -> Value | None:
        """None for a part of a choice that was not taken."""
        return self._bound.get(pattern)

    def number(self, constant: Pattern) -> Any:
        return number_in(self._bound[constant])

    @property
    def is_closed(self) -> bool:
        """Whether nothing outside reads a matched node, except through the outputs. Constants may be shared."""
        inside = set(self.nodes)
        inner = (x for node in self.nodes if not node.is_constant for x in node.outputs if x not in self.outputs)
        return all(reader in inside for value in inner for reader, _ in self._editor.uses(value))


def find(editor: Editor, *roots: Pattern) -> Iterator[Match]:
    """Every match of the roots together, in the graph's order of the first root. A value may match in several ways.

    The graph may be edited between matches: nodes that were removed are not matched, and new ones are not tried.
    """
    first, kinds = roots[0], roots[0].op_types
    for node in [node for node in editor.graph.nodes if kinds is None or node.op_type in kinds]:
        for value in node.outputs if node in editor else ():
            for bound in first.matches(value, {}):
                for whole in _match_roots(editor, roots[1:], bound) if _is_current(editor, bound) else ():
                    if _is_current(editor, whole):
                        yield Match(editor, roots, whole)


def _is_current(editor: Editor, bound: Bindings) -> bool:
    return all(value.node in editor for value in bound.values())


def _match_roots(editor: Editor, roots: Sequence[Pattern], bound: Bindings) -> Iterator[Bindings]:
    if not roots:
        yield bound
        return
    near = _candidates(editor, roots[0], bound)
    for node in list(editor.graph.nodes) if near is None else near:
        for value in node.outputs:
            for extended in roots[0].matches(value, bound):
                yield from _match_roots(editor, roots[1:], extended)


def _candidates(editor: Editor, pattern: Pattern | None, bound: Bindings) -> list[Node] | None:
    """The nodes that can match, found by following uses from a part that is bound; None if no part is."""
    if pattern in bound:
        return [bound[pattern].node]
    if pattern is None or isinstance(pattern, OneOf):
        return None
    for part in pattern.parts:
        if (below := _candidates(editor, part, bound)) is not None:
            readers = (reader for node in below for value in node.outputs for reader, _ in editor.uses(value))
            return below if isinstance(pattern, _Output) else list(dict.fromkeys(readers))
    return None


def rewrite(editor: Editor, pattern: Pattern, build: Callable[[Match], Value | None]) -> int:
    """Replace each match by the value that `build` makes with the editor, and give their number.

    `build` gives None to decline, and what it added is then removed. New nodes get the place, line and scope of the
    matched value's node. Matched nodes that something else reads stay; ask `match.is_closed` to avoid that.
    """
    count = 0
    for match in find(editor, pattern):
        (output,) = match.outputs
        feeding = [before for node in match.nodes for before in node.predecessors()]
        with editor.before(output.node) as added:
            result = build(match)
        if result is None:
            editor.remove_dead(added)
        else:
            editor.replace(match.nodes, [(output, result)], added)
            editor.remove_dead(feeding)
            count += 1
    return count
