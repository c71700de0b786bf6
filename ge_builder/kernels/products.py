"""Products with a large weight, which is widened in registers or a cache-sized block at a time.

A few rows take as long as reading the weight does, so that is read once, in several streams. Many rows are bound by
arithmetic, and go through `tile`. A column's sum has the same order however many threads share the columns.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ge_builder.kernels.code import FLOAT, INDEX, INT, LANES, Cell, Code, Term
from ge_builder.kernels.launch import Thread
from ge_builder.kernels.numbers import CACHE_LINE, NIBBLES, Pointer, Sum, clear, convert, transposed

TILE_ROWS, PANEL = 6, 2 * LANES
"""A tile of sums fills 12 of x86's 16 vector registers, and 24 of Arm's 32."""
EXACT_TERMS = 1024
"""float32 holds every sum of so many products of 8-bit integers exactly."""
_FEW_ROWS, _ROWS_AT_ONCE, _PANEL_DEPTH = 4, 44 * TILE_ROWS, 256
_STREAMS, _BYTES_AHEAD, _UNROLLED = 4, 1024, 4 * LANES
_ONCE = 0
"""The locality of a weight that is read once, and should evict nothing."""


def scratch_for(rows: int, inner: int, columns: int) -> int:
    held = min(rows + TILE_ROWS, _ROWS_AT_ONCE)
    return _PANEL_DEPTH * PANEL + held * (inner + 2 * PANEL) + max(held * PANEL, _FEW_ROWS * columns)


def tile(code: Code, a: Pointer, row_stride: Term | int, stride: Term | int, panel: Pointer, depth: Term) -> Any:
    """The sums of a[row, k] * panel[k, column] over k, as two vectors for each of `TILE_ROWS` rows."""
    sums = [[Cell(code.zeros()) for _ in range(2)] for _ in range(TILE_ROWS)]
    rows = [a + row * row_stride for row in range(TILE_ROWS)]
    for start, width in code.spans(0, depth, 4, 1):
        for k in (start + step for step in range(width)):
            halves = [(panel + (k * PANEL + half * LANES)).load(LANES) for half in range(2)]
            for row, cells in zip(rows, sums, strict=True):
                factor = (row + k * stride).load().spread()
                for half, cell in zip(halves, cells, strict=True):
                    cell.value = factor.times_plus(half, cell.value)
    return [[cell.value for cell in cells] for cells in sums]


@dataclass(frozen=True)
class _Product:
    """y = (x @ ((weight + offset) * scale) + early_bias) * column_scale * row_scale + bias."""

    code: Code
    x: Pointer
    weight: Pointer
    y: Pointer
    rows: Term
    inner: Term
    columns: Term
    is_transposed: bool
    """Whether the weight is [columns, inner]."""
    is_exact: bool
    """Whether the sums are int32. `group` is then `EXACT_TERMS`."""
    group: Term | int
    """How many elements of the inner axis share a scale: all, or a multiple of `LANES`. An int divides the axis."""
    group_stride: Term
    column_stride: Term
    """Of the scale and the offset. It is 1 unless the weight is transposed."""
    scale: Pointer | None = None
    offset: Pointer | None = None
    early_bias: Pointer | None = None
    column_scale: Pointer | None = None
    row_scale: Pointer | None = None
    bias: Pointer | None = None

    def write(self, thread: Thread) -> None:
        code = self.code
        each = (self.columns + (thread.parts * PANEL - 1)) // (thread.parts * PANEL) * PANEL
        first = (thread.part * each).at_most(self.columns)
        last = (first + each).at_most(self.columns)
        pitch = (self.inner + (PANEL - 1) & -PANEL) | PANEL  # rows a power of two apart would evict each other
        panel, wide = thread.scratch, thread.scratch + _PANEL_DEPTH * PANEL
        for top in code.range(0, self.rows, _ROWS_AT_ONCE):
            count = (self.rows - top).at_most(_ROWS_AT_ONCE)
            tiled = (count + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS
            sums = (wide + tiled * pitch).viewed("int32" if self.is_exact else "float32")
            for row in code.range(0, count):
                convert(code, self.x + (top + row) * self.inner, wide + row * pitch, self.inner)
            with code.when(count <= _FEW_ROWS):
                own = replace(self, x=self.x + top * self.inner)
                few = own._along_rows if self.is_transposed else own._down_columns
                few(wide, pitch, count, sums, first, last)
                self._finish(sums, last - first, top, count, first, last)
            with code.when(count > _FEW_ROWS):
                clear(code, wide + count * pitch, (tiled - count) * pitch)
                for left in code.range(first, last, PANEL):
                    right = (left + PANEL).at_most(last)
                    self._by_tiles(wide, pitch, tiled, sums, panel, left, right)
                    self._finish(sums, code.constant(PANEL), top, count, left, right)

    def _spans(self, start: Term, stop: Term, *widths: int) -> Iterator[tuple[Term, int]]:
        """Over the weight's last axis, which for nibbles is a whole number of vectors."""
        return self.code.spans(start, stop, *widths, LANES, *([] if self.weight.dtype == NIBBLES else [1]))

    def _factors(self, group: Term, column: Term, lanes: int = 1) -> list[Term | None]:
        at = group * self.group_stride + column * self.column_stride
        return [(factor + at).load(lanes) if factor else None for factor in (self.offset, self.scale)]

    def _added(self, total: Term, part: Term, scale: Term | None = None) -> Term:
        if self.is_exact:
            return total + part.to(INT, "fptosi")
        return total + part if scale is None else part.times_plus(scale, total)

    def _along_rows(self, wide: Pointer, pitch: Term, count: Term, sums: Pointer, first: Term, last: Term) -> None:
        """A few rows, and a weight of [columns, inner]. Each stream reads its own quarter from end to end."""
        code = self.code
        quarter = (last - first + (_STREAMS - 1)) // _STREAMS
        for step in code.range(0, quarter):
            columns = [(first + step + stream * quarter).at_most(last - 1) for stream in range(_STREAMS)]
            streams = [self.weight + column * self.inner for column in columns]
            for row in code.range(0, count):
                totals = [Cell(code.zeros(INT if self.is_exact else FLOAT)) for _ in columns]
                group = Cell(code.constant(0))
                for start in code.range(0, self.inner, self.group):
                    factors = [self._factors(group.value, column) for column in columns]
                    if self.x.dtype == self.weight.dtype == "int8":
                        parts = self._integer_dots(self.x + row * self.inner, streams, start)
                    else:
                        parts = self._dots(wide + row * pitch, streams, start, [offset for offset, _ in factors])
                    for total, part, (_, scale) in zip(totals, parts, factors, strict=True):
                        total.value = self._added(total.value, part, scale)
                    group.value = group.value + 1
                for column, total in zip(columns, totals, strict=True):
                    (sums + (row * (last - first) + column - first)).store(total.value.folded(Term.__add__))

    def _dots(self, x: Pointer, streams: list[Pointer], start: Term, offsets: list[Term | None]) -> list[Term]:
        """For each stream, the products of one group, summed by lane. Two sums hide each other's latency."""
        code = self.code
        if isinstance(self.group, int):
            spans, count = iter([(start, self.group)]), 1
        else:
            spans, count = self._spans(start, (start + self.group).at_most(self.inner), _UNROLLED), 2
        sums = [[Sum(code) for _ in range(count)] for _ in streams]
        for at, width in spans:
            for line in range(0, self.weight.bits * width // 8, CACHE_LINE) if width > LANES else ():
                for stream in streams:
                    (stream + at).plus_bytes(line + _BYTES_AHEAD).prefetch(_ONCE)
            for k in range(0, width, LANES):
                factor = (x + at + k).load(min(width, LANES))
                for stream, own, offset in zip(streams, sums, offsets, strict=True):
                    own[k // LANES % count].add(factor, _dequantised((stream + at + k).load(factor.lanes), offset))
        return [functools.reduce(Term.__add__, (part.value for part in own)) for own in sums]

    def _integer_dots(self, x: Pointer, streams: list[Pointer], start: Term) -> list[Term]:
        """`_dots` for int8. Processors multiply 16 of them and add the pairs in one or two instructions."""
        sums = [Cell(self.code.zeros(INT)) for _ in streams]
        for at, width in self.code.spans(start, (start + self.group).at_most(self.inner), CACHE_LINE, PANEL, 1):
            for stream in streams if width > PANEL else ():
                (stream + at + _BYTES_AHEAD).prefetch(_ONCE)
            for k in range(0, width, PANEL):
                factor = (x + at + k).raw(min(width, PANEL)).to(INT, "sext")
                for stream, total in zip(streams, sums, strict=True):
                    terms = factor * (stream + at + k).raw(factor.lanes).to(INT, "sext")
                    if width > 1:
                        terms = terms.shuffled(range(0, PANEL, 2)) + terms.shuffled(range(1, PANEL, 2))
                    total.value = total.value + terms.padded()
        return [total.value for total in sums]

    def _down_columns(self, wide: Pointer, pitch: Term, count: Term, sums: Pointer, first: Term, last: Term) -> None:
        """A few rows, and a weight of [inner, columns]. Each stream reads its own share of a group's rows."""
        code, bits = self.code, self.weight.bits
        clear(code, sums, count * (last - first))
        span = ((last - first) * bits >> 3).at_least(1)
        rows_ahead = (span + (_BYTES_AHEAD - 1)) // span * (self.columns * bits >> 3)
        ahead = (span < 4 * _BYTES_AHEAD).select(rows_ahead, _BYTES_AHEAD)

        def add(group: Term, ks: list[Term], *widths: int) -> None:
            for row in code.range(0, count):
                xs = [(wide + row * pitch + k).load() for k in ks]
                for at, width in self._spans(first, last, *widths):
                    here, lanes = [self.weight + k * self.columns + at for k in ks], min(width, LANES)
                    for line in range(0, bits * width // 8, CACHE_LINE) if width > LANES else ():
                        for weights in here:
                            weights.plus_bytes(ahead + line).prefetch(_ONCE)
                    for n in range(0, width, LANES):
                        offset, scale = self._factors(group, at + n, lanes)
                        terms = [_dequantised((weights + n).load(lanes), offset) for weights in here]
                        part = xs[0] * terms[0]
                        for x, term in zip(xs[1:], terms[1:], strict=True):
                            part = x.times_plus(term, part)
                        total = sums + (row * (last - first) + at - first) + n
                        total.store(self._added(total.raw(lanes), part, scale))

        for start in code.range(0, self.inner, self.group):
            stop, group = (start + self.group).at_most(self.inner), start // self.group
            quarter = (stop - start) // _STREAMS
            for k in code.range(start, start + quarter):
                add(group, [k + stream * quarter for stream in range(_STREAMS)], _UNROLLED)
            for k in code.range(start + _STREAMS * quarter, stop):
                add(group, [k])

    def _by_tiles(
        self, wide: Pointer, pitch: Term, count: Term, sums: Pointer, panel: Pointer, left: Term, right: Term
    ) -> None:
        code = self.code
        clear(code, sums, count * PANEL)
        for start in code.range(0, self.inner, _PANEL_DEPTH):
            depth = (self.inner - start).at_most(_PANEL_DEPTH)
            (self._pack_rows if self.is_transposed else self._pack_columns)(panel, start, depth, left, right)
            for top in code.range(0, count, TILE_ROWS):
                for row, halves in enumerate(tile(code, wide + top * pitch + start, pitch, 1, panel, depth)):
                    for half, part in enumerate(halves):
                        total = sums + top * PANEL + (row * PANEL + half * LANES)
                        total.store(self._added(total.raw(LANES), part))

    def _pack_rows(self, panel: Pointer, start: Term, depth: Term, left: Term, right: Term) -> None:
        """Widen a block of a weight of [columns, inner]. Past the last column, that one is repeated."""
        for side in self.code.range(0, PANEL, LANES):
            columns = [(left + side + lane).at_most(right - 1) for lane in range(LANES)]
            for k, lanes in self._spans(start, start + depth):
                rows, group = [], k // self.group
                for column in columns:
                    weights = self.weight + (column * self.inner + k)
                    (weights + PANEL * self.inner).prefetch(2)
                    rows.append(_dequantised(weights.load(lanes), *self._factors(group, column)))
                target = panel + ((k - start) * PANEL + side)
                for step, values in enumerate(transposed(rows) if lanes > 1 else rows):
                    (target + step * (PANEL if lanes > 1 else 1)).store(values)

    def _pack_columns(self, panel: Pointer, start: Term, depth: Term, left: Term, right: Term) -> None:
        """Widen a block of a weight of [inner, columns]."""
        code = self.code
        with code.when(right - left < PANEL):
            clear(code, panel, depth * PANEL)
        for k in code.range(start, start + depth):
            weights, group = self.weight + k * self.columns, k // self.group
            (weights + left).plus_bytes(CACHE_LINE).prefetch(2)
            for n, lanes in self._spans(left, right):
                values = _dequantised((weights + n).load(lanes), *self._factors(group, n, lanes))
                (panel + ((k - start) * PANEL + n - left)).store(values)

    def _finish(self, sums: Pointer, pitch: Term, top: Term, count: Term, left: Term, right: Term) -> None:
        for row in self.code.range(top, top + count):
            for n, lanes in self.code.spans(left, right):
                y = (sums + ((row - top) * pitch + n - left)).raw(lanes)
                if self.early_bias and self.is_exact:
                    y = y.to(INDEX, "sext") + (self.early_bias + n).raw(lanes).to(INDEX, "sext")
                if self.y.dtype != "int32":
                    y = y.to(FLOAT, "sitofp")
                if self.column_scale:
                    y = y * (self.column_scale + n).load(lanes)
                if self.row_scale:
                    y = y * (self.row_scale + row).load()
                if self.bias:
                    y = y + (self.bias + n).load(lanes)
                (self.y + (row * self.columns + n)).store(y)


def _dequantised(weights: Term, offset: Term | None, scale: Term | None = None) -> Term:
    weights = weights if offset is None else weights + offset
    return weights if scale is None else weights * scale


def product(code: Code, thread: Thread, **arguments: Any) -> None:
    """The arguments are the fields of `_Product`."""
    _Product(code, **arguments).write(thread)


def grouped_product(
    code: Code,
    thread: Thread,
    *,
    groups: Term,
    cuts: Pointer,
    are_counts: bool,
    must_cover: bool,
    factors_each: Term,
    **arguments: Any,
) -> None:
    """A product for each of a stack of weights, with its own rows of x. Rows past the last group give 0.

    `cuts` has each group's end, or its number of rows. A weight has `factors_each` scales and offsets.
    """
    whole, start = _Product(code, **arguments), Cell(code.constant(0))

    def shifted(count: Term, *names: str) -> dict[str, Any]:
        return {name: pointer + count for name in names if (pointer := getattr(whole, name))}

    for number in code.range(0, groups):
        top, cut = start.value, (cuts + number).index()
        rows = cut if are_counts else cut - top
        code.require((cut >= 0) & (rows >= 0) & (rows <= whole.rows - top))
        own = shifted(top * whole.inner, "x") | shifted(top * whole.columns, "y") | shifted(top, "row_scale")
        own |= shifted(number * whole.inner * whole.columns, "weight")
        own |= shifted(number * factors_each, "scale", "offset")
        own |= shifted(number * whole.columns, "early_bias", "column_scale", "bias")
        replace(whole, rows=rows, **own).write(thread)
        start.value = top + rows
    if must_cover:
        code.require(start.value.equals(whole.rows))
    with code.when(thread.part.equals(0)):
        clear(code, whole.y + start.value * whole.columns, (whole.rows - start.value) * whole.columns)
