"""Shardings in many authors' styles are proved, and their mistakes are refuted at their lines."""

import linecache

import pytest

import ge_builder
from tests.support.styles import STYLES, graphs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")]
UNDECIDED = {"greedy_token"}
"""Right, but by a law that the proof lacks."""
NAMED_NEARBY = {("each_expert_split", "missing")}
"""Refuted at the line before, which is the first to take the partial sum."""


@pytest.mark.parametrize(("name", "size"), [(name, size) for name, own in STYLES.items() for size in own[2]])
def test_a_right_sharding_is_proved(name, size):
    graph, ranks, options = graphs(name, size)
    proof = ge_builder.prove(graph, ranks, **options)
    assert proof.ok or (name in UNDECIDED and proof.verdict == "undecided"), proof


@pytest.mark.parametrize(("name", "mistake"), [(name, m) for name, own in STYLES.items() for m in own[1]])
def test_a_mistake_is_refuted_at_its_line(name, mistake):
    function, kinds, sizes, _ = STYLES[name]
    graph, ranks, options = graphs(name, 3 if 3 in sizes else sizes[-1], mistake)
    proof = ge_builder.prove(graph, ranks, **options)
    assert proof.verdict == "refuted" and kinds[mistake] in ("", proof.kind), proof
    if (name, mistake) not in NAMED_NEARBY:
        line = linecache.getline(function.__code__.co_filename, proof.node.line)
        assert mistake in line.partition("# blame:")[2].split(), proof
