"""Choose each row's experts."""

from __future__ import annotations

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.activation import sigmoid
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


class MoeGatingTopKSoftmax(_Gating):
    """y, expert_idx = top_k(softmax(x)) over the last axis; y is not renormalised. row_idx[i, j] = j * rows + i.

    Where `finished[i]` is true, expert_idx[i] is the number of experts. As suggested for a CPU, the lowest index
    comes first among equal scores.
    """

    proto = Proto(
        [Input("x", d.FLOATS), OptionalInput("finished", {d.BOOL})],
        [Output("y", d.FLOATS), Output("expert_idx", {d.INT32}), Output("row_idx", {d.INT32})],
        [Attr("k", d.Int)],
    )

    def infer(self, x: TensorType, finished: TensorType | None) -> list[TensorType]:
        y, index = self.picked(x)
        if finished is not None:
            require_shape("finished", finished, x.shape[:-1], "a flag for each row of x")
        return [y, index, index]

    def kernel(self, x: Array, finished: Array | None) -> list[Array]:
        scores = _softmax(x)
        experts = _best(scores, self.k)
        y = np.take_along_axis(scores, experts, -1)
        if finished is not None:
            experts = np.where(finished[..., None], x.shape[-1], experts)
        return [y, experts, np.arange(y.size).reshape(self.k, y.size // self.k).T.reshape(y.shape)]

    def lower(self, onnx: Emitter, x: Operand, finished: Operand | None) -> list[Operand]:
        y, experts = _top(onnx, onnx.Softmax(x, axis=-1), self.k)
        if finished is not None:
            experts = onnx.Where(onnx.Unsqueeze(onnx.cast(finished, d.BOOL), [-1]), onnx.dim(x, -1), experts)
        rows = onnx.Transpose(onnx.Reshape(onnx.Range(0, onnx.Size(y), 1), [self.k, -1]))
        return [y, experts, onnx.Reshape(rows, onnx.Shape(y), allowzero=1)]


class MoeGatingTopK(_Gating):
    """y = picked / (sum(picked) + eps) * routed_scaling_factor, where picked are the scores of the k chosen experts.

    The scores are softmax(x) (`norm_type` 0) or sigmoid(x) (1); `bias` is added to them for choosing only. Experts
    form `group_count` groups, ranked by their best score (`group_select_mode` 0) or the sum of their best two (1), and
    are chosen from the best `k_group` groups. Our choices: softmax scores are renormalised too, the lowest index comes
    first among equals, and `out` holds the unbiased scores whatever `out_flag` is.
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
    refuses = {"renorm": "its meaning is not documented"}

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
        return [picked / (picked.sum(axis=-1, keepdims=True) + self.eps) * self.routed_scaling_factor, experts, scores]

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
        return [picked / (onnx.ReduceSum(picked, [-1]) + self.eps) * self.routed_scaling_factor, experts, scores]
