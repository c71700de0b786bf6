"""Hold a call's index rule, and its decomposition, against its kernel. A wrong rule fails here."""

import itertools
import math

import numpy as np

from ge_builder.ir import TensorType
from ge_builder.ops.compute.evaluate import evaluate
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.compute.operands import as_list
from ge_builder.ops.indexing.factors import Role, factoring
from ge_builder.ops.registry import op_for

_COMBINED = {Role.SUM: np.add, Role.MAX: np.maximum, Role.MIN: np.minimum, Role.PROD: np.multiply}


def compute(node, arrays, attrs=None):
    twin = node.copy()
    twin.attrs.update(attrs or {})
    return evaluate(op_for(twin), [None if x is None else np.array(x) for x in arrays])


def wide(array):
    return array.astype(np.float64) if "float" in array.dtype.name or "int4" in array.dtype.name else array


def assert_same(actual, expected, bound, what):
    assert actual.shape == expected.shape, what
    if wide(expected).dtype.kind in "fc" and "int" not in expected.dtype.name:
        scale = np.abs(np.nan_to_num(wide(expected), posinf=0, neginf=0)).max(initial=1)
        np.testing.assert_allclose(wide(actual), wide(expected), rtol=bound, atol=bound * scale, err_msg=what)
    else:
        np.testing.assert_array_equal(wide(actual).astype(wide(expected).dtype), wide(expected), err_msg=what)


def labels(found, axis):
    """For each position on an axis, the index of each of its factors."""
    return [
        dict(zip(piece, indices, strict=True))
        for piece in axis
        for indices in itertools.product(*(range(found.sizes[factor]) for factor in piece))
    ]


def part_of(array, axes, found, factor, kept):
    for k, axis in enumerate(axes):
        if any(factor in piece for piece in axis):
            array = array.take([i for i, at in enumerate(labels(found, axis)) if at.get(factor, kept[0]) in kept], k)
    return array


def along(array, axes, factor):
    """The axis that is `factor` alone."""
    return axes.index(((factor,),))


def run_part(node, arrays, found, factor, kept):
    parts = [
        x if x is None else part_of(x, axes, found, factor, kept)
        for x, axes in zip(arrays, found.operands, strict=True)
    ]
    size = len(kept)
    if found.roles[factor] is Role.INDEXED:  # indices outside the part pick a spare row of zeros
        size += 1
        for slot, axes in enumerate(found.operands):
            if axes and ((factor,),) in axes:
                axis = along(parts[slot], axes, factor)
                parts[slot] = np.concatenate([parts[slot], np.zeros_like(parts[slot].take([0], axis))], axis)
        indices = parts[found.indexed[factor]]
        inside = (indices >= kept.start) & (indices < kept.stop)
        parts[found.indexed[factor]] = np.where(inside, indices - kept.start, len(kept)).astype(indices.dtype)
    if kept.start and (found.roles[factor] is Role.SUM):
        for slot in found.added:
            parts[slot] = np.zeros_like(parts[slot])
    op, attrs, ports = op_for(node), {}, [port.name for port, _ in node.input_ports()]
    for name, entries in found.stated({factor: size}).items():
        old = parts[ports.index(name)] if name in ports else getattr(op, name)
        if old is None:
            continue
        new = [a if b is None else b for a, b in zip(np.ravel(old).tolist() or entries, entries, strict=True)]
        if name in ports:
            parts[ports.index(name)] = np.array(new, old.dtype).reshape(old.shape)
        else:
            attrs[name] = new if isinstance(old, list | tuple) else new[0]
    return compute(node, parts, attrs)


