"""The checks that make an attention call computable."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, ShapeError, UnsupportedError
from ge_builder.ir import TensorType
from ge_builder.ir.dtypes import FLOATING, INTEGRAL
from ge_builder.ir.sizes import product
from ge_builder.ops import declare as d
from ge_builder.ops.families.attention.call import (
    COMPRESSED,
    COMPRESSED_WITH_PREFIX,
    AttentionArgs,
    Dequantisation,
    Granularity,
    Sizes,
    shape_in,
    sizes_of,
)
from ge_builder.ops.inference.rules import (
    differ,
    integer_scalar,
    may_equal,
    require_dtype,
    require_float,
    require_in_range,
    require_integer,
    require_rank,
    require_shape,
)

Types = AttentionArgs[TensorType]
_MASKS = FLOATING | INTEGRAL | {d.BOOL}
_QUANTISED = d.dtypes("INT8 INT4 FLOAT8_E5M2 FLOAT8_E4M3FN")


def check_heads(name: str, x: TensorType, layout: str, attr: str, heads: int) -> Sizes:
    """The sizes of `x`, which must have `heads` heads."""
    if x.rank != len(layout):
        raise ShapeError(f"{name} {x} must have {len(layout)} dimensions in layout {layout}")
    if "H" in layout and x.shape[2] > 0 and x.shape[2] % heads:
        raise ShapeError(f"the last axis of {name} {x} does not divide into {attr}={heads} heads")
    sizes = sizes_of(x.shape, layout, heads)
    if differ(sizes.heads, heads):
        raise ShapeError(f"{name} {x} has {sizes.heads} heads in layout {layout}, but {attr} is {heads}")
    return sizes


def check(call: Types) -> None:
    """Check everything but the query's own shape."""
    _check_caches(call)
    _check_rope(call)
    shared = _check_prefix(call)
    batch, rows, columns = _check_packed(call) if call.is_packed else _check_batched(call)
    _check_quantisation(call, batch, columns)
    columns = columns + shared if min(columns, shared) >= 0 else -1
    _check_mask(call, batch, rows, columns)
    if call.sink is not None:
        require_float("the sink", call.sink)
        require_shape("the sink", call.sink, (call.heads,), "one score for each query head")
    if call.sparse_mode in (5, 6):
        if call.always_visible is None:
            raise OperatorError(f"sparse_mode {call.sparse_mode} needs the input prefix")
        require_shape("prefix", call.always_visible, (batch,), "one length for each sequence")
        _lengths("prefix", call.always_visible, batch, [columns], f"key {call.keys[0]}")
    if (pse := call.pse_shift) is not None:
        require_float("pse_shift", pse)
        if not (
            pse.rank == 4
            and _one_or(pse.shape[0], batch)
            and not differ(pse.shape[1], call.heads)
            and not (0 <= pse.shape[2] < rows and not (call.trains and pse.shape[2] == 1))
            and not 0 <= pse.shape[3] < columns
        ):
            raise ShapeError(
                f"{'real_shift' if call.trains else 'pse_shift'} {pse} must be [B or 1, N, at least Sq, at least Skv], "
                f"which here are {[batch, call.heads, rows, columns]}"
            )


def _one_or(size: int, full: int) -> bool:
    return size == 1 or not differ(size, full)


def _cache_sizes(call: Types, name: str, x: TensorType) -> Sizes:
    heads_first = call.layout in ("BNSD", "TND", "NTD")
    if call.block_table is not None and x.rank not in ((3, 4, 5) if heads_first else (3, 5)):
        raise ShapeError(
            f"{name} {x} is paged, so it must be [blocks, block_size, Nkv*D] or [blocks, Nkv, D/16, block_size, 16], "
            "or in layouts BNSD and TND also [blocks, Nkv, block_size, D]"
        )
    return check_heads(name, x, call.cache_layout(x), "num_key_value_heads", call.kv_heads)


