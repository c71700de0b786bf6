"""What a proof says, what it leaves undecided, and what it refuses."""

import itertools
import json
import time
import types

import numpy as np
import pytest

import ge_builder
from ge_builder.analysis.proof import prover
from ge_builder.error import InvalidValueError, ShardingError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.support.partitioned import decoder
from tests.support.shardings import F, H, Rank, T, graphs


def proof_of(finish, size=2, **options):
    """`finish` makes the output from a rank and its partial sum."""

    def build(rank, size):
        p = Rank(rank, size)
        return p.b.build_and_reset([finish(p, p.input(T, F)[:, p.span(F)] @ p.w("w", F, H)[p.span(F)])])

    return ge_builder.prove(build(0, 1), [build(rank, size) for rank in range(size)], **options)


def test_a_cast_on_one_side_is_a_note():
    def finish(p, y):
        return y if p.one else ge.Cast(p.sum(ge.Cast(y, dst_type=DataType.DT_FLOAT16)), dst_type=DataType.DT_FLOAT)

    proof = proof_of(finish)
    assert proof and proof.raise_for_errors() is None
    assert "casts float32 to float16 in the ranks only" in proof.notes[0] and "test_verdicts.py" in proof.notes[0]


def test_an_array_found_nowhere_is_undecided():
    proof = proof_of(lambda p, y: p.sum(y) + p.w("bias" if p.one else "another bias", H))
    assert (proof.verdict, proof.ok, proof.node.op_type) == ("undecided", False, "Const")
    with pytest.raises(ShardingError, match="found nowhere"):
        proof.raise_for_errors()


@pytest.mark.slow
@pytest.mark.parametrize(
    "absorb",
    [
        lambda y, shift: ge.SoftmaxV2(y + shift, axes=[-1]),
        lambda y, shift: ge.ArgMaxV2(y * (1 + shift), 1),
        lambda y, shift: ge.ConcatV2([y, y + shift], 1)[:, :H],
        lambda y, shift: ge.SelectV2(np.arange(2) < 1, ge.Pack([y, y + shift], axis=2, N=2), np.float32(0)),
        lambda y, shift: y + shift - ge.ReduceMean(y + shift, [1], keep_dims=True),
    ],
    ids=["softmax", "argmax", "slice", "mask", "centring"],
)
def test_an_absorbed_mismatch_is_not_refuted(absorb):
    assert proof_of(lambda p, y: absorb(p.sum(y), p.k(0 if p.one else 2))).verdict != "refuted"
    assert proof_of(lambda p, y: absorb(y, p.k(0))).verdict == "refuted"


@pytest.mark.parametrize("most", [None, 40])
def test_a_size_that_depends_on_the_data_is_taken_case_by_case(most):
    def build(most):
        b = GraphBuilder("g")
        x = ge.Cast(
            ge.Range(0, b.create_input(0, data_type=DataType.DT_INT32, shape=[]), 1), dst_type=DataType.DT_FLOAT
        )
        x = ge.ConcatV2([x, b.create_input(1, data_type=DataType.DT_FLOAT, shape=[1])], 0)
        return b.build_and_reset([ge.ReduceSum(ge.Exp(x - ge.ReduceMax(x, [0]))[:most], [0])])

    assert ge_builder.prove(build(None), [build(most)]).ok == (most is None)


def test_a_refutation_in_json():
    graph, ranks, _ = graphs("mlp", 2, "bias")
    proof = ge_builder.prove(graph, ranks)
    found = json.loads(json.dumps(proof.to_dict()))
    assert (found["verdict"], found["ok"], found["kind"]) == ("refuted", False, "counted on every rank")
    assert found["node"]["file"].endswith("layers.py") and found["node"]["op_type"] == "Add"
    assert "partial sum" in found["node"]["operands"][0]["holds"]
    with pytest.raises(ShardingError, match="Add it after the all-reduce"):
        proof.raise_for_errors()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sharded": [0]}, TypeError, "sharded must be a dict"),
        ({"sharded": {3: 0}}, InvalidValueError, "names the index 3"),
        ({"sharded": {0: 2}}, InvalidValueError, "gives the axis 2"),
        ({"sharded": {0: "rows"}}, TypeError, r"sharded\[0\]"),
        ({"inputs": {1: 0}}, InvalidValueError, "inputs names the index 1"),
        ({"groups": {"tp": [0, 5]}}, InvalidValueError, "5"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        proof_of(Rank.sum, **options)


def test_bad_graphs_are_refused():
    graph, ranks, _ = graphs("mlp", 2)
    for arguments in [(ranks, ranks), (graph, graph), (graph, [ranks[0], "rank1.air"]), (None, ranks)]:
        with pytest.raises(TypeError, match="Graph"):
            ge_builder.prove(*arguments)
    with pytest.raises(InvalidValueError, match="graph"):
        ge_builder.prove(graph, [])


def test_a_gather_that_nothing_keeps_in_range_is_not_proved():
    """A one-hot product gives zeros for an index outside the table, where a gather stops."""

    def build(rank, size):
        p = Rank(rank, size)
        ids, table = p.input(T, dtype=np.int32) - np.int32(p.span(F).start), p.w("table", F, H)[p.span(F)]
        rows = ge.OneHot(ids, F, p.k(1), p.k(0)) @ table if p.one else ge.GatherV2(table, ids, 0)
        return p.b.build_and_reset([p.sum(rows)])

    proof = ge_builder.prove(build(0, 1), [build(rank, 2) for rank in range(2)])
    assert (proof.verdict, proof.node.op_type) == ("refuted", "GatherV2"), proof


def test_a_gather_bounds_only_the_indices_that_it_reads():
    def build(clamped):
        p = Rank(0, 1)
        ids, table = p.input(T, dtype=np.int32), p.w("table", F, H)
        hot = ge.OneHot(ids[3:], F, p.k(1), p.k(0)) @ table
        rest = ge.GatherV2(table, ge.ClipByValue(ids[3:], 0, F - 1), 0) if clamped else hot
        return p.b.build_and_reset([ge.GatherV2(table, ids[:3], 0), rest])

    assert ge_builder.prove(build(False), [build(False)]).ok
    assert not ge_builder.prove(build(False), [build(True)]).ok


def test_a_proof_that_runs_out_of_time_is_undecided():
    graph, ranks, _ = graphs("mlp", 2)
    proof = ge_builder.prove(graph, ranks, timeout=1e-9)
    assert (proof.verdict, "timeout" in proof.reason) == ("undecided", True)
    with pytest.raises(InvalidValueError, match="above 0"):
        ge_builder.prove(graph, ranks, timeout=float("nan"))


def test_cases_that_cannot_fit_the_timeout_are_not_begun(monkeypatch):
    """The prover's clock gains 100 s each time that it is read."""
    graph, ticks = decoder(layers=1), itertools.count(time.monotonic(), 100)
    monkeypatch.setattr(prover, "time", types.SimpleNamespace(monotonic=lambda: next(ticks)))
    proof = ge_builder.prove(graph, ge_builder.partition(graph, 8, sequence=True), timeout=1000)
    assert (proof.verdict, "leave 14 cases" in proof.reason) == ("undecided", True), proof
