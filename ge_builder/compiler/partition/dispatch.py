"""Expert parallelism: a rank routes its tokens, sends each row to the rank that holds its expert, and gets it back."""

from __future__ import annotations

from typing import Any

import numpy as np

from ge_builder.compiler.partition.emit import Emitter
from ge_builder.compiler.partition.experts import BLOCK, BY_TOKEN, COUNTS, FIRST_OTHER, Block
from ge_builder.compiler.partition.layouts import Stripe, along, places
from ge_builder.compiler.partition.model import Model, Nature, Step
from ge_builder.compiler.partition.moves import keep_formats, typed
from ge_builder.compiler.partition.regions import Seed, Ways, flood, ways_of
from ge_builder.compiler.partition.rules import Way
from ge_builder.error import ShardingError
from ge_builder.ir import DataType, Node, Value, sizes
from ge_builder.ops.indexing.factors import factoring
from ge_builder.ops.registry import op_for

_BY_TOKEN_OPERANDS = 5


def place_experts(model: Model, ways: Ways, ranks: int) -> None:
    """Split each mixture's stacked weights by expert, whether or not its tokens are split."""
    for step in model.mixtures:
        block: Block = step.node.attrs[BLOCK]
        if block.experts < ranks:
            raise ShardingError(
                f"{step.node.label} has {block.experts} experts, which can't be placed on {ranks} ranks; use 2 to "
                f"{block.experts} ranks for them, with pipeline or data for the rest, or experts=False"
            )
        way = ways.get(step) or Way((), ((),) * len(step.operands), ((),), None)
        layouts = [along(0, block.experts) if x in block.stacked else () for x in block.others]
        ways[step] = Way(way.cuts, (*way.operands[:FIRST_OTHER], *layouts), way.results, None)
        seeds = [Seed(model.value(x), 0, Stripe(0, 1)) for x in block.others if x in block.stacked]
        reached = flood(model, seeds, block.experts, lambda other, _: other.nature is Nature.FIXED, False)
        assert isinstance(reached, dict)
        ways.update((other, way) for other, way in ways_of(reached, (block.experts,)).items() if not way.reduction)


