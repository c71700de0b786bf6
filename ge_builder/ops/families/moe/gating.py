"""Choose each row's experts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, Proto, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.activation import sigmoid
from ge_builder.ops.families.quant.limits import above
from ge_builder.ops.families.quant.steps import apply, cast
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import require_float, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _best(x: Array, k: int) -> Array:
    """The positions of the `k` largest along the last axis; of equals, the first comes first."""
    return np.argsort(-x, axis=-1, kind="stable")[..., :k]


def _top(onnx: Emitter, x: Operand, k: int) -> list[Operand]:
    return onnx.multi("TopK", [x.dtype, d.INT64], x, [k], axis=-1)


class _Gating(Op):
    def check_attrs(self) -> None:
        if self.k < 1:
            raise OperatorError(f"k={self.k} must be at least 1")

    def picked(self, x: TensorType) -> tuple[TensorType, TensorType]:
        """The types of the chosen experts' weights and of their indices."""
        require_float("x", x)
        if not x.rank or 0 <= x.shape[-1] < self.k:
            raise ShapeError(f"x {x} must hold the scores of at least k={self.k} experts along its last axis")
        shape = (*x.shape[:-1], self.k)
        return TensorType(x.dtype, shape), TensorType(d.INT32, shape)


class _TopKSoftmax(_Gating):
    notes = ("An A2 takes 2 or 3 axes, and k up to 1024.",)
    renorm: int = 0

    def limits(self, x: TensorType, finished: TensorType | None) -> Iterator[str]:
        yield from above("k", self.k, 1024)
        if x.rank not in (2, 3):
            yield f"x {x} must have 2 or 3 axes"

    def chosen_types(self, x: TensorType, finished: TensorType | None) -> tuple[TensorType, TensorType]:
        y, index = self.picked(x)
        if finished is not None:
            require_shape("finished", finished, x.shape[:-1], "a flag for each row of x")
        return y, index

    def chosen(self, x: Array, finished: Array | None) -> tuple[Array, Array, Array]:
        """The chosen experts' weights, their indices, and the scores that they were chosen by."""
        scores = x if self.renorm else _softmax(x)
        experts = _best(scores, self.k)
        y = np.take_along_axis(scores, experts, -1)
        if finished is not None:
            experts = np.where(finished[..., None], x.shape[-1], experts)
        return _softmax(y) if self.renorm else y, experts, scores

    def lower_chosen(self, onnx: Emitter, x: Operand, finished: Operand | None) -> tuple[Operand, Operand, Operand]:
        scores = x if self.renorm else onnx.Softmax(x, axis=-1)
        y, experts = _top(onnx, scores, self.k)
        if finished is not None:
            experts = onnx.Where(onnx.Unsqueeze(onnx.cast(finished, d.BOOL), [-1]), onnx.dim(x, -1), experts)
        return onnx.Softmax(y, axis=-1) if self.renorm else y, experts, scores

    def decompose_chosen(self, parts: Expansion, x: Value, finished: Value | None) -> tuple[Value, Value, Value]:
        scores = cast(parts, x) if self.renorm else parts.call("SoftmaxV2", cast(parts, x))
        y, experts = parts.call("TopKV2", scores, self.k)
        if finished is not None:
            count = parts.call("Gather", parts.call("Shape", x), x.type.rank - 1)
            experts = parts.call("SelectV2", parts.call("Unsqueeze", finished, axes=[-1]), count, experts)
        return cast(parts, parts.call("SoftmaxV2", y) if self.renorm else y, x.type.dtype), experts, scores


