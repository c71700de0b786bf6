"""One attention call, under the same names whichever operator made it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ge_builder.ir import Array, Shape, TensorType
from ge_builder.ops.inference.rules import may_equal
from ge_builder.ops.lowering.emitter import Operand

T = TypeVar("T", TensorType, Array, Operand)
UNLIMITED = 214748647
"""PromptFlashAttention's default for pre_tokens, nine digits long."""
COMPRESSED = (2048, 2048)
FLOAT_MASK_WEIGHT = -10000.0


class Sizes(NamedTuple):
    batch: int
    heads: int
    length: int
    depth: int


class Band(NamedTuple):
    """Row i sees the keys from i - before to i + after; None is no bound."""

    before: int | None = None
    after: int | None = None
    from_end: bool = False
    """Whether the last query lines up with the last key, rather than the first with the first."""

    @property
    def bounded(self) -> bool:
        return self.before is not None or self.after is not None


def sizes_of(shape: Shape, layout: str, heads: int) -> Sizes:
    """TND counts as one long batch."""
    if layout == "BSH":
        return Sizes(shape[0], heads, shape[1], shape[2] // heads)
    if layout == "TND":
        return Sizes(1, shape[1], shape[0], shape[2])
    return Sizes(*(shape[layout.index(axis)] for axis in "BNSD"))


@dataclass(slots=True)
class AttentionArgs(Generic[T]):
    """The operands are types, arrays or ONNX operands, according to the hook."""

    query: T
    keys: Sequence[T]
    values: Sequence[T]
    pse_shift: T | None
    mask: T | None
    query_lengths: T | None
    kv_lengths: T | None
    quant_scale: T | None
    quant_offset: T | None
    antiquant_scale: T | None
    antiquant_offset: T | None
    block_table: T | None
    kv_padding: T | None

    heads: int
    kv_heads: int
    scale: float
    layout: str
    output_layout: str
    sparse_mode: int
    pre_tokens: int
    next_tokens: int
    inner_precise: int
    block_size: int
    gives_lse: bool
    may_decode: bool
    """Whether a single query makes this a decode step, which has no sparse mode."""
    kv_lengths_name: str

    @property
    def sizes(self) -> Sizes:
        return sizes_of(self.query.shape, self.layout, self.heads)

    @property
    def cache_layout(self) -> str:
        """A paged cache has blocks for its batches."""
        if self.block_table is None:
            return self.layout
        return "BSH" if len(self.keys[0].shape) == 3 else "BNSD"

    def cache_sizes(self, x: T) -> Sizes:
        return sizes_of(x.shape, self.cache_layout, self.kv_heads)

    @property
    def decodes(self) -> bool | None:
        """None while the number of queries is open."""
        if not self.may_decode or self.layout == "TND":
            return False
        length = self.sizes.length
        return None if length < 0 else length == 1

    @property
    def full_mask(self) -> T | None:
        """The mask, if it has an element for each score. The compressed one stands for the band and is never read."""
        if self.mask is None or 0 in self.mask.shape:
            return None
        if self.sparse_mode >= 2 and (not self.decodes or may_equal(self.mask.shape[-2:], COMPRESSED)):
            return None
        return self.mask

    @property
    def band(self) -> Band:
        if self.decodes or self.sparse_mode == 1 or (self.sparse_mode == 0 and self.full_mask is None):
            return Band()
        if self.sparse_mode in (2, 3):
            return Band(None, 0, self.sparse_mode == 3)
        before, after = (None if n >= UNLIMITED else max(n, -UNLIMITED) for n in (self.pre_tokens, self.next_tokens))
        return Band(before, after, self.sparse_mode == 4)
