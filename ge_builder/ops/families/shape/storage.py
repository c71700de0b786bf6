"""Read and write a tensor's row-major storage through strides, or as another dtype."""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ge_builder.error import DTypeError, OutOfRangeError, ShapeError, UnsupportedError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, DataType, Proto, Shape, TensorType
from ge_builder.ir.dtypes import COMPUTABLE, dtype_name, to_numpy
from ge_builder.ir.sizes import quotient
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.shape.views import Mover
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import differ, dtype_attr, integer_scalar, may_equal, product, sizes_in
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import as_scalar, int64_vector, only_for_export

_STORED = d.BASIC | d.FLOAT8S
_VIEW = ("size", "stride", "storage_offset")


def _view_shape(name: str, prefix: str, x: TensorType, *view: TensorType) -> Shape:
    """Check that the view (size, stride, storage_offset) lies inside x, and return its shape."""
    sizes, strides = sizes_in(f"{prefix}size", view[0]), sizes_in(f"{prefix}stride", view[1])
    start = integer_scalar(f"{prefix}storage_offset", view[2])
    if start is not None and start < 0:
        raise OutOfRangeError(f"{prefix}storage_offset is {start}, and must not be negative")
    if UNKNOWN_RANK in (sizes, strides):
        return sizes
    if len(sizes) != len(strides):
        raise ShapeError(f"{prefix}size {view[0]} and {prefix}stride {view[1]} must be equally long")
    if start is not None and min((*sizes, *strides, x.size)) >= 0 and 0 not in sizes:
        last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if last >= x.size:
            raise OutOfRangeError(f"the view reaches element {last} of {name} {x}, which has only {x.size}")
    return sizes


def _viewed(storage: Array, size: Array, stride: Array, offset: Array) -> Array:
    """A view of the contiguous `storage`, which `_view_shape` has checked."""
    sizes = size.ravel().tolist()
    steps = [step * storage.itemsize * (n > 1) for n, step in zip(sizes, stride.ravel().tolist(), strict=True)]
    start = storage.reshape(-1)[offset.item() :]
    return as_strided(start.view(f"V{storage.itemsize}"), sizes, steps if all(sizes) else [0] * len(sizes))


def _lower_places(onnx: Emitter, size: Operand, stride: Operand, offset: Operand) -> Operand:
    """The place in the storage of each element of a view."""
    only_for_export(onnx, "NumPy follows strides without an index for each element")
    sizes, strides, rank = int64_vector(onnx, size), int64_vector(onnx, stride), product(size.shape)
    steps = [onnx.Range(0, onnx.Gather(sizes, k), 1) * onnx.Gather(strides, k) for k in range(rank)]
    spread = [onnx.Unsqueeze(step, range(1, rank - k)) if k < rank - 1 else step for k, step in enumerate(steps)]
    return functools.reduce(onnx.Add, spread, onnx.cast(as_scalar(onnx, offset), d.INT64))


class AsStrided(Mover):
    """y[i, j, ...] = element storage_offset + i * stride[0] + j * stride[1] + ... of x, counted in row-major order.

    y has the shape `size`: this is `torch.as_strided`, as a copy. No size, stride or offset may be negative.
    """

    proto = Proto(
        [Input("x", _STORED | {d.BOOL}), *(Input(name, d.INDEX) for name in _VIEW)], [Output("y", _STORED | {d.BOOL})]
    )

    def infer(self, x: TensorType, *view: TensorType) -> TensorType:
        return TensorType(x.dtype, _view_shape("x", "", x, *view))

    def index_rule(self, *_: TensorType) -> IndexRule:
        return IndexRule({}, {}, linear=["x"])

    def kernel(self, x: Array, *view: Array) -> Array:
        return _viewed(np.ascontiguousarray(x), *view).copy().view(x.dtype)

    def lower(self, onnx: Emitter, x: Operand, *view: Operand) -> Operand:
        return onnx.Gather(onnx.Reshape(x, [-1]), _lower_places(onnx, *view))


