"""What makes an attention call computable, and what a board asks beyond that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, ShapeError, UnsupportedError
from ge_builder.ir import Array, TensorType
from ge_builder.ir.dtypes import FLOATING, INTEGRAL, from_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.families.attention.call import COMPRESSED, AttentionArgs, Sizes, sizes_of
from ge_builder.ops.inference.rules import (
    differ,
    integer_scalar,
    may_equal,
    product,
    require_dtype,
    require_float,
    require_in_range,
    require_integer,
    require_rank,
    require_shape,
)

Types = AttentionArgs[TensorType]
_MASKS = FLOATING | INTEGRAL | {d.BOOL}
_QUANTISED = d.dtypes("INT8 INT4")


def check_heads(name: str, x: TensorType, layout: str, attr: str, heads: int) -> Sizes:
    if x.rank != len(layout):
        raise ShapeError(f"{name} {x} must have {len(layout)} dimensions in layout {layout}")
    sizes = sizes_of(x.shape, layout, heads)
    if layout == "BSH" and x.shape[2] > 0 and x.shape[2] % heads:
        raise ShapeError(f"the last axis of {name} {x} does not divide into {attr}={heads} heads")
    if differ(sizes.heads, heads):
        raise ShapeError(f"{name} {x} has {sizes.heads} heads in layout {layout}, but {attr} is {heads}")
    return sizes


def check(call: Types) -> None:
    """Everything but the query's own shape."""
    _check_caches(call)
    _check_quantisation(call)
    if call.layout == "TND":
        _check_packed(call)
        _check_mask(call, -1, exact=False)
        return
    batch, _, rows, _ = call.sizes
    hint = f"; the keys' lengths go in {call.kv_lengths_name}" if call.decodes else ""
    _lengths("actual_seq_lengths", call.query_lengths, batch, [rows], f"query {call.query}{hint}")
    columns = _check_window(call) if call.block_table is None else _check_pages(call)
    _check_mask(call, columns, exact=call.block_table is None and len(call.keys) == 1)
    if (pse := call.pse_shift) is not None:
        require_float("pse_shift", pse)
        if not (
            pse.rank == 4
            and _one_or(pse.shape[0], batch)
            and not differ(pse.shape[1], call.heads)
            and not any(0 <= size < least for size, least in zip(pse.shape[2:], (rows, columns), strict=True))
        ):
            raise ShapeError(
                f"pse_shift {pse} must be [B or 1, N, at least Sq, at least Skv], which here are "
                f"{[batch, call.heads, rows, columns]}"
            )


def _one_or(size: int, full: int) -> bool:
    return size == 1 or not differ(size, full)


def _check_caches(call: Types) -> None:
    query, count = call.sizes, len(call.keys)
    if not count or count != len(call.values):
        raise OperatorError(f"key has {count} tensors and value {len(call.values)}; give both one, or one per batch")
    if count > 1 and (call.block_table is not None or call.layout == "TND"):
        raise OperatorError(f"key has {count} tensors, but a paged or TND cache is a single one")
    if count > 1 and differ(count, query.batch):
        raise ShapeError(f"key has {count} tensors; give one, or one for each batch of query {call.query}")
    for key, value in zip(call.keys, call.values, strict=True):
        if not may_equal(key.shape, value.shape):
            raise ShapeError(f"key {key} and value {value} must have the same shape")
        if call.block_table is not None and not (key.rank == 3 or (key.rank == 4 and call.layout == "BNSD")):
            raise ShapeError(
                f"key {key} is paged, so it must be [blocks, block_size, Nkv*D], or in layout BNSD also "
                "[blocks, Nkv, block_size, D]"
            )
        sizes = check_heads("key", key, call.cache_layout, "num_key_value_heads", call.kv_heads)
        if differ(sizes.depth, query.depth):
            raise ShapeError(
                f"query {call.query} has heads of size {query.depth} (num_heads={call.heads}), but key {key} of size "
                f"{sizes.depth} (num_key_value_heads={call.kv_heads})"
            )
        if call.block_table is None and differ(sizes.batch, query.batch if count == 1 else 1):
            wanted = f"the batch size of query {call.query}" if count == 1 else "batch size 1, as one of a list"
            raise ShapeError(f"key {key} must have {wanted}")
        for name, x in (("key", key), ("value", value)):
            if call.antiquant_scale is not None:
                require_dtype(f"with antiquant_scale, {name}", x, _QUANTISED, "an int8")
            elif x.dtype not in FLOATING:
                raise DTypeError(
                    f"{name} {x} must be a floating-point tensor; an int8 cache needs the antiquant_scale of "
                    "IncreFlashAttention or FusedInferAttentionScore"
                )


