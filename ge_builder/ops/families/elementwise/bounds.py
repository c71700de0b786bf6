"""Bound, round or classify each element."""

from __future__ import annotations

from ge_builder.ir import Proto
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.elementwise.binary import ClipByValue


class ClipByValueV2(ClipByValue):
    """y = min(max(x, clip_value_min), clip_value_max), as ClipByValue: `torch.clamp`. NaN stays NaN."""

    proto = Proto(
        [Input("x", d.NUMBER), Input("clip_value_min", d.NUMBER), Input("clip_value_max", d.NUMBER)],
        [Output("y", d.NUMBER)],
    )
