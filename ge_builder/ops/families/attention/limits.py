"""What an A2 asks of an attention call beyond what is computable, and where its result is not defined."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ge_builder.ir import Array
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops import declare as d
from ge_builder.ops.families.attention import masks
from ge_builder.ops.families.attention.call import COMPRESSED, UNLIMITED, Granularity
from ge_builder.ops.families.attention.rules import Types
from ge_builder.ops.inference.rules import differ

_LATENT = 512
"""The head size of DeepSeek's compressed cache."""


def _has_layout(call: Types) -> bool:
    """Whether the sizes can be read. A call that `infer` refuses as unsupported may not have been checked."""
    caches = (*call.keys[:1], *call.values[:1])
    fit = all(x.rank == len(call.cache_layout(x)) for x in caches)
    return fit and len(caches) == 2 and call.kv_heads > 0 and call.query.rank == len(call.layout)


def open_points(call: Types) -> Iterator[str]:
    """One phrase for each way in which the result depends on the board's tiling or on CANN's release."""
    if not _has_layout(call):
        return
    is_windowed = call.decode_window is not None or (call.sparse_mode == 4 and call.pre_tokens < UNLIMITED)
    if call.decodes is not False and call.query_rope is None and is_windowed:
        seen = "every key" if call.decode_window is None else f"the last {call.decode_window} keys"
        yield f"with pre_tokens={call.pre_tokens} a decode step sees {seen} here, and CANN's sources disagree"
    mask = call.full_mask
    elements = mask.value if call.decodes is False and mask is not None and mask.rank >= 2 else None
    if elements is not None and not masks.is_additive(elements):
        yield from _undefined_rows(call, elements)


def board_limits(call: Types) -> Iterator[str]:
    """One phrase for each limit that the call breaks."""
    if not _has_layout(call):
        return
    caches = (*call.keys, *call.values)
    yield from _sizes(call)
    yield from _masks(call)
    if any(x.dtype in FLOATING and x.dtype is not call.query.dtype for x in caches) and not call.dequantisations:
        yield "query, key and value differ in dtype"
    if not call.trains:
        for more in (_pages, _padding, _quantisation, _latent):
            yield from more(call)


