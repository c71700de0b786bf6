"""Inputs, outputs, constants and variables, and the writes to variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import DTypeError, OperatorError, ShapeError
from ge_builder.ir import Array, Attr, Proto, TensorData, TensorType, Value
from ge_builder.ir.graph import NET_OUTPUT_PROTO
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op, define
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import DynamicInput, DynamicOutput, Input, Output
from ge_builder.ops.indexing.rule import IndexRule, elementwise
from ge_builder.ops.lowering.emitter import Emitter, Operand

_STORABLE = d.INTEGER | d.dtypes("FLOAT FLOAT16 DOUBLE BOOL")
_ASSIGNABLE = d.BASIC | d.dtypes("BOOL STRING")


class _Start(Op):
    """A node whose value the executor supplies, and whose type is declared."""

    has_function = False
    any_rank = any_dtype = True

    def infer(self, x: TensorType | None) -> TensorType:
        return self.node.outputs[0].declared


_INPUT = Proto([Input("x", d.ALL)], [Output("y", d.ALL)], [Attr("index", d.Int, 0)])
define("Data", _Start, "The graph's input number `index`. Made by `GraphBuilder.create_input`.", _INPUT)
define("RefData", _Start, "An input that in-place operators write through, so the caller's tensor changes.", _INPUT)
define("AippData", _Start, "An input for a board's image preprocessing; on the CPU it is fed as Data is.", _INPUT)
define("AnyData", _Start, "An input of any type; on the CPU it is fed as Data is.", _INPUT)


class Variable(_Start):
    """A tensor that belongs to the Session, keeps its value between runs and is shared by name among its graphs.

    Made by `GraphBuilder.create_variable`. A read before any write raises.
    """

    proto = Proto(
        [Input("x", _STORABLE)],
        [Output("y", _STORABLE)],
        [
            Attr("index", d.Int, 0),
            Attr("value", d.Tensor),
            Attr("container", d.String, ""),
            Attr("shared_name", d.String, ""),
        ],
    )
    notes = ("`container` and `shared_name` are TensorFlow's, and change nothing: GE goes by the node's name.",)

    def infer(self, x: TensorType | None) -> TensorType:
        declared = super().infer(x)
        if self.value is None or self.value.blank:
            return declared
        if not declared.admits(self.value.type):
            raise ShapeError(f"it is declared {declared}, but its initial value is {self.value.type}")
        return declared.filled_from(self.value.type)


class NetOutput(Op):
    """The graph's outputs, in order. Made by `GraphBuilder.build_and_reset`."""

    proto = NET_OUTPUT_PROTO
    has_function = False
    any_rank = any_dtype = True

    def infer(self, x: Sequence[TensorType | None]) -> None:
        if None in x:
            raise OperatorError(f"graph output {x.index(None)} is not connected")


class _Constant(Op):
    knows_values = True

    def infer(self) -> TensorType:
        data: TensorData | None = self.value
        return self.node.outputs[0].declared if data is None else data.type


_VALUE = [Attr("value", d.Tensor)]
define("Const", _Constant, "y = value", Proto(outputs=[Output("y", _STORABLE)], attrs=_VALUE))
define(
    "Constant", _Constant, "y = value", Proto(outputs=[Output("y", _STORABLE | d.dtypes("BF16 INT4"))], attrs=_VALUE)
)


class FileConstant(Op):
    """A weight held as raw bytes in a file.

    As in GE, the file is the private attribute `location`, with `offset` and `length`; else `file_path`; else the one
    that the option `ge.exec.value_bins` lists for `file_id`. It is mapped when the graph first runs, and its pages are
    read as they are used.
    """

    proto = Proto(
        outputs=[Output("y", _STORABLE)],
        attrs=[
            Attr("file_path", d.String, ""),
            Attr("file_id", d.String, ""),
            Attr("shape", d.ListInt),
            Attr("dtype", d.Type),
        ],
    )
    notes = ("Warns of an `offset` without `location`, which counts here and not on a board.",)

    def infer(self) -> TensorType:
        if min(self.shape, default=0) < 0:
            raise ShapeError(f"shape {self.shape} must have no unknown size")
        return TensorType(self.dtype, tuple(self.shape))


