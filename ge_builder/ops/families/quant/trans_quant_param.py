"""The operator that packs scales and offsets for the boards."""

from __future__ import annotations

import numpy as np

from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.quant import packing
from ge_builder.ops.families.quant.arithmetic import (
    given,
)
from ge_builder.ops.families.quant.checks import require_one_or
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import (
    broadcast,
    require_float,
    require_rank,
)
from ge_builder.ops.lowering.emitter import Emitter, Operand


class TransQuantParamV2(Op):
    """Pack each scale, and its offset, into the 64-bit word that a board's matrix unit takes.

    Bits 13 to 31 hold the top 19 bits of the float32 scale: cut off with `round_mode` 0, or rounded to the nearest
    even with 1. Bits 37 to 45 hold the offset, rounded and clipped to -256 to 255. Bit 46 is set.
    """

    proto = Proto(
        [Input("scale", {d.FLOAT}), OptionalInput("offset", {d.FLOAT})],
        [Output("y", {d.UINT64})],
        [Attr("round_mode", d.Int, 0)],
    )
    choices = {"round_mode": (0, 1)}

    def infer(self, scale: TensorType, offset: TensorType | None) -> TensorType:
        require_float("scale", scale)
        require_rank("scale", scale, 1, 2)
        if (offset := given(offset)) is None:
            return TensorType(d.UINT64, scale.shape)
        if scale.rank == 1:
            return TensorType(d.UINT64, broadcast(scale=scale, offset=TensorType(offset.dtype, (offset.size,))))
        require_one_or("offset", offset, scale.shape[1], "columns of scale")
        return TensorType(d.UINT64, scale.shape)

    def index_rule(self, scale: TensorType, offset: TensorType | None) -> IndexRule:
        inputs = {"scale": "... n"}
        if offset is not None and offset.size not in (0, 1) and offset.rank:
            inputs["offset"] = " ".join("1" if size == 1 else "n" for size in offset.shape)
        return IndexRule(inputs, {"y": "... n"})

    def kernel(self, scale: Array, offset: Array | None) -> Array:
        offsets = np.zeros(1, np.float32) if offset is None or not offset.size else offset.ravel()
        return packing.packed(scale, offsets, rounds=self.round_mode == 1)

    def lower(self, onnx: Emitter, scale: Operand, offset: Operand | None) -> Operand:
        return packing.lower_packed(onnx, scale, given(offset), rounds=self.round_mode == 1)
