# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `fused_collective`."""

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


@_several_outputs
class AllGatherMatmulOutput(_NamedTuple):
    """The outputs of `AllGatherMatmul`."""

    y: TensorHolder
    gather_out: TensorHolder


def AllGatherMatmul(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    *,
    group: str,
    is_trans_a: bool = False,
    is_trans_b: bool = False,
    gather_index: int = 0,
    comm_turn: int = 0,
    rank_size: int = 0,
    is_gather_out: bool = True,
) -> AllGatherMatmulOutput:
    """gather_out = the x1 of each rank of `group`, joined on axis 0; y = gather_out @ x2 + bias.

    Without `is_gather_out`, `gather_out` is an empty vector.

    - An A2 takes 2, 4 or 8 ranks, an inner axis of 256 to 65534, only a bias of zeros, and no transposed x1.
    - With `rank_size` left at 0 the group decides at run time, and the rows of the result are -1 until then.
    - `is_trans_a` is refused on the CPU: the boards lack it, and which axis it would gather is not documented.
    """
    return AllGatherMatmulOutput(*_call(_prototype("AllGatherMatmul"), (x1, x2, bias), {"group": group, "is_trans_a": is_trans_a, "is_trans_b": is_trans_b, "gather_index": gather_index, "comm_turn": comm_turn, "rank_size": rank_size, "is_gather_out": is_gather_out}))


@_several_outputs
class AlltoAllMatmulOutput(_NamedTuple):
    """The outputs of `AlltoAllMatmul`."""

    y: TensorHolder
    all2all_out: TensorHolder


def AlltoAllMatmul(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    x1_scale: TensorLike | None = None,
    x2_scale: TensorLike | None = None,
    comm_scale: TensorLike | None = None,
    x1_offset: TensorLike | None = None,
    x2_offset: TensorLike | None = None,
    *,
    group: str,
    world_size: int,
    all2all_axes: _Ints = [-2, -1],
    y_dtype: int = 28,
    x1_quant_mode: int = 0,
    x2_quant_mode: int = 0,
    comm_quant_mode: int = 0,
    x1_quant_dtype: int = 28,
    comm_quant_dtype: int = 28,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    group_size: int = 0,
    comm_mode: str = "",
    alltoall_out_flag: bool = True,
) -> AlltoAllMatmulOutput:
    """Cut the rows of x1 into one block per rank of `group`; all2all_out joins the ranks' blocks on axis 1.

    y = all2all_out @ x2 + bias, so [m, k] and [k * world_size, n] give [m / world_size, n]. With `x1_quant_mode` 7 and
    `x2_quant_mode` 2, `DynamicQuant` first gives the rows `x1_quant_dtype`, and x2 has an `x2_scale` for each column.
    Without `alltoall_out_flag`, `all2all_out` is an empty vector.

    - Only the prototype, torchair's calls and torch_npu's shapes are published. MX scales are refused.
    - `comm_scale`, `x1_offset`, `x2_offset`, `comm_quant_mode`, `comm_quant_dtype`, `group_size`, `transpose_x1`
      are refused on the CPU: the published source has no formula for it.
    """
    return AlltoAllMatmulOutput(*_call(_prototype("AlltoAllMatmul"), (x1, x2, bias, x1_scale, x2_scale, comm_scale, x1_offset, x2_offset), {"group": group, "world_size": world_size, "all2all_axes": all2all_axes, "y_dtype": y_dtype, "x1_quant_mode": x1_quant_mode, "x2_quant_mode": x2_quant_mode, "comm_quant_mode": comm_quant_mode, "x1_quant_dtype": x1_quant_dtype, "comm_quant_dtype": comm_quant_dtype, "transpose_x1": transpose_x1, "transpose_x2": transpose_x2, "group_size": group_size, "comm_mode": comm_mode, "alltoall_out_flag": alltoall_out_flag}))


@_several_outputs
class AlltoAllvGroupedMatMulOutput(_NamedTuple):
    """The outputs of `AlltoAllvGroupedMatMul`."""

    gmm_y: TensorHolder
    mm_y: TensorHolder
    permute_out: TensorHolder


