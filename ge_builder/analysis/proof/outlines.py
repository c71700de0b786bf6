"""A graph in a form in which stretches of it can be compared, whichever weights they read.

A *main* node depends on a weight or a variable, writes or communicates. All other values, such as masks, positions and
constants, are numbered by how they are computed.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder.analysis.lockstep import has_effect
from ge_builder.analysis.proof.laws import keeps_numbers
from ge_builder.ir import Array, Desc, Graph, Node, Origin, Proto, TensorData, Value
from ge_builder.ir.dtypes import STRUCTURE
from ge_builder.ops.families.collective.base import Collective
from ge_builder.ops.inference.fold import MOST_ELEMENTS
from ge_builder.ops.registry import op_for, operators

_MOST_COMPARED = 1 << 16
"""Larger arrays with no origin count as equal only if they are one object."""


class Irregular(Exception):
    """The graphs can't be cut into stretches that stand alone."""


class _Weight(NamedTuple):
    form: tuple[Any, ...]
    """All but which weights it is made of."""
    names: list[Hashable]
    is_part: bool


class Numbers:
    """The numbers, all negative, of the values that are not main. All graphs of a proof share them."""

    def __init__(self, shared: Collection[Hashable] = ()) -> None:
        self.shared = shared
        """The names of the weights that many layers read. They count as constants."""
        self.order: Mapping[Hashable, int] | None = None
        """The others, in the order that the one-rank graph first reads them, once that is known."""
        self._known: dict[Hashable, int] = {}
        self._constants: dict[TensorData, tuple[Proto, Desc | None, int]] = {}

    def of(self, key: Hashable) -> int:
        return self._known.setdefault(key, -1 - len(self._known))

    def start(self, node: Node) -> int | _Weight:
        data, desc = node.attrs.get("value"), node.outputs[0].desc
        if (known := self._constants.get(data)) and known[0] is node.proto and known[1] == desc:  # type: ignore[arg-type]
            return known[2]
        if node.is_input or node.is_file_constant:
            return self.of((node.proto, node.name, repr(node.attrs), repr(desc)))
        names: list[Hashable] = [("variable", node.name)] if node.is_variable else []
        form: list[Hashable] = [node.proto]
        if data is None:
            form.append(None if names else node)
        elif _is_known_by_origin(node, data):
            form += [data.shape, data.dtype, _contents(data, MOST_ELEMENTS) if node.is_constant else None]
            for piece in data.origin.pieces:
                source = piece.source
                names += [source.key] * (not source.zeros)
                form.append((source.zeros, source.shape, source.dtype, piece.start, piece.axes, piece.at, piece.casts))
        else:
            form.append(_contents(data, _MOST_COMPARED) or data)
        own = [name for name in names if name not in self.shared]
        if self.order is not None and not all(name in self.order for name in own):
            if data is None or not data.present:
                raise Irregular
            return self.of(node)  # the proof goes by its elements
        if own:
            is_part = data is not None and data.origin is not None and _is_part(data.origin)
            return _Weight((*form, desc, [name if name in self.shared else None for name in names]), own, is_part)
        number = self.of((*form, repr(desc), *names))
        if data is not None and not node.is_variable:
            self._constants[data] = node.proto, desc, number
        return number


def _is_known_by_origin(node: Node, data: TensorData) -> bool:
    """Whether the proof takes it as a part of unknown weights, and does not compute with its elements."""
    if data.origin is None or (node.is_constant and data.array is not None and data.dtype in STRUCTURE):
        return False
    return all(keeps_numbers(piece.source.dtype, dtype) for piece in data.origin.pieces for dtype in piece.casts)


def _is_part(origin: Origin) -> bool:
    return sum(math.prod(source.shape) for source in origin.sources) > math.prod(origin.shape)


def _contents(data: TensorData, most: int) -> Hashable:
    array = data.array
    if array is None or array.size > most or array.dtype.kind == "O":
        return None
    return data.dtype, data.shape, data.format, array.tobytes()


