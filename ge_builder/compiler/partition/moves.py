"""From one layout to another on a rank: taking its part of a whole tensor or weight, and gathering the parts."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ge_builder._arrays import Array, frozen
from ge_builder.compiler.collectives import Collectives
from ge_builder.compiler.partition.layouts import Cut, Layout, Place, Span, cuts_on, fixed, places, without
from ge_builder.compiler.partition.sizing import Sizer
from ge_builder.ir import Desc, Format, Graph, Node, Origin, Shape, TensorData, TensorType, Value, sizes
from ge_builder.ir.dtypes import STRUCTURE
from ge_builder.ir.weights import derived
from ge_builder.ops.editing.editor import Editor

ByPlace: TypeAlias = Callable[[Place], TensorData]
_MOST_INDICES = 1 << 22


class RankEditor(Editor):
    """Builds a rank's graph. The names of the nodes that it adds hold `word`, so those of the copied ones stay free."""

    def __init__(self, like: Graph, word: str) -> None:
        graph = Graph(like.name)
        graph.attrs, graph.cannot_run, graph.folder = dict(like.attrs), like.cannot_run, like.folder
        super().__init__(graph)
        self._word = word
        self.sizer = Sizer(self)
        self.by_place: dict[Node, ByPlace] = {}
        """The constants and variables whose values are the only difference between ranks with equal shares."""

    def _name_for(self, op_type: str) -> str:
        return super()._name_for(f"{op_type}_{self._word}")

    def before(self, node: Node) -> AbstractContextManager[list[Node]]:
        self.sizer.forget()  # a size that it made may stand after the node, or have been removed
        return super().before(node)

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        node = self.node("Reshape", x, self.sizer.vector(shape))
        if min(shape, default=1) < 1:
            node.attrs["allowzero"] = 1
        return typed(node.outputs[0], tuple(shape))

    def shaped(self, x: Value, shape: Shape) -> Value:
        """`reshaped`, unless `x` has that shape."""
        return x if sizes.same_shape(x.type.shape, shape) else self.reshaped(x, shape)


def typed(x: Value, shape: Shape) -> Value:
    """`x`, which was just added, with a shape that says more than inference found."""
    x.type = TensorType(x.type.dtype, shape)
    return x


def keep_formats(twin: Node, node: Node) -> None:
    """Tag the twin's operands as the node's are, since a format says which axis is which. Their shapes may differ."""
    descs = (node.input_descs or {}).items()
    twin.input_descs = {k: Desc(format=x.format, origin_format=x.origin_format) for k, x in descs} or None
    for own, x in zip(twin.inputs, node.inputs, strict=True):
        if own and x and x.desc and {x.desc.format, x.desc.origin_format} != {Format.FORMAT_ND}:
            desc = own.declare()
            desc.format, desc.origin_format = x.desc.format, x.desc.origin_format


@dataclass(frozen=True, slots=True)
class WeightPart:
    """A weight, as a function that gives a rank's part of it."""

    data: TensorData
    layout: Layout

    def __call__(self, place: Place) -> TensorData:
        def taken(origin: Origin) -> Origin:
            for axis in {axis for axis, _ in self.layout}:
                spans = place.spans(origin.shape[axis], cuts_on(self.layout, axis))
                parts = [origin.take([*[slice(None)] * axis, slice(*span)]) for span in spans]
                origin = parts[0] if len(parts) == 1 else Origin.join(parts, axis)
            return origin

        part = derived(taken, self.data)
        assert part is not None
        part.format = self.data.format
        if self.data.array is not None and part.dtype in STRUCTURE and self.data.array.size <= _MOST_INDICES:
            part.array, part.loader = frozen(np.asarray(part.read())), None
        return part


