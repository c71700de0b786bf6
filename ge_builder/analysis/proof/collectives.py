"""What collectives do to formulas: they join, cut and add up what the ranks hold."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ge_builder.analysis.proof.algebra import SUM, Depth
from ge_builder.analysis.proof.atoms import UNSPECIFIED, Leaf, unfolded
from ge_builder.analysis.proof.calls import shape_of
from ge_builder.analysis.proof.frames import mapped, same, total, zeros
from ge_builder.analysis.proof.laws import Laws, is_sum
from ge_builder.analysis.proof.routed_collectives import exchanged, reduced
from ge_builder.analysis.proof.segments import Rows
from ge_builder.analysis.proof.tensors import Tensor, count, divided, joined, narrowed, whole
from ge_builder.analysis.proof.terms import Term, Terms, Unsupported, product, simplified
from ge_builder.analysis.proof.values import Held
from ge_builder.ir import Node, TensorType
from ge_builder.ir.polynomial import Number, Undecidable, exact_quotient
from ge_builder.ir.sizes import number_of
from ge_builder.ops.families.collective.base import Collective

_REDUCING = {"all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v"}


class Side(NamedTuple):
    """One rank's call."""

    rank: int
    op: Collective
    operands: Sequence[Any]
    at: Node

    def numbers(self, port: str) -> list[Number] | None:
        """The counts or displacements of an input; None if it is absent or empty."""
        ports = [own.name for own, _ in self.op.node.input_ports()]
        given = self.op.node.inputs[ports.index(port)]
        if given is None:
            return None
        if (elements := given.type.elements) is None or None in elements:
            raise Unsupported(f"its {port} depend on the data")
        return [number_of(x) for x in elements] or None  # type: ignore[arg-type]

    def spans(self, side: str) -> list[tuple[Number, Number]]:
        """For each rank, the start and the length of its block."""
        lengths = self.numbers(f"{side}_counts") or []
        starts = self.numbers(f"{side}_displacements") or itertools.accumulate(lengths, initial=0)
        return list(zip(starts, lengths, strict=False))


