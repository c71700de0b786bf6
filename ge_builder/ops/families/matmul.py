"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import DTypeError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType
from ge_builder.ir.dtypes import INTEGRAL, dtype_name
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import broadcast_shapes, broadcasts_to, differ, promote, require_integer
from ge_builder.ops.lowering.emitter import Emitter, Operand

_PLAIN = d.FLOATS | {d.INT32}
_RESULTS = _PLAIN | d.dtypes("HIFLOAT8")
_QUANTISED = d.dtypes("INT8 INT4")
_SHORT_INTEGERS = d.dtypes("INT4 INT8 UINT8 INT16")
_V2_INPUTS = [
    Input("x1", _RESULTS | _QUANTISED),
    Input("x2", _RESULTS | _QUANTISED),
    OptionalInput("bias", _PLAIN),
    OptionalInput("offset_w", _QUANTISED),
]
_TRANSPOSES = [Attr("transpose_x1", d.Bool, False), Attr("transpose_x2", d.Bool, False)]
_ADJOINTS = [Attr("adj_x1", d.Bool, False), Attr("adj_x2", d.Bool, False)]
RESERVED_OFFSET = {"offset_w": "GE reserves it, and defines no meaning"}


def accumulator(dtype: DataType) -> DataType:
    """The dtype of a sum of products."""
    return d.INT32 if dtype in _SHORT_INTEGERS else dtype


def lower_product(onnx: Emitter, a: Operand, b: Operand, rank_b: int, scale: float = 1.0) -> Operand:
    """`a @ b.mT * scale`, with no transposed copy of `b` where ONNX Runtime can avoid one."""
    if a.dtype is d.FLOAT and not onnx.exporting:
        return onnx.contrib("FusedMatMul", a, b, transB=1, alpha=float(scale))
    product = onnx.MatMul(a, _transposed(onnx, b, rank_b))
    return product if scale == 1 else product * scale


def _transposed(onnx: Emitter, x: Operand, rank: int) -> Operand:
    return onnx.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


