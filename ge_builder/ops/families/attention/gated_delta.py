"""Linear attention by the gated delta rule."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OutOfRangeError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work
from ge_builder.ops.inference.rules import (
    require_float,
    require_in_range,
    require_integer,
    require_rank,
    require_shape,
)


class RecurrentGatedDeltaRule(Op):
    """For each token and value head: S = S * exp(g) * exp(gk); S += beta * outer(v - S @ k, k); out = S @ q * scale.

    query and key are [T, Nk, Dk], value [T, Nv, Dv], beta and g [T, Nv] and gk [T, Nv, Dk]. Value head n reads key head
    n // (Nv / Nk). The sequences lie end to end, with the lengths `actual_seq_lengths`. `state` is [slots, Nv, Dv, Dk]
    and is written in place: S after token t goes to the slot ssm_state_indices[t]. A sequence starts from the slot of
    its first token, or of the last of its `num_accepted_tokens`. Tokens past the last sequence give 0 (a guess).
    """

    proto = Proto(
        [
            *(Input(name, {d.BF16}) for name in ("query", "key", "value", "beta", "state")),
            Input("actual_seq_lengths", {d.INT32}),
            Input("ssm_state_indices", {d.INT32}),
            OptionalInput("g", {d.FLOAT}),
            OptionalInput("gk", {d.FLOAT}),
            OptionalInput("num_accepted_tokens", {d.INT32}),
        ],
        [Output("out", {d.BF16}), Output("state", {d.BF16})],
        [Attr("scale_value", d.Float, 1.0)],
    )
    notes = ("Warns of more than 256 heads, of heads larger than 256 and of a sequence of more than 8 tokens.",)
    moves = ("state",)

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [operands[2].dtype, operands[4].dtype]

    def infer(self, *operands: Any) -> list[TensorType]:
        query, _, value, _, state, lengths, slots, _, _, accepted = operands
        for name, x, rank in (("query", query, 3), ("value", value, 3), ("actual_seq_lengths", lengths, 1)):
            require_rank(name, x, rank)
        (tokens, key_heads, key_depth), (_, heads, depth) = query.shape, value.shape
        shapes = [query.shape, query.shape, (tokens, heads, depth), (tokens, heads), (-1, heads, depth, key_depth)]
        shapes += [lengths.shape, (tokens,), (tokens, heads), (tokens, heads, key_depth), lengths.shape]
        for port, x, shape in zip(self.proto.inputs, operands, shapes, strict=True):
            if x is not None:
                (require_integer if d.INT32 in (port.dtypes or ()) else require_float)(port.name, x)
                require_shape(port.name, x, shape, f"for query {query} and value {value}")
        if not key_heads or (min(heads, key_heads) > 0 and heads % key_heads):
            raise ShapeError(f"the heads of query {query} must divide those of value {value}")
        if (counts := lengths.value) is not None:
            if (counts < 0).any() or counts.sum() > tokens >= 0:
                raise OutOfRangeError(f"actual_seq_lengths must be lengths that fit into the tokens of query {query}")
            if slots.value is not None:
                used = TensorType.of(slots.value[: counts.sum()])
                require_in_range("ssm_state_indices", used, 0, state.shape[0], f"the slots of state {state}")
            taken = None if accepted is None else accepted.value
            if taken is not None and ((counts > 0) & ((taken < 1) | (taken > counts))).any():
                raise OutOfRangeError("num_accepted_tokens must be from 1 to each sequence's length")
        return [value, state]

    def limits(self, query: TensorType, _: object, value: TensorType, *others: Any) -> Iterator[str]:
        if max(*query.shape[1:], *value.shape[1:]) > 256:
            yield "a board takes at most 256 heads, of at most 256 elements"
        if (lengths := others[2].value) is not None and (lengths > 8).any():
            yield f"a sequence has {lengths.max()} tokens, and a board takes at most 8"

    def work(self, load: Load, query: TensorType, key: TensorType, value: TensorType, *others: Any) -> Work:
        """For each token, the state is decayed, read by the key, updated and read by the query."""
        elements, state = value.size * key.shape[-1], others[1]
        sequences = min(others[2].size, value.shape[0]) / max(state.shape[0], 1)
        return Work(3 * elements, value.dtype, others=elements, shares={"state": min(sequences, 1)})

    def index_rule(self, *_: object) -> IndexRule:
        outputs = {"out": "_ (g r) e", "state": "_ (g r) e _"}
        inputs = {"query": "_ g _", "key": "_ g _", "value": "_ (g r) e", "state": outputs["state"]}
        return IndexRule(
            inputs | {"beta": "_ (g r)", "g": "_ (g r)", "gk": "_ (g r) _"}, outputs, linear=["value state"]
        )

    def kernel(self, query: Array, key: Array, value: Array, beta: Array, state: Array, *others: Any) -> list[Array]:
        lengths, slots, g, gk, accepted = others
        query, key = (x.repeat(value.shape[1] // x.shape[1], 1) for x in (query * self.scale_value, key))
        out, start = np.zeros_like(value), 0
        for number, length in enumerate(lengths.tolist()):
            if not length:
                continue
            memory = widened(state[slots[start + (0 if accepted is None else accepted[number] - 1)]]).copy()
            for t in range(start, start := start + length):
                if g is not None:
                    memory *= np.exp(g[t])[:, None, None]
                if gk is not None:
                    memory *= np.exp(gk[t])[:, None]
                memory += (value[t, :, :, None] - memory @ key[t, :, :, None]) * (beta[t, :, None] * key[t])[:, None]
                state[slots[t]], out[t] = memory, (memory @ query[t, :, :, None])[..., 0]
        if start < len(out):
            self.warn_of_guess(f"the {len(out) - start} tokens past the last sequence give 0")
        return [out, state]