class Collectives:
    def __init__(self, laws: Laws) -> None:
        self._laws = laws

    def complete(self, sides: Sequence[Side]) -> list[list[Held]]:
        """Each rank's results."""
        first, op = sides[0], sides[0].op
        if any(x is not None and x.sorted is not None for side in sides for x in side.operands):
            return self._of_routed_rows(sides)
        if op.method == "send":
            return [[], [self._result(sides[1], sides, first.operands[0].tensor, first.operands[:1])]]
        if op.method == "barrier":
            return [list(side.operands[: len(side.op.node.outputs)]) for side in sides]
        if op.method == "broadcast":
            given = sides[op.root_rank].operands
            return [[self._result(side, sides, x.tensor, [x], k) for k, x in enumerate(given)] for side in sides]
        data = [side.operands[0] for side in sides]
        if op.method in _REDUCING:
            _require_equal([count(shape_of(x.type)) for x in data])
            return self._reduced(sides, data)
        if op.method in ("all_gather", "gather"):
            _require_equal(sizes := [count(shape_of(x.type)) for x in data])
            full = joined([(x.tensor, 1) for x in data], 1, sizes[0])
            return [[self._result(side, sides, self._on_root(side, k, full), data)] for k, side in enumerate(sides)]
        done: dict[object, Tensor] = {}
        results = []
        for k, side in enumerate(sides):
            blocks = self._blocks(sides, k)
            if blocks not in done:
                done[blocks] = _placed(blocks, data, count(shape_of(side.op.node.outputs[0].type)))
            results.append([self._result(side, sides, done[blocks], data)])
        return results

    def _of_routed_rows(self, sides: Sequence[Side]) -> list[list[Held]]:
        op, sent = sides[0].op, [side.operands[0].sorted for side in sides if side.operands]
        if not all(isinstance(rows, Rows) for rows in sent):
            raise Unsupported("it sends indices that depend on the routing")
        if op.method == "all_reduce":
            combine = total if op.reduction == "sum" else functools.partial(self._laws.reduce, op.reduction)
            results = [reduced(sent, combine)] * len(sides)
        elif op.method in ("all_to_all_v", "all_to_all_vc"):
            results = [exchanged(sent, [side.operands[1:] for side in sides], k) for k in range(len(sides))]
        else:
            raise Unsupported("it is no all-reduce or all-to-all, and takes rows that are sorted by expert")
        pairs = zip(sides, results, strict=True)
        return [[Held.routed(x.rank, x.at, x.op.node.outputs[0].type, rows, x.operands)] for x, rows in pairs]

    def _blocks(self, sides: Sequence[Side], k: int) -> tuple[tuple[Number, Number, Number], ...]:
        """For each sender: where its block for rank `k` starts, its length and where it lands, all in elements."""
        own, method = sides[k], sides[k].op.method
        if method == "all_gather_v":
            row = count(shape_of(own.operands[0].type)[1:])
            _require_equal([count(shape_of(side.operands[0].type)[1:]) for side in sides])
            for side, (_, rows) in zip(sides, own.spans("recv"), strict=True):
                _require_equal([rows, *(side.numbers("send_count") or ())])
            return tuple((0, rows * row, start * row) for start, rows in own.spans("recv"))
        if method == "all_to_all":
            _require_equal(sizes := [count(shape_of(side.operands[0].type)) for side in sides])
            if (length := divided(sizes[0], len(sides))) is None:
                raise Undecidable(exact_quotient(sizes[0], len(sides)) or sizes[0], 0)
            return tuple((k * length, length, sender * length) for sender in range(len(sides)))
        if method == "all_to_all_v":
            sent = [side.spans("send")[k] for side in sides]
            for (_, length), (_, expected) in zip(sent, own.spans("recv"), strict=True):
                _require_equal([length, expected])
            return tuple((*span, start) for span, (start, _) in zip(sent, own.spans("recv"), strict=True))
        if method == "all_to_all_vc":
            matrix, size = own.numbers("send_count_matrix") or [], len(sides)
            table = [matrix[sender * size : (sender + 1) * size] for sender in range(size)]
            return tuple((sum(y[:k]), y[k], sum(x[k] for x in table[:j])) for j, y in enumerate(table))
        raise Unsupported(f"the proof has no rule for {own.op.proto.name}")

    def _reduced(self, sides: Sequence[Side], data: Sequence[Held]) -> list[list[Held]]:
        op = sides[0].op
        if op.reduction == "sum":
            full, parts = self._sum(data, sides)
            full = self._laws.lookups.completed(full)
        else:
            full, parts = self._laws.reduce(op.reduction, [x.tensor for x in data]), list(data)
        results = []
        for k, side in enumerate(sides):
            held = self._result(side, sides, self._on_root(side, k, full), parts)
            held.group = op.reduction, op.group, len(sides)
            if op.method.startswith("reduce_scatter"):
                y = side.op.node.outputs[0].type
                shape, rows = shape_of(data[k].type), shape_of(y)[0]
                start, rows = side.spans("send")[k] if op.method.endswith("_v") else (k * rows, rows)
                _require_equal([rows, shape_of(y)[0]])
                held.type = data[k].type
                held = self._result(side, sides, narrowed(full, shape, 0, start, rows), [held])
            results.append([held])
        return results

    def _sum(self, data: Sequence[Held], sides: Sequence[Side]) -> tuple[Tensor, list[Held]]:
        """The sum and its addends. Ranks that each apply one linear operator to a partial sum apply it to the sum."""
        plain = total([x.tensor for x in data])
        if not plain.foreign:
            return plain, list(data)
        if self._laws.algebra.depth is Depth.MULTIPLIED_OUT and not (opened := mapped(plain, _opened)).foreign:
            return opened, list(data)
        addends: list[Held] = []
        alike: dict[object, list[Held]] = {}
        pending = list(reversed(data))
        while pending:
            x = pending.pop()
            if not x.tensor.foreign or _is_unspecified(x.tensor):
                addends.append(x)
            elif x.sums_ranks or (x.call and is_sum(x.call)) or [y.tensor for y in x.sources] == [x.tensor]:
                pending += reversed(x.sources)
            elif x.call is not None and x.call.found is not None and x.call.found.linear:
                alike.setdefault((x.call, x.slot), []).append(x)
            else:
                addends.append(x)
        for peers in alike.values():
            found = peers[0].call.found  # type: ignore[union-attr]
            options = [[*slots, *found.added] for slots in found.linear]  # type: ignore[union-attr]
            slots, sets = min(((x, _agreeing(peers, x)) for x in options), key=lambda option: len(option[1]))
            addends += [equal[0] if len(equal) == 1 else self._applied_once(equal, slots, sides) for equal in sets]
        return total([x.tensor for x in addends]), addends

    def _applied_once(self, peers: Sequence[Held], slots: Sequence[int], sides: Sequence[Side]) -> Held:
        first, operands = peers[0], list(peers[0].operands)
        assert first.call is not None
        for slot in slots:
            tensor, parts = self._sum([peer.operands[slot] for peer in peers], sides)  # type: ignore[misc]
            operands[slot] = added = Held(first.rank, sides[0].at, parts[0].type, tensor, parts)
            added.group = "sum", sides[0].op.group, len(sides)
        result = self._laws.apply_to(first.call, operands, first.slot)
        return Held(first.rank, first.at, first.type, result, operands, first.call, first.slot)

    def _on_root(self, side: Side, position: int, tensor: Tensor) -> Tensor:
        """What a rooted collective gives the other ranks is unspecified on a board, so no formula equals it."""
        if side.op.method not in ("reduce", "gather") or position == side.op.root_rank:
            return tensor
        leaf = Leaf(f"what {side.at.label} leaves unspecified", (size := count(tensor.digits),), True)
        atom = self._laws.algebra.atoms.named((UNSPECIFIED, side.rank, side.at), 1, leaf, foreign=True)
        return whole([size], (Term(1.0, 0.0, ((atom, 1),), (0,), ((1,),)),))

    @staticmethod
    def _result(side: Side, sides: Sequence[Side], tensor: Tensor, parts: Sequence[Held], slot: int = 0) -> Held:
        y: TensorType = side.op.node.outputs[slot].type
        held = Held(side.rank, side.at, y, tensor, parts, slot=slot)
        held.group = "", side.op.group, len(sides)
        return held


