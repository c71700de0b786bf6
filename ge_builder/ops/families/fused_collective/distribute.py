"""The base class of expert parallelism's dispatch and combine.

A dispatch's outputs for its combine are opaque on a board, where they vary by chip and algorithm. Here they have an
A2's shapes, and begin with the index of `MoeInitRoutingV3` and with the cumulative counts by expert and then by rank.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import UNKNOWN_RANK, Attr, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import OptionalInput
from ge_builder.ops.families.fused_collective.base import Fused, reshaped, size_of, vector
from ge_builder.ops.families.quant.limits import above
from ge_builder.ops.inference.rules import require_in_range, require_integer, require_rank, require_shape

MASK, ELASTIC = OptionalInput("x_active_mask", {d.BOOL}), OptionalInput("elastic_info", {d.INT32})
LAYOUT = [
    Attr("group_ep", d.String),
    *(Attr(name, d.Int) for name in ("ep_world_size", "ep_rank_id", "moe_expert_num")),
    Attr("group_tp", d.String, ""),
    *(Attr(name, d.Int, 0) for name in ("tp_world_size", "tp_rank_id", "expert_shard_type")),
    Attr("shared_expert_num", d.Int, 1),
    Attr("shared_expert_rank_num", d.Int, 0),
]
GLOBAL_BS = Attr("global_bs", d.Int, 0)
_SPECIAL = ("zero_expert_num", "copy_expert_num", "const_expert_num")
LATER = [Attr("comm_alg", d.String, ""), *(Attr(name, d.Int, 0) for name in _SPECIAL)]
ONLY_A3 = {"expert_shard_type": "the boards take only 0"}
FIRST_VERSION = ONLY_A3 | {"shared_expert_rank_num": "only an A3 takes it; use the second version"}


class Distribute(Fused):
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
    def per_rank(self) -> int:
        """The number of experts on a rank that holds routed ones."""
        return int(self.moe_expert_num // (self.ep_world_size - self.shared_expert_rank_num))

    @property
    def is_shared(self) -> bool:
        """Whether this rank holds a shared expert. Those ranks come first."""
        return bool(self.ep_rank_id < self.shared_expert_rank_num)

    @property
    def local_experts(self) -> int:
        return 1 if self.is_shared else self.per_rank

    @property
    def shared_ranks(self) -> range:
        """The rank that this rank's tokens go to for each shared expert."""
        if not self.shared_expert_rank_num:
            return range(0)
        copies = self.shared_expert_rank_num // self.shared_expert_num
        return range(self.ep_rank_id % copies, self.shared_expert_rank_num, copies)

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
        if (shared := self.shared_expert_rank_num) and (
            min(shared, self.shared_expert_num) < 1 or shared % self.shared_expert_num
        ):
            raise OperatorError(f"shared_expert_rank_num={shared} must be a multiple of shared_expert_num")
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
        if self.shared_expert_rank_num:
            yield "an A2 has no ranks for shared experts"
        if self.comm_alg not in ("", "fullmesh", "hierarchy"):
            yield f'an A2 has no comm_alg="{self.comm_alg}"'

    def check_tokens(self, named: Mapping[str, Any]) -> None:
        if self.tp_world_size > 1:
            raise UnsupportedError("a tp_world_size above 1 can't run on the CPU")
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
        tokens, slots = self.global_bs // self.ep_world_size or expert_ids.shape[0], self.ep_world_size * self.per_rank
        return [TensorType(self.node.outputs[0].type.dtype, (slots, tokens, expert_ids.shape[-1], x.shape[-1]))]

    def copies(self, rows: TensorType, expert_ids: TensorType) -> TensorType:
        """The rows that this rank's tokens become: one for each routed and each shared expert of each."""
        tokens, k = expert_ids.shape
        return TensorType(rows.dtype, (tokens * (k + len(self.shared_ranks)), rows.shape[1]))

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
