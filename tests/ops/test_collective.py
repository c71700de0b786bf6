import inspect
import re

import numpy as np
import pytest

import ge_builder
from ge_builder.error import OperatorError, PortabilityWarning, UnsupportedError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.graph import DataType, DumpFormat
from tests.support.collectives import (
    REDUCIBLE,
    WORLD,
    after,
    all_reduce,
    assert_identical,
    cases,
    receive,
    send,
    simulated,
)
from tests.support.graphs import compute, graph_of, run

X = np.ones((4, 3), np.float32)


@pytest.mark.filterwarnings("ignore:.*(a board may give another result|the group.s size is)")
@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_results_and_inferred_types_are_numpys(size):
    for case in cases(size):
        graphs = [case.graph(rank) for rank in range(size)]
        assert ge_builder.check(graphs), case.name
        results = ge_builder.simulate(graphs, case.inputs)
        assert_identical([[y.numpy() for y in own] for own in results], case.expected, case.name)
        for graph, own in zip(graphs, results, strict=True):
            for value, y in zip(graph._graph.outputs, own, strict=True):
                assert value.type.dtype is y.data_type, case.name
                assert value.type.shape == y.numpy().shape or (value.type.shape[0] == -1 and "fed" in case.name)


@pytest.mark.filterwarnings("ignore:.*(a board may give another result|the group.s size is)")
def test_a_session_with_no_table_is_a_world_of_one():
    for case in cases(1):
        assert_identical([run(case.graph(0), *case.inputs[0])], case.expected, case.name)


def test_the_signature_of_all_reduce():
    expected = "(x: TensorHolder, *, reduction: str, group: str, fusion: int = 1, fusion_id: int = -1) -> TensorHolder"
    assert re.sub(r"'|(\w+\.)+", "", str(inspect.signature(ops.HcomAllReduce))) == expected


@pytest.mark.parametrize("dtype", REDUCIBLE)
def test_the_dtypes_of_the_boards_give_no_warning(dtype):
    assert compute(all_reduce, X.astype(dtype))[0].dtype == dtype


def test_a_result_is_no_view_of_its_input():
    assert not np.shares_memory(compute(all_reduce, X)[0], X)


def test_an_unknown_first_size_stays_unknown():
    x = GraphBuilder().create_input(0, data_type=DataType.DT_FLOAT, shape=[-1, 3])
    assert list(ops.HcomAllGather(x, rank_size=2, group=WORLD).shape) == [-1, 3]
    assert list(ops.HcomReduceScatter(x, reduction="sum", rank_size=2, group=WORLD).shape) == [-1, 3]


def test_named_sizes_carry_through_counts():
    builder = GraphBuilder()
    x, other = (builder.create_input(k, data_type=DataType.DT_FLOAT, shape=[n, 3]) for k, n in enumerate("ab"))
    own, theirs = (ops.Shape(y, dtype=DataType.DT_INT64)[:1] for y in (x, other))
    counts, starts = ops.ConcatV2([own, theirs], 0), ops.ConcatV2([own - own, own], 0)
    joined = ops.HcomAllGather(x, rank_size=4, group=WORLD)
    results = {
        "4*a,3": joined,
        "2*a,3": ops.HcomReduceScatter(joined, reduction="sum", rank_size=2, group=WORLD),
        "b+a,3": ops.HcomAllGatherV(x, own, counts, group=WORLD),
        "b,3": ops.HcomReduceScatterV(joined, theirs, counts, reduction="sum", group=WORLD),
        "b+a": ops.HcomAllToAllV(x, counts, starts, counts, starts, group=WORLD),
        "2*b": ops.HcomAllToAllVC(x, ops.Pack([counts, counts]), rank=1, group=WORLD),
    }
    assert [str(y._type).replace(" ", "") for y in results.values()] == [f"float32[{sizes}]" for sizes in results]


@pytest.mark.parametrize("is_fed", [False, True])
def test_empty_displacements_pack_the_rows(is_fed):
    def function(rank, x, none):
        starts = none if is_fed else np.int64([])
        joined = ops.HcomAllGatherV(x, [rank + 1], [1, 2], starts, group=WORLD)
        return [joined, ops.HcomReduceScatterV(joined, [2 - rank], [2, 1], starts, reduction="sum", group=WORLD)]

    results = simulated(function, [[np.float32(rows), np.int64([])] for rows in ([[1]], [[2], [3]])])
    assert [[y.ravel().tolist() for y in own] for own in results] == [[[1, 2, 3], [2, 4]], [[1, 2, 3], [6]]]


