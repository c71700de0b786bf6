"""What an A2 refuses of a GroupedMatmul."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ge_builder.ir import DataType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.families.moe.groups import GELU_ERF
from ge_builder.ops.families.quant.arithmetic import INT4
from ge_builder.ops.families.quant.limits import above, long_rows, unlisted_dtypes

_FORMS = (
    # x, weight, bias, scale, offset, antiquant_scale, per_token_scale, y
    "float32 float32 -|float32 - - - - float32",
    "float16 float16 -|float16 - - - - float16",
    "bfloat16 bfloat16 -|float32 - - - - bfloat16",
    "float16 int8|int4 -|float16 - - float16 - float16",
    "bfloat16 int8|int4 -|float32 - - bfloat16 - bfloat16",
    "int8 int4 float32 uint64 - - float32 bfloat16",
    "int8 int4 float32 uint64 -|float32 - float32 float16",
    "int8 int8 -|int32 uint64 - - - int8",
    "int8 int8 -|int32 bfloat16 - - -|float32 bfloat16",
    "int8 int8 -|int32 float32 - - -|float32 float16",
    "int8 int8 -|int32 - - - - int32",
    "int4 int4 - uint64 - - -|float32 float16|bfloat16",
)


def grouped_matmul_limits(op: Op, given: Any, y: DataType) -> Iterator[str]:
    names = ("x", "weight", "bias", "scale", "offset", "antiquant_scale")
    first = {name: next(iter(getattr(given, name)), None) for name in names}
    x, weight = given.x[0], given.weight[0]
    yield from unlisted_dtypes(_FORMS, **first, per_token_scale=given.per_token_scale, y=y)
    yield from long_rows(x=x, weight=weight)
    is_single, is_quantised = len(given.x) == len(given.weight) == 1, x.dtype in (d.INT8, INT4)
    groups = len(given.weight) if given.group_list is None else given.group_list.shape[0]
    yield from above("the number of groups", groups, 1024 if is_single else 128)
    if op.act_type == GELU_ERF:
        yield "the boards lack act_type=3, the GELU with erf"
    elif op.act_type and not (x.dtype is weight.dtype is d.INT8 and y in d.HALVES):
        yield "an A2 applies act_type only to int8 operands with a floating-point result"
    if is_quantised and op.group_type != 0:
        yield "an A2 takes a quantised x only with group_type=0"
    if op.transpose_x != (op.group_type == 2):
        yield "an A2 transposes x with group_type=2, and only then"
    if op.group_type == 2 and (op.transpose_weight or given.bias or given.antiquant_scale):
        yield "with group_type=2 an A2 takes no bias, and no transposed or quantised weight"
    if op.group_type == -1 and (given.group_list is not None or op.split_item > 1):
        yield "with group_type=-1 an A2 takes no group_list, and gives an output for each group"
    if op.group_type == 0 and op.split_item < 2:
        yield "with group_type=0 an A2 gives one output; pass split_item=3"
    if weight.dtype is d.INT8 and any(scale.rank > 1 + (weight.rank == 3) for scale in given.antiquant_scale):
        yield "an A2 takes scales for blocks only with an int4 weight"
    if is_quantised and weight.dtype is INT4:
        if op.transpose_weight or (weight.shape[-1] > 0 and weight.shape[-1] % 8):
            yield "beside a quantised x, an int4 weight must not be transposed, and needs a multiple of 8 columns"
        if x.dtype is d.INT8 and op.group_list_type != 1:
            yield "with an int8 x and an int4 weight, an A2 reads group_list as sizes whatever group_list_type says"
        yield from above("the inner axis", x.shape[-1] if x.dtype is d.INT8 else 0, 18432)
