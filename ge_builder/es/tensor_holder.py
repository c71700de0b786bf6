"""`TensorHolder`: one output of a node in a graph that is being built."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np

from ge_builder.error import ArgumentTypeError, GeError, ShapeError
from ge_builder.es._draft_node import DraftNode
from ge_builder.es._indexing import strided_slice_arguments
from ge_builder.es._literals import like
from ge_builder.graph._arguments import AnyDType, Ints, expect, expect_axes, expect_dtype, expect_named_shape
from ge_builder.graph._torch import is_torch_tensor
from ge_builder.graph._weight import Weight
from ge_builder.graph.node import Node
from ge_builder.graph.tensor import Tensor
from ge_builder.graph.tensor_desc import Shape
from ge_builder.graph.types import DataType, Format
from ge_builder.ir import Desc, TensorType, Value

if TYPE_CHECKING:
    from ge_builder.es.graph_builder import GraphBuilder
    from ge_builder.es.tensor_like import TensorLike

__all__ = ["TensorHolder"]

_Index: TypeAlias = int | slice | EllipsisType | None


class TensorHolder:
    """Made by a `GraphBuilder` and by the operator functions. Arithmetic, comparisons and slicing add nodes.

    `==` and `!=` give a mask against a number or an array. Between TensorHolders they compare identity.
    """

    _builder: GraphBuilder
    _value: Value
    __array_ufunc__ = None  # so that `array + tensor` reaches __radd__

    def __init__(self) -> None:
        raise GeError("a TensorHolder can't be made directly; use a GraphBuilder's create_ methods, or an operator")

    @classmethod
    def _of(cls, builder: GraphBuilder, value: Value) -> Self:
        self = cls.__new__(cls)
        self._builder, self._value = builder, value
        return self

    @property
    def _type(self) -> TensorType:
        self._builder._draft.refresh()
        return self._value.type

    @property
    def name(self) -> str:
        """The name of the node that makes it, which all that node's outputs share."""
        return self._value.node.name

    @property
    def shape(self) -> Shape | None:
        """The inferred sizes, -1 for each that is known only at run time; None while the rank is unknown."""
        return Shape(self._type.shape) if self._type.ranked else None

    @property
    def dtype(self) -> DataType | None:
        """The inferred dtype; None while it is unknown."""
        return self._type.dtype if self._type.typed else None

    @property
    def ndim(self) -> int | None:
        """The number of axes; None while it is unknown."""
        return self._type.rank if self._type.ranked else None

    def get_owner_builder(self) -> GraphBuilder:
        return self._builder

    def _get_node_snapshot(self) -> Node:
        """The node that makes it. GE's own passes use this to set a replacement's descriptions."""
        return DraftNode._in(self._builder._draft, self._value.node)

    def _desc(self) -> Desc:
        self._builder._draft.require_open()
        if self._value.index < 0:
            raise GeError(f"{self._value.node.label} has no output to describe")
        return self._value.declare()

    def set_data_type(self, data_type: AnyDType) -> Self:
        """Declare the dtype of an input or a variable, or of an operator that has no shape rule. To convert, Cast."""
        self._desc().dtype = expect_dtype("data_type", data_type)
        self._builder._draft.redeclared(self._value)
        return self

    def set_shape(self, shape: Ints | Sequence[int | str]) -> Self:
        """Declare the shape of an input or a variable, or of an operator that has no shape rule."""
        sizes, names = expect_named_shape("shape", shape)
        self._desc().set_shape(sizes, names)
        self._builder._draft.redeclared(self._value)
        return self

    def set_format(self, format: Format) -> Self:
        """Tag the layout; no data moves."""
        tag, desc = expect("format", format, Format), self._desc()
        desc.format = desc.origin_format = tag
        self._builder._draft.redeclared(self._value)
        return self

    def _apply(self, op_type: str, *operands: Any, **attrs: Any) -> TensorHolder:
        return self._builder._call(op_type, operands, attrs)

    def add(self, other: TensorLike) -> TensorHolder:
        return self._apply("Add", self, other)

    def sub(self, other: TensorLike) -> TensorHolder:
        return self._apply("Sub", self, other)

    def mul(self, other: TensorLike) -> TensorHolder:
        return self._apply("Mul", self, other)

    def div(self, other: TensorLike) -> TensorHolder:
        """GE's Div, which floors on integers."""
        return self._apply("Div", self, other)

    # As in GE, `2 + t` and `2 * t` keep the tensor first.
    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__ = sub
    __truediv__ = div

    def __rsub__(self, other: TensorLike) -> TensorHolder:
        return self._apply("Sub", other, self)

    def __rtruediv__(self, other: TensorLike) -> TensorHolder:
        return self._apply("Div", other, self)

    def __neg__(self) -> TensorHolder:
        return self._apply("Neg", self)

    def __matmul__(self, other: TensorLike) -> TensorHolder:
        """MatMul for two matrices, BatchMatMul for anything else."""
        return self._matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> TensorHolder:
        return self._matmul(other, self)

    def _matmul(self, x1: Any, x2: Any) -> TensorHolder:
        return self._apply("MatMul" if _rank(x1) == _rank(x2) == 2 else "BatchMatMul", x1, x2)

    def __pow__(self, other: TensorLike) -> TensorHolder:
        return self._apply("Pow", self, like(self.dtype, other))

    def __rpow__(self, other: TensorLike) -> TensorHolder:
        return self._apply("Pow", like(self.dtype, other), self)

    def _compare(self, op_type: str, other: Any) -> TensorHolder:
        return _Mask._of(self._builder, self._apply(op_type, self, like(self.dtype, other))._value)

    def __lt__(self, other: TensorLike) -> TensorHolder:
        return self._compare("Less", other)

    def __le__(self, other: TensorLike) -> TensorHolder:
        return self._compare("LessEqual", other)

    def __gt__(self, other: TensorLike) -> TensorHolder:
        return self._compare("Greater", other)

    def __ge__(self, other: TensorLike) -> TensorHolder:
        return self._compare("GreaterEqual", other)

    def __eq__(self, other: object) -> Any:
        return self._compare("Equal", other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self._compare("NotEqual", other) if _is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    def reshape(self, *shape: int | Ints | TensorHolder) -> TensorHolder:
        """Reshape, to sizes given one by one, as a list or as a tensor. One may be -1."""
        if len(shape) == 1 and isinstance(shape[0], TensorHolder):
            return self._apply("Reshape", self, shape[0])
        sizes = expect_axes("shape", shape)
        if 0 in sizes and self._type.size > 0:
            raise ShapeError(f"can't reshape {self._type} to {list(sizes)}; to keep a size, write it or -1, not 0")
        return self._apply("Reshape", self, np.array(sizes, np.int64))

    def transpose(self, *order: int | Ints) -> TensorHolder:
        """Transpose, with all the axes in their new order, as in NumPy. With no order they are reversed."""
        axes, rank = expect_axes("order", order), self.ndim
        if rank is None and not axes:
            raise ShapeError(f"the rank of {self!r} is unknown; declare the input's shape, or give transpose an order")
        if axes and rank not in (None, len(axes)):
            raise ShapeError(f"transpose takes all {rank} axes of {self._type} in their new order, not {list(axes)}")
        perm = [axis + len(axes) if axis < 0 else axis for axis in axes] or range(rank or 0)[::-1]
        return self._apply("Transpose", self, np.array(perm, np.int64))

    @property
    def T(self) -> TensorHolder:
        return self.transpose()

    def astype(self, dtype: AnyDType) -> TensorHolder:
        """Cast, or this very tensor if it has that dtype."""
        wanted = expect_dtype("dtype", dtype)
        return self if wanted is self.dtype else self._apply("Cast", self, dst_type=wanted)

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> TensorHolder:
        """NumPy's basic indexing (integers, slices, `...` and None), as one StridedSlice."""
        begin, end, strides, masks = strided_slice_arguments(index)
        return self._apply("StridedSlice", self, begin, end, strides, **masks)

    def __iter__(self) -> NoReturn:
        raise ArgumentTypeError(f"{self!r} is one tensor and can't be unpacked; use Split or Unpack, or index it")

    def __repr__(self) -> str:
        node = self._value.node
        output = f", output {self._value.index}" if len(node.outputs) > 1 else ""
        return f"<TensorHolder {self._type if node.outputs else 'with no output'} from {node.label}{output}>"


class _Mask(TensorHolder):
    """What a comparison gives. Any other TensorHolder is true, which would make `if x > 0:` pass in silence."""

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError(
            f"{self!r} has no truth value while the graph is built; use it as a mask, as in Select, or branch with If"
        )


def _is_numeric(x: object) -> bool:
    if isinstance(x, list | tuple | range):
        return len(x) > 0 and all(map(_is_numeric, x))
    return isinstance(x, numbers.Number | np.ndarray | np.generic | Tensor | Weight) or is_torch_tensor(x)


def _rank(x: Any) -> int:
    if isinstance(x, TensorHolder):
        return x._type.rank
    return 1 + _rank(x[0]) if isinstance(x, list | tuple) and x else len(getattr(x, "shape", ()))