def _opened(terms: Terms) -> Terms:
    """With each factor that stands for a rank's own sum multiplied out, so that the ranks' sums join."""
    found: list[Term] = []
    for term in terms:
        own = [k for k, (atom, power) in enumerate(term.factors) if atom.foreign and (atom.key, power) == (SUM, 1)]
        if len(own) != 1 or term.sums or term.factors[own[0]][0].hull is None:
            found.append(term)
        else:
            rest = term.with_factors([k for k in range(len(term.factors)) if k not in own])
            found += [product(rest, x) for x in unfolded(term.with_factors(own))[0]]
    return simplified(found)


def _is_unspecified(tensor: Tensor) -> bool:
    return any(atom.key[0] == UNSPECIFIED for term in itertools.islice(tensor.terms, 1) for atom, _ in term.factors)


def _require_equal(sizes: Sequence[Number]) -> None:
    for size in sizes:
        if size != sizes[0]:
            raise Undecidable(size, sizes[0])


def _agreeing(peers: Sequence[Held], slots: Sequence[int]) -> list[list[Held]]:
    """The peers in sets whose operands are equal, but for those of `slots`."""

    def agree(a: Held | None, b: Held | None) -> bool:
        if a is None or b is None or a.array is not None or b.array is not None:
            return a is b or (a.array is not None and b.array is not None and a.array.tobytes() == b.array.tobytes())  # type: ignore[union-attr]
        return same(a.tensor, b.tensor)

    sets: list[list[Held]] = []
    for peer in peers:
        pairs = ((own, [k for k in range(len(peer.operands)) if k not in slots]) for own in sets)
        own = next((own for own, kept in pairs if all(agree(own[0].operands[k], peer.operands[k]) for k in kept)), None)
        sets.append([peer]) if own is None else own.append(peer)
    return sets


def _placed(blocks: Sequence[tuple[Number, Number, Number]], data: Sequence[Held], size: Number) -> Tensor:
    parts: list[tuple[Tensor, Number]] = []
    end: Number = 0
    for (start, length, at), x in sorted(
        (x for x in zip(blocks, data, strict=True) if x[0][1] != 0), key=lambda x: x[0][2]
    ):
        if at < end:
            raise Unsupported("its blocks overlap")
        parts += [
            (zeros(at - end), at - end),
            (narrowed(x.tensor, [count(shape_of(x.type))], 0, start, length), length),
        ]
        end = at + length
    if size < end:
        raise Undecidable(size, end)
    return joined([*parts, (zeros(size - end), size - end)], 1, 1)
