"""Sequence, expert, data and pipeline parallelism, fused collectives and their mix, simulated and for real."""

import numpy as np
import pytest

import ge_builder
from ge_builder import partition
from ge_builder.es import all as ge
from ge_builder.graph import Format
from tests.support.partitioned import Builder, assert_like_one_rank, collectives, decoder, ids, share, variables
from tests.support.processes import cli, script

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


@pytest.mark.parametrize("settings", [{"batch": 2, "bias": True}, {"side_by_side": True, "bias": True}], ids=str)
def test_sequence_scatters_and_gathers_any_number_of_tokens(settings):
    graph = decoder(layers=1, **settings)
    ranks = partition(graph, 3, sequence=True)
    assert_like_one_rank(graph, ranks, *([ids(settings.get("batch", 1), tokens)] for tokens in (7, 1)))
    sums = 2 if "side_by_side" in settings else 3
    assert collectives(ranks[0]) == {"ReduceScatterV": sums, "AllGatherV": sums + 1}


@pytest.mark.parametrize(("count", "options", "gathers"), [(2, {}, 2), (3, {"sequence": True}, 3), (2, {"data": 2}, 1)])
def test_experts_are_placed_whole(count, options, gathers):
    graph = decoder(layers=1, batch=2, experts=4)
    ranks = partition(graph, count, experts=True, **options)
    assert_like_one_rank(graph, ranks, [ids(2, 5)], [ids(2, 1)])
    assert variables(ranks[0])["layers.0.up"] == (2, 32, 48)
    found = collectives(ranks[0])
    assert (found["AllToAll"] + found["AllToAllV"], found["AllGather"] + found["AllGatherV"]) == (3, gathers)


@pytest.mark.parametrize("batch", [3, "batch"])
def test_data_splits_the_batch_and_gathers_only_the_output(batch):
    graph = decoder(layers=1, batch=batch, experts=4)
    ranks = partition(graph, 2, data=2)
    assert_like_one_rank(graph, ranks, [ids(3)], *[[ids(1)]] * (batch == "batch"))
    assert collectives(ranks[1]) == {"AllGatherV": 1}


def test_data_splits_a_state_that_is_shifted_and_assigned():
    b = Builder("window")
    x, window = b.create_input(0, data_type=np.float32, shape=[4, 1, 8]), b.weight("window", 4, 3, 8)
    graph = b.build_and_reset([ge.ReduceSum(ge.Assign(window, ge.ConcatV2([window[:, 1:], x], 1)), [1])])
    ranks = partition(graph, 2, data=2)
    assert_like_one_rank(graph, ranks, *([x] for x in b.rng.random((3, 4, 1, 8), np.float32)))
    assert variables(ranks[0])["window"] == (2, 3, 8)


@pytest.mark.parametrize("options", [{}, {"data": 2}, {"pipeline": 2}], ids=str)
def test_operands_keep_the_formats_that_say_which_axis_is_which(options):
    b = Builder("convolutions")
    x = b.create_input(0, data_type=np.float32, shape=[4, 6, 6, 4])
    for name in ("first", "second"):
        weight = ge.Tanh(b.weight(name, 4, 4, 4, 4)).set_format(Format.FORMAT_NCHW)  # untagged, it would be HWCN
        x = ge.Relu(ge.Conv2D(x, weight, strides=[1] * 4, pads=[1, 2, 1, 2]))
    graph = b.build_and_reset([x])
    ranks = partition(graph, 2, **options)
    assert_like_one_rank(graph, ranks, [b.rng.normal(size=(4, 6, 6, 4)).astype(np.float32)])
    assert ge_builder.prove(graph, ranks).verdict == "proved"


def test_sequence_gathers_the_tokens_for_a_mean_over_them():
    b = Builder("pooled")
    x = b.create_input(0, data_type=np.float32, shape=[6, 8])
    graph = b.build_and_reset([ge.ReduceMean(ge.Tanh(b.linear("down", ge.Relu(b.linear("up", x, 32)), 8)), [0])])
    assert_like_one_rank(graph, partition(graph, 2, sequence=True), [b.rng.normal(size=(6, 8)).astype(np.float32)])


