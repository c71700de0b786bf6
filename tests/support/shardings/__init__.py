"""Hand-written shardings, right and wrong, in plain ES calls.

Each is a function of a `Rank`, which is the one-rank graph when its size is 1. `m` names the mistake to make. The line
that a refutation must name carries the comment `# blame: NAME`.
"""

from tests.support.shardings import detours, experts, layers  # noqa: F401
from tests.support.shardings.ranks import GRID, HEADS, SHARDINGS, WORLD, D, F, H, Rank, T, V, graphs, int8

__all__ = ["GRID", "HEADS", "SHARDINGS", "WORLD", "D", "F", "H", "Rank", "T", "V", "graphs", "int8"]