def _check_caches(call: Types) -> None:
    query, count = call.sizes, len(call.keys)
    if not count or count != len(call.values):
        raise OperatorError(f"key has {count} tensors and value {len(call.values)}; give both one, or one per batch")
    if count > 1 and (call.block_table is not None or call.is_packed):
        raise OperatorError(f"key has {count} tensors, but a paged or TND cache is a single one")
    if count > 1 and differ(count, query.batch):
        raise ShapeError(f"key has {count} tensors; give one, or one for each batch of query {call.query}")
    for key, value in zip(call.keys, call.values, strict=True):
        sizes = _cache_sizes(call, "key", key)
        if key.rank != value.rank or not may_equal(sizes[:3], call.cache_sizes(value)[:3]):
            raise ShapeError(f"key {key} and value {value} must have the same shape, but for the size of a head")
        if differ(_cache_sizes(call, "value", value).depth, call.cache_sizes(call.values[0]).depth):
            raise ShapeError(f"value {value} and value {call.values[0]} must have heads of one size")
        if differ(sizes.depth, query.depth):
            raise ShapeError(
                f"query {call.query} has heads of size {query.depth} (num_heads={call.heads}), but key {key} of size "
                f"{sizes.depth} (num_key_value_heads={call.kv_heads})"
            )
        if call.block_table is None and differ(sizes.batch, query.batch if count == 1 else 1):
            wanted = f"the batch size of query {call.query}" if count == 1 else "batch size 1, as one of a list"
            raise ShapeError(f"key {key} must have {wanted}")
        for name, x in (("key", key), ("value", value)):
            if call.dequantisations:
                require_dtype(f"with antiquant_scale, {name}", x, _QUANTISED, "an int8")
            elif x.dtype not in FLOATING:
                raise DTypeError(
                    f"{name} {x} must be a floating-point tensor; an int8 cache needs the antiquant_scale of "
                    "IncreFlashAttention or FusedInferAttentionScore"
                )


def _check_rope(call: Types) -> None:
    query, key = call.query_rope, call.key_rope
    if query is None and key is None:
        return
    if query is None or key is None:
        raise OperatorError("query_rope and key_rope go together; give both or neither")
    if len(call.keys) > 1 or call.key_prefix is not None or call.dequantisations:
        raise UnsupportedError(
            "key_rope can't run with a list of keys, a shared prefix or a quantised cache: no board does"
        )
    require_float("query_rope", query)
    require_float("key_rope", key)
    own = check_heads("query_rope", query, call.layout, "num_heads", call.heads)
    require_shape("query_rope", query, shape_in(call.layout, call.sizes._replace(depth=own.depth)), "as query is")
    if not may_equal(_cache_sizes(call, "key_rope", key), call.cache_sizes(call.keys[0])._replace(depth=own.depth)):
        raise ShapeError(f"key_rope {key} must be as key {call.keys[0]} is, with heads of size {own.depth}")


def _check_prefix(call: Types) -> int:
    """The number of shared keys that stand before each batch's own, or -1."""
    key, value = call.key_prefix, call.value_prefix
    if key is None and value is None:
        return 0
    if key is None or value is None:
        raise OperatorError("key_shared_prefix and value_shared_prefix go together; give both or neither")
    by_token = any(x.granularity not in (Granularity.CHANNEL, Granularity.HEAD) for x in call.dequantisations)
    if (
        by_token
        or call.is_packed
        or any(x is not None for x in (call.block_table, call.query_padding, call.kv_padding))
    ):
        raise UnsupportedError(
            "a shared prefix can't run on the CPU with packed sequences, a paged cache, padding or scales by token"
        )
    length = check_heads("key_shared_prefix", key, call.layout, "num_key_value_heads", call.kv_heads).length
    for name, prefix, x in (("key", key, call.keys[0]), ("value", value, call.values[0])):
        wanted = shape_in(call.layout, call.cache_sizes(x)._replace(batch=1, length=length))
        require_shape(f"{name}_shared_prefix", prefix, wanted, f"one batch with the heads of {name} {x}")
        require_dtype(f"{name}_shared_prefix", prefix, {x.dtype}, f"{name}'s kind of")
    if call.prefix_length is None:
        return length
    integer_scalar("actual_shared_prefix_len", call.prefix_length)
    return max(
        _lengths("actual_shared_prefix_len", call.prefix_length, 1, [length], f"key_shared_prefix {key}") or [-1]
    )


def _check_quantisation(call: Types, batch: int, columns: int) -> None:
    if call.quant_offset is not None and call.quant_scale is None:
        raise OperatorError("quant_offset2 needs quant_scale2")
    for name, x in (("quant_scale2", call.quant_scale), ("quant_offset2", call.quant_offset)):
        if x is not None:
            channels = product((call.heads, call.cache_sizes(call.values[0]).depth))
            if not _one_or(x.size, channels):
                raise ShapeError(f"{name} {x} must have 1 element, or N*D = {channels}")
    for how, cache in zip(call.dequantisations, (call.keys[0], call.values[0]), strict=False):
        for name, x in (("scale", how.scale), ("offset", how.offset)):
            if x is not None:
                _check_factors(call, how, f"{how.prefix}_{name}", x, call.cache_sizes(cache), (batch, columns))