def check_split(node, arrays, results, found, factor, bound):
    size, role = found.sizes[factor], found.roles[factor]
    ranges = [range(size // 2), range(size // 2, size)]
    parts = [run_part(node, arrays, found, factor, kept) for kept in ranges]
    for slot, (whole, axes) in enumerate(zip(results, found.results, strict=True)):
        what = f"{node.op_type}: output {slot}, split along {factor} ({role.value})"
        a, b = (part[slot] for part in parts)
        if role in _COMBINED or (role is Role.INDEXED and ((factor,),) not in axes):
            assert_same(_COMBINED.get(role, np.add)(wide(a), wide(b)), whole, bound, what)
            continue
        for part, kept in zip((a, b), ranges, strict=True):
            if role is Role.INDEXED:
                part = part.take(range(len(kept)), along(part, axes, factor))
            assert_same(part, part_of(whole, axes, found, factor, kept), bound, what)


def check_linear(node, arrays, results, found, slots, bound):
    """f(a) - 2 f(b) = f(a - 2 b), once the added operands' own term is taken off."""
    if not all("float" in x.dtype.name and np.isfinite(wide(x)).all() for x in [*(arrays[k] for k in slots), *results]):
        return
    rng = np.random.default_rng(1)

    def with_operands(change, added=False):
        operands = [np.zeros_like(x) if k in found.added and not added else x for k, x in enumerate(arrays)]
        changed = [change[k].astype(x.dtype) if k in slots else x for k, x in enumerate(operands)]
        return [wide(y) for y in compute(node, changed)]

    a = {k: wide(arrays[k]) for k in slots}
    b = {k: rng.integers(-4, 5, arrays[k].shape) / 4 for k in slots}
    both = {k: np.asarray(a[k] - 2 * b[k]) for k in slots}
    b = {k: np.asarray(x) for k, x in b.items()}
    runs = (with_operands(a, added=True), with_operands(b), with_operands(both, added=True))
    for first, second, together in zip(*runs, strict=True):
        assert_same(np.asarray(first - 2 * second), together, 4 * bound, f"{node.op_type}: linear in the slots {slots}")


def elements(found, axes):
    """Each element's position and the indices of its factors."""
    per_axis = [list(enumerate(labels(found, axis))) for axis in axes]
    for together in itertools.product(*per_axis):
        yield tuple(i for i, _ in together), {name: i for _, at in together for name, i in at.items()}


def check_copies(node, arrays, results, found, bound):
    sources = {}
    for slot in [slot for slots in found.linear for slot in slots] or [0]:
        for position, at in elements(found, found.operands[slot]):
            names = tuple(at)
            sources.setdefault(names, {})[tuple(at[name] for name in names)] = arrays[slot][position]
    for y, axes in zip(results, found.results, strict=True):
        expected = np.zeros_like(y)
        for position, at in elements(found, axes):
            for names, values in sources.items():
                if all(name in at for name in names):
                    expected[position] = values[tuple(at[name] for name in names)]
        assert_same(y, expected, bound, f"{node.op_type}: copies")


def check_product(node, arrays, results, found, bound):
    numbers = {name: k for k, name in enumerate(found.sizes)}

    def factored(x, axes):
        names = [name for (piece,) in axes for name in piece]
        return wide(x).reshape([found.sizes[name] for name in names]) * 1.0, [numbers[name] for name in names]

    y, kept = factored(results[0], found.results[0])
    terms = [[slot for (slot,) in found.linear], *([slot] for slot in found.added)]
    operands = [[item for slot in term for item in factored(arrays[slot], found.operands[slot])] for term in terms]
    expected = sum(np.einsum(np.ones(y.shape), kept, *items, kept) for items in operands)
    assert_same(y, np.asarray(expected), bound, f"{node.op_type}: product")


def check_index_rule(node, arrays, bound):
    results = compute(node, arrays)
    types = [None if x is None else TensorType.of(x) for x in arrays]
    found = factoring(op_for(node), types, [TensorType.of(y).bare() for y in results])
    if found is None:
        return
    for factor, role in found.roles.items():
        if role is not Role.WHOLE and found.sizes[factor] > 1:
            check_split(node, arrays, results, found, factor, bound)
    for slots in found.linear:
        check_linear(node, arrays, results, found, slots, bound)
    if found.rule.reshapes:
        assert_same(results[0].ravel(), arrays[0].ravel(), bound, f"{node.op_type}: reshapes")
    if found.rule.copies and all(math.prod(x.shape) < 5000 for x in (*results, *arrays) if x is not None):
        check_copies(node, arrays, results, found, bound)
    if found.rule.product and "float" in results[0].dtype.name:
        check_product(node, arrays, results, found, bound)


def check_decomposition(node, arrays, bound):
    op, expansion = op_for(node), Expansion(node)
    if op.decompose is None:
        return
    op.results = [value.type for value in node.outputs]
    made = op.decompose(expansion, *op.operands(node.inputs))
    if made is None:
        return
    values = dict(zip(node.inputs, arrays, strict=True))
    for part in expansion.nodes:
        if part.outputs and part.outputs[0].type.value is not None and not part.inputs:
            values[part.outputs[0]] = part.outputs[0].type.value
        else:
            values.update(zip(part.outputs, compute(part, [x and values[x] for x in part.inputs]), strict=True))
    for slot, (value, expected) in enumerate(zip(as_list(made), compute(node, arrays), strict=True)):
        assert values[value].dtype == expected.dtype, f"{node.op_type}: the dtype of its decomposed output {slot}"
        assert_same(values[value], expected, 4 * bound, f"{node.op_type}: decomposed output {slot}")
