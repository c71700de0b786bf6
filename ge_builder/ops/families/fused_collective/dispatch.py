"""Send each token to the ranks of its experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError
from ge_builder.ir import Attr, DataType, Proto, TensorType, Value, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.fused_collective.base import arithmetic, nothing, reshaped, size_of, vector
from ge_builder.ops.families.fused_collective.distribute import (
    ELASTIC,
    FIRST_VERSION,
    GLOBAL_BS,
    LATER,
    LAYOUT,
    MASK,
    ONLY_A3,
    Distribute,
)
from ge_builder.ops.families.quant.steps import cast
from ge_builder.ops.indexing.work import Load, Routed, Work
from ge_builder.ops.inference.rules import require_float, require_shape

_INT32, _FLOAT = {d.INT32}, {d.FLOAT}
_ASSIST_WIDTH, _RANKS_PER_SERVER = 128, 8


def _padded(parts: Expansion, x: Value, rows: Any) -> Value:
    """`x` with zeros after it, up to `rows` rows."""
    missing = arithmetic(parts, "Sub", rows, size_of(parts, x, 0))
    paddings = reshaped(parts, vector(parts, 0, missing, *(0, 0) * (x.type.rank - 1)), x.type.rank, 2)
    others = (size_of(parts, x, axis) for axis in range(1, x.type.rank))
    return reshaped(parts, parts.call("Pad", x, paddings), rows, *others)


class _Dispatch(Distribute):
    choices = {"quant_mode": (0, 2), "expert_token_nums_type": (0, 1)}

    def result_dtypes(self, x: TensorType, *others: Any) -> Sequence[DataType]:
        return d.INT8 if self.quant_mode else x.dtype, d.FLOAT, d.INT32, d.INT64, d.INT32, d.INT32, d.FLOAT

    def unspecified(self, *operands: Any) -> Mapping[int, str]:
        rows, opaque = "the rows past the received tokens", "the elements of an output that is only for the combine"
        scales = rows if self.quant_mode else "the scales without quant_mode"
        return {0: rows, 1: scales} | dict.fromkeys((2, 4, 5, 6), opaque)

    def lengths(self, step: Any, tokens: Any, k: Any, has_scales: bool) -> tuple[Any, Any, Any]:
        """The rows of `expand_x`, and the lengths of the index and of `ep_recv_count`; `step` does the arithmetic."""
        ranks, is_first = self.ep_world_size, self.index_port == "expand_idx"
        everyone = self.global_bs or step("Mul", tokens, ranks)
        rows = step("Mul", everyone, step("Minimum", k, self.local_experts))
        if self.is_shared:
            senders = -(-ranks // self.shared_ranks.step)
            rows = step("Mul", self.global_bs // ranks or tokens, senders)
        listed = ranks * self.local_experts
        spare = step("FloorDiv", step("Mul", step("Mul", everyone, k), 2 * ranks), _RANKS_PER_SERVER)
        counts = step("Add", spare, listed) if is_first or has_scales else listed
        return rows, step("Mul", tokens, k) if is_first else step("Mul", rows, _ASSIST_WIDTH), counts

    def infer(self, x: TensorType, *others: Any) -> list[TensorType]:
        named = self.named((x, *others))
        self.check_tokens(named)
        require_float("x", x)
        require_shape("x", x, (named["expert_ids"].shape[0], -1), "a token for each row of expert_ids")
        if named["scales"] is not None:
            if not self.quant_mode:
                raise OperatorError("scales smooth the tokens before they are quantised, so they need quant_mode=2")
            experts = len(self.shared_ranks) + self.moe_expert_num
            require_shape(
                "scales", named["scales"], (experts, x.shape[1]), "a row for each expert, the shared ones first"
            )
        steps = {"Add": sizes.plus, "Mul": sizes.times, "Minimum": sizes.least, "FloorDiv": sizes.floor_quotient}
        has_scales = named["expert_scales"] is not None
        tokens, k = named["expert_ids"].shape
        rows, index, counts = self.lengths(lambda name, a, b: steps[name](a, b), tokens, k, has_scales)
        vectors = rows, index, self.local_experts, counts, self.tp_world_size, rows if has_scales else 0
        shapes = (rows, x.shape[1]), *((length,) for length in vectors)
        return [TensorType(*pair) for pair in zip(self.result_dtypes(x), shapes, strict=True)]

    def work(self, load: Load, x: TensorType, expert_ids: TensorType, *_: object) -> Work:
        (tokens, k), y = expert_ids.shape, self.results[0]
        ranks, shared = self.ep_world_size, self.shared_expert_rank_num
        rows = tokens * ranks * (self.shared_expert_num / shared if self.is_shared else k / (ranks - shared))
        return Work(
            others=expert_ids.size,
            shares={"expand_x": min(rows / max(y.shape[0], 1), 1), self.index_port: 0},
            routes=Routed(rows, 1 if self.is_shared else self.moe_expert_num),
            exchanged=self.copies(y, expert_ids),
        )

    def expand(self, parts: Expansion, x: Value, ids: Value, scales: Any, mask: Any, weights: Any, *others: Any) -> Any:
        ranks, slots = self.ep_world_size, self.ep_world_size * self.per_rank
        shape = size_of(parts, ids, 0), size_of(parts, ids, 1)
        rows, index_length, counts_length = self.lengths(
            lambda *step: arithmetic(parts, *step), *shape, weights is not None
        )
        if scales is not None and self.shared_ranks:
            shared = np.arange(self.shared_expert_rank_num).repeat(self.per_rank) // self.shared_ranks.step
            scales = parts.call("Gather", scales, np.append(shared, np.arange(self.moe_expert_num) + shared[-1] + 1))
        routing = {"expert_num": slots, "active_expert_range": [0, slots], "expert_tokens_num_type": 1}
        tokens, index, counts, token_scales = parts.call(
            "MoeInitRoutingV3",
            x,
            self._slots(parts, ids, mask),
            scales,
            expert_tokens_num_flag=True,
            quant_mode=1 if self.quant_mode else -1,
            **routing,
        )
        counts = reshaped(parts, counts, ranks, self.per_rank)
        # A spare column for each token makes this call differ between ranks that disagree on the most tokens.
        spare = reshaped(parts, vector(parts, 0, 0, 0, self.global_bs // ranks or shape[0]), 2, 2)
        arriving = self.collective(parts, "HcomAllToAll", parts.call("Pad", counts, spare))
        arriving = parts.call("Slice", arriving, [0, 0], [ranks, self.local_experts])
        per_rank = [parts.call("ReduceSum", matrix, [1]) for matrix in (counts, arriving)]
        tokens = self.exchange(parts, tokens, *per_rank)
        token_scales = self.exchange(parts, token_scales, *per_rank) if self.quant_mode else None
        tokens, token_scales, _, totals = parts.call(
            "MoeReRouting", tokens, arriving, token_scales, expert_token_num_type=self.expert_token_nums_type
        )
        ends = parts.call(
            "Cumsum", reshaped(parts, parts.call("Transpose", arriving, [1, 0]), ranks * self.local_experts), 0
        )
        return [
            _padded(parts, tokens, rows),
            _padded(parts, token_scales, rows),
            _padded(parts, index, index_length),
            totals,
            _padded(parts, cast(parts, ends, d.INT32), counts_length),
            parts.const(np.zeros(self.tp_world_size, np.int32)),
            nothing(parts, d.FLOAT) if weights is None else parts.call("Fill", vector(parts, rows), np.float32(0)),
        ]

    def _slots(self, parts: Expansion, ids: Value, mask: Value | None) -> Any:
        """Each copy's destination, as rank * `per_rank` + expert, with a further column for each shared expert.

        A copy that stays here gets the mark of a finished row. The gather refuses an id that is out of range.
        """
        first, stays = self.shared_expert_rank_num * self.per_rank, self.ep_world_size * self.per_rank
        table = np.minimum(np.arange(self.all_experts + (mask is not None), dtype=np.int32) + first, stays)
        slots = parts.call("Gather", table, self.active_ids(parts, ids, mask))
        if not self.shared_ranks:
            return slots
        shape = vector(parts, size_of(parts, ids, 0), len(self.shared_ranks))
        shared = parts.call("BroadcastTo", np.array(self.shared_ranks, np.int32) * self.per_rank, shape)
        if mask is not None:
            flags = parts.call("Unsqueeze", mask, axes=[1]) if mask.type.rank == 1 else mask
            shared = parts.call("SelectV2", parts.call("ReduceAny", flags, [1], keep_dims=True), shared, stays)
        return parts.call("ConcatV2", [slots, shared], 1)


def _dispatch(index_port: str, inputs: Sequence[Any] = (), attrs: Sequence[Attr] = ()) -> Proto:
    return Proto(
        [
            Input("x", d.HALVES),
            Input("expert_ids", _INT32),
            OptionalInput("scales", _FLOAT),
            MASK,
            OptionalInput("expert_scales", _FLOAT),
            *inputs,
        ],
        [
            Output("expand_x", d.HALVES | {d.INT8}),
            Output("dynamic_scales", _FLOAT),
            Output(index_port, _INT32),
            Output("expert_token_nums", {d.INT64}),
            Output("ep_recv_count", _INT32),
            Output("tp_recv_count", _INT32),
            Output("expand_scales", _FLOAT),
        ],
        [*LAYOUT, Attr("quant_mode", d.Int, 0), GLOBAL_BS, Attr("expert_token_nums_type", d.Int, 1), *attrs],
    )


class MoeDistributeDispatch(_Dispatch):
    """Send each token of x to its k experts, which lie in equal runs on the ranks of `group_ep`.

    `expand_x` holds the tokens that arrive, sorted by expert, rank and token, and is padded to global_bs * min(k, this
    rank's experts) rows. `global_bs` is the most tokens of a rank times the ranks, or 0 if all have equally many.
    `expert_token_nums` is GroupedMatmul's `group_list`: sizes, or cumulative ends if `expert_token_nums_type` is 0.
    `quant_mode` 2 applies `DynamicQuant`, smoothed by each expert's row of `scales`. Tokens that `x_active_mask` leaves
    out stay here. Pass `expand_idx` and `ep_recv_count` to `MoeDistributeCombine`, and read neither.
    """

    index_port = "expand_idx"
    proto = _dispatch(index_port)
    refuses = FIRST_VERSION


class MoeDistributeDispatchV2(_Dispatch):
    """`MoeDistributeDispatch` for `MoeDistributeCombineV2`, with `assist_info_for_combine` in place of `expand_idx`.

    The ids from `moe_expert_num` on name the zero, copy and constant experts, in that order, whose tokens stay here.
    The first `shared_expert_rank_num` ranks hold equally many copies of each of `shared_expert_num` shared experts,
    which get every token; the other ranks hold the routed experts. `comm_alg` chooses only a board's route.
    """

    index_port = "assist_info_for_combine"
    proto = _dispatch(index_port, [ELASTIC], LATER)
    refuses = ONLY_A3 | {"elastic_info": "only an A3 takes it"}
