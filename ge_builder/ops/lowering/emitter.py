"""The ONNX graph that operators' `lower` hooks write into."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder.ir import UNKNOWN_RANK, Array, DataType, Shape
from ge_builder.ir.dtypes import NARROW_FLOATS, from_numpy, to_numpy

if TYPE_CHECKING:
    import onnx

OPSET, IR_VERSION = 23, 11
ONNX_DTYPES = {
    DataType.DT_FLOAT: 1,
    DataType.DT_UINT8: 2,
    DataType.DT_INT8: 3,
    DataType.DT_UINT16: 4,
    DataType.DT_INT16: 5,
    DataType.DT_INT32: 6,
    DataType.DT_INT64: 7,
    DataType.DT_BOOL: 9,
    DataType.DT_FLOAT16: 10,
    DataType.DT_DOUBLE: 11,
    DataType.DT_UINT32: 12,
    DataType.DT_UINT64: 13,
    DataType.DT_BF16: 16,
}
"""The dtypes that go through ONNX Runtime, with ONNX's numbers."""
_WIDE = {
    **dict.fromkeys(NARROW_FLOATS, DataType.DT_FLOAT),
    **dict.fromkeys((DataType.DT_INT8, DataType.DT_UINT8, DataType.DT_INT16, DataType.DT_UINT16), DataType.DT_INT32),
    DataType.DT_UINT32: DataType.DT_INT64,
}
_RESULT_DTYPES = {
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"), DataType.DT_BOOL),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin", "NonZero"), DataType.DT_INT64),
    "MatMulInteger": DataType.DT_INT32,
}


class NoOnnxForm(Exception):
    """This call has no exact form in ONNX; the text says why."""


@dataclass(slots=True, eq=False)
class Operand:
    """A tensor in the ONNX graph. An operator's own inputs also tell their shape, GE dtype and any known value."""

    onnx: Emitter
    name: str
    dtype: DataType
    """The dtype in the ONNX graph, so after widening."""
    shape: Shape = UNKNOWN_RANK
    value: Array | None = None
    ge_dtype: DataType = DataType.DT_UNDEFINED

    @property
    def rank(self) -> int:
        assert self.shape != UNKNOWN_RANK, "only an operator's inputs know their shape"
        return len(self.shape)

    def known(self) -> Any:
        """The elements as a Python number or list, for a lowering that can't wait until run time for them."""
        if self.value is None:
            raise NoOnnxForm("an input that ONNX needs as a constant is known only at run time")
        return self.value.tolist()

    def __add__(self, other: Operand | float) -> Operand:
        return self.onnx.Add(self, other)

    def __sub__(self, other: Operand | float) -> Operand:
        return self.onnx.Sub(self, other)

    def __mul__(self, other: Operand | float) -> Operand:
        return self.onnx.Mul(self, other)

    def __truediv__(self, other: Operand | float) -> Operand:
        return self.onnx.Div(self, other)

    def __rsub__(self, other: float) -> Operand:
        return self.onnx.Sub(other, self)

    def __rtruediv__(self, other: float) -> Operand:
        return self.onnx.Div(other, self)

    def __neg__(self) -> Operand:
        return self.onnx.Neg(self)

    __radd__ = __add__
    __rmul__ = __mul__


def _names_read(node: onnx.NodeProto) -> list[str]:
    """A subgraph reads outer values without naming them as the node's inputs."""
    inner = [member for attr in node.attribute for member in attr.g.node] if node.op_type in ("If", "Loop") else ()
    return [*node.input, *(name for member in inner for name in _names_read(member))]