def AlltoAllvGroupedMatMul(
    gmm_x: TensorLike,
    gmm_weight: TensorLike,
    send_counts_tensor: TensorLike | None = None,
    recv_counts_tensor: TensorLike | None = None,
    mm_x: TensorLike | None = None,
    mm_weight: TensorLike | None = None,
    *,
    group: str,
    ep_world_size: int,
    send_counts: _Ints,
    recv_counts: _Ints,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    permute_out_flag: bool = False,
) -> AlltoAllvGroupedMatMulOutput:
    """Send tokens to their experts' ranks, regroup them by expert as `permute_out`, and multiply: gmm_y.

    With e experts on each rank, send_counts[r * e + j] rows of `gmm_x`, in that order, go to expert j of rank r, and
    recv_counts[r * e + j] come from rank r for this rank's expert j. mm_y = mm_x @ mm_weight is the shared expert's. An
    output that is not asked for is an empty vector.

    - It needs an A3, with 8, 16, 32 or 64 ranks, at most 32 experts on each and 256 in all.
    - `send_counts_tensor`, `recv_counts_tensor` are refused on the CPU: no board takes it; pass the attribute.
    """
    return AlltoAllvGroupedMatMulOutput(*_call(_prototype("AlltoAllvGroupedMatMul"), (gmm_x, gmm_weight, send_counts_tensor, recv_counts_tensor, mm_x, mm_weight), {"group": group, "ep_world_size": ep_world_size, "send_counts": send_counts, "recv_counts": recv_counts, "trans_gmm_weight": trans_gmm_weight, "trans_mm_weight": trans_mm_weight, "permute_out_flag": permute_out_flag}))


def DistributeBarrier(
    x_ref: TensorLike,
    time_out: TensorLike | None = None,
    elastic_info: TensorLike | None = None,
    *,
    group: str,
    world_size: int,
) -> TensorHolder:
    """Wait until every rank of `group` has arrived, and pass `x_ref` on unchanged.

    `time_out` is a board's deadline; on the CPU the job's own deadline holds.

    - A board needs a group that no other operator uses.
    - `elastic_info` is refused on the CPU: ranks can't leave a running job here.
    """
    return _cast(TensorHolder, _call(_prototype("DistributeBarrier"), (x_ref, time_out, elastic_info), {"group": group, "world_size": world_size}))


@_several_outputs
class GroupedMatMulAlltoAllvOutput(_NamedTuple):
    """The outputs of `GroupedMatMulAlltoAllv`."""

    y: TensorHolder
    mm_y: TensorHolder


def GroupedMatMulAlltoAllv(
    gmm_x: TensorLike,
    gmm_weight: TensorLike,
    send_counts_tensor: TensorLike | None = None,
    recv_counts_tensor: TensorLike | None = None,
    mm_x: TensorLike | None = None,
    mm_weight: TensorLike | None = None,
    *,
    group: str,
    ep_world_size: int,
    send_counts: _Ints,
    recv_counts: _Ints,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
) -> GroupedMatMulAlltoAllvOutput:
    """Multiply each expert's rows, regroup them by rank, and send them back: the reverse of `AlltoAllvGroupedMatMul`.

    `gmm_x` is sorted by expert and then by rank. With e experts on each rank, send_counts[r * e + j] rows of expert j
    go to rank r, and recv_counts[r * e + j] rows of y come from expert j of rank r. mm_y is mm_x @ mm_weight, or empty.

    - It needs an A3, with 8, 16, 32 or 64 ranks, at most 32 experts on each and 256 in all.
    - `send_counts_tensor`, `recv_counts_tensor` are refused on the CPU: no board takes it; pass the attribute.
    """
    return GroupedMatMulAlltoAllvOutput(*_call(_prototype("GroupedMatMulAlltoAllv"), (gmm_x, gmm_weight, send_counts_tensor, recv_counts_tensor, mm_x, mm_weight), {"group": group, "ep_world_size": ep_world_size, "send_counts": send_counts, "recv_counts": recv_counts, "trans_gmm_weight": trans_gmm_weight, "trans_mm_weight": trans_mm_weight}))


