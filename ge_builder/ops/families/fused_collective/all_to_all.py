"""A matrix product before or after an all-to-all, and the barrier."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import UNKNOWN_RANK, Attr, DataType, Proto, TensorType, Value, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.collective.base import GROUP
from ge_builder.ops.families.fused_collective.base import Fused, arithmetic, nothing, reshaped, size_of, vector
from ge_builder.ops.families.quant.checks import matrix_shape, require_inner
from ge_builder.ops.families.quant.limits import LONGEST_AXIS, above
from ge_builder.ops.families.quant.steps import cast
from ge_builder.ops.inference.rules import dtype_attr, require_float, require_rank, require_shape

_FACTORS = d.HALVES | d.dtypes("FLOAT8_E4M3FN FLOAT8_E5M2 FLOAT4_E2M1")
_SCALES = d.dtypes("FLOAT FLOAT8_E8M0")
_INPUTS = [
    Input("x1", _FACTORS),
    Input("x2", _FACTORS),
    OptionalInput("bias", d.FLOATS),
    OptionalInput("x1_scale", _SCALES),
    OptionalInput("x2_scale", _SCALES),
    *(OptionalInput(name, {d.FLOAT}) for name in ("comm_scale", "x1_offset", "x2_offset")),
]
_WORLD_SIZE, _Y_DTYPE = Attr("world_size", d.Int), Attr("y_dtype", d.Int, int(d.UNDEFINED))
_MODES = [Attr(f"{name}_quant_mode", d.Int, 0) for name in ("x1", "x2", "comm")]
_LAST = [
    Attr("comm_quant_dtype", d.Int, int(d.UNDEFINED)),
    Attr("transpose_x1", d.Bool, False),
    Attr("transpose_x2", d.Bool, False),
    Attr("group_size", d.Int, 0),
    Attr("comm_mode", d.String, ""),
]
_UNPUBLISHED = "the published source has no formula for it"
_REFUSED = ("comm_scale", "x1_offset", "x2_offset", "comm_quant_mode", "comm_quant_dtype", "group_size", "transpose_x1")
_PER_COLUMN, _PER_TOKEN, _DYNAMIC = 2, 3, 7


class _WithMatmul(Fused):
    method = "all_to_all"
    size_attr = "world_size"
    board_sizes = (2, 4, 8, 16)
    notes = ("Only the prototype, torchair's calls and torch_npu's shapes are published. MX scales are refused.",)

    def check_attrs(self) -> None:
        super().check_attrs()
        if list(self.all2all_axes) != (usual := list(self.proto.attr["all2all_axes"].default)):
            raise OperatorError(f"all2all_axes={list(self.all2all_axes)} is not valid; use {usual}")

    def result_dtypes(self, x1: TensorType, *others: Any) -> Sequence[DataType]:
        y = x1.dtype if self.y_dtype == d.UNDEFINED else dtype_attr("y_dtype", self.y_dtype)
        return [y, x1.dtype][: len(self.proto.outputs)]

    def sizes_of(self, x1: TensorType, x2: TensorType, *others: Any) -> tuple[int, ...]:
        """The rows and columns of x1, and those of x2 as the product sees it."""
        for name, x in (("x1", x1), ("x2", x2)):
            require_rank(name, x, 2)
        modes, (bias, x1_scale, x2_scale) = (self.x1_quant_mode, self.x2_quant_mode), others[:3]
        if modes not in ((0, 0), (self.x1_mode, _PER_COLUMN)):
            raise UnsupportedError(f"the CPU takes the quantisation modes 0 and 0, or {self.x1_mode} and {_PER_COLUMN}")
        if (x1_scale is not None, x2_scale is not None) != (modes[0] == _PER_TOKEN, modes[1] == _PER_COLUMN):
            raise OperatorError("x1_scale goes with x1_quant_mode=3, and x2_scale with x2_quant_mode=2")
        if not any(modes):
            require_float("x1", x1)
        elif self.y_dtype == d.UNDEFINED and x1.dtype not in d.FLOATS:
            raise OperatorError("a quantised x1 needs y_dtype")
        k, n = matrix_shape("x2", x2, self.transpose_x2)
        for name, factor, size in (("bias", bias, n), ("x1_scale", x1_scale, x1.shape[0]), ("x2_scale", x2_scale, n)):
            if factor is not None:
                require_shape(name, factor, (size,))
        return *x1.shape, k, n

    def share(self, what: str, size: int) -> int:
        if size > 0 and size % self.world_size:
            raise ShapeError(f"the {size} {what} don't divide among {self.world_size} ranks")
        return sizes.quotient(size, self.world_size)

    def product(self, parts: Expansion, x1: Value, x2: Value, bias: Any, x1_scale: Any, x2_scale: Any) -> Value:
        dtype = self.node.outputs[0].type.dtype
        if x2_scale is None:
            return cast(parts, parts.call("BatchMatMulV2", x1, x2, bias, adj_x2=self.transpose_x2), dtype)
        operands = x1, x2, x2_scale, None, bias, x1_scale
        y: Value = parts.call("QuantBatchMatmulV3", *operands, dtype=int(dtype), transpose_x2=self.transpose_x2)
        return y


class MatmulAlltoAll(_WithMatmul):
    """Cut the columns of x1 @ x2 + bias into one block per rank of `group`; y joins the ranks' blocks on axis 0.

    So [m, k] and [k, n] give [m * world_size, n / world_size]. With `x1_quant_mode` 3 and `x2_quant_mode` 2 the product
    is multiplied by `x1_scale` for each row and `x2_scale` for each column, before the bias.
    """

    proto = Proto(
        _INPUTS,
        [Output("y", d.FLOATS)],
        [GROUP, _WORLD_SIZE, Attr("all2all_axes", d.ListInt, [-1, -2]), _Y_DTYPE, *_MODES, *_LAST],
    )
    refuses = dict.fromkeys(_REFUSED, _UNPUBLISHED)
    x1_mode = _PER_TOKEN

    def infer(self, x1: TensorType, x2: TensorType, *others: Any) -> list[TensorType]:
        m, inner, k, n = self.sizes_of(x1, x2, *others)
        require_inner(f"x1 {x1}", f"x2 {x2}", inner, k)
        shape = sizes.times(m, self.world_size), self.share(f"columns of x2 {x2}", n)
        return [TensorType(self.result_dtypes(x1)[0], shape)]

    def payloads(self, *operands: Any) -> Sequence[TensorType]:
        return [self.node.outputs[0].type]

    def expand(self, parts: Expansion, *operands: Any) -> Value:
        product, ranks = self.product(parts, *operands[:5]), self.world_size
        rows, share = size_of(parts, product, 0), arithmetic(parts, "FloorDiv", size_of(parts, product, 1), ranks)
        blocks = parts.call("Transpose", reshaped(parts, product, rows, ranks, share), [1, 0, 2])
        received = self.collective(parts, "HcomAllToAll", blocks)
        return reshaped(parts, received, arithmetic(parts, "Mul", rows, ranks), share)


class AlltoAllMatmul(_WithMatmul):
    """Cut the rows of x1 into one block per rank of `group`; all2all_out joins the ranks' blocks on axis 1.

    y = all2all_out @ x2 + bias, so [m, k] and [k * world_size, n] give [m / world_size, n]. With `x1_quant_mode` 7 and
    `x2_quant_mode` 2, `DynamicQuant` first gives the rows `x1_quant_dtype`, and x2 has an `x2_scale` for each column.
    Without `alltoall_out_flag`, `all2all_out` is an empty vector.
    """

    proto = Proto(
        _INPUTS,
        [Output("y", d.FLOATS), Output("all2all_out", _FACTORS)],
        [
            GROUP,
            _WORLD_SIZE,
            Attr("all2all_axes", d.ListInt, [-2, -1]),
            _Y_DTYPE,
            *_MODES,
            Attr("x1_quant_dtype", d.Int, int(d.UNDEFINED)),
            *_LAST,
            Attr("alltoall_out_flag", d.Bool, True),
        ],
    )
    refuses = dict.fromkeys(_REFUSED, _UNPUBLISHED)
    x1_mode = _DYNAMIC

    def infer(self, x1: TensorType, x2: TensorType, *others: Any) -> list[TensorType]:
        m, inner, k, n = self.sizes_of(x1, x2, *others)
        rows, width = self.share(f"rows of x1 {x1}", m), sizes.times(inner, self.world_size)
        require_inner(f"the x1 {x1} of {self.world_size} ranks", f"x2 {x2}", width, k)
        shown = (rows, width) if self.alltoall_out_flag else (0,)
        return [TensorType(self.result_dtypes(x1)[0], (rows, n)), TensorType(x1.dtype, shown)]

    def expand(self, parts: Expansion, x1: Value, x2: Value, bias: Any, _: Any, x2_scale: Any, *others: Any) -> Any:
        ranks, width = self.world_size, size_of(parts, x1, 1)
        rows = arithmetic(parts, "FloorDiv", size_of(parts, x1, 0), ranks)
        received = self.collective(parts, "HcomAllToAll", reshaped(parts, x1, ranks, rows, width))
        joined = reshaped(
            parts, parts.call("Transpose", received, [1, 0, 2]), rows, arithmetic(parts, "Mul", width, ranks)
        )
        left, x1_scale = joined, None
        if self.x1_quant_mode:
            dtype = x2.type.dtype if self.x1_quant_dtype == d.UNDEFINED else self.x1_quant_dtype
            left, x1_scale = parts.call("DynamicQuant", joined, dst_type=int(dtype))
        y = self.product(parts, left, x2, bias, x1_scale, x2_scale)
        return y, joined if self.alltoall_out_flag else nothing(parts, x1.type.dtype)


_GROUPED_INPUTS = [
    Input("gmm_x", d.HALVES),
    Input("gmm_weight", d.HALVES),
    OptionalInput("send_counts_tensor", d.INDEX),
    OptionalInput("recv_counts_tensor", d.INDEX),
    OptionalInput("mm_x", d.HALVES),
    OptionalInput("mm_weight", d.HALVES),
]
_GROUPED_ATTRS = [
    GROUP,
    Attr("ep_world_size", d.Int),
    Attr("send_counts", d.ListInt),
    Attr("recv_counts", d.ListInt),
    Attr("trans_gmm_weight", d.Bool, False),
    Attr("trans_mm_weight", d.Bool, False),
]


class _WithExperts(Fused):
    method = "all_to_all_v"
    size_attr = "ep_world_size"
    board_sizes = (8, 16, 32, 64)
    refuses = dict.fromkeys(("send_counts_tensor", "recv_counts_tensor"), "no board takes it; pass the attribute")
    notes = ("It needs an A3, with 8, 16, 32 or 64 ranks, at most 32 experts on each and 256 in all.",)

    def check_attrs(self) -> None:
        super().check_attrs()
        counts = len(self.send_counts)
        if not counts or counts != len(self.recv_counts) or counts % self.ep_world_size:
            raise OperatorError("send_counts and recv_counts must each hold a number for each expert of each rank")
        if min(*self.send_counts, *self.recv_counts) < 0:
            raise OperatorError("send_counts and recv_counts must not be negative")

    def limits(self, x: TensorType, weight: TensorType, *others: Any) -> Iterator[str]:
        yield from super().limits()
        yield from above("the number of a rank's experts", weight.shape[0], 32)
        yield from above("the number of experts", len(self.send_counts), 256)
        yield from above("the longest axis of gmm_weight", max(weight.shape), LONGEST_AXIS)
        if any(other is not None and other.dtype is not x.dtype for other in (weight, *others[2:])):
            yield "a board multiplies equal dtypes"

    def result_dtypes(self, x: TensorType, *others: Any) -> Sequence[DataType]:
        return [x.dtype] * len(self.proto.outputs)

    def matrix(self, counts: Sequence[int]) -> Any:
        """`counts` with a row for each rank."""
        return np.array(counts, np.int64).reshape(self.ep_world_size, -1)

    def infer_products(self, x: TensorType, weight: TensorType, *others: Any) -> list[TensorType]:
        mm_x, mm_weight = others[2:]
        require_float("gmm_x", x)
        require_shape("gmm_x", x, (sum(self.send_counts), -1), "a row for each token of send_counts")
        experts = len(self.send_counts) // self.ep_world_size
        require_shape("gmm_weight", weight, (experts, -1, -1), "a matrix for each of this rank's experts")
        k, n = matrix_shape("gmm_weight", weight, self.trans_gmm_weight)[1:]
        require_inner(f"gmm_x {x}", f"gmm_weight {weight}", x.shape[1], k)
        shared: tuple[int, ...] = (0,)
        if (mm_x is None) != (mm_weight is None):
            raise OperatorError("mm_x and mm_weight go together; give both or neither")
        if mm_x is not None:
            require_rank("mm_x", mm_x, 2)
            require_rank("mm_weight", mm_weight, 2)
            inner, columns = matrix_shape("mm_weight", mm_weight, self.trans_mm_weight)
            require_inner(f"mm_x {mm_x}", f"mm_weight {mm_weight}", mm_x.shape[1], inner)
            shared = (mm_x.shape[0], columns)
        return [TensorType(x.dtype, (sum(self.recv_counts), n)), TensorType(x.dtype, shared)]

    def width(self, x: TensorType, weight: TensorType) -> int:
        """The length of a token that travels."""
        raise NotImplementedError

    def payloads(self, x: TensorType, weight: TensorType, *others: Any) -> Sequence[TensorType]:
        known = x.ranked and weight.ranked
        return [TensorType(x.dtype, (sum(self.send_counts), self.width(x, weight)) if known else UNKNOWN_RANK)]

    def options(self, x: TensorType, weight: TensorType, *others: Any) -> dict[str, Any]:
        width = self.width(x, weight) if x.ranked and weight.ranked else -1
        found = {}
        for side in ("send", "recv"):
            counts = (self.matrix(getattr(self, f"{side}_counts")).sum(1) * width).tolist()
            found[f"{side}_counts"] = counts if width >= 0 else None
            found[f"{side}_displacements"] = [0, *itertools.accumulate(counts)][:-1] if width >= 0 else None
        return found

    def exchange(self, parts: Expansion, x: Value) -> Value:
        width, vectors = size_of(parts, x, 1), []
        for counts in (self.send_counts, self.recv_counts):
            rows = self.matrix(counts).sum(1)
            vectors += [parts.call("Mul", numbers, vector(parts, width)) for numbers in (rows, rows.cumsum() - rows)]
        return reshaped(parts, self.collective(parts, "HcomAllToAllV", x, *vectors), sum(self.recv_counts), width)

    def experts(self, parts: Expansion, x: Value, weight: Value, counts: Sequence[int]) -> Value:
        attrs = {"split_item": 3, "group_type": 0, "group_list_type": 1, "transpose_weight": self.trans_gmm_weight}
        y: Value = parts.call("GroupedMatmul", [x], [weight], group_list=self.matrix(counts).sum(0), y_num=1, **attrs)[
            0
        ]
        return y

    def shared(self, parts: Expansion, x: Value, mm_x: Value | None, mm_weight: Value | None) -> Value:
        if mm_x is None:
            return nothing(parts, x.type.dtype)
        return cast(parts, parts.call("BatchMatMulV2", mm_x, mm_weight, adj_x2=self.trans_mm_weight), x.type.dtype)


class AlltoAllvGroupedMatMul(_WithExperts):
    """Send tokens to their experts' ranks, regroup them by expert as `permute_out`, and multiply: gmm_y.

    With e experts on each rank, send_counts[r * e + j] rows of `gmm_x`, in that order, go to expert j of rank r, and
    recv_counts[r * e + j] come from rank r for this rank's expert j. mm_y = mm_x @ mm_weight is the shared expert's. An
    output that is not asked for is an empty vector.
    """

    proto = Proto(
        _GROUPED_INPUTS,
        [Output(name, d.HALVES) for name in ("gmm_y", "mm_y", "permute_out")],
        [*_GROUPED_ATTRS, Attr("permute_out_flag", d.Bool, False)],
    )

    def infer(self, x: TensorType, *others: Any) -> list[TensorType]:
        y, shared = self.infer_products(x, *others)
        return [y, shared, TensorType(x.dtype, (y.shape[0], x.shape[1]) if self.permute_out_flag else (0,))]

    def width(self, x: TensorType, weight: TensorType) -> int:
        return x.shape[-1]

    def expand(self, parts: Expansion, x: Value, weight: Value, *others: Any) -> Any:
        tokens = parts.call("MoeReRouting", self.exchange(parts, x), self.matrix(self.recv_counts))[0]
        y, shared = self.experts(parts, tokens, weight, self.recv_counts), self.shared(parts, x, *others[2:])
        return y, shared, tokens if self.permute_out_flag else nothing(parts, x.type.dtype)


class GroupedMatMulAlltoAllv(_WithExperts):
    """Multiply each expert's rows, regroup them by rank, and send them back: the reverse of `AlltoAllvGroupedMatMul`.

    `gmm_x` is sorted by expert and then by rank. With e experts on each rank, send_counts[r * e + j] rows of expert j
    go to rank r, and recv_counts[r * e + j] rows of y come from expert j of rank r. mm_y is mm_x @ mm_weight, or empty.
    """

    proto = Proto(_GROUPED_INPUTS, [Output("y", d.HALVES), Output("mm_y", d.HALVES)], _GROUPED_ATTRS)

    def infer(self, *operands: Any) -> list[TensorType]:
        return self.infer_products(*operands)

    def width(self, x: TensorType, weight: TensorType) -> int:
        return weight.shape[-2 if self.trans_gmm_weight else -1]

    def expand(self, parts: Expansion, x: Value, weight: Value, *others: Any) -> Any:
        products = self.experts(parts, x, weight, self.send_counts)
        by_rank = parts.call("MoeReRouting", products, self.matrix(self.send_counts).T.copy())[0]
        return self.exchange(parts, by_rank), self.shared(parts, x, *others[2:])


_ANY = d.FLOATS | d.INTEGER | {d.BOOL}


class DistributeBarrier(Fused):
    """Wait until every rank of `group` has arrived, and pass `x_ref` on unchanged.

    `time_out` is a board's deadline; on the CPU the job's own deadline holds.
    """

    proto = Proto(
        [Input("x_ref", _ANY), OptionalInput("time_out", {d.INT32}), OptionalInput("elastic_info", {d.INT32})],
        [Output("x_ref", _ANY)],
        [GROUP, _WORLD_SIZE],
    )
    aliases = {}
    method = "all_reduce"
    size_attr = "world_size"
    any_rank = any_dtype = True
    refuses = {"elastic_info": "ranks can't leave a running job here"}
    notes = ("A board needs a group that no other operator uses.",)

    def infer(self, x: TensorType, *others: Any) -> list[TensorType]:
        return [x]

    def payloads(self, *operands: Any) -> Sequence[TensorType]:
        return [TensorType(d.INT32, (1,))]

    def expand(self, parts: Expansion, x: Value, *others: Any) -> Value:
        arrived = self.collective(parts, "HcomAllReduce", np.zeros(1, np.int32), reduction="sum", fusion=0)
        passed = parts.node("Identity", x)
        arrived.node.control_inputs, passed.control_inputs = [x.node], [arrived.node]
        return passed.outputs[0]