class Mover:
    def __init__(self, editor: RankEditor, group: str, place: Place) -> None:
        self.editor, self.place = editor, place
        self.collectives: Collectives[Value] = Collectives(editor.call, lambda x: x.type, group, *place)

    def counts(self, size: int) -> list[int] | Value:
        """Each rank's share of a size."""
        return self.collectives.counts_of(size if size >= 0 else self.editor.sizer.single(sizes.number_of(size)))

    def offset(self, array_of: Callable[[Place], Array]) -> Value:
        """A constant that says where this rank's part lies."""

        def data(place: Place) -> TensorData:
            return TensorData.of(frozen(array_of(place)))

        constant = self.editor.const(data(self.place))
        self.editor.by_place[constant.node] = data
        return constant

    def take(self, x: Value, layout: Layout) -> Value:
        """This rank's part of a whole tensor."""
        whole = x.type.shape
        for axis in sorted({axis for axis, _ in layout}):
            if whole[axis] >= 0:
                x = self._spans(x, axis, operator.methodcaller("spans", whole[axis], cuts_on(layout, axis)))
            else:
                x = functools.reduce(lambda x, cut: self._take_varying(x, axis, cut), cuts_on(layout, axis), x)
        return x

    def _spans(self, x: Value, axis: int, spans_of: Callable[[Place], Sequence[Span]]) -> Value:
        if list(spans := spans_of(self.place)) == [(0, x.type.shape[axis])]:
            return x
        is_axis = np.arange(x.type.rank) == axis

        def corner(number: int, place: Place) -> Array:
            return np.where(is_axis, spans_of(place)[number][0], 0)

        parts = [
            self.editor.call("Slice", x, self.offset(functools.partial(corner, k)), np.where(is_axis, stop - start, -1))
            for k, (start, stop) in enumerate(spans)
        ]
        return parts[0] if len(parts) == 1 else self.editor.node("ConcatV2", parts, axis).outputs[0]

    def _take_varying(self, x: Value, axis: int, cut: Cut) -> Value:
        shape, units, width = x.type.shape, sizes.size_of(cut.units), sizes.size_of(cut.stripes[0].width)
        own = self.place.shape(shape, ((axis, cut),))
        view = _view(sizes.quotient(shape[axis], units * width), units, width)
        inner = axis + view.index(None)
        if len(view) > 1:
            x = self.editor.reshaped(x, _spliced(shape, axis, view, units))
        if units >= 0:
            x = self._spans(x, inner, lambda place: [(place.units(cut.levels).start, place.units(cut.levels).stop)])
        else:
            x = self.collectives.own_part(x, inner, self.counts(units))
            typed(x, _spliced(shape, axis, view, sizes.size_of(self.place.share(cut.levels))))
        return self.editor.reshaped(x, own) if len(view) > 1 else x

    def gather(self, x: Value, shape: Shape, layout: Layout) -> Value:
        """The whole tensor, of this shape, from the ranks' parts. They are cut along one axis."""
        axis, cuts = layout[0][0], tuple(cut for _, cut in layout)
        if shape[axis] < 0:
            return self._gather_varying(x, shape, axis, cuts[0])
        # Each index comes from the first rank that holds it.
        sent: list[list[Span]] = []
        for place in places(self.place.size):
            earlier = [span for spans in sent for span in spans]
            sent.append([left for span in place.spans(shape[axis], cuts) for left in without(span, earlier)])
        held = [place.spans(shape[axis], cuts) for place in places(self.place.size)]
        counts = [sum(stop - start for start, stop in spans) for spans in held]
        x = self.collectives.all_gather(x, axis, counts)
        order = sorted(
            (start, offset + _position(own, start), stop - start)
            for offset, own, spans in zip(itertools.accumulate(counts, initial=0), held, sent, strict=False)
            for start, stop in spans
        )
        runs: list[Span] = []
        for _, at, length in order:
            runs.append((runs.pop()[0] if runs and runs[-1][1] == at else at, at + length))
        return self._spans(x, axis, lambda _: runs)

    def _gather_varying(self, x: Value, shape: Shape, axis: int, cut: Cut) -> Value:
        units, (stripe,) = sizes.size_of(cut.units), cut.stripes
        view = _view(sizes.size_of(stripe.repeats), units, sizes.size_of(stripe.width))
        inner = axis + view.index(None)
        if len(view) > 1:
            x = self.editor.reshaped(x, _spliced(shape, axis, view, sizes.size_of(self.place.share(cut.levels))))
        if units >= 0:
            plain = cut._replace(stripes=(stripe._replace(width=1, repeats=1),))
            x = self.gather(x, _spliced(shape, axis, view, fixed(cut.units)), ((inner, plain),))
        else:
            x = typed(self.collectives.all_gather(x, inner, self.counts(units)), _spliced(shape, axis, view, units))
        # Inference can't tell that the shares of a size that varies add up to it, so the reshape says so.
        is_stated = len(view) > 1 or (units < 0 and all(map(sizes.is_expressed, shape)))
        return self.editor.reshaped(x, shape) if is_stated else x


def _view(repeats: int, units: int, width: int) -> list[int | None]:
    """An axis as several, with None for that of the units."""
    return [*[repeats] * (repeats != 1), None, *[width] * (width != 1)]


def _spliced(shape: Shape, axis: int, view: Sequence[int | None], units: int) -> Shape:
    return (*shape[:axis], *(units if size is None else size for size in view), *shape[axis + 1 :])


def _position(spans: Sequence[Span], index: int) -> int:
    """Where an index of the whole axis lies in a part that holds these spans."""
    return sum(min(stop, index) - start for start, stop in spans if start < index)
