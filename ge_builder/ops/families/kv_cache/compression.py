"""ScatterPaKvCache's modes that keep only some of each head's tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError, UnsupportedError
from ge_builder.ir import Array, TensorType
from ge_builder.ir.sizes import product
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.families.kv_cache.slots import require_same_dtype, require_slots, write_slots
from ge_builder.ops.inference.rules import require_integer, require_rank, require_shape

MODES = ("Alibi", "Rope", "Omni")


class _Run(NamedTuple):
    """One head of one sequence."""

    head: int
    tokens: range
    dropped: range
    slots: Array
    """Where what is kept goes."""


def _runs(mode: str, heads: int, slots: Array, counts: Array, offsets: Array | None, lengths: Array) -> Iterator[_Run]:
    ends = np.cumsum(lengths).tolist()
    for k, (slot, count) in enumerate(zip(slots.tolist(), counts.tolist(), strict=True)):
        tokens = range(ends[k // heads] - int(lengths[k // heads]), ends[k // heads])
        if offsets is None:
            first, last = 0, len(tokens) - count
        elif offsets[k] == -1 or not count:
            first = last = 0
        else:
            first, last = int(offsets[k]), int(offsets[k]) + count
        if slot < 0 or not 0 <= first <= last <= len(tokens):
            raise OutOfRangeError(
                f"entry {k} of slot_mapping, compress_lens or compress_seq_offset is out of range for a sequence of "
                f"{len(tokens)} tokens"
            )
        kept = len(tokens) - (last - first) + (mode == "Rope" and last > first)
        yield _Run(k % heads, tokens, tokens[first:last], np.arange(slot, slot + kept))


def check(mode: str, key: TensorType, keys: TensorType, slots: TensorType, *others: Any) -> None:
    """Check a call. The arguments after `mode` are its operands."""
    value, values, counts, offsets, lengths = others
    if counts is None or lengths is None or (offsets is None and mode != "Alibi"):
        raise OperatorError(f'scatter_mode "{mode}" needs compress_lens and seq_lens, and unless it is "Alibi" offsets')
    if key.rank == 4:
        raise UnsupportedError("a key of four axes can't be compressed on the CPU, as on an A2")
    require_rank("key", key, 3)
    require_rank("key_cache", keys, 4)
    require_rank("seq_lens", lengths, 1)
    require_shape("value", value, (*key.shape[:2], -1), "the tokens and heads of key")
    for name, x, cache in (("key", key, keys), ("value", value, values)):
        require_same_dtype(name, x, f"{name}_cache", cache)
        require_shape(f"{name}_cache", cache, (*keys.shape[:2], 1, x.shape[2]), "a head of one token in each slot")
    vectors = {"slot_mapping": slots, "compress_lens": counts} | (
        {} if mode == "Alibi" else {"compress_seq_offset": offsets}
    )
    for name, x in vectors.items():
        require_integer(name, x)
        require_shape(name, x, (product((lengths.shape[0], key.shape[1])),), "one for each head of each sequence")
    require_integer("seq_lens", lengths)
    if lengths.value is None or any(x.value is None for x in vectors.values()) or min(key.shape[:2]) < 0:
        return
    if (lengths.value < 0).any() or lengths.value.sum() > key.shape[0]:
        raise OutOfRangeError(f"seq_lens must be lengths that fit into the tokens of key {key}")
    assert slots.value is not None
    runs = _runs(
        mode, key.shape[1], slots.value, counts.value, None if mode == "Alibi" else offsets.value, lengths.value
    )
    used = TensorType.of(np.concatenate([np.zeros(0, np.int64), *(run.slots for run in runs)]))
    require_slots("the compressed slot_mapping", used, product(keys.shape[:2]), f"key_cache {keys}")


def write(
    mode: str, x: Array, cache: Array, slots: Array, counts: Array, offsets: Array | None, lengths: Array
) -> None:
    """Write what is kept of the keys or the values `x` into their cache."""
    for head, tokens, dropped, places in _runs(
        mode, x.shape[1], slots, counts, None if mode == "Alibi" else offsets, lengths
    ):
        parts = [x[tokens.start : dropped.start, head], x[dropped.stop : tokens.stop, head]]
        if mode == "Rope" and dropped:
            mean = widened(x[dropped.start : dropped.stop, head]).mean(0, keepdims=True)
            parts.insert(1, (np.rint(mean) if x.dtype.kind in "iu" else mean).astype(x.dtype))
        write_slots(cache, places, np.concatenate(parts))