def _check_quantisation(call: Types) -> None:
    if call.quant_offset is not None and call.quant_scale is None:
        raise OperatorError("quant_offset2 needs quant_scale2")
    if call.antiquant_offset is not None and call.antiquant_scale is None:
        raise OperatorError("antiquant_offset needs antiquant_scale")
    depth = call.sizes.depth
    for name, x in (("quant_scale2", call.quant_scale), ("quant_offset2", call.quant_offset)):
        if x is not None and not _one_or(x.size, channels := product((call.heads, depth))):
            raise ShapeError(f"{name} {x} must have 1 element, or N*D = {channels}")
    for name, x in (("antiquant_scale", call.antiquant_scale), ("antiquant_offset", call.antiquant_offset)):
        channels = product((call.kv_heads, depth))
        if x is not None and (not x.rank or differ(x.shape[0], 2) or not _one_or(product(x.shape[1:]), channels)):
            raise ShapeError(
                f"{name} {x} must be [2], [2, Nkv*D], [2, Nkv, D] or [2, Nkv, 1, D], with Nkv = {call.kv_heads} and "
                f"D = {depth}: the key's, then the value's"
            )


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


def _check_window(call: Types) -> int:
    """The number of keys that a mask must cover, or -1."""
    capacities = [call.cache_sizes(key).length for key in call.keys]
    of = f"key {call.keys[0]}" if len(capacities) == 1 else "that batch's key"
    lengths = _lengths(call.kv_lengths_name, call.kv_lengths, call.sizes.batch, capacities, of)
    if call.kv_padding is not None:
        if call.kv_lengths is None:
            raise OperatorError(f"kv_padding_size needs {call.kv_lengths_name}")
        if len(capacities) > 1:
            raise UnsupportedError("kv_padding_size can't run on the CPU with a list of keys: that is not documented")
        padding, longest = integer_scalar("kv_padding_size", call.kv_padding), max(lengths or [0])
        if padding is not None and (padding < 0 or padding + longest > capacities[0] >= 0):
            raise OutOfRangeError(f"kv_padding_size {padding} with a length of {longest} is out of range for {of}")
    if len(capacities) == 1 or call.kv_lengths is None:
        return max(capacities)
    return max(lengths or [-1])


def _check_pages(call: Types) -> int:
    """The number of keys that a mask must cover, or -1."""
    table, cache, block_size = call.block_table, call.keys[0], call.block_size
    assert table is not None
    if call.kv_lengths is None or block_size <= 0:
        raise OperatorError(f"block_table needs {call.kv_lengths_name} and a block_size above 0")
    if call.kv_padding is not None:
        raise UnsupportedError("kv_padding_size can't run on the CPU with a paged cache: that is not documented")
    blocks, _, rows, _ = call.cache_sizes(cache)
    if differ(rows, block_size):
        raise ShapeError(f"key {cache} has blocks of {rows} tokens, but block_size is {block_size}")
    require_integer("block_table", table)
    require_rank("block_table", table, 2)
    require_shape("block_table", table, (call.sizes.batch, table.shape[1]), "a row of blocks for each batch")
    capacity, of = product((table.shape[1], block_size)), f"block_table {table} with blocks of {block_size}"
    lengths = _lengths(call.kv_lengths_name, call.kv_lengths, table.shape[0], [capacity], of)
    if lengths and table.value is not None:
        used = table.value[np.arange(table.shape[1]) * block_size < np.array(lengths)[:, None]]
        require_in_range("block_table", TensorType.of(used), 0, blocks, f"the blocks of key {cache}")
    return max(lengths or [-1])


def _check_packed(call: Types) -> None:
    if call.query_lengths is None or call.kv_lengths is None:
        raise OperatorError("layout TND needs actual_seq_lengths and actual_seq_lengths_kv, as cumulative ends")
    if any(x is not None for x in (call.full_mask, call.pse_shift, call.block_table, call.kv_padding)):
        raise UnsupportedError(
            "layout TND can't run on the CPU with a full mask, pse_shift, block_table or kv_padding_size: "
            "that is not documented"
        )
    for name, ends, of, x in (
        ("actual_seq_lengths", call.query_lengths, "query", call.query),
        ("actual_seq_lengths_kv", call.kv_lengths, "key", call.keys[0]),
    ):
        require_integer(name, ends)
        require_rank(name, ends, 1)
        require_shape(name, ends, call.query_lengths.shape, "one end for each sequence")
        require_in_range(name, ends, 0, x.shape[0] + 1 if x.shape[0] >= 0 else 2**63, f"the tokens of {of} {x}")
        if ends.value is not None and (ends.value[1:] < ends.value[:-1]).any():
            raise OutOfRangeError(f"{name} falls, but in layout TND it holds each sequence's cumulative end")


