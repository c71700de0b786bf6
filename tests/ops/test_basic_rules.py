"""What the basic operators' shape rules know, and how they refuse."""

import re

import numpy as np
import onnx
import pytest

from ge_builder.compiler.pipeline import compile_graph
from ge_builder.compiler.plan import Segment
from ge_builder.error import DTypeError, OperatorError, OutOfRangeError, ShapeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.ir import TensorType
from tests.support.graphs import graph_of, run
from tests.support.operators import BF16

FLOAT, INT32, INT64 = DataType.DT_FLOAT, DataType.DT_INT32, DataType.DT_INT64
X = np.ones((2, 3), np.float32)


def whole(x):
    return ge.Cast(x, dst_type=INT32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x - [1.0, 2.0], ShapeError, "x1 float32[2,3] and x2 float32[2] don't broadcast"),
        (lambda x: ge.Cast(x, dst_type=DataType.DT_UINT32) + 1, DTypeError, "uint32 and int64 have no common dtype"),
        (lambda x: whole(x) / 0, OperatorError, "holds a zero"),
        (lambda x: ge.Cast(x, dst_type=99), OperatorError, "dst_type=99 is not a data type"),
        (lambda x: ge.Exp(x, base=-2), OperatorError, "base=-2.0 must be positive"),
        (lambda x: -ge.Less(x, 1), DTypeError, "use LogicalNot"),
        (lambda x: ge.BiasAdd(x, [1.0]), ShapeError, "must have shape [3]"),
        (lambda x: ge.Select(np.ones(3, bool), x, x), ShapeError, "use SelectV2"),
        (lambda x: ge.ReduceSum(x, [2]), ShapeError, "axis 2 is out of range for 2 dimensions; use -2 to 1"),
        (lambda x: ge.ReduceMax(x, [1, -1]), ShapeError, "names an axis twice"),
        (lambda x: ge.ReduceSum(x, [1.0]), DTypeError, "must be an integer tensor"),
        (lambda x: ge.ReduceSum(ge.Less(x, 1), [1]), DTypeError, "convert it with Cast"),
        (lambda x: ge.ArgMaxV2(x[:0], 0), ShapeError, "no element along dimension 0"),
        (lambda x: ge.ArgMaxV2(x, 0, dtype=FLOAT), OperatorError, "use DataType.DT_INT32 or"),
        (lambda x: ge.TopKV2(x, 4), OutOfRangeError, "k is 4, but x float32[2,3] has 3"),
        (lambda x: ge.Reshape(x, [4, -1]), ShapeError, "don't fill shape [4, -1]"),
        (lambda x: ge.Reshape(x, [-1, -1]), ShapeError, "may hold one -1"),
        (lambda x: ge.Reshape(x, [6, 1, 0]), ShapeError, "has no size of x"),
        (lambda x: ge.Squeeze(x, axis=[0]), ShapeError, "only size 1"),
        (lambda x: ge.Unsqueeze(x, axes=[0, -4]), ShapeError, "names an axis twice"),
        (lambda x: ge.Transpose(x, [0]), ShapeError, "each of the 2 axes"),
        (lambda x: ge.BroadcastTo(x, [1, 3]), ShapeError, "does not broadcast to shape [1, 3]"),
        (lambda x: ge.Tile(x, [1, -1]), ShapeError, "multiples holds -1"),
        (lambda x: ge.Pad(x, [[1, 1]]), ShapeError, "must have shape [2, 2]"),
        (lambda x: ge.PadV3(x, [2, 0, 0, 0], mode="reflect"), ShapeError, "by at most 1"),
        (lambda x: ge.Slice(x, [1, 1], [2, 1]), OutOfRangeError, "offset 1 and size 2 does not lie inside axis 0"),
        (lambda x: x[-3], OutOfRangeError, "index -3 is out of range for axis 0"),
        (lambda x: x[0, 0, 0], OutOfRangeError, "3 indices for the 2 axes"),
        (lambda x: x[::0], OperatorError, "strides[0] is 0"),
        (lambda x: ge.ConcatV2([x, x[:1]], 1), ShapeError, "x[1] float32[1,3] must have the shape of x[0]"),
        (lambda x: ge.ConcatV2([x, x], 1, N=3), OperatorError, "x has 2 tensors but N=3"),
        (lambda x: ge.Split(1, x, num_split=2), ShapeError, "does not divide into 2 equal parts"),
        (lambda x: ge.SplitV(x, [1, 1], 1), ShapeError, "must add up to 3"),
        (lambda x: ge.Unpack(x, num=3), ShapeError, "num=3 must be 2"),
        (lambda x: ge.TransData(x, src_format="ND", dst_format="NZ"), OperatorError, "'NZ' is not a format"),
        (lambda x: ge.Range(0, ge.Shape(x)[0], 0), OperatorError, "delta is 0"),
        (lambda x: ge.Fill([2], x), ShapeError, "exactly one element"),
        (lambda x: ge.Tril(x[0]), ShapeError, "at least 2 dimensions"),
        (lambda x: ge.GatherV2(x, [0, 3], 1), OutOfRangeError, "indices holds 3, out of range for axis 1"),
        (lambda x: ge.Gather(x, [-1]), OutOfRangeError, "valid are 0 to 1"),
        (lambda x: ge.GatherElements(x, [0]), ShapeError, "as many dimensions"),
        (lambda x: ge.GatherNd(x, [[0, 0, 0]]), ShapeError, "3 coordinates for the 2 axes"),
        (lambda x: ge.ScatterUpdate(x, [0], x), ShapeError, "must have shape [1, 3]"),
    ],
)
def test_a_mistake_raises_at_the_call(call, error, words):
    with pytest.raises(error, match=re.escape(words)):
        graph_of(call, X)


