# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `collective_remote`."""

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


def HcomCollRemoteLookup(
    table_id: TensorLike,
    keys: TensorLike,
    *,
    tag: int,
    max_num: int,
    embedding_dim: int,
    insert_option: int = 0,
    group: str = "hccl_world_group",
    flags: int = 0,
) -> TensorHolder:
    """Look `keys` up in a remote embedding table, together with the ranks of `group`.

    - `table_id` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only
      builds and dumps.
    """
    return _cast(TensorHolder, _call(_prototype("HcomCollRemoteLookup"), (table_id, keys), {"tag": tag, "max_num": max_num, "embedding_dim": embedding_dim, "insert_option": insert_option, "group": group, "flags": flags}))


@_several_outputs
class HcomCollRemoteLookupPairedOutput(_NamedTuple):
    """The outputs of `HcomCollRemoteLookupPaired`."""

    values: TensorHolder
    indices: TensorHolder
    num_uniqued: TensorHolder
    ps_segments: TensorHolder
    ps_segments_num: TensorHolder


def HcomCollRemoteLookupPaired(
    table_id: TensorLike,
    keys: TensorLike,
    *,
    tag: int,
    max_num: int,
    embedding_dim: int,
    insert_option: int = 0,
    group: str = "hccl_world_group",
    flags: int = 0,
) -> HcomCollRemoteLookupPairedOutput:
    """HcomCollRemoteLookup that also gives what HcomCollRemoteUpdatePaired needs.

    - `table_id` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only
      builds and dumps.
    """
    return HcomCollRemoteLookupPairedOutput(*_call(_prototype("HcomCollRemoteLookupPaired"), (table_id, keys), {"tag": tag, "max_num": max_num, "embedding_dim": embedding_dim, "insert_option": insert_option, "group": group, "flags": flags}))


def HcomCollRemoteUpdate(
    table_id: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    *,
    tag: int,
    max_num: int,
    embedding_dim: int,
    group: str = "hccl_world_group",
) -> TensorHolder:
    """Update a remote embedding table, together with the ranks of `group`.

    - `table_id` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only
      builds and dumps.
    """
    return _cast(TensorHolder, _call(_prototype("HcomCollRemoteUpdate"), (table_id, keys, values), {"tag": tag, "max_num": max_num, "embedding_dim": embedding_dim, "group": group}))


def HcomCollRemoteUpdatePaired(
    table_id: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    indices: TensorLike,
    num_uniqued: TensorLike,
    ps_segments: TensorLike,
    ps_segments_num: TensorLike,
    *,
    tag: int,
    max_num: int,
    embedding_dim: int,
    group: str = "hccl_world_group",
) -> TensorHolder:
    """HcomCollRemoteUpdate on the results of HcomCollRemoteLookupPaired.

    - `table_id` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only
      builds and dumps.
    """
    return _cast(TensorHolder, _call(_prototype("HcomCollRemoteUpdatePaired"), (table_id, keys, values, indices, num_uniqued, ps_segments, ps_segments_num), {"tag": tag, "max_num": max_num, "embedding_dim": embedding_dim, "group": group}))


def HcomRemoteLookup(
    keys: TensorLike,
    table_id: TensorLike,
    *,
    tag: int,
    max_num: int,
    embedding_dim: int,
    insert_option: int = 0,
) -> TensorHolder:
    """Look `keys` up in a remote embedding table.

    - `keys` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only builds
      and dumps.
    """
    return _cast(TensorHolder, _call(_prototype("HcomRemoteLookup"), (keys, table_id), {"tag": tag, "max_num": max_num, "embedding_dim": embedding_dim, "insert_option": insert_option}))


def HcomRemoteRead(remote: TensorHolder, *, dtype: DataType) -> TensorHolder:
    """Read other ranks' memory.

    - `remote` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only builds
      and dumps.
    """
    return _cast(TensorHolder, _call(_prototype("HcomRemoteRead"), (remote,), {"dtype": dtype}))


def HcomRemoteRefRead(
    remote: TensorLike,
    cache_var: TensorLike,
    local_offset: TensorLike,
    *,
    dtype: DataType,
) -> TensorHolder:
    """Read other ranks' memory into `cache_var`.

    - `remote` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only builds
      and dumps.
    """
    return _cast(TensorHolder, _call(_prototype("HcomRemoteRefRead"), (remote, cache_var, local_offset), {"dtype": dtype}))


def HcomRemoteScatterWrite(
    remote: TensorLike,
    local: TensorLike,
    local_offset: TensorLike | None = None,
) -> TensorHolder:
    """Write parts of `local` to other ranks' memory.

    - `remote` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only builds
      and dumps.
    """
    return _cast(TensorHolder, _call(_prototype("HcomRemoteScatterWrite"), (remote, local, local_offset), {}))


def HcomRemoteWrite(remote: TensorLike, local: TensorLike) -> TensorHolder:
    """Write to other ranks' memory.

    - `remote` is refused on the CPU: it addresses a board's memory or embedding tables, so the operator only builds
      and dumps.
    """
    return _cast(TensorHolder, _call(_prototype("HcomRemoteWrite"), (remote, local), {}))
