"""What operators do to formulas.

Arithmetic has laws of its own here. Everything else follows from its index rule: an operator that copies moves blocks,
a product is multiplied and summed, and any other is a function of its operands (`functions`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ge_builder.analysis.proof.algebra import MAX, MIN, Algebra, Depth, common_lookup
from ge_builder.analysis.proof.calls import Mismatch, Operation, flat, shape_of
from ge_builder.analysis.proof.frames import Frame, Operand, Shape, zeros
from ge_builder.analysis.proof.functions import as_function
from ge_builder.analysis.proof.lookups import Lookups, is_gathered, is_lookup, taken
from ge_builder.analysis.proof.tensors import EMPTY, Tensor, count, joined, narrowed, regrouped, whole
from ge_builder.analysis.proof.terms import Terms, constant, number_in
from ge_builder.analysis.proof.values import Held
from ge_builder.ir import Array, DataType
from ge_builder.ir.dtypes import FLOATING, INTEGRAL, to_numpy
from ge_builder.ir.polynomial import Number, is_whole
from ge_builder.ops.indexing.factors import Role

Operands: TypeAlias = Sequence[Any]
"""A `Tensor` for each slot that the call reads, and None for the others."""
Cellwise: TypeAlias = Callable[[Sequence[Terms], int], Terms]
FLOAT32_ERROR = 2.0**-24
ALWAYS_DECOMPOSED = {"Adds", "BiasAdd", "Gather", "IdentityN", "MaskedFill", "ReduceMean", "Select", "Square"}
_SIGNS = {"Add": (1, 1), "AssignAdd": (1, 1), "Sub": (1, -1), "Neg": (-1,)}
_POWERS = {"Reciprocal": -1.0, "Sqrt": 0.5, "Rsqrt": -0.5}
_GATHERS = {"GatherV2", "GatherElements"}
_EXTREMES = {Role.MAX: MAX, Role.MIN: MIN, "Maximum": MAX, "Minimum": MIN}
_ARITHMETIC = {
    *_SIGNS,
    *_POWERS,
    "Mul",
    "Muls",
    "Div",
    "RealDiv",
    "Pow",
    "Maximum",
    "Minimum",
    "SelectV2",
    "Cast",
    "Pack",
    "Unpack",
}
_TAKES_EVERY_ID = {DataType.DT_INT32, DataType.DT_INT64}


def is_sum(call: Operation) -> bool:
    """Whether the result is the sum of operands of its own shape."""
    return set(_SIGNS.get(call.name, ())) == {1} and _is_arithmetic(call) and _same_shapes(call)


def _is_arithmetic(call: Operation) -> bool:
    return call.found is not None and call.results[0].dtype is not DataType.DT_BOOL


def _same_shapes(call: Operation) -> bool:
    return all(x is not None and shape_of(x) == shape_of(call.results[0]) for x in call.types)


def keeps_numbers(source: DataType, target: DataType) -> bool:
    """Whether a Cast changes no number but by rounding. The index dtypes count as one."""
    if target in FLOATING:
        return source in FLOATING | INTEGRAL | {DataType.DT_BOOL}
    if target not in INTEGRAL or source not in INTEGRAL | {DataType.DT_BOOL}:
        return source is target
    return target in _TAKES_EVERY_ID or bool(np.can_cast(to_numpy(source), to_numpy(target)))


class Laws:
    def __init__(self, algebra: Algebra) -> None:
        self.algebra, self.lookups = algebra, Lookups(algebra)

    def read(self, call: Operation, operands: Sequence[Held | None]) -> tuple[list[Tensor | None], Array | None]:
        """The formulas of the operands that are no mere settings, and a gather's indices if they are constants."""
        unread = _settings(call)
        if (
            call.name in _GATHERS
            and call.found
            and call.found.indexed
            and operands[1]
            and operands[1].array is not None
        ) and not dict(call.shape(0)).keys() & dict(call.shape(1)).keys():
            return [operands[0].tensor, None, None], operands[1].array  # type: ignore[union-attr]
        return [None if x is None or slot in unread else x.tensor for slot, x in enumerate(operands)], None

    def apply_to(self, call: Operation, operands: Sequence[Held | None], slot: int) -> Tensor:
        tensors, indices = self.read(call, operands)
        return self.apply(call, tensors, slot, indices)

    def apply(self, call: Operation, operands: Operands, slot: int, indices: Array | None = None) -> Tensor:
        """The result of an output slot. `indices` are a gather's, if they are constants."""
        y, found, name = call.results[slot], call.found, call.name
        if 0 in y.shape:
            return EMPTY
        if name == "Cast" and keeps_numbers(call.types[0].dtype, y.dtype):  # type: ignore[union-attr]
            return operands[0]  # type: ignore[no-any-return]
        if name in ("ZerosLike", "OnesLike"):
            return whole([count(shape_of(y))], constant(float(name == "OnesLike"), 1))
        if name == "Fill":
            return self.cellwise([(operands[1], [])], [("all", count(shape_of(y)))], lambda x, _: x[0])
        if name == "Range" and (delta := number_held(operands[2])) is not None:
            steps = whole(shape_of(y), self.algebra.counting((0,), [(1,)]))
            shape = [("all", shape_of(y)[0])]
            return self.cellwise([(operands[0], []), (steps, shape)], shape, self._linear((1, delta)))
        if name == "Pack" and y.rank == 1:  # scalars have no axis for an index rule to name
            return joined([(x, 1) for x in operands], 1, 1)
        if name in ("Unpack", "StridedSlice") and not y.rank and (at := _picked_element(call, slot)) is not None:
            return narrowed(operands[0], [count(operands[0].digits)], 0, at, 1)
        if name == "OneHot":
            return self._one_hot(call, operands)
        if found is None:
            return as_function(self.algebra, call, operands, slot)
        if found.rule.reshapes:
            if (given := count(operands[0].digits)) != count(shape_of(y)) and isinstance(count(shape_of(y)), int):
                raise Mismatch(given, count(shape_of(y)))  # a fixed shape leaves one value to a size that varies
            regrouped(operands[0], [count(shape_of(y))])  # raises unless the sizes are known to be equal
            return operands[0]  # type: ignore[no-any-return]
        if name in _GATHERS and found.indexed:
            return self._gather(call, operands, indices)
        if found.rule.copies and found.linear and name != "Cast":
            return self._copy(call, operands, slot)
        if found.rule.product:
            return self._product(call, operands)
        if (kinds := set(call.reduced().values())) and kinds <= {Role.MAX, Role.MIN} and name.startswith("Reduce"):
            return self._reduce_to_extreme(call, operands[0], _EXTREMES[kinds.pop()])
        return self._arithmetic(call, operands) or as_function(self.algebra, call, operands, slot)

    def cellwise(self, operands: Sequence[Operand], shape: Shape, function: Cellwise, summed: Shape = ()) -> Tensor:
        """`function` of the operands' terms, as a tensor of `shape`, summed over the factors of `summed`."""
        if any(tensor is EMPTY for tensor, _ in operands):
            return zeros(count(size for _, size in shape))
        frame = Frame(operands, [*shape, *summed])
        return frame.gathered(self.algebra.computed(frame.cells(), function), shape, [name for name, _ in summed])

    def _each(self, call: Operation, operands: Operands, function: Cellwise) -> Tensor:
        call.require_equal_sizes()
        shaped = [(tensor, call.shape(slot)) for slot, tensor in enumerate(operands)]
        return self.cellwise(shaped, flat(call.outputs[0]), function)

    def _linear(self, weights: Sequence[float], error: float = 0.0) -> Cellwise:
        def function(operands: Sequence[Terms], _: int) -> Terms:
            pairs = zip(operands, weights, strict=True)
            return self.algebra.add([x if by == 1 else x.scaled(by, error) for terms, by in pairs if by for x in terms])

        return function

    def _as_factor(self, tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
        """An operand of a product. Sealing it once, here, saves doing so in each block of each use."""
        if self.algebra.depth is Depth.MULTIPLIED_OUT or all(not x.factors for y in others for x in y.terms):
            return tensor
        if any(is_gathered(a) and is_lookup(b) for other in others for a, b in ((tensor, other), (other, tensor))):
            return tensor
        if is_gathered(tensor) and all(map(is_gathered, others)) and others:
            return tensor
        return self.algebra.seal(tensor)

    def _multiply(self, operands: Sequence[Terms], digits: int) -> Terms:
        a, *others = map(self._in_lowest_terms, operands)
        for b in others:
            masked = self.lookups.masked(a, b)
            masked = self.lookups.masked(b, a) if masked is None else masked
            a = self.algebra.multiply(a, b, digits) if masked is None else masked
        return a

    def _reciprocal(self, terms: Terms, digits: int) -> Terms:
        return self.algebra.power(self._in_lowest_terms(terms), -1, digits)

    def _in_lowest_terms(self, terms: Terms) -> Terms:
        """A size such as 4 * tokens as 4 times the size tokens, so that a rank's count and the whole one compare."""
        if len(terms) != 1 or terms[0].factors != ((self.algebra.count, 1),) or terms[0].sums:
            return terms
        (size,), (term,) = terms[0].offset, terms
        if isinstance(size, int) or any(map(any, term.steps)) or not is_whole(size):
            return terms
        common = math.gcd(*map(int, size.terms.values()))
        return (term.scaled(common)._replace(offset=(size // common,)),)

    def _multiply_floats(self, operands: Sequence[Terms], digits: int) -> Terms:
        """A select drops what is not finite, but a product with 0, or with a mask that may be 0, makes NaN of it."""
        algebra = self.algebra
        atoms = (atom for terms in operands for term in terms for atom, _ in term.factors)
        if not all(operands) and any(atom is algebra.infinity or atom is algebra.nan for atom in atoms):
            return algebra.literal(math.nan, digits)
        for a, b in (operands, operands[::-1]):
            if [term.factors for term in a] == [((algebra.infinity, 1),)] and number_in(b) is None:
                return algebra.function(("Mul",), [a, b], digits)
        return self._multiply(operands, digits)

    def _arithmetic(self, call: Operation, operands: Operands) -> Tensor | None:
        algebra, name, op = self.algebra, call.name, call.op
        floats = call.results[0].dtype in FLOATING
        if name == "SelectV2":
            return self._select(call, operands)
        if not _is_arithmetic(call):
            return None
        if name in _SIGNS and call.results[0].dtype in _TAKES_EVERY_ID:
            add = self._linear(_SIGNS[name])
            return self._each(call, operands, lambda x, digits: algebra.as_integers(add(x, digits), digits))
        if name in _SIGNS:
            return self._each(call, [algebra.folded(x) for x in operands], self._linear(_SIGNS[name]))
        if name == "Muls" and math.isfinite(op.value) and (floats or float(op.value).is_integer()):
            return self._each(call, operands, self._linear([op.value], FLOAT32_ERROR * floats))
        if name == "Mul":
            a, b = operands
            return self._each(call, [self._as_factor(a, [b]), self._as_factor(b, [a])], self._multiply_floats)
        if name in _EXTREMES and not all(map(is_lookup, operands)):
            return self._each(call, operands, functools.partial(self._extreme_of, _EXTREMES[name]))
        if not floats:
            return None
        if name in ("Div", "RealDiv"):
            a, b = operands
            return self._each(
                call, [self._as_factor(a, [b]), b], lambda x, n: self._multiply([x[0], self._reciprocal(x[1], n)], n)
            )
        exponent = number_held(operands[1]) if name == "Pow" else _POWERS.get(name)
        if exponent:
            return self._each(call, operands, lambda x, digits: algebra.power(x[0], exponent, digits))
        if name == "Exp" and (op.base, op.scale, op.shift) == (-1, 1, 0):
            return self._each(call, operands, lambda x, digits: algebra.exp(x[0], digits))
        if name == "Log" and (op.base, op.scale, op.shift) == (-1, 1, 0) and algebra.depth is Depth.MULTIPLIED_OUT:
            return self._each(call, operands, lambda x, digits: algebra.log(x[0], digits))
        return None

    def reduce(self, reduction: str, tensors: Sequence[Tensor]) -> Tensor:
        """The "max", "min" or "prod" of tensors of one shape."""
        shape = [("all", count(tensors[0].digits))]
        extreme = functools.partial(self._extreme_of, MAX if reduction == "max" else MIN)
        return self.cellwise([(x, shape) for x in tensors], shape, self._multiply if reduction == "prod" else extreme)

    def _extreme_of(self, kind: Any, operands: Sequence[Terms], digits: int) -> Terms:
        members = [member for terms in operands for member in self.algebra.member(kind, terms, digits)]
        return self.algebra.extreme(kind, tuple(members), digits)

    def _select(self, call: Operation, operands: Operands) -> Tensor | None:
        """Where it helps, as condition * a + (1 - condition) * b."""
        condition, *branches = operands
        fixed = all(not term.factors for term in condition.terms)
        of_ids = is_lookup(condition) and (any(map(is_gathered, branches)) or all(map(is_lookup, branches)))
        if call.types[0].dtype is not DataType.DT_BOOL:  # type: ignore[union-attr]
            return None
        if not (fixed or of_ids or self.algebra.depth is Depth.MULTIPLIED_OUT):
            return None

        # Ids stay one atom, so that what a rank does to them can be computed for each row of the table.
        gives_ids = call.results[0].dtype in _TAKES_EVERY_ID and self.algebra.depth is not Depth.MULTIPLIED_OUT

        def function(x: Sequence[Terms], digits: int) -> Terms:
            otherwise = self._linear((1, -1))([constant(1.0, digits), x[0]], digits)
            y = self.algebra.add([*self._multiply([x[1], x[0]], digits), *self._multiply([x[2], otherwise], digits)])
            return self.algebra.sealed(y, digits) if gives_ids and common_lookup([y]) else y

        return self._each(call, operands, function)

    def _copy(self, call: Operation, operands: Operands, slot: int) -> Tensor:
        call.require_equal_sizes()

        def box(shape: Shape, _: object) -> Tensor:
            names = {name for name, _ in shape}
            for k, tensor in enumerate(operands):
                for part in call.pieces(k, tensor, lambda own: names.issuperset(dict(own))) if tensor else ():
                    if [x for x in part[1] if x[1] != 1] == [x for x in shape if x[1] != 1]:
                        return part[0]
                    return self.cellwise([part], shape, lambda x, _: x[0])
            return zeros(count(size for _, size in shape))

        return call.assembled(slot, box)

    def _product(self, call: Operation, operands: Operands) -> Tensor:
        call.require_equal_sizes()
        assert call.found is not None
        slots = [slot for (slot,) in call.found.linear]
        factors = [(operands[k], call.shape(k)) for k in slots]
        shape = flat(call.outputs[0])
        summed = {name: size for _, own in factors for name, size in own if name not in dict(shape)}
        result = self.summed_product(factors, shape, list(summed.items()))
        added = [(operands[slot], call.shape(slot)) for slot in call.found.added]
        return (
            self.cellwise([(result, shape), *added], shape, self._linear([1] * (1 + len(added)))) if added else result
        )

    def summed_product(self, factors: Sequence[Operand], shape: Shape, summed: Shape) -> Tensor:
        tensors = [x for x, _ in factors]
        sealed = [(self._as_factor(x, tensors[:k] + tensors[k + 1 :]), own) for k, (x, own) in enumerate(factors)]
        return self.lookups.completed(self.cellwise(sealed, shape, self._multiply, summed))

    def _reduce_to_extreme(self, call: Operation, x: Tensor, kind: Any) -> Tensor:
        shape, own = flat(call.outputs[0]), call.shape(0)
        if x is EMPTY:
            return whole([count(size for _, size in shape)], self.algebra.extreme(kind, (), 1))
        frame = Frame([(x, own)], own)
        members = self.algebra.computed(frame.cells(), lambda x, digits: self.algebra.member(kind, x[0], digits))
        return frame.gathered(members, shape, list(call.reduced()), functools.partial(self.algebra.extreme, kind))

    def _gather(self, call: Operation, operands: Operands, known: Array | None) -> Tensor:
        call.require_equal_sizes()
        assert call.found is not None
        ((factor, slot),) = call.found.indexed.items()
        x, own, picks, shape = operands[0], call.shape(0), call.shape(slot), flat(call.outputs[0])
        axis, sizes = [name for name, _ in own].index(factor), [size for _, size in own]
        if known is not None:
            return taken(x, sizes, axis, known.ravel().astype(np.int64))
        first = self._first_of_a_range(operands[slot])
        if first is not None and not dict(picks).keys() & dict(own).keys():
            return narrowed(x, sizes, axis, first, count(size for _, size in picks))
        self.lookups.require_in_range(operands[slot], sizes[axis])
        if (
            len(own) == 1
            and (first := self._first_of_a_range(x)) is not None
            and sizes[0] == self.lookups.bound(operands[slot])
        ):
            shift = whole((), self.algebra.counting((first,), ()))  # a table that only renumbers
            return self.cellwise([(operands[slot], picks), (shift, [])], shape, self._linear((1, 1)))
        hot, size, rows = self.lookups.picks(operands[slot], sizes[axis])
        # From its own row of logits, a token picks its maximum and its log-sum-exp unchanged, if those stay terms.
        stays_a_sum = Depth.SPELT_OUT if dict(picks).keys() & dict(own).keys() else Depth.MULTIPLIED_OUT
        x = x if self.algebra.depth >= stays_a_sum else self.algebra.seal(x)
        x = x if rows is None else taken(x, sizes, axis, rows)
        factors = [(hot, [*picks, (factor, size)]), (x, [(name, size if name == factor else n) for name, n in own])]
        picked = self.cellwise(factors, shape, lambda x, _: self.algebra.times(*x), [(factor, size)])
        return self.lookups.completed(picked) if rows is None else picked  # a rank's own rows are yet to be masked

    def _one_hot(self, call: Operation, operands: Operands) -> Tensor:
        shape = [(f"a{axis}", size) for axis, size in enumerate(shape_of(call.results[0]))]
        indices = list(shape)
        depth = indices.pop(call.op.axis)
        hot = self.lookups.one_hot(operands[0], depth[1])

        def function(x: Sequence[Terms], digits: int) -> Terms:
            return self.algebra.add([*self._multiply([x[0], self._linear((1, -1))(x[1:], digits)], digits), *x[2]])

        return self.cellwise([(hot, [*indices, depth]), (operands[2], []), (operands[3], [])], shape, function)

    def _first_of_a_range(self, indices: Tensor) -> Number | None:
        terms = list(indices.terms)
        if len(indices.blocks) == len(terms) == 1 and terms[0][:3] == (1, 0, ((self.algebra.count, 1),)):
            return terms[0].offset[0] if terms[0].steps == ((1,),) else None
        return None


@functools.lru_cache(maxsize=1024)
def _settings(call: Operation) -> frozenset[int]:
    found = call.found
    if found is not None and (found.rule.copies or found.rule.reshapes) and found.linear:
        return frozenset(range(len(call.types))) - {slot for slots in found.linear for slot in slots}
    if call.name in ("Range", "Fill", "ZerosLike", "OnesLike"):
        return frozenset([0] * (call.name != "Range"))
    if call.name in _GATHERS and found and found.indexed:
        return call.settings[1] - {0, 1}
    if call.name == "OneHot":
        return frozenset([1])
    if call.name == "StridedSlice":
        return call.settings[1] - {0}
    return call.settings[1] if call.name not in _ARITHMETIC else frozenset()


def _picked_element(call: Operation, slot: int) -> Number | None:
    """The place of the one element that an Unpack or a slice of a vector gives."""
    x, *bounds = call.types
    if x is None or x.rank != 1 or any(bound is None or bound.size != 1 for bound in bounds):
        return None
    if not bounds:
        return slot
    index = None if bounds[0] is None or bounds[0].value is None else int(bounds[0].value.item())
    return index if index is None or index >= 0 else shape_of(x)[0] + index


def number_held(tensor: Tensor | None) -> float | None:
    """The number that all elements are, if they are one."""
    numbers = {number_in(block.terms) for block in tensor.blocks} if tensor else set()
    return numbers.pop() if len(numbers) == 1 else None