def MatmulAllReduce(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    x3: TensorLike | None = None,
    antiquant_scale: TensorLike | None = None,
    antiquant_offset: TensorLike | None = None,
    dequant_scale: TensorLike | None = None,
    pertoken_scale: TensorLike | None = None,
    comm_quant_scale_1: TensorLike | None = None,
    comm_quant_scale_2: TensorLike | None = None,
    *,
    group: str,
    reduce_op: str = "sum",
    is_trans_a: bool = False,
    is_trans_b: bool = False,
    comm_turn: int = 0,
    antiquant_group_size: int = 0,
    group_size: int = 0,
    y_dtype: int = 28,
    comm_quant_mode: int = 0,
) -> TensorHolder:
    """y = the sum over the ranks of `group` of x1 @ x2 + bias + x3. Every rank adds its bias and x3 before the sum.

    With int8 operands a rank's term is (x1 @ x2 + bias) * dequant_scale * pertoken_scale + x3, in `y_dtype`, or else
    in bfloat16 for a bfloat16 scale and float16 for any other; see `QuantBatchMatmulV3`. With only x2 quantised, x2
    stands for (x2 + antiquant_offset) * antiquant_scale, one scale per `antiquant_group_size` rows if that is not 0.
    With the two `comm_quant_scale`s, each term is rounded to int8 multiples of the first, and the sum of the second.

    - An A2 takes 1, 2, 4 or 8 ranks, 2 or 3 axes in x1, and no axis of x2 above 65535. Without `pertoken_scale`,
      `dequant_scale` must be bfloat16 or packed.
    - `comm_quant_mode` is refused on the CPU: the published source has no formula for it.
    """
    return _cast(TensorHolder, _call(_prototype("MatmulAllReduce"), (x1, x2, bias, x3, antiquant_scale, antiquant_offset, dequant_scale, pertoken_scale, comm_quant_scale_1, comm_quant_scale_2), {"group": group, "reduce_op": reduce_op, "is_trans_a": is_trans_a, "is_trans_b": is_trans_b, "comm_turn": comm_turn, "antiquant_group_size": antiquant_group_size, "group_size": group_size, "y_dtype": y_dtype, "comm_quant_mode": comm_quant_mode}))


@_several_outputs
class MatmulAllReduceAddRmsNormOutput(_NamedTuple):
    """The outputs of `MatmulAllReduceAddRmsNorm`."""

    y: TensorHolder
    norm_out: TensorHolder


def MatmulAllReduceAddRmsNorm(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None,
    residual: TensorLike,
    gamma: TensorLike,
    antiquant_scale: TensorLike | None = None,
    antiquant_offset: TensorLike | None = None,
    dequant_scale: TensorLike | None = None,
    *,
    group: str,
    reduce_op: str = "sum",
    is_trans_a: bool = False,
    is_trans_b: bool = False,
    comm_turn: int = 0,
    antiquant_group_size: int = 0,
    epsilon: float = 1e-06,
) -> MatmulAllReduceAddRmsNormOutput:
    """y = MatmulAllReduce(x1, x2, bias) + residual, in the shape and dtype of `residual`; norm_out = RmsNorm(y, gamma).

    Every rank adds its bias before the sum, and `residual` is added once. The scales are as in `MatmulAllReduce`.

    - An A2 takes 1, 2, 4 or 8 ranks, a `residual` of 3 axes, and an `epsilon` between 0 and 1.
    """
    return MatmulAllReduceAddRmsNormOutput(*_call(_prototype("MatmulAllReduceAddRmsNorm"), (x1, x2, bias, residual, gamma, antiquant_scale, antiquant_offset, dequant_scale), {"group": group, "reduce_op": reduce_op, "is_trans_a": is_trans_a, "is_trans_b": is_trans_b, "comm_turn": comm_turn, "antiquant_group_size": antiquant_group_size, "epsilon": epsilon}))