def _check_factors(
    call: Types, how: Dequantisation[TensorType], name: str, x: TensorType, cache: Sizes, keys: tuple[int, int]
) -> None:
    """Check a scale or an offset of a quantised cache. `keys` has the number of sequences and the longest's length."""
    require_float(name, x)
    kind, heads, (batch, columns) = how.granularity, call.kv_heads, keys
    has_rows = how.row is None or (x.rank and not differ(x.shape[0], 2))
    shape = x.shape if how.row is None else x.shape[1:]
    if kind in (Granularity.SLOT, Granularity.SLOT_AND_HEAD) and call.block_table is None:
        raise OperatorError(f"{how.prefix}_mode={kind.value} needs a paged cache")
    if kind is Granularity.CHANNEL:
        fits = _one_or(product(shape), product((heads, cache.depth)))
        wanted = "[2], [2, Nkv*D], [2, Nkv, D] or [2, Nkv, 1, D]" if how.row is not None else "of 1 or Nkv*D elements"
    elif kind is Granularity.TOKEN:
        fits = may_equal(shape, (1, batch, -1)[-max(len(shape), 2) :]) and not 0 <= shape[-1] < columns
        wanted = "[B, Skv] or [1, B, Skv]" if how.row is None else "[2, B, Skv]"
    elif kind is Granularity.TOKEN_AND_HEAD:
        fits, wanted = may_equal(shape, (batch, heads, -1)) and not 0 <= shape[-1] < columns, "[B, Nkv, Skv]"
    elif kind is Granularity.HEAD:
        fits, wanted = may_equal(shape, (heads,)), "[Nkv]"
    elif kind is Granularity.SLOT:
        fits, wanted = may_equal(shape, (cache.batch, cache.length)), "[blocks, block_size]"
    else:
        fits, wanted = may_equal(shape, cache[:3]), "[blocks, Nkv, block_size]"
    if not (has_rows and fits):
        raise ShapeError(
            f"{name} {x} must be {wanted} for {how.prefix}_mode={kind.value}, with B = {batch}, Nkv = {heads}, "
            f"Skv = {columns} and D = {cache.depth}" + ": the key's, then the value's" * (how.row is not None)
        )
    if call.is_packed and call.block_table is None and kind in (Granularity.TOKEN, Granularity.TOKEN_AND_HEAD):
        raise UnsupportedError(f"{name} can't hold scales by token for packed keys: no board takes them")


def _lengths(name: str, x: TensorType | None, batch: int, most: Sequence[int], of: str) -> list[int] | None:
    """The lengths that count, if they are known. `most` has one bound for all batches, or one for each."""
    if x is None:
        return None
    require_integer(name, x)
    if x.rank > 1 or (x.size != 1 and 0 <= x.size < batch):
        raise ShapeError(f"{name} {x} must be a vector with one length for all batches, or one for each of {batch}")
    if x.value is None:
        return None
    lengths: list[int] = x.value.ravel().tolist()
    if len(lengths) == 1:
        lengths *= max(batch, len(most))
    elif batch >= 0:
        del lengths[batch:]
    else:
        return None
    for index, length in enumerate(lengths):
        bound = most[index % len(most)]
        if length < 0 or length > bound >= 0:
            valid = f"0 to {bound}" if bound >= 0 else "0 or more"
            raise OutOfRangeError(f"{name} holds {length}, out of range (valid are {valid}) for {of}")
    return lengths


def _check_padding(name: str, x: TensorType | None, lengths: list[int] | None, capacity: int, of: str) -> None:
    padding, longest = None if x is None else integer_scalar(name, x), max(lengths or [0])
    if padding is not None and padding + longest > capacity >= 0:
        raise OutOfRangeError(f"{name} {padding} with a length of {longest} is out of range for {of}")


def _check_batched(call: Types) -> tuple[int, int, int]:
    """The number of sequences, and of the queries and the keys that a mask must cover; -1 for what is open."""
    batch, _, rows, _ = call.sizes
    if call.decodes is False:
        lengths = _lengths(call.query_lengths_name, call.query_lengths, batch, [rows], f"query {call.query}")
        _check_padding("query_padding_size", call.read_query_padding, lengths, rows, f"query {call.query}")
    if call.block_table is not None:
        return batch, rows, _check_pages(call, batch)
    capacities = [call.cache_sizes(key).length for key in call.keys]
    of = f"key {call.keys[0]}" if len(capacities) == 1 else "that batch's key"
    lengths = _lengths(call.kv_lengths_name, call.kv_lengths, batch, capacities, of)
    _check_padding("kv_padding_size", call.read_kv_padding, lengths, capacities[0], of)
    return batch, rows, max(capacities if len(capacities) == 1 or call.kv_lengths is None else lengths or [-1])


