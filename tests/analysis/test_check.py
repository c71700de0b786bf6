import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ge_builder
from ge_builder import check
from ge_builder.error import CollectiveMismatch, CommError, Deadlock, InvalidValueError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ops
from ge_builder.graph import DataType
from tests.support.collectives import WORLD, after, all_reduce, branch, loop, receive, send
from tests.support.graphs import graph_of, input_like

X, YES, THREE = np.ones((8, 64), np.float32), np.bool_(True), np.int32(3)


def ranks(size, function, *arrays):
    return [graph_of(lambda *xs, rank=rank: function(rank, *xs), *arrays or [X]) for rank in range(size)]


def kinds(report):
    return [finding.kind for finding in report.findings]


def gather(x, size=2, group=WORLD):
    return ops.HcomAllGather(x, rank_size=size, group=group)


def test_agreeing_ranks_give_no_finding():
    report = check(ranks(4, lambda rank, x: gather(all_reduce(x), 4)))
    assert report
    assert str(report) == "4 ranks, 2 calls matched: no errors"
    report.raise_for_errors()


def test_the_odd_rank_is_singled_out_at_the_first_difference():
    def function(rank, x):
        x = all_reduce(all_reduce(x))
        return all_reduce(all_reduce(x[:6] if rank == 5 else x))

    report = check(ranks(8, function))
    assert not report
    assert re.sub(r"\S+\.py:\d+", "HERE", report.errors[0].message).splitlines() == [
        'collective 3 of group "hccl_world_group" differs between ranks',
        "  ranks 0-4, 6, 7   HcomAllReduce  sum  float32[8,64]   HERE",
        "  rank 5            HcomAllReduce  sum  float32[6,64]   HERE",
    ]
    assert len(report.errors) == 1
    with pytest.raises(CollectiveMismatch, match="rank 5"):
        report.raise_for_errors()


@pytest.mark.parametrize(
    ("usual", "odd", "shown"),
    [
        (all_reduce, lambda x: gather(x, 3), "HcomAllGather"),
        (all_reduce, lambda x: all_reduce(x, group="tp"), 'in group "tp"'),
        (all_reduce, lambda x: all_reduce(ops.Reshape(x, [64, 8])), "[64,8]"),
        (all_reduce, lambda x: all_reduce(ops.Cast(x, dst_type=DataType.DT_FLOAT16)), "float16"),
        (all_reduce, lambda x: all_reduce(x, "max"), "max"),
        (all_reduce, lambda x: all_reduce(x, fusion=0), "fusion=0"),
        (all_reduce, ops.Identity, "(no call)"),
        (*(lambda x, n=n: all_reduce(x, fusion=2, fusion_id=n) for n in (1, 2)), "fusion_id=2"),
        (*(lambda x, n=n: ops.HcomBroadcast([x], root_rank=n, group=WORLD) for n in (0, 1)), "root 1"),
        (*(lambda x, n=n: ops.HcomAllGatherV(x[:n], [n], [1, n, 1], group=WORLD) for n in (1, 2)), "[1,2,1]"),
    ],
)
def test_each_kind_of_difference(usual, odd, shown):
    (error,) = check(ranks(3, lambda rank, x: (odd if rank == 1 else usual)(x))).errors
    _, majority, minority = error.message.splitlines()
    assert majority.startswith("  ranks 0, 2")
    assert minority.startswith("  rank 1") and shown in minority


def test_a_misfit_is_reported_once_for_all_ranks_and_later_calls_are_still_checked():
    report = check(ranks(4, lambda rank, x: [gather(x, 2), all_reduce(x, "max" if rank else "sum")]))
    assert kinds(report) == ["misfit", "mismatch"]
    assert re.match(r"ranks 0-3: HcomAllGather at test_check.py:\d+: rank_size=2, but", report.errors[0].message)


