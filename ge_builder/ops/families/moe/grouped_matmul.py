"""A matrix product for each group."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Attr, DataType, Proto, Shape, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.declare import DynamicInput, DynamicOutput, OptionalInput
from ge_builder.ops.families.moe.groups import SILU, GroupedFormula
from ge_builder.ops.families.quant.arithmetic import PACKED_NOTE, WIDE_FLOATS, Tensor, dequantised, require_factor
from ge_builder.ops.families.quant.checks import group_ends, matrix_shape, output_dtype, require_inner
from ge_builder.ops.inference.rules import differ, may_equal, require_rank, require_shape

_ALREADY_SPLIT, _BY_ROWS, _BY_INNER = -1, 0, 2
_PER_GROUP = ("bias", "scale", "antiquant_scale", "antiquant_offset")


class _Operands(NamedTuple):
    x: Sequence[Any]
    weight: Sequence[Any]
    bias: Sequence[Any]
    scale: Sequence[Any]
    offset: Sequence[Any]
    antiquant_scale: Sequence[Any]
    antiquant_offset: Sequence[Any]
    group_list: Any
    per_token_scale: Any


class GroupedMatmul(GroupedFormula):
    """y[g] = act((x[g] @ weight[g] + bias[g]) * scale[g] * per_token_scale) for each group g.

    With `antiquant_scale`, the weight is (weight + antiquant_offset) * antiquant_scale. Pass [] for an unused list. A
    list holds a tensor for each group, or one whose first axis counts the groups. With `group_type` 0, `group_list`
    cuts the rows of a single x; with 2, the inner axis of x and of weight; with -1, x is split already. It holds
    cumulative ends, or sizes if `group_list_type` is 1. `split_item` 0 or 1 gives an output for each group, and 2 or 3
    one for all. `act_type` 0 to 5 is none, ReLU, tanh GELU, erf GELU, FastGelu or SiLU. Integer products are exact.

    Our choices: rows past the last group give 0; the one output of `group_type` 2 is [groups, m, n]; `dtype` is a
    DataType (or -1 for int8), but at its default a floating-point x keeps its own. `tuning_config` is ignored.
    """

    proto = Proto(
        [
            DynamicInput("x", d.FLOATS | {d.INT8}),
            DynamicInput("weight", d.FLOATS | d.dtypes("INT8 INT4")),
            DynamicInput("bias", d.dtypes("FLOAT16 FLOAT INT32")),
            DynamicInput("scale", d.dtypes("UINT64 BF16 FLOAT")),
            DynamicInput("offset", {d.FLOAT}),
            DynamicInput("antiquant_scale", d.HALVES),
            DynamicInput("antiquant_offset", d.HALVES),
            OptionalInput("group_list", {d.INT64}),
            OptionalInput("per_token_scale", {d.FLOAT}),
        ],
        [DynamicOutput("y", d.FLOATS | {d.INT8})],
        [
            Attr("split_item", d.Int, 0),
            Attr("dtype", d.Int, 0),
            Attr("transpose_weight", d.Bool, False),
            Attr("transpose_x", d.Bool, False),
            Attr("group_type", d.Int, -1),
            Attr("group_list_type", d.Int, 0),
            Attr("act_type", d.Int, 0),
            Attr("tuning_config", d.ListInt, [0]),
        ],
    )
    choices = {
        "split_item": range(4),
        "group_type": (_ALREADY_SPLIT, _BY_ROWS, _BY_INNER),
        "group_list_type": (0, 1),
        "act_type": range(SILU + 1),
    }
    moves = ("x", "weight")
    refuses = {"offset": "its meaning is not documented"}
    notes = (PACKED_NOTE, "Scales for blocks of the inner axis are not documented, and are refused on the CPU.")

    def check_attrs(self) -> None:
        if self.dtype != -1:
            output_dtype("dtype", self.dtype, WIDE_FLOATS | {d.INT8})

    def result_dtypes(self, x: Sequence[TensorType], *others: Any) -> Sequence[DataType]:
        if x and not self.dtype and x[0].dtype in WIDE_FLOATS | {d.UNDEFINED}:
            return [x[0].dtype]
        return [d.INT8 if self.dtype == -1 else DataType(self.dtype)]

    def _cuts(self, given: _Operands) -> bool:
        """Whether `group_list` cuts a single x into the groups."""
        return len(given.x) == 1 and given.group_list is not None and self.group_type != _ALREADY_SPLIT

    def _groups(self, given: _Operands) -> int:
        if not self._cuts(given):
            return len(given.x)
        stacked = len(given.weight[0].shape) == 3
        of_weights = given.weight[0].shape[0] if stacked else len(given.weight) if len(given.weight) > 1 else -1
        return int(given.group_list.shape[0] if given.group_list.shape[0] >= 0 else of_weights)

    def infer(self, *operands: Any) -> list[TensorType]:
        given = _Operands(*operands)
        joins = self.split_item >= 2
        self._check_lists(given)
        groups = self._groups(given)
        shapes = list(self._product_shapes(given, groups if groups >= 0 else 1 if joins else len(self.node.outputs)))
        self._check_factors(given, groups, shapes)
        if len(self.node.outputs) != (count := 1 if joins else len(shapes)):
            raise OperatorError(f"with split_item={self.split_item} it has {count} outputs, so pass y_num={count}")
        (dtype,) = self.result_dtypes(given.x)
        if not joins:
            return [TensorType(dtype, shape) for shape in shapes]
        common = 0 if self.group_type == _BY_INNER else 1
        if not all(len(shape) == 2 and may_equal(shape[common:], shapes[0][common:]) for shape in shapes):
            raise ShapeError(f"the groups' results {[list(shape) for shape in shapes]} can't be joined into one")
        first = groups if self.group_type == _BY_INNER else self._rows(given)
        return [TensorType(dtype, (first, *shapes[0][common:]))]

    def _check_lists(self, given: _Operands) -> None:
        if not given.x or not given.weight:
            raise OperatorError("x and weight must each hold at least one tensor")
        if given.antiquant_offset and not given.antiquant_scale:
            raise OperatorError("antiquant_offset needs antiquant_scale")
        for x in given.x:
            require_factor("x", x)
        for weight in given.weight:
            require_factor("weight", weight)
            require_rank("weight", weight, *((2, 3) if len(given.weight) == 1 else (2,)))
        if given.group_list is not None:
            require_rank("group_list", given.group_list, 1)
        if self._cuts(given):
            require_rank("x", given.x[0], 2)
        groups, first = self._groups(given), given.weight[0]
        weights = first.shape[0] if first.rank == 3 else len(given.weight)
        if not groups:
            raise ShapeError(f"group_list {given.group_list} must hold at least one group")
        if differ(groups, weights) and not self._cuts_weight(given):
            stated = f"group_list has {groups} groups" if self._cuts(given) else f"x has {groups} tensors"
            hint = "" if self._cuts(given) else "; to cut a single x into groups, pass group_list and group_type=0"
            raise ShapeError(f"{stated}, but weight has {weights} matrices{hint}")

    def _cuts_weight(self, given: _Operands) -> bool:
        single = len(given.weight) == 1 and len(given.weight[0].shape) == 2
        return single and self.group_type == _BY_INNER and self._cuts(given)

    def _rows(self, given: _Operands) -> int:
        rows = [matrix_shape("x", x, self.transpose_x)[-2] for x in given.x]
        return -1 if -1 in rows else rows[0] if self.group_type == _BY_INNER else sum(rows)

    def _product_shapes(self, given: _Operands, groups: int) -> Iterator[Shape]:
        axis = -1 if self.group_type == _BY_INNER else -2
        shapes = [list(matrix_shape("x", x, self.transpose_x)) for x in given.x]
        lengths = [shape[axis] for shape in shapes]
        sizes = [-1] * groups
        if given.group_list is not None:
            require_shape("group_list", given.group_list, (self._groups(given),), "a number for each group")
            total = -1 if -1 in lengths else sum(lengths)
            if ends := group_ends("group_list", given.group_list, total, counts=self.group_list_type == 1):
                sizes = np.diff([0, *ends]).tolist()
        if not self._cuts(given) and any(map(differ, sizes, lengths)):
            raise ShapeError(f"group_list gives groups of {sizes}, but the tensors of x have {lengths}")
        for group, size in enumerate(sizes):
            x, weight = given.x[group % len(given.x)], given.weight[group % len(given.weight)]
            a, (k, n) = shapes[group % len(shapes)].copy(), matrix_shape("weight", weight, self.transpose_weight)[-2:]
            if self._cuts(given) and not self._cuts_weight(given):
                a[axis] = size
            require_inner(f"x {x}", f"weight {weight}, in group {group},", a[-1], k)
            yield (*a[:-1], n)

    def _check_factors(self, given: _Operands, groups: int, shapes: Sequence[Shape]) -> None:
        for name in _PER_GROUP:
            factors: Sequence[TensorType] = getattr(given, name)
            if name != "bias" and any(factor.rank > 1 + (len(factors) == 1) for factor in factors):
                raise UnsupportedError(f"{name} {factors[0]} holds scales for blocks, whose layout is not documented")
            stacked = len(factors) == 1 and factors[0].rank == 2
            if factors and not stacked and differ(len(factors), groups):
                raise ShapeError(f"{name} must hold a vector for each of the {groups} groups, or one matrix for all")
            for factor, shape in zip(itertools.cycle(factors), shapes):
                wanted = (groups, shape[-1]) if stacked else shape[-1:]
                require_shape(name, factor, wanted, "a number for each column of each group")
        if given.per_token_scale is not None:
            require_shape("per_token_scale", given.per_token_scale, (self._rows(given),), "a number for each row of x")

    def compute(self, on: Any, *operands: Any) -> list[Tensor]:
        given = _Operands(*operands)
        results = []
        for group, (x, weight, per_token) in enumerate(self._pairs(on, given)):
            bias, scale, weight_scale, weight_offset = (
                _member(on, getattr(given, name), group, 1) for name in _PER_GROUP
            )
            x, weight = on.needed(x, weight)
            if weight_scale is not None:
                weight = dequantised(on, weight, weight_scale, weight_offset, lambda factor: factor)
            y = on.product(x, weight)
            y = on.real(y if bias is None else on.biased(y, bias))
            if scale is not None:
                y = y * on.scale(scale)
            if per_token is not None:
                y = y * on.column(on.real(per_token))
            results.append(on.quantised(on.activated(y, self.act_type), self.results[0].dtype))
        if self.split_item < 2:
            return results
        if self.group_type == _BY_INNER:
            return [on.stacked(results)]
        return [on.joined(results, on.size(given.x[0], int(self.transpose_x)) if self._cuts(given) else None)]

    def _pairs(self, on: Any, given: _Operands) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each group's x, weight and part of per_token_scale."""
        xs = [on.transposed(x, self.transpose_x) for x in given.x]
        weights = [on.transposed(weight, self.transpose_weight) for weight in given.weight]
        groups, by_inner = self.countable(self._groups(given)), self.group_type == _BY_INNER
        if self._cuts(given):
            ends = on.ends(given.group_list, groups, self.group_list_type == 1)
        else:
            ends = list(itertools.accumulate(on.size(x, -2) for x in xs))
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            per_token = given.per_token_scale
            yield (
                on.part(xs[0], start, end, int(by_inner)) if self._cuts(given) else xs[group],
                on.part(weights[0], start, end) if self._cuts_weight(given) else _member(on, weights, group, 2),
                per_token if per_token is None or by_inner else on.part(per_token, start, end),
            )


def _member(on: Any, tensors: Sequence[Tensor], group: int, rank: int) -> Tensor | None:
    """A group's tensor, of `rank` axes, from a list with one for each group or one for all."""
    if not tensors:
        return None
    return on.item(tensors[0], group) if len(tensors[0].shape) > rank else tensors[group]
