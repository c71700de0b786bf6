"""Root-mean-square normalisation, alone and after a residual sum."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ge_builder.error import DTypeError, ShapeError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value
from ge_builder.ir.dtypes import dtype_name, to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.operands import widened
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.norm.parts import (
    are_known,
    last_axes,
    lower_mean,
    mean_over,
    spell_mean,
)
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import may_equal, merge, promote, require_float
from ge_builder.ops.lowering.emitter import Emitter, Operand

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion

EPSILON = Attr("epsilon", d.Float, 1e-6)
_RSTD = Output("rstd", {d.FLOAT})


def rms_norm(x: Array, gamma: Array, epsilon: float) -> tuple[Array, Array]:
    """`x` normalised over gamma's axes, and the reciprocal of its root mean square."""
    rstd = 1 / np.sqrt(mean_over(x * x, range(-gamma.ndim, 0)) + epsilon)
    return x * rstd * gamma, rstd


class RmsBase(Op):
    """A norm whose outputs have the shape of x, or one element for each row."""

    most_axes = 8
    notes = ("Warns of a gamma that has not the dtype of the rows.",)
    other_gammas: ClassVar[Collection[DataType]] = ()
    """The dtypes that a board takes for gamma beside that of the rows."""

    def normalised_types(self, name: str, x: TensorType, gamma: TensorType) -> tuple[TensorType, TensorType]:
        require_float(name, x)
        kept = x.rank - gamma.rank
        if kept < 0 or not may_equal(x.shape[kept:], gamma.shape):
            raise ShapeError(f"gamma {gamma} must match the last axes of {name} {x}")
        return x, TensorType(d.FLOAT, x.shape[:kept] + (1,) * gamma.rank)

    def summed_type(self, x1: TensorType, x2: TensorType) -> TensorType:
        if not may_equal(x1.shape, x2.shape):
            raise ShapeError(f"x1 {x1} and x2 {x2} must have the same shape")
        return TensorType(x1.dtype, merge(x1.shape, x2.shape))

    def _gamma(self, operands: tuple[Any, ...]) -> Any:
        return operands[1 if self.proto.inputs[0].name == "x" else 2]

    def limits(self, *operands: Any) -> Iterator[str]:
        if (dtype := self._gamma(operands).dtype) not in (operands[0].dtype, *self.other_gammas):
            yield f"gamma is {dtype_name(dtype)}, and a board takes {dtype_name(operands[0].dtype)}, as the rows are"

    def index_rule(self, *operands: Any) -> IndexRule:
        count = self._gamma(operands).rank
        normalised = last_axes(count)
        inputs = dict.fromkeys(("x", "x1", "x2"), f"... {normalised}") | {"gamma": normalised}
        outputs = {port.name: f"... {normalised}" for port in self.proto.outputs} | {"rstd": "..." + " 1" * count}
        return IndexRule(inputs, outputs, whole=normalised)

    def spell(self, parts: Expansion, x: Value, gamma: Value) -> list[Value]:
        """The norm in simpler operators, in the order that transformers writes it."""
        wide = parts.widened(x)
        squares = spell_mean(parts, parts.call("Square", wide), range(-gamma.type.rank, 0))
        rstd = parts.call("Rsqrt", parts.call("Add", squares, self.epsilon))
        y = parts.cast(parts.call("Mul", wide, rstd), x.type.dtype)
        return [parts.call("Mul", y, parts.cast(gamma, x.type.dtype)), parts.cast(rstd, d.FLOAT)]

    def lower_normalise(self, onnx: Emitter, x: Operand, gamma: Operand) -> tuple[Operand, Operand]:
        gamma = onnx.cast(gamma, x.dtype)
        rstd = onnx.Reciprocal(onnx.Sqrt(lower_mean(onnx, x * x, range(-gamma.rank, 0)) + self.epsilon))
        if x.dtype is d.FLOAT and gamma.rank:
            return onnx.RMSNormalization(x, gamma, axis=-gamma.rank, epsilon=float(self.epsilon)), rstd
        return x * rstd * gamma, rstd


class RmsNorm(RmsBase):
    """rstd = 1 / sqrt(mean(x * x) + epsilon) over gamma's axes, the last of x; y = x * rstd * gamma.

    `rstd` is float32 and keeps those axes with size 1.
    """

    proto = Proto([Input("x", d.FLOATS), Input("gamma", d.FLOATS)], [Output("y", d.FLOATS), _RSTD], [EPSILON])
    notes = ("Warns of a gamma that has neither the dtype of x nor float32.",)
    other_gammas: ClassVar[Collection[DataType]] = (d.FLOAT,)

    def infer(self, x: TensorType, gamma: TensorType) -> tuple[TensorType, TensorType]:
        return self.normalised_types("x", x, gamma)

    def decompose(self, parts: Expansion, x: Value, gamma: Value) -> list[Value] | None:
        return self.spell(parts, x, gamma) if are_known(x, gamma) else None

    def kernel(self, x: Array, gamma: Array) -> tuple[Array, Array]:
        return rms_norm(x, gamma, self.epsilon)

    def lower(self, onnx: Emitter, x: Operand, gamma: Operand) -> tuple[Operand, Operand]:
        return self.lower_normalise(onnx, x, gamma)