class MixtureEmitter(Emitter):
    """Also spells out each `Mixture`, on the tokens and the experts that this rank has."""

    def whole(self, step: Step, operands: list[Value | None]) -> list[Value]:
        return [self._mixture(step, operands, False)] if BLOCK in step.node.attrs else super().whole(step, operands)

    def on_parts(self, step: Step, way: Way) -> list[Value]:
        if BLOCK not in step.node.attrs:
            return super().on_parts(step, way)
        operands, (y,) = self.operands(step), step.node.outputs
        if way.cuts:
            own = self._mixture(step, operands, any(way.operands[FIRST_OTHER:]))
            return [typed(own, self.place.shape(y.type.shape, way.results[0]))]
        collectives, counts = self.mover.collectives, self.mover.counts(y.type.shape[0])
        operands[:_BY_TOKEN_OPERANDS] = [
            x and collectives.own_part(x, 0, counts) for x in operands[:_BY_TOKEN_OPERANDS]
        ]
        own, first = self._mixture(step, operands, True), len(self.editor.added)
        whole = typed(collectives.all_gather(own, 0, counts), y.type.shape)
        self.explain(first, "each rank routed its share of the tokens")
        return [whole]

    def _mixture(self, step: Step, operands: list[Value | None], is_placed: bool) -> Value:
        block: Block = step.node.attrs[BLOCK]
        editor, call = self.editor, self.editor.call
        x, ids, scales, x1, x2, bias, *others = operands
        assert ids is not None
        if ids.type.dtype is not DataType.DT_INT32:
            ids = call("Cast", ids, dst_type=int(DataType.DT_INT32))
        flags = {"expert_num": block.experts, "expert_tokens_count_or_cumsum_flag": COUNTS + 1}
        rows, order, counts, _ = call("MoeInitRoutingV2", x, ids, **flags)
        counts = call("Cast", counts, dst_type=int(DataType.DT_INT64))
        values = {old: new for old, new in zip(block.others, others, strict=True) if new}
        if is_placed:
            sent, arrived = self._counts(counts, block.experts)
            received = call("ReduceSum", arrived, [1])
            rows = self._exchange(rows, sent, received, "rows go to their experts")
            rows, _, positions, counts = call("MoeReRouting", rows, arrived, idx_type=1)
            rows = call("GatherV2", self._experts(block, rows, counts, values), positions, 0)
            rows = self._exchange(rows, received, sent, "rows return to their tokens")
        else:
            rows = self._experts(block, rows, counts, values)
        last = editor.node(
            "MoeFinalizeRoutingV2", rows, order, x1, x2, bias, scales, bias and ids, drop_pad_mode=BY_TOKEN
        )
        editor.rename(last, step.node.name)
        return last.outputs[0]

    def _counts(self, counts: Value, experts: int) -> tuple[Value, Value]:
        """The rows that go to each rank, and those that come from each rank for each of this rank's experts."""
        call, (rank, size), group = self.editor.call, self.place, self.mover.collectives.group
        shares, first = [place.units((experts,)) for place in places(size)], len(self.editor.added)
        lengths = [share.stop - share.start for share in shares]
        if len(set(lengths)) == 1:
            sent = call("ReduceSum", call("Reshape", counts, [size, lengths[0]]), [1])
            arrived = call("HcomAllToAll", counts, group=group)
        else:
            sent = call(
                "Pack", [call("ReduceSum", part, [0]) for part in call("SplitV", counts, lengths, 0, num_split=size)]
            )
            starts, own = [share.start for share in shares], lengths[rank]
            arrived = call("HcomAllToAllV", counts, lengths, starts, [own] * size, np.arange(size) * own, group=group)
        self.explain(first, "each expert's number of rows")
        return sent, call("Reshape", arrived, [size, lengths[rank]])

    def _exchange(self, rows: Value, sent: Value, received: Value, reason: str) -> Value:
        call, width, first = self.editor.call, rows.type.shape[1], len(self.editor.added)
        vectors: list[Value] = []
        for counts in (sent, received):
            elements = call("Mul", counts, np.int64(width))
            vectors += [elements, call("Cumsum", elements, 0, exclusive=True)]
        flat = call("HcomAllToAllV", rows, *vectors, group=self.mover.collectives.group)
        self.explain(first, reason)
        return self.editor.node("Reshape", flat, [-1, width]).outputs[0]

    def _experts(self, block: Block, rows: Value, counts: Value, values: dict[Value, Value]) -> Value:
        editor = self.editor
        editor.sizer.notice(rows)
        values[block.rows] = rows
        lists = {
            holds: counts if holds == COUNTS else editor.call("Cumsum", counts, 0) for holds in block.lists.values()
        }
        values.update((listed, lists[holds]) for listed, holds in block.lists.items())
        for node in block.nodes:
            operands = [x and values[x] for x in node.inputs]
            if node in block.row_factors:
                self._restate_rows(node, block.row_factors[node], rows.type.shape[0], operands)
            twin = editor.copy_node(node, operands)
            keep_formats(twin, node)
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                values[old], new.desc = typed(new, (rows.type.shape[0], *old.type.shape[1:])), None
        return values[block.result]

    def _restate_rows(self, node: Node, factor: str, rows: int, operands: list[Any]) -> None:
        found = factoring(op_for(node), [x and x.type for x in node.inputs], [y.type for y in node.outputs])
        assert found is not None
        ports, before = [port.name for port, _ in node.input_ports()], found.stated({})
        for name, entries in found.stated({factor: rows}).items():
            changed = [
                None if a is None or sizes.same(a, b or 0) else a for a, b in zip(entries, before[name], strict=True)
            ]
            if name in ports and any(entry is not None for entry in changed):
                operands[ports.index(name)] = self.replaced(operands[ports.index(name)], changed)
