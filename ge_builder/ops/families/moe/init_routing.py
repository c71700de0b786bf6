"""The later routing operators, which number a token's k copies side by side: copy j of token i is i * k + j."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, UnsupportedError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.moe.permute import inverse_of, lower_sort
from ge_builder.ops.families.quant.arithmetic import NumPyArithmetic
from ge_builder.ops.families.quant.dynamic import quantised_rows
from ge_builder.ops.families.quant.limits import above
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Routed, Work
from ge_builder.ops.inference.rules import require_in_range, require_integer, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

_INT32, _TOKENS = {d.INT32}, d.FLOATS | {d.INT8}
_NONE, _STATIC, _DYNAMIC = -1, 0, 1
_CUMSUM, _COUNT, _PAIRS = range(3)


def _placed(rows: Array, places: Array, shape: Sequence[int], axes: int = 1) -> Array:
    """Zeros of `shape`, with each row at its place along the first `axes` axes, if that lies inside."""
    result = np.zeros((sizes.product(shape[:axes]), *shape[axes:]), rows.dtype)
    inside = places < len(result)
    result[places[inside]] = rows[inside]
    return result.reshape(shape)


class _InitRouting(Op):
    moves = ("x",)

    def check_attrs(self) -> None:
        if self.drop_pad_mode and min(self.expert_num, self.expert_capacity) < 1:
            raise OperatorError("drop_pad_mode=1 needs expert_num and expert_capacity of at least 1")

    def expanded(self, x: TensorType, expert_idx: TensorType) -> tuple[tuple[int, ...], int]:
        """The shape of `expanded_x`, and the number of copies."""
        require_rank("x", x, 2)
        require_integer("expert_idx", expert_idx)
        require_shape("expert_idx", expert_idx, (x.shape[0], -1), "k experts for each row of x")
        limit = self.expert_num + 1 if self.expert_num > 0 else 2**31
        require_in_range("expert_idx", expert_idx, 0, limit, "the experts and the mark of a finished row")
        copies = sizes.product((sizes.agreed(x.shape[0], expert_idx.shape[0]), expert_idx.shape[1]))
        if self.drop_pad_mode:
            return (self.expert_num, self.expert_capacity, x.shape[1]), copies
        return (sizes.least(copies, self.active_num) if self.active_num > 0 else copies, x.shape[1]), copies

    def route(self, expert_idx: Array, first: int, end: int) -> tuple[Array, Array]:
        """The copies that go to the experts from `first` to `end`, in sorted order, and the place of each."""
        experts = expert_idx.ravel()
        order = np.argsort(experts, kind="stable")
        order = order[(experts[order] >= first) & (experts[order] < end)]
        places = np.arange(len(order))
        if not self.drop_pad_mode:
            return order, places
        experts = experts[order].astype(np.int64)
        within = places - np.searchsorted(experts, experts)
        kept = within < self.expert_capacity
        return order[kept], (experts * self.expert_capacity + within)[kept]

    def counts(self, expert_idx: Array) -> Array:
        experts = max(self.expert_num, 0)
        return np.bincount(expert_idx.ravel(), minlength=experts)[:experts]

    def lower_dropless(self, onnx: Emitter, x: Operand, expert_idx: Operand, cumulative: bool) -> list[Operand]:
        """`expanded_x`, the token of each of its rows, the index, and the counts."""
        if self.drop_pad_mode:
            raise NoOnnxForm("dropping and padding are not written in ONNX")
        order, inverse = lower_sort(onnx, expert_idx)
        tokens = (onnx.Slice(order, [0], [self.active_num]) if self.active_num > 0 else order) / onnx.dim(expert_idx, 1)
        flat, experts = onnx.Reshape(onnx.cast(expert_idx, d.INT64), [-1]), np.arange(max(self.expert_num, 1))[:, None]
        counted = (onnx.LessOrEqual if cumulative else onnx.Equal)(flat, experts)
        return [onnx.Gather(x, tokens), tokens, inverse, onnx.ReduceSum(onnx.cast(counted, d.INT64), [-1], keepdims=0)]

    @property
    def active(self) -> tuple[int, int]:
        """The first expert whose rows are kept, and the end of those."""
        return 0, self.expert_num

    def work(self, load: Load, x: TensorType, expert_idx: TensorType, *_: object) -> Work:
        first, end = self.active
        share = (end - first) / self.expert_num if self.expert_num > 0 else 1
        routed = Routed(expert_idx.size * share, self.expert_num)
        return Work(others=expert_idx.size, shares={"expanded_x": share}, routes=routed)

    def hidden_rule(self) -> IndexRule:
        return IndexRule({"x": "_ h"}, {"expanded_x": "_ _ h" if self.drop_pad_mode else "_ h"})


class MoeInitRoutingV2(_InitRouting):
    """Sort the n * k copies of the rows of x by `expert_idx`, stably; expanded_row_idx[i * k + j] is where one went.

    `expanded_x` keeps its first `active_num` rows, or all if that is 0, and `expert_tokens_count_or_cumsum` holds the
    experts' cumulative ends (flag 1) or numbers of rows (2). With `drop_pad_mode` 1, `expanded_x` is [expert_num,
    expert_capacity, h], padded with zeros; a copy past the capacity is dropped, with the index -1, and
    `expert_tokens_before_capacity` counts it still. An output that is not asked for is an empty vector.
    """

    proto = Proto(
        [Input("x", d.FLOATS), Input("expert_idx", _INT32)],
        [
            Output("expanded_x", d.FLOATS),
            Output("expanded_row_idx", _INT32),
            Output("expert_tokens_count_or_cumsum", _INT32),
            Output("expert_tokens_before_capacity", _INT32),
        ],
        [
            Attr("active_num", d.Int, 0),
            Attr("expert_capacity", d.Int, 0),
            Attr("expert_num", d.Int, 0),
            Attr("drop_pad_mode", d.Int, 0),
            Attr("expert_tokens_count_or_cumsum_flag", d.Int, 0),
            Attr("expert_tokens_before_capacity_flag", d.Bool, False),
        ],
    )
    choices = {"drop_pad_mode": (0, 1), "expert_tokens_count_or_cumsum_flag": range(3)}
    has_unused_outputs = True
    notes = ("An A2 needs `expert_capacity` to be at most the number of rows of x.",)

    def check_attrs(self) -> None:
        super().check_attrs()
        if min(self.active_num, self.expert_capacity, self.expert_num) < 0:
            raise OperatorError("active_num, expert_capacity and expert_num must not be negative")
        if self.expert_tokens_count_or_cumsum_flag and not self.expert_num:
            raise OperatorError("expert_tokens_count_or_cumsum_flag needs expert_num")

    def limits(self, x: TensorType, expert_idx: TensorType) -> Iterator[str]:
        if self.drop_pad_mode and x.shape[0] >= 0:
            yield from above("expert_capacity", self.expert_capacity, x.shape[0])

    def infer(self, x: TensorType, expert_idx: TensorType) -> list[TensorType]:
        shape, copies = self.expanded(x, expert_idx)
        counted = self.expert_num * bool(self.expert_tokens_count_or_cumsum_flag and not self.drop_pad_mode)
        before = self.expert_num * bool(self.expert_tokens_before_capacity_flag and self.drop_pad_mode)
        return [TensorType(x.dtype, shape), *(TensorType(d.INT32, (size,)) for size in (copies, counted, before))]

    def index_rule(self, *operands: Any) -> IndexRule:
        return self.hidden_rule()

    def kernel(self, x: Array, expert_idx: Array) -> list[Array]:
        expanded, _, counted, before = self.results
        order, places = self.route(expert_idx, 0, self.expert_num if self.drop_pad_mode else 2**31)
        rows = _placed(x[order // max(expert_idx.shape[1], 1)], places, expanded.shape, expanded.rank - 1)
        counts = self.counts(expert_idx)
        listed = counts.cumsum() if self.expert_tokens_count_or_cumsum_flag == 1 else counts
        return [rows, inverse_of(order, expert_idx.size, places), listed[: counted.size], counts[: before.size]]

    def lower(self, onnx: Emitter, x: Operand, expert_idx: Operand) -> list[Operand]:
        flag, nothing = self.expert_tokens_count_or_cumsum_flag, np.empty(0, np.int32)
        rows, _, index, counts = self.lower_dropless(onnx, x, expert_idx, flag == 1)
        return [rows, index, counts if flag else onnx.constant(nothing), onnx.constant(nothing)]


class MoeInitRoutingV3(_InitRouting):
    """Sort the n * k copies of the rows of x by `expert_idx`, stably, and keep those of `active_expert_range`.

    With `row_idx_type` 0, expanded_row_idx[i * k + j] is where a copy went, or -1; with 1, it lists the sorted copies.
    `expert_tokens_num_type` 0, 1 or 2 gives the active experts' cumulative ends, their numbers of rows, or (expert,
    number) pairs for those that have rows. `active_num` and `drop_pad_mode` are as in `MoeInitRoutingV2`.

    `quant_mode` -1 moves a `scale` per row along with it. 0 gives round(x * scale + offset). 1 is `DynamicQuant`,
    smoothed by the one row of `scale` or by that of each active expert.
    """

    proto = Proto(
        [
            Input("x", _TOKENS),
            Input("expert_idx", _INT32),
            OptionalInput("scale", {d.FLOAT}),
            OptionalInput("offset", {d.FLOAT}),
        ],
        [
            Output("expanded_x", _TOKENS),
            Output("expanded_row_idx", _INT32),
            Output("expert_tokens_count_or_cumsum", {d.INT64}),
            Output("expanded_scale", {d.FLOAT}),
        ],
        [
            Attr("active_num", d.Int, -1),
            Attr("expert_capacity", d.Int, -1),
            Attr("expert_num", d.Int, -1),
            Attr("drop_pad_mode", d.Int, 0),
            Attr("expert_tokens_num_type", d.Int, 0),
            Attr("expert_tokens_num_flag", d.Bool, False),
            Attr("quant_mode", d.Int, -1),
            Attr("active_expert_range", d.ListInt, []),
            Attr("row_idx_type", d.Int, 0),
        ],
    )
    choices = {"drop_pad_mode": (0, 1), "expert_tokens_num_type": range(3), "row_idx_type": (0, 1)}
    notes = (
        "The published kernel takes only `expert_tokens_num_flag`, `expert_tokens_num_type` 1 or 2, `quant_mode` -1 or "
        "1, an `active_expert_range`, and no dropping; later releases take the rest.",
        "A `quant_mode` above 1 gives formats that an A2 lacks, and is refused on the CPU.",
    )

    @property
    def active(self) -> tuple[int, int]:
        first, end = self.active_expert_range or (0, self.expert_num)
        return first, end

    def check_attrs(self) -> None:
        super().check_attrs()
        if self.expert_num < 1:
            raise OperatorError(f"expert_num={self.expert_num} must be the number of experts")
        if len(self.active_expert_range) not in (0, 2) or not 0 <= self.active[0] < self.active[1] <= self.expert_num:
            raise OperatorError(f"active_expert_range must be [first, end] within the {self.expert_num} experts")
        if self.drop_pad_mode and (self.row_idx_type or self.active != (0, self.expert_num)):
            raise OperatorError("drop_pad_mode=1 needs row_idx_type=0, and all experts active")

    def result_dtypes(self, x: TensorType, *others: Any) -> Sequence[DataType]:
        return x.dtype if self.quant_mode == _NONE else d.INT8, d.INT32, d.INT64, d.FLOAT

    def limits(self, x: TensorType, expert_idx: TensorType, *others: Any) -> Iterator[str]:
        yield from above("expert_num", self.expert_num, 5120 if self.expert_tokens_num_type == _PAIRS else 10240)
        lacking = {
            "expert_tokens_num_flag=False": not self.expert_tokens_num_flag,
            "expert_tokens_num_type=0": self.expert_tokens_num_type == _CUMSUM,
            "quant_mode=0": self.quant_mode == _STATIC,
            "drop_pad_mode=1": self.drop_pad_mode,
            "an empty active_expert_range": not self.active_expert_range,
            "an active_num that drops rows": 0 < self.active_num < expert_idx.size,
        }
        if any(lacking.values()):
            yield f"the published kernel lacks {', '.join(name for name, used in lacking.items() if used)}"

    def unspecified(self, x: TensorType, expert_idx: TensorType, scale: Any, offset: Any) -> Mapping[int, str]:
        found = {}
        if expert_idx.value is not None and not self.drop_pad_mode:
            count = int(((expert_idx.value >= self.active[0]) & (expert_idx.value < self.active[1])).sum())
            if count < self.expanded(x, expert_idx)[0][0]:
                phrase = f"the rows from {count} on (those of no active expert)"
                found = dict.fromkeys((0, 1, 3) if self.row_idx_type else (0, 3), phrase)
        if not self.expert_tokens_num_flag:
            found[2] = "the counts without expert_tokens_num_flag"
        if self.quant_mode == _STATIC or (self.quant_mode == _NONE and scale is None):
            found[3] = "expanded_scale where there are no scales"
        return found

    def infer(self, x: TensorType, expert_idx: TensorType, scale: Any, offset: Any) -> list[TensorType]:
        if self.quant_mode not in (_NONE, _STATIC, _DYNAMIC):
            raise UnsupportedError(f"quant_mode={self.quant_mode} can't run on the CPU; use -1, 0 or 1")
        shape, copies = self.expanded(x, expert_idx)
        active = self.active[1] - self.active[0]
        if (self.quant_mode == _STATIC and scale is None) or (self.quant_mode != _STATIC and offset is not None):
            raise OperatorError("quant_mode=0 needs scale, and no other mode takes offset")
        for name, factor in (("scale", scale), ("offset", offset)):
            if factor is not None and self.quant_mode == _DYNAMIC:
                rows = factor.shape[0] if factor.shape[:1] == (1,) else active
                require_shape(name, factor, (rows, x.shape[1]), "one row, or one for each active expert")
            elif factor is not None:
                require_shape(name, factor, (1,) if self.quant_mode == _STATIC else x.shape[:1])
        counts = (self.expert_num, 2) if self.expert_tokens_num_type == _PAIRS else (active,)
        shapes = shape, (copies,), counts, (sizes.product(shape[:-1]),)
        return [TensorType(*pair) for pair in zip(self.result_dtypes(x), shapes, strict=True)]

    def index_rule(self, *operands: Any) -> IndexRule | None:
        return None if self.quant_mode == _DYNAMIC else self.hidden_rule()

    def kernel(self, x: Array, expert_idx: Array, scale: Array | None, offset: Array | None) -> list[Array]:
        expanded, _, listed, scales = self.results
        first, end = self.active
        order, places = self.route(expert_idx, first, end)
        tokens = order // max(expert_idx.shape[1], 1)
        rows, row_scales = x[tokens], np.zeros(len(order), np.float32)
        if self.quant_mode == _DYNAMIC:
            rows = widened(rows).astype(np.float32)
            if scale is not None:
                rows *= scale if len(scale) == 1 else scale[expert_idx.ravel()[order] - first]
            rows, row_scales = quantised_rows(rows)
        elif scale is not None and self.quant_mode == _STATIC:
            rows = NumPyArithmetic(d.FLOAT).quantised(widened(rows) * scale + (0 if offset is None else offset), d.INT8)
        elif scale is not None:
            row_scales = scale[tokens]
        if self.row_idx_type:
            row_idx = np.pad(order, (0, expert_idx.size - len(order)), constant_values=-1)
        else:
            row_idx = inverse_of(order, expert_idx.size, places)
        counts = self.counts(expert_idx)[first:end]
        if self.expert_tokens_num_type == _PAIRS:
            (busy,) = counts.nonzero()
            counts = _placed(np.stack([busy + first, counts[busy]], 1), np.arange(len(busy)), listed.shape)
        return [
            _placed(rows, places, expanded.shape, expanded.rank - 1),
            row_idx,
            counts.cumsum() if self.expert_tokens_num_type == _CUMSUM else counts,
            _placed(row_scales, places, scales.shape),
        ]

    def lower(self, onnx: Emitter, x: Operand, expert_idx: Operand, scale: Any, offset: Any) -> list[Operand]:
        kind = self.expert_tokens_num_type
        if self.quant_mode != _NONE or self.row_idx_type or kind == _PAIRS or self.active != (0, self.expert_num):
            raise NoOnnxForm("only the plain form with all experts active is written in ONNX")
        rows, tokens, index, counts = self.lower_dropless(onnx, x, expert_idx, kind == _CUMSUM)
        is_active = onnx.Less(onnx.Reshape(expert_idx, [-1]), self.expert_num)
        has_row = onnx.Less(onnx.Range(0, onnx.Size(tokens), 1), onnx.ReduceSum(onnx.cast(is_active, d.INT64)))
        zeros = onnx.Expand(onnx.constant(0, d.FLOAT), onnx.Shape(tokens))
        scales = zeros if scale is None else onnx.Where(has_row, onnx.cast(onnx.Gather(scale, tokens), d.FLOAT), 0)
        rows = onnx.Where(
            onnx.Unsqueeze(has_row, [-1]), onnx.cast(rows, d.DOUBLE if x.dtype is d.DOUBLE else d.FLOAT), 0
        )
        return [rows, onnx.Where(is_active, index, -1), counts, scales]
