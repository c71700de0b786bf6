"""What one call costs once its sizes are fixed. Equal calls, as in equal layers and ranks, are worked out once."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from ge_builder.analysis.estimate.boards import Board
from ge_builder.analysis.estimate.network import Participation
from ge_builder.analysis.state import aliased_slots
from ge_builder.error import GeError, InvalidValueError, UnsupportedError
from ge_builder.exchange.signature import TRANSFERS
from ge_builder.ir import DataType, Node, TensorType, sizes
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.families.collective.base import Collective, Place
from ge_builder.ops.families.collective.merged import Merged
from ge_builder.ops.indexing.factors import Factoring, factoring
from ge_builder.ops.indexing.work import CacheUse, Load, Routed, Work
from ge_builder.ops.inference.attrs import check_attrs
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for

Types = Sequence[TensorType | None]
UNKNOWN_OPERATOR, UNKNOWN_SIZE = "it is not built in", "a size or a dtype is unknown"
_MOST_KEPT_ELEMENTS = 4096


@cache
def bits_of(dtype: DataType) -> int:
    """The width of an element on a board, which packs those below a byte."""
    stated = re.search("[0-9]+", dtype.name)
    return int(stated[0]) if stated else {DataType.DT_FLOAT: 32, DataType.DT_DOUBLE: 64}.get(dtype, 8)


def is_known(x: TensorType | None) -> bool:
    return x is None or (x.typed and x.size >= 0)


def bytes_of(x: TensorType | None) -> int:
    return (x.size * bits_of(x.dtype) + 7) // 8 if x is not None and is_known(x) else 0


@dataclass(slots=True)
class Cost:
    """One call's arithmetic, the bytes that it moves by slot, and its communication."""

    matmul_flops: float = 0
    other_ops: float = 0
    product_seconds: float = 0
    vector_seconds: float = 0
    reads: Sequence[float] = ()
    writes: Sequence[float] = ()
    calls: list[Participation] = field(default_factory=list)
    aliases: Mapping[int, int] = field(default_factory=dict)
    """For each result that needs no memory of its own, the operand's slot."""
    is_view: bool = False
    """Whether the `aliases` are views, and not writes in place."""
    rearranges: bool = False
    """Whether the result holds the first operand's elements in another order."""
    routes: Routed | None = None
    cache: CacheUse | None = None
    cache_slots: Sequence[int] = ()
    left_out: str = ""
    """Why the call is not counted."""


class Costs:
    """The costs of calls on one board. Types are interned, so that their ids make a quick key."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._types: dict[Hashable, TensorType] = {}
        self.results: dict[Hashable, Sequence[TensorType]] = {}
        self.known: dict[Hashable, Cost] = {}

    def interned(self, x: TensorType) -> TensorType:
        """The one object for this type, with a plain -1 for an open size, and with the elements of a small tensor."""
        shape, value, items = sizes.plain(x.shape), x.value, None
        if value is not None and value.size > _MOST_KEPT_ELEMENTS:
            value = None
        if value is None and x.partial is not None:
            items = x.ints
        key = x.dtype, shape, items if value is None else value.tobytes()
        if (found := self._types.get(key)) is None:
            partial = None if items is None else np.fromiter(items, object, len(items)).reshape(shape)
            found = self._types[key] = TensorType(x.dtype, shape, value, partial)
        return found

    def of(self, node: Node, types: Types, results: Sequence[TensorType], load: Load, ranks: int) -> Cost:
        """`ranks` is the size of the call's group."""
        op = op_for(node)
        cost = Cost(aliases=aliased_slots(op))
        if isinstance(op, Collective) and _stated_size(op) not in (0, ranks):
            raise InvalidValueError(
                f"{node.label} has {op.size_attr}={op.stated_size}, but {op.group_of(Place(0, ranks))}; give a graph "
                "for each rank"
            )
        if isinstance(op, Foreign):
            cost.left_out = UNKNOWN_OPERATOR
        elif not all(map(is_known, (*types, *results))):
            cost.left_out = UNKNOWN_SIZE
        elif op.passes_on:
            return Cost(aliases={slot: slot for slot in range(len(results))}, is_view=True)
        elif results and all(y.value is not None or not y.size for y in results) and not op.has_effect:
            return cost  # nothing, or arithmetic on shapes, which the host does
        else:
            try:
                check_attrs(op)
                return self._counted(op, types, results, load, ranks)
            except (GeError, AssertionError):  # a file's shapes may be in a board's own formats, or lack attributes
                cost.left_out = "its operands or attributes are not what its definition takes"
        if isinstance(op, Collective) and (group := group_of(op)):
            try:  # it keeps its place among the other ranks' calls
                cost.calls = [call._replace(size=0, blocks=()) for call in _calls(op, types, results, ranks)]
            except (GeError, AttributeError):
                cost.calls = [Participation("all_reduce", group, 0)]
        return cost

    def _counted(self, op: Op, types: Types, results: Sequence[TensorType], load: Load, ranks: int) -> Cost:
        if op.kernel is None and op.communicate is None and op.expand is None:
            raise UnsupportedError("it has no definition")
        cost, op.results = Cost(aliases=aliased_slots(op)), results
        rule = None if op.work else factoring(op, types, results)
        if rule is not None and rule.rule.reshapes:
            return Cost(aliases={0: 0}, is_view=True)
        work = self._add(cost, op, types, rule, load, ranks)
        cost.routes = work.routes
        cost.reads, cost.writes = _traffic(op, types, results, work.shares, cost.aliases)
        if rule is not None and rule.rule.copies and len(results) == 1 and types and types[0] is not None:
            cost.rearranges = types[0].dtype is results[0].dtype and types[0].size == results[0].size
        if op.cache_use is not None and (use := op.cache_use(*op.operands(types))) is not None:
            slots = [slot for slot, (port, _) in enumerate(op.node.input_ports()) if port.name in use.ports]
            cost.cache, cost.cache_slots = use, [slot for slot in slots if slot < len(types) and types[slot]]
        return cost

    def _add(self, cost: Cost, op: Op, types: Types, rule: Factoring | None, load: Load, ranks: int) -> Work:
        """Add a call's arithmetic and communication to `cost`: by its own word, its index rule, or its parts."""
        work = Work()
        if op.work is not None:
            work = op.work(load, *op.operands(types))
            if work.exchanged is not None:
                cost.calls.append(Participation("all_to_all", op.group, bytes_of(work.exchanged)))
        elif rule is not None and rule.rule.product and len(rule.linear) > 1:
            work = _product(rule, types)
        elif (hook := op.expand or op.decompose) is not None and self._add_parts(cost, op, hook, types, load, ranks):
            return work
        elif isinstance(op, Collective):
            cost.calls += _calls(op, types, op.results, ranks)
        elif rule is None or not (rule.rule.copies or rule.rule.reshapes):
            work = Work(others=_elements(op, types))
        cost.matmul_flops += 2 * work.multiply_adds
        cost.other_ops += work.others
        if work.multiply_adds:
            rate = self._board.product_rate(bits_of(work.dtype))
            cost.product_seconds += 2 * (work.multiply_adds - work.masked) / rate
        cost.vector_seconds += work.others / self._board.vector_rate
        return work

    def _add_parts(self, cost: Cost, op: Op, hook: Callable[..., Any], types: Types, load: Load, ranks: int) -> bool:
        parts = Expansion(op.node)
        if hook(parts, *op.operands([parts.stand_in(x) for x in types])) is None:
            return False
        for node in (node for node in parts.nodes if not node.is_start):
            part, operands = op_for(node), input_types(node)
            part.results = [value.type for value in node.outputs]
            if not all(map(is_known, (*operands, *part.results))):
                raise UnsupportedError(UNKNOWN_SIZE)
            self._add(cost, part, operands, None if part.work else factoring(part, operands, part.results), load, ranks)
        return True


