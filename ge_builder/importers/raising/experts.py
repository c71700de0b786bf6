"""Experts that are computed on rows sorted by expert become the Moe operators around GroupedMatmul."""

from __future__ import annotations

from typing import Any

from ge_builder.importers.pytorch.builder import INT32, INT64, Builder, literal, operand, shape_of
from ge_builder.importers.raising.parts import FUSED_DTYPES, number
from ge_builder.ir import Value
from ge_builder.ops.editing.patterns import Call, Match, OneOf, Pattern, Wildcard, find, maybe, rewrite

_ENDS, _BY_TOKEN = 1, 2


def _viewed(inner: Pattern) -> Pattern:
    return maybe(("Reshape", "Unsqueeze"), inner)


def raise_experts(b: Builder) -> None:
    pass
