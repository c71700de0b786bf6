# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `moe`."""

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


def FFN(
    x: TensorLike,
    weight1: TensorLike,
    weight2: TensorLike,
    expert_tokens: TensorLike | None = None,
    bias1: TensorLike | None = None,
    bias2: TensorLike | None = None,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    deq_scale1: TensorLike | None = None,
    deq_scale2: TensorLike | None = None,
    antiquant_scale1: TensorLike | None = None,
    antiquant_scale2: TensorLike | None = None,
    antiquant_offset1: TensorLike | None = None,
    antiquant_offset2: TensorLike | None = None,
    *,
    activation: str,
    inner_precise: int = 0,
    output_dtype: int = -1,
    tokens_index_flag: bool = False,
) -> TensorHolder:
    """y = activation(x @ weight1 + bias1) @ weight2 + bias2, for one network or for each expert's rows.

    `activation` is "relu", "gelu" (the tanh form), "fastgelu" or "silu"; "reglu", "geglu" and "swiglu" multiply the
    first half of the hidden units by the activated second half. With weights [experts, k, n], `expert_tokens` holds the
    experts' numbers of rows, or their cumulative ends with `tokens_index_flag`, and each factor has a row per expert.

    With an int8 x, each sum is multiplied by its `deq_scale`, and the hidden units become round(h * scale + offset);
    y is bfloat16 if `output_dtype` is 1, and else float16. With an `antiquant_scale`, a weight stands for (weight +
    antiquant_offset) * antiquant_scale. `inner_precise` only trades a board's precision for speed.

    - An A2 takes at most 256 experts, and a gated activation only in float16, `inner_precise` 1 and no experts.
    """
    return _cast(TensorHolder, _call(_prototype("FFN"), (x, weight1, weight2, expert_tokens, bias1, bias2, scale, offset, deq_scale1, deq_scale2, antiquant_scale1, antiquant_scale2, antiquant_offset1, antiquant_offset2), {"activation": activation, "inner_precise": inner_precise, "output_dtype": output_dtype, "tokens_index_flag": tokens_index_flag}))


def GroupedMatmul(
    x: _Sequence[TensorLike],
    weight: _Sequence[TensorLike],
    bias: _Sequence[TensorLike],
    scale: _Sequence[TensorLike],
    offset: _Sequence[TensorLike],
    antiquant_scale: _Sequence[TensorLike],
    antiquant_offset: _Sequence[TensorLike],
    group_list: TensorLike | None,
    per_token_scale: TensorLike | None,
    y_num: int,
    *,
    split_item: int = 0,
    dtype: int = 0,
    transpose_weight: bool = False,
    transpose_x: bool = False,
    group_type: int = -1,
    group_list_type: int = 0,
    act_type: int = 0,
    tuning_config: _Ints = [0],
) -> list[TensorHolder]:
    """y[g] = act((x[g] @ weight[g] + bias[g]) * scale[g] * per_token_scale) for each group g.

    A list holds a tensor for each group, or one whose first axis counts the groups; an unused one is [] or holds an
    empty vector. With `group_type` 0, `group_list` cuts the rows of a single x; with 2, the inner axis of x and of
    weight; with -1, x is split already. It holds cumulative ends, sizes (`group_list_type` 1) or (group, size) pairs
    (2). `split_item` 0 or 1 gives an output for each group, and 2 or 3 one for all, which is [groups, m, n] with
    `group_type` 2. `act_type` 0 to 5 is none, ReLU, tanh GELU, erf GELU, FastGelu or SiLU. `tuning_config` is a hint.

    A floating-point x keeps its dtype. For a quantised x, `dtype` is no DataType: -1, 0, 1, 2 and 3 are int8, float16,
    bfloat16, int32 and float32. Integer products are exact, and an int32 result is not scaled. A uint64 scale is packed
    as by `TransQuantParamV2`. With `antiquant_scale`, the weight is (weight + antiquant_offset) * antiquant_scale. A
    scale may have a row for each block of the inner axis. An int8 x, an int4 weight and a floating-point bias give
    ((x - 8) @ (weight * scale) + bias + sum(x) * offset) * per_token_scale.

    - An A2 takes only the dtypes and layouts of its tables, at most 1024 groups (128 in lists), an activation only
      for int8 operands, and no `act_type` 3.
    - Rows past the last group are 0 here and unspecified on a board; a result that depends on them warns.
    """
    return _cast(_Holders, _call(_prototype("GroupedMatmul"), (x, weight, bias, scale, offset, antiquant_scale, antiquant_offset, group_list, per_token_scale), {"split_item": split_item, "dtype": dtype, "transpose_weight": transpose_weight, "transpose_x": transpose_x, "group_type": group_type, "group_list_type": group_list_type, "act_type": act_type, "tuning_config": tuning_config}, counts=(y_num,)))


