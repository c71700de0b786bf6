"""The pass behind `quantize`: products with large float weights take integer ones instead.

A weight is a constant, or a variable with an initial value that none of the graphs writes, seen through any
transposes, reshapes and casts. A table that a product uses is looked up in the same codes, so it stays held once.
"""

from __future__ import annotations

import fnmatch
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ge_builder.analysis.state import State
from ge_builder.compiler.quantization.products import QUANTISABLE, Products, QuantizedWeight, scale_dtype
from ge_builder.compiler.quantization.weights import Coding, coded_data, layout_digest
from ge_builder.formats.constants import constant_array
from ge_builder.ir import DataType, Graph, Node, Origin, TensorData, Value
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ir.weights import derived, origin_of
from ge_builder.ops.base import Op
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.families.gemm import GEMM
from ge_builder.ops.families.index.gather import Gather, GatherV2
from ge_builder.ops.families.matmul import BatchMatMul, BatchMatMulV2, MatMul, MatMulV2
from ge_builder.ops.families.moe.grouped_matmul import GroupedMatmul
from ge_builder.ops.inference.infer import ensure_inferred, input_types
from ge_builder.ops.inference.vet import warn_if_unportable
from ge_builder.ops.registry import op_for

_MATMULS = (MatMul, MatMulV2, BatchMatMul, BatchMatMulV2)
_PRODUCTS = (*_MATMULS, GEMM, GroupedMatmul)
_RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Settings:
    mode: str
    group_size: int
    min_elements: int
    skip: Sequence[str]


class Outcome(NamedTuple):
    graphs: list[Graph]
    products: int
    """How many were quantised."""
    unmatched: set[str]
    """The patterns of `skip` that named no weight."""


class _Weight(NamedTuple):
    holder: Node
    stored: TensorData
    changes: tuple[Callable[[Origin], Origin | None], ...] = ()

    def then(self, change: Callable[[Origin], Origin | None]) -> _Weight:
        return self._replace(changes=(*self.changes, change))

    def data(self) -> TensorData | None:
        def changed(origin: Origin) -> Origin | None:
            result: Origin | None = origin
            for change in self.changes:
                result = result and change(result)
            return result

        return derived(changed, self.stored)


def quantized_graphs(graphs: Sequence[Graph], settings: Settings) -> Outcome:
    """Quantise copies of graphs that may share variables."""
    copies = [graph.copy() for graph in graphs]
    written = {buffer.name for x in copies for buffers in State(x).writes.values() for buffer in buffers}
    initial = {
        node.name: data
        for graph in copies
        for node in graph.all_nodes()
        if node.is_variable and (data := _own_data(node)) is not None
    }
    count, unmatched = 0, set(settings.skip)
    for root in copies:
        ensure_inferred(root)
        for graph in [root, *(inner for node in root.all_nodes() for inner in node.subgraphs)]:
            rewriting = _Rewriting(graph, root.folder, settings, initial, written)
            count += rewriting.run()
            unmatched -= rewriting.matched
        ensure_inferred(root)
    return Outcome(copies, count, unmatched)


def _own_data(node: Node) -> TensorData | None:
    data = node.attrs.get("value")
    return data if isinstance(data, TensorData) and not data.blank else None


def _swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


