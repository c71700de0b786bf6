"""Conversion between memory layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, DataType, Format, Proto, Shape, TensorType, Value
from ge_builder.ir.dtypes import COMPUTABLE, to_numpy
from ge_builder.ir.sizes import floor_quotient, plus
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.shape.fractal_z import FractalZ, FractalZC04
from ge_builder.ops.indexing.rule import IndexRule, elementwise
from ge_builder.ops.inference.rules import may_equal, product, require_rank
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import widened_if

_NZ = {"FRACTAL_NZ": None, **{f"FRACTAL_NZ_C0_{c0}": c0 for c0 in (2, 4, 8, 16, 32)}}
_IMAGES = ("NCHW", "NHWC", "HWCN", "CHWN")
_VOLUMES = ("NCDHW", "NDHWC", "DHWCN", "DHWNC")
_PLAIN = ("ND", *_IMAGES, *_VOLUMES)
_BY_CHANNELS = {"NC1HWC0": _IMAGES, "NDC1HWC0": _VOLUMES}
_FILTERS = {"FRACTAL_Z": _IMAGES, "FRACTAL_Z_C04": _IMAGES, "FRACTAL_Z_3D": _VOLUMES}
_ROWS = 16


@dataclass(frozen=True)
class _Tiling:
    """Pad each axis of `blocks` to whole blocks, cut it into (block, position in it), then reorder all axes."""

    blocks: dict[int, int]
    order: list[int]

    def cut(self, logical: Shape) -> Shape:
        sizes: list[int] = []
        for axis, size in enumerate(logical):
            block = self.blocks.get(axis)
            sizes += [size] if block is None else [floor_quotient(plus(size, block - 1), block), block]
        return tuple(sizes)

    def stored(self, logical: Shape) -> Shape:
        return tuple(self.cut(logical)[axis] for axis in self.order)

    def padded(self, stored: Shape) -> Shape:
        sizes = (stored[axis] for axis in self.inverse)
        rank = len(stored) - len(self.blocks)
        return tuple(product([next(sizes) for _ in range(1 + (axis in self.blocks))]) for axis in range(rank))

    @property
    def inverse(self) -> list[int]:
        return [self.order.index(axis) for axis in range(len(self.order))]


class TransData(Op):
    """dst = src in another memory layout.

    FRACTAL_NZ stores `[..., M, N]` as `[..., ceil(N / C0), ceil(M / 16), 16, C0]`, padded with zeros, and a vector
    as `[1, N]`. NC1HWC0 stores an image as `[N, ceil(C / C0), H, W, C0]`, and NDC1HWC0 a volume likewise.
    FRACTAL_Z stores a filter of `groups` groups as `[ceil(C / C0) * H * W, ceil(N / 16), 16, C0]`, and FRACTAL_Z_3D
    with D in front. FRACTAL_Z_C04 pads C to 4 and cuts H * W * 4 into blocks. C0 is 32 for one-byte dtypes, else 16.
    Plain formats (NCHW, NHWC, ...) are transposed into each other.

    The way back drops the padding, so it needs the logical shape: the one declared on dst with `set_shape`, else
    src's origin shape, else that of the TransData that made src. With none of these, the padding is kept, and a filter
    is refused. A FRACTAL_NZ src with under 4 axes is taken as row-major (a guess).
    """

    _TYPES = d.BASIC | d.FLOAT4S
    proto = Proto(
        [Input("src", _TYPES)],
        [Output("dst", _TYPES)],
        [
            Attr("src_format", d.String),
            Attr("dst_format", d.String),
            Attr("src_subformat", d.Int, 0),
            Attr("dst_subformat", d.Int, 0),
            Attr("groups", d.Int, 1),
        ],
    )
    moves = ("src",)
    notes = (
        "Other layouts are refused on the CPU, and so is a subformat other than `groups`.",
        "The way back is refused if the logical shape has -1 on a padded axis: no input carries that size.",
    )

    def check_attrs(self) -> None:
        for name in ("src_format", "dst_format"):
            if getattr(self, name) not in _NZ and f"FORMAT_{getattr(self, name)}" not in Format.__members__:
                raise OperatorError(f'{name}={getattr(self, name)!r} is not a format; use a name such as "FRACTAL_NZ"')
        if self.groups < 1:
            raise OperatorError(f"groups={self.groups} must be above 0")

    @property
    def _unpacks(self) -> bool:
        return self.src_format not in _PLAIN

    def _filter(self, dtype: DataType) -> FractalZ | None:
        """The layout of this call's packed side, if that is a filter's."""
        packed, plain = (self.src_format, self.dst_format) if self._unpacks else (self.dst_format, self.src_format)
        for name in ("src_subformat", "dst_subformat"):
            if getattr(self, name) not in (0, self.groups):
                raise UnsupportedError(f"{name}={getattr(self, name)} can't run on the CPU; it must be 0 or groups")
        if plain in _FILTERS.get(packed, ()):
            return (FractalZC04 if packed == "FRACTAL_Z_C04" else FractalZ)(plain, _c0(dtype), self.groups)
        if self.groups != 1:
            raise UnsupportedError(f"groups={self.groups} can't run on the CPU, except to or from a filter's FRACTAL_Z")
        return None

    def _filter_shape(self, layout: FractalZ, src: TensorType) -> Shape:
        require_rank("src", src, 4 if self._unpacks else len(layout.plain))
        if not self._unpacks:
            return layout.stored(src.shape)
        logical = self._logical(src, lambda x: len(x) == len(layout.plain) and may_equal(layout.stored(x), src.shape))
        if logical is None or -1 in logical:
            raise UnsupportedError(f"{self.src_format} hides the filter's shape; declare the result with set_shape")
        return logical

    def _tiling(self, src: TensorType) -> _Tiling | None:
        """How the plain side of this call is stored on its other side; None if the two are alike."""
        source, target = self.src_format, self.dst_format
        plain, packed = (target, source) if self._unpacks else (source, target)
        if source == target or (plain in _PLAIN and packed in _PLAIN and "ND" in (source, target)):
            return None
        if plain in _PLAIN and packed in _NZ:
            if self._unpacks and src.rank < 4:
                return None
            if not src.rank:
                raise ShapeError(f"src {src} must have at least one axis")
            batch = src.rank - 4 if self._unpacks else max(src.rank - 2, 0)
            blocks = {batch: _ROWS, batch + 1: _NZ[packed] or _c0(src.dtype)}
            return _Tiling(blocks, [*range(batch), batch + 2, batch, batch + 1, batch + 3])
        if plain in _BY_CHANNELS.get(packed, ()):
            require_rank("src", src, len(plain) + self._unpacks)
            order = [plain.replace("C", "C0").index(axis) for axis in packed.replace("C1", "C").replace("C0", "0")]
            return _Tiling({plain.index("C"): _c0(src.dtype)}, order)
        if packed in _PLAIN and sorted(source) == sorted(target):
            require_rank("src", src, len(source))
            return _Tiling({}, [source.index(letter) for letter in target])
        raise UnsupportedError(f"the conversion from {source} to {target} can't run on the CPU")

    def result_dtypes(self, src: TensorType) -> list[DataType]:
        return [src.dtype]

    def infer(self, src: TensorType) -> TensorType:
        if layout := self._filter(src.dtype):
            return TensorType(src.dtype, self._filter_shape(layout, src))
        if (tiling := self._tiling(src)) is None:
            return src
        if not self._unpacks:
            return TensorType(src.dtype, tiling.stored(_as_rank(src.shape, tiling)))
        padded = tiling.padded(src.shape)
        if not may_equal(tiling.stored(padded), src.shape):
            raise ShapeError(f"src {src} is not in the format {self.src_format}, whose blocks are {_blocks(tiling)}")
        logical = self._logical(src, functools.partial(_is_stored_as, src.shape, tiling))
        if logical is None:
            return TensorType(src.dtype, padded)
        sizes = _as_rank(logical, tiling)
        if any(sizes[axis] < 0 for axis in tiling.blocks):
            raise UnsupportedError("the padding to drop is known only at run time; declare the result with set_shape")
        sizes = tuple(size if axis in tiling.blocks else padded[axis] for axis, size in enumerate(sizes))
        return TensorType(src.dtype, sizes[-len(logical) :])

    def _logical(self, src: TensorType, fits: Callable[[Shape], bool]) -> Shape | None:
        declared, made = self.node.outputs[0].declared, self.node.inputs[0]
        # A file declares every shape, and writes an unknown one as a scalar's.
        if declared.ranked and declared.rank:
            if not fits(declared.shape):
                raise ShapeError(f"dst is declared {list(declared.shape)}, which is not stored as src {src}")
            return declared.shape
        origin = made.desc.origin_shape if made and made.desc else None
        return next((shape for shape in (origin, self._before_packing(made)) if shape and fits(shape)), None)

    def _before_packing(self, value: Value | None) -> Shape | None:
        """The shape that went into the TransData behind `value`, seen through operators that keep the shape."""
        while value is not None and value.node.inputs and (before := value.node.inputs[0]) is not None:
            if value.node.op_type == "TransData":
                shape, plain = before.type.shape, str(value.node.attrs.get("src_format"))
                if self.src_format not in _NZ and sorted(plain) == sorted(self.dst_format) and len(shape) == len(plain):
                    return tuple(shape[plain.index(letter)] for letter in self.dst_format)
                return None if shape == UNKNOWN_RANK else shape
            value = before if before.type.shape == value.type.shape else None
        return None

    def index_rule(self, src: TensorType) -> IndexRule | None:
        if self._filter(src.dtype):
            return None
        if (tiling := self._tiling(src)) is None:
            return elementwise(self, linear=["src"], copies=True)
        if self._unpacks or src.rank < 2:  # the way back takes its sizes from descriptors, which a part can't restate
            return None
        source, stored, padded = [], [], False
        for axis, size in enumerate(src.shape):
            if (block := tiling.blocks.get(axis)) is None:
                source.append(f"a{axis}")
                stored.append(f"a{axis}")
            elif size > 0 and size % block == 0:
                source.append(f"(a{axis} b{axis})")
                stored += [f"a{axis}", f"b{axis}"]
            else:
                source.append("_")
                stored += ["_", "_"]
                padded = True
        return IndexRule(
            {"src": " ".join(source)},
            {"dst": " ".join(stored[axis] for axis in tiling.order)},
            whole=" ".join(f"b{axis}" for axis in tiling.blocks),
            linear=["src"],
            copies=not padded,
        )

    def kernel(self, src: Array) -> Array:
        if layout := self._filter(self.results[0].dtype):
            if self._unpacks:
                return np.asarray(src.ravel()[layout.places(self.results[0].shape)])
            packed = np.zeros(self.results[0].shape, src.dtype)
            packed.reshape(-1)[layout.places(src.shape)] = src
            return packed
        tiling, shape = self._tiling(TensorType.of(src)), self.results[0].shape
        if tiling is None:
            return src
        if self._unpacks:
            whole = src.transpose(tiling.inverse).reshape(tiling.padded(src.shape))
            return whole[tuple(map(slice, _as_rank(shape, tiling)))].reshape(shape)
        logical = _as_rank(src.shape, tiling)
        whole = np.zeros(tiling.padded(shape), src.dtype)
        whole[tuple(map(slice, logical))] = src
        return whole.reshape(tiling.cut(logical)).transpose(tiling.order)

    def lower(self, onnx: Emitter, src: Operand) -> Operand:
        if self._filter(src.ge_dtype):
            raise NoOnnxForm("ONNX has no blocked layout for filters")
        tiling, shape = self._tiling(TensorType(src.ge_dtype, src.shape)), self.results[0].shape
        if tiling is None or not tiling.blocks:
            return src if tiling is None else onnx.Transpose(src, perm=tiling.order)
        if src.shape.count(-1) > 1 or any(
            _as_rank(src.shape, tiling)[k] < 0 for k in tiling.blocks if not self._unpacks
        ):
            raise NoOnnxForm("the sizes to tile are known only at run time")
        if self._unpacks:
            whole = onnx.Reshape(onnx.Transpose(src, perm=tiling.inverse), tiling.padded(src.shape))
            stops = [2**62 if size < 0 else size for size in _as_rank(shape, tiling)]
            return onnx.Reshape(onnx.Slice(whole, [0] * len(stops), stops), shape)
        logical = _as_rank(src.shape, tiling)
        added = [-size % tiling.blocks.get(axis, 1) for axis, size in enumerate(logical)]
        whole = widened_if(onnx, onnx.Reshape(src, logical), [d.FLOAT16, d.BF16, d.INT16, DataType.DT_UINT16])
        whole = onnx.Pad(whole, [0] * len(added) + added)
        return onnx.Transpose(onnx.Reshape(whole, tiling.cut(logical)), perm=tiling.order)


def _c0(dtype: DataType) -> int:
    return 32 if dtype in COMPUTABLE and to_numpy(dtype).itemsize == 1 else 16


def _as_rank(logical: Shape, tiling: _Tiling) -> Shape:
    """A vector as the one-row matrix that FRACTAL_NZ takes it for."""
    return (1, *logical) if len(logical) == 1 and len(tiling.blocks) == 2 else logical


def _is_stored_as(stored: Shape, tiling: _Tiling, logical: Shape) -> bool:
    sizes = _as_rank(logical, tiling)
    return len(sizes) + len(tiling.blocks) == len(stored) and may_equal(tiling.stored(sizes), stored)


def _blocks(tiling: _Tiling) -> str:
    return " by ".join(map(str, tiling.blocks.values()))
