"""Building one rank's graph from a plan."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ge_builder.compiler.partition.layouts import Layout, Place, along
from ge_builder.compiler.partition.model import Model, Step
from ge_builder.compiler.partition.moves import Mover, RankEditor, WeightPart, keep_formats, typed
from ge_builder.compiler.partition.regions import Ways, held, needed
from ge_builder.compiler.partition.rules import Way, factors_of
from ge_builder.compiler.partition.sums import Sums
from ge_builder.formats.constants import constant_array
from ge_builder.ir import Graph, Node, TensorData, TensorType, Value, sizes
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ir.polynomial import Number
from ge_builder.ops.indexing.factors import Role

REASON = "_partition_reason"
"""An attribute of each collective that the partitioner adds: why it is there."""


@dataclass
class Plan:
    """How one group of ranks shares a model."""

    model: Model
    ways: Ways
    sums: Sums
    scattered: Mapping[Value, Layout] = field(default_factory=dict)
    """The sums that end in a reduce-scatter."""
    _layouts: dict[Value, Layout] = field(default_factory=dict)

    def layout(self, x: Value) -> Layout:
        if x not in self._layouts:
            self._layouts[x] = self.scattered.get(x) or held(self.model, self.ways, x)
        return self._layouts[x]

    @cached_property
    def levels(self) -> list[tuple[Number, ...]]:
        """The levels of every cut, and the tokens that each mixture shares out."""
        layouts = {*self.scattered.values(), *(x for way in self.ways.values() for x in (*way.operands, *way.results))}
        found = {cut.levels for layout in layouts for _, cut in layout or ()}
        found |= {cut.levels for way in self.ways.values() for _, cut in way.cuts}
        return list(found | {(sizes.number_of(step.node.outputs[0].type.shape[0]),) for step in self.model.mixtures})


class Emitter:
    """Copies a graph's nodes in order, each on this rank's parts. Constants are copied when they are first read."""

    def __init__(self, plan: Plan, number: int, group: str, place: Place, word: str) -> None:
        self.plan, self.place, self.source = plan, place, plan.model.graphs[number]
        self.editor = RankEditor(self.source, word)
        self.mover = Mover(self.editor, group, place)
        self._own: dict[Value, Value] = {}
        self._moved: dict[tuple[Value, Layout], Value] = {}
        self._twins: dict[Node, Node] = {}
        self._known: dict[Hashable, Any] = {}

    def graph(self) -> Graph:
        editor = self.editor
        for node in sorted(self.source.nodes, key=lambda node: not node.is_input):
            editor.source, editor.scope = node.source, node.scope
            if node.is_net_output:
                editor.set_outputs([x for x in self.operands(self.plan.model.step_of[node]) if x])
                self._twins[node] = editor.graph.nodes[-1]
            elif not node.is_start:
                self.add(self.plan.model.step_of[node])
            elif not node.is_constant or node.control_inputs or self.source.consumers(node):
                self._start(node)
            for before in node.control_inputs:
                editor.run_after(self._twins[node], self._twins[before])
        editor.remove_dead()
        return editor.graph

    # Values

    def _start(self, node: Node) -> Value:
        value = self.plan.model.value(node.outputs[0])
        layout, data = self.plan.layout(value), node.attrs.get("value")
        if layout and node.is_file_constant:
            data = TensorData.of(constant_array(node, self.source.folder))
            twin = self.editor.const(data).node
            self.editor.rename(twin, node.name)
        else:
            twin = self._copy(node, node.inputs)
        if layout:
            if isinstance(data, TensorData) and not data.blank:
                part = self.editor.by_place[twin] = WeightPart(data, layout)
                twin.attrs["value"] = part(self.place)
            y, twin.stored, twin.input_descs = twin.outputs[0], None, None
            y.declare_as(typed(y, self.place.shape(value.type.shape, layout)).type)
        self._twins[node], self._own[value] = twin, twin.outputs[0]
        return twin.outputs[0]

    def _copy(self, node: Node, operands: Sequence[Value | None], types: Sequence[TensorType] = ()) -> Node:
        """A twin with these types, or else with the node's own, which a rank that holds it whole has too."""
        twin = node.copy()
        twin.inputs, twin.control_inputs = list(operands), ()
        if not node.is_start:
            keep_formats(twin, node)
        self.editor.insert(twin)
        for y, x in zip(twin.outputs, types, strict=False):
            y.type, y.desc = x, None
        for y in twin.outputs:
            if -1 in y.type.shape:
                self.editor.sizer.notice(y)
        return twin

    def own(self, x: Value) -> Value:
        return self._own.get(x) or self._start(x.node)

    def fetch(self, x: Value, layout: Layout, reader: Node) -> Value:
        """`x` in this layout. A buffer is moved anew for each reader, since it may have been written meanwhile."""
        if layout == (present := self.plan.layout(x)):
            return self.own(x)
        if (x, layout) not in self._moved or x in self.plan.model.state:
            if layout:
                moved = self.mover.take(self.fetch(x, (), reader), layout)
            else:
                own, first = self.own(x), len(self.editor.added)
                if reader.is_net_output:
                    self.editor.source, self.editor.scope = x.node.source, x.node.scope
                moved = self.mover.gather(own, x.type.shape, present)
                self.explain(first, "an output" if reader.is_net_output else f"{reader.op_type} needs it whole")
            self._moved[x, layout] = moved
        return self._moved[x, layout]

    def explain(self, first: int, reason: str) -> None:
        """Give a reason to the collectives that were added since the editor had added `first` nodes."""
        for node in self.editor.added[first:]:
            if "group" in node.attrs:
                node.attrs.setdefault(REASON, reason)

    def operands(self, step: Step) -> list[Value | None]:
        sums, first = self.plan.sums, len(self.editor.added)
        found: list[Value | None] = []
        for slot, x in enumerate(step.operands):
            if x is None or (step, slot) in sums.late:
                found.append(None)
                continue
            own = self.fetch(x, needed(self.plan.ways, step, slot), step.node)
            found.append(self.editor.call("ZerosLike", own) if self.place.rank and (step, slot) in sums.once else own)
        for node in self.editor.added[first:] if step.node.control_inputs else ():
            for before in () if node.is_start else step.node.control_inputs:
                self.editor.run_after(node, self._twins[before])
        return found

    # Steps

    def add(self, step: Step) -> None:
        node, way = step.node, self.plan.ways.get(step)
        if step.op.gives_shape and (x := step.operands[0]) is not None and x.type.ranked:
            results = [self._shape(step, x)]
        elif way is not None:
            results = self.on_parts(step, way)
        elif node.is_addition and None in (operands := self.operands(step)):
            results = [x for x in operands if x is not None]
        else:
            results = self.whole(step, operands if node.is_addition else self.operands(step))
        self._twins.setdefault(node, results[0].node if results else node)
        for y, own in zip(node.outputs, results, strict=True):
            self._own[y] = self._reduced(y, own, way) if y in self.plan.model.uses else own

    def whole(self, step: Step, operands: list[Value | None]) -> list[Value]:
        twin = self._twins[step.node] = self._copy(step.node, operands)
        return twin.outputs

    def _shape(self, step: Step, x: Value) -> Value:
        """The shape of the whole tensor, so that whatever is computed from it stays as it was."""
        shape, dtype = x.type.shape, step.node.outputs[0].type.dtype
        is_tied = x.node.is_input or step.node.control_inputs or self.source.consumers(step.node)
        if all(map(sizes.is_expressed, shape)) and not is_tied:
            return self.editor.sizer.vector(shape, dtype)
        (own,) = self.whole(step, [self.own(x)])
        if not (layout := self.plan.layout(x)):
            return own
        own.type, cut = own.type.bare(), {axis for axis, _ in layout}
        whole = self.replaced(own, [size if axis in cut else None for axis, size in enumerate(shape)])
        whole.type = step.node.outputs[0].type
        return whole

    def replaced(self, vector: Value, entries: Sequence[int | None]) -> Value:
        """An integer tensor with these elements, and its own where one is None."""
        old, x = vector.type.elements or [None] * len(entries), vector.type
        mixed = [own if entry is None else entry for own, entry in zip(old, entries, strict=True)]
        if all(item is not None and (type(item) is not sizes.Size or sizes.is_expressed(item)) for item in mixed):
            if not any(type(item) is sizes.Size for item in mixed):
                return self.editor.const(np.array(mixed, to_numpy(x.dtype)).reshape(x.shape))
            new = self.editor.sizer.vector([item or 0 for item in mixed], x.dtype)
            return new if x.rank == 1 else self.editor.reshaped(new, x.shape)
        if all(entry is None for entry in entries):
            return vector
        flat = self.editor.shaped(vector, (len(entries),))
        parts = [
            self.editor.call("Slice", flat, [k], [1]) if n is None else self.editor.sizer.vector([n], x.dtype)
            for k, n in enumerate(entries)
        ]
        return self.editor.shaped(self.editor.node("ConcatV2", parts, 0).outputs[0], x.shape)

    def on_parts(self, step: Step, way: Way) -> list[Value]:
        operands = self.operands(step)
        if way.reduction is Role.INDEXED:
            results = [self._lookup(step, way, operands)]
        else:
            results = self.restated(step, way, operands)
        if way.reduction in (Role.SUM, Role.INDEXED, Role.PROD) and self.place.is_copy(way.levels):
            return [self.editor.call("OnesLike" if way.reduction is Role.PROD else "ZerosLike", y) for y in results]
        return results

    def restated(self, step: Step, way: Way, operands: list[Value | None]) -> list[Value]:
        """The step's node on parts, with the sizes that its attributes and constant inputs state for them."""
        if way not in self._known:
            self._known[way] = self._local(step, way)
        stated, types = self._known[way]
        attrs: dict[str, Any] = {}
        ports = [port.name for port, _ in step.node.input_ports()] if stated else []
        for name, entries in stated.items():
            if name not in ports:
                old = getattr(step.op, name)
                new = [a if b is None else b for a, b in zip(np.ravel(old).tolist() or entries, entries, strict=True)]
                attrs[name] = new if isinstance(old, list | tuple) else new[0]
            elif (vector := operands[ports.index(name)]) is not None:
                if step.rule and step.rule.found.rule.reshapes and any(type(n) is sizes.Size for n in entries):
                    entries = self._for_reshape(entries, types[0], attrs)
                operands[ports.index(name)] = self.replaced(vector, entries)
        twin = self._twins[step.node] = self._copy(step.node, operands, types)
        twin.attrs.update(attrs)
        twin.stored, twin.vetted = None, False
        return twin.outputs

    def _for_reshape(self, entries: list[int | None], y: TensorType, attrs: dict[str, Any]) -> list[int | None]:
        """A share that varies may be empty, so it is said as -1 where that is the only one, or else 0 means 0."""
        if len(entries) != y.rank:
            return entries
        if y.shape.count(-1) == 1:
            return list(sizes.plain(y.shape))
        attrs["allowzero"] = 1
        return list(y.shape)

    def _local(self, step: Step, way: Way) -> tuple[dict[str, list[int | None]], list[TensorType]]:
        assert step.rule is not None
        found, factors = step.rule.found, dict.fromkeys(factor for factor, _ in way.cuts)
        part = {f: self.place.length(found.sizes[f], tuple(cut for g, cut in way.cuts if g == f)) for f in factors}
        before = found.stated({})
        stated = {
            name: [
                None if b is None or (b < 0 and sizes.same(b, a or 0)) else b
                for a, b in zip(before[name], new, strict=True)
            ]
            for name, new in found.stated(part).items()
        }
        outputs = zip(step.node.outputs, way.results, strict=True)
        return stated, [TensorType(y.type.dtype, self.place.shape(y.type.shape, layout)) for y, layout in outputs]

    def _lookup(self, step: Step, way: Way, operands: list[Value | None]) -> Value:
        assert step.rule is not None
        found, ((factor, cut),) = step.rule.found, way.cuts
        slot, rows = found.indexed[factor], found.sizes[factor]
        (span,), ids = self.place.spans(rows, (cut,)), operands[slot]
        assert ids is not None
        own = set(factors_of(found.operands[slot]))
        axes = [k for k, axis in enumerate(found.results[0]) if own.isdisjoint(factors_of([axis]))]
        axes = axes[len(axes) - (len(found.results[0]) - ids.type.rank) :]

        def gather(inside: Value) -> Value:
            return self.restated(step, way, [inside if k == slot else x for k, x in enumerate(operands)])[0]

        dtype = to_numpy(ids.type.dtype)
        first = self.mover.offset(lambda place: np.array(place.spans(rows, (cut,))[0][0], dtype))
        return self.mover.collectives.masked_lookup(ids, slice(*span), rows, gather, axes, first)

    def _reduced(self, y: Value, own: Value, way: Way | None) -> Value:
        """The result `y` from this rank's term, if this is the place to reduce it."""
        sums, collectives, first = self.plan.sums, self.mover.collectives, len(self.editor.added)
        if y not in sums.totals and (y in sums.terms or way is None or way.reduction is None):
            return own
        layout = self.plan.layout(y)
        if y not in sums.totals:
            assert way is not None and way.reduction is not None
            own = collectives.all_reduce(own, way.reduction.value)
        elif layout:
            axis = layout[0][0]
            own = collectives.reduce_scatter(own, axis, self.mover.counts(y.type.shape[axis]))
            typed(own, self.place.shape(y.type.shape, layout))
        else:
            own = collectives.all_reduce(own)
        self.explain(first, "")
        for x in sums.totals.get(y, ()):
            axis = layout[0][0] - y.type.rank + x.type.rank if layout else -1
            aligned = along(axis, x.type.shape[axis]) if axis >= 0 and x.type.shape[axis] != 1 else ()
            own = typed(self.editor.call("Add", own, self.fetch(x, aligned, y.node)), own.type.shape)
        return own
