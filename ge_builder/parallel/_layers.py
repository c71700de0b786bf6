"""The tensor-parallel layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ge_builder.compiler.shares import length, require_splittable, scaled, shard_heads
from ge_builder.error import InvalidValueError, ShardingError
from ge_builder.es import GraphBuilder, TensorHolder, name_scope
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.graph._weight import Weight
from ge_builder.parallel._attention import KvCache, attend
from ge_builder.parallel._group import Group, matmul, require_inputs, shape_of, size_on
from ge_builder.parallel._weights import Parts, linear_parts

_TOKENS = -2


class TensorParallel:
    """Adds one rank's part of each layer to a graph.

    A layer takes a name, its input and its full weights: arrays or `Weight`s, [outputs, inputs] as in PyTorch, each
    alone or in a `Linear` with its bias. The name becomes a `name_scope`, and the rank's part of each weight becomes
    a variable under that scope, which graphs of one Session share. `dtype` converts float weights as they are loaded.

    Layers take and give the same full activations on every rank. With `sequence_parallel`, each rank instead holds
    its part of the tokens (axis -2) between layers: they all-gather their input and reduce-scatter their output.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        rank: int,
        world_size: int,
        *,
        group: str = "hccl_world_group",
        dtype: DataType | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        self.builder, self.rank, self.world_size = builder, rank, world_size
        self._group = Group(builder, rank, world_size, group, dtype)
        self._sequence_parallel = sequence_parallel and world_size > 1
        self._token_counts: list[int] | TensorHolder | None = None
        self._tables: list[tuple[object, TensorHolder]] = []

    def replicated(self, name: str, weight: Any) -> TensorHolder:
        """A variable that every rank holds whole, such as a norm's scale."""
        with name_scope(name) as path:
            return self._group.variable(path, Weight.of(weight))

    def column_linear(self, name: str, x: TensorHolder, linear: Any, *, gather: bool = False) -> TensorHolder:
        """This rank's columns of x @ weight.T + bias; with `gather`, all of them."""
        with name_scope(name) as path:
            full = linear_parts(path, linear)
            y = self._group.linear(path, self.gather_tokens(x), *full.rows(self._part(path, full.outputs, "outputs")))
            return self._group.all_gather(y, -1, self._group.counts_of(full.outputs)) if gather else y

    def row_linear(self, name: str, x: TensorHolder, linear: Any) -> TensorHolder:
        """x @ weight.T + bias, from this rank's columns of x, as `column_linear` gives them."""
        with name_scope(name) as path:
            full = linear_parts(path, linear)
            return self._row(path, x, full, self._part(path, full.inputs, "inputs"))

    def embedding(self, name: str, ids: TensorHolder, table: Any) -> TensorHolder:
        """table[ids], with the vocabulary split. An id outside it is an error."""
        with name_scope(name) as path:
            if linear_parts(path, table).bias is not None:
                raise InvalidValueError(f"{path}: an embedding has no bias; pass the table alone")
            columns, part = self._table(path, table)
            vectors_last = [*range(1, len(shape_of(path, ids)) + 1), 0]

            def gather(found: TensorHolder) -> TensorHolder:
                return ge.Transpose(ge.GatherV2(columns, found, 1), vectors_last)

            if self.world_size == 1:
                return gather(ids)
            return self._sum(self._group.masked_lookup(ids, part, linear_parts(path, table).outputs, gather, [-1]))

    def output_head(self, name: str, x: TensorHolder, table: Any, *, gather: bool = True) -> TensorHolder:
        """The logits x @ table.T + bias, or without `gather` this rank's. An embedding's very `table` is held once."""
        with name_scope(name) as path:
            full = linear_parts(path, table)
            require_inputs(path, x, full.inputs)
            x, (columns, part) = self.gather_tokens(x), self._table(path, table)
            bias = None if full.bias is None else self._group.variable(f"{path}.bias", full.bias[part])
            logits = matmul(x, columns, bias, transposed=False)
            return self._group.all_gather(logits, -1, self._group.counts_of(full.outputs)) if gather else logits

    def gated_mlp(
        self,
        name: str,
        x: TensorHolder,
        gate: Any,
        up: Any,
        down: Any,
        *,
        activation: Callable[[TensorHolder], TensorHolder] | None = None,
    ) -> TensorHolder:
        """down(activation(gate(x)) * up(x)); the activation defaults to SiLU."""
        with name_scope(name) as path:
            g, u, d = (linear_parts(path, linear) for linear in (gate, up, down))
            width = g.outputs
            _require_sizes(path, f"gate's {width} outputs", width, up=u.outputs, down=d.inputs)
            part = self._part(path, width, "hidden units")
            both = self._group.project(f"{path}.gate_up", self.gather_tokens(x), [g.rows(part), u.rows(part)])
            if activation is None:
                hidden = ge.SwiGlu(both)
            else:
                gates, ups = ge.SplitV(both, [length(part)] * 2, -1, 2)
                hidden = activation(gates) * ups
            return self._row(f"{path}.down", hidden, d, part)

    def attention(
        self,
        name: str,
        x: TensorHolder,
        query: Any,
        key: Any,
        value: Any,
        output: Any,
        *,
        heads: int,
        kv_heads: int | None = None,
        scale: float | None = None,
        causal: bool = True,
        rotary: Sequence[TensorHolder] | None = None,
        cache: KvCache | None = None,
    ) -> TensorHolder:
        """Self-attention of x, [tokens, hidden] or [batch, tokens, hidden], with the heads split.

        `scale` defaults to 1 / sqrt(head size). `rotary` is (cos, sin), each [1 or batch, 1, tokens, head size].
        One token goes through IncreFlashAttention, and any other number through PromptFlashAttention.
        """
        with name_scope(name) as path:
            q, k, v, o = (linear_parts(path, linear) for linear in (query, key, value, output))
            kv_heads = heads if kv_heads is None else kv_heads
            q_part, kv_part = shard_heads(path, heads, kv_heads, self.rank, self.world_size)
            size = max(1, q.outputs // heads)
            _require_sizes(path, f"{heads} heads of {size}", heads * size, query=q.outputs, output=o.inputs)
            _require_sizes(path, f"{kv_heads} KV heads of {size}", kv_heads * size, key=k.outputs, value=v.outputs)
            q_rows, kv_rows = scaled(q_part, size), scaled(kv_part, size)
            parts = [q.rows(q_rows), k.rows(kv_rows), v.rows(kv_rows)]
            y = attend(
                self._group,
                path,
                self._group.project(f"{path}.qkv", self.gather_tokens(x), parts),
                (length(q_part), length(kv_part), size),
                like=k.weight,
                scale=size**-0.5 if scale is None else scale,
                causal=causal,
                rotary=rotary,
                cache=cache,
            )
            return self._row(f"{path}.output", y, o, q_rows)

    def split_tokens(self, x: TensorHolder) -> TensorHolder:
        """With `sequence_parallel`, this rank's tokens of a full `x`; otherwise `x`."""
        if not self._sequence_parallel:
            return x
        self._token_counts = self._group.counts(x, _TOKENS)
        return self._group.own_part(x, _TOKENS, self._token_counts)

    def gather_tokens(self, x: TensorHolder) -> TensorHolder:
        """With `sequence_parallel`, all the tokens, from the parts that the latest split left; otherwise `x`."""
        if not self._sequence_parallel:
            return x
        counts, own = self._token_counts, size_on(x, _TOKENS)
        if isinstance(counts, list) and own not in (-1, counts[self.rank]):
            raise ShardingError(
                f"{x} has {own} tokens, but the latest split left rank {self.rank} with {counts[self.rank]} of "
                f"{sum(counts)}; pass a full tensor through split_tokens, and give each sequence its own TensorParallel"
            )
        return self._group.all_gather(x, _TOKENS, counts)

    def _part(self, path: str, size: int, what: str) -> slice:
        require_splittable(path, size, what, self.world_size)
        return self._group.part(size)

    def _table(self, path: str, table: Any) -> tuple[TensorHolder, slice]:
        """This rank's tokens, one in each column, since an output head reads all of them at every step."""
        weight, _ = linear_parts(path, table)
        table = table[0] if isinstance(table, tuple) else table
        part = self._part(path, weight.shape[0], "vocabulary entries")
        columns = next((columns for known, columns in self._tables if known is table), None)
        if columns is None:
            columns = self._group.variable(f"{path}.weight", weight[part].T)
            self._tables.append((table, columns))
        return columns, part

    def _row(self, path: str, x: TensorHolder, full: Parts, columns: slice) -> TensorHolder:
        weight, bias = full
        if (width := shape_of(path, x)[-1]) not in (-1, length(columns)):
            raise ShardingError(
                f"{path}: rank {self.rank} of {self.world_size} takes its {length(columns)} of the weight's "
                f"{weight.shape[1]} inputs, but x has {width}; pass what column_linear gives without gather, "
                "and a weight that is [outputs, inputs]"
            )
        y = self._sum(self._group.linear(path, x, weight[:, columns]))
        return y if bias is None else y + self._group.variable(f"{path}.bias", bias)  # after the sum, so once

    def _sum(self, partial: TensorHolder) -> TensorHolder:
        if not self._sequence_parallel:
            return self._group.all_reduce(partial)
        self._token_counts = self._group.counts(partial, _TOKENS)
        return self._group.reduce_scatter(partial, _TOKENS, self._token_counts)


def _require_sizes(path: str, reason: str, expected: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if size != expected:
            raise ShardingError(
                f"{path}: {reason} need {expected} features in {name}, which has {size}; weights are [outputs, inputs]"
            )
