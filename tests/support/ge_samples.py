"""The graphs of GE's two multi-device samples, call for call, with their inputs."""

import warnings

import numpy as np

from ge_builder.error import PortabilityWarning
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.graph import DataType
from tests.support.collectives import WORLD
from tests.support.graphs import input_like

HALF, FLOAT, LONG = DataType.DT_FLOAT16, DataType.DT_FLOAT, DataType.DT_INT64


def tensor_parallel():
    tokens = (2, 128, 512)
    fills = {
        **dict.fromkeys(("query", "key", "value"), (tokens, 1)),
        "atten_mask": ((2, 128, 128), 0),
        "quant_scale2": ((1,), 1),
        "quant_offset2": ((1,), 0),
        "mm_x2": ((2, 512, 512), 1),
        "arn_x1": (tokens, 1),
        "arn_gamma": ((512,), 1),
    }
    feeds = [np.full(shape, fill, np.float32) for shape, fill in fills.values()]
    b = GraphBuilder("MakePfaHcomGraph")
    q, k, v, mask, scale, offset, weight, residual, gamma = (
        ops.Cast(input_like(b, index, feeds[index], name=name), dst_type=HALF) for index, name in enumerate(fills)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PortabilityWarning)
        heads = {"num_heads": 8, "num_key_value_heads": 8, "pre_tokens": 214748647, "next_tokens": 0}
        attention = ops.PromptFlashAttention(q, k, v, None, mask, *[None] * 5, scale, offset, **heads)
        partial = ops.BatchMatMul(ops.Reshape(attention, b.create_vector_int64(list(tokens))), weight)
    total = ops.HcomAllReduce(partial, reduction="sum", group=WORLD)
    normed = ops.AddRmsNorm(residual, ops.Cast(total, dst_type=HALF), gamma).y
    return b.build_and_reset([ops.Cast(x, dst_type=FLOAT) for x in (partial, total, normed)]), feeds


def expert_parallel():
    feeds = [
        np.ones((4, 512), np.float32),
        np.full((512, 8), 0.1, np.float32),
        np.zeros(4, np.bool_),
        np.full((4, 512), 0.5, np.float32),
        np.ones((8, 512, 512), np.int8),
        np.full(8, 2, np.int32),
    ]
    b = GraphBuilder("MakeEPGraph")
    inputs = [input_like(b, index, feed) for index, feed in enumerate(feeds)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PortabilityWarning)
        return b.build_and_reset([_experts(b, *inputs)]), feeds


def _experts(b, hidden, gate, finished, shared, experts, group_list):
    pair = {"group": WORLD, "rank_size": 2, "fusion": 0, "fusion_id": -1}

    def flat(x):
        return ops.Reshape(x, b.create_vector_int64([-1]))

    quantised = ops.DynamicQuant(hidden, None, None, dst_type=DataType.DT_INT8)
    tokens = ops.HcomAllGather(quantised.y, **pair)
    top = ops.MoeGatingTopKSoftmax(ops.MatMul(hidden, gate), finished, k=2)
    indices = [ops.Cast(x, dst_type=FLOAT) for x in (top.expert_idx, top.row_idx)]
    routing = ops.ConcatV2([top.y, *indices, ops.Unsqueeze(quantised.scale, axes=[-1])], concat_dim=-1, N=4)
    routing = ops.HcomAllGather(routing, **pair)
    weights, ids, rows, scales = ops.SplitV(routing, b.create_vector_int64([2, 2, 2, 1]), -1, 4, num_split=4)
    ops.Round(ids)
    rows = flat(ops.Cast(ops.Round(rows), dst_type=LONG))
    axis = b.create_const_int32([0], [])
    y = ops.GroupedMatmulFinalizeRouting(
        ops.GatherV2(tokens, rows, axis),
        experts,
        pertoken_scale=ops.GatherV2(flat(scales), rows, axis),
        logit=flat(weights),
        group_list=ops.Cast(group_list, dst_type=LONG),
        scale=b.create_const_float([1.0] * 8 * 512, [8, 512]),
        row_index=rows,
        dtype=FLOAT,
        shared_input_weight=0.0,
        output_bs=8,
    )
    return ops.Add(ops.HcomReduceScatter(y, reduction="sum", **pair), shared)


def randomised(feeds, rank):
    """The tensor-parallel graph's inputs with seeded random data; the mask and the quantisation stay."""
    rng = np.random.default_rng(rank)
    return [x if 3 <= index <= 5 else rng.standard_normal(x.shape, np.float32) for index, x in enumerate(feeds)]