def _check_mask(call: Types, columns: int, *, exact: bool) -> None:
    mask, mode, decodes = call.mask, call.sparse_mode, call.decodes
    batch, _, rows, _ = call.sizes
    if mask is not None:
        require_dtype("atten_mask", mask, _MASKS, "a bool")
    if decodes is None:
        return
    if mode >= 2 and not decodes:
        if mask is None or not (2 <= mask.rank <= 4 and may_equal(mask.shape, (1, 1, *COMPRESSED)[-mask.rank :])):
            raise ShapeError(
                f"sparse_mode {mode} needs the compressed atten_mask, np.triu(np.ones((2048, 2048), bool), 1), "
                "whatever the lengths are" + ("" if mask is None else f"; atten_mask {mask} is not that")
            )
    elif (mask := call.full_mask) is not None:
        shape = (mask.shape[0], 1, *mask.shape[1:]) if mask.rank == 3 else mask.shape
        if mask.rank == 2:
            shape = (mask.shape[0], 1, 1, mask.shape[1]) if decodes else (1, 1, *mask.shape)
        if not (
            len(shape) == 4
            and _one_or(shape[0], batch)
            and _one_or(shape[1], call.heads if decodes else 1)
            and not differ(shape[2], rows)
            and not (differ(shape[3], columns) if exact else 0 <= shape[3] < columns)
        ):
            raise ShapeError(
                f"atten_mask {mask} must be {'[B, Skv]' if decodes else '[Sq, Skv]'}, [B or 1, Sq, Skv] or "
                f"[B or 1, 1, Sq, Skv], with B = {batch}, Sq = {rows} and Skv = {columns}"
            )
    elif mode == 1 and not decodes and (call.mask is None or 0 not in (batch, rows, columns)):
        raise OperatorError("sparse_mode 1 needs an atten_mask")


def board_limits(call: Types) -> Iterator[str]:
    if call.query.rank != len(call.layout):
        return
    ratio = call.heads // call.kv_heads
    for name, size, most in (("num_heads", call.heads, 256), ("the head size", call.sizes.depth, 512)):
        if size > most:
            yield f"{name} is {size}, and a board takes at most {most}"
    if ratio > 64:
        yield f"{ratio} query heads share a key head, and a board takes at most 64"
    if any(x.dtype in FLOATING and x.dtype is not call.query.dtype for x in (*call.keys, *call.values)):
        yield "query, key and value differ in dtype"
    if call.quant_scale is not None and (offset := call.quant_offset) is not None:
        if offset.dtype is not call.quant_scale.dtype or differ(offset.size, call.quant_scale.size):
            yield "quant_scale2 and quant_offset2 differ in dtype or size"
        if _has_rows_outside_band(call):
            yield "quant_offset2 is given although some rows fall wholly outside the band"
    if call.mask is not None and call.mask.dtype is d.FLOAT16:
        conflicts = {
            "bfloat16 inputs": call.query.dtype is d.BF16,
            f"inner_precise {call.inner_precise}": call.inner_precise != 1,
            "pse_shift": call.pse_shift is not None and call.query.dtype is d.FLOAT16,
            f"sparse_mode {call.sparse_mode}": call.sparse_mode >= 2,
            "an int8 output": call.quant_scale is not None,
            "a decode step": call.decodes,
        }
        if found := [name for name, applies in conflicts.items() if applies]:
            yield f"a float16 atten_mask does not go with {' or '.join(found)}; use a bool mask"
    if call.mask is not None and (mask := call.mask.value) is not None:
        if call.full_mask is None and mask.shape[-2:] == COMPRESSED and not _is_causal(mask):
            yield "the compressed atten_mask must be 1 strictly above the diagonal and 0 elsewhere"
        if call.full_mask is not None and call.mask.dtype in FLOATING and (mask < 0).any():
            yield "atten_mask has negative values, but it is no additive bias: 1 hides and 0 keeps"
        elif call.full_mask is not None and call.decodes is False and _shows_outside_band(call, mask):
            yield (
                f"atten_mask leaves keys visible outside pre_tokens={call.pre_tokens} and next_tokens="
                f"{call.next_tokens}, which are hidden here and undefined on a board; pass sparse_mode=1 for the mask "
                "alone, or hide them in it"
            )


def _shows_outside_band(call: Types, mask: Array) -> bool:
    before, after, _ = call.band
    if mask.ndim < 2 or not call.band.bounded:
        return False
    visible = mask < 1 if from_numpy(mask.dtype) in FLOATING else ~mask.astype(bool, copy=False)
    is_ahead = after is not None and np.triu(visible, after + 1).any()
    return bool(is_ahead or (before is not None and np.tril(visible, -before - 1).any()))


def _is_causal(mask: Array) -> bool:
    return bool((mask.astype(bool, copy=False) != np.tri(*COMPRESSED, dtype=bool)).all())


def _has_rows_outside_band(call: Types) -> bool:
    """As far as the shapes and any constant lengths tell."""
    before, after, from_end = call.band
    if not call.keys or call.keys[0].rank != len(call.cache_layout):
        return False
    lengths = []
    for given, size in (
        (call.query_lengths, call.sizes.length),
        (call.kv_lengths, call.cache_sizes(call.keys[0]).length),
    ):
        known = np.array([size]) if given is None else given.value
        if known is None or (known < 0).any():
            return False
        known = known.ravel().astype(np.int64)
        lengths.append(np.diff(known, prepend=0) if call.layout == "TND" else known[: max(call.sizes.batch, 1)])
    if len({len(known) for known in lengths} - {1}) > 1:
        return False
    rows, columns = lengths
    shift = columns - rows if from_end else 0 * rows
    first_is_out = after is not None and (shift + after < 0).any()
    return bool(first_is_out or (before is not None and (rows + shift - before > columns).any()))
