"""The scaled matrix product of BLAS."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder.error import ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ir.dtypes import FLOATING, INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.matmul import accumulator
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work, matrix_product
from ge_builder.ops.inference.rules import (
    broadcasts_to,
    differ,
    promote,
    require_dtype,
    require_one_element,
    require_rank,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_scalar, is_float

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion


class GEMM(Op):
    """y = alpha * (a @ b) + beta * c, for two matrices; `transpose_a` and `transpose_b` transpose an operand first.

    `alpha` and `beta` hold one number each, and c broadcasts to the product. y has the common dtype of c and the
    product, which is int32 for int8 operands (suggested). Half-precision products are summed in float32.
    """

    family = "matmul"
    _TYPES = d.dtypes("FLOAT FLOAT16 INT8 INT32")
    proto = Proto(
        [Input("a", _TYPES), Input("b", _TYPES), Input("c", _TYPES), Input("alpha", _TYPES), Input("beta", _TYPES)],
        [Output("y", _TYPES)],
        [Attr("transpose_a", d.Bool, False), Attr("transpose_b", d.Bool, False)],
    )
    promotes = ("a", "b")
    one_dtype = True

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        a, b, c = (x.dtype for x in operands[:3])
        return [promote(accumulator(promote(a, b)), c)]

    def infer(self, a: TensorType, b: TensorType, c: TensorType, alpha: TensorType, beta: TensorType) -> TensorType:
        require_rank("a", a, 2)
        require_rank("b", b, 2)
        require_dtype("a", a, d.REAL_NUMBER, "a floating-point or integer")
        rows, inner_a = a.shape[::-1] if self.transpose_a else a.shape
        inner_b, columns = b.shape[::-1] if self.transpose_b else b.shape
        if differ(inner_a, inner_b):
            raise ShapeError(f"a {a} and b {b} disagree on the inner axis ({inner_a} and {inner_b})")
        y = TensorType(self.result_dtypes(a, b, c)[0], (rows, columns))
        if not broadcasts_to(c.shape, y.shape):
            raise ShapeError(f"c {c} does not broadcast to the product {y}")
        for name, factor in (("alpha", alpha), ("beta", beta)):
            require_one_element(name, factor)
            if y.dtype in INTEGRAL:
                require_dtype(name, factor, INTEGRAL, "an integer")
        return y

    def work(self, load: Load, a: TensorType, *_: object) -> Work:
        return matrix_product(a, self.results[0].shape[-1])

    def index_rule(self, a: TensorType, b: TensorType, c: TensorType, *_: TensorType) -> IndexRule:
        inputs = {"a": "k m" if self.transpose_a else "m k", "b": "n k" if self.transpose_b else "k n"}
        inputs["c"] = ("", "n", "m n")[c.rank]
        return IndexRule(inputs, {"y": "m n"}, reduced={"k": "sum"}, linear=["a", "b"], added=["c"])

    def decompose(self, expansion: Expansion, *operands: Value) -> Value | None:
        if any(x.type.dtype not in FLOATING for x in operands[:3]):
            return None
        call, (a, b, c) = expansion.call, map(expansion.widened, operands[:3])
        alpha, beta = (call("Reshape", expansion.cast(x, a.type.dtype), []) for x in operands[3:])
        product = call("MatMul", a, b, transpose_x1=self.transpose_a, transpose_x2=self.transpose_b)
        y = call("Add", call("Mul", product, alpha), call("Mul", c, beta))
        return expansion.cast(y, self.result_dtypes(*(x.type for x in operands))[0])

    def kernel(self, a: Array, b: Array, c: Array, alpha: Array, beta: Array) -> Array:
        if a.dtype.kind != "f":
            a, b = a.astype(np.int64), b.astype(np.int64)
        product = (a.T if self.transpose_a else a) @ (b.T if self.transpose_b else b)
        return np.asarray(product * alpha.item() + np.multiply(c, beta.item(), dtype=np.result_type(c, product, beta)))

    def lower(self, onnx: Emitter, a: Operand, b: Operand, c: Operand, alpha: Operand, beta: Operand) -> Operand:
        if not is_float(a):
            a, b = onnx.cast(a, d.INT64), onnx.cast(b, d.INT64)
        product = onnx.MatMul(
            onnx.Transpose(a) if self.transpose_a else a, onnx.Transpose(b) if self.transpose_b else b
        )
        result = self.results[0].dtype
        wide = d.INT64 if result in INTEGRAL else d.DOUBLE if result is d.DOUBLE else d.FLOAT
        y = onnx.cast(product, wide) * onnx.cast(as_scalar(onnx, alpha), wide)
        y = y + onnx.cast(c, wide) * onnx.cast(as_scalar(onnx, beta), wide)
        if min(*a.shape, *b.shape, *c.shape) < 0:  # ONNX would also broadcast the product to c
            onnx.require(onnx.Equal(onnx.Shape(y), onnx.Shape(product)))
        return y