def _sizes(call: Types) -> Iterator[str]:
    batch, heads, _, depth = call.sizes
    value_depth = call.cache_sizes(call.values[0]).depth
    for name, size, most in (("num_heads", call.heads, 256), ("the head size", depth, 512)):
        if size > most:
            yield f"{name} is {size}, and a board takes at most {most}"
    if call.trains:
        if 0 <= depth < value_depth:
            yield f"value has heads of size {value_depth}, and a board takes none larger than key's {depth}"
        return
    if (ratio := call.heads // call.kv_heads) > (128 if call.query_rope is not None else 64):
        yield f"{ratio} query heads share a key head, and a board takes at most 64, or 128 with query_rope"
    is_aligned = depth < 0 or depth % (32 if call.query.dtype is d.INT8 else 16) == 0
    if batch > (most := 65536 if is_aligned or call.decodes else 128):
        yield f"the batch size is {batch}, and with heads of size {depth} a board takes at most {most}"
    if len(call.keys) > 256:
        yield f"key is a list of {len(call.keys)}, and a board takes at most 256"
    if call.decodes is False and call.layout in ("BSH", "BSND") and min(heads, depth) > 0 and heads * depth > 65535:
        yield f"N*D is {heads * depth}, and in layout {call.layout} a board takes at most 65535"
    if min(depth, value_depth) < 0 or call.query_rope is not None:
        return
    if call.is_packed and (depth, value_depth) not in ((128, 128), (192, 128), (192, 192)):
        yield f"key and value have heads of {depth} and {value_depth}, and TND takes 128 and 128, or 192 and 128 or 192"
    elif depth != value_depth and (depth, value_depth) != (192, 128):
        yield f"key and value have heads of {depth} and {value_depth}, and only 192 and 128 may differ on a board"


def _masks(call: Types) -> Iterator[str]:
    mode, mask = call.sparse_mode, call.mask
    if call.is_packed and not call.trains and (mode in (1, 2) or call.full_mask is not None):
        yield "packed sequences take only sparse_mode 0 without a mask, 3 or 4"
    if mask is None:
        return
    if mask.dtype is d.FLOAT16:
        conflicts = {
            "bfloat16 inputs": call.query.dtype is d.BF16,
            f"inner_precise {call.inner_precise}": call.inner_precise != 1,
            "pse_shift": call.pse_shift is not None and call.query.dtype is d.FLOAT16,
            f"sparse_mode {mode}": mode >= 2,
            "an int8 output": call.quant_scale is not None,
            "a decode step": call.decodes,
        }
        if found := [name for name, applies in conflicts.items() if applies]:
            yield f"a float16 atten_mask does not go with {' or '.join(found)}; use a bool mask"
    if (elements := mask.value) is None or mask.rank < 2:
        return
    if call.full_mask is None:
        if mask.shape[-2:] == COMPRESSED and not masks.is_causal(elements):
            yield "the compressed atten_mask must be 1 strictly above the diagonal and 0 elsewhere"
        return
    if masks.is_additive(elements):
        yield "atten_mask has negative values, but it is no additive bias: 1 hides and 0 keeps"


def _undefined_rows(call: Types, elements: Array) -> Iterator[str]:
    """Where a constant full mask leaves the result to the board's tiling."""
    before, after, _ = call.band
    is_own = call.block_table is None and call.key_prefix is None and not call.is_packed
    sizes = (call.sizes.length, call.cache_sizes(call.keys[0]).length) if is_own else (-1, -1)
    rows, columns = (size if size >= 0 else full for size, full in zip(sizes, elements.shape[-2:], strict=True))
    if call.sparse_mode == 0 and call.band.bounded and masks.shows_outside(elements, rows, columns, before, after):
        yield (
            f"atten_mask leaves keys visible outside pre_tokens={call.pre_tokens} and next_tokens="
            f"{call.next_tokens}, which are hidden here and undefined on a board; pass sparse_mode=1 for the mask "
            "alone, or hide them in it"
        )
    elif call.inner_precise < 2 and call.query_lengths is None and masks.hides_a_row(elements, rows, columns):
        yield "atten_mask hides a whole row, which gives 0 here and is undefined on a board; pass inner_precise=2 for 0"


def _pages(call: Types) -> Iterator[str]:
    if call.block_table is None:
        return
    key, size = call.keys[0], call.block_size
    unit = 32 if key.dtype is d.INT8 else 16
    if call.decodes is False and not call.is_packed and call.query_rope is None and not 0 <= call.sizes.length <= 16:
        unit = 128
    if size > (most := 1024 if call.is_packed else 512) or size % unit:
        yield f"block_size is {size}, and this call takes a multiple of {unit} up to {most} on a board"
    if key.rank == 3 and key.shape[2] > 65535:
        yield f"a token of the paged key has {key.shape[2]} elements, and a board takes at most 65535"


def _padding(call: Types) -> Iterator[str]:
    if call.kv_padding is not None and call.read_kv_padding is None:
        yield f"kv_padding_size is ignored without {call.kv_lengths_name}, with a paged cache and with a list of keys"
    if call.query_padding is not None and call.read_query_padding is None and not call.decodes:
        yield "query_padding_size is ignored without actual_seq_lengths, and with a paged cache"
    lengths = None if call.query_lengths is None else call.query_lengths.value
    if call.decodes and call.kv_lengths is None and lengths is not None and (lengths > 1).any():
        yield "a decode step ignores actual_seq_lengths; the keys' lengths go in actual_seq_lengths_kv"


def _quantisation(call: Types) -> Iterator[str]:
    if call.quant_scale is not None and (offset := call.quant_offset) is not None:
        if offset.dtype is not call.quant_scale.dtype or differ(offset.size, call.quant_scale.size):
            yield "quant_scale2 and quant_offset2 differ in dtype or size"
        if _has_rows_outside_band(call):
            yield "quant_offset2 is given although some rows fall wholly outside the band"
    if not call.dequantisations:
        return
    key, value = call.dequantisations
    kinds = (key.granularity, value.granularity)
    if kinds[0] != kinds[1] and kinds != (Granularity.CHANNEL, Granularity.TOKEN):
        yield "key_antiquant_mode and value_antiquant_mode differ, and are not 0 and 1"
    if (key.offset is None) != (value.offset is None):
        yield "only one of key_antiquant_offset and value_antiquant_offset is given"
    if key.row is None and call.decodes is False and (call.sizes.length > 16 or max(kinds) > Granularity.TOKEN):
        yield "with several queries, key_antiquant_scale goes with at most 16 of them, and with modes 0 and 1"
    if call.keys[0].dtype in d.FLOAT8S:
        yield "an A2 has no float8 cache"


def _latent(call: Types) -> Iterator[str]:
    """The limits of DeepSeek's forms, and of the other forms that only some layouts have."""
    _, heads, rows, depth = call.sizes
    if call.sink is not None and (not call.is_packed or call.cache_sizes(call.values[0]).depth > 128):
        yield "learnable_sink goes only with packed sequences and values of at most 128"
    if call.output_layout in ("NBSD", "NTD") and (call.query_rope is None or differ(depth, _LATENT)):
        yield f"the output layout {call.output_layout} goes only with query_rope and heads of size {_LATENT}"
    if call.query_rope is None or call.query_rope.rank != call.query.rank:
        return
    if differ(width := call.query_rope.shape[-1], 64 * heads if call.layout == "BSH" else 64):
        yield f"the last axis of query_rope is {width}, and a board takes 64 for each head"
    if depth >= 0 and depth not in (128, _LATENT):
        yield f"the head size is {depth}, and with query_rope a board takes 128 or {_LATENT}"
    elif depth == 128 and not call.is_packed:
        yield "query_rope with heads of size 128 goes only with packed sequences"
    elif depth == _LATENT:
        is_short = call.is_packed or rows <= 16
        if call.block_table is None or call.kv_heads != 1 or call.heads & (call.heads - 1) or not is_short:
            yield (
                f"query_rope with heads of size {_LATENT} needs a paged cache, one key head, a power of two of query "
                "heads and at most 16 queries in a sequence"
            )


def _has_rows_outside_band(call: Types) -> bool:
    """As far as the shapes and any constant lengths tell."""
    before, after, from_end = call.band
    lengths = []
    for given, size, is_cumulative in (
        (call.read_query_lengths, call.sizes.length, call.is_packed),
        (call.kv_lengths, call.cache_sizes(call.keys[0]).length, call.is_packed and call.block_table is None),
    ):
        known = np.array([size]) if given is None else given.value
        if known is None or (known < 0).any():
            return False
        known = known.ravel().astype(np.int64)
        if not call.is_packed:
            known = known[: max(call.sizes.batch, 1)]
        lengths.append(np.diff(known, prepend=0) if is_cumulative else known)
    if len({len(known) for known in lengths} - {1}) > 1 or call.key_prefix is not None:
        return False
    rows, columns = lengths
    shift = columns - rows if from_end else 0 * rows
    first_is_out = after is not None and (shift + after < 0).any()
    return bool(first_is_out or (before is not None and (rows + shift - before > columns).any()))
