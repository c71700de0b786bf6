"""Matrix products."""

from __future__ import annotations

from ge_builder.formats.standard_onnx.editor import OnnxEditor, ints, rank
from ge_builder.formats.standard_onnx.node import OnnxNode, Results, converts
from ge_builder.formats.standard_onnx.problems import Refusal
from ge_builder.ir import DataType, Value


def _untransposed(x: Value) -> tuple[Value, bool]:
    """The operand before a transposition of its matrices, which the product can do itself, and whether it had one."""
    if x.node.op_type == "Transpose" and (source := x.node.inputs[0]) is not None:
        last = x.type.rank - 1
        if ints(x.node.inputs[1]) == [*range(last - 1), last, last - 1]:
            return source, True
    return x, False


def _turned(g: OnnxEditor, x: Value) -> Value:
    last = rank(x) - 1
    return g.transpose(x, [*range(last - 1), last, last - 1]) if last else x


def _product(g: OnnxEditor, a: Value, b: Value) -> Value:
    """An operand of unknown rank must turn out to have two axes or more."""
    if b.type.ranked and rank(b) == 1:
        return g.value("Squeeze", _product(g, a, g.value("Unsqueeze", b, axes=[1])), axis=[-1])
    if a.type.ranked and rank(a) == 1:
        return g.value("Squeeze", _product(g, g.value("Unsqueeze", a, axes=[0]), b), axis=[-2])
    (a, turns_a), (b, turns_b) = _untransposed(a), _untransposed(b)
    if a.type.rank == b.type.rank == 2:
        return g.value("MatMul", a, b, transpose_x1=turns_a, transpose_x2=turns_b)
    return g.value("BatchMatMul", a, b, adj_x1=turns_a, adj_x2=turns_b)


@converts("MatMul")
def _matmul(g: OnnxEditor, n: OnnxNode) -> Results:
    return _product(g, n[0], n[1])


@converts("MatMulInteger")
def _matmul_integer(g: OnnxEditor, n: OnnxNode) -> Results:
    operands = []
    for side in (0, 1):
        x = g.cast(n[side], DataType.DT_INT32)
        if zero := n.optional(side + 2):
            zero = g.along(zero, 0, 2) if not side and rank(zero) == 1 else zero
            x = g.value("Sub", x, g.cast(zero, DataType.DT_INT32))
        operands.append(x)
    return _product(g, *operands)


@converts("Gemm")
def _gemm(g: OnnxEditor, n: OnnxNode) -> Results:
    alpha, beta, addend = n.attr("alpha"), n.attr("beta"), n.optional(2)
    a, b = (_turned(g, n[side]) if n.attr(name) else n[side] for side, name in enumerate(("transA", "transB")))
    y = _product(g, a, b)
    is_bias = addend and alpha == beta == 1 and addend.type.static and addend.type.shape == y.type.shape[1:]
    if is_bias and y.node.op_type == "MatMul":
        return g.value("MatMul", *y.node.inputs[:2], addend, **y.node.attrs)
    y = y if alpha == 1 else g.value("Muls", y, value=alpha)
    if addend is None or not beta:
        return y
    return g.value("Add", y, addend if beta == 1 else g.value("Muls", addend, value=beta))


def _spelt(term: str, axes: int) -> list[str]:
    """A label for each axis. Those that an ellipsis stands for are numbered from the last."""
    before, dots, after = term.partition("...")
    hidden = axes - len(before) - len(after)
    if hidden < 0 or (hidden and not dots) or not all(map(str.isalpha, before + after)):
        raise Refusal(f'the term "{term}" does not fit an operand of {axes} axes')
    return [*before, *(f".{k:02}" for k in range(hidden, 0, -1)), *after]


def _diagonal(g: OnnxEditor, x: Value, labels: list[str]) -> tuple[Value, list[str]]:
    """The operand with each label once."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [k for k, label in enumerate(labels) if label == repeated[0]][:2]
        others = [k for k in range(len(labels)) if k not in pair]
        found = g.sizes(x)
        side = found[pair[0]]
        flat = g.reshape(g.transpose(x, others + pair), [*(found[k] for k in others), g.product([side, side])])
        places = g.value("Mul", g.value("Range", 0, side, 1), g.value("Add", side, 1))
        x, labels = g.value("GatherV2", flat, places, len(others)), [*(labels[k] for k in others), repeated[0]]
    return x, labels


def _summed(g: OnnxEditor, x: Value, labels: list[str], kept: set[str]) -> tuple[Value, list[str]]:
    axes = [k for k, label in enumerate(labels) if label not in kept]
    return g.value("ReduceSum", x, axes) if axes else x, [label for label in labels if label in kept]


def _contracted(g: OnnxEditor, a: Value, left: list[str], b: Value, right: list[str], kept: set[str]) -> Value:
    """The product of two operands, whose axes are the shared labels that are kept, then a's own, then b's own."""
    batch = [label for label in left if label in right and label in kept]
    inner = [label for label in left if label in right and label not in kept]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    matrices: list[Value] = []
    lengths: dict[str, Value] = {}
    for x, labels, groups in ((a, left, (rows, inner)), (b, right, (inner, columns))):
        lengths |= dict(zip(labels, g.sizes(x), strict=True))
        x = g.transpose(x, [labels.index(label) for label in (*batch, *groups[0], *groups[1])])
        if any(len(group) != 1 for group in groups):
            merged = [g.product([lengths[label] for label in group]) for group in groups]
            x = g.reshape(x, [*(lengths[label] for label in batch), *merged])
        matrices.append(x)
    y = _product(g, *matrices)
    if len(rows) == len(columns) == 1:
        return y
    return g.reshape(y, [*g.sizes(y)[:-2], *(lengths[label] for label in rows + columns)])


@converts("Einsum")
def _einsum(g: OnnxEditor, n: OnnxNode) -> Results:
    terms, arrow, result = n.attr("equation").replace(" ", "").partition("->")
    spelt = [_spelt(term, rank(x)) for term, x in zip(terms.split(","), n.inputs, strict=True)]
    every = [label for labels in spelt for label in labels]
    hidden = {label for label in every if label.startswith(".")}
    if not arrow:
        result = "..." + "".join(sorted(label for label in every if label not in hidden and every.count(label) == 1))
    wanted = _spelt(result, len(result.replace("...", "")) + len(hidden) * ("..." in result))
    (y, left), *rest = [_diagonal(g, x, labels) for x, labels in zip(n.inputs, spelt, strict=True)]
    for index, (x, right) in enumerate(rest):
        kept = {*wanted, *(label for _, labels in rest[index + 1 :] for label in labels)}
        (y, left), (x, right) = _summed(g, y, left, kept | set(right)), _summed(g, x, right, kept | set(left))
        y = _contracted(g, y, left, x, right, kept)
        shared = [label for label in left if label in right]
        left = [label for label in shared if label in kept] + [label for label in left + right if label not in shared]
    y, left = _summed(g, y, left, set(wanted))
    return g.transpose(y, [left.index(label) for label in wanted])