class _Write(Op):
    any_rank = any_dtype = True

    def infer(self, ref: TensorType, value: TensorType) -> TensorType:
        if ref.typed and value.typed and ref.dtype is not value.dtype:
            raise DTypeError(f"ref {ref} and value {value} must have one dtype; convert value with Cast")
        if not ref.admits(value):
            raise ShapeError(f"ref {ref} and value {value} must have one shape; this operator does not broadcast")
        return ref.filled_from(value)


class Assign(_Write):
    """ref[...] = value, in place; returns `ref`. `validate_shape` and `use_locking` are reserved, as in GE."""

    proto = Proto(
        [Input("ref", _ASSIGNABLE), Input("value", _ASSIGNABLE)],
        [Output("ref", _ASSIGNABLE)],
        [Attr("validate_shape", d.Bool, True), Attr("use_locking", d.Bool, False)],
    )
    moves = ("ref", "value")

    def index_rule(self, ref: TensorType, value: TensorType) -> IndexRule:
        return elementwise(self, linear=["value"], copies=True)

    def kernel(self, ref: Array, value: Array) -> Array:
        ref[...] = value
        return ref

    def lower(self, onnx: Emitter, ref: Operand, value: Operand) -> Operand:
        return value


class AssignAdd(_Write):
    """ref += value, in place; returns `ref`. `use_locking` is reserved, as in GE.

    A float32 `ref` also takes a half-precision `value`.
    """

    proto = Proto(
        [Input("ref", d.BASIC), Input("value", d.BASIC)],
        [Output("ref", d.BASIC)],
        [Attr("use_locking", d.Bool, False)],
    )

    moves = ("ref",)
    notes = ("Warns of an int64 `ref` with more than one element.",)

    def infer(self, ref: TensorType, value: TensorType) -> TensorType:
        if ref.dtype is d.FLOAT and value.dtype in d.HALVES:
            value = TensorType(d.FLOAT, value.shape)
        return super().infer(ref, value)

    def index_rule(self, ref: TensorType, value: TensorType) -> IndexRule:
        return elementwise(self, linear=["ref value"] * (ref.dtype is not d.BOOL))

    def limits(self, ref: TensorType, value: TensorType) -> Iterator[str]:
        if ref.dtype is d.INT64 and ref.size > 1:
            yield f"an int64 ref must have one element, and is {ref}"

    def kernel(self, ref: Array, value: Array) -> Array:
        ref[...] = np.add(ref, value, dtype=value.dtype)
        return ref

    def lower(self, onnx: Emitter, ref: Operand, value: Operand) -> Operand:
        return onnx.Or(ref, value) if ref.dtype is d.BOOL else onnx.widen(ref) + value


class _PassOn(Op):
    moves = ("x",)
    any_rank = any_dtype = passes_on = True

    def infer(self, x: Any) -> Any:
        return x

    def index_rule(self, x: TensorType | Sequence[TensorType]) -> IndexRule:
        if isinstance(x, TensorType):
            return elementwise(self, linear=["x"], copies=True)
        spelt = [" ".join(f"t{k}a{axis}" for axis in range(item.rank)) for k, item in enumerate(x)]
        return IndexRule({"x": spelt}, {"y": spelt})

    def decompose(self, expansion: Expansion, x: Value | Sequence[Value]) -> list[Value] | None:
        return None if isinstance(x, Value) else [expansion.call("Identity", item) for item in x]

    def kernel(self, x: Any) -> Any:
        return x

    def lower(self, onnx: Emitter, x: Any) -> Any:
        return x


_PASSABLE = _STORABLE | d.dtypes("STRING")
define("Identity", _PassOn, "y = x", Proto([Input("x", d.ALL)], [Output("y", d.ALL)]))
define(
    "IdentityN",
    _PassOn,
    "y[i] = x[i]",
    Proto([DynamicInput("x", _PASSABLE)], [DynamicOutput("y", _PASSABLE)]),
    same_count=("x", "y"),
)


class NoOp(Op):
    """Does nothing; control edges meet at it."""

    proto = Proto()

    def infer(self) -> None:
        return None
