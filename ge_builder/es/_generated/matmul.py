# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `matmul`."""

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


def BatchMatMul(x1: TensorLike, x2: TensorLike, *, adj_x1: bool = False, adj_x2: bool = False) -> TensorHolder:
    """y = x1 @ x2 over the last two axes; the others broadcast. `adj_x1` and `adj_x2` transpose an operand first.

    Half-precision products are summed in float32. Operands of two dtypes are promoted as in Add, so int8 times float16
    gives float16 (a guess).

    - Warns when x1 and x2 differ in dtype, and of a bias that is not one row as wide as the product.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("BatchMatMul"), (x1, x2), {"adj_x1": adj_x1, "adj_x2": adj_x2}))


def BatchMatMulV2(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    offset_w: TensorLike | None = None,
    *,
    adj_x1: bool = False,
    adj_x2: bool = False,
    offset_x: int = 0,
) -> TensorHolder:
    """y = x1 @ x2 + bias, as BatchMatMul; int8 and int4 operands give int32. `offset_x` is as in MatMulV2.

    - Warns when x1 and x2 differ in dtype, and of a bias that is not one row as wide as the product.
    - Warns of more than 8 axes.
    - `offset_w` is refused on the CPU: GE reserves it, and defines no meaning.
    """
    return _cast(TensorHolder, _call(_prototype("BatchMatMulV2"), (x1, x2, bias, offset_w), {"adj_x1": adj_x1, "adj_x2": adj_x2, "offset_x": offset_x}))


def GEMM(
    a: TensorLike,
    b: TensorLike,
    c: TensorLike,
    alpha: TensorLike,
    beta: TensorLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> TensorHolder:
    """y = alpha * (a @ b) + beta * c, for two matrices; `transpose_a` and `transpose_b` transpose an operand first.

    `alpha` and `beta` hold one number each, and c broadcasts to the product. y has the common dtype of c and the
    product, which is int32 for int8 operands (suggested). Half-precision products are summed in float32.

    - Operands of two dtypes promote as in Add (a guess), with a warning.
    """
    return _cast(TensorHolder, _call(_prototype("GEMM"), (a, b, c, alpha, beta), {"transpose_a": transpose_a, "transpose_b": transpose_b}))


def MatMul(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
) -> TensorHolder:
    """y = x1 @ x2 + bias, for two matrices; `transpose_x1` and `transpose_x2` transpose an operand first.

    Half-precision products are summed in float32. Operands of two dtypes are promoted as in Add (a guess).

    - Warns when x1 and x2 differ in dtype, and of a bias that is not one row as wide as the product.
    - Warns of more than 8 axes.
    """
    return _cast(TensorHolder, _call(_prototype("MatMul"), (x1, x2, bias), {"transpose_x1": transpose_x1, "transpose_x2": transpose_x2}))


def MatMulV2(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    offset_w: TensorLike | None = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    offset_x: int = 0,
) -> TensorHolder:
    """y = x1 @ x2 + bias, as MatMul; int8 and int4 operands give int32.

    `offset_x` changes nothing, as in GE's reference functions. For int8 and int4 that is a guess, and warns.

    - Warns when x1 and x2 differ in dtype, and of a bias that is not one row as wide as the product.
    - Warns of more than 8 axes.
    - `offset_w` is refused on the CPU: GE reserves it, and defines no meaning.
    """
    return _cast(TensorHolder, _call(_prototype("MatMulV2"), (x1, x2, bias, offset_w), {"transpose_x1": transpose_x1, "transpose_x2": transpose_x2, "offset_x": offset_x}))


def TransposeBatchMatMul(
    x1: TensorLike,
    x2: TensorLike,
    bias: TensorLike | None = None,
    scale: TensorLike | None = None,
    *,
    perm_x1: _Ints = [],
    perm_x2: _Ints = [],
    perm_y: _Ints = [],
    enable_hf32: bool = False,
    batch_split_factor: int = 1,
) -> TensorHolder:
    """y = transpose(transpose(x1, perm_x1) @ transpose(x2, perm_x2) + bias, perm_y), of shape [m, b, n].

    An empty `perm_x1` or `perm_x2` is [0, 1, 2], and `perm_y` is [1, 0, 2]. With `batch_split_factor` s above 1, y is
    [s, m, b / s * n]. With `scale`, which is packed as by `TransQuantParamV2`, y is the int8 round(y * scale) of shape
    [m, 1, b * n]. `enable_hf32` only trades a board's precision for speed.

    - An A2 needs all three perms, takes no bias, keeps k last in x1, and does not transpose x2.
    """
    return _cast(TensorHolder, _call(_prototype("TransposeBatchMatMul"), (x1, x2, bias, scale), {"perm_x1": perm_x1, "perm_x2": perm_x2, "perm_y": perm_y, "enable_hf32": enable_hf32, "batch_split_factor": batch_split_factor}))
