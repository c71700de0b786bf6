import numpy as np
import pytest

from ge_builder.error import PortabilityWarning
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from tests.support.graphs import compute
from tests.support.operators import FLOATS, Fixed, case, rows, torch_oracle

MOVED = (*FLOATS, np.int8, np.int64, np.uint64, np.bool_, np.complex64)
NUMBERS = (*FLOATS, np.int8, np.int32, np.int64)
F32 = (np.float32,)
X = (2, 3, 4)


def indices(shape, high, low=0, dtype=np.int64):
    return lambda rng, _: rng.integers(low, high, shape).astype(dtype)


def take(x, index, axis=0):
    return np.take(x, index, int(axis))


def batched(axis):
    return lambda x, index, *_: np.stack([take(a, b, axis - 1) for a, b in zip(x, index, strict=True)])


def by_coordinates(x, index):
    found = [x[tuple(row)] for row in index.reshape(-1, index.shape[-1])]
    return np.reshape(found, index.shape[:-1] + x.shape[index.shape[-1] :])


test_gathers = rows(
    case(ge.Gather, [(5, 3), indices((2, 4), 5, dtype=np.int32)], take, over=MOVED),
    case(
        ge.Gather, [(5, 3), indices((9,), 5, -5)], take, over=F32, negative_index_support=True, validate_indices=False
    ),
    case(ge.Gather, [X, indices((2, 5), 3)], batched(1), batch_dims=1),
    case(ge.GatherV2, [X, indices((5, 2), 3), Fixed(1)], take, over=MOVED),
    case(ge.GatherV2, [X, Fixed(3), Fixed(-1)], take, over=F32),
    case(ge.GatherV2, [X, Fixed([[-2]]), Fixed(1)], take, over=F32, negative_index_support=True),
    case(ge.GatherV2, [X, indices((5,), 3), np.int32(1)], take, over=F32, static=False),
    case(ge.GatherV2, [X, indices((0,), 3), Fixed(1)], take, over=F32),
    case(ge.GatherV2, [X, indices((2, 5, 2), 4, -4), Fixed(2)], batched(2), batch_dims=1, negative_index_support=True),
    case(ge.GatherV2, [X, indices((2, 5), 3), Fixed(1)], batched(1), over=F32, batch_dims=-1),
    case(
        ge.GatherElements, [X, indices((2, 2, 7), 4)], torch_oracle(lambda x, i: x.gather(-1, i)), over=NUMBERS, dim=-1
    ),
    case(ge.GatherElements, [X, indices((5, 3, 4), 2, dtype=np.int32)], lambda x, i: np.take_along_axis(x, i, 0)),
    case(ge.GatherNd, [X, indices((5, 3, 2), 2, dtype=np.int32)], by_coordinates, over=MOVED),
    case(ge.GatherNd, [X, indices((3,), 2, -2)], by_coordinates, over=F32, negative_index_support=True),
    case(ge.GatherNd, [(3,), indices((2, 0), 1)], lambda x, _: np.stack([x, x]), over=F32),
)


def written(var, index, updates):
    for at in np.ndindex(index.shape[:-1]):
        var[tuple(index[at])] = updates[at] if updates.ndim else updates
    return var


def rows_written(var, index, updates):
    return written(var, index[..., None], updates)


def scattered(reduce):
    return torch_oracle(lambda x, i, u: x.scatter_reduce(1, i, u, reduce))


DISTINCT = np.array([[3, 0], [1, 2], [0, 3]])

test_scatters = rows(
    case(
        ge.ScatterElements,
        [(3, 4), DISTINCT, (3, 2)],
        torch_oracle(lambda x, i, u: x.scatter(1, i, u)),
        over=(*NUMBERS, np.complex64),
        axis=-1,
    ),
    case(
        ge.ScatterElements,
        [(4, 5), DISTINCT - 4, (3, 3)],
        torch_oracle(lambda x, i, u: x.scatter(0, i + 4, u)),
        over=F32,
    ),
    case(
        ge.ScatterElements,
        [(3, 4), indices((3, 6), 4), (3, 6)],
        scattered("sum"),
        over=NUMBERS,
        axis=1,
        reduction="add",
    ),
    case(
        ge.ScatterElements,
        [(3, 4), indices((3, 6), 4), (3, 6)],
        scattered("prod"),
        over=NUMBERS,
        axis=1,
        reduction="mul",
    ),
    case(ge.ScatterElements, [(3,), indices((0,), 3), (0,)], lambda x, *_: x, over=F32),
    case(ge.ScatterNdUpdate, [X, indices((5, 2), 2), (5, 4)], written, over=MOVED),
    case(ge.ScatterNdUpdate, [X, np.int32([1, 2, 3]), ()], written, over=F32),
    case(ge.ScatterUpdate, [(5, 3), indices((2, 4), 5), (2, 4, 3)], rows_written, over=(*NUMBERS, np.uint64)),
    case(ge.ScatterUpdate, [(5, 3), np.int32([4, 1]), ()], rows_written, over=F32),
    case(ge.ScatterUpdate, [(5, 3), indices((0,), 5), (0, 3)], rows_written, over=F32),
)


def test_scatters_write_into_a_variable(session):
    builder = GraphBuilder()
    table = builder.create_variable(0, "table", value=np.zeros((2, 2), np.float32))
    y = ge.ScatterNdUpdate(ge.ScatterUpdate(table, [1], [[1.0, 2.0]]), [[0, 1]], [3.0])
    session.add_graph(0, builder.build_and_reset([y]))
    session.run_graph(0, [])
    assert np.asarray(session.get_variable("table")).tolist() == [[0, 3], [1, 2]]


def test_updates_of_another_dtype_are_converted_with_a_warning():
    with pytest.warns(PortabilityWarning, match="updates is float32, and is written into float16"):
        (y,) = compute(lambda x: ge.ScatterUpdate(x, [1], [0.1]), np.zeros(2, np.float16))
    np.testing.assert_array_equal(y, np.float16([0, 0.1]), strict=True)