class _Rewriting:
    """The pass over one graph, without its subgraphs."""

    def __init__(
        self, graph: Graph, folder: str, settings: Settings, initial: dict[str, TensorData], written: set[str]
    ) -> None:
        self._editor, self._folder, self._settings = Editor(graph), folder, settings
        self._initial, self._written = initial, written
        self._products = Products[Value](self._editor.call, lambda x: x.type)
        self._held: dict[tuple[Origin, bool], QuantizedWeight[Value]] = {}
        self._files: dict[Node, TensorData] = {}
        self._replaced: set[Node] = set()
        self.matched: set[str] = set()
        """The patterns of `skip` that named a weight."""

    def run(self) -> int:
        ops = [op_for(node) for node in self._editor.graph.ordered() if not node.is_structural]
        routers = set(_routers(ops))
        count = sum(
            self._rewrite(op, self._product) for op in ops if isinstance(op, _PRODUCTS) and op.node not in routers
        )
        for op in ops:
            if isinstance(op, Gather | GatherV2):
                self._rewrite(op, self._lookup)
        for holder in self._replaced:
            if holder in self._editor and not (self._editor.uses(holder) or self._editor.uses(holder.outputs[0])):
                self._editor.remove(holder)
        return count

    def _rewrite(self, op: Op, build: Callable[[Any], Value | None]) -> bool:
        node, before = op.node, list(op.node.predecessors())
        if len(node.outputs) != 1 or not all(node.inputs[:2]):
            return False
        with self._editor.before(node) as added:
            if (y := build(op)) is None:
                return False
        computing = [x for x in added if not x.is_start]
        for new in computing:  # now, and at the caller's line, so that all the layers give one warning
            warn_if_unportable(op_for(new), input_types(new))
        self._editor.replace([node], [(node.outputs[0], y)], computing)
        self._editor.rename(y.node, node.name)
        self._editor.remove_dead(before)
        return True

    def _product(self, op: Op) -> Value | None:
        if isinstance(op, GroupedMatmul):
            return self._grouped(op)
        call, (a, b, *others) = self._editor.call, op.node.inputs
        assert a is not None and b is not None
        if isinstance(op, _MATMULS):
            return self._matmul(a, b, *op.transposes, others[0] if others else None)
        c, alpha, beta = others
        if (y := self._matmul(a, b, op.transpose_a, op.transpose_b, None)) is None:
            return None
        dtype = int(op.node.outputs[0].type.dtype)
        y, c, alpha, beta = (call("Cast", x, dst_type=dtype) for x in (y, c, alpha, beta))
        terms = (call("Mul", x, call("Reshape", factor, [])) for x, factor in ((y, alpha), (c, beta)))
        result: Value = call("Add", *terms)
        return result

    def _matmul(self, a: Value, b: Value, flip_a: bool, flip_b: bool, bias: Value | None) -> Value | None:
        """With the weight on the left, a @ b is (b.T @ a.T).T."""
        for x, w, flip_x, flip_w, is_left in ((a, b, flip_a, not flip_b, False), (b, a, not flip_b, flip_a, True)):
            fits = w.type.rank == 2 or (2 < w.type.rank <= x.type.rank and math.prod(w.type.shape[:-2]) == 1)
            if fits and (x.type.ranked or not (flip_x or is_left)) and (weight := self._quantized(x, w, 2, flip_w)):
                is_plain = bias and bias.type.shape == weight.codes.type.shape[:1] and bias.type.dtype is weight.dtype
                inside = bias if is_plain and not is_left else None
                y = self._products.linear(self._transposed(x, flip_x), weight, inside)
                y = self._transposed(y, is_left)
                if bias is not None and inside is None:
                    y = self._editor.call("Add", y, self._editor.call("Cast", bias, dst_type=int(weight.dtype)))
                return y
        return None

    def _transposed(self, x: Value, flip: bool) -> Value:
        result: Value = self._editor.call("Transpose", x, _swapped(x.type.rank)) if flip else x
        return result

    def _grouped(self, op: GroupedMatmul) -> Value | None:
        xs, weights, biases, *factors, group_list, per_token = op.node.by_input_port(op.node.inputs)
        biases, *factors = ([x for x in listed if x.type.shape != (0,)] for listed in (biases, *factors))
        is_plain = not (any(factors) or per_token or op.transpose_x) and (op.group_type, op.split_item >= 2) == (
            0,
            True,
        )
        if not is_plain or len(xs) != 1 or len(weights) != 1 or len(biases) > 1 or weights[0].type.rank != 3:
            return None
        if group_list is None or not (weight := self._quantized(xs[0], weights[0], 3, not op.transpose_weight, biases)):
            return None
        return self._products.grouped(xs[0], weight, next(iter(biases), None), group_list, **op.node.attrs)

    def _lookup(self, op: Gather | GatherV2) -> Value | None:
        table, ids, *others = op.node.inputs
        assert table is not None and ids is not None
        axis = others[0].type.value if others and others[0] else np.zeros((), int)
        if axis is None or table.type.rank != 2 or op.batch_dims or not ids.type.ranked:
            return None
        by_columns = bool(axis.item() % 2)
        weight = self._weight(table, 2, by_columns)
        data = weight and weight.data()
        if not (data and (held := self._held.get((origin_of(data), self._settings.mode == "w8a8")))):
            return None
        assert weight is not None
        self._replaced.add(weight.holder)
        attrs = {"negative_index_support": op.negative_index_support}
        rows = self._products.lookup(ids, held, lambda x: self._editor.call("GatherV2", x, ids, 0, **attrs))
        if by_columns and ids.type.rank:
            rows = self._editor.call("Transpose", rows, [ids.type.rank, *range(ids.type.rank)])
        return rows

    def _quantized(
        self, x: Value, w: Value, rank: int, flip: bool, biases: Sequence[Value] = ()
    ) -> QuantizedWeight[Value] | None:
        """The codes for `w`, if it is a weight to quantise; `flip` says that its inputs come before its outputs."""
        dtype = w.type.dtype
        if dtype not in QUANTISABLE or (x.type.typed and x.type.dtype is not dtype) or not w.type.static:
            return None
        weight = self._weight(w, rank, flip)
        if weight is None or not w.type.size or (data := weight.data()) is None or not self._is_wanted(weight):
            return None
        if data.shape[-1] == 1:  # an outer product, as of rotary frequencies and positions
            return None
        self._replaced.add(weight.holder)
        key = origin_of(data), self._settings.mode == "w8a8" and not biases
        if key not in self._held:
            self._held[key] = self._hold(weight, data, w8a8=key[1])
        return self._held[key]

    def _is_wanted(self, weight: _Weight) -> bool:
        """The whole weights decide, so that every rank's part of one is treated alike."""
        sources = origin_of(weight.stored).sources
        names = [weight.holder.name, *(source.name for source in sources if source.name)]
        skipped = {x for x in self._settings.skip if any(fnmatch.fnmatchcase(name, x) for name in names)}
        self.matched |= skipped
        return not skipped and sum(math.prod(source.shape) for source in sources) >= self._settings.min_elements

    def _hold(self, weight: _Weight, data: TensorData, *, w8a8: bool) -> QuantizedWeight[Value]:
        mode, size, stacked = self._settings.mode, self._settings.group_size, len(data.shape) == 3
        four_bits = DataType.DT_INT4 if stacked else DataType.DT_INT32  # GroupedMatmul takes no packed weight
        dtype = four_bits if mode == "int4" else DataType.DT_INT8
        coding = Coding(dtype, size, scale_dtype(data.dtype, w8a8=w8a8, stacked=stacked))
        codes, grouped, padding = coded_data(data, coding, weight.holder.name)
        if grouped.shape[-1] == 1:
            size, scales = 0, derived(lambda x: x.reshape(x.shape[:-1]), grouped)
        else:
            scales = derived(lambda x: x.transpose(_swapped(3)), grouped) if stacked else grouped
        assert scales is not None
        name = f"{weight.holder.name}{_view_suffix(weight, data)}.{'int8' if mode == 'w8a8' and not w8a8 else mode}"
        if self._settings.group_size:
            name += f"_by_{self._settings.group_size}"
        held = self._start(weight.holder, f"{name}.codes", codes), self._start(weight.holder, f"{name}.scales", scales)
        return QuantizedWeight(*held, None, data.dtype, data.shape[-1], size, padding, w8a8)

    def _start(self, like: Node, name: str, data: TensorData) -> Value:
        with self._editor.before(like):
            if like.is_variable:
                return self._editor.variable(name, data, like.attrs.get("index", 0))
            value = self._editor.const(data)
        self._editor.rename(value.node, name)
        return value

    def _weight(self, w: Value, rank: int, flip: bool) -> _Weight | None:
        """`w` as [outputs, inputs], or with `rank` 3 as a stack of those."""
        if (weight := self._traced(w)) is None:
            return None
        weight = weight.then(lambda x: x.reshape(w.type.shape[-rank:]))
        return weight.then(lambda x: x.transpose(_swapped(rank))) if flip else weight

    def _traced(self, value: Value) -> _Weight | None:
        node, y = value.node, value.type
        if y.dtype not in FLOATING or not y.static:
            return None
        if node.is_start:
            data = self._stored(node)
            return _Weight(node, data) if data is not None and (data.dtype, data.shape) == (y.dtype, y.shape) else None
        if node.op_type not in (*_RESHAPES, "Cast", "Transpose", "Permute") or not node.inputs[0]:
            return None
        if (inner := self._traced(node.inputs[0])) is None:
            return None
        if node.op_type in (*_RESHAPES, "Cast"):
            return inner.then(lambda x: x.convert(y.dtype).reshape(y.shape))
        order = node.inputs[1].type.value if node.inputs[1:] and node.inputs[1] else node.attrs.get("order")
        if order is None or len(order) != y.rank:
            return None
        return inner.then(lambda x: x.transpose([int(axis) % y.rank for axis in order]))

    def _stored(self, node: Node) -> TensorData | None:
        if node.is_variable:
            return None if node.name in self._written else _own_data(node) or self._initial.get(node.name)
        if node.is_file_constant and node not in self._files:
            x, read = node.outputs[0].type, functools.partial(constant_array, node.copy(), self._folder)
            self._files[node] = TensorData(x.dtype, x.shape, loader=read)
        return _own_data(node) if node.holds_constant else self._files.get(node)


def _view_suffix(weight: _Weight, data: TensorData) -> str:
    """Tells apart the ways in which products may see one variable, since each way has codes of its own."""
    stored, seen = origin_of(weight.stored), origin_of(data)
    if seen == stored:
        return ""
    if len(stored.shape) > 1 and seen == stored.transpose(_swapped(len(stored.shape))):
        return ".T"
    return f".{layout_digest(seen)[:8]}"


def _routers(ops: Sequence[Op]) -> Iterator[Node]:
    """The products that choose experts. Rounding their weights would send tokens elsewhere, and saves little."""
    products = {op.node for op in ops if isinstance(op, _PRODUCTS)}
    pending = [
        x.node
        for op in ops
        for port, x in zip(op.proto.inputs, op.node.by_input_port(op.node.inputs), strict=False)
        if port.name in ("expert_idx", "expert_ids") and x is not None
    ]
    seen = set()
    while pending:
        if (node := pending.pop()) in products:
            yield node
        elif node not in seen and node.op_type != "Shape":
            seen.add(node)
            pending += [x.node for x in node.inputs if x is not None]
