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

    - Warns for an inner axis outside 256 to 65534, a bias known not to be zero, and a transposed x1.
    - With `rank_size` left at 0 the group decides at run time, and the rows of the result are -1 until then.
    - `is_trans_a` is refused on the CPU: the boards lack it, and which axis it would gather is not documented.
    """
    return AllGatherMatmulOutput(*_call(_prototype("AllGatherMatmul"), (x1, x2, bias), {"group": group, "is_trans_a": is_trans_a, "is_trans_b": is_trans_b, "gather_index": gather_index, "comm_turn": comm_turn, "rank_size": rank_size, "is_gather_out": is_gather_out}))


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
    in x3's dtype, or else in bfloat16 for a bfloat16 scale and float16 for any other. With only x2 quantised, x2 stands
    for (x2 + antiquant_offset) * antiquant_scale, one scale per `antiquant_group_size` rows if that is not 0.

    - An integer `dequant_scale` is refused: it holds packed hardware words.
    - `comm_quant_scale_1`, `comm_quant_scale_2`, `comm_quant_mode` are refused on the CPU: how a board quantises
      the transfer is not documented.
    - `group_size` is refused on the CPU: the packing of its block sizes is not documented.
    """
    return _cast(TensorHolder, _call(_prototype("MatmulAllReduce"), (x1, x2, bias, x3, antiquant_scale, antiquant_offset, dequant_scale, pertoken_scale, comm_quant_scale_1, comm_quant_scale_2), {"group": group, "reduce_op": reduce_op, "is_trans_a": is_trans_a, "is_trans_b": is_trans_b, "comm_turn": comm_turn, "antiquant_group_size": antiquant_group_size, "group_size": group_size, "y_dtype": y_dtype, "comm_quant_mode": comm_quant_mode}))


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

    - Warns for an inner axis outside 256 to 65534, a bias known not to be zero, and a transposed x1.
    - With `rank_size` left at 0 the group decides at run time, and the rows of the result are -1 until then.
    """
    return _cast(TensorHolder, _call(_prototype("MatmulReduceScatter"), (x1, x2, bias), {"group": group, "reduce_op": reduce_op, "is_trans_a": is_trans_a, "is_trans_b": is_trans_b, "comm_turn": comm_turn, "rank_size": rank_size}))