class Product(Op):
    promotes = ("x1", "x2")
    notes = ("Warns when x1 and x2 differ in dtype, and of a bias that is not one row as wide as the product.",)
    most_axes = 8
    offset_x = 0
    batched = False

    @property
    def transposes(self) -> tuple[bool, bool]:
        return (self.adj_x1, self.adj_x2) if self.batched else (self.transpose_x1, self.transpose_x2)

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [accumulator(promote(operands[0].dtype, operands[1].dtype))]

    def infer(self, x1: TensorType, x2: TensorType, bias: TensorType | None = None, _: object = None) -> TensorType:
        for name, x in (("x1", x1), ("x2", x2)):
            if x.rank < 2:
                raise ShapeError(f"{name} {x} must have at least 2 dimensions; add one with Unsqueeze")
            if x.rank > 2 and not self.batched:
                raise ShapeError(f"{name} {x} must have 2 dimensions; use BatchMatMul for more")
        if x1.dtype is d.BOOL:
            raise DTypeError(f"x1 {x1} and x2 {x2} must be numbers; convert them with Cast")
        flip1, flip2 = self.transposes
        rows, inner1 = x1.shape[:-3:-1] if flip1 else x1.shape[-2:]
        inner2, columns = x2.shape[:-3:-1] if flip2 else x2.shape[-2:]
        if differ(inner1, inner2):
            raise ShapeError(f"x1 {x1} and x2 {x2} disagree on the inner axis ({inner1} and {inner2})")
        batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        if batch is None:
            raise ShapeError(f"the batch axes of x1 {x1} and x2 {x2} don't broadcast together")
        y = TensorType(accumulator(x1.dtype), (*batch, rows, columns))
        if bias is not None:
            if not broadcasts_to(bias.shape, y.shape):
                raise ShapeError(f"bias {bias} must have one element for each column of the product {y}")
            if y.dtype in INTEGRAL:
                require_integer("bias", bias)
        return y

    def index_rule(self, x1: TensorType, x2: TensorType, bias: TensorType | None = None, _: object = None) -> IndexRule:
        flip1, flip2 = self.transposes
        inputs = {"x1": "... k m" if flip1 else "... m k", "x2": "... n k" if flip2 else "... k n"}
        if bias is not None:
            inputs["bias"] = ("", "n", "... m n")[min(bias.rank, 2)]
        return IndexRule(
            inputs, {"y": "... m n"}, reduced={"k": "sum"}, linear=["x1", "x2"], added=["bias"], product=True
        )

    def limits(self, x1: TensorType, x2: TensorType, bias: TensorType | None = None, _: object = None) -> Iterator[str]:
        if x1.dtype is not x2.dtype:
            yield f"x1 is {dtype_name(x1.dtype)} and x2 is {dtype_name(x2.dtype)}, and a board multiplies equal dtypes"
        if bias is not None:
            columns = x2.shape[-2 if self.transposes[1] else -1]
            if not bias.rank or differ(bias.shape[-1], columns) or (bias.rank > 1 and bias.shape[-2] > 1):
                yield f"bias {bias} must be one row with an element for each column; use Add for any other"

    def guesses(self, x1: TensorType, *_: object) -> Iterator[str]:
        if self.offset_x and x1.dtype in _QUANTISED:
            yield f"offset_x={self.offset_x} is taken to be part of x1 already, so it changes nothing here"

    def kernel(self, x1: Array, x2: Array, bias: Array | None = None, _: object = None) -> Array:
        flip1, flip2 = self.transposes
        x1, x2 = x1.swapaxes(-1, -2) if flip1 else x1, x2.swapaxes(-1, -2) if flip2 else x2
        if x1.dtype.kind in "iu" and x1.itemsize < 4:
            # float64 holds these sums exactly, and NumPy multiplies it many times faster than integers.
            y = (x1.astype(np.float64) @ x2.astype(np.float64)).astype(np.int64)
        else:
            y = x1 @ x2
        result: Array = y if bias is None else y + bias.astype(y.dtype)
        return result

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand, bias: Operand | None = None, _: object = None) -> Operand:
        flip1, flip2 = self.transposes
        if x1.dtype is d.FLOAT and x1.rank == x2.rank == 2:
            return onnx.Gemm(x1, x2, bias and onnx.cast(bias, d.FLOAT), transA=int(flip1), transB=int(flip2))
        short = x1.ge_dtype in _SHORT_INTEGERS
        if short:
            x1, x2 = onnx.cast(x1, d.DOUBLE), onnx.cast(x2, d.DOUBLE)
        if flip1:
            x1 = _transposed(onnx, x1, x1.rank)
        y = lower_product(onnx, x1, x2, x2.rank) if flip2 else onnx.MatMul(x1, x2)
        if short:
            y = onnx.cast(y, d.INT64)
        return y if bias is None else y + onnx.cast(bias, y.dtype)


class MatMul(Product):
    """y = x1 @ x2 + bias, for two matrices; `transpose_x1` and `transpose_x2` transpose an operand first.

    Half-precision products are summed in float32. Operands of two dtypes are promoted as in Add (a guess).
    """

    proto = Proto(
        [Input("x1", _PLAIN), Input("x2", _PLAIN), OptionalInput("bias", _PLAIN)], [Output("y", _PLAIN)], _TRANSPOSES
    )


class MatMulV2(Product):
    """y = x1 @ x2 + bias, as MatMul; int8 and int4 operands give int32.

    `offset_x` changes nothing, as in GE's reference functions. For int8 and int4 that is a guess, and warns.
    """

    proto = Proto(_V2_INPUTS, [Output("y", _RESULTS)], [*_TRANSPOSES, Attr("offset_x", d.Int, 0)])
    refuses = RESERVED_OFFSET


class BatchMatMul(Product):
    """y = x1 @ x2 over the last two axes; the others broadcast. `adj_x1` and `adj_x2` transpose an operand first.

    Half-precision products are summed in float32. Operands of two dtypes are promoted as in Add, so int8 times float16
    gives float16 (a guess).
    """

    proto = Proto([Input("x1", _RESULTS), Input("x2", _RESULTS)], [Output("y", _RESULTS)], _ADJOINTS)
    batched = True


class BatchMatMulV2(Product):
    """y = x1 @ x2 + bias, as BatchMatMul; int8 and int4 operands give int32. `offset_x` is as in MatMulV2."""

    proto = Proto(_V2_INPUTS, [Output("y", _RESULTS)], [*_ADJOINTS, Attr("offset_x", d.Int, 0)])
    refuses = RESERVED_OFFSET
    batched = True
