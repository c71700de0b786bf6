"""The experts' last matrix product, fused with the weighted sum of each token's rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import OperatorError, OutOfRangeError, ShapeError, UnsupportedError
from ge_builder.ir import Attr, DataType, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.moe.groups import GroupedFormula
from ge_builder.ops.families.moe.product import Factors, expert_product, is_shifted, require_factor_shape
from ge_builder.ops.families.quant.arithmetic import Tensor, require_factor
from ge_builder.ops.families.quant.checks import group_ends, matrix_shape, require_inner
from ge_builder.ops.families.quant.limits import unlisted_dtypes
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work, busy_share, expert_products
from ge_builder.ops.inference.rules import differ, require_in_range, require_integer, require_rank, require_shape

_FACTORS = d.FLOAT8S | d.dtypes("INT8 FLOAT4_E2M1")
_BLOCK_SCALE = DataType.DT_FLOAT8_E8M0
_FORMS = (
    # x, w, scale, bias, offset
    "int8 int8 float32|bfloat16 -|bfloat16|float32 -",
    "int8 int4 int64 float32 -|float32",
)


class GroupedMatmulFinalizeRouting(GroupedFormula):
    """y[row_index[i]] += (x[i] @ w[e]) * scale[e] * pertoken_scale[i] * logit[i], for each row i of each expert e.

    y is [output_bs, n] and starts at zero; repeated indices accumulate. `group_list` holds the experts' numbers of
    rows, or their cumulative ends if `group_list_type` is 0; rows past the last expert's are unused. `shared_input` *
    `shared_input_weight` is added to the rows from `shared_input_offset`. Integer products are exact.

    y is float32 whatever `dtype` says. An int4 w takes `bias`, `offset` and packed scales as in GroupedMatmul's int8 ×
    int4 form. An absent factor is 1, an absent `row_index` counts from 0, and `output_bs` 0 means as many rows as x
    has; a board may refuse these, so they warn. `tuning_config` is a hint.
    """

    proto = Proto(
        [
            Input("x", _FACTORS),
            Input("w", _FACTORS | d.dtypes("INT4")),
            OptionalInput("scale", {d.FLOAT, d.INT64, _BLOCK_SCALE, d.BF16}),
            OptionalInput("bias", {d.FLOAT, d.BF16}),
            OptionalInput("pertoken_scale", {d.FLOAT, _BLOCK_SCALE}),
            OptionalInput("group_list", {d.INT64}),
            OptionalInput("shared_input", {d.BF16}),
            OptionalInput("logit", {d.FLOAT}),
            OptionalInput("row_index", d.INDEX),
            OptionalInput("offset", {d.FLOAT}),
        ],
        [Output("y", {d.FLOAT})],
        [
            Attr("dtype", d.Int, 0),
            Attr("shared_input_weight", d.Float, 1.0),
            Attr("shared_input_offset", d.Int, 0),
            Attr("transpose_x", d.Bool, False),
            Attr("transpose_w", d.Bool, False),
            Attr("output_bs", d.Int, 0),
            Attr("group_list_type", d.Int, 1),
            Attr("tuning_config", d.ListInt, []),
        ],
    )
    choices = {"group_list_type": (0, 1)}
    moves = ("x", "w")
    reads_part_of = ("x", "pertoken_scale", "logit", "row_index")
    notes = (
        "An A2 takes `dtype` 0, an `output_bs` from 1 to the number of rows of x, and no transposed x.",
        "`bias` or `offset` beside an int8 w is refused on the CPU: the published source has no formula for them.",
    )

    def check_attrs(self) -> None:
        for name in ("output_bs", "shared_input_offset"):
            if getattr(self, name) < 0:
                raise OperatorError(f"{name}={getattr(self, name)} must not be negative")

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return [d.FLOAT]

    def limits(self, x: TensorType, w: TensorType, scale: Any, bias: Any, *others: Any) -> Iterator[str]:
        yield from unlisted_dtypes(_FORMS, x=x, w=w, scale=scale, bias=bias, offset=others[-1])
        if self.dtype or self.transpose_x:
            yield "an A2 takes only dtype=0, which is float32, and no transposed x"
        if not self.output_bs or others[1] is None or others[4] is None:
            yield "a board needs output_bs, group_list and row_index"
        if 0 <= (rows := x.shape[self.transpose_x]) < self.output_bs:
            yield f"output_bs={self.output_bs} is more than the {rows} rows of x"

    def infer(self, *operands: Any) -> TensorType:
        x, w, scale, bias, pertoken_scale, group_list, shared_input, logit, row_index, offset = operands
        for name, factor, rank in (("x", x, 2), ("w", w, 3)):
            require_factor(name, factor)
            require_rank(name, factor, rank)
        (m, inner), (experts, k, n) = matrix_shape("x", x, self.transpose_x), matrix_shape("w", w, self.transpose_w)
        require_inner(f"x {x}", f"w {w}", inner, k)
        if not experts:
            raise ShapeError(f"w {w} must hold at least one expert's matrix")
        y = TensorType(d.FLOAT, (self.output_bs or m, n))
        if scale is not None and scale.dtype is not _BLOCK_SCALE:
            require_factor_shape("scale", scale, (experts,), k, n)
        for name, factor in (("bias", bias), ("offset", offset)):
            if factor is not None:
                require_shape(name, factor, (experts, *(1,) * (factor.rank == 3), n), "a number per expert and column")
        for name, per_row in (("pertoken_scale", pertoken_scale), ("logit", logit), ("row_index", row_index)):
            if per_row is not None and per_row.dtype is not _BLOCK_SCALE:
                require_shape(name, per_row, (m,), "a number for each row of x")
        self._check_rows(y, self._used_rows(group_list, experts, m), row_index)
        if shared_input is not None:
            require_shape("shared_input", shared_input, (-1, n), "rows as wide as the result's")
            if 0 <= y.shape[0] < self.shared_input_offset + shared_input.shape[0]:
                raise ShapeError(f"shared_input {shared_input}, from row {self.shared_input_offset}, overruns y {y}")
        return y

    def _used_rows(self, group_list: TensorType | None, experts: int, rows: int) -> int:
        if group_list is None:
            if differ(experts, 1):
                raise OperatorError(f"group_list must say which rows belong to each of the {experts} experts")
            return rows
        require_shape("group_list", group_list, (experts,), "a number for each expert of w")
        ends = group_ends("group_list", group_list, rows, counts=self.group_list_type == 1)
        return ends[-1] if ends else -1

    def _check_rows(self, y: TensorType, used: int, row_index: TensorType | None) -> None:
        if row_index is None:
            if 0 <= y.shape[0] < used:
                raise OutOfRangeError(f"without row_index, the {used} rows of x don't fit y {y}")
            return
        require_integer("row_index", row_index)
        if row_index.value is not None and used >= 0:
            require_in_range("row_index", TensorType.of(row_index.value[:used]), 0, y.shape[0], f"the rows of y {y}")

    def work(self, load: Load, x: TensorType, w: TensorType, *_: object) -> Work:
        most, experts = x.shape[int(self.transpose_x)], w.shape[0]
        rows, per_row = load.rows(most, experts), x.size // max(most, 1) * self.results[0].shape[-1]
        return expert_products(x, most, rows, per_row, busy_share(rows, experts), "x", "w scale bias offset")

    def index_rule(self, x: TensorType, w: TensorType, scale: TensorType | None, *others: Any) -> IndexRule | None:
        if scale is not None and scale.dtype is _BLOCK_SCALE:
            return None
        has_blocks = scale is not None and scale.rank == 3 and scale.shape[1] != 1
        inner = "(b k)" if has_blocks else "k"
        inputs = {
            "x": f"{inner} _" if self.transpose_x else f"_ {inner}",
            "w": f"_ n {inner}" if self.transpose_w else f"_ {inner} n",
            "scale": "_ b n" if has_blocks else "... n",
            **dict.fromkeys(("bias", "offset"), "... n"),
            "shared_input": "_ n",
        }
        for name, factor in (("scale", scale), ("bias", others[0]), ("offset", others[-1])):
            if factor is not None:
                inputs[name] = inputs[name].replace("... ", "_ " * (factor.rank - 1))
        return IndexRule(inputs, {"y": "_ n"}, reduced={"k": "sum", "b": "sum"}, added=["bias", "shared_input"])

    def compute(self, on: Any, *operands: Tensor) -> Tensor:
        x, w, scale, bias, pertoken_scale, group_list, shared_input, logit, row_index, offset = operands
        if (bias is not None or offset is not None) and not is_shifted(x, w, bias):
            raise UnsupportedError("bias, with or without offset, serves only an int8 x with an int4 w")
        x, w = on.transposed(x, self.transpose_x), on.transposed(w, self.transpose_w)
        if group_list is None:
            ends = [on.size(x, 0)]
        else:
            ends = on.ends(group_list, self.countable(max(w.shape[0], group_list.shape[0])), self.group_list_type == 1)
        parts = []
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            factors = Factors(
                *(None if factor is None else on.item(factor, expert) for factor in (bias, scale, offset))
            )
            parts.append(expert_product(on, on.part(x, start, end), on.item(w, expert), factors))
        updates = on.joined(parts)
        for factor in (pertoken_scale, logit):
            if factor is not None:
                updates = updates * on.column(on.real(on.part(factor, 0, ends[-1])))
        height = self.output_bs or on.size(x, 0)
        y = on.summed_into(
            height, on.count(0, ends[-1]) if row_index is None else on.part(row_index, 0, ends[-1]), updates
        )
        if shared_input is None:
            return y
        shared_rows = on.count(self.shared_input_offset, on.size(shared_input, 0))
        return y + on.summed_into(height, shared_rows, on.real(shared_input) * self.shared_input_weight)
