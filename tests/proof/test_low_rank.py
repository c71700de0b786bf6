"""Made-up weights of low rank must be the same numbers however they are cut, or a run would show a false difference."""

import numpy as np
import pytest

from ge_builder.analysis.low_rank import LowRank, with_low_rank
from ge_builder.analysis.proof.made_up import low_rank, made_up_region
from ge_builder.analysis.unrounded import Unrounded
from ge_builder.ir import DataType, Graph
from ge_builder.ir.origin import Origin, WeightSource
from ge_builder.ops.editing.editor import Editor
from ge_builder.ops.registry import op_for

SHAPE = (6, 256, 200)
SOURCE = WeightSource.new(SHAPE, DataType.DT_FLOAT, "stack")
WHOLE = Origin.of(SOURCE)
PART = (slice(1, 4), slice(16, 80), slice(100, 200))


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (WHOLE.take(PART), lambda x: x[PART]),
        (WHOLE.take(PART).transpose([0, 2, 1]), lambda x: x[PART].transpose(0, 2, 1)),
        (WHOLE.take((slice(2, 3), *PART[1:])).reshape([64, 100]), lambda x: x[2, 16:80, 100:]),
        (WHOLE.take(PART).reshape([192, 100]), lambda x: x[PART].reshape(192, 100)),
        (
            Origin.join([WHOLE.take(PART), WHOLE.take((*PART[:2], slice(0, 7)))], 2),
            lambda x: np.dstack([x[PART], x[1:4, 16:80, :7]]),
        ),
    ],
)
def test_a_part_has_the_numbers_of_the_whole(origin, expected):
    whole = made_up_region(SOURCE, tuple(slice(0, size) for size in SHAPE))
    np.testing.assert_allclose(low_rank(origin).dense(), expected(whole), atol=1e-12)


def test_a_grouped_product_with_a_bias_needs_no_dense_weight():
    rng = np.random.default_rng(0)
    sides = tuple(rng.standard_normal((size, 4)) for size in (3, 7, 5))
    x, bias, ends = rng.standard_normal((6, 5)), rng.standard_normal((3, 7)), np.array([1, 4, 6])
    weight, editor = np.einsum("ec,nc,kc->enk", *sides), Editor(graph := Graph("g"))
    lists = [[array.astype(np.float32)] for array in (x, weight, bias)]
    node = editor.node(
        "GroupedMatmul", *lists, group_list=ends, y_num=1, group_type=0, split_item=3, transpose_weight=True
    )
    op, walker = op_for(node), Unrounded(0, graph, {}, None)
    y = with_low_rank(op, [x, LowRank(sides), bias, ends, None], lambda arrays: walker.compute(op, arrays, node))
    expert = [0, 1, 1, 1, 2, 2]
    np.testing.assert_allclose(y, np.einsum("mk,mnk->mn", x, weight[expert]) + bias[expert])
