"""The graphs that the real GE library wrote to `fixtures/ge`, built with the same calls."""

import warnings

from ge_builder.error import PortabilityWarning
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.es.graph_builder import attr_scope
from ge_builder.graph import DataType

FLOAT, HALF = DataType.DT_FLOAT, DataType.DT_FLOAT16
WORLD = "hccl_world_group"


def _input(builder, index, name, shape, dtype=FLOAT):
    return builder.create_input(index, name=name, data_type=dtype, shape=shape)


def add():
    b = GraphBuilder("add")
    return b.build_and_reset([op.Add(_input(b, 0, "x", [2, 3]), _input(b, 1, "y", [2, 3]))])


def allreduce():
    b = GraphBuilder("allreduce")
    x, w = _input(b, 0, "x", [2, 4]), b.create_const_float([float(k) for k in range(16)], shape=[4, 4])
    return b.build_and_reset([op.HcomAllReduce(op.MatMul(x, w), reduction="sum", group=WORLD)])


def hcom_tp():
    b = GraphBuilder("MakePfaHcomGraph")
    full = [2, 128, 512]
    shapes = {"query": full, "key": full, "value": full, "atten_mask": [2, 128, 128], "quant_scale2": [1]}
    shapes |= {"quant_offset2": [1], "mm_x2": [2, 512, 512], "arn_x1": full, "arn_gamma": [512]}
    query, key, value, mask, scale, offset, weight, residual, gamma = (
        op.Cast(_input(b, index, name, shape), dst_type=HALF) for index, (name, shape) in enumerate(shapes.items())
    )
    attention = op.PromptFlashAttention(
        *(query, key, value, None, mask, None, None, None, None, None, scale, offset),
        num_heads=8,
        scale_value=1.0,
        pre_tokens=214748647,
        next_tokens=0,
        input_layout="BSH",
        num_key_value_heads=8,
        sparse_mode=0,
        inner_precise=1,
    )
    product = op.BatchMatMul(op.Reshape(attention, b.create_vector_int64(full)), weight)
    total = op.HcomAllReduce(product, reduction="sum", group=WORLD)
    normed = op.AddRmsNorm(residual, op.Cast(total, dst_type=HALF), gamma)
    return b.build_and_reset([op.Cast(x, dst_type=FLOAT) for x in (product, total, normed.y)])


def features():
    b = GraphBuilder("features")
    x, w, off = _input(b, 0, "x", [2, 4]), _input(b, 1, "w", [4, 4]), _input(b, 2, "off", [4], DataType.DT_INT8)
    product = op.MatMulV2(x, w, None, off)
    parts = op.Split(b.create_scalar_int32(1), product, 2, num_split=2)
    joined = op.ConcatV2([parts[1], parts[0], x], b.create_scalar_int32(1), N=3)
    scalars = {"_i": 7, "_f": 0.5, "_b": True, "_s": "text", "_dt": HALF}
    lists = {"_li": [1, 2], "_lf": [0.5, 1.5], "_lb": [True, False], "_ls": ["a", "b"]}
    with attr_scope(scalars | lists | {"_ldt": [FLOAT, DataType.DT_INT32]}):
        rectified = op.Relu(x)
    b.add_control_dependency(rectified, [product])
    b.set_tensor_attr_int64(rectified, "_tensor_i", 3)
    b.set_graph_attr_string("_graph_s", "g")
    return b.build_and_reset([joined, rectified, parts[1]])


def _branch(name, operator):
    b = GraphBuilder(name)
    return b.build_and_reset([operator(_input(b, 0, f"{name}_x", [2]), b.create_scalar_float(2.0))])


def conditional():
    b = GraphBuilder("if")
    cond, x = _input(b, 0, "cond", [], DataType.DT_BOOL), _input(b, 1, "x", [2])
    return b.build_and_reset([op.If(cond, [x], 1, _branch("then_g", op.Add), _branch("else_g", op.Mul))[0]])


def _variable(name, write):
    b = GraphBuilder(name)
    total = b.create_variable(0, "total").set_data_type(FLOAT).set_shape([2])
    return b.build_and_reset([write(total, _input(b, 0, "x", [2]))])


def _swapped(rank):
    b = GraphBuilder("step")
    x = op.MatMul(_input(b, 0, "x", [8, 64], HALF), _input(b, 1, "w", [64, 32], HALF))
    calls = [
        lambda x: op.HcomAllReduce(x, reduction="sum", group=WORLD),
        lambda x: op.HcomAllGather(x, rank_size=2, group=WORLD),
    ]
    return b.build_and_reset([calls[1 - rank](calls[rank](x))])


BUILDERS = {
    "add/add": add,
    "allreduce/allreduce": allreduce,
    "hcom_tp/hcom_tp": hcom_tp,
    "features/features": features,
    "if/if": conditional,
    "variable/init": lambda: _variable("init", op.Assign),
    "variable/step": lambda: _variable("step", op.AssignAdd),
    "swapped/rank0": lambda: _swapped(0),
    "swapped/rank1": lambda: _swapped(1),
}
"""By the path of the `.air` file, without its extension."""


def build(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PortabilityWarning)  # GE's own graphs break their prototypes
        return BUILDERS[name]()
