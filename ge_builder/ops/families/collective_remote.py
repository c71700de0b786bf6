"""Operators on remote memory and embedding tables. They build, dump and save, and only a board runs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ge_builder.ir import UNKNOWN_RANK, Attr, Port, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.collective.base import GROUP, MOVABLE


class _Remote(Op):
    any_rank = any_dtype = True

    @property
    def has_effect(self) -> bool:
        return True

    def infer(self, *operands: Any) -> list[TensorType]:
        dtypes = [port.dtypes or () for port in self.proto.outputs]
        return [TensorType(min(allowed) if len(allowed) == 1 else self.dtype, UNKNOWN_RANK) for allowed in dtypes]


def _remote(
    name: str, doc: str, inputs: Sequence[Port], outputs: Sequence[Port], attrs: Sequence[Attr], **members: Any
) -> None:
    refuses = {
        inputs[0].name: "it addresses a board's memory or embedding tables, so the operator only builds and dumps"
    }
    define(name, _Remote, doc, Proto(inputs, outputs, attrs), refuses=refuses, **members)


_ADDRESS, _INT64, _UINT64 = {d.INT64, d.UINT64}, {d.INT64}, {d.UINT64}
_DTYPE, _TAG = Attr("dtype", d.Type), Attr("tag", d.Int)
_INSERT, _FLAGS = Attr("insert_option", d.Int, 0), Attr("flags", d.Int, 0)
_WORLD = Attr("group", d.String, "hccl_world_group")
_SIZES = [Attr("max_num", d.Int), Attr("embedding_dim", d.Int)]
_KEYS = [Input("table_id", {d.INT32}), Input("keys", _INT64)]
_VALUES = Port("values", frozenset({d.FLOAT}))
_PAIRING = [Port(name, frozenset(_INT64)) for name in ("indices", "num_uniqued", "ps_segments", "ps_segments_num")]

_remote(
    "HcomGatherAllToAllV",
    "Gather the memory that `addrinfo` lists, and exchange it as HcomAllToAllV does.",
    [
        Input("addrinfo", _UINT64),
        Input("addrinfo_count_per_rank", _INT64),
        Input("recv_counts", _INT64),
        Input("recv_displacements", _INT64),
    ],
    [Output("recv_data", MOVABLE), Output("gathered", MOVABLE)],
    [GROUP, _DTYPE, Attr("addr_length", d.Int)],
    family="collective",
)
_remote("HcomRemoteRead", "Read other ranks' memory.", [Input("remote", _ADDRESS)], [Output("local", d.ALL)], [_DTYPE])
_remote(
    "HcomRemoteRefRead",
    "Read other ranks' memory into `cache_var`.",
    [Input("remote", _UINT64), Input("cache_var", _UINT64), Input("local_offset", _UINT64)],
    [Output("cache_var", _UINT64)],
    [_DTYPE],
)
_remote("HcomRemoteWrite", "Write to other ranks' memory.", [Input("remote", _ADDRESS), Input("local", d.ALL)], [], [])
_remote(
    "HcomRemoteScatterWrite",
    "Write parts of `local` to other ranks' memory.",
    [Input("remote", _ADDRESS), Input("local", d.ALL), OptionalInput("local_offset", _UINT64)],
    [],
    [],
)
_remote(
    "HcomRemoteLookup",
    "Look `keys` up in a remote embedding table.",
    [Input("keys", _INT64), Input("table_id", d.INDEX)],
    [_VALUES],
    [_TAG, _INSERT, *_SIZES],
)
_remote(
    "HcomCollRemoteLookup",
    "Look `keys` up in a remote embedding table, together with the ranks of `group`.",
    _KEYS,
    [_VALUES],
    [_TAG, _INSERT, _WORLD, *_SIZES, _FLAGS],
)
_remote(
    "HcomCollRemoteUpdate",
    "Update a remote embedding table, together with the ranks of `group`.",
    [*_KEYS, _VALUES],
    [],
    [_TAG, _WORLD, *_SIZES],
)
_remote(
    "HcomCollRemoteLookupPaired",
    "HcomCollRemoteLookup that also gives what HcomCollRemoteUpdatePaired needs.",
    _KEYS,
    [_VALUES, *_PAIRING],
    [_TAG, _INSERT, _WORLD, *_SIZES, _FLAGS],
)
_remote(
    "HcomCollRemoteUpdatePaired",
    "HcomCollRemoteUpdate on the results of HcomCollRemoteLookupPaired.",
    [*_KEYS, _VALUES, *_PAIRING],
    [],
    [_TAG, _WORLD, *_SIZES],
)
