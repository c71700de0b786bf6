# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `kv_cache`."""

from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es._outputs import several_outputs as _several_outputs
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype

__ge_builder_generated__ = True
_Holders = list[TensorHolder]


def Scatter(var: TensorLike, indices: TensorLike, updates: TensorLike, *, reduce: str, axis: int = -1) -> TensorHolder:
    """Write a KV cache in place: updates[b] goes into var[b] along `axis`, from position indices[b] on.

    With indices of shape [n, 2], each row is (batch, position). `axis` is -2 for a BNSD cache and 1 for BSH or BSND.
    `reduce` is "update" or "none"; both overwrite. For PyTorch's scatter, see ScatterElements.
    """
    return _cast(TensorHolder, _call(_prototype("Scatter"), (var, indices, updates), {"reduce": reduce, "axis": axis}))


@_several_outputs
class ScatterPaKvCacheOutput(_NamedTuple):
    """The outputs of `ScatterPaKvCache`."""

    ref_key_cache: TensorHolder
    ref_value_cache: TensorHolder


def ScatterPaKvCache(
    key: TensorLike,
    key_cache: TensorLike,
    slot_mapping: TensorLike,
    value: TensorLike,
    value_cache: TensorLike,
    compress_lens: TensorLike | None = None,
    compress_seq_offset: TensorLike | None = None,
    seq_lens: TensorLike | None = None,
    *,
    cache_mode: str = "Norm",
    scatter_mode: str = "None",
    strides: _Ints = [1, 1],
    offsets: _Ints = [0, 0],
) -> ScatterPaKvCacheOutput:
    """Write a paged KV cache in place: token t of key and of value goes to the slot slot_mapping[t] of its cache.

    key and value are [tokens, N, D] and the caches [blocks, block_size, N, D]. A slot is block * block_size + row;
    the slots must be distinct.

    - `compress_lens`, `compress_seq_offset`, `seq_lens`, `cache_mode`, `scatter_mode`, `strides`, `offsets` are
      refused on the CPU: only the plain mode is documented.
    """
    return ScatterPaKvCacheOutput(*_call(_prototype("ScatterPaKvCache"), (key, key_cache, slot_mapping, value, value_cache, compress_lens, compress_seq_offset, seq_lens), {"cache_mode": cache_mode, "scatter_mode": scatter_mode, "strides": strides, "offsets": offsets}))