@pytest.mark.parametrize(
    ("call", "fed", "words"),
    [
        (lambda x, i: whole(x) / i, [1, 0, 1], "holds a zero"),
        (lambda x, i: ge.FloorMod(whole(x), i), 0, "holds a zero"),
        (lambda x, i: ge.GatherV2(x, i, 0), [-1], "holds -1, out of range"),
        (lambda x, i: ge.GatherV2(x, i, 0), [2], "holds 2, out of range"),
        (lambda x, i: ge.GatherElements(x, i), [[-1]], "holds -1, out of range"),
        (lambda x, i: ge.GatherNd(x, i), [0, -1], "out of range for axis 1"),
        (lambda x, i: ge.ScatterElements(x, i, x), [[2]], "holds 2, out of range"),
        (lambda x, i: ge.ScatterNdUpdate(x, i, 1.0), [0, 3], "holds 3, out of range"),
        (lambda x, i: ge.Reshape(x, i), [4, 2], "don't fill"),
        (lambda x, i: ge.Slice(x, i, [1, 2]), [0, 2], "does not lie inside"),
        (lambda x, i: ge.StridedSlice(x, i, i, [1], shrink_axis_mask=1), [2], "index 2 is out of range"),
        (lambda x, i: ge.BroadcastTo(x, i), [1, 3], "does not broadcast"),
        (lambda x, i: ge.SplitV(x, i, 1), [-1, -1], "may hold one -1"),
        (lambda x, i: ge.TopKV2(x, i), 4, "k is 4"),
        (lambda x, i: ge.ReduceSum(x, i), [2], "axis 2 is out of range"),
        (lambda x, i: ge.Fill(i, 1.0), [-1], "must not be negative"),
        (lambda x, i: ge.Fill(i, 1.0), [2**29, 2**29], "not enough memory to compute float32[536870912,"),
        (lambda x, i: ge.Range(0, 5, i), 0, "delta is 0"),
    ],
)
def test_a_bad_value_at_run_time_names_the_line(call, fed, words):
    graph = graph_of(call, X, np.int32(fed))
    with pytest.raises(OperatorError, match=re.escape(words)) as caught:
        run(graph, X, np.array(fed, np.int32))
    assert f"test_basic_rules.py:{call.__code__.co_firstlineno}" in str(caught.value).splitlines()[-1]