def MatmulAlltoAll(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    x1_scale: TensorLike | None = None,
    x2_scale: TensorLike | None = None,
    comm_scale: TensorLike | None = None,
    x1_offset: TensorLike | None = None,
    x2_offset: TensorLike | None = None,
    *,
    group: str,
    world_size: int,
    all2all_axes: _Ints = [-1, -2],
    y_dtype: int = 28,
    x1_quant_mode: int = 0,
    x2_quant_mode: int = 0,
    comm_quant_mode: int = 0,
    comm_quant_dtype: int = 28,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    group_size: int = 0,
    comm_mode: str = "",
) -> TensorHolder:
    """Cut the columns of x1 @ x2 + bias into one block per rank of `group`; y joins the ranks' blocks on axis 0.

    So [m, k] and [k, n] give [m * world_size, n / world_size]. With `x1_quant_mode` 3 and `x2_quant_mode` 2 the product
    is multiplied by `x1_scale` for each row and `x2_scale` for each column, before the bias.

    - Only the prototype, torchair's calls and torch_npu's shapes are published. MX scales are refused.
    - `comm_scale`, `x1_offset`, `x2_offset`, `comm_quant_mode`, `comm_quant_dtype`, `group_size`, `transpose_x1`
      are refused on the CPU: the published source has no formula for it.
    """
    return _cast(TensorHolder, _call(_prototype("MatmulAlltoAll"), (x1, x2, bias, x1_scale, x2_scale, comm_scale, x1_offset, x2_offset), {"group": group, "world_size": world_size, "all2all_axes": all2all_axes, "y_dtype": y_dtype, "x1_quant_mode": x1_quant_mode, "x2_quant_mode": x2_quant_mode, "comm_quant_mode": comm_quant_mode, "comm_quant_dtype": comm_quant_dtype, "transpose_x1": transpose_x1, "transpose_x2": transpose_x2, "group_size": group_size, "comm_mode": comm_mode}))


def MatmulReduceScatter(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    *,
    group: str,
    reduce_op: str = "sum",
    is_trans_a: bool = False,
    is_trans_b: bool = False,
    comm_turn: int = 0,
    rank_size: int = 0,
) -> TensorHolder:
    """Sum x1 @ x2 + bias over the ranks of `group`, cut axis 0 into one block per rank, and keep this rank's.

    - An A2 takes 2, 4 or 8 ranks, an inner axis of 256 to 65534, only a bias of zeros, and no transposed x1.
    - With `rank_size` left at 0 the group decides at run time, and the rows of the result are -1 until then.
    """
    return _cast(TensorHolder, _call(_prototype("MatmulReduceScatter"), (x1, x2, bias), {"group": group, "reduce_op": reduce_op, "is_trans_a": is_trans_a, "is_trans_b": is_trans_b, "comm_turn": comm_turn, "rank_size": rank_size}))


def MoeDistributeCombine(
    expand_x: TensorLike,
    expert_ids: TensorLike,
    expand_idx: TensorLike,
    ep_send_counts: TensorLike,
    expert_scales: TensorLike,
    tp_send_counts: TensorLike | None = None,
    x_active_mask: TensorLike | None = None,
    activation_scale: TensorLike | None = None,
    weight_scale: TensorLike | None = None,
    group_list: TensorLike | None = None,
    expand_scales: TensorLike | None = None,
    *,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    out_dtype: int = 0,
    comm_quant_mode: int = 0,
    group_list_type: int = 0,
) -> TensorHolder:
    """Send the experts' results back the way that `MoeDistributeDispatch` brought the tokens, and add them up.

    x[i] = sum over j of expert_scales[i, j] * the result of expert expert_ids[i, j] for token i, summed in float32.
    `ep_send_counts` is the dispatch's `ep_recv_count`. A token that `x_active_mask` leaves out gives zeros.

    - An A2 takes 16 to 256 ranks in eights, 512 experts with 24 on a rank, 256 tokens of at most 7168 elements in
      multiples of 32, and k up to 16. No other operator may use the group.
    - A `tp_world_size` above 1 is refused on the CPU: only an A3 takes it.
    - `expert_shard_type` is refused on the CPU: the boards take only 0.
    - `activation_scale`, `weight_scale`, `group_list`, `out_dtype`, `group_list_type` are refused on the CPU: it is
      reserved.
    - `comm_quant_mode` is refused on the CPU: how the transfer is quantised differs by chip and algorithm.
    - `shared_expert_rank_num` is refused on the CPU: only an A3 takes it; use the second version.
    """
    return _cast(TensorHolder, _call(_prototype("MoeDistributeCombine"), (expand_x, expert_ids, expand_idx, ep_send_counts, expert_scales, tp_send_counts, x_active_mask, activation_scale, weight_scale, group_list, expand_scales), {"group_ep": group_ep, "ep_world_size": ep_world_size, "ep_rank_id": ep_rank_id, "moe_expert_num": moe_expert_num, "group_tp": group_tp, "tp_world_size": tp_world_size, "tp_rank_id": tp_rank_id, "expert_shard_type": expert_shard_type, "shared_expert_num": shared_expert_num, "shared_expert_rank_num": shared_expert_rank_num, "global_bs": global_bs, "out_dtype": out_dtype, "comm_quant_mode": comm_quant_mode, "group_list_type": group_list_type}))