@pytest.mark.parametrize(
    ("second", "kind", "message"),
    [
        (lambda x: x, "unmatched", "a send of rank 0 .* has no receive with tag 0 on rank 1"),
        (lambda x: receive(x, 0, tag=1), "unmatched", "(?s)has no receive with tag 0.*from 0 tag 1"),
        (lambda x: receive(ops.Reshape(x, [-1]), 0), "mismatch", r"(?s)a send and its receive.*\[512\]"),
        (lambda x: [receive(x, 0), receive(x, 0)], "unmatched", "a receive of rank 1 .* has no send"),
    ],
)
def test_sends_and_receives(second, kind, message):
    error = check(ranks(2, lambda rank, x: second(x) if rank else after(x, send(x, 1)))).errors[0]
    assert error.kind == kind and re.search(message, error.message)


def test_two_ranks_that_both_receive_first():
    report = check(ranks(2, lambda rank, x: after(receive(x, 1 - rank), send(x, 1 - rank))))
    assert kinds(report) == ["deadlock"]
    with pytest.raises(Deadlock, match=r"(?s)rank 0 waits for rank 1.*rank 1 waits for rank 0"):
        report.raise_for_errors()


@pytest.mark.filterwarnings("ignore:.*HCCL sorts it")
def test_a_cycle_across_groups():
    groups = {"a": [0, 1], "b": [1, 2], "c": [2, 0]}
    orders = ["ac", "ba", "cb"]
    report = check(ranks(3, lambda rank, x: [all_reduce(x, group=name) for name in orders[rank]]), groups=groups)
    assert kinds(report) == ["deadlock"]
    assert re.search(r'rank 2 waits for rank 0 .* in group "c"', str(report))


def test_every_group_is_checked_and_its_members_may_be_inferred():
    graphs = ranks(4, lambda rank, x: all_reduce(x, "max" if rank % 2 else "sum", group=f"tp{rank // 2}"))
    assert [error.group for error in check(graphs).errors] == ["tp0", "tp1"]
    assert 'group "tp1" were not given, so they are taken to be its users, ranks 2, 3' in str(check(graphs))
    assert 'rank 3 is not in group "tp1"' in str(check(graphs, groups={"tp0": [0, 1], "tp1": [2]}))


def test_transfers_in_a_group_whose_members_are_unknown_are_not_called_wrong():
    graphs = ranks(2, lambda rank, x: receive(x, 2, group="pp") if rank else after(x, send(x, 3, group="pp")))
    assert kinds(check(graphs)) == ["not_compared"]


def test_matching_calls_from_different_lines_warn():
    def function(rank, x):
        if rank == 2:
            return ops.HcomAllReduce(x, reduction="sum", group=WORLD)
        return ops.HcomAllReduce(x, reduction="sum", group=WORLD)

    report = check(ranks(3, function))
    assert report and kinds(report) == ["source"]
    assert len(set(re.findall(r"test_check.py:\d+", report.warnings[0].message))) == 2


def test_unknown_sizes_are_named_and_the_known_ones_compared():
    def graph(**declared):
        builder = GraphBuilder()
        return builder.build_and_reset([all_reduce(input_like(builder, 0, X, **declared))])

    report = check([graph(shape=[-1, 64]), graph(), graph(shape=None, data_type=None)])
    assert report and kinds(report) == ["not_compared"] * 2
    assert "rank 2: HcomAllReduce" in str(report) and "an unknown dtype and an unknown shape" in str(report)
    assert "sizes that vary" in str(report)
    assert not check([graph(shape=[-1, 64]), graph(shape=[-1, 32])])


