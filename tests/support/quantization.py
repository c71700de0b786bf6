"""What quantisation does to numbers, written from its definition."""

import numpy as np


def rounded_weight(weight, mode, group_size=None):
    """`weight`, [..., outputs, inputs], as its codes times its scales, in float32."""
    size = group_size or (32 if mode == "int4" else weight.shape[-1])
    result = np.empty(weight.shape, np.float32)
    for start in range(0, weight.shape[-1], size):
        group = weight[..., start : start + size].astype(np.float32)
        extreme = np.take_along_axis(group, np.abs(group).argmax(-1)[..., None], -1)
        scale, top = (extreme / -8, 7) if mode == "int4" else (np.abs(extreme) / 127, 127)
        scale = scale.astype(np.float32 if mode == "w8a8" else weight.dtype).astype(np.float32)
        result[..., start : start + size] = np.minimum(np.rint(group / scale), top) * scale
    return result


def quantized_linear(x, weight, mode, group_size=None):
    rows = x.astype(np.float32)
    return (rounded_weight(rows, mode) if mode == "w8a8" else rows) @ rounded_weight(weight, mode, group_size).T
