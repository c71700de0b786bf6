"""The operators by which a board multiplies by a quantised weight, or looks its rows up.

`quantize` works on the IR and the tensor-parallel layers on ES tensors, so each says how it calls an operator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from ge_builder.ir import DataType, TensorType

T = TypeVar("T")
_FLOAT, _BF16 = DataType.DT_FLOAT, DataType.DT_BF16
_GROUPED_RESULTS = {DataType.DT_FLOAT16: 0, _BF16: 1, _FLOAT: 3}
"""GroupedMatmul's own numbers for its result's dtype."""
QUANTISABLE = frozenset(_GROUPED_RESULTS)


def scale_dtype(dtype: DataType, *, w8a8: bool, stacked: bool) -> DataType:
    """The dtype in which the operators take the scales, for activations of `dtype`."""
    return _FLOAT if w8a8 and not (stacked and dtype is _BF16) else dtype


@dataclass(frozen=True)
class QuantizedWeight(Generic[T]):
    """Tensors of a graph that stand for the weight (codes + offsets) * scales, which is [outputs, inputs].

    Scales and offsets are [outputs], or with a `group_size` [outputs, groups]. Those of a stack of experts are
    [experts, outputs] or [experts, groups, outputs].
    """

    codes: T
    scales: T
    offsets: T | None
    dtype: DataType
    """That of the activations."""
    inputs: int
    group_size: int
    padding: tuple[int, int]
    """How many inputs the codes have before and after the weight's own."""
    w8a8: bool


class Products(Generic[T]):
    """`call(operator, *inputs, **attributes)` adds a node, and gives its result."""

    def __init__(self, call: Callable[..., Any], type_of: Callable[[T], TensorType]) -> None:
        self._call, self._type_of = call, type_of

    def linear(
        self, x: T, weight: QuantizedWeight[T], bias: T | None = None, largest: Callable[[T], T] | None = None
    ) -> T:
        """x @ weight.T + bias, for a vector `bias`.

        Where x is one rank's part of each row, `largest` gives the maximum over the ranks.
        """
        given = self._type_of(x)
        rows = x if given.rank == 2 else self._one("Reshape", x, [-1, weight.inputs])
        if weight.w8a8:
            codes, scales = self._quantized_rows(rows, largest)
            operands = codes, weight.codes, weight.scales, None, bias, scales
            y = self._one("QuantBatchMatmulV3", *operands, dtype=int(weight.dtype), transpose_x2=True)
        else:
            y = self._one(
                "WeightQuantBatchMatmulV2",
                *(self._padded(rows, weight), weight.codes, weight.scales, weight.offsets),
                bias=self.wide_bias(bias),
                transpose_weight=True,
                antiquant_group_size=weight.group_size,
            )
        return y if given.rank == 2 else self.shaped(y, x, -1, self._type_of(weight.codes).shape[:1])

    def grouped(
        self,
        x: T,
        weight: QuantizedWeight[T],
        bias: T | None,
        group_list: T,
        largest: Callable[[T], T] | None = None,
        **attrs: Any,
    ) -> T:
        """A GroupedMatmul of x's rows with a stack of experts. A board's W8A8 form takes no float bias."""
        attrs |= {"group_list": group_list, "y_num": 1, "transpose_weight": True, "per_token_scale": None}
        factors: list[list[T | None]]
        if weight.w8a8:
            assert bias is None
            x, attrs["per_token_scale"] = self._quantized_rows(x, largest)
            attrs["dtype"], factors = _GROUPED_RESULTS[weight.dtype], [[], [weight.scales], [], [], []]
        else:
            x, factors = self._padded(x, weight), [[self.wide_bias(bias)], [], [], [weight.scales], [weight.offsets]]
        lists = ([factor for factor in listed if factor is not None] for listed in factors)
        y: T = self._call("GroupedMatmul", [x], [weight.codes], *lists, **attrs)[0]
        return y

    def lookup(self, ids: T, weight: QuantizedWeight[T], take: Callable[[T], T]) -> T:
        """weight[ids] in floats, where `take` gives those rows of a table. Only they are converted."""
        codes, scales, offsets = (
            take(weight.codes),
            take(weight.scales),
            None if weight.offsets is None else take(weight.offsets),
        )
        if self._type_of(codes).dtype is DataType.DT_INT32:
            codes = self._one("Bitcast", codes, type=DataType.DT_INT4, keep_dim=True)
        rows, width = self._cast(self.widened(codes), _FLOAT), weight.inputs + sum(weight.padding)
        if size := weight.group_size:
            rows = self.shaped(rows, ids, None, [width // size, size])
        for op_type, factor in (("Add", offsets), ("Mul", scales)):
            if factor is not None:
                rows = self._one(op_type, rows, self._one("Unsqueeze", self._cast(factor, _FLOAT), axes=[-1]))
        if size:
            rows = self.shaped(rows, ids, None, [width])
        if any(weight.padding):
            rows = self._one("StridedSliceV2", rows, [weight.padding[0]], [width - weight.padding[1]], [-1], [1])
        return self._cast(rows, weight.dtype)

    def widened(self, x: T) -> T:
        """int4, which few operators take, as float16."""
        is_int4 = self._type_of(x).dtype is DataType.DT_INT4
        return self._one("AscendAntiQuantV2", x, np.ones(1, np.float32)) if is_int4 else x

    def _quantized_rows(self, x: T, largest: Callable[[T], T] | None) -> tuple[T, T]:
        if largest is None:
            codes, scales = self._call("DynamicQuant", x)
            return codes, scales
        # DynamicQuant in its steps, so that each rank rounds as one rank would.
        x, zero, one = self._cast(x, _FLOAT), np.float32(0), np.float32(1)
        scales = self._one("RealDiv", largest(self._one("ReduceMax", self._one("Abs", x), [-1])), np.float32(127))
        divisors = self._one(
            "Unsqueeze", self._one("SelectV2", self._one("Equal", scales, zero), one, scales), axes=[-1]
        )
        rounded = self._one("Round", self._one("RealDiv", x, divisors))
        codes = self._one("ClipByValue", rounded, np.float32(-128), np.float32(127))
        return self._cast(codes, DataType.DT_INT8), scales

    def _padded(self, rows: T, weight: QuantizedWeight[T]) -> T:
        return self._one("Pad", rows, [[0, 0], list(weight.padding)]) if any(weight.padding) else rows

    def wide_bias(self, bias: T | None) -> T | None:
        """Beside bfloat16 activations, a board takes a float32 bias."""
        return self._cast(bias, _FLOAT) if bias is not None and self._type_of(bias).dtype is _BF16 else bias

    def shaped(self, x: T, like: T, end: int | None, last: Sequence[int]) -> T:
        """`x` with the axes of `like` up to `end`, and then the sizes `last`."""
        known = self._type_of(like)
        leading = [int(size) for size in known.shape[:end]]
        if known.ranked and leading.count(-1) + 2 * (0 in leading and -1 in leading) < 2:
            return self._one("Reshape", x, [*leading, *last])
        sizes = self._one("Shape", like, dtype=int(DataType.DT_INT64))
        if end is not None:
            sizes = self._one("StridedSlice", sizes, [0], [end], [1])
        return self._one("Reshape", x, self._one("ConcatV2", [sizes, np.array(last, np.int64)], 0))

    def _cast(self, x: T, dtype: DataType) -> T:
        return x if self._type_of(x).dtype is dtype else self._one("Cast", x, dst_type=int(dtype))

    def _one(self, op_type: str, *inputs: Any, **attrs: Any) -> T:
        result: T = self._call(op_type, *inputs, **attrs)
        return result
