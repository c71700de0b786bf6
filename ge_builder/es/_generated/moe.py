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

    With `antiquant_scale`, the weight is (weight + antiquant_offset) * antiquant_scale. Pass [] for an unused list. A
    list holds a tensor for each group, or one whose first axis counts the groups. With `group_type` 0, `group_list`
    cuts the rows of a single x; with 2, the inner axis of x and of weight; with -1, x is split already. It holds
    cumulative ends, or sizes if `group_list_type` is 1. `split_item` 0 or 1 gives an output for each group, and 2 or 3
    one for all. `act_type` 0 to 5 is none, ReLU, tanh GELU, erf GELU, FastGelu or SiLU. Integer products are exact.

    Our choices: rows past the last group give 0; the one output of `group_type` 2 is [groups, m, n]; `dtype` is a
    DataType (or -1 for int8), but at its default a floating-point x keeps its own. `tuning_config` is ignored.

    - 64-bit integer scales are packed hardware words whose layout is unconfirmed; they are refused on the CPU.
    - Scales for blocks of the inner axis are not documented, and are refused on the CPU.
    - `offset` is refused on the CPU: its meaning is not documented.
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

    Our choices: an absent factor is 1, an absent `row_index` counts from 0, and `output_bs` 0 means as many rows as
    x has. `tuning_config` is ignored.

    - 64-bit integer scales are packed hardware words whose layout is unconfirmed; they are refused on the CPU.
    - The boards need `output_bs` to be at most the number of rows of x.
    - `bias`, `offset` are refused on the CPU: the formula for int4 weights is not documented.
    """
    return _cast(TensorHolder, _call(_prototype("GroupedMatmulFinalizeRouting"), (x, w, scale, bias, pertoken_scale, group_list, shared_input, logit, row_index, offset), {"dtype": dtype, "shared_input_weight": shared_input_weight, "shared_input_offset": shared_input_offset, "transpose_x": transpose_x, "transpose_w": transpose_w, "output_bs": output_bs, "group_list_type": group_list_type, "tuning_config": tuning_config}))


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
    """y = picked / (sum(picked) + eps) * routed_scaling_factor, where picked are the scores of the k chosen experts.

    The scores are softmax(x) (`norm_type` 0) or sigmoid(x) (1); `bias` is added to them for choosing only. Experts
    form `group_count` groups, ranked by their best score (`group_select_mode` 0) or the sum of their best two (1), and
    are chosen from the best `k_group` groups. Our choices: softmax scores are renormalised too, the lowest index comes
    first among equals, and `out` holds the unbiased scores whatever `out_flag` is.

    - `renorm` is refused on the CPU: its meaning is not documented.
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

    Where `finished[i]` is true, expert_idx[i] is the number of experts. As suggested for a CPU, the lowest index
    comes first among equal scores.
    """
    return MoeGatingTopKSoftmaxOutput(*_call(_prototype("MoeGatingTopKSoftmax"), (x, finished), {"k": k}))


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

    expanded_row_idx[p[i]] = i, and `expanded_expert_idx` is the sorted list of experts. Our choices: the sort is
    stable, and with k experts a row, `expanded_x` keeps its first `active_num` * k rows, or all if that is 0.
    """
    return MoeInitRoutingOutput(*_call(_prototype("MoeInitRouting"), (x, row_idx, expert_idx), {"active_num": active_num}))