def _check_pages(call: Types, batch: int) -> int:
    """The number of keys that a mask must cover, or -1."""
    table, cache, block_size = call.block_table, call.keys[0], call.block_size
    assert table is not None
    if call.kv_lengths is None or block_size <= 0:
        raise OperatorError(f"block_table needs {call.kv_lengths_name} and a block_size above 0")
    blocks, _, rows, _ = call.cache_sizes(cache)
    if differ(rows, block_size):
        raise ShapeError(f"key {cache} has blocks of {rows} tokens, but block_size is {block_size}")
    require_integer("block_table", table)
    require_rank("block_table", table, 2)
    require_shape("block_table", table, (batch, table.shape[1]), "a row of blocks for each batch")
    capacity, of = product((table.shape[1], block_size)), f"block_table {table} with blocks of {block_size}"
    lengths = _lengths(call.kv_lengths_name, call.kv_lengths, table.shape[0], [capacity], of)
    if lengths and table.value is not None:
        used = table.value[np.arange(table.shape[1]) * block_size < np.array(lengths)[:, None]]
        require_in_range("block_table", TensorType.of(used), 0, blocks, f"the blocks of key {cache}")
    return max(lengths or [-1])


def _check_packed(call: Types) -> tuple[int, int, int]:
    """As `_check_batched`, for sequences that lie end to end."""
    if call.query_lengths is None or call.kv_lengths is None:
        names = f"{call.query_lengths_name} and {call.kv_lengths_name}"
        raise OperatorError(f"layout {call.layout} needs {names}, as cumulative ends")
    if any(x is not None for x in (call.pse_shift, call.query_padding, call.kv_padding)):
        raise UnsupportedError(f"layout {call.layout} can't run on the CPU with a bias of the scores or with padding")
    require_rank(call.query_lengths_name, call.query_lengths, 1)
    batch = call.query_lengths.shape[0]
    rows = _longest(call.query_lengths_name, call.query_lengths, batch, call.sizes.length, f"query {call.query}")
    if call.block_table is not None:
        return batch, rows, _check_pages(call, batch)
    tokens = call.cache_sizes(call.keys[0]).length
    return batch, rows, _longest(call.kv_lengths_name, call.kv_lengths, batch, tokens, f"key {call.keys[0]}")


def _longest(name: str, ends: TensorType, batch: int, tokens: int, of: str) -> int:
    """The length of the longest sequence, given each one's cumulative end; or -1."""
    require_integer(name, ends)
    require_shape(name, ends, (batch,), "one end for each sequence")
    require_in_range(name, ends, 0, tokens + 1 if tokens >= 0 else 2**63, f"the tokens of {of}")
    if ends.value is None:
        return -1
    lengths = np.diff(ends.value.astype(np.int64), prepend=0)
    if (lengths < 0).any():
        raise OutOfRangeError(f"{name} falls, but in layout TND it holds each sequence's cumulative end")
    return int(lengths.max(initial=0))


def _check_mask(call: Types, batch: int, rows: int, columns: int) -> None:
    mask, mode, decodes = call.mask, call.sparse_mode, call.decodes
    if mask is not None:
        require_dtype("atten_mask", mask, _MASKS, "a bool")
    if decodes is None:
        return
    if call.has_compressed_mask and not decodes:
        shape = (1, 1, *(COMPRESSED_WITH_PREFIX if mode == 6 else COMPRESSED))
        if mask is None or not (2 <= mask.rank <= 4 and may_equal(mask.shape, shape[-mask.rank :])):
            wanted = "of shape [3072, 2048]" if mode == 6 else "np.triu(np.ones((2048, 2048), bool), 1)"
            raise ShapeError(
                f"sparse_mode {mode} needs the compressed atten_mask, {wanted}, whatever the lengths are"
                + ("" if mask is None else f"; atten_mask {mask} is not that")
            )
    elif (mask := call.full_mask) is not None:
        sizes = call.mask_shape
        if not (
            len(sizes) == 4
            and _one_or(sizes[0], batch)
            and _one_or(sizes[1], call.heads if decodes or call.trains else 1)
            and not (0 <= sizes[2] < rows or 0 <= sizes[3] < columns)
        ):
            raise ShapeError(
                f"atten_mask {mask} must be {'[B, Skv]' if decodes else '[Sq, Skv]'}, [B or 1, Sq, Skv] or "
                f"[B or 1, 1, Sq, Skv], with B = {batch} and at least Sq = {rows} and Skv = {columns}"
            )
    elif mode in (1, 5) and not decodes and (call.mask is None or 0 not in (batch, rows, columns)):
        raise OperatorError(f"sparse_mode {mode} needs an atten_mask")
