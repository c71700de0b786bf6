"""The laws of rows that are routed to experts: sorting them and putting them back are a permutation and its inverse."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, TypeAlias

from ge_builder.analysis.proof.atoms import Leaf
from ge_builder.analysis.proof.calls import Operation, shape_of
from ge_builder.analysis.proof.frames import same, total, zeros
from ge_builder.analysis.proof.laws import Laws, number_held
from ge_builder.analysis.proof.lookups import taken
from ge_builder.analysis.proof.routed_calls import Operands, RoutedCalls, rows_of
from ge_builder.analysis.proof.segments import (
    MOST_SEGMENTS,
    Key,
    Reordering,
    Routing,
    Rows,
    Segment,
    Sorted,
    Unfollowed,
    Unsorting,
    combination,
    cut,
    lengths_in,
    place_of,
    running,
    tensor_of,
    total_length,
)
from ge_builder.analysis.proof.tensors import EMPTY, Tensor, count, joined, narrowed, whole
from ge_builder.analysis.proof.terms import Term, Terms, Unsupported, constant
from ge_builder.analysis.proof.values import Held
from ge_builder.ir import DataType, Graph, Node, TensorType
from ge_builder.ir.graph import with_ancestors
from ge_builder.ir.polynomial import Number
from ge_builder.ops.base import Op

Result: TypeAlias = Tensor | Sorted | None
"""None for an output that the laws say nothing of."""
SORTS = {"MoeInitRouting", "MoeInitRoutingV2", "MoeInitRoutingV3", "MoeTokenPermute"}
_VIEWS = {"Reshape", "Unsqueeze", "Squeeze", "ExpandDims", "Identity", "Flatten"}
_TAKE_COUNTS = {"GroupedMatmul", "GroupedMatmulSwigluQuantV2", "FFN"}
_EXACT = {DataType.DT_INT32, DataType.DT_INT64, DataType.DT_FLOAT}
"""The dtypes that count rows without rounding."""
_COUNTS, _ENDS = 1, 0


class Routes:
    def __init__(self, laws: Laws, calls: dict[Hashable, Operation]) -> None:
        self._laws, self._algebra, self._calls = laws, laws.algebra, RoutedCalls(laws, calls)
        self._routings: list[Routing] = []
        self._steering = functools.cache(_steering)

    def results(self, op: Op, operands: Sequence[Held | None], graph: Graph) -> Sequence[Result] | None:
        """The results of a call that sorts rows, takes sorted ones or adds up their counts. None for any other."""
        name = op.proto.name
        if name in SORTS:
            return self._sort(op, operands, graph)
        if name == "Cumsum" and operands[0] and operands[0].type.rank == 1 and _are_counts(operands[0]):
            sums = running(lengths_in(operands[0].tensor))
            return None if op.reverse else [tensor_of(sums[:-1] if op.exclusive else sums[1:])]
        if name == "ReduceSum" and (ids := _counted(op, operands[0])) and op.node in self._steering(graph):
            return [self._histogram(ids, op.node.outputs[0].type.size)]
        if name == "Shape" or not any(x is not None and x.sorted is not None for x in operands):
            return None
        law: Callable[[Op, Operands], Sequence[Result]] = {
            "MoeComputeExpertTokens": self._count,
            "MoeReRouting": self._regroup,
            "GroupedMatmul": self._calls.grouped_product,
            "FFN": self._calls.networks,
            "MoeFinalizeRouting": self._finalize,
            "MoeFinalizeRoutingV2": self._finalize,
            "MoeTokenUnpermute": self._finalize,
        }.get(name, self._other)
        return law(op, operands)

    def _sort(self, op: Op, operands: Operands, graph: Graph) -> Sequence[Result]:
        name, x = op.proto.name, operands[0]
        ids = operands[2 if name == "MoeInitRouting" else 1]
        quantises = getattr(op, "quant_mode", -1) != -1 or (name == "MoeInitRoutingV3" and operands[2] is not None)
        if quantises or any(getattr(op, mode, 0) for mode in ("drop_pad_mode", "row_idx_type", "num_out_tokens")):
            raise Unsupported("it drops, pads or quantises the routed rows")
        experts = max(getattr(op, "expert_num", 0), 0) or _experts_after(op.node, graph)
        active = range(*(getattr(op, "active_expert_range", None) or (0, experts)))
        if ids.sorted is not None:
            rows, back, chosen = self._sort_again(op, rows_of(x), rows_of(ids))
        else:
            routing = self._routing(ids, experts)
            rows, back, chosen = self._sort_tokens(op, x, routing, active, operands)
        keys: dict[int, list[Key]] = {}
        for segment, expert in zip(rows.segments, chosen, strict=True):
            keys.setdefault(expert, []).append(segment.key)
        lengths = [total_length(keys.get(expert, ())) for expert in active]
        if name == "MoeInitRouting":
            numbers = [s._replace(data=_filled(s, e)) for s, e in zip(rows.segments, chosen, strict=True)]
            return rows, back, Rows(tuple(numbers), 1)
        mode = getattr(op, "expert_tokens_num_type", getattr(op, "expert_tokens_count_or_cumsum_flag", 0) - 1)
        counts = tensor_of(lengths) if mode == _COUNTS else tensor_of(running(lengths)[1:]) if mode == _ENDS else None
        return [rows, back, counts, None][: len(op.node.outputs)]

    def _routing(self, ids: Held, experts: int) -> Routing:
        tokens, *k = shape_of(ids.type)
        if experts > MOST_SEGMENTS:
            raise Unsupported(f"it has more than {MOST_SEGMENTS} experts")
        like = (x for x in reversed(self._routings[-64:]) if (x.tokens, x.k, x.experts) == (tokens, count(k), experts))
        if (found := next((x for x in like if same(x.ids, ids.tensor)), None)) is None:
            leaf = Leaf(f"the counts of the routing at {ids.at.label}", (experts,), True)
            atom = self._algebra.atoms.named(("routing", len(self._routings)), 1, leaf)
            self._routings.append(found := Routing(atom, ids.tensor, tokens, count(k), experts))
        return found

    def _sort_tokens(
        self, op: Op, x: Held, routing: Routing, active: range, operands: Operands
    ) -> tuple[Rows, Sorted, list[int]]:
        tokens, k, width = routing.tokens, routing.k, count(shape_of(x.type)[1:])
        if shape_of(op.node.outputs[0].type)[0] != tokens * k:
            raise Unsupported("it may keep only some of the routed rows")
        by_token = op.proto.name != "MoeInitRouting"
        if not by_token and not self._numbers_by_column(operands[1], tokens, k):
            raise Unsupported("its row_idx is not j * rows + i")
        shape = [("t", tokens), ("k", k), ("h", width)]
        copies = self._laws.cellwise([(x.tensor, [shape[0], shape[2]])], shape, lambda x, _: x[0])
        segments = tuple(Segment(routing, expert, copies) for expert in active)
        return Rows(segments, width), Unsorting(routing, active, by_token), list(active)

    def _numbers_by_column(self, row_idx: Held, tokens: Number, k: Number) -> bool:
        return same(row_idx.tensor, whole((tokens, k), self._algebra.counting((0,), [(1,), (tokens,)])))

    @staticmethod
    def _sort_again(op: Op, rows: Rows, ids: Rows) -> tuple[Rows, Sorted, list[int]]:
        """Rows that arrived from several ranks, sorted by ids that are the same throughout each segment."""
        numbers = [number_held(segment.data) for segment in ids.segments]
        if rows.keys != ids.keys or ids.width != 1 or None in numbers or op.proto.name == "MoeInitRouting":
            raise Unsupported("its ids are not those of the rows' experts")
        order = Reordering(rows.keys, tuple(sorted(range(len(numbers)), key=numbers.__getitem__)))  # type: ignore[arg-type]
        return order.applied(rows), order.inverse, [int(numbers[k] or 0) for k in order.order]

    @staticmethod
    def _count(op: Op, operands: Operands) -> Sequence[Result]:
        ids = rows_of(operands[0])
        numbers = [number_held(segment.data) for segment in ids.segments]
        if None in numbers or numbers != sorted(numbers):  # type: ignore[type-var]
            raise Unsupported("its ids are not those of the sorted rows")
        upto = ([key for key, n in zip(ids.keys, numbers, strict=True) if (n or 0) <= e] for e in range(op.num_experts))
        return [tensor_of([total_length(keys) for keys in upto])]

    def _histogram(self, ids: Held, experts: int) -> Tensor:
        if ids.sorted is None:
            atom = self._routing(ids, experts).counts
            return tensor_of([{(atom, expert): 1} for expert in range(experts)])
        rows = rows_of(ids)
        routing = rows.segments[0].routing
        is_all = rows.keys == tuple((routing.counts, expert) for expert in range(experts)) and rows.width == 1
        if not is_all or [number_held(segment.data) for segment in rows.segments] != list(range(experts)):
            raise Unsupported("its ids are not those of the sorted rows")
        return tensor_of([{key: 1} for key in rows.keys])

    @staticmethod
    def _regroup(op: Op, operands: Operands) -> Sequence[Result]:
        rows, (outer, inner), lengths = rows_of(operands[0]), operands[1].type.shape, lengths_in(operands[1].tensor)
        places = [place_of(rows, end) for end in running(lengths)]
        cells = [a * inner + b for b in range(inner) for a in range(outer)]
        order = Reordering(rows.keys[: places[-1]], tuple(k for x in cells for k in range(places[x], places[x + 1])))
        moved = [x and order.applied(_first(rows_of(x), places[-1])) for x in (operands[0], operands[2])]
        totals = [combination(*((1, length) for length in lengths[b::inner])) for b in range(inner)]
        listed = tensor_of(totals if op.expert_token_num_type else running(totals)[1:])
        return *moved, order.inverse if op.idx_type else order, listed

    def _finalize(self, op: Op, operands: Operands) -> Sequence[Result]:
        named = {
            port.name: x for (port, _), x in zip(op.node.input_ports(), operands, strict=True) if x and x.type.size
        }
        if 0 in op.node.outputs[0].type.shape:  # a rank with no share of the tokens
            return [EMPTY]
        back, rows = named.get("expanded_row_idx") or named["sorted_indices"], rows_of(operands[0])
        scales, skips = named.get("scales") or named.get("probs"), [named[x] for x in ("x1", "x2") if x in named]
        if isinstance(back.sorted, Reordering) and not (scales or skips or "bias" in named):
            return [back.sorted.applied(_first(rows, len(back.sorted.keys)))]
        by_token = op.proto.name == "MoeTokenUnpermute" or getattr(op, "drop_pad_mode", 0) > 1
        if not isinstance(back.sorted, Unsorting) or (back.sorted.by_token != by_token and back.sorted.routing.k != 1):
            raise Unsupported("its indices are not those that sorted the rows")
        routing = back.sorted.routing
        t, k, h = ("t", routing.tokens), ("k", routing.k), ("h", rows.width)
        if shape_of(op.node.outputs[0].type) != (routing.tokens, rows.width):
            raise Unsupported("it has other tokens than were routed")
        copies = self._unsorted(rows, back.sorted)
        if "bias" in named:
            ids = named.get("expert_idx") or named["expanded_expert_idx"]
            table = named["bias"].tensor, shape_of(named["bias"].type)[0]
            copies = total([copies, self._picked(ids.tensor, [t, k], table, [h])])
        factors = [(copies, [t, k, h]), *([(scales.tensor, [t, k])] if scales else [])]
        return [total([self._laws.cellwise(factors, [t, h], self._weighted, [k]), *(x.tensor for x in skips)])]

    def _weighted(self, operands: Sequence[Terms], digits: int) -> Terms:
        """The experts' sums stay open, so that ranks can add up theirs."""
        if len(operands) == 1:
            return operands[0]
        copies, scales = operands[0], self._algebra.sealed(operands[1], digits)
        masked = self._laws.lookups.masked(copies, scales)
        return self._algebra.times(copies, scales) if masked is None else masked

    def _unsorted(self, rows: Rows, back: Unsorting) -> Tensor:
        """[tokens, k, width]: each copy's row."""
        routing, size = back.routing, back.routing.tokens * back.routing.k * rows.width
        if rows.keys[: len(back.experts)] != tuple((routing.counts, expert) for expert in back.experts):
            raise Unsupported("its rows are not in the order that they were sorted in")
        own = dict(zip(back.experts, rows.segments, strict=False))
        parts = [(own[e].data if e in own else zeros(size), 1) for e in range(routing.experts)]
        shape = [("t", routing.tokens), ("k", routing.k)]
        rest = zeros(size) if rows.zeros_follow or len(back.experts) < routing.experts else self._unknown(size)
        return self._picked(
            routing.ids, shape, (joined(parts, 1, size), routing.experts), [*shape, ("h", rows.width)], rest
        )

    def _unknown(self, size: Number) -> Tensor:
        atom = self._algebra.atoms.named(("unrouted",), 1, Leaf("rows of no expert", (size,), True), foreign=True)
        return whole([size], (Term(1.0, 0.0, ((atom, 1),), (0,), ((1,),)),))

    def _picked(
        self, ids: Tensor, shape: Any, table: tuple[Tensor, Number], row: Any, rest: Tensor | None = None
    ) -> Tensor:
        """The row of `table` that each id picks. With `rest`, that is what an id past the table picks."""
        (data, experts), size = table, count(n for _, n in row)
        hot, picks, rows = self._laws.lookups.picks(ids, experts, spare=rest is not None)
        if rows is not None:
            data = data if rest is None else joined([(data, experts), (rest, 1)], 1, size)
            data = taken(data, [experts + (rest is not None), size], 0, rows)
        factors = [(hot, [*shape, ("e", picks)]), (data, [("e", picks), *row])]
        result = list(dict([*shape, *row]).items())
        return self._laws.cellwise(factors, result, lambda x, _: self._algebra.times(*x), [("e", picks)])

    def _other(self, op: Op, operands: Operands) -> Sequence[Result]:
        name, first, y = op.proto.name, operands[0], op.node.outputs[0].type
        if any(x is not None and isinstance(x.sorted, Unfollowed) for x in operands):
            return [None] * len(op.node.outputs)
        if name in _VIEWS and first.sorted is not None:
            return [first.sorted]
        if name == "Pad" and first.sorted is not None and _pads_the_end(operands[1].type):
            return [first.sorted]
        if name == "Cast" and not isinstance(first.sorted, Rows):
            return [first.sorted]
        if name == "Sort" and isinstance(first.sorted, Reordering) and not op.descending:
            return [None, first.sorted.inverse]
        if name in ("Gather", "GatherV2") and (name == "Gather" or number_held(operands[2].tensor) == 0):
            if isinstance(index := operands[1].sorted, Reordering):
                return [index.applied(_first(rows_of(first), len(index.keys)))]
            if isinstance(index, Unsorting) and index.by_token and len(index.experts) == index.routing.experts:
                return [self._unsorted(rows_of(first), index)]
        if name == "Slice" and isinstance(first.sorted, Unsorting) and number_held(operands[1].tensor) == 0:
            return [first.sorted if shape_of(y) == (first.sorted.routing.tokens * first.sorted.routing.k,) else None]
        if name == "Slice" and isinstance(first.sorted, Rows) and _are_counts(operands[2]):
            if count(shape_of(y)[1:]) != first.sorted.width:
                raise Unsupported("it cuts routed rows along two axes at once")
            start, length = (lengths_in(narrowed(x.tensor, [first.type.rank], 0, 0, 1))[0] for x in operands[1:])
            return [Rows(cut(first.sorted, [start, combination((1, start), (1, length))])[0], first.sorted.width)]
        return self._calls.on_each_row(op, operands)


