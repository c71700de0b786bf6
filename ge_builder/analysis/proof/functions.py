"""An operator with no law of its own: each element is an atom, of the parts of the operands that it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder.analysis.proof.algebra import Algebra, Depth, common_lookup
from ge_builder.analysis.proof.calls import Operation, kind_of, shape_of
from ge_builder.analysis.proof.frames import Frame, Operand, Shape, total, zeros
from ge_builder.analysis.proof.lookups import is_lookup
from ge_builder.analysis.proof.tensors import EMPTY, Tensor, count
from ge_builder.analysis.proof.terms import Term, Terms
from ge_builder.ir import Array, TensorType
from ge_builder.ir.dtypes import FLOATING, to_numpy
from ge_builder.ops.compute.evaluate import evaluate
from ge_builder.ops.indexing.factors import Role


def as_function(algebra: Algebra, call: Operation, operands: Sequence[Any], slot: int) -> Tensor:
    """An atom for each element, of the operands' parts that it reads."""
    found = call.found
    if algebra.depth is not Depth.FUSED:
        call.require_equal_sizes()
    port = call.op.node.output_ports()[slot][0].name
    splits = found is not None and port in found.rule.outputs
    summed = [name for name, role in call.reduced().items() if role is Role.SUM and splits]
    passing = {name for name, role in found.roles.items() if role is Role.PASSES} if found and splits else set()
    added = found.added if found and summed else []
    if summed and found and any(all(_is_zero(operands[k]) for k in slots) for slots in found.linear):
        main = zeros(count(shape_of(call.results[slot])))
    else:
        slots = [k for k, x in enumerate(operands) if x is not None and k not in added]
        main = call.assembled(slot, functools.partial(_atoms, algebra, call, operands, slot, slots, passing, summed))
    if not any(operands[k] is not None and not _is_zero(operands[k]) for k in added):
        return main
    # The added term reads the operands that the sum does not run through, such as a scale.
    reads = [k for k, x in enumerate(operands) if x is not None and not _has_any(call, k, summed)]
    return total(
        [main, call.assembled(slot, functools.partial(_atoms, algebra, call, operands, slot, reads, passing, []))]
    )


def _atoms(
    algebra: Algebra,
    call: Operation,
    operands: Sequence[Any],
    slot: int,
    slots: Sequence[int],
    passing: set[str],
    summed: Sequence[str],
    shape: Shape,
    choice: tuple[int, ...],
) -> Tensor:
    names = dict(shape)
    shared = {name: size for name, size in shape if name in passing}
    own = [(name, size) for name, size in shape if name not in passing]
    elementwise = all(size == 1 for _, size in own) and not summed
    parts: list[Operand] = []
    structure: list[object] = []
    owners: list[int] = []
    for k in slots:
        reads = call.pieces(k, operands[k], lambda x: all(name in names for name, _ in x if name in passing))
        for tensor, factors in reads:
            shared |= {name: size for name, size in factors if name in summed}
            parts.append((tensor, factors))
            owners += [k] * (tensor is not EMPTY)
            elementwise &= all(size == 1 or name in shared for name, size in factors)
            structure.append((k, kind_of(call.types[k].dtype)))  # type: ignore[union-attr]
        structure.append(_whole_sizes(call, call.operands[k] or (), passing, summed))
    if not (elementwise and all(is_lookup(tensor) for tensor, _ in parts)):
        parts = [(algebra.seal(tensor), factors) for tensor, factors in parts]
    if any(tensor is EMPTY for tensor, _ in parts):
        parts = [x for x in parts if x[0] is not EMPTY]
        structure.append("with an empty operand")
    result = _whole_sizes(call, call.outputs[slot], passing, summed)
    key = (call.name, call.settings[0], slot, tuple(k for k in choice if k), result, *structure)
    integer = call.results[slot].dtype not in FLOATING
    on_ids = _on_arrays(call, slot, slots) if elementwise and len(parts) == len(slots) else None
    is_a_product = call.found is not None and summed and not set(call.found.added) & set(slots)
    linear = [own for own in call.found.linear if set(own) <= set(owners)] if call.found and is_a_product else []
    frame = Frame(parts, [*shared.items(), *own])
    places = frame.digits_of(name for name, _ in own)

    def function(arguments: Sequence[Terms], digits: int) -> Terms:
        if any(not any(x for k, x in zip(owners, arguments, strict=True) if k in own) for own in linear):
            return ()
        if on_ids is not None and common_lookup(arguments) is None:
            arguments = [algebra.sealed(terms, digits) for terms in arguments]
        if places:  # the element's place among the result's whole factors
            steps = tuple((count(frame.digits[j] for j in places if j > k) * (k in places),) for k in range(digits))
            arguments = [*arguments, (Term(1.0, 0.0, (), (0,), steps),)]
        return algebra.function(key, arguments, digits, integer=integer, evaluate=on_ids)

    return frame.gathered(algebra.computed(frame.cells(), function), shape, summed)


def _whole_sizes(call: Operation, axes: Any, passing: set[str], summed: Sequence[str]) -> tuple[object, ...]:
    """For each axis, the sizes of its whole factors. Leading axes with none are left out where that is safe."""
    sizes = [
        tuple(
            size for piece in axis for name, size in piece if size != 1 and name not in passing and name not in summed
        )
        for axis in axes
    ]
    first = next((k for k, axis in enumerate(sizes) if axis), len(sizes))
    return tuple(sizes if first < len(sizes) and call.counts_axes_from_the_front else sizes[first:])


def _has_any(call: Operation, slot: int, factors: Sequence[str]) -> bool:
    return any(name in factors for axis in call.operands[slot] or () for piece in axis for name, _ in piece)


def _is_zero(tensor: Tensor | None) -> bool:
    return tensor is not None and next(tensor.terms, None) is None


def _on_arrays(call: Operation, slot: int, slots: Sequence[int]) -> Callable[[Sequence[Array]], Array] | None:
    """An element-wise call as a function of float64 vectors."""
    if call.found is None or set(map(str, call.found.rule.inputs.values())) != {"..."} or len(slots) != len(call.types):
        return None

    def function(arguments: Sequence[Array]) -> Array:
        types: Sequence[TensorType] = call.types  # type: ignore[assignment]
        arrays = [
            x if y.dtype in FLOATING else np.rint(x).astype(np.int64) for x, y in zip(arguments, types, strict=True)
        ]
        with np.errstate(all="ignore"):
            return evaluate(call.op, [x.astype(to_numpy(y.dtype)) for x, y in zip(arrays, types, strict=True)])[slot]

    return function