class GemmaRmsNorm(RmsNorm):
    """RmsNorm with 1 + gamma in place of gamma."""

    proto = RmsNorm.proto
    notes, other_gammas = RmsBase.notes, ()

    def decompose(self, parts: Expansion, x: Value, gamma: Value) -> list[Value] | None:
        if not are_known(x, gamma):
            return None
        return self.spell(parts, x, parts.call("Add", parts.widened(gamma), 1.0))

    def kernel(self, x: Array, gamma: Array) -> tuple[Array, Array]:
        return rms_norm(x, 1 + gamma, self.epsilon)

    def lower(self, onnx: Emitter, x: Operand, gamma: Operand) -> tuple[Operand, Operand]:
        return self.lower_normalise(onnx, x, dataclasses.replace(gamma + 1, shape=gamma.shape))


class AddRmsNorm(RmsBase):
    """x = x1 + x2, the next residual; y and rstd are RmsNorm(x, gamma).

    Half-precision values stay in float32 until the end. A2 and A3 chips round in between, and differ by a few ulps.
    """

    proto = Proto(
        [Input("x1", d.FLOATS), Input("x2", d.FLOATS), Input("gamma", d.FLOATS)],
        [Output("y", d.FLOATS), _RSTD, Output("x", d.FLOATS)],
        [EPSILON],
    )
    promotes: ClassVar[Sequence[str]] = ("x1", "x2")
    one_dtype = True

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        dtype = promote(operands[0].dtype, operands[1].dtype)
        return [dtype, d.FLOAT, dtype]

    def infer(self, x1: TensorType, x2: TensorType, gamma: TensorType) -> tuple[TensorType, ...]:
        x = self.summed_type(x1, x2)
        return *self.normalised_types("x1", x, gamma), x

    def decompose(self, parts: Expansion, x1: Value, x2: Value, gamma: Value) -> list[Value] | None:
        if not are_known(x1, x2, gamma):
            return None
        x = parts.call("Add", x1, x2)
        return [*self.spell(parts, x, gamma), x]

    def kernel(self, x1: Array, x2: Array, gamma: Array) -> tuple[Array, ...]:
        x = x1 + x2
        return *rms_norm(x, gamma, self.epsilon), x

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand, gamma: Operand) -> tuple[Operand, ...]:
        x = x1 + x2
        return *self.lower_normalise(onnx, x, gamma), x


class InplaceAddRmsNorm(AddRmsNorm):
    """AddRmsNorm in place: x2 becomes the sum, and x1 its norm."""

    proto = Proto(AddRmsNorm.proto.inputs, [Output("x1", d.FLOATS), _RSTD, Output("x2", d.FLOATS)], [EPSILON])
    promotes, one_dtype, moves = (), False, ("x1", "x2")

    def infer(self, x1: TensorType, x2: TensorType, gamma: TensorType) -> tuple[TensorType, ...]:
        if x1.dtype is not x2.dtype:
            raise DTypeError(f"x1 {x1} and x2 {x2} must have the same dtype; convert one with Cast")
        return super().infer(x1, x2, gamma)

    def kernel(self, x1: Array, x2: Array, gamma: Array) -> tuple[Array, ...]:
        x1[...], rstd, x2[...] = super().kernel(widened(x1), widened(x2), gamma)
        return x1, rstd, x2

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand, gamma: Operand) -> tuple[Operand, ...]:
        return super().lower(onnx, onnx.widen(x1), onnx.widen(x2), gamma)


class AddRmsNormCast(AddRmsNorm):
    """AddRmsNorm, whose y is `y2`; `y1` is y2 converted to float32, as on an A2."""

    proto = Proto(
        [Input("x1", d.HALVES), Input("x2", d.HALVES), Input("gamma", d.HALVES)],
        [Output("y1", {d.FLOAT}), Output("y2", d.HALVES), _RSTD, Output("x", d.HALVES)],
        [EPSILON],
    )

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [d.FLOAT, *super().result_dtypes(*operands)]

    def infer(self, x1: TensorType, x2: TensorType, gamma: TensorType) -> tuple[TensorType, ...]:
        y, *others = super().infer(x1, x2, gamma)
        return TensorType(d.FLOAT, y.shape), y, *others

    def decompose(self, parts: Expansion, x1: Value, x2: Value, gamma: Value) -> list[Value] | None:
        found = super().decompose(parts, x1, x2, gamma)
        return found and [parts.cast(found[0], d.FLOAT), *found]

    def kernel(self, x1: Array, x2: Array, gamma: Array) -> tuple[Array, ...]:
        y, *others = super().kernel(x1, x2, gamma)
        return (y := y.astype(to_numpy(self.results[1].dtype))), y, *others

    def lower(self, onnx: Emitter, x1: Operand, x2: Operand, gamma: Operand) -> tuple[Operand, ...]:
        y, *others = super().lower(onnx, x1, x2, gamma)
        return onnx.rounded(y, self.results[1].dtype), y, *others
