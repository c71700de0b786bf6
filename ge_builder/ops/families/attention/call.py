"""The operands and attributes of an attention call, under the same names whichever operator made it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from ge_builder.ir import Array, Shape, TensorType
from ge_builder.ir.sizes import product, quotient
from ge_builder.ops.inference.rules import may_equal
from ge_builder.ops.lowering.emitter import Operand

T = TypeVar("T", TensorType, Array, Operand)
UNLIMITED = 214748647
"""PromptFlashAttention's default for pre_tokens, nine digits long."""
COMPRESSED = (2048, 2048)
COMPRESSED_WITH_PREFIX = (3072, 2048)
FLOAT_MASK_WEIGHT = -10000.0
NO_KEY_LSE = {False: float("inf"), True: -3.4e38}
"""The log-sum-exp that a board gives a row that sees no key, by whether the call is a decode step."""
NZ = "BNdSD"
"""The layout of a paged cache whose heads are cut into d strips of D elements."""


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


class Granularity(IntEnum):
    """What each scale of a quantised cache belongs to. The numbers are those of `key_antiquant_mode`."""

    CHANNEL = 0
    TOKEN = 1
    HEAD = 2
    TOKEN_AND_HEAD = 3
    SLOT = 4
    SLOT_AND_HEAD = 5


@dataclass(slots=True)
class Dequantisation(Generic[T]):
    """How a quantised cache is read: (cache + offset) * scale."""

    prefix: str
    """What the names of the two inputs start with."""
    scale: T
    offset: T | None
    granularity: Granularity
    row: int | None = None
    """Which row of scale and offset is this cache's, if they hold the key's and then the value's."""


def sizes_of(shape: Shape, layout: str, heads: int) -> Sizes:
    """The sizes of a tensor in `layout`. Packed sequences count as one long batch."""
    size = dict(zip(layout.replace("T", "S"), shape, strict=True))
    depth = quotient(size["H"], heads) if "H" in size else product((size.get("d", 1), size["D"]))
    return Sizes(size.get("B", 1), size.get("N", heads), size["S"], depth)


def shape_in(layout: str, sizes: Sizes) -> Shape:
    """The inverse of `sizes_of`."""
    size = dict(zip("BNSD", sizes, strict=True), T=sizes.length, H=product((sizes.heads, sizes.depth)))
    return tuple(size[axis] for axis in layout)


@dataclass(slots=True)
class AttentionArgs(Generic[T]):
    """The operands are types, arrays or ONNX operands, according to the hook."""

    query: T
    keys: Sequence[T]
    values: Sequence[T]
    heads: int
    kv_heads: int
    scale: float
    layout: str
    output_layout: str
    sparse_mode: int
    pre_tokens: int
    next_tokens: int
    inner_precise: int
    query_lengths_name: str
    kv_lengths_name: str

    block_size: int = 0
    gives_lse: bool = False
    may_decode: bool = False
    """Whether a single query makes this a decode step, which has no sparse mode."""
    pse_before_scale: bool = False
    trains: bool = False
    """Whether this is the training operator, whose mask may differ by head and whose bias may have a single row."""

    pse_shift: T | None = None
    mask: T | None = None
    query_lengths: T | None = None
    kv_lengths: T | None = None
    query_padding: T | None = None
    kv_padding: T | None = None
    block_table: T | None = None
    query_rope: T | None = None
    key_rope: T | None = None
    key_prefix: T | None = None
    value_prefix: T | None = None
    prefix_length: T | None = None
    always_visible: T | None = None
    """For each sequence, the number of leading keys that the band does not hide."""
    sink: T | None = None
    quant_scale: T | None = None
    quant_offset: T | None = None
    dequantisations: Sequence[Dequantisation[T]] = ()
    """The key's and the value's, if the cache is quantised."""

    @property
    def sizes(self) -> Sizes:
        return sizes_of(self.query.shape, self.layout, self.heads)

    @property
    def is_packed(self) -> bool:
        """Whether the sequences lie end to end along one axis."""
        return "T" in self.layout

    def cache_layout(self, x: T) -> str:
        """The layout of a key or a value. A paged cache has blocks for its batches."""
        if self.block_table is None:
            return self.layout
        return {3: "BSH", 4: "BNSD"}.get(len(x.shape), NZ)

    def cache_sizes(self, x: T) -> Sizes:
        return sizes_of(x.shape, self.cache_layout(x), self.kv_heads)

    @property
    def decodes(self) -> bool | None:
        """Whether this is a decode step; None while the number of queries is open."""
        if not self.may_decode or self.is_packed:
            return False
        length = self.sizes.length
        return None if length < 0 else length == 1

    @property
    def read_query_lengths(self) -> T | None:
        """`query_lengths`, unless the call ignores it."""
        return None if self.decodes else self.query_lengths

    @property
    def read_query_padding(self) -> T | None:
        """`query_padding`, unless the call ignores it."""
        return None if self.read_query_lengths is None or self.block_table is not None else self.query_padding

    @property
    def read_kv_padding(self) -> T | None:
        """`kv_padding`, unless the call ignores it."""
        is_ignored = self.kv_lengths is None or self.block_table is not None or len(self.keys) > 1
        return None if is_ignored else self.kv_padding

    @property
    def has_compressed_mask(self) -> bool:
        """Whether the sparse mode is one whose mask only stands for the band."""
        return self.sparse_mode in (2, 3, 4, 6)

    @property
    def full_mask(self) -> T | None:
        """The mask, if it has an element for each score. The compressed one stands for the band and is never read."""
        if self.mask is None or 0 in self.mask.shape:
            return None
        if self.has_compressed_mask and (not self.decodes or may_equal(self.mask.shape[-2:], COMPRESSED)):
            return None
        return self.mask

    @property
    def mask_shape(self) -> Shape:
        """The shape of the full mask as [B or 1, N or 1, rows, columns]."""
        assert self.mask is not None
        shape: Shape = self.mask.shape
        if len(shape) == 2:
            return (shape[0], 1, 1, shape[1]) if self.decodes else (1, 1, *shape)
        return (shape[0], 1, *shape[1:]) if len(shape) == 3 else shape

    @property
    def decode_window(self) -> int | None:
        """How many of the last keys a decode step sees, in the one case where an A2's kernel reads `pre_tokens`."""
        if not (0 < self.pre_tokens < UNLIMITED and self.layout == "BSH" and self.block_table is not None):
            return None
        return None if self.dequantisations or len(self.values[0].shape) != 3 else self.pre_tokens

    @property
    def band(self) -> Band:
        mode = self.sparse_mode
        if self.decodes and self.query_rope is None:
            return Band() if (window := self.decode_window) is None else Band(window - 1, None, True)
        is_padded = self.query_padding is not None or self.kv_padding is not None
        if mode == 1 or (mode == 0 and (self.full_mask is None or is_padded)):
            return Band()
        if mode not in (0, 4):
            return Band(None, 0, mode != 2)
        before, after = (None if n >= UNLIMITED else max(n, -UNLIMITED) for n in (self.pre_tokens, self.next_tokens))
        return Band(before, after, mode == 4)
