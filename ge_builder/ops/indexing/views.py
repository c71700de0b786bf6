"""The index rule of a reshape: the factors that two shapes of the same elements have in common."""

from __future__ import annotations

import math

from ge_builder.ir import Shape, sizes
from ge_builder.ir.polynomial import exact_quotient, is_whole
from ge_builder.ops.indexing.rule import IndexRule


def reshaping(x: Shape, y: Shape, stated: tuple[str, slice] | None = None, ports: str = "x y") -> IndexRule:
    """The rule that turns shape `x` into `y`. `stated` names the input that holds these axes of `y`.

    [8, 4] to [2, 16] is `(i j) k -> i (j k)`. Where neither size divides the other, their greatest common divisor
    passes through, and the rest stays whole until the two shapes meet again.
    """
    factors: list[list[list[str]]] = [[[] for _ in x], [[] for _ in y]]
    found: dict[str, int] = {}
    whole: list[str] = []
    left = [[(axis, size) for axis, size in enumerate(shape) if size != 1] for shape in (x, y)]

    def take(size: int, *sides: int) -> str:
        found[name := f"f{len(found)}"] = size
        for side in sides:
            axis, full = left[side][0]
            factors[side][axis].append(name)
            rest = 1 if size is full or sizes.same(size, full) else sizes.quotient(full, size)
            left[side][:1] = [] if rest == 1 else [(axis, rest)]
        return name

    while left[0] and left[1] and 0 not in x:
        a, b = left[0][0][1], left[1][0][1]
        if _divides(a, b) or _divides(b, a):
            take(a if _divides(a, b) else b, 0, 1)
        elif min(a, b) > 0 and math.gcd(a, b) > 1:
            take(math.gcd(a, b), 0, 1)
        else:
            for side, count in enumerate(_until_they_meet(*([size for _, size in side] for side in left))):
                whole += [take(left[side][0][1], side) for _ in range(count)]
    for side in (0, 1):
        whole += [take(left[side][0][1], side) for _ in range(len(left[side]))]
    spelt = [[f"({' '.join(names)})" if names else "1" for names in side] for side in factors]
    source, result = ports.split()
    return IndexRule(
        {source: " ".join(spelt[0])},
        {result: " ".join(spelt[1])},
        found,
        whole=" ".join(whole),
        linear=[source],
        states={stated[0]: " ".join(spelt[1][stated[1]])} if stated else {},
        copies=not whole,
        reshapes=True,
    )


def _divides(a: int, b: int) -> bool:
    if any(size < 0 and not isinstance(size, sizes.Size) for size in (a, b)):
        return False
    quotient = exact_quotient(sizes.number_of(b), sizes.number_of(a))
    return quotient is not None and is_whole(quotient)


def _until_they_meet(a: list[int], b: list[int]) -> tuple[int, int]:
    """How many leading sizes of each have the same product; all of them if that can't be told."""
    counts = ((i, j) for i in range(1, len(a)) for j in range(1, len(b)))
    return next(((i, j) for i, j in counts if sizes.same(sizes.product(a[:i]), sizes.product(b[:j]))), (len(a), len(b)))
