"""A bad call is refused before anything is sent, so no other rank has to be there."""

import numpy as np
import pytest

from ge_builder.cluster import RankTable
from ge_builder.comm.joining import join
from ge_builder.error import ArgumentTypeError, CommError, DTypeError, InvalidValueError, OutOfRangeError, ShapeError

X = np.ones((3, 2), np.float32)


@pytest.fixture
def comm(monkeypatch):
    monkeypatch.setenv("GE_BUILDER_JOB_DIR", "job")
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "1")
    with join(RankTable.local([0, 1]), 0) as comm:
        yield comm


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda c: c.all_reduce(X, "mean"), InvalidValueError, "reduction is 'mean'"),
        (lambda c: c.all_reduce(X > 0), DTypeError, "bool can't be reduced"),
        (lambda c: c.all_reduce(X * 1j, "max"), DTypeError, "complex64 can't be reduced"),
        (lambda c: c.all_gather(["text"]), DTypeError, "can't carry"),
        (lambda c: c.all_gather(None), DTypeError, "can't carry object"),
        (lambda c: c.all_gather(X.astype(X.dtype.newbyteorder())), DTypeError, "byte order"),
        (lambda c: c.all_gather(X, out=X), ShapeError, r"out is float32\[3, 2\], but the result is float32\[6, 2\]"),
        (lambda c: c.all_reduce(X, out=X.astype(int)), DTypeError, "out is int64"),
        (lambda c: c.all_reduce(X, out=[]), ArgumentTypeError, "out takes a NumPy array"),
        (lambda c: c.all_reduce(X, out=np.broadcast_to(X, X.shape)), InvalidValueError, "read-only"),
        (lambda c: c.reduce_scatter(X), ShapeError, "can't be cut into 2 equal blocks"),
        (lambda c: c.all_to_all(X[:, 0]), ShapeError, "can't be cut into 2 equal blocks"),
        (lambda c: c.broadcast(X, 2), OutOfRangeError, "root is 2, but .* has ranks 0 to 1"),
        (lambda c: c.gather(X, 0.5), ArgumentTypeError, "root takes integers"),
        (lambda c: c.send(X, 0), InvalidValueError, "this rank itself"),
        (lambda c: c.receive([-1], "f4", 1), InvalidValueError, "negative"),
        (lambda c: c.all_gather_v(X, [2, 3]), ShapeError, r"counts\[0\] is 2, but rank 0 gives 3 rows"),
        (lambda c: c.all_gather_v(X, [3]), InvalidValueError, "1 entries, but the group has 2"),
        (lambda c: c.all_gather_v(X, None), ArgumentTypeError, "list of integers"),
        (lambda c: c.all_gather_v(X, [3, 1], [0, 2]), InvalidValueError, "overlap"),
        (lambda c: c.reduce_scatter_v(X, [2, 2]), OutOfRangeError, "rank 1 is rows 2 to 3"),
        (lambda c: c.all_to_all_v(X, [1, 6], None, [1, 1], None), OutOfRangeError, "elements 1 to 6"),
        (lambda c: c.all_to_all_vc(X, [[1, 1]]), ShapeError, r"not \[2, 2\]"),
        (lambda c: c.group("g", [0, 0]), InvalidValueError, "rank 0 twice"),
        (lambda c: c.group("g", [0, 2]), InvalidValueError, "the job has ranks 0 to 1"),
        (lambda c: c.group("g", [0]).group("g", [1]), InvalidValueError, "already"),
        (lambda c: c.group("g", [1]).barrier(), InvalidValueError, 'rank 0 is not in group "g"'),
        (lambda c: (c.close(), c.barrier()), CommError, "is closed"),
        (lambda c: join(RankTable.local([0, 1]), 1), CommError, "can't also be rank 1"),
    ],
)
def test_refused(comm, call, kind, words):
    with pytest.raises(kind, match=words):
        call(comm)