def test_each_state_stays_in_one_stage_although_all_are_read_first_and_written_last():
    b = Builder("recurrent")
    x, states = b.create_input(0, data_type=np.float32, shape=[2, 8]), [b.weight(f"state{k}", 2, 8) for k in range(2)]
    new = [x := ge.Tanh(b.linear(f"w{k}", x, 8) + old) for k, old in enumerate([state * 0.5 for state in states])]
    for state, value in zip(states, new, strict=True):
        ge.Assign(state, value)
    graph = b.build_and_reset([x, states[0]])
    ranks = partition(graph, 2, pipeline=2)
    assert_like_one_rank(graph, ranks, *([x] for x in b.rng.random((3, 2, 8), np.float32)))
    assert sorted(name for rank in ranks for name in variables(rank)) == ["state0", "state1", "w0", "w1"]


def test_a_rank_that_repeats_anothers_head_fuses_too():
    graph = decoder(layers=1, heads=2)
    ranks = partition(graph, 3, fused=True)
    assert_like_one_rank(graph, ranks, [ids()])
    assert ge_builder.prove(graph, ranks).verdict == "proved"


def test_a_convolution_with_one_group_on_each_rank_is_proved():
    b = Builder("grouped")
    x, settings = b.create_input(0, data_type=np.float32, shape=[1, 8, 5, 5]), {"strides": [1] * 4, "pads": [0] * 4}
    graph = b.build_and_reset([ge.Conv2D(x, b.weight("w", 8, 4, 3, 3), groups=2, data_format="NCHW", **settings)])
    assert ge_builder.prove(graph, partition(graph, 2)).verdict == "proved"


def test_stages_agree_on_a_size_that_was_shared_out_and_gathered():
    assert not ge_builder.check(partition(decoder(), 6, pipeline=2, sequence=True)).warnings


@pytest.mark.parametrize("tokens", [7, "tokens"])
def test_a_pipeline_has_balanced_stages(tokens):
    graph = decoder(layers=3, tokens=tokens)
    ranks = partition(graph, 3, pipeline=3)
    assert_like_one_rank(graph, ranks, [ids()])
    assert share(graph, ranks) < 0.36
    assert collectives(ranks[1]) == ({"Receive": 1, "Send": 1, "Broadcast": 1} if tokens == 7 else {"Broadcast": 3})


def test_fused_collectives_replace_those_next_to_a_product():
    graph = decoder(layers=1, tokens=8, bias=True)
    plain, scattered = (partition(graph, 2, fused=True, sequence=sequence) for sequence in (False, True))
    assert collectives(plain[0])["MatmulAllReduce"] == 2
    assert (collectives(scattered[0])["MatmulReduceScatter"], collectives(scattered[0])["AllGatherMatmul"]) == (2, 3)
    for ranks in (plain, scattered):
        assert_like_one_rank(graph, ranks, [ids(1, 8)])


def test_a_mix_of_all_brings_its_groups_along():
    graph = decoder(batch=2, experts=4)
    ranks = partition(graph, 8, pipeline=2, data=2, sequence=True, experts=True)
    assert ranks.groups.of(5, "tensor").ranks == (4, 5)
    assert_like_one_rank(graph, ranks, [ids(2)])
    assert share(graph, ranks) < 0.27


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (3, {}),
        (2, {"sequence": True}),
        (2, {"experts": True}),
        (3, {"pipeline": 3}),
        (2, {"data": 2}),
        (8, {"pipeline": 2, "data": 2, "sequence": True, "experts": True}),
    ],
    ids=str,
)
def test_real_processes_give_one_ranks_result(count, options):
    (expected,) = ge_builder.simulate([decoder(batch=2, experts=4)], [[ids(2)]])[0]
    program = script(f"""
        import os
        import numpy as np
        import ge_builder
        from ge_builder.ge_global import GeApi
        from ge_builder.session import Session
        from tests.support.partitioned import decoder, ids

        rank = int(os.environ["RANK_ID"])
        ranks = ge_builder.partition(decoder(batch=2, experts=4), {count}, **{options!r})
        options = {{"ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"], "ge.exec.rankId": str(rank)}}
        GeApi.ge_initialize(options | ranks.groups.options())
        session = Session()
        session.add_graph(0, ranks[rank])
        np.save(f"{{rank}}.npy", session.run_graph(0, [ids(2)])[0].numpy())
        GeApi.ge_finalize()
    """)
    cli("run", "-n", count, program, timeout=240)
    for rank in range(count):
        np.testing.assert_allclose(np.load(f"{rank}.npy"), expected.numpy(), rtol=1e-4, atol=1e-4)
