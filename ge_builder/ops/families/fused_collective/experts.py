"""Expert parallelism: send each token to the ranks of its experts, and bring the results back.

A dispatch's outputs for its combine are opaque on a board, where they vary by chip and algorithm. Here they have an
A2's shapes, and begin with the index of `MoeInitRoutingV3` and with the cumulative counts by expert and then by rank.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import UNKNOWN_RANK, Attr, DataType, Proto, TensorType, Value, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.fused_collective.base import Fused, arithmetic, nothing, reshaped, size_of, vector
from ge_builder.ops.families.quant.limits import above
from ge_builder.ops.families.quant.steps import cast
from ge_builder.ops.inference.rules import require_float, require_in_range, require_integer, require_rank, require_shape

_INT32, _FLOAT, _RESULTS = {d.INT32}, {d.FLOAT}, d.HALVES | {d.INT32}
_MASK, _ELASTIC = OptionalInput("x_active_mask", {d.BOOL}), OptionalInput("elastic_info", _INT32)
_LAYOUT = [
    Attr("group_ep", d.String),
    *(Attr(name, d.Int) for name in ("ep_world_size", "ep_rank_id", "moe_expert_num")),
    Attr("group_tp", d.String, ""),
    *(Attr(name, d.Int, 0) for name in ("tp_world_size", "tp_rank_id", "expert_shard_type")),
    Attr("shared_expert_num", d.Int, 1),
    Attr("shared_expert_rank_num", d.Int, 0),
]
_GLOBAL_BS = Attr("global_bs", d.Int, 0)
_SPECIAL = ("zero_expert_num", "copy_expert_num", "const_expert_num")
_LATER = [Attr("comm_alg", d.String, ""), *(Attr(name, d.Int, 0) for name in _SPECIAL)]
_ONLY_A3 = dict.fromkeys(("shared_expert_rank_num", "expert_shard_type"), "only an A3 takes it")
_ASSIST_WIDTH, _RANKS_PER_SERVER = 128, 8


class _Distribute(Fused):
    method = "all_to_all"
    size_attr, rank_attr = "ep_world_size", "ep_rank_id"
    board_sizes = tuple(range(16, 257, 8))
    notes = (
        "An A2 takes 16 to 256 ranks in eights, 512 experts with 24 on a rank, 256 tokens of at most 7168 elements in "
        "multiples of 32, and k up to 16. No other operator may use the group.",
        "A `tp_world_size` above 1 is refused on the CPU: only an A3 takes it.",
    )
    comm_alg: str = ""
    zero_expert_num: int = 0
    copy_expert_num: int = 0
    const_expert_num: int = 0
    index_port: ClassVar[str]

    @property
    def group(self) -> str:
        return str(self.group_ep)

    @property
    def local_experts(self) -> int:
        return int(self.moe_expert_num // (self.ep_world_size - self.shared_expert_rank_num))

    @property
    def all_experts(self) -> int:
        """The number of valid ids, with those of the experts that need no rank."""
        return int(self.moe_expert_num + sum(getattr(self, name) for name in _SPECIAL))

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return {port.name: x for port, x in zip(self.proto.inputs, operands, strict=True)}

    def check_attrs(self) -> None:
        super().check_attrs()
        ranks = self.ep_world_size - self.shared_expert_rank_num
        if not 0 <= self.ep_rank_id < self.ep_world_size:
            raise OperatorError(f"ep_rank_id={self.ep_rank_id} must be from 0 to {self.ep_world_size - 1}")
        if ranks < 1 or self.moe_expert_num < 1 or self.moe_expert_num % ranks:
            raise OperatorError(
                f"moe_expert_num={self.moe_expert_num} must divide among the {ranks} ranks with experts"
            )
        if self.global_bs < 0 or self.global_bs % self.ep_world_size:
            raise OperatorError(
                f"global_bs={self.global_bs} must be 0, or the most tokens of a rank times ep_world_size"
            )
        if min(getattr(self, name) for name in _SPECIAL) < 0:
            raise OperatorError(f"{', '.join(_SPECIAL)} must not be negative")

    def limits(self, x: TensorType, expert_ids: TensorType, *others: Any) -> Iterator[str]:
        yield from super().limits()
        is_layered = self.comm_alg == "hierarchy"
        yield from above("moe_expert_num", self.moe_expert_num, 512)
        yield from above("the number of a rank's experts", self.local_experts * (not is_layered), 24)
        yield from above('ep_world_size with comm_alg="hierarchy"', self.ep_world_size * is_layered, 64)
        yield from above("the number of tokens", expert_ids.shape[0], 256)
        yield from above("k", expert_ids.shape[-1], 16)
        yield from above("the length of a token", x.shape[-1], 10240 if is_layered else 7168)
        if x.shape[-1] > 0 and x.shape[-1] % 32:
            yield f"the length of a token is {x.shape[-1]}, and an A2 needs a multiple of 32"
        if self.comm_alg not in ("", "fullmesh", "hierarchy"):
            yield f'an A2 has no comm_alg="{self.comm_alg}"'

    def check_tokens(self, named: Mapping[str, Any]) -> None:
        if self.tp_world_size > 1 or self.shared_expert_rank_num:
            raise UnsupportedError("tp_world_size above 1 and shared_expert_rank_num can't run on the CPU")
        ids, mask = named["expert_ids"], named["x_active_mask"]
        require_integer("expert_ids", ids)
        require_rank("expert_ids", ids, 2)
        if mask is None:
            require_in_range("expert_ids", ids, 0, self.all_experts, "the experts")
        else:
            require_shape("x_active_mask", mask, ids.shape[: max(mask.rank, 1)], "a flag for each token, or each copy")
        if named["expert_scales"] is not None:
            require_shape("expert_scales", named["expert_scales"], ids.shape, "that of expert_ids")
        if self.global_bs and ids.shape[0] > self.global_bs // self.ep_world_size:
            raise ShapeError(f"global_bs={self.global_bs} is less than ep_world_size times the {ids.shape[0]} tokens")

    def payloads(self, x: TensorType, expert_ids: TensorType, *others: Any) -> Sequence[TensorType]:
        """What all ranks must agree on: the experts, the most tokens of a rank, k, and the length of a token."""
        if not (x.ranked and expert_ids.ranked):
            return [TensorType(x.dtype, UNKNOWN_RANK)]
        tokens = self.global_bs // self.ep_world_size or expert_ids.shape[0]
        return [
            TensorType(
                self.node.outputs[0].type.dtype, (self.moe_expert_num, tokens, expert_ids.shape[-1], x.shape[-1])
            )
        ]

    def active_ids(self, parts: Expansion, ids: Value, mask: Value | None) -> Value:
        """`expert_ids`, with `all_experts` for each copy that is masked out."""
        if mask is None:
            return ids
        flags = parts.call("Unsqueeze", mask, axes=[1]) if mask.type.rank == 1 else mask
        chosen: Value = parts.call("SelectV2", flags, ids, self.all_experts)
        return chosen

    def exchange(self, parts: Expansion, x: Value, sent: Value, received: Value) -> Value:
        """An all-to-all of rows, given the number of rows for and from each rank."""
        width, vectors = size_of(parts, x, 1) if x.type.rank == 2 else 1, []
        for rows in (sent, received):
            counts = parts.call("Mul", rows, vector(parts, width))
            vectors += [counts, parts.call("Cumsum", counts, 0, exclusive=True)]
        flat = self.collective(parts, "HcomAllToAllV", x, *vectors)
        return reshaped(parts, flat, parts.call("ReduceSum", received, [0]), width) if x.type.rank == 2 else flat


def _padded(parts: Expansion, x: Value, rows: Any) -> Value:
    """`x` with zeros after it, up to `rows` rows."""
    missing = arithmetic(parts, "Sub", rows, size_of(parts, x, 0))
    paddings = reshaped(parts, vector(parts, 0, missing, *(0, 0) * (x.type.rank - 1)), x.type.rank, 2)
    others = (size_of(parts, x, axis) for axis in range(1, x.type.rank))
    return reshaped(parts, parts.call("Pad", x, paddings), rows, *others)


class _Dispatch(_Distribute):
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
        spare = step("FloorDiv", step("Mul", step("Mul", everyone, k), 2 * ranks), _RANKS_PER_SERVER)
        counts = step("Add", spare, self.moe_expert_num) if is_first or has_scales else self.moe_expert_num
        return rows, step("Mul", tokens, k) if is_first else step("Mul", rows, _ASSIST_WIDTH), counts

    def infer(self, x: TensorType, *others: Any) -> list[TensorType]:
        named = self.named((x, *others))
        self.check_tokens(named)
        require_float("x", x)
        require_shape("x", x, (named["expert_ids"].shape[0], -1), "a token for each row of expert_ids")
        if named["scales"] is not None:
            if not self.quant_mode:
                raise OperatorError("scales smooth the tokens before they are quantised, so they need quant_mode=2")
            require_shape("scales", named["scales"], (self.moe_expert_num, x.shape[1]), "a row for each expert")
        steps = {"Add": sizes.plus, "Mul": sizes.times, "Minimum": sizes.least, "FloorDiv": sizes.floor_quotient}
        has_scales = named["expert_scales"] is not None
        rows, index, counts = self.lengths(lambda name, a, b: steps[name](a, b), *named["expert_ids"].shape, has_scales)
        vectors = rows, index, self.local_experts, counts, self.tp_world_size, rows if has_scales else 0
        shapes = (rows, x.shape[1]), *((length,) for length in vectors)
        return [TensorType(*pair) for pair in zip(self.result_dtypes(x), shapes, strict=True)]

    def expand(self, parts: Expansion, x: Value, ids: Value, scales: Any, mask: Any, weights: Any, *others: Any) -> Any:
        experts, ranks = self.moe_expert_num, self.ep_world_size
        shape = size_of(parts, ids, 0), size_of(parts, ids, 1)
        rows, index_length, counts_length = self.lengths(
            lambda *step: arithmetic(parts, *step), *shape, weights is not None
        )
        # The gather refuses an id that is out of range, and marks the copies that stay here as finished.
        marks = np.minimum(np.arange(self.all_experts + (mask is not None), dtype=np.int32), experts)
        routing = {"expert_num": experts, "active_expert_range": [0, experts], "expert_tokens_num_type": 1}
        tokens, index, counts, token_scales = parts.call(
            "MoeInitRoutingV3",
            x,
            parts.call("Gather", marks, self.active_ids(parts, ids, mask)),
            scales,
            expert_tokens_num_flag=True,
            quant_mode=1 if self.quant_mode else -1,
            **routing,
        )
        counts = reshaped(parts, counts, ranks, self.local_experts)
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
        ends = parts.call("Cumsum", reshaped(parts, parts.call("Transpose", arriving, [1, 0]), experts), 0)
        return [
            _padded(parts, tokens, rows),
            _padded(parts, token_scales, rows),
            _padded(parts, index, index_length),
            totals,
            _padded(parts, cast(parts, ends, d.INT32), counts_length),
            parts.const(np.zeros(self.tp_world_size, np.int32)),
            nothing(parts, d.FLOAT) if weights is None else parts.call("Fill", vector(parts, rows), np.float32(0)),
        ]


def _dispatch(index_port: str, inputs: Sequence[Any] = (), attrs: Sequence[Attr] = ()) -> Proto:
    return Proto(
        [
            Input("x", d.HALVES),
            Input("expert_ids", _INT32),
            OptionalInput("scales", _FLOAT),
            _MASK,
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
        [*_LAYOUT, Attr("quant_mode", d.Int, 0), _GLOBAL_BS, Attr("expert_token_nums_type", d.Int, 1), *attrs],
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
    refuses = _ONLY_A3


class MoeDistributeDispatchV2(_Dispatch):
    """`MoeDistributeDispatch` for `MoeDistributeCombineV2`, with `assist_info_for_combine` in place of `expand_idx`.

    The ids from `moe_expert_num` on name the zero, copy and constant experts, in that order, whose tokens stay here.
    `comm_alg` chooses only a board's route.
    """

    index_port = "assist_info_for_combine"
    proto = _dispatch(index_port, [_ELASTIC], _LATER)
    refuses = _ONLY_A3 | {"elastic_info": "only an A3 takes it"}


class _Combine(_Distribute):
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
        for name, least in ((self.index_port, ids.size), ("ep_send_counts", self.moe_expert_num)):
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

    def expand(
        self, parts: Expansion, x: Value, ids: Value, index: Value, ends: Value, weights: Value, *rest: Any
    ) -> Any:
        named, experts = self.named((x, ids, index, ends, weights, *rest)), self.moe_expert_num
        tokens, k, width = size_of(parts, ids, 0), size_of(parts, ids, 1), size_of(parts, x, 1)
        ends = cast(parts, parts.call("Slice", ends, [0], [experts]), d.INT64)
        starts = parts.call("Slice", parts.call("Pad", ends, [[1, 0]]), [0], [experts])
        counts = reshaped(parts, parts.call("Sub", ends, starts), self.local_experts, self.ep_world_size)
        used = parts.call("Slice", x, [0, 0], vector(parts, parts.call("Gather", ends, experts - 1), width))
        by_rank, _, _, leaving = parts.call("MoeReRouting", used, counts)
        returned = self.exchange(parts, by_rank, leaving, self.collective(parts, "HcomAllToAll", leaving))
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
            _MASK,
            OptionalInput("activation_scale", _FLOAT),
            OptionalInput("weight_scale", _FLOAT),
            OptionalInput("group_list", {d.INT64}),
            OptionalInput("expand_scales", _FLOAT),
            *inputs,
        ],
        [Output("x", d.HALVES)],
        [
            *_LAYOUT,
            _GLOBAL_BS,
            *(Attr(n, d.Int, 0) for n in ("out_dtype", "comm_quant_mode", "group_list_type")),
            *attrs,
        ],
    )


_NOT_COMBINED = {
    **_ONLY_A3,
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
    refuses = _NOT_COMBINED


class MoeDistributeCombineV2(_Combine):
    """`MoeDistributeCombine` for `MoeDistributeDispatchV2`. `shared_expert_x` is added to the result.

    A zero expert gives 0, a copy expert gives the token of `ori_x`, and constant expert c gives const_expert_alpha_1[c]
    * ori_x + const_expert_alpha_2[c] * const_expert_v[c].
    """

    index_port = "assist_info_for_combine"
    proto = _combine(
        index_port,
        [
            OptionalInput("shared_expert_x", _RESULTS),
            _ELASTIC,
            *(OptionalInput(n, _RESULTS) for n in ("ori_x", "const_expert_alpha_1", "const_expert_alpha_2")),
            OptionalInput("const_expert_v", _RESULTS),
        ],
        _LATER,
    )
    refuses = _NOT_COMBINED | {"elastic_info": "only an A3 takes it"}
