"""Bring the experts' results back to their tokens' ranks, and add them up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Attr, DataType, Proto, TensorType, Value, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.fused_collective.base import arithmetic, reshaped, size_of, vector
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
from ge_builder.ops.indexing.work import Load, Work
from ge_builder.ops.inference.rules import require_float, require_integer, require_rank, require_shape

_INT32, _FLOAT, _RESULTS = {d.INT32}, {d.FLOAT}, d.HALVES | {d.INT32}


class _Combine(Distribute):
    @property
    def reads_part_of(self) -> Sequence[str]:  # type: ignore[override]
        return "expand_x", self.index_port, "ep_send_counts", "tp_send_counts", "expand_scales"

    def result_dtypes(self, x: TensorType, *others: Any) -> Sequence[DataType]:
        return [x.dtype]

    def infer(self, x: TensorType, *others: Any) -> list[TensorType]:
        named = self.named((x, *others))
        self.check_tokens(named)
        require_float("expand_x", x)
        require_rank("expand_x", x, 2)
        ids = named["expert_ids"]
        for name, least in ((self.index_port, ids.size), ("ep_send_counts", self.ep_world_size * self.local_experts)):
            require_integer(name, named[name])
            if named[name].rank != 1 or 0 <= named[name].size < least:
                raise ShapeError(f"{name} {named[name]} must be the dispatch's output: a vector of {least} or more")
        y, constants = TensorType(x.dtype, (ids.shape[0], x.shape[1])), self.const_expert_num
        wanted = {"ori_x": y.shape} if self.copy_expert_num or constants else {}
        if constants:
            wanted |= {f"const_expert_alpha_{k}": (constants,) for k in (1, 2)}
            wanted["const_expert_v"] = (constants, x.shape[1])
        for name, shape in wanted.items():
            if named[name] is None:
                raise OperatorError(f"copy and constant experts need {name}")
            require_shape(name, named[name], shape)
        if (shared := named.get("shared_expert_x")) is not None:
            flat = TensorType(shared.dtype, (sizes.product(shared.shape[:-1]), *shared.shape[-1:]))
            require_shape("shared_expert_x", flat, y.shape, "a row for each token")
        return [y]

    def work(self, load: Load, x: TensorType, expert_ids: TensorType, *_: object) -> Work:
        copies = self.copies(x, expert_ids)
        shares = {"expand_x": min(copies.size / max(x.size, 1), 1), self.index_port: 0}
        return Work(others=2 * copies.size, shares=shares, exchanged=copies)

    def expand(
        self, parts: Expansion, x: Value, ids: Value, index: Value, ends: Value, weights: Value, *rest: Any
    ) -> Any:
        named, experts = self.named((x, ids, index, ends, weights, *rest)), self.ep_world_size * self.local_experts
        tokens, k, width = size_of(parts, ids, 0), size_of(parts, ids, 1), size_of(parts, x, 1)
        ends = cast(parts, parts.call("Slice", ends, [0], [experts]), d.INT64)
        starts = parts.call("Slice", parts.call("Pad", ends, [[1, 0]]), [0], [experts])
        counts = reshaped(parts, parts.call("Sub", ends, starts), self.local_experts, self.ep_world_size)
        used = parts.call("Slice", x, [0, 0], vector(parts, parts.call("Gather", ends, experts - 1), width))
        by_rank, _, _, leaving = parts.call("MoeReRouting", used, counts)
        returned = self.exchange(parts, by_rank, leaving, self.collective(parts, "HcomAllToAll", leaving))
        if columns := len(self.shared_ranks):
            k = arithmetic(parts, "Add", k, columns)
            weights = parts.call("PadV3", cast(parts, weights), [0, 0, 0, columns], np.float32(1))
        shared = named.get("shared_expert_x")
        return parts.call(
            "MoeFinalizeRoutingV2",
            parts.call("Unsqueeze", returned, axes=[0]),
            parts.call("Slice", index, [0], vector(parts, arithmetic(parts, "Mul", tokens, k))),
            x1=shared and reshaped(parts, shared, tokens, width),
            x2=self._local_terms(parts, named) if self.copy_expert_num or self.const_expert_num else None,
            scales=weights,
            drop_pad_mode=3,
        )

    def _local_terms(self, parts: Expansion, named: Mapping[str, Any]) -> Value:
        """What the copy and the constant experts add to each token, in float32."""
        ids = self.active_ids(parts, named["expert_ids"], named["x_active_mask"])
        before, weights = self.all_experts - self.const_expert_num, cast(parts, named["expert_scales"])

        def weighted(copies: float, constants: Value | None) -> Any:
            table = np.where(np.arange(before) < before - self.copy_expert_num, 0, copies).astype(np.float32)
            pieces = [table, *([cast(parts, constants)] if self.const_expert_num and constants else []), table[:1]]
            return parts.call("Mul", parts.call("Gather", parts.call("ConcatV2", pieces, 0), ids), weights)

        share = parts.call("ReduceSum", weighted(1, named["const_expert_alpha_1"]), [1], keep_dims=True)
        total: Value = parts.call("Mul", share, cast(parts, named["ori_x"]))
        if self.const_expert_num:
            rows = parts.call("ClipByValue", parts.call("Sub", ids, before), 0, self.const_expert_num - 1)
            shares = parts.call("Unsqueeze", weighted(0, named["const_expert_alpha_2"]), axes=[2])
            terms = parts.call("Mul", shares, parts.call("Gather", cast(parts, named["const_expert_v"]), rows))
            total = parts.call("Add", total, parts.call("ReduceSum", terms, [1]))
        return total


def _combine(index_port: str, inputs: Sequence[Any] = (), attrs: Sequence[Attr] = ()) -> Proto:
    return Proto(
        [
            Input("expand_x", _RESULTS),
            *(Input(name, _INT32) for name in ("expert_ids", index_port, "ep_send_counts")),
            Input("expert_scales", _FLOAT),
            OptionalInput("tp_send_counts", _INT32),
            MASK,
            OptionalInput("activation_scale", _FLOAT),
            OptionalInput("weight_scale", _FLOAT),
            OptionalInput("group_list", {d.INT64}),
            OptionalInput("expand_scales", _FLOAT),
            *inputs,
        ],
        [Output("x", d.HALVES)],
        [
            *LAYOUT,
            GLOBAL_BS,
            *(Attr(n, d.Int, 0) for n in ("out_dtype", "comm_quant_mode", "group_list_type")),
            *attrs,
        ],
    )


_NOT_COMBINED = {
    **ONLY_A3,
    **dict.fromkeys(
        ("activation_scale", "weight_scale", "group_list", "out_dtype", "group_list_type"), "it is reserved"
    ),
    "comm_quant_mode": "how the transfer is quantised differs by chip and algorithm",
}


class MoeDistributeCombine(_Combine):
    """Send the experts' results back the way that `MoeDistributeDispatch` brought the tokens, and add them up.

    x[i] = sum over j of expert_scales[i, j] * the result of expert expert_ids[i, j] for token i, summed in float32.
    `ep_send_counts` is the dispatch's `ep_recv_count`. A token that `x_active_mask` leaves out gives zeros.
    """

    index_port = "expand_idx"
    proto = _combine(index_port)
    refuses = _NOT_COMBINED | FIRST_VERSION


class MoeDistributeCombineV2(_Combine):
    """`MoeDistributeCombine` for `MoeDistributeDispatchV2`. Shared experts add their results with weight 1.

    These come from their ranks, or as `shared_expert_x`. A zero expert gives 0, a copy expert gives the token of
    `ori_x`, and constant expert c gives const_expert_alpha_1[c] * ori_x + const_expert_alpha_2[c] * const_expert_v[c].
    """

    index_port = "assist_info_for_combine"
    proto = _combine(
        index_port,
        [
            OptionalInput("shared_expert_x", _RESULTS),
            ELASTIC,
            *(OptionalInput(n, _RESULTS) for n in ("ori_x", "const_expert_alpha_1", "const_expert_alpha_2")),
            OptionalInput("const_expert_v", _RESULTS),
        ],
        LATER,
    )
    refuses = _NOT_COMBINED | {"elastic_info": "only an A3 takes it"}
