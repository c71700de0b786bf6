"""Passes that raise spelt-out formulas to the fused operators that boards want."""

from __future__ import annotations

from ge_builder.importers.pytorch.builder import Builder
from ge_builder.importers.raising.activations import raise_activations
from ge_builder.importers.raising.attention import raise_attention
from ge_builder.importers.raising.experts import raise_experts
from ge_builder.importers.raising.norms import raise_norms
from ge_builder.importers.raising.rotary import raise_rotary


def raise_operators(b: Builder) -> None:
    for raise_some in (raise_attention, raise_norms, raise_rotary, raise_activations, raise_experts):
        raise_some(b)
    b.remove_dead()
