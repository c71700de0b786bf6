"""A matrix product for each group."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Attr, DataType, Proto, Shape, TensorType, sizes
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.declare import DynamicInput, DynamicOutput, OptionalInput
from ge_builder.ops.families.moe.groups import SILU, GroupedFormula, member
from ge_builder.ops.families.moe.limits import grouped_matmul_limits
from ge_builder.ops.families.moe.product import Factors, expert_product, require_factor_shape
from ge_builder.ops.families.quant import arithmetic
from ge_builder.ops.families.quant.arithmetic import (
    INT4,
    WIDE_FLOATS,
    Tensor,
    dtype_of,
    requantised,
    require_factor,
)
from ge_builder.ops.families.quant.checks import (
    group_ends,
    matrix_shape,
    require_inner,
    rows_past,
    second_column,
)
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work, busy_share, expert_products
from ge_builder.ops.inference.rules import differ, may_equal, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm

_ALREADY_SPLIT, _BY_ROWS, _BY_INNER = -1, 0, 2
_ENDS, _SIZES, _PAIRS = range(3)
_RESULTS = {-1: d.INT8, 0: d.FLOAT16, 1: d.BF16, 2: d.INT32, 3: d.FLOAT}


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

    @classmethod
    def of(cls, operands: Sequence[Any]) -> _Operands:
        """Without the empty vectors that stand for unused inputs."""
        x, weight, *lists, group_list, per_token_scale = operands
        used = ([tensor for tensor in listed if arithmetic.given(tensor) is not None] for listed in lists)
        return cls._make([x, weight, *used, group_list, arithmetic.given(per_token_scale)])


class GroupedMatmul(GroupedFormula):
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
        "group_list_type": (_ENDS, _SIZES, _PAIRS),
        "act_type": range(SILU + 1),
    }
    moves = ("x", "weight")
    reads_part_of = ("x", "per_token_scale")
    also_on_boards = frozenset({INT4})
    notes = (
        "An A2 takes only the dtypes and layouts of its tables, at most 1024 groups (128 in lists), an activation only "
        "for int8 operands, and no `act_type` 3.",
        "Rows past the last group are 0 here and unspecified on a board; a result that depends on them warns.",
    )

    def check_attrs(self) -> None:
        if self.dtype not in _RESULTS and self.dtype not in WIDE_FLOATS:
            raise OperatorError(
                f"dtype={self.dtype} is not valid; use -1 (int8), 0 (float16), 1 (bfloat16) or 2 (int32)"
            )

    def result_dtypes(self, x: Sequence[TensorType], *others: Any) -> Sequence[DataType]:
        if x and x[0].dtype in WIDE_FLOATS | {d.UNDEFINED}:
            return [x[0].dtype]
        return [_RESULTS[self.dtype] if self.dtype in _RESULTS else DataType(self.dtype)]

    def limits(self, *operands: Any) -> Iterator[str]:
        given = _Operands.of(operands)
        if self.dtype not in _RESULTS and given.x[0].dtype not in WIDE_FLOATS:
            yield f"dtype={int(self.dtype)} is read as a DataType here, and a board takes -1 to 3, with 1 for bfloat16"
        yield from grouped_matmul_limits(self, given, self.result_dtypes(given.x)[0])

    def unspecified(self, *operands: Any) -> Mapping[int, str]:
        given = _Operands.of(operands)
        if self.group_type != _BY_ROWS or self.split_item < 2 or not self._cuts(given):
            return {}
        return {0: rows_past("group_list", given.group_list, self._rows(given), counts=self.group_list_type != _ENDS)}

    def _weights_cut(self, given: _Operands) -> bool:
        """Whether the weights' numbers of rows cut the inner axis of a single x."""
        return self.group_type == _BY_INNER and given.group_list is None and len(given.x) == 1 < len(given.weight)

    def _cuts(self, given: _Operands) -> bool:
        """Whether `group_list` cuts a single x into the groups."""
        return len(given.x) == 1 and given.group_list is not None and self.group_type != _ALREADY_SPLIT

    def _groups(self, given: _Operands) -> int:
        if not self._cuts(given):
            return len(given.weight if self._weights_cut(given) else given.x)
        stacked = len(given.weight[0].shape) == 3
        of_weights = given.weight[0].shape[0] if stacked else len(given.weight) if len(given.weight) > 1 else -1
        return int(given.group_list.shape[0] if given.group_list.shape[0] >= 0 else of_weights)

    def infer(self, *operands: Any) -> list[TensorType]:
        given = _Operands.of(operands)
        joins = self.split_item >= 2
        self._check_lists(given)
        groups = self._groups(given)
        shapes = list(self._product_shapes(given, groups if groups >= 0 else 1 if joins else len(self.node.outputs)))
        self._check_factors(given)
        if len(self.node.outputs) != (count := 1 if joins else len(shapes)):
            raise OperatorError(f"with split_item={self.split_item} it has {count} outputs, so pass y_num={count}")
        (dtype,) = self.result_dtypes(given.x)
        is_plain = not (self.act_type or given.per_token_scale or given.antiquant_scale)
        if dtype is d.INT32 and not (is_plain and given.weight[0].dtype in INTEGRAL):
            raise UnsupportedError(
                "an int32 result is the plain integer product; it takes no activation or other scale"
            )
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
            require_rank("group_list", given.group_list, 1 + (self.group_list_type == _PAIRS))
        if self._cuts(given):
            require_rank("x", given.x[0], 2)
        groups, first = self._groups(given), given.weight[0]
        weights = first.shape[0] if first.rank == 3 else len(given.weight)
        if not groups:
            raise ShapeError(f"group_list {given.group_list} must hold at least one group")
        if differ(groups, weights) and not (self._cuts_weight(given) or self._is_sparse(given)):
            stated = f"group_list has {groups} groups" if self._cuts(given) else f"x has {groups} tensors"
            hint = "" if self._cuts(given) else "; to cut a single x into groups, pass group_list and group_type=0"
            raise ShapeError(f"{stated}, but weight has {weights} matrices{hint}")

    def _is_sparse(self, given: _Operands) -> bool:
        """Whether `group_list` names the weight of each group."""
        return bool(self.group_list_type == _PAIRS and self.group_type == _BY_ROWS and self._cuts(given))

    def _members(self, given: _Operands) -> int:
        """The number of weights."""
        if self._cuts_weight(given):
            return self._groups(given)
        return int(given.weight[0].shape[0] if len(given.weight[0].shape) == 3 else len(given.weight))

    def _is_stacked(self, given: _Operands, factors: Sequence[Any]) -> bool:
        """Whether one tensor holds the factors of all groups."""
        is_one_group = len(given.weight[0].shape) == 2 and self._members(given) == 1
        return len(factors) == 1 and len(factors[0].shape) > 1 + is_one_group

    def _cuts_weight(self, given: _Operands) -> bool:
        single = len(given.weight) == 1 and len(given.weight[0].shape) == 2
        return single and self.group_type == _BY_INNER and self._cuts(given)

    def _rows(self, given: _Operands) -> int:
        rows = [matrix_shape("x", x, self.transpose_x)[-2] for x in given.x]
        return rows[0] if self.group_type == _BY_INNER else sizes.total(rows)

    def _product_shapes(self, given: _Operands, groups: int) -> Iterator[Shape]:
        axis = -1 if self.group_type == _BY_INNER else -2
        shapes = [list(matrix_shape("x", x, self.transpose_x)) for x in given.x]
        lengths = [shape[axis] for shape in shapes]
        counts, total = [-1] * groups, sizes.total(lengths)
        if (listed := given.group_list) is not None:
            if self.group_list_type == _PAIRS:
                listed = second_column("group_list", listed, self._members(given))
            require_shape("group_list", listed, (self._groups(given),), "a number for each group")
            if ends := group_ends("group_list", listed, total, counts=self.group_list_type != _ENDS):
                counts = np.diff([0, *ends]).tolist()
        elif self._weights_cut(given):
            counts = [matrix_shape("weight", weight, self.transpose_weight)[0] for weight in given.weight]
            if 0 <= total < sizes.total(counts):
                raise ShapeError(f"the weights have {counts} rows, but the inner axis of x has only {total}")
        cuts = self._cuts(given) or self._weights_cut(given)
        if not cuts and any(map(differ, counts, lengths)):
            raise ShapeError(f"group_list gives groups of {counts}, but the tensors of x have {lengths}")
        for group, size in enumerate(counts):
            x, weight = given.x[group % len(given.x)], given.weight[group % len(given.weight)]
            a, (k, n) = shapes[group % len(shapes)].copy(), matrix_shape("weight", weight, self.transpose_weight)[-2:]
            if cuts and not self._cuts_weight(given):
                a[axis] = size
            if a[-1] != k:  # wording the error would take longer than all the rest, for hundreds of experts
                require_inner(f"x {x}", f"weight {weight}, in group {group},", a[-1], k)
            yield (*a[:-1], n)

    def _check_factors(self, given: _Operands) -> None:
        members = self._members(given)
        if given.offset and (given.x[0].dtype in WIDE_FLOATS or given.weight[0].dtype is INT4) and not given.scale:
            raise OperatorError("offset needs scale")
        for name in Factors._fields:
            factors: Sequence[TensorType] = getattr(given, name)
            stacked = self._is_stacked(given, factors)
            if factors and not stacked and differ(len(factors), members):
                raise ShapeError(f"{name} must hold a vector for each of the {members} groups, or one matrix for all")
            for group in range(max(len(factors), len(given.weight)) if factors else 0):
                factor, weight = factors[group % len(factors)], given.weight[group % len(given.weight)]
                k, n = matrix_shape("weight", weight, self.transpose_weight)[-2:]
                require_factor_shape(name, factor, (members,) * stacked, k, n)
                if name in ("bias", "offset") and factor.rank > 1 + stacked and differ(factor.shape[-2], 1):
                    raise ShapeError(f"{name} {factor} must hold one row for each group")
        for scale, offset in zip(given.antiquant_scale, given.antiquant_offset, strict=False):
            if len(given.antiquant_scale) == len(given.antiquant_offset):
                require_shape("antiquant_offset", offset, scale.shape, "that of antiquant_scale")
        if given.per_token_scale is not None:
            require_shape("per_token_scale", given.per_token_scale, (self._rows(given),), "a number for each row of x")

    def work(self, load: Load, *operands: Any) -> Work:
        given = _Operands.of(operands)
        x, listed, experts = given.x[0], given.group_list, self._members(given)
        if self.group_type != _BY_ROWS or not self._cuts(given):
            columns = itertools.cycle(y.shape[-1] for y in self.results)
            return Work(sum(own.size * n for own, n in zip(given.x, columns, strict=False)), x.dtype)
        most = self._rows(given)
        rows = load.rows(most, experts)
        used = busy_share(rows, experts)
        if listed.value is not None:
            counts = listed.value.reshape(listed.shape[0], -1)[:, -1]
            counts = np.diff(counts, prepend=0) if self.group_list_type == _ENDS else counts
            rows, used = int(counts.sum()), np.count_nonzero(counts) / experts
        per_row = x.size // max(most, 1) * self.results[0].shape[-1]
        return expert_products(x, most, rows, per_row, used, "x y", " ".join(("weight", *Factors._fields)))

    def index_rule(self, *operands: Any) -> IndexRule | None:
        given = _Operands.of(operands)
        by_inner, first = self.group_type == _BY_INNER, given.weight[0]
        if not all(sizes.same_shape(weight.shape, first.shape) for weight in given.weight):
            return None
        inputs: dict[str, Any] = {}
        blocks = set()
        for name in Factors._fields:
            factors = getattr(given, name)
            if factors and len(factors) < len(operands[_Operands._fields.index(name)]):
                return None
            stacked = self._is_stacked(given, factors)
            for factor in factors:
                has_blocks = factor.rank > 1 + stacked and factor.shape[-2] != 1
                blocks |= {factor.shape[-2]} if has_blocks else set()
                inputs.setdefault(name, []).append("_ " * (factor.rank - 1 - has_blocks) + "b " * has_blocks + "n")
        if len(blocks) > 1 or -1 in blocks or (by_inner and (blocks or self._weights_cut(given))):
            return None
        inner, rows = "(b k)" if blocks else "k", "m" if by_inner or len(given.x) == 1 else "_"
        pair = f"{inner} {rows}" if self.transpose_x else f"{rows} {inner}"
        inputs["x"] = ["_ " * (x.rank - 2) + pair for x in given.x]
        inputs["weight"] = "_ " * (first.rank - 2) + (f"n {inner}" if self.transpose_weight else f"{inner} n")
        if by_inner and given.per_token_scale:
            inputs["per_token_scale"] = "m"
        outputs = {"y": ["_ " * (y.rank - 2) + ("m n" if by_inner else "_ n") for y in self.results]}
        if self.act_type or self.results[0].dtype is d.INT8 or (given.offset and first.dtype is not INT4):
            return IndexRule(inputs, outputs)
        linear = [name for name in ("x", "weight") if getattr(given, name)[0].dtype in WIDE_FLOATS]
        return IndexRule(
            inputs,
            outputs,
            reduced={} if by_inner else {"k": "sum", "b": "sum"},
            linear=linear[:1] if given.antiquant_offset else linear,
            added=["bias"],
        )

    def lower(self, onnx: Emitter, *operands: Any) -> Any:
        if self.group_list_type == _PAIRS:
            raise NoOnnxForm("a group_list of pairs is not written in ONNX")
        return super().lower(onnx, *operands)

    def compute(self, on: Any, *operands: Any) -> list[Tensor]:
        given = _Operands.of(operands)
        results = [self._result(on, given, *group) for group in self._pairs(on, given)]
        if self.split_item < 2:
            return results
        if self.group_type == _BY_INNER:
            return [on.stacked(results)]
        return [on.joined(results, on.size(given.x[0], int(self.transpose_x)) if self._cuts(given) else None)]

    def _result(self, on: Any, given: _Operands, group: int, x: Tensor, weight: Tensor, per_token: Tensor) -> Tensor:
        lists = (getattr(given, name) for name in Factors._fields)
        factors = Factors(*(member(on, listed, group, self._is_stacked(given, listed)) for listed in lists))
        dtype = self.results[0].dtype
        if dtype is d.INT32:
            y = on.product(*on.needed(x, weight))
            return y if factors.bias is None else on.biased(y, factors.bias)
        y = expert_product(on, x, weight, factors)
        if per_token is not None:
            y = y * on.column(on.real(per_token))
        y = on.activated(y, self.act_type)
        offset = None if dtype_of(weight) is INT4 else factors.offset
        if dtype is d.INT8:
            return requantised(on, y, offset if factors.scale is None else on.offset(factors.scale, offset))
        return y if offset is None else y + on.real(offset)

    def _pairs(self, on: Any, given: _Operands) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Each group's number, x, weight and part of per_token_scale."""
        xs = [on.transposed(x, self.transpose_x) for x in given.x]
        weights = [on.transposed(weight, self.transpose_weight) for weight in given.weight]
        groups, by_inner = self.countable(self._groups(given)), self.group_type == _BY_INNER
        numbers = given.group_list[:, 0].tolist() if self._is_sparse(given) else range(groups)
        if self._cuts(given):
            listed = given.group_list[:, 1] if self.group_list_type == _PAIRS else given.group_list
            ends = on.ends(listed, groups, self.group_list_type != _ENDS)
        else:
            ends = list(itertools.accumulate(on.size(x, -2) for x in (weights if self._weights_cut(given) else xs)))
        cuts, per_token = self._cuts(given) or self._weights_cut(given), given.per_token_scale
        for group, start, end in zip(numbers, [0, *ends], ends, strict=False):
            yield (
                group,
                on.part(xs[0], start, end, int(by_inner)) if cuts else xs[group],
                on.part(weights[0], start, end)
                if self._cuts_weight(given)
                else member(on, weights, group, len(weights[0].shape) == 3),
                per_token if per_token is None or by_inner else on.part(per_token, start, end),
            )
