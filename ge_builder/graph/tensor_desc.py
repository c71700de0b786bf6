"""`TensorDesc` and `Shape`."""

from __future__ import annotations

import math
from typing import Self

from ge_builder import ir
from ge_builder.graph._arguments import AnyDType, Ints, NotCopyable, expect, expect_dtype, expect_ints, expect_shape
from ge_builder.graph.types import DataType, Format

__all__ = ["UNKNOWN_DIM", "UNKNOWN_DIM_NUM", "UNKNOWN_DIM_SIZE", "Shape", "TensorDesc"]

UNKNOWN_DIM = -1
UNKNOWN_DIM_NUM = -2
UNKNOWN_DIM_SIZE = -1


class Shape(list[int]):
    """A list of sizes: -1 for an unknown one, and `[-2]` for an unknown rank. It also equals a tuple of its sizes."""

    def __init__(self, dims: Ints | None = None) -> None:
        super().__init__(() if dims is None else expect_ints("dims", dims))

    def get_shape_size(self) -> int:
        """The number of elements; as in GE, 0 for a scalar and -1 if any size is unknown."""
        return UNKNOWN_DIM_SIZE if self.is_unknown_shape() else math.prod(self) if self else 0

    def is_unknown_shape(self) -> bool:
        return UNKNOWN_DIM in self or UNKNOWN_DIM_NUM in self

    def __eq__(self, other: object) -> bool:
        return super().__eq__(list(other) if isinstance(other, tuple) else other)

    def __ne__(self, other: object) -> bool:
        return super().__ne__(list(other) if isinstance(other, tuple) else other)


class TensorDesc(NotCopyable):
    """The shape, format and dtype of a tensor or a port. Setters return the desc."""

    def __init__(
        self, shape: Ints | None = None, format: Format = Format.FORMAT_ND, data_type: AnyDType = DataType.DT_FLOAT
    ) -> None:
        self._desc = ir.Desc(
            expect_dtype("data_type", data_type),
            () if shape is None else expect_shape("shape", shape),
            expect("format", format, Format),
        )
        self._unknown: set[str] = set()
        """What reads as GE's default only because it is unknown, and stays unknown when written back."""

    @classmethod
    def _describing(cls, desc: ir.Desc | None, x: ir.TensorType) -> Self:
        self = cls()
        self._desc = ir.Desc() if desc is None else desc.copy()
        self._desc.dtype = x.dtype if x.typed else DataType.DT_FLOAT
        self._desc.shape = x.shape if x.ranked else ()
        if self._desc.origin_shape is None:
            self._desc.origin_shape = self._desc.shape
        self._unknown = {name for name, known in (("dtype", x.typed), ("shape", x.ranked)) if not known}
        return self

    def _declaration(self) -> ir.Desc:
        desc = self._desc.copy()
        if "dtype" in self._unknown:
            desc.dtype = DataType.DT_UNDEFINED
        if "shape" in self._unknown:
            desc.shape = ir.UNKNOWN_RANK
        return desc

    def get_shape(self) -> Shape:
        return Shape(self._desc.shape)

    def set_shape(self, shape: Ints) -> Self:
        self._desc.shape = expect_shape("shape", shape)
        self._unknown.discard("shape")
        return self

    def get_origin_shape(self) -> Shape:
        return Shape(self._desc.origin_shape)

    def set_origin_shape(self, shape: Ints) -> Self:
        self._desc.origin_shape = expect_shape("shape", shape)
        return self

    def get_format(self) -> Format:
        return self._desc.format

    def set_format(self, format: Format) -> Self:
        self._desc.format = expect("format", format, Format)
        return self

    def get_origin_format(self) -> Format:
        return self._desc.origin_format

    def set_origin_format(self, format: Format) -> Self:
        self._desc.origin_format = expect("format", format, Format)
        return self

    def get_data_type(self) -> DataType:
        return self._desc.dtype

    def set_data_type(self, data_type: AnyDType) -> Self:
        self._desc.dtype = expect_dtype("data_type", data_type)
        self._unknown.discard("dtype")
        return self

    @property
    def shape(self) -> Shape:
        return self.get_shape()

    @property
    def origin_shape(self) -> Shape:
        return self.get_origin_shape()

    @property
    def format(self) -> Format:
        return self.get_format()

    @property
    def origin_format(self) -> Format:
        return self.get_origin_format()

    @property
    def data_type(self) -> DataType:
        return self.get_data_type()

    def __repr__(self) -> str:
        return f"TensorDesc(shape={self.shape}, format={self.format}, data_type={self.data_type})"