def reduce(x):
    return ops.HcomReduce(x, root_rank=0, reduction="sum", group=WORLD)


@pytest.mark.parametrize(
    ("function", "message", "count"),
    [
        (lambda x, _: reduce(x) + 1.0, "depends on y on a rank other than root_rank", 1),
        (lambda x, at: ops.HcomAllToAllV(x, [1, 1], [0, 1], [1, 1], at + 1, group=WORLD), "the gaps between", 2),
        (lambda x, at: ops.HcomAllGatherV(x, [4], [4, 4], at, group=WORLD), "GE ignores them", 2),
    ],
)
def test_what_a_board_leaves_open_warns_in_the_run_that_depends_on_it(function, message, count):
    with pytest.warns(PortabilityWarning, match=message) as seen:
        simulated(lambda rank, *xs: function(*xs), [[X, np.int64([4, 0])]] * 2)
    assert len(seen) == count


def test_a_reduction_that_its_root_broadcasts_gives_no_warning():
    results = simulated(lambda rank, x: ops.HcomBroadcast([reduce(x)], root_rank=0, group=WORLD), [[X]] * 2)
    np.testing.assert_array_equal(results[1][0], 2 * X)


def gather(x, **attrs):
    return ops.HcomAllGather(x, **{"rank_size": 2, "group": WORLD} | attrs)


def receive_of(x, shape):
    return ops.HcomReceive(x.get_owner_builder(), group=WORLD, sr_tag=0, src_rank=0, shape=shape, dtype=x.dtype)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: all_reduce(x, "mean"), "reduction='mean' is not valid"),
        (lambda x: all_reduce(x, group=""), "group must not be empty"),
        (lambda x: all_reduce(ops.Cast(x, dst_type=DataType.DT_BOOL)), "can't be reduced"),
        (lambda x: all_reduce(x, fusion=3), "fusion=3 is not valid"),
        (lambda x: all_reduce(x, fusion=1, fusion_id=0), "needs fusion_id=-1"),
        (lambda x: all_reduce(x, fusion=2), "needs a fusion_id from 0"),
        (lambda x: all_reduce(x, fusion=2, fusion_id=2**31), "needs a fusion_id from 0"),
        (lambda x: gather(x, fusion=1), "use one of 0, 2"),
        (lambda x: gather(x, rank_size=0), "rank_size=0"),
        (lambda x: ops.HcomReduceScatter(x, reduction="sum", group=WORLD, rank_size=3), "does not divide among 3"),
        (lambda x: ops.HcomBroadcast([x], 1, root_rank=-1, group=WORLD), "root_rank=-1 is negative"),
        (lambda x: ops.HcomBroadcast([x], 2, root_rank=0, group=WORLD), "must agree"),
        (lambda x: receive_of(x, [-1, 3]), "no unknown size"),
        (lambda x: ops.HcomAllGatherV(x, [5], [5, 1], group=WORLD), "asks for 5 rows"),
        (lambda x: ops.HcomAllGatherV(x, [2], [2, -1], group=WORLD), "must not be negative"),
        (lambda x: ops.HcomAllGatherV(x, [2], [2, 2], [0, 1], group=WORLD), "overlap"),
        (lambda x: ops.HcomAllGatherV(x, [2], [2, 2], [0], group=WORLD), "equally long"),
        (lambda x: ops.HcomReduceScatterV(x, [2], [2, 3], reduction="sum", group=WORLD), "span 5 rows"),
        (lambda x: ops.HcomAllToAllV(x, [6, 7], [0, 6], [1, 1], [0, 1], group=WORLD), "span 13 elements"),
        (lambda x: ops.HcomAllToAllVC(x, [[1, 2]], rank=0, group=WORLD), "must be square"),
        (lambda x: ops.HcomAllToAllVC(x, [[1]], rank=1, group=WORLD), "rank=1 has no row"),
        (lambda x: ops.HcomAllToAllVC(x, [[13]], rank=0, group=WORLD), "sends 13 elements"),
    ],
)
def test_a_wrong_call_raises_at_once(function, message):
    with pytest.raises(OperatorError, match=re.escape(message)):
        graph_of(function, X)


