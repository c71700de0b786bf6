"""The tensor-parallel layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ge_builder.compiler.quantization.products import QuantizedWeight
from ge_builder.compiler.shares import length
from ge_builder.error import InvalidValueError, ShardingError
from ge_builder.es import GraphBuilder, TensorHolder, name_scope
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.parallel import _linear
from ge_builder.parallel._attention import attend, split_heads
from ge_builder.parallel._caches import KvCache
from ge_builder.parallel._experts import choose, routed
from ge_builder.parallel._group import shape_of, size_on
from ge_builder.parallel._sharding import Sharding
from ge_builder.parallel._weights import Linear, Parts, as_linear, linear_parts, zeros

_Activation = Callable[[TensorHolder], TensorHolder]
_Table = TensorHolder | QuantizedWeight[TensorHolder]
_TOKENS = -2


class TensorParallel(Sharding):
    """Adds one rank's part of each layer to a graph.

    A layer takes a name, its input and its full weights: arrays or `Weight`s, [outputs, inputs] as in PyTorch, each
    alone or in a `Linear` with its bias and any scales. The name becomes a `name_scope`, and the rank's part of each
    weight becomes a variable under that scope, which graphs of one Session share. `dtype` converts float weights as
    they are loaded.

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
        super().__init__(builder, rank, world_size, group, dtype)
        self._sequence_parallel = sequence_parallel and world_size > 1
        self._token_counts: list[int] | TensorHolder | None = None
        self._tables: list[tuple[Linear, _Table]] = []

    def column_linear(
        self, name: str, x: TensorHolder, linear: Any, *, gather: bool = False, group_list: TensorHolder | None = None
    ) -> TensorHolder:
        """This rank's columns of x @ weight.T + bias; with `gather`, all of them.

        With `group_list`, the weight is a stack of experts, x is [rows, inputs] sorted by expert and whole on every
        rank, and `group_list`, int64 [experts], says where each expert's rows end.
        """
        with name_scope(name) as path:
            full = linear_parts(path, linear, is_stack=group_list is not None)
            x = self.gather_tokens(x) if group_list is None else x
            y = _linear.linear(self._group, path, x, full.rows(self._part(path, full.outputs, "outputs")), group_list)
            return self._group.all_gather(y, -1, self._group.shares(full.outputs)) if gather else y

    def row_linear(
        self, name: str, x: TensorHolder, linear: Any, *, group_list: TensorHolder | None = None
    ) -> TensorHolder:
        """x @ weight.T + bias, from this rank's columns of x, as `column_linear` gives them."""
        with name_scope(name) as path:
            full = linear_parts(path, linear, is_stack=group_list is not None)
            columns = self._part(path, full.inputs, "inputs")
            if group_list is None:
                return self._row(path, x, full, columns)
            return self._group.all_reduce(self._term(path, x, full, columns, group_list))

    def embedding(self, name: str, ids: TensorHolder, table: Any) -> TensorHolder:
        """table[ids], with the vocabulary split. An id outside it is an error."""
        with name_scope(name) as path:
            if (full := linear_parts(path, table)).bias is not None:
                raise InvalidValueError(f"{path}: an embedding has no bias; pass the table alone")
            if full.weight.dtype in (DataType.DT_INT8, DataType.DT_INT4):
                _linear.require_scale(path, full)
            held, part = self._table(path, table, full, None)
            vectors_last = [*range(1, len(shape_of(path, ids)) + 1), 0]
            if isinstance(held, QuantizedWeight):
                return self.split_tokens(_linear.lookup(self._group, ids, held, part, full.outputs))

            def gather(found: TensorHolder) -> TensorHolder:
                return ge.Transpose(ge.GatherV2(held, found, 1), vectors_last)

            if self.world_size == 1:
                return gather(ids)
            return self._sum(self._group.masked_lookup(ids, part, full.outputs, gather, [-1]))

    def output_head(self, name: str, x: TensorHolder, table: Any, *, gather: bool = True) -> TensorHolder:
        """The logits x @ table.T + bias, or without `gather` this rank's. An embedding's very `table` is held once."""
        with name_scope(name) as path:
            full = linear_parts(path, table)
            _linear.require_fit(path, x, full)
            x, (held, part) = self.gather_tokens(x), self._table(path, table, full, x.dtype)
            if isinstance(held, QuantizedWeight):
                bias = _linear.hold_bias(self._group, path, full.rows(part), held.dtype)
                logits = self._group.products.linear(x, held, bias)
            else:
                logits = _linear.matmul(
                    x, held, _linear.hold_bias(self._group, path, full.rows(part)), transposed=False
                )
            return self._group.all_gather(logits, -1, self._group.shares(full.outputs)) if gather else logits

    def gated_mlp(
        self, name: str, x: TensorHolder, gate: Any, up: Any, down: Any, *, activation: _Activation | None = None
    ) -> TensorHolder:
        """down(activation(gate(x)) * up(x)); the activation defaults to SiLU."""
        with name_scope(name) as path:
            layers = [linear_parts(path, linear) for linear in (gate, up, down)]
            hidden, part = self._gated(path, self.gather_tokens(x), layers, activation)
            return self._row(f"{path}.down", hidden, layers[2], part)

    def moe(
        self,
        name: str,
        x: TensorHolder,
        router: Any,
        gate: Any,
        up: Any,
        down: Any,
        *,
        top_k: int | None = None,
        normalize: bool = True,
        activation: _Activation | None = None,
        shared: Sequence[Any] | None = None,
    ) -> TensorHolder:
        """A mixture of experts, each a `gated_mlp`, with every expert's hidden units split.

        `gate`, `up` and `down` are stacks, [experts, outputs, inputs], or lists with one layer for each expert. A token
        goes to the `top_k` experts by the softmax of the linear layer `router`; with `normalize`, their weights sum
        to 1. `router` may instead be a function from the tokens, [tokens, hidden], to their weights and their experts,
        both [tokens, k]. `shared` is the (gate, up, down) of an expert that every token passes through as well.
        """
        with name_scope(name) as path:
            layers = [linear_parts(path, linear, is_stack=True) for linear in (gate, up, down)]
            if len(set(counts := [layer.weight.shape[0] for layer in layers])) > 1:
                raise InvalidValueError(f"{path}: gate, up and down have {counts} experts; they must agree")
            x = self.gather_tokens(x)
            _linear.require_fit(path, x, layers[0])
            rows = x if len(shape_of(path, x)) == 2 else ge.Reshape(x, [-1, layers[0].inputs])

            def experts(copies: TensorHolder, ends: TensorHolder) -> TensorHolder:
                hidden, part = self._gated(path, copies, layers, activation, ends)
                return self._term(f"{path}.down", hidden, layers[2], part, ends)

            weights, chosen = choose(self._group, path, rows, router, counts[0], top_k, normalize=normalize)
            y = routed(rows, weights, chosen, counts[0], experts)
            if shared is not None:
                if not isinstance(shared, list | tuple) or len(shared) != 3:
                    raise InvalidValueError(f"{path}: shared must be the three layers (gate, up, down)")
                common = [linear_parts(f"{path}.shared", linear) for linear in shared]
                hidden, part = self._gated(f"{path}.shared", rows, common, activation)
                y += self._term(f"{path}.shared.down", hidden, common[2], part)
            return self._sum(y if rows is x else self._group.products.shaped(y, x, -1, [layers[2].outputs]))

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
        query_norm: Any = None,
        key_norm: Any = None,
        norm_epsilon: float = 1e-6,
    ) -> TensorHolder:
        """Self-attention of x, [tokens, hidden] or [batch, tokens, hidden], with the heads split.

        `scale` defaults to 1 / sqrt(head size). `rotary` is (cos, sin), each [1 or batch, 1, tokens, width], for the
        first `width` elements of each head. Before it come `query_norm` and `key_norm`. Each is the scale of an RMS
        norm, of one head's size or of all heads' together, or a function of [batch, heads, tokens, head size].
        """
        with name_scope(name) as path:
            q, k, v, o = (linear_parts(path, linear) for linear in (query, key, value, output))
            kv_heads = heads if kv_heads is None else kv_heads
            size = max(1, q.outputs // max(heads, 1))
            queries, keys = split_heads(self._group, path, heads, kv_heads, size)
            _require_sizes(path, f"{heads} heads of {size}", heads * size, query=q.outputs, output=o.inputs)
            _require_sizes(path, f"{kv_heads} KV heads of {size}", kv_heads * size, key=k.outputs, value=v.outputs)
            parts = [q.rows(queries.rows), k.rows(keys.rows), v.rows(keys.rows)]
            y = attend(
                self._group,
                path,
                _linear.project(self._group, f"{path}.qkv", self.gather_tokens(x), parts),
                (queries, keys),
                like=k.weight,
                scale=size**-0.5 if scale is None else scale,
                causal=causal,
                norms=(query_norm, key_norm),
                epsilon=norm_epsilon,
                rotary=rotary,
                cache=cache,
            )
            return self._row(f"{path}.output", y, o, queries.rows)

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

    def _table(self, path: str, table: Any, full: Parts, dtype: DataType | None) -> tuple[_Table, slice]:
        """This rank's tokens. A float table has one in each column, since a head reads them all at every step."""
        part, given = self._part(path, full.outputs, "vocabulary entries"), as_linear(table)
        for known, held in self._tables:
            is_same = known.weight is given.weight and known.scale is given.scale and known.offset is given.offset
            if is_same and (
                not isinstance(held, QuantizedWeight) or (held.w8a8 == full.w8a8 and dtype in (None, held.dtype))
            ):
                return held, part
        if full.scales is None:
            held = self._group.variable(f"{path}.weight", full.weight[part].T)
        else:
            held = _linear.hold_quantized(self._group, path, full.rows(part).columns(slice(0, full.inputs)), dtype)
        self._tables.append((given, held))
        return held, part

    def _gated(
        self,
        path: str,
        x: TensorHolder,
        layers: Sequence[Parts],
        activation: _Activation | None,
        group_list: TensorHolder | None = None,
    ) -> tuple[TensorHolder, slice]:
        """This rank's hidden units of a gated MLP, and which they are."""
        gate, up, down = layers
        _require_sizes(path, f"gate's {gate.outputs} outputs", gate.outputs, up=up.outputs, down=down.inputs)
        part = self._part(path, gate.outputs, "hidden units")
        both = _linear.project(self._group, f"{path}.gate_up", x, [gate.rows(part), up.rows(part)], group_list)
        if activation is None:
            return ge.SwiGlu(both), part
        gates, ups = ge.SplitV(both, [length(part)] * 2, -1, 2)
        return activation(gates) * ups, part

    def _term(
        self, path: str, x: TensorHolder, full: Parts, columns: slice, group_list: TensorHolder | None = None
    ) -> TensorHolder:
        """This rank's term of a product whose inputs are split. Only rank 0's has the bias."""
        if (width := shape_of(path, x)[-1]) not in (-1, length(columns)):
            raise ShardingError(
                f"{path}: rank {self.rank} of {self.world_size} takes its {length(columns)} of the weight's "
                f"{full.inputs} inputs, but x has {width}; pass what column_linear gives without gather, "
                "and a weight that is [outputs, inputs]"
            )
        own = full.columns(columns)
        if self.rank and full.bias is not None:
            own = replace(own, bias=zeros(full.bias.shape, full.bias))
        return _linear.linear(self._group, path, x, own, group_list, is_split=True)

    def _row(self, path: str, x: TensorHolder, full: Parts, columns: slice) -> TensorHolder:
        y = self._sum(self._term(path, x, replace(full, bias=None), columns))
        bias = _linear.hold_bias(self._group, path, full, None if full.scales is None else y.dtype)
        return y if bias is None else y + bias  # after the sum, so once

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
