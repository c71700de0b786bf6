"""KV caches: where attention layers keep their keys and values, and the operators that attend to them there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ge_builder.error import DTypeError, InvalidValueError, ShardingError
from ge_builder.es import TensorHolder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._arguments import expect, expect_int
from ge_builder.parallel._group import shape_of

Allocate = Callable[[str, list[int]], TensorHolder]
"""Makes a layer's variable of zeros, from a name and a shape."""


def _tokens(x: TensorHolder) -> int | TensorHolder:
    """The number of tokens in x, [batch, heads, tokens, size]."""
    tokens = shape_of("a KV cache", x)[2]
    return tokens if tokens >= 0 else ge.Shape(x, dtype=DataType.DT_INT64)[2]


class KvCache:
    """Has attention layers keep their keys and values in variables of `capacity` tokens.

    `start`, int64 [batch], is how many tokens each sequence already has there. One KvCache serves all the layers
    of one graph; graphs whose layers have the same names share the variables.
    """

    def __init__(self, capacity: int, start: TensorHolder) -> None:
        self.capacity, self.start = capacity, start
        self._ends: dict[int, TensorHolder] = {}

    def _end(self, x: TensorHolder) -> TensorHolder:
        """How many tokens the cache holds once those of `x`, [batch, heads, tokens, size], are in it."""
        if (tokens := shape_of("a KV cache", x)[2]) not in self._ends:
            self._ends[tokens] = self.start + _tokens(x)
        return self._ends[tokens]

    def _write(self, path: str, k: TensorHolder, v: TensorHolder, allocate: Allocate) -> list[TensorHolder]:
        """The layer's two caches, after the write. k and v are [batch, heads, tokens, size]."""
        batch, heads, _, size = shape_of(path, k)
        if batch < 0:
            raise ShardingError(f"{path}: a KV cache needs a fixed batch size; a PagedKvCache takes any")
        return [
            ge.Scatter(allocate(name, [batch, heads, self.capacity, size]), self.start, x, reduce="update", axis=-2)
            for name, x in (("key_cache", k), ("value_cache", v))
        ]

    def _paging(self) -> dict[str, Any]:
        """What attention needs to find a token in the cache."""
        return {}


class PagedKvCache(KvCache):
    """A KV cache of `blocks` blocks, each of `block_size` tokens, which sequences hold in any order.

    Row b of `block_table`, int32 [batch, most blocks of a sequence], lists the blocks of sequence b; entries past
    its end are not read. `start` is as in `KvCache`. The variables don't depend on the batch, so one graph can prefill
    a new request into free blocks while another decodes the running ones.
    """

    def __init__(self, blocks: int, block_size: int, block_table: TensorHolder, start: TensorHolder) -> None:
        if min(expect_int("blocks", blocks), expect_int("block_size", block_size)) < 1:
            raise InvalidValueError(f"blocks and block_size must be at least 1, not {blocks} and {block_size}")
        for name, x, dtype, meaning in (
            ("block_table", block_table, DataType.DT_INT32, "int32 [batch, blocks]"),
            ("start", start, DataType.DT_INT64, "int64 [batch]"),
        ):
            if (expect(name, x, TensorHolder).dtype, x.ndim) != (dtype, 1 + meaning.count(",")):
                raise DTypeError(f"a PagedKvCache's {name} must be declared {meaning}, not {x}")
        super().__init__(blocks * block_size, start)
        self.blocks, self.block_size, self.block_table = blocks, block_size, block_table
        self._slots: dict[int, TensorHolder] = {}

    def _slots_for(self, x: TensorHolder) -> TensorHolder:
        """Where each new token goes, sequence after sequence: its block times the block size, plus its row."""
        if (tokens := shape_of("a KV cache", x)[2]) not in self._slots:
            steps = list(range(tokens)) if tokens >= 0 else ge.Range(0, _tokens(x), 1)
            positions = ge.Unsqueeze(self.start, axes=[1]) + steps
            blocks = ge.GatherElements(self.block_table, ge.FloorDiv(positions, self.block_size), dim=1)
            rows = ge.Cast(ge.FloorMod(positions, self.block_size), dst_type=DataType.DT_INT32)
            self._slots[tokens] = ge.Reshape(blocks * self.block_size + rows, [-1])
        return self._slots[tokens]

    def _write(self, path: str, k: TensorHolder, v: TensorHolder, allocate: Allocate) -> list[TensorHolder]:
        _, heads, tokens, size = shape_of(path, k)
        shape = [self.blocks, heads, self.block_size, size]
        keys, values = (
            ge.Reshape(x if tokens == 1 else ge.Transpose(x, [0, 2, 1, 3]), [-1, heads, size]) for x in (k, v)
        )
        key_cache, value_cache = allocate("key_blocks", shape), allocate("value_blocks", shape)
        return list(ge.ScatterPaKvCache(keys, key_cache, self._slots_for(k), values, value_cache, scatter_mode="NHSD"))

    def _paging(self) -> dict[str, Any]:
        return {"block_table": self.block_table, "block_size": self.block_size}