class Outline:
    """A position is the place before the main node of that number."""

    def __init__(self, graph: Graph, numbers: Numbers) -> None:
        self.nodes: list[Node] = []
        self.values: list[Value] = []
        """The main nodes' results."""
        self.uses: list[tuple[int, Hashable]] = []
        """Each weight's name, with the position of each node that reads it."""
        self.settled = [True]
        """For each position, whether a collective has followed the latest node that reads a part of a weight."""
        self._forms: list[tuple[Any, ...]] = []
        self._made: list[int] = []
        self._last_read: list[int] = []
        try:
            self._scan(graph.nodes, numbers)
        except KeyError:
            raise Irregular from None  # a node stands before its operand
        self._firsts, self._lasts = np.array(self._made, np.int64), np.array(self._last_read, np.int64)
        lasting = np.flatnonzero(self._lasts - self._firsts > len(self.nodes) // 2)
        self._prologue = int(self._firsts[lasting].max(initial=-1)) + 1
        """The main nodes up to the last that makes a value for most layers, such as rows of a rotary table."""
        self._lasts[lasting] = self._firsts[lasting]
        self._name_operands({self.values[k] for k in lasting})

    def _name_operands(self, lasting: set[Value]) -> None:
        """These values stand in the forms as themselves. Any other stands as how far back it was made."""
        if any(op_for(x.node).aliases for x in lasting):
            raise Irregular
        for node, (_, operands, *_) in zip(self.nodes, self._forms, strict=True) if lasting else ():
            if not lasting.isdisjoint(node.inputs):
                operands[:] = [x if x in lasting else own for x, own in zip(node.inputs, operands, strict=True)]

    def _scan(self, nodes: Sequence[Node], numbers: Numbers) -> None:
        main, values, last_read = self.nodes, self.values, self._last_read
        collectives = {kind.proto for kind in operators().values() if issubclass(kind, Collective)}
        known: dict[Value | None, Any] = {None: numbers.of(None)}
        for node in nodes:
            if node.control_inputs or node.subgraphs:
                raise Irregular
            if node.is_start:
                known[node.outputs[0]] = numbers.start(node)
                continue
            position, count, is_main, operands = len(main), len(values), has_effect(node.proto), []
            is_settled = self.settled[-1]
            for x in node.inputs:
                own = known[x]
                if type(own) is not int:
                    self.uses += [(position, name) for name in own.names]
                    own, is_main, is_settled = own.form, True, is_settled and not own.is_part
                elif own >= 0:
                    last_read[own], own, is_main = position, count - own, True
                operands.append(own)
            form = [node.proto, operands, node.attrs, node.input_counts, node.output_counts, node.input_descs]
            for y in node.outputs:
                form.append(y.desc)
            if is_main or node.is_net_output:
                main.append(node)
                self.settled.append(is_settled or node.proto in collectives)
                self._forms.append(tuple(form))
                for y in node.outputs:
                    known[y] = len(values)
                    values.append(y)
                    self._made.append(position)
                    last_read.append(position)
            else:
                tensors = (x for x in node.attrs.values() if isinstance(x, TensorData))  # their text is not exact
                call = numbers.of((node.proto, repr(form[1:]), *tensors))
                known.update((y, numbers.of((call, y.index))) for y in node.outputs)

    def crossing(self) -> Array:
        """For each position, the number of main values that are made before it and read after it, but not for long."""
        size = len(self.nodes) + 1
        changes = np.bincount(self._firsts + 1, minlength=size) - np.bincount(self._lasts + 1, minlength=size)
        return np.cumsum(changes)

    def across(self, position: int) -> list[int]:
        """The numbers of those values."""
        return np.flatnonzero((self._firsts < position) & (self._lasts >= position)).tolist()

    def gaps(self, order: Mapping[Hashable, int]) -> Iterator[tuple[range, range]]:
        """Where no weight is read on both sides: the positions, and how many weights of `order` may lie before."""
        numbers = [order[name] for _, name in self.uses]
        before = itertools.accumulate(numbers, max)
        after = list(itertools.accumulate(reversed(numbers), min))[::-1]
        for ((start, _), (stop, _)), low, high in zip(itertools.pairwise(self.uses), before, after[1:], strict=False):
            if self._prologue <= start + 1 <= stop and low < high:
                yield range(start + 1, stop + 1), range(low + 1, high + 1)

    def form(self, start: int, stop: int, order: Mapping[Hashable, int], first: int) -> tuple[object, ...]:
        """Equal for stretches that do the same, each with the weights that follow its `first` of `order`."""
        low, high = (bisect.bisect_left(self.uses, position, key=lambda use: use[0]) for position in (start, stop))
        return self._forms[start:stop], [order[name] - first for _, name in self.uses[low:high]]

    def made_before(self, position: int) -> int:
        return bisect.bisect_left(self._made, position)
