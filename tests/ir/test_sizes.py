"""Symbolic sizes: their arithmetic, and what builders, files and `check` do with them."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ge_builder
from ge_builder.error import InvalidValueError, ShapeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.ir import polynomial
from ge_builder.ir.polynomial import Kind, Polynomial, Symbol
from ge_builder.ir.sizes import number_of
from tests.support.graphs import run

FLOAT = DataType.DT_FLOAT
BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (polynomial.least, min),
    (polynomial.greatest, max),
]
EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-3, 9),
    lambda inner: (
        st.tuples(st.sampled_from(BINARY), inner, inner)
        | st.tuples(st.sampled_from([(operator.floordiv,) * 2, (operator.mod,) * 2]), inner, st.integers(1, 5))
    ),
    max_leaves=7,
)


def computed(expression, names, side):
    if isinstance(expression, tuple):
        functions, *operands = expression
        return functions[side](*(computed(x, names, side) for x in operands))
    return names.get(expression, expression)


@given(EXPRESSIONS, st.integers(1, 20), st.integers(1, 20))
def test_polynomials_compute_what_integers_do(expression, a, b):
    symbolic = computed(expression, {name: Polynomial.of(Symbol(name, Kind.NAMED)) for name in "ab"}, 0)
    expected = computed(expression, {"a": a, "b": b}, 1)
    assert polynomial.substituted(symbolic, lambda symbol: {"a": a, "b": b}[symbol.name]) == expected
    low, high = polynomial.bounds(symbolic)
    assert low <= expected <= high


def sizes_of(x):
    return [str(number_of(size)) for size in x._type.shape]


def test_sizes_survive_reshapes_and_shape_tensors():
    x = GraphBuilder().create_input(0, data_type=FLOAT, shape=["batch", "tokens", 64])
    flat = ge.Reshape(x, [-1, 64])
    assert sizes_of(flat) == ["batch*tokens", "64"]
    assert sizes_of(ge.Reshape(flat, ge.Shape(x))) == ["batch", "tokens", "64"]
    tokens = ge.Shape(x, dtype=DataType.DT_INT64)[1:2]
    assert sizes_of(ge.Reshape(x, ge.ConcatV2([[-1], tokens * 2, [32]], 0))) == ["batch", "2*tokens", "32"]
    assert sizes_of(ge.ConcatV2([x, x[:, 1:]], 1)) == ["batch", "2*tokens-1", "64"]
    assert x.shape == [-1, -1, 64] and {type(size) for size in x.shape} == {int}


def test_errors_show_a_name_and_not_an_unnamed_size():
    builder = GraphBuilder()
    x = builder.create_input(0, data_type=FLOAT, shape=["tokens", 64])
    with pytest.raises(ShapeError, match=r"float32\[tokens,64\].*float32\[-1,3\]"):
        x + builder.create_input(1, data_type=FLOAT, shape=[-1, 3])
    with pytest.raises(InvalidValueError, match="a name such as"):
        builder.create_input(2, shape=["8", 3])


def doubling(shape, twice):
    builder = GraphBuilder()
    x = builder.create_input(0, data_type=FLOAT, shape=shape)
    y = ge.HcomAllReduce(ge.Concat(0, [x, x]) if twice else x, reduction="sum", group="hccl_world_group")
    return builder.build_and_reset([y])


@pytest.mark.parametrize(("size", "name"), [("tokens", "tokens"), (-1, "input_0.shape[0]")])
def test_check_compares_sizes_that_vary(size, name):
    assert ge_builder.check([doubling([size, 4], True) for _ in range(2)]).findings == ()
    report = ge_builder.check([doubling([size, 4], twice) for twice in (False, True)])
    (warning,) = report.warnings
    assert report.ok and f"float32[{name},4]" in warning.message and f"float32[2*{name},4]" in warning.message


def test_files_keep_the_name_and_say_minus_one():
    for rank in range(2):
        doubling(["tokens", 4], rank).save_to_air(f"rank{rank}.air")
    graphs = [ge_builder.load(f"rank{rank}.air") for rank in range(2)]
    assert graphs[0].get_all_nodes()[0].get_output_desc(0).shape == [-1, 4]
    assert "float32[2*tokens,4]" in str(ge_builder.check(graphs))


def test_sizes_of_one_name_must_be_fed_equal():
    builder = GraphBuilder()
    x, y = (builder.create_input(k, data_type=FLOAT, shape=["tokens"]) for k in range(2))
    graph = builder.build_and_reset([x + y])
    assert run(graph, np.ones(3, np.float32), np.ones(3, np.float32))[0].tolist() == [2, 2, 2]
    with pytest.raises(ShapeError, match='"tokens" was fed as 3 on axis 0 of input input_0'):
        run(graph, np.ones(3, np.float32), np.ones(1, np.float32))


def test_a_loop_that_grows_a_size_forgets_it():
    def subgraph(name, function):
        builder = GraphBuilder(name)
        return builder.build_and_reset([function(builder.create_input(0))])

    builder = GraphBuilder()
    x = builder.create_input(0, data_type=FLOAT, shape=["tokens", "width"])
    cond = subgraph("cond", lambda x: ge.Less(ge.Shape(x)[0], 9))
    (y,) = ge.While([x], 1, cond, subgraph("body", lambda x: ge.Concat(0, [x, x])))
    assert str(y._type) == "float32[-1,width]"
