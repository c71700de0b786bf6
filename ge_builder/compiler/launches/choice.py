"""Choose the graphs that use compiled kernels, and each call's launch.

Only a graph that multiplies by large weights does. Then every call that has a kernel uses it, since a run of such
calls costs one call from Python in all.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

from ge_builder._source import warn
from ge_builder.compiler.launches import derived, layers, products
from ge_builder.compiler.launches.tensors import NoKernel, require, tensors_of
from ge_builder.error import GeWarning
from ge_builder.ir import Graph, Node, TensorType, Value
from ge_builder.kernels.launch import Launch
from ge_builder.kernels.machine import obstacle
from ge_builder.ops import declare as d
from ge_builder.ops.base import DEPENDED_ON, Op
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.inference.infer import input_types
from ge_builder.ops.registry import op_for

LARGE_WEIGHTS = 1 << 21
"""The elements that a graph's products must read from weights, in all."""
_PRODUCTS: Mapping[str, Callable[..., Launch]] = {
    **dict.fromkeys(("MatMul", "MatMulV2", "BatchMatMul", "BatchMatMulV2"), products.matmul),
    "QuantBatchMatmulV3": products.quant_matmul,
    "WeightQuantBatchMatmulV2": products.weight_quant_matmul,
    "GroupedMatmul": products.grouped_matmul,
}
_LAYERS: Mapping[str, Callable[..., Launch]] = {
    **dict.fromkeys(("PromptFlashAttention", "IncreFlashAttention", "FusedInferAttentionScore"), layers.attention),
    **dict.fromkeys(("RotaryMul", "RotaryPositionEmbedding"), layers.rotary),
    "RmsNorm": layers.rms_norm,
    "GemmaRmsNorm": functools.partial(layers.rms_norm, adds_one=True),
    "AddRmsNorm": layers.add_rms_norm,
    "SwiGlu": layers.swiglu,
    "DynamicQuant": layers.dynamic_quant,
    "Scatter": layers.scatter,
}
_MANY_ROWS = 64
"""From so many rows on, ONNX Runtime is as fast with a float32 weight."""


def _weight_of(node: Node) -> Value | None:
    """The second factor of a product that has a kernel."""
    return node.inputs[1] if node.op_type in _PRODUCTS and len(node.inputs) > 1 else None


def _weight_size(node: Node) -> int:
    if (weight := _weight_of(node)) is None or not (weight.type.ranked and weight.type.static):
        return 0
    rows = node.outputs[0].type.shape[:-1]
    if weight.type.size < LARGE_WEIGHTS >> 8:
        return 0
    if weight.type.dtype is d.FLOAT and min(rows, default=0) > 0 and math.prod(rows) >= _MANY_ROWS:
        return 0
    return weight.type.size if has_kernel(op_for(node)) else 0


def uses_kernels(graph: Graph) -> bool:
    if not any(total >= LARGE_WEIGHTS for total in itertools.accumulate(map(_weight_size, graph.all_nodes()))):
        return False
    if reason := obstacle():
        _warn_once(reason)
    return not reason


@functools.cache
def _warn_once(reason: str) -> None:
    warn(f"products with large weights run up to several times as fast on compiled kernels: {reason}", GeWarning)


def launch_for(op: Op, types: Sequence[TensorType | None], results: Sequence[TensorType]) -> Launch | None:
    """The launch for operands of these very sizes, which the shape rule has passed; None if no kernel suits them."""
    try:
        if known := _PRODUCTS.get(op.node.op_type) or _LAYERS.get(op.node.op_type):
            return known(op, *tensors_of(op, types, results))
        require(not (op.aliases or op.has_effect or op.unspecified))
        op.results = [value.type for value in op.node.outputs]
        if op.index_rule is None or (rule := op.index_rule(*op.operands(input_types(op.node)))) is None:
            return None
        keeps_dtype = any(x and x.dtype is results[0].dtype for x in types)
        return (derived.moved if op.moves and keeps_dtype else derived.elementwise)(op, rule, types, results)
    except NoKernel:
        return None


def form_of(op: Op) -> Hashable:
    """Equal for calls that have the same launch on operands of the same sizes, such as those of a model's layers.

    None for a call that no kernel could compute.
    """
    if isinstance(op, Foreign) or op.kernel is None:
        return None
    node = op.node
    values = [(x.dtype, x.shape, None if x.value is None else _small(x)) if x else None for x in input_types(node)]
    repeats = [node.inputs.index(value) for value in node.inputs]
    attrs = repr([getattr(op, name) for name in op.proto.attr])
    return node.proto.name, attrs, bool(node.attrs.get(DEPENDED_ON)), *values, *repeats


def _small(x: TensorType) -> Hashable:
    return x.value.tobytes() if x.value is not None and x.size <= 64 else id(x.value)


def has_kernel(op: Op) -> bool:
    """Whether the call has a launch when each size that varies is 1."""
    types = [*input_types(op.node), *(value.type for value in op.node.outputs)]
    if not all(x is None or (x.typed and x.ranked) for x in types):
        return False
    if (weight := _weight_of(op.node)) is not None and not weight.type.static:
        return False
    tried = [x and TensorType(x.dtype, tuple(1 if size < 0 else size for size in x.shape), x.value) for x in types]
    count = len(op.node.inputs)
    return launch_for(op, tried[:count], [y for y in tried[count:] if y]) is not None
