# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `graph`."""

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


def Assign(
    ref: TensorLike,
    value: TensorLike,
    *,
    validate_shape: bool = True,
    use_locking: bool = False,
) -> TensorHolder:
    """ref[...] = value, in place; returns `ref`. `validate_shape` and `use_locking` are reserved, as in GE."""
    return _cast(TensorHolder, _call(_prototype("Assign"), (ref, value), {"validate_shape": validate_shape, "use_locking": use_locking}))


def AssignAdd(ref: TensorLike, value: TensorLike, *, use_locking: bool = False) -> TensorHolder:
    """ref += value, in place; returns `ref`. `use_locking` is reserved, as in GE.

    A float32 `ref` also takes a half-precision `value`.

    - Warns of an int64 `ref` with more than one element.
    """
    return _cast(TensorHolder, _call(_prototype("AssignAdd"), (ref, value), {"use_locking": use_locking}))


def Const(owner_graph_builder: GraphBuilder, *, value: Tensor = Tensor()) -> TensorHolder:
    """y = value"""
    return _cast(TensorHolder, _call(_prototype("Const"), (), {"value": value}, builder=owner_graph_builder))


def Constant(owner_graph_builder: GraphBuilder, *, value: Tensor = Tensor()) -> TensorHolder:
    """y = value"""
    return _cast(TensorHolder, _call(_prototype("Constant"), (), {"value": value}, builder=owner_graph_builder))


def FileConstant(
    owner_graph_builder: GraphBuilder,
    *,
    shape: _Ints,
    dtype: DataType,
    file_path: str = "",
    file_id: str = "",
) -> TensorHolder:
    """A weight held as raw bytes in a file.

    As in GE, the file is the private attribute `location`, with `offset` and `length`; else `file_path`; else the one
    that the option `ge.exec.value_bins` lists for `file_id`. It is mapped when the graph first runs, and its pages are
    read as they are used.

    - Warns of an `offset` without `location`, which counts here and not on a board.
    """
    return _cast(TensorHolder, _call(_prototype("FileConstant"), (), {"shape": shape, "dtype": dtype, "file_path": file_path, "file_id": file_id}, builder=owner_graph_builder))


def Identity(x: TensorHolder) -> TensorHolder:
    """y = x"""
    return _cast(TensorHolder, _call(_prototype("Identity"), (x,), {}))


def IdentityN(x: _Sequence[TensorHolder], y_num: int | None = None) -> list[TensorHolder]:
    """y[i] = x[i]"""
    return _cast(_Holders, _call(_prototype("IdentityN"), (x,), {}, counts=(y_num,)))


def NoOp(owner_graph_builder: GraphBuilder) -> TensorHolder:
    """Does nothing; control edges meet at it."""
    return _cast(TensorHolder, _call(_prototype("NoOp"), (), {}, builder=owner_graph_builder))