class Emitter:
    """`onnx.Softmax(x, axis=-1)` adds a node of opset 23 and returns its output.

    An input may be an `Operand`, None (absent), a number (it takes the dtype of the other operands), a list or tuple
    of integers (int64) or an array. Names are positional, so equal computations give equal models.
    """

    def __init__(self, *, exporting: bool = False, prefix: str = "") -> None:
        import onnx

        self.graph = onnx.GraphProto(name="segment")
        self.exporting = exporting
        """True when the model is for the user to keep; guards against bad values are then left out."""
        self.guards: list[Operand] = []
        self._prefix = prefix
        self._count = 0
        self._constants: dict[tuple[DataType, Shape, bytes], str] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Operand]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self._single, op_type)

    def _single(self, op_type: str, *inputs: Any, **attrs: Any) -> Operand:
        return self.multi(op_type, 1, *inputs, **attrs)[0]

    def multi(self, op_type: str, outputs: int | Sequence[DataType], *inputs: Any, **attrs: Any) -> list[Operand]:
        """A node with several outputs: give their number, or their dtypes where these differ from the input's."""
        from onnx import helper

        typed = inputs[1:] if op_type == "Where" else inputs
        dtype = next((x.dtype for x in typed if isinstance(x, Operand)), None)
        operands = [None if x is None else x if isinstance(x, Operand) else self.constant(x, dtype) for x in inputs]
        if dtype is None:
            dtype = next(x.dtype for x in operands[len(inputs) - len(typed) :] if x is not None)
        dtypes = [_RESULT_DTYPES.get(op_type, dtype)] * outputs if isinstance(outputs, int) else outputs
        results = [Operand(self, self.fresh_name(), dtype) for dtype in dtypes]
        names = ["" if x is None else x.name for x in operands]
        while names and not names[-1]:  # ONNX Runtime crashes on some operators whose last input is left out by ""
            names.pop()
        node = self.graph.node.add(op_type=op_type, input=names, output=[result.name for result in results])
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attrs.items())
        return results

    def contrib(self, op_type: str, *inputs: Any, **attrs: Any) -> Operand:
        """One of ONNX Runtime's own fused operators, which an exported model must do without."""
        assert not self.exporting
        result = self._single(op_type, *inputs, **attrs)
        self.graph.node[-1].domain = "com.microsoft"
        return result

    def fresh_name(self) -> str:
        self._count += 1
        return f"{self._prefix}t{self._count}"

    def constant(self, value: Any, number_dtype: DataType | None = None) -> Operand:
        if isinstance(value, list | tuple | range):
            array = np.array(value, np.int64)
        elif isinstance(value, np.ndarray | np.generic) or number_dtype is None:
            array = np.asarray(value)
        else:
            array = np.array(value, to_numpy(number_dtype))
        dtype = from_numpy(array.dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = self._constants[key] = self.fresh_name()
            self.graph.initializer.add(name=name, data_type=ONNX_DTYPES[dtype], dims=array.shape, raw_data=key[2])
        return Operand(self, self._constants[key], dtype, array.shape, array, dtype)

    def cast(self, x: Operand, dtype: DataType) -> Operand:
        if x.dtype is dtype:
            return x
        name = self.multi("Cast", [dtype], x, to=ONNX_DTYPES[dtype])[0].name
        return Operand(self, name, dtype, x.shape, x.value, x.ge_dtype)

    def widen(self, x: Operand) -> Operand:
        """`x` as float32, float64, int32, int64 or bool: the dtypes that ONNX Runtime has most kernels for."""
        if x.dtype is DataType.DT_UINT64:
            raise NoOnnxForm("ONNX Runtime has no uint64 kernel for it")
        return self.cast(x, _WIDE.get(x.dtype, x.dtype))

    def rounded(self, x: Operand, dtype: DataType) -> Operand:
        """`x` rounded to `dtype`, and widened again."""
        return self.widen(self.cast(x, dtype))

    def dim(self, x: Operand, axis: int) -> Operand:
        """The size of one axis, as an int64 vector of one element."""
        if x.shape != UNKNOWN_RANK and x.shape[axis] >= 0:
            return self.constant([x.shape[axis]])
        return self.Shape(x, start=axis) if axis == -1 else self.Shape(x, start=axis, end=axis + 1)

    def require(self, holds: Operand) -> None:
        """Fail at run time unless every element of `holds` is true. The operator's `infer` then words the error."""
        if not self.exporting:
            # Gather refuses index 1 of a one-element table, and ONNX has no other way to fail.
            table = self.constant(np.zeros(1, np.bool_))
            self.guards.append(self.Gather(table, self.cast(self.Not(holds), DataType.DT_INT32)))

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back whatever is emitted from now on."""
        nodes, constants, guards = len(self.graph.node), len(self._constants), len(self.guards)
        initializers, inputs, count = len(self.graph.initializer), len(self.graph.input), self._count

        def take_back() -> None:
            del self.graph.node[nodes:], self.graph.initializer[initializers:], self.graph.input[inputs:]
            del self.guards[guards:]
            self._count = count
            while len(self._constants) > constants:
                self._constants.popitem()

        return take_back

    def drop_unused(self) -> set[str]:
        """Remove what no output depends on, which ONNX Runtime would compute all the same; return the names in use."""
        graph = self.graph
        used = {output.name for output in graph.output}
        for position, node in reversed(list(enumerate(graph.node))):
            if used.isdisjoint(node.output):
                del graph.node[position]
            else:
                used.update(_names_read(node))
        for position, constant in reversed(list(enumerate(graph.initializer))):
            if constant.name not in used:
                del graph.initializer[position]
        return used

    def model(self) -> onnx.ModelProto:
        import onnx

        opset = onnx.OperatorSetIdProto(domain="", version=OPSET)
        return onnx.ModelProto(
            ir_version=IR_VERSION, producer_name="ge_builder", opset_import=[opset], graph=self.graph
        )