def _first(rows: Rows, segments: int) -> Rows:
    return rows if segments == len(rows.segments) else Rows(rows.segments[:segments], rows.width)


def _filled(segment: Segment, number: int) -> Tensor:
    return whole([segment.routing.tokens * segment.routing.k], constant(number, 1))


def _counted(op: Op, x: Held | None) -> Held | None:
    """For a sum of one-hot rows over all but their last axis, the ids whose histogram it is."""
    while x is not None and x.at.op_type == "Cast" and x.type.dtype in _EXACT:
        x = x.operands[0] if x.operands else None
    if x is None or x.at.op_type != "OneHot" or len(x.operands) != 4 or x.type.dtype not in _EXACT:
        return None
    ids, _, on, off = x.operands
    axes = op.node.inputs[1] and op.node.inputs[1].type.ints
    if ids is None or on is None or off is None or not ids.type.rank or not axes or None in axes:
        return None
    is_last = x.at.attrs.get("axis", -1) in (-1, ids.type.rank) and x.type.shape[-1] > 0
    sums_the_others = {axis % x.type.rank for axis in axes} == set(range(ids.type.rank))  # type: ignore[operator]
    if not (is_last and sums_the_others and (number_held(on.tensor), number_held(off.tensor)) == (1, 0)):
        return None
    while ids.sorted is None and ids.type.rank == 1 and ids.at.op_type in _VIEWS and ids.operands and ids.operands[0]:
        ids = ids.operands[0]
    return ids


