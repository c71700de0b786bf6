"""Tensors of evenly spaced numbers, or of no particular ones."""

from __future__ import annotations

import numpy as np

from ge_builder.error import OutOfRangeError
from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.conversion import converted, emit_converted
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.rule import axes as spelt_axes
from ge_builder.ops.inference.rules import (
    dtype_attr,
    integer_scalar,
    require_dtype,
    require_one_element,
    size_in,
    sizes_in,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand
from ge_builder.ops.lowering.forms import as_scalar, int64_vector, require_no_negatives


class Empty(Op):
    """y = a tensor of `shape` and `dtype`. It holds zeros here, and on a board only with `init`."""

    family = "creation"
    proto = Proto(
        [Input("shape", {d.INT32})],
        [Output("y", d.REAL_NUMBER | d.dtypes("BOOL STRING COMPLEX64 COMPLEX128"))],
        [Attr("dtype", d.Int, int(d.INT32)), Attr("init", d.Bool, False)],
    )
    any_rank = any_dtype = True

    def infer(self, shape: TensorType) -> TensorType:
        return TensorType(dtype_attr("dtype", self.dtype), sizes_in("shape", shape))

    def index_rule(self, shape: TensorType) -> IndexRule:
        y = spelt_axes(self.results[0].rank)
        return IndexRule({}, {"y": y}, states={"shape": y})

    def kernel(self, shape: Array) -> Array:
        return np.zeros(self.results[0].shape, to_numpy(self.results[0].dtype))

    def lower(self, onnx: Emitter, shape: Operand) -> Operand:
        require_no_negatives(onnx, shape)
        return onnx.Expand(np.float32(0), int64_vector(onnx, shape))


class LinSpace(Op):
    """output = `num` evenly spaced numbers from `start` to `stop`, both included, in start's dtype.

    One number is `start`. Integers are truncated toward zero, as in PyTorch.
    """

    family = "creation"
    _TYPES = d.FLOATS | d.dtypes("DOUBLE INT8 UINT8 INT16 INT32")
    proto = Proto([Input("start", _TYPES), Input("stop", _TYPES), Input("num", d.INDEX)], [Output("output", _TYPES)])
    any_rank = any_dtype = True

    def infer(self, start: TensorType, stop: TensorType, num: TensorType) -> TensorType:
        for name, bound in (("start", start), ("stop", stop)):
            require_dtype(name, bound, d.REAL_NUMBER, "a floating-point or integer")
            require_one_element(name, bound)
        if (count := integer_scalar("num", num)) is not None and count < 0:
            raise OutOfRangeError(f"num is {count}, and must not be negative")
        return TensorType(start.dtype, (size_in(num),))

    def kernel(self, start: Array, stop: Array, num: Array) -> Array:
        return converted(np.linspace(float(start.item()), float(stop.item()), num.item()), self.results[0].dtype)

    def lower(self, onnx: Emitter, start: Operand, stop: Operand, num: Operand) -> Operand:
        require_no_negatives(onnx, num)
        first, last, count = (onnx.cast(as_scalar(onnx, x), d.DOUBLE) for x in (start, stop, num))
        places, steps = onnx.Range(0, count, 1), onnx.Max(count - 1, 1)
        y = onnx.Where(onnx.Equal(places, steps), last, first + places * ((last - first) / steps))
        return emit_converted(onnx, y, self.results[0].dtype)