def group_of(op: Op) -> str:
    """The group of a collective; "" for another operator, or if its file left the group out."""
    return str(getattr(op, "group", None) or "") if isinstance(op, Collective) else ""


def _stated_size(op: Collective) -> int:
    try:
        return op.stated_size if group_of(op) else 0
    except AttributeError:  # its file left the attribute out
        return 0


def _product(rule: Factoring, types: Types) -> Work:
    slots = [slot for group in rule.linear for slot in group]
    factors = {factor for slot in slots for axis in rule.operands[slot] or () for piece in axis for factor in piece}
    dtype = max((x.dtype for slot in slots if (x := types[slot]) is not None), key=bits_of)
    return Work(math.prod(rule.sizes[factor] for factor in factors), dtype)


def _elements(op: Op, types: Types) -> int:
    """One operation for each element of the largest tensor that is computed with, and not only moved."""
    ports = (port.name for port, _ in op.node.input_ports())
    used = [x for name, x in zip(ports, types, strict=False) if x is not None and name not in op.moves]
    if op.moves:
        return max((x.size for x in used if x.dtype in FLOATING), default=0)
    return max((x.size for x in (*op.results, *(() if op.reads_part_of else used))), default=0)


def _traffic(
    op: Op, types: Types, results: Sequence[TensorType], shares: Mapping[str, float], aliases: Mapping[int, int]
) -> tuple[list[float], list[float]]:
    """The fewest bytes that a kernel reads of each operand and writes of each result."""
    reads: list[float] = []
    made = max((y.size for y in results), default=0)
    for slot, ((port, _), x) in enumerate(zip(op.node.input_ports(), types, strict=False)):
        if port.name in shares:
            reads.append(bytes_of(x) * shares[port.name])
        elif x is None or slot in aliases.values():
            reads.append(0)
        else:
            reads.append(bytes_of(x) * (min(made / max(x.size, 1), 1) if port.name in op.reads_part_of else 1))
    writes: list[float] = []
    for slot, ((port, _), y) in enumerate(zip(op.node.output_ports(), results, strict=True)):
        if slot in aliases and port.name not in shares:  # what is written in place came from another operand
            writes.append(min(bytes_of(y), max(reads) if len(results) == 1 else 0))
        else:
            writes.append(bytes_of(y) * shares.get(port.name, 1))
    return reads, writes


def _calls(op: Collective, types: Types, results: Sequence[TensorType], ranks: int) -> list[Participation]:
    if isinstance(op, Merged):
        width = len(types) // len(results)
        own = [_calls(x, types[k * width : (k + 1) * width], [results[k]], ranks)[0] for k, x in enumerate(op.members)]
        return [Participation(own[0].method, own[0].group, sum(call.size for call in own))]
    operands, method, group = op.operands(types), op.method, op.group
    payloads = op.payloads(*operands)
    size = sum(map(bytes_of, payloads))
    if method in TRANSFERS:
        return [Participation(method, group, size, op.dest_rank if method == "send" else op.src_rank, op.sr_tag)]
    if "gather" in method and results:
        return [Participation(method, group, bytes_of(results[0]))]
    counts = None
    if method in ("all_to_all_v", "all_to_all_vc") and is_known(payloads[0]):
        options = op.options(*operands)
        matrix = options.get("count_matrix")
        counts = options.get("send_counts") if matrix is None else matrix[op.rank]
    return [Participation(method, group, size, blocks=tuple(n * bits_of(payloads[0].dtype) / 8 for n in counts or ()))]
