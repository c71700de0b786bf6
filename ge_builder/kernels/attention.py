"""Attention over the valid part of a cache, in any float dtype, with a band of visible keys."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ge_builder.kernels.code import FLOAT, INT, LANES, Cell, Code, Term
from ge_builder.kernels.launch import Thread
from ge_builder.kernels.numbers import Pointer, Sum, clear, convert, exp, transposed
from ge_builder.kernels.products import PANEL, TILE_ROWS, tile

_FEW_QUERIES, _SUMS_AT_ONCE, _KEYS_AHEAD = 6, 8, 16


def scratch_for(queries: int, capacity: int, depth: int, value_depth: int) -> int:
    if queries <= _FEW_QUERIES:
        return capacity + LANES
    return (depth + value_depth) * PANEL + (capacity + 2 * TILE_ROWS) * (PANEL + depth + value_depth)


@dataclass(frozen=True)
class _Attention:
    """Each of `strides` has those of the batch, the head and the token, for query, key, value and out in turn."""

    code: Code
    thread: Thread
    query: Pointer
    key: Pointer
    value: Pointer
    out: Pointer
    strides: list[list[Term]]
    lengths: Pointer | None
    batches: Term
    heads: Term
    kv_heads: Term
    queries: Term
    capacity: Term
    depth: int
    value_depth: int
    scale: Term
    before: Term
    after: Term
    from_end: bool
    """Row i sees the keys from i - before to i + after, where i counts so that the last query meets the last key."""

    def write(self) -> None:
        code = self.code
        for batch in code.range(0, self.batches):
            length = (self.lengths + batch).index() if self.lengths else self.capacity
            code.require((length > 0) & (length <= self.capacity))
            with code.when(self.queries <= _FEW_QUERIES):
                for head in code.range(self.thread.part, self.heads, self.thread.parts):
                    for row in code.range(0, self.queries):
                        self._one_row(batch, head, row, length)
            with code.when(self.queries > _FEW_QUERIES):
                for kv_head in code.range(0, self.kv_heads):
                    self._many_rows(batch, kv_head, length)

    def _at(self, which: int, *indices: Term) -> Pointer:
        batch, head, token = (index * stride for index, stride in zip(indices, self.strides[which], strict=True))
        return (self.query, self.key, self.value, self.out)[which] + (batch + head + token)

    def _diagonal(self, row: Term, length: Term) -> Term:
        return row + (length - self.queries) if self.from_end else row

    def _visible(self, top: Term, bottom: Term, length: Term) -> tuple[Term, Term]:
        """The first key that a row from `top` to `bottom` sees, and how many follow. Declines if either sees none."""
        starts = [(self._diagonal(row, length) - self.before).at_least(0) for row in (top, bottom)]
        stops = [(self._diagonal(row, length) + self.after + 1).at_most(length) for row in (top, bottom)]
        self.code.require((starts[0] < stops[0]) & (starts[1] < stops[1]))
        return starts[0], stops[1] - starts[0]

    def _one_row(self, batch: Term, head: Term, row: Term, length: Term) -> None:
        code, scores = self.code, self.thread.scratch
        kv_head, (first, count) = head // (self.heads // self.kv_heads), self._visible(row, row, length)
        query = [(self._at(0, batch, head, row) + k).load(LANES) for k in range(0, self.depth, LANES)]
        peak = Cell(code.constant(-math.inf, FLOAT))
        for token in code.range(0, count):
            key, score = self._at(1, batch, kv_head, first + token), Sum(code)
            for k, part in enumerate(query):
                score.add(part, (key + k * LANES).load(LANES))
            for k in range(0, self.depth, 512 // key.bits):
                (key + _KEYS_AHEAD * self.strides[1][2] + k).prefetch()
            for k in range(0, self.value_depth, 512 // self.value.bits):
                (self._at(2, batch, kv_head, first + token) + k).prefetch(2)
            scaled = score.total() * self.scale
            (scores + token).store(scaled)
            peak.value = peak.value.at_least(scaled)
        (scores + count).store(code.constant(-math.inf, FLOAT).spread())
        weights = Sum(code)
        for token in code.range(0, count, LANES):
            weight = exp((scores + token).load(LANES) - peak.value)
            (scores + token).store(weight)
            weights.add(weight)
        for start in range(0, self.value_depth, _SUMS_AT_ONCE * LANES):
            sums = {k: Sum(code) for k in range(start, self.value_depth, LANES)[:_SUMS_AT_ONCE]}
            for token in code.range(0, count):
                value, weight = self._at(2, batch, kv_head, first + token), (scores + token).load().spread()
                for k, total in sums.items():
                    total.add(weight, (value + k).load(LANES))
            for k, total in sums.items():
                (self._at(3, batch, head, row) + k).store(total.value / weights.total())

    def _many_rows(self, batch: Term, kv_head: Term, length: Term) -> None:
        """Widen one head of the cache. Each lane then has a query, so that the softmax needs no sum across lanes."""
        code, thread, depth, value_depth = self.code, self.thread, self.depth, self.value_depth
        queries, keys = thread.scratch, thread.scratch + (depth + value_depth) * PANEL
        values = keys + (length + TILE_ROWS) * depth
        scores = values + (length + 2) * value_depth
        for which, target, size in ((1, keys, depth), (2, values, value_depth)):
            for token in code.range(0, length):
                convert(code, self._at(which, batch, kv_head, token), target + token * size, code.constant(size))
            clear(code, target + length * size, code.constant(TILE_ROWS * (size if which == 1 else 1)))
        group = self.heads // self.kv_heads
        for head in code.range(kv_head * group, (kv_head + 1) * group):
            for top in code.range(thread.part * PANEL, self.queries, thread.parts * PANEL):
                rows = (self.queries - top).at_most(PANEL)
                first, count = self._visible(top, top + rows - 1, length)
                for side in code.range(0, PANEL, LANES):
                    sources = [self._at(0, batch, head, top + (side + lane).at_most(rows - 1)) for lane in range(LANES)]
                    for k in code.range(0, depth, LANES):
                        for step, lanes in enumerate(transposed([(query + k).load(LANES) for query in sources])):
                            (queries + ((k + step) * PANEL + side)).store(lanes)
                for token in code.range(0, count, TILE_ROWS):
                    found = tile(code, keys + (first + token) * depth, depth, 1, queries, code.constant(depth))
                    _store_tile(scores + token * PANEL, found, [self.scale] * 2, Term.__mul__)
                totals = self._softmax(scores, count, first - self._diagonal(top, length))
                for k in code.range(0, value_depth, TILE_ROWS):
                    found = tile(code, values + (first * value_depth + k), 1, value_depth, scores, count)
                    _store_tile(queries + k * PANEL, found, totals, Term.__truediv__)
                for side in code.range(0, rows, LANES):
                    for k in code.range(0, value_depth, LANES):
                        square = [(queries + ((k + step) * PANEL + side)).load(LANES) for step in range(LANES)]
                        for lane, result in enumerate(transposed(square)):
                            with code.when(side + lane < rows):
                                (self._at(3, batch, head, top + side + lane) + k).store(result)

    def _softmax(self, scores: Pointer, count: Term, ahead: Term) -> list[Term]:
        """Turn scores into weights, and give their sums. The first key lies `ahead` of the first row's diagonal."""
        code, totals = self.code, []
        before, after = self.before.to(INT, "trunc"), self.after.to(INT, "trunc")
        for side in range(0, PANEL, LANES):
            hidden = code.constant(-math.inf, FLOAT).spread()
            peak, total = Cell(hidden), Sum(code)
            for token in code.range(0, count):
                at = scores + (token * PANEL + side)
                distance = (ahead + token).to(INT, "trunc") - code.vector(range(side, side + LANES))
                score = ((distance >= -before) & (distance <= after)).select(at.load(LANES), hidden)
                at.store(score)
                peak.value = peak.value.at_least(score)
            for token in code.range(0, count):
                at = scores + (token * PANEL + side)
                weight = exp(at.load(LANES) - peak.value)
                at.store(weight)
                total.add(weight)
            totals.append(total.value)
        return totals


def _store_tile(target: Pointer, found: list[list[Term]], factors: list[Term], combine: Any) -> None:
    for row, halves in enumerate(found):
        for half, (sums, factor) in enumerate(zip(halves, factors, strict=True)):
            (target + (row * PANEL + half * LANES)).store(combine(sums, factor))


def attention(code: Code, thread: Thread, *, unused: Pointer | None, **arguments: Any) -> None:
    """The arguments are the fields of `_Attention`. Both depths are multiples of `LANES`. `unused` is set to 0."""
    if unused:
        unused.store(code.constant(0, FLOAT))
    _Attention(code, thread, **arguments).write()