def GroupedMatmulFinalizeRouting(
    x: TensorLike,
    w: TensorLike,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    pertoken_scale: TensorLike | None = None,
    group_list: TensorLike | None = None,
    shared_input: TensorLike | None = None,
    logit: TensorLike | None = None,
    row_index: TensorLike | None = None,
    offset: TensorLike | None = None,
    *,
    dtype: int = 0,
    shared_input_weight: float = 1.0,
    shared_input_offset: int = 0,
    transpose_x: bool = False,
    transpose_w: bool = False,
    output_bs: int = 0,
    group_list_type: int = 1,
    tuning_config: _Ints = [],
) -> TensorHolder:
    """y[row_index[i]] += (x[i] @ w[e]) * scale[e] * pertoken_scale[i] * logit[i], for each row i of each expert e.

    y is [output_bs, n] and starts at zero; repeated indices accumulate. `group_list` holds the experts' numbers of
    rows, or their cumulative ends if `group_list_type` is 0; rows past the last expert's are unused. `shared_input` *
    `shared_input_weight` is added to the rows from `shared_input_offset`. Integer products are exact.

    y is float32 whatever `dtype` says. An int4 w takes `bias`, `offset` and packed scales as in GroupedMatmul's int8 ×
    int4 form. An absent factor is 1, an absent `row_index` counts from 0, and `output_bs` 0 means as many rows as x
    has; a board may refuse these, so they warn. `tuning_config` is a hint.

    - An A2 takes `dtype` 0, an `output_bs` from 1 to the number of rows of x, and no transposed x.
    - `bias` or `offset` beside an int8 w is refused on the CPU: the published source has no formula for them.
    """
    return _cast(TensorHolder, _call(_prototype("GroupedMatmulFinalizeRouting"), (x, w, scale, bias, pertoken_scale, group_list, shared_input, logit, row_index, offset), {"dtype": dtype, "shared_input_weight": shared_input_weight, "shared_input_offset": shared_input_offset, "transpose_x": transpose_x, "transpose_w": transpose_w, "output_bs": output_bs, "group_list_type": group_list_type, "tuning_config": tuning_config}))


@_several_outputs
class GroupedMatmulSwigluQuantV2Output(_NamedTuple):
    """The outputs of `GroupedMatmulSwigluQuantV2`."""

    y: TensorHolder
    y_scale: TensorHolder


def GroupedMatmulSwigluQuantV2(
    x: TensorLike,
    x_scale: TensorLike,
    group_list: TensorLike,
    weight: _Sequence[TensorLike],
    weight_scale: _Sequence[TensorLike],
    weight_assist_matrix: _Sequence[TensorLike],
    bias: TensorLike | None = None,
    smooth_scale: TensorLike | None = None,
    *,
    dequant_mode: int = 0,
    dequant_dtype: int = 0,
    quant_mode: int = 0,
    quant_dtype: int = 0,
    transpose_weight: bool = False,
    group_list_type: int = 0,
    tuning_config: _Ints = [0],
) -> GroupedMatmulSwigluQuantV2Output:
    """y, y_scale = DynamicQuant(SwiGlu((x @ weight[e]) * weight_scale[e] * x_scale)), for the rows of each expert e.

    `group_list` holds the experts' cumulative row ends, or their numbers of rows if `group_list_type` is 1. A list
    holds one tensor for all experts, or one for each. With `dequant_mode` 1 the scales have a row for each block of the
    inner axis. `weight_assist_matrix` is the bias of GroupedMatmul's int8 × int4 form, and `smooth_scale` smooths each
    expert's rows before they are quantised. `quant_dtype` is a DataType, with 0 for int8.

    - `bias` is refused on the CPU: it is reserved, and no board takes it.
    - `quant_mode` is refused on the CPU: only the quantisation of each token is documented.
    - `dequant_dtype` is refused on the CPU: only float32 is documented.
    """
    return GroupedMatmulSwigluQuantV2Output(*_call(_prototype("GroupedMatmulSwigluQuantV2"), (x, x_scale, group_list, weight, weight_scale, weight_assist_matrix, bias, smooth_scale), {"dequant_mode": dequant_mode, "dequant_dtype": dequant_dtype, "quant_mode": quant_mode, "quant_dtype": quant_dtype, "transpose_weight": transpose_weight, "group_list_type": group_list_type, "tuning_config": tuning_config}))


