"""AddRmsNorm followed by one or two quantisations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from ge_builder.error import OperatorError, ShapeError
from ge_builder.ir import Array, Attr, AttrType, DataType, Proto, TensorType
from ge_builder.ir.dtypes import dtype_name
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.norm.parts import last_axes
from ge_builder.ops.families.norm.rms import EPSILON, RmsBase, rms_norm
from ge_builder.ops.families.quant.arithmetic import NumPyArithmetic
from ge_builder.ops.families.quant.checks import output_dtype
from ge_builder.ops.families.quant.dynamic import quantised_rows
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import broadcasts_to, promote, require_shape

_BYTES = d.FLOAT8S | {d.INT8}
_DST_TYPE = Attr("dst_type", d.Int, int(d.INT8))
_UNUSED = (1,)
"""The shape of an output that the call does not ask for."""


class _AddRmsNormQuant(RmsBase):
    targets: ClassVar[frozenset[DataType]]
    promotes = ("x1", "x2")
    one_dtype = True
    notes = ("Warns of float32 rows, of a float8 `dst_type`, which an A2 lacks, and of a gamma of another dtype.",)

    def check_attrs(self) -> None:
        output_dtype("dst_type", self.dst_type, self.targets)

    def result_dtypes(self, *operands: Any) -> list[DataType]:
        return [*[DataType(self.dst_type)] * 2, promote(operands[0].dtype, operands[1].dtype), d.FLOAT, d.FLOAT][
            : len(self.proto.outputs)
        ]

    def limits(self, *operands: Any) -> Iterator[str]:
        yield from super().limits(*operands)
        if operands[0].dtype is d.FLOAT:
            yield "an A2 takes only float16 and bfloat16 rows"
        if self.dst_type in d.FLOAT8S:
            yield f"an A2 has no {dtype_name(DataType(self.dst_type))}"

    def used(self, *operands: Any) -> tuple[bool, bool]:
        """Which of the two quantisations the call asks for."""
        raise NotImplementedError

    def index_rule(self, *operands: Any) -> IndexRule:
        normalised = last_axes(operands[2].rank)
        rows = f"... {normalised}"
        outputs = {"x": rows}
        for number, is_used in enumerate(self.used(*operands), 1):
            outputs |= {f"y{number}": rows, f"scale{number}": "..."} if is_used else {}
        return IndexRule({"x1": rows, "x2": rows, "gamma": normalised}, outputs, whole=normalised)

    def normalised(self, x1: Array, x2: Array, gamma: Array, beta: Array | None) -> tuple[Array, Array]:
        """The sum, and its norm."""
        y, _ = rms_norm(x := x1 + x2, gamma, self.epsilon)
        return x, y if beta is None else y + beta


class AddRmsNormQuant(_AddRmsNormQuant):
    """x = x1 + x2; t = RmsNorm(x, gamma) + beta; y1 = round(t / scales1 + zero_points1), and y2 likewise.

    Without `div_mode` the scales multiply. They and the zero points broadcast to gamma's shape, and `axis` has no
    effect. Integers are rounded half to even and clipped. Without `scales2`, y2 holds one 0.
    """

    targets = _BYTES
    proto = Proto(
        [
            *(Input(name, d.FLOATS) for name in ("x1", "x2", "gamma", "scales1")),
            OptionalInput("scales2", d.FLOATS),
            *(OptionalInput(f"zero_points{number}", d.FLOATS | {d.INT32}) for number in (1, 2)),
            OptionalInput("beta", d.FLOATS),
        ],
        [Output("y1", targets), Output("y2", targets), Output("x", d.FLOATS)],
        [Attr("axis", d.Int, -1), EPSILON, Attr("div_mode", d.Bool, True), _DST_TYPE],
    )

    def used(self, *operands: Any) -> tuple[bool, bool]:
        return True, operands[4] is not None and operands[4].shape != ()

    def infer(self, x1: TensorType, x2: TensorType, gamma: TensorType, *factors: Any) -> list[TensorType]:
        x, _ = self.normalised_types("x1", self.summed_type(x1, x2), gamma)
        for port, factor in zip(self.proto.inputs[3:], factors, strict=True):
            if factor is not None and not (
                factor.rank <= x.rank and broadcasts_to(factor.shape, (1,) * (x.rank - gamma.rank) + gamma.shape)
            ):
                raise ShapeError(f"{port.name} {factor} must broadcast to gamma {gamma}")
        used = self.used(x1, x2, gamma, *factors)
        return [*(TensorType(DataType(self.dst_type), x.shape if is_used else _UNUSED) for is_used in used), x]

    def kernel(self, x1: Array, x2: Array, gamma: Array, *factors: Any) -> list[Array]:
        x, t = self.normalised(x1, x2, gamma, factors[4])

        def quantised(scales: Array, zero_points: Array | None) -> Array:
            y = t / scales if self.div_mode else t * scales
            shifted = y if zero_points is None else y + zero_points.astype(y.dtype)
            return NumPyArithmetic(d.FLOAT).quantised(shifted, DataType(self.dst_type))

        used = enumerate(self.used(x1, x2, gamma, *factors))
        return [*(quantised(factors[k], factors[k + 2]) if is_used else np.zeros(_UNUSED) for k, is_used in used), x]


class AddRmsNormDynamicQuant(_AddRmsNormQuant):
    """x = x1 + x2; t = RmsNorm(x, gamma) + beta; y1 and scale1 are DynamicQuant(t, smooth_scale1), and y2 likewise.

    `output_mask` says which of the two are computed. Without it the first is, and the second if it has a smooth scale.
    The outputs of the other hold one 0.
    """

    targets = _BYTES | {DataType.DT_INT4}
    proto = Proto(
        [
            *(Input(name, d.HALVES) for name in ("x1", "x2", "gamma")),
            *(OptionalInput(name, d.HALVES) for name in ("smooth_scale1", "smooth_scale2", "beta")),
        ],
        [
            Output("y1", targets),
            Output("y2", targets),
            Output("x", d.HALVES),
            Output("scale1", {d.FLOAT}),
            Output("scale2", {d.FLOAT}),
        ],
        [EPSILON, Attr("output_mask", AttrType.ListBool, []), _DST_TYPE],
    )

    def check_attrs(self) -> None:
        super().check_attrs()
        if len(mask := list(self.output_mask)) not in (0, 2) or mask == [False, False]:
            raise OperatorError(f"output_mask={mask} must be empty, or two bools that are not both False")

    def used(self, *operands: Any) -> tuple[bool, bool]:
        first, second = self.output_mask or (True, operands[4] is not None)
        return first, second

    def infer(self, x1: TensorType, x2: TensorType, gamma: TensorType, *factors: Any) -> list[TensorType]:
        x, _ = self.normalised_types("x1", self.summed_type(x1, x2), gamma)
        for port, factor in zip(self.proto.inputs[3:], factors, strict=True):
            if factor is not None:
                require_shape(port.name, factor, gamma.shape, "as gamma has")
        if not self.output_mask and factors[0] is None and factors[1] is not None:
            raise OperatorError("smooth_scale2 needs smooth_scale1, or an output_mask")
        used, rows = self.used(x1, x2, gamma, *factors), x.shape[: x.rank - gamma.rank]
        return [
            *(TensorType(DataType(self.dst_type), x.shape if is_used else _UNUSED) for is_used in used),
            x,
            *(TensorType(d.FLOAT, rows if is_used else _UNUSED) for is_used in used),
        ]

    def kernel(self, x1: Array, x2: Array, gamma: Array, *factors: Any) -> list[Array]:
        x, t = self.normalised(x1, x2, gamma, factors[2])

        def quantised(smooth: Array | None) -> tuple[Array, Array]:
            rows = (t if smooth is None else t * smooth).reshape(*x.shape[: x.ndim - gamma.ndim], gamma.size)
            y, scale = quantised_rows(rows, DataType(self.dst_type))
            return y.reshape(x.shape), scale

        used = enumerate(self.used(x1, x2, gamma, *factors))
        first, second = (quantised(factors[k]) if is_used else [np.zeros(_UNUSED)] * 2 for k, is_used in used)
        return [first[0], second[0], x, first[1], second[1]]
