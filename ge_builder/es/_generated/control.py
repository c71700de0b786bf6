# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `control`."""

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


def Case(
    branch_index: TensorLike,
    input: _Sequence[TensorLike],
    output_num: int,
    branches: _Sequence[Graph],
) -> list[TensorHolder]:
    """output = branches[branch_index](*input); an index out of range, negative too, runs the last branch."""
    return _cast(_Holders, _call(_prototype("Case"), (branch_index, input), {}, counts=(output_num,), subgraphs=(branches,)))


def If(
    cond: TensorLike,
    input: _Sequence[TensorLike],
    output_num: int,
    then_branch: Graph,
    else_branch: Graph,
) -> list[TensorHolder]:
    """output = then_branch(*input) if cond else else_branch(*input)

    A scalar `cond` is true when non-zero; any other is true when it is not empty, whatever it holds.

    - Warns of a constant `cond` between -1 and 1, which GE's compiler truncates to false.
    """
    return _cast(_Holders, _call(_prototype("If"), (cond, input), {}, counts=(output_num,), subgraphs=(then_branch, else_branch)))


def PartitionedCall(
    args: _Sequence[TensorHolder],
    output_num: int,
    f: Graph,
    *,
    config: str = "",
    config_proto: str = "",
    executor_type: str = "",
) -> list[TensorHolder]:
    """output = f(*args). The attributes steer TensorFlow's placement and don't change the result."""
    return _cast(_Holders, _call(_prototype("PartitionedCall"), (args,), {"config": config, "config_proto": config_proto, "executor_type": executor_type}, counts=(output_num,), subgraphs=(f,)))


def While(
    input: _Sequence[TensorHolder],
    output_num: int,
    cond: Graph,
    body: Graph,
    *,
    parallel_iterations: int = 10,
) -> list[TensorHolder]:
    """while cond(*values): values = body(*values), from values = input.

    The condition is true as for `If`. Shapes may change from pass to pass, dtypes not. `parallel_iterations` does
    not change the result.
    """
    return _cast(_Holders, _call(_prototype("While"), (input,), {"parallel_iterations": parallel_iterations}, counts=(output_num,), subgraphs=(cond, body)))