class ViewCopy(Op):
    """Copy a view of `src` to a view of `dst`, in place; returns `dst`.

    Each view is a size, a stride and a storage offset, as in AsStrided. The two have one size and one dtype.
    """

    proto = Proto(
        [
            port
            for side in ("dst", "src")
            for port in (Input(side, _STORED), *(Input(f"{side}_{name}", d.INDEX) for name in _VIEW))
        ],
        [Output("dst", _STORED)],
    )
    moves = ("dst", "src")
    also_on_boards = frozenset({d.BOOL})
    any_rank = any_dtype = True

    def infer(self, *operands: TensorType) -> TensorType:
        dst, src = operands[::4]
        if dst.typed and src.typed and dst.dtype is not src.dtype:
            raise DTypeError(f"src {src} must have the dtype of dst {dst}; convert it with Cast")
        to, read = _view_shape("dst", "dst_", *operands[:4]), _view_shape("src", "src_", *operands[4:])
        if UNKNOWN_RANK not in (to, read) and not may_equal(to, read):
            raise ShapeError(f"dst_size {list(to)} and src_size {list(read)} must be equal")
        return dst

    def index_rule(self, *_: TensorType) -> IndexRule:
        return IndexRule({}, {}, linear=["dst src"])

    def kernel(self, *operands: Array) -> Array:
        dst, src = operands[::4]
        storage = np.ascontiguousarray(dst)
        _viewed(storage, *operands[1:4])[...] = _viewed(np.ascontiguousarray(src), *operands[5:])
        if not dst.flags.c_contiguous:
            dst[...] = storage
        return dst

    def lower(self, onnx: Emitter, *operands: Operand) -> Operand:
        dst, src = operands[::4]
        flat_dst, to, flat_src, read = (
            onnx.Reshape(x, [-1])
            for x in (dst, _lower_places(onnx, *operands[1:4]), src, _lower_places(onnx, *operands[5:]))
        )
        written = onnx.ScatterND(flat_dst, onnx.Unsqueeze(to, [1]), onnx.Gather(flat_src, read))
        return onnx.Reshape(written, onnx.Shape(dst), allowzero=1)


_NIBBLES = d.FLOAT4S | d.dtypes("INT4")


def _bits(dtype: DataType) -> int:
    if dtype in _NIBBLES:
        return 4
    if dtype not in COMPUTABLE:
        raise UnsupportedError(f"{dtype.name} tensors can't be computed on the CPU")
    return 8 * to_numpy(dtype).itemsize


class Bitcast(Mover):
    """y = the bits of x read as `type`, with the least significant part first: `Tensor.view(dtype)`.

    A narrower type adds a last axis for the parts of each element, and a wider one uses up such an axis. With
    `keep_dim` the last axis grows or shrinks instead. Two int4 elements make one byte.
    """

    _TYPES = d.BASIC - d.dtypes("BF16 COMPLEX32") | d.dtypes("BOOL INT4")
    proto = Proto([Input("x", _TYPES)], [Output("y", _TYPES)], [Attr("type", d.Type), Attr("keep_dim", d.Bool, False)])
    knows_values = True  # it knows none: the mark of an unknown element would not survive in another dtype

    def infer(self, x: TensorType) -> TensorType:
        dtype = dtype_attr("type", self.type)
        if not (x.typed and x.ranked):
            return TensorType(dtype, UNKNOWN_RANK)
        old, new = _bits(x.dtype), _bits(dtype)
        parts, last = max(old, new) // min(old, new), x.shape[-1] if x.rank else 1
        if old >= new:
            grown = (*x.shape[:-1], product([last, parts])) if self.keep_dim else (*x.shape, parts)
            return TensorType(dtype, x.shape if old == new else grown)
        if (last > 0 and last % parts) if self.keep_dim else differ(last, parts):
            wanted = f"a multiple of {parts}" if self.keep_dim else parts
            raise ShapeError(f"the last axis of x {x} must have {wanted} elements to be read as {dtype_name(dtype)}")
        return TensorType(dtype, x.shape[:-1] + (quotient(last, parts),) * bool(self.keep_dim))

    def index_rule(self, x: TensorType) -> IndexRule:
        y = self.results[0]
        kept = max(x.rank, y.rank) - (_bits(x.dtype) != _bits(y.dtype))
        return IndexRule({"x": "..." + " _" * (x.rank - kept)}, {"y": "..." + " _" * (y.rank - kept)})

    def kernel(self, x: Array) -> Array:
        y = self.results[0]
        raw: Array = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        old, new = TensorType.of(x).dtype in _NIBBLES, y.dtype in _NIBBLES
        if old and not new:  # NumPy stores each 4-bit element in a byte of its own
            raw = raw[::2] & 15 | raw[1::2] << 4
        elif new and not old:
            raw = np.stack([raw & 15, raw >> 4], -1)
        return (raw != 0 if y.dtype is d.BOOL else raw.view(to_numpy(y.dtype))).reshape(y.shape)

    def lower(self, onnx: Emitter, x: Operand) -> Operand:
        y = self.results[0].dtype
        if not {x.ge_dtype, y} <= d.INTEGER or _bits(x.ge_dtype) != _bits(y):
            raise NoOnnxForm("ONNX reads bits anew only between integers of one width")
        return onnx.cast(x, y)