def maximum(x):
    return all_reduce(x, "max")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda r, x, c, n: branch(c, x, all_reduce, maximum), ["not_compared"]),
        (lambda r, x, c, n: branch(c, x, all_reduce, all_reduce) if r else all_reduce(x), []),
        (lambda r, x, c, n: branch(c, x, all_reduce, ops.Identity) if r else all_reduce(x), ["not_compared"]),
        (lambda r, x, c, n: branch(c, x, all_reduce, ops.Identity) if r else x, ["not_compared"]),
        (lambda r, x, c, n: branch(c, x, maximum if r else all_reduce, ops.Identity), ["mismatch"]),
        (lambda r, x, c, n: branch(x.get_owner_builder().create_scalar_int32(r), x, all_reduce, maximum), ["mismatch"]),
        (lambda r, x, c, n: branch(c, x, lambda x: after(x, send(x, 1)), lambda x: receive(x, 0)), ["not_compared"]),
        (lambda r, x, c, n: loop(n, x, all_reduce), ["not_compared"]),
        (lambda r, x, c, n: loop(n, x, maximum if r else all_reduce), ["mismatch"]),
        (lambda r, x, c, n: loop(n, x, all_reduce) if r else all_reduce(all_reduce(x)), ["not_compared"]),
        (lambda r, x, c, n: loop(n, x, lambda x: after(receive(x, 1 - r), send(x, 1 - r))), ["deadlock"]),
        (lambda r, x, c, n: all_reduce(loop(n, x, all_reduce), "max" if r else "sum"), ["not_compared", "mismatch"]),
    ],
)
def test_control_flow(function, expected):
    assert list(dict.fromkeys(kinds(check(ranks(2, function, X, YES, THREE))))) == expected


def test_an_edited_graph_is_inferred_again():
    graphs = ranks(2, lambda rank, x: all_reduce(gather(x)))
    graphs[1].find_node_by_name("HcomAllReduce_1").set_attr("reduction", "mean")
    assert "rank 1: HcomAllReduce: reduction='mean' is not valid" in str(check(graphs).errors[0])


def test_nothing_is_computed_or_loaded():
    builder = GraphBuilder()
    huge = builder.create_variable(0, "w", shape=[1 << 20, 1 << 20], data_type=DataType.DT_FLOAT, value=pytest.fail)
    assert check([builder.build_and_reset([all_reduce(huge)])] * 1024).matched == 1


def test_bad_arguments():
    with pytest.raises(InvalidValueError, match="one graph per rank"):
        check([])
    with pytest.raises(TypeError, match="graphs"):
        check(ranks(1, lambda rank, x: x)[0])


GROUPS = {"a": (0, 1), "b": (2, 1), WORLD: (0, 1, 2)}
EVENTS = st.lists(
    st.tuples(st.sampled_from([*GROUPS, "send"]), st.integers(0, 2), st.integers(1, 2)), min_size=1, max_size=6
)
FAULTS = st.lists(st.tuples(st.sampled_from(["drop", "swap"]), st.integers(0, 2), st.integers(0, 5)), max_size=2)


@pytest.mark.filterwarnings("ignore:.*HCCL sorts it")
@given(EVENTS, FAULTS)
def test_check_passes_exactly_the_jobs_that_run(events, faults):
    programs = [[], [], []]
    for group, rank, n in events:
        if group == "send":
            programs[rank].append(lambda x, peer=(rank + n) % 3: after(x, send(x, peer)))
            programs[(rank + n) % 3].append(lambda x, peer=rank: receive(x, peer))
        for member in GROUPS.get(group, ()):
            programs[member].append(lambda x, group=group, n=n: all_reduce(x[:n], group=group))
    for fault, rank, position in faults:
        own = programs[rank]
        own[position : position + 2] = own[position : position + 2][:: -1 if fault == "swap" else 2]
    graphs = ranks(3, lambda rank, x: [x, *(call(x) for call in programs[rank])])
    try:
        ge_builder.simulate(graphs, [[X]] * 3, groups=GROUPS)
    except CommError:
        assert faults and not check(graphs, groups=GROUPS)
    else:
        assert check(graphs, groups=GROUPS)


def test_a_count_that_differs_far_down_a_matrix_is_named():
    def function(rank, x):
        matrix = np.ones((9, 9), np.int64)
        matrix[8, 7] += rank == 3
        return ops.HcomAllToAllVC(x, matrix, rank=rank, group=WORLD)

    assert "count_matrix[8][7] is 1 on rank 8 and 2 on rank 3" in check(ranks(9, function)).errors[0].message
