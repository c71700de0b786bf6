"""A batch of matrix products with its transposes built in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant.arithmetic import NumPyArithmetic, requantised
from ge_builder.ops.families.quant.checks import require_inner
from ge_builder.ops.families.quant.limits import LONGEST_AXIS, above
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work, matrix_product
from ge_builder.ops.inference.rules import differ, require_float, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand

_KEPT, _ROWS_FIRST = [0, 1, 2], [1, 0, 2]


class TransposeBatchMatMul(Op):
    """y = transpose(transpose(x1, perm_x1) @ transpose(x2, perm_x2) + bias, perm_y), of shape [m, b, n].

    An empty `perm_x1` or `perm_x2` is [0, 1, 2], and `perm_y` is [1, 0, 2]. With `batch_split_factor` s above 1, y is
    [s, m, b / s * n]. With `scale`, which is packed as by `TransQuantParamV2`, y is the int8 round(y * scale) of shape
    [m, 1, b * n]. `enable_hf32` only trades a board's precision for speed.
    """

    family = "matmul"
    proto = Proto(
        [
            Input("x1", d.FLOATS),
            Input("x2", d.FLOATS),
            OptionalInput("bias", d.FLOATS),
            OptionalInput("scale", {d.INT64, d.UINT64}),
        ],
        [Output("y", d.FLOATS | {d.INT8})],
        [
            Attr("perm_x1", d.ListInt, []),
            Attr("perm_x2", d.ListInt, []),
            Attr("perm_y", d.ListInt, []),
            Attr("enable_hf32", d.Bool, False),
            Attr("batch_split_factor", d.Int, 1),
        ],
    )
    notes = ("An A2 needs all three perms, takes no bias, keeps k last in x1, and does not transpose x2.",)

    @property
    def _perms(self) -> tuple[list[int], list[int]]:
        return list(self.perm_x1 or _KEPT), list(self.perm_x2 or _KEPT)

    def check_attrs(self) -> None:
        if any(sorted(perm) != _KEPT for perm in self._perms) or list(self.perm_y or _ROWS_FIRST) != _ROWS_FIRST:
            raise OperatorError("perm_x1 and perm_x2 must each order 0, 1 and 2, and perm_y must be [1, 0, 2]")
        if self.batch_split_factor < 1:
            raise OperatorError(f"batch_split_factor={self.batch_split_factor} must be at least 1")

    def result_dtypes(self, x1: TensorType, x2: TensorType, bias: Any, scale: Any) -> Sequence[DataType]:
        return [x1.dtype if scale is None else d.INT8]

    def limits(self, x1: TensorType, x2: TensorType, bias: Any, scale: Any) -> Iterator[str]:
        if list(self.perm_x1) not in (_KEPT, _ROWS_FIRST) or list(self.perm_x2) != _KEPT or not self.perm_y:
            yield "an A2 needs perm_x1 [0, 1, 2] or [1, 0, 2], perm_x2 [0, 1, 2] and perm_y [1, 0, 2]"
        if bias is not None or x1.dtype is not x2.dtype or (scale is not None and x1.dtype is not d.FLOAT16):
            yield "an A2 takes equal dtypes, no bias, and a scale only for float16"
        row = sizes.product(x1.shape[1:]) if self._perms[0] == _ROWS_FIRST else x1.shape[2]
        yield from above("the longest row", max(row, x2.shape[2], scale.size if scale else 0), LONGEST_AXIS)

    def infer(self, x1: TensorType, x2: TensorType, bias: TensorType | None, scale: TensorType | None) -> TensorType:
        for name, x in (("x1", x1), ("x2", x2)):
            require_float(name, x)
            require_rank(name, x, 3)
        (b, m, k), (batch, inner, n) = (
            [x.shape[a] for a in perm] for x, perm in zip((x1, x2), self._perms, strict=True)
        )
        require_inner(f"x1 {x1}", f"x2 {x2}", k, inner)
        split = self.batch_split_factor
        if differ(b, batch) or ((b := sizes.agreed(b, batch)) > 0 and b % split):
            raise ShapeError(f"x1 {x1} and x2 {x2} must have one batch size, which batch_split_factor={split} divides")
        if bias is not None:
            require_shape("bias", bias, (n,), "a number for each column")
        width = sizes.product((sizes.quotient(b, split), n))
        if scale is None:
            return TensorType(x1.dtype, (m, b, n) if split == 1 else (split, m, width))
        if split > 1:
            raise OperatorError("scale needs batch_split_factor=1")
        require_shape("scale", scale, (width,), "a number for each column of each product")
        return TensorType(d.INT8, (m, 1, width))

    def work(self, load: Load, x1: TensorType, x2: TensorType, *_: object) -> Work:
        return matrix_product(x1, x2.shape[self._perms[1][-1]])

    def index_rule(self, x1: TensorType, x2: TensorType, bias: Any, scale: Any) -> IndexRule:
        split = self.batch_split_factor
        batch = "b" if split == 1 else "(s b)"
        spelt = [
            " ".join(names[perm.index(axis)] for axis in _KEPT)
            for names, perm in zip(((batch, "m", "k"), (batch, "k", "n")), self._perms, strict=True)
        ]
        inputs = {"x1": spelt[0], "x2": spelt[1], "bias": "n", "scale": "(b n)"}
        if scale is not None:
            return IndexRule(inputs, {"y": "m 1 (b n)"})
        linear: dict[str, Any] = {"reduced": {"k": "sum"}, "linear": ["x1", "x2"], "added": ["bias"], "product": True}
        if split == 1:
            return IndexRule(inputs, {"y": "m b n"}, **linear)
        return IndexRule(inputs, {"y": "s m (b n)"}, {"s": split}, whole="s", **linear)

    def kernel(self, x1: Array, x2: Array, bias: Array | None, scale: Array | None) -> Any:
        y = x1.transpose(self._perms[0]) @ x2.transpose(self._perms[1])
        y = y if bias is None else y + bias
        b, m, n = y.shape
        y = y.reshape(self.batch_split_factor, b // self.batch_split_factor, m, n).swapaxes(1, 2)
        y, on = y.reshape(self.results[0].shape), NumPyArithmetic(d.FLOAT)
        return y if scale is None else requantised(on, y * on.scale(scale), on.offset(scale, None))

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand, bias: Operand | None, scale: Operand | None) -> Operand:
        if scale is not None or self.batch_split_factor > 1 or min(x1.shape + x2.shape) < 0:
            raise NoOnnxForm("only the plain form with fixed sizes is written in ONNX")
        a, b = (
            x if perm == _KEPT else onnx.Transpose(x, perm=perm)
            for x, perm in zip((x1, onnx.cast(x2, x1.dtype)), self._perms, strict=True)
        )
        y = onnx.MatMul(a, b)
        return onnx.Transpose(y if bias is None else y + onnx.cast(bias, x1.dtype), perm=_ROWS_FIRST)
