"""Communication by HCCL's formulas, written out here, and the waits between ranks."""

import json

import numpy as np
import pytest

from benchmarks._decoders import SMALL, decoder
from ge_builder import Groups, check, estimate, partition
from ge_builder.cluster import Rank, RankTable
from ge_builder.error import Deadlock, InvalidValueError
from ge_builder.es import all as ge
from tests.support.collectives import WORLD, after, all_reduce, receive, send
from tests.support.paper_graphs import variable, weightless

N = 1 << 28
"""The bytes of the tensor."""
HCCS, ROCE, NEAR, FAR = 28e9, 25e9, 0.5e-6, 1.5e-6
PRODUCT = 2 * 8192**3 / 294.9e12
SQUARE = [8192, 8192]


def test_a_mesh_in_one_server():
    for ranks in (2, 8):
        found = estimate([weightless(all_reduce, [N // 2])] * ranks)
        assert found.seconds == pytest.approx(2 * NEAR + 2 * N / ranks / HCCS)
        assert found.ranks[-1].sent_bytes == {"HCCS": 2 * N * (ranks - 1) // ranks, "RoCE": 0}
        assert found.ranks[0].hccl_bytes == 400 << 20
    alone = estimate(weightless(all_reduce, [N // 2]))
    assert (alone.seconds, alone.ranks[0].hccl_bytes) == (0, 0)


def test_across_servers():
    graph = weightless(all_reduce, [N // 2])
    assert estimate([graph] * 6, servers=6).seconds == pytest.approx(2 * 3 * FAR + 2 * 5 / 6 * N / ROCE)
    found = estimate([graph] * 32)
    inner, outer = NEAR + N / 32 / HCCS, FAR + N / 32 / ROCE
    assert found.seconds == pytest.approx(2 * (3 * max(inner, outer) + inner))
    assert found.ranks[9].sent_bytes == {"HCCS": 2 * N * 7 // 8, "RoCE": 2 * N // 8 * 3 // 4}
    small = estimate([weightless(all_reduce, [8])] * 512)
    assert small.seconds == pytest.approx(2 * NEAR + 2 * 6 * FAR, rel=0.01)


def test_a_rank_table_places_the_ranks():
    graph = weightless(all_reduce, [N // 2])

    def links(*ranks):
        return {
            name
            for name, size in estimate([graph] * 2, "910_9382", rank_table=RankTable(ranks)).ranks[0].sent_bytes.items()
            if size
        }

    assert links(Rank(0, "a", 0), Rank(1, "a", 1)) == {"SIO"}
    assert links(Rank(0, "a", 1), Rank(1, "a", 2)) == {"HCCS"}
    assert links(Rank(0, "a", 0, super_pod_id="1"), Rank(1, "b", 0, super_pod_id="1")) == {"HCCS between servers"}
    assert links(Rank(0, "a", 0), Rank(1, "b", 0)) == {"RoCE"}
    with pytest.raises(InvalidValueError, match="the rank table has 4 ranks, but there are graphs for 2"):
        estimate([graph] * 2, rank_table=RankTable.local(range(4)))
    with pytest.raises(InvalidValueError, match=r"would hold 16 ranks.*at least 2 servers"):
        estimate([graph] * 16, servers=1)
    with pytest.raises(InvalidValueError, match="8 ranks don't divide among 3 servers"):
        estimate([graph] * 8, servers=3)


def test_all_to_all_by_its_counts_or_evenly():
    matrix = np.array([[0, 1, 4], [2, 0, 2], [0, 0, 0]]) << 20
    graphs = [weightless(lambda x, k=k: ge.HcomAllToAllVC(x, matrix, rank=k, group=WORLD), [8 << 20]) for k in range(3)]
    found = estimate(graphs)
    assert [rank.sent_bytes["HCCS"] for rank in found.ranks] == (2 * matrix.sum(1)).tolist()
    assert found.seconds == pytest.approx(NEAR + 2 * matrix.max() / HCCS)

    def fed(x):
        counts = x.get_owner_builder().create_input(1, data_type=np.int64, shape=[16])
        return ge.Exp(ge.HcomAllToAllV(x, counts, counts, counts, counts, group=WORLD))

    even = estimate([weightless(fed, [N // 2])] * 16)
    assert even.ranks[0].other_ops == N // 2 and "equal blocks" in even.assumptions[0]
    assert even.by_kind["communication"] == pytest.approx(FAR + N / 2 / ROCE)


def test_communication_hides_behind_work_that_does_not_need_it():
    transfer = 2 * NEAR + 2 * (N / 2) / 8 / HCCS

    def seconds(function):
        return estimate([weightless(function, SQUARE)] * 8).seconds

    assert seconds(lambda x: all_reduce(x) @ x) == pytest.approx(transfer + PRODUCT)
    assert seconds(lambda x: [all_reduce(x), x @ x]) == pytest.approx(max(transfer, PRODUCT))
    assert seconds(lambda x: ge.MatmulAllReduce(x, x, group=WORLD)) == pytest.approx(max(transfer, PRODUCT))


def test_an_open_group_size_is_the_groups():
    found = estimate([weightless(lambda x, w: ge.AllGatherMatmul(x, w, group=WORLD)[0], [16, 256], [256, 8])] * 4)
    assert found.ranks[0].matmul_flops == 2 * 64 * 256 * 8
    assert found.ranks[0].sent_bytes["HCCS"] == 3 * 16 * 256 * 2


def stages(groups, products):
    """Each stage multiplies `products[stage]` times, sums over its tensor group, and hands the result on."""

    def graph(rank):
        line, tensor = groups.of(rank, "pipeline"), groups.of(rank, "tensor")

        def stage(x):
            y = receive(x, line.rank - 1, group=line.name) if line.rank else x
            for _ in range(products[line.rank]):
                y = y @ x
            y = all_reduce(y, group=tensor.name)
            return after(y, send(y, line.rank + 1, group=line.name)) if line.rank < line.size - 1 else y

        return weightless(stage, SQUARE)

    return [graph(rank) for rank in range(groups.world_size)]


def test_stages_wait_for_each_other_and_the_trace_shows_it():
    groups = Groups(tensor=4, pipeline=3)
    found = estimate(stages(groups, [1, 3, 2]), groups=groups)
    summing, size = 2 * NEAR + 2 * (N / 2) / 4 / HCCS, N / 2
    moving = 3 * summing + (NEAR + size / HCCS) + (FAR + size / ROCE)
    assert found.by_kind == pytest.approx({"compute": 6 * PRODUCT, "memory": 0, "communication": moving})
    assert sum(found.by_scope.values()) == pytest.approx(found.seconds) == 6 * PRODUCT + moving
    assert found.ranks[0].seconds == pytest.approx(PRODUCT + summing + NEAR + size / HCCS)
    assert found.ranks[4].hccl_bytes == 3 * (400 << 20)
    found.save_trace("trace.json")
    with open("trace.json") as file:
        spans = [event for event in json.load(file)["traceEvents"] if event["ph"] == "X"]
    assert {event["pid"] for event in spans} == set(range(12))
    assert max(event["ts"] + event["dur"] for event in spans) == pytest.approx(found.seconds * 1e6)
    waited = sum(event["dur"] for event in spans if event["pid"] == 4 and event["cat"] == "waiting")
    assert waited >= (PRODUCT + summing) * 1e6 * 0.999


@pytest.mark.parametrize(
    ("ranks", "options", "built"),
    [(30, {"pipeline": 2, "data": 5}, 12), (32, {"data": 8}, 4), (4, {"sequence": True}, 4)],
)
def test_a_partitions_ranks_that_are_alike_are_built_once_and_give_the_same_figures(ranks, options, built):
    """With 30 ranks the heads and the batch are uneven, and some groups straddle two servers."""
    graph = decoder(SMALL._replace(layers=1), batch=8, tokens="tokens")
    parts = partition(graph, ranks, **options)
    found = estimate(parts, sizes={"tokens": 16})
    assert len(parts._graphs) <= built
    assert found.ranks == estimate(list(parts), groups=parts.groups, sizes={"tokens": 16}).ranks
    assert not found.not_counted and check(parts).ok


@pytest.mark.parametrize("tokens", [1, 64])
def test_placed_experts_share_the_rows_whoever_routed_them(tokens):
    def layer(x):
        ids = x.get_owner_builder().create_input(1, data_type=np.int32, shape=[tokens, 4])
        rows, order, ends, _ = ge.MoeInitRoutingV2(x, ids, expert_num=16, expert_tokens_count_or_cumsum_flag=1)
        lists = [rows], [variable(x, "w", 16, 256, 256)], [], [], [], [], []
        (y,) = ge.GroupedMatmul(*lists, ends.astype(np.int64), None, split_item=3, group_type=0, y_num=1)
        return ge.MoeFinalizeRoutingV2(y, order, scales=ids.astype(np.float16), drop_pad_mode=2)

    found = estimate(partition(weightless(layer, [tokens, 256]), 4, experts=True))
    assert [rank.matmul_flops for rank in found.ranks] == [2 * tokens * 256 * 256] * 4
    assert [rank.weight_bytes // 1024 for rank in found.ranks] == [512] * 4 and not found.not_counted


def test_groups_are_assumed_or_checked():
    graphs = [weightless(lambda x, k=k: all_reduce(x, group=f"pair{k // 2}"), [8]) for k in range(4)]
    assert estimate(graphs).assumptions[1] == 'Group "pair1" holds the ranks that use it, ranks 2, 3.'
    with pytest.raises(InvalidValueError, match='rank 1 is not in group "pair0"'):
        estimate(graphs, groups={"pair0": [0, 2], "pair1": [1, 3]})
    with pytest.raises(InvalidValueError, match=r'rank_size=4, but group "hccl_world_group" has 2 ranks'):
        estimate([weightless(lambda x: ge.HcomAllGather(x, rank_size=4, group=WORLD), [8])] * 2)


def test_a_step_that_would_hang_has_no_time():
    with pytest.raises(Deadlock, match="rank 0 would wait for ever in HcomAllReduce"):
        estimate([weightless(all_reduce, [8]), weightless(ge.Exp, [8])])