class MoeGatingTopKSoftmax(_TopKSoftmax):
    """y, expert_idx = top_k(softmax(x)) over the last axis; y is not renormalised. row_idx[i, j] = j * rows + i.

    Where `finished[i]` is true, expert_idx[i] is the number of experts. Of equal scores the lowest index comes first.
    """

    proto = Proto(
        [Input("x", d.FLOATS), OptionalInput("finished", {d.BOOL})],
        [Output("y", d.FLOATS), Output("expert_idx", {d.INT32}), Output("row_idx", {d.INT32})],
        [Attr("k", d.Int)],
    )

    def infer(self, x: TensorType, finished: TensorType | None) -> list[TensorType]:
        y, index = self.chosen_types(x, finished)
        return [y, index, index]

    def decompose(self, parts: Expansion, x: Value, finished: Value | None) -> list[Value]:
        y, experts, _ = self.decompose_chosen(parts, x, finished)
        shape = parts.call("Shape", experts)
        rows = parts.call("Reshape", parts.call("Range", 0, parts.call("ReduceProd", shape, [0]), 1), [self.k, -1])
        return [y, experts, parts.call("Reshape", parts.call("Transpose", rows, [1, 0]), shape)]

    def kernel(self, x: Array, finished: Array | None) -> list[Array]:
        y, experts, _ = self.chosen(x, finished)
        return [y, experts, np.arange(y.size).reshape(self.k, y.size // self.k).T.reshape(y.shape)]

    def lower(self, onnx: Emitter, x: Operand, finished: Operand | None) -> list[Operand]:
        y, experts, _ = self.lower_chosen(onnx, x, finished)
        rows = onnx.Transpose(onnx.Reshape(onnx.Range(0, onnx.Size(y), 1), [self.k, -1]))
        return [y, experts, onnx.Reshape(rows, onnx.Shape(y), allowzero=1)]


class MoeGatingTopKSoftmaxV2(_TopKSoftmax):
    """y, expert_idx = top_k(softmax(x)) over the last axis. With `renorm` 1, y is the softmax of the top k of x.

    Where `finished[i]` is true, expert_idx[i] is the number of experts. `softmax_result` is softmax(x) with
    `output_softmax_result_flag` and `renorm` 0, and else an empty vector.
    """

    proto = Proto(
        [Input("x", d.FLOATS), OptionalInput("finished", {d.BOOL})],
        [Output("y", d.FLOATS), Output("expert_idx", {d.INT32}), Output("softmax_result", {d.FLOAT})],
        [Attr("k", d.Int), Attr("renorm", d.Int, 0), Attr("output_softmax_result_flag", d.Bool, False)],
    )
    choices = {"renorm": (0, 1)}
    has_unused_outputs = True

    @property
    def _gives_scores(self) -> bool:
        return bool(self.output_softmax_result_flag and not self.renorm)

    def infer(self, x: TensorType, finished: TensorType | None) -> list[TensorType]:
        return [*self.chosen_types(x, finished), TensorType(d.FLOAT, x.shape if self._gives_scores else (0,))]

    def index_rule(self, *operands: Any) -> IndexRule:
        outputs = {"y": "... k", "expert_idx": "... k", "softmax_result": "... e" if self._gives_scores else "_"}
        return IndexRule({"x": "... e", "finished": "..."}, outputs, whole="k e")

    def decompose(self, parts: Expansion, x: Value, finished: Value | None) -> list[Value]:
        y, experts, scores = self.decompose_chosen(parts, x, finished)
        return [y, experts, scores if self._gives_scores else parts.const(np.empty(0, np.float32))]

    def kernel(self, x: Array, finished: Array | None) -> list[Array]:
        y, experts, scores = self.chosen(x, finished)
        return [y, experts, scores if self._gives_scores else np.empty(0)]

    def lower(self, onnx: Emitter, x: Operand, finished: Operand | None) -> list[Operand]:
        y, experts, scores = self.lower_chosen(onnx, x, finished)
        return [y, experts, scores if self._gives_scores else onnx.constant(np.empty(0, np.float32))]


class MoeGatingTopK(_Gating):
    """y = the scores of the k chosen experts, times `routed_scaling_factor`; `out` holds the scores of all experts.

    The scores are softmax(x) (`norm_type` 0) or sigmoid(x) (1). Only sigmoid scores are renormalised, by their sum plus
    `eps`. `bias` is added for choosing only. Experts form `group_count` groups, ranked by their best score
    (`group_select_mode` 0) or the sum of their best two (1), and are chosen from the best `k_group` groups. Among equal
    scores the lowest index comes first. A board fills `out` only with `out_flag`.
    """

    proto = Proto(
        [Input("x", d.FLOATS), OptionalInput("bias", d.FLOATS)],
        [Output("y", d.FLOATS), Output("expert_idx", {d.INT32}), Output("out", {d.FLOAT})],
        [
            Attr("k", d.Int),
            Attr("k_group", d.Int, 1),
            Attr("group_count", d.Int, 1),
            Attr("group_select_mode", d.Int, 0),
            Attr("renorm", d.Int, 0),
            Attr("norm_type", d.Int, 0),
            Attr("out_flag", d.Bool, False),
            Attr("routed_scaling_factor", d.Float, 1.0),
            Attr("eps", d.Float, 1e-20),
        ],
    )
    choices = {"group_select_mode": (0, 1), "norm_type": (0, 1)}
    refuses = {"renorm": "the boards take only 0"}
    notes = ("An A2 takes 2 axes, and 2048 experts at most once each group is padded to a multiple of 32.",)

    def limits(self, x: TensorType, bias: TensorType | None) -> Iterator[str]:
        if x.rank != 2 or (bias is not None and bias.dtype is not x.dtype):
            yield "an A2 takes an x of 2 axes, and a bias of its dtype"
        size = max(x.shape[-1], 0) // self.group_count
        yield from above("the padded number of experts", -(-size // 32) * 32 * self.group_count, 2048)

    def unspecified(self, *operands: Any) -> Mapping[int, str]:
        return {} if self.out_flag else {2: "out without out_flag"}

    def index_rule(self, *operands: Any) -> IndexRule:
        return IndexRule(
            {"x": "... e", "bias": "e"}, {"y": "... k", "expert_idx": "... k", "out": "... e"}, whole="k e"
        )

    def decompose(self, parts: Expansion, x: Value, bias: Value | None) -> list[Value] | None:
        if self.k_group < self.group_count:
            return None
        scores = parts.call("Sigmoid" if self.norm_type else "SoftmaxV2", cast(parts, x))
        y, experts = parts.call("TopKV2", apply(parts, "Add", scores, bias), self.k)
        if bias is not None:
            y = parts.call("GatherElements", scores, experts, dim=-1)
        if self.norm_type:
            y = parts.call(
                "RealDiv", y, apply(parts, "Add", parts.call("ReduceSum", y, [-1], keep_dims=True), self.eps)
            )
        return [cast(parts, apply(parts, "Mul", y, self.routed_scaling_factor), x.type.dtype), experts, scores]

    def check_attrs(self) -> None:
        super().check_attrs()
        if not 1 <= self.k_group <= self.group_count:
            raise OperatorError(f"k_group={self.k_group} must be from 1 to group_count={self.group_count}")

    def infer(self, x: TensorType, bias: TensorType | None) -> list[TensorType]:
        y, index = self.picked(x)
        if bias is not None:
            require_shape("bias", bias, x.shape[-1:], "a number for each expert")
        if (experts := x.shape[-1]) >= 0:
            size, left_over = divmod(experts, self.group_count)
            if left_over:
                raise ShapeError(
                    f"the {experts} experts of x {x} don't form group_count={self.group_count} equal groups"
                )
            if self.k > size * self.k_group:
                raise ShapeError(f"k={self.k} is more than the experts of k_group={self.k_group} groups of {size}")
            if size <= self.group_select_mode and self.k_group < self.group_count:
                raise ShapeError(f"group_select_mode=1 needs two experts in each group, and x {x} gives one")
        return [y, index, TensorType(d.FLOAT, x.shape)]

    def kernel(self, x: Array, bias: Array | None) -> list[Array]:
        scores = sigmoid(x) if self.norm_type else _softmax(x)
        merit = scores if bias is None else scores + bias
        if self.k_group < self.group_count:
            groups = merit.reshape(*x.shape[:-1], self.group_count, x.shape[-1] // self.group_count)
            ranking = np.sort(groups, axis=-1)[..., -1 - self.group_select_mode :].sum(axis=-1)
            kept = np.zeros(ranking.shape, np.bool_)
            np.put_along_axis(kept, _best(ranking, self.k_group), True, -1)
            merit = np.where(kept[..., None], groups, -np.inf).reshape(x.shape)
        experts = _best(merit, self.k)
        picked = np.take_along_axis(scores, experts, -1)
        if self.norm_type:
            picked = picked / (picked.sum(axis=-1, keepdims=True) + self.eps)
        return [picked * self.routed_scaling_factor, experts, scores]

    def lower(self, onnx: Emitter, x: Operand, bias: Operand | None) -> list[Operand]:
        # ONNX Runtime's Sigmoid flushes small scores to 0, which would change who is chosen.
        scores = 1 / (onnx.Exp(-x) + 1) if self.norm_type else onnx.Softmax(x, axis=-1)
        merit = scores if bias is None else scores + onnx.cast(bias, x.dtype)
        if self.k_group < self.group_count:
            groups = onnx.Reshape(merit, [*(0,) * (x.rank - 1), self.group_count, -1])
            ranking = onnx.ReduceSum(_top(onnx, groups, 1 + self.group_select_mode)[0], [-1], keepdims=0)
            chosen = onnx.Unsqueeze(_top(onnx, ranking, self.k_group)[1], [-2])
            kept = onnx.cast(onnx.Equal(chosen, np.arange(self.group_count, dtype=np.int64)[:, None]), d.INT32)
            masked = onnx.Where(onnx.cast(onnx.ReduceMax(kept, [-1]), d.BOOL), groups, -np.inf)
            merit = onnx.Reshape(masked, onnx.Shape(x))
        experts = _top(onnx, merit, self.k)[1]
        picked = onnx.GatherElements(scores, experts, axis=-1)
        if self.norm_type:
            picked = picked / (onnx.ReduceSum(picked, [-1]) + self.eps)
        return [picked * self.routed_scaling_factor, experts, scores]