def MoeComputeExpertTokens(sorted_experts: TensorHolder, *, num_experts: int) -> TensorHolder:
    """total_rows_before_expert[e] = the number of `sorted_experts` that are at most e: where expert e's rows end.

    The index `num_experts`, which marks a finished row, belongs to no expert.
    """
    return _cast(TensorHolder, _call(_prototype("MoeComputeExpertTokens"), (sorted_experts,), {"num_experts": num_experts}))


def MoeFinalizeRouting(
    expanded_x: TensorLike,
    x1: TensorLike,
    x2: TensorLike | None,
    bias: TensorLike,
    scales: TensorLike,
    expanded_row_idx: TensorLike,
    expanded_expert_idx: TensorLike,
) -> TensorHolder:
    """y[i] = x1[i] + x2[i] + sum over j of scales[i, j] * (expanded_x[r] + bias[e]), for x1 of n rows.

    There r = expanded_row_idx[i + j * n] and e = expanded_expert_idx[i, j].
    """
    return _cast(TensorHolder, _call(_prototype("MoeFinalizeRouting"), (expanded_x, x1, x2, bias, scales, expanded_row_idx, expanded_expert_idx), {}))


def MoeFinalizeRoutingV2(
    expanded_x: TensorLike,
    expanded_row_idx: TensorLike,
    x1: TensorLike | None = None,
    x2: TensorLike | None = None,
    bias: TensorLike | None = None,
    scales: TensorLike | None = None,
    expert_idx: TensorLike | None = None,
    *,
    drop_pad_mode: int = 0,
) -> TensorHolder:
    """y[i] = x1[i] + x2[i] + sum over j of scales[i, j] * (expanded_x[r] + bias[expert_idx[i, j]]), for n tokens.

    There r = expanded_row_idx[j * n + i] with `drop_pad_mode` 0 or 1, and expanded_row_idx[i * k + j] with 2 or 3, as
    `MoeInitRoutingV2` and `V3` number them. With 1 or 3, `expanded_x` is [experts, capacity, h], and an r of -1 gives
    zeros in place of its row. Without `scales`, k is 1.

    - With `drop_pad_mode` 0 or 2, an A2 needs a row of `expanded_x` for each index, and an index of -1 warns.
    """
    return _cast(TensorHolder, _call(_prototype("MoeFinalizeRoutingV2"), (expanded_x, expanded_row_idx, x1, x2, bias, scales, expert_idx), {"drop_pad_mode": drop_pad_mode}))


@_several_outputs
class MoeGatingTopKOutput(_NamedTuple):
    """The outputs of `MoeGatingTopK`."""

    y: TensorHolder
    expert_idx: TensorHolder
    out: TensorHolder