def test_fusion_is_not_validated_where_ge_does_not():
    assert (
        compute(lambda x: [all_reduce(x, "max", fusion=2), all_reduce(x, fusion=0, fusion_id=9)], X)[0].shape == X.shape
    )


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (all_reduce, X.astype(np.float64), "x is float64"),
        (lambda x: all_reduce(x, "prod"), X.astype(np.int16), 'no "prod" for int16'),
        (lambda x: all_reduce(x, group="g" * 128), X, "HCCL takes 127"),
        (lambda x: ops.HcomReduceScatterV(x, [4], [4], reduction="prod", group=WORLD), X, 'no "prod"'),
        (lambda x: receive_of(x, [0, 3]), X, "is empty"),
        (gather, np.float32(1), "scalar"),
        (lambda x: ops.HcomGather(x, root_rank=0, rank_size=2, group=WORLD), X, "has no kernel for it"),
        (lambda x: ops.HcomAllGatherV(x, [4], [4, 1], [1, 0], group=WORLD), X, "GE ignores them"),
        (lambda x: ops.HcomAllGatherV(x, [3], [3, 1], group=WORLD), X, "GE sends all"),
        (lambda x: ops.HcomReduceScatterV(x, [2], [2, 2], [2, 0], reduction="sum", group=WORLD), X, "GE ignores them"),
    ],
)
def test_what_a_board_may_refuse_warns(function, x, message):
    with pytest.warns(PortabilityWarning, match=message):
        graph_of(function, x)


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_scalars_gather_and_empty_tensors_travel():
    assert simulated(lambda rank, x: gather(x), [[np.float32(3)], [np.float32(4)]])[0][0].tolist() == [3, 4]
    results = simulated(lambda rank, x: receive(x, 0) if rank else after(x, send(x, 1)), [[X[:0]]] * 2)
    assert results[1][0].shape == (0, 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: gather(x, rank_size=4), 'rank_size=4, but group "hccl_world_group" has 2 ranks'),
        (lambda x: ops.HcomReduce(x, root_rank=2, reduction="sum", group=WORLD), "root_rank=2, but"),
        (lambda x: after(x, send(x, 0)), "dest_rank=0 is this rank itself"),
        (lambda x: ops.HcomAllToAll(x[:3], group=WORLD), "9 elements"),
        (lambda x: ops.HcomAllGatherV(x[:1], [1], [2, 1], group=WORLD), "send_count is 1, but recv_counts [2, 1]"),
        (lambda x: ops.HcomAllGatherV(x[:1], [1], [1, 1, 1], group=WORLD), "one entry per rank"),
        (lambda x: ops.HcomAllToAllVC(x, [[1, 1], [1, 1]], rank=1, group=WORLD), "rank=1, but this is rank 0"),
        (lambda x: all_reduce(x, group="hccl_world"), 'there is no group "hccl_world"'),
    ],
)
def test_a_call_that_does_not_fit_its_group_is_named_by_check_and_by_the_run(function, message):
    graphs = [graph_of(function, X)] * 2
    assert message in str(ge_builder.check(graphs, groups={}).errors[0])
    with pytest.raises(OperatorError, match=f"(?s)rank 0: .*{re.escape(message)}.*collective"):
        ge_builder.simulate(graphs, [[X]] * 2)


def test_a_send_that_reaches_no_output_runs_and_warns():
    def function(rank, x):
        if rank:
            return receive(x, 0)
        send(x + 1.0, 1)
        return x

    with pytest.warns(PortabilityWarning, match="HcomSend.* a board may prune it"):
        np.testing.assert_array_equal(simulated(function, [[X], [X]])[1][0], X + 1)


def test_remote_operators_build_and_dump_and_do_not_run():
    def function(address):
        local = ops.HcomRemoteRead(address, dtype=DataType.DT_FLOAT16)
        assert local.dtype is DataType.DT_FLOAT16
        ops.HcomRemoteWrite(address, local)
        return address

    graph = graph_of(function, np.zeros((1, 3), np.int64))
    assert "HcomRemoteWrite" in graph.dump_to_stream(DumpFormat.kOnnx)
    assert "does not know how HcomRemoteRead communicates" in str(ge_builder.check([graph] * 2))
    with pytest.raises(UnsupportedError, match=r"HcomRemoteRead.*only builds and dumps"):
        run(graph, np.zeros((1, 3), np.int64))