@pytest.mark.parametrize(
    ("call", "shape", "in_numpy"),
    [
        (lambda x: ge.Fill(ge.Shape(x), 1.0), (-1, 4, 6), np.ones_like),
        (lambda x: ge.Fill(ge.Cast(ge.Shape(x), dst_type=INT64)[::-1], 1.0), (6, 4, -1), lambda x: np.ones_like(x.T)),
        (
            lambda x: ge.Reshape(x, ge.ConcatV2([ge.Shape(x)[:2], [2, 3]], 0)),
            (-1, 4, 2, 3),
            lambda x: x.reshape(-1, 4, 2, 3),
        ),
        (lambda x: ge.Reshape(x, ge.Pack([ge.Shape(x)[0], ge.Shape(x)[1] * 6])), (-1, 24), lambda x: x.reshape(-1, 24)),
        (lambda x: ge.Reshape(x, ge.GatherV2(ge.Shape(x), [0, 2, 1], 0)), (-1, 6, 4), lambda x: x.reshape(-1, 6, 4)),
        (lambda x: ge.Reshape(x, [0, -1]), (-1, 24), lambda x: x.reshape(-1, 24)),
        (lambda x: ge.BroadcastTo(x[:, :1], ge.Shape(x)), (-1, 4, 6), lambda x: x[:, :1] + 0 * x),
        (lambda x: ge.Range(0, ge.Unpack(ge.Shape(x))[2], 2), (3,), lambda x: np.arange(0, 6, 2)),
        (lambda x: ge.SplitV(x, [1, -1], 2)[1], (-1, 4, 5), lambda x: x[..., 1:]),
    ],
)
def test_rules_see_through_shapes_with_open_sizes(rng, call, shape, in_numpy):
    builder, x = GraphBuilder(), rng.standard_normal((5, 4, 6), np.float32)
    y = call(builder.create_input(0, data_type=FLOAT, shape=[-1, 4, 6]))
    assert y.shape == shape
    np.testing.assert_array_equal(run(builder.build_and_reset([y]), x)[0], in_numpy(x))


@pytest.mark.parametrize(
    ("call", "dtype", "shape"),
    [
        (lambda x: ge.Reshape(x, [-1, 8]), None, (-1, 8)),
        (lambda x: ge.Cast(x, dst_type=FLOAT), FLOAT, None),
        (ge.Shape, INT32, (-1,)),
        (lambda x: x + 1.0, None, None),
        (lambda x: ge.Less(x, x), DataType.DT_BOOL, None),
        (lambda x: ge.Transpose(x, [1, 0]), None, (-1, -1)),
        (lambda x: ge.BroadcastTo(x, [2, 3]), None, (2, 3)),
        (lambda x: ge.Fill([2], x), None, (2,)),
        (lambda x: ge.Slice(x, [0, 0], [2, -1]), None, (2, -1)),
    ],
)
def test_an_undeclared_input_still_gives_what_can_be_known(call, dtype, shape):
    y = call(GraphBuilder().create_input(0))
    assert (y.dtype, y.shape) == (dtype, shape)


def test_the_number_of_parts_is_derived_where_the_operands_show_it():
    x = GraphBuilder().create_input(0, data_type=FLOAT, shape=[-1, 3])
    assert (len(ge.SplitV(x, [1, 2], 1)), len(ge.Unpack(x, axis=1))) == (2, 3)
    with pytest.raises(TypeError, match="say how many outputs"):
        ge.Unpack(x)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_a_half_precision_table_is_moved_without_being_widened(dtype):
    table = np.ones((100, 8), dtype)
    graph = graph_of(
        lambda x: ge.GatherV2(ge.ConcatV2([ge.Transpose(ge.Reshape(x[1:], [8, -1]), [1, 0]), x], 0), [5], 0), table
    )
    (step,) = compile_graph(graph._graph, [TensorType.of(table).bare()], {}).steps
    assert isinstance(step, Segment)
    assert "Cast" not in {node.op_type for node in onnx.load_from_string(step.model).graph.node}