def MoeGatingTopK(
    x: TensorLike,
    bias: TensorLike | None = None,
    *,
    k: int,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> MoeGatingTopKOutput:
    """y = the scores of the k chosen experts, times `routed_scaling_factor`; `out` holds the scores of all experts.

    The scores are softmax(x) (`norm_type` 0) or sigmoid(x) (1). Only sigmoid scores are renormalised, by their sum plus
    `eps`. `bias` is added for choosing only. Experts form `group_count` groups, ranked by their best score
    (`group_select_mode` 0) or the sum of their best two (1), and are chosen from the best `k_group` groups. Among equal
    scores the lowest index comes first. A board fills `out` only with `out_flag`.

    - An A2 takes 2 axes, and 2048 experts at most once each group is padded to a multiple of 32.
    - `renorm` is refused on the CPU: the boards take only 0.
    """
    return MoeGatingTopKOutput(*_call(_prototype("MoeGatingTopK"), (x, bias), {"k": k, "k_group": k_group, "group_count": group_count, "group_select_mode": group_select_mode, "renorm": renorm, "norm_type": norm_type, "out_flag": out_flag, "routed_scaling_factor": routed_scaling_factor, "eps": eps}))


@_several_outputs
class MoeGatingTopKSoftmaxOutput(_NamedTuple):
    """The outputs of `MoeGatingTopKSoftmax`."""

    y: TensorHolder
    expert_idx: TensorHolder
    row_idx: TensorHolder


def MoeGatingTopKSoftmax(x: TensorLike, finished: TensorLike | None = None, *, k: int) -> MoeGatingTopKSoftmaxOutput:
    """y, expert_idx = top_k(softmax(x)) over the last axis; y is not renormalised. row_idx[i, j] = j * rows + i.

    Where `finished[i]` is true, expert_idx[i] is the number of experts. Of equal scores the lowest index comes first.

    - An A2 takes 2 or 3 axes, and k up to 1024.
    """
    return MoeGatingTopKSoftmaxOutput(*_call(_prototype("MoeGatingTopKSoftmax"), (x, finished), {"k": k}))


@_several_outputs
class MoeGatingTopKSoftmaxV2Output(_NamedTuple):
    """The outputs of `MoeGatingTopKSoftmaxV2`."""

    y: TensorHolder
    expert_idx: TensorHolder
    softmax_result: TensorHolder


def MoeGatingTopKSoftmaxV2(
    x: TensorLike,
    finished: TensorLike | None = None,
    *,
    k: int,
    renorm: int = 0,
    output_softmax_result_flag: bool = False,
) -> MoeGatingTopKSoftmaxV2Output:
    """y, expert_idx = top_k(softmax(x)) over the last axis. With `renorm` 1, y is the softmax of the top k of x.

    Where `finished[i]` is true, expert_idx[i] is the number of experts. `softmax_result` is softmax(x) with
    `output_softmax_result_flag` and `renorm` 0, and else an empty vector.

    - An A2 takes 2 or 3 axes, and k up to 1024.
    """
    return MoeGatingTopKSoftmaxV2Output(*_call(_prototype("MoeGatingTopKSoftmaxV2"), (x, finished), {"k": k, "renorm": renorm, "output_softmax_result_flag": output_softmax_result_flag}))


@_several_outputs
class MoeInitRoutingOutput(_NamedTuple):
    """The outputs of `MoeInitRouting`."""

    expanded_x: TensorHolder
    expanded_row_idx: TensorHolder
    expanded_expert_idx: TensorHolder


def MoeInitRouting(
    x: TensorLike,
    row_idx: TensorLike,
    expert_idx: TensorLike,
    *,
    active_num: int,
) -> MoeInitRoutingOutput:
    """Sort the flat `row_idx` by `expert_idx`, giving p. For x of n rows, expanded_x[i] = x[p[i] % n].

    expanded_row_idx[p[i]] = i, and `expanded_expert_idx` is the sorted list of experts. The sort is stable. With k
    experts a row, `expanded_x` keeps its first `active_num` * k rows.

    - `active_num` 0 warns: it gives no rows, unlike in the later versions.
    """
    return MoeInitRoutingOutput(*_call(_prototype("MoeInitRouting"), (x, row_idx, expert_idx), {"active_num": active_num}))


@_several_outputs
class MoeInitRoutingV2Output(_NamedTuple):
    """The outputs of `MoeInitRoutingV2`."""

    expanded_x: TensorHolder
    expanded_row_idx: TensorHolder
    expert_tokens_count_or_cumsum: TensorHolder
    expert_tokens_before_capacity: TensorHolder


def MoeInitRoutingV2(
    x: TensorLike,
    expert_idx: TensorLike,
    *,
    active_num: int = 0,
    expert_capacity: int = 0,
    expert_num: int = 0,
    drop_pad_mode: int = 0,
    expert_tokens_count_or_cumsum_flag: int = 0,
    expert_tokens_before_capacity_flag: bool = False,
) -> MoeInitRoutingV2Output:
    """Sort the n * k copies of the rows of x by `expert_idx`, stably; expanded_row_idx[i * k + j] is where one went.

    `expanded_x` keeps its first `active_num` rows, or all if that is 0, and `expert_tokens_count_or_cumsum` holds the
    experts' cumulative ends (flag 1) or numbers of rows (2). With `drop_pad_mode` 1, `expanded_x` is [expert_num,
    expert_capacity, h], padded with zeros; a copy past the capacity is dropped, with the index -1, and
    `expert_tokens_before_capacity` counts it still. An output that is not asked for is an empty vector.

    - An A2 needs `expert_capacity` to be at most the number of rows of x.
    """
    return MoeInitRoutingV2Output(*_call(_prototype("MoeInitRoutingV2"), (x, expert_idx), {"active_num": active_num, "expert_capacity": expert_capacity, "expert_num": expert_num, "drop_pad_mode": drop_pad_mode, "expert_tokens_count_or_cumsum_flag": expert_tokens_count_or_cumsum_flag, "expert_tokens_before_capacity_flag": expert_tokens_before_capacity_flag}))


@_several_outputs
class MoeInitRoutingV3Output(_NamedTuple):
    """The outputs of `MoeInitRoutingV3`."""

    expanded_x: TensorHolder
    expanded_row_idx: TensorHolder
    expert_tokens_count_or_cumsum: TensorHolder
    expanded_scale: TensorHolder


def MoeInitRoutingV3(
    x: TensorLike,
    expert_idx: TensorLike,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    *,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: _Ints = [],
    row_idx_type: int = 0,
) -> MoeInitRoutingV3Output:
    """Sort the n * k copies of the rows of x by `expert_idx`, stably, and keep those of `active_expert_range`.

    With `row_idx_type` 0, expanded_row_idx[i * k + j] is where a copy went, or -1; with 1, it lists the sorted copies.
    `expert_tokens_num_type` 0, 1 or 2 gives the active experts' cumulative ends, their numbers of rows, or (expert,
    number) pairs for those that have rows. `active_num` and `drop_pad_mode` are as in `MoeInitRoutingV2`.

    `quant_mode` -1 moves a `scale` per row along with it. 0 gives round(x * scale + offset). 1 is `DynamicQuant`,
    smoothed by the one row of `scale` or by that of each active expert.

    - The published kernel takes only `expert_tokens_num_flag`, `expert_tokens_num_type` 1 or 2, `quant_mode` -1 or
      1, an `active_expert_range`, and no dropping; later releases take the rest.
    - A `quant_mode` above 1 gives formats that an A2 lacks, and is refused on the CPU.
    """
    return MoeInitRoutingV3Output(*_call(_prototype("MoeInitRoutingV3"), (x, expert_idx, scale, offset), {"active_num": active_num, "expert_capacity": expert_capacity, "expert_num": expert_num, "drop_pad_mode": drop_pad_mode, "expert_tokens_num_type": expert_tokens_num_type, "expert_tokens_num_flag": expert_tokens_num_flag, "quant_mode": quant_mode, "active_expert_range": active_expert_range, "row_idx_type": row_idx_type}))


@_several_outputs
class MoeReRoutingOutput(_NamedTuple):
    """The outputs of `MoeReRouting`."""

    permute_tokens: TensorHolder
    permute_per_token_scales: TensorHolder
    permute_token_idx: TensorHolder
    expert_token_num: TensorHolder


def MoeReRouting(
    tokens: TensorLike,
    expert_token_num_per_rank: TensorLike,
    per_token_scales: TensorLike | None = None,
    *,
    expert_token_num_type: int = 1,
    idx_type: int = 0,
) -> MoeReRoutingOutput:
    """Regroup tokens that are sorted by rank and then by expert, so that they are sorted by expert and then by rank.

    expert_token_num_per_rank[r, e] counts the tokens of rank r for expert e. permute_tokens[i] is
    tokens[permute_token_idx[i]], or the other way round if `idx_type` is 1. `expert_token_num` holds each expert's
    number of tokens, or the cumulative ends if `expert_token_num_type` is 0.

    - An A2 takes only `expert_token_num_type` 1 and `idx_type` 0, and tokens of fewer than 16384 elements.
    """
    return MoeReRoutingOutput(*_call(_prototype("MoeReRouting"), (tokens, expert_token_num_per_rank, per_token_scales), {"expert_token_num_type": expert_token_num_type, "idx_type": idx_type}))


@_several_outputs
class MoeTokenPermuteOutput(_NamedTuple):
    """The outputs of `MoeTokenPermute`."""

    permute_tokens: TensorHolder
    sorted_indices: TensorHolder


def MoeTokenPermute(
    tokens: TensorLike,
    indices: TensorLike,
    *,
    num_out_tokens: int = 0,
    padded_mode: bool = False,
) -> MoeTokenPermuteOutput:
    """Sort the copies of `tokens` by `indices`, [n] or [n, k], stably; sorted_indices[i * k + j] is where one went.

    `permute_tokens` is cut as by [:num_out_tokens], unless that is 0.

    - An A2 takes k up to 512, and fewer than 16,777,215 indices.
    - `padded_mode` is refused on the CPU: no board takes it.
    """
    return MoeTokenPermuteOutput(*_call(_prototype("MoeTokenPermute"), (tokens, indices), {"num_out_tokens": num_out_tokens, "padded_mode": padded_mode}))


def MoeTokenUnpermute(
    permuted_tokens: TensorLike,
    sorted_indices: TensorLike,
    probs: TensorLike | None = None,
    *,
    padded_mode: bool = False,
    restore_shape: _Ints = [],
) -> TensorHolder:
    """y[i] = sum over j of probs[i, j] * permuted_tokens[sorted_indices[i * k + j]]. Without `probs`, k is 1.

    A copy adds nothing if its weight is 0, or if its index lies past the tokens because `MoeTokenPermute` dropped it.

    - An A2 takes k up to 512.
    - `padded_mode`, `restore_shape` are refused on the CPU: no board takes it.
    """
    return _cast(TensorHolder, _call(_prototype("MoeTokenUnpermute"), (permuted_tokens, sorted_indices, probs), {"padded_mode": padded_mode, "restore_shape": restore_shape}))