def _steering(graph: Graph) -> Container[Node]:
    """The nodes that go into a call on routed rows. Other histograms, such as a statistic, keep their formulas."""
    return with_ancestors([node for node in graph.nodes if node.op_type in _TAKE_COUNTS])


def _are_counts(x: Held) -> bool:
    return (
        x.sorted is None
        and x.array is None
        and any(a.key[0] == "routing" for t in x.tensor.terms for a, _ in t.factors)
    )


def _pads_the_end(paddings: TensorType) -> bool:
    amounts = paddings.ints or (None,)
    return all(amount == 0 for k, amount in enumerate(amounts) if k != 1)


def _experts_after(node: Node, graph: Graph) -> int:
    """The number of experts, from a call that counts their rows, or else the next that multiplies by their weights."""
    ids = {node.inputs[2], node.outputs[2]} if node.op_type == "MoeInitRouting" else {node.inputs[1]}
    for other in graph.nodes:
        if other.inputs and other.inputs[0] in ids and other.op_type in _VIEWS:
            ids.add(other.outputs[0])
        is_histogram = other.op_type == "OneHot" and other.inputs[0] in ids and other.attrs.get("axis", -1) == -1
        if is_histogram and (depth := other.outputs[0].type.shape[-1]) > 0:
            return depth
    for later in graph.nodes[graph.nodes.index(node) if node in graph.nodes else 0 :]:
        if later.op_type == "MoeComputeExpertTokens":
            return int(later.attrs["num_experts"])
        weight = later.inputs[1] if later.op_type in ("GroupedMatmul", "FFN") else None
        if weight is not None and weight.type.rank == 3:
            return weight.type.shape[0]
    raise Unsupported("nothing says how many experts there are; give it expert_num")