def MoeDistributeCombineV2(
    expand_x: TensorLike,
    expert_ids: TensorLike,
    assist_info_for_combine: TensorLike,
    ep_send_counts: TensorLike,
    expert_scales: TensorLike,
    tp_send_counts: TensorLike | None = None,
    x_active_mask: TensorLike | None = None,
    activation_scale: TensorLike | None = None,
    weight_scale: TensorLike | None = None,
    group_list: TensorLike | None = None,
    expand_scales: TensorLike | None = None,
    shared_expert_x: TensorLike | None = None,
    elastic_info: TensorLike | None = None,
    ori_x: TensorLike | None = None,
    const_expert_alpha_1: TensorLike | None = None,
    const_expert_alpha_2: TensorLike | None = None,
    const_expert_v: TensorLike | None = None,
    *,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    out_dtype: int = 0,
    comm_quant_mode: int = 0,
    group_list_type: int = 0,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> TensorHolder:
    """`MoeDistributeCombine` for `MoeDistributeDispatchV2`. Shared experts add their results with weight 1.

    These come from their ranks, or as `shared_expert_x`. A zero expert gives 0, a copy expert gives the token of
    `ori_x`, and constant expert c gives const_expert_alpha_1[c] * ori_x + const_expert_alpha_2[c] * const_expert_v[c].

    - An A2 takes 16 to 256 ranks in eights, 512 experts with 24 on a rank, 256 tokens of at most 7168 elements in
      multiples of 32, and k up to 16. No other operator may use the group.
    - A `tp_world_size` above 1 is refused on the CPU: only an A3 takes it.
    - `expert_shard_type` is refused on the CPU: the boards take only 0.
    - `activation_scale`, `weight_scale`, `group_list`, `out_dtype`, `group_list_type` are refused on the CPU: it is
      reserved.
    - `comm_quant_mode` is refused on the CPU: how the transfer is quantised differs by chip and algorithm.
    - `elastic_info` is refused on the CPU: only an A3 takes it.
    """
    return _cast(TensorHolder, _call(_prototype("MoeDistributeCombineV2"), (expand_x, expert_ids, assist_info_for_combine, ep_send_counts, expert_scales, tp_send_counts, x_active_mask, activation_scale, weight_scale, group_list, expand_scales, shared_expert_x, elastic_info, ori_x, const_expert_alpha_1, const_expert_alpha_2, const_expert_v), {"group_ep": group_ep, "ep_world_size": ep_world_size, "ep_rank_id": ep_rank_id, "moe_expert_num": moe_expert_num, "group_tp": group_tp, "tp_world_size": tp_world_size, "tp_rank_id": tp_rank_id, "expert_shard_type": expert_shard_type, "shared_expert_num": shared_expert_num, "shared_expert_rank_num": shared_expert_rank_num, "global_bs": global_bs, "out_dtype": out_dtype, "comm_quant_mode": comm_quant_mode, "group_list_type": group_list_type, "comm_alg": comm_alg, "zero_expert_num": zero_expert_num, "copy_expert_num": copy_expert_num, "const_expert_num": const_expert_num}))


@_several_outputs
class MoeDistributeDispatchOutput(_NamedTuple):
    """The outputs of `MoeDistributeDispatch`."""

    expand_x: TensorHolder
    dynamic_scales: TensorHolder
    expand_idx: TensorHolder
    expert_token_nums: TensorHolder
    ep_recv_count: TensorHolder
    tp_recv_count: TensorHolder
    expand_scales: TensorHolder


def MoeDistributeDispatch(
    x: TensorLike,
    expert_ids: TensorLike,
    scales: TensorLike | None = None,
    x_active_mask: TensorLike | None = None,
    expert_scales: TensorLike | None = None,
    *,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
) -> MoeDistributeDispatchOutput:
    """Send each token of x to its k experts, which lie in equal runs on the ranks of `group_ep`.

    `expand_x` holds the tokens that arrive, sorted by expert, rank and token, and is padded to global_bs * min(k, this
    rank's experts) rows. `global_bs` is the most tokens of a rank times the ranks, or 0 if all have equally many.
    `expert_token_nums` is GroupedMatmul's `group_list`: sizes, or cumulative ends if `expert_token_nums_type` is 0.
    `quant_mode` 2 applies `DynamicQuant`, smoothed by each expert's row of `scales`. Tokens that `x_active_mask` leaves
    out stay here. Pass `expand_idx` and `ep_recv_count` to `MoeDistributeCombine`, and read neither.

    - An A2 takes 16 to 256 ranks in eights, 512 experts with 24 on a rank, 256 tokens of at most 7168 elements in
      multiples of 32, and k up to 16. No other operator may use the group.
    - A `tp_world_size` above 1 is refused on the CPU: only an A3 takes it.
    - `expert_shard_type` is refused on the CPU: the boards take only 0.
    - `shared_expert_rank_num` is refused on the CPU: only an A3 takes it; use the second version.
    """
    return MoeDistributeDispatchOutput(*_call(_prototype("MoeDistributeDispatch"), (x, expert_ids, scales, x_active_mask, expert_scales), {"group_ep": group_ep, "ep_world_size": ep_world_size, "ep_rank_id": ep_rank_id, "moe_expert_num": moe_expert_num, "group_tp": group_tp, "tp_world_size": tp_world_size, "tp_rank_id": tp_rank_id, "expert_shard_type": expert_shard_type, "shared_expert_num": shared_expert_num, "shared_expert_rank_num": shared_expert_rank_num, "quant_mode": quant_mode, "global_bs": global_bs, "expert_token_nums_type": expert_token_nums_type}))


@_several_outputs
class MoeDistributeDispatchV2Output(_NamedTuple):
    """The outputs of `MoeDistributeDispatchV2`."""

    expand_x: TensorHolder
    dynamic_scales: TensorHolder
    assist_info_for_combine: TensorHolder
    expert_token_nums: TensorHolder
    ep_recv_count: TensorHolder
    tp_recv_count: TensorHolder
    expand_scales: TensorHolder


def MoeDistributeDispatchV2(
    x: TensorLike,
    expert_ids: TensorLike,
    scales: TensorLike | None = None,
    x_active_mask: TensorLike | None = None,
    expert_scales: TensorLike | None = None,
    elastic_info: TensorLike | None = None,
    *,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> MoeDistributeDispatchV2Output:
    """`MoeDistributeDispatch` for `MoeDistributeCombineV2`, with `assist_info_for_combine` in place of `expand_idx`.

    The ids from `moe_expert_num` on name the zero, copy and constant experts, in that order, whose tokens stay here.
    The first `shared_expert_rank_num` ranks hold equally many copies of each of `shared_expert_num` shared experts,
    which get every token; the other ranks hold the routed experts. `comm_alg` chooses only a board's route.

    - An A2 takes 16 to 256 ranks in eights, 512 experts with 24 on a rank, 256 tokens of at most 7168 elements in
      multiples of 32, and k up to 16. No other operator may use the group.
    - A `tp_world_size` above 1 is refused on the CPU: only an A3 takes it.
    - `expert_shard_type` is refused on the CPU: the boards take only 0.
    - `elastic_info` is refused on the CPU: only an A3 takes it.
    """
    return MoeDistributeDispatchV2Output(*_call(_prototype("MoeDistributeDispatchV2"), (x, expert_ids, scales, x_active_mask, expert_scales, elastic_info), {"group_ep": group_ep, "ep_world_size": ep_world_size, "ep_rank_id": ep_rank_id, "moe_expert_num": moe_expert_num, "group_tp": group_tp, "tp_world_size": tp_world_size, "tp_rank_id": tp_rank_id, "expert_shard_type": expert_shard_type, "shared_expert_num": shared_expert_num, "shared_expert_rank_num": shared_expert_rank_num, "quant_mode": quant_mode, "global_bs": global_bs, "expert_token_nums_type": expert_token_nums_type, "comm_alg": comm_alg, "zero_expert_num": zero_expert_num, "copy_expert_num": copy_expert_num, "const_expert_num": const_expert_num}))
