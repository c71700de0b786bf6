"""FRACTAL_Z and its variants, the layouts in which the boards keep a convolution's filter."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Shape

N0 = 16
"""The output channels in one block."""


@dataclass(frozen=True)
class FractalZ:
    """A filter in the format `plain`, stored as `[blocks of groups * D * C1 * H * W, N1, N0, C0]`.

    Groups too small to fill a block share one, along its diagonal. Every other place holds zero.
    """

    plain: str
    c0: int
    groups: int

    def _sizes(self, logical: Shape) -> tuple[dict[str, int], int, int]:
        """The size of each axis, the output channels of one group, and how many groups share a block."""
        sizes = {"D": 1} | dict(zip(self.plain, logical, strict=True))
        outputs, rest = divmod(sizes["N"], self.groups)
        if rest:
            raise ShapeError(f"the filter's {sizes['N']} output channels don't divide into groups={self.groups}")
        to_fill = math.lcm(self.c0 // math.gcd(sizes["C"], self.c0), N0 // math.gcd(outputs, N0))
        return sizes, outputs, min(to_fill, self.groups)

    def _blocked(self, logical: Shape) -> Shape:
        sizes, outputs, shared = self._sizes(logical)
        blocks, c1, n1 = -(-self.groups // shared), -(-shared * sizes["C"] // self.c0), -(-shared * outputs // N0)
        return blocks, sizes["D"], c1, sizes["H"], sizes["W"], n1 * N0, self.c0

    def stored(self, logical: Shape) -> Shape:
        if -1 in logical:
            return -1, -1, N0, self.c0
        *outer, rows, _ = self._blocked(logical)
        return math.prod(outer), rows // N0, N0, self.c0

    def places(self, logical: Shape) -> Array:
        """For each element of the filter, its index in the flattened stored tensor."""
        if 0 in logical:
            return np.zeros(logical, np.intp)
        _, outputs, shared = self._sizes(logical)
        at = {"D": np.zeros((), np.intp)} | dict(zip(self.plain, np.indices(logical, sparse=True), strict=True))
        group, n = np.divmod(at["N"], outputs)
        block, member = np.divmod(group, shared)
        c1, c0 = np.divmod(member * logical[self.plain.index("C")] + at["C"], self.c0)
        coordinates = (block, at["D"], c1, at["H"], at["W"], member * outputs + n, c0)
        return np.asarray(np.ravel_multi_index(coordinates, self._blocked(logical)))


class FractalZC04(FractalZ):
    """A filter of at most 4 channels, stored as `[ceil(H * W * 4 / C0), N1, N0, C0]` with H, W and C laid flat."""

    def _blocked(self, logical: Shape) -> Shape:
        sizes = self._sizes(logical)[0]
        if sizes["C"] > 4 or self.groups != 1:
            raise ShapeError(f"FRACTAL_Z_C04 holds one group of at most 4 channels, not {self.groups} of {sizes['C']}")
        return -(-sizes["H"] * sizes["W"] * 4 // self.c0), -(-sizes["N"] // N0) * N0, self.c0

    def places(self, logical: Shape) -> Array:
        if 0 in logical:
            return np.zeros(logical, np.intp)
        at = dict(zip(self.plain, np.indices(logical, sparse=True), strict=True))
        block, c0 = np.divmod((at["H"] * logical[self.plain.index("W")] + at["W"]) * 4 + at["C"], self.c0)
        return np.asarray(np.ravel_multi_index((block, at["N"], c0), self._blocked(logical)))
